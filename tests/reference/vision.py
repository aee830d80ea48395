"""What transformers computes on conversations with image files, from the text and the pixels."""

import functools

import peft
import torch
import transformers
from transformers import AutoTokenizer
from transformers.image_utils import load_image

from tests.reference import families


def _qwen(folder, config, text, images):
    processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    seen = dict(processor(images, return_tensors="pt"))
    counts = [int(grid.prod()) // processor.merge_size**2 for grid in seen["image_grid_thw"]]
    return _expanded(text, "<|image_pad|>", ["<|image_pad|>" * count for count in counts]), seen


def _gemma3(folder, config, text, images):
    seen = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    tokens = "<image_soft_token>" * config.mm_tokens_per_image
    whole = f"\n\n<start_of_image>{tokens}<end_of_image>\n\n"
    return text.replace("<start_of_image>", whole), {"pixel_values": seen["pixel_values"]}


def _gemma4(folder, config, text, images):
    seen = dict(transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    counts = seen.pop("num_soft_tokens_per_image")
    return _expanded(text, "<|image|>", [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]), seen


def _pixtral(folder, config, text, images):
    side = config.vision_config.patch_size * config.spatial_merge_size
    processor = transformers.PixtralImageProcessorPil.from_pretrained(folder)
    seen = dict(processor(images, patch_size=side, return_tensors="pt"))
    rows = [
        ("[IMG]" * (int(width) // side) + "[IMG_BREAK]") * (int(height) // side)
        for height, width in seen["image_sizes"]
    ]
    texts = [each.removesuffix("[IMG_BREAK]") + "[IMG_END]" for each in rows]
    return _expanded(text, "[IMG]", texts), seen


def _expanded(text, placeholder, replacements):
    first, *rest = text.split(placeholder)
    return first + "".join(new + piece for new, piece in zip(replacements, rest, strict=True))


def inputs_of(folder, config, messages, prompt=False):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    images = [load_image(part["image"]) for part in parts if part["type"] == "image"]
    text, seen = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt), {}
    if images:
        process = {"gemma3": _gemma3, "gemma4": _gemma4, "mistral3": _pixtral}.get(config.model_type, _qwen)
        text, seen = process(folder, config, text, images)
    ids = torch.tensor([tokenizer(text)["input_ids"]])
    if config.model_type != "mistral3":
        name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        seen[name] = (ids == config.image_token_id).int()
    return {"input_ids": ids, **seen}


@torch.no_grad()
def logits(folder, conversations, adapter=None, scores=False):
    """The ids and the logits of each conversation. An adapter is loaded from nothing but its own folder."""
    model = families.load(folder, scores=scores) if adapter is None else _with_adapter(adapter)
    inputs = [inputs_of(folder, model.config, messages) for messages in conversations]
    return [(each["input_ids"][0].tolist(), model(**each).logits[0].numpy()) for each in inputs]


def _with_adapter(adapter):
    loader = peft.AutoPeftModelForCausalLM if peft.PeftConfig.from_pretrained(adapter).task_type else peft.AutoPeftModel
    return loader.from_pretrained(adapter, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def greedy(folder, conversations, most):
    """The answers' ids, which are the same with the cache and without it."""
    model, answers = families.load(folder), []
    for messages in conversations:
        inputs = inputs_of(folder, model.config, messages, prompt=True)
        generate = functools.partial(model.generate, **inputs, max_new_tokens=most, do_sample=False)
        cached, uncached = generate(use_cache=True), generate(use_cache=False)
        assert torch.equal(cached, uncached)
        answers.append(cached[0, inputs["input_ids"].shape[1] :].tolist())
    return answers


def write_gradients(folder, conversations, out):
    """The gradient of the mean loss, saved as a model. Each conversation ends with its one answer, a token a byte."""
    model, losses = families.load(folder), []
    for messages in conversations:
        inputs, size = inputs_of(folder, model.config, messages), len(messages[-1]["content"]) + 1
        found, labels = model(**inputs).logits[0, -size - 2 : -2], inputs["input_ids"][0, -size - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(found, labels, reduction="none"))
    torch.cat(losses).mean().backward()
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.copy_(0 if tensor.grad is None else tensor.grad)
    model.save_pretrained(out)
