"""A recipe as a dict, the notebook that ships, and what a run shows."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import httpx
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

from flows.finetune import finetune
from flows.stages import prepare_flow
from tests import tiny
from tests.browser import page_at
from tests.waiting import wait_for
from tpu_engine.errors import BadInput
from tpu_engine.storage import runs

NOTEBOOK = Path(__file__).parents[2] / "deployments/notebooks/free_tpu.ipynb"


def test_rows_in_memory_are_the_rows_of_a_file(tmp_path, quick_flows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "model")
    rows = tiny.chat_rows(30)

    def audit(train):
        recipe = {"model": {"source": "./model"}, "data": {"train": train, "eval": []}}
        return prepare_flow(recipe, {"data.max_length": 128})["data"]["train"]

    expected = audit(tiny.write_rows(tmp_path / "rows.jsonl", rows[::2]).name)
    for train in (pd.DataFrame(rows).iloc[list(range(0, 30, 2))], [{"source": datasets.Dataset.from_list(rows[::2])}]):
        found = audit(train)
        assert found["tokens"] == expected["tokens"] and not found["sources"][0]["unused_columns"]
    assert (tmp_path / "podtune-store").exists()
    with pytest.raises(BadInput, match="splits, which are train"):
        audit(datasets.DatasetDict(train=datasets.Dataset.from_list(rows)))
    with pytest.raises(BadInput, match="each column must have one type"):
        audit(pd.DataFrame({"text": ["a", 1]}))


def scalars(folder, tag):
    """From TFRecords: a length and its checksum, then the event and its own."""
    found = {}
    for content in (file.read_bytes() for file in sorted(Path(folder).iterdir())):
        while content:
            end = 12 + int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12:end]), content[end + 4 :]
            found.update((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)
    return found


@pytest.mark.full
def test_what_a_user_sees_of_a_good_run_and_of_a_ruined_one(tmp_path, quick_flows, prefect_server, capsys):
    path = tiny.write_project(
        tmp_path, name="seen", tensorboard={}, evaluate={"prompts": ["1 red " * 12], "max_new_tokens": 4}
    )
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write('{"prompt": "no answer", "completion": ""}\n')
    good, ruined = finetune(str(path)), finetune(str(path), {"train.learning_rate": 5})
    losses = {row["step"]: row["loss"] for row in runs.read_metrics(good["run_dir"])}
    assert scalars(f"{good['run_dir']}/tensorboard", "train/loss") == pytest.approx(losses) and len(losses) == 6

    def flow_runs():
        asked = {"flow_runs": {"tags": {"all_": ["recipe:seen", "method:sft"]}}, "sort": "START_TIME_ASC"}
        return httpx.post(f"{prefect_server.api_url}/flow_runs/filter", json=asked).json()

    wait_for(lambda: len(flow_runs()) == 2, pause=0.5)
    for result, word, shown in zip((good, ruined), ("Better", "Worse"), flow_runs(), strict=True):
        before, after = (f"{result['eval'][model]['loss']:.4g}" for model in ("base", "tuned"))
        assert result["summary"].startswith(f"{word} than the base model: held-out loss went from {before} to {after}")
        assert shown["name"].startswith("seen (")
        assert all(result[key] in shown["state"]["message"] for key in ("summary", "model_dir", "report"))
        with page_at(Path(result["report"]).as_uri()) as page:
            assert page.locator(f".verdict.{word.lower()}").inner_text() == result["summary"]
            assert result["model_dir"] in page.inner_text("body")
            assert page.locator("tr", has_text="train.jsonl").first.inner_text().split("\t")[1] == "27"
            for width in (390, 1280):
                page.set_viewport_size({"width": width, "height": 900})
                page.screenshot(path=tmp_path / f"{word}-{width}.png", full_page=True)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert page.evaluate(BROKEN_WORDS) == []


# The words of ordinary length that lie on more than one line of a cell.
BROKEN_WORDS = """() => [...document.querySelectorAll('td, th')].filter(cell => cell.firstChild).flatMap(cell =>
  [...cell.firstChild.data.matchAll(/(?<!\\S)\\w{2,20}(?!\\S)/g)].filter(word => {
    const range = new Range();
    range.setStart(cell.firstChild, word.index);
    range.setEnd(cell.firstChild, word.index + word[0].length);
    return new Set([...range.getClientRects()].map(box => box.top)).size > 1;
  }).map(String))"""


@pytest.mark.full
def test_the_notebook_runs_in_an_event_loop_and_never_loads_jax(tmp_path, prefect_server):
    parameters = f"MODEL = {str(tiny.write_model(tmp_path / 'model'))!r}\nSTEPS = 3\n"
    cells = []
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "install" not in tags:
            cells.append("".join(cell["source"]) + "\n" + parameters * ("parameters" in tags))
    source = "".join(cells) + "assert 'jax' not in sys.modules"
    kernel = "import asyncio, sys\nasync def main(): exec(sys.argv[1], {})\nasyncio.run(main())"
    done = subprocess.run([sys.executable, "-c", kernel, source], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3/3" in done.stderr and "Task run" not in done.stderr and "Flow run" not in done.stderr
    assert "held out" in done.stdout and '"generated": ' in done.stdout
