"""This is the `podtune` command. Heavy libraries are imported inside the commands, which keeps `--help` quick."""

import sys
from importlib import metadata
from typing import Literal

from cyclopts import App, CycloptsError

from flows.cli import deploy, easydel, first_recipe, generate, methods, pod, recipes, runs, serve, signals, terminal
from tasks.reporting.causes import known_cause
from tpu_engine.errors import PodtuneError

app = App(
    name="podtune",
    version=lambda: metadata.version("podtune"),
    help="Fine-tune open language models on TPUs: one recipe, one Prefect flow.",
)
for order, command in enumerate((first_recipe.init, recipes.COMMANDS[0], *methods.COMMANDS, *recipes.COMMANDS[1:])):
    app.command(name=command.__name__, sort_key=order)(command)
app.command(deploy.deploy)
app.command(serve.serve)
app.command(generate.generate)
app.command(first_recipe.recipes)
app.command(first_recipe.schema)
app.command(runs.app)
app.command(pod.app)


@app.command
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes podtune's commands and options, as for: source <(podtune completion bash)"""
    print(app.generate_completion(prog_name="podtune", shell=shell))


@signals.exiting_promptly()
def main() -> None:
    try:
        with terminal.showing_warnings():
            app(easydel.with_switches_joined(sys.argv[1:]), exit_on_error=False)
    except CycloptsError:  # It has printed the cause.
        sys.exit(2)
    except Exception as error:
        cause = known_cause(error)
        if cause is None:
            raise
        code = error.exit_code if isinstance(error, PodtuneError) else 1
        prefix = "podtune" if code > 2 else "podtune: error"
        print(f"{prefix}: {cause}", file=sys.stderr)
        sys.exit(code)
