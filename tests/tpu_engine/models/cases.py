"""A tiny config for each family, and for each variant of one, in the spellings of transformers 4."""

import json

import jax
import numpy as np

from tests import tiny
from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.families import architecture, for_images
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.setup import Setup
from tpu_engine.models.spec.config import read_config, with_defaults
from tpu_engine.models.spec.weight_specs import initial_values, weight_specs
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.convert.hf_checkpoint import open_checkpoint

COMMON = {"vocab_size": 264, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256, "rope_theta": 100.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
GEMMA = LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 7}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
T5 = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 32}
IMAGE_ID = 260
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
QWEN3_5 = LLAMA | {
    "num_hidden_layers": 5,
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True},
}
QWEN3_5_EXPERTS = EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
GEMMA4 = SIZES | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 48,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 7,
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 264,
}
GEMMA4_SPARSE = GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
MINISTRAL3 = LLAMA | {
    "head_dim": 16,
    "rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 12,
    "routed_scaling_factor": 1.5,
}
NEMOTRON = SIGMOID_EXPERTS | {
    "hybrid_override_pattern": "ME*-",
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 24,
    "mamba_num_heads": 4,
    "mamba_head_dim": 6,
    "n_groups": 2,
    "ssm_state_size": 8,
    "max_position_embeddings": 256,
}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
DEEPSEEK = LLAMA | SIGMOID_EXPERTS | LATENT | {"v_head_dim": 6, "rms_norm_eps": 0.01}
QWEN4 = QWEN3_5 | {
    "num_hidden_layers": 2,
    "partial_rotary_factor": 0.25,
    "hc_lowrank": 6,
    "indexer_n_heads": 2,
    "indexer_head_dim": 8,
    "indexer_budget": 256,
}
QWEN4_SPARSE = QWEN4 | QWEN3_5_EXPERTS | {"output_gate_type": "sigmoid", "norm_topk_prob": False, "hc_count": 3}
MUSE = LLAMA | {"head_dim": 16, "sliding_window": 7, "post_norm_eps": 0.01, "final_logit_softcapping": 0.5}
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = TOWER | {"depth": 1, "patch_size": 4, "num_position_embeddings": 16}
DEEPSTACK_TOWER = QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
QWEN3_VL = LLAMA | {"head_dim": 16, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
GEMMA4_TOWER = SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 64}
QWEN_IDS = {"vision_start_token_id": IMAGE_ID - 1, "image_token_id": IMAGE_ID, "vision_end_token_id": IMAGE_ID + 1}
GEMMA3_IDS = {"boi_token_index": IMAGE_ID - 1, "image_token_index": IMAGE_ID, "eoi_token_index": IMAGE_ID + 1}
GEMMA4_IDS = {"boi_token_id": IMAGE_ID - 1, "image_token_id": IMAGE_ID, "eoi_token_id": IMAGE_ID + 1}


def beside(text, tower, **outer):
    return {"text_config": COMMON | text, "vision_config": tower, **outer}


_FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 7, "head_dim": 16},
    "qwen2": LLAMA | WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 10.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 4},
    "gpt_neox": SIZES | {"intermediate_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 100},
    "falcon": SIZES | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "mpt": {"d_model": 48, "n_heads": 6, "n_layers": 2, "max_seq_len": 256},
    "opt": SIZES | {"ffn_dim": 48, "max_position_embeddings": 256},
    "mixtral": LLAMA | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": LLAMA | EXPERTS | {"num_experts": 6, "moe_intermediate_size": 16, "head_dim": 16},
    "t5": T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16},
    "qwen2_5_vl": LLAMA
    | {
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 1]},
        "vision_config": TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        **QWEN_IDS,
        "video_token_id": IMAGE_ID + 2,
    },
    "qwen3_5": beside(QWEN3_5, QWEN_TOWER, **QWEN_IDS),
    "qwen3_5_moe": beside(QWEN3_5 | QWEN3_5_EXPERTS, QWEN_TOWER, **QWEN_IDS),
    "gemma4": beside(GEMMA4_SMALL, GEMMA4_TOWER | {"use_clipped_linears": True}, **GEMMA4_IDS),
    "gemma4_text": GEMMA4_SPARSE,
    "gpt_oss": LLAMA
    | EXPERTS
    | {
        "num_local_experts": 4,
        "intermediate_size": 64,
        "head_dim": 16,
        "sliding_window": 7,
        "swiglu_limit": 1.0,
        "rope_scaling": YARN | {"truncate": False},
    },
    "ministral3": MINISTRAL3,
    "phi3": LLAMA | {"sliding_window": 7, "partial_rotary_factor": 0.5},
    "olmo3": LLAMA
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7, "rope_scaling": YARN},
    "smollm3": LLAMA | {"no_rope_layer_interval": 2},
    "nemotron_h": NEMOTRON,
    "deepseek_v3": DEEPSEEK
    | {"first_k_dense_replace": 1, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen4": beside(QWEN4, QWEN_TOWER, **QWEN_IDS),
    "muse_glimmer": beside(MUSE, SMALL_TOWER | {"patch_size": 2}, out_hidden_size=64, projector_hidden_size=8),
    "palm": SIZES,
    "lt": SIZES,
}
# Each computes as one of those above does, so only its files need checking.
_RELATIVES = {
    "qwen3_5_text": QWEN3_5 | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3_5_moe_text": QWEN3_5 | QWEN3_5_EXPERTS,
    "gemma4_unified": beside(GEMMA4_LARGE, {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16}),
    "gemma4_unified_text": GEMMA4_LARGE,
    "gemma3": beside(
        _FAMILIES["gemma3_text"],
        SMALL_TOWER | {"image_size": 16, "patch_size": 2},
        mm_tokens_per_image=16,
        **GEMMA3_IDS,
    ),
    "mistral3": beside(
        MINISTRAL3 | {"model_type": "ministral3"},
        SMALL_TOWER | {"head_dim": 8, "patch_size": 2},
        image_token_index=IMAGE_ID,
    ),
    "qwen3_vl": beside(QWEN3_VL, DEEPSTACK_TOWER, **QWEN_IDS),
    "qwen3_vl_moe": beside(
        QWEN3_VL | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 12}, DEEPSTACK_TOWER, **QWEN_IDS
    ),
    "olmo2": LLAMA,
    "glm4_moe_lite": DEEPSEEK | {"v_head_dim": 16, "n_group": 1, "topk_group": 1, "attention_bias": True},
    "glm4_moe": LLAMA | SIGMOID_EXPERTS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "qwen4_text": QWEN4 | {"tie_word_embeddings": True},
    "qwen4_moe": beside(QWEN4_SPARSE, QWEN_TOWER, **QWEN_IDS),
    "qwen4_moe_text": QWEN4_SPARSE,
}
RELATIVES = tuple(_RELATIVES)
FAMILIES = {name: {"model_type": name, **COMMON, **config} for name, config in (_FAMILIES | _RELATIVES).items()}
PRESETS = ("palm", "lt")
NO_CLASSIFIER = (
    "t5",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5_moe",
    "gemma4",
    "mistral3",
    "nemotron_h",
    "glm4",
    "qwen4_moe",
    "muse_glimmer",
    *PRESETS,
)  # Starts of names, in transformers.
CLASSIFIERS = [name for name in FAMILIES if not name.startswith(NO_CLASSIFIER)]

LONGER = {"factor": 4.0, "original_max_position_embeddings": 64}
FALCON_40B = {"alibi": False, "bias": False, "parallel_attn": True, "new_decoder_architecture": True, "num_kv_heads": 2}
_VARIANTS = {
    "llama tied biased": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 2.0}, "hidden_act": "gelu"},
    "llama llama3": {
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONGER}
    },
    "mistral no window": {"sliding_window": None},
    "qwen2 unused window yarn": {"use_sliding_window": False, "rope_scaling": {"type": "yarn", **LONGER}},
    "qwen3 window tied": WINDOW | {"max_window_layers": 0, "tie_word_embeddings": True, "attention_bias": True},
    "gemma2 untied uncapped": {"tie_word_embeddings": False, "attn_logit_softcapping": None},
    "gemma3_text all sliding": {"sliding_window_pattern": 6, "final_logit_softcapping": 3.0},
    "gpt2 untied by depth": {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 32},
    "gpt2 unscaled": {"scale_attn_weights": False, "reorder_and_upcast_attn": True, "activation_function": "relu"},
    "gptj whole rotation": {"rotary_dim": 8, "n_inner": 40},
    "gpt_neox serial tied": {"use_parallel_residual": False, "tie_word_embeddings": True, "attention_bias": False},
    "gpt_neox linear": {"rope_scaling": {"type": "linear", "factor": 2.0}, "hidden_act": "gelu_fast"},
    "falcon 7b": {"alibi": False, "bias": False, "multi_query": True, "parallel_attn": True},
    "falcon 40b": FALCON_40B,
    "falcon 11b": FALCON_40B | {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False, "ffn_hidden_size": 40},
    "falcon six alibi heads": {"hidden_size": 48, "num_attention_heads": 6, "multi_query": True},
    "mpt clipped untied": {"attn_config": {"clip_qkv": 0.8, "softmax_scale": 0.5}, "tie_word_embeddings": False},
    "opt 350m": {"do_layer_norm_before": False, "word_embed_proj_dim": 16},
    "opt bare untied": {"enable_bias": False, "layer_norm_elementwise_affine": False, "tie_word_embeddings": False},
    "opt no final norm": {"_remove_final_layer_norm": True},
    "mixtral window": {"sliding_window": 7, "num_experts_per_tok": 1},
    "qwen3_moe renormalised window": WINDOW | {"norm_topk_prob": True},
    "t5 v1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
    "qwen2_5_vl tied": {"tie_word_embeddings": True},
    "qwen3_5 tied": {"tie_word_embeddings": True},
    "mistral3 small untied": {"text_config": COMMON | LLAMA | {"model_type": "mistral"}, "tie_word_embeddings": False},
    "nemotron_h latent biased": {
        "hybrid_override_pattern": "MEME*",
        "moe_latent_size": 16,
        "mlp_bias": True,
        "use_bias": True,
        "use_conv_bias": False,
    },
    "deepseek_v3 plain queries": {
        "q_lora_rank": None,
        "rope_interleave": False,
        "norm_topk_prob": False,
        "n_shared_experts": 2,
        "first_k_dense_replace": 0,
    },
    "muse_glimmer tied inside": {"text_config": COMMON | MUSE | {"tie_word_embeddings": True}},
    "muse_glimmer tied": {"tie_word_embeddings": True},
    "phi3 longrope": {
        "original_max_position_embeddings": 128,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 9.0]},
    },
}
CASES = FAMILIES | {name: FAMILIES[name.split()[0]] | changes for name, changes in _VARIANTS.items()}


def shallow(name):
    """A Qwen3.5 with one layer of each kind, which compiles sooner, for tests that are not about their pattern."""
    config, two_layers = FAMILIES[name], {"num_hidden_layers": 2}
    return config | ({"text_config": config["text_config"] | two_layers} if "text_config" in config else two_layers)


def example(length, seed=0):
    """Random ids. T5 takes the first third as its source, and to the others 0 is a token like any."""
    ids = np.random.default_rng(seed).integers(3, 250, length)
    ids[length // 3] = 0
    return ids


def mesh(**axes):
    sizes = {"dp": 1, "fsdp": 1, "tp": 1, "sp": 1} | axes
    return make_mesh(sizes, jax.devices()[: np.prod(list(sizes.values()))])


def random_model(config, has_images=False, seed=0):
    arch, rng = architecture(for_images(with_defaults(config, "a test"), has_images)), np.random.default_rng(seed)
    weights = {}
    for name, spec in weight_specs(arch).items():
        usual = float(name.endswith("norm.weight") and arch.norm != "rms_plus_one")
        weights[name] = 0.15 * rng.standard_normal(spec.shape, np.float32) + np.float32(
            initial_values(arch).get(name, usual)
        )
        if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
            weights[name] -= 5
        if name.endswith("q_norm.weight") and config["model_type"].startswith("gemma4"):  # It has no other scale.
            weights[name] *= 0.3
    return Setup(arch, mesh=mesh()), weights


def rows(width, *packed):
    """Each row is a list of examples."""
    ids, positions, segments = np.zeros((3, len(packed), width), np.int32)
    for row, examples in enumerate(packed):
        size = sum(map(len, examples))
        ids[row, :size] = np.concatenate(examples)
        positions[row, :size] = np.concatenate([np.arange(len(example)) for example in examples])
        segments[row, :size] = np.repeat(np.arange(len(examples)) + 1, list(map(len, examples)))
    return Tokens(ids, positions, segments)


def placed(setup, weights):
    return {
        name: jax.device_put(weights[name], sharding(setup.mesh, *s)) for name, s in weight_specs(setup.arch).items()
    }


def read_model(source, has_images=False):
    """A checkpoint's weights in float32, without the convert stage."""
    model = pin_model(str(source))
    config, weights = for_images(read_config(model.uri("config.json")), has_images), {}
    for name, weight in open_checkpoint(model, config).items():
        weights[name] = np.zeros(weight.shape, np.float32)
        for index, part in weight.parts.items():
            weights[name][index] = part.read()
    return Setup(architecture(config), mesh=mesh()), weights


def traced_logits(setup, weights, ids):
    model = Decoder(setup, weights, trained=weights.keys())
    return model.head(model(Tokens(ids[None], np.arange(len(ids))[None], np.ones((1, len(ids)), int))))[0]


def logits(setup, weights, ids):
    found = np.asarray(jax.jit(traced_logits, static_argnums=0)(setup, weights, np.array(ids)))
    return found[list(ids).index(0) :] if setup.arch.encoder else found


def write_project(folder, config, reference=None, **sections):
    """A recipe for a checkpoint that transformers saved or, without a `reference`, for a start from scratch."""
    sections["train"] = {"save_every": 500, **sections.get("train", {})}
    recipe = tiny.write_project(folder, **sections)
    (folder / "model/model.safetensors").unlink()
    (folder / "model/config.json").write_text(json.dumps(config))
    if config["model_type"] == "t5":
        settings = json.loads((folder / "model/tokenizer_config.json").read_text())
        (folder / "model/tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    if reference:
        reference("families.write", folder=str(folder / "model"), config=config)
    return recipe
