"""Put a conversation's reasoning, calls and tool results where one chat template looks for them."""

import re
from collections import deque

from tpu_engine.data.chat.dialect import HIDE, ChatDialect
from tpu_engine.data.conversations.messages import Message, split_reasoning

_WRAPPED = re.compile(r"\s*(<([\w-]+)>)\s*(.*?)\s*</\2>\s*", re.DOTALL)


def reasoning_of(turn: Message) -> str:
    return split_reasoning(turn).get("reasoning_content", "").strip()


def one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Return the conversation with each call in a turn of its own, followed by its result."""
    split_turns = []
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        calls = turn.get("tool_calls", [])
        if len(calls) < 2:
            split_turns.append(turn)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        place_of = {call.get("id"): place for place, call in enumerate(calls)}
        if len(place_of) == len(calls) and all(result.get("tool_call_id") in place_of for result in results):
            places = [place_of[result.get("tool_call_id")] for result in results]
        else:
            places = [min(place, len(calls) - 1) for place in range(len(results))]
        call_only = {key: value for key, value in turn.items() if key != "reasoning_content"} | {"content": ""}
        for place, call in enumerate(calls):
            split_turns.append((call_only if place else turn) | {"tool_calls": [call]})
            split_turns += [result for result, own in zip(results, places, strict=True) if own == place]
    return split_turns


def without_text(calling: Message, dialect: ChatDialect) -> Message:
    """Empty the text of a turn with calls, and add that text to its reasoning if the template keeps that."""
    turn = split_reasoning(calling)
    if not dialect.keeps_reasoning_of_call:
        return turn | {"content": ""}
    thoughts = [turn.get("reasoning_content", ""), turn["content"].strip()]
    return turn | {"content": "", "reasoning_content": "\n\n".join(filter(None, thoughts))}


def without_template_tags(turn: Message, dialect: ChatDialect) -> Message:
    """Return the turn without the tags that the template, or `for_template`, is going to write."""
    if turn["role"] == "tool" and (match := _WRAPPED.fullmatch(turn["content"])):
        return turn | {"content": match[3]} if dialect.before_result.endswith(match[1]) else turn
    if "</think>" in turn["content"] and (dialect.reasoning_key or not dialect.keeps_inline_reasoning):
        return split_reasoning(turn)
    return turn


def for_template(turn: Message, dialect: ChatDialect, is_current: bool) -> Message:
    """Return the turn as the template takes it. `is_current` says that no user has spoken since.

    A template without a key for reasoning gets it in the content. DeepSeek's would cut it from there even in the turn
    that is being written, so the tags are hidden from the template.
    """
    turn = dict(turn)
    content = turn["content"]
    if turn["role"] == "assistant" and "</think>" in content and split_reasoning(turn) is turn:
        content = _hidden(content)  # It only speaks of the tag, and a template would cut it there.
    reasoning = turn.pop("reasoning_content", "")
    if reasoning and dialect.reasoning_key:
        turn[dialect.reasoning_key] = reasoning
    elif reasoning:
        block = f"<think>\n{reasoning}\n</think>"
        content = f"{_hidden(block) if is_current else block}\n\n{content}"
    return turn | {"content": content}


def _hidden(text: str) -> str:
    return text.replace("think>", f"think{HIDE}>")
