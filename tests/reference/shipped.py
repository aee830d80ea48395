"""A run's files in transformers and PEFT, with nothing but their own settings."""

import json
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests.reference import families, vision


def _answer(model, settings_folder, prompt, most):
    """The prompt's ids, and those of the greedy answer. A string is raw text."""
    tokenizer, inputs = AutoTokenizer.from_pretrained(settings_folder), {}
    if isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    elif isinstance(prompt[-1]["content"], list):
        inputs = vision.inputs_of(settings_folder, model.config, prompt, prompt=True)
        ids = inputs["input_ids"][0].tolist()
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    stops = GenerationConfig.from_pretrained(settings_folder).eos_token_id
    inputs |= {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids)).long()}
    [whole] = model.generate(**inputs, max_new_tokens=most, do_sample=False, eos_token_id=stops)
    return ids, whole[len(ids) :].tolist()


@torch.no_grad()
def export_answer(folder, prompt, most):
    return _answer(families.load(folder), folder, prompt, most)


@torch.no_grad()
def adapter_answer(folder, prompt, most):
    """Through PEFT's automatic loader, with the tokenizer beside the adapter or else its base's."""
    settings = json.loads(Path(folder, "adapter_config.json").read_text())
    loader = peft.AutoPeftModelForCausalLM if settings["task_type"] else peft.AutoPeftModel
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    base = settings["base_model_name_or_path"]
    return _answer(model.eval(), folder if Path(folder, "tokenizer.json").exists() else base, prompt, most)
