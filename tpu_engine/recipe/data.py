"""The recipe's `data` section."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tpu_engine.recipe.generate import Generate
from tpu_engine.recipe.section import Auto, Listed, Section, Source, anchored

BUNDLED_TEMPLATES = ("chatml", "mistral")  # In tpu_engine/data/chat/templates/.
DEFAULT_MAX_LENGTH = 2048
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
    "reasoning": ("reasoning",),
    "label": ("label",),
}
# A column of such a name may as well be a judge's reasoning, or a class. So its name alone decides no layout.
TOLD_ONLY = ("reasoning", "label")
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
RESERVED_CHAT_OPTIONS = {"conversation", "messages", "tools", "tokenize", "add_generation_prompt"}

Template = Annotated[
    dict[str, str], BeforeValidator(lambda value: {"text": value} if isinstance(value, str) else value)
]
CellText = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


class DataSource(Section):
    """One source of rows. [data.md](data.md#sources) describes the formats, and how sources are mixed."""

    source: Source
    """A file, folder, glob or `save_to_disk` folder, local or on `gs://`; or a Hub data set."""
    name: str | None = Field(default=None, pattern=r"^[\w-]{1,100}$")
    """Its held-out rows also get [scores of their own](evaluation.md#named-sets), such as `NAME/loss`. Under `train` it
    names the source's part of the held-out slice."""
    generate: Generate | None = None
    """Under `train`: a model writes the answers to the source's prompts."""
    config: str | None = None
    """A Hub data set's configuration, or a workbook's sheet."""
    split: str | None = None
    """A name, a slice or both: `test`, `train[:90%]`, `train[100:200]`. A lone file has one split, `train`. Absent, it
    is `train`; under `eval` it is `validation`, else `test`."""
    revision: str | None = None
    """A Hub data set's branch, tag or commit. A run pins it to a commit."""
    columns: dict[str, str] = Field(default={})
    """Which column holds which [part of a row](data.md#layouts): `{prompt: ask, completion: reply.text}`. A dot reaches
    inside a column."""
    template: Template = Field(default={})
    """Builds a `text` row: `"{quote} by {author}"`. Or builds any part: `{prompt: "Translate: {en}"}`. `{name}` is the
    column's value, `{{name}}` is a literal `{name}`, and all else is kept."""
    languages: tuple[str, str] | None = None
    """`[en, fr]`: from and to, for `translation` rows or for columns of those names."""
    encoding: str | None = None
    """For text that is not UTF-8 and has no byte-order mark, such as `cp1252`, `cp1250` or `shift_jis`."""
    weight: PositiveFloat | None = None
    """The source's relative share of an epoch's examples. Not for `eval`."""
    documents: bool = False
    """Each file is one row of text: [a folder of `.md` and `.txt`](data.md#documents), or the files of a glob."""
    where: dict[str, CellText] = Field(default={})
    """Reads only the rows whose columns have these values: `{label: true}`. A dot reaches inside a column."""
    ignore: Annotated[list[str], Listed] = Field(default=[])
    """Columns, and flags inside messages, that do not mean [what their names say](data.md#keys-that-bear-on-training):
    `[label]`. A name that a column has means only the column; `messages.NAME` is then the key inside messages. Rewards
    and metrics still get ignored columns."""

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
        if not isinstance(mapping, dict) or set(mapping) <= set(ROLES) - set(TOLD_ONLY):
            return mapping
        roles = [str(value) for value in mapping.values()]
        # If the keys could be parts of a row too, only the parts' main names turn the mapping round.
        known = ROLES if set(mapping) <= set(ROLE_OF) - {"label"} else ROLE_OF
        if set(roles) <= set(known) - set(TOLD_ONLY) and len(set(roles)) == len(roles):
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
        if self.documents and (self.columns or self.languages or self.where):
            raise ValueError("a document has no columns, so documents goes with none of columns, languages and where")
        return self


def _sources(value: Any) -> Any:
    """One source need not be in a list, and a bare path is a source."""
    if isinstance(value, str | dict):
        value = [value]
    if not isinstance(value, list):
        return value
    return [{"source": source} if isinstance(source, str) else source for source in value]


def _share(value: Any) -> Any:
    percent = isinstance(value, str) and re.fullmatch(r"([\d.]+) ?%", value)
    return float(percent[1]) / 100 if percent else value


def _name_or_path(template: str, info: ValidationInfo) -> str:
    """A bundled template's name stays as it is, unless a file beside the recipe has that name."""
    path = anchored(template, info)
    return template if template in BUNDLED_TEMPLATES and not os.path.isfile(path) else path


Sources = Annotated[list[DataSource], BeforeValidator(_sources)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_share)]
Packing = Annotated[bool | Annotated[int, Field(ge=2)], Field(union_mode="left_to_right")]
Jinja = Annotated[str, Field(pattern=r"\{[{%]")]
TemplateName = Annotated[str, Field(min_length=1), AfterValidator(_name_or_path)]


class Holdout(Section):
    """The [slice of `train`](data.md#the-held-out-slice) that is evaluated on when `eval` is absent."""

    share: Annotated[Share, Field(gt=0, lt=1)] = 0.05
    """Its share of the rows: `0.05` or `5%`."""
    max_rows: PositiveInt = 1000
    """The most rows that it takes."""


class Data(Section):
    """[data.md](data.md) describes the layouts of rows, what is trained on, and the audit."""

    train: Sources = Field(default=[])
    """A list of sources to train on. One source, or a bare path, will do."""
    eval: Sources | None = None
    """Sources to evaluate on. Absent: a slice of `train` is held out. `[]`: no evaluation."""
    holdout: Holdout = Holdout()
    """The size of the held-out slice."""
    max_length: int = Field(default=DEFAULT_MAX_LENGTH, ge=2)
    """Tokens in one example: the prompt and one answer."""
    max_prompt_length: PositiveInt | None = None
    """A further limit on the prompt of a pair, or on one that the model answers in training."""
    max_completion_length: PositiveInt | None = None
    """A further limit on the answers of a pair, or on those that the model samples. Absent, a sample has up to 256
    tokens, or half of `max_length` if that is less."""
    max_image_tokens: PositiveInt | None = None
    """For [a model that takes images](images.md): larger ones are scaled down to this. Absent, half of
    `max_length`. The model's own limit applies too."""
    truncation: Literal["auto", "keep_start", "keep_end", "drop", "split"] = "auto"
    """What becomes of [a row that is too long](data.md#long-rows). `auto` and `split` keep all of a plain text, in
    further examples. Of other rows they keep the start of an example, and the end of the prompt of a pair or of a
    sample."""
    packing: Annotated[Packing | None, Auto] = None
    """Several examples share a row. They never see each other. `true` packs training rows up to `max_length`, for a
    pair twice that, and a number up to so many tokens, or as many as the longest example has. `auto` [goes by the
    data](defaults.md). Prompts to sample for are never packed."""
    chat: bool = True
    """A prompt and an answer given as strings become a user's and an assistant's turn, if there is a chat template.
    `false` joins them as they are."""
    chat_template: Annotated[Jinja | TemplateName, Field(union_mode="left_to_right")] | None = None
    """A Jinja template, a file that holds one, or [a bundled one](templates.md#bundled-templates): `chatml` or
    `mistral`. Absent, the model's."""
    chat_options: dict[str, Annotated[StrictInt | bool | str, Field(union_mode="left_to_right")]] = Field(default={})
    """Variables for the template, such as `{enable_thinking: false}`."""
    max_dropped: Share | None = None
    """The share of a source's rows that may be unusable: `0.02` or `2%`. Absent, a tenth, or five rows if that is at
    most half."""
    remove_duplicates: bool = False
    """Drop rows that equal an earlier one."""
    remove_overlap: bool = False
    """Drop training rows that are in the evaluation data."""

    @property
    def prompt_room(self) -> int:
        """A prompt that is sampled from may have so many tokens."""
        return min(self.max_prompt_length or self.max_length, self.max_length - self.completion_length)

    @property
    def completion_length(self) -> int:
        """The part of `max_length` that is kept for an answer that the model will write."""
        return self.max_completion_length or min(256, self.max_length // 2)

    @property
    def splits_text(self) -> bool:
        """Whether plain text that is longer than `max_length` goes on in further examples."""
        return self.truncation in ("auto", "split")

    @property
    def set_names(self) -> list[str]:
        """List the names of the held-out sets that have scores of their own."""
        sources = self.train if self.eval is None else self.eval
        return list(dict.fromkeys(source.name for source in sources if source.name))

    @property
    def generations(self) -> dict[int, Generate]:
        """Return the `generate` section of each training source that has one, by the source's number."""
        return {number: source.generate for number, source in enumerate(self.train) if source.generate}

    @model_validator(mode="after")
    def _consistent(self) -> "Data":
        if any(source.generate for source in self.eval or ()):
            raise ValueError("an eval source takes no generate; leave eval out to hold out some generated prompts")
        if self.eval is not None and any(source.name for source in self.train):
            raise ValueError("a train source's name is for its part of the held-out slice; with eval, name those")
        if any(source.weight for source in self.eval or ()):
            raise ValueError("an eval source has no weight: each of its rows counts once")
        if taken := self.chat_options.keys() & RESERVED_CHAT_OPTIONS:
            raise ValueError(f"chat_options cannot set {min(taken)}")
        if self.eval is not None and self.holdout != Holdout():
            raise ValueError("holdout applies only when eval is absent")
        return self
