"""Sources with `generate`, and `podtune generate` on a recipe's hosts."""

import itertools
import json
from pathlib import Path

import pytest

from flows.finetune import finetune
from flows.generate import generate
from flows.retrain import retrain
from flows.stages import export_flow, prepare_flow
from tasks.dispatch.leases.lease import Lease
from tasks.release import pruning
from tests import tiny
from tests.command import killed_when, podtune
from tests.inprocess import podtune_here
from tests.standins.endpoint import tagged
from tests.waiting import wait_for
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput, Rejected
from tpu_engine.generation.synthetic import samples
from tpu_engine.inference import load
from tpu_engine.storage import runs, store
from tpu_engine.storage.answers import read_answers
from tpu_engine.storage.json_lines import read_lines

pytestmark = pytest.mark.usefixtures("prefect_server")
QUESTIONS = [{"question": f"{i} + {i}?", "answer": str(2 * i), "topic": "sums"} for i in range(40)]
SLICE = {"eval": None, "holdout": {"share": 0.25}, "max_length": 400}
GRADERS = "def odd(completions, topic): return [len(text) % 2 if topic else 0 for text in completions]"
FROM_TINY = {"samples": 4, "max_new_tokens": 100, "keep": ["graders.py:odd"]}


def write_project(folder, generate, data=SLICE, **sections):
    train = [{"source": "questions.jsonl", "generate": generate}]
    path = tiny.write_project(folder, data={"train": train, **data}, train={"steps": 2}, **sections)
    tiny.write_rows(folder / "questions.jsonl", QUESTIONS + QUESTIONS[:1])
    (folder / "graders.py").write_text(GRADERS)
    return str(path)


@pytest.fixture
def jobs(quick_flows, monkeypatch):
    """Each job's stage, with the lease that ran it. Grading on this machine is done in this process too."""
    seen, run = [], Lease.run
    monkeypatch.setattr(
        Lease, "run", lambda lease, job, *more: seen.append((job.stage, lease)) or run(lease, job, *more)
    )
    monkeypatch.setattr("tasks.generate.run_here", lambda job, on_event: run(None, job, on_event))
    return seen


def yield_of(result):
    return result["data"]["train"]["sources"][0]["generated"]


def prompts_in(uri):
    return {row["prompt"][-1]["content"] for row in read_lines(uri)}


def teach(endpoint):
    """Each question gets, in any order: the right answer twice, a wrong one, one cut off, and one that thinks."""
    turns = {}

    def reply(text):
        if "The rubric:" in text:
            return "[[1]]" if "sum" in (tagged(text, "answer") or "") else "[[0]]"
        right = 2 * int(text.split()[0])
        cut = {"message": {"content": f"So {right}"}, "finish_reason": "length"}
        thought = {"message": {"content": f"The sum is {right}", "reasoning_content": "Add."}, "finish_reason": "stop"}
        return next(turns.setdefault(text, itertools.cycle([f"It is {right}", f"It is {right}", "-1", cut, thought])))

    endpoint.reply = reply
    return {"url": endpoint.url, "model": "teacher", "samples": 5, "keep": ["gsm8k"]}


@pytest.mark.full
def test_an_endpoint_makes_rows_that_are_counted_kept_and_never_held_out(tmp_path, endpoint, jobs):
    recipe = write_project(tmp_path, teach(endpoint))
    result = prepare_flow(recipe)
    made = yield_of(result)
    asked = made["prompts"]
    assert (made["rows_read"], made["rows_dropped"], asked + made["held_out"]) == (41, {"duplicate": 1}, 40)
    assert made["dropped"] == dict.fromkeys(["copy", "failed gsm8k", "cut_off"], asked)
    assert made["rows"] == 2 * asked == result["data"]["train"]["rows_used"] and len(endpoint.paid) == 5 * asked
    assert result["data"]["eval"]["rows_used"] == made["held_out"] > 3 and not jobs
    assert prompts_in(made["file"]) == set(endpoint.texts())
    assert any(row["completion"][0].get("reasoning_content") == "Add." for row in read_lines(made["file"]))

    assert prepare_flow(recipe)["stages"] == {"generate": "cached", "prepare": "cached"}
    judge = {"url": endpoint.url, "model": "judge", "rubric": "It says sum.", "compare": False}
    stricter = yield_of(
        prepare_flow(recipe, {"data.train.0.generate.keep": ["gsm8k", "judge"], "evaluate.judge": judge})
    )
    assert stricter["rows"] == asked == stricter["dropped"]["failed judge"]
    assert sum(body["model"] == "teacher" for body in endpoint.paid) == 5 * asked

    beside_its_source = [{"source": "questions.jsonl", "generate": teach(endpoint)}, "questions.jsonl"]
    prepare_flow(recipe, {"data.train": beside_its_source, "data.packing": False})
    folder = max((tmp_path / "store/prepared").iterdir(), key=lambda path: path.stat().st_mtime)
    trained, held_out = (
        {x["ids"][~x["supervised"]].tobytes() for x in Rows(f"{folder}/{side}").each_example()}
        for side in ("train", "eval")
    )
    assert trained and held_out and not trained & held_out

    tiny.write_rows(tmp_path / "eval.jsonl", QUESTIONS[:10])
    given = yield_of(prepare_flow(recipe, {"data.eval": "eval.jsonl", "data.holdout": {}}))
    assert prompts_in(given["file"]) == {row["question"] for row in QUESTIONS[10:]}
    assert sum(body["model"] == "teacher" for body in endpoint.paid) <= 5 * 40


@pytest.mark.full
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_the_best_and_the_worst_make_a_pair(tmp_path, endpoint, jobs, method):
    result = prepare_flow(write_project(tmp_path, teach(endpoint), method=method))
    made = yield_of(result)
    assert made["rows"] == made["prompts"] and result["data"]["eval"]["rows_used"] == made["held_out"]
    for row in read_lines(made["file"]):
        assert row["chosen"][0]["content"].endswith(f"is {row['origin']['reference']}")
        assert row["rejected"][0]["content"] == "-1"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"method": "dpo", "data.train.0.generate.keep": []}, "needs graders in keep"),
        ({"method": "grpo", "grpo.rewards": ["gsm8k"]}, "samples its own answers"),
        ({"data.train.0.generate.keep": ["judge"]}, "needs evaluate.judge, with a rubric"),
        ({"data.train.0.generate.temperature": 0}, "all samples are the same"),
        ({"data.train.0.generate.concurrency": 2}, "concurrency needs url"),
        ({"data.train.0.generate.model": "./absent"}, r"data\.train\.0\.generate\.model"),
        ({"data.train.0.generate.keep": ["other.py:lost"]}, "needs the argument level"),
        ({"data.train.0.source": "bare.jsonl", "data.train.0.generate.keep": ["math"]}, "bare.jsonl, line 1 has none"),
        ({"data.eval": "questions.jsonl", "data.holdout": {}}, "none is left to answer"),
        ({"gate.min": {"bleu": 1}}, "'bleu' will not be measured"),
        ({"data.train.0.generate.keep": ["other.py:broken"]}, "ZeroDivisionError"),
    ],
)
@pytest.mark.full
def test_what_cannot_work_is_refused_before_anything_is_sampled(tmp_path, jobs, overrides, cause):
    recipe = write_project(tmp_path, FROM_TINY, SLICE | {"holdout": {"share": 0.01}})
    (tmp_path / "other.py").write_text("def lost(completions, level): ...\ndef broken(completions): return 1 / 0")
    tiny.write_rows(tmp_path / "bare.jsonl", [{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}])
    with pytest.raises(BadInput, match=cause):
        finetune(recipe, overrides)
    assert not jobs


@pytest.mark.full
def test_a_teacher_answers_on_the_runs_own_lease(tmp_path, jobs):
    tiny.write_model(tmp_path / "teacher", seed=1)
    recipe = write_project(tmp_path, FROM_TINY | {"model": "./teacher"})
    with pytest.raises(BadInput, match="the generate stage is not done"):
        export_flow(recipe)
    result = finetune(recipe)
    assert [stage for stage, _ in jobs] == ["sample", "grade", "train", "export", "evaluate"]
    assert len({lease for _, lease in jobs}) == 1 and "answers kept" in Path(result["report"]).read_text()

    made = yield_of(result)
    folder = Path(made["file"]).parents[1]
    teacher = load(tmp_path / "teacher")
    held_out = {row["prompt"][-1]["content"] for row in read_lines(made["file"].replace("train.", "held_out."))}
    asked = [row["question"] for row in QUESTIONS if row["question"] not in held_out for _ in range(4)]
    sampled = [reply.content for group in samples.read_samples(f"{folder}/samples") for reply in group]
    assert sampled == teacher.generate(asked, max_new_tokens=100, temperature=1, batch_size=64)
    assert made["dropped"]["cut_off"] and all(
        len(row["completion"][0]["content"]) % 2 for row in read_lines(made["file"])
    )

    assert finetune(f"{result['run_dir']}/recipe.yaml")["run_dir"] == result["run_dir"] and len(jobs) == 5
    assert f"generated/{folder.name}" in runs.read_lineage(result["run_dir"]).uses
    finetune(recipe, {"train.steps": 1})
    assert pruning.prune(str(tmp_path / "store"), None, 1, False, print) == [result["run_dir"]]


@pytest.mark.full
def test_each_champion_writes_the_next_ticks_rows_and_is_judged_by_the_grader(tmp_path, jobs):
    evaluate = {"metrics": ["graders.py:odd"], "max_new_tokens": 5}
    recipe = write_project(tmp_path, FROM_TINY, evaluate=evaluate, gate={"base": {}, "champion": {}})
    first = retrain(recipe, start="champion")
    second = retrain(recipe, start="champion")
    assert second["stages"]["generate"] == "ran" and yield_of(second)["file"] != yield_of(first)["file"]
    assert runs.read_recipe(second["run_dir"]).model.source == first["model_dir"] and first["main_score"] == "odd"
    scored = [{row["prompt"] for row in read_answers(run["run_dir"], "tuned")} for run in (first, second)]
    assert scored[0] == scored[1] and not scored[0] & prompts_in(yield_of(second)["file"])

    strict = {"gate.min": {"odd": 2}}
    with pytest.raises(Rejected):
        retrain(recipe, strict, start="champion")
    assert retrain(recipe, strict, start="champion")["status"] == "skipped"


@pytest.mark.full
def test_the_flow_needs_no_recipe_and_names_its_parameters(tmp_path, jobs, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path, None)
    assert generate("model", "questions.jsonl", "out.jsonl", samples=2, max_new_tokens=4)["rows"] == 82
    podtune_here(
        "generate", "model", "--input=questions.jsonl", "--output=here.jsonl", "--samples=2", "--max-new-tokens=4"
    )
    assert Path("out.jsonl").read_bytes() == Path("here.jsonl").read_bytes()
    with pytest.raises(BadInput, match=r"was begun with .* Choose another file for the `output` parameter"):
        generate("model", "questions.jsonl", "out.jsonl")
    with pytest.raises(BadInput, match="would change nothing"):
        generate("model", "questions.jsonl", "other.jsonl", overrides={"train.steps": 1})


@pytest.mark.full
@pytest.mark.long
def test_two_ssh_hosts_give_the_rows_of_one_process_and_survive_a_kill(tmp_path, cluster, gcs):
    recipe = tiny.write_project(tmp_path, store=f"{gcs}/store", compute=cluster.compute())
    source = f"{gcs}/in.jsonl"
    store.write_bytes(source, "".join(json.dumps({"prompt": f"{i}?"}) + "\n" for i in range(600)).encode())
    command = [
        "generate",
        tmp_path / "model",
        "--input",
        source,
        "--samples=8",
        "--max-new-tokens=4",
        "--batch-size=200",
    ]
    on_hosts = [*command, "--output", f"{gcs}/hosts.jsonl", "--recipe", recipe]

    def parts():
        return {name: x.stamp for name, x in store.listing(f"{gcs}/store/generated").items() if "/0000" in name}

    killed_when(parts, *on_hosts)
    for job in cluster.jobs():
        job.kill()
    before = parts()
    assert before and not any(name.endswith("000000600.jsonl") for name in before)
    assert podtune(*on_hosts)["rows"] == 4800
    wait_for(lambda: not cluster.jobs())

    podtune_here(*command, "--output", f"{gcs}/here.jsonl")
    assert store.read_bytes(f"{gcs}/hosts.jsonl") == store.read_bytes(f"{gcs}/here.jsonl")
    assert not store.files(f"{gcs}/store/generated") and not store.files(f"{gcs}/.here.jsonl.parts")
