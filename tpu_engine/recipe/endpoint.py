"""These keys name a model behind OpenAI's API: the judge, or one that writes data."""

import os
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from tpu_engine.recipe.credentials import SecretName
from tpu_engine.recipe.section import Duration, Section

JUDGE = "judge"  # The judge has this name as a grader.
USUAL_KEY = "OPENAI_API_KEY"
OPENAI_HOST = "api.openai.com"
OWN_HOSTS = ("localhost", "127.0.0.1", "::1")


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write the API's address, such as https://api.openai.com/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it is stored with the run, so it takes no login or query; name a key in api_key_variable")
    return url.rstrip("/").removesuffix("/chat/completions")


Url = Annotated[str, AfterValidator(_base_url)]


class EndpointKeys(Section):
    url: Url | None = None
    model: str | None = None
    api_key_variable: SecretName | None = None
    """The variable or Secret block that holds the endpoint's key. Absent, `OPENAI_API_KEY` goes to OpenAI, to
    `OPENAI_BASE_URL` and to this machine, and no key goes elsewhere."""
    concurrency: int = Field(default=8, ge=1, le=512)
    """Calls to the endpoint at once."""
    timeout: Duration = 300
    """A call is given up after this long. Failed calls are tried again until none has been answered for as long."""

    @property
    def is_openai(self) -> bool:
        return urlsplit(self.url or "").hostname == OPENAI_HOST

    def key_variable(self) -> str | None:
        """Name the variable whose value may be sent to this endpoint."""
        is_own = urlsplit(self.url or "").hostname in OWN_HOSTS
        is_usual = self.url == os.environ.get("OPENAI_BASE_URL", "").rstrip("/")
        return self.api_key_variable or (USUAL_KEY if self.is_openai or is_own or is_usual else None)


class Judge(EndpointKeys):
    """[A judge](evaluation.md#the-judge) behind OpenAI's API. It gets held-out prompts and their answers."""

    url: Url
    """The API's address, such as `https://api.openai.com/v1`."""
    model: str = Field(min_length=1)
    """The model's name there."""
    rubric: str | None = Field(default=None, pattern=r"\S")
    """What makes an answer good. With one, `judge` is a grader for `grpo.rewards` and `generate.keep` too."""
    compare: bool = True
    """Compare the tuned model's answers with the base's and the champion's, which gives `win_rate`."""
    temperature: NonNegativeFloat | None = 0.0
    """The judge's temperature. `null` sends none, for models that refuse it."""
    max_tokens: PositiveInt | None = None
    """The most tokens of a reply; absent, the endpoint's own limit."""

    @model_validator(mode="after")
    def _has_work(self) -> "Judge":
        if not (self.compare or self.rubric):
            raise ValueError("a judge that does not compare is only a grader, and needs a rubric")
        return self

    def identity(self) -> dict[str, object]:
        """Return the settings on which its verdicts depend."""
        return self.model_dump(include={"url", "model", "rubric", "temperature", "max_tokens"})
