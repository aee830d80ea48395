"""This module reads Ministral 3, and the Mistral 3 checkpoints that hold it or Mistral beside a vision tower."""

from dataclasses import replace

from tpu_engine.models.families import llama_like
from tpu_engine.models.families.definition import Family
from tpu_engine.models.families.multimodal import like_llava
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config, require
from tpu_engine.models.spec.rope import QueryGrowth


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


FAMILIES = {
    "ministral3": Family(ministral3, "Ministral3", llama_like.MODULES),
    "mistral3": like_llava(Family(_text_model, "Mistral", llama_like.MODULES), "Mistral3"),
}
