"""From the bytes of a user's file to its text: for recipes, templates, reward functions and data alike."""

import codecs
import io
import json
import re
from typing import IO

from tpu_engine.errors import BadInput

UNDECODED = re.compile("[\udc80-\udcff]")
"""What `errors="surrogateescape"` makes of a byte that does not decode."""

_CHUNK = 2**20


def decode(content: bytes, origin: str) -> str:
    """The text of a small file, with every line end as a line feed."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding_of(io.BytesIO(content))).read()
    except UnicodeError:
        raise BadInput(f"{origin} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8") from None


def encoding_of(file: IO[bytes]) -> str:
    """The encoding of a file that is open at its start."""
    start = file.read(4096)
    file.seek(0)
    encoding = json.detect_encoding(start)  # Tells UTF-8, UTF-16 and UTF-32 apart, in any text.
    if encoding != "utf-8":
        return encoding
    # That call needs a byte-order mark or an ASCII first character. UTF-16 with neither still has its zero bytes.
    zeros_first = start[0::2].count(0) - start[1::2].count(0)
    if abs(zeros_first) > len(start) / 16:
        return "utf-16-be" if zeros_first > 0 else "utf-16-le"
    return "cp1252" if _is_windows_1252(file) else encoding


def _is_windows_1252(file: IO[bytes]) -> bool:
    # Not left to a library: charset-normalizer, chardet and chardetng can all take a UTF-8 file with one damaged
    # row for Windows-1252, and so garble every other row. We promise to drop that row, and to refuse other scripts.
    chunk = file.read(_CHUNK)
    while chunk and chunk.isascii():
        chunk = file.read(_CHUNK)
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk + file.read(_CHUNK))
    invalid = len(UNDECODED.findall(text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if invalid <= 10 * valid:
        return False
    in_long_runs = sum(map(len, re.findall("[^\0-\x7f]{4,}", text)))  # Western accents come one or two at a time.
    return in_long_runs < invalid / 4
