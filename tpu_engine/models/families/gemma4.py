"""Gemma 4 has attention of two shapes.

Depending on its size, it also has keys and values shared between layers, an embedding for each layer, or experts beside
the MLP.
"""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families import gemma_towers, llama_like
from tpu_engine.models.families.definition import FUSED_EXPERTS, Family, Modules, expert_pairs
from tpu_engine.models.families.multimodal import with_towers
from tpu_engine.models.layers.experts_beside_mlp import ExpertsBesideMlp
from tpu_engine.models.layers.kind import LayerKind
from tpu_engine.models.layers.layer_scale import LayerScale
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.layers.per_layer_input import PerLayerInput
from tpu_engine.models.layers.shared_attention import NormedValueAttention, SharedKvAttention
from tpu_engine.models.spec.architecture import STACKED, Architecture, PerLayerEmbedding
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import read_rope
from tpu_engine.models.spec.stacks import Layer, repeating_layers

PREFIXES = {"sliding_attention": "", "full_attention": "full."}
SHARED_KV = "borrowing."  # The prefix is part of the stored weights' names.
WIDE = "wide."


def gemma4(config: Config) -> Architecture:
    require(config, use_bidirectional_attention=(None, "vision"))
    layers = [_layer(config, depth) for depth in range(config["num_hidden_layers"])]
    kinds = {kind for layer in layers for kind in layer}
    if len({kind.name for kind in kinds}) < len(kinds):
        raise BadInput("config.json: per_layer_config differs between layers of one type, which is not supported")
    width = config.get("hidden_size_per_layer_input")
    if width and config["vocab_size_per_layer_input"] < config["vocab_size"]:
        raise BadInput("config.json: vocab_size_per_layer_input is less than vocab_size")
    return replace(
        llama_like.like_llama(config, _own_attention(config, 0), _feed_forward(config, 0)),
        groups=repeating_layers(layers),
        block="sandwich",
        embed_scale=config["hidden_size"] ** 0.5,
        logit_cap=config["final_logit_softcapping"],
        per_layer=PerLayerEmbedding(config["vocab_size_per_layer_input"], width) if width else None,
    )


def _layer(config: Config, depth: int) -> Layer:
    attention = _shared_kv_attention(config, depth) if _reuses_kv(config, depth) else _own_attention(config, depth)
    kinds = [attention, _feed_forward(config, depth)]
    if width := config.get("hidden_size_per_layer_input"):
        kinds.append(PerLayerInput(width=width, activation=activation(config, "hidden_activation")))
    return (*kinds, LayerScale())


def _reuses_kv(config: Config, depth: int) -> bool:
    """Tell whether the layer uses the keys and values of an earlier one."""
    return depth >= config["num_hidden_layers"] - config["num_kv_shared_layers"]


def _layer_config(config: Config, depth: int) -> Config:
    by_depth = {int(number): changes for number, changes in (config.get("per_layer_config") or {}).items()}
    changes = by_depth.get(depth, {})
    if unknown := changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise BadInput(f"config.json: {min(unknown)} in per_layer_config is not supported")
    return config | changes


def _own_attention(config: Config, depth: int) -> NormedValueAttention:
    layer_type = config["layer_types"][depth]
    require({"layer_types": layer_type}, layer_types=tuple(PREFIXES))
    is_full = layer_type == "full_attention"
    own = _layer_config(config, depth)
    return NormedValueAttention(
        prefix=PREFIXES[layer_type],
        biased=llama_like.attention_biases(config),
        heads=config["num_attention_heads"],
        kv_heads=own["num_key_value_heads"],
        head_dim=own["head_dim"],
        rope=read_rope(config["rope_parameters"][layer_type], own["head_dim"], config["max_position_embeddings"]),
        qk_norm=True,
        query_scale=1.0,
        window=None if is_full else config["sliding_window"],
        norm_eps=config["rms_norm_eps"],
        values_are_keys=is_full and config["attention_k_eq_v"],
        shares_kv=config["num_kv_shared_layers"] > 0,
    )


def _shared_kv_attention(config: Config, depth: int) -> SharedKvAttention:
    layer_types = config["layer_types"]
    kv_sources = [i for i in range(depth) if layer_types[i] == layer_types[depth] and not _reuses_kv(config, i)]
    if not kv_sources:
        raise BadInput(f"config.json: num_kv_shared_layers leaves layer {depth} no earlier layer of its type")
    kv_source = _own_attention(config, kv_sources[-1])
    return SharedKvAttention.of(kv_source, kv_source_index=len(kv_sources) - 1, prefix=SHARED_KV + kv_source.prefix)


def _feed_forward(config: Config, depth: int) -> LayerKind:
    mlp = llama_like.read_mlp(config, "hidden_activation")
    if config["use_double_wide_mlp"] and _reuses_kv(config, depth):
        mlp = Mlp(prefix=WIDE, width=2 * mlp.width, activation=mlp.activation)
    if not config.get("enable_moe_block"):
        return mlp
    require(config, use_double_wide_mlp=(False,))
    return ExpertsBesideMlp(
        width=config["moe_intermediate_size"],
        number=config["num_experts"],
        chosen=config["top_k_experts"],
        renormalised=True,
        balance=0.0,
        activation=mlp.activation,
        dense_width=mlp.width,
        norm_eps=config["rms_norm_eps"],
    )


def _modules() -> Modules:
    modules = llama_like.GEMMA_MODULES | llama_like.layer_modules(
        per_layer_gate="per_layer_input_gate",
        per_layer_out="per_layer_projection",
        per_layer_out_norm="post_per_layer_input_norm",
        router="router.proj",
        **expert_pairs("experts"),
        routing="router",
        dense_norm="pre_feedforward_layernorm",
        dense_out_norm="post_feedforward_layernorm_1",
        routed_norm="pre_feedforward_layernorm_2",
        routed_out_norm="post_feedforward_layernorm_2",
        **{f"experts.{name}": f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
    )
    for prefix in (PREFIXES["full_attention"], SHARED_KV, SHARED_KV + PREFIXES["full_attention"], WIDE):
        for ours, theirs in llama_like.GEMMA_MODULES.items():
            if ours.startswith(STACKED):
                modules[STACKED + prefix + ours.removeprefix(STACKED)] = theirs
    return modules | {
        f"{STACKED}scale": "model.layers.{}",
        "per_layer.embed": "model.embed_tokens_per_layer",
        "per_layer.project": "model.per_layer_model_projection",
        "per_layer.norm": "model.per_layer_projection_norm",
    }


UNUSED_KEYS = r"\.self_attn\.[kv]_(proj|norm)\."  # Layers that reuse keys and values may still have these saved.
TEXT = Family(
    gemma4,
    "Gemma4Text",
    _modules(),
    carried=(UNUSED_KEYS,),
    fused=FUSED_EXPERTS,
    is_always_fused=True,
    has_linear_router=True,
)

FAMILIES = {
    "gemma4": with_towers(TEXT, "Gemma4", gemma_towers.GEMMA4),
    "gemma4_text": TEXT,
    "gemma4_unified": with_towers(TEXT, "Gemma4Unified"),
    "gemma4_unified_text": replace(TEXT, classes="Gemma4UnifiedText"),
}
