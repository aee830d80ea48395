"""Reading the tensors of an FP8 or MXFP4 checkpoint as bfloat16. Each is dequantized when it is read."""

import math

import numpy as np

from tpu_engine.errors import BadInput
from tpu_engine.models.families import Config
from tpu_engine.models.spec.quantized_formats import ScaleBlock, quantization_method, scale_blocks
from tpu_engine.weights.files.read import DTYPES, StoredTensor, numpy_dtype

MXFP4_BLOCK = 32  # This many values share a scale. They are packed two to a byte.
MXFP4_VALUES = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
EXPONENT_BIAS = 127
EXPONENT_DTYPES = ("F8_E8M0", "U8")  # Scales of these types are powers of two, and hold only the exponent.
# Activations, keys and values are not rounded here, and the zero points of FP8 are all zero.
UNUSED_ENDINGS = (
    ".activation_scale",
    ".input_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "_zero_point",
)


def dequantized(tensors: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """Fold each quantized tensor's scales into it, and give it the name that it had before it was quantized."""
    method = quantization_method(config)
    if method is None:
        return dict(tensors)
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNUSED_ENDINGS)}
    scales_ending = "_scale" if method == "compressed-tensors" else "_scale_inv"
    for name, tensor in tensors.items():
        if method != "mxfp4" and tensor.dtype == "F8_E4M3" and name in result:
            scales = _take_scales(result, name + scales_ending, tensor)
            result[name] = _from_fp8(name, tensor, scales, scale_blocks(config))
        elif method == "mxfp4" and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            result[stem] = _from_mxfp4(name, result.pop(name), _take_scales(result, f"{stem}_scales", tensor))
    return result


def _take_scales(tensors: dict[str, StoredTensor], name: str, scaled: StoredTensor) -> StoredTensor:
    if name not in tensors:
        raise BadInput(f"{scaled.uri}: a quantized tensor lacks its scales, {name}")
    return tensors.pop(name)


def _from_fp8(name: str, weight: StoredTensor, scales: StoredTensor, blocks: list[ScaleBlock]) -> StoredTensor:
    """Dequantize a matrix that has a scale for each block. The shape of the scales tells which of `blocks` it has."""
    if len(weight.shape) != 2:
        raise BadInput(f"{weight.uri}: {name} is FP8 with shape {weight.shape}, and only matrices are read")
    if scales.dtype not in (*DTYPES, *EXPONENT_DTYPES):
        raise BadInput(f"{scales.uri}: the scales of {name} are {scales.dtype}; they should be floats or exponents")
    rows, columns = weight.shape
    sizes = [(block.rows or rows, block.columns or columns) for block in blocks]
    by_grid = {(math.ceil(rows / height), math.ceil(columns / width)): (height, width) for height, width in sizes}
    grid = (*scales.shape, 1, 1)[:2]  # A scale for each row, or one for all, may be saved with fewer axes.
    if grid not in by_grid or math.prod(grid) != math.prod(scales.shape):
        implied = " or ".join(map(str, by_grid)) or "none"
        raise BadInput(f"{scales.uri}: the scales of {name} have shape {scales.shape}; config.json implies {implied}")
    block_rows, block_columns = by_grid[grid]

    def read_rows(start: int, stop: int) -> np.ndarray:
        stored = scales.read().reshape(grid)[np.arange(start, stop) // block_rows]
        if scales.dtype in EXPONENT_DTYPES:
            stored = stored.view(numpy_dtype("F8_E8M0"))
        factors = stored.astype(np.float32).repeat(block_columns, axis=1)[:, :columns]
        return (weight.rows(start, stop).astype(np.float32) * factors).astype(numpy_dtype("BF16"))

    return StoredTensor(weight.uri, "BF16", weight.shape, lambda: read_rows(0, rows), read_rows)


def _from_mxfp4(name: str, blocks: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """Dequantize blocks [experts, out, in / 32, 16] to [experts, in, out]. bfloat16 holds every value exactly."""
    is_sound = len(blocks.shape) == 4 and blocks.shape == (*scales.shape, MXFP4_BLOCK // 2)
    if not is_sound or {blocks.dtype, scales.dtype} != {"U8"}:
        raise BadInput(f"{blocks.uri}: {name} and its scales do not have MXFP4's types and shapes")
    experts, outputs, groups, _ = blocks.shape
    shape = (experts, groups * MXFP4_BLOCK, outputs)

    def read_experts(start: int, stop: int) -> np.ndarray:
        packed = blocks.rows(start, stop)
        codes = np.stack([packed & 0xF, packed >> 4], axis=-1).reshape(*packed.shape[:-1], MXFP4_BLOCK)
        exponents = scales.rows(start, stop).astype(np.int32) - EXPONENT_BIAS
        values = np.ldexp(MXFP4_VALUES[codes], exponents[..., None]).astype(numpy_dtype("BF16"))
        return values.reshape(len(values), outputs, -1).swapaxes(1, 2)

    return StoredTensor(blocks.uri, "BF16", shape, lambda: read_experts(0, experts), read_experts)
