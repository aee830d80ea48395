"""How the runs of one name stand: which were outranked in a sweep, and which did worse than their base.

`home` is the folder of all the runs of the name, STORE/runs/NAME.
"""

import contextlib
from typing import Any

from pydantic import BaseModel

from tpu_engine.storage import runs, store


class _RankedRun(BaseModel):
    run_dir: str | None


class _Ranking(BaseModel):
    """This is the part of a sweep's `result.json` that says which run won."""

    ended: str = ""
    runs: list[_RankedRun]
    """The best run comes first."""


class _Standing(BaseModel):
    """This is the part of a run's `result.json` that says how the run did."""

    status: str
    gain: float | None = None
    eval: dict[str, dict[str, Any]] = {}


def rankings(home: str) -> list[list[str]]:
    """List the sweeps of a name, oldest first, each as the folders of its runs, best first."""
    root, _, name = home.rsplit("/", 2)
    sweeps = []
    for folder in store.folders(store.join(root, "sweeps", name)):
        with contextlib.suppress(FileNotFoundError, ValueError):  # The runs' own statuses say much the same.
            sweeps.append(_Ranking.model_validate(store.read_json(store.join(folder, "result.json"))))
    sweeps.sort(key=lambda sweep: sweep.ended)
    # The runs are found by their fingerprints, since the store may have moved.
    return [[store.join(home, run.run_dir.rpartition("/")[2]) for run in sweep.runs if run.run_dir] for sweep in sweeps]


def outranked(home: str) -> set[str]:
    """Find the runs that lost the last sweep in which they took part. Running a recipe again does not change that."""
    losers: set[str] = set()
    for winner, *others in rankings(home):
        losers = losers.union(others) - {winner}
    return losers


def leading_run(home: str, candidates: list[str]) -> str | None:
    """Choose the newest candidate that is completed and not outranked.

    One that gained nothing on its base leads only if no other gained, and one that lost only if all did.
    """
    losers = outranked(home)
    order = {}
    for folder in candidates:
        standing = _read_standing(folder)
        if standing and standing.status == "completed" and folder not in losers:
            gain = _gain(standing)
            order[folder] = (gain is None or gain >= 0, gain is None or gain > 0, _created(folder))
    return max(order, key=lambda folder: order[folder], default=None)


def _read_standing(run_dir: str) -> _Standing | None:
    try:
        return _Standing.model_validate(store.read_json(store.join(run_dir, "result.json")))
    except (FileNotFoundError, ValueError):
        return None


def _gain(standing: _Standing) -> float | None:
    """Return a run's gain on its base. Earlier releases stored only the scores, led by `loss` or `reward`."""
    if standing.gain is not None:
        return standing.gain
    for name, sign in (("loss", -1), ("reward", 1)):
        if name in standing.eval.get("tuned", {}):
            return sign * round(standing.eval["tuned"][name] - standing.eval["base"][name], 5)
    return None


def _created(run_dir: str) -> str:
    try:
        return runs.read_lineage(run_dir).created
    except (FileNotFoundError, store.DamagedFile):
        return ""
