"""This module compiles a run's programs for a TPU or a GPU that is not here."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.extend.backend import register_backend_factory
from jax.sharding import Mesh
from jaxlib import xla_client

from tpu_engine.data.rows import Rows
from tpu_engine.hardware import gpu_compiler
from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.methods.placement import place_model
from tpu_engine.planning.estimate import GIB
from tpu_engine.planning.hardware import GpuHost, Hardware
from tpu_engine.planning.programs.part import Part
from tpu_engine.planning.programs.run import Programs
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.planning.workload import Workload
from tpu_engine.weights.sharded_model import ShardedModel

# The compiler refuses a program that does not fit, and says by how much in one of these ways.
REFUSALS = (r"Used ([\d.]+)([MGT]) of [\d.]+G hbm", r"required for HLO temporaries \(([\d.]+)([MGT])\)")
GIB_PER_UNIT = {"M": 1 / 1024, "G": 1, "T": 1024}
# XLA would ask a GPU for these figures. They are those of the H100 with 80 GB of HBM3.
H100_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 24 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85049802752 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def compile_only_devices(hardware: Hardware) -> list[Any]:
    """Return devices that can be compiled for, and cannot run anything."""
    return _absent_gpus(hardware) if isinstance(hardware, GpuHost) else _absent_tpus(hardware)


def _absent_gpus(host: GpuHost) -> list[Any]:
    jax.devices()  # JAX loads the plugin itself if all of CUDA is installed.
    if not xla_client.pjrt_plugin_loaded("cuda"):
        plugin = xla_client.load_pjrt_plugin_dynamically("cuda", str(gpu_compiler.library()))
        make_topology = partial(xla_client.make_c_api_device_topology, plugin)
        register_backend_factory("cuda", lambda: None, make_topology=make_topology)
    return topologies.get_topology_desc("h100", "cuda", target_config=H100_TARGET, topology=f"1x1x{host.chips}").devices


def _absent_tpus(tpu: SliceType) -> list[Any]:
    _set_libtpu_environment(tpu)
    options: dict[str, object] = {}
    if tpu.chip.dimensions == 3 and tpu.chip.devices_per_chip == 1:  # Its two cores act as one device.
        options["chip_config_name"] = "megacore"
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{tpu.generation}:{tpu.topology_name}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def _set_libtpu_environment(tpu: SliceType) -> None:
    """Tell libtpu what it would otherwise ask a metadata server."""
    accelerator_type = tpu.name.replace("v5e", "v5litepod")
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE=accelerator_type)
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # No chip is opened, so plans need not take turns.


def model_for(work: Workload, strategy: Strategy, devices: Sequence[Any]) -> ShardedModel:
    return model_on(work, strategy, make_mesh(strategy.mesh, devices))


def model_on(work: Workload, strategy: Strategy, mesh: Mesh) -> ShardedModel:
    train = work.recipe.train.model_copy(update={"accumulation": strategy.accumulation})
    model = place_model(mesh, work.recipe.model_copy(update={"train": train}), work.config)
    return replace(model, setup=replace(model.setup, remat=strategy.remat))


class CompiledProgram(NamedTuple):
    peak_gib: float  # This is a chip's peak, with everything else that it holds meanwhile.
    text: str  # This is the HLO of each part that the compiler did not refuse.


def compile_program(
    work: Workload, hardware: Hardware, strategy: Strategy, rows: Rows | None, program: str
) -> CompiledProgram:
    options = compiler_options(hardware)
    if isinstance(hardware, GpuHost):
        work = _without_cudnn(work)
    model = model_for(work, strategy, compile_only_devices(hardware))
    parts = [_compile(part, options) for part in Programs(work, model, rows).parts(program)]
    return CompiledProgram(max(part.peak_gib for part in parts), "\n".join(part.text for part in parts if part.text))


def compiler_options(hardware: Hardware) -> dict[str, Any]:
    if not isinstance(hardware, GpuHost):
        return {}
    return {
        "xla_gpu_cuda_data_dir": str(gpu_compiler.cuda_folder()),
        "xla_gpu_autotune_level": 0,  # Tuning times kernels on a GPU.
        "xla_backend_optimization_level": 0,  # The buffers are assigned before the machine code is optimized.
    }


def _without_cudnn(work: Workload) -> Workload:
    """Put blockwise attention in the place of cuDNN's, which only a GPU can compile. It takes a little more memory."""
    recipe = work.recipe
    if recipe.model.attention not in ("auto", "flash", "cudnn"):
        return work
    model = recipe.model.model_copy(update={"attention": "blockwise"})
    return replace(work, recipe=recipe.model_copy(update={"model": model}))


def _compile(part: Part, options: dict[str, Any]) -> CompiledProgram:
    try:
        compiled = part.lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if found := re.search("|".join(REFUSALS), str(error)):
            amount, unit = filter(None, found.groups())
            return CompiledProgram(float(amount) * GIB_PER_UNIT[unit] + part.other_bytes / GIB, "")
        raise
    memory: Any = compiled.memory_analysis()
    return CompiledProgram((memory.peak_memory_in_bytes + part.other_bytes) / GIB, compiled.as_text() or "")
