"""Each host writes and reads its own share of an export, and a killed export resumes."""

import hashlib
import json
import random
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tasks.dispatch import lease
from tests import tiny
from tests.engine import Engine, assert_same, tensors
from tests.inprocess import killed_after
from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.models.families import Tensor
from tpu_engine.storage import exports, store
from tpu_engine.weights.export import tensor_files
from tpu_engine.weights.export.tensor_reads import read_weights
from tpu_engine.weights.files.read import Weight, read_header
from tpu_engine.weights.files.shards import SavedTensor, plan_files

MIXED = {"dp": 2, "fsdp": 2, "tp": 2, "sp": 1}


def test_the_hosts_shares_are_equal_but_for_one_tensor():
    rng = random.Random(0)
    for _ in range(50):
        sizes = [rng.choice([1, 2**20, 2**22, 2**24]) for _ in range(rng.randint(1, 40))] + [2**22]
        saved = [SavedTensor(str(i), None, np.dtype("uint8"), (size,)) for i, size in enumerate(sizes)]
        hosts, most = rng.choice([1, 2, 3, 16]), rng.choice([2**23, 2**30])
        files = plan_files(saved, most, hosts)
        assert sorted(tensor.name for file in files for tensor in file.tensors) == sorted(x.name for x in saved)
        assert all(len(file.tensors) == 1 or sum(x.size for x in file.tensors) <= most for file in files)
        loads = [sum(x.size for file in files if file.host == host for x in file.tensors) for host in range(hosts)]
        assert max(loads) - min(loads) <= max(sizes)


def test_a_tiny_model_is_one_file_on_any_count_of_hosts():
    saved = [SavedTensor(str(i), None, np.dtype("uint8"), (1000,)) for i in range(40)]
    assert [file.name for file in plan_files(saved, 10**9, 4)] == ["model.safetensors"]


def test_a_file_has_the_bytes_that_the_safetensors_library_writes(tmp_path):
    rng, mesh = np.random.default_rng(0), make_mesh(MIXED, jax.devices())
    weights = {"stack": rng.standard_normal((2, 4, 6)).astype(ml_dtypes.bfloat16), "norm": np.ones(3, np.float32)}
    table = {"b": Tensor("stack", (0,), False), "a": Tensor("stack", (1,), True), "z": Tensor("norm", (), False)}
    sha256 = tensor_files.write_file(f"{tmp_path}/file", table, weights, mesh)
    expected = {"b": weights["stack"][0], "a": weights["stack"][1].T.copy(), "z": weights["norm"]}
    content = save(expected, metadata={"format": "pt"})
    assert (tmp_path / "file").read_bytes() == content and sha256 == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    ("shape", "axes", "transposed"),
    [((16, 8), ("mlp", "embed"), False), ((5, 8), ("vocab", "embed"), False), ((8, 6), ("embed", "mlp"), True)],
)
def test_no_byte_of_a_tensor_is_read_twice(tmp_path, monkeypatch, capfd, shape, axes, transposed):
    stack = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    (tmp_path / "file").write_bytes(save({str(i): x.T.copy() if transposed else x for i, x in enumerate(stack)}))
    ranges = []

    def read_range(uri, start, end, read=store.read_bytes):
        ranges.append(end - start)
        return read(uri, start, end)

    monkeypatch.setattr(store, "read_bytes", read_range)
    stored = read_header(f"{tmp_path}/file")
    parts = {(int(name),): tensor.transpose() if transposed else tensor for name, tensor in stored.items()}
    ranges.clear()  # Those were the header's.
    placed = sharding(make_mesh(MIXED, jax.devices()), stack.shape, (None, *axes))
    like = {"w": jax.ShapeDtypeStruct(stack.shape, np.float32, sharding=placed)}
    found = read_weights({"w": Weight(stack.shape, parts)}, like)["w"]
    assert np.array_equal(found, stack) and found.sharding.is_equivalent_to(placed, 3)
    assert sum(ranges) == stack.nbytes and max(ranges) <= stack[0].nbytes / 4
    assert "rematerialization" not in capfd.readouterr().err  # XLA's warning, which users would see.


@pytest.fixture
def written(monkeypatch):
    """The path of each safetensors file, from its folder on, as it is written."""
    paths = []

    def write_stream(uri, *arguments, write=tensor_files.write_stream):
        sha256 = write(uri, *arguments)
        paths.append("/".join(uri.split("/")[-2:]))
        return sha256

    monkeypatch.setattr(tensor_files, "write_stream", write_stream)
    return paths


def export_until(engine, where, changes=0):
    with killed_after(changes, where) as died_at:
        engine.run("export")
    assert died_at


def assert_recorded(engine):
    folder, record = engine.job("export").current_export()
    assert not store.exists(f"{folder}/exporting")
    contents = {path: store.read_bytes(f"{folder}/{path}") for path in record.files()}
    assert record.sha256 == {path: hashlib.sha256(content).hexdigest() for path, content in contents.items()}
    index = json.loads(contents["model/model.safetensors.index.json"])["weight_map"]
    assert {name for name in record.outputs["model"] if name.endswith(".safetensors")} == set(index.values())
    return folder


@pytest.mark.full
def test_a_killed_export_has_its_adapter_and_writes_each_file_once(tmp_path, written):
    engine = Engine(tiny.write_project(tmp_path, model={"lora": {"rank": 4}}, export={"shard_gb": 2e-5}))
    engine.run("train")
    export_until(engine, "model/model-00001")
    assert written == ["adapter/adapter_model.safetensors"]
    export_until(engine, "model/model-00003")
    export_until(engine, "stages/export.json")
    engine.run("export")
    assert assert_recorded(engine) == engine.dir
    assert len(written) == len(set(written)) > 4


@pytest.mark.full
@pytest.mark.parametrize("where", ["tmp_path", "gcs"])
def test_a_resumed_export_keeps_no_file_of_other_weights_or_types_or_that_changed(request, tmp_path, where, written):
    root = f"{request.getfixturevalue(where)}/store"
    recipe = tiny.write_project(tmp_path, store=root, train={"steps": 2}, export={"shard_gb": 2e-5})
    engine = Engine(recipe)
    engine.run("train")
    with pytest.MonkeyPatch.context() as patch:  # As another step's weights would be.
        patch.setattr(tensor_files, "checksum", lambda weights: 0)
        export_until(engine, "model/model-00003")
    written.clear()
    export_until(engine, "model/model-00003")
    assert len(written) == 2
    first = f"{engine.dir}/{written[0]}"
    store.write_bytes(first, store.read_bytes(first)[:-4] + b"\1\2\3\4")
    engine.run("export")
    assert written.count(written[0]) == 2 and written.count(written[1]) == 1
    exact = tensors(f"{assert_recorded(engine)}/model")

    export_until(Engine(recipe, {"export.dtype": "float16"}), "model/model-00003")
    rounded = Engine(recipe, {"export.dtype": "bfloat16"})
    written.clear()
    export_until(rounded, "model/model-00003")
    rounded.run("export")
    assert assert_recorded(rounded) == exports.staging_folder(engine.dir) and len(written) == len(set(written))
    expected = {name: x.astype(ml_dtypes.bfloat16).astype(np.float32) for name, x in exact.items()}
    assert_same({name: x.astype(np.float32) for name, x in tensors(f"{engine.dir}/staged/model").items()}, expected)


@pytest.mark.full
def test_each_of_two_hosts_moves_its_share(tmp_path, cluster, gcs, gcs_server):
    compute = cluster.compute(env={"JAX_NUM_CPU_DEVICES": "2"})
    recipe = tiny.write_project(tmp_path, store=gcs, compute=compute, model={"lora": {"rank": 1}}, train={"steps": 1})
    source = tiny.write_model(tmp_path / "model", hidden_size=256, intermediate_size=4096)
    share = (source / "model.safetensors").stat().st_size / 2
    engine = Engine(recipe, {"data.max_length": 64})
    engine.run("train")
    with lease(engine.recipe, engine.dir) as workers:
        result = workers.run(engine.job("export"), lambda event: None)
    assert result["reloaded_loss"] == pytest.approx(result["trainer_loss"], abs=1e-5)
    for host in ("host0", "host1"):
        exported = gcs_server.traffic(host, "/model/")
        assert 0.8 * share < exported.read < 1.2 * share
        assert 0.8 * share < gcs_server.traffic(host).written < 1.2 * share
    folder = f"{assert_recorded(engine)}/model"
    names = {
        name
        for file in store.files(folder)
        if file.endswith("tensors")
        for name in load_file(store.local_file(f"{folder}/{file}"))
    }
    assert names == load_file(Path(source, "model.safetensors")).keys()
