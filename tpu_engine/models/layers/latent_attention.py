"""In latent attention (DeepSeek-V2, 2024), every head's key and value are made from one short vector for each token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_engine.models.layers.attention import Attention, merge_heads, slot_specs
from tpu_engine.models.layers.kind import LayerCost, LayerInput, LayerOutput
from tpu_engine.models.spec.shapes import CacheSize, Spec, StateSpec

if TYPE_CHECKING:
    from jax import Array

    from tpu_engine.models.inputs import AttentionOptions, Cache
    from tpu_engine.models.modules import LayerModule


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """A key has a rotated part that all heads share, and a plain part that is made from the latent.

    Training makes the keys and values, and pads both to `head_dim` for the kernel. Sampling caches only the rotated
    part and the latent: it moves the keys' matrix to the queries, and the values' to the result.
    """

    inner_norm_eps = 1e-6

    query_rank: int | None  # If this is set, the queries are made through a latent of their own.
    latent: int
    rotated_dim: int
    plain_dim: int
    value_dim: int

    def linears(self, hidden: int) -> dict[str, Spec]:
        specs = {"q": Spec((self.heads * (self.plain_dim + self.rotated_dim), hidden), ("heads", "embed"))}
        if self.query_rank:
            queries = specs.pop("q").shape[0]
            specs["q_down"] = Spec((self.query_rank, hidden), ("mlp", "embed"))
            specs["q_up"] = Spec((queries, self.query_rank), ("heads", "embed"))
        return specs | {
            "kv_down": Spec((self.latent + self.rotated_dim, hidden), ("mlp", "embed")),
            "kv_up": Spec((self.heads * (self.plain_dim + self.value_dim), self.latent), ("whole_heads", "embed")),
            "o": Spec((hidden, self.heads * self.value_dim), ("embed", "heads")),
        }

    def norms(self, hidden: int) -> dict[str, int]:
        of_queries = {"q_latent_norm": self.query_rank} if self.query_rank else {}
        return of_queries | {"kv_latent_norm": self.latent}

    def state_specs(self, size: CacheSize) -> dict[str, StateSpec]:
        """Describe the cache, in which the keys' rotated part stands as `k`, and the latent as `v`."""
        return slot_specs(size, 1, self.rotated_dim, self.latent)

    def cost(self, hidden: int) -> LayerCost:
        plain = super().cost(hidden)
        return plain._replace(
            pair_flops=2 * self.heads * (self.rotated_dim + self.plain_dim + self.value_dim),
            kept_values=plain.kept_values + 2 * (self.latent + (self.query_rank or 0)),
        )

    def apply(self, module: LayerModule, inputs: LayerInput) -> LayerOutput:
        import jax.numpy as jnp

        options = self._options(module, inputs)
        q = self._finish_queries(module, self._queries(module, inputs), inputs, options)
        latent, shared_key = jnp.split(module.linear["kv_down"](inputs.x, inputs.seeds), [self.latent], axis=-1)
        latent = module.norm["kv_latent_norm"](latent)  # [batch, length, latent]
        shared_key = self._rotate(shared_key[:, :, None], inputs, options).astype(inputs.x.dtype)

        cache = inputs.cache
        if cache is None:
            out = self._attend_expanded(module, inputs, q, shared_key, latent, options)
        else:
            out, cache = self._attend_to_latents(module, inputs, q, shared_key, latent, options)
        return LayerOutput(self._project_out(module, inputs, merge_heads(out)), cache)

    def _queries(self, module: LayerModule, inputs: LayerInput) -> Array:
        """Return the queries, [batch, length, heads, dim], with the part to rotate moved to the front."""
        import jax.numpy as jnp

        if self.query_rank:
            latent = module.norm["q_latent_norm"](module.linear["q_down"](inputs.x, inputs.seeds))
            q = module.linear["q_up"](latent, inputs.seeds)
        else:
            q = module.linear["q"](inputs.x, inputs.seeds)
        return jnp.roll(self._split_heads(module, q), self.rotated_dim, axis=-1)

    def _split_heads(self, module: LayerModule, x: Array) -> Array:
        return module.constrain(x.reshape(*x.shape[:2], self.heads, -1), "batch", "length", "heads")

    def _attend_expanded(
        self,
        module: LayerModule,
        inputs: LayerInput,
        q: Array,
        shared_key: Array,
        latent: Array,
        options: AttentionOptions,
    ) -> Array:
        import jax.numpy as jnp

        def padded(x: Array) -> Array:
            return jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, self.head_dim - x.shape[-1])])

        expanded = self._split_heads(module, module.linear["kv_up"](latent, inputs.seeds))
        plain_keys, v = jnp.split(expanded, [self.plain_dim], axis=-1)
        k = jnp.concatenate([jnp.repeat(shared_key, self.heads, axis=2), plain_keys], axis=-1)
        out = self._attend(module, padded(q), padded(k), padded(v), inputs.context.tokens, options)
        return out[..., : self.value_dim]

    def _attend_to_latents(
        self,
        module: LayerModule,
        inputs: LayerInput,
        q: Array,
        shared_key: Array,
        latent: Array,
        options: AttentionOptions,
    ) -> tuple[Array, Cache]:
        import jax.numpy as jnp

        from tpu_engine.models.kernels import kv_cache

        assert inputs.cache is not None
        tokens = inputs.context.tokens
        mesh = module.setup.mesh
        entry = kv_cache.write(inputs.cache[self.name], inputs.kind_index, tokens, shared_key, latent[:, :, None], mesh)
        rotated, plain = jnp.split(q, [self.rotated_dim], axis=-1)
        q = jnp.concatenate([rotated, self._queries_for_latents(module, plain)], axis=-1)
        options = options._replace(keys_end_in_values=True)
        mixed = kv_cache.attend_to_cache(q, entry, inputs.kind_index, tokens, options, mesh)
        return self._values_of(module, mixed), inputs.cache | {self.name: entry}

    def _queries_for_latents(self, module: LayerModule, q: Array) -> Array:
        """Multiply each head's query by the matrix that would make its keys, where that matrix rests."""
        import jax.numpy as jnp

        q = module.constrain(q, "batch", "length", "whole_heads")
        total = jnp.zeros((), q.dtype)
        for left, right in module.linear["kv_up"].terms(q.dtype):
            term = jnp.einsum("bthd,hdl->bthl", q, self._by_head(left)[:, : self.plain_dim])
            total += term if right is None else term @ right
        return module.constrain(total, "batch", "length", "whole_heads", "embed")

    def _values_of(self, module: LayerModule, mixed: Array) -> Array:
        """Make each head's value from its mix of the latents."""
        import jax.numpy as jnp

        mixed = module.constrain(mixed, "batch", "length", "whole_heads", "embed")
        total = jnp.zeros((), mixed.dtype)
        for left, right in module.linear["kv_up"].terms(mixed.dtype):
            narrowed = mixed if right is None else mixed @ right.T
            total += jnp.einsum("bthl,hdl->bthd", narrowed, self._by_head(left)[:, self.plain_dim :])
        return module.constrain(total, "batch", "length", "whole_heads")

    def _by_head(self, matrix: Array) -> Array:
        return matrix.reshape(self.heads, self.plain_dim + self.value_dim, -1)
