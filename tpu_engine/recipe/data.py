"""The recipe's `data` section. docs/data.md says what each key does."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictInt, field_validator, model_validator

from tpu_engine.recipe.section import Location, Section, Source

# The parts that a row can have, and the column names that are taken for each without being told.
ROLES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "target", "solution"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text", "transcript"),
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}

Template = Annotated[
    dict[str, str], BeforeValidator(lambda value: {"text": value} if isinstance(value, str) else value)
]


class DataSource(Section):
    source: Source
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    columns: dict[str, str] = Field(default={})
    template: Template = Field(default={})
    languages: tuple[str, str] | None = None
    encoding: str | None = None
    weight: PositiveFloat | None = None

    @field_validator("columns", "template")
    @classmethod
    def _by_role(cls, mapping: dict[str, str]) -> dict[str, str]:
        if unknown := [key for key in mapping if key not in ROLE_OF]:
            raise ValueError(f"'{unknown[0]}' is no part of a row; the keys here are {', '.join(ROLES)}")
        by_role = {ROLE_OF[key]: value for key, value in mapping.items()}
        if len(by_role) < len(mapping):
            raise ValueError(f"two of {', '.join(mapping)} name the same part of a row")
        return by_role

    @field_validator("columns", mode="before")
    @classmethod
    def _either_way_round(cls, mapping: Any) -> Any:
        """`{body: text}`, written as a renaming, can only mean `{text: body}`."""
        if isinstance(mapping, dict) and not set(mapping) <= set(ROLES):
            roles = list(map(str, mapping.values()))
            if set(roles) <= set(ROLES if set(mapping) <= set(ROLE_OF) else ROLE_OF) and len(set(roles)) == len(roles):
                return dict(zip(roles, mapping, strict=True))
        return mapping

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("no such encoding; write one such as utf-8, cp1251 or shift_jis") from None
        return name

    @model_validator(mode="after")
    def _each_part_once(self) -> "DataSource":
        if both := sorted(self.columns.keys() & self.template.keys()):
            raise ValueError(f"columns and template both give {both[0]}")
        return self


def _sources(value: Any) -> Any:
    """One source need not be in a list, and a bare path is a source."""
    listed = [value] if isinstance(value, str | dict) else value
    return [{"source": s} if isinstance(s, str) else s for s in listed] if isinstance(listed, list) else listed


def _share(value: Any) -> Any:
    percent = isinstance(value, str) and re.fullmatch(r"([\d.]+) ?%", value)
    return float(percent[1]) / 100 if percent else value


Sources = Annotated[list[DataSource], BeforeValidator(_sources)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Jinja = Annotated[str, Field(pattern=r"\{[{%]")]


class Holdout(Section):
    """The slice of `train` that is evaluated on when `eval` is absent."""

    share: Annotated[Share, Field(gt=0, lt=1)] = 0.05
    max_rows: PositiveInt = 1000


class Data(Section):
    train: Sources = Field(default=[])
    eval: Sources | None = None
    holdout: Holdout = Holdout()
    max_length: int = Field(default=2048, ge=2)
    max_prompt_length: PositiveInt | None = None
    max_completion_length: PositiveInt | None = None
    max_image_tokens: PositiveInt | None = None
    truncation: Literal["auto", "keep_start", "keep_end", "drop"] = "auto"
    packing: bool = True
    chat: bool = True
    chat_template: Annotated[Jinja | Location, Field(union_mode="left_to_right")] | None = None
    chat_options: dict[str, Annotated[StrictInt | bool | str, Field(union_mode="left_to_right")]] = Field(default={})
    max_dropped: Share | None = None
    remove_duplicates: bool = False
    remove_overlap: bool = False

    @property
    def completion_length(self) -> int:
        """The part of `max_length` that is kept for an answer that the model will write."""
        return self.max_completion_length or min(256, self.max_length // 2)

    @model_validator(mode="after")
    def _consistent(self) -> "Data":
        if any(source.weight for source in self.eval or ()):
            raise ValueError("an eval source has no weight: each of its rows counts once")
        if taken := self.chat_options.keys() & {
            "conversation",
            "messages",
            "tools",
            "tokenize",
            "add_generation_prompt",
        }:
            raise ValueError(f"chat_options cannot set {min(taken)}")
        if self.eval is not None and self.holdout != Holdout():
            raise ValueError("holdout applies only when eval is absent")
        return self
