"""These functions, the built-in ones and the user's, give each completion a number. Nothing here loads JAX."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tpu_engine.data.audit.records import SideAudit
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.images.patches import patches_of
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.generation.graders.final_answers import final_expression, final_number, marked_answer, reference_number
from tpu_engine.recipe.user_code import is_users
from tpu_engine.storage.user_modules import call_user_code, load_named

TAG = r"(?:(?!</?(?:think|answer)>).)*"


def gsm8k(completions: list[str], answers: list[str | None]) -> list[float]:
    """Give 1 where the completion's final number is the answer's."""
    wanted = [reference_number(answer or "") for answer in answers]
    if None in wanted:
        raise ValueError(no_plain_number(answers[wanted.index(None)] or ""))
    return [float(final_number(text) == number) for text, number in zip(completions, wanted, strict=True)]


def no_plain_number(reference: str) -> str:
    answer = marked_answer(reference) or reference
    return f"the reference is no plain number, which is all that gsm8k compares: {answer[-200:]!r}; use `math` instead"


def math(completions: list[str], answers: list[str | None]) -> list[float]:
    """Give 1 where the completion's final answer is mathematically the same as the row's."""
    from math_verify import verify

    wanted = {answer: final_expression(answer or "") for answer in set(answers)}
    pairs = zip(completions, answers, strict=True)
    return [float(verify(wanted[answer], final_expression(text))) for text, answer in pairs]


def xml_format(full_completions: list[str]) -> list[float]:
    """Give 1 for exactly <think>...</think> and then <answer>...</answer>."""
    form = rf"\s*<think>{TAG}</think>\s*<answer>{TAG}</answer>\s*"
    return [float(bool(re.fullmatch(form, text, re.DOTALL))) for text in full_completions]


def xml_tags(full_completions: list[str]) -> list[float]:
    """Give 1 for each of the four tags that is there exactly once, as partial credit on the way to `xml_format`."""
    tags = ("<think>", "</think>", "<answer>", "</answer>")
    return [float(sum(text.count(tag) == 1 for tag in tags)) for text in full_completions]


def exact_match(completions: list[str], answers: list[str | None]) -> list[float]:
    return [float(text.strip() == (answer or "").strip()) for text, answer in zip(completions, answers, strict=True)]


BUILT_IN: dict[str, Callable[..., Any]] = {f.__name__: f for f in (exact_match, gsm8k, math, xml_format, xml_tags)}
NEED_REFERENCES = ("exact_match", "gsm8k", "math", "bleu", "chrf")
# A function can take these besides columns, and a reward the second ones too.
ARGUMENTS = ("completions", "full_completions", "prompts", "answers", "answer")
REWARD_ARGUMENTS = ("completion_ids", "environments", "trainer_state", "log_metric", "log_extra")
REFERENCE_REMEDY = "give each row an `answer`, or name its column in the source's `columns: {completion: COLUMN}`"


def check_references(names: list[str], side: SideAudit) -> None:
    """Refuse prompts without a reference, if one of these graders or metrics compares with it."""
    needing = [name for name in names if name in NEED_REFERENCES]
    if needing and side.get("unreferenced"):
        first = side["unreferenced_rows"][0]
        raise BadInput(
            f"{needing[0]} compares with a reference answer, and {side['unreferenced']:,} of {side['rows_used']:,} "
            f"rows have none, first at {first['file']}, line {first['line']}; {REFERENCE_REMEDY}"
        )


def find(name: str, code: dict[str, str]) -> Callable[..., Any]:
    """Return the function that a built-in's name or FILE.py:FUNCTION stands for. This runs the user's file."""
    return load_named(name, code) if is_users(name) else BUILT_IN[name]


def required_arguments(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty]


class Grader(NamedTuple):
    name: str
    function: Callable[..., Any]

    def arguments(self, notes: list[PromptNote], replies: list[Reply], more: dict[str, Any]) -> dict[str, Any]:
        """Return those arguments that the function takes. `more` adds to the usual ones, or replaces them."""
        if self.name in NEED_REFERENCES and any(note["answer"] is None for note in notes):
            raise BadInput(f"{self.name} compares with a reference answer, and a row has none; {REFERENCE_REMEDY}")
        # These few rows may all lack a column that others have.
        given: dict[str, Any] = {name: [None] * len(notes) for name in required_arguments(self.function)}
        given["answer"] = [note["answer"] for note in notes]
        for column in {column for note in notes for column in note["columns"]}:
            given[column] = [note["columns"].get(column) for note in notes]
        if "images" in required_arguments(self.function) and not any("images" in note["columns"] for note in notes):
            given["images"] = [[] for _ in notes]
        given["prompts"] = [note["prompt"] for note in notes]
        given["answers"] = [note["answer"] for note in notes]
        given["completions"] = [reply.completion if is_users(self.name) else reply.content for reply in replies]
        given["full_completions"] = [reply.full_text for reply in replies]
        given |= more
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in given.items() if takes_all or name in parameters}


def load(name: str, code: dict[str, str]) -> Callable[..., list[float]]:
    """Turn a metric's name or FILE.py:FUNCTION into a function of the rows' notes, the replies and any prompts' ids."""
    grader = Grader(name, find(name, code))

    def grade(notes: list[PromptNote], replies: list[Reply], prompts: Sequence[list[int]] = ()) -> list[float]:
        images = [[image.picture for image in patches_of(prompt)] for prompt in prompts]
        given = grader.arguments(notes, replies, {"images": images} if any(images) else {})
        values = call_user_code(name, lambda: [float(value) for value in grader.function(**given)])
        if len(values) != len(replies):
            raise PodtuneError(f"{name} gave {len(values)} numbers for {len(replies)} completions")
        return values

    return grade
