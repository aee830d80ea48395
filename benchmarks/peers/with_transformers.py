"""PyTorch's side of accelerator.py: `with_transformers.py CASE DEVICE`. It needs only torch and transformers."""

import json
import resource
import sys
from functools import partial
from importlib import metadata

import torch
import transformers
from measuring import (
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    TIMED_STEPS,
    WARM_UP_STEPS,
    Case,
    Figures,
    report,
    report_work,
    timed,
)
from torch.nn.functional import linear

# Without the last two, transformers runs Qwen3.5's delta nets in plain PyTorch.
LIBRARIES = ("torch", "transformers", "flash-linear-attention", "causal-conv1d")


class Adapted(torch.nn.Module):
    """This is a linear layer with LoRA. As in podtune, its factors are kept in float32 and multiply in bfloat16."""

    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.a = torch.nn.Linear(base.in_features, LORA_RANK, bias=False).weight
        self.b = torch.nn.Parameter(torch.zeros(base.out_features, LORA_RANK))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        narrow = linear(x, self.a.to(x.dtype)) * (LORA_ALPHA / LORA_RANK)
        return self.base(x) + linear(narrow, self.b.to(x.dtype))


def add_lora(model: transformers.PreTrainedModel) -> list[torch.nn.Parameter]:
    """Adapt every linear layer of the blocks, and return the weights that train."""
    model.requires_grad_(False)
    layers = model.model.layers
    for name, module in list(layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            layers.set_submodule(name, Adapted(module).to(model.device))
    return [weight for weight in model.parameters() if weight.requires_grad]


def peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def sample(case: Case, model: transformers.PreTrainedModel) -> Figures:
    model.eval()
    ids = torch.randint(model.config.vocab_size, (case.prompts, case.prompt_length), device=model.device)
    greedy = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0)

    def answers(length: int) -> torch.Tensor:
        return greedy(min_new_tokens=length, max_new_tokens=length)[:, case.prompt_length :].cpu()

    answers(case.new_tokens)  # Some kernels are tuned or built anew for each length of the cache.
    new, seconds = timed(lambda: answers(case.new_tokens))
    return {"tokens": new.numel(), "seconds": seconds, "peak_gib": peak_gib(model.device)}


def train(case: Case, model: transformers.PreTrainedModel) -> Figures:
    trained = add_lora(model)
    model.train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    ids = torch.randint(model.config.vocab_size, (case.rows, case.length), device=model.device)

    def steps(count: int) -> float:
        for _ in range(count):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()  # The copy waits for all that was queued before it.

    steps(WARM_UP_STEPS)
    loss, seconds = timed(lambda: steps(TIMED_STEPS))
    return {
        "tokens": TIMED_STEPS * ids.numel(),
        "seconds": seconds,
        "peak_gib": peak_gib(model.device),
        "loss": loss,
        "trained_weights": sum(weight.numel() for weight in trained),
    }


def main(case: Case, device: str) -> None:
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    report("libraries", {name: installed[name] for name in LIBRARIES if name in installed})
    config = transformers.AutoConfig.for_model(**case.config)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    report_work("sample", lambda: sample(case, model))
    report_work("train", lambda: train(case, model))


if __name__ == "__main__":
    main(Case(*json.loads(sys.argv[1])), sys.argv[2])
