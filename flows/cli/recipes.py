"""The commands that run a flow on a recipe, here."""

import importlib
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from flows.cli import signals, terminal
from tpu_engine.errors import BadInput


@Parameter(name="*")
@dataclass(frozen=True)
class Options:
    recipe: str
    """A YAML file, a gs:// URI, or a bundled name such as quickstart."""
    set: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=False, show_default=False)] = ()
    """Override a recipe key, as in --set train.steps=100. May be repeated."""
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False
    """Print one JSON object on stdout, and everything else on stderr."""
    progress: Literal["auto", "bar", "json"] = "auto"
    """Show training as a bar or as JSON lines; auto draws a bar on a terminal."""


def run(options: Options) -> None:
    """Convert, prepare, train, evaluate, export and publish."""
    start("finetune:finetune", options)


def sft(options: Options) -> None:
    """The same as run, with method: sft."""
    start("finetune:finetune", options, method="sft")


def data(options: Options) -> None:
    """Audit the data and show what would be trained, without loading weights."""
    start("stages:prepare_flow", options)


def convert(options: Options) -> None:
    """Convert the model to Orbax."""
    start("stages:convert_flow", options)


def train(options: Options) -> None:
    """Train, without evaluating or exporting."""
    start("stages:train_flow", options)


def eval_(options: Options) -> None:
    """Evaluate model.source on data.eval."""
    start("stages:evaluate_flow", options)


def export(options: Options) -> None:
    """Export and verify the model that the recipe trained."""
    start("stages:export_flow", options)


def publish(options: Options) -> None:
    """Publish the model that the recipe exported."""
    start("stages:publish_flow", options)


COMMANDS = (run, sft, data, convert, train, eval_, export, publish)


def start(flow: str, options: Options, **fixed: Any) -> None:
    with terminal.reporting(options.json) as report:
        from tpu_engine.recipe import load_recipe

        overrides = dict(map(override, options.set)) | fixed
        load_recipe(options.recipe, overrides)  # A typo is reported before Prefect starts.
        # With no server configured, Prefect starts its own, which can be slow the first time.
        os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
        os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
        os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found" is as it should be.
        module, _, name = flow.partition(":")
        function = getattr(importlib.import_module(f"flows.{module}"), name)
        with signals.stoppable(), terminal.following(options.progress):
            result = function(options.recipe, overrides)
        report(result)


def override(assignment: str) -> tuple[str, Any]:
    from tpu_engine.recipe.loading import parse_yaml

    key, equals, value = assignment.partition("=")
    if not (key and equals):
        raise BadInput(f"--set {assignment}: write key=value, as in --set train.steps=100")
    is_text = not value.startswith(("[", "{", '"', "'")) and any(mark in value for mark in " #*&!|>%@`")
    return key.strip(), value if is_text else parse_yaml(value, f"--set {key}")
