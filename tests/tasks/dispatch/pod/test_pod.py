"""`podtune pod`, and bringing a bare host up."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest

from flows.finetune import finetune
from tasks.dispatch.launch import libraries
from tests import tiny
from tests.command import PODTUNE
from tests.inprocess import command_here
from tests.standins.sshd import running_cluster
from tests.tasks.dispatch.jobs import make_job, processes_of, run_job
from tests.waiting import wait_during, wait_for
from tpu_engine.errors import Stopped
from tpu_engine.recipe.compute import Compute


@pytest.fixture(autouse=True)
def own_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))


def pod(*words, code=0):
    return shown(command_here([str(PODTUNE), "pod", *words]), code)


def pod_as_a_process(*words, code=0, stdin=""):
    return shown(subprocess.run([PODTUNE, "pod", *words], input=stdin, capture_output=True, text=True), code)


def shown(done, code):
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr * (code == 2)


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]


@pytest.mark.full
def test_configure_remembers_checks_and_switches():
    assert "podtune pod configure" in pod("status", code=2)
    assert "tpu.zone" in pod("configure", "--project", "p", code=2)
    pod("configure", "--project", "p", "--zone", "a", "b", "--set", "ssh.via=iap")
    saved = pod("configure", "--type", "v4-32")
    assert all(word in saved for word in ("project: p", "- b", "via: iap", "type: v4-32"))
    assert pod("configure", "--hosts", "me@one", "two") == pod("configure") == "target: ssh\nhosts:\n- me@one\n- two\n"
    assert pod("configure", "--type", "tpu7x-16").endswith("- two\ntpu:\n  type: tpu7x-16\n")


def test_hosts_get_this_machines_versions_and_libtpu_but_no_prefect():
    pins = libraries.installation_files(Compute(), ())["requirements.txt"].decode().split()
    assert f"jax[tpu]=={metadata.version('jax')}" in pins
    assert f"tensorstore=={metadata.version('tensorstore')}" in pins  # Which only Orbax asks for.
    assert not [pin for pin in pins if pin.startswith(("prefect", "pytest"))]


def test_hosts_with_gpus_get_cuda_in_place_of_libtpu():
    compute = Compute(target="ssh", hosts=["one"], platform="cuda")
    pins = libraries.installation_files(compute, ())["requirements.txt"].decode().split()
    assert [pin for pin in pins if pin.startswith("jax[")] == [f"jax[cuda13]=={metadata.version('jax')}"]
    assert "cuda13" in metadata.metadata("jax").get_all("Provides-Extra")


@pytest.mark.full
def test_run_labels_output_keeps_text_and_gives_the_worst_code(cluster):
    pod("configure", *sets(cluster.compute()))
    script = 'cat\nif [ "$(basename "$(dirname "$HOME")")" = host1 ]; then\n  echo no >&2\n  exit 7\nfi\necho yes\n'
    assert sorted(pod_as_a_process("run", stdin=script, code=7).splitlines()) == ["[host0] yes", "[host1] no"]
    text = 'it\'s "a  b" $(echo no) *'
    assert pod_as_a_process("run", "--worker", "1", "--", "printf", "%s", text) == f"[host1] {text}\n"
    with subprocess.Popen([PODTUNE, "pod", "run", "sleep 987"]) as command:
        try:
            wait_during(command, lambda: all(host.processes("987") for host in cluster.hosts))
        finally:
            command.kill()
    wait_for(lambda: not cluster.processes())
    cluster.hosts[1].power_off()
    assert "[host0] ok" in pod("run", "echo ok", code=255)
    for command, code in (("status", 0), ("doctor", 1)):
        (warning,) = json.loads(pod(command, "--json", code=code))["warnings"]
        assert "cannot reach host1" in warning


@pytest.mark.full
def test_a_slice_from_up_to_down(cluster, on_tpu, tpu_api, gcs, pool):
    pod("configure", "--project", "p", "--zone", "zone-a", "--type", "v4-16", *sets(cluster.access()))
    assert "is not up" in pod("run", "true", code=2)
    assert "with 2 host(s)" in pod("up")
    report = json.loads(pod("doctor", "--store", gcs, "--json"))
    assert {check["check"] for check in report["checks"]} == {
        "ssh",
        "versions",
        "tpu",
        "store",
        "region",
        "soft delete",
        "HF_TOKEN",
        "WANDB_API_KEY",
    }

    job = make_job("waits", f"{gcs}/run", target="ssh")  # With no hosts of its own, it takes the configured pod.
    outcome = pool.submit(run_job, job)
    processes_of(job, 2, outcome)
    status = json.loads(pod("status", "--json"))
    assert [(found["name"], found["state"]) for found in status["slices"]] == [("podtune-pod", "ACTIVE")]
    assert [host["state"] for host in status["hosts"]] == ["running", "running"]
    assert "[worker 1] hello from 1" in pod("logs")
    assert pod("kill").count("stopped train-") == 2
    with pytest.raises(Stopped):
        outcome.result()
    assert "exit: code=75" in pod("logs", "--follow", "--worker", "0")

    pod("configure", "--set", "platform=tpu")
    assert "[worker 0] FAILED tpu: 0 chip(s)" in pod("doctor", code=1)
    assert "Deleted" in pod("down") and not tpu_api.resources
    tpu_api.add_node("projects/p/locations/zone-a/nodes/theirs")
    assert "did not create theirs" in pod("down", "--name", "theirs", code=2)


def write_needy_project(folder, compute):
    """GRPO whose reward imports a package that only a wheel has, with a harness task and its data in a folder."""
    (tasks := folder / "tasks").mkdir(parents=True)
    with zipfile.ZipFile(folder / "lucky-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lucky.py", "NUMBER = 7\n")
        wheel.writestr("lucky-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: lucky\nVersion: 1.0\n")
        wheel.writestr("lucky-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("lucky-1.0.dist-info/RECORD", "")
    docs = tiny.write_rows(tasks / "docs.jsonl", [{"prompt": "a", "choices": ["b", "c"], "label": 0}] * 2)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(docs)}}, "test_split": "test"}
    form = {"output_type": "multiple_choice", "doc_to_text": "prompt", "doc_to_choice": "choices"}
    (tasks / "choose.yaml").write_text(json.dumps({"task": "choose", "doc_to_target": "label", **source, **form}))
    sections = {"evaluate": {"tasks": ["choose"], "task_folder": "tasks"}, "train": {"steps": 1}}
    compute = compute | {"packages": ["./lucky-1.0-py3-none-any.whl"]}
    recipe = tiny.write_alignment(folder, "grpo", compute=compute, **sections)
    reward = "import lucky\ndef capitals(completions):\n    return [lucky.NUMBER] * len(completions)\n"
    (folder / "rewards.py").write_text(reward)
    return recipe


@pytest.mark.full
@pytest.mark.long
def test_a_bare_host_is_set_up_once_and_has_what_the_recipe_needs(tmp_path, prefect_server):
    # It has no uv and none of our libraries: only the system's tools, and this machine's way to a package index.
    (tools := tmp_path / "bin").mkdir()
    interpreter = os.path.realpath(sys.executable)
    (tools / "python3").symlink_to(os.environ.get("PODTUNE_TEST_OLD_PYTHON") or interpreter)
    (tools / f"python3.{sys.version_info.minor}").symlink_to(interpreter)
    network = ("PIP_", "UV_INDEX", "UV_DEFAULT_INDEX", "SSL_CERT", "REQUESTS_CA", "HTTPS_PROXY", "NO_PROXY")
    env = {name: value for name, value in os.environ.items() if name.upper().startswith(network)}
    env |= {"PATH": f"{tools}:/usr/bin:/bin", "UV_PYTHON_DOWNLOADS": "never"}
    try:
        with running_cluster(tmp_path, env, count=1) as cluster:
            pod("configure", *sets(cluster.compute(1, python=None)))
            assert "run `podtune pod setup`" in pod("doctor", code=1)
            recipe = str(write_needy_project(tmp_path / "project", cluster.compute(1, python=None)))
            assert pod("setup", "--recipe", recipe) == "[host0] installed\n"
            assert pod("setup", "--recipe", recipe) == "[host0] up to date\n"
            assert f"jax {metadata.version('jax')}, as here" in pod("doctor", "--recipe", recipe)
            assert str(cluster.hosts[0].home) in pod("run", "--", "python", "-c", "import flax; print(flax.__file__)")
            scores = finetune(recipe)["eval"]["tuned"]
            assert 0 <= scores["choose/acc"] <= 1 and scores["reward"] == 7
            assert list(cluster.hosts[0].home.rglob("task_folders/*/docs.jsonl"))
    finally:
        shutil.rmtree(tmp_path / "host0" / "home", ignore_errors=True)  # It is over a gigabyte.
