"""A text file, plain or gzipped, as its lines."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.record import MAX_ROW_CHARS, BadRow, check_expansion, too_large
from tpu_engine.errors import BadInput
from tpu_engine.recipe.decoding import UNDECODED, encoding_of


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """The file as text, with every line end as a line feed. Bytes that do not decode are kept for `undecoded`."""
    try:
        with _open_bytes(path) as file:
            encoding = encoding or encoding_of(file)
            file.seek(0)
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"the gzip data is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise BadInput(f"it is not {encoding} text throughout: {error}") from None


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        with gzip.open(file) as unpacked:
            while unpacked.read(2**20):
                check_expansion(unpacked.tell(), path.stat().st_size)
            unpacked.seek(0)
            yield unpacked


def lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large(number)
        yield line.lstrip("\ufeff")  # Files joined with `cat` have a byte-order mark at each seam.


def undecoded(text: str) -> BadRow | None:
    """Why a row is dropped, if some of its bytes did not decode."""
    if text.isascii() or not UNDECODED.search(text):
        return None
    return BadRow("bad_encoding", "its bytes are not valid text; save the file as UTF-8, or give the source `encoding`")
