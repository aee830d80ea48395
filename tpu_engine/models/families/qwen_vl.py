"""Qwen2.5-VL and Qwen3-VL are Qwen2 and Qwen3 with a vision tower, and with positions along three axes."""

from dataclasses import replace

from tpu_engine.models.families import llama_like, qwen_towers
from tpu_engine.models.families.definition import Family
from tpu_engine.models.families.multimodal import text_config, with_towers
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config


def qwen2_5_vl(config: Config) -> Architecture:
    return llama_like.qwen2(qwen_towers.without_axes(text_config(config)))


def _dense(text: Config) -> Architecture:
    return llama_like.qwen3(
        qwen_towers.without_axes(text) | {"layer_types": ["full_attention"] * text["num_hidden_layers"]}
    )


def _sparse(text: Config) -> Architecture:
    """transformers always renormalises this model's routing, whatever `norm_topk_prob` says."""
    return llama_like.qwen3_moe(qwen_towers.without_axes(text) | {"sliding_window": None, "norm_topk_prob": True})


RENAMED = {"model.": "model.language_model.", "visual.": "model.visual."}
DENSE = replace(llama_like.FAMILIES["qwen3"], architecture=_dense)
SPARSE = replace(llama_like.FAMILIES["qwen3_moe"], architecture=_sparse, is_always_fused=True, may_transpose_fused=True)

FAMILIES = {
    "qwen2_5_vl": Family(qwen2_5_vl, "Qwen2_5_VL", llama_like.MODULES, renamed=RENAMED, vision=qwen_towers.QWEN2_5_VL),
    "qwen3_vl": with_towers(DENSE, "Qwen3VL", qwen_towers.QWEN3_VL),
    "qwen3_vl_moe": with_towers(SPARSE, "Qwen3VLMoe", qwen_towers.QWEN3_VL),
}
