"""Where things lie in a store, what names a run, and which of its stages are already done."""

import json
from typing import Any

import yaml

from tpu_engine import store
from tpu_engine.job import Job
from tpu_engine.recipe import Recipe

FORMAT = 1
"""Of converted models, checkpoints and a run's records."""

# How training is computed, logged or saved. Every other key of `train` decides the weights.
NOT_IN_FINGERPRINT = {"accumulation", "remat", "save_every", "keep_checkpoints", "log_every", "time_limit"}


def converted_dir(recipe: Recipe, model_digest: str) -> str:
    return store.join(recipe.store, "converted", model_digest)


def fingerprint(recipe: Recipe, model_digest: str, data_digest: str) -> str:
    """Defaults are left out, so that a key added in a later release renames no run."""
    unused = {"epochs"} if recipe.train.steps else set()
    settings = {
        "method": recipe.method,
        "seed": recipe.seed,
        "dtype": recipe.model.dtype,
        "lora": recipe.model.lora and recipe.model.lora.model_dump(exclude_defaults=True),
        "train": recipe.train.model_dump(exclude=NOT_IN_FINGERPRINT | unused, exclude_defaults=True),
    }
    return store.digest([model_digest, data_digest, settings])


def run_dir(recipe: Recipe, model_digest: str, data_digest: str) -> str:
    return store.join(recipe.store, "runs", recipe.name, fingerprint(recipe, model_digest, data_digest))


def write_recipe(folder: str, recipe: Recipe) -> None:
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    store.write_bytes(store.join(folder, "recipe.yaml"), text.encode())


def read_metrics(folder: str) -> list[dict[str, Any]]:
    try:
        text = store.read_bytes(store.join(folder, "metrics.jsonl"))
    except FileNotFoundError:
        return []
    return [json.loads(line) for line in text.split(b"\n")[:-1]]  # A kill can leave half a last line.


def record_path(folder: str, stage: str) -> str:
    return store.join(folder, "stages", f"{stage}.json")


def write_record(folder: str, stage: str, inputs: Any, result: dict[str, Any], outputs: tuple[str, ...] = ()) -> None:
    """Note that a stage is done for these `inputs`, for as long as the files in its `outputs` folders last."""
    files = {name: store.files(store.join(folder, name)) for name in outputs}
    record = {"format": FORMAT, "inputs": store.digest(inputs), "result": result, "outputs": files}
    store.write_json(record_path(folder, stage), record)


def read_record(folder: str, stage: str, inputs: Any, check_files: bool = True) -> dict[str, Any] | None:
    """The stage's result, if it is done."""
    try:
        record = store.read_json(record_path(folder, stage))
    except (FileNotFoundError, ValueError):
        return None
    store.check_format(folder, record, FORMAT)
    outputs = record["outputs"].items() if check_files else ()
    whole = all(files.items() <= store.files(store.join(folder, name)).items() for name, files in outputs)
    return record["result"] if whole and record["inputs"] == store.digest(inputs) else None


def stage_inputs(job: Job) -> Any:
    """What a stage's result depends on, beyond the run's fingerprint."""
    recipe, held_out = job.recipe, job.eval_data and job.eval_data.rsplit("/", 1)[-1]
    return {
        "train": None,
        "evaluate": [held_out, recipe.evaluate.model_dump(exclude_defaults=True)],
        "export": [recipe.export.model_dump(exclude_defaults=True), recipe.data.chat_template],
    }[job.stage]


def finished(job: Job) -> dict[str, Any] | None:
    """The result of a run's train, evaluate or export job, if it need not run again."""
    if not job.run_dir:
        return None
    result = read_record(job.run_dir, job.stage, stage_inputs(job))
    if result is None and job.stage == "train":
        # Deleting the checkpoints of a finished run is no reason to train it again.
        later = [job.model_copy(update={"stage": stage}) for stage in ("evaluate", "export")]
        if all(finished(other) is not None for other in later if other.has_work):
            return read_record(job.run_dir, "train", None, check_files=False)
    return result
