"""`podtune bench`, through the ordinary dispatch."""

import subprocess

import pytest

from tests.command import command_line
from tests.inprocess import podtune_here
from tests.tiny import write_project
from tpu_engine.storage import store

pytestmark = pytest.mark.full


@pytest.mark.long
@pytest.mark.extra
def test_two_hosts_are_timed_anew_each_time_and_left_free(cluster, gcs, prefect_server, tmp_path):
    recipe = write_project(tmp_path, store=gcs, compute=cluster.compute())
    found = podtune_here("bench", recipe)["bench"]
    assert (found["hosts"], found["devices"]) == (2, 2) and found["kernel"]["agrees"]
    seconds = [timing["seconds"] for timing in found["timings"]]
    assert len(seconds) == 3 and 0 < seconds[0] <= seconds[1] <= seconds[2]
    assert not cluster.jobs() and not [name for name in store.files(gcs) if name.startswith(("leases", "runs"))]

    kept = {f"{section}.{key}": value for section, keys in found["keep"].items() for key, value in keys.items()}
    line = command_line("bench", recipe, settings=kept)[:-1]
    shown = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    print(shown)
    assert shown.count(" | n/a | ") == 1 and f"remat: {kept['train.remat']}" in shown and str(tmp_path) not in shown
    assert podtune_here("bench", recipe, settings=kept)["stderr"].count("Timing ") == 1
