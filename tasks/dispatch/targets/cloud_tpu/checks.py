"""These checks examine a Google Cloud project before a Cloud TPU slice is requested in it."""

from typing import Any

import google.auth
import requests
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import AuthorizedSession

from tasks.dispatch.findings import Finding
from tasks.dispatch.targets.bucket_checks import region_of
from tasks.dispatch.targets.cloud_tpu import api, provisioning
from tpu_engine.errors import BadInput
from tpu_engine.recipe.compute import Compute, Tpu

MAY_DELETE = ("roles/owner", "roles/editor", "roles/tpu.admin")
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class Unreadable(Exception):
    """An API that podtune asks only for these checks gave no answer."""


def examine_project(compute: Compute, name: str, is_for_run: bool) -> list[Finding]:
    """Check that the project can create the slice of this name, and that a run's slice could delete itself."""
    tpu = compute.tpu
    assert tpu and tpu.project
    where = f"project {tpu.project}"
    found = []
    refusals = []
    for path in provisioning.paths(tpu, name).values():
        try:
            found.append(api.get(path))
        except BadInput as error:
            refusals.append(error)
    if not found:
        return [Finding(where, "credentials", False, str(refusals[0]))]
    findings = [Finding(where, "credentials", True, "the Cloud TPU API accepts them"), _quota(where, tpu)]
    if provisioning.has_external_addresses(compute.ssh) and not any(found):
        findings += _addresses(where, tpu)
    try:
        project = _read("compute", "GET", f"compute/v1/projects/{tpu.project}")
    except Unreadable as error:
        project = {}
        findings.append(Finding(where, "OS Login", True, f"not checked: {error}"))
    if project and compute.ssh.via in ("direct", "internal") and not compute.ssh.user:
        findings.append(_os_login(where, project))
    if is_for_run:
        account = tpu.service_account or project.get("defaultServiceAccount")
        findings.append(_self_deletion(where, tpu, account, compute.allow_orphaned_slice))
    return findings


def _size(tpu: Tpu) -> tuple[str, int]:
    """Return a type's generation and the number in its name, which is what its quota counts."""
    assert tpu.type
    generation, _, count = tpu.type.replace("v5litepod", "v5e").partition("-")
    return generation, int(count)


def _host_count(tpu: Tpu) -> int:
    generation, count = _size(tpu)
    if count <= 8:
        return 1
    return count // 4 if generation in ("v5e", "v6e") else count // 8


def _quota(where: str, tpu: Tpu) -> Finding:
    generation, count = _size(tpu)
    if tpu.capacity == "reserved":
        return Finding(where, "quota", True, f"{tpu.type} draws on a reservation")
    kind = "preemptible" if tpu.capacity == "spot" else "on-demand"
    if generation != "v5e" or count > 8:
        return Finding(where, "quota", True, f"{tpu.type} takes {count} cores of the zone's {kind} {generation} quota")
    detail = f"{tpu.type} takes {count} of the zone's {kind} TPU v5 lite pod cores for serving"
    if count <= 4:
        return Finding(where, "quota", True, detail)
    return Finding.warning(where, "quota", f"{detail}. {api.SERVING_REMEDY}")


def _addresses(where: str, tpu: Tpu) -> list[Finding]:
    """Check the quota of external addresses. This fails only if no region could ever have enough."""
    check = "external addresses"
    hosts = _host_count(tpu)
    findings = []
    is_possible = False
    for region in dict.fromkeys(map(region_of, tpu.zone)):
        try:
            quotas = _read("compute", "GET", f"compute/v1/projects/{tpu.project}/regions/{region}")["quotas"]
            (quota,) = (quota for quota in quotas if quota["metric"] == "IN_USE_ADDRESSES")
        except (Unreadable, KeyError, ValueError) as error:
            findings.append(Finding(where, check, True, f"not checked in {region}: {error}"))
            is_possible = True
            continue
        is_possible = is_possible or hosts <= quota["limit"]
        free = quota["limit"] - quota["usage"]
        detail = f"{tpu.type} needs {hosts}, and {region} has {free:.0f} free of {quota['limit']:.0f}"
        if hosts <= free:
            findings.append(Finding(where, check, True, detail))
        else:
            findings.append(Finding.warning(where, check, f"{detail}. {api.ADDRESS_REMEDY}"))
    return findings if is_possible else [Finding(where, check, False, finding.detail) for finding in findings]


def _os_login(where: str, project: dict[str, Any]) -> Finding:
    metadata = {item["key"]: item.get("value", "") for item in project["commonInstanceMetadata"].get("items", [])}
    if metadata.get("enable-oslogin", "").lower() not in ("true", "1", "y", "yes"):
        return Finding(where, "OS Login", True, "off")
    detail = (
        "it is on, so the hosts will ignore the key that podtune gives them. Set compute.ssh.via: gcloud or iap, or "
        "give your OS Login name and key as compute.ssh.user and compute.ssh.key"
    )
    return Finding.warning(where, "OS Login", detail)


def _self_deletion(where: str, tpu: Tpu, account: str | None, is_risk_accepted: bool) -> Finding:
    """Check that the hosts may delete their slice.

    This fails if the project's policy shows that they lack the right, and warns if it leaves that open.
    """
    check = "self-deletion"
    risk = "if this flow is lost, the slice may be billed until `reap` or `podtune pod down` deletes it"
    if not account:
        return Finding.warning(where, check, f"the hosts' service account is not known, so {risk}")
    try:
        policy = _read("cloudresourcemanager", "POST", f"v1/projects/{tpu.project}:getIamPolicy")
    except Unreadable as error:
        return Finding.warning(where, check, f"the roles of {account} cannot be read ({error}), so {risk}")
    member = f"serviceAccount:{account}"
    bindings = policy.get("bindings", [])
    roles = {binding["role"] for binding in bindings if member in binding["members"]}
    if roles & set(MAY_DELETE):
        return Finding(where, check, True, f"{account} may delete a slice that no flow holds")
    remedy = f"gcloud projects add-iam-policy-binding {tpu.project} --member {member} --role roles/tpu.admin"
    if custom := sorted(role for role in roles if not role.startswith("roles/")):
        return Finding.warning(where, check, f"{account} lacks the right, and {risk}, unless {custom[0]} gives it")
    detail = f"the project gives {account} no right to delete a slice, so {risk}. Run `{remedy}`"
    if is_risk_accepted:
        return Finding.warning(where, check, detail)
    other_way = "To accept that, or if a group or a folder gives it the right, set compute.allow_orphaned_slice: true"
    return Finding(where, check, False, f"{detail}. {other_way}")


def _read(service: str, method: str, path: str) -> Any:
    emulator = api.emulator()
    root = emulator or f"https://{service}.googleapis.com"
    try:
        with requests.Session() if emulator else AuthorizedSession(google.auth.default(SCOPES)[0]) as session:
            response = session.request(method, f"{root}/{path}", timeout=30)
        answer = response.json()
    except (requests.RequestException, GoogleAuthError) as error:
        raise Unreadable(error) from None
    if not response.ok:
        raise Unreadable(answer.get("error", {}).get("message", response.reason))
    return answer
