"""Architectures to train from scratch. transformers has no class for them; their tensors are named as Llama's."""

from tpu_engine.models.architecture import Alibi, Architecture
from tpu_engine.models.families.definition import Config, Family, sizes
from tpu_engine.models.families.llama import MODULES
from tpu_engine.models.rope import alibi_slopes, plain_rope

SIZES = {"vocab_size": 32000, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
DEFAULTS = SIZES | {"intermediate_size": None, "layer_norm_eps": 1e-5, "initializer_range": 0.02}


def palm(config: Config) -> Architecture:
    size = sizes(*(config[key] for key in SIZES))
    size["kv_heads"] = 1
    return Architecture(
        **size,
        mlp=config["intermediate_size"] or 4 * config["hidden_size"],
        rope=plain_rope(size["head_dim"], config["rope_theta"], interleaved=True),
        norm_eps=config["layer_norm_eps"],
        block="shared",
        tied=True,
    )


def lucid(config: Config) -> Architecture:
    return Architecture(
        **sizes(*(config[key] for key in SIZES)),
        mlp=config["intermediate_size"] or 4 * config["hidden_size"],
        rope=None,
        alibi=Alibi(alibi_slopes(config["num_attention_heads"])),
        norm="layer_unbiased",
        norm_eps=config["layer_norm_eps"],
        gated=False,
    )


FAMILIES = {
    "palm": Family(palm, "Palm", MODULES, defaults=DEFAULTS | {"rope_theta": 10000.0}),
    "lt": Family(lucid, "Lt", MODULES, defaults=DEFAULTS),
}
