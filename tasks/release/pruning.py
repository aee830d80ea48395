"""Pruning deletes old runs, and the cached folders that only they used, without touching what is in use."""

import contextlib
import fcntl
from collections.abc import Iterator
from typing import IO

from tasks.dispatch.leases import locks
from tasks.dispatch.leases.lease import is_held
from tasks.release import catalogue
from tasks.release.catalogue import StoredRun
from tasks.reporting.warnings import warn
from tpu_engine.methods.registry import method_of
from tpu_engine.protocol.events import OnEvent
from tpu_engine.storage import exports, standings, store

ENDED = ("completed", "rejected", "outranked")


@contextlib.contextmanager
def protected(root: str, uri: str) -> Iterator[None]:
    """Keep a prune on this machine from deleting the run or the cached folder in which `uri` lies."""
    folder = _deletable_folder(root, uri)
    if folder is None:
        yield
        return
    with _use_lock(folder) as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def prune(root: str, name: str | None, keep: int, dry_run: bool, on_event: OnEvent) -> list[str]:
    """Delete all but each name's `keep` finished runs. Return the deleted runs, and then the deleted caches."""
    with contextlib.ExitStack() as held:
        homes = {run.home for run in catalogue.all_runs(root, name)}
        # The locks keep any run from becoming a champion between the choice and its deletion.
        for home in sorted(homes):
            held.enter_context(locks.exclusive(home, on_event))
        everything = catalogue.all_runs(root)
        old = [run for home in homes for run in _old_runs([run for run in everything if run.home == home], keep)]
        idle = {run.directory for run in old if _try_lock(root, run.directory, held)}
        uses = {run.directory: _uses(root, run) for run in everything}
        kept = _with_ancestors(uses.keys() - idle, uses)
        runs = [run.directory for run in everything if run.directory not in kept]
        needed = {folder for run in kept for folder in uses[run]}
        unneeded = {folder for run in runs for folder in uses[run] if not folder.startswith(f"{root}/runs/")} - needed
        to_delete = runs + [folder for folder in sorted(unneeded) if _try_lock(root, folder, held)]
        if not dry_run:
            for folder in to_delete:
                store.remove(store.join(folder, "stages"))  # The records go first, so half a run never counts as done.
                store.remove(folder)
    return to_delete


def _old_runs(own: list[StoredRun], keep: int) -> list[StoredRun]:
    """Pick the runs of one name that may be deleted. None may, while it is not known which is the champion.

    Outranked runs go first, then the oldest, and last the run that the name stands for.
    """
    home = own[0].home
    statuses = {run: run.summary()["status"] for run in own}
    ended = [run for run in own if statuses[run] in ENDED]
    losers = standings.outranked(home) | {run.directory for run in ended if statuses[run] == "outranked"}
    try:
        named = exports.named_run(home)
        ended.sort(key=lambda run: (run.directory == named and not run.is_champion, run.directory not in losers))
        old = ended[: max(0, len(ended) - keep)]
        return [run for run in old if not _is_spared(run, statuses[run])]
    except store.DamagedFile:
        return []


def _is_spared(run: StoredRun, status: str) -> bool:
    """Tell whether a run is the champion, the one before, or the last sweep's winner that no gate has judged."""
    if run.is_champion or run == catalogue.predecessor(run.home):
        return True
    winners = [ranking[0] for ranking in standings.rankings(run.home)]
    return winners[-1:] == [run.directory] and status == "completed" and not run.was_promoted


def _try_lock(root: str, folder: str, held: contextlib.ExitStack) -> bool:
    """Lock a folder until `held` closes. If a flow is using it, warn and return False."""
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(held.enter_context(_use_lock(folder)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        held.enter_context(locks.exclusive(folder, None))
        if not is_held(root, folder):
            return True
    warn(f"{folder} is in use, and was left.")
    return False


def _use_lock(folder: str) -> IO[str]:
    path = locks.lock_path(f"{locks.canonical(folder)}.in-use")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a+")


def _uses(root: str, run: StoredRun) -> set[str]:
    """Return the runs and caches that a run was made from. Its recipe may name a parent that its lineage lacks."""
    used = [store.join(root, path) for path in run.lineage().uses]
    with contextlib.suppress(store.DamagedFile):
        recipe = run.recipe()
        used += [recipe.model.source, *(other.source for other in method_of(recipe).other_models(recipe))]
    return set(filter(None, (_deletable_folder(root, uri) for uri in used)))


def _deletable_folder(root: str, uri: str) -> str | None:
    match (store.inside(root, uri) or "").split("/"):
        case ["runs", name, fingerprint, *_]:
            return store.join(root, "runs", name, fingerprint)
        case ["converted" | "prepared" | "generated" as kind, key, *_]:
            return store.join(root, kind, key)
    return None


def _with_ancestors(runs: set[str], uses: dict[str, set[str]]) -> set[str]:
    found = set(runs)
    while True:
        used = {folder for run in found for folder in uses[run]}
        parents = (used & uses.keys()) - found
        if not parents:
            return found
        found |= parents
