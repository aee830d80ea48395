"""This module says which quantized checkpoints are read.

Their weights are expanded as they are converted, so nothing else knows of them.
"""

from typing import NamedTuple

from tpu_engine.errors import BadInput
from tpu_engine.models.spec.config_values import Config

READ_METHODS = ("fp8", "mxfp8", "compressed-tensors", "mxfp4")
QUANTIZED_REMEDY = "of quantized checkpoints only FP8 and MXFP4 are read, so use the model that this one was made from"
COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision")


class ScaleBlock(NamedTuple):
    """A block is the part of an FP8 matrix that shares a scale. None stands for all its rows, or all its columns."""

    rows: int | None
    columns: int | None


def quantization_method(config: Config) -> str | None:
    settings = config.get("quantization_config")
    if settings is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method not in READ_METHODS:
        raise _unsupported("quant_method", method)
    if method == "compressed-tensors":
        _compressed_blocks(settings)
    return method


def scale_blocks(config: Config) -> list[ScaleBlock]:
    """List the blocks that the matrices of an FP8 checkpoint may have."""
    settings = config["quantization_config"]
    if settings["quant_method"] == "compressed-tensors":
        return _compressed_blocks(settings)
    usual = (1, 32) if settings["quant_method"] == "mxfp8" else (128, 128)
    size = settings.get("weight_block_size", usual)
    return [ScaleBlock(*size) if size else ScaleBlock(None, None)]


def _compressed_blocks(settings: Config) -> list[ScaleBlock]:
    """Return a block for each group of modules in a compressed-tensors config, refusing all but plain FP8 weights."""
    if settings.get("format") not in COMPRESSED_FORMATS:
        raise _unsupported("format", settings.get("format"))
    sparse_format = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        raise _unsupported("sparsity_config.format", sparse_format)
    if settings.get("transform_config"):  # Such weights are rotated, and are right only with rotated activations.
        raise BadInput(f"config.json: quantization_config has a transform_config; {QUANTIZED_REMEDY}")
    groups = settings.get("config_groups") or {}
    return [_compressed_block(group["weights"]) for group in groups.values() if group.get("weights")]


def _compressed_block(weights: Config) -> ScaleBlock:
    found = {"symmetric": True} | weights
    for key, wanted in {"type": "float", "num_bits": 8, "symmetric": True}.items():
        if found.get(key) != wanted:
            raise _unsupported(f"weights.{key}", found.get(key))
    strategy = weights.get("strategy")
    if strategy == "tensor":
        return ScaleBlock(None, None)
    if strategy == "channel":
        return ScaleBlock(1, None)
    if strategy == "group":
        return ScaleBlock(1, weights["group_size"])
    if strategy == "block":
        return ScaleBlock(*weights["block_structure"])
    raise _unsupported("weights.strategy", strategy)


def _unsupported(key: str, value: object) -> BadInput:
    return BadInput(f"config.json: quantization_config has {key} = {value!r}; {QUANTIZED_REMEDY}")
