"""`podtune pod` handles a TPU VM, a pod or a list of hosts as one."""

import json as json_format
import shlex
import sys
from dataclasses import asdict, astuple, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import App, Parameter

from tpu_engine.errors import BadInput, printable

if TYPE_CHECKING:
    from tasks.dispatch.launch.agents import Agent
    from tasks.dispatch.launch.connection import Host
    from tasks.dispatch.targets.protocol import Target
    from tpu_engine.recipe.compute import Compute

app = App(name="pod", help="Create, set up, inspect and command TPU hosts.")
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Words = Annotated[tuple[str, ...], Parameter(negative=(), show_default=False)]
Many = Annotated[Words, Parameter(consume_multiple=True)]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Pod:
    recipe: str | None = None
    """Use this recipe's compute section instead of the configured pod."""
    name: str | None = None
    """Use this TPU, in the same project and zones."""

    def target(self) -> "Target":
        from tasks.dispatch.targets import target_for
        from tpu_engine.recipe import load_recipe
        from tpu_engine.recipe.compute import Compute

        compute = load_recipe(self.recipe).compute if self.recipe else Compute(target="ssh")
        target = target_for(compute)
        if not target.is_remote:
            raise BadInput(f"{self.recipe} has compute.target: {compute.target}, so it has no hosts")
        return target

    def compute(self) -> "Compute":
        from tasks.dispatch.pod import commands

        return commands.named(self.target().compute, self.name)

    def hosts(self, worker: int | None = None) -> tuple["Compute", list["Host"]]:
        from tasks.dispatch.pod import commands

        compute = self.compute()
        hosts = commands.hosts(compute)
        if worker is not None and not 0 <= worker < len(hosts):
            raise BadInput(f"--worker {worker}: the workers are 0 to {len(hosts) - 1}")
        return compute, hosts if worker is None else [hosts[worker]]

    def agents(self, worker: int | None = None, install: bool = False) -> list["Agent"]:
        from tasks.dispatch.launch.bootstrap import set_up
        from tasks.dispatch.launch.connection import on_all
        from tasks.dispatch.launch.libraries import extras_for
        from tpu_engine.recipe import load_recipe

        compute, hosts = self.hosts(worker)
        extras = extras_for(load_recipe(self.recipe)) if self.recipe else ()
        return on_all(hosts, lambda host: set_up(host, compute, install, extras))


CONFIGURED = Pod()


def show(label: str, line: str) -> None:
    sys.stdout.write(f"[{label}] {printable(line)}\n")  # It is one write, because each host has a thread.
    sys.stdout.flush()


@app.command
def configure(
    *,
    hosts: Many = (),
    project: str | None = None,
    zone: Many = (),
    name: str | None = None,
    type: str | None = None,
    capacity: Literal["spot", "on-demand", "reserved"] | None = None,
    set: Words = (),
) -> None:
    """Save which hosts the other commands, and recipes with target ssh and no hosts, use. Alone, show them.

    Args:
        hosts: Names or user@address, as ssh takes them.
        project: The Google Cloud project of a TPU.
        zone: Its zone; `up` falls back on further ones.
        name: Its name.
        type: What `up` creates, or what the listed hosts are, such as v5e-16.
        capacity: What `up` asks for.
        set: Any other key of a recipe's compute section, as in --set ssh.via=iap.
    """
    import yaml

    from flows.cli.recipes import override
    from tasks.dispatch.pod import config

    tpu = {"project": project, "zone": list(zone), "name": name, "type": type, "capacity": capacity}
    given = {"hosts": list(hosts)} | {f"tpu.{key}": value for key, value in tpu.items()}
    settings = {key: value for key, value in given.items() if value}
    saved = config.configure(settings | dict(map(override, set)))
    print(yaml.safe_dump(saved, sort_keys=False) if saved else "No pod is configured.\n", end="")


@app.command
def up(*, target: Pod = CONFIGURED) -> None:
    """Create the slice and wait until it is ready. It stays, and is billed, until `down`."""
    from tasks.dispatch.pod import commands
    from tpu_engine.protocol.events import print_log

    compute = target.compute()
    commands.up(compute, print_log)
    print(f"{commands.slice_of(compute)} is up, with {len(commands.hosts(compute))} host(s).")


@app.command
def down(*, target: Pod = CONFIGURED) -> None:
    """Delete the slice, if podtune created it."""
    from tasks.dispatch.pod import commands

    print("\n".join(f"Deleted {path}" for path in commands.down(target.compute())) or "There is no such slice.")


@app.command
def status(*, target: Pod = CONFIGURED, json: Flag = False) -> None:
    """List podtune's slices in the pod's zones, and what each host is doing."""
    from tasks.dispatch.pod import commands

    compute = target.compute()
    slices = commands.slices(compute)
    hosts = commands.status(compute)
    if json:
        unknown = [row for row in hosts if isinstance(row, commands.UnknownHostSummary)]
        found = {"slices": list(map(asdict, slices)), "hosts": list(map(asdict, hosts))}
        warnings = [f"{row.host} was not reached: {row.problem}" for row in unknown]
        print(json_format.dumps({**found, "warnings": warnings}))
        return
    for label, *facts in [*map(astuple, slices), *map(astuple, hosts)]:
        show(label, "  ".join(filter(None, facts)))
    if not slices and not hosts:
        print("Nothing is up.")


@app.command
def setup(*, target: Pod = CONFIGURED) -> None:
    """Install this machine's podtune and library versions on every host. A run does this by itself."""
    for agent in target.agents(install=True):
        show(agent.host.name, "installed" if agent.installed else "up to date")


@app.command
def run(*command: str, target: Pod = CONFIGURED, worker: int | None = None) -> None:
    """Run a command on every host, and exit with the worst code.

    Args:
        command: One argument is a line of bash, several are a program and its arguments, and none reads a script
            from stdin. Put -- before a command that has options.
        worker: Only on this host, counted from 0.
    """
    from tasks.dispatch.pod import commands

    if not command and sys.stdin.isatty():
        raise BadInput("give a command, or a script on stdin")
    if not command:
        script = sys.stdin.read()
    elif len(command) == 1:
        script = command[0]
    else:
        script = shlex.join(command)
    _, hosts = target.hosts(worker)
    sys.exit(commands.run(hosts, script, show))


@app.command
def logs(*, target: Pod = CONFIGURED, worker: int | None = None, follow: Flag = False) -> None:
    """Print the log of each host's newest job.

    Args:
        worker: Only of this host, counted from 0.
        follow: Go on until the job ends.
    """
    from tasks.dispatch.pod import commands

    commands.logs(target.agents(worker), follow, show)


@app.command
def kill(*, target: Pod = CONFIGURED, now: Flag = False, all: Flag = False) -> None:
    """Stop podtune's job on every host, after it has saved.

    Args:
        now: Do not wait for a checkpoint.
        all: Also kill any other process of yours that holds a TPU.
    """
    from tasks.dispatch.launch.agents import stop_jobs

    agents = target.agents()
    patience = 0 if now else target.compute().max_silence
    for agent, job in zip(agents, stop_jobs(agents, None, patience), strict=True):
        stopped = [job, agent.tpu(evict=True).holders if all else None]
        show(agent.host.name, f"stopped {', '.join(filter(None, stopped))}" if any(stopped) else "nothing was running")


@app.command
def doctor(*, target: Pod = CONFIGURED, store: str | None = None, json: Flag = False) -> None:
    """Check the project or cluster, the store, the tokens, and the hosts that are up. Exits 1 if a run would fail.

    Args:
        store: The folder or gs:// prefix to try from every host; by default, the recipe's.
    """
    from tasks.dispatch.pod.doctor import examine
    from tasks.dispatch.targets import target_for
    from tpu_engine.recipe import load_recipe

    recipe = load_recipe(target.recipe) if target.recipe else None
    location = store or (recipe.store if recipe else None)
    place = target.target()
    findings = place.examine(location)
    if not place.is_replaceable or target.name:
        compute, hosts = target.hosts()
    elif all(finding.ok for finding in findings):  # A run's slice is there only while the run is.
        compute = target.compute()
        hosts = target_for(compute).find()
    else:
        compute, hosts = place.compute, []
    findings += examine(compute, hosts, location, recipe)
    is_well = all(finding.ok for finding in findings)
    if json:
        warnings = [str(finding) for finding in findings if finding.is_warning or not finding.ok]
        print(json_format.dumps({"ok": is_well, "checks": list(map(asdict, findings)), "warnings": warnings}))
    else:
        for finding in findings:
            verdict = "warn" if finding.is_warning else "ok"
            show(finding.where, f"{verdict if finding.ok else 'FAILED':6} {finding.check}: {finding.detail}")
    sys.exit(0 if is_well else 1)
