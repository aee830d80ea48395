"""`method: FILE.py:NAME` is a method like any other, and its runs outlive its file."""

import subprocess
import sys
from pathlib import Path

import pytest

from flows.finetune import finetune
from tasks.checks.pinning import pin_recipe
from tasks.checks.ranking import ranking_score
from tasks.release import catalogue
from tasks.release.card import model_card
from tasks.reporting.run_report import Report
from tests import tiny
from tests.engine import Engine, whole_gradient
from tests.examples import MUON, SIMPO, write_examples
from tpu_engine import inference
from tpu_engine.errors import BadInput, Rejected
from tpu_engine.methods.objective import objective_for
from tpu_engine.protocol.stages import parse_job
from tpu_engine.recipe import load_recipe
from tpu_engine.storage import runs
from tpu_engine.worker.readiness import check_ready

FIRST_TOKEN = """
from tpu_engine.data.encoding import example_types
from tpu_engine.errors import BadInput
from tpu_engine.methods.method import Method, Score

def objective(recipe):
    from first_token_loss import FirstToken

    return FirstToken()

def check(recipe):
    if recipe.train.optimizer == "lion":
        raise BadInput("train.optimizer: first_token takes no lion")

first_token = Method(
    example_type=example_types.SINGLE,
    objective=objective,
    scores=lambda recipe: [Score("doubt", lower_is_better=True), Score("loss", lower_is_better=True)],
    check=check,
)
"""
FIRST_TOKEN_LOSS = """
from dataclasses import dataclass

import jax.numpy as jnp

from tpu_engine.methods.forward import by_example, run_model
from tpu_engine.methods.objective import Mean, Objective
from tpu_engine.models.scoring.scorer import score

@dataclass(frozen=True)
class FirstToken(Objective):
    def loss(self, model, batch, key):
        hidden, _ = run_model(model, batch, key)
        is_first = batch["supervised"] & ~jnp.roll(batch["supervised"], 1, axis=1)
        log_probs = by_example(score(model, hidden, batch["ids"], is_first), batch)
        count = by_example(is_first, batch)
        return {"loss": Mean(-log_probs, count), "doubt": Mean((1 - jnp.exp(log_probs)) * count, count)}
"""


@pytest.fixture
def project(tmp_path):
    write_examples(tmp_path)
    return tiny.write_alignment(tmp_path, SIMPO, 4)


def edit(project, old, new):
    file = project.with_name("simpo.py")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("simpo", "the methods are sft, .*, and your own as FILE.py:NAME"),
        ("gone.py:SIMPO", "method: .*gone.py:SIMPO: no such file"),
        ("simpo.py:CPO", "method: .*simpo.py has no Method CPO"),
        ("simpo.py:objective", "is of type function, and must be a tpu_engine.methods.method.Method"),
    ],
)
def test_a_wrong_name_is_refused_when_the_recipe_is_pinned(project, name, said):
    with pytest.raises(BadInput, match=said):
        pin_recipe(load_recipe(project, {"method": name}))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("BETA = 2.0", "BETA = 2 / 0", r"method: .*SIMPO failed at line \d+: ZeroDivisionError"),
        ("lambda recipe: PAIR_SCORES", "PAIR_SCORES", "`scores` of .* must be a function"),
        ("lambda recipe: PAIR_SCORES", "lambda recipe: ['loss']", "a list of at least one Score"),
        ("UsualRate(1e-6)", "1e-6", "`learning_rate` of .* must be of type .*UsualRate"),
        ("example_type=PAIR", "section='simpo', example_type=PAIR", "`section` of .* must be None or one of dpo"),
        ("return Simpo()", "return Simpo", "must be an instance of Objective"),
        ("from jax.nn", "from absent.nn", "No module named 'absent'. Install the package"),
        ("pair_means(batch, loss + penalty, rewards)", "loss.mean()", "Simpo.loss must return a dict"),
        ("pair_means(batch, loss + penalty, rewards)", "{'loss': loss}", "must give 'loss' as a Mean"),
    ],
)
def test_a_wrong_method_is_refused_before_the_first_update(project, old, new, said):
    edit(project, old, new)
    with pytest.raises(BadInput, match=said):
        engine = Engine(project)
        check_ready(engine.train_job)
        whole_gradient(engine)


def test_the_orchestrator_reads_it_without_jax_and_refuses_a_file_that_needs_jax(project):
    project.with_name("eager.py").write_text("from tpu_engine.methods.pairs import Pair\nfrom simpo import SIMPO")
    program = f"""
import sys
from tpu_engine.methods.registry import main_score
from tpu_engine.recipe import load_recipe
print(main_score(load_recipe({str(project)!r})), "jax" in sys.modules)
main_score(load_recipe({str(project)!r}, {{"method": "eager.py:SIMPO"}}))
"""
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    assert done.stdout == "loss False\n"
    assert "failed at line 1: ImportError: only jobs load JAX; move this import" in done.stderr


def test_its_content_and_the_section_that_it_reads_name_the_run_and_its_path_does_not(project):
    first = Engine(project)
    project.with_name("other.py").write_text(project.with_name("simpo.py").read_text())
    assert Engine(project, {"method": "other.py:SIMPO"}).dir == first.dir
    unread = Engine(project, {"dpo.beta": 0.5})
    assert unread.dir == first.dir and unread.recipe.dpo == first.recipe.dpo

    edit(project, "example_type=PAIR", "section='dpo', example_type=PAIR")
    read = Engine(project, {"dpo.beta": 0.5})
    assert len({first.dir, Engine(project).dir, read.dir}) == 3 and read.recipe.dpo.beta == 0.5


def test_a_job_carries_it_and_its_defaults_and_scores_apply(project):
    engine = Engine(project, {"train.learning_rate": "auto"})
    assert engine.recipe.train.learning_rate == 3e-6
    assert ranking_score([load_recipe(project, {"train.learning_rate": rate}) for rate in (1, 2)], None) == "loss"
    project.with_name("simpo.py").unlink()
    on_host = parse_job(engine.train_job.model_dump_json())
    check_ready(on_host)
    assert objective_for(on_host.recipe) is objective_for(on_host.recipe)  # So it is compiled once.


@pytest.mark.full
def test_it_runs_from_the_recipe_to_the_hub_and_the_run_outlives_its_files(tmp_path, quick_flows):
    write_examples(tmp_path)
    (tmp_path / "mine.py").write_text(FIRST_TOKEN)
    (tmp_path / "first_token_loss.py").write_text(FIRST_TOKEN_LOSS)
    sections = {"evaluate": {"every": 3, "keep_best": True}, "gate": {}, "publish": {"repo": "me/bot"}}
    recipe = str(tiny.write_project(tmp_path, method="mine.py:first_token", train={"optimizer": MUON}, **sections))
    with pytest.raises(BadInput, match="no lion"):
        finetune(recipe, {"train.optimizer": "lion"})
    with pytest.raises(BadInput, match=r"the scores are doubt, loss$"):
        finetune(recipe, {"gate.min.reward": 0})

    result = finetune(recipe)
    assert result["eval"]["tuned"]["doubt"] < result["eval"]["base"]["doubt"] - 0.01
    assert result["gate"]["checks"][0]["text"].startswith("doubt is")
    assert all("doubt" in row for row in runs.read_metrics(result["run_dir"]))
    card = quick_flows.repos["me/bot"]["files"]["README.md"].decode()
    assert "method: mine.py:first_token" in card and f"optimizer: {MUON}" in card and tmp_path.name not in card
    assert "doubt by step" in Path(result["report"]).read_text()
    with pytest.raises(Rejected, match="the champion's is"):
        finetune(recipe, {"train.learning_rate": 1e-4})

    for file in tmp_path.glob("*.py"):
        file.unlink()
    run = catalogue.StoredRun(result["run_dir"])
    assert catalogue.rank_of(run, run.summary()["scores"]) == result["eval"]["tuned"]["doubt"]
    assert "doubt by step" in Report(run, run.result()).html()
    assert model_card(run.recipe(), run.result()) == card
    sources = (f"{run.directory}/checkpoints/{result['train']['final_step']}", run.directory)
    from_checkpoint, from_export = (inference.load(source).generate("1 red", max_new_tokens=3) for source in sources)
    assert from_checkpoint == from_export
