"""Finding a model on the Hub, in a folder or on gs://, and pinning it to its content."""

import contextlib
import fnmatch
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from tpu_engine.errors import BadInput, SourceChanged
from tpu_engine.storage import hub, store

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
# An export copies these from its source. Weights in other formats, code and the source's card stay behind.
SIDE_FILES = (*SETTINGS_FILES, "LICENSE*", "NOTICE*")
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PICKLE = "pytorch_model.bin"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_FOLDER = "adapter/"  # A published model has its adapter here.


def is_hub_id(source: str) -> bool:
    return store.is_local(source) and not Path(source).is_absolute()


@dataclass(frozen=True)
class PinnedModel:
    """A pinned model is a fixed version of a model's files, together with the changes that a recipe makes to it.

    Its side files are all that goes with the weights: the config, the tokenizer, the chat templates and the licence.
    """

    source: str
    revision: str | None
    names: tuple[str, ...]
    changed: str | None = None  # The files of this local folder take the place of the side files.
    has_weights: bool = True
    by_ranges: bool = False  # If set, safetensors files stay on the Hub, and only parts of them are read.
    adapter: "PinnedAdapter | None" = None
    new_tokens: range = range(0)  # These are the ids that `model.add_tokens` made.
    stored_config: str | None = None  # It describes the weight files, if an adapter or new tokens changed the config.
    stamp: str = ""  # It changes when a folder's files do. A commit on the Hub never changes, and needs none.

    def uri(self, name: str) -> str:
        """Return where to read one of the files. A Hub file is downloaded first, unless it is read by ranges."""
        if self.changed and name in self.side_files():
            return store.join(self.changed, name)
        if not is_hub_id(self.source):
            return store.join(self.source, name)
        if self.by_ranges and name.endswith(".safetensors"):
            cached = hf.try_to_load_from_cache(self.source, name, revision=self.revision)
            return cached if isinstance(cached, str) else hf.hf_hub_url(self.source, name, revision=self.revision)
        with _explaining_hub_errors(self.source):
            return hf.hf_hub_download(self.source, name, revision=self.revision)

    def side_files(self) -> list[str]:
        names = store.files(self.changed) if self.changed else self.names
        return [name for name in names if _matches(name, SIDE_FILES)]

    def has_weight_files(self) -> bool:
        return any(name.removesuffix(".index.json") in (SINGLE, PICKLE) for name in self.names)

    def has_safetensors(self) -> bool:
        """Tell whether the weights are in safetensors files, of which parts can be read without the rest."""
        return self.has_weights and (SINGLE in self.names or INDEX in self.names)

    def weight_files(self) -> list[str]:
        if not self.has_weights:
            return []
        for single in (SINGLE, PICKLE):
            if single in self.names:
                return [single]
            index = f"{single}.index.json"
            if index in self.names:
                return self._shards(index)
        raise BadInput(f"{self.source} has no {SINGLE}, no {INDEX} and no pytorch_model.bin")

    def _shards(self, index: str) -> list[str]:
        try:
            names = sorted(set(store.read_json(self.uri(index))["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInput(f"{self.source}: {index} is damaged") from None
        if missing := [name for name in names if name not in self.names]:
            raise BadInput(f"{self.source} lacks {missing[0]}, which {index} lists")
        return names

    def is_readable_by_hosts(self, store_root: str) -> bool:
        """Tell whether remote hosts can read the weights by ranges. They share only the store with this machine."""
        if not self.has_safetensors() or not self._is_shared(store_root):
            return False
        if self.adapter:
            return self.adapter.weight_file() == ADAPTER_FILE and self.adapter.files._is_shared(store_root)
        return True

    def _is_shared(self, store_root: str) -> bool:
        if is_hub_id(self.source):
            return not constants.HF_HUB_OFFLINE
        return not store.is_local(self.source) or store.inside(store_root, self.source) is not None

    def side_digest(self) -> str:
        """Return a digest of the config, the tokenizer and the other side files."""
        return self._digest(self.side_files())

    def digest(self) -> str:
        """Return a digest of the whole model. Once taken, it stays the same, whatever becomes of the files."""
        return self._first_digest

    @functools.cached_property
    def _first_digest(self) -> str:
        if not self.has_weights:
            return store.digest([self.side_digest(), "from scratch"])
        own = self._digest(self.side_files() + self.weight_files())
        return store.digest([own, self.adapter.digest(), self.adapter.is_merged]) if self.adapter else own

    def _digest(self, names: list[str]) -> str:
        content = self.revision or {name: store.file_digest(self.uri(name)) for name in names}
        return store.digest([content, Path(self.changed).name] if self.changed else content)

    def whole_stamp(self) -> str:
        """Two processes that find the same stamp have pinned the same files of the model and of its adapter."""
        return self.stamp + (self.adapter.files.stamp if self.adapter else "")

    def require_unchanged(self) -> None:
        """Raise `SourceChanged` if the files have changed since they were pinned.

        Call this after reading them. What was made from other files must not be kept under this model's digest.
        """
        if self.stamp and _stamp(store.listing(self.source)) != self.stamp:
            raise SourceChanged(self.source)
        if self.adapter:
            self.adapter.files.require_unchanged()

    def side_folder(self) -> Path:
        """Return a local folder with the config and the tokenizer, for transformers to read."""
        folder = Path(self.changed or self.source)
        if folder.is_absolute():
            return folder
        return cached_folder(self.side_digest(), lambda folder: copy_side_files(self, folder))


@dataclass(frozen=True)
class PinnedAdapter:
    """A pinned adapter is a fixed version of a PEFT adapter's files, among those of a folder or a repository."""

    files: PinnedModel
    folder: str = ""
    is_merged: bool = True  # If it is not merged, its LoRA factors stay beside the weights and go on training.

    def uri(self, name: str) -> str:
        return self.files.uri(self.folder + name)

    def side_files(self) -> list[str]:
        """List the tokenizer's files and the generation settings, if the adapter was saved with them."""
        inside = [name.removeprefix(self.folder) for name in self.files.names if name.startswith(self.folder)]
        return [name for name in inside if goes_with_adapter(name)]

    def weight_file(self) -> str:
        for name in (ADAPTER_FILE, "adapter_model.bin"):
            if self.folder + name in self.files.names:
                return name
        raise BadInput(f"{self.files.source} has an {ADAPTER_CONFIG}, and no {ADAPTER_FILE}")

    def weight_uri(self, by_ranges: bool) -> str:
        return replace(self.files, by_ranges=by_ranges).uri(self.folder + self.weight_file())

    def digest(self) -> str:
        names = [ADAPTER_CONFIG, self.weight_file(), *self.side_files()]
        return store.digest(self.files.revision or {name: store.file_digest(self.uri(name)) for name in names})


def copy_side_files(source: PinnedModel | PinnedAdapter, folder: Path) -> None:
    for name in source.side_files():
        store.write_bytes(str(folder / name), store.read_bytes(source.uri(name)))


def goes_with_adapter(side_file: str) -> bool:
    """Tell whether a side file belongs in an adapter's folder.

    A config.json would make the folder a model's, and the licence is the base's.
    """
    return side_file != "config.json" and _matches(side_file, SETTINGS_FILES)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return not name.endswith(".py") and any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def cached_folder(name: str, write: Callable[[Path], None]) -> Path:
    """Return the folder of this name in the local cache, which `write` fills if it is not there yet."""
    folder = store.cache_dir("models").absolute() / name
    if not folder.exists():
        partial = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            write(partial)
            with contextlib.suppress(OSError):  # Another stage got there first.
                partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def pin_model(source: str, revision: str | None = None, needs_config: bool = True) -> PinnedModel:
    """Resolve a Hub id to a commit, or a folder to the files that it holds now."""
    if is_hub_id(source):
        with _explaining_hub_errors(source):
            model = _pin_on_hub(source, revision)
    elif revision:
        raise BadInput(f"model.revision applies to Hub models, and {source} is a folder")
    elif not store.exists(source):
        raise BadInput(f"model.source: no folder at {source}")
    else:
        listing = store.listing(source)
        model = PinnedModel(source, None, tuple(listing), stamp=_stamp(listing))
    if needs_config and "config.json" not in model.names:
        raise BadInput(f"model.source: {source} has no config.json")
    return model


def _stamp(listing: dict[str, store.ListedFile]) -> str:
    """Digest the stamps of the model's own files. Other files of its folder, such as logs, may change as they like."""

    def is_of_model(name: str) -> bool:
        name = name.removeprefix(ADAPTER_FOLDER)
        is_weights = "/" not in name and name.removesuffix(".index.json").endswith((".safetensors", ".bin"))
        return is_weights or _matches(name, (*SIDE_FILES, ADAPTER_CONFIG))

    return store.digest({name: file.stamp for name, file in listing.items() if is_of_model(name)})


def pin_adapter(source: str, revision: str | None) -> PinnedAdapter:
    with blaming("model.adapter", "model.adapter_revision"):
        files = pin_model(source, revision, needs_config=False)
    for folder in ("", ADAPTER_FOLDER):
        if folder + ADAPTER_CONFIG in files.names:
            return PinnedAdapter(files, folder)
    raise BadInput(f"model.adapter: {source} has no {ADAPTER_CONFIG}")


@contextlib.contextmanager
def blaming(source_key: str, revision_key: str) -> Iterator[None]:
    """Make the errors about a model name the keys that it came from."""
    try:
        yield
    except BadInput as error:
        raise BadInput(str(error).replace("model.source", source_key).replace("model.revision", revision_key)) from None


def _pin_on_hub(source: str, revision: str | None) -> PinnedModel:
    if constants.HF_HUB_OFFLINE:
        known = ("config.json", ADAPTER_CONFIG, ADAPTER_FOLDER + ADAPTER_CONFIG)
        cached = (name for name in known if isinstance(hf.try_to_load_from_cache(source, name, revision=revision), str))
        name = next(cached, "config.json")
        snapshot = Path(hf.hf_hub_download(source, name, revision=revision).removesuffix(name))
        return PinnedModel(source, snapshot.name, tuple(store.files(str(snapshot))))
    if revision and store.exists(_listing_path(source, revision)):
        return PinnedModel(source, revision, tuple(store.read_json(_listing_path(source, revision))["names"]))
    info = hub.within_rate_limit(lambda: hf.HfApi().model_info(source, revision=revision))
    names = tuple(file.rfilename for file in info.siblings or ())
    store.write_json(_listing_path(source, info.sha), {"names": names})
    return PinnedModel(source, info.sha, names)


def _listing_path(source: str, commit: str | None) -> str:
    """Name the cached list of a commit's files. They never change, so later stages need not ask the Hub again."""
    return str(store.cache_dir("listings") / store.digest([constants.ENDPOINT, source, commit]))


@contextlib.contextmanager
def _explaining_hub_errors(source: str) -> Iterator[None]:
    """Turn the Hub's errors that a retry would get again into `BadInput`, with a remedy."""
    try:
        yield
    except errors.GatedRepoError:
        raise BadInput(f"model.source: {source} is gated; accept its terms on the Hub, and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"model.revision: {source} has no such revision") from None
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code not in (401, 403, 404):
            raise
        if isinstance(error, errors.LocalEntryNotFoundError) and not constants.HF_HUB_OFFLINE:
            raise
        raise BadInput(
            f"model.source: {source} is neither a folder nor a Hub model that you can read (if private, set HF_TOKEN)"
        ) from None
