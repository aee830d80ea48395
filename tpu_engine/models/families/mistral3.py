"""This module reads Ministral 3, and the Mistral 3 checkpoints that hold it or Mistral beside a vision tower."""

from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import MLP_LINEARS, Family, Vision, in_layers, split_attention, tower_theta
from tpu_engine.models.families.multimodal import like_llava
from tpu_engine.models.spec.architecture import TOWER, Architecture
from tpu_engine.models.spec.config_values import Config, activation, require
from tpu_engine.models.spec.rope import QueryGrowth, Rope, plain_rope
from tpu_engine.models.spec.stacks import Stack, uniform_layers
from tpu_engine.models.towers.pixtral import PixtralProcessor, PixtralTower


def ministral3(config: Config) -> Architecture:
    rope = dict(config["rope_parameters"])
    rope.pop("max_position_embeddings", None)  # It is a copy of the config's own value.
    growth = QueryGrowth(rope.pop("llama_4_scaling_beta"), rope["original_max_position_embeddings"])
    attention = llama_like.mistral_attention(config | {"rope_parameters": rope})
    return llama_like.like_llama(config, replace(attention, query_growth=growth), llama_like.read_mlp(config))


def _text_model(config: Config) -> Architecture:
    readers = {"mistral": llama_like.mistral, "ministral3": ministral3}
    key = "text_config.model_type"
    require({key: config["model_type"]}, **{key: tuple(readers)})
    return readers[config["model_type"]](config)


def _processor(config: Config) -> PixtralProcessor:
    patch = config["vision_config"]["patch_size"]
    return PixtralProcessor(image_id=config["image_token_index"], patch=patch, merge=config["spatial_merge_size"])


def _tower(config: Config, text: Architecture) -> PixtralTower:
    vision = config["vision_config"]
    require(config, vision_feature_layer=(-1,))
    require(vision, model_type=("pixtral",), num_channels=(3,), attention_dropout=(0,))
    attention = split_attention(vision["hidden_size"], vision["num_attention_heads"])
    frequencies = plain_rope(attention.head_dim, tower_theta(vision)).frequencies
    attention = replace(attention, rope=Rope(frequencies[::2] + frequencies[1::2]))
    layers = uniform_layers(vision["num_hidden_layers"], attention, llama_like.read_mlp(vision))
    return PixtralTower(
        processor=_processor(config),
        stack=Stack(hidden=vision["hidden_size"], groups=layers, norm_eps=1e-5),
        has_biases=config["multimodal_projector_bias"],
        activation=activation(config, "projector_hidden_act"),
        output_norm_eps=text.norm_eps,
    )


_LAYERS = "model.vision_tower.transformer.layers"
_TOWER_MODULES = {
    "vision.embed": "model.vision_tower.patch_conv",
    "vision.input_norm": "model.vision_tower.ln_pre",
    **in_layers(_LAYERS, TOWER, attn_norm="attention_norm", **{name: f"attention.{name}_proj" for name in "qkvo"}),
    **in_layers(_LAYERS, TOWER, mlp_norm="ffn_norm", **{name: f"feed_forward.{name}_proj" for name in MLP_LINEARS}),
    "vision.norm": "model.multi_modal_projector.norm",
    "vision.merger": "model.multi_modal_projector.patch_merger.merging_layer",
    "vision.up": "model.multi_modal_projector.linear_1",
    "vision.down": "model.multi_modal_projector.linear_2",
}
PIXTRAL = Vision(_processor, _tower, _TOWER_MODULES)

FAMILIES = {
    "ministral3": Family(ministral3, "Ministral3", llama_like.MODULES),
    "mistral3": like_llava(Family(_text_model, "Mistral", llama_like.MODULES), "Mistral3", PIXTRAL),
}
