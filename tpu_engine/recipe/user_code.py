"""How a recipe names a user's own code, as FILE.py:NAME, and what a stored run remembers of that code."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ValidationInfo

from tpu_engine.recipe.section import anchored


def is_users(name: str) -> bool:
    """Tell FILE.py:NAME from the name of something built in."""
    return ":" in name


def short_name(name: str) -> str:
    """Return the NAME of FILE.py:NAME. A built-in's name stays as it is."""
    return name.rpartition(":")[2]


def _name_in_file(text: str, info: ValidationInfo, remedy: str = "write FILE.py:FUNCTION") -> str:
    path, _, name = text.rpartition(":")
    if not (path.endswith(".py") and name.isidentifier()):
        raise ValueError(remedy)
    return f"{anchored(path, info)}:{name}"


Function = Annotated[str, AfterValidator(_name_in_file)]
"""A function of the user's is written as `rewards.py:brevity`. After validation its path is absolute."""


def built_in_or_users(plural: str, names: Collection[str], spelling: str) -> AfterValidator:
    """Make the validator of a key that takes one of these names, or something in a user's file."""
    remedy = f"the {plural} are {', '.join(names)}, and your own as {spelling}"

    def validate(text: str, info: ValidationInfo) -> str:
        return text if text in names else _name_in_file(text, info, remedy)

    return AfterValidator(validate)


def for_editors(names: Collection[str]) -> dict[str, Any]:
    """Return the JSON Schema of what `built_in_or_users` accepts."""
    return {"anyOf": [{"enum": list(names)}, {"pattern": r"\.py:\w+$"}]}


class MethodSummary(BaseModel):
    """These answers of a user's `Method` are enough to list, report, promote and prompt its run."""

    example_type: str
    answers: int
    scores: list[tuple[str, bool]]
    other_models: list[dict[str, Any]]
    graders: list[str]
    trains_classifier: bool
    export_checks_own_loss: bool


class CodeSummary(BaseModel):
    """A run keeps this of the user's method and optimizer, so that opening it needs no file and runs no code."""

    digests: dict[str, str]
    """Under `method` and `train.optimizer`, each digest stands for all the code that the key names."""
    method: MethodSummary | None = None
