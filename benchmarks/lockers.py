"""This writes the data of the lockers recipes: `python -m benchmarks.lockers`.

The questions are model-written. The demonstrations show how to call the tool, but open a locker at random. So which one
to open is left for RL to teach.
"""

import itertools
import json
import random
from pathlib import Path

from transformers.utils import get_json_schema

from deployments.environments.lockers import COLOURS, THINGS, Lockers

FOLDER = Path(__file__).parents[1] / "deployments" / "data"
DEMONSTRATIONS = 24
HELD_OUT = 24
OPENINGS = ("", "Hello. ", "Quick question: ", "I forgot. ", "Help me out. ")
QUESTIONS = (
    "What is in the {} locker?",
    "What does the {} locker hold?",
    "Tell me what lies in the {} locker.",
    "Which thing is inside the {} locker?",
)


def demonstration(question: str, draws: random.Random) -> dict[str, object]:
    call = {"name": "open_locker", "arguments": {"colour": draws.choice(COLOURS)}}
    thing = draws.choice(THINGS)
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "open_locker", "content": thing},
        {"role": "assistant", "content": f"The {thing}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(Lockers().open_locker)]}


def main() -> None:
    draws = random.Random(0)
    asked = itertools.product(OPENINGS, QUESTIONS, COLOURS)
    tasks = [{"prompt": opening + question.format(colour), "colour": colour} for opening, question, colour in asked]
    draws.shuffle(tasks)
    training = tasks[HELD_OUT:]
    files = {
        "eval": tasks[:HELD_OUT],
        "train": training,
        "demonstrations": [demonstration(task["prompt"], draws) for task in training[:DEMONSTRATIONS]],
    }
    for name, rows in files.items():
        (FOLDER / f"lockers.{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
