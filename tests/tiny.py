"""A tiny random Llama with a tokenizer, data and a recipe, made without PyTorch and without the code under test."""

import json
import random
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}


def write_tokenizer(folder):
    """One token a byte."""
    folder.mkdir(parents=True, exist_ok=True)
    vocab = {token: i for i, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[2], "pad_token": SPECIAL[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": TEMPLATE}))


def write_model(folder, seed=0, dtype=np.float32, **changes):
    write_tokenizer(folder)
    config = {**CONFIG, "torch_dtype": np.dtype(dtype).name, **changes}
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{i}.{n}": shape for i in range(config["num_hidden_layers"]) for n, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": (rng.standard_normal(shape, np.float32) * hidden**-0.5 + (len(shape) == 1)).astype(dtype)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0], "temperature": 1.0}))
    return folder


def chat_rows(count, seed=0):
    """Rows of unequal lengths and label counts."""
    rng = random.Random(seed)
    words = ["red", "green", "blue", "cat", "dog", "sun", "tree", "naïve"]
    picks = [rng.choices(words, k=rng.randint(1, 4)) for _ in range(count)]
    return [{"prompt": f"{i} {pick[0]}", "completion": " ".join(pick).upper()} for i, pick in enumerate(picks)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_project(folder, shows_answers=False, **sections):
    """A model, data and recipe.yaml in `folder`. Each further keyword updates one section of the recipe.

    Without `shows_answers` the report's held-out answers are off, which spares every evaluation a sampler's compile.
    """
    folder = Path(folder)
    write_model(folder / "model")
    write_rows(folder / "train.jsonl", chat_rows(26))
    write_rows(folder / "eval.jsonl", chat_rows(13, seed=1))
    recipe = {
        "name": "tiny",
        "store": "store",
        "model": {"source": "./model"},
        "data": {"train": [{"source": "train.jsonl"}], "eval": [{"source": "eval.jsonl"}], "max_length": 128},
        "train": {"batch_size": 4, "steps": 6, "learning_rate": 0.01, "save_every": 2},
    }
    if not shows_answers:
        recipe["evaluate"] = {"shown_answers": 0}
    for name, value in sections.items():
        recipe[name] = {**recipe.get(name, {}), **value} if isinstance(value, dict) else value
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def pair_rows(count, seed=0):
    """Capitals are preferred."""
    rows = zip(chat_rows(count, seed), chat_rows(count, seed + 100), strict=True)
    return [{"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"].lower()} for a, b in rows]


REWARDS = """
def capitals(completions):
    return [sum("A" <= c <= "Z" for c in text) / 8 for text in completions]
"""


def write_alignment(folder, method, count=26, **sections):
    """`write_project` with pairs, which GRPO reads as prompts, a reward for capitals, and a wider teacher."""
    if method == "grpo":
        sections["grpo"] = {"rewards": ["rewards.py:capitals"], **sections.get("grpo", {})}
    if method == "distill":
        sections["distill"] = {"teacher": "./teacher", **sections.get("distill", {})}
        write_model(Path(folder, "teacher"), seed=1, hidden_size=64, num_hidden_layers=1, tie_word_embeddings=False)
    if method == "grpo" or sections.get("distill", {}).get("on_policy"):
        sections["data"] = {"max_completion_length": 8, **sections.get("data", {})}
    recipe = write_project(folder, method=method, **sections)
    write_rows(recipe.with_name("train.jsonl"), pair_rows(count))
    write_rows(recipe.with_name("eval.jsonl"), pair_rows(13, seed=1))
    recipe.with_name("rewards.py").write_text(REWARDS)
    return recipe
