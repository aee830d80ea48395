"""Find out what a chat template takes and writes, by rendering a few small conversations called probes.

Templates disagree on how reasoning, calls and content are written, and none says where the model is to stop.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2

from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.marks import MARK, as_parts, mark_of
from tpu_engine.data.images.processor import ImageProcessor
from tpu_engine.data.model_facts import listed_stop_ids
from tpu_engine.data.record import BadRow
from tpu_engine.errors import BadInput

BREAK = "\ufdd2"  # This goes inside a special token that somebody typed, so that it is tokenised as text.
HIDE = "\ufdd5"  # This goes inside a tag that the template must not find. It is gone from the rendered text.
REMEDY = "set data.chat_template to `chatml`, to `mistral` for Mistral's models, or to a file of your own"
# Each pair opens and closes a turn's reasoning. A template with no place for reasoning gets it in the first pair.
REASONING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("to=self<|message|>", "<|eom|>"),
    ("<|content_thinking|>", "<|end_message|>"),
)
THINKING_SWITCHES = ("enable_thinking", "thinking")

_PIECE = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)  # This matches a tag, a word or a character.

# No template writes these words itself, so each shows where its part of a probe went.
_QUESTION_TEXT = "Qq"
_ANSWER_TEXT = "Zz"
_REASONING_TEXT = "Rr"
_ARGUMENT_TEXT = "Vv"
_SECOND_ARGUMENT_TEXT = "Ww"
_TEXT_BESIDE_CALL = "Yy"
_RESULT_TEXT = "Tt"
_TOOL_NAME = "Ff"

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Dd"}}, "required": ["key"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": "Dd", "parameters": _SCHEMA}}]
PROBE_FUNCTION: dict[str, Any] = {"name": _TOOL_NAME, "arguments": {"key": _ARGUMENT_TEXT}}
_CALL = {"type": "function", "id": "call00001", "function": PROBE_FUNCTION}

_SYSTEM: Message = {"role": "system", "content": "Ss"}
PROBE_QUESTION: Message = {"role": "user", "content": _QUESTION_TEXT}
_ANSWER: Message = {"role": "assistant", "content": _ANSWER_TEXT}
_INLINE_REASONING: Message = _ANSWER | {"content": f"<think>\n{_REASONING_TEXT}\n</think>\n\n{_ANSWER_TEXT}"}
PROBE_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "name": _TOOL_NAME, "tool_call_id": "call00001", "content": _RESULT_TEXT}


class _InputStyle(NamedTuple):
    """Some templates take content only as a list of parts, and some loop over the tools even if there are none."""

    content_as_parts: bool
    no_tools: list[FunctionJson] | None  # This is passed as the tools when there are none.


class _CallStyle(NamedTuple):
    """Templates differ in how they want a turn with calls to be given."""

    arguments_as_text: bool
    no_content: str | None  # This is the content of a turn that only calls.


class Surroundings(NamedTuple):
    """This is what a template writes before and after one word of a probe."""

    before: str
    after: str


# A template gets the first style that it renders well.
_INPUT_STYLES = (
    _InputStyle(content_as_parts=False, no_tools=None),
    _InputStyle(content_as_parts=False, no_tools=[]),
    _InputStyle(content_as_parts=True, no_tools=None),
)
_CALL_STYLES = (
    _CallStyle(arguments_as_text=False, no_content=""),
    _CallStyle(arguments_as_text=False, no_content=None),
    _CallStyle(arguments_as_text=True, no_content=""),
    _CallStyle(arguments_as_text=True, no_content=None),
)


class ChatDialect:
    """A dialect knows how one tokenizer's chat template behaves under a set of options."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], images: ImageProcessor | None = None) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self.options = options
        self.specials = special_tokens(tokenizer)
        self._input_style = self._find_input_style()
        listed = listed_stop_ids(tokenizer.name_or_path) if tokenizer.name_or_path else []
        self._stops = {tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(listed)} - {None}

        last_answer = _around(_ANSWER_TEXT, self._probe([_ANSWER]))
        earlier_answer = _around(_ANSWER_TEXT, self._probe([_ANSWER, PROBE_QUESTION, _ANSWER]))
        generation_prompt = self._probe([], prompt=True)
        opening = common_prefix(generation_prompt, last_answer.before)
        opening = common_prefix(opening, earlier_answer.before)
        end_of_question = common_prefix(self._probe([]), opening)
        # This opens every turn of the assistant's. Mistral has no such thing, so the end of the user's turn serves.
        self.header = opening.removeprefix(end_of_question) or opening

        next_special = self._specials_in(earlier_answer.after)[:1]
        # GLM closes no turn: the model stops by opening the next one.
        self.is_open_ended = not last_answer.after.strip() and not self._stops.isdisjoint(next_special)
        if self.is_open_ended:
            self.end_of_turn = next_special[0]
        else:
            self.end_of_turn = self._find_end(last_answer.after, earlier_answer.after)

        self.turn_ends = {self.end_of_turn, *self._stops}
        between_turns = _around(_QUESTION_TEXT, earlier_answer.after).before
        if self.end_of_turn not in between_turns:  # gpt-oss ends its last turn otherwise than the earlier ones.
            self.turn_ends.update(next_special)

        # The template writes this around an answer's text, beyond the prompt and up to the end of the turn.
        self.around_answer = Surroundings(
            before=last_answer.before.removeprefix(opening),
            after=_around(self.end_of_turn, last_answer.after).before,
        )

    def render(self, turns: list[Message], tools: list[FunctionJson] | None = None, prompt: bool = False) -> str:
        """Return the conversation as the template writes it. `prompt` opens the assistant's next turn."""
        turns = [_in_style(turn, self._call_style) if "tool_calls" in turn else turn for turn in turns]
        has_images = self.images and any(MARK.search(turn["content"] or "") for turn in turns)
        if has_images and self._placeholder:
            return self._render_with_images(turns, tools, prompt, self._placeholder)
        return self._apply_template(turns, self._input_style, tools, prompt)

    @functools.cached_property
    def _placeholder(self) -> str | None:
        """Return what the template writes for an image part. One that takes no such parts gets the marks as text."""
        assert self.images
        placeholder = self.images.placeholder(self.tokenizer)
        question = PROBE_QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": _QUESTION_TEXT}]}
        try:
            return placeholder if placeholder in self._apply_template([question], self._input_style) else None
        except BadRow:
            return None

    def _render_with_images(
        self, turns: list[Message], tools: list[FunctionJson] | None, prompt: bool, placeholder: str
    ) -> str:
        """Give the template each image as a part, and put the images' marks where it writes their placeholders."""
        marks: list[str] = []
        given = []
        for turn in turns:
            own = [] if turn["role"] == "assistant" else MARK.findall(turn["content"])
            marks += map(mark_of, own)
            given.append(turn | {"content": as_parts(turn["content"])} if own else turn)
        first, *rest = self._apply_template(given, self._input_style, tools, prompt).split(placeholder)
        if len(rest) != len(marks):
            raise BadRow("template_error", f"the chat template writes {len(rest)} images for the row's {len(marks)}")
        return first + "".join(mark + text for mark, text in zip(marks, rest, strict=True))

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """Return the key of a turn under which the template looks for reasoning, or None if it has none."""
        for key in ("reasoning_content", "reasoning", "thinking"):
            if any(_REASONING_TEXT in self._probe([turn]) for turn in _turns_with_reasoning(key)):
                return key
        return None

    @functools.cached_property
    def reasoning_marks(self) -> tuple[str, str]:
        """Return the marks that open and close the reasoning in a turn."""
        if self.reasoning_key is None:
            return REASONING_MARKS[0]
        for turn in _turns_with_reasoning(self.reasoning_key):
            before, after = _around(_REASONING_TEXT, self._probe([turn]))
            for opening, closing in REASONING_MARKS:
                if before.rstrip().endswith(opening) and after.lstrip().startswith(closing):
                    return opening, closing
        return REASONING_MARKS[0]

    @functools.cached_property
    def prompts_past_reasoning(self) -> bool:
        """Return whether the generation prompt closes the reasoning, so that a turn with some cannot follow it."""
        _, closing = self.reasoning_marks
        prompt = self._probe([], prompt=True)
        if not prompt.rstrip().endswith(closing):
            return False
        turns = _turns_with_reasoning(self.reasoning_key) if self.reasoning_key else [_INLINE_REASONING]
        written = [self._probe([turn]) for turn in turns]
        return any(_REASONING_TEXT in text and not text.startswith(prompt) for text in written)

    @functools.cached_property
    def thinking_switch(self) -> str | None:
        """Return the template variable that makes the prompt leave room for reasoning.

        There is none if the prompt leaves room already, or if the options set the variable.
        """
        if not self.prompts_past_reasoning:
            return None
        unset = [name for name in THINKING_SWITCHES if name not in self.options]
        for name in unset:
            switched_on = ChatDialect(self.tokenizer, {**self.options, name: True})
            if not switched_on.prompts_past_reasoning:
                return name
        return None

    @functools.cached_property
    def stops(self) -> tuple[str, ...]:
        """Return every token at which generation stops."""
        return (*self._stops, self.end_of_turn, self.end_of_call)

    @functools.cached_property
    def opens_with_bos(self) -> bool:
        """Return whether a conversation has the BOS token at its start, and only there.

        Some tokenizers name the mark that opens every turn as their BOS.
        """
        bos = self.tokenizer.bos_token
        text = self._try_render([PROBE_QUESTION, _ANSWER, PROBE_QUESTION, _ANSWER])
        return bool(bos) and text.startswith(bos) and text.count(bos) == 1

    def writes(self, token: str) -> bool:
        """Return whether the token is one of the template's own marks, or stops generation."""
        if token in str(self.tokenizer.chat_template) or token in self.stops:
            return True
        conversations = (
            [PROBE_QUESTION, _ANSWER],
            [_SYSTEM, PROBE_QUESTION, _ANSWER],
            [PROBE_QUESTION, PROBE_CALLING, _RESULT, _ANSWER],
        )
        return any(token in self._try_render(turns) for turns in conversations)

    @functools.cached_property
    def takes_one_call(self) -> bool:
        """Return whether the template writes a turn's first call, and drops a second one."""
        second_function = {"name": _TOOL_NAME, "arguments": {"key": _SECOND_ARGUMENT_TEXT}}
        second_call = _CALL | {"id": "call00002", "function": second_function}
        turn = PROBE_CALLING | {"tool_calls": [_CALL, second_call]}
        return self._writes_call() and _SECOND_ARGUMENT_TEXT not in self._probe([turn], PROBE_TOOLS)

    @functools.cached_property
    def drops_text_of_call(self) -> bool:
        """Return whether the template writes a turn's call, and drops the text beside it."""
        turns = [PROBE_CALLING | {"content": _TEXT_BESIDE_CALL}, _RESULT, _ANSWER]
        return self._writes_call() and _TEXT_BESIDE_CALL not in self._probe(turns, PROBE_TOOLS)

    @functools.cached_property
    def keeps_reasoning_of_call(self) -> bool:
        """Return whether the template writes the reasoning of a turn that calls a tool."""
        if self.reasoning_key is None:
            return False
        turn = PROBE_CALLING | {self.reasoning_key: _REASONING_TEXT}
        return _REASONING_TEXT in self._probe([turn], PROBE_TOOLS)

    def _writes_call(self) -> bool:
        return _ARGUMENT_TEXT in self._probe([PROBE_CALLING], PROBE_TOOLS)

    @functools.cached_property
    def refuses_system(self) -> bool:
        """Return whether the template fails on a conversation with a system prompt."""
        text = self._try_render([_SYSTEM, PROBE_QUESTION, _ANSWER])
        return not _around(_QUESTION_TEXT, text).after

    @functools.cached_property
    def keeps_inline_reasoning(self) -> bool:
        """Return whether the template leaves a `<think>` block in the content of the last turn."""
        return _REASONING_TEXT in self._probe([_INLINE_REASONING])

    @functools.cached_property
    def end_of_call(self) -> str:
        """Return the token that ends a call, after which the tool is run."""
        turns = [PROBE_CALLING, _RESULT] if self.is_open_ended else [PROBE_CALLING]
        _, _, after_argument = self._probe(turns, PROBE_TOOLS).rpartition(_ARGUMENT_TEXT)
        specials = self._specials_in(_around(_RESULT_TEXT, after_argument).before)
        for token in specials:
            if token in self.turn_ends:
                return token
        return specials[-1] if specials else self.end_of_turn

    @functools.cached_property
    def before_result(self) -> str:
        """Return what the template writes from a question up to the text of a tool's result."""
        text = self._probe([PROBE_CALLING, _RESULT], PROBE_TOOLS)
        return _around(_RESULT_TEXT, text).before.rstrip()

    @functools.cached_property
    def _call_style(self) -> _CallStyle:
        for style in _CALL_STYLES:
            turns = [PROBE_QUESTION, _in_style(PROBE_CALLING, style)]
            try:
                text = self._apply_template(turns, self._input_style, PROBE_TOOLS)
            except BadRow:
                continue
            prints_python_dict = "{'key'" in text
            if _ARGUMENT_TEXT in text and not prints_python_dict:
                return style
        return _CALL_STYLES[0]

    def _find_input_style(self) -> _InputStyle:
        """Return the first style in which the template renders a question and its answer, or refuse the template."""
        problems = []
        for style in _INPUT_STYLES:
            try:
                text = self._apply_template([PROBE_QUESTION, _ANSWER], style)
            except BadRow as error:
                problems.append(f"fails on a plain conversation: {error.__cause__}")
                continue
            if _ANSWER_TEXT in _around(_QUESTION_TEXT, text).after:
                return style
            problems.append("leaves out the user's or the assistant's text")
        raise BadInput(f"the chat template {problems[0]}; {REMEDY}")

    def _find_end(self, after_last: str, after_earlier: str) -> str:
        """Find the token that ends a turn, from what follows the last answer and what follows an earlier one."""
        shared = self._specials_in(common_prefix(after_last, after_earlier))
        if shared:
            candidates = [shared[0], *(token for token in shared if token not in self.header)]
        else:
            candidates = self._specials_in(after_last)[:1]
        for token in candidates:
            if token in self._stops:
                return token
        if not after_last.strip():
            raise BadInput(
                "the chat template puts nothing after the assistant's text, so the model could not learn to stop; "
                f"put {{{{ eos_token }}}} there, or {REMEDY}"
            )
        return candidates[-1] if candidates else after_last.strip()

    def _specials_in(self, text: str) -> list[str]:
        return any_of(self.specials).findall(text)

    def _probe(self, turns: list[Message], tools: list[FunctionJson] | None = None, prompt: bool = False) -> str:
        """Render the probe question and then these turns, and return what follows the question's text."""
        text = self._try_render([PROBE_QUESTION, *turns], tools, prompt)
        return _around(_QUESTION_TEXT, text).after

    def _try_render(self, turns: list[Message], tools: list[FunctionJson] | None = None, prompt: bool = False) -> str:
        """Render the conversation, or return an empty string if the template refuses it."""
        try:
            return self.render(turns, tools, prompt)
        except BadRow:
            return ""

    def _apply_template(
        self, turns: list[Message], style: _InputStyle, tools: list[FunctionJson] | None = None, prompt: bool = False
    ) -> str:
        if style.content_as_parts:
            turns = [_with_parts(turn) for turn in turns]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tools=tools or style.no_tools, add_generation_prompt=prompt, tokenize=False, **self.options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise BadRow("template_error", f"the chat template says: {error}; if the row is right, {REMEDY}") from error
        return text.replace(HIDE, "")


def _with_parts(turn: Message) -> Message:
    content = turn["content"]
    return turn if isinstance(content, list) else turn | {"content": [{"type": "text", "text": content}]}


def special_tokens(tokenizer: Any) -> set[str]:
    return {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}


def common_prefix(first: str, second: str) -> str:
    """Return the start that two texts share, without ending inside a tag or a word of `first`."""
    length = 0
    for piece in _PIECE.findall(first):
        if not second.startswith(piece, length):
            break
        length += len(piece)
    return first[:length]


def any_of(tokens: set[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of the tokens, the longest first. Without tokens, it matches nothing."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _around(word: str, text: str) -> Surroundings:
    """Split the text at the word's first place. If the word is missing, all of the text comes before it."""
    before, _, after = text.partition(word)
    return Surroundings(before, after)


def _turns_with_reasoning(key: str) -> list[Message]:
    """Return an answer and a call with reasoning under `key`. Some templates keep reasoning only beside a call."""
    return [turn | {key: _REASONING_TEXT} for turn in (_ANSWER, PROBE_CALLING)]


def _in_style(turn: Message, style: _CallStyle) -> Message:
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"]["arguments"]
        if style.arguments_as_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return turn | {"content": turn["content"] or style.no_content, "tool_calls": calls}
