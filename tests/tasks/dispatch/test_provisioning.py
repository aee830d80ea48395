"""The real Cloud TPU client against the stand-in."""

import re
from types import SimpleNamespace

import pytest
from google.api_core import path_template
from google.api_core.retry import retry_base, retry_unary
from google.auth.exceptions import DefaultCredentialsError
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports.rest_base import _BaseTpuRestTransport

from tasks.dispatch import cloud, provisioning
from tests.standins import tpu_api as standin
from tests.tasks.dispatch.jobs import said
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Ssh, Tpu

PATH = "projects/p/locations/zone-a/queuedResources/s"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only by sleeping, and at no cost."""
    naps = []
    fake = SimpleNamespace(sleep=naps.append, monotonic=lambda: sum(naps))
    for module in (cloud, provisioning, retry_base, retry_unary):
        monkeypatch.setattr(module, "time", fake)
    return fake


def obtain(events=None, via="gcloud", **changes):
    tpu = Tpu.model_validate({"project": "p", "zone": ["zone-a", "zone-b"], "type": "v5e-16", **changes})
    return provisioning.obtain(tpu, Ssh(via=via), "s", "gs://b/lease", ([] if events is None else events).append)


@pytest.mark.parametrize(
    ("settings", "spot", "reservation"),
    [
        ({}, True, ""),
        ({"capacity": "on-demand"}, False, ""),
        ({"capacity": "reserved"}, False, "projects/p/locations/zone-a/reservations/-"),
        ({"capacity": "reserved", "reservation": "r"}, False, "projects/p/locations/zone-a/reservations/r"),
    ],
)
def test_the_request_says_what_the_recipe_says(tpu_api, settings, spot, reservation):
    node = obtain(**settings, wait="10m", zone="zone-a", service_account="sa@p", network="n", subnetwork="sub")
    (request,) = tpu_api.created
    assert ("spot" in request, request.reservation_name) == (spot, reservation)
    assert 600 <= request.queueing_policy.valid_until_duration.total_seconds() <= 660
    assert (node.accelerator_type, node.runtime_version) == ("v5litepod-16", "v2-alpha-tpuv5-lite")
    assert (node.service_account.email, node.network_config.network, node.network_config.subnetwork) == (
        "sa@p",
        "n",
        "sub",
    )
    assert node.network_config.enable_external_ips


def test_a_tunnelled_slice_has_no_public_address(tpu_api):
    assert not obtain(via="iap").network_config.enable_external_ips


@pytest.mark.parametrize("mood", ["full", "fails", "no quota", "no quota later", "denied"])
def test_the_next_zone_is_tried_and_nothing_stays_in_the_first(tpu_api, mood):
    tpu_api.zones["zone-a"] = mood
    assert "zone-b" in obtain(wait=120).name
    assert list(tpu_api.resources) == [PATH.replace("zone-a", "zone-b")]


def test_the_wait_is_bounded(tpu_api, clock):
    tpu_api.zones = {"zone-a": "full", "zone-b": "fails"}
    with pytest.raises(cloud.NoCapacity, match=r"Raise compute\.tpu\.wait"):
        obtain(wait=120)
    assert not tpu_api.resources and 110 < clock.monotonic() < 140


@pytest.mark.parametrize(
    ("mood", "remedy"),
    [
        ("no quota", "IAM & Admin > Quotas"),
        ("no quota later", "IAM & Admin > Quotas"),
        ("denied", "roles/tpu.admin"),
        ("disabled", "gcloud services enable tpu.googleapis.com"),
    ],
)
def test_refusals_name_their_remedy(tpu_api, mood, remedy):
    tpu_api.zones = dict.fromkeys(tpu_api.zones, mood)
    with pytest.raises(BadInput, match=remedy):
        obtain()


def test_missing_credentials_name_the_login(tpu_api):
    def signed_out(tpus):
        raise DefaultCredentialsError("Your default credentials were not found.")

    with pytest.raises(BadInput, match="gcloud auth application-default login"):
        cloud.call(signed_out)


def test_rate_limits_outages_and_a_lost_answer_make_one_slice(tpu_api):
    tpu_api.errors += [429, 503, 503, 429]
    tpu_api.lose_next_answer = True
    assert "zone-a" in obtain().name
    assert len(tpu_api.created) == 1


def test_an_outage_is_sat_out_for_ten_minutes(tpu_api, clock):
    tpu_api.errors += [503] * 1000
    with pytest.raises(PodtuneError, match="has failed for 600 s: 503"):
        cloud.get(PATH)
    assert 590 <= clock.monotonic() <= 600


def test_a_slice_is_found_again_in_any_zone_and_replaced_once_preempted(tpu_api):
    tpu_api.zones["zone-a"] = "fails"
    first, events = obtain(), []
    tpu_api.zones["zone-a"] = "open"
    assert obtain().id == first.id
    tpu_api.preempt()
    assert obtain(events).id != first.id
    assert "SUSPENDED: replacing it" in said(events)
    assert len(tpu_api.resources) == 1


def test_a_slice_that_is_being_provisioned_is_deleted_when_it_can_be(tpu_api, clock):
    tpu_api.zones["zone-a"] = "slow"
    cloud.create(
        Tpu(project="p", zone="zone-a", type="v4-8"), "zone-a", "s", 60, public=True, labels={"podtune": "run"}
    )
    cloud.get(PATH)
    with pytest.raises(PodtuneError, match=r"may be billed.*PROVISIONING"):
        cloud.delete(PATH)
    clock.sleep = lambda seconds: tpu_api.zones.update({"zone-a": "open"})
    assert cloud.delete(PATH)
    assert not tpu_api.resources and not tpu_api.nodes


def test_a_slice_that_we_did_not_create_is_neither_used_nor_deleted(tpu_api):
    cloud.create(Tpu(project="p", zone="zone-a", type="v4-8"), "zone-a", "s", 60, public=True)
    with pytest.raises(BadInput, match="podtune did not create"):
        cloud.delete(PATH)
    with pytest.raises(BadInput, match="podtune did not create"):
        obtain(zone="zone-a")
    assert list(tpu_api.resources) == [PATH]


@pytest.mark.parametrize("rpc", standin.ROUTES)
def test_the_stand_ins_routes_are_the_published_ones(rpc):
    (rule,) = getattr(_BaseTpuRestTransport, f"_Base{rpc}")._get_http_options()
    method, pattern = standin.ROUTES[rpc]
    example = re.sub(r"\{\w+=(.*?)\}", r"\1", rule["uri"]).replace("*", "x")
    assert path_template.validate(rule["uri"], example)
    assert (method.lower(), bool(re.fullmatch(pattern, example))) == (rule["method"], True)


def test_the_stand_ins_states_and_rules_are_the_published_ones():
    assert {*standin.NEXT, *standin.NEXT.values(), *standin.DELETABLE} <= set(cloud.State.__members__)
    published = " ".join(tpu_v2.DeleteQueuedResourceRequest.__doc__.split())
    assert re.search(r"in the (\w+), (\w+), or (\w+) state", published).groups() == standin.DELETABLE
    assert "projects/{project}/locations/{zone}/reservations/{reservation}" in tpu_v2.QueuedResource.__doc__
