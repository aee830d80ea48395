"""The base and the tuned model answer a few held-out prompts, for the report to show.

No score depends on these answers, so a run goes on without them if they cannot be made.
"""

from typing import NamedTuple

from tpu_engine.data.audit.records import shortened
from tpu_engine.data.chat.dialect import PROBE_QUESTION
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.encoding.example_types import last_answer_start
from tpu_engine.data.encoding.image_tokens import shown_text
from tpu_engine.data.images.patches import patches_of
from tpu_engine.data.packed.holdout import spread_evenly
from tpu_engine.data.rows import Rows
from tpu_engine.evaluation.generated import answer
from tpu_engine.hardware.agreement import first_finding
from tpu_engine.methods.registry import agent_of, method_of
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.evaluate import ShownAnswer
from tpu_engine.recipe import Recipe
from tpu_engine.weights.sharded_model import ShardedModel, chat_format_of

CANDIDATES = 200  # The prompts are chosen among so many examples.
LONGEST_PROMPT = 1024  # A prompt of more tokens is answered only if there is no other.
LONGEST_ANSWER = 64
TEXT_OPENING = 32  # Plain text has no prompt, so the model continues up to so many of its first tokens.


class Question(NamedTuple):
    """A question is the part of a held-out example that comes before its last answer."""

    prompt: list[int]
    reference: list[int] | str  # This is the row's own answer: its text or, for a call or plain text, its tokens.
    is_text: bool = False


def shown_length(recipe: Recipe) -> int:
    """Return the most tokens of an answer."""
    return min(recipe.evaluate.answer_length, LONGEST_ANSWER)


def shown_count(recipe: Recipe) -> int:
    """Return how many answers the recipe asks for. A classifier writes none, and an agent's would lack its tools."""
    return 0 if method_of(recipe).trains_classifier or agent_of(recipe) else recipe.evaluate.shown_answers


def choose_questions(recipe: Recipe, rows: Rows) -> list[Question]:
    """Choose different prompts from all over the rows."""
    count = shown_count(recipe)
    if not count:
        return []
    is_prompts = method_of(recipe).example_type.prompts_only
    noted = set(rows.noted())
    by_prompt: dict[tuple[object, ...], Question] = {}
    for index in spread_evenly(list(range(rows.examples)), max(CANDIDATES, count)):
        tokens = rows.example(index)
        if is_prompts:
            question = Question(rows.prompt(index), rows.note(index)["answer"] or "")
        elif tokens["supervised"][1:].any():
            question = _question_of(rows, index)
            if index in noted and (own_text := rows.note(index)["answer"]):
                question = question._replace(reference=own_text)
        else:
            continue
        key = (*question.prompt, *(image.name for image in patches_of(question.prompt)))
        if question.reference or key not in by_prompt:
            by_prompt[key] = question
    questions = list(by_prompt.values())
    if short := [each for each in questions if len(each.prompt) <= LONGEST_PROMPT]:
        return spread_evenly(short, count)
    return sorted(questions, key=lambda each: len(each.prompt))[:1]


def _question_of(rows: Rows, index: int) -> Question:
    """Split an example before its last answer. Only a chosen or a desirable answer serves as the reference."""
    example = rows.example(index)
    tokens = example[example["branches"] < 2]
    start = last_answer_start(tokens)
    is_text = start <= 1
    if is_text:
        start = min(len(tokens) // 2, TEXT_OPENING)
    is_desirable = "desirable" not in (tokens.dtype.names or ()) or tokens["desirable"][0]
    reference = tokens["ids"][start:][tokens["supervised"][start:]].tolist() if is_desirable else []
    return Question(rows.prompt(index, tokens["ids"][:start]), reference, is_text)


def try_to_answer(
    model: ShardedModel, weights: Weights, converted: str, questions: list[Question]
) -> list[ShownAnswer] | None:
    """Answer the questions greedily. If that fails on any host, all of them warn and return None."""
    answers = None
    problem = None
    try:
        answers = _answers(model, weights, chat_format_of(converted, model.recipe), questions)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"[:300]
    if problem := first_finding(problem):
        emit(LogEvent(level="warning", message=f"The report lacks a model's answers to held-out rows: {problem}"))
        return None
    return answers


def _answers(model: ShardedModel, weights: Weights, chat: ChatFormat, questions: list[Question]) -> list[ShownAnswer]:
    most = shown_length(model.recipe)
    raw = True if all(question.is_text for question in questions) else None
    replies = answer(model, weights, chat, [question.prompt for question in questions], most, raw)
    return [
        ShownAnswer(
            prompt=shortened(_prompt_text(chat, question.prompt)),
            reference=shortened(_reference_text(chat, question, raw)),
            answer=reply.full_text,
            is_cut=reply.is_cut,
        )
        for question, reply in zip(questions, replies, strict=True)
    ]


def _prompt_text(chat: ChatFormat, prompt: list[int]) -> str:
    """Decode a prompt, without what the template writes around every question. Marks between turns stay."""

    def decode(ids: list[int]) -> str:
        return shown_text(chat.tokenizer, ids, chat.encoder.images)

    probe = PROBE_QUESTION["content"]
    before, _, after = decode(chat.prompt_ids(probe)).partition(probe)
    return decode(prompt).removeprefix(before).removesuffix(after)


def _reference_text(chat: ChatFormat, question: Question, raw: bool | None) -> str:
    if isinstance(question.reference, str):
        return question.reference
    return chat.read(question.prompt, question.reference, raw=raw).full_text if question.reference else ""
