"""Writing a large file as its bytes arrive. In a bucket it goes up in parallel parts, which the service joins."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tpu_engine.storage import store

PART_BYTES = 2**23
PARTS_IN_FLIGHT = 8
MOST_SOURCES = 32  # Cloud Storage joins no more objects than this in one request.
PARTS_SUFFIX = ".parts"

OnStored = Callable[[int], None]


def write_stream(uri: str, blocks: Iterable[memoryview], on_stored: OnStored) -> str:
    """Write the blocks as one file, which appears only when it is whole, and return its sha256.

    `on_stored` is told the size of each part that has been stored, on any thread.
    """
    parts = _hashed_parts(blocks)
    if store.is_local(uri):
        return _write_local(uri, parts, on_stored)
    content, sha256 = next(parts)
    if len(content) == PART_BYTES:
        return _upload_in_parts(uri, itertools.chain([(content, sha256)], parts), on_stored)
    store.write_bytes(uri, content)
    on_stored(len(content))
    return sha256


def _hashed_parts(blocks: Iterable[memoryview]) -> Iterator[tuple[bytes, str]]:
    """Cut the bytes into parts, and yield each with the SHA-256 of all up to its end. Only the last part is short."""
    so_far = hashlib.sha256()
    pending = bytearray()
    for block in blocks:
        while len(block):
            room = PART_BYTES - len(pending)
            pending += block[:room]
            block = block[room:]
            if len(pending) == PART_BYTES:
                so_far.update(pending)
                yield bytes(pending), so_far.hexdigest()
                pending.clear()
    so_far.update(pending)
    yield bytes(pending), so_far.hexdigest()


def _write_local(uri: str, parts: Iterator[tuple[bytes, str]], on_stored: OnStored) -> str:
    sha256 = ""
    with store.writing(uri) as path, path.open("wb") as file:
        for content, sha256 in parts:  # noqa: B007
            on_stored(file.write(content))
    return sha256


def _upload_in_parts(uri: str, parts: Iterator[tuple[bytes, str]], on_stored: OnStored) -> str:
    """Upload the parts and join them. Each is named by its hash, so a killed writer's parts can be reused."""
    folder = uri + PARTS_SUFFIX
    uploaded = store.files(folder)

    def upload(name: str, content: bytes) -> None:
        if name not in uploaded:
            store.write_bytes(store.join(folder, name), content)
        on_stored(len(content))

    names = []
    in_flight: deque[Future[None]] = deque()
    with ThreadPoolExecutor(PARTS_IN_FLIGHT) as pool:
        for content, sha256 in parts:
            if len(in_flight) == PARTS_IN_FLIGHT:
                in_flight.popleft().result()
            if content:
                names.append(sha256)
                in_flight.append(pool.submit(upload, sha256, content))
        for future in in_flight:
            future.result()
        _compose(uri, [store.join(folder, name) for name in names], pool)
    store.remove(folder)
    return names[-1]


def _compose(uri: str, sources: list[str], pool: ThreadPoolExecutor) -> None:
    """Join objects into one, in several rounds if there are more than one request takes."""
    merge = store.filesystem(uri).merge
    while len(sources) > MOST_SOURCES:
        groups = [sources[start : start + MOST_SOURCES] for start in range(0, len(sources), MOST_SOURCES)]
        sources = [f"{group[-1]}.joined" for group in groups]
        list(pool.map(merge, sources, groups))
    merge(uri, sources)
