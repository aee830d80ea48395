"""A source with `generate` is read from the rows that were made of it, which lie in two files of one folder."""

from dataclasses import replace
from typing import NamedTuple

from tpu_engine.data.audit.records import Yield
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.record import Row
from tpu_engine.data.sources.locate import LocatedSource
from tpu_engine.recipe.data import DataSource
from tpu_engine.storage import store

TRAIN_FILE = "train.jsonl"
HELD_OUT_FILE = "held_out.jsonl"
ORIGIN = "origin"  # This column says which row of the source a made row comes from, and how it was graded.


class MadeRows(NamedTuple):
    folder: str
    figures: Yield | None
    """A draft has none. It is a few rows with made-up answers, on which a recipe is checked before any is paid for."""


def as_source(key: str, asked: DataSource, made: MadeRows) -> LocatedSource:
    """Return the source that stands in for the one which the recipe has at `key`."""
    settings = DataSource(source=made.folder, name=asked.name, weight=asked.weight, ignore=[ORIGIN])
    files = (store.join(made.folder, TRAIN_FILE), store.join(made.folder, HELD_OUT_FILE))
    return LocatedSource(key, settings.model_copy(update={"source": asked.source}), files, is_made=True)


def with_own_reference(sample: Sample, row: Row) -> Sample:
    """Have metrics see a held-out row as the graders saw it, with the source's own reference where it has one."""
    origin = row[ORIGIN]
    if sample.note is None or "prompt" not in origin:
        return sample
    reference = origin["reference"] or sample.note["answer"]
    return replace(
        sample, note={**sample.note, "prompt": origin["prompt"], "answer": reference, "columns": origin["columns"]}
    )
