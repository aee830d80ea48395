"""A run's standing says whether it is its name's champion, and how it came to be or ceased to be that."""

from typing import NamedTuple

from tasks.release.catalogue import StoredRun
from tasks.release.run_result import RunResult
from tpu_engine.storage import champions, store
from tpu_engine.storage.champions import Promotion


class Standing(NamedTuple):
    is_champion: bool = False
    history: str = ""  # These sentences tell of dated events alone, so they stay true where they cannot be rewritten.


def standing_of(run: StoredRun, result: RunResult) -> Standing:
    """Return the standing of the export that `result` describes."""
    try:
        history = champions.read_succession(run.home).history
    except store.DamagedFile:  # Whatever needs the champion says so.
        return Standing()
    own = [place for place, promotion in enumerate(history) if promotion.run == run.fingerprint]
    if not own:
        return Standing()
    promotion, *later = history[own[-1] :]
    sentences = [f"{_how(promotion, result)} on {_when(promotion)}."]
    if later:
        cause = "A rollback to" if later[0].action == "rollback" else "The run"
        sentences.append(f"{cause} {later[0].run} replaced it on {_when(later[0])}.")
    is_staged = (result.get("model_dir") or "").endswith("/staged/model")
    if is_staged:
        sentences.append("That was an earlier export than the one in this report.")
    return Standing(not later and not is_staged, " ".join(sentences))


def _how(promotion: Promotion, result: RunResult) -> str:
    if promotion.action == "rollback":
        return "Restored as the champion by a rollback"
    if promotion.action == "promote by hand":
        return "Promoted to champion by hand"
    return "Promoted to champion by the gate" if "gate" in result else "Promoted to champion"


def _when(promotion: Promotion) -> str:
    return f"{promotion.time[:10]} at {promotion.time[11:16]} UTC"
