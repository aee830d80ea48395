"""The bytes of a user's file become text here, for recipes, templates, functions and data alike. Nothing is guessed."""

import codecs
import io
from collections.abc import Iterable, Iterator

import webencodings

from tpu_engine.errors import BadInput


class NotText(Exception):
    """A line of a file is not text in the encoding in which it was read."""

    def __init__(self, line: int, encoding: str, has_zeros: bool) -> None:
        cause = ": it has zero bytes, which no text may have" if has_zeros else ""
        super().__init__(f"line {line} is not {encoding} text{cause}")
        self.has_zeros = has_zeros


def decode(content: bytes, origin: str) -> str:
    """Return the text of a small file that is in UTF-8 or has a byte-order mark, with every line end as a line feed."""
    try:
        return "".join(DecodedText([content]))
    except NotText as error:
        raise BadInput(f"{origin}: {error}; save it as UTF-8") from None


class DecodedText:
    """This yields a file's text in pieces, with every line end as a line feed.

    It raises `NotText` if the text ends early.

    A byte-order mark decides the encoding. Without one it is the given one, or else UTF-8.
    """

    def __init__(self, chunks: Iterable[bytes], encoding: str | None = None) -> None:
        codec = codecs.lookup(encoding or "utf-8")  # Python knows more encodings than the web does.
        self.chunks = chunks
        self.decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors="strict")
        self.newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self.line = 1

    @property
    def encoding(self) -> str:
        """This is Python's name for the encoding, which is known once the first piece is read."""
        return self.decoder.encoding.codec_info.name

    def __iter__(self) -> Iterator[str]:
        for chunk in self.chunks:
            yield self._decode(chunk, is_last=False)
        yield self._decode(b"", is_last=True)

    def _decode(self, chunk: bytes, is_last: bool) -> str:
        try:
            text = self.newlines.decode(self.decoder.decode(chunk, is_last), is_last)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self.encoding, "replace")
            line = self.line + self.newlines.decode(before, True).count("\n")
            has_zeros = "\0" in error.object.decode(self.encoding, "replace")
            raise NotText(line, self.encoding, has_zeros) from None
        except UnicodeError:  # `utf-16` raises this, for want of a mark that tells the order of its bytes.
            raise NotText(self.line, self.encoding, has_zeros=False) from None
        before, zero, _ = text.partition("\0")  # UTF-16 without a mark can be valid UTF-8, and is no such text.
        self.line += before.count("\n")
        if zero:
            raise NotText(self.line, self.encoding, has_zeros=True)
        return text
