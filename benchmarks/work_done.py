"""The work in compiled programs, counted and not timed, for 16 simulated devices.

python -m benchmarks.work_done embedding | attention gsm8k.train.jsonl | widths gsm8k.train.jsonl
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from benchmarks.hlo_counts import count
from benchmarks.shapes import recipe_for
from tasks.checks.pinning import pin_recipe
from tpu_engine.data.preparation import prepare
from tpu_engine.data.rows import Rows
from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.hardware.specs import V6E
from tpu_engine.methods.batches import row_width, step_widths
from tpu_engine.methods.registry import method_of
from tpu_engine.models.kernels import splash
from tpu_engine.models.kernels.lookup import look_up
from tpu_engine.models.spec.cost import ModelCost
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.workload import Workload
from tpu_engine.recipe import load_recipe
from tpu_engine.training.row_order import step_rows
from tpu_engine.weights.sharded_model import ShardedModel

DEVICES = 16
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def model_on(shape: str, axes: dict[str, int], overrides: dict[str, object], **changes: int) -> ShardedModel:
    recipe, config = recipe_for(shape, {"model.dtype": "bfloat16", "train.remat": "full", **overrides})
    sizes = {"dp": 1, "fsdp": 1, "tp": 1, "sp": 1} | axes
    devices = jax.devices()[: np.prod(list(sizes.values()))]
    return ShardedModel.on(make_mesh(sizes, devices), recipe, config | changes)


def count_embedding() -> None:
    """A step of Llama-3.2-1B with 262,144 tokens, 16 rows of 2,048, and the lookup with its gradient alone."""
    model = model_on("llama-3.2-1b", {"fsdp": 16}, {"train.batch_size": 16}, vocab_size=262144)
    work = Workload(model.recipe, model.config, 16, 2048)
    step = Programs(work, model.with_remat(16, 2048)).parts("train")[0].lowered.compile()
    mesh = model.setup.mesh
    ids = jax.ShapeDtypeStruct((16, 2048), "int32", sharding=sharding(mesh, (16, 2048), ("batch", "length")))
    with_gradient = jax.value_and_grad(lambda table, ids: (look_up(table, ids, mesh, "bfloat16") ** 2).sum())
    lookup = jax.jit(with_gradient).lower(model.trained()["embed.weight"], ids).compile()
    found = {"step": count(step.as_text())._asdict(), "lookup": count(lookup.as_text())._asdict()}
    print(json.dumps(found | {"lookup_flops_of_any_kind": lookup.cost_analysis()["flops"]}))


def gsm8k_rows(folder: str, path: str, data: dict[str, object]) -> Rows:
    source = {"source": str(Path(path).resolve()), "template": {"prompt": "{question}", "completion": "{answer}"}}
    Path(folder, "recipe.yaml").write_text(
        json.dumps({"model": {"source": TOKENIZER}, "data": {"train": [source], **data}, "store": folder})
    )
    pinned = pin_recipe(load_recipe(f"{folder}/recipe.yaml"))
    return Rows(prepare(pinned.recipe, pinned.model, method_of(pinned.recipe).example_type).train)


def count_attention(path: str) -> None:
    """The query-key pairs in the blocks that splash runs, as a multiple of those that are needed, in rows of 8,192."""
    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k_rows(folder, path, {"max_length": 8192, "packing": True})
        batch = rows.take(range(len(rows)), 8192)
    needed = np.where(batch["segments"] > 0, batch["positions"] + 1, 0).sum()
    for block in (V6E.splash_block, splash.SMALL_BLOCK):
        kernel = splash.make_kernel(8192, 1, block, causal=True, window=None, cap=None, interpret=True)
        causal = len(rows) * np.count_nonzero(kernel.fwd_mask_info.block_mask)
        run = sum(
            np.count_nonzero(splash.for_row(kernel, ids, block).fwd_mask_info.block_mask) for ids in batch["segments"]
        )
        is_chosen = (block == splash.SMALL_BLOCK) == (rows.usual_example_length < splash.SHORT_EXAMPLE)
        found = {"causal_alone": causal * block**2 / needed, "skipping": run * block**2 / needed}
        print(json.dumps({"rows": len(rows), "block": block, "is_chosen": is_chosen, **found}))


def count_widths(path: str) -> None:
    """An epoch's FLOPs for Llama-3.1-8B in unpacked steps of 16 rows, with one row of 8,192 tokens and without it."""
    with tempfile.TemporaryDirectory() as folder:
        lengths = gsm8k_rows(folder, path, {"max_length": 8192, "packing": False}).lengths
    setup = replace(model_on("llama-3.1-8b", {}, {}).setup, attention="splash")
    cost = ModelCost.of(setup.arch)

    def flops(lengths: np.ndarray, widths: list[int]) -> float:
        longest = [lengths[step_rows(step + 1, len(lengths), 16, 0)].max() for step in range(-(-len(lengths) // 16))]
        chosen = [min(width for width in widths if width >= each) for each in longest]
        return sum(width * cost.full_row_flops(width, cost.weights) for width in chosen)

    longer = np.append(lengths, 8192)
    without = flops(lengths, step_widths(lengths, 16, setup))
    widths = step_widths(longer, 16, setup)
    found = {"chosen": flops(longer, widths) / without, "one_width": flops(longer, [row_width(8192, setup)]) / without}
    print(json.dumps({"rows": len(lengths), "widths": widths, **found}))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    commands = {
        "embedding": count_embedding,
        "attention": count_attention,
        "widths": count_widths,
    }
    commands[sys.argv[1]](*sys.argv[2:])
