"""From a row with any of the usual columns to a `Sample`."""

import functools
import json
import re
from typing import Any

from tpu_engine.data.messages import Turn, as_text, as_tools, as_turns, is_transcript, shared_start, unpacked
from tpu_engine.data.record import BadRow
from tpu_engine.data.samples import Sample, as_prompt, with_answers, with_margin
from tpu_engine.errors import BadInput
from tpu_engine.recipe.data import ROLE_OF, DataSource

# The parts that each layout needs, and those that it reads if they are there.
LAYOUTS = {
    "preference": (("chosen", "rejected"), ("prompt", "messages", "input", "system", "history", "tools")),
    "messages": (("messages",), ("system", "tools")),
    "prompt/completion": (("prompt", "completion"), ("input", "system", "history", "tools")),
    "text": (("text",), ()),
    "prompt": (("prompt",), ("input", "system", "history", "tools")),
}
FAMILIAR = {"instruction": "alpaca", "question": "question/answer", "conversations": "sharegpt"}
PLACEHOLDER = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{(\w[\w .-]*)\}")


def plain(name: Any) -> str:
    """A column's name without the case, spaces and byte-order mark that people's files add."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().lower())


def named_columns(source: DataSource) -> list[str]:
    placeholders = [match[2] for text in source.template.values() for match in PLACEHOLDER.finditer(text)]
    return [*source.columns.values(), *filter(None, placeholders), *(source.languages or ())]


class Layouts:
    """Reads the rows of one source. With `chat`, a prompt and an answer given as strings become turns."""

    def __init__(self, source: DataSource, chat: bool, form: str = "single") -> None:
        self.source, self.chat, self.form = source, chat, form
        self.unused: set[str] = set()
        self._detect = functools.lru_cache(256)(self._detected)

    def read(self, row: Any) -> tuple[str, Sample]:
        """The name of the row's layout, and its content."""
        if not isinstance(row, dict):
            raise BadRow("not_a_row", f"a row is an object with named columns, and this is {str(row)[:60]!r}")
        try:
            layout, label, columns, others = self._detect(
                tuple(name for name, value in row.items() if value is not None)
            )
        except BadRow as error:
            nulls = [name for name, value in row.items() if value is None and plain(name) in ROLE_OF]
            raise (BadRow("missing_value", f"{nulls[0]} is null, so {error}") if nulls else error) from None
        parts = {role: _cell(row, name) for role, name in columns.items()}
        if self.source.template:
            cells = row | _translations(row)
            parts |= {role: _substitute(text, cells) for role, text in self.source.template.items()}
        if self.form == "prompt":
            parts = {"prompt": parts["text"]} if layout == "text" else parts
            sample = self._sample("prompt" if layout == "text" else layout, parts)
            return label, as_prompt(sample, isinstance(parts.get("prompt"), str), {name: row[name] for name in others})
        sample = with_answers(self._sample(layout, parts))
        if self.form == "scored":
            sample = with_margin(sample, next((row[name] for name in others if plain(name) == "margin"), None))
        return "transcript" if layout == "text" and sample.prompt == [] else label, sample

    def _sample(self, layout: str, parts: dict[str, Any]) -> Sample:
        if layout == "text":
            if isinstance(parts["text"], list) or (self.chat and is_transcript(parts["text"])):
                return Sample([], [as_turns(parts["text"], "text")])
            return Sample("", [as_text(parts["text"], "text")])
        if layout == "messages":
            turns = _with_system(parts, as_turns(parts["messages"], "messages"))
            return Sample([], [turns], as_tools(parts.get("tools")))
        roles = ["chosen", "rejected"] if layout == "preference" else ["completion"]
        return self._answered(parts, {role: parts.get(role) for role in roles})

    def _detected(self, names: tuple[str, ...]) -> tuple[str, str, dict[str, str], list[str]]:
        """The layout of a row with these columns, its familiar name, the column of each part, and the others."""
        source, columns = self.source, f"the columns are {', '.join(map(str, names))[:300] or 'all empty'}"
        told = dict(source.columns)
        if source.languages:
            inside = "translation." if "translation" in map(plain, names) else ""
            told = dict(zip(("prompt", "completion"), (inside + code for code in source.languages), strict=True)) | told
        found: dict[str, list[str]] = {role: [] for role in source.template}
        spoken_for = {plain(name.split(".")[0]) for name in named_columns(source)}
        for name in names:
            role = ROLE_OF.get(plain(name))
            if role and plain(name) not in spoken_for and role not in source.template:
                found.setdefault(role, []).append(name)
        found |= {role: [name] for role, name in told.items()}
        if {"source", "target"} <= set(map(plain, names)) and not found.keys() & {
            "prompt",
            "input",
            "messages",
            "text",
        }:
            found["prompt"] = [name for name in names if plain(name) == "source"]  # Alone, it says where a row is from.
        if "input" in found and not found.keys() & {"prompt", "messages"}:
            found["prompt"] = found.pop("input")

        asked = told.keys() | source.template.keys()
        fits = [
            layout
            for layout, (needs, may_have) in LAYOUTS.items()
            if set(needs) <= found.keys() and asked - {"input"} <= {*needs, *may_have}
        ]
        if "prompt" in fits and (self.form != "prompt" or fits[0] not in ("prompt", "text")):
            fits.remove("prompt")
        elif "prompt" in fits:
            fits = ["prompt"]
        if not fits:
            hint = "columns: {prompt: COLUMN, completion: COLUMN}` or `columns: {text: COLUMN}"
            if "translation" in map(plain, names) and not asked:
                hint = "languages: [FROM, TO]`, such as `languages: [en, fr]"
            raise BadRow("unknown_layout", f"{columns}, which fit no layout; give the source `{hint}`")
        familiar = FAMILIAR.get(plain((found.get("prompt") or found.get("messages") or [""])[0]))
        # Published pairs often repeat the chosen side as messages, and Alpaca repeats its rows as text.
        if fits[0] == "preference" or (familiar == "alpaca" and fits == ["prompt/completion", "text"]):
            fits = fits[:1]
        needs, may_have = LAYOUTS[fits[0]]
        if fits[0] == "preference" and "prompt" in found:
            found.pop("messages", None)
        used = {role: found[role] for role in (*needs, *may_have) if found.get(role)}
        if len(fits) > 1 or any(len(choices) > 1 for choices in used.values()):
            shown = {role: choices[0] for role, choices in used.items() if role in needs or len(choices) > 1}
            line = ", ".join(f"{role}: {name}" for role, name in shown.items())
            raise BadInput(f"{columns}, which can be read in more than one way; say which, as in `columns: {{{line}}}`")
        chosen = {role: choices[0] for role, choices in used.items()}
        spoken_for |= {plain(name.split(".")[0]) for name in chosen.values()}
        others = [name for name in names if plain(name) not in spoken_for]
        if self.form != "prompt" and len(self.unused) < 50:  # A prompt's other columns go to reward functions.
            self.unused |= {name for name in others if (self.form, plain(name)) != ("scored", "margin")}
        label = (
            "translation" if source.languages else familiar if fits[0] in ("messages", "prompt/completion") else None
        )
        return fits[0], label or fits[0], chosen, others

    def _answered(self, parts: dict[str, Any], given: dict[str, Any]) -> Sample:
        prompt: Any = (
            as_turns(parts["messages"], "messages")
            if "messages" in parts
            else self._side(parts.get("prompt"), "prompt")
        )
        answers = [self._side(value, role) for role, value in given.items()]
        if len(answers) == 2 and type(answers[0]) is type(answers[1]):
            prompt, answers = _without_shared_start(prompt, answers)
        if extra := as_text(parts.get("input"), "input"):
            prompt = "\n\n".join(filter(None, [as_text(prompt, "a prompt with an input"), extra]))
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise BadRow("empty_prompt", "the prompt is empty")
        history, tools = _history(parts.get("history")), as_tools(parts.get("tools"))
        if not (self.chat or history or tools) and all(isinstance(side, str) for side in (prompt, *answers)):
            return Sample("\n\n".join(filter(None, [as_text(parts.get("system"), "system"), prompt])), answers)
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if prompt[-1] == {"role": "assistant", "content": ""}:  # A transcript that stops at "Assistant:".
            prompt, answers = prompt[:-1], [a.strip() if isinstance(a, str) else a for a in answers]
        answers = [[{"role": "assistant", "content": a}] if isinstance(a, str) else a for a in answers]
        return Sample(_with_system(parts, history + prompt), answers, tools)

    def _side(self, value: Any, role: str) -> str | list[Turn]:
        is_packed = isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|from)"|\{\s*"from": ?"gpt"', value)
        if is_packed or isinstance(value, list | dict) or (self.chat and role != "completion" and is_transcript(value)):
            return as_turns(value, role)
        return as_text(value, role)


def _cell(row: dict[str, Any], name: str) -> Any:
    """The column `name`, in any case; `a.b` reaches inside the column `a`."""
    if name in row:
        return row[name]
    by_plain_name = {plain(key): value for key, value in row.items()}
    if plain(name) in by_plain_name:
        return by_plain_name[plain(name)]
    outer, _, inner = name.partition(".")
    if isinstance(inside := by_plain_name.get(plain(outer)), dict):
        return _cell(inside, inner)
    raise BadRow("missing_column", f"there is no column {name!r}; the columns are {', '.join(map(str, row))[:300]}")


def _translations(row: dict[str, Any]) -> dict[str, Any]:
    return row["translation"] if isinstance(row.get("translation"), dict) else {}


def _substitute(template: str, row: dict[str, Any]) -> str:
    def fill(match: re.Match[str]) -> str:
        value = _cell(row, match[2]) if match[2] else match[0][1:-1]
        is_nested = isinstance(value, list | dict)
        return json.dumps(value, ensure_ascii=False, default=str) if is_nested else as_text(value, match[0])

    return PLACEHOLDER.sub(fill, template)


def _with_system(parts: dict[str, Any], turns: list[Turn]) -> list[Turn]:
    system = {"role": "system", "content": as_text(parts.get("system"), "system")}
    return [system, *turns] if system["content"] and turns[:1] != [system] else turns


def _history(value: Any) -> list[Turn]:
    """Alpaca's earlier turns, which are [question, answer] lists."""
    pairs = unpacked(value or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return as_turns(pairs, "history")
    roles = ("user", "assistant")
    return [{"role": roles[i], "content": as_text(pair[i], "history")} for pair in pairs for i in (0, 1)]


def _without_shared_start(prompt: Any, answers: list[Any]) -> tuple[Any, list[Any]]:
    """Where both sides of a pair hold the prompt too, take it from there."""
    chosen, rejected = answers
    if chosen == rejected:
        raise BadRow("identical_answers", "chosen and rejected are the same")
    if isinstance(chosen, str):
        if prompt:
            return prompt, answers
        # Back to a word's start, with the space left to the answers, as tokenizers have it.
        shared = len(re.sub(r"^\S*\s+", "", shared_start(chosen, rejected)[::-1]))
        return chosen[:shared], [answer[shared:] for answer in answers]
    shared = next((i for i, (a, b) in enumerate(zip(*answers, strict=False)) if a != b), min(map(len, answers)))
    if any(answer[shared:] and answer[shared]["role"] != "assistant" for answer in answers):
        raise BadRow("different_prompts", "chosen and rejected differ before the answer")
    starts_over = shared and chosen[0]["role"] != "assistant"
    return (chosen[:shared], [answer[shared:] for answer in answers]) if starts_over else (prompt, answers)
