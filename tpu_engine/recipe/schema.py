"""The recipe's keys, types, defaults and meanings. `make docs` writes docs/recipe.md from them."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from tpu_engine.methods.distill.settings import Distill
from tpu_engine.methods.dpo.settings import Dpo
from tpu_engine.methods.grpo.settings import Grpo
from tpu_engine.methods.kto.settings import Kto
from tpu_engine.methods.orpo.settings import Orpo
from tpu_engine.methods.reward.settings import Reward
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.data import Data
from tpu_engine.recipe.endpoint import JUDGE
from tpu_engine.recipe.scoring import Evaluate, Gate
from tpu_engine.recipe.section import Auto, Duration, Listed, Location, Quantization, Section, Source
from tpu_engine.recipe.user_code import CodeSummary, built_in_or_users, for_editors, is_users

METHODS = ("sft", "dpo", "orpo", "kto", "reward", "grpo", "distill")
"""The built-in methods. Each has a folder of its name in `tpu_engine/methods/`."""


class OptimizerFacts(NamedTuple):
    """This much is known of an optimizer without JAX. `tpu_engine/training/optimizer.py` has its arithmetic."""

    title: str
    state_bytes: int | None  # Its state takes so many for each trained weight. Only JAX can count them for a user's.
    rate_factor: float = 1.0  # `train.learning_rate: auto` is AdamW's rate times this.
    has_betas: bool = False


OPTIMIZERS = {
    "adamw": OptimizerFacts("AdamW", state_bytes=8, has_betas=True),
    # Lion's update is a sign, and so larger than Adam's.
    "lion": OptimizerFacts("Lion", state_bytes=4, rate_factor=0.2, has_betas=True),
    "adafactor": OptimizerFacts("Adafactor", state_bytes=0),
}
USERS_OPTIMIZER = OptimizerFacts("your own optimizer", state_bytes=None)

MethodName = Annotated[
    str, built_in_or_users("methods", METHODS, "FILE.py:NAME"), Field(json_schema_extra=for_editors(METHODS))
]
OptimizerName = Annotated[
    str,
    built_in_or_users("optimizers", OPTIMIZERS, "FILE.py:FUNCTION"),
    Field(json_schema_extra=for_editors(OPTIMIZERS)),
]
Beta = Annotated[float, Field(ge=0, lt=1)]
# A whole number is held as an integer, so that 3 and 3.0 name the same run.
Epochs = Annotated[PositiveInt | PositiveFloat, Field(union_mode="left_to_right")]


class Lora(Section):
    """Low-rank adapters, as in PEFT."""

    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by `alpha / rank`."""
    rslora: bool = False
    """Rank-stabilised LoRA: the scale is `alpha / sqrt(rank)`."""
    dropout: Beta = 0.0
    """The dropout rate of an adapter's input."""
    targets: Annotated[list[str], Listed, Field(min_length=1)] = ["all-linear"]
    """The model's own layer names, such as `[q_proj, v_proj]`. `all-linear` is every linear layer of the blocks, except
    experts and routers. `experts` adapts every expert, and `router` every router."""
    gate_up_rank: PositiveInt | None = None
    """With the target `experts`, the rank of the pair that an expert's gate and up projections share; absent, `rank`.
    Its scale is that of the other pairs."""
    also_train: Annotated[list[str], Listed] = []
    """Modules that train in full beside the adapters, as PEFT's `modules_to_save`. `embed_tokens` and `lm_head` name
    the embedding and the head in every family."""

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class Model(Section):
    """[models.md](models.md) lists the families that can be loaded."""

    source: Source
    """A Hub id, a folder, a `gs://` prefix, a run's folder, or `STORE/runs/NAME` for that name's champion or
    [newest good run](evaluation.md#what-a-name-stands-for). Gated models use `HF_TOKEN` or `hf auth login`."""
    revision: str | None = None
    """A Hub branch, tag or commit; absent, the default branch. The run records the commit."""
    adapter: Source | None = None
    """[A PEFT adapter](models.md#adapters-as-input) on the source: a Hub id, a folder or a run. Without `lora` it is
    merged in; with `lora: {}` it goes on training."""
    adapter_revision: str | None = None
    """As `revision`, for an adapter on the Hub."""
    add_tokens: Annotated[list[Annotated[str, Field(pattern=r"\S")]], Listed] = []
    """[New special tokens](models.md#new-tokens), such as `["<|im_start|>", "<|im_end|>"]`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type. `auto` is float32 on a CPU and bfloat16 elsewhere. Trained weights and optimizer state are
    always float32."""
    attention: Literal["auto", "vanilla", "sdpa", "flash", "splash", "blockwise"] = "auto"
    """The [kernel](models.md#attention-kernels). `flash` is the device's fused one: splash on a TPU, cuDNN on a GPU,
    sdpa on a CPU. `auto` is `flash`, but vanilla on a CPU. Off a TPU, splash is interpreted, which is slow."""
    lora: Lora | None = None
    """Absent, every weight trains. Present, the base is frozen and held in the compute type."""
    quantize: Quantization | None = None
    """With `lora`: the frozen layers are [held as integers](models.md#quantized-training) in training. The export and
    its scores use the original weights."""
    config: dict[str, JsonValue] = Field(default={})
    """Changes to `config.json`, which the export keeps: `{attn_pdrop: 0}`. An unknown key is an error."""
    from_scratch: bool = False
    """Start from [random weights](models.md#from-scratch), drawn from `seed`."""
    vision: Literal["frozen", "trained"] = "frozen"
    """`trained` trains the vision tower too or, with LoRA, adapts its blocks."""

    @model_validator(mode="after")
    def _consistent(self) -> "Model":
        if self.from_scratch and self.lora:
            raise ValueError("from_scratch trains every weight, so it takes no lora")
        if self.quantize and not self.lora:
            raise ValueError("quantize holds a frozen base, so it needs lora; `lora: {}` will do")
        if self.from_scratch and self.adapter:
            raise ValueError("from_scratch reads no weights, so it takes no adapter")
        if self.adapter_revision and not self.adapter:
            raise ValueError("adapter_revision needs an adapter")
        if "model_type" in self.config and not self.from_scratch:
            raise ValueError("config.model_type makes a new model, so it needs from_scratch: true")
        return self


class Train(Section):
    """A loss, gradient or weight that is not finite ends the run with exit code 1. The checkpoints
    before it are kept."""

    batch_size: Annotated[PositiveInt | None, Auto] = None
    """Rows in one optimizer step, over all devices and all accumulation. With packing, a row holds several examples.
    `auto` [goes by the data](defaults.md)."""
    accumulation: Annotated[PositiveInt | None, Auto] = None
    """Splits the batch into passes, each padded to a multiple of `dp x fsdp` rows. `auto` leaves it to [the
    plan](planning.md) or, without one, takes the fewest passes that fit by a rough count. On an accelerator it then
    [steps down](first-step.md) until every program fits."""
    epochs: Annotated[Epochs | None, Auto] = None
    """Passes over the data, such as `2` or `0.5`. A step never mixes epochs, and an epoch's short last batch is
    trained. `auto` [goes by the data](defaults.md)."""
    steps: PositiveInt | None = None
    """Optimizer steps. It wins over `epochs`."""
    start_from: Location | None = None
    """A finished run's folder or `RUN/checkpoints/N`, whose weights and optimizer state this run [goes on
    from](checkpoints.md#going-on-from-a-run)."""
    keep_schedule: bool = False
    """With `start_from`, this run goes on at that checkpoint's step, as the other would have: for [a mended
    reward](alignment.md#when-a-reward-fails)."""
    shuffle: bool = True
    """`false` takes the rows in the sources' order in every epoch, unless you also set `data.packing`, which regroups
    them."""
    profile: bool = False
    """Writes a trace of a few steps, from a job's third, to the run's `profile/`, for XProf or Perfetto."""
    optimizer: OptimizerName = "adamw"
    """`adamw`, `lion`, `adafactor` or [your own](extending.md#your-own-optimizer), as `FILE.py:FUNCTION`. Adafactor is
    transformers', with `scale_parameter` and `relative_step` off; it factors tensors of at least 128 by 128."""
    betas: tuple[Beta, Beta] | None = None
    """Absent, `[0.9, 0.999]` for AdamW and `[0.9, 0.99]` for Lion. The other optimizers refuse this key."""
    learning_rate: Annotated[NonNegativeFloat | None, Auto] = None
    """The peak rate, which the warm-up reaches. `auto` [goes by the method, LoRA and the model](defaults.md)."""
    learning_rate_end: NonNegativeFloat = 0.0
    """The rate towards which a linear or cosine schedule falls."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate changes after the warm-up."""
    warmup_steps: Annotated[NonNegativeInt | None, Auto] = None
    """Steps in which the rate rises. `auto` is a tenth of the run, rounded down, and at most 100."""
    warmup_ratio: float | None = Field(default=None, ge=0, le=1)
    """The warm-up as a share of the steps, rounded up, in place of `warmup_steps`."""
    warmup_start: Annotated[Beta | None, Auto] = None
    """The first step's share of the peak rate. `auto` is 0 in a warm-up whose length you give, as in transformers, and
    else one step's rise, so that no step is wasted."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled. Norms and biases do not decay."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The norm to which the gradient is clipped. `null` turns clipping off."""
    remat: Literal["auto", "none", "full", "dots"] = "auto"
    """What is computed again for the gradient: `none` redoes only norms and activation functions, `dots` keeps matrix
    products, and `full` keeps each layer's input. Without [a plan](planning.md), `auto` takes `none` if a rough count
    says that it fits easily, else `full`. On an accelerator it then [steps down](first-step.md) until the step fits."""
    save_every: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    save_interval: Duration | None = 900
    """A checkpoint is also saved when this long has passed since the last, such as `15m`. `null` leaves it to
    `save_every`."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay. With one there is none to fall back to."""
    log_every: PositiveInt = 1
    """Steps between logged rows. A row describes its own step; it is no average, except for the time of [queued
    steps](performance.md#the-tpu-program)."""
    time_limit: Duration | None = None
    """Such as `7h` or `1h30m`, counted from the command's first training job, through any restarts. It saves and exits
    75; the same command resumes."""

    @model_validator(mode="after")
    def _consistent(self) -> "Train":
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.betas and is_users(self.optimizer):
            raise ValueError("betas does not reach your own optimizer; set them in its function")
        if self.betas and not self.optimizer_facts.has_betas:
            raise ValueError(f"{self.optimizer} has no betas")
        if self.learning_rate_end and self.schedule == "constant":
            raise ValueError("a constant schedule has no learning_rate_end")
        return self

    @property
    def optimizer_facts(self) -> OptimizerFacts:
        return OPTIMIZERS.get(self.optimizer, USERS_OPTIMIZER)

    @property
    def rows(self) -> int:
        """The batch size, in a recipe whose defaults have been chosen."""
        assert self.batch_size is not None
        return self.batch_size

    @property
    def peak_rate(self) -> float:
        """The learning rate, in a recipe whose defaults have been chosen."""
        assert self.learning_rate is not None
        return self.learning_rate

    @property
    def passes(self) -> int:
        """The number of passes in a step. `auto` is one until a plan or a job has replaced it."""
        return min(self.accumulation or 1, self.rows)


class Export(Section):
    """Every export is [read back and compared with the trainer's model](evaluation.md#the-export)."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` keeps the source's type if that keeps at least 90% of what training changed, and else writes float32 and
    says why."""
    shard_gb: PositiveFloat = 4.0
    """The size of a safetensors file."""


class Wandb(Section):
    """Logging to Weights & Biases.

    The key comes from `WANDB_API_KEY` or `wandb login`, and is checked for before training. A run keeps one W&B run
    across resumes; steps that a resume repeats are logged twice there, with equal values.
    """

    project: str = "podtune"
    """The W&B project."""
    entity: str | None = None
    """The team or user; absent, your own."""
    tags: list[str] = []
    """The W&B run's tags."""


class TensorBoard(Section):
    """Event files in the run's `tensorboard/` folder, renewed every 30 seconds. It has no keys.

    `tensorboard --logdir STORE/runs` shows every run.
    """


class Publish(Section):
    """Publishing to the Hugging Face Hub.

    The token is checked before training. The model, the adapter (in `adapter/`) and a card go up in one commit, which
    also deletes an earlier model's weight files. The card has the settings and the scores, and no rows or paths.
    """

    repo: str = Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")
    """`owner/name` on the Hub."""
    private: bool = True
    """Of a new repository. An existing public one is refused unless this is `false`."""
    license: str | None = None
    """For the card's metadata. The source's licence files are copied in any case."""


class Recipe(Section):
    """A recipe is one YAML file. Only `model.source` and `data.train` are required."""

    name: str = Field("run", min_length=1, max_length=100)
    """Runs of one name share a folder and a champion. Neither `name` nor `store` can hold `[`, `]`, `*` or `?`: Orbax
    reads those as a pattern, and writes checkpoints that it cannot load."""
    method: MethodName = "sft"
    """How to train: `sft`, `dpo`, `orpo`, `kto`, `reward`, `grpo` or `distill`. Each but `sft` has a section of its
    name. [Your own](extending.md#your-own-method) is written as `FILE.py:NAME`, and is experimental."""
    store: Location = Field("podtune-store", validate_default=True)
    """A folder or a `gs://` prefix. A bundled recipe's store is in the working folder."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Drives the held-out slice, packing, the row order, new weights, dropout and sampling."""
    model: Model
    """The model to start from, and which of its weights train."""
    data: Data = Data()
    """What to train and evaluate on."""
    train: Train = Train()
    """The optimizer, the schedule and checkpoints."""
    dpo: Dpo = Dpo()
    """For `method: dpo`."""
    orpo: Orpo = Orpo()
    """For `method: orpo`."""
    kto: Kto = Kto()
    """For `method: kto`."""
    reward: Reward = Reward()
    """For `method: reward`."""
    grpo: Grpo = Grpo()
    """For `method: grpo`."""
    distill: Distill = Distill()
    """For `method: distill`."""
    compute: Compute = Compute()
    """Where the work runs."""
    evaluate: Evaluate = Evaluate()
    """What is measured beyond the held-out loss, and when."""
    gate: Gate | None = None
    """The scores that a run needs to become the champion."""
    export: Export = Export()
    """The files of the tuned model."""
    wandb: Wandb | None = None
    """Turns Weights & Biases on; `wandb: {}` will do."""
    tensorboard: TensorBoard | None = None
    """`tensorboard: {}` writes event files into the run."""
    publish: Publish | None = None
    """Where on the Hub the model goes. Without this section nothing is uploaded."""

    _code: dict[str, str] = PrivateAttr(default_factory=dict)
    _code_summary: CodeSummary | None = PrivateAttr(default=None)

    @property
    def code(self) -> dict[str, str]:
        """A pinned recipe, and a job's, holds the text of the user's files and of the modules beside them, by path."""
        return self._code

    @property
    def code_summary(self) -> CodeSummary | None:
        """A run's recipe has this if it names a user's method or optimizer. Read from the store, it has no `code`."""
        return self._code_summary

    def with_code(self, code: dict[str, str]) -> "Recipe":
        copy = self.model_copy()
        copy._code = code
        return copy

    def with_code_summary(self, summary: CodeSummary) -> "Recipe":
        copy = self.model_copy()
        copy._code_summary = summary
        return copy

    @property
    def expects_images(self) -> bool:
        """Tell whether the settings alone show that the rows have images."""
        return self.model.vision == "trained" or self.data.max_image_tokens is not None

    def filters(self) -> list[str]:
        """List the graders that choose among generated answers."""
        return [name for settings in self.data.generations.values() for name in settings.keep]

    def training_code(self) -> dict[str, str]:
        """Return the FILE.py:NAME of the method and of the optimizer, by their dotted keys, where they are a user's."""
        named = {"method": self.method, "train.optimizer": self.train.optimizer}
        return {key: name for key, name in named.items() if is_users(name)}

    @model_validator(mode="after")
    def _method_is_not_forgotten(self) -> "Recipe":
        sections = self.model_fields_set.intersection(METHODS)
        if sections and "method" not in self.model_fields_set:
            raise ValueError(f"there is a {min(sections)} section and no method; add `method: {min(sections)}`")
        return self

    @model_validator(mode="after")
    def _judge_grades_by_a_rubric(self) -> "Recipe":
        judge = self.evaluate.judge
        graders = [source.builtin for source in self.grpo.rewards] + self.filters()
        if JUDGE in graders and not (judge and judge.rubric):
            raise ValueError("the grader `judge` needs evaluate.judge, with a rubric")
        if judge and not judge.compare and JUDGE not in graders:
            raise ValueError("evaluate.judge does not compare, and neither grpo.rewards nor a `keep` lists `judge`")
        return self

    @model_validator(mode="after")
    def _name_is_one_folder(self) -> "Recipe":
        if self.name in (".", "..") or any(c in "/\\" or not c.isprintable() for c in self.name):
            raise ValueError("name becomes a folder, so it cannot be . or .., or hold a slash or a control character")
        for key, path in (("name", self.name), ("store", self.store)):
            if set("[]*?") & set(path):  # Orbax reads them as a pattern, and saves what it cannot load.
                raise ValueError(f"{key}: checkpoints cannot be kept under a path with any of [ ] * ? (got {path})")
        return self
