"""What `run` and `pod doctor` find out about a project and a bucket before any slice is requested."""

import subprocess
import sys

import pytest

from tasks.dispatch.leases import locks
from tasks.dispatch.leases.lease import Lease
from tasks.dispatch.targets import target_for
from tests.inprocess import podtune_here
from tests.standins.tpu_api import TPU
from tests.tasks.dispatch.jobs import make_job, run_job, said
from tests.tiny import write_project
from tests.waiting import wait_for
from tpu_engine.errors import BadInput
from tpu_engine.protocol.events import LogEvent
from tpu_engine.recipe.compute import Compute
from tpu_engine.storage import store


def concerns(root, via="direct", **tpu):
    """The findings that are warnings or failures, by check."""
    findings = target_for(Compute(target="tpu", tpu=TPU | tpu, ssh={"via": via})).examine(root)
    return {finding.check: finding for finding in findings if finding.is_warning or not finding.ok}


def test_a_project_that_is_set_up_as_the_tutorial_says(tpu_api, gcs):
    assert not concerns(gcs) and not tpu_api.created


def test_the_serving_quota(tpu_api, gcs):
    assert (
        "8 of the zone's preemptible TPU v5 lite pod cores for serving" in concerns(gcs, type="v5e-8")["quota"].detail
    )
    assert not concerns(gcs, type="v5e-4") and not concerns(gcs, type="v6e-8")


def test_external_addresses(tpu_api, gcs):
    assert not concerns(gcs, type="v5e-32") and not concerns(gcs, type="v4-64")
    assert not concerns(gcs, via="iap", type="v5e-64")
    with pytest.raises(BadInput, match="v5e-64 needs 16, and zone has 8 free of 8"):
        run_job(make_job("describe", f"{gcs}/run", target="tpu", tpu=TPU | {"type": "v5e-64"}))
    assert not tpu_api.created
    tpu_api.addresses["usage"] = 6
    assert concerns(gcs)["external addresses"].ok


def test_os_login(tpu_api, gcs):
    tpu_api.os_login = True
    assert "compute.ssh.via: gcloud" in concerns(gcs)["OS Login"].detail
    assert not concerns(gcs, via="gcloud")


def test_hosts_that_could_not_delete_their_slice_are_refused_unless_the_recipe_accepts_that(tpu_api, gcs):
    assert "--member serviceAccount:other@p" in concerns(gcs, service_account="other@p")["self-deletion"].detail
    tpu_api.host_roles = ["roles/storage.admin"]
    assert not concerns(gcs)["self-deletion"].ok
    with pytest.raises(BadInput, match=r"--role roles/tpu\.admin.*compute\.allow_orphaned_slice"):
        run_job(make_job("describe", f"{gcs}/run", target="tpu", tpu=TPU))
    assert not tpu_api.created and not store.files(gcs)
    findings = target_for(Compute(target="tpu", tpu=TPU, allow_orphaned_slice=True)).examine(gcs)
    assert [(finding.check, finding.ok) for finding in findings if finding.is_warning] == [("self-deletion", True)]


@pytest.mark.parametrize(
    ("roles", "cause"), [(None, "Resource Manager API has not been used"), (["projects/p/roles/mine"], "roles/mine")]
)
def test_hosts_whose_rights_are_not_known_get_a_warning(tpu_api, gcs, roles, cause):
    tpu_api.host_roles = roles
    finding = concerns(gcs)["self-deletion"]
    assert finding.ok and cause in finding.detail


def test_the_buckets_region_and_soft_delete(tpu_api, gcs, gcs_server):
    gcs_server.bucket.update(location="US", softDeletePolicy={"retentionDurationSeconds": "604800"})
    found = concerns(gcs)
    assert (
        "billed for 7 more days" in found["soft delete"].detail and "--clear-soft-delete" in found["soft delete"].detail
    )
    assert "it is in us, so hosts in zone-a, zone-b" in found["region"].detail
    gcs_server.refuse = lambda url: 403
    assert not concerns(gcs)


def test_doctor_needs_no_slice_and_fails_on_an_expired_login(tpu_api, gcs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    recipe = write_project(tmp_path, store=gcs, compute={"target": "tpu", "tpu": TPU, "allow_orphaned_slice": True})
    tpu_api.host_roles = []
    report = podtune_here("pod", "doctor", "--recipe", recipe)
    assert report["ok"] and len(report["warnings"]) == 1
    assert {"credentials", "quota", "region", "soft delete"} <= {check["check"] for check in report["checks"]}
    tpu_api.login_has_expired = True
    (warning,) = podtune_here("pod", "doctor", "--recipe", recipe, code=1)["warnings"]
    assert "gcloud auth application-default login" in warning


def test_doctor_says_which_secrets_are_set_and_shows_none(tpu_api, gcs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("JUDGE_KEY", "k-0123456789")
    compute = {"target": "tpu", "tpu": TPU, "allow_orphaned_slice": True, "secrets": ["JUDGE_KEY", "SHOP_KEY"]}
    report = podtune_here("pod", "doctor", "--recipe", write_project(tmp_path, store=gcs, compute=compute))
    assert [check["ok"] for check in report["checks"] if check["check"] == "JUDGE_KEY"] == [True]
    assert any("the Secret block shop-key" in warning for warning in report["warnings"])
    assert "k-0123456789" not in str(report)


def test_a_failed_renewal_is_a_warning_at_once(tpu_api, gcs, gcs_server, monkeypatch):
    job, events = make_job("describe", f"{gcs}/run", target="tpu", tpu=TPU, orphan_timeout=4), []
    lease = Lease(job.recipe, job.run_dir)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease.target, "launch", lambda job, held, on_event: on_event(LogEvent(message="launched")))
    lease.run(job, events.append)
    gcs_server.refuse = lambda url: 403
    wait_for(lambda: "lease was not renewed" in said(events) and "The claim on" in said(events))
    gcs_server.mend()
    lease.release()
    assert [event.level for event in events if "not renewed" in event.message] == ["warning", "warning"]


CLIENTS = """
from tpu_engine.paths import filesystem
from etils import epath

path = epath.Path("gs://bucket/file")
print(type(filesystem("gs://bucket")).__module__, type(path._backend.fs(path)).__module__)
"""


def test_the_store_and_orbax_use_the_plain_client_whatever_the_libraries_default_to(monkeypatch, tmp_path):
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT")
    monkeypatch.delenv("EPATH_USE_TF")
    (tmp_path / "tensorflow.py").touch()  # Kaggle's image has it.
    program = f"import sys; sys.path.append({str(tmp_path)!r})" + CLIENTS
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "gcsfs.core gcsfs.core\n"
