"""Reading an adapter_config.json. A setting that changes what the adapter computes is implemented or refused."""

import json
import math

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from tpu_engine.errors import BadInput
from tpu_engine.recipe.schema import Lora
from tpu_engine.storage import store
from tpu_engine.storage.model_files import ADAPTER_CONFIG, PinnedAdapter

# The adapter's tensors tell which modules it has, and the rest say nothing of what it computes.
WITHOUT_EFFECT = {
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "fan_in_fan_out",
    "modules_to_tie",
    "auto_mapping",
    "inference_mode",
    "peft_version",
    "runtime_config",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
}
# We implement these values, and any other setting must be off. Initializations such as PiSSA change the base too.
SUPPORTED = {
    "peft_type": ("LORA",),
    "bias": ("none", None),
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", None),
}
ADAPTABLE_PARAMETERS = ("up_proj", "down_proj", "gate.weight", "router.weight")  # Experts and routers have these.
GATE_UP_PATTERN = r".*\.gate_up_proj"
"""When it adapts experts' fused gate and up projections, PEFT doubles their rank and alpha under this key."""


class PeftConfig(BaseModel):
    """These are the settings of an adapter that we use, with PEFT's names and defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, PositiveFloat] = {}
    target_parameters: list[str] = []
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False

    def lora(self) -> Lora:
        return Lora(
            rank=self.r,
            alpha=self.lora_alpha,
            dropout=self.lora_dropout,
            rslora=self.use_rslora,
            gate_up_rank=self.rank_pattern.get(GATE_UP_PATTERN),
        )

    def gate_up_lora(self) -> Lora:
        """Return the rank and the scale of the pair that an expert's gate and up projections share."""
        rank = self.rank_pattern.get(GATE_UP_PATTERN, self.r)
        alpha = self.alpha_pattern.get(GATE_UP_PATTERN, self.lora_alpha)
        return Lora(rank=rank, alpha=alpha, rslora=self.use_rslora)


def gate_up_patterns(lora: Lora) -> dict[str, dict[str, float]]:
    """Make the settings under which PEFT gives the experts' first pair its own rank, and the scale of the others."""
    rank = lora.gate_up_rank
    if rank is None:
        return {}
    alpha = lora.scale * (math.sqrt(rank) if lora.rslora else rank)
    return {"rank_pattern": {GATE_UP_PATTERN: rank}, "alpha_pattern": {GATE_UP_PATTERN: alpha}}


def read_peft_config(adapter: PinnedAdapter) -> PeftConfig:
    where = f"{adapter.files.source}: {ADAPTER_CONFIG}"
    try:
        written = store.read_json(adapter.uri(ADAPTER_CONFIG))
    except ValueError as error:
        raise BadInput(f"{where} is not valid JSON: {error}") from None
    if not isinstance(written, dict) or "peft_type" not in written:
        raise BadInput(f"{where} has no peft_type")
    for key in ["peft_type", *written]:
        if _is_unsupported(key, written[key]):
            raise _refusal(where, key, written[key])
    try:
        config = PeftConfig.model_validate({key: value for key, value in written.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"{where}: {problem['loc'][0]}: {problem['msg']}") from None
    if not all(name.endswith(ADAPTABLE_PARAMETERS) for name in config.target_parameters):
        raise _refusal(where, "target_parameters", config.target_parameters)
    adapts_gate_up = any(name.endswith("gate_up_proj") for name in config.target_parameters)
    for key in ("rank_pattern", "alpha_pattern"):
        if written.get(key) and not (adapts_gate_up and written[key].keys() == {GATE_UP_PATTERN}):
            raise _refusal(where, key, written[key])
    return config


def _refusal(where: str, key: str, value: object) -> BadInput:
    remedy = "merge the adapter with PEFT's merge_and_unload, and make that model the source"
    return BadInput(f"{where}: {key} = {json.dumps(value)} is not supported; {remedy}")


def _is_unsupported(key: str, value: object) -> bool:
    if key in SUPPORTED:
        return value not in SUPPORTED[key]
    return bool(value) and key not in WITHOUT_EFFECT and key not in PeftConfig.model_fields
