"""A full disk fails a run at once and in one sentence, and the same command carries on once there is room."""

import errno
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

from tasks.stage import stage
from tests.command import command_line
from tests.inprocess import podtune_here
from tests.tiny import write_project
from tests.waiting import kill_tree, wait_for
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.storage import disk

FULL = os.strerror(errno.ENOSPC)


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting is not permitted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, spare=0):
    with (folder / "filler").open("ab", buffering=0) as filler:
        while shutil.disk_usage(folder).free > spare:
            filler.write(bytes(4096))


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, FULL),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        ValueError(f"RESOURCE_EXHAUSTED: Error writing to file [OS error 28: ENOSPC {FULL}]"),
    ],
)
def test_a_stage_names_a_full_disk_and_is_not_retried(tmp_path, monkeypatch, error):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0 if path == tmp_path else 2**30))

    @stage(retry_delays=(1,))
    def writes(run):
        raise RuntimeError("a library's own error") from error

    with pytest.raises(PodtuneError, match=f"the disk that holds {tmp_path} is full") as failure:
        writes.fn(SimpleNamespace(recipe=SimpleNamespace(store=str(tmp_path))))
    assert not writes.retry_condition_fn(writes, None, SimpleNamespace(result=lambda **_: failure.value))


def test_a_users_text_is_not_taken_for_a_full_disk():
    assert disk.as_disk_full(BadInput(f"row 3 has no answer: {FULL}"), "") is None


@pytest.mark.full
def test_a_run_on_a_disk_that_fills_at_each_stage(prefect_server, small_disk, tmp_path):
    train = {"steps": 40, "save_every": 10, "keep_checkpoints": 9}
    recipe = write_project(tmp_path, store=str(small_disk / "store"), train=train, data={"eval": []})

    def check(command, stderr):
        lines = [line for line in stderr.splitlines() if '"event": "step"' not in line]
        print(f"{command}: {len(lines)} lines; {lines[-1]}")
        assert f"the disk that holds {small_disk}" in lines[-1], "\n".join(lines)
        assert len(lines) < 15 and not [line for line in lines if "Retry" in line or "Traceback" in line], lines
        (small_disk / "filler").unlink()

    def fails(command, spare, processes=1):
        fill(small_disk, spare)
        began = time.monotonic()
        stderr = podtune_here(command, recipe, settings={"compute.processes": processes}, code=1)["stderr"]
        assert time.monotonic() - began < 120
        check(command, stderr)

    def fails_while_training():
        with (tmp_path / "stderr").open("w") as log:
            flow = subprocess.Popen(command_line("train", recipe), stdout=subprocess.DEVNULL, stderr=log)
        try:
            wait_for(lambda: "Training " in (tmp_path / "stderr").read_text() or flow.poll() is not None, pause=0.01)
            fill(small_disk)
            assert flow.wait(120) == 1
        finally:
            kill_tree(flow)
        check("train", (tmp_path / "stderr").read_text())

    fails("convert", spare=100_000)
    podtune_here("convert", recipe)
    fails("data", spare=0)
    fails_while_training()  # Its metrics.
    fails("train", spare=300_000)  # Its first checkpoint.
    fails("train", spare=300_000, processes=2)
    podtune_here("train", recipe)
    fails("run", spare=100_000)  # Its export.
    podtune_here("run", recipe)
    fails("run", spare=0)  # Its records.
    assert podtune_here("run", recipe)["status"] == "completed"
