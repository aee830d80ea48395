"""The reports of real runs, in Chromium."""

import json
from pathlib import Path

import httpx
import pytest

from flows.finetune import finetune
from flows.sweep import sweep
from tasks.release.catalogue import StoredRun
from tasks.release.promotion import promote_by_hand
from tasks.reporting import warnings
from tasks.reporting.charts import COLOURS
from tests import tiny
from tests.browser import page_at
from tests.inprocess import podtune_here
from tests.tasks.reporting.pages import assert_all_in_view, curves_in, svg_of, table_under
from tpu_engine.errors import Rejected
from tpu_engine.inference import load
from tpu_engine.storage import runs

pytestmark = pytest.mark.full

PRIVATE = "<b>My order 4471</b> has not come, and I have waited for a week"


def newest_artifact(server, key):
    return httpx.get(f"{server.api_url}/artifacts/{key}/latest").json()["data"]


def test_a_dpo_runs_report_from_its_promotion_to_its_rollback(tmp_path, quick_flows, prefect_server):
    sections = {"gate": {"champion": {}}, "publish": {"repo": "me/bot"}, "train": {"steps": 3, "learning_rate": 1e-3}}
    recipe = tiny.write_alignment(tmp_path, "dpo", shows_answers=True, **sections)
    held_out = [row | {"prompt": f"{PRIVATE} {row['prompt']}"} for row in tiny.pair_rows(5, seed=1)]
    tiny.write_rows(tmp_path / "eval.jsonl", held_out)
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "alike", "chosen": "same", "rejected": "same"}) + "\n")
    first = finetune(str(recipe), {"gate.base": {}})
    assert "Promoted to champion by the gate" in newest_artifact(prefect_server, "report")
    assert not [name for name, content in quick_flows.repos["me/bot"]["files"].items() if b"order 4471" in content]

    with page_at(tmp_path.as_uri()) as page:

        def standing(result):
            page.goto(Path(result["report"]).as_uri())
            return page.locator(".champion").count(), page.locator(".standing").inner_text()

        is_champion, history = standing(first)
        assert is_champion and history.startswith("Promoted to champion by the gate on 20")

        header, *rows = table_under(page, "Held-out answers, before and after")
        assert header == ["prompt", "base", "tuned", "in the data"] and len(rows) == 3
        assert {(row[0], row[3]) for row in rows} < {(row["prompt"], row["chosen"]) for row in held_out}
        shown = first["eval"]["tuned"]["shown_answers"][0]
        assert shown["answer"] == load(first["model_dir"]).generate(rows[0][0], max_new_tokens=64)
        assert rows[0][2] == shown["answer"] + " [cut off]" * shown["is_cut"]

        assert page.locator("figcaption").all_inner_texts() == ["prompt", "chosen", "rejected"]
        pair = tiny.pair_rows(26)[first["data"]["train"]["samples"][0]["line"] - 1]
        assert page.locator("pre").all_text_contents()[1:] == [
            f"{pair[key]}<|im_end|>" for key in ("chosen", "rejected")
        ]
        assert table_under(page, "Dropped rows")[1][2] == first["data"]["train"]["dropped_rows"][0]["detail"]
        assert_all_in_view(page, tmp_path / "dpo")

        second = finetune(str(recipe), {"gate.base": {}, "train.steps": 2})
        names = [StoredRun(result["run_dir"]).fingerprint for result in (first, second)]
        is_champion, history = standing(first)
        assert not is_champion and f"The run {names[1]} replaced it on 20" in history and standing(second)[0]

        podtune_here("runs", "rollback", "tiny", "--store", recipe)
        is_champion, history = standing(first)
        assert (
            is_champion and history.startswith("Restored as the champion by a rollback") and "replaced" not in history
        )
        is_champion, history = standing(second)
        assert not is_champion and f"A rollback to {names[0]} replaced it" in history

        (tmp_path / "store/runs/tiny/champion.json").write_text("{")
        podtune_here("runs", "promote", names[1], "--store", recipe)
        is_champion, history = standing(second)
        assert is_champion and history.startswith("Promoted to champion by hand")
        assert 'class="champion"' not in Path(first["report"]).read_text()

    Path(second["run_dir"], "recipe.yaml").write_text("")
    with warnings.collecting() as said:
        promote_by_hand(StoredRun(first["run_dir"]), "promote by hand", print)
    assert StoredRun(first["run_dir"]).is_champion and f"{names[1]} may be wrong about the champion" in said[0]


def test_a_rejected_grpo_sweep_and_its_winners_report(tmp_path, quick_flows, prefect_server, monkeypatch):
    monkeypatch.setattr("flows.sweep.stored_cost", lambda folder, price: {"chip_hours": 25.0, "dollars": 30.0})
    monkeypatch.setattr("tasks.run.stored_cost", lambda folder, price: {"chip_hours": 12.5})
    sections = {"gate": {"min": {"reward": 99}}, "train": {"steps": 3}}
    recipe = tiny.write_alignment(tmp_path, "grpo", name="a #1%", **sections)
    with pytest.raises(Rejected) as rejection:
        sweep(str(recipe), vary={"train.learning_rate": [1e-2, 1e-3]})
    result = rejection.value.result
    winner = result["result"]
    assert all(text in newest_artifact(prefect_server, "sweep") for text in ("the minimum is 99", "25 chip-hours"))
    assert newest_artifact(prefect_server, "training").startswith("| step | reward |")
    metrics = runs.read_metrics(winner["run_dir"])

    with page_at(tmp_path.as_uri()) as page:
        page.goto(Path(result["report"]).as_uri())
        assert page.locator(".verdict.rejected").inner_text() == f"Rejected by the gate: {winner['gate']['reason']}."
        assert result["model_dir"] in page.inner_text("body")
        assert page.locator(".cost").inner_text() == "Cost: 25 chip-hours, $30.00"
        heights = curves_in(page.get_by_alt_text("Training reward").get_attribute("src"))[COLOURS[0]]
        by_height = sorted(zip(heights, (row["reward"] for row in metrics), strict=True))
        assert [reward for _, reward in by_height] == sorted((row["reward"] for row in metrics), reverse=True)
        assert_all_in_view(page, tmp_path / "sweep")
        for rank, status in ((1, "outranked"), (0, "rejected")):
            page.goto(Path(result["report"]).as_uri())
            page.get_by_role("link").nth(rank).click()
            page.wait_for_url(Path(result["runs"][rank]["run_dir"], "report.html").as_uri())
            assert page.locator(".status").inner_text() == status and not page.locator(".champion, .standing").count()

        assert page.locator(".cost").inner_text() == "Cost: 12.5 chip-hours"
        assert "Share of answers cut off" in svg_of(page.get_by_alt_text("truncated by step").get_attribute("src"))
        for step, note in zip((1, 3), page.locator(".note", has_text="Prompt:").all_text_contents(), strict=True):
            lines = Path(winner["run_dir"], f"rollouts/{step}.jsonl").read_text().splitlines()
            share, _, prompt = note.partition("\nPrompt: ")
            group = [row for row in map(json.loads, lines) if row["messages"][0]["content"] == prompt]
            assert share.startswith(f"{metrics[step - 1]['truncated']:.0%} of this step's answers were cut off")
            _, *rows = table_under(page, f"Sampled answers at step {step}")
            assert [float(reward) for reward, _ in rows] == sorted((row["reward"] for row in group), reverse=True)
            assert sum(text.endswith("[cut off]") for _, text in rows) == sum(
                row["finish_reason"] == "length" for row in group
            )
        assert_all_in_view(page, tmp_path / "grpo")
