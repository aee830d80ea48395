"""Open a text file, plain or gzipped, and read its lines within the limits on size."""

import contextlib
import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.record import MAX_ROW_CHARS, check_expansion, too_large
from tpu_engine.errors import BadInput
from tpu_engine.recipe.decoding import DecodedText


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open the file as text, with every line end as a line feed. `NotText` is raised before any of it is handed out."""
    try:
        with _open_bytes(path) as file:
            text = DecodedText(iter(functools.partial(file.read, 2**20), b""), encoding)
            for _ in text:
                pass
            file.seek(0)
            yield io.TextIOWrapper(file, text.encoding)  # The readers go back to the start, which a stream cannot.
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"the gzip data is damaged or cut short: {error}") from None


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
