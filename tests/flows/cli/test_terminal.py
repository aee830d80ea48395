"""What the command says, beside its results."""

import json
import logging
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from flows.cli import progress, terminal
from tasks import stage
from tests import tiny
from tests.command import PODTUNE, podtune
from tpu_engine.protocol.events import ProgressEvent, StepEvent
from tpu_engine.recipe.reader import reset_warnings

WRITTEN = {"train": {"steps": 6, "seed": 1}, "data": {"train": [{"source": "a", "split": "b"}]}, "model": {}}


def test_the_version_is_the_packages():
    assert subprocess.check_output([PODTUNE, "--version"], text=True).strip() == metadata.version("podtune")


@pytest.mark.parametrize(
    ("overrides", "dropped"),
    [
        ({"train": {"steps": 8}}, "train.seed"),
        ({"data.train.0": {"source": "c"}}, "data.train.0.split"),
        ({"train.steps": 8, "model.lora": {}, "gate": {}}, None),
        ({"train": {"steps": 8}, "train.seed": 2}, None),
    ],
)
def test_an_override_that_resets_other_keys_is_noticed(overrides, dropped):
    found = reset_warnings(WRITTEN, overrides)
    assert [f"recipe's {dropped} no longer" in sentence for sentence in found] == ([True] if dropped else [])


@pytest.mark.parametrize("style", ["bar", "json"])
def test_long_work_is_shown_and_brief_work_is_not(style, monkeypatch, capsys):
    sent = []
    logger = logging.getLogger("tests.flow_runs")
    logger.setLevel(logging.INFO)
    monkeypatch.setenv("FORCE_COLOR", "1")  # As on a terminal.
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    monkeypatch.setattr(stage.PROGRESS, "handlers", [])
    monkeypatch.setattr(stage, "get_run_logger", lambda: logger)
    monkeypatch.setattr(stage.ProgressBar, "show", lambda bar, percent: sent.append((bar.description, percent)))
    step = StepEvent(step=2, steps=2, shown_figure="reward", loss=0.0, reward=1.5, tokens_per_second=10)
    with terminal.following(style, 1):
        relay = stage.Relay()
        relay(ProgressEvent(work="brief", done=0, total=2))
        relay(ProgressEvent(work="brief", done=2, total=2))
        monkeypatch.setattr(stage, "REPORT_EVERY_SECONDS", -1)
        relay(ProgressEvent(work="reading [red]", done=1, total=4))
        relay(step)
        relay(ProgressEvent(work="reading [red]", done=4, total=4))
    shown = capsys.readouterr().err
    assert sent == [("Reading [red]", 25), ("Training", 100), ("Reading [red]", 100)]
    if style == "json":
        assert shown.splitlines() == ["reading [red]: 25%", json.dumps(step.model_dump()), "reading [red]: 100%"]
    else:
        assert all(part in shown for part in ("reading [red] ", "25%", "━", "step 2/2", "reward 1.5000"))
        assert "[red]: " not in shown


def test_off_a_terminal_progress_is_a_line_now_and_then_with_the_time_left(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    display = progress.progress_display(terminal.console(sys.stderr))
    for step in (101, 102, 103, 104, 1104):
        display.show_step(StepEvent(step=step, steps=1104, loss=1.5, tokens_per_second=1000))
        now[0] += 6
    assert capsys.readouterr().err.splitlines() == [
        "step 101/1104: loss 1.5000, 1,000 tokens/s",
        "step 103/1104: loss 1.5000, 1,000 tokens/s, 1 h 40 min left",
        "step 1104/1104: loss 1.5000, 1,000 tokens/s",
    ]


def test_the_lines_and_prefects_log_show_the_methods_own_figure(monkeypatch, capsys):
    logged = []
    monkeypatch.setattr(stage, "get_run_logger", lambda: SimpleNamespace(info=lambda line, extra: logged.append(line)))
    monkeypatch.setattr(stage.ProgressBar, "show", lambda bar, percent: None)
    step = StepEvent(step=2, steps=2, shown_figure="reward", loss=0.0, reward=1.5, tokens_per_second=10)
    stage.Relay()(step)
    progress.ProgressLines(terminal.console(sys.stdout)).show_step(step)
    assert logged == capsys.readouterr().out.splitlines() == ["step 2/2: reward 1.5000, 10 tokens/s"]


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_warnings_come_before_training_and_at_the_end(tmp_path):
    result = podtune("train", tiny.write_alignment(tmp_path, "sft"), settings={"train.time_limit": "0.001s"}, code=75)
    [sentence] = result["warnings"]
    before, _, after = result["stderr"].partition('"event": "step"')
    assert "preference pairs" in sentence and f"Warning: {sentence}" in before and f"Warning: {sentence}" in after
    assert podtune("runs", "list", "--store", tmp_path / "store")["warnings"] == []


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
def test_an_error_does_not_pass_on_a_files_escape_codes(tmp_path):
    recipe = tiny.write_project(tmp_path)
    tiny.write_rows(tmp_path / "train.jsonl", [{"\x1b[2Jtitle\u202e": "a", "b": "c"}])
    said = podtune("data", recipe, code=2)
    assert "[2Jtitle" in said["stderr"] and not {"\x1b", "\u202e"} & set(said["stderr"] + said["error"])
