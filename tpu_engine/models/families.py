"""For each `model_type`: its config as decoder switches, and its name for each of our modules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import STACKED, Architecture, weight_specs
from tpu_engine.models.rope import read_rope

Config = dict[str, Any]
"""config.json with transformers' defaults and current key names, as `config.read_config` returns it."""


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Config], Architecture]
    classes: str  # What the names of its classes in transformers start with.
    modules: dict[str, str]  # Ours to theirs; {} stands for the layer's number.
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)  # Endings of saved tensors that are not weights.


class Tensor(NamedTuple):
    """One tensor of a safetensors checkpoint is `weights[weight][at]`."""

    weight: str
    at: tuple[int, ...]


def require(config: Config, **supported: tuple[Any, ...]) -> None:
    for key, values in supported.items():
        if config.get(key) not in values:
            choices = ", ".join(str(value) for value in values if value is not None)
            raise BadInput(
                f"config.json: {key} = {config[key]!r} is not supported" + f"; use {choices}" * bool(choices)
            )


def llama(config: Config) -> Architecture:
    require(config, hidden_act=("silu", "swish", "gelu", "gelu_pytorch_tanh", "relu"), attention_dropout=(0, None))
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        mlp=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        rope=read_rope(config["rope_parameters"], config["head_dim"], config["max_position_embeddings"]),
        norm_eps=config["rms_norm_eps"],
        activation=config["hidden_act"],
        biased=("q", "k", "v", "o") * config["attention_bias"] + ("gate", "up", "down") * config["mlp_bias"],
        tied=config["tie_word_embeddings"],
    )


LLAMA_MODULES = {
    "embed": "model.embed_tokens",
    "layers.attn_norm": "model.layers.{}.input_layernorm",
    "layers.mlp_norm": "model.layers.{}.post_attention_layernorm",
    **{f"layers.{name}": f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkvo"},
    **{f"layers.{name}": f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
    "norm": "model.norm",
    "head": "lm_head",
    "score": "score",
}

FAMILIES = {"llama": Family(llama, "Llama", LLAMA_MODULES)}


def family(config: Config) -> Family:
    require(config, model_type=tuple(FAMILIES), quantization_config=(None,), is_causal=(True, None))
    return FAMILIES[config["model_type"]]


def architecture(config: Config) -> Architecture:
    scores = any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if scores and len(config["id2label"]) != 1:
        raise BadInput("config.json: id2label has several labels, and a reward model has one")
    return replace(family(config).architecture(config), scores=scores)


def tensor_table(config: Config, weights: list[str] | None = None) -> dict[str, Tensor]:
    """Checkpoint names to our weights (by default the model's own). Import, export and adapters all read this."""
    arch, table = architecture(config), {}
    for weight in weights or weight_specs(arch):
        module, _, leaf = weight.rpartition(".")
        for index in [(layer,) for layer in range(arch.layers)] if weight.startswith(STACKED) else [()]:
            table[f"{family(config).modules[module].format(*index)}.{leaf}"] = Tensor(weight, index)
    return table
