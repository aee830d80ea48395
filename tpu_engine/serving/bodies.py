"""These are the bodies of OpenAI's requests and errors, as far as the server implements them."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    StrictBool,
    model_validator,
)

from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.generation.sequences import LIKELIEST

StopString = Annotated[str, Field(min_length=1, max_length=200)]
Alternatives = Annotated[int, Field(ge=0, le=LIKELIEST)]
MOST_CHOICES = 128

NOT_ABOUT_THE_ANSWER = {
    *("safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""These keys tell OpenAI how to file, bill or speed up a request. No value of theirs changes the answer."""

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _only_item(prompt: Any) -> Any:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class RequestBody(BaseModel):
    """Both routes take these settings.

    One that is not implemented is accepted only at the value that changes nothing.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str | None = None
    max_tokens: PositiveInt | None = None
    fit_max_tokens: bool = False  # If true, a limit that the context has no room for is lowered, and not refused.
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    seed: int | None = None
    stop: Annotated[list[StopString], BeforeValidator(_as_list), Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool] = {}
    user: str | None = None  # OpenAI files a request under it, so it changes no answer either.
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    logit_bias: dict[str, Literal[0]] = {}
    presence_penalty: float = Field(default=0, ge=0, le=0)
    frequency_penalty: float = Field(default=0, ge=0, le=0)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_bookkeeping(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if found := re.search("[\ud800-\udfff]", json.dumps(values, ensure_ascii=False)):
            raise ValueError(f"{found[0]!a} is half of a character")
        return {key: value for key, value in values.items() if value is not None and key not in NOT_ABOUT_THE_ANSWER}


class _Function(BaseModel):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: Literal[False] | None = None  # Nothing holds the model to the schema.


def _checked_as_written(function: dict[str, Any]) -> dict[str, Any]:
    """Keep every key, in its order, as training does: a template writes them all into the prompt."""
    _Function.model_validate(function)
    return function


class _Tool(BaseModel):
    model_config = ConfigDict(extra="forbid")
    type: Literal["function"]
    function: Annotated[dict[str, Any], AfterValidator(_checked_as_written)]


class ChatBody(RequestBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    response_format: dict[Literal["type"], Literal["text"]] = {}
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    functions: list[Any] = Field(default=[], max_length=0)  # `tools` has taken the place of these two.
    function_call: Literal["none"] = "none"

    @model_validator(mode="after")
    def _check_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self

    @property
    def alternatives(self) -> int | None:
        """Say how many of the likeliest tokens are listed at each place, or None if no log-probability is wanted."""
        return self.top_logprobs if self.logprobs else None

    def offered_tools(self) -> list[FunctionJson]:
        return [] if self.tool_choice == "none" else [tool.model_dump() for tool in self.tools]


class CompletionBody(RequestBody):
    prompt: Annotated[str, BeforeValidator(_only_item)]
    max_tokens: PositiveInt | None = 16
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    logprobs: StrictBool | Alternatives = False  # A count of 0 asks for those of the chosen tokens alone.

    @property
    def alternatives(self) -> int | None:
        return None if self.logprobs is False else int(self.logprobs)


@dataclass
class Refusal(Exception):
    """A refusal is a request that the server turns down, with the status and the message that it answers."""

    status: int
    message: str
    code: str | None = None

    def body(self) -> dict[str, dict[str, str | None]]:
        error_type = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": error_type, "param": None, "code": self.code}}
