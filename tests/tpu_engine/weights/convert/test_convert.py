import math
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import tiny
from tests.engine import Engine, tensors
from tpu_engine.hardware.sharding import make_mesh
from tpu_engine.models.families import architecture, tensor_table
from tpu_engine.models.spec.config import read_config
from tpu_engine.models.spec.weight_specs import weight_specs
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.storage import store
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.convert import converted_arrays
from tpu_engine.weights.convert.conversion import convert
from tpu_engine.weights.convert.converted_arrays import ArrayPiece, plan_arrays
from tpu_engine.weights.files.read import StoredTensor, Weight
from tpu_engine.weights.loading import abstract, restore


def assert_holds(folder, source):
    config = read_config(str(source / "config.json"))
    mesh = make_mesh({"dp": 1, "fsdp": 4, "tp": 2, "sp": 1}, jax.devices())
    like = {name: abstract(spec, mesh, "float32") for name, spec in weight_specs(architecture(config)).items()}
    weights = jax.device_get(restore(f"{folder}/weights", like))
    for name, expected in load_file(source / "model.safetensors").items():
        weight, index, _ = tensor_table(config)[name]
        np.testing.assert_array_equal(weights[weight][index], expected.astype(np.float32), err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_conversion_resumes_from_its_pieces_and_begins_anew_after_damage(tmp_path, monkeypatch, dtype):
    source = tiny.write_model(tmp_path / "model", dtype=dtype, num_hidden_layers=5, vocab_size=263)
    saved = load_file(source / "model.safetensors")
    save_file(saved | {"model.norm.weight": np.zeros(32, dtype)}, source / "model.safetensors")
    monkeypatch.setattr(converted_arrays, "MIN_PIECE_BYTES", 3000)  # Some pieces are rows, and some several layers.
    monkeypatch.setattr(converted_arrays, "MIN_CHUNK_SIZE", 100)
    monkeypatch.setattr("tpu_engine.weights.convert.conversion.PIECES_IN_FLIGHT", 1)
    model, folder, written, events = pin_model(str(source)), tmp_path / "converted", [], []
    write, limit = ArrayPiece.write, 20

    def counted(piece, where):
        if len(written) == limit:
            raise ConnectionError
        write(piece, where)
        written.append(piece.path)

    monkeypatch.setattr(ArrayPiece, "write", counted)
    with pytest.raises(ConnectionError):
        convert(model, str(folder))
    limit = None
    with reporting_progress(events.append):
        convert(model, str(folder))
    assert len(written) == len(set(written)) > 30
    assert events[0].done == 0 and events[-1].done == events[-1].total
    assert_holds(folder, source)

    (folder / "weights" / written[0]).write_bytes(b"cut")
    convert(model, str(folder))
    assert_holds(folder, source)


def test_a_70b_model_is_few_objects_of_which_a_device_reads_its_own_part(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "tie_word_embeddings": False}
    store.write_json(str(tmp_path / "config.json"), tiny.CONFIG | sizes | heads)
    config = read_config(str(tmp_path / "config.json"))
    specs = weight_specs(architecture(config))
    weights = {name: Weight(spec.shape, {}) for name, spec in specs.items()}
    for weight, index, _ in tensor_table(config).values():
        weights[weight].parts[index] = StoredTensor("", "BF16", specs[weight].shape[len(index) :], print, print)
    arrays = plan_arrays(weights, specs)
    pieces = [piece.size for array in arrays for piece in array.pieces()]
    assert 140e9 < sum(pieces) < 142e9 and len(pieces) < 700 and max(pieces) <= 2**28
    for array in arrays:
        if "embed" in specs[array.name].axes:
            assert 8192 // 64 % array.chunk_shape[specs[array.name].axes.index("embed")] == 0
            assert math.prod(array.chunk_shape) > 2**19


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_largest_tensor(tmp_path):
    source = tiny.write_model(tmp_path / "model", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    program = """
import sys
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.convert.conversion import convert
def peak():
    return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) * 1024
convert(pin_model(sys.argv[1]), sys.argv[3] + "0")
before = peak()
convert(pin_model(sys.argv[2]), sys.argv[3])
print(peak() - before)
"""
    command = [sys.executable, "-c", program, tiny.write_model(tmp_path / "small"), source, tmp_path / "converted"]
    growth = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (source / "model.safetensors").stat().st_size > 350e6
    assert growth < 80e6  # One stacked weight is 100 MB, and one tensor 4 MB.


def test_model_data_and_store_may_all_be_on_gs(tmp_path, gcs):
    tiny.write_project(tmp_path)
    for name in store.files(str(tmp_path)):
        store.write_bytes(store.join(gcs, name), (tmp_path / name).read_bytes())
    engine = Engine(store.join(gcs, "recipe.yaml"))
    assert engine.converted.startswith(gcs)
    expected = tensors(tmp_path / "model")["model.layers.1.mlp.up_proj.weight"]
    np.testing.assert_array_equal(engine.start_weights()["layers.up.weight"][1], expected)
