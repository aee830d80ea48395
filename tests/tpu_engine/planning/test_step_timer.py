"""The bench stage, in this process."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tasks.checks.pinning import pin_recipe
from tasks.plan import plan_request
from tests import tiny
from tests.engine import Engine
from tests.tpu_engine.models import cases
from tests.tpu_engine.planning.accelerator import forgetting_compiled
from tpu_engine.data.rows import Rows
from tpu_engine.models.kernels import attention
from tpu_engine.planning.hardware import GpuHost
from tpu_engine.planning.on_devices import kernel_check, step_timer
from tpu_engine.planning.on_devices.synthetic_inputs import SyntheticRows
from tpu_engine.planning.on_devices.timings import KernelCheck, bench_report
from tpu_engine.planning.programs import compiler
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.protocol.stages.plan import BenchJob
from tpu_engine.recipe.strict_yaml import parse_yaml

AGREES = KernelCheck(name="vanilla", error=0, agrees=True)


def timed(engine):
    request = plan_request(pin_recipe(engine.recipe), "", engine.data.train)
    return step_timer.time_settings(
        BenchJob(recipe=engine.recipe, plan=request, train_data=engine.data.train), engine.devices
    )


@pytest.mark.full
@pytest.mark.parametrize("method", ["dpo", "grpo", "reward", "distill"])
def test_each_kind_of_step_is_timed_without_its_other_stages(tmp_path, monkeypatch, method):
    monkeypatch.setattr(step_timer, "check_attention", lambda *_: AGREES)
    settings = {"train.remat": "full", "model.lora": {"rank": 2}, "model.quantize": "int8"}
    if method == "distill":
        recipe = tiny.write_project(tmp_path, method="distill", distill={"teacher": "./model"})
    else:
        recipe = tiny.write_alignment(tmp_path, method)
    peaks = iter([1, 2, 2])  # A device's peak rises with the step.
    monkeypatch.setattr(step_timer, "_peak_gib", lambda: next(peaks))
    (timing,) = timed(Engine(recipe, settings)).timings
    assert timing.tokens_per_second_a_chip > 0 and timing.compiled_gib > 0
    assert timing.measured_gib == pytest.approx(2, abs=0.01)
    assert timing.plan_error == timing.planned_gib / timing.measured_gib - 1


@pytest.mark.parametrize(
    ("platform", "kind", "hardware"),
    [
        ("tpu", "TPU v6 lite", SliceType.named("v6e-8")),
        ("tpu", "TPU7x", SliceType.named("tpu7x-8")),
        ("gpu", "NVIDIA L4", GpuHost(8)),
    ],
)
def test_strategies_are_ranked_for_the_devices_that_are_there(platform, kind, hardware):
    assert step_timer._hardware_of([SimpleNamespace(platform=platform, device_kind=kind)] * 8) == hardware


def test_a_peak_includes_what_a_tpu_reserves_for_its_programs(monkeypatch):
    stats = {"peak_bytes_in_use": 3 * 2**30, "peak_bytes_reserved": 2**30}
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    assert step_timer._peak_gib() == 4


def test_a_sampling_method_is_timed_on_answers_of_full_length(tmp_path):
    engine = Engine(tiny.write_alignment(tmp_path, "grpo"))
    columns = SyntheticRows(engine.recipe, Rows(engine.data.train)).take(np.array([0, -1]), 1024)
    assert np.bincount(columns["branches"][0])[1:].tolist() == [8] * engine.recipe.grpo.group_size
    assert (columns["supervised"] == (columns["branches"] > 0)).all() and not columns["segments"][1].any()


@pytest.mark.full
def test_a_wrong_kernel_is_found_and_left_out_of_the_lines_to_keep(tmp_path, monkeypatch):
    def sees_its_neighbours(q, k, v, tokens, setup, options):
        if setup.attention == "sdpa":
            tokens = tokens._replace(segments=tokens.segments.clip(0, 1))
        return attention.attend(q, k, v, tokens, setup, options)

    monkeypatch.setattr(kernel_check, "attend", sees_its_neighbours)
    forgetting_compiled(monkeypatch, "_attention_error", (0, 1))
    result = timed(Engine(tiny.write_project(tmp_path), {"train.remat": "none", "model.attention": "sdpa"}))
    report = bench_report(result)
    assert "The sdpa kernel DOES NOT AGREE" in report
    assert parse_yaml(report.split("```")[1].removeprefix("yaml"), "the report") == {
        "model": {"attention": "blockwise"},
        "compute": {"mesh": {"dp": 1, "fsdp": 1, "tp": 1, "sp": 1}},
        "train": {"accumulation": 1, "remat": "none"},
    }


def test_a_bench_reports_the_experts_kernel_and_times_the_plain_one_if_that_fails(tmp_path, monkeypatch):
    def no_room(timing, programs, *_):
        kernels.add(programs.model.setup.grouped)
        return timing

    def on_a_tpu(*arguments):
        model = compiler.model_for(*arguments)
        return replace(model, setup=replace(model.setup, grouped="megablox"))

    kernels = set()
    monkeypatch.setattr(step_timer, "check_attention", lambda *_: AGREES)
    monkeypatch.setattr(step_timer, "model_for", on_a_tpu)
    monkeypatch.setattr(step_timer, "_measured", no_room)
    result = timed(Engine(cases.write_project(tmp_path, cases.FAMILIES["mixtral"], model={"from_scratch": True})))
    assert "The megablox kernel DOES NOT COMPILE OR RUN" in bench_report(result) and kernels == {"tiled"}


def test_a_step_that_runs_out_of_memory_is_reported_and_not_kept(tmp_path, monkeypatch):
    def no_room(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer")

    monkeypatch.setattr(step_timer, "check_attention", lambda *_: AGREES)
    monkeypatch.setattr(step_timer, "random_like", no_room)
    result = timed(Engine(tiny.write_project(tmp_path)))
    assert result.keep == {} and bench_report(result).count("out of memory") == 3
