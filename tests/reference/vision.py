"""Qwen2.5-VL on conversations with image files, from the text and the pixels."""

import torch
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from tests.reference import families

IMAGE = "<|image_pad|>"


def _inputs(folder, messages):
    tokenizer, processor = AutoTokenizer.from_pretrained(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    images = [Image.open(part["image"]) for part in parts if part["type"] == "image"]
    seen = dict(processor(images, return_tensors="pt")) if images else {}
    first, *pieces = tokenizer.apply_chat_template(messages, tokenize=False).split(IMAGE)
    counts = [int(grid.prod()) // processor.merge_size**2 for grid in seen.get("image_grid_thw", ())]
    ids = tokenizer(first + "".join(IMAGE * n + piece for n, piece in zip(counts, pieces, strict=True)))["input_ids"]
    kinds = (torch.tensor([ids]) == tokenizer.convert_tokens_to_ids(IMAGE)).int()
    return {"input_ids": torch.tensor([ids]), "mm_token_type_ids": kinds, **seen}


@torch.no_grad()
def logits(folder, messages, adapter=None):
    inputs = _inputs(folder, messages)
    return inputs["input_ids"][0].tolist(), families.load(folder, adapter)(**inputs).logits[0].numpy()


def first_step(folder, conversations, frozen):
    """The loss and the gradient's norm. Each conversation ends with its one answer, a token a byte, and a newline."""
    model, losses = families.load(folder), []
    model.model.visual.requires_grad_(not frozen)
    for messages in conversations:
        inputs, size = _inputs(folder, messages), len(messages[-1]["content"]) + 1
        found, labels = model(**inputs).logits[0, -size - 2 : -2], inputs["input_ids"][0, -size - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(found, labels, reduction="none"))
    (loss := torch.cat(losses).mean()).backward()
    return {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()}
