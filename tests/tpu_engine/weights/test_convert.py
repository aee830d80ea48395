import subprocess
import sys

import numpy as np
import pytest

from tests import tiny
from tests.engine import Engine, tensors
from tpu_engine.storage import store


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_follows_the_largest_tensor(tmp_path):
    source = tiny.write_model(tmp_path / "model", hidden_size=512, intermediate_size=2048, num_hidden_layers=24)
    program = """
import sys
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.conversion import convert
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
