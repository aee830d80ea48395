"""A reward or a metric that the prepared rows cannot serve is refused before hosts are leased."""

import ast
from collections.abc import Iterable

from tpu_engine.data.audit.records import audit_sides
from tpu_engine.data.preparation import Prepared
from tpu_engine.data.rows import PromptNote, Rows
from tpu_engine.errors import BadInput
from tpu_engine.generation.graders.final_answers import reference_number
from tpu_engine.generation.graders.functions import check_references, no_plain_number
from tpu_engine.methods.grader_arguments import check_arguments, graders_by_side
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.user_code import is_users


def check_graders(recipe: Recipe, code: dict[str, str], data: Prepared) -> None:
    """Check the recipe's rewards and metrics against its prepared rows. No code of the user's is run."""
    for side, audit in audit_sides(data.audit).items():
        folder = data.train if side == "train" else data.eval
        names = graders_by_side(recipe)[side]
        if not folder or not (names or (side == "eval" and recipe.evaluate.answers_rows)):
            continue
        check_references(names, audit)
        if audit.get("desirable") != 0 and not Rows(folder).noted():  # Pinning says why bad answers alone will not do.
            raise BadInput(
                f"{recipe.evaluate.answering_key} needs rows with a prompt and an answer, and the evaluation rows are "
                "plain text or have their last answer past data.max_length"
            )
        for name in names:
            if name == "gsm8k":
                check_numbers(Rows(folder).notes(), side)
            elif is_users(name):
                check_arguments(recipe, name, written_arguments(name, code), side, folder)


def written_arguments(function: str, code: dict[str, str]) -> list[str]:
    """Return the required arguments of a function, if its file defines it plainly. The hosts check any other."""
    path, _, name = function.rpartition(":")
    tree = ast.parse(code[path])
    bindings = [node for node in ast.walk(tree) if _binds(node, name)]
    definitions = [node for node in bindings if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    if len(bindings) != 1 or not definitions or definitions[0].decorator_list:
        return []
    arguments = definitions[0].args
    usual = [argument.arg for argument in arguments.args]
    defaults = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    by_name_only = [argument.arg for argument, default in defaults if default is None]
    return usual[: max(len(usual) - len(arguments.defaults), 0)] + by_name_only


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return name in (getattr(node, "name", None), getattr(node, "asname", None))


def check_numbers(notes: Iterable[PromptNote], side: str) -> None:
    references = (note["answer"] or "" for note in notes)
    others = [reference for reference in references if reference_number(reference) is None]
    if others:
        raise BadInput(f"in {len(others):,} {side} row(s), {no_plain_number(others[0])}")
