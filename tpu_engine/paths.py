"""A location is a plain string that names a path on this machine or a gs:// URI."""

import os
from typing import Any

from tpu_engine.errors import BadInput


def is_local(uri: str) -> bool:
    return "://" not in uri


def absolute(uri: str) -> str:
    return os.path.abspath(os.path.expanduser(uri)) if is_local(uri) else uri.rstrip("/")


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *parts])


def filesystem(uri: str) -> Any:
    import fsspec  # It comes late, since a host's agent seldom needs it.

    if is_local(uri):
        return fsspec.filesystem("file", auto_mkdir=True)
    if not uri.startswith("gs://"):
        raise BadInput(f"{uri}: a location is a path on this machine or a gs:// URI")
    # The class that fsspec would choose also calls Storage Control, which takes gRPC and a right of its own.
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(use_listings_cache=False)  # Other processes write here too.


def exists(uri: str) -> bool:
    return filesystem(uri).exists(uri)
