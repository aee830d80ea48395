"""The recipe's keys, types and defaults. docs/recipe.md says what each one does."""

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.data import Data
from tpu_engine.recipe.method_sections import Dpo, Grpo, Orpo, Reward
from tpu_engine.recipe.scoring import Evaluate, Gate
from tpu_engine.recipe.section import Auto, Duration, Location, Section, Source

Beta = Annotated[float, Field(ge=0, lt=1)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Lora(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    dropout: Beta = 0.0
    targets: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)] = ["all-linear"]


class Model(Section):
    source: Source
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    attention: Literal["auto", "vanilla", "sdpa", "flash", "splash", "blockwise"] = "auto"
    lora: Lora | None = None
    config: dict[str, JsonValue] = Field(default={})
    from_scratch: bool = False
    vision: Literal["frozen", "trained"] = "frozen"

    @model_validator(mode="after")
    def _consistent(self) -> "Model":
        if self.from_scratch and self.lora:
            raise ValueError("from_scratch trains every weight, so it takes no lora")
        if "model_type" in self.config and not self.from_scratch:
            raise ValueError("config.model_type makes a new model, so it needs from_scratch: true")
        return self


class Train(Section):
    batch_size: PositiveInt = 16
    accumulation: Annotated[PositiveInt | None, Auto] = 1
    epochs: PositiveInt = 1
    steps: PositiveInt | None = None
    shuffle: bool = True
    profile: bool = False
    optimizer: Literal["adamw", "lion", "adafactor"] = "adamw"
    betas: tuple[Beta, Beta] | None = None
    learning_rate: NonNegativeFloat = 2e-5
    learning_rate_end: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat | None = 1.0
    remat: Literal["auto", "none", "full", "dots"] = "auto"
    save_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 2
    log_every: PositiveInt = 1
    time_limit: Duration | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        if self.batch_size % self.passes:
            raise ValueError(f"accumulation {self.accumulation} does not divide batch_size {self.batch_size}")
        if self.betas and self.optimizer == "adafactor":
            raise ValueError("adafactor has no betas")
        if self.learning_rate_end and self.schedule == "constant":
            raise ValueError("a constant schedule has no learning_rate_end")
        return self

    @property
    def passes(self) -> int:
        """Only a plan makes more than one of `auto`."""
        return self.accumulation or 1


class Export(Section):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    shard_gb: PositiveFloat = 4.0


class Wandb(Section):
    project: str = "podtune"
    entity: str | None = None
    tags: list[str] = []


class Publish(Section):
    repo: str = Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")
    private: bool = True
    license: str | None = None


class Recipe(Section):
    name: str = Field("run", min_length=1, max_length=100)
    method: Literal["sft", "dpo", "orpo", "reward", "grpo"] = "sft"
    store: Location = Field("podtune-store", validate_default=True)
    seed: int = Field(0, ge=0, lt=2**31)
    model: Model
    data: Data = Data()
    train: Train = Train()
    dpo: Dpo = Dpo()
    orpo: Orpo = Orpo()
    reward: Reward = Reward()
    grpo: Grpo = Grpo()
    compute: Compute = Compute()
    evaluate: Evaluate = Evaluate()
    gate: Gate | None = None
    export: Export = Export()
    wandb: Wandb | None = None
    publish: Publish | None = None

    @model_validator(mode="after")
    def _method_is_not_forgotten(self) -> "Recipe":
        sections = {"dpo", "orpo", "reward", "grpo"} & self.model_fields_set
        if sections and "method" not in self.model_fields_set:
            raise ValueError(f"there is a {min(sections)} section and no method; add `method: {min(sections)}`")
        return self

    @model_validator(mode="after")
    def _name_is_one_folder(self) -> "Recipe":
        if self.name in (".", "..") or any(c in "/\\" or not c.isprintable() for c in self.name):
            raise ValueError("name becomes a folder, so it cannot be . or .., or hold a slash or a control character")
        for key, path in (("name", self.name), ("store", self.store)):
            if set("[]*?") & set(path):  # Orbax reads them as a pattern, and saves what it cannot load.
                raise ValueError(f"{key}: checkpoints cannot be kept under a path with any of [ ] * ? (got {path})")
        return self
