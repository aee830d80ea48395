"""The bodies of OpenAI's requests, as far as the server implements them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

StopString = Annotated[str, Field(min_length=1, max_length=200)]


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _only_item(prompt: Any) -> Any:
    return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt


class RequestBody(BaseModel):
    """What both routes take. A setting that is not implemented is accepted only at the value that changes nothing."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    model: str | None = None
    max_tokens: PositiveInt | None = None
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    seed: int | None = None
    stop: Annotated[list[StopString], BeforeValidator(_as_list), Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    user: str | None = None
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    presence_penalty: float = Field(default=0, ge=0, le=0)
    frequency_penalty: float = Field(default=0, ge=0, le=0)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class ChatBody(RequestBody):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None


class CompletionBody(RequestBody):
    prompt: Annotated[str, BeforeValidator(_only_item)]
    max_tokens: PositiveInt | None = 16
    echo: Literal[False] = False
