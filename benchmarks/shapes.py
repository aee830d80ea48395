"""The published shapes of some models, for benchmarks that need no weights. Several of the models are gated."""

import json
import tempfile
from pathlib import Path

from tpu_engine.models.families import Config
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.reader import load_recipe

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "smollm2-135m": ((576, 1536, 30, 9, 3), 49152, True),
    "llama-3.2-1b": ((2048, 8192, 16, 32, 8), 128256, True),
    "llama-3.2-3b": ((3072, 8192, 28, 24, 8), 128256, True),
    "llama-3.1-8b": ((4096, 14336, 32, 32, 8), 128256, False),
    "llama-3.1-70b": ((8192, 28672, 80, 64, 8), 128256, False),
}


def llama(shape: str) -> Config:
    sizes, vocab, tied = SHAPES[shape]
    return dict(zip(KEYS, sizes, strict=True), model_type="llama", vocab_size=vocab, tie_word_embeddings=tied)


CONFIGS = {
    # transformers' defaults are those of this text model, and of the next.
    "Qwen/Qwen3.5-9B": {"model_type": "qwen3_5", "vision_config": {"out_hidden_size": 4096}},
    "Qwen/Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe"},
    "Qwen/Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        **dict(zip(KEYS, (5120, 17408, 64, 24, 4), strict=True)),
        "linear_num_value_heads": 48,
    },
    "Qwen/Qwen3.5-122B-A10B": {
        "model_type": "qwen3_5_moe_text",
        **{"hidden_size": 3072, "num_hidden_layers": 48, "num_attention_heads": 32, "linear_num_value_heads": 64},
        **{"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    },
    "google/gemma-4-E4B-it": {
        "model_type": "gemma4",
        "text_config": dict(zip(KEYS, (2560, 10240, 42, 8, 2), strict=True), num_kv_shared_layers=18),
        "vision_config": {"use_clipped_linears": True},
    },
    "google/gemma-4-26B-A4B-it": {
        "model_type": "gemma4_text",
        **dict(zip(KEYS, (2816, 2112, 30, 16, 8), strict=True)),
        **{"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 2},
        **{"hidden_size_per_layer_input": 0, "sliding_window": 1024},
    },
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
        **{"hidden_size": 2688, "num_key_value_heads": 2, "mamba_num_heads": 64, "max_position_embeddings": 262144},
        **{"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5},
        **{"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    },
    # These three are transformers' defaults.
    "zai-org/GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},
    "defaults/qwen4": {"model_type": "qwen4_text"},
    "defaults/muse_glimmer": {"model_type": "muse_glimmer"},
    "openai/gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "meta-llama/Llama-3.1-70B": llama("llama-3.1-70b"),
    "meta-llama/Llama-3.1-70B-Instruct": llama("llama-3.1-70b"),
    "meta-llama/Llama-3.2-1B": llama("llama-3.2-1b"),
    "meta-llama/Llama-3.1-8B-Instruct": llama("llama-3.1-8b"),
    "google/gemma-2-2b-it": {"model_type": "gemma2"},  # transformers' defaults are this model's.
    "google-t5/t5-large": {"model_type": "t5", "d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16},
    "Qwen/Qwen2.5-VL-72B-Instruct": {
        "model_type": "qwen2_5_vl",
        **dict(zip(KEYS, (8192, 29568, 80, 64, 8), strict=True)),
        "vocab_size": 152064,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"hidden_size": 1280, "intermediate_size": 3456, "out_hidden_size": 8192},
    },
}


def config_of(source: str) -> Config:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[source]))
        return read_config(f"{folder}/config.json")


def recipe_for(shape: str, overrides: dict[str, object]) -> tuple[Recipe, Config]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama(shape)))
        Path(folder, "recipe.yaml").write_text("{model: {source: .}, train: {batch_size: 16}}")
        return load_recipe(f"{folder}/recipe.yaml", overrides), read_config(f"{folder}/config.json")
