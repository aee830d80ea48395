"""Where things lie in a store, what names a run, and which of its stages are already done."""

import datetime
import json
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from tpu_engine import store
from tpu_engine.errors import BadInput
from tpu_engine.hub import is_hub_id
from tpu_engine.job import Job
from tpu_engine.recipe import Recipe

FORMAT = 1
"""Of converted models, checkpoints and a run's records."""

TITLES = "champion.json"

# How training is computed, logged or saved. Every other key of `train` decides the weights.
NOT_IN_FINGERPRINT = {"accumulation", "remat", "save_every", "keep_checkpoints", "log_every", "time_limit", "profile"}


def converted_dir(recipe: Recipe, model_digest: str) -> str:
    return store.join(recipe.store, "converted", model_digest)


def fingerprint(recipe: Recipe, model_digest: str, data_digest: str, contents: dict[str, str]) -> str:
    """`contents` has a digest for each other model and file that the recipe names, to stand in for its place.

    Defaults are left out, so that a key added in a later release renames no run.
    """

    def by_content(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: by_content(item) for key, item in value.items()}
        if isinstance(value, str) and (path := value.rpartition(":")[0]) in contents:
            return contents[path] + value.removeprefix(path)
        return list(map(by_content, value)) if isinstance(value, list) else contents.get(value, value)

    unused = {"epochs"} if recipe.train.steps else set()
    settings: dict[str, Any] = {
        "method": recipe.method,
        "seed": recipe.seed,
        "model": recipe.model.model_dump(exclude={"source", "revision", "attention"}, exclude_defaults=True),
        "train": recipe.train.model_dump(exclude=NOT_IN_FINGERPRINT | unused, exclude_defaults=True),
    }
    if recipe.method != "sft":
        settings[recipe.method] = by_content(getattr(recipe, recipe.method).model_dump(exclude_defaults=True))
    if recipe.method == "grpo":
        settings["sampled"] = [recipe.data.completion_length, recipe.data.max_length]
    if recipe.evaluate.selects:
        choice = recipe.evaluate.model_dump(include={"every", "best_by", "keep_best", "patience"})
        settings["evaluate"] = [choice, contents.get("data.eval")]
        if recipe.evaluate.best_by and recipe.evaluate.metrics:
            settings["evaluate"].append(
                by_content(recipe.evaluate.model_dump(include={"metrics", "max_new_tokens", "max_generated"}))
            )
    return store.digest([model_digest, data_digest, settings])


def read_titles(home: str) -> dict[str, Any]:
    """`champions` is a name's line of succession, oldest first; `history` has every promotion and rollback."""
    try:
        titles = store.read_json(store.join(home, TITLES))
    except (FileNotFoundError, NotADirectoryError):
        return {"format": FORMAT, "champions": [], "history": []}
    store.check_format(home, titles, FORMAT)
    return titles


def champion_of(home: str) -> str | None:
    champions = read_titles(home)["champions"]
    return store.join(home, champions[-1]) if champions else None


def model_of(source: str) -> str:
    """A run stands for the model that it exported, and a name's folder for its champion's."""
    if is_hub_id(source) or store.exists(store.join(source, "config.json")):
        return source
    run = champion_of(source) or source
    if not store.exists(store.join(run, "lineage.json")):
        return source
    if not store.exists(record_path(run, "export")):
        raise BadInput(f"model.source: the run {run} has not exported a model")
    return store.join(run, "model")


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def describe(job: Job) -> None:
    """Write the run's recipe.yaml, and its lineage.json, which lists what it uses of the store."""
    recipe, path = job.recipe, store.join(job.run_dir, "lineage.json")
    text = yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    store.write_bytes(store.join(job.run_dir, "recipe.yaml"), text.encode())
    first = {"format": FORMAT, "created": now(), "podtune": metadata.version("podtune"), "uses": []}
    lineage: Any = store.read_json(path) if store.exists(path) else first
    prepared = (job.train_data or "").rpartition("/")[0]
    used = [recipe.model.source, job.converted, job.champion, prepared, *job.others, *job.others.values()]
    inside = {uri.removeprefix(f"{recipe.store}/") for uri in used if uri.startswith(f"{recipe.store}/")}
    store.write_json(path, lineage | {"uses": sorted(inside.union(lineage["uses"]))})


def write_counts(folder: str, rows: str | None, counts: dict[str, Any]) -> None:
    """The tuned model's numbers for each example, with which two runs are compared. `rows` names the examples."""
    store.write_bytes(
        store.join(folder, "scores.json"), json.dumps({"format": FORMAT, "rows": rows, "counts": counts}).encode()
    )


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
    recipe, held_out = job.recipe, job.eval_data and job.eval_data.removeprefix(job.recipe.store)
    return {
        "train": None,
        "evaluate": [held_out, recipe.evaluate.scoring(), sorted(job.code.values())],
        "export": [recipe.export.model_dump(exclude_defaults=True), recipe.data.chat_template],
    }[job.stage]


def finished(job: Job) -> dict[str, Any] | None:
    """The result of a run's train, evaluate or export job, if it need not run again."""
    if not job.run_dir:
        return None
    result = read_record(job.run_dir, job.stage, stage_inputs(job))
    if (
        result
        and job.stage == "evaluate"
        and job.champion
        and result.get("champion", {}).get("id") != Path(job.champion).name
    ):
        return None
    if result is None and job.stage == "train":
        # Deleting the checkpoints of a finished run is no reason to train it again.
        later = [job.model_copy(update={"stage": stage}) for stage in ("evaluate", "export")]
        if all(finished(other) is not None for other in later if other.has_work):
            return read_record(job.run_dir, "train", None, check_files=False)
    return result
