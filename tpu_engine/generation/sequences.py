"""These records say what is asked of the sampling engine, and what it has written so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from tpu_engine.data.images.patches import PlacedImage

LIKELIEST = 20  # `TokenScores` has this many of the likeliest tokens.


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


@dataclass(frozen=True)
class StopStrings:
    """An answer ends with the token that completes one of these strings."""

    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]

    def length_of(self, answer: list[int], checked: int) -> int | None:
        """Return the length at which the answer ends, if it does. Its first `checked` tokens do not end it."""
        # A token has at least a byte. One more leads the tail, since some tokenizers drop a first token's space.
        reach = max((len(string.encode()) for string in self.strings), default=0)
        if not self._is_in(answer[max(0, checked - reach) :]):
            return None
        return next((count for count in range(checked + 1, len(answer) + 1) if self._is_in(answer[:count])), None)

    def _is_in(self, ids: list[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 0.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float = 1.0
    group: int = 1  # Each prompt gets this many answers, which share its prefill.
    int8_cache: bool = False
    stop_strings: StopStrings | None = None
    scores: bool = False  # If true, each token comes with its `TokenScores`.
    candidates: int = 0  # If above 0, each token comes with a list of this length: see `draws.among_candidates`.


class TokenScores(NamedTuple):
    """These are the model's own log-probabilities at one place, before temperature, top-k and top-p."""

    log_prob: float  # This is of the token that was drawn.
    likeliest: dict[int, float]  # The likeliest token comes first.


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # They include the stop token, if one came.
    log_probs: list[float]  # They are taken at the sampling temperature, over any candidates.
    scores: list[TokenScores] = field(default_factory=list)
    candidates: list[list[int]] = field(default_factory=list)


class Seed(NamedTuple):
    """A sequence's draws depend on this and on their own number alone."""

    key: tuple[int, int]  # This is the data of a JAX key.
    stream: int  # Sequences with one key differ by this number.


@dataclass(eq=False)
class TokenSequence:
    """A sequence is a prompt with the model's answer, and perhaps with further turns of both."""

    tokens: list[int]
    sampling: Sampling
    seed: Seed
    images: tuple[PlacedImage, ...] = ()
    pauses: bool = False  # If true, it keeps its row when an answer ends, until it is resumed or removed.
    answer: Completion = field(default_factory=lambda: Completion([], []))  # This is the latest turn's.
    finish_reason: FinishReason | None = None
    draws: int = 0  # The model has written this many tokens, in all turns.
    cached: int = 0  # Its row's state is that after this many tokens.
    padding: int = 0  # Its prefills have computed this many tokens of padding.

    @property
    def pending(self) -> int:
        """Count the tokens that the model has yet to read."""
        return len(self.tokens) - self.cached

    @property
    def unread_images(self) -> list[PlacedImage]:
        return [placed for placed in self.images if placed.span.stop > self.cached]

    @property
    def prompt_key(self) -> tuple[list[int], list[str]]:
        """Sequences with equal keys can share a prefill."""
        return list(self.tokens), [placed.image.name for placed in self.images]

    def room(self, most_tokens: int) -> int:
        """Count the tokens that its answer may still get, if it is to have at most `most_tokens` in all."""
        return min(self.sampling.max_new_tokens - len(self.answer.ids), most_tokens - len(self.tokens))

    def append(self, new: Completion, most_tokens: int) -> None:
        """Add tokens to the answer, as far as it lasts, and note if it has ended."""
        count = len(new.ids)
        before = len(self.answer.ids)
        stops = self.sampling.stop_strings
        if stops and (length := stops.length_of(self.answer.ids + new.ids, before)):
            count = length - before
            self.finish_reason = FinishReason.STOP
        elif new.ids[-1] in self.sampling.stop_ids:
            self.finish_reason = FinishReason.STOP
        elif count == self.room(most_tokens):
            self.finish_reason = FinishReason.LENGTH
        self.tokens += new.ids[:count]
        self.draws += count
        self.answer.ids.extend(new.ids[:count])
        self.answer.log_probs.extend(new.log_probs[:count])
        self.answer.scores.extend(new.scores[:count])
        self.answer.candidates.extend(new.candidates[:count])
