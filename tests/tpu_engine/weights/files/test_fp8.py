"""FP8 checkpoints with each kind of scales."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import tiny
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput

MODULE = "model.layers.0.mlp.down_proj"
TYPE_NAMES = {"float32": "F32", "uint8": "U8", "float8_e4m3fn": "F8_E4M3", "float8_e8m0fnu": "F8_E8M0"}
VALUES = np.random.default_rng(0).standard_normal((32, 64)).astype(ml_dtypes.float8_e4m3fn)


def compressed(*schemes, **settings):
    groups = {f"group_{i}": {"weights": {"type": "float", "num_bits": 8} | x} for i, x in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups} | settings


def write_checkpoint(folder, settings, **of_module):
    """The tiny model, with one matrix in FP8. The safetensors library writes no such type from NumPy."""
    file = tiny.write_model(folder, quantization_config=settings) / "model.safetensors"
    tensors = load_file(file) | {f"{MODULE}.{name}": x for name, x in {"weight": VALUES, **of_module}.items()}
    header, content = {}, b""
    for name, x in tensors.items():
        offsets = [len(content), len(content) + x.nbytes]
        header[name] = {"dtype": TYPE_NAMES[x.dtype.name], "shape": x.shape, "data_offsets": offsets}
        content += x.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content)
    return folder


BLOCKS = {"strategy": "block", "block_structure": [16, 48]}


@pytest.mark.parametrize(
    ("settings", "block", "dtype"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"}, (16, 32), "float8_e8m0fnu"),
        ({"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"}, (16, 32), "float32"),
        ({"quant_method": "fp8", "weight_block_size": None}, (32, 64), "float32"),
        ({"quant_method": "mxfp8"}, (1, 32), "uint8"),
        (compressed({"strategy": "tensor"}, format="naive-quantized"), (32, 64), "float32"),
        (compressed(BLOCKS, {"strategy": "channel"}), (1, 64), "float32"),
        (compressed(BLOCKS, {"strategy": "channel"}), (16, 48), "float32"),
        (compressed({"strategy": "group", "group_size": 32}, format="mxfp8-quantized"), (1, 32), "uint8"),
    ],
)
def test_each_value_is_multiplied_by_the_scale_of_its_block(tmp_path, settings, block, dtype):
    exponents = np.random.default_rng(1).integers(-9, 3, (32 // block[0], -(-64 // block[1])))
    scales = (2.0**exponents).astype(dtype) if dtype == "float32" else (exponents + 127).astype(np.uint8).view(dtype)
    scales = scales.reshape(1) if scales.size == 1 else scales
    if settings["quant_method"] == "compressed-tensors":
        tensors = {"weight_scale": scales, "input_scale": np.ones(1, np.float32), "weight_zero_point": VALUES[0] * 0}
    else:
        tensors = {"weight_scale_inv": scales}
    _, weights = cases.read_model(write_checkpoint(tmp_path, settings, **tensors))
    factors = np.kron(2.0**exponents, np.ones(block))[:, :64]
    np.testing.assert_array_equal(weights["layers.down.weight"][0], VALUES.astype(np.float32) * factors)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (compressed({"strategy": "channel"}, format="pack-quantized"), "format = 'pack-quantized'"),
        (compressed({"strategy": "channel", "type": "int"}, format="naive-quantized"), "weights.type = 'int'"),
        (compressed({"strategy": "channel"}, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(BLOCKS), r"have shape \(32, 1\); config.json implies \(2, 2\)"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(tmp_path, settings, message):
    with pytest.raises(BadInput, match=message):
        cases.read_model(write_checkpoint(tmp_path, settings, weight_scale=np.ones((32, 1), np.float32)))
