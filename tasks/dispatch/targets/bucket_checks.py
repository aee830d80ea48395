"""These checks find the settings of the store's bucket that make a run cost more than it need."""

from collections.abc import Sequence

from tasks.dispatch.findings import Finding
from tpu_engine.storage import store

DAY_SECONDS = 86400


def examine_bucket(store_root: str | None, zones: Sequence[str]) -> list[Finding]:
    """Check a bucket's soft delete and region. `zones` are those that the hosts may be in, if they are known."""
    if not store_root or store.is_local(store_root):
        return []
    name = store_root.removeprefix("gs://").partition("/")[0]
    where = f"gs://{name}"
    try:
        bucket = store.filesystem(store_root).call("GET", "b/{}", name, json_out=True)
    except Exception as error:  # It takes storage.buckets.get, which a run does not need.
        return [Finding(where, "settings", True, f"not checked: {error}")]
    findings = [_soft_delete(where, int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)))]
    if zones:
        regions = bucket.get("customPlacementConfig", {}).get("dataLocations") or [bucket["location"]]
        findings.append(_region(where, [region.lower() for region in regions], zones))
    return findings


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def _soft_delete(where: str, seconds: int) -> Finding:
    if not seconds:
        return Finding(where, "soft delete", True, "off")
    detail = (
        f"each checkpoint that a run deletes is billed for {seconds / DAY_SECONDS:g} more days. Turn that off with "
        f"`gcloud storage buckets update {where} --clear-soft-delete`"
    )
    return Finding.warning(where, "soft delete", detail)


def _region(where: str, regions: list[str], zones: Sequence[str]) -> Finding:
    location = " and ".join(regions)
    far = [zone for zone in zones if region_of(zone) not in regions]
    if not far:
        return Finding(where, "region", True, f"{location}, as the hosts")
    detail = (
        f"it is in {location}, so hosts in {', '.join(far)} may pay for each model and checkpoint that they move, "
        f"which TRC does not cover. Use a bucket in {region_of(far[0])}, or zones in its own region"
    )
    return Finding.warning(where, "region", detail)
