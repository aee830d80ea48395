"""The Job's shape for each slice, against the tables of Google's "Plan TPUs in GKE"."""

import math

import pytest

from tasks.dispatch.targets.gke import client, manifests
from tests.standins.kubernetes import RBAC
from tpu_engine.errors import BadInput
from tpu_engine.recipe.compute import Compute

# Topologies with their VMs, from that page. Google's name for a slice counts chips in two dimensions, else cores.
FLAT = {"1x1": 1, "2x2": 1, "2x4": 1, "4x4": 4, "4x8": 8, "8x8": 16, "8x16": 32, "16x16": 64}
CUBIC = {"2x2x1": 1, "2x2x2": 2, "2x2x4": 4, "2x4x4": 8, "4x4x4": 16, "4x4x8": 32, "4x8x8": 64, "8x8x8": 128}
CUBIC |= {"8x8x16": 256, "8x16x16": 512}
PUBLISHED = {
    "v5e": ("tpu-v5-lite-podslice", FLAT, 1),
    "v6e": ("tpu-v6e-slice", FLAT, 1),
    "v4": ("tpu-v4-podslice", CUBIC, 2),
    "v5p": ("tpu-v5p-slice", CUBIC, 2),
    "tpu7x": ("tpu7x", CUBIC, 2),
}


def spec_of(tpu, **gke):
    return manifests.job(Compute(target="gke", tpu=tpu, gke=gke), "job", disk_gib=12)["spec"]


def chips_of(spec):
    resources = spec["template"]["spec"]["containers"][0]["resources"]
    assert resources["requests"]["google.com/tpu"] == resources["limits"]["google.com/tpu"]
    return int(resources["limits"]["google.com/tpu"])


@pytest.mark.parametrize("generation", PUBLISHED)
def test_selectors_hosts_and_chips(generation):
    accelerator, topologies, counted = PUBLISHED[generation]
    for topology, hosts in topologies.items():
        chips = math.prod(map(int, topology.split("x")))
        spec = spec_of({"type": f"{generation}-{counted * chips}", "capacity": "on-demand"})
        assert spec["template"]["spec"]["nodeSelector"] == {
            "cloud.google.com/gke-tpu-accelerator": accelerator,
            "cloud.google.com/gke-tpu-topology": topology,
        }
        assert (spec["completions"], spec["parallelism"], chips_of(spec)) == (hosts, hosts, chips // hosts)


def test_eight_chips_may_be_two_hosts_and_no_other_shape_is_made_up():
    spec = spec_of({"type": "v6e-8"}, chips_per_host=4)
    assert (spec["completions"], chips_of(spec)) == (2, 4)
    with pytest.raises(BadInput, match="no v6e-16 with hosts of 8"):
        spec_of({"type": "v6e-16"}, chips_per_host=8)
    with pytest.raises(BadInput, match="name one of v6e-1, v6e-4"):
        spec_of({"type": "v6e-12"})


@pytest.mark.parametrize(
    ("tpu", "labels"),
    [
        ({}, {"gke-spot": "true"}),
        ({"capacity": "flex-start"}, {"gke-flex-start": "true"}),
        ({"capacity": "reserved", "reservation": "r"}, {"reservation-name": "r", "reservation-affinity": "specific"}),
    ],
)
def test_capacity_is_a_selector(tpu, labels):
    selector = spec_of({"type": "v6e-16", **tpu}, node_selector={"pool": "a"})["template"]["spec"]["nodeSelector"]
    others = {key.removeprefix("cloud.google.com/"): value for key, value in selector.items() if "gke-tpu" not in key}
    assert others == labels | {"pool": "a"}


def test_a_pod_asks_for_its_disk_unless_the_recipe_does():
    def asked(**gke):
        return spec_of({"type": "v6e-8"}, **gke)["template"]["spec"]["containers"][0]["resources"]["requests"]

    assert asked(requests={"memory": "1Gi"}) == {"ephemeral-storage": "12Gi", "memory": "1Gi", "google.com/tpu": "8"}
    assert asked(requests={"ephemeral-storage": "40Gi"})["ephemeral-storage"] == "40Gi"


def test_the_shipped_role_grants_what_is_checked_and_no_more():
    (role,) = (manifest for manifest in RBAC if manifest["kind"] == "Role")
    rules = role["rules"]
    assert {
        (rule["apiGroups"][0], name): tuple(rule["verbs"]) for rule in rules for name in rule["resources"]
    } == client.RIGHTS
