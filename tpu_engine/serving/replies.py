"""The answers to a request are put into OpenAI's JSON here, which differs between the routes and when streamed."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.reply_reader import Delta
from tpu_engine.inference import LoadedModel
from tpu_engine.serving.bodies import ChatBody, CompletionBody
from tpu_engine.serving.text import StreamedAnswer

OpenAiJson = dict[str, Any]
NOTHING = Delta("", "")


def reply_head(body: ChatBody | CompletionBody, model_name: str) -> OpenAiJson:
    """Return the keys that a reply, and each of its chunks, has beside the choices."""
    object_type = "text_completion"
    if isinstance(body, ChatBody):
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"cmpl-{uuid.uuid4().hex}", "object": object_type, "created": int(time.time()), "model": model_name}


def usage(prompt: list[int], choices: list["Choice"]) -> dict[str, int]:
    written = sum(len(choice.answer.tokens) for choice in choices)
    return {"prompt_tokens": len(prompt), "completion_tokens": written, "total_tokens": len(prompt) + written}


class Choice:
    """A choice is one of a request's `n` answers."""

    def __init__(self, model: LoadedModel, body: ChatBody | CompletionBody, index: int, answer: StreamedAnswer) -> None:
        self.model = model
        self.body = body
        self.index = index
        self.answer = answer
        self.scored_tokens = 0
        self.scored_characters = 0
        # Some tokenizers drop a first token's space. So a token is decoded after these.
        self.lead = [] if body.alternatives is None else model.tokenizer.encode("a", add_special_tokens=False)

    @property
    def calls(self) -> list[ToolCall]:
        is_limited = isinstance(self.body, ChatBody) and not self.body.parallel_tool_calls
        return self.answer.reader.calls[: 1 if is_limited else None]

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self.calls else self.answer.finish_reason

    def as_json(
        self, delta: Delta = NOTHING, reason: str | None = None, is_first: bool = False, calls: Sequence[ToolCall] = ()
    ) -> OpenAiJson:
        """Describe the answer or a piece of it, with the log-probabilities that no earlier piece had."""
        message: OpenAiJson = {"role": "assistant"} if is_first else {}
        message["content"] = delta.content
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["content"] = delta.content or None
            message["tool_calls"] = [self._call(*entry) for entry in enumerate(calls)]
        content: OpenAiJson = {"text": delta.content}
        if isinstance(self.body, ChatBody):
            content = {"delta" if self.body.stream else "message": message}
        return {"index": self.index, **content, "logprobs": self._new_log_probs(), "finish_reason": reason}

    def _call(self, index: int, call: ToolCall) -> OpenAiJson:
        place = {"index": index} if self.body.stream else {}
        return place | call.as_json(uuid.uuid4().hex[:9])  # Mistral wants nine characters.

    def _new_log_probs(self) -> OpenAiJson | None:
        if self.body.alternatives is None:
            return None
        entries = []
        for token, scores in self.answer.tokens[self.scored_tokens :]:
            if scores and token not in self.model.stop_ids:
                likeliest = list(scores.likeliest.items())[: self.body.alternatives]
                others = [self._scored(*each) for each in likeliest]
                entries.append(self._scored(token, scores.log_prob) | {"top_logprobs": others})
        self.scored_tokens = len(self.answer.tokens)
        return {"content": entries, "refusal": None} if isinstance(self.body, ChatBody) else self._as_columns(entries)

    def _scored(self, token: int, log_prob: float) -> OpenAiJson:
        decode = self.model.tokenizer.decode
        text = decode([*self.lead, token])[len(decode(self.lead)) :]
        is_partial = "\ufffd" in text  # The token has only some of a character's bytes.
        return {"token": text, "logprob": log_prob, "bytes": None if is_partial else list(text.encode())}

    def _as_columns(self, entries: list[OpenAiJson]) -> OpenAiJson:
        """Arrange the log-probabilities as the completions route has them. Offsets count from the answer's start."""
        offsets = []
        likeliest = []
        for entry in entries:
            offsets.append(self.scored_characters)
            self.scored_characters += len(entry["token"])
            by_text: dict[str, float] = {}
            for each in [*entry["top_logprobs"], entry]:
                by_text.setdefault(each["token"], each["logprob"])
            likeliest.append(by_text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }
