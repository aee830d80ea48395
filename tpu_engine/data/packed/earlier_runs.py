"""Find the rows that a recipe's model has been trained on already, by the runs that it comes from."""

from typing import NamedTuple

import numpy as np

from tpu_engine.data.packed import row_keys
from tpu_engine.data.rows import Rows
from tpu_engine.errors import PodtuneError
from tpu_engine.recipe import Recipe
from tpu_engine.storage import exports, runs, store


class TrainedRows(NamedTuple):
    keys: np.ndarray
    unknown: list[str]
    """The rows of these runs are no longer stored."""


def trained_before(recipe: Recipe) -> TrainedRows:
    """Return the rows that trained `model.source`, `model.adapter` and `train.start_from`, where those are runs."""
    source = None if recipe.model.from_scratch else recipe.model.source
    named = filter(None, [source, recipe.model.adapter, recipe.train.start_from])
    parents = sorted(set(filter(None, map(exports.run_that_holds, named))))
    return _together([trained_by(parent) for parent in parents])


def trained_by(run_dir: str) -> TrainedRows:
    """Return the rows that a run and its ancestors trained on.

    A run without keys has its rows known by their tokens.
    """
    keys = row_keys.read_keys(store.join(run_dir, row_keys.TRAINED_FILE))
    if keys is not None:
        return TrainedRows(keys, [])
    try:
        own = TrainedRows(row_keys.keys_of_tokens(_training_rows(run_dir).each_example()), [])
        return _together([own, trained_before(runs.read_recipe(run_dir))])
    except (FileNotFoundError, PodtuneError):
        return TrainedRows(row_keys.NO_KEYS, [run_dir])


def keep_trained_rows(train_data: str, run_dir: str) -> None:
    """Copy the keys of prepared training data into the run, where they outlast that data and the run's ancestors."""
    prepared = _beside(train_data, row_keys.TRAINED_FILE)
    if store.exists(prepared):
        store.copy(prepared, store.join(run_dir, row_keys.TRAINED_FILE))


def share_trained_by(run_dir: str, eval_data: str) -> float:
    """Return the share of the prepared evaluation rows that a run has trained on."""
    trained = trained_by(run_dir).keys
    own = row_keys.read_keys(_beside(eval_data, row_keys.SCORED_FILE))
    by_tokens = row_keys.keys_of_tokens(Rows(eval_data).each_example())
    return max(float(row_keys.is_among(keys, trained).mean()) for keys in (own, by_tokens) if keys is not None)


def _beside(side_folder: str, name: str) -> str:
    return store.join(side_folder.rpartition("/")[0], name)


def _training_rows(run_dir: str) -> Rows:
    """Open a run's training rows. Any prepared data that it has used will do, since its name covers those tokens."""
    root = run_dir.rpartition("/runs/")[0]
    for path in runs.read_lineage(run_dir).uses:
        folder = store.join(root, path, "train")
        if path.startswith("prepared/") and store.exists(folder):
            return Rows(folder)
    raise FileNotFoundError(run_dir)


def _together(found: list[TrainedRows]) -> TrainedRows:
    unknown = [run_dir for each in found for run_dir in each.unknown]
    return TrainedRows(row_keys.merged(*(each.keys for each in found)), unknown)
