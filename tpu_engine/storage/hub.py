"""Moving large files to and from the Hub in parts, because a model can be larger than a host's disk.

huggingface_hub's own calls download a file whole, and commit only a file that the same process has read. This module
puts its lower-level helpers together instead, and pyproject.toml holds the library to one minor version.
"""

import base64
import io
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.lfs import UploadInfo, post_lfs_batch_info
from huggingface_hub.utils import build_hf_headers, http_backoff, parse_ratelimit_headers

from tpu_engine.errors import PodtuneError

REQUEST_BYTES = 2**27  # A broken connection repeats this much.
SAMPLE_BYTES = 512  # The Hub tells a binary file by this much of its start.
MOST_WAITS = 3  # Each lasts until the end of the Hub's window of five minutes.

Answer = TypeVar("Answer")


class LargeFile(NamedTuple):
    """The Hub's large file storage knows a file by its SHA-256 and its size."""

    sha256: str
    size: int


def is_url(uri: str) -> bool:
    return uri.startswith(("https://", "http://"))


def within_rate_limit(request: Callable[[], Answer]) -> Answer:
    """Make a request, and repeat it once the account may ask again if the Hub says that it has asked too often.

    The library does this for the transfer of files, and not for its calls about repositories.
    """
    for _ in range(MOST_WAITS):
        try:
            return request()
        except HfHubHTTPError as error:
            limit = parse_ratelimit_headers(error.response.headers)
            if error.response.status_code != 429 or limit is None or limit.remaining:
                raise
            seconds = limit.reset_in_seconds + 1
            logging.getLogger(__name__).warning(f"The Hub's limit on requests is reached: waiting {seconds} s")
            time.sleep(seconds)
    return request()


class RemoteFile:
    """This reads ranges of a file on the Hub, on any thread, without downloading the rest.

    The Hub limits how often an account may ask for a file's URL, which it answers with a signed address in its
    storage. So it is asked once, and again when that address has expired, and all ranges are read from the storage.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.lock = threading.Lock()
        metadata = self._resolve()
        if metadata.size is None:
            raise PodtuneError(f"the Hub does not give the size of {url}")
        self.size = metadata.size
        self.address = metadata.location

    def read(self, start: int, end: int) -> bytearray:
        content = bytearray(end - start)
        for first in range(start, end, REQUEST_BYTES):
            last = min(first + REQUEST_BYTES, end)
            content[first - start : last - start] = self._read_part(first, last)
        return content

    def _resolve(self) -> hf.HfFileMetadata:
        # For the library's own `Accept`, the Hub describes a file in Xet's terms, and gives no address.
        return hf.get_hf_file_metadata(self.url, headers={"Accept": "*/*"}, retry_on_errors=True)

    def _read_part(self, start: int, end: int) -> bytes:
        address = self.address
        response = self._get(address, start, end)
        if response.is_client_error:
            response = self._get(self._renew(address), start, end)
        hf.hf_raise_for_status(response)
        if len(response.content) != end - start:
            raise PodtuneError(f"the server of {self.url} does not answer requests for ranges; put the model on gs://")
        return response.content

    def _renew(self, expired: str) -> str:
        with self.lock:
            if self.address == expired:  # Otherwise another thread has renewed it.
                self.address = self._resolve().location
            return self.address

    def _get(self, address: str, start: int, end: int) -> Any:
        is_on_hub = urlsplit(address)[:2] == urlsplit(self.url)[:2]
        headers = build_hf_headers(token=None if is_on_hub else False)  # The token goes to no other server.
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        return http_backoff("GET", address, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)


def known_to_lfs(repo: str, files: Iterable[LargeFile]) -> set[str]:
    """Ask Git LFS which of the files a repository has, and return their SHA-256s.

    It knows the files of every commit. It need not know one that went through Xet and has not been committed.
    """
    infos = [_upload_info(file) for file in files]
    answers, _, _ = post_lfs_batch_info(infos, token=None, repo_type="model", repo_id=repo)
    return {answer["oid"] for answer in answers if not answer.get("actions")}


def upload(repo: str, path: str, file: LargeFile, content: io.BufferedIOBase) -> None:
    """Upload a file's content without committing it, and without reading it a second time for its hash."""
    operation = hf.CommitOperationAdd(path, b"")
    operation.upload_info = _upload_info(file, content.read(SAMPLE_BYTES))
    content.seek(0)
    operation.path_or_fileobj = content  # type: ignore[assignment]
    _preupload(repo, [operation])


def commit(
    repo: str, message: str, uploaded: Mapping[str, LargeFile], contents: Mapping[str, bytes], deleted: Iterable[str]
) -> str:
    """Make a commit through the Hub's HTTP API, and return its id.

    It adds the files that some machine has `uploaded` and those whose `contents` are given, each under its path.
    """
    large = {**uploaded, **_upload_if_large(repo, contents)}
    lines: list[tuple[str, dict[str, Any]]] = [("header", {"summary": message, "description": ""})]
    lines += [("deletedFile", {"path": path}) for path in deleted]
    for path, file in large.items():
        lines.append(("lfsFile", {"path": path, "algo": "sha256", "oid": file.sha256, "size": file.size}))
    for path, content in contents.items():
        if path not in large:
            lines.append(("file", {"path": path, "encoding": "base64", "content": base64.b64encode(content).decode()}))
    body = "".join(json.dumps({"key": key, "value": value}) + "\n" for key, value in lines)

    def send() -> str:
        url = f"{constants.ENDPOINT}/api/models/{repo}/commit/{constants.DEFAULT_REVISION}"
        headers = build_hf_headers() | {"Content-Type": "application/x-ndjson"}
        response = hf.get_session().post(url, headers=headers, content=body)
        hf.hf_raise_for_status(response, endpoint_name="commit")
        return response.json()["commitOid"]

    return within_rate_limit(send)


def _upload_if_large(repo: str, contents: Mapping[str, bytes]) -> dict[str, LargeFile]:
    """Upload those of the files that the Hub keeps out of Git, such as a large tokenizer, and return them."""
    operations = [hf.CommitOperationAdd(path, content) for path, content in contents.items() if content]
    _preupload(repo, operations)
    return {
        operation.path_in_repo: LargeFile(operation.upload_info.sha256.hex(), operation.upload_info.size)
        for operation in operations
        if not operation.path_or_fileobj
    }


def _preupload(repo: str, operations: list[hf.CommitOperationAdd]) -> None:
    """Upload the files that the Hub takes for large ones, and empty their operations."""
    try:
        hf.HfApi().preupload_lfs_files(repo, operations, free_memory=True)
    except ConnectionError:  # hf_xet calls a refusal that too, and drops the Hub's reason, so the Hub is asked again.
        url = f"{constants.ENDPOINT}/api/models/{repo}/xet-write-token/{constants.DEFAULT_REVISION}"
        hf.hf_raise_for_status(http_backoff("GET", url, headers=build_hf_headers()))
        raise


def _upload_info(file: LargeFile, sample: bytes = b"") -> UploadInfo:
    return UploadInfo(sha256=bytes.fromhex(file.sha256), size=file.size, sample=sample)
