"""The Prepare stage is cached by content. A cache hit loads neither transformers nor datasets."""

import datetime
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from filelock import FileLock

from tpu_engine.data.audit.records import Audit, audit_sides
from tpu_engine.data.build import build
from tpu_engine.data.chat.tokenizer import recipe_template
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.layouts.with_images import image_digests
from tpu_engine.data.model_facts import NO_LIMIT, PositionLimit
from tpu_engine.data.packed.earlier_runs import trained_before
from tpu_engine.data.rows import FORMAT
from tpu_engine.data.sources.files import unread_warning
from tpu_engine.data.sources.locate import LocatedSource, locate
from tpu_engine.data.sources.made import MadeRows, as_source
from tpu_engine.errors import BadInput, SourceChanged
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import DataSource
from tpu_engine.recipe.defaults import DataSize, batch_size, is_packed, rows_to_fill
from tpu_engine.storage import store
from tpu_engine.storage.model_files import PinnedModel

# Raise this when the same input would give other tokens or another audit, so that kept data is made again.
REVISION = 9
KEY_VERSION = 4


@dataclass(frozen=True)
class Prepared:
    """This says where the packed rows of each side are, and what is known of them."""

    train: str | None
    eval: str | None
    train_digest: str
    """This names the packed training rows, wherever and in whatever format they came from."""
    eval_digest: str
    """This names the evaluation rows in the same way, before any is left out for having been trained on."""
    train_rows: int
    audit: Audit
    cached: bool


def pin_data(recipe: Recipe, example_type: ExampleType) -> Recipe:
    """Check that every source is there, and pin those on the Hub to a commit."""
    sources = _locate(recipe, example_type)
    recipe_template(recipe.data)
    pinned: dict[str, list[DataSource]] = {}
    for source in sources:
        pinned.setdefault(source.side, []).append(source.settings)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=pinned)})


def prepare(
    recipe: Recipe,
    model: PinnedModel,
    example_type: ExampleType,
    position_limit: PositionLimit = NO_LIMIT,
    made: Mapping[int, MadeRows] | None = None,
    images: ImageReader | None = None,
) -> Prepared:
    """Return the recipe's data as packed rows in the store, which are made now unless they are there.

    If the model's positions end at `position_limit`, a longer example is refused. `made` has the rows of each source
    with `generate`, by its number. A model that takes images has a reader of them.
    """
    made = made or {}
    sources = _locate(recipe, example_type)
    for number in recipe.data.generations:
        sources[number] = as_source(sources[number].key, sources[number].settings, made[number])
    earlier = trained_before(recipe)
    cache_key = partial(_cache_key, recipe, model, example_type, sources, earlier.keys, takes_images=images is not None)
    key = cache_key()
    folder = store.join(recipe.store, "prepared", key)
    model.require_unchanged()
    names = [name for source in sources for name in (source.settings.source, *source.files)]

    for_metrics = bool(recipe.evaluate.metrics and example_type.answers)  # Only then do notes have columns.

    # The lock only saves work. Two machines that write at once write the same bytes, each file atomically.
    with FileLock(store.cache_dir("locks") / f"prepare-{store.digest(folder)}"):
        manifest = store.sealed(folder, FORMAT)
        if manifest and (manifest.get("revision") != REVISION or (for_metrics and not manifest.get("for_metrics"))):
            manifest = None
        cached = manifest is not None
        if manifest is None:
            day = _first_day(folder)
            built = build(
                recipe, example_type, sources, model.side_folder(), folder, earlier.keys, day, position_limit, images
            )
            model.require_unchanged()
            if cache_key() != key:
                raise SourceChanged("a file of data.train or data.eval")
            facts = {"digests": built.digests, "audit": built.audit, "names": names, "for_metrics": for_metrics}
            manifest = store.seal(folder, facts | {"revision": REVISION, "day": day.isoformat()}, FORMAT)

    audit: Audit = _renamed(manifest["audit"], dict(zip(manifest["names"], names, strict=True)))
    _add_unread_files(audit, sources)
    _add_yields(audit, made)
    for run_dir in earlier.unknown if audit["eval"] else ():
        audit["notes"].append(
            f"the rows that {run_dir} trained on are no longer stored, so the scores may include some; "
            "run that run's recipe.yaml to store them again"
        )
    if train := audit["train"]:
        rows = batch_size(recipe.train, DataSize(train["examples"], train["packed_rows"]))
        train["steps_per_epoch"] = math.ceil(train["packed_rows"] / rows)
        train["examples_per_step"] = round(train["examples"] / train["steps_per_epoch"], 1)
    return Prepared(
        train=store.join(folder, "train") if train else None,
        eval=store.join(folder, "eval") if audit["eval"] else None,
        train_digest=manifest["digests"].get("train", ""),
        eval_digest=manifest["digests"].get("eval", ""),
        train_rows=train["packed_rows"] if train else 0,
        audit=audit,
        cached=cached,
    )


def _first_day(folder: str) -> datetime.date:
    """Return the day on which the data was first prepared.

    A chat template may print it, and its run must keep its tokens.
    """
    path = store.join(folder, store.MANIFEST)
    try:
        noted = store.read_json(path).get("day")
    except (FileNotFoundError, ValueError):
        return datetime.date.today()
    return datetime.date.fromisoformat(noted) if noted else store.filesystem(path).modified(path).astimezone().date()


def _cache_key(
    recipe: Recipe,
    model: PinnedModel,
    example_type: ExampleType,
    sources: list[LocatedSource],
    earlier: np.ndarray,
    takes_images: bool,
) -> str:
    settings = recipe.data.model_dump(exclude={"train", "eval"}) | {"chat_template": recipe_template(recipe.data)}
    if recipe.data.packing is None:
        wanted_rows = rows_to_fill(recipe) if example_type.answers else None
        settings["packing"] = {"rows": wanted_rows} if wanted_rows else is_packed(recipe)
    identities = [source.identity() for source in sources]
    inputs = [model.side_digest(), identities, recipe.data.eval is None]
    if takes_images and (digests := image_digests(sources)):
        inputs.append(digests)
    if len(earlier):
        inputs.append(hashlib.sha256(earlier.tobytes()).hexdigest())
    return store.digest([FORMAT, KEY_VERSION, example_type.name, recipe.seed, settings, inputs])


def _locate(recipe: Recipe, example_type: ExampleType) -> list[LocatedSource]:
    data = recipe.data
    if not data.train and not data.eval:
        raise BadInput("data.train is empty; give it a source, as in `data: {train: [{source: chat.jsonl}]}`")
    for key in ("max_prompt_length", "max_completion_length"):
        if getattr(data, key) and example_type.answers == 1:
            raise BadInput(f"data.{key} does not apply to {recipe.method}; set data.max_length")
    for source in [*data.train, *(data.eval or [])]:
        if "label" in source.columns | source.template and not example_type.is_judged:
            raise BadInput(f"{source.source}: a row's label is for method kto; {recipe.method} does not read it")
    if data.generations and example_type.prompts_only:
        raise BadInput(f"data.train: {recipe.method} samples its own answers, so its sources take no `generate`")
    if data.truncation == "split" and not example_type.takes_text:
        raise BadInput(f"data.truncation: split is for plain text, and does not apply to {recipe.method}")
    if not example_type.answers and data.completion_length >= data.max_length:
        raise BadInput(f"data.max_completion_length leaves no room for a prompt in data.max_length ({data.max_length})")
    sides = {"train": data.train, "eval": data.eval or []}
    return [locate(f"data.{side}.{i}", source) for side, listed in sides.items() for i, source in enumerate(listed)]


def _add_unread_files(audit: Audit, sources: list[LocatedSource]) -> None:
    """Name the files that no source reads, and warn of those that may be data. They are found anew each time."""
    read = {uri for source in sources for uri in source.files}
    described = [entry for side in audit_sides(audit).values() for entry in side["sources"]]
    for source, entry in zip(sources, described, strict=True):
        entry["unread_files"] = [unread for unread in source.unread if unread["file"] not in read]
        if warning := unread_warning(source.key, source.settings, entry["unread_files"]):
            audit["notes"].append(warning)


def _add_yields(audit: Audit, made: Mapping[int, MadeRows]) -> None:
    for number, rows in made.items():
        if audit["train"] and rows.figures:
            audit["train"]["sources"][number]["generated"] = rows.figures


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """Put today's paths into a stored audit, since the same content may have been prepared from others."""
    if isinstance(value, dict):
        return {k: names.get(v, v) if k in ("file", "source") else _renamed(v, names) for k, v in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value
