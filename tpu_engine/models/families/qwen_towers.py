"""This module reads the vision towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import itertools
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
from tpu_engine.models.layers.attention import Attention
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import TOWER, Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import axial_rope
from tpu_engine.models.spec.stacks import LayerGroup, Stack, uniform_layers
from tpu_engine.models.towers.qwen import Qwen3Tower, QwenProcessor, QwenTower

NORM_EPS = 1e-6
MOST_TAPS = 8


def without_axes(text: Config) -> Config:
    """Return a text config without the settings of M-RoPE, whose three axes have the same positions for text."""
    rope = {key: value for key, value in text["rope_parameters"].items() if not key.startswith("mrope_")}
    return text | {"rope_parameters": rope}


def _processor(config: Config) -> QwenProcessor:
    vision = config["vision_config"]
    return QwenProcessor(
        image_id=config["image_token_id"],
        start_id=config["vision_start_token_id"],
        end_id=config["vision_end_token_id"],
        patch=vision["patch_size"],
        merge=vision["spatial_merge_size"],
    )


def _attention(vision: Config, text: Architecture) -> Attention:
    require(vision, in_channels=(3,), out_hidden_size=(text.hidden,))
    attention = split_attention(vision["hidden_size"], vision["num_heads"])
    rope = axial_rope(attention.head_dim, tower_theta(vision))
    return replace(attention, rope=rope, biased=ATTENTION_LINEARS, fused="whole")


def _rope_pairs(text: Architecture) -> int:
    ropes = [kind.rope for kind in text.depths if isinstance(kind, Attention) and kind.rope]
    return len(ropes[0].frequencies) if ropes else 0


def _windowed_tower(config: Config, text: Architecture) -> QwenTower:
    vision = config["vision_config"]
    processor = _processor(config)
    sections = config["text_config"]["rope_parameters"].get("mrope_section", (16, 24, 24))
    if len(sections) != 3 or sum(sections) != _rope_pairs(text):
        raise BadInput(f"config.json: mrope_section must be three numbers that add up to {_rope_pairs(text)}")
    window = vision["window_size"] // processor.patch // processor.merge
    attention = replace(
        _attention(vision, text),
        window=(window * processor.merge) ** 2,
        full_layers=tuple(vision["fullatt_block_indexes"]),
    )
    mlp = Mlp(width=vision["intermediate_size"], activation=activation(vision, "hidden_act"), biased=MLP_LINEARS)
    layers = uniform_layers(vision["depth"], attention, mlp)
    return QwenTower(
        processor=processor,
        stack=Stack(hidden=vision["hidden_size"], groups=layers, norm_eps=NORM_EPS),
        has_biases=True,
        window=window,
        rope_axes=tuple(axis for axis, pairs in enumerate(sections) for _ in range(pairs)),
        frames=vision["temporal_patch_size"],
    )


def _tower(config: Config, text: Architecture, usual_sections: tuple[int, ...], taps: list[int]) -> Qwen3Tower:
    vision = config["vision_config"]
    if math.isqrt(vision["num_position_embeddings"]) ** 2 != vision["num_position_embeddings"]:
        raise BadInput("config.json: the tower's num_position_embeddings is not a square")
    mlp = Mlp(
        width=vision["intermediate_size"], activation=activation(vision, "hidden_act"), gated=False, biased=MLP_LINEARS
    )
    layer = (_attention(vision, text), mlp)
    ends = sorted({0, *(tap + 1 for tap in taps), vision["depth"]})
    groups = tuple(LayerGroup((layer,), end - start) for start, end in itertools.pairwise(ends))
    sections = config["text_config"]["rope_parameters"].get("mrope_section", usual_sections)
    # The pairs take the three axes in turn, and time has those that height and width have no need of.
    axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(_rope_pairs(text)))
    return Qwen3Tower(
        processor=_processor(config),
        stack=Stack(hidden=vision["hidden_size"], groups=groups, norm="layer", norm_eps=NORM_EPS),
        has_biases=True,
        rope_axes=axes,
        frames=vision["temporal_patch_size"],
        positions=vision["num_position_embeddings"],
        taps=len(taps),
    )


def _qwen3_5_tower(config: Config, text: Architecture) -> Qwen3Tower:
    return _tower(config, text, (11, 11, 10), taps=[])


def _qwen3_vl_tower(config: Config, text: Architecture) -> Qwen3Tower:
    vision = config["vision_config"]
    taps = vision["deepstack_visual_indexes"]
    if taps != sorted(set(taps) & set(range(vision["depth"]))) or len(taps) > min(MOST_TAPS, len(text.layers)):
        raise BadInput(f"config.json: deepstack_visual_indexes = {taps} is not supported")
    return _tower(config, text, (24, 20, 20), taps)


def _blocks(start: str, **mlp: str) -> Modules:
    return in_layers(
        f"{start}.blocks", TOWER, attn_norm="norm1", mlp_norm="norm2", qkv="attn.qkv", o="attn.proj", **mlp
    )


def _merger(ours: str, theirs: str) -> Modules:
    names = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
    return {f"vision.{ours}{name}": f"model.visual.{theirs}.{names[name]}" for name in names}


def _qwen3_modules() -> Modules:
    modules = _blocks("model.visual", up="mlp.linear_fc1", down="mlp.linear_fc2") | _merger("", "merger")
    for tap in range(MOST_TAPS):
        modules |= _merger(f"tap{tap}.", f"deepstack_merger_list.{tap}")
    return modules | {"vision.embed": "model.visual.patch_embed.proj", "vision.positions": "model.visual.pos_embed"}


_WINDOWED_MODULES = {
    "vision.embed": "visual.patch_embed.proj",
    **_blocks("visual", gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"),
    "vision.norm": "visual.merger.ln_q",
    "vision.up": "visual.merger.mlp.0",
    "vision.down": "visual.merger.mlp.2",
}

QWEN2_5_VL = Vision(_processor, _windowed_tower, _WINDOWED_MODULES, is_carried=False)
QWEN3_VL = Vision(_processor, _qwen3_vl_tower, _qwen3_modules())
QWEN3_5 = Vision(_processor, _qwen3_5_tower, _qwen3_modules())
