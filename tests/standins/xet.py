"""As much of Xet's storage as hf_xet needs to upload, after the protocol's specification in the Hub's documentation.

A client sends its bytes in xorbs, which are runs of compressed chunks, and then a shard, which says what chunks make
up each file. This storage grants no direct uploads and finds no duplicates, and a client then does without both.
"""

import itertools
import struct

import pyarrow as pa

PLAIN, LZ4, GROUPED_LZ4 = range(3)
RECORD = struct.Struct("<32s4I")  # Everything in a shard is a hash and four numbers.
LAST_FILE = b"\xff" * 32
HAS_PROOFS = 1 << 31


def chunks_of(xorb):
    chunks = []
    position = 0
    while position < len(xorb):
        header = xorb[position : position + 8]
        stored_size = int.from_bytes(header[1:4], "little")
        size = int.from_bytes(header[5:8], "little")
        position += len(header) + stored_size
        chunks.append(decompress(xorb[position - stored_size : position], header[4], size))
    return chunks


def decompress(stored, scheme, size):
    if scheme == PLAIN:
        return stored
    content = pa.decompress(stored, size, codec="lz4", asbytes=True)
    if scheme == LZ4:
        return content
    chunk = bytearray(size)  # The content has every fourth byte from the first on, then from the second, and so on.
    for offset in range(4):
        count = len(range(offset, size, 4))
        chunk[offset::4] = content[:count]
        content = content[count:]
    return bytes(chunk)


def files_of(shard, xorbs):
    """Yield each file of a shard as the SHA-256 that it claims and its content. `xorbs` has the chunks, by hash."""
    records = (RECORD.unpack_from(shard, offset) for offset in itertools.count(RECORD.size, RECORD.size))
    for file_hash, flags, count, *_ in records:
        if file_hash == LAST_FILE:
            return
        terms = list(itertools.islice(records, count))
        content = b"".join(chunk for xorb, _, _, start, end in terms for chunk in xorbs[as_text(xorb)][start:end])
        *_, (sha256, *_) = itertools.islice(records, count + 1 if flags & HAS_PROOFS else 1)
        yield as_text(sha256), content


def as_text(digest):
    """Xet writes a hash as four little-endian numbers."""
    return "".join(f"{number:016x}" for number in struct.unpack("<4Q", digest))
