"""Plans by arithmetic, by lowering, and by the compilers for TPUs and GPUs that are not here."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from unittest import mock

import jax
import pytest

from tests import tiny
from tests.command import podtune
from tests.inprocess import podtune_here
from tpu_engine.errors import BadInput
from tpu_engine.hardware import gpu_compiler
from tpu_engine.hardware.specs import chip_named
from tpu_engine.models.spec.config import read_config
from tpu_engine.planning import examine, search
from tpu_engine.planning.programs import compiler
from tpu_engine.planning.search import describe
from tpu_engine.planning.slice_types import SliceType
from tpu_engine.planning.strategies import Strategy
from tpu_engine.protocol.stages.plan import PlanJob, PlanRequest
from tpu_engine.recipe import load_recipe

needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
needs_gpu_compiler = pytest.mark.skipif(sys.platform != "linux", reason="the GPU compiler is for Linux")
SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 1024}


def config_only(folder, method="sft", **changes):
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(tiny.CONFIG | SMALL | changes))
    recipe = {"method": method, "model": {"source": "./model"}, "data": {"max_length": 256}}
    teacher = {"distill": {"teacher": "./model"}} if method == "distill" else {}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | teacher))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("name", "chips", "topology"),
    [("v5litepod-16", 16, (4, 4)), ("v6e-8", 8, (2, 4)), ("v4-8", 4, (2, 2, 1)), ("v5p-64", 32, (2, 4, 4))],
)
def test_slice_names(name, chips, topology):
    assert (SliceType.named(name).chips, SliceType.named(name).topology) == (chips, topology)
    with pytest.raises(BadInput, match="cannot plan"):
        SliceType.named(name + "0")


@pytest.mark.parametrize(
    "kind", ["TPU v4", "TPU v5e", "TPU v5 lite", "TPU v5", "TPU v5p", "TPU v6e", "TPU v6 lite", "TPU7x"]
)
def test_a_device_kind_has_the_figures_that_jax_has(kind):
    from jax._src.pallas.mosaic import tpu_info

    version = tpu_info.chip_version_from_device_kind(kind)
    cores = 2 if version.supports_megacore else 1
    theirs, ours = tpu_info.get_tpu_info_for_chip(version, 1), chip_named(kind)
    assert ours.tflops == pytest.approx(cores * theirs.bf16_ops_per_second / 1e12, rel=0.01)
    assert ours.memory_gb == pytest.approx(cores * theirs.mem_bw_bytes_per_second / 1e9, rel=0.03)
    assert 0.95 < ours.usable_gib / (cores * theirs.hbm_capacity_bytes / 2**30) < 1


def test_a_tpu7x_chip_is_two_devices(tmp_path):
    recipe = load_recipe(config_only(tmp_path, "sft"), {"train.batch_size": 16, "train.steps": 10})
    asked = PlanRequest(tpu="tpu7x-16", config=read_config(str(tmp_path / "model/config.json")), compile=False)
    found = search.plan(PlanJob(recipe=recipe, plan=asked))
    assert math.prod(found.mesh.values()) == 16 and found.total.chip_hours == pytest.approx(8 * found.total.hours)


@needs_compiler
@pytest.mark.full
@pytest.mark.parametrize(("method", "tpu"), [("sft", "v4-8"), ("dpo", "v5e-4"), ("grpo", "v6e-4")])
def test_the_step_compiles_for_a_tpu_with_splash(tmp_path, method, tpu):
    recipe = load_recipe(config_only(tmp_path, method), {"train.batch_size": 4})
    asked = PlanRequest(tpu=tpu, config=read_config(str(tmp_path / "model/config.json")))
    work, strategy = describe(recipe, asked, None), Strategy(1, 2, 2, 1, 1, "full")
    programs = {
        name: compiler.compile_program(work, SliceType.named(tpu), strategy, None, name) for name in work.programs
    }
    assert "splash_mha_fwd" in programs["train"].text and "splash_mha_dkv" in programs["train"].text
    assert all(0 < program.peak_gib < 1 for program in programs.values())


def planned(recipe, tpu, **request):
    config = read_config(f"{recipe.model.source}/config.json")
    return search.plan(PlanJob(recipe=recipe, plan=PlanRequest(tpu=tpu, config=config, **request)))


def test_the_reports_answers_count_in_the_evaluation_and_never_decide_the_fit(tmp_path, monkeypatch):
    def plan(count):
        settings = {"train.batch_size": 1, "data.max_length": 16, "evaluate.shown_answers": count}
        return planned(load_recipe(config_only(tmp_path), settings), "v5e-1", compile=False, lower=False)

    without, shown = plan(0), plan(32)
    assert shown.programs["evaluate"].peak_hbm_gib > without.programs["evaluate"].peak_hbm_gib and not shown.notes
    monkeypatch.setattr(search.Estimate, "shown_answers", lambda estimate, strategy: 1000)
    assert plan(3) == without.model_copy(update={"notes": [search.NO_ROOM_FOR_ANSWERS]}) and without.fits


SPARSE = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
VISION = {
    "model_type": "qwen2_5_vl",
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 512},
}


@pytest.mark.full
@pytest.mark.parametrize("compiled_for", ["cpu", pytest.param("tpu", marks=needs_compiler)])
@pytest.mark.parametrize(
    ("method", "config", "overrides", "more"),
    [
        ("kto", SPARSE, {"model.lora": {}, "model.quantize": "int4"}, ["reference"]),
        ("dpo", {}, {"model.lora": {}}, ["reference"]),
        ("distill", {}, {"distill.on_policy": True, "distill.quantize": "int8"}, ["sample"]),
        ("sft", VISION, {"evaluate.tasks": ["piqa"]}, []),
        ("grpo", {}, {"grpo.beta": 0.1}, ["sample", "reference"]),
    ],
)
def test_every_program_compiles(tmp_path, monkeypatch, compiled_for, method, config, overrides, more):
    if compiled_for == "cpu":
        monkeypatch.setattr(compiler, "compile_only_devices", lambda tpu: jax.devices()[: tpu.chips])
    recipe = load_recipe(config_only(tmp_path, method, **config), {"train.batch_size": 4, **overrides})
    reward = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "x"}}
    own = read_config(str(tmp_path / "model/config.json"))
    resident = {"grpo": [own | reward], "distill": [own | {"vocab_size": 1280}]}.get(method, [])
    found = planned(recipe, "v5e-4", resident=resident, hlo=str(tmp_path))
    assert found.compiled and found.fits and list(found.programs) == ["train", *more, "evaluate", "export"]
    for name, program in found.programs.items():
        assert program.peak_hbm_gib > found.memory_gib.weights / 2
        assert (tmp_path / f"{name}.hlo").read_text().startswith("HloModule")


LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}


def test_a_larger_reference_and_reward_models_are_counted(tmp_path):
    recipe = load_recipe(config_only(tmp_path, "dpo"), {"train.steps": 100})
    large = read_config(str(tmp_path / "model/config.json")) | LLAMA_8B | {"num_hidden_layers": 160}
    alone = planned(recipe, "v5e-4", compile=False)
    assert alone.fits and alone.total.steps == 100 and alone.total.chip_hours == pytest.approx(4 * alone.total.hours)
    assert alone.total.checkpoint_gb == pytest.approx(12 * 5_245_440 / 1e9)
    found = planned(recipe, "v5e-4", compile=False, reference=large)
    assert not found.fits and found.peak_hbm_gib < 1 < 15 < found.programs["reference"].peak_hbm_gib
    assert found.suggestions == ["v5e-8, the smallest slice that would do"]
    assert planned(recipe, "v5e-4", compile=False, resident=[large]).programs["evaluate"].peak_hbm_gib > 15


def test_a_quantized_base_or_teacher_fits_where_a_plain_one_does_not(tmp_path):
    large = LLAMA_8B | {"num_hidden_layers": 160, "torch_dtype": "bfloat16"}
    path, lora = config_only(tmp_path, **large), {"model.lora": {}, "train.batch_size": 4, "data.max_length": 512}
    assert "model.quantize: int8" in planned(load_recipe(path, lora), "v5e-4", compile=False).suggestions
    found = planned(load_recipe(path, lora | {"model.quantize": "int8"}), "v5e-4", compile=False)
    assert found.fits and found.programs["export"].peak_hbm_gib < found.memory_gib.weights * 1.2

    teacher = [read_config(str(tmp_path / "model/config.json"))]
    path = config_only(tmp_path, "distill")
    for integers, fits in ((None, False), ("int8", True)):
        assert (
            planned(load_recipe(path, {"distill.quantize": integers}), "v5e-4", compile=False, resident=teacher).fits
            == fits
        )


def test_a_suggestion_names_every_change_and_fits_when_it_is_followed(tmp_path):
    path, long = (
        config_only(tmp_path, **LLAMA_8B),
        {"train.batch_size": 256, "train.accumulation": 1, "data.max_length": 4096},
    )
    *others, suggested = planned(load_recipe(path, long), "v5e-4", compile=False).suggestions
    assert "model.lora, with train.accumulation: auto" in others
    assert suggested == "v5e-16, the smallest slice that would do, with train.accumulation: auto"
    assert not planned(load_recipe(path, long), "v5e-16", compile=False).fits
    followed = load_recipe(path, long | {"train.accumulation": "auto"})
    assert planned(followed, "v5e-16", compile=False).fits
    assert planned(followed, "v5e", compile=False).tpu == "v5e-16"


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_without_a_slice_the_generations_are_compared(tmp_path):
    found = podtune_here("plan", config_only(tmp_path, max_position_embeddings=128))
    assert sum("context of 128 tokens" in warning for warning in found["warnings"]) == 1
    assert [each["tpu"] for each in found["slices"] if each["fits"]] == ["v4-8", "v5e-1", "v5p-8", "v6e-1", "tpu7x-8"]


@needs_compiler
@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_a_plan_needs_only_a_config_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("PODTUNE_CACHE", str(tmp_path / "cache"))
    recipe = config_only(tmp_path)
    first, again = (podtune("plan", recipe, "--tpu", "v5e-8") for _ in range(2))
    assert first["fits"] and first["compiled"]
    # Counted by hand: two layers of attention, MLP and norms; the tied embedding; the last norm.
    weights = 2 * (512 * (512 + 256 + 256 + 512) + 3 * 512 * 1024 + 2 * 512) + 1024 * 512 + 512
    float32_gib = 4 * weights / (8 // first["mesh"]["dp"]) / 2**30
    assert first["memory_gib"]["weights"] == pytest.approx(float32_gib)
    assert first["memory_gib"]["optimizer"] == pytest.approx(2 * float32_gib)
    # The compiler's peak holds those three copies and more, yet far less than the chip has.
    assert 3 * float32_gib < first["peak_hbm_gib"] < 0.5
    assert again["stages"] == {"plan": "cached"} and again["mesh"] == first["mesh"]


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_an_oversized_job_is_refused_before_the_tpu_api_hears_of_it(tmp_path, gcs, tpu_api):
    huge = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 60, "num_attention_heads": 32}
    compute = {"target": "tpu", "tpu": {"project": "p", "zone": "z", "type": "v5litepod-4"}}
    recipe = tiny.write_project(tmp_path, store=gcs, model={"config": huge, "from_scratch": True}, compute=compute)
    tpu_api.errors.append(403)  # Any request would take it.
    error = podtune("run", recipe, code=2)["error"]
    assert "does not fit v5e-4" in error and "v5e-16, the smallest slice" in error
    assert "model.lora" not in error  # It would leave a model from scratch at random.
    assert len(tpu_api.errors) == 1


def test_a_step_with_fewer_rows_than_the_slice_has_places_is_padded_or_split(tmp_path):
    recipe = load_recipe(config_only(tmp_path), {"train.batch_size": 3})
    request = PlanRequest(tpu="v5e-16", config=read_config(str(tmp_path / "model/config.json")), compile=False)
    found = search.plan(PlanJob(recipe=recipe, plan=request))
    assert (found.fits, found.rows, found.accumulation, math.prod(found.mesh.values())) == (True, 3, 1, 16)


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_every_program_is_lowered_for_a_tpu_and_written(tmp_path):
    recipe = config_only(tmp_path, "grpo", **SPARSE)
    settings = {"train.batch_size": 16, "grpo.beta": 0.1, "model.lora": {}, "train.steps": 1000, "compute.price": 1.5}
    found = podtune_here("plan", recipe, "--tpu", "v5e-16", "--hlo", tmp_path / "text", settings=settings)
    assert found["total"]["dollars"] == 1.5 * found["total"]["chip_hours"] > 0
    assert found["fits"] and found["lowered"] and found["notes"] == []
    assert list(found["programs"]) == ["train", "sample", "reference", "evaluate", "export"]
    for name, program in found["programs"].items():
        text = (tmp_path / f"text/{name}.mlir").read_text()
        assert "mhlo.num_partitions = 16" in text and "ragged_dot" not in text
        assert "splash_mha_fwd" in text or name in ("sample", "evaluate")  # These attend to a cache, in blocks.
        assert 0 < program["kernel_vmem_mib"] < 16 and (program["saved_gib"] > 0) == (name == "train")


def test_what_the_loops_save_beyond_the_arithmetic_counts_and_so_does_a_large_kernel(tmp_path, monkeypatch):
    recipe = load_recipe(config_only(tmp_path), {"train.batch_size": 4, "train.remat": "full", "compute.mesh": None})
    monkeypatch.setattr("tpu_engine.planning.workload.Workload.programs", ["train"])
    counted = examine.inspect

    def with_more(traced):
        found = counted(traced)
        return found._replace(
            saved=[*found.saved, jax.ShapeDtypeStruct((2**30,), "int8")], kernel_bytes={"k": 15 << 20}
        )

    monkeypatch.setattr(examine, "inspect", with_more)
    found = planned(recipe, "v5e-1", compile=False, lower=True)
    train = found.programs["train"]
    assert train.peak_hbm_gib == pytest.approx(train.estimated_hbm_gib + 1, abs=1e-3)
    assert len(found.notes) == 1 and "15.0 of its 16 MiB of VMEM" in found.notes[0]


@needs_gpu_compiler
@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_a_plan_for_a_gpu_is_the_compilers_and_only_chosen_experts_compute(tmp_path):
    sizes = {"num_local_experts": 64, "intermediate_size": 384, "max_position_embeddings": 1024}
    recipe = config_only(tmp_path, **SPARSE | sizes)
    settings = {"train.batch_size": 4, "data.max_length": 1024, "model.lora": {}, "train.remat": "full"}
    found = podtune_here("plan", recipe, "--gpu", "h100x2", "--hlo", tmp_path, settings=settings)
    assert (found["tpu"], found["fits"], found["compiled"]) == ("h100x2", True, True)
    for name, program in found["programs"].items():
        assert 0.95 * program["peak_hbm_gib"] < program["estimated_hbm_gib"] < 2, name
    # A device has 2,048 tokens with two experts each, and at most doubles those rows. All 64 experts would take more.
    shapes = re.findall(r"\[([\d,]+),384\]", (tmp_path / "train.hlo").read_text())
    rows = [math.prod(map(int, shape.split(","))) for shape in shapes if "512" not in shape]
    assert 4096 <= max(rows) <= 2 * 4096


@needs_gpu_compiler
def test_jax_says_nothing_of_a_gpu_compiler_that_has_no_gpu(monkeypatch):
    assert gpu_compiler.is_installed()
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    code = "import tpu_engine.hardware, jax; jax.devices()"
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert "cuda" not in said.lower()


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_a_gpu_that_cannot_be_planned_for_is_refused(tmp_path, monkeypatch):
    recipe = config_only(tmp_path)
    assert "name one of h100, h100x2" in podtune_here("plan", recipe, "--gpu", "a100", code=2)["error"]
    assert (
        "give --tpu or --gpu, not both"
        in podtune_here("plan", recipe, "--gpu", "h100", "--tpu", "v5e-8", code=2)["error"]
    )
    monkeypatch.setattr(gpu_compiler, "is_installed", lambda: False)
    assert "gpu-compiler extra" in podtune_here("plan", recipe, "--gpu", "h100", code=2)["error"]


def test_the_hours_include_sampling_and_the_reference(tmp_path):
    def plan_with(**settings):
        overrides = {"train.steps": 100, "train.batch_size": 8, "data.max_length": 2048, "model.lora": {}, **settings}
        return planned(load_recipe(config_only(tmp_path, "grpo", **LLAMA_8B), overrides), "v6e-8", compile=False)

    found = plan_with()
    updating, sampling = sum(found.estimated_step_seconds) / 2, sum(found.estimated_sampling_seconds) / 2
    assert found.total.hours == pytest.approx(100 * (updating + sampling) / 3600)
    # No token comes sooner than a chip reads its share of the weights.
    tokens = load_recipe(tmp_path / "recipe.yaml", {"data.max_length": 2048}).data.completion_length
    assert found.estimated_sampling_seconds[0] > tokens * 13e9 / 8 / 1640e9
    assert plan_with(**{"grpo.beta": 0.1}).total.hours > found.total.hours


def test_a_length_past_the_context_is_noticed_and_not_suggested(tmp_path):
    path = config_only(tmp_path, **LLAMA_8B, max_position_embeddings=2048)
    assert planned(load_recipe(path, {"data.max_length": 2048}), "v5e-16", compile=False).notes == []
    found = planned(load_recipe(path, {"data.max_length": 2**19, "model.lora": {}}), "v5e-4", compile=False)
    assert "context of 2048 tokens" in found.notes[0]
    assert not found.fits and "data.max_length: 2048" in found.suggestions


def test_a_change_that_would_not_help_is_not_suggested(tmp_path):
    fixed = {"model.lora": {}, "train.batch_size": 256, "train.accumulation": 1, "data.max_length": 4096}
    found = planned(load_recipe(config_only(tmp_path, **LLAMA_8B), fixed), "v6e-1", compile=False)
    assert found.suggestions[0] == "train.accumulation: auto"
    assert not [each for each in found.suggestions[1:] if "auto" in each or "adafactor" in each]


@pytest.mark.parametrize(
    ("name", "topology", "options"),
    [
        ("v5e-1", "v5e:1x1", {"chips_per_host_bounds": (1, 1, 1)}),
        ("v5p-8", "v5p:2x2x1", {"chip_config_name": "megacore"}),
        ("tpu7x-16", "tpu7x:2x2x2", {}),
    ],
)
def test_libtpu_is_asked_for_the_slices_topology_and_asks_no_server(monkeypatch, name, topology, options):
    asked = mock.Mock()
    monkeypatch.setattr(compiler.topologies, "get_topology_desc", asked)
    with mock.patch.dict(os.environ, TPU_SKIP_MDS_QUERY="0"):
        assert compiler.compile_only_devices(SliceType.named(name)) is asked.return_value.devices
        assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    asked.assert_called_once_with(topology, "tpu", **options)


def test_a_tpu_compilers_refusal_gives_the_peak():
    part = mock.Mock(other_bytes=2**30)
    part.lowered.compile.side_effect = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 20.5G of 15.75G hbm.")
    assert compiler._compile(part, {}) == (21.5, "")
