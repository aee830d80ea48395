"""T5 v1.0, and v1.1 with Flan-T5."""

from tpu_engine.data.model_facts import start_id
from tpu_engine.models.architecture import ENCODER, STACKED, Architecture, Dropout, Encoder
from tpu_engine.models.families.definition import Config, Family, Modules, activation, in_layers


def t5(config: Config) -> Architecture:
    # transformers 5 calls every T5 tied, and unties those whose saved head differs. Only v1.0 scales its output.
    is_first_version, rate = config["scale_decoder_outputs"], config["dropout_rate"]
    buckets = config["relative_attention_num_buckets"], config["relative_attention_max_distance"]
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["d_model"],
        mlp=config["d_ff"],
        layers=config["num_decoder_layers"],
        heads=config["num_heads"],
        kv_heads=config["num_heads"],
        head_dim=config["d_kv"],
        rope=None,
        norm_eps=config["layer_norm_epsilon"],
        gated=config["is_gated_act"],
        activation=activation(config, "dense_act_fn"),
        query_scale=1.0,
        tied=is_first_version,
        output_scale=config["d_model"] ** -0.5 if is_first_version else 1.0,
        dropout=Dropout(rate, rate, rate, rate, rate),
        encoder=Encoder(config["num_layers"], start_id(config), *buckets),
    )


def modules(arch: Architecture) -> Modules:
    attention = {"attn_norm": "layer.0.layer_norm"} | {name: f"layer.0.SelfAttention.{name}" for name in "qkvo"}
    cross = {"cross_norm": "layer.1.layer_norm"} | {f"cross_{n}": f"layer.1.EncDecAttention.{n}" for n in "qkvo"}
    names = {"embed": "shared", "head": "lm_head"} | in_layers("decoder.block", **cross)
    for side, prefix, at in (("encoder", ENCODER, "layer.1"), ("decoder", STACKED, "layer.2")):
        kernels = {"gate": "wi_0", "up": "wi_1" if arch.gated else "wi", "down": "wo"}
        mlp = {ours: f"{at}.DenseReluDense.{theirs}" for ours, theirs in kernels.items()}
        names |= in_layers(f"{side}.block", prefix, **attention, **mlp, mlp_norm=f"{at}.layer_norm")
        outside = prefix.removeprefix(STACKED)
        names[outside + "norm"] = f"{side}.final_layer_norm"
        names[outside + "distances"] = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return names


UNUSED = ("EncDecAttention.relative_attention_bias.weight",)
FAMILIES = {"t5": Family(t5, "T5", modules, UNUSED, copies=("encoder.embed_tokens", "decoder.embed_tokens"))}
