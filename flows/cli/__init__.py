"""The `podtune` command. Heavy libraries are imported inside the commands, which keeps `--help` quick."""

import sys

from cyclopts import App, CycloptsError

from flows.cli import deploy, easydel, methods, pod, recipes, runs, serve
from tpu_engine.errors import HostFailure, PodtuneError

app = App(name="podtune", help="Fine-tune open language models on TPUs: one recipe, one Prefect flow.")
for order, command in enumerate((recipes.COMMANDS[0], *methods.COMMANDS, *recipes.COMMANDS[1:])):
    app.command(name=command.__name__, sort_key=order)(command)
app.command(deploy.deploy)
app.command(serve.serve)
app.command(runs.app)
app.command(pod.app)


def main() -> None:
    try:
        app(easydel.with_switches_joined(sys.argv[1:]), exit_on_error=False)
    except CycloptsError:  # It has printed the cause.
        sys.exit(2)
    except (PodtuneError, HostFailure) as error:
        print(f"podtune: {error}" if error.exit_code > 2 else f"podtune: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
