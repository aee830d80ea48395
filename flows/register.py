"""These functions register podtune with a Prefect server. That is safe to repeat, and keeps what a user has saved."""

import contextlib
import datetime
import pkgutil
from importlib import resources
from typing import Any, TypedDict

import yaml
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound, ObjectUnsupported
from prefect.settings import get_current_settings
from prefect.utilities.callables import parameter_schema
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from flows.calling_off import LEFT_EVENT
from flows.notifications import notification_block, notifying_automation
from tasks.reporting import warnings
from tpu_engine.errors import BadInput

POOL = "podtune"
AUTOMATION = "podtune: mark runs without a heartbeat as crashed"
RETRY_AUTOMATION = "podtune: retry crashed runs"
CRASH_RETRIES = 3
LONGEST_RUN = datetime.timedelta(days=90)
DEFAULT_LIMITS = {"runs": 4, "upkeep": 2}
SILENT_SECONDS = 300  # This is five of the heartbeats that prefect.yaml asks for.
SILENT = "Its heartbeats stopped."


class Registration(TypedDict):
    status: str
    server: str
    pool: str
    limits: dict[str, int]
    automation: str
    retry_automation: str
    notify: str | None
    warnings: list[str]


def register(limit: int | None = None, notify: str | None = None) -> Registration:
    """Register the pool, the deployments and the automations.

    `limit` is how many runs may go at once, and `notify` names the block that is told of each run's end. For both,
    None keeps what the server has.
    """
    if not (url := get_current_settings().api.url):
        raise BadInput("no Prefect server is set: start one (`make server` does), and export PREFECT_API_URL")
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise BadInput(f"the Prefect server at {url} (PREFECT_API_URL) does not answer: {error}")
        block = notification_block(client, notify) if notify else None
        _create_pool(client)
        if (kind := client.read_work_pool(POOL).type) != "process":
            raise BadInput(f"the work pool {POOL} exists with type {kind}, and podtune needs a process pool")
        _deploy_all(client)
        limits = {queue: _limit(client, queue, limit if queue == "runs" else None) for queue in DEFAULT_LIMITS}
        watch_heartbeats(client, SILENT_SECONDS)
        _retry_crashes(client)
        if block:
            _save_automation(client, notifying_automation(block, POOL, "runs"), switch_on=True)
        with warnings.collecting() as found:
            _warn_unless_reaping(client)
    return Registration(
        status="completed",
        server=url,
        pool=POOL,
        limits=limits,
        automation=AUTOMATION,
        retry_automation=RETRY_AUTOMATION,
        notify=notify,
        warnings=found,
    )


def schedule(name: str, cron: str, timezone: str, parameters: dict[str, Any]) -> dict[str, object]:
    """Register a copy of `retrain/default` under `name`, with these parameters and this one schedule."""
    try:
        when = DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone=timezone), slug="retrain")
    except ValidationError as error:
        raise BadInput(f"--cron {cron!r} --timezone {timezone}: {error.errors()[0]['msg']}") from None
    done = register()
    with get_client(sync_client=True) as client:
        default = client.read_deployment_by_name("retrain/default")
        same = (
            "flow_id entrypoint work_pool_name work_queue_name tags job_variables pull_steps parameter_openapi_schema"
        )
        copied = {key: getattr(default, key) for key in same.split()}
        if saved := _saved(client, f"retrain/{name}"):
            copied["job_variables"] = _merged(default.job_variables, saved.job_variables)
        client.create_deployment(name=name, schedules=[when], parameters=parameters, **copied)
    return {**done, "deployment": f"retrain/{name}", "cron": cron}


def _create_pool(client: SyncPrefectClient) -> None:
    template = ProcessWorker.get_default_base_job_template()
    try:
        with contextlib.suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    except ObjectUnsupported as error:
        said = error.http_exc.response.text  # type: ignore[attr-defined]
        raise BadInput(
            f"the Prefect server refuses a process work pool: {said}\nPrefect Cloud's free plan has "
            "none. Use a paid plan or a server of your own (`make server`), or `podtune run`, which needs no pool"
        ) from None


def _deploy_all(client: SyncPrefectClient) -> None:
    """Register what prefect.yaml lists. `prefect deploy` will not do, since it resets what a user has saved."""
    project = yaml.safe_load((resources.files("deployments") / "prefect.yaml").read_bytes())
    for entry in project["deployments"]:
        flow: Flow = pkgutil.resolve_name(entry["entrypoint"])
        code = {
            "entrypoint": entry["entrypoint"],
            "pull_steps": project["pull"],
            "parameter_openapi_schema": parameter_schema(flow.fn).model_dump(mode="json", exclude_unset=True),
        }
        pool = entry["work_pool"]
        if saved := _saved(client, f"{flow.name}/{entry['name']}"):
            variables = _merged(pool["job_variables"], saved.job_variables)
            _update(client, saved, code | {"job_variables": variables, "tags": sorted({*saved.tags, *entry["tags"]})})
            continue
        schedules = [
            DeploymentScheduleCreate(schedule=CronSchedule(cron=each["cron"]), slug=each["slug"])
            for each in entry.get("schedules", [])
        ]
        client.create_deployment(
            client.create_flow(flow),
            entry["name"],
            description=flow.description,
            parameters=entry.get("parameters"),
            schedules=schedules,
            tags=entry["tags"],
            work_pool_name=pool["name"],
            work_queue_name=pool["work_queue_name"],
            job_variables=pool["job_variables"],
            **code,
        )


def _saved(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def _merged(defaults: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Merge a deployment's job variables, keeping the user's and adding ours where the user has none."""
    return {**defaults, **saved, "env": {**defaults.get("env", {}), **(saved.get("env") or {})}}


def _update(client: SyncPrefectClient, saved: DeploymentResponse, fields: dict[str, Any]) -> None:
    """Change these fields alone, and only if they differ: any update drops the runs that a schedule has queued."""
    changes = {name: value for name, value in fields.items() if value != getattr(saved, name)}
    if changes:
        client.request("PATCH", "/deployments/{id}", path_params={"id": saved.id}, json=changes)


def _warn_unless_reaping(client: SyncPrefectClient) -> None:
    reap = client.read_deployment_by_name("reap/default")
    if reap.paused or not any(each.active for each in reap.schedules):
        warnings.warn("reap/default is paused or has no active schedule, so nothing deletes the slices of dead runs.")


def _limit(client: SyncPrefectClient, queue: str, wanted: int | None) -> int:
    """Set and return a work queue's concurrency limit, which counts live runs.

    A deployment's own limit holds leases instead, which leak over a server restart.
    """
    path: Any = f"/work_pools/{POOL}/queues/{queue}"
    limit = wanted or client.request("GET", path).json()["concurrency_limit"] or DEFAULT_LIMITS[queue]
    client.request("PATCH", path, json={"concurrency_limit": limit})
    return limit


def watch_heartbeats(client: SyncPrefectClient, seconds: float) -> None:
    """Mark runs without a heartbeat as crashed.

    When a worker's machine dies no hook fires, and its runs would hold their places in the queue for ever.
    """
    ends = ("heartbeat", "Completed", "Failed", "Cancelled", "Crashed", "Suspended")
    automation = AutomationCore(
        name=AUTOMATION,
        trigger=EventTrigger.model_validate(
            {
                "match": {"prefect.resource.id": "prefect.flow-run.*"},
                "match_related": {"prefect.resource.id": "prefect.tag.podtune"},
                "after": ["prefect.flow-run.heartbeat"],
                "expect": [f"prefect.flow-run.{end}" for end in ends] + [LEFT_EVENT],
                "for_each": ["prefect.resource.id"],
                "posture": Posture.Proactive,
                "within": datetime.timedelta(seconds=seconds),
            }
        ),
        actions=[ChangeFlowRunState(state=StateType.CRASHED, name=None, force=False, message=SILENT)],
    )
    _save_automation(client, automation)


def _retry_crashes(client: SyncPrefectClient) -> None:
    """Schedule a crashed run again. It finds its job still running, or resumes from the last checkpoint.

    Prefect counts a try once it is Running. So only a crash after that is retried, or the count would be no bound.
    """
    tries = [str(count) for count in range(1, CRASH_RETRIES + 1)]
    message = f"It crashed, and is tried again (at most {CRASH_RETRIES} times)."
    automation = AutomationCore(
        name=RETRY_AUTOMATION,
        trigger=EventTrigger.model_validate(
            {
                "match": {"prefect.resource.id": "prefect.flow-run.*", "prefect.run-count": tries},
                "match_related": {"prefect.resource.role": "work-pool", "prefect.resource.name": POOL},
                "after": ["prefect.flow-run.Running"],
                "expect": ["prefect.flow-run.Crashed"],
                "for_each": ["prefect.resource.id", "prefect.run-count"],
                "posture": Posture.Reactive,
                "within": LONGEST_RUN,
            }
        ),
        actions=[ChangeFlowRunState(state=StateType.SCHEDULED, name="AwaitingRetry", force=False, message=message)],
    )
    _save_automation(client, automation)


def _save_automation(client: SyncPrefectClient, automation: AutomationCore, switch_on: bool = False) -> None:
    """Create or update an automation. One that the user has switched off stays off, unless `switch_on` is set."""
    if found := client.read_automations_by_name(automation.name):
        enabled = switch_on or found[0].enabled
        client.update_automation(found[0].id, automation.model_copy(update={"enabled": enabled}))
    else:
        client.create_automation(automation)
