"""Checkpoints as they come: saved by transformers in every form."""

import os
import pickle
import subprocess
import sys

import pytest

from tests.engine import assert_same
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
        ("gpt_neox", {"save_original_format": False}, 0),
        ("qwen2_5_vl", {"save_original_format": False}, 0),
    ],
)
def test_every_form_holds_the_same_weights(tmp_path, reference, name, how, atol):
    plain, other = written(reference, tmp_path / "plain", name), written(reference, tmp_path / "other", name, **how)
    assert_same(cases.read_model(other)[1], cases.read_model(plain)[1], atol)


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

    packages = next((ROOT / ".venv-reference/lib").glob("*/site-packages"))
    command = [sys.executable, "-c", READ_WITH_TORCH, packages, *folders, cut, code]
    *found, from_cut, from_code = pickle.loads(subprocess.check_output(command, cwd=ROOT))
    for weights, (name, how) in zip(found, forms, strict=True):
        same = written(reference, tmp_path / f"{name} safetensors", name, **how | {"pickles": 0})
        assert_same(weights, cases.read_model(same)[1])
    assert "cut/pytorch_model.bin is cut short" in from_cut and "more than tensors" in from_code
    assert not (tmp_path / "ran").exists()
