"""A training source's `generate` section."""

from typing import Annotated

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from tpu_engine.recipe.endpoint import JUDGE, EndpointKeys, Url
from tpu_engine.recipe.section import Auto, Listed, path_or_hub_id
from tpu_engine.recipe.user_code import built_in_or_users, for_editors

MOST_SAMPLES = 256
GRADERS = ("exact_match", "gsm8k", "math", "xml_format", "xml_tags", JUDGE)
GraderName = Annotated[
    str, built_in_or_users("graders", GRADERS, "FILE.py:FUNCTION"), Field(json_schema_extra=for_editors(GRADERS))
]


class Generate(EndpointKeys):
    """The source gives the prompts, and [a model writes their answers](generating.md)."""

    url: Url | None = None
    """The address of an API like OpenAI's, if the answers are to come from there and not from the run's devices."""
    model: str | None = Field(default=None, min_length=1)
    """The teacher: a Hub id, a folder or a run or, with `url`, its name there. Absent, the recipe's own model."""
    revision: str | None = None
    """The teacher's Hub branch, tag or commit."""
    samples: Annotated[Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | None, Auto] = None
    """Answers for each prompt. `auto` is 1, or 4 for a method of pairs."""
    temperature: float = Field(default=1.0, ge=0, le=100)
    """0 is greedy."""
    top_k: PositiveInt | None = None
    """Sample among so many of the likeliest tokens. OpenAI's API has no such setting."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    max_new_tokens: PositiveInt = 512
    """An answer that has not ended after so many tokens is dropped."""
    keep: Annotated[list[GraderName], Listed] = []
    """Graders that must each give an answer more than 0: [GRPO's built-in ones](alignment.md#grpo), `judge` and
    `FILE.py:FUNCTION`."""

    @field_validator("model")
    @classmethod
    def _anchored_teacher(cls, model: str | None, info: ValidationInfo) -> str | None:
        return model if model is None or info.data.get("url") else path_or_hub_id(model, info)

    @model_validator(mode="after")
    def _consistent(self) -> "Generate":
        if "://" in (self.model or "") and not str(self.model).startswith("gs://"):
            raise ValueError("an endpoint's address goes in url, and model is the model's name there")
        if self.url and not self.model:
            raise ValueError("url needs model, the model's name at the endpoint")
        if self.url and (self.revision or self.top_k):
            raise ValueError("an endpoint takes no revision and no top_k")
        if not self.url and (keys := self.model_dump(exclude_defaults=True).keys() & set(_OF_ENDPOINTS)):
            raise ValueError(f"{min(keys)} needs url")
        if self.revision and not self.model:
            raise ValueError("revision needs model")
        if self.temperature == 0 and (self.samples or 1) > 1:
            raise ValueError("at temperature 0 all samples are the same; raise it, or take one sample")
        return self


_OF_ENDPOINTS = ("api_key_variable", "concurrency", "timeout")
