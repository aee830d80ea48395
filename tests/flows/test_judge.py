"""A judge in a whole run: its win rates, the gate, the report, and what a kill costs."""

import json
from collections import Counter
from pathlib import Path

import pytest

from flows.finetune import finetune
from flows.sweep import sweep
from tasks.dispatch.leases.lease import Lease
from tests import tiny
from tests.command import killed_when
from tests.inprocess import command_here, podtune_here
from tests.standins.endpoint import babbles, moody_judge, tagged
from tpu_engine.errors import Rejected
from tpu_engine.storage.answers import read_answers

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quick_flows")]


def capitals(text):
    return sum("A" <= letter <= "Z" for letter in text)


@pytest.fixture
def recipe(tmp_path, endpoint):
    endpoint.reply = moody_judge(capitals)
    evaluate = {"judge": {"url": endpoint.url, "model": "m", "concurrency": 4}, "max_new_tokens": 8}
    path = tiny.write_project(tmp_path, evaluate=evaluate, train={"steps": 20, "save_every": 20})
    tiny.write_rows(tmp_path / "eval.jsonl", tiny.chat_rows(30, seed=1))
    return str(path)


@pytest.fixture
def held_while_judging(endpoint, monkeypatch):
    """For each call of the judge, how many leases had done a job and were not yet released."""
    held, counts = set(), []
    run, release, reply = Lease.run, Lease.release, endpoint.reply
    monkeypatch.setattr(Lease, "run", lambda lease, *given: held.add(lease) or run(lease, *given))
    monkeypatch.setattr(Lease, "release", lambda lease: held.discard(lease) or release(lease))
    endpoint.reply = lambda text: ("Repeat this word" in text or counts.append(len(held)) or True) and reply(text)
    return counts


def true_rate(run_dir, against, endpoint):
    spoiled = {
        (tagged(x, "request"), *sorted(tagged(x, f"answer_{s}") for s in "AB")) for x in endpoint.texts() if babbles(x)
    }
    scores = []
    for ours, theirs in zip(read_answers(run_dir, "tuned"), read_answers(run_dir, against), strict=True):
        texts = [ours["generated"].strip(), theirs["generated"].strip()]
        if (ours["prompt"], *sorted(texts)) not in spoiled:
            first, second = map(capitals, texts)
            scores.append(0.5 if first == second else float(first > second))
    return sum(scores) / len(scores)


def test_win_rates_reach_the_gate_and_the_reports_and_hold_no_hosts(recipe, endpoint, held_while_judging, hub):
    gated = {"gate": {"min": {"win_rate": 0.6}, "champion": {"win_rate": 0}, "base": {}}, "publish.repo": "me/bot"}
    first = finetune(recipe, gated)
    tuned = first["eval"]["tuned"]
    assert tuned["win_rate"] == pytest.approx(true_rate(first["run_dir"], "base", endpoint))
    assert tuned["intervals"]["win_rate"][0] > 0.5 and "win rate of" in first["summary"]
    assert first["judge"]["base"]["unreadable"] and any("unreadable" in each for each in first["warnings"])
    assert "Rows that got better" in Path(first["report"]).read_text()
    card = hub.repos["me/bot"]["files"]["README.md"].decode()
    assert "win_rate" in card and endpoint.url not in card

    paid = len(endpoint.paid)
    assert set(finetune(recipe, gated)["stages"].values()) == {"cached"} and len(endpoint.paid) == paid

    with pytest.raises(Rejected, match="win_rate against the champion is") as rejection:
        finetune(recipe, gated | {"train.learning_rate": 1e-4})
    second = rejection.value.result
    expected = true_rate(second["run_dir"], "champion", endpoint)
    assert second["eval"]["tuned"]["win_rate_vs_champion"] == pytest.approx(expected) and expected < 0.5
    assert set(held_while_judging) == {0}

    compared = podtune_here("runs", "compare", first["run_dir"], second["run_dir"])
    assert compared["answers"]["worse"]["count"] > compared["answers"]["better"]["count"]
    assert compared["scores"]["win_rate"]["interval"][1] < 0
    assert (
        "Rows that got worse"
        in command_here(["podtune", "runs", "compare", first["run_dir"], second["run_dir"]]).stdout
    )


def test_a_sweep_is_ranked_by_win_rate_once_its_hosts_are_free(recipe, held_while_judging):
    result = sweep(recipe, vary={"train.learning_rate": [1e-5, 0.01]}, by="win_rate")
    assert result["best"]["overrides"] == {"train.learning_rate": 0.01} and set(held_while_judging) == {0}
    assert result["result"]["eval"]["tuned"]["win_rate"] == result["best"]["score"] > result["runs"][1]["score"]


def test_a_killed_run_repeats_only_the_calls_in_flight(recipe, endpoint, tmp_path):
    unbroken = finetune(recipe, {"evaluate.judge.model": "the same under another name"})
    wanted = len(endpoint.paid) - 1
    endpoint.paid.clear()
    endpoint.seconds, endpoint.most_at_once = 0.05, 3
    killed_when(lambda: len(endpoint.paid) > wanted // 2, "run", recipe)
    assert len(endpoint.paid) < wanted

    resumed = finetune(recipe)
    assert resumed["stages"]["evaluate"] == "cached" and resumed["stages"]["judge"] == "ran"
    assert resumed["eval"]["tuned"]["win_rate"] == unbroken["eval"]["tuned"]["win_rate"]
    repeats = Counter(map(json.dumps, endpoint.paid))
    assert len(repeats) == wanted and sum(repeats.values()) <= wanted + 4 and endpoint.limited


def test_a_rubric_is_a_reward(tmp_path, endpoint):
    endpoint.reply = lambda text: "?" if babbles(text) else f"[[{capitals(tagged(text, 'answer') or '')}]]"
    judge = {"url": endpoint.url, "model": "m", "rubric": "Count the capitals.", "compare": False}
    grpo = {"rewards": ["judge", "rewards.py:capitals"]}
    recipe = str(tiny.write_alignment(tmp_path, "grpo", grpo=grpo, evaluate={"judge": judge}, train={"steps": 1}))
    result = finetune(recipe)
    graded = [row["scores"] for row in read_answers(result["run_dir"], "tuned")]
    assert all(scores["reward_judge"] in (None, 8 * scores["reward_capitals"]) for scores in graded)
    assert {scores["reward_judge"] for scores in graded} > {None, 0} and "judge" not in result
    assert len(set(endpoint.texts())) == len(endpoint.paid)
