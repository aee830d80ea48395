"""benchmarks/accelerator.py runs on the CPU at its tiny size, and is lowered for an H100 at its real one."""

import re
import sys

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice

from benchmarks import accelerator
from benchmarks.accelerator import Comparison, case_for, has_failed, run_side, table_row
from benchmarks.peers import with_podtune
from benchmarks.peers.measuring import MARK
from tests.reference.environment import reference_python
from tpu_engine.hardware import sharding
from tpu_engine.hardware.specs import H100
from tpu_engine.weights.export.write import in_float32

OURS = {"tokens": 3000, "seconds": 1, "peak_gib": 20, "mfu": 0.3, "trained_weights": 5}


@pytest.mark.full
def test_both_sides_do_the_same_work_and_are_compared(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    python = reference_python()
    assert accelerator.main(["--tiny", "--models", "experts", "--torch-python", str(python), "--seconds", "1100"]) == 0
    report = capsys.readouterr().out
    assert "kernel agrees with plain attention" in report
    compared = re.findall(r"^\| experts \| (\w+) \|.* [\d.]+ \| [\d.]+ \| (?:met|missed) \|$", report, re.MULTILINE)
    assert compared == ["train", "sample"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_the_programs_lower_for_an_h100_with_cudnn(monkeypatch, name):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)  # JAX would ask the library and the GPU.
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 9)
    monkeypatch.setattr(sharding, "_first_device", lambda _: AbstractDevice(H100.device_kind, None, "gpu"))
    mesh = sharding.make_mesh(with_podtune.ONE_DEVICE, jax.devices()[:1])  # cuDNN's calls refuse an abstract mesh.
    case = case_for(name, is_tiny=False)
    model = with_podtune.model_of(case, mesh)

    def cudnn_calls(traced):
        return set(re.findall(r"__cudnn\$(\w+)", traced.lower(lowering_platforms=("cuda",)).as_text()))

    assert cudnn_calls(with_podtune.trace_step(case, model)) == {"fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"}
    assert [cudnn_calls(part.traced) for part in with_podtune.trace_sampler(case, model)] == [set(), set()]
    assert in_float32(model).setup.attention == "blockwise"


@pytest.mark.parametrize(
    ("theirs", "end"),
    [
        (OURS | {"seconds": 1.5, "peak_gib": 25}, "| 2,000 | 20.0% | 25.00 | 1.50 | 0.80 | met |"),
        (OURS | {"seconds": 1.5, "peak_gib": 16}, "| 1.50 | 1.25 | missed |"),
        (OURS | {"seconds": 1.25}, "| 1.25 | 1.00 | missed |"),
        (OURS | {"trained_weights": 6}, "| not the same work: trained_weights is 5 in podtune, and 6 in PyTorch |"),
        ({"failure": "OutOfMemoryError"}, "| n/a | n/a | PyTorch failed: OutOfMemoryError |"),
        (None, "| n/a " * 6 + "|"),
    ],
)
def test_a_row_holds_the_ratios_against_the_aim(theirs, end):
    row = table_row(Comparison("llama", "train", OURS, theirs))
    assert row.startswith("| llama | train | 3,000 | 30.0% | 20.00 |") and row.endswith(end)


@pytest.mark.parametrize(
    ("then", "seconds", "failure"),
    [
        ("raise SystemExit(3)", 600, "its process ended with code 3"),
        (f"""print('{MARK}{{"train": {{"loss": NaN}}}}')""", 600, "the loss is nan"),
        ("import time; time.sleep(600)", 0, "out of time: raise --seconds"),
    ],
)
def test_a_side_that_fails_keeps_what_it_has_reported(then, seconds, failure):
    side = run_side([sys.executable, "-S", "-c", f"""print('{MARK}{{"sample": {{"tokens": 1}}}}'); {then}"""], seconds)
    assert side["train"] == {"failure": failure} and has_failed(side)
    assert side["sample"] == {"tokens": 1} or seconds == 0
