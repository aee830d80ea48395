"""Each layer of Nemotron 3 is one part: Mamba-2, attention without RoPE, experts or an MLP."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families.deepseek import DENSE, read_sigmoid_experts
from tpu_engine.models.families.definition import HEADS, Family, expert_pairs, in_layers
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.kind import LayerKind, extended
from tpu_engine.models.layers.mamba import Mamba
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.layers.ungated_experts import UngatedExperts
from tpu_engine.models.spec.architecture import STACKED, Architecture
from tpu_engine.models.spec.block import Dropout
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.stacks import repeating_layers

NO_STEP_LIMIT = [0, {"__float__": "Infinity"}]


def _mamba(config: Config) -> Mamba:
    require(config, mamba_proj_bias=(config["use_bias"], False))
    if config["time_step_limit"] != NO_STEP_LIMIT:  # transformers applies it to a prompt, and not to what it generates.
        raise BadInput(f"config.json: time_step_limit = {config['time_step_limit']} is not supported")
    heads = config["mamba_num_heads"]
    if heads % config["n_groups"]:
        raise BadInput(f"config.json: n_groups = {config['n_groups']} does not divide {heads} Mamba heads")
    return Mamba(
        heads=heads,
        head_dim=config["mamba_head_dim"],
        groups=config["n_groups"],
        state_dim=config["ssm_state_size"],
        taps=config["conv_kernel"],
        has_convolution_bias=config["use_conv_bias"],
        activation=activation(config, "mamba_hidden_act"),
        first_steps=(config["time_step_min"], config["time_step_max"]),
        biased=("mamba_in", "mamba_out") if config["use_bias"] else (),
    )


def _attention(config: Config) -> Attention:
    require(config, attention_bias=(False,), sliding_window=(None,))
    return Attention(
        heads=config["num_attention_heads"], kv_heads=config["num_key_value_heads"], head_dim=config["head_dim"]
    )


def _mlp(config: Config) -> Mlp:
    return Mlp(
        width=config["intermediate_size"],
        activation=activation(config, "mlp_hidden_act"),
        gated=False,
        biased=("up", "down", "latent_in", "latent_out") if config["mlp_bias"] else (),
        prefix=DENSE,
    )


def _experts(config: Config) -> UngatedExperts:
    require(config, n_shared_experts=(1,))
    shared = replace(_mlp(config), width=config["moe_shared_expert_intermediate_size"], prefix="")
    return extended(read_sigmoid_experts(config, shared), UngatedExperts, latent=config["moe_latent_size"])


def nemotron_h(config: Config) -> Architecture:
    require(config, residual_in_fp32=(False,), hidden_dropout=(0,))  # transformers accepts these and leaves them out.
    readers = {"linear_attention": _mamba, "full_attention": _attention, "moe": _experts, "mlp": _mlp}
    kinds: dict[str, LayerKind] = {name: readers[name](config) for name in set(config["layers_block_type"])}
    return Architecture(
        vocab=config["vocab_size"],
        hidden=config["hidden_size"],
        groups=repeating_layers([(kinds[name],) for name in config["layers_block_type"]]),
        norm_eps=config["layer_norm_epsilon"],
        tied=config["tie_word_embeddings"],
        dropout=Dropout(attention=config["attention_dropout"]),
    )


MODULES = {
    "embed": "backbone.embeddings",
    **in_layers(
        "backbone.layers",
        mamba_norm="norm",
        mamba="mixer",
        mamba_in="mixer.in_proj",
        mamba_conv="mixer.conv1d",
        mamba_gated_norm="mixer.norm",
        mamba_out="mixer.out_proj",
        attn_norm="norm",
        **{name: f"mixer.{name}_proj" for name in "qkvo"},
        mlp_norm="norm",
        router="mixer.gate",
        up="mixer.shared_experts.up_proj",
        down="mixer.shared_experts.down_proj",
        latent_in="mixer.fc1_latent_proj",
        latent_out="mixer.fc2_latent_proj",
        **{"experts.ungated_up": "mixer.experts.{}.up_proj", "experts.down": "mixer.experts.{}.down_proj"},
        **expert_pairs("mixer.experts"),
    ),
    **in_layers("backbone.layers", STACKED + DENSE, mlp_norm="norm", up="mixer.up_proj", down="mixer.down_proj"),
    "norm": "backbone.norm_f",
    **HEADS,
}

FAMILIES = {
    "nemotron_h": Family(
        nemotron_h,
        "NemotronH",
        MODULES,
        renamed={"backbone.": "model."},
        carried=(r"^mtp\.",),
        fused={"up_proj": ("up_proj.weight",), "down_proj": ("down_proj.weight",)},
        expert_parameters=("up_proj", "down_proj"),
    )
}
