"""Uploading an export's weights to the Hub, streamed from the store.

The Hub keeps a large file under its SHA-256, and a commit only names it. So one machine can upload what another
commits, and a file that has arrived is never sent again. Xet, the default way there, cannot be asked for a file by its
SHA-256. So until the commit, a receipt in the store says that a file has arrived.
"""

import contextlib
import contextvars
import hashlib
import io
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars

from tpu_engine.errors import BadInput
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.upload import Blob
from tpu_engine.storage import hub, store

FILES_IN_FLIGHT = 4
BLOCK_BYTES = 2**24
REMEDY = "set HF_TOKEN to a token that may write, or run `hf auth login`"


@contextlib.contextmanager
def naming_refusals(repo: str) -> Iterator[None]:
    """Turn an answer that a retry would get again, such as a full quota, into `BadInput`."""
    try:
        yield
    except HfHubHTTPError as error:
        if error.response.status_code in (400, 401, 403, 422):
            raise BadInput(f"publish: the Hub refuses {repo}: {error.server_message or REMEDY}") from None
        raise


def missing_blobs(repo: str, blobs: list[Blob]) -> list[Blob]:
    """List the files that the repository may lack, without reading any of them."""
    hashed = {blob.name: hub.LargeFile(sha256, blob.size) for blob in blobs if (sha256 := _known_sha256(blob))}
    if not hashed:
        return blobs
    with naming_refusals(repo):
        present = hub.known_to_lfs(repo, hashed.values())
    receipts = {name for folder in {blob.receipts for blob in blobs} for name in store.files(folder)}
    present |= {file.sha256 for file in hashed.values() if _receipt_name(repo, file.sha256) in receipts}
    return [blob for blob in blobs if blob.name not in hashed or hashed[blob.name].sha256 not in present]


def upload_blobs(repo: str, blobs: list[Blob]) -> None:
    """Upload the files that the repository lacks. They pass through memory in blocks, and never lie on a disk."""
    missing = missing_blobs(repo, blobs)
    sha256s = {blob.name: _known_sha256(blob) for blob in missing}
    to_hash = sum(blob.size for blob in missing if sha256s[blob.name] is None)
    progress = Progress("uploading to the Hub", to_hash + sum(blob.size for blob in missing))
    context = contextvars.copy_context()  # Whoever listens to the progress may need it.

    def upload(blob: Blob) -> str:
        sha256 = sha256s[blob.name] or _hash(blob, progress)
        hub.upload(repo, blob.name, hub.LargeFile(sha256, blob.size), _BlobReader(blob, progress))
        return store.join(blob.receipts, _receipt_name(repo, sha256))

    with naming_refusals(repo), disable_progress_bars(), ThreadPool(FILES_IN_FLIGHT) as pool:
        for receipt in pool.imap_unordered(lambda blob: context.copy().run(upload, blob), missing):
            store.write_bytes(receipt, b"")
    progress.advance(progress.total - progress.done)


def uploaded_file(blob: Blob) -> hub.LargeFile:
    """Return what a commit calls a file that `upload_blobs` has uploaded, on whichever machine."""
    sha256 = _known_sha256(blob)
    assert sha256
    return hub.LargeFile(sha256, blob.size)


def discard_receipts(blobs: list[Blob]) -> None:
    for folder in {blob.receipts for blob in blobs}:
        store.remove(folder)


def _receipt_name(repo: str, sha256: str) -> str:
    return store.digest([repo, sha256])


def _known_sha256(blob: Blob) -> str | None:
    if blob.sha256:
        return blob.sha256
    try:
        noted = store.read_bytes(blob.sha256_note).decode()
        return noted if len(bytes.fromhex(noted)) == hashlib.sha256().digest_size else None
    except (FileNotFoundError, ValueError):
        return None


def _hash(blob: Blob, progress: Progress) -> str:
    reader = _BlobReader(blob, progress)
    sha256 = hashlib.sha256()
    while block := reader.read(BLOCK_BYTES):
        sha256.update(block)
    store.write_bytes(blob.sha256_note, sha256.hexdigest().encode())
    return sha256.hexdigest()


class _BlobReader(io.BufferedIOBase):
    """This reader gives the Hub's client a file of the store. What is read for the first time counts as progress."""

    def __init__(self, blob: Blob, progress: Progress) -> None:
        self.blob = blob
        self.progress = progress
        self.position = 0
        self.furthest = 0
        self.block_start = 0
        self.block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.blob.size}[whence]
        self.position = origin + offset
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        end = self.blob.size if size is None or size < 0 else min(self.position + size, self.blob.size)
        parts = []
        while self.position < end:
            if not self.block_start <= self.position < self.block_start + len(self.block):
                self._fetch()
            parts.append(self.block[self.position - self.block_start : end - self.block_start])
            self.position += len(parts[-1])
        if parts and end > self.furthest:
            self.progress.advance(end - self.furthest)
            self.furthest = end
        return b"".join(parts)

    def _fetch(self) -> None:
        self.block_start = self.position
        self.block = store.read_bytes(self.blob.uri, self.position, min(self.position + BLOCK_BYTES, self.blob.size))
        if not self.block:
            raise store.DamagedFile(f"{self.blob.uri} has been cut short since it was exported")
