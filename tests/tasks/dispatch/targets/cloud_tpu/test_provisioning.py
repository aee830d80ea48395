"""The real Cloud TPU client against the stand-in."""

import re
from types import SimpleNamespace

import pytest
from google.api_core import path_template
from google.api_core.retry import retry_base, retry_unary
from google.auth.exceptions import DefaultCredentialsError
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports.rest_base import _BaseTpuRestTransport

from tasks.dispatch.targets.cloud_tpu import api, provisioning, queue
from tests.standins import tpu_api as standin
from tests.tasks.dispatch.jobs import said
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.recipe.compute import Compute, Ssh, Tpu

PATH = "projects/p/locations/zone-a/queuedResources/s"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only by sleeping, and at no cost."""
    naps = []
    fake = SimpleNamespace(sleep=naps.append, monotonic=lambda: sum(naps))
    for module in (api, queue, retry_base, retry_unary):
        monkeypatch.setattr(module, "time", fake)
    return fake


def obtain(events=None, via="gcloud", is_resuming=False, name="s", **changes):
    compute = Compute(target="tpu", tpu=standin.TPU | changes, ssh={"via": via})
    search = queue.SliceQueue(compute, name, "gs://b/lease", ([] if events is None else events).append, is_resuming)
    return search.obtain(compute.tpu.resume_wait if is_resuming else compute.tpu.wait)


def after(seconds, clock, change):
    """Have something happen once so much time has passed."""
    nap = clock.sleep

    def sleep(pause):
        nap(pause)
        if clock.monotonic() >= seconds:
            change()

    clock.sleep = sleep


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
    with pytest.raises(api.NoCapacity, match=r"Raise compute\.tpu\.wait"):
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
        api.call(signed_out)


def test_rate_limits_outages_and_a_lost_answer_make_one_slice(tpu_api):
    tpu_api.errors += [429, 503, 503, 429]
    tpu_api.lose_next_answer = True
    assert "zone-a" in obtain().name
    assert len(tpu_api.created) == 1


def test_an_outage_is_sat_out_for_ten_minutes(tpu_api, clock):
    tpu_api.errors += [503] * 1000
    with pytest.raises(PodtuneError, match="has failed for 600 s: 503"):
        api.get(PATH)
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
    api.create(Tpu(project="p", zone="zone-a", type="v4-8"), "zone-a", "s", 60, public=True, labels={"podtune": "run"})
    with pytest.raises(PodtuneError, match=r"may be billed.*PROVISIONING"):
        api.delete(PATH)
    clock.sleep = lambda seconds: tpu_api.zones.update({"zone-a": "open"})
    assert api.delete(PATH)
    assert not tpu_api.resources and not tpu_api.nodes


def test_a_small_v5e_is_refused_by_the_serving_quota(tpu_api):
    with pytest.raises(BadInput, match=r"quota for serving.*no part of a TRC grant. Ask for v5e-16"):
        obtain(type="v5e-8")


def test_a_failure_is_read_before_its_request_is_deleted_and_not_repeated(tpu_api):
    tpu_api.zones["zone-a"] = "no addresses"
    with pytest.raises(BadInput, match=r"IN_USE_ADDRESSES limit.*\n.*compute.ssh.via: iap"):
        obtain(zone="zone-a", type="v5e-64")
    assert len(tpu_api.created) == 1 and not tpu_api.resources


def test_a_slice_that_comes_up_at_minute_100_is_used(tpu_api, clock):
    tpu_api.zones["zone-a"] = "slow"
    after(6000, clock, lambda: tpu_api.zones.update({"zone-a": "open"}))
    assert "zone-a" in obtain(wait="10m").name
    assert len(tpu_api.created) == 1 and clock.monotonic() >= 6000


def test_a_request_that_is_granted_as_it_is_withdrawn_is_used(tpu_api, clock, monkeypatch):
    tpu_api.zones["zone-a"] = "full"
    delete = tpu_api.DeleteQueuedResource

    def too_late(name, query, body):
        tpu_api.resources[name].state.state = "PROVISIONING"
        return delete(name, query, body)

    monkeypatch.setattr(tpu_api, "DeleteQueuedResource", too_late)
    assert "zone-a" in obtain(zone="zone-a", wait=60).name
    assert len(tpu_api.created) == 1


@pytest.mark.parametrize("winner", ["zone-a", "zone-b"])
def test_a_resuming_run_keeps_its_place_in_every_queue(tpu_api, clock, winner):
    tpu_api.zones = {"zone-a": "full", "zone-b": "full"}
    after(900, clock, lambda: tpu_api.zones.update({winner: "open"}))
    assert winner in obtain(is_resuming=True, wait=120).name
    assert len(tpu_api.created) == 2 and list(tpu_api.resources) == [PATH.replace("zone-a", winner)]
    assert all(request.queueing_policy.valid_until_duration.total_seconds() > 86000 for request in tpu_api.created)


def test_a_resuming_run_waits_for_quota_that_is_in_use_but_not_for_none(tpu_api, clock):
    tpu_api.zones["zone-a"] = "quota in use"
    with pytest.raises(BadInput, match="delete the idle slices"):
        obtain(zone="zone-a")
    after(7200, clock, lambda: tpu_api.zones.update({"zone-a": "open"}))
    events = []
    assert obtain(events, zone="zone-a", is_resuming=True)
    assert "Limit: 16" in said(events) and said(events).count("Requesting") < 20
    tpu_api.zones["zone-b"] = "no quota"
    with pytest.raises(BadInput, match="Limit: 0"):
        obtain(zone="zone-b", is_resuming=True)


def test_a_node_under_maintenance_has_no_hosts_and_is_replaced(tpu_api):
    first, events, tpu = obtain(), [], Tpu(**standin.TPU)
    tpu_api.nodes[first.name].network_endpoints.append({"ip_address": "10.0.0.2"})
    assert provisioning.ready_hosts(tpu, Ssh(via="gcloud"), "s")
    tpu_api.start_maintenance()
    assert not provisioning.ready_hosts(tpu, Ssh(via="gcloud"), "s")
    assert obtain(events).id != first.id
    assert "UNHEALTHY_MAINTENANCE (The TPU had a maintenance event): replacing it" in said(events)


def test_a_new_request_that_is_not_found_at_first_is_waited_for(tpu_api):
    tpu_api.unseen_reads = 5
    assert "zone-a" in obtain().name and len(tpu_api.created) == 1


@pytest.mark.parametrize(
    ("name", "mood"), [("podtune-0123456789abcdef", "full"), ("podtune-pod", "full"), ("s", "open")]
)
def test_our_slices_are_known_though_their_requests_show_no_labels(tpu_api, name, mood):
    tpu_api.hides_labels, tpu_api.zones["zone-a"] = True, mood
    path = PATH.removesuffix("s") + name
    if mood == "open":
        obtain(name=name)
        assert api.lease_of(api.get(path)) == "gs://b/lease"
    else:
        api.create(Tpu(**standin.TPU), "zone-a", name, 60, public=True, labels={"podtune": "run"})
    assert api.delete(path) and not tpu_api.resources


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3]])
def test_a_host_in_two_networks_is_one_host(order):
    addresses = ["10.128.0.255", "10.129.0.2", "10.128.1.3", "10.129.0.3"]
    endpoints = [{"ip_address": addresses[index]} for index in order]
    node = tpu_v2.Node(network_configs=[{"network": "a"}, {"network": "b"}], network_endpoints=endpoints)
    hosts = provisioning.hosts(node, Tpu(**standin.TPU), Ssh(via="internal", key="/none"))
    assert [host.before[-1] for host in hosts] == ["10.128.0.255", "10.128.1.3"]


def test_a_slice_that_we_did_not_create_is_neither_used_nor_deleted(tpu_api):
    api.create(Tpu(project="p", zone="zone-a", type="v4-8"), "zone-a", "s", 60, public=True)
    with pytest.raises(BadInput, match="podtune did not create"):
        api.delete(PATH)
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
    assert {*standin.NEXT, *standin.NEXT.values(), *standin.DELETABLE} <= set(api.State.__members__)
    published = " ".join(tpu_v2.DeleteQueuedResourceRequest.__doc__.split())
    assert re.search(r"in the (\w+), (\w+), or (\w+) state", published).groups() == standin.DELETABLE
    assert "projects/{project}/locations/{zone}/reservations/{reservation}" in tpu_v2.QueuedResource.__doc__
