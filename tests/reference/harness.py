from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager


def scores(folder, task_folder, tasks):
    manager, model = TaskManager(include_path=task_folder, include_defaults=False), f"pretrained={folder},dtype=float32"
    found = simple_evaluate("hf", model, tasks=tasks, task_manager=manager, device="cpu", bootstrap_iters=0)
    results = found["results"].items()
    return {
        f"{task}/{key[:-5]}": float(x)
        for task, each in results
        for key, x in each.items()
        if key.endswith(",none") and "stderr" not in key
    }
