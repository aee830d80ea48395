"""The Prepare stage, cached by content. A cache hit loads neither transformers nor datasets."""

from dataclasses import dataclass
from typing import Any

from filelock import FileLock

from tpu_engine import store
from tpu_engine.data.attachments import image_digests
from tpu_engine.data.build import build
from tpu_engine.data.forms import FORMS
from tpu_engine.data.images import takes_images
from tpu_engine.data.rows import FORMAT
from tpu_engine.data.sources import Located, locate
from tpu_engine.data.tokenizer import recipe_template
from tpu_engine.errors import BadInput
from tpu_engine.hub import PinnedModel
from tpu_engine.recipe import Recipe

# Raise this when the same input would give other tokens or another audit, so that cached results are not reused.
REVISION = 3


@dataclass(frozen=True)
class Prepared:
    train: str | None
    eval: str | None
    train_digest: str
    """Names the packed training rows, wherever and in whatever format they came from."""
    train_rows: int
    audit: dict[str, Any]
    cached: bool


def pin_data(recipe: Recipe) -> Recipe:
    """Check that every source is there, and pin those on the Hub to a commit."""
    sources = _locate(recipe)
    recipe_template(recipe.data)
    pinned = {side: [s.source for s in sources if s.side == side] for side in {s.side for s in sources}}
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=pinned)})


def prepare(recipe: Recipe, model: PinnedModel) -> Prepared:
    sources = _locate(recipe)
    settings = recipe.data.model_dump(exclude={"train", "eval"}) | {"chat_template": recipe_template(recipe.data)}
    inputs = [model.side_digest(), [located.identity() for located in sources], recipe.data.eval is None]
    inputs += [image_digests(sources)] if takes_images(model.side_folder()) else []
    key = store.digest([FORMAT, REVISION, FORMS[recipe.method].name, recipe.seed, settings, inputs])
    folder = store.join(recipe.store, "prepared", key)
    names = [name for located in sources for name in (located.source.source, *located.files)]

    # The lock only saves work. Two machines that write at once write the same bytes, each file atomically.
    with FileLock(store.cache_dir("locks") / f"prepare-{store.digest(folder)}"):
        found = store.sealed(folder, FORMAT)
        record = found or store.seal(
            folder, build(recipe, sources, model.side_folder(), folder) | {"names": names}, FORMAT
        )

    audit = _renamed(record["audit"], dict(zip(record["names"], names, strict=True)))
    if train := audit["train"]:
        train["steps_per_epoch"] = -(-train["packed_rows"] // recipe.train.batch_size)
        train["examples_per_step"] = round(train["examples"] / train["steps_per_epoch"], 1)
    return Prepared(
        train=store.join(folder, "train") if train else None,
        eval=store.join(folder, "eval") if audit["eval"] else None,
        train_digest=record["digests"].get("train", ""),
        train_rows=train["packed_rows"] if train else 0,
        audit=audit,
        cached=found is not None,
    )


def _locate(recipe: Recipe) -> list[Located]:
    data = recipe.data
    if not data.train and not data.eval:
        raise BadInput("data.train is empty; give it a source, as in `data: {train: [{source: chat.jsonl}]}`")
    for key in ("max_prompt_length", "max_completion_length"):
        if getattr(data, key) and FORMS[recipe.method].answers == 1:
            raise BadInput(f"data.{key} does not apply to {recipe.method}; set data.max_length")
    if not FORMS[recipe.method].answers and data.completion_length >= data.max_length:
        raise BadInput(f"data.max_completion_length leaves no room for a prompt in data.max_length ({data.max_length})")
    sides = {"train": data.train, "eval": data.eval or []}
    return [locate(f"data.{side}.{i}", source) for side, listed in sides.items() for i, source in enumerate(listed)]


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """The audit with today's paths, since the same content may have been prepared from others."""
    if isinstance(value, dict):
        return {k: names.get(v, v) if k in ("file", "source") else _renamed(v, names) for k, v in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value
