"""A flow can run on a dict, as in a notebook. Its data may then be in memory, and it shows a bar and the scores."""

import hashlib
import io
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from prefect.settings import PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS, temporary_settings
from tqdm.auto import tqdm

from flows.cli import terminal
from flows.cli.progress import TRAINING
from tpu_engine.errors import BadInput, printable
from tpu_engine.protocol.events import ProgressEvent, StepEvent
from tpu_engine.recipe.reader import Written, make_recipe, with_value
from tpu_engine.storage import store


class NotebookBars:
    """This display uses tqdm's bars, which every kind of notebook can redraw."""

    def __init__(self) -> None:
        self.bars: dict[str, Any] = {}

    def show_step(self, event: StepEvent) -> None:
        self._update(TRAINING, event.step, event.steps, event.figure_in_words())

    def show_work(self, event: ProgressEvent) -> None:
        self._update(event.work, event.done, event.total, "")

    def close(self) -> None:
        while self.bars:
            self.bars.popitem()[1].close()

    def _update(self, work: str, done: int, total: int, note: str) -> None:
        if work not in self.bars:
            stays = work == TRAINING
            self.bars[work] = tqdm(
                desc=printable(work), total=total, initial=done, leave=stays, delay=0 if stays else 2
            )
        bar = self.bars[work]
        bar.set_postfix_str(note, refresh=False)
        bar.update(done - bar.n)
        if done == total:
            self.bars.pop(work).close()


def run_values(
    flow: Callable[..., Any],
    recipe: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Run a flow on a recipe that is given as a dict. Relative paths start at the working folder."""
    values = dict(recipe)
    for key, value in (overrides or {}).items():
        values = with_value(values, key, value)
    checked = make_recipe(_with_files(values), {}, "the recipe")
    settings = checked.model_dump(mode="json", exclude_unset=True) | {"name": checked.name, "store": checked.store}
    path = str(store.cache_dir("recipes") / f"{store.digest(settings)}.yaml")
    store.write_bytes(path, json.dumps(settings, ensure_ascii=False).encode())
    patience = temporary_settings(set_defaults={PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: 180})
    with patience, terminal.following("bar", 1, NotebookBars()):
        result = flow(path, None, *arguments, **options)
    terminal.summarise(result, terminal.console(sys.stdout))
    return result


def _with_files(values: Written) -> Written:
    """Return the recipe with a file in the place of each data set that is in memory."""
    data = values.get("data")
    if not isinstance(data, Mapping):
        return values
    sides = {side: _as_sources(data[side], f"data.{side}") for side in ("train", "eval") if side in data}
    return {**values, "data": {**data, **sides}}


def _as_sources(given: Any, key: str) -> Any:
    if hasattr(given, "to_parquet"):
        return _as_file(given, key)
    if isinstance(given, list):
        return [_as_sources(entry, key) for entry in given]
    if isinstance(given, Mapping) and any(hasattr(part, "to_parquet") for part in given.values()):
        if "source" not in given:
            raise BadInput(f"{key}: choose one of the data set's splits, which are {', '.join(given)}")
        return {**given, "source": _as_file(given["source"], key)}
    return given


def _as_file(rows: Any, key: str) -> str:
    """Save a `datasets.Dataset` or a DataFrame as Parquet, and return the path.

    The file is named by its content, so that a second run finds its work done.
    """
    import pyarrow as pa

    content = io.BytesIO()
    try:
        if hasattr(rows, "reset_index"):  # pandas would store an index that has been filtered as a column.
            rows = rows.reset_index(drop=True)
        rows.to_parquet(content)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise BadInput(f"{key}: the rows cannot be saved; each column must have one type ({error})") from None
    path = str(store.cache_dir("tables") / f"{hashlib.sha256(content.getbuffer()).hexdigest()[:16]}.parquet")
    store.write_bytes(path, content.getvalue())
    return path
