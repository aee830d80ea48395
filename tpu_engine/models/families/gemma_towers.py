"""This module reads the vision towers of Gemma 3 and Gemma 4."""

import math
from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families.definition import (
    ATTENTION_LINEARS,
    MLP_LINEARS,
    Modules,
    Vision,
    in_layers,
    split_attention,
    tower_theta,
)
from tpu_engine.models.layers.clamped_linears import ClampedAttention, ClampedMlp
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.layers.shared_attention import NormedValueAttention
from tpu_engine.models.spec.architecture import TOWER, Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import axial_rope
from tpu_engine.models.spec.stacks import Stack, uniform_layers
from tpu_engine.models.towers.gemma3 import Gemma3Processor, Gemma3Tower
from tpu_engine.models.towers.gemma4 import BUDGETS, Gemma4Processor, Gemma4Tower


def _gemma3_processor(config: Config) -> Gemma3Processor:
    vision = config["vision_config"]
    side = math.isqrt(config["mm_tokens_per_image"])
    return Gemma3Processor(
        image_id=config["image_token_index"],
        start_id=config["boi_token_index"],
        end_id=config["eoi_token_index"],
        patch=vision["patch_size"],
        merge=vision["image_size"] // vision["patch_size"] // side,
        side=side,
    )


def _gemma3_tower(config: Config, text: Architecture) -> Gemma3Tower:
    vision = config["vision_config"]
    require(vision, num_channels=(3,), attention_dropout=(0,))
    processor = _gemma3_processor(config)
    side = processor.side * processor.merge
    if (side * processor.patch, processor.side**2) != (vision["image_size"], config["mm_tokens_per_image"]):
        raise BadInput("config.json: mm_tokens_per_image is not a square that divides the tower's patches")
    attention = replace(split_attention(vision["hidden_size"], vision["num_attention_heads"]), biased=ATTENTION_LINEARS)
    mlp = Mlp(
        width=vision["intermediate_size"], activation=activation(vision, "hidden_act"), gated=False, biased=MLP_LINEARS
    )
    layers = uniform_layers(vision["num_hidden_layers"], attention, mlp)
    return Gemma3Tower(
        processor=processor,
        stack=Stack(hidden=vision["hidden_size"], groups=layers, norm="layer", norm_eps=vision["layer_norm_eps"]),
        two_way_tokens=processor.side**2,
        side=side,
    )


def _gemma4_processor(config: Config) -> Gemma4Processor:
    vision = config["vision_config"]
    return Gemma4Processor(
        image_id=config["image_token_id"],
        start_id=config["boi_token_id"],
        end_id=config["eoi_token_id"],
        patch=vision["patch_size"],
        merge=vision["pooling_kernel_size"],
    )


def _gemma4_tower(config: Config, text: Architecture) -> Gemma4Tower:
    vision = config["vision_config"]
    require(vision, attention_dropout=(0,))
    attention_kind, mlp_kind = (
        (ClampedAttention, ClampedMlp) if vision["use_clipped_linears"] else (NormedValueAttention, Mlp)
    )
    attention = attention_kind(
        heads=vision["num_attention_heads"],
        kv_heads=vision["num_key_value_heads"],
        head_dim=vision["head_dim"],
        rope=replace(axial_rope(vision["head_dim"], tower_theta(vision)), parts=2),
        qk_norm=True,
        query_scale=1.0,
        norm_eps=vision["rms_norm_eps"],
        values_are_keys=False,
        shares_kv=False,
    )
    mlp = mlp_kind(width=vision["intermediate_size"], activation=activation(vision, "hidden_activation"))
    layers = uniform_layers(vision["num_hidden_layers"], attention, mlp)
    is_two_way = config["text_config"]["use_bidirectional_attention"] == "vision"
    return Gemma4Tower(
        processor=_gemma4_processor(config),
        stack=Stack(hidden=vision["hidden_size"], groups=layers, block="sandwich", norm_eps=vision["rms_norm_eps"]),
        two_way_tokens=max(BUDGETS) if is_two_way else 0,
        two_way_needs_window=True,
        stand_in_id=config["text_config"]["pad_token_id"],
        positions=vision["position_embedding_size"],
        standardizes=vision["standardize"],
    )


_LAYERS = "model.vision_tower.encoder.layers"
_GEMMA3_MODULES = {
    "vision.embed": "model.vision_tower.embeddings.patch_embedding",
    "vision.positions": "model.vision_tower.embeddings.position_embedding",
    **in_layers(_LAYERS, TOWER, attn_norm="layer_norm1", mlp_norm="layer_norm2", up="mlp.fc1", down="mlp.fc2"),
    **in_layers(_LAYERS, TOWER, o="self_attn.out_proj", **{name: f"self_attn.{name}_proj" for name in "qkv"}),
    "vision.norm": "model.vision_tower.post_layernorm",
    "vision.pooled_norm": "model.multi_modal_projector.mm_soft_emb_norm",
    "vision.projector": "model.multi_modal_projector",
}


def _gemma4_modules() -> Modules:
    names = {
        "attn_norm": "input_layernorm",
        "attn_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
    }
    for block, linears in (("self_attn", "qkvo"), ("mlp", MLP_LINEARS)):
        for name in linears:
            names |= {name: f"{block}.{name}_proj.linear", f"{name}_limits": f"{block}.{name}_proj"}
    return in_layers(_LAYERS, TOWER, **names) | {
        "vision.embed": "model.vision_tower.patch_embedder.input_proj",
        "vision.patches": "model.vision_tower.patch_embedder",
        "vision.pooled": "model.vision_tower",
        "vision.project": "model.embed_vision.embedding_projection",
    }


GEMMA3 = Vision(_gemma3_processor, _gemma3_tower, _GEMMA3_MODULES)
GEMMA4 = Vision(_gemma4_processor, _gemma4_tower, _gemma4_modules())
