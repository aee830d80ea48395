"""`podtune deploy` registers podtune's flows with a Prefect server."""

from typing import Annotated

from cyclopts import Parameter, validators

from flows.cli import terminal


def deploy(
    *,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    notify: str | None = None,
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
) -> None:
    """Register the work pool, the deployments and the crashed-run automations with the current Prefect server.

    Args:
        limit: How many runs may go at once: 4 at first, and after that what was last set.
        notify: A notification block, as TYPE/NAME or NAME, through which to send the end of each run from now on.
        json: Print one JSON object.
    """
    from flows.register import register

    with terminal.reporting(json) as report:
        done = register(limit, notify)
        report({**done, "message": NEXT.format(**done)})


NEXT = """Registered with {server}; {limits[runs]} runs may go at once. Next:
  prefect worker start --pool {pool}
  prefect deployment run finetune/default -p recipe=quickstart --watch"""
