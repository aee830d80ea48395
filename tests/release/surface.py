"""What users can depend on, as flat tables. A later release may add entries, but not change or remove one."""

import inspect
import pkgutil
import typing
from importlib import resources

import yaml
from pydantic import BaseModel

from flows.cli import app
from tpu_engine.recipe import Recipe
from tpu_engine.serving.api import make_api

REQUIRED = "(required)"
OPTIONAL = "(optional)"
STAGES = ("convert", "prepare", "plan", "train", "evaluate", "export", "publish")
# The Python API of docs/commands.md.
FUNCTIONS = [
    "flows.finetune.finetune",
    *(f"flows.stages.{stage}_flow" for stage in STAGES),
    "flows.chains.align",
    "flows.chains.rlhf",
    "flows.retrain.retrain",
    "tpu_engine.recipe.load_recipe",
    "tpu_engine.inference.load",
]
ERRORS = [f"tpu_engine.errors.{name}" for name in ("PodtuneError", "BadInput", "Rejected", "Stopped")]


def recipe_keys(section=Recipe, prefix=""):
    """Every key at every depth, and whether it must be given. Defaults are free to change."""
    table = {}
    for name, field in section.model_fields.items():
        table[prefix + name] = REQUIRED if field.is_required() else OPTIONAL
        for inner in _sections(field.annotation):
            table |= recipe_keys(inner, f"{prefix}{name}.")
    return table


def _sections(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in _sections(argument)]


def python_names():
    table = {}
    for name in FUNCTIONS:
        table |= _signature(name, pkgutil.resolve_name(name))
    loaded = typing.get_type_hints(pkgutil.resolve_name("tpu_engine.inference.load"))["return"]
    table |= _signature("tpu_engine.inference.load().generate", loaded.generate)
    base = pkgutil.resolve_name(ERRORS[0])
    for name in ERRORS:
        error = pkgutil.resolve_name(name)
        table[name] = f"exit code {error.exit_code}, a PodtuneError: {issubclass(error, base)}"
    return table


def _signature(name, function):
    """The required parameters are an entry of their own, because a new one breaks callers."""
    parameters = inspect.signature(getattr(function, "fn", function)).parameters.values()
    table = {name: [parameter.name for parameter in parameters if parameter.default is parameter.empty]}
    for position, parameter in enumerate(parameters):
        place = parameter.kind.description
        if parameter.kind is not parameter.KEYWORD_ONLY:
            place += f" {position}"
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        table[f"{name}({parameter.name})"] = f"{place}: {default}"
    return table


def commands(command=app, words="podtune"):
    """Every command with its required arguments, and every spelling of a flag with its default."""
    table = {}
    if command.default_command:
        arguments = command.assemble_argument_collection()
        leaves = [argument for argument in arguments if argument.parse and not argument.children]
        table[words] = [argument.name for argument in leaves if argument.required]
        for argument in leaves:
            default = REQUIRED if argument.required else repr(argument.field_info.default)
            names = [f"argument {argument.index}"] if argument.is_positional_only() else argument.names
            table |= {f"{words} {name}": default for name in names}
    for name in command:
        if not name.startswith("-"):
            table |= commands(command[name], f"{words} {name}")
    return table


def deployments():
    """Every deployment by its name in Prefect, with its parameters."""
    table = {}
    for deployment in yaml.safe_load((resources.files("deployments") / "prefect.yaml").read_text())["deployments"]:
        flow = pkgutil.resolve_name(deployment["entrypoint"])
        table |= _signature(f"{flow.name}/{deployment['name']}", flow)
    return table


def routes():
    """Every route of the server's API with its required fields, and every field of a request with its default."""
    api = make_api(None, None, "model").openapi()
    table = {}
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            body = {}
            if "requestBody" in operation:
                reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
                body = api["components"]["schemas"][reference.rpartition("/")[2]]
            route = f"{method.upper()} {path}"
            table[route] = body.get("required", [])
            table |= {f"{route} {name}": field.get("default") for name, field in body.get("properties", {}).items()}
    return table


TABLES = {table.__name__: table for table in (recipe_keys, python_names, commands, deployments, routes)}


def without_defaults(table):
    """The table with the value of each optional flag and parameter left out. Defaults are free to change."""

    def shape(name, value):
        if not isinstance(value, str) or REQUIRED in value:
            return value
        if name.endswith(")"):
            return value.partition(": ")[0]
        return OPTIONAL if name.startswith("podtune ") else value

    return {name: shape(name, value) for name, value in table.items()}


def json_keys(value, prefix=""):
    """The dotted keys of a JSON value at every depth. The items of a list count as one."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, prefix)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in (prefix + name, *json_keys(item, f"{prefix}{name}."))}
    return set()
