"""A user's own method, which the recipe names as FILE.py:NAME.

The orchestrator runs the file to get its `Method`, as it imports a built-in's `method.py`, so the file may import JAX
only in the function that makes the objective. A stored run is opened from a summary, and never runs the file.
"""

import contextlib
import functools
import importlib.abc
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any, NoReturn

from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.methods.method import Method, OtherModel, Score
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.defaults import UsualRate
from tpu_engine.recipe.schema import METHODS
from tpu_engine.recipe.user_code import MethodSummary
from tpu_engine.storage.user_modules import call_user_code, load_named, read_code


def user_method(recipe: Recipe) -> Method:
    """Return the method from the recipe's pinned code, or from a stored run's summary, or else from its file."""
    if not recipe.code and recipe.code_summary and recipe.code_summary.method:
        return _from_summary(recipe.method, recipe.code_summary.method)
    with _blaming_the_key():
        code = recipe.code or read_code([recipe.method], "Method")
        method = _load(recipe.method, tuple(code.items()))
        scores = call_user_code(recipe.method, lambda: method.scores(recipe))
        if not (isinstance(scores, list) and scores and all(isinstance(score, Score) for score in scores)):
            raise BadInput(f"the scores of {recipe.method} must be a list of at least one Score")
    return method


def summarise(method: Method, recipe: Recipe) -> MethodSummary:
    return MethodSummary(
        example_type=method.example_type.name,
        answers=method.example_type.answers,
        scores=list(method.scores(recipe)),
        other_models=[other._asdict() for other in method.other_models(recipe)],
        graders=method.graders(recipe),
        trains_classifier=method.trains_classifier,
        export_checks_own_loss=method.export_checks_own_loss,
    )


def _from_summary(name: str, summary: MethodSummary) -> Method:
    def needs_the_file(*arguments: Any) -> NoReturn:
        raise BadInput(f"method: a stored run does not hold the code of {name}; run its recipe.yaml")

    return Method(
        example_type=ExampleType(summary.example_type, summary.answers, needs_the_file),
        objective=needs_the_file,
        scores=lambda recipe: [Score(*score) for score in summary.scores],
        other_models=lambda recipe: [OtherModel(**other) for other in summary.other_models],
        graders=lambda recipe: summary.graders,
        trains_classifier=summary.trains_classifier,
        export_checks_own_loss=summary.export_checks_own_loss,
    )


@functools.lru_cache(maxsize=16)
def _load(name: str, code: tuple[tuple[str, str], ...]) -> Method:
    with _without_jax():
        method = load_named(name, dict(code))
    if not isinstance(method, Method):
        raise BadInput(f"{name} is of type {type(method).__name__}, and must be a tpu_engine.methods.method.Method")
    _check_fields(name, method)
    return replace(method, objective=_once_for_each_recipe(name, method.objective))


def _check_fields(name: str, method: Method) -> None:
    hooks = ["objective", "scores", *(field.name for field in fields(Method) if callable(field.default))]
    for hook in hooks:
        if not callable(getattr(method, hook)):
            raise BadInput(f"`{hook}` of {name} must be a function, such as `lambda recipe: ...`")
    for key, kind in (("example_type", ExampleType), ("learning_rate", UsualRate)):
        if not isinstance(getattr(method, key), kind):
            raise BadInput(f"`{key}` of {name} must be of type {kind.__module__}.{kind.__name__}")
    sections = [section for section in METHODS if section in Recipe.model_fields]
    if method.section not in (None, *sections):
        raise BadInput(f"`section` of {name} must be None or one of {', '.join(sections)}")


def _once_for_each_recipe(name: str, make: Callable[[Recipe], object]) -> Callable[[Recipe], object]:
    """A user's function defines its class anew at each call, and each such objective would be compiled again."""
    made: dict[str, object] = {}

    def objective(recipe: Recipe) -> object:
        key = recipe.model_dump_json()
        if key not in made:
            with _blaming_the_key():
                made[key] = call_user_code(name, lambda: make(recipe))
        return made[key]

    return objective


@contextlib.contextmanager
def _blaming_the_key() -> Iterator[None]:
    try:
        yield
    except PodtuneError as error:
        raise BadInput(f"method: {error}") from error.__cause__


class _JaxRefusal(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> None:
        if fullname == "jax":
            raise ImportError("only jobs load JAX; move this import into the function that is given as `objective`")


@contextlib.contextmanager
def _without_jax() -> Iterator[None]:
    """During the block, a process that has not loaded JAX cannot load it."""
    refusal = _JaxRefusal()
    sys.meta_path.insert(0, refusal)
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
