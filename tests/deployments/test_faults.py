"""One run on spot slices, through more faults than a real one should ever meet."""

import random
import re
import subprocess
import sys
import time

import pytest

from tests.command import command_line
from tests.engine import assert_same, tensors
from tests.inprocess import podtune_here
from tests.tiny import write_project
from tests.waiting import is_alive, kill_tree, wait_for
from tpu_engine.storage import runs, store

SEED, SAVE_EVERY = 3, 3
FAULTS = {
    "kill_a_rank": 2,
    "freeze_a_rank": 1,
    "sigterm_a_rank": 2,
    "preempt": 1,
    "preempt_onto_another_host_count": 2,
    "drop_ssh": 3,
    "kill_the_flow": 2,
    "api_429": 2,
    "api_503": 2,
    "storage_outage": 2,
    "storage_refuses_a_rank": 1,
}
STEPS = SAVE_EVERY * (sum(FAULTS.values()) + FAULTS["sigterm_a_rank"] + 2)


class Saboteur:
    """Each fault comes while the store holds back a checkpoint, so training cannot end before the faults do."""

    def __init__(self, command, cluster, tpu_api, gcs_server, folder):
        self.command, self.cluster, self.api, self.gcs, self.folder = command, cluster, tpu_api, gcs_server, folder
        self.random, self.allowed, self.flow, self.stop_times = random.Random(SEED), 0, None, []
        self.gcs.hold = lambda write: checkpoint_of(write) > self.allowed
        self.start_flow()

    def start_flow(self):
        with (self.folder / "stderr").open("a") as log:
            self.flow = subprocess.Popen(self.command, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "stderr").read_text()

    def next_save(self):
        def held():
            assert self.flow.poll() is None, self.log()
            assert all(len(host.jobs()) <= 1 for host in self.cluster.hosts), "two trainers on one host"
            return max(
                [step for step in map(checkpoint_of, list(self.gcs.held.values())) if step > self.allowed] or [0]
            )

        return wait_for(held, 400, pause=0.2)

    def strike(self, fault):
        self.step, self.ranks = self.next_save(), self.cluster.jobs()
        getattr(self, fault)()
        self.allowed = max(self.allowed, self.step)

    def await_the_end_of_all_ranks(self):
        began = time.monotonic()
        wait_for(lambda: not any(map(is_alive, self.ranks)))
        self.stop_times.append(time.monotonic() - began)

    def kill_a_rank(self):
        self.random.choice(self.ranks).kill()
        self.await_the_end_of_all_ranks()

    def freeze_a_rank(self):
        self.random.choice(self.ranks).suspend()
        self.await_the_end_of_all_ranks()

    def sigterm_a_rank(self):
        stops = self.log().count("Running it again resumes")
        self.random.choice(self.ranks).terminate()
        self.allowed = self.step + SAVE_EVERY + 1
        wait_for(lambda: self.log().count("Running it again resumes") > stops)

    def preempt(self):
        self.api.preempt()

    def preempt_onto_another_host_count(self):
        with self.api.turn:
            self.api.host_count = 3 - self.api.host_count
            self.api.preempt()
            (self.folder / "devices").write_text(str(2 // self.api.host_count))

    def drop_ssh(self):
        self.random.choice(self.cluster.hosts[: self.api.host_count]).drop_connections()

    def kill_the_flow(self):
        attached = self.log().count("Reattached")
        self.flow.kill()
        self.flow.wait()
        self.start_flow()
        wait_for(lambda: self.log().count("Reattached") > attached or not all(map(is_alive, self.ranks)))

    def api_429(self):
        self.api.errors.append(429)

    def api_503(self):
        self.api.errors.append(503)

    def storage_outage(self):
        self.refuse(lambda url: 503, 3)

    def storage_refuses_a_rank(self):
        self.refuse(lambda url: 400 if "ocdbt.process_0" in url else None, 1)
        wait_for(lambda: not any(map(is_alive, self.ranks)))

    def refuse(self, rule, times):
        refused, self.gcs.refuse, self.allowed = self.gcs.refused, rule, self.step
        wait_for(lambda: self.gcs.refused >= refused + times)
        self.gcs.refuse = lambda url: None


def checkpoint_of(write):
    found = re.search(r"/checkpoints/(\d+)/", write)
    return int(found[1]) if found else 0


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.long
def test_twenty_faults_change_nothing_and_leave_nothing(
    prefect_server, cluster, on_tpu, tpu_api, gcs_server, gcs, tmp_path
):
    recipe = write_project(tmp_path, train={"steps": STEPS, "save_every": SAVE_EVERY}, data={"eval": []})
    unbroken = podtune_here("run", recipe, settings={"compute.devices_per_process": 2, "train.save_every": STEPS})

    # Two devices in all, on one host or on two, so that the sums are the same to the last bit.
    (tmp_path / "devices").write_text("1")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nJAX_NUM_CPU_DEVICES=$(cat "{tmp_path}/devices") exec "{sys.executable}" "$@"\n'
    )
    python.chmod(0o755)
    settings = {"store": gcs, "compute": {**on_tpu, "python": str(python)}}
    saboteur = Saboteur(command_line("run", recipe, settings=settings), cluster, tpu_api, gcs_server, tmp_path)
    faults = [fault for fault, times in FAULTS.items() for _ in range(times)]
    saboteur.random.shuffle(faults)
    try:
        for fault in faults:
            began = time.monotonic()
            saboteur.strike(fault)
            print(f"{fault} at step {saboteur.step}, after {time.monotonic() - began:.0f} s")
        gcs_server.mend()
        assert saboteur.flow.wait(400) == 0, saboteur.log()
    finally:
        kill_tree(saboteur.flow)
    print("seconds from a rank's death or freezing to the end of all:", [round(s, 1) for s in saboteur.stop_times])

    run_dir = unbroken["run_dir"].replace(str(tmp_path / "store"), gcs)
    assert len(faults) >= 20 and not tpu_api.errors and len(tpu_api.created) == 4
    assert_same(tensors(unbroken["model_dir"]), tensors(f"{run_dir}/model"))
    rows, expected = runs.read_metrics(run_dir), runs.read_metrics(unbroken["run_dir"])
    assert [(row["step"], row["loss"]) for row in rows] == [(row["step"], row["loss"]) for row in expected]
    assert len(rows) == STEPS
    assert not tpu_api.resources and not tpu_api.nodes and not store.files(f"{gcs}/leases")
    assert not cluster.processes()
