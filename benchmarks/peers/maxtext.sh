#!/usr/bin/env bash
# MaxText's peak HBM and compile time for the step that ../tpu_memory.py compiles.
#   benchmarks/peers/maxtext.sh VENVS_FOLDER llama3.1-8b v5e-16 ROWS_A_CHIP LENGTH [num_vocab_tiling=8]
set -euo pipefail
export JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_WORKER_HOSTNAMES=localhost TPU_ACCELERATOR_TYPE=${3/v5e/v5litepod}
export NO_GCE_CHECK=true DECOUPLE_GCLOUD=TRUE HF_HUB_OFFLINE=1 DO_NOT_TRACK=1 ALLOW_MULTIPLE_LIBTPU_LOAD=1
time "$1/maxtext/bin/python" -m maxtext.trainers.pre_train.train_compile \
  model_name="$2" compile_topology="$3" compile_topology_num_slices=1 per_device_batch_size="$4" max_target_length="$5" \
  weight_dtype=float32 dtype=bfloat16 remat_policy=full attention=flash opt_type=adamw \
  skip_jax_distributed_system=true jax_cache_dir= "${@:6}" 2>&1 | grep -E "^Peak memory|Error|error:"
