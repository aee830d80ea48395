"""This family reads T5 v1.0, and v1.1 with Flan-T5."""

from tpu_engine.data.model_facts import start_id
from tpu_engine.models.families.definition import Family, Modules, in_layers
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.cross_attention import CrossAttention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import ENCODER, Architecture, EncoderSettings
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config_values import Config, activation
from tpu_engine.models.spec.stacks import Stack, uniform_layers


def t5(config: Config) -> Architecture:
    heads = config["num_heads"]
    attention = Attention(heads=heads, kv_heads=heads, head_dim=config["d_kv"], query_scale=1.0)
    cross_attention = CrossAttention(heads=heads, kv_heads=heads, head_dim=config["d_kv"])
    mlp = Mlp(width=config["d_ff"], activation=activation(config, "dense_act_fn"), gated=config["is_gated_act"])
    rate = config["dropout_rate"]
    encoder_stack = Stack(
        hidden=config["d_model"],
        groups=uniform_layers(config["num_layers"], attention, mlp),
        norm_eps=config["layer_norm_epsilon"],
        dropout=Dropout(rate, rate, rate, rate, rate),
    )
    encoder = EncoderSettings(
        stack=encoder_stack,
        start_id=start_id(config),
        buckets=config["relative_attention_num_buckets"],
        max_distance=config["relative_attention_max_distance"],
    )
    # transformers 5 calls every T5 tied, and unties those whose saved head differs. Only v1.0 scales its output.
    is_first_version = config["scale_decoder_outputs"]
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["d_model"],
        groups=uniform_layers(config["num_decoder_layers"], attention, cross_attention, mlp),
        norm_eps=config["layer_norm_epsilon"],
        dropout=encoder_stack.dropout,
        tied=is_first_version,
        output_scale=config["d_model"] ** -0.5 if is_first_version else 1.0,
        encoder=encoder,
    )


def modules(config: Config) -> Modules:
    attention = {"attn_norm": "layer.0.layer_norm"} | {name: f"layer.0.SelfAttention.{name}" for name in "qkvo"}
    cross = {"cross_norm": "layer.1.layer_norm"} | {f"cross_{n}": f"layer.1.EncDecAttention.{n}" for n in "qkvo"}
    distances = "block.0.layer.0.SelfAttention.relative_attention_bias"
    return {
        "embed": "shared",
        **in_layers("encoder.block", ENCODER, **attention, **_mlp_modules(config, "layer.1")),
        "encoder.distances": f"encoder.{distances}",
        "encoder.norm": "encoder.final_layer_norm",
        **in_layers("decoder.block", **attention, **cross, **_mlp_modules(config, "layer.2")),
        "distances": f"decoder.{distances}",
        "norm": "decoder.final_layer_norm",
        "head": "lm_head",
    }


def _mlp_modules(config: Config, start: str) -> Modules:
    kernels = {"gate": "wi_0", "up": "wi_1" if config["is_gated_act"] else "wi", "down": "wo"}
    names = {ours: f"{start}.DenseReluDense.{theirs}" for ours, theirs in kernels.items()}
    return names | {"mlp_norm": f"{start}.layer_norm"}


UNUSED = ("EncDecAttention.relative_attention_bias.weight",)
FAMILIES = {"t5": Family(t5, "T5", modules, UNUSED, copies=("encoder.embed_tokens", "decoder.embed_tokens"))}
