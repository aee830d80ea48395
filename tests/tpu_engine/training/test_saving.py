"""When checkpoints are saved, what they report, and that metrics.jsonl neither stalls training nor loses a row."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.engine import Engine
from tests.waiting import wait_for
from tpu_engine.errors import Stopped
from tpu_engine.protocol.progress import reporting_progress
from tpu_engine.storage import runs, store
from tpu_engine.training import metrics_file
from tpu_engine.training.metrics_file import MetricsFile
from tpu_engine.weights import loading

RARELY = {"train.save_every": 100, "train.keep_checkpoints": 9}


def saved_steps(engine):
    return sorted(int(folder.rpartition("/")[2]) for folder in store.folders(f"{engine.dir}/checkpoints"))


def before_metrics_writes(patch, action):
    def write_bytes(uri, content, write=store.write_bytes):
        if uri.endswith("metrics.jsonl"):
            action()
        write(uri, content)

    patch.setattr(store, "write_bytes", write_bytes)


def refuse():
    raise ConnectionError("the store is away")


def test_the_clock_saves_too_and_renames_no_run(tmp_path):
    recipe = tiny.write_project(tmp_path, train={"steps": 3})
    by_default, often = Engine(recipe, RARELY), Engine(recipe, RARELY | {"train.save_interval": 1e-6})
    assert by_default.recipe.train.save_interval == 15 * 60 and by_default.dir == often.dir
    often.run("train")
    assert saved_steps(often) == [1, 2, 3]


def test_time_that_earlier_tries_spent_counts_against_the_limit_and_renames_no_job(tmp_path):
    engine = Engine(tiny.write_project(tmp_path), {"train.time_limit": "1h"})
    first = engine.job("train")
    engine.train_job = first.model_copy(update={"time_spent": 3600})
    assert engine.job("train").id == first.id
    with pytest.raises(Stopped, match="time limit after step 1 "):
        engine.run("train")


def test_rows_that_the_store_refused_come_back_from_the_checkpoint(tmp_path, monkeypatch, capsys):
    recipe = tiny.write_project(tmp_path, train={"steps": 3})
    with monkeypatch.context() as patch:
        before_metrics_writes(patch, refuse)
        with pytest.raises(Stopped):
            Engine(recipe, RARELY | {"train.time_limit": 1e-6}).run("train")
        assert "lacks its last rows" in capsys.readouterr().out
        with pytest.raises(ConnectionError):
            Engine(recipe, RARELY).run("train")
    engine = Engine(recipe, RARELY)
    assert engine.metrics("step") == [] and saved_steps(engine) == [1, 3]
    assert engine.run("train")["resumed_from"] == 3
    assert engine.metrics("step") == [1, 2, 3]


def test_training_and_saving_go_on_while_a_write_of_metrics_hangs(tmp_path, monkeypatch):
    engine = Engine(tiny.write_project(tmp_path, train={"steps": 3}))
    last = f"{engine.dir}/checkpoints/3"
    before_metrics_writes(monkeypatch, lambda: wait_for(lambda: store.exists(last)))
    engine.run("train")
    assert engine.metrics("step") == [1, 2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_there_once_after_any_kills_and_refusals(tmp_path, monkeypatch, seed):
    """A kill is a file whose writes are all refused from some moment on. A row's `life` tells which try logged it."""
    draw, is_away = random.Random(seed), threading.Event()

    def write(file, write=MetricsFile._write):
        refuse() if is_away.is_set() else write(file)

    monkeypatch.setattr(MetricsFile, "_write", write)
    saved, carried, expected = 0, [], []
    for life in range(6):
        is_away.set() if draw.random() < 0.3 else is_away.clear()
        file, logged = MetricsFile(str(tmp_path), saved, carried), list(expected)
        for step in range(saved + 1, saved + draw.randrange(9)):
            logged.append({"step": step, "life": life})
            file.append(logged[-1])
            time.sleep(draw.choice([0, 0.002]))
            if draw.random() < 0.3:
                saved, carried, expected = step, file.unwritten(), list(logged)
            if draw.random() < 0.2:
                is_away.set()
        with contextlib.suppress(ConnectionError):
            file.close()
    is_away.clear()
    MetricsFile(str(tmp_path), saved, carried).close()
    assert runs.read_metrics(str(tmp_path)) == expected


def test_a_bucket_gets_at_most_one_write_of_metrics_a_second(gcs, monkeypatch):
    times = []
    before_metrics_writes(monkeypatch, lambda: times.append(time.monotonic()))
    monkeypatch.setattr(metrics_file, "UPLOAD_EVERY_SECONDS", 600)  # So only the closing asks for a second write.
    file = MetricsFile(gcs, 0, [])
    wait_for(lambda: file.is_clean)
    for step in range(1, 51):
        file.append({"step": step})
    file.close()
    assert len(times) == 2 and times[1] - times[0] >= 1
    assert len(runs.read_metrics(gcs)) == 50


@pytest.mark.full
def test_saving_and_loading_report_their_bytes_and_a_hung_save_is_silent(tmp_path, gcs, gcs_server, monkeypatch):
    monkeypatch.setattr(loading, "POLL_SECONDS", 0.01)
    monkeypatch.setattr("tpu_engine.protocol.progress.SECONDS_BETWEEN_REPORTS", 0)
    engine, events = Engine(tiny.write_project(tmp_path, store=gcs), {"train.time_limit": 1e-6}), []

    def train_one_step():
        with reporting_progress(events.append), pytest.raises(Stopped):
            engine.run("train")

    def counts(work):
        return [event.done / event.total for event in list(events) if event.work == work]

    def is_quiet():
        count = len(events)
        time.sleep(1)
        return len(events) == count

    def hold_until_quiet():
        try:
            wait_for(lambda: gcs_server.held and max(counts("saving step 1"), default=0) > 0.1)
            wait_for(is_quiet)
            return counts("saving step 1")[-1]
        finally:
            gcs_server.mend()

    gcs_server.hold = lambda write: "checkpoints/1/optimizer/ocdbt.process_0/d/" in write
    with ThreadPoolExecutor() as pool:
        while_held = pool.submit(hold_until_quiet)
        train_one_step()
        assert while_held.result() < 0.5  # The optimizer's state is two thirds of it.
    train_one_step()
    for work in ("saving step 1", "loading the weights of step 1", "loading the optimizer of step 1"):
        assert counts(work)[0] == 0 and counts(work)[-1] == 1
        assert all(a <= b for a, b in itertools.pairwise(counts(work)))
    assert any(0 < share < 1 for share in counts("loading the optimizer of step 1"))
