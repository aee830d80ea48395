"""A name's `champion.json` records which of its runs is the champion, and which were champions before."""

from typing import Literal

from pydantic import BaseModel

from tpu_engine.storage import runs, store

FILE = "champion.json"
Action = Literal["promote", "promote by hand", "rollback"]


class Promotion(BaseModel):
    """A promotion is one entry in the history of a name's champions."""

    action: Action
    run: str
    time: str
    commit: str | None


class Succession(BaseModel):
    """A succession is the content of `champion.json`."""

    format: int = runs.FORMAT
    champions: list[str]
    """These are the fingerprints of the champions, oldest first."""
    history: list[Promotion]


def read_succession(home: str) -> Succession:
    """Read the champions of a name, whose runs all lie in the folder `home`."""
    try:
        return store.read_stored(store.join(home, FILE), Succession, runs.FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return Succession(champions=[], history=[])
    except store.DamagedFile as error:
        raise store.DamagedFile(f"{error}. `podtune runs promote RUN` names the champion anew") from None


def champion_of(home: str) -> str | None:
    """Return the folder of a name's champion, or None if it has none."""
    champions = read_succession(home).champions
    return store.join(home, champions[-1]) if champions else None


def set_champion(run_dir: str, action: Action, commit: str | None) -> None:
    """Make a run the champion of its name. The write is atomic, so a reader finds the old champion or the new."""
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
    """Move a damaged `champion.json` away, so that a new line of champions can begin, and return where it went."""
    kept = store.join(home, f"{FILE}.damaged")
    store.copy(store.join(home, FILE), kept)
    store.remove(store.join(home, FILE))
    return kept
