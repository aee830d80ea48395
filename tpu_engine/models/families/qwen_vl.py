"""Qwen2.5-VL is Qwen2 with a vision tower, and with positions along three axes."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import (
    ATTENTION_LINEARS,
    MLP_LINEARS,
    Family,
    in_layers,
    split_attention,
)
from tpu_engine.models.layers.mlp import Mlp
from tpu_engine.models.spec.architecture import (
    TOWER,
    Architecture,
    Stack,
    VisionSettings,
    uniform_layers,
)
from tpu_engine.models.spec.config_values import Config, activation
from tpu_engine.models.spec.rope import Rope, plain_rope


def qwen2_5_vl(config: Config) -> Architecture:
    text = config["text_config"]
    rope = dict(text["rope_parameters"])
    sections = tuple(rope.pop("mrope_section", (16, 24, 24)))
    arch = llama_like.qwen2(text | {"rope_parameters": rope, "tie_word_embeddings": config["tie_word_embeddings"]})
    head_dim = llama_like.head_dim_of(text)
    if len(sections) != 3 or 2 * sum(sections) != head_dim:
        raise BadInput(f"config.json: mrope_section must be three numbers that add up to {head_dim // 2}")
    return replace(arch, vision=_vision(config["vision_config"], config["image_token_id"], sections))


def _vision(config: Config, image_id: int, sections: tuple[int, ...]) -> VisionSettings:
    merge = config["spatial_merge_size"]
    side = config["patch_size"]
    window = config["window_size"] // side // merge
    attention = split_attention(config["hidden_size"], config["num_heads"])
    # Half of the pairs turn with a patch's row, and half with its column.
    frequencies = plain_rope(attention.head_dim // 2, config["rope_parameters"]["rope_theta"]).frequencies
    attention = replace(
        attention,
        rope=Rope(frequencies + frequencies),
        biased=ATTENTION_LINEARS,
        fused="whole",
        window=(window * merge) ** 2,
        full_layers=tuple(config["fullatt_block_indexes"]),
    )
    mlp = Mlp(width=config["intermediate_size"], activation=activation(config, "hidden_act"), biased=MLP_LINEARS)
    return VisionSettings(
        tower=Stack(
            hidden=config["hidden_size"], groups=uniform_layers(config["depth"], attention, mlp), norm_eps=1e-6
        ),
        head_dim=attention.head_dim,
        image_id=image_id,
        patch=(config["in_channels"], config["temporal_patch_size"], side, side),
        merge=merge,
        window=window,
        sections=sections,
    )


MODULES = {
    **llama_like.MODULES,
    "vision.embed": "visual.patch_embed.proj",
    **in_layers("visual.blocks", TOWER, attn_norm="norm1", mlp_norm="norm2", qkv="attn.qkv", o="attn.proj"),
    **in_layers("visual.blocks", TOWER, gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"),
    "vision.norm": "visual.merger.ln_q",
    "vision.up": "visual.merger.mlp.0",
    "vision.down": "visual.merger.mlp.2",
}
RENAMED = {"model.": "model.language_model.", "visual.": "model.visual."}

FAMILIES = {"qwen2_5_vl": Family(qwen2_5_vl, "Qwen2_5_VL", MODULES, renamed=RENAMED)}
