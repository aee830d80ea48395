"""Peak HBM of a full fine-tuning step by the TPU compiler: float32 weights and AdamW, bfloat16, full remat, FSDP.

JAX_PLATFORMS=cpu python -m benchmarks.tpu_memory llama-3.1-8b v5e-16 --rows 16 --length 2048
"""

import argparse
import json
import time

import jax

from benchmarks.shapes import SHAPES, recipe_for
from tpu_engine.planning.estimate import Estimate
from tpu_engine.planning.programs.compiler import compile_program
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.planning.workload import Workload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shape", choices=SHAPES)
parser.add_argument("tpu")
parser.add_argument("--rows", type=int, required=True)
parser.add_argument("--length", type=int, required=True)
parser.add_argument("--sp", type=int, default=1)
asked = parser.parse_args()

tpu = SliceType.named(asked.tpu)
recipe, config = recipe_for(asked.shape, {"train.batch_size": asked.rows, "data.max_length": asked.length})
work = Workload(recipe, config, asked.rows, asked.length)
strategy = Strategy(dp=1, fsdp=tpu.devices // asked.sp, tp=1, sp=asked.sp, accumulation=1, remat="full")
peak_gib = compile_program(work, tpu, strategy, None, "train").peak_gib
figures = {"peak_gib": peak_gib, "by_arithmetic": Estimate(work, tpu).memory(strategy).total}
print(json.dumps({**vars(asked), **figures, "cpu_seconds": time.process_time(), "jax": jax.__version__}))
