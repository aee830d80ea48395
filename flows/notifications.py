"""An automation sends the end of each deployed run through a notification block.

The server sends it, so it also comes for a flow that was killed.
"""

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import BlockDocument
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from flows.endings import SKIPPED
from tpu_engine.errors import BadInput

NOTIFY_AUTOMATION = "podtune: notify when a run ends"
ENDS = ("Completed", "Failed", "Cancelled", "Crashed")
SUBJECT = "podtune: {{ flow_run.name }}"
# The state comes from the event, since a crashed run may have been scheduled again by now.
BODY = """{{ flow_run.name }}
{{ event.resource['prefect.state-name'] }}: {{ event.resource['prefect.state-message'] }}
{{ flow_run | ui_url }}"""


def notification_block(client: SyncPrefectClient, name: str) -> BlockDocument:
    """Find a block that can notify, by TYPE/NAME or by a name that only one such block has."""
    query = {"block_schemas": {"block_capabilities": {"all_": ["notify"]}}}
    answer = client.request("POST", "/block_documents/filter", json=query)
    blocks = [BlockDocument.model_validate(each) for each in answer.json()]
    found = [block for block in blocks if name in (block.name, _full_name(block))]
    if len(found) > 1:
        raise BadInput(f"--notify {name} names several blocks: give one of {', '.join(map(_full_name, found))}")
    if not found:
        known = ", ".join(map(_full_name, blocks))
        remedy = f"give one of {known}" if known else "create one under Blocks in Prefect's UI, such as a Slack Webhook"
        raise BadInput(f"--notify {name} names no notification block: {remedy}")
    return found[0]


def _full_name(block: BlockDocument) -> str:
    assert block.block_type
    return f"{block.block_type.slug}/{block.name}"


def notifying_automation(block: BlockDocument, pool: str, queue: str) -> AutomationCore:
    """Build the automation for the runs of one queue. A tick of retraining that found nothing to do is no news."""
    related = [
        {"prefect.resource.role": "work-pool", "prefect.resource.name": pool},
        {"prefect.resource.role": "work-queue", "prefect.resource.name": queue},
        {"prefect.resource.role": "deployment"},  # A subflow has none.
    ]
    trigger = {
        "match": {"prefect.resource.id": "prefect.flow-run.*", "prefect.state-message": f"!{SKIPPED}*"},
        "match_related": related,
        "expect": [f"prefect.flow-run.{end}" for end in ENDS],
        "for_each": ["prefect.resource.id"],
        "posture": Posture.Reactive,
    }
    return AutomationCore(
        name=NOTIFY_AUTOMATION,
        trigger=EventTrigger.model_validate(trigger),
        actions=[SendNotification(block_document_id=block.id, subject=SUBJECT, body=BODY)],
    )
