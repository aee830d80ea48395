"""Random checkpoints of any family as transformers saves them, and what it computes from them."""

import copy
import json
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.reference import causal

WITH_TOWERS = (
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "mistral3",
    "qwen4",
    "qwen4_moe",
    "muse_glimmer",
)
CLASSES = {
    "t5": transformers.AutoModelForSeq2SeqLM,
    **dict.fromkeys(WITH_TOWERS, transformers.AutoModelForImageTextToText),
}


def _class(model_type, scores=False):
    if scores:
        return transformers.AutoModelForSequenceClassification
    return CLASSES.get(model_type, transformers.AutoModelForCausalLM)


def write(folder, config, scores=False, dtype="float32", base=False, pickles=0, **saving):
    """Norms and biases are random too, and kernels are large enough that attention is far from uniform."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(config), **({"num_labels": 1} if scores else {}))
    model = _class(config.model_type, scores).from_config(config)
    if config.model_type == "t5" and not config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_scale = weight.ndim == 1 and name.endswith(("weight", "scale"))
            if (
                config.model_type.startswith(("qwen3_5", "qwen4", "muse")) and not weight.any()
            ):  # These norms add their own 1.
                is_scale = False
            weight.copy_(torch.randn_like(weight) * 0.15 + is_scale)
            if name.endswith("A_log"):  # Some heads remember for hundreds of tokens.
                weight -= torch.arange(len(weight)) * 2
            if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):  # It has no other scale.
                weight *= 0.3
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(-0.3, 0.3)
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
            if name.endswith(("std_bias", "std_scale", "put_max")) and "o_proj" not in name:
                buffer.uniform_(0.5, 1.5)
            if name.endswith("put_min") and "o_proj" not in name:
                buffer.uniform_(-1.5, -0.5)
    model = (model.base_model if base else model).to(getattr(torch, dtype))
    model.save_pretrained(folder, **saving)
    if pickles:
        (Path(folder) / "model.safetensors").unlink()
        state = model.state_dict()
        names = [f"pytorch_model-{i}.bin" for i in range(pickles)] if pickles > 1 else ["pytorch_model.bin"]
        where = {key: names[i % pickles] for i, key in enumerate(state)}
        for name in names:
            torch.save({key: x for key, x in state.items() if where[key] == name}, f"{folder}/{name}")
        if pickles > 1:
            (Path(folder) / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": where}))


def load(folder, adapter=None, scores=False):
    model = causal.load(folder, adapter, _class(AutoConfig.from_pretrained(folder).model_type, scores))
    # The others leave out Gemma 2's soft cap.
    (model.get_base_model() if adapter else model).set_attn_implementation("eager")
    return model


def _run(model, ids, **inputs):
    """For T5, `ids` is the source and then the decoder's input, and the output starts with the latter."""
    if model.config.is_encoder_decoder:
        start = ids.index(model.config.decoder_start_token_id)
        ids, inputs = ids[:start], {"decoder_input_ids": torch.tensor([ids[start:]])}
    return model(input_ids=torch.tensor([ids]), use_cache=False, **inputs)


@torch.no_grad()
def logits(folder, ids, adapter=None, scores=False):
    return _run(load(folder, adapter, scores), ids).logits[0].numpy()


def first_step(folder, examples):
    """The loss of a batch without dropout, with each example's own balancing loss, and the gradient's norm."""
    model, total, count = load(folder), 0, sum(sum(example["supervised"]) for example in examples)
    coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)
    for example in examples:
        output = _run(model, example["ids"], **({"output_router_logits": True} if coefficient else {}))
        total += _summed_loss(output.logits[0], example)
        if coefficient:
            total += coefficient * output.aux_loss * sum(example["supervised"])
    (total / count).backward()
    return {"loss": total.item() / count, "grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()}


def write_gradients(folder, ids, out):
    """The gradient of the mean loss, saved as a model. Returns the ids of a greedy continuation too."""
    model = load(folder)
    settings = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    continued = model.generate(input_ids=torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)).long(), **settings)
    torch.nn.functional.cross_entropy(_run(model, ids).logits[0, :-1], torch.tensor(ids[1:])).backward()
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.copy_(0 if tensor.grad is None else tensor.grad)
    model.save_pretrained(out)
    return continued[0, len(ids) :].tolist()


def _summed_loss(logits, example):
    labels, supervised = (torch.tensor(example[name][-len(logits) :][1:]) for name in ("ids", "supervised"))
    return torch.nn.functional.cross_entropy(logits[:-1][supervised], labels[supervised], reduction="sum")


@torch.no_grad()
def greedy(folder, prompts, most):
    """From the text, with the model's own tokenizer and stop token."""
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    answers = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        skipped = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        answers.append(model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, skipped:].tolist())
    return answers


def quantize(folder, method):
    """Makes a saved model one of FP8 or MXFP4, with random scales."""
    torch.manual_seed(0)
    tensors = load_file(f"{folder}/model.safetensors")
    for name, tensor in list(tensors.items()):
        if method == "fp8" and name.endswith("_proj.weight"):
            tensors[name] = (tensor * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (0.5 + torch.rand([size // 16 for size in tensor.shape])) / 100
        elif method == "mxfp4" and name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 125, groups, dtype=torch.uint8)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    settings = {"quant_method": method} | ({"weight_block_size": [16, 16]} if method == "fp8" else {})
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def write_expanded(folder, out):
    """A quantized model, as transformers expands it."""
    config = AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    model = _class(config.model_type).from_pretrained(folder, config=config, dtype=torch.bfloat16)
    model.save_pretrained(out, save_original_format=False)


@torch.no_grad()
def automatic_logits(adapter, ids, loader):
    """Through one of PEFT's automatic loaders, with nothing but the adapter's folder."""
    model = getattr(peft, loader).from_pretrained(adapter, dtype=torch.float32, attn_implementation="eager")
    return _run(model.eval(), ids).logits[0].numpy()


@torch.no_grad()
def write_merged(folder, adapter, out):
    """A model with an adapter, as PEFT merges it."""
    peft.PeftModel.from_pretrained(load(folder), adapter).merge_and_unload().save_pretrained(out)


@torch.no_grad()
def whole_model_logits(folder, adapter, ids):
    """Through the class that has the towers, on a base that is loaded first."""
    return _run(peft.PeftModel.from_pretrained(load(folder), adapter).eval(), ids).logits[0].numpy()
