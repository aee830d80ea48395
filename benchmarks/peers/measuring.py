"""What accelerator.py and its two sides share. It imports no library, since each side may have a Python of its own."""

import json
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

MARK = "@measured "  # Libraries print to stdout too.
WARM_UP_STEPS = 2
TIMED_STEPS = 4
LEARNING_RATE = 1e-5
LORA_RANK = 16
LORA_ALPHA = 32

Figures = dict[str, Any]


class Case(NamedTuple):
    """A case is a model, with the shapes of its training step and of its sampling."""

    config: dict[str, Any]
    rows: int = 4
    length: int = 2048
    prompts: int = 32
    prompt_length: int = 128
    new_tokens: int = 128
    is_tiny: bool = False


def report(name: str, figures: Figures) -> None:
    print(MARK + json.dumps({name: figures}), flush=True)


def report_work(name: str, measure: Callable[[], Figures]) -> None:
    """Report a measurement or its failure, so that one which runs out of memory does not cost the next."""
    try:
        report(name, measure())
    except Exception as error:
        traceback.print_exc()
        report(name, {"failure": f"{type(error).__name__}: {error}".splitlines()[0][:200]})


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """Return what `run` gives, and its seconds. It must wait for the device."""
    began = time.perf_counter()
    result = run()
    return result, time.perf_counter() - began
