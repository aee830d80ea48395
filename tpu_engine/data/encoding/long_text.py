"""Tokenise a long text a window at a time, to the ids that it would get in one piece.

The tokenizer needs over 100 bytes for each character that it is given at once. Tokens near a window's edges may be
wrong, so windows overlap, and are joined only where both give the same tokens. Where they do not, the window grows.
"""

import bisect
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

WINDOW_CHARS = 2**17
# The windows overlap by four margins, must agree on the middle two, and are joined between those.
MARGIN_CHARS = 2**10
STARTS_TRIED = 128  # In a run of one character, a window has the same tokens only if it starts in step with them.


@dataclass(frozen=True)
class LongEncoding:
    """This stands in for the tokenizer's `Encoding`, at four bytes a token."""

    ids: "array[int]"
    places: dict[int, int]
    """This maps each character that was asked for to the token that holds it or, if none does, to the next."""

    def __len__(self) -> int:
        return len(self.ids)

    def char_to_token(self, char: int) -> int:
        return self.places[char]


class _Window:
    """A window has the tokens of `text[start:end]`. Its methods count characters from the start of the whole text."""

    def __init__(self, backend: Any, text: str, start: int, end: int) -> None:
        self.start = start
        self.end = end
        # Unlike `encode`, this lets other threads run.
        (self.encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)

    def token_end(self, token: int) -> int:
        return self.start + self.encoding.token_to_chars(token)[1]

    def tokens_before(self, char: int) -> int:
        return bisect.bisect(range(len(self.encoding)), char, key=self.token_end)

    def around(self, char: int) -> list[tuple[int, int]]:
        """Return the id and the end of each token within a margin of the character."""
        ids = self.encoding.ids
        near = range(self.tokens_before(char - MARGIN_CHARS), self.tokens_before(char + MARGIN_CHARS))
        return [(ids[token], self.token_end(token)) for token in near]


def encode_long(backend: Any, text: str, chars: Iterable[int] = ()) -> LongEncoding:
    """Return all of the text's ids, and the tokens at `chars`. `backend` is a `Tokenizer` that does not truncate."""
    ids = array("i")
    places = {}
    waiting = sorted(chars, reverse=True)
    window = _Window(backend, text, 0, WINDOW_CHARS)
    done = 0  # The window before this one has already given so many of its first tokens.
    while True:
        is_last = window.end >= len(text)
        seam = window.end - 2 * MARGIN_CHARS
        next_start = None if is_last else _next_start(backend, text, window, seam)
        if next_start is None and not is_last:
            window = _Window(backend, text, window.start, 2 * window.end - window.start)
            continue
        while waiting and (is_last or waiting[-1] < seam):
            char = waiting.pop()
            places[char] = len(ids) + window.tokens_before(char) - done
        if next_start is None:
            ids.extend(window.encoding.ids[done:])
            return LongEncoding(ids, places)
        ids.extend(window.encoding.ids[done : window.tokens_before(seam)])
        window = _Window(backend, text, next_start, next_start + WINDOW_CHARS)
        done = window.tokens_before(seam)


def _next_start(backend: Any, text: str, window: _Window, seam: int) -> int | None:
    """Find where the next window can start so that it has this one's tokens around the seam, or return None."""
    if text[seam : seam + MARGIN_CHARS].isspace():  # How a run of spaces is split depends on what ends it.
        return None
    expected = window.around(seam)
    if not expected:
        return None
    if not isinstance(backend.model, BPE):  # Other models weigh a word as a whole, so it must have ended.
        first = window.encoding.token_to_word(window.tokens_before(seam))
        if first == window.encoding.token_to_word(window.tokens_before(seam + MARGIN_CHARS)):
            return None
    earliest = seam - 2 * MARGIN_CHARS
    for start in range(earliest, earliest + STARTS_TRIED):
        if _Window(backend, text, start, window.end + MARGIN_CHARS).around(seam) == expected:
            return start
    return None
