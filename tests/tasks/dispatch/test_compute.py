"""What is refused before anything is requested."""

from typing import get_args

import pytest

from tasks.dispatch.targets import TARGETS
from tasks.pin import pin
from tests.standins.tpu_api import TPU
from tests.tiny import write_project
from tpu_engine.errors import BadInput
from tpu_engine.recipe import load_recipe
from tpu_engine.recipe.compute import Compute


@pytest.mark.parametrize(
    ("compute", "cause"),
    [
        ({"target": "tpu"}, "needs tpu.project, tpu.zone and tpu.type"),
        ({"target": "tpu", "tpu": {**TPU, "name": "mine"}}, "use target: ssh"),
        ({"target": "ssh", "tpu": TPU}, "needs tpu.name"),
        ({"tpu": TPU}, "need a target"),
        ({"target": "ssh", "hosts": ["a"], "processes": 2}, "for target: local"),
        ({"target": "ssh", "hosts": ["a", "a"]}, "twice"),
        ({"target": "ssh", "hosts": ["-v"]}, "compute.hosts.0"),
        ({"target": "ssh", "hosts": ["a"], "ssh": {"via": "iap"}}, "is for a TPU"),
        ({"target": "tpu", "tpu": {**TPU, "reservation": "r"}}, "needs capacity: reserved"),
        ({"target": "tpu", "tpu": {**TPU, "type": "tpu7x-8"}}, "use target: gke, or list its VMs in hosts"),
        ({"target": "tpu", "tpu": {**TPU, "capacity": "flex-start"}}, "needs target: gke"),
        ({"target": "ssh", "tpu": {"name": "mine"}}, "needs tpu.project and tpu.zone"),
        ({"target": "ssh", "hosts": ["a"], "tpu": TPU}, "tpu has only their type"),
        ({"gke": {"namespace": "n"}}, "need a target"),
        ({"target": "gke"}, "needs tpu.type"),
        ({"target": "gke", "tpu": {"type": "v6e-8", "capacity": "reserved"}}, "needs tpu.reservation"),
        ({"price": 0}, "compute.price: .* greater than 0"),
        ({"price": "inf"}, "compute.price: .* finite"),
        ({"env": {"HF_TOKEN": "hf_canary"}}, "would be stored with the run.* list its name in compute.secrets"),
        ({"secrets": ["JUDGE_API_KEY=hf_canary"]}, "compute.secrets.0: give only the variable's name"),
        ({"secrets": ["hf_" + "canary" * 6]}, "compute.secrets.0: give only the variable's name"),
        ({"secrets": {"JUDGE_API_KEY": "hf_canary"}}, "compute.secrets: .* list"),
        ({"secrets": ["JUDGE_URL"], "env": {"JUDGE_URL": "a"}}, "JUDGE_URL is in both"),
    ],
)
def test_settings_that_cannot_work(tmp_path, compute, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        load_recipe(write_project(tmp_path, compute=compute))
    assert "hf_canary" not in str(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({}, "give a gs:// location"),
        ({"store": "gs", "compute.mesh.tp": 3}, "does not divide the 16 device"),
        ({"store": "gs", "compute.tpu.type": "v4-16", "compute.mesh.dp": 16}, "does not divide the 8 device"),
        (
            {"compute": {"target": "ssh", "hosts": ["a"], "tpu": {"type": "tpu7x-8"}, "mesh": {"tp": 3}}},
            "does not divide the 8 device",
        ),
    ],
)
def test_a_store_or_a_mesh_that_the_slice_cannot_use(prefect_server, tpu_api, gcs, tmp_path, overrides, cause):
    path = write_project(tmp_path, compute={"target": "tpu", "tpu": TPU})
    recipe = load_recipe(path, {key: gcs if value == "gs" else value for key, value in overrides.items()})
    with pytest.raises(BadInput, match=cause):
        pin.fn(recipe, "convert", "train")


def test_every_target_that_a_recipe_can_name_is_registered():
    assert set(TARGETS) == set(get_args(Compute.model_fields["target"].annotation))


def test_only_the_keys_that_choose_hosts_make_them_other_hosts():
    tpu = {"project": "p", "zone": "z", "type": "v5e-8"}
    compute = Compute(target="tpu", tpu=tpu)
    assert compute.has_same_hosts(Compute(target="tpu", tpu=tpu | {"wait": 5}, restarts=1, mesh={"tp": 2}))
    assert compute.has_same_hosts(Compute(target="tpu", tpu=tpu, price=1.2, secrets=["JUDGE_API_KEY"]))
    assert not Compute(target="gke", tpu=tpu).has_same_hosts(Compute(target="gke", tpu=tpu, secrets=["JUDGE_API_KEY"]))
    assert not compute.has_same_hosts(Compute(target="tpu", tpu=tpu | {"type": "v5e-16"}))
    assert not compute.has_same_hosts(Compute(target="local", tpu=tpu))
