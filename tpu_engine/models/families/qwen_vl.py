"""Qwen2.5-VL: Qwen2 with a vision tower, and positions along three axes."""

from dataclasses import replace

from tpu_engine.errors import BadInput
from tpu_engine.models.architecture import TOWER, Architecture, Vision
from tpu_engine.models.families import llama
from tpu_engine.models.families.definition import EVERY_LINEAR, Config, Family, activation, in_layers, sizes
from tpu_engine.models.rope import Rope, plain_rope


def qwen2_5_vl(config: Config) -> Architecture:
    text, seen = config["text_config"], config["vision_config"]
    rope = dict(text["rope_parameters"])
    sections = tuple(rope.pop("mrope_section", (16, 24, 24)))
    arch = llama.qwen2(text | {"rope_parameters": rope, "tie_word_embeddings": config["tie_word_embeddings"]})
    if len(sections) != 3 or 2 * sum(sections) != arch.head_dim:
        raise BadInput(f"config.json: mrope_section must be three numbers that add up to {arch.head_dim // 2}")
    size = sizes(0, seen["hidden_size"], seen["depth"], seen["num_heads"])
    merge, side = seen["spatial_merge_size"], seen["patch_size"]
    window = seen["window_size"] // side // merge
    tower = Architecture(
        **size,
        mlp=seen["intermediate_size"],
        # Half of the pairs turn with a patch's row, and half with its column.
        rope=Rope(2 * plain_rope(size["head_dim"] // 2, seen["rope_parameters"]["rope_theta"]).frequencies),
        norm_eps=1e-6,
        activation=activation(seen, "hidden_act"),
        biased=EVERY_LINEAR,
        fused="whole",
        window=(window * merge) ** 2,
        full_layers=tuple(seen["fullatt_block_indexes"]),
    )
    patch = (seen["in_channels"], seen["temporal_patch_size"], side, side)
    return replace(arch, vision=Vision(tower, config["image_token_id"], patch, merge, window, sections))


MODULES = {
    **llama.MODULES,
    "vision.embed": "visual.patch_embed.proj",
    **in_layers("visual.blocks", TOWER, attn_norm="norm1", mlp_norm="norm2", qkv="attn.qkv", o="attn.proj"),
    **in_layers("visual.blocks", TOWER, gate="mlp.gate_proj", up="mlp.up_proj", down="mlp.down_proj"),
    "vision.norm": "visual.merger.ln_q",
    "vision.up": "visual.merger.mlp.0",
    "vision.down": "visual.merger.mlp.2",
}
RENAMED = {"model.": "model.language_model.", "visual.": "model.visual."}

FAMILIES = {"qwen2_5_vl": Family(qwen2_5_vl, "Qwen2_5_VL", MODULES, renamed=RENAMED)}
