"""podtune's side of accelerator.py: `python -m benchmarks.peers.with_podtune CASE`. It uses the first device."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.peers.measuring import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    TIMED_STEPS,
    WARM_UP_STEPS,
    Case,
    Figures,
    report,
    report_work,
    timed,
)
from tpu_engine.generation.sampler import Shape, generate
from tpu_engine.generation.sequences import Sampling
from tpu_engine.hardware import gpu_memory
from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods.batches import Batch
from tpu_engine.methods.objective import objective_for
from tpu_engine.methods.placement import place_model
from tpu_engine.models.setup import Weights
from tpu_engine.models.spec.config import with_defaults
from tpu_engine.planning.on_devices.kernel_check import check_attention, check_experts
from tpu_engine.planning.on_devices.synthetic_inputs import random_like
from tpu_engine.planning.programs.part import Part
from tpu_engine.planning.programs.sampling import SamplingParts
from tpu_engine.recipe import Recipe
from tpu_engine.training import throughput
from tpu_engine.training.step import abstract_state, first_state, shardings, train_step
from tpu_engine.weights.scratch import added_weights
from tpu_engine.weights.sharded_model import ShardedModel

ONE_DEVICE = {"dp": 1, "fsdp": 1, "tp": 1, "sp": 1}
RATE_SEED_AND_STEP = (np.float32(LEARNING_RATE), np.int32(0), np.int32(1))


def model_of(case: Case, mesh: jax.sharding.Mesh) -> ShardedModel:
    settings = {"source": "random/weights", "dtype": "bfloat16", "lora": {"rank": LORA_RANK, "alpha": LORA_ALPHA}}
    recipe = Recipe.model_validate({"model": settings, "store": "/"})
    model = place_model(mesh, recipe, with_defaults(case.config, "the benchmark's config"))
    return replace(model, setup=replace(model.setup, remat="full"))


def with_checked_kernels(case: Case, model: ShardedModel) -> ShardedModel:
    """Report the kernels' checks, and fall back from a kernel that fails, as a run would."""
    setup = model.setup
    attention = check_attention(setup, case.length)
    experts = check_experts(setup, case.length)
    checks = {"plain attention": attention, "the experts' plain product": experts}
    report("kernels", {formula: check.model_dump() for formula, check in checks.items() if check})
    if not attention.agrees:
        setup = replace(setup, attention="blockwise")
    if experts and not experts.agrees:
        setup = replace(setup, grouped="tiled")
    return replace(model, setup=setup)


def random_ids(case: Case, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(case.config["vocab_size"], size=shape, dtype=np.int32)


def full_rows(case: Case) -> Batch:
    """Make one pass of rows that each hold one example, with a label on every token but the first."""
    ids = random_ids(case, 1, case.rows, case.length)
    positions = np.broadcast_to(np.arange(case.length, dtype=np.int32), ids.shape)
    return {
        "ids": ids,
        "positions": positions,
        "supervised": positions > 0,
        "segments": np.ones_like(ids),
        "branches": np.zeros_like(ids),
    }


def trace_sampler(case: Case, model: ShardedModel) -> list[Part]:
    shape = Shape(case.prompts, case.prompt_length)
    return SamplingParts(model.setup, model.frozen(), Sampling(case.new_tokens), shape).all()


def trace_step(case: Case, model: ShardedModel) -> jax.stages.Traced:
    objective = objective_for(model.recipe)
    state = abstract_state(model, objective)
    return train_step(model, objective).trace(state, model.frozen(), full_rows(case), *RATE_SEED_AND_STEP)


def sample(case: Case, model: ShardedModel, frozen: Weights) -> Figures:
    prompts = random_ids(case, case.prompts, case.prompt_length).tolist()

    def count_new_tokens() -> int:
        return sum(len(answer.ids) for answer in generate(model.setup, frozen, prompts, Sampling(case.new_tokens)))

    count_new_tokens()
    tokens, seconds = timed(count_new_tokens)
    peak = throughput.speed(model, tokens, 0, seconds)["peak_memory_gib"]
    return {"tokens": tokens, "seconds": seconds, "peak_gib": peak}


def train(case: Case, model: ShardedModel, frozen: Weights, program: Any) -> Figures:
    draw_adapter = jax.jit(partial(added_weights, model.added_specs()), out_shardings=shardings(model.trained()))
    state = first_state(model, objective_for(model.recipe), draw_adapter(0))
    batch = full_rows(case)

    def steps(count: int) -> dict[str, float]:
        nonlocal state
        for _ in range(count):
            state, metrics = program(state, frozen, batch, *RATE_SEED_AND_STEP)
        return {name: float(value) for name, value in jax.device_get(metrics).items()}

    steps(WARM_UP_STEPS)
    last, seconds = timed(lambda: steps(TIMED_STEPS))
    flops = throughput.step_flops(model, last["tokens"], last["supervised_tokens"], last["attended"])
    speed = throughput.speed(model, last["tokens"], flops, seconds / TIMED_STEPS)
    return {
        "tokens": TIMED_STEPS * int(last["tokens"]),
        "seconds": seconds,
        "peak_gib": speed["peak_memory_gib"],
        "mfu": speed["mfu"],
        "loss": last["loss"],
        "trained_weights": sum(weight.size for weight in state.weights.values()),
    }


def main(case: Case) -> None:
    gpu_memory.raise_limits()
    device = jax.devices()[0]
    if device.platform == "cpu" and not case.is_tiny:
        sys.exit("JAX found no accelerator. Install podtune with its cuda or tpu extra, or pass --tiny.")
    report("device", {"platform": device.platform, "kind": device.device_kind})
    report("libraries", {"jax": jax.__version__})
    model = with_checked_kernels(case, model_of(case, make_mesh(ONE_DEVICE, [device])))

    # A device remembers only its highest peak. So the compiler, which tries kernels out there, goes before the
    # weights exist, and sampling goes before training, which takes more.
    with ThreadPoolExecutor() as pool:
        step = pool.submit(trace_step(case, model).lower().compile)
        for part in trace_sampler(case, model):
            pool.submit(part.lowered.compile)
    frozen = random_like(model.frozen())
    report_work("sample", lambda: sample(case, model, frozen))
    report_work("train", lambda: train(case, model, frozen, step.result()))


if __name__ == "__main__":
    main(Case(*json.loads(sys.argv[1])))
