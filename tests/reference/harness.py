from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def scores(folder, task_folder, tasks, think_end_token=None, **options):
    """The scores, and for each task the prompt and the first result of each document."""
    manager = TaskManager(include_path=task_folder, include_defaults=False)
    model = HFLM(folder, dtype="float32", device="cpu", think_end_token=think_end_token)
    found = simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)
    values = {
        f"{task}/{key[:-5]}": float(x)
        for task, each in found["results"].items()
        for key, x in each.items()
        if key.endswith(",none") and "stderr" not in key
    }
    asked = {task: [(x["arguments"][0][0], x["resps"][0][0]) for x in each] for task, each in found["samples"].items()}
    return values, asked
