"""How a process finds and takes its host's accelerators. The host is a folder with the files that drivers make."""

import os
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import pytest

from tasks.dispatch.launch.agents import Agent
from tasks.dispatch.pod import doctor
from tests.tasks.dispatch.jobs import make_job
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.hardware import chips
from tpu_engine.recipe.compute import Compute
from tpu_engine.worker import agent, memory, messages, startup
from tpu_engine.worker.handlers import run_stages

REMOTE = {"target": "ssh", "hosts": ["one"]}
NETWORK_CARD = ("0x1ae0", "0x0042")
TPU_V5E = ("0x1ae0", "0x0063")


@pytest.fixture
def host(tmp_path, monkeypatch):
    def equip(tpus=0, gpus=0, plugin=False, **env):
        for number, (vendor, model) in enumerate([NETWORK_CARD, *[TPU_V5E] * tpus]):
            (device := tmp_path / "pci" / str(number)).mkdir(parents=True)
            (device / "vendor").write_text(f"{vendor}\n")
            (device / "device").write_text(f"{model}\n")
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{number}" for number in range(gpus))):
            (tmp_path / name).touch()
        if plugin:
            (tmp_path / "a_cuda_plugin.py").touch()
            monkeypatch.syspath_prepend(tmp_path)
        os.environ.update(env)

    monkeypatch.setattr(os, "environ", {"PODTUNE_CACHE": str(tmp_path)})
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    monkeypatch.setattr(chips, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(chips, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(chips, "CUDA_PLUGINS", ("a_cuda_plugin",))
    monkeypatch.setattr(chips, "holders", dict)
    return equip


def join(**compute):
    startup.join(make_job("describe", "/store/run", **compute))


@pytest.mark.parametrize(
    ("equipment", "compute", "asked_of_jax"),
    [
        ({}, {}, None),
        ({"tpus": 4}, {}, "tpu,cpu"),
        ({"tpus": 4, "JAX_PLATFORMS": "cpu"}, {}, "cpu"),
        ({"gpus": 2, "plugin": True}, {}, "cuda,cpu"),
        ({"gpus": 2, "plugin": True}, REMOTE, "cuda,cpu"),
        ({"gpus": 2, "plugin": True}, {"platform": "cpu"}, "cpu"),
        ({"gpus": 2, "plugin": True, "JAX_PLATFORMS": "cpu"}, {}, "cpu"),
        ({"gpus": 2, "plugin": True, "CUDA_VISIBLE_DEVICES": ""}, {}, None),
        ({"gpus": 1}, {}, None),  # This is a laptop without the cuda extra.
        ({"plugin": True}, {}, None),
    ],
    ids=str,
)
def test_jax_is_told_to_take_the_accelerator_that_is_there(host, monkeypatch, equipment, compute, asked_of_jax):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    host(**equipment)
    join(**compute)
    assert os.environ.get("JAX_PLATFORMS") == asked_of_jax
    assert ("TPU_SKIP_MDS_QUERY" in os.environ) == ("tpus" not in equipment)


@pytest.mark.parametrize(
    ("equipment", "compute", "said"),
    [
        ({"plugin": True}, {"platform": "cuda"}, "asks for a GPU, and this machine has none"),
        ({"gpus": 1}, {"platform": "cuda"}, "with its cuda extra"),
        ({"gpus": 1}, REMOTE, "set compute.platform: cuda"),
    ],
)
def test_a_job_that_is_meant_for_a_gpu_never_gets_the_cpu(host, equipment, compute, said):
    host(**equipment)
    with pytest.raises(BadInput, match=said):
        join(**compute)


def test_a_gpu_that_jax_cannot_start_ends_the_job_with_the_cause(host, monkeypatch):
    host(gpus=1, plugin=True)
    monkeypatch.setattr(jax, "devices", Mock(side_effect=RuntimeError("the driver is too old")))
    with pytest.raises(PodtuneError, match=r"\(compute.platform: cuda\): the driver is too old"):
        join()


@pytest.mark.parametrize(
    ("equipment", "compute", "expected"),
    [
        ({}, {}, []),
        ({}, {"platform": "cuda"}, [(False, "none, or NVIDIA's driver is not loaded")]),
        ({"gpus": 8, "plugin": True}, {"platform": "cuda"}, [(True, "8 GPU(s), and JAX's CUDA plugin")]),
        ({"gpus": 1}, {}, [(False, "set compute.platform: cuda, and run `podtune pod setup`")]),
        ({"gpus": 1}, {"python": "/my/python"}, [(False, "install podtune's cuda extra in /my/python")]),
        ({"gpus": 1}, {"platform": "cpu"}, []),
    ],
)
def test_the_doctor_finds_whether_a_host_can_use_its_gpus(host, monkeypatch, equipment, compute, expected):
    def answer_here(command, line, timeout):
        (kind,) = (kind for kind in agent.HANDLERS if command.endswith(f" {kind.verb}'"))
        return messages.ANSWER_MARK + agent.HANDLERS[kind](kind.from_json(line)).to_json()

    host(**equipment)
    here = SimpleNamespace(name="one", run=answer_here)
    monkeypatch.setattr(doctor, "set_up", lambda *_, install: Agent(here, "python"))
    monkeypatch.setattr(doctor, "pinned_versions", lambda _: {"jax": metadata.version("jax")})
    findings = doctor._host(here, Compute(**REMOTE, **compute), (), None)
    assert [(each.ok, each.detail.split("use: ")[-1]) for each in findings if each.check == "gpu"] == expected


@pytest.mark.parametrize(("backend", "times"), [("cpu", 0), ("gpu", 1), ("tpu", 1)])
def test_an_accelerator_forgets_a_jobs_programs(monkeypatch, backend, times):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(jax, "clear_caches", Mock())
    memory.free_devices()
    assert jax.clear_caches.call_count == times


@pytest.mark.parametrize(("root", "xla_caches"), [("gs://bucket/store", "none"), ("/store", None)])
def test_xla_is_given_no_bucket_for_a_gpus_tuning(host, monkeypatch, root, xla_caches):
    settings = {}
    monkeypatch.setattr(run_stages, "jax", SimpleNamespace(config=SimpleNamespace(update=settings.__setitem__)))
    run_stages._keep_compiled_programs(root)
    assert settings.keys() <= jax.config.values.keys()
    assert settings.get("jax_persistent_cache_enable_xla_caches") == xla_caches
