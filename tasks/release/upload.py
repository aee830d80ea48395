"""The publish stage sends a verified export to the Hub in one commit, once its weights are there."""

import fnmatch
import json
import re
from typing import Any, NamedTuple

from huggingface_hub import HfApi
from huggingface_hub.utils import disable_progress_bars

from tpu_engine.errors import BadInput
from tpu_engine.protocol.results import Publication
from tpu_engine.protocol.stages.upload import Blob
from tpu_engine.recipe.schema import Publish
from tpu_engine.storage import exports, hub, store
from tpu_engine.storage.model_files import INDEX, SETTINGS_FILES
from tpu_engine.storage.records import StageRecord
from tpu_engine.weights.export.upload import discard_receipts, naming_refusals, uploaded_file

# Left from an earlier model in the same repository, these would be loaded in place of the new one's.
REPLACED = ("model*.safetensors", INDEX, "adapter/*", *SETTINGS_FILES)
# transformers and PEFT note where they loaded something from in settings with such names.
PLACE_KEY = re.compile(r".*_(path|file|dir)")
HUB_ID_OR_FILE_NAME = re.compile(r"(\w[\w.-]*(/\w[\w.-]*)?)?")
ADAPTER_BASE = "base_model_name_or_path"


class Repository(NamedTuple):
    id: str
    url: str
    files: list[str]


class Contents(NamedTuple):
    """These are an export's files, as they will lie in the repository."""

    weights: list[Blob]
    side_files: dict[str, str]  # Each file's name maps to its URI.


def open_repository(settings: Publish) -> Repository:
    """Open the Hub repository to publish to, and create it if it does not exist."""
    api = HfApi()
    with naming_refusals(settings.repo):
        repo = hub.within_rate_limit(lambda: api.create_repo(settings.repo, private=settings.private, exist_ok=True))
        info = hub.within_rate_limit(lambda: api.model_info(repo.repo_id))
    if settings.private and info.private is False:
        raise BadInput(f"publish: {repo.repo_id} exists and is public; make it private, or set publish.private: false")
    return Repository(repo.repo_id, repo.url, [file.rfilename for file in info.siblings or ()])


def contents_of(run_dir: str, folder: str, exported: StageRecord) -> Contents:
    """Sort an export's files into weights and side files. `folder` is the run's own, or its staging folder."""
    contents = Contents([], {})
    receipts = store.join(run_dir, "uploaded")
    for path, size in exported.files().items():
        if path.startswith(f"{exports.PAIRS}/"):
            continue
        name = path.removeprefix("model/")
        uri = store.join(folder, path)
        if not name.endswith(".safetensors"):
            contents.side_files[name] = uri
        elif sha256 := exported.sha256.get(path):
            contents.weights.append(Blob(name=name, uri=uri, size=size, receipts=receipts, sha256=sha256))
        else:
            note = store.join(run_dir, "sha256", store.file_digest(uri))
            contents.weights.append(Blob(name=name, uri=uri, size=size, receipts=receipts, sha256_note=note))
    return contents


def commit(repo: Repository, contents: Contents, card: str, fingerprint: str) -> Publication:
    """Commit the card and an export whose weights have been uploaded."""
    side_files = {name: public_content(name, store.read_bytes(uri)) for name, uri in contents.side_files.items()}
    side_files["README.md"] = card.encode()
    weights = {blob.name: uploaded_file(blob) for blob in contents.weights}
    added = {*weights, *side_files}
    stale = [
        name for name in repo.files if name not in added and any(fnmatch.fnmatch(name, pattern) for pattern in REPLACED)
    ]
    try:
        with naming_refusals(repo.id), disable_progress_bars():
            made = hub.commit(repo.id, f"podtune run {fingerprint}", weights, side_files, stale)
    except BadInput as refusal:  # The Hub may have dropped files that went uncommitted for long.
        discard_receipts(contents.weights)
        raise BadInput(f"{refusal}\nIf it lacks some of the weights, publishing again uploads them anew.") from None
    discard_receipts(contents.weights)
    return {"repo": repo.id, "url": repo.url, "commit": made}


def tag(published: Publication, name: str) -> str:
    repo = published["repo"]
    hub.within_rate_limit(lambda: HfApi().create_tag(repo, tag=name, revision=published["commit"], exist_ok=True))
    return name


def public_content(name: str, content: bytes) -> bytes:
    """Return a settings file without the paths of this machine or of a bucket.

    A file that names no path keeps its bytes. A vocabulary's keys are tokens, so only settings are searched.
    """
    if not name.endswith(("config.json", "special_tokens_map.json")):
        return content
    settings = json.loads(content)
    public = _without_paths(settings)
    return content if public == settings else json.dumps(public, indent=2).encode() + b"\n"


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for key, item in value.items():
        if not _is_path(key, item):
            public[key] = _without_paths(item)
        elif key == ADAPTER_BASE:  # PEFT writes null too. The folder's bare name would be taken for a Hub id.
            public[key] = None
    return public


def _is_path(key: str, value: Any) -> bool:
    return bool(PLACE_KEY.fullmatch(key)) and isinstance(value, str) and not HUB_ID_OR_FILE_NAME.fullmatch(value)
