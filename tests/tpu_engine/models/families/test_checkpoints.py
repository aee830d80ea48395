"""Checkpoints as they come: saved by transformers in every form."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.engine import Engine, assert_same, tensors
from tests.reference.environment import reference_packages
from tests.reference.fixture import ROOT
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput


def written(reference, folder, name, **how):
    reference("families.write", folder=str(folder), config=cases.CASES[name], **how)
    return folder


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "how", "atol"),
    [
        ("gpt2", {"base": True, "dtype": "float16"}, 1e-3),
        ("opt", {"base": True, "dtype": "float64"}, 0),
        ("t5", {"base": True}, 0),
        ("mixtral", {"max_shard_size": "30KB", "dtype": "bfloat16"}, 1e-2),
        ("nemotron_h", {"save_original_format": False}, 0),
        ("gpt_neox", {"save_original_format": False}, 0),
        ("qwen2_5_vl", {"save_original_format": False}, 0),
    ],
)
def test_every_form_holds_the_same_weights(tmp_path, reference, name, how, atol):
    plain, other = written(reference, tmp_path / "plain", name), written(reference, tmp_path / "other", name, **how)
    assert_same(cases.read_model(other)[1], cases.read_model(plain)[1], atol)


@pytest.mark.full
def test_a_routers_bias_and_a_drafting_layer_reach_the_export_as_they_were(tmp_path, reference):
    config = cases.CASES["glm4_moe_lite"] | {"auto_map": {"AutoConfig": "theirs.Config"}}
    settings = {"train": {"steps": 2, "learning_rate": 0.05}, "export": {"dtype": "bfloat16"}}
    recipe = cases.write_project(tmp_path, config, reference, **settings)
    drafting = {f"model.layers.2.{name}.weight": np.ones((4, 4), np.float32) for name in ("eh_proj", "mlp.gate")}
    before = tensors(tmp_path / "model") | drafting
    before = {name: x if ".mlp.gate." in name else x.astype(jnp.bfloat16) for name, x in before.items()}
    save_file(before, tmp_path / "model/model.safetensors", {"format": "pt"})

    (engine := Engine(recipe)).run("train", "export")
    after = tensors(f"{engine.dir}/model")
    assert {name: x.dtype for name, x in after.items()} == {name: x.dtype for name, x in before.items()}
    chosen = [name for name in before if ".experts." not in name and "norm" not in name]
    unchanged = {name for name in chosen if np.array_equal(before[name], after[name])}
    assert unchanged == {*drafting, "model.layers.1.mlp.gate.e_score_correction_bias"}
    assert "auto_map" not in Path(engine.dir, "model/config.json").read_text()


READ_WITH_TORCH = """
import pickle, sys
from tests.tpu_engine.models import cases
from tpu_engine.errors import BadInput
sys.path.append(sys.argv[1])
import torch
sys.path.pop()
def read(folder):
    try:
        return cases.read_model(folder)[1]
    except BadInput as error:
        return str(error)
sys.stdout.buffer.write(pickle.dumps([read(folder) for folder in sys.argv[2:]]))
"""


class Mkdir(str):
    def __reduce__(self):
        return os.mkdir, (str(self),)


@pytest.mark.full
def test_pickles_are_read_with_torch_and_never_run(tmp_path, reference):
    forms = [("gpt2", {"pickles": 1}), ("t5 v1.1", {"pickles": 3}), ("mpt", {"pickles": 1, "dtype": "bfloat16"})]
    folders = [written(reference, tmp_path / name, name, **how) for name, how in forms]
    cut, code = (written(reference, tmp_path / name, "gpt2", pickles=1) for name in ("cut", "code"))
    os.truncate(cut / "pytorch_model.bin", 5000)
    (code / "pytorch_model.bin").write_bytes(pickle.dumps(Mkdir(tmp_path / "ran")))
    with pytest.raises(BadInput, match=r"pytorch_model\.bin.*podtune\[torch\]"):
        cases.read_model(folders[0])

    packages = reference_packages()
    command = [sys.executable, "-c", READ_WITH_TORCH, packages, *folders, cut, code]
    *found, from_cut, from_code = pickle.loads(subprocess.check_output(command, cwd=ROOT))
    for weights, (name, how) in zip(found, forms, strict=True):
        same = written(reference, tmp_path / f"{name} safetensors", name, **how | {"pickles": 0})
        assert_same(weights, cases.read_model(same)[1])
    assert "cut/pytorch_model.bin is cut short" in from_cut and "more than tensors" in from_code
    assert not (tmp_path / "ran").exists()
