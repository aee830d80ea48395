"""A remat policy says which of a layer's values are kept for the gradient. The rest are computed again."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

PRODUCT = "product"
POLICIES = {
    "dots": jax.checkpoint_policies.save_only_these_names(PRODUCT),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def as_product(x: Array) -> Array:
    """Mark the whole output of a linear layer, which `dots` keeps. The terms that LoRA sums to it are not kept."""
    return checkpoint_name(x, PRODUCT)


def with_remat(function: Callable[..., Any], policy: str, barrier: bool = False) -> Callable[..., Any]:
    """Wrap a function that runs in a scan, so that its gradient keeps its inputs and what the policy allows.

    With a `barrier`, nothing is computed again until the gradient has come back to the function.
    """
    if policy == "none":
        return function
    return jax.checkpoint(function, policy=POLICIES[policy], prevent_cse=barrier)
