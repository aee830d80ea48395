"""These commands run a flow on a recipe, in this process."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from flows.cli import signals, terminal
from tpu_engine.errors import BadInput
from tpu_engine.imports import without_garbage_collection


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    set: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=False, show_default=False)] = ()
    """Override a recipe key, as in --set train.steps=100. May be repeated."""
    json: Annotated[bool, Parameter(negative=(), show_default=False)] = False
    """Print one JSON object on stdout, and everything else on stderr."""
    progress: Literal["auto", "bar", "json"] = "auto"
    """Bars, or training as JSON lines. auto is bars on a terminal, and otherwise plain lines, or JSON with --json."""

    def progress_style(self) -> str:
        """Choose how to show progress. A program that reads --json's output may be reading the steps too."""
        return "json" if self.progress == "auto" and self.json and not sys.stderr.isatty() else self.progress


RecipeName = Annotated[str, Parameter(help="A YAML file, a gs:// URI, or a bundled name such as quickstart.")]
DEFAULTS = Options()
FRACTION = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def _command(name: str, flow: str, summary: str) -> Callable[..., None]:
    def command(recipe: RecipeName, /, *, options: Options = DEFAULTS) -> None:
        launch(flow, [recipe], options)

    command.__name__ = name
    command.__doc__ = summary
    return command


def align(sft: RecipeName, dpo: RecipeName, /, *, options: Options = DEFAULTS) -> None:
    """SFT, then DPO from its model."""
    launch("chains:align", [sft, dpo], options)


def rlhf(sft: RecipeName, reward: RecipeName, grpo: RecipeName, /, *, options: Options = DEFAULTS) -> None:
    """SFT and a reward model, then GRPO against it."""
    launch("chains:rlhf", [sft, reward, grpo], options)


def sweep(
    recipe: RecipeName,
    /,
    *,
    vary: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=False)],
    by: str | None = None,
    options: Options = DEFAULTS,
) -> None:
    """Train every combination of some settings on one slice, and rank them. Only the best faces the gate.

    Args:
        vary: A key and its values, as in --vary train.learning_rate=1e-5,1e-4. May be repeated.
        by: The held-out score to rank by; by default evaluate.best_by, or the method's main score.
    """
    values = dict(map(_varied, vary))
    if len(values) < len(vary):
        raise BadInput("--vary names a key twice; give all its values at once, as in KEY=a,b,c")
    launch("sweep:sweep", [recipe], options, vary=values, by=by)


def _varied(assignment: str) -> tuple[str, list[Any]]:
    from tpu_engine.recipe.strict_yaml import parse_yaml

    key, equals, listed = assignment.partition("=")
    if not (key and equals):
        raise BadInput(f"--vary {assignment}: write key=a,b,c, as in --vary train.learning_rate=1e-5,1e-4")
    values = parse_yaml(f"[{listed}]", f"--vary {key}")
    # A recipe's parser leaves fractions as text, for the schema to read. In the result they should be numbers.
    parsed = [float(value) if isinstance(value, str) and FRACTION.fullmatch(value) else value for value in values]
    return key.strip(), parsed


def plan(
    recipe: RecipeName,
    /,
    *,
    tpu: str | None = None,
    gpu: str | None = None,
    full_rows: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    hlo: str | None = None,
    options: Options = DEFAULTS,
) -> None:
    """Compile a run's programs for a TPU slice or for GPUs, without having them, and say whether they fit.

    Args:
        tpu: Such as v5e-16; by default the recipe's compute.tpu.type. With neither, the generations are compared.
        gpu: h100, h100x2, h100x4 or h100x8, in place of a slice. It needs the gpu-compiler extra.
        full_rows: Do not read the data, and take every row to be as long as it may be.
        hlo: A folder for PROGRAM.hlo, the compiler's optimized text, and PROGRAM.mlir, as lowered for a TPU.
    """
    launch("stages:plan_flow", [recipe], options, tpu=tpu, gpu=gpu, full_rows=full_rows, hlo=hlo)


def export(recipe: RecipeName, /, *, step: int | None = None, options: Options = DEFAULTS) -> None:
    """Export and verify the model that the recipe trained.

    Args:
        step: Export the checkpoint of this step into the run's steps/ folder, also while the run is training.
    """
    launch("stages:export_flow", [recipe], options, step=step)


def retrain(
    recipe: RecipeName,
    /,
    *,
    cron: str | None = None,
    timezone: str = "UTC",
    start: Literal["base", "champion"] = "base",
    options: Options = DEFAULTS,
) -> None:
    """Train, gate and publish if the data or the recipe has changed: now, or on a schedule.

    Args:
        cron: Register the deployment retrain/NAME with this schedule, such as "0 3 * * *", and run nothing now.
        timezone: Of the schedule, such as Europe/Paris.
        start: Train from the recipe's model, or from the champion once there is one.
    """
    if cron is None:
        return launch("retrain:retrain", [recipe], options, start=start)
    from flows.register import schedule
    from tpu_engine.recipe import load_recipe
    from tpu_engine.storage import store

    with terminal.reporting(options.json) as report:
        overrides = dict(map(override, options.set))
        name = load_recipe(recipe, overrides).name
        found = store.absolute(recipe) if store.exists(recipe) else recipe  # A worker starts in another folder.
        deployment = "default-recipe" if name == "default" else re.sub(r"[/%&><]", "-", name)
        done = schedule(deployment, cron, timezone, {"recipe": found, "overrides": overrides, "start": start})
        message = f"Scheduled {done['deployment']}. It needs: prefect worker start --pool {done['pool']}"
        report(done | {"message": message})


COMMANDS: tuple[Callable[..., None], ...] = (
    _command("run", "finetune:finetune", "Convert, prepare, train, export, evaluate and publish."),
    sweep,
    align,
    rlhf,
    retrain,
    plan,
    _command("bench", "stages:bench_flow", "Time the training step on the recipe's workers, with random weights."),
    _command("data", "stages:prepare_flow", "Audit the data and show what would be trained, after any `generate`."),
    _command("convert", "stages:convert_flow", "Convert the model to Orbax."),
    _command("train", "stages:train_flow", "Train, without evaluating or exporting."),
    _command("eval", "stages:evaluate_flow", "Evaluate model.source on data.eval."),
    export,
    _command("publish", "stages:publish_flow", "Publish the model that the recipe exported."),
)


def launch(flow: str, recipes: list[str], options: Options, **more: Any) -> None:
    with terminal.reporting(options.json) as report:
        report(run_flow(flow, recipes, dict(map(override, options.set)), options.progress_style(), **more))


def run_flow(
    flow: str, recipes: list[str], overrides: dict[str, Any], progress: str, show_every: int = 1, **more: Any
) -> dict[str, Any]:
    from tpu_engine.recipe import load_recipe

    load_recipe(recipes[0], overrides)  # A typo is reported before Prefect starts.
    return call_flow(flow, [*recipes, overrides], progress, show_every, **more)


def call_flow(flow: str, arguments: list[Any], progress: str, show_every: int = 1, /, **more: Any) -> dict[str, Any]:
    # With no server configured, Prefect starts its own, which can be slow the first time.
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_ENABLED", "true")
    os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "180")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found" is as it should be.
    module, _, name = flow.partition(":")
    with without_garbage_collection():
        function = getattr(importlib.import_module(f"flows.{module}"), name)
    with signals.stoppable(), terminal.following(progress, show_every):
        try:
            return function(*arguments, **more)
        except BadInput as error:
            error.args = (_with_options(error.args[0]), *error.args[1:])
            raise


def _with_options(message: str) -> str:
    """Call a flow's parameters by the names of their options. The flows word them for Prefect's form."""
    return re.sub(r"the `(\w+)` parameter", lambda found: "--" + found[1].replace("_", "-"), message)


def override(assignment: str) -> tuple[str, Any]:
    from tpu_engine.recipe.strict_yaml import parse_yaml

    key, equals, value = assignment.partition("=")
    if not (key and equals):
        raise BadInput(f"--set {assignment}: write key=value, as in --set train.steps=100")
    is_text = not value.startswith(("[", "{", '"', "'")) and any(mark in value for mark in " #*&!|>%@`")
    return key.strip(), value if is_text else parse_yaml(value, f"--set {key}")
