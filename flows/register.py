"""Registering podtune with a Prefect server. Every step makes or updates, so it is safe to repeat."""

import contextlib
import datetime
import subprocess
import sys
from importlib import resources
from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from tpu_engine.errors import BadInput, PodtuneError

POOL = "podtune"
AUTOMATION = "podtune: mark runs without a heartbeat as crashed"
DEFAULT_LIMITS = {"runs": 4, "upkeep": 2}
SILENT_SECONDS = 300  # Five of the heartbeats that prefect.yaml asks for.
SILENT = "Its heartbeats stopped. Retry resumes it."


def register(limit: int | None = None) -> dict[str, object]:
    """`limit` is how many runs may go at once; None keeps what the server has."""
    if not (url := get_current_settings().api.url):
        raise BadInput("no Prefect server is set: start one (`make server` does), and export PREFECT_API_URL")
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise BadInput(f"the Prefect server at {url} (PREFECT_API_URL) does not answer: {error}")
        template = ProcessWorker.get_default_base_job_template()
        with contextlib.suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
        if (kind := client.read_work_pool(POOL).type) != "process":
            raise BadInput(f"the work pool {POOL} exists with type {kind}, and podtune needs a process pool")
        _deploy_all()
        limits = {queue: _limit(client, queue, limit if queue == "runs" else None) for queue in DEFAULT_LIMITS}
        watch_heartbeats(client, SILENT_SECONDS)
    return {"status": "completed", "server": url, "pool": POOL, "limits": limits, "automation": AUTOMATION}


def schedule(name: str, cron: str, timezone: str, parameters: dict[str, Any]) -> dict[str, object]:
    """A copy of `retrain/default` under `name`, with these parameters and this one schedule."""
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
        client.create_deployment(name=name, schedules=[when], parameters=parameters, **copied)
    return done | {"deployment": f"retrain/{name}", "cron": cron}


def _deploy_all() -> None:
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"]
    folder = str(resources.files("deployments"))
    # From that folder, because Prefect imports from the working folder first, and the user's may hold a tasks.py.
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise PodtuneError(f"`prefect deploy --all` failed:\n{done.stdout}")


def _limit(client: SyncPrefectClient, queue: str, wanted: int | None) -> int:
    """A queue's limit counts live runs. A deployment's own limit holds leases, which leak over a server restart."""
    path: Any = f"/work_pools/{POOL}/queues/{queue}"
    limit = wanted or client.request("GET", path).json()["concurrency_limit"] or DEFAULT_LIMITS[queue]
    client.request("PATCH", path, json={"concurrency_limit": limit})
    return limit


def watch_heartbeats(client: SyncPrefectClient, seconds: float) -> None:
    """When a worker's machine dies no hook fires, and its runs would hold their places in the queue for ever."""
    ends = ("heartbeat", "Completed", "Failed", "Cancelled", "Crashed")
    automation = AutomationCore(
        name=AUTOMATION,
        trigger=EventTrigger.model_validate(
            {
                "match": {"prefect.resource.id": "prefect.flow-run.*"},
                "match_related": {"prefect.resource.id": "prefect.tag.podtune"},
                "after": ["prefect.flow-run.heartbeat"],
                "expect": [f"prefect.flow-run.{end}" for end in ends],
                "for_each": ["prefect.resource.id"],
                "posture": Posture.Proactive,
                "within": datetime.timedelta(seconds=seconds),
            }
        ),
        actions=[ChangeFlowRunState(state=StateType.CRASHED, name=None, force=False, message=SILENT)],
    )
    if found := client.read_automations_by_name(AUTOMATION):
        client.update_automation(found[0].id, automation)
    else:
        client.create_automation(automation)
