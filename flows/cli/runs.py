"""`podtune runs` lists, shows, compares, promotes and prunes the runs in a store."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter, validators
from rich import box
from rich.table import Table

from flows.cli import terminal
from tasks.reporting import warnings
from tasks.reporting.cost import cost_in_words
from tpu_engine.errors import BadInput, printable

if TYPE_CHECKING:
    from tasks.release.catalogue import RunSummary

app = App(name="runs", help="List, show, compare, promote, roll back and prune runs.")
RunName = Annotated[
    str,
    Parameter(
        help="A run's folder, NAME/FINGERPRINT, a fingerprint's start, or NAME for its champion or newest good run."
    ),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store: str = "podtune-store"
    """The store, or a recipe file that names it."""
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False
    """Print one JSON object."""

    def root(self) -> str:
        from tpu_engine.recipe import load_recipe
        from tpu_engine.storage import store

        root = load_recipe(self.store).store if self.store.endswith((".yaml", ".yml")) else store.absolute(self.store)
        if not store.exists(root):
            raise BadInput(f"no store at {root}; name one with --store")
        return root

    def find(self, run: str) -> Any:
        from tasks.release import catalogue
        from tpu_engine.storage import runs, store

        return catalogue.StoredRun(store.absolute(run)) if runs.is_run(run) else catalogue.find(self.root(), run)

    def show(self, value: Mapping[str, object], header: list[str], rows: list[list[Any]]) -> None:
        if self.json:
            return print(json.dumps({**value, "warnings": warnings.collected()}))
        _print_table(header, rows)


def _print_table(header: list[str], rows: list[list[Any]], title: str | None = None) -> None:
    """Print a table. One with a title holds long texts, so its rows are ruled."""
    rules = box.HORIZONTALS if title else None
    table = Table(*header, title=title, title_justify="left", box=rules, show_lines=bool(title), pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    terminal.console(sys.stdout).print(table)


DEFAULTS = StoreOptions()


@app.command(name="list")
def list_(
    name: str | None = None, /, *, sort: Literal["started", "score"] = "started", where: StoreOptions = DEFAULTS
) -> None:
    """The runs of one name or of all, with the settings in which those of one name differ.

    Args:
        sort: Oldest first or, within each name, best first.
    """
    from tasks.release import catalogue

    stored = catalogue.all_runs(where.root(), name)
    settings = catalogue.distinguishing_settings(stored)
    summaries = {run: run.summary() for run in stored}
    costs = {run: run.cost() for run in stored}
    if sort == "score":
        stored.sort(key=lambda run: (run.home, catalogue.rank_of(run, summaries[run]["scores"])))
    rows = []
    for run in stored:
        summary = summaries[run]
        differing = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings[run].items())
        cost = cost_in_words(costs[run])
        rows.append([run.id, summary["created"][:16], _status(summary), _main_score(summary), cost, differing])
    found = [{**summaries[run], **costs[run], "settings": settings[run]} for run in stored]
    where.show({"runs": found}, ["run", "started (UTC)", "status", "score", "cost", "settings"], rows)


def _status(run: "RunSummary") -> str:
    return f"{run['status']}, champion" if run["champion"] else run["status"]


def _main_score(run: "RunSummary") -> str:
    scores = run["scores"]
    rows = " on training data" if run["scores_training_data"] else ""
    for name in ("loss", "reward", *scores):
        if name in scores:
            return f"{name} {scores[name]:.4g}{rows}"
    return ""


@app.command
def show(run: RunName, /, *, where: StoreOptions = DEFAULTS) -> None:
    """A run's result."""
    found = where.find(run)
    summary = found.summary()
    result = found.result()
    facts = {**summary, **summary["scores"], "gate": result.get("gate", {}).get("reason"), "folder": found.directory}
    facts |= {"report": result.get("report"), "published": result.get("publish", {}).get("url"), "scores": None}
    cost = found.cost()
    facts["cost"] = cost_in_words(cost) or None
    for sentence in result.get("warnings", ()):
        warnings.warn(sentence)
    rows = [[key, value] for key, value in facts.items() if value is not None]
    where.show({**summary, **result, **cost}, ["run", ""], rows)


@app.command
def compare(first: RunName, second: RunName, /, *, where: StoreOptions = DEFAULTS) -> None:
    """Two runs' differing settings, their scores, and the answers that got better and worse."""
    from tasks.release import catalogue
    from tasks.reporting.answers import change_tables

    found = catalogue.compare(where.find(first), where.find(second))
    rows = [[key, *values, ""] for key, values in found["settings"].items()]
    for name, score in found["scores"].items():
        interval = " ({:+.3g} to {:+.3g})".format(*score["interval"]) if score.get("interval") else ""
        change = f"{score['difference']:+.3g}{interval}" if found["paired"] else "other rows"
        rows.append([name, *(f"{value:.4g}" for value in score["values"]), change])
    where.show(found, ["", *found["runs"], "second - first (95%)"], rows)
    for title, answers in () if where.json else change_tables(found["answers"], ["first", "second"]):
        _print_table(*answers, title=f"\n{title}")


@app.command
def promote(run: RunName, /, *, where: StoreOptions = DEFAULTS) -> None:
    """Make a run the champion, whatever the gate said, and publish it if its recipe does."""
    _promote(where.find(run), "promote by hand", where)


@app.command
def rollback(name: str, /, *, where: StoreOptions = DEFAULTS) -> None:
    """Restore the champion before the present one, on the Hub too."""
    from tasks.release import catalogue
    from tpu_engine.storage import store

    if not (earlier := catalogue.predecessor(store.join(where.root(), "runs", name))):
        raise BadInput(f"{name} has no earlier champion to go back to")
    _promote(earlier, "rollback", where)


@app.command
def prune(
    name: str | None = None,
    /,
    *,
    keep: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 3,
    dry_run: Annotated[bool, Parameter(negative=())] = False,
    where: StoreOptions = DEFAULTS,
) -> None:
    """Delete old runs. Each champion and the one before, a sweep's winner, unfinished runs and parents all stay.

    Args:
        name: Only runs of this name.
        keep: How many of each name's finished runs to keep. Outranked ones go first, and then the oldest.
        dry_run: Only list what would go.
    """
    from tasks.release import pruning
    from tpu_engine.protocol.events import print_log

    deleted = pruning.prune(where.root(), name, keep, dry_run, print_log)
    header = "would delete" if dry_run else "deleted"
    where.show({"deleted": deleted, "dry_run": dry_run}, [header], [[folder] for folder in deleted])


def _promote(run: Any, action: Literal["promote by hand", "rollback"], where: StoreOptions) -> None:
    from tasks.release.promotion import promote_by_hand
    from tpu_engine.protocol.events import print_log
    from tpu_engine.storage.disk import naming_full_disk

    with naming_full_disk(run.home):
        published = promote_by_hand(run, action, print_log).get("publish")
    url = published["url"] if published else ""
    where.show({"champion": run.id, "publish": published}, ["champion", ""], [[run.id, url]])
