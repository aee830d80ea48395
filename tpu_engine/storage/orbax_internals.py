"""What podtune knows of Orbax beyond its public interface, which is mostly how it arranges its files.

Orbax's own readers import JAX, which the orchestrator never does, and its writers want every array whole and all
processes in step. So some of its files are read and written directly, and pyproject.toml holds it to one minor version.
"""

from collections.abc import Iterable
from typing import Any

from tpu_engine.storage import store

SAVE_THREAD = "async_save"
"""The name of the thread on which Orbax logs the failure of a background save. It has no callback for failures."""
DICTIONARY_KEY = 2  # Orbax's code for a key of a dictionary, as opposed to an index of a sequence.


def is_committed(checkpoint: str) -> bool:
    """Tell whether the save of a step's folder has ended.

    In a bucket, Orbax marks the end with a file. On a disk, the folder gets its name only at the end.
    """
    return store.is_local(checkpoint) or store.exists(store.join(checkpoint, "commit_success.txt"))


def read_json_item(checkpoint: str, item: str) -> Any:
    """Read what `JsonSave` wrote as one item of a checkpoint, without waiting for any other process."""
    return store.read_json(store.join(checkpoint, item, "metadata"))


def write_tree_metadata(folder: str, names: Iterable[str]) -> None:
    """Write the file by which Orbax takes the named Zarr 3 arrays in `folder` for a saved dictionary."""
    leaves = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": DICTIONARY_KEY}],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in names
    }
    settings = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    store.write_json(store.join(folder, "_METADATA"), {"tree_metadata": leaves, **settings})
