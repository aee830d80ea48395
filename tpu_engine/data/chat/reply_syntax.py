"""A chat template sets off the parts of the assistant's turn by marks, which may be tokens.

A reader sees sampled tokens as text in which each mark's token is one character that no decoding gives. So a mark that
the model only spells out, with ordinary tokens, stays text.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tpu_engine.data.chat.call_formats import CallFormat
from tpu_engine.data.chat.dialect import BREAK, any_of

FIRST_PLACEHOLDER = 0xD800  # A lone surrogate is half of a character.


@dataclass(frozen=True)
class ReplySyntax:
    """A syntax says how a turn is written. The default is that of raw text, which has no parts."""

    reasoning: tuple[str, str] | None = None
    """These two marks open and close the reasoning."""
    knows_reasoning: bool = False
    """This is true if the template has a place for reasoning. If not, `<think>` is the model's own text."""
    body: str | None = None
    """Where a turn is a series of messages, each under a header, this opens an answer's text.

    Each message then ends as the reasoning does.
    """
    calls: CallFormat | None = None
    lists_tools: bool = True
    """This is false if the template writes calls and no list of tools. A prompt then describes them itself."""
    end: str | None = None
    """This text ends the turn. It is None if the turn ends with a token at which sampling stops."""
    pads_answer: bool = False
    """This is true if the template puts white space of its own around an answer."""

    def marks(self) -> str:
        """Return all the marks that a reader looks for, joined into one text."""
        calls = [*self.calls.openings, self.calls.inner_marks] if self.calls else []
        return " ".join(filter(None, [*(self.reasoning or ()), self.body, self.end, *calls]))


class MarkedText:
    """This decodes tokens into the text that a reader of one syntax sees, and turns that text back into a person's."""

    def __init__(self, tokenizer: Any, syntax: ReplySyntax, specials: Collection[str], stops: Collection[int]) -> None:
        """Give each token that is a mark its own character. `specials` and `stops` are never shown."""
        self.tokenizer = tokenizer
        added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        sought = syntax.marks()
        marks = {n: text for n, text in added.items() if text in sought and (text in specials or _is_tag(text))}
        self._by_id = {number: chr(FIRST_PLACEHOLDER + i) for i, number in enumerate(marks)}
        self._by_text = {text: self._by_id[number] for number, text in marks.items()}
        self._any_mark = any_of(set(marks.values()))
        self._hidden = {number for number, text in added.items() if text in specials and number not in marks}
        self._hidden.update(stops)
        self._spelled = {ord(char): text for text, char in self._by_text.items()}
        self._shown = {char: "" if text in specials else text for char, text in self._spelled.items()}

    def decode(self, ids: Sequence[int]) -> str:
        pieces = []
        kept = (token for token in ids if token not in self._hidden)
        for is_mark, run in itertools.groupby(kept, self._by_id.__contains__):
            if is_mark:
                pieces += [self._by_id[token] for token in run]
            else:
                pieces.append(self.tokenizer.decode(list(run), clean_up_tokenization_spaces=False))
        return "".join(pieces)

    def marked(self, text: str) -> str:
        """Replace each mark in the text with its token's character, which undoes `spelled`."""
        return self._any_mark.sub(lambda found: self._by_text[found[0]], text).replace(BREAK, "")

    def spelled(self, marked: str) -> str:
        """Write every mark out, with `BREAK` inside those that the model only spelled with ordinary tokens."""
        escaped = self._any_mark.sub(lambda found: found[0][0] + BREAK + found[0][1:], marked)
        return escaped.translate(self._spelled)

    def shown(self, marked: str) -> str:
        """Return marked text as a person sees it, without its special tokens."""
        return marked.translate(self._shown)


def _is_tag(text: str) -> bool:
    return re.fullmatch(r"<.+>|\[.+\]", text) is not None
