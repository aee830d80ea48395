"""`champion.json`: which run of a name is its champion, and which were before."""

from typing import Literal

from pydantic import BaseModel

from tpu_engine.storage import runs, store

FILE = "champion.json"
Action = Literal["promote", "promote by hand", "rollback"]


class Promotion(BaseModel):
    action: Action
    run: str
    time: str
    commit: str | None


class Succession(BaseModel):
    format: int = runs.FORMAT
    champions: list[str]
    """The fingerprints of the line of champions, oldest first."""
    history: list[Promotion]


def read_succession(home: str) -> Succession:
    """`home` is the folder of all the runs of one name."""
    try:
        return store.read_stored(store.join(home, FILE), Succession, runs.FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return Succession(champions=[], history=[])
    except store.DamagedFile as error:
        raise store.DamagedFile(f"{error}. `podtune runs promote RUN` names the champion anew") from None


def champion_of(home: str) -> str | None:
    champions = read_succession(home).champions
    return store.join(home, champions[-1]) if champions else None


def set_champion(run_dir: str, action: Action, commit: str | None) -> None:
    """One atomic write, so that a reader finds the old champion or the new."""
    home, _, fingerprint = run_dir.rpartition("/")
    succession = read_succession(home)
    if action == "rollback":
        earlier = succession.champions[: succession.champions.index(fingerprint)]
    else:
        earlier = [other for other in succession.champions if other != fingerprint]
    promotion = Promotion(action=action, run=fingerprint, time=runs.now(), commit=commit)
    changed = Succession(champions=[*earlier, fingerprint], history=[*succession.history, promotion])
    store.write_json(store.join(home, FILE), changed.model_dump())


def set_aside(home: str) -> str:
    """Move a damaged file out of the way, for a new line of champions to begin. Returns where it went."""
    kept = store.join(home, f"{FILE}.damaged")
    store.copy(store.join(home, FILE), kept)
    store.remove(store.join(home, FILE))
    return kept
