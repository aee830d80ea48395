"""Update rules on given gradients."""

import torch
from transformers import Adafactor, get_scheduler


def rates(schedule, rate, warmup, steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=rate)
    scheduler = get_scheduler(schedule, optimizer, warmup, steps, options)
    return [rate * scheduler.lr_lambdas[0](done) for done in range(steps)]


def updated(name, weights, gradients, rate, weight_decay):
    """`weights` is a list of tensors; `gradients` has such a list for each step."""
    weights = [torch.tensor(x) for x in weights]
    options = {"lr": rate, "weight_decay": weight_decay}
    if name == "adafactor":
        optimizer = Adafactor(weights, scale_parameter=False, relative_step=False, **options)
    else:
        optimizer = torch.optim.AdamW(weights, betas=(0.8, 0.95), **options)
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
    return [x.numpy() for x in weights]
