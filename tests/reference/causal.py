"""Causal language models in PyTorch, one unpadded example at a time."""

import re

import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler


def load(folder, adapter=None, kind=AutoModelForCausalLM, **options):
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert options or not (info["missing_keys"] or info["unexpected_keys"] or info["mismatched_keys"]), info
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
        loaded, saved = get_peft_model_state_dict(model), load_file(f"{adapter}/adapter_model.safetensors")
        for name in [name for name in loaded if ".language_model." in name]:  # Qwen3.5's are saved under two names.
            assert torch.equal(saved.pop(name.replace(".language_model.", "."), saved[name]), saved[name])
        assert loaded.keys() == saved.keys() and all(torch.equal(loaded[name], saved[name]) for name in saved)
    return model.eval()


def token_log_probs(model, example):
    """Of the supervised tokens."""
    ids, supervised = torch.tensor(example["ids"]), torch.tensor(example["supervised"])
    log_probs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, ids[1:, None])[supervised[1:], 0]


def mean_loss(model, examples):
    return -torch.cat([token_log_probs(model, example) for example in examples]).mean()


@torch.no_grad()
def loss(folder, examples, adapter=None):
    return mean_loss(load(folder, adapter), examples).item()


@torch.no_grad()
def chat_loss(folder, rows):
    """From the text: the template's ids, with labels from the answer's start through its end-of-turn token."""
    tokenizer, examples = AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        ids = tokenizer.apply_chat_template(turns, return_dict=False)
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False))
        end = ids.index(tokenizer.eos_token_id, start)
        examples.append({"ids": ids, "supervised": [start <= i <= end for i in range(len(ids))]})
    return mean_loss(load(folder), examples).item()


def train(folder, steps, rate, weight_decay=0.0, schedule="cosine", warmup=0, step_loss=mean_loss):
    """AdamW with clipping, as transformers' Trainer sets it up. Each of `steps` is a list of examples."""
    model = load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    scheduler, rows = get_scheduler(schedule, optimizer, warmup, len(steps)), []
    for examples in steps:
        (value := step_loss(model, examples)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rows.append({"loss": value.item(), "grad_norm": norm.item(), "learning_rate": scheduler.get_last_lr()[0]})
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return rows


@torch.no_grad()
def greedy(folder, prompts, most, stop_ids, use_cache=True):
    model = load(folder)
    settings = {"max_new_tokens": most, "do_sample": False, "eos_token_id": stop_ids, "use_cache": use_cache}
    rows = (torch.tensor([ids]) for ids in prompts)
    return [model.generate(x, attention_mask=torch.ones_like(x), **settings)[0, x.shape[1] :].tolist() for x in rows]


def greedy_chat(folder, messages, most):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return tokenizer.decode(greedy(folder, [prompt], most, [tokenizer.eos_token_id])[0], skip_special_tokens=True)


@torch.no_grad()
def chat_as_shipped(folder, prompt, most):
    """The prompt's text and the greedy answer's, with nothing but the folder's own settings."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    [ids] = load(folder).generate(**inputs, max_new_tokens=most, do_sample=False)
    length = inputs["input_ids"].shape[1]
    return tokenizer.decode(ids[:length]), tokenizer.decode(ids[length:])


def make_adapter(base, folder, kind="AutoModelForCausalLM", new_tokens=(), idle=None, **settings):
    """A PEFT adapter with random values, saved as PEFT saves it. What the pattern `idle` matches stays untrained."""
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(base, dtype=torch.float32)
    if new_tokens:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(new_tokens), special_tokens=True)
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(**settings))
    with torch.no_grad():
        for name, weight in model.get_base_model().named_parameters():
            if weight.requires_grad and not (idle and re.search(idle, name)):
                weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)


def load_with_peft(folder):
    return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def adapter_loss(folder, examples):
    """With nothing but the adapter's folder, which names its base."""
    return mean_loss(load_with_peft(folder), examples).item()


@torch.no_grad()
def adapter_chat(folder, prompts, most):
    """The greedy answers through PEFT, with the tokenizer and the generation settings beside the adapter."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_with_peft(folder)
    settings, answers = transformers.GenerationConfig.from_pretrained(folder), []
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        [ids] = model.generate(**inputs, generation_config=settings, max_new_tokens=most, do_sample=False)
        answers.append(tokenizer.decode(ids[inputs["input_ids"].shape[1] :]))
    return answers
