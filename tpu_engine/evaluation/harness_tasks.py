"""A recipe's lm-evaluation-harness tasks are found, and tried without a model. This needs the `benchmarks` extra."""

import difflib
import functools
import os
from typing import Any, NamedTuple

import jinja2
from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.model_facts import context_length
from tpu_engine.errors import BadInput
from tpu_engine.protocol.job import RunJob
from tpu_engine.recipe.scoring import Evaluate
from tpu_engine.storage import store
from tpu_engine.storage.task_folders import receive_task_folder
from tpu_engine.weights.sharded_model import chat_format_of

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")  # Greedy answers do not depend on these.
GREEDY_OPTIONS = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1}


class Generation(NamedTuple):
    """A task's answer ends after this many tokens, or before the first of these texts."""

    max_new_tokens: int
    stops: list[str]


def task_folder_of(job: RunJob) -> str | None:
    """Return the folder in which this machine finds the job's `evaluate.task_folder`."""
    return receive_task_folder(job.task_archive) if job.task_archive else job.recipe.evaluate.task_folder


def find_tasks(settings: Evaluate, folder: str | None) -> TaskManager:
    """Find the tasks in `folder`, or without one the harness's own. They must include all that the recipe names."""
    if folder and not os.path.isdir(folder):
        raise BadInput(f"evaluate.task_folder: there is no folder {folder}")
    manager = TaskManager(include_path=folder, include_defaults=not folder)
    for name in settings.tasks:
        if name not in manager.all_tasks and not os.path.isfile(name):
            near = difflib.get_close_matches(name, manager.all_tasks, n=1)
            hint = f"; did you mean '{near[0]}'?" if near else ""
            raise BadInput(f"evaluate.tasks: {settings.task_folder or 'the harness'} has no task '{name}'{hint}")
    return manager


def generation_of(request: Any, context: int | None) -> Generation:
    """Read a request's options as the harness's own models do, and refuse those that podtune would not follow."""
    options: dict[str, Any] = dict(normalize_gen_kwargs(request.args[1]))
    generation = Generation(options.pop("max_gen_toks"), [stop for stop in options.pop("until") if stop])
    task = f"evaluate.tasks: {request.task_name}"
    if options["do_sample"]:
        raise BadInput(f"{task} asks for sampling, and only greedy generation is supported")
    for name, value in options.items():
        if name not in SAMPLING_OPTIONS and value != GREEDY_OPTIONS.get(name):
            raise BadInput(f"{task} asks for {name}: {value}, and only plain greedy generation is supported")
    if context and generation.max_new_tokens >= context:
        raise BadInput(
            f"{task} asks for answers of {generation.max_new_tokens} tokens, which leave no room for a prompt in the "
            f"model's context of {context}. Put a copy of it with a lower max_gen_toks in evaluate.task_folder"
        )
    return generation


def task_options(settings: Evaluate, chat: ChatFormat) -> dict[str, Any]:
    """Return what the harness is told of the recipe's tasks, for a model of this chat format."""
    if settings.apply_chat_template and not chat.tokenizer.chat_template:
        raise BadInput("evaluate.apply_chat_template: the model has no chat template; set data.chat_template")
    uses_template = chat.uses_chat if settings.apply_chat_template is None else settings.apply_chat_template
    return {
        "tasks": [*settings.tasks],
        "num_fewshot": settings.num_fewshot,
        "apply_chat_template": uses_template,
        "fewshot_as_multiturn": uses_template,
        "bootstrap_iters": 0,
    }


class TemplatedModel(LM):
    """The harness has such a model write each conversation out as the text to ask with."""

    tokenizer_name = "podtune"  # The harness would name a cache of prompts by this.

    def __init__(self, chat: ChatFormat) -> None:
        super().__init__()
        self.chat = chat

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Write a conversation as the harness's own models do: without its system turn, if the template has none."""
        write = functools.partial(
            self.chat.tokenizer.apply_chat_template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.chat.data.chat_options,
        )
        try:
            return write(chat_history)
        except jinja2.TemplateError:
            return write([message for message in chat_history if message["role"] != "system"])


class BlankModel(TemplatedModel):
    """This model gives every request a blank answer of the right type."""

    def __init__(self, chat: ChatFormat, context: int | None) -> None:
        super().__init__(chat)
        self.context = context
        self.was_asked = False

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        self.was_asked = True
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        self.was_asked = True
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        for request in requests:
            generation_of(request, self.context)
        self.was_asked = True
        return [""] * len(requests)


def try_tasks(job: RunJob) -> None:
    """Score one document of each task with blank answers, which loads its data and imports what it needs."""
    settings = job.recipe.evaluate
    manager = find_tasks(settings, task_folder_of(job))
    chat = chat_format_of(job.converted, job.recipe)
    model = BlankModel(chat, context_length(store.join(job.converted, "source")))
    # The harness must not reseed this process.
    unseeded: Any = dict.fromkeys(("random_seed", "numpy_random_seed", "torch_random_seed"))
    try:
        simple_evaluate(model, task_manager=manager, limit=1, **task_options(settings, chat), **unseeded)
    except ImportError as error:
        remedy = "Install what the task needs; for hosts, list it in compute.packages"
        raise BadInput(f"evaluate.tasks: {error}. {remedy}") from None
    except FileNotFoundError as error:
        remedy = "Of your data files, hosts get those in evaluate.task_folder"
        raise BadInput(f"evaluate.tasks: {error}. {remedy}") from None
    except Exception as error:
        is_of_network = isinstance(error, OSError) or type(error).__module__.startswith("httpx")
        if is_of_network or isinstance(error, BadInput):
            raise
        if not model.was_asked:  # After that, the fault may lie with the blank answers.
            raise BadInput(f"evaluate.tasks: a task cannot be run: {type(error).__name__}: {error}") from None
