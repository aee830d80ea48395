"""The two presets written out in PyTorch from their descriptions, since transformers has no class for them."""

import torch
from torch.nn import functional as F


def _split(weights):
    tensors = {name: torch.tensor(x) for name, x in weights.items()}
    layers = {name.split(".")[1]: x for name, x in tensors.items() if name.startswith("layers.")}
    return tensors, [dict(zip(layers, values, strict=True)) for values in zip(*layers.values(), strict=True)]


def _heads(x, dim):
    return x.view(len(x), -1, dim).transpose(0, 1)


def palm(weights, ids, heads):
    tensors, layers = _split(weights)
    x = tensors["embed.weight"][ids]
    dim = x.shape[1] // heads
    angles = torch.arange(len(ids))[:, None] * 10000 ** -(torch.arange(0, dim, 2) / dim)

    def turned(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    for w in layers:
        h = F.rms_norm(x, x.shape[1:], w["attn_norm"], 1e-5)
        q, k, v = (_heads(h @ w[name].T, dim) for name in "qkv")
        assert len(k) == len(v) == 1
        seen = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + seen.transpose(0, 1).flatten(1) @ w["o"].T + (F.silu(h @ w["gate"].T) * (h @ w["up"].T)) @ w["down"].T
    return (F.rms_norm(x, x.shape[1:], tensors["norm.weight"], 1e-5) @ tensors["embed.weight"].T).numpy()


def lt(weights, ids, heads):
    tensors, layers = _split(weights)
    x, places = tensors["embed.weight"][ids], torch.arange(len(ids))
    ahead, slopes = places - places[:, None], 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    bias = (slopes[:, None, None] * ahead).masked_fill(ahead > 0, -torch.inf)
    for w in layers:
        h = F.layer_norm(x, x.shape[1:], w["attn_norm"])
        seen = F.scaled_dot_product_attention(*(_heads(h @ w[name].T, x.shape[1] // heads) for name in "qkv"), bias)
        x = x + seen.transpose(0, 1).flatten(1) @ w["o"].T
        x = x + F.silu(F.layer_norm(x, x.shape[1:], w["mlp_norm"]) @ w["up"].T) @ w["down"].T
    return (F.layer_norm(x, x.shape[1:], tensors["norm.weight"]) @ tensors["head.weight"].T).numpy()
