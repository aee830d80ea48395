import json
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.command import killed_when
from tests.engine import Engine
from tests.inprocess import podtune_here
from tests.marks import extra
from tpu_engine.storage import runs

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("prefect_server")]


def test_rlhf_resumes_at_the_run_that_failed_and_align_reuses_its_first(tmp_path, quick_flows):
    store = {"store": str(tmp_path / "store"), "data.eval": [], "train.steps": 3}
    sft = tiny.write_project(tmp_path / "sft", name="sft")
    reward, grpo, dpo = (tiny.write_alignment(tmp_path / m, m, name=m) for m in ("reward", "grpo", "dpo"))
    grpo.with_name("rewards.py").write_text("def capitals(completions): raise KeyError('oops')")
    assert "capitals failed" in podtune_here("rlhf", sft, reward, grpo, settings=store, code=2)["error"]
    grpo.with_name("rewards.py").write_text(tiny.REWARDS)
    chain = podtune_here("rlhf", sft, reward, grpo, settings=store)["chain"]
    assert [run["stages"]["train"] for run in chain.values()] == ["cached", "cached", "ran"]
    used = yaml.safe_load(Path(chain["grpo"]["run_dir"], "recipe.yaml").read_text())
    assert used["model"]["source"] == chain["sft"]["model_dir"]
    first = runs.read_metrics(chain["grpo"]["run_dir"])[0]
    assert first["reward"] == pytest.approx(first["reward_capitals"] + first["reward_model"]) and first["reward_model"]

    aligned = podtune_here("align", sft, dpo, settings=store)
    assert aligned["chain"]["sft"]["stages"]["train"] == "cached"
    assert json.loads(Path(aligned["model_dir"], "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize(
    ("method", "sections"),
    [
        ("kto", {"model": {"lora": {"rank": 4}, "quantize": "int4"}}),  # It keeps a reference's scores as DPO does.
        ("grpo", {"grpo": {"ratio": "sequence", "baseline": "leave_one_out"}}),
        extra("distill", {"distill": {"on_policy": True}}),
    ],
)
def test_two_processes_resume_exactly_after_a_kill(tmp_path, method, sections):
    """Each save waits for the one before it, so the run cannot end between the second and the kill."""
    train = {"steps": 10, "save_every": 2, "learning_rate": 1e-4}
    recipe = tiny.write_alignment(
        tmp_path, method, train=train, data={"eval": []}, compute={"processes": 2}, **sections
    )
    folder = Engine(recipe).dir
    killed_when(Path(folder, "checkpoints/4").exists, "train", recipe)
    resumed, unbroken = podtune_here("train", recipe), podtune_here("train", recipe, settings={"name": "unbroken"})
    assert 0 < resumed["train"]["resumed_from"] < 10
    paths = [Path(run["run_dir"], "checkpoints/10/facts/metadata") for run in (resumed, unbroken)]
    facts = [json.loads(path.read_text()) for path in paths]
    for each in facts:
        del each["unwritten_metrics"]  # They depend on how far the writer's thread had come.
    assert facts[0] == facts[1] and "weights" in facts[0]["checksums"]
    logs = [
        {path.name: path.read_text() for path in Path(run["run_dir"]).glob("rollouts/*")} for run in (resumed, unbroken)
    ]
    assert logs[0] == logs[1]
    if method == "grpo":
        assert len(logs[0]) == 10 and logs[0]["1.jsonl"].count("\n") == 16  # These are the answers of both hosts.
    (alone := Engine(recipe, {"name": "alone"})).run("train")
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in runs.read_metrics(folder)][:5] == pytest.approx(alone.metrics(name)[:5], abs=1e-4)
