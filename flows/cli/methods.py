"""`podtune sft` and its kin are `run` with the method set. They take a recipe, EasyDeL's flags, or both."""

from collections.abc import Callable
from typing import Annotated

from cyclopts import Parameter

from flows.cli import easydel, terminal
from flows.cli.recipes import DEFAULTS, Options, override, run_flow

NO_FLAGS = easydel.Flags()


def _command(name: str, method: str, summary: str) -> Callable[..., None]:
    def command(
        recipe: Annotated[str | None, Parameter(help="Without one, the flags make the recipe.")] = None,
        /,
        *,
        print_recipe: Annotated[
            bool, Parameter(negative=(), show_default=False, help="Print the recipe, and run nothing.")
        ] = False,
        options: Options = DEFAULTS,
        flags: easydel.Flags = NO_FLAGS,
    ) -> None:
        import yaml

        from tpu_engine.recipe.reader import load_recipe, make_recipe, read_values
        from tpu_engine.storage import store

        with terminal.reporting(options.json) as report:
            changes = easydel.overrides(method, flags, read_values(recipe)[0] if recipe else None)
            changes |= dict(map(override, options.set)) | {"method": method}
            if recipe:
                settings = load_recipe(recipe, changes)
            else:
                settings = make_recipe(easydel.starting_values(name, method, flags), changes, f"podtune {name}")
            values = settings.model_dump(mode="json", exclude_unset=True) | {"store": settings.store}
            text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
            if print_recipe and options.json:
                return report(values, with_warnings=False)  # What it prints must load as a recipe.
            if print_recipe:
                return report({"message": text.rstrip()})
            if not recipe:  # A flow takes a file.
                recipe = str(store.cache_dir("recipes") / f"{store.digest(text)}.yaml")
                changes = {}
                store.write_bytes(recipe, text.encode())
            progress = {None: options.progress_style(), "json": "json"}.get(flags.progress_bar_type, "bar")
            report(run_flow("finetune:finetune", [recipe], changes, progress, flags.log_steps or 1))

    command.__name__ = name
    command.__doc__ = summary
    return command


COMMANDS = (
    *(
        _command(method, method, f"The same as run, with method: {method}. It also takes EasyDeL's flags.")
        for method in ("sft", "dpo", "orpo", "reward", "grpo")
    ),
    _command("gsm8k_grpo", "grpo", "The same as grpo, on openai/gsm8k unless other data is named."),
)
