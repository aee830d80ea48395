"""From a file's bytes to its lines: gzip, text encodings and line ends."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tpu_engine.data.record import FREE_EXPANSION, MAX_EXPANSION, MAX_ROW_CHARS, BadRow
from tpu_engine.errors import BadInput

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK = 2**20


def decode(content: bytes, origin: str) -> str:
    """A small file, such as a recipe."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), _encoding(io.BytesIO(content))).read()
    except UnicodeError:
        raise BadInput(f"{origin} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Every line end reads as a line feed. Bytes that do not decode are kept, for `undecoded` to find."""
    with open(path, "rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    try:
        raw: Any = gzip.open(path) if is_gzip else open(path, "rb")  # noqa: SIM115
        with raw:
            while is_gzip and raw.read(_CHUNK):
                check_expansion(raw.tell(), os.path.getsize(path))
            raw.seek(0)
            encoding = encoding or _encoding(raw)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"the gzip data is damaged or cut short: {error}") from None
    except UnicodeError as error:
        raise BadInput(f"it is not {encoding} text throughout: {error}") from None


def check_expansion(expanded: int, compressed: int) -> None:
    if expanded > max(FREE_EXPANSION, MAX_EXPANSION * compressed):
        raise BadInput(
            f"it expands past the limit of {MAX_EXPANSION} times its size; if that is right, unpack it first"
        )


def lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large(number)
        yield line.lstrip("\ufeff")  # Files joined with `cat` have a byte-order mark at each seam.


def too_large(line: int) -> BadInput:
    return BadInput(f"line {line}: the row is larger than the limit of {MAX_ROW_CHARS:,} characters")


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not _UNDECODED.search(text):
        return None
    return BadRow("bad_encoding", "its bytes are not valid text; save the file as UTF-8, or give the source `encoding`")


def _encoding(raw: IO[bytes]) -> str:
    chunk = raw.read(_CHUNK)
    for bom, name in _BOMS.items():
        if chunk.startswith(bom):
            return name
    even, odd = chunk[0:4096:2].count(0), chunk[1:4096:2].count(0)
    if abs(even - odd) > len(chunk[:4096]) / 16:  # In UTF-16, every other byte of ASCII text is zero.
        return "utf-16-be" if even > odd else "utf-16-le"
    while chunk and chunk.isascii():
        chunk = raw.read(_CHUNK)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk + raw.read(_CHUNK))
    broken = len(_UNDECODED.findall(text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - broken
    # Western text has its accents one or two at a time. Longer runs are another script, which we do not guess at.
    in_runs = sum(map(len, re.findall("[^\0-\x7f]{4,}", text))) if broken else 0
    return "cp1252" if broken > 10 * valid and in_runs < broken / 4 else "utf-8"
