"""Where a run's exported model lies, and how a second export takes the place of the first.

A run that has a model already is exported into its `staged/` folder, and is evaluated there. The new files are
installed only once they are whole and, for a champion, have passed the gate.
"""

import re
from collections.abc import Mapping
from typing import Any

from tpu_engine.errors import BadInput
from tpu_engine.recipe.schema import Model
from tpu_engine.storage import answers, champions, records, runs, standings, store
from tpu_engine.storage.export_journal import ExportJournal
from tpu_engine.storage.kept_checkpoints import checkpoint_at
from tpu_engine.storage.model_files import is_hub_id
from tpu_engine.storage.records import StageRecord

ADAPTER = "adapter"
PAIRS = "pairs"  # It holds the LoRA weights of a run that has no PEFT adapter. Only the evaluation reads them.
FOLDERS = ("model", ADAPTER, PAIRS)
# A trained model does not compute with these keys of its config. transformers itself unties a head that differs.
TRAINING_KEY = re.compile(
    r".*(dropout|pdrop).*|router_aux_loss_coef|output_router_logits|initializer_range|use_cache|tie_word_embeddings"
)
PLACE_IN_A_RUN = re.compile(r"(/(steps|checkpoints)/[0-9]+)?(/staged)?(/model|/adapter)?/?$")
REMEDY = "Run its recipe again to export it anew"


def computed_with(changes: Mapping[str, Any]) -> list[str]:
    """List the keys of a `model.config` that may change what the trained model computes."""
    keys = []
    for key, value in changes.items():
        if key.endswith("_config") and isinstance(value, dict):
            keys += [f"{key}.{inner}" for inner in computed_with(value)]
        elif not TRAINING_KEY.fullmatch(key):
            keys.append(key)
    return keys


def lora_folder(settings: Model) -> str | None:
    """Name the folder of an export that holds its LoRA weights, if it has any.

    PEFT loads a base with the base's own config. So what was trained under another one is no adapter for it.
    """
    if settings.lora is None:
        return None
    return PAIRS if computed_with(settings.config) else ADAPTER


def staging_folder(run_dir: str) -> str:
    return store.join(run_dir, "staged")


def has_export(folder: str) -> bool:
    return store.exists(records.record_path(folder, "export"))


def installed_folder(run_dir: str) -> str | None:
    """Find the folder that holds the run's `model/`. That is the staging folder while an installation is under way."""
    for folder in (run_dir, staging_folder(run_dir)):
        if has_export(folder):
            return folder
    return None


def folder_to_write(run_dir: str) -> str:
    """Choose a folder in which a new export destroys no model. The files of an unfinished export are no model yet."""
    has_model = store.exists(store.join(run_dir, "model", "config.json")) and not ExportJournal(run_dir).is_open()
    return staging_folder(run_dir) if has_model or installed_folder(run_dir) else run_dir


def verified_export(run_dir: str, suffix: str = "") -> tuple[str, StageRecord]:
    """Return the folder and the record of a run's export, after checking its files that end in `suffix`."""
    folder = installed_folder(run_dir)
    if folder is None:
        raise BadInput(f"the run {run_dir} has not exported a model")
    record = records.load_record(folder, "export")
    if record is None:
        raise store.DamagedFile(f"{records.record_path(folder, 'export')} is damaged. {REMEDY}")
    if problem := records.damage(folder, record, suffix):
        raise store.DamagedFile(f"{problem}. {REMEDY}")
    return folder, record


def install(run_dir: str) -> None:
    """Make the staged export the run's own. Call it under the run's lock; after a kill, call it again."""
    staged = staging_folder(run_dir)
    record = records.load_record(staged, "export")
    if record is None or records.damage(staged, record):
        return
    store.remove(records.record_path(run_dir, "export"))  # From here on, readers go to the staged files.
    for path in record.files():
        store.copy(store.join(staged, path), store.join(run_dir, path))
    for folder in FOLDERS:
        for name in store.files(store.join(run_dir, folder)).keys() - record.outputs.get(folder, {}).keys():
            store.remove(store.join(run_dir, folder, name))
    if store.exists(records.record_path(staged, "evaluate")):
        store.remove(store.join(run_dir, answers.FOLDER))
    saved_answers = [f"{answers.FOLDER}/{name}" for name in store.files(store.join(staged, answers.FOLDER))]
    for path in (*saved_answers, "scores.json", "stages/evaluate.json"):
        if store.exists(store.join(staged, path)):
            store.copy(store.join(staged, path), store.join(run_dir, path))
    records.save_record(run_dir, "export", record)
    _discard_staged(run_dir)


def clear_staging(run_dir: str) -> None:
    """Empty the staging folder, unless it holds an export that can resume.

    If an installation was cut short, it holds the only whole model: that is finished first.
    """
    if not has_export(run_dir):
        install(run_dir)
    if has_export(run_dir):
        ExportJournal(run_dir).discard()  # A kill may have come between the record and the journal's removal.
    staged = staging_folder(run_dir)
    if has_export(staged) or not ExportJournal(staged).is_open():
        _discard_staged(run_dir)


def _discard_staged(run_dir: str) -> None:
    store.remove(records.record_path(staging_folder(run_dir), "export"))  # Half an export must never count as one.
    store.remove(staging_folder(run_dir))


def model_of(source: str) -> str:
    """Find the model that a source names. A run stands for its export, and a name's folder for one of its runs."""
    if is_hub_id(source) or store.exists(store.join(source, "config.json")):
        return source
    if checkpoint := checkpoint_at(source):
        remedy = f"use train.start_from, or make a model of it with `podtune export --step {checkpoint.step}`"
        raise BadInput(f"model.source: {source} is a checkpoint: {remedy}")
    run_dir = champions.champion_of(source) or champion_or_newest(source)
    if run_dir == source and not runs.is_run(source):
        return source
    folder, _ = verified_export(run_dir, ".safetensors")
    return store.join(folder, "model")


def run_that_holds(uri: str) -> str | None:
    """Find the run that `uri` names, or of which it is an export or a checkpoint."""
    if is_hub_id(uri):
        return None
    folder = PLACE_IN_A_RUN.sub("", store.real(uri))
    return folder if runs.is_run(folder) else None


def champion_or_newest(source: str) -> str:
    """Resolve a name's folder to the run that the name stands for. Any other source is returned as it is."""
    is_names_folder = not is_hub_id(source) and source.split("/")[-2:-1] == ["runs"]
    if not is_names_folder or not any(map(runs.is_run, store.folders(source))):
        return source
    if run_dir := named_run(source):
        return run_dir
    raise BadInput(
        f"{source} has no champion and no completed run that was not outranked; name a run in it, or RUN/checkpoints/N"
    )


def named_run(home: str) -> str | None:
    """Find the run that a name stands for: its champion, or else the run that leads its standings."""
    if champion := champions.champion_of(home):
        return champion
    return standings.leading_run(home, [folder for folder in store.folders(home) if installed_folder(folder)])
