"""A tiny config for each family, and for each variant of one, in the spellings of transformers 4."""

import json

import jax
import numpy as np

from tests import tiny
from tpu_engine.hardware.sharding import make_mesh, sharding
from tpu_engine.models.config import read_config, with_defaults
from tpu_engine.models.decoder import Decoder
from tpu_engine.models.families import architecture
from tpu_engine.models.inputs import Tokens
from tpu_engine.models.setup import Setup
from tpu_engine.models.weight_specs import weight_specs
from tpu_engine.storage.model_files import pin_model
from tpu_engine.weights.hf_checkpoint import open_checkpoint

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
        "vision_start_token_id": IMAGE_ID - 1,
        "image_token_id": IMAGE_ID,
        "vision_end_token_id": IMAGE_ID + 1,
        "video_token_id": IMAGE_ID + 2,
    },
    "palm": SIZES,
    "lt": SIZES,
}
FAMILIES = {name: {"model_type": name, **COMMON, **config} for name, config in _FAMILIES.items()}
PRESETS = ("palm", "lt")
DECODERS = [name for name in FAMILIES if name not in ("t5", "qwen2_5_vl", *PRESETS)]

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
}
CASES = FAMILIES | {name: FAMILIES[name.split()[0]] | changes for name, changes in _VARIANTS.items()}


def example(length, seed=0):
    """Random ids. T5 takes the first third as its source, and to the others 0 is a token like any."""
    ids = np.random.default_rng(seed).integers(3, 250, length)
    ids[length // 3] = 0
    return ids


def mesh(**axes):
    sizes = {"dp": 1, "fsdp": 1, "tp": 1, "sp": 1} | axes
    return make_mesh(sizes, jax.devices()[: np.prod(list(sizes.values()))])


def random_model(config):
    arch, rng = architecture(with_defaults(config, "a test")), np.random.default_rng(0)
    weights = {
        name: 0.15 * rng.standard_normal(spec.shape, np.float32) + name.endswith("norm.weight")
        for name, spec in weight_specs(arch).items()
    }
    return Setup(arch, mesh()), weights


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


def read_model(source):
    """A checkpoint's weights in float32, without the convert stage."""
    model = pin_model(str(source))
    config, weights = read_config(model.uri("config.json")), {}
    for name, weight in open_checkpoint(model, config).items():
        weights[name] = np.zeros(weight.shape, np.float32)
        for index, part in weight.parts.items():
            weights[name][index] = part.read()
    return Setup(architecture(config), mesh()), weights


def _logits(setup, weights, ids):
    model = Decoder(setup, weights)
    return model.head(model(Tokens(ids[None], np.arange(len(ids))[None], np.ones((1, len(ids)), int))))[0]


def logits(setup, weights, ids):
    found = np.asarray(jax.jit(_logits, static_argnums=0)(setup, weights, np.array(ids)))
    return found[list(ids).index(0) :] if setup.arch.encoder else found


def write_project(folder, config, reference=None, **sections):
    """A recipe for a checkpoint that transformers saved or, without a `reference`, for a start from scratch."""
    recipe = tiny.write_project(folder, **sections)
    (folder / "model/model.safetensors").unlink()
    (folder / "model/config.json").write_text(json.dumps(config))
    if config["model_type"] == "t5":
        settings = json.loads((folder / "model/tokenizer_config.json").read_text())
        (folder / "model/tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    if reference:
        reference("families.write", folder=str(folder / "model"), config=config)
    return recipe
