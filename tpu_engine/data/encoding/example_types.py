"""An example type says how a method makes one example of a row's tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN
from tpu_engine.recipe.data import Data

SCORED_TOKEN = np.dtype([*TOKEN.descr, ("margin", "<f4")])


class StoredExamples(Protocol):
    """This gives the examples of a data set by their numbers, before they are packed."""

    @property
    def index(self) -> np.ndarray: ...

    def tokens(self, example: int) -> np.ndarray: ...

    def token_bytes(self, examples: np.ndarray) -> bytes: ...


@dataclass(frozen=True)
class ExampleType:
    name: str
    """Methods whose example types have the same name share prepared data."""
    answers: int
    """An example holds so many of a row's answers. A packed row has `max_length` tokens of room for each."""
    example: Callable[[list[np.ndarray], Data], tuple[np.ndarray, int]]
    """This takes the tokens of the prompt with each answer, and returns the example and how many tokens were cut."""
    token: np.dtype = TOKEN
    has_margin: bool = False
    """If true, a row's `margin` is read, and kept at its first token."""
    is_only_read: bool = False
    """If true, the model reads the answers and never writes one, so no generation prompt comes before them."""
    is_judged: bool = False
    """If true, a row's `label` says whether its answer is good. A pair is then a good example and a bad one."""
    is_task: bool = False
    """If true, an environment reads the row. So it needs no prompt, and its columns tell it from other rows."""
    complete: Callable[[StoredExamples, np.ndarray, int], StoredExamples] = lambda stored, numbers, seed: stored
    """This fills in the fields that depend on other examples, given the numbers of all those on the same side."""

    @property
    def prompts_only(self) -> bool:
        return self.answers == 0

    @property
    def takes_text(self) -> bool:
        """Return whether a row may be plain text, with no prompt."""
        return self.answers == 1 and not self.is_judged

    @property
    def learns_from_pairs(self) -> bool:
        """Return whether the method needs bad answers beside the good ones."""
        return self.answers == 2 or self.is_judged

    def widest_row(self, data: Data) -> int:
        """Return the most tokens that a prepared row can have."""
        return data.max_length * self.answers if self.answers else data.max_length - data.completion_length


def prompt_alone(sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
    """Make an example of a prompt alone, cut so that there is room for the model's answer."""
    (whole,) = sequences
    tokens = _cut(whole, data.prompt_room, data, keep_end=data.truncation != "keep_start")
    return tokens, len(whole) - len(tokens)


def single(sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
    """Make an example of a prompt with one answer. Nothing predicts the first token, so that is no label."""
    (whole,) = sequences
    tokens = _cut(whole, data.max_length, data, keep_end=data.truncation == "keep_end")
    tokens["supervised"][:1] = False
    if not tokens["supervised"].any():
        raise BadRow("no_labels", f"nothing to train on is within data.max_length; the row has {len(whole)} tokens")
    return tokens, len(whole) - len(tokens)


def piece_lengths(length: int, max_length: int) -> list[int]:
    """Return the lengths of the examples that a long text is split into.

    Nothing predicts an example's first token, so a last piece of one token takes another from the one before it.
    """
    full, rest = divmod(length, max_length)
    lengths = [max_length] * full
    if rest == 1 and full and max_length > 2:
        lengths[-1] -= 1
        rest += 1
    return [*lengths, rest] if rest else lengths


def in_pieces(tokens: np.ndarray, max_length: int) -> np.ndarray:
    """Return a long text's tokens, with no label where one of its pieces starts."""
    starts = np.cumsum([0, *piece_lengths(len(tokens), max_length)[:-1]])
    tokens["supervised"][starts] = False
    return tokens


def pair(sequences: list[np.ndarray], data: Data, to_the_end: bool = False) -> tuple[np.ndarray, int]:
    """Make an example that has the prompt once, and then each of the two answers.

    Each answer is led by the prompt's last token, from which its first is predicted. `to_the_end` keeps what the
    template puts after the last label, because a classifier reads the very last token.
    """
    shared = min(int(tokens["supervised"].argmax()) for tokens in sequences)
    differs = np.flatnonzero(sequences[0]["ids"][:shared] != sequences[1]["ids"][:shared])
    shared = int(differs[0]) if len(differs) else shared
    if not shared:
        raise BadRow("empty_prompt", "chosen and rejected share no prompt token")
    answers = [tokens[shared:] if to_the_end else to_last_label(tokens)[shared:] for tokens in sequences]
    full_size = shared + sum(map(len, answers))

    answers = [_cut(answer, data.max_completion_length, data) for answer in answers]
    # Left to itself, the prompt gives way to the answers, but not below half of the room.
    room = max(data.max_length - max(map(len, answers)), data.max_prompt_length or data.max_length // 2)
    room = min(room, data.max_prompt_length or room, data.max_length - 1)
    prompt = _cut(sequences[0][:shared], room, data, keep_end=data.truncation != "keep_start")
    answers = [_cut(answer, data.max_length - len(prompt), data) for answer in answers]
    if np.array_equal(answers[0]["ids"], answers[1]["ids"]):
        raise BadRow("identical_answers", "chosen and rejected have the same tokens, as far as the length limits allow")
    if not all(answer["supervised"].any() for answer in answers):
        raise BadRow("no_labels", "nothing of an answer is within the length limits")

    branches = [prompt[:-1], *(np.concatenate([prompt[-1:], answer]) for answer in answers)]
    tokens = np.concatenate(branches)
    tokens["branches"] = np.repeat(range(len(branches)), [len(branch) for branch in branches])
    return tokens, full_size - (len(tokens) - 1)


def last_answer_start(tokens: np.ndarray) -> int:
    """Return where the last stretch of supervised tokens begins."""
    return int(np.flatnonzero(np.diff(tokens["supervised"].astype(np.int8), prepend=0) == 1)[-1])


def reaches_last_answer(example: np.ndarray, whole: np.ndarray) -> bool:
    """Return whether truncation has left an example the start of the last answer in `whole`, and some of its prompt."""
    first = example[example["branches"] < 2]
    if not whole["supervised"].any():
        return False
    kept = first["ids"][last_answer_start(first) :]
    return np.array_equal(kept, whole["ids"][last_answer_start(whole) :][: len(kept)])


def to_last_label(tokens: np.ndarray) -> np.ndarray:
    return tokens[: np.flatnonzero(tokens["supervised"])[-1] + 1]


def _cut(tokens: np.ndarray, limit: int | None, data: Data, keep_end: bool = False) -> np.ndarray:
    if limit is None or len(tokens) <= limit:
        return tokens
    if data.truncation == "drop":
        raise BadRow("too_long", f"{len(tokens)} tokens do not fit in {limit}, and data.truncation is drop")
    return tokens[-limit:] if keep_end else tokens[:limit]


SINGLE = ExampleType("single", 1, single)
PAIR = ExampleType("pair", 2, pair)
SCORED_PAIR = ExampleType(
    "scored", 2, functools.partial(pair, to_the_end=True), SCORED_TOKEN, has_margin=True, is_only_read=True
)
PROMPT = ExampleType("prompt", 0, prompt_alone)
TASK = ExampleType("task", 0, prompt_alone, is_task=True)
