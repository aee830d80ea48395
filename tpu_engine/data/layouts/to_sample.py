"""Turn a row with any of the usual columns into a `Sample`."""

import functools
import re
from dataclasses import replace
from typing import Any, NamedTuple

from tpu_engine.data.columns import (
    as_list,
    as_text,
    cell,
    fill_template,
    fold_name,
    from_json,
    is_empty,
    maybe_from_json,
)
from tpu_engine.data.conversations.fields import KeyLog, fold_key
from tpu_engine.data.conversations.messages import (
    Message,
    as_messages,
    holds_items,
    is_transcript,
    shared_start,
    system_text,
)
from tpu_engine.data.conversations.tools import as_tools, calling, holds_calls
from tpu_engine.data.conversations.training_keys import NOT_OF_PROMPTS, VERDICTS, ColumnGuard, bears_on_training
from tpu_engine.data.encoding.example_types import PROMPT, SINGLE, ExampleType
from tpu_engine.data.layouts import generated_answers
from tpu_engine.data.layouts.detect import DetectedLayout, detect_layout
from tpu_engine.data.layouts.providers import in_usual_columns
from tpu_engine.data.layouts.published_sets import in_known_shapes
from tpu_engine.data.layouts.sample import (
    FINAL_ANSWERS,
    OTHER_ANSWERS,
    Sample,
    as_prompt,
    as_reference,
    check_answers,
    find_reference,
    with_answer_note,
    with_label,
    with_margin,
    with_reasoning,
)
from tpu_engine.data.record import BadRow, Row
from tpu_engine.data.rows import PromptNote
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource

ANSWER_PARTS = ("completion", "reasoning", "label")
LABEL_HINT = "give the row a true or false `label`, or the source `columns: {label: COLUMN}`"
_MESSAGES_AS_JSON = re.compile(r'\[\s*\{\s*"(role|from)"|\{\s*"from": ?"gpt"')


class _RowShape(NamedTuple):
    """All rows with the same columns have the same shape."""

    layout: DetectedLayout
    guarded: list[str]
    """These are the other columns whose names say that they bear on training."""


class RowParser:
    """A parser makes samples of one source's rows.

    With `chat`, a prompt and an answer given as strings become messages. With `for_metrics`, a sample that has an
    answer has a note too, as a prompt does.
    """

    def __init__(
        self, source: DataSource, chat: bool, example_type: ExampleType = SINGLE, for_metrics: bool = False
    ) -> None:
        self.source = source
        self.chat = chat
        self.example_type = example_type
        self.for_metrics = for_metrics
        self.log = KeyLog(source.ignore)
        self.guard = ColumnGuard(self.log, prompts_only=example_type.prompts_only)
        self._cached_shape = functools.lru_cache(256)(self._shape)

    def read(self, row: Any) -> tuple[str, Sample]:
        """Return the audit's name for the row's layout, and the row's content."""
        if not isinstance(row, dict):
            raise BadRow("not_a_row", f"a row is an object with named columns, and this is {str(row)[:60]!r}")
        self.log.add_columns(row)
        if self.example_type.answers == 1 and generated_answers.holds_generated_answer(row, self.source, self.log):
            _, asked = self._of_questions.read(generated_answers.as_asked(row))
            _, sample = self._of_answers.read(
                generated_answers.with_generated_answer(row, asked, self.source, self.log)
            )
            return generated_answers.ANSWER, sample
        provider, row = in_usual_columns(row, self.source)
        if provider is None:
            provider, row = in_known_shapes(row, self.source, self.example_type.prompts_only)
        try:
            layout, guarded = self._cached_shape(tuple(name for name, value in row.items() if value is not None))
        except BadRow as error:
            if self.example_type.is_task and not (self.source.columns or self.source.template):
                return "task", self._without_prompt(row)
            if nulls := [name for name, value in row.items() if value is None and fold_name(name) in ROLE_OF]:
                raise BadRow("missing_value", f"{nulls[0]} is null, so {error}") from None
            raise
        if guarded:
            self.guard.check(row, guarded, has_one_answer=layout.name in ("messages", "prompt/completion"))
        parts = {role: cell(row, name) for role, name in layout.columns.items()}
        for role, template in self.source.template.items():
            parts[role] = fill_template(template, row)
        label = "document" if self.source.documents else provider or layout.label
        if self.example_type.prompts_only:
            return label, self._prompt(layout, parts, row)

        sample = self._sample(layout.name, parts)
        if layout.name == "messages" and not _has_answer(sample) and "completion" not in parts:
            sample = self._with_answer_column(parts, row, layout) or sample
        if reasoning := as_text(parts.get("reasoning"), "reasoning"):
            sample = with_reasoning(sample, reasoning)
        if self.example_type.is_judged and len(sample.answers) == 1:
            if "label" not in parts:
                raise BadRow("no_label", f"nothing says whether the answer is good; {LABEL_HINT}")
            sample = with_label(sample, parts["label"])
        check_answers(sample)
        if self.example_type.has_margin:
            margin = next((row[name] for name in layout.other_columns if fold_name(name) == "margin"), None)
            sample = with_margin(sample, margin)
        if self.for_metrics:
            columns = {name: row[name] for name in layout.other_columns}
            sample = with_answer_note(sample, isinstance(parts.get("prompt"), str), columns)
        if layout.name == "text" and sample.prompt == []:
            return "transcript", sample
        return label, sample

    @functools.cached_property
    def _of_questions(self) -> "RowParser":
        """This parser reads a row as `podtune generate` did. The keys that bear on training are left to the next."""
        columns = {part: name for part, name in self.source.columns.items() if part not in ANSWER_PARTS}
        ignored = [*self.source.ignore, *NOT_OF_PROMPTS]
        return RowParser(self.source.model_copy(update={"columns": columns, "ignore": ignored}), self.chat, PROMPT)

    @functools.cached_property
    def _of_answers(self) -> "RowParser":
        """This parser reads a row that has been rewritten with its generated answer."""
        columns = {part: name for part, name in self.source.columns.items() if part == "label"}
        source = self.source.model_copy(update={"columns": columns, "template": {}, "languages": None})
        parser = RowParser(source, self.chat, self.example_type, self.for_metrics)
        parser.log = self.log
        parser.guard = self.guard
        return parser

    def _shape(self, names: tuple[str, ...]) -> _RowShape:
        layout = detect_layout(names, self.source, self.example_type)
        if self.example_type.is_judged and layout.name != "preference":
            layout = self._with_label_column(layout)
        guarded = [name for name in layout.other_columns if bears_on_training(name) and not self.log.ignores(name)]
        for name in layout.other_columns:
            # A prompt's other columns go to reward functions, and a scored pair's margin is read.
            is_read = self.example_type.prompts_only or (self.example_type.has_margin and fold_name(name) == "margin")
            if not is_read and name not in guarded:
                self.log.add_unused(name)
        return _RowShape(layout, guarded)

    def _with_label_column(self, layout: DetectedLayout) -> DetectedLayout:
        """Add the label's column to a layout. Unless the source names it, it is the one with a label's usual name."""
        verdicts = [name for name in layout.other_columns if fold_key(name) in VERDICTS and not self.log.ignores(name)]
        layout = layout._replace(other_columns=[name for name in layout.other_columns if name not in verdicts])
        if "label" in self.source.columns | self.source.template or not verdicts:
            return layout
        if len(verdicts) > 1:
            hint = f"`columns: {{label: {verdicts[0]}}}`"
            raise BadInput(f"the label may be in {' or '.join(verdicts)}; say which, as in {hint}")
        return layout._replace(columns=layout.columns | {"label": verdicts[0]})

    def _with_answer_column(self, parts: Row, row: Row, layout: DetectedLayout) -> Sample | None:
        """Complete messages that have no turn of the assistant's with the answer in one of the row's columns."""
        columns = [name for name in layout.other_columns if ROLE_OF.get(fold_name(name)) == "completion"]
        columns = [name for name in columns if not self.log.ignores(name)]
        if len(columns) > 1:
            hint = f"`columns: {{completion: {columns[0]}}}`"
            raise BadRow("no_answer", f"the answer may be in {' or '.join(columns)}; say which, as in {hint}")
        if not columns:
            return None
        self.log.unused.discard(columns[0])
        return self._prompt_and_answers(parts | {"completion": row[columns[0]]}, ["completion"])

    def _prompt(self, layout: DetectedLayout, parts: Row, row: Row) -> Sample:
        """Return the row as a prompt to generate from, with the reference that rewards compare with."""
        columns = {name: row[name] for name in layout.other_columns}
        usable = {name: value for name, value in columns.items() if not self.log.ignores(name)}
        explicit = None
        if layout.name == "text":
            parts = {"prompt": parts["text"]}
        elif "completion" in parts and (layout.name == "messages" or _is_data(parts["completion"])):
            explicit = as_reference(parts["completion"])
            columns[layout.columns.get("completion", "completion")] = parts.pop("completion")
        sample = self._sample("prompt" if layout.name == "text" else layout.name, parts)
        sample = as_prompt(sample, isinstance(parts.get("prompt"), str), columns)

        assert sample.note is not None
        # A conversation's last turn is a worked answer, so a final one in a column comes before it.
        final = find_reference(usable, FINAL_ANSWERS) if layout.name == "messages" else None
        reference = explicit or final or sample.note["answer"] or find_reference(usable, FINAL_ANSWERS + OTHER_ANSWERS)
        cells = {name: value for name, value in row.items() if name not in columns}
        note: PromptNote = {**sample.note, "answer": reference}
        return replace(sample, note=note, cells=cells, is_task=self.example_type.is_task)

    def _without_prompt(self, row: Row) -> Sample:
        """Return a task that its environment will put into words, after one empty turn of the user's."""
        prompt = self._with_system(row, [{"role": "user", "content": ""}])
        reference = find_reference(row, FINAL_ANSWERS + OTHER_ANSWERS)
        return Sample(prompt, [], note={"prompt": prompt, "answer": reference, "columns": row}, is_task=True)

    def _sample(self, layout: str, parts: Row) -> Sample:
        if layout == "text":
            is_conversation = self.chat and not self.source.documents and is_transcript(parts["text"])
            if is_conversation or isinstance(parts["text"], list):
                return Sample([], [as_messages(parts["text"], "text", self.log)])
            return Sample("", [as_text(parts["text"], "text")])
        if layout == "messages" and "completion" not in parts:
            messages = self._with_system(parts, as_messages(parts["messages"], "messages", self.log))
            return Sample([], [messages], as_tools(parts.get("tools")))
        return self._prompt_and_answers(parts, ["chosen", "rejected"] if layout == "preference" else ["completion"])

    def _prompt_and_answers(self, parts: Row, answer_roles: list[str]) -> Sample:
        prompt: Any
        if "messages" in parts:
            prompt = as_messages(parts["messages"], "messages", self.log)
        else:
            prompt = self._text_or_messages(parts.get("prompt"), "prompt")
        tools = as_tools(parts.get("tools"))
        answers = [self._answer(parts.get(role), role, has_tools=bool(tools)) for role in answer_roles]
        if len(answers) == 2 and type(answers[0]) is type(answers[1]):
            prompt, answers = _without_shared_start(prompt, *answers)
        if extra := as_text(parts.get("input"), "input"):
            prompt = _paragraphs(as_text(prompt, "a prompt with an input"), extra)
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise BadRow("empty_prompt", "the prompt is empty")

        history = self._history(parts.get("history"))
        is_conversation = self.chat or history or tools or parts.get("reasoning")
        if not is_conversation and all(isinstance(side, str) for side in (prompt, *answers)):
            return Sample(_paragraphs(system_text(parts.get("system"), self.log), prompt), answers)
        prompt = _said_by("user", prompt)
        if prompt[-1] == {"role": "assistant", "content": ""}:  # A transcript may stop at "Assistant:".
            prompt = prompt[:-1]
            answers = [answer.strip() if isinstance(answer, str) else answer for answer in answers]
        answers = [_said_by("assistant", answer) for answer in answers]
        return Sample(self._with_system(parts, history + prompt), answers, tools)

    def _answer(self, value: Any, role: str, has_tools: bool) -> str | list[Message]:
        """Read an answer.

        Where the row offers tools, the JSON of calls makes those calls, but a reference stays text.
        """
        if has_tools and not self.example_type.prompts_only and holds_calls(calls := maybe_from_json(value)):
            value = calling(calls)
        return self._text_or_messages(value, role)

    def _text_or_messages(self, value: Any, role: str) -> str | list[Message]:
        is_json = isinstance(value, str) and (_MESSAGES_AS_JSON.match(value) or holds_items(maybe_from_json(value)))
        if is_json or isinstance(value, list | dict) or (self.chat and role != "completion" and is_transcript(value)):
            return as_messages(value, role, self.log)
        return as_text(value, role)

    def _with_system(self, parts: Row, messages: list[Message]) -> list[Message]:
        system = {"role": "system", "content": system_text(parts.get("system"), self.log)}
        return [system, *messages] if system["content"] and messages[:1] != [system] else messages

    def _history(self, value: Any) -> list[Message]:
        """Read the earlier messages, which Alpaca gives as [question, answer] lists."""
        pairs = from_json(value or [], "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            return as_messages(pairs, "history", self.log)
        messages = []
        for question, answer in pairs:
            messages += _said_by("user", as_text(question, "history"))
            messages += _said_by("assistant", as_text(answer, "history"))
        return messages


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _said_by(role: str, content: str | list[Message]) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _has_answer(sample: Sample) -> bool:
    return any(turn["role"] == "assistant" for turn in sample.answers[0])


def _is_data(value: Any) -> bool:
    """Return whether the value is a list or an object that is no conversation, such as several right answers."""
    speakers = {"role", "from", "parts"}
    has_turns = any(isinstance(item, dict) and speakers & set(map(fold_name, item)) for item in as_list(value))
    is_packed = any(isinstance(item, str) and item.startswith("{") for item in as_list(value))
    return isinstance(value, list | dict) and not (is_empty(value) or has_turns or is_packed)


def _without_shared_start(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """Return a pair's prompt and its two answers. Where both sides hold the prompt too, it is taken from there."""
    if chosen == rejected:
        raise BadRow("identical_answers", "chosen and rejected are the same")
    if isinstance(chosen, str):
        if prompt:
            return prompt, [chosen, rejected]
        shared = len(_without_last_word(shared_start(chosen, rejected)))
    else:
        shared = 0
        while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        if any(side[shared:] and side[shared]["role"] != "assistant" for side in (chosen, rejected)):
            raise BadRow("different_prompts", "chosen and rejected differ before the answer")
        if not shared or chosen[0]["role"] == "assistant":
            return prompt, [chosen, rejected]
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _without_last_word(text: str) -> str:
    """Cut the text before the space that leads its last word, since tokenizers join the two. A lone word stays."""
    backwards = text[::-1]  # Searching for a pattern at the end would take quadratic time.
    return re.sub(r"^\S*\s+", "", backwards)[::-1]
