"""What a job on an accelerator does before its first step. The CPU stands in for one."""

from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest
from jax._src import compilation_cache

from tasks.dispatch import lease
from tasks.plan import fit_to_slice
from tasks.run import Run
from tests import tiny
from tests.engine import Engine
from tests.marks import extra
from tests.tpu_engine.planning import accelerator
from tests.tpu_engine.planning.accelerator import NO_HBM
from tpu_engine.errors import BadInput, Stopped
from tpu_engine.planning.on_devices import device_fit
from tpu_engine.protocol.events import LogEvent
from tpu_engine.protocol.job import Planned
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import runs
from tpu_engine.weights.sharded_model import ShardedModel
from tpu_engine.worker.handlers import export, run_stages

ROOT = Path(__file__).parents[3]
STAGES = ("train", "export", "evaluate")


@pytest.fixture
def on_an_accelerator(monkeypatch):
    accelerator.take_the_cpu_for_one(monkeypatch)


def plan(engine, **settings):
    engine.train_job = engine.train_job.model_copy(update={"planned": Planned(**settings)})
    return engine


@pytest.mark.full
def test_two_processes_step_down_and_fall_back_for_the_faults_of_one(tmp_path):
    recipe = tiny.write_project(tmp_path)
    env = {"PYTHONPATH": f"{ROOT}/tests/standins/faulty_accelerator:{ROOT}"}
    settings = {"name": "faulty", "model.attention": "flash", "compute": {"processes": 2, "env": env}}
    faulty, events = plan(Engine(recipe, settings), accumulation=1, remat="dots"), []
    runs.describe(faulty.dir, faulty.recipe, faulty.train_job.inputs())
    with lease(faulty.recipe, faulty.dir) as workers:
        *_, scores = [workers.run(faulty.job(stage), events.append) for stage in STAGES]

    logged = [event for event in events if isinstance(event, LogEvent)]
    said = "\n".join(event.message for event in logged)
    assert "train stage steps down to remat full" in said and "train stage steps down to accumulation 2" in said
    assert "2 pass(es) of 2 x" in said and "blockwise attention, remat full" in said
    warned = [event.message for event in logged if event.level == "warning"]
    assert all(each.startswith("The sdpa kernel does not agree") for each in warned)
    assert [each.split(" stage falls back to blockwise")[0].split()[-1] for each in warned] == [*STAGES, *STAGES[1:]]

    sound = Engine(recipe)
    assert scores["tuned"]["loss"] == pytest.approx(sound.run(*STAGES)["tuned"]["loss"], abs=1e-4)
    assert len(sound.metrics()) == 6 and faulty.metrics() == pytest.approx(sound.metrics(), abs=1e-4)


def test_a_plan_reaches_every_stage_and_leaves_auto_in_the_recipe(tmp_path, monkeypatch):
    engine = Engine(tiny.write_project(tmp_path))
    compute = Compute.model_validate({"target": "ssh", "hosts": ["unused"], "tpu": {"type": "v5e-4"}})
    job = engine.train_job.model_copy(update={"recipe": engine.recipe.model_copy(update={"compute": compute})})
    run = Run(job, engine.data, None, {}, [], [])
    found = Mock(fits=True, mesh={"dp": 1, "fsdp": 2, "tp": 2, "sp": 1}, accumulation=2, remat="dots")
    monkeypatch.setattr("tasks.plan.plan", Mock())
    monkeypatch.setattr("tasks.plan.Plan.model_validate", lambda _: found)
    fit_to_slice(run, None)
    for each in (run.train_job, run.export_job, run.evaluate_job):
        assert each.planned == Planned(accumulation=2, remat="dots") and each.recipe.compute.mesh.tp == 2
        assert each.recipe.train == engine.recipe.train and each.key() == engine.job(each.stage).key()


def test_a_cpu_compiles_nothing_beforehand(tmp_path, monkeypatch):
    engine = Engine(tiny.write_project(tmp_path))
    monkeypatch.delattr(run_stages, "fit_to_devices")
    assert run_stages.open_run_model(engine.train_job, engine.devices).recipe == engine.recipe


def test_a_peak_past_the_memory_is_refused_and_the_plan_overrides_nothing(tmp_path, monkeypatch, on_an_accelerator):
    monkeypatch.setattr(device_fit, "device_memory", lambda _: 2**16)
    engine = Engine(tiny.write_project(tmp_path, train={"remat": "none", "accumulation": 1}))
    with pytest.raises(BadInput, match=r"train program needs .* GiB .* set train.remat and train.accumulation to auto"):
        plan(engine, accumulation=4, remat="full").run("train")


def test_training_is_refused_before_any_weights_load_if_its_export_would_be(tmp_path, monkeypatch, on_an_accelerator):
    accelerator.refuse(monkeypatch, {"measure_batch": [NO_HBM]})
    monkeypatch.delattr(ShardedModel, "load_frozen")
    with pytest.raises(BadInput, match="no room for the export program"):
        Engine(tiny.write_project(tmp_path, train={"accumulation": 1})).run("train")


def test_an_error_that_no_setting_mends_is_raised_as_it_is(tmp_path, monkeypatch, on_an_accelerator):
    accelerator.refuse(monkeypatch, {"measure_batch": ["UNAVAILABLE: the coordinator is gone"]})
    with pytest.raises(jax.errors.JaxRuntimeError, match="coordinator"):
        Engine(tiny.write_project(tmp_path)).run("export")


@pytest.mark.full
def test_a_resumed_run_steps_down_as_before_and_its_reference_too(tmp_path, monkeypatch, on_an_accelerator, capsys):
    def train(**settings):
        with monkeypatch.context() as patch:
            accelerator.refuse(patch, {"score_examples": [NO_HBM]})
            engine = Engine(recipe, settings)
            engine.run("train")
        return engine.metrics()

    recipe = tiny.write_alignment(tmp_path, "dpo", count=8, train={"steps": 2}, data={"eval": [], "packing": False})
    with pytest.raises(Stopped):
        train(**{"train.time_limit": 1e-6})
    assert train() == train(name="unbroken")
    assert capsys.readouterr().out.count("2 pass(es) of 2 x") == 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "stages", "functions"),
    [
        ("dpo", STAGES, {"step", "score_examples", "measure_batch", "prefill_chunk", "decode_tokens"}),
        extra("grpo", STAGES[:1], {"step", "prefill_chunk", "decode_tokens", "_reference_log_probs"}),
    ],
    ids=["dpo", "grpo"],
)
def test_what_is_compiled_beforehand_is_what_runs(tmp_path, monkeypatch, on_an_accelerator, method, stages, functions):
    keys = {"fitting": defaultdict(set), "running": defaultdict(set)}
    phases = ["running"]
    real_key, real_fit = compilation_cache.get_cache_key, device_fit.fit_to_devices

    def noted_key(module, *arguments, **options):
        key = real_key(module, *arguments, **options)
        keys[phases[-1]][key.removeprefix("jit_").split("-")[0]].add(key)
        return key

    def noted_fit(job, model):
        phases.append("fitting")
        fitted = real_fit(job, model)
        phases.pop()
        jax.clear_caches()  # An accelerator's are cleared too.
        return fitted

    monkeypatch.setattr(compilation_cache, "get_cache_key", noted_key)
    monkeypatch.setattr(run_stages, "fit_to_devices", noted_fit)
    monkeypatch.setattr(export, "platform", lambda _: "gpu")  # It then names its precision.
    sections = {"train": {"steps": 1}, "model": {"lora": {"rank": 2}}, "data": {"packing": False}}
    if method == "dpo":
        sections["evaluate"] = {"prompts": ["1 red"], "max_new_tokens": 4, "shown_answers": 3}
    else:
        sections |= {"grpo": {"beta": 0.1, "group_size": 2}, "data": {"eval": []}}
    engine = Engine(tiny.write_alignment(tmp_path, method, count=4, **sections))
    jax.clear_caches()
    engine.run(*stages)
    assert {name for name in functions if set() < keys["fitting"][name] <= keys["running"][name]} == functions
    assert len(keys["fitting"]["decode_tokens"]) == (2 if method == "dpo" else 1)  # One is of the report's answers.


@pytest.mark.parametrize("error", [NO_HBM, "INTERNAL: no setting mends this"])
def test_answers_for_the_report_that_do_not_compile_are_left_out(
    tmp_path, monkeypatch, on_an_accelerator, capsys, error
):
    accelerator.refuse(monkeypatch, {"decode_tokens": [error]})
    scores = Engine(tiny.write_project(tmp_path, shows_answers=True, data={"train": []})).run("evaluate")["base"]
    assert scores["loss"] > 0 and "shown_answers" not in scores
    said = capsys.readouterr().out
    assert "The report lacks the answers" in said and "steps down" not in said


def test_a_model_alone_is_scored_though_the_recipe_has_chosen_no_training(tmp_path, on_an_accelerator, capsys):
    sections = {"data": {"train": []}, "train": {"batch_size": "auto", "learning_rate": "auto"}}
    assert Engine(tiny.write_project(tmp_path, **sections)).run("evaluate")["base"]["loss"] > 0
    assert "Compiling the evaluate program" in capsys.readouterr().out
