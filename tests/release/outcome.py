"""What a LoRA run came to, read from its files without the code under test."""

import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import load_file


def outcome(run_dir):
    """Its losses, the weights of its last step, and the adapter that it exported, which is of its best step."""
    rows = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    last = _checkpoint(Path(run_dir, "checkpoints", str(rows[-1]["step"]), "weights"))
    adapter = load_file(Path(run_dir, "adapter", "adapter_model.safetensors"))
    return {
        "losses": np.array([row["loss"] for row in rows]),
        "held-out losses": np.array([row["eval"]["loss"] for row in rows if "eval" in row]),
        **{f"last {name}": weight for name, weight in last.items()},
        **{f"adapter {name}": weight for name, weight in adapter.items()},
    }


def _checkpoint(folder):
    reader = ocp.PyTreeCheckpointer()
    tree = reader.metadata(folder).item_metadata.tree
    return reader.restore(folder, restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree))
