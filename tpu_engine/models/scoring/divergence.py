"""The generalised Jensen-Shannon divergence between two models is summed a tile of the vocabulary at a time.

A first sweep finds both normalisers, and a second sums the divergence.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tpu_engine.models.decoder import Decoder
from tpu_engine.models.scoring.tiled_head import VERY_LOW, HeadInput, SupervisedTokens, Tiling, vocab_tiles


class Prediction(NamedTuple):
    model: Decoder
    hidden: Array  # [batch, length, hidden]


class Comparison(NamedTuple):
    """Both arrays have a value at each supervised token, and 0 elsewhere."""

    divergence: Array
    agreement: Array  # It is 1 where both models' likeliest token is the same.


class _Summary(NamedTuple):
    """This summarises one model's logits in the tiles so far. All its arrays are [devices, tokens]."""

    normalisers: Array
    best_logits: Array
    best_ids: Array


class _Sums(NamedTuple):
    divergence: Array
    slope: Array  # These are the divergence's derivatives by the student's log-probabilities.


class _Residuals(NamedTuple):
    """The forward pass keeps these for the backward pass."""

    chunk_count: Array
    heads: list[HeadInput]
    normalisers: list[Array]
    slope: Array


def compare(
    student: Prediction, teacher: Prediction, supervised: Array, beta: float, temperature: float, end: int | None = None
) -> Comparison:
    """Compare the two models over the ids that both have. Only the student gets a gradient.

    A `beta` of 0 gives KL(teacher ‖ student), and 1 the reverse. Ids from `end` on are left out of both.
    """
    mesh = student.model.setup.mesh
    student_tiles, teacher_tiles = vocab_tiles([student.model.head, teacher.model.head], mesh)
    tokens = SupervisedTokens(supervised, mesh, logits_per_token=2 * student_tiles.ids.shape[1])
    tiling = Tiling(mesh, tokens.chunk_size, (student.model.head.cap, teacher.model.head.cap), temperature)
    student_head = HeadInput(student_tiles, tokens.gather(student.hidden))
    teacher_head = jax.lax.stop_gradient(HeadInput(teacher_tiles, tokens.gather(teacher.hidden)))
    return jax.tree.map(tokens.at_labels, _compare(tiling, beta, end, tokens.chunk_count, student_head, teacher_head))


def _terms(beta: float, student: Array, teacher: Array) -> _Sums:
    """Return what each token of the vocabulary adds, from its two log-probabilities."""

    def kl(first: Array, second: Array) -> Array:
        return jnp.exp(first) * (first - second)

    # A slope leaves out any multiple of the student's probability, which the softmax's own gradient cancels.
    if beta == 0:
        return _Sums(kl(teacher, student), slope=-jnp.exp(teacher))
    if beta == 1:
        return _Sums(kl(student, teacher), slope=kl(student, teacher))
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    student_part = (1 - beta) * kl(student, mixture)
    return _Sums(beta * kl(teacher, mixture) + student_part, slope=student_part)


def _with_tile(summary: _Summary, ids: Array, logits: Array) -> _Summary:
    best_logits = logits.max(-1)
    best_ids = jnp.where(logits == best_logits[..., None], ids, 0).max(-1)
    return _Summary(
        normalisers=jnp.logaddexp(summary.normalisers, jax.nn.logsumexp(logits, axis=-1)),
        best_logits=jnp.maximum(summary.best_logits, best_logits),
        best_ids=jnp.where(best_logits > summary.best_logits, best_ids, summary.best_ids),
    )


def _below(end: int | None, ids: Array, logits: tuple[Array, ...]) -> tuple[Array, ...]:
    """Return each model's logits of a tile, with no probability left for the ids from `end` on."""
    return logits if end is None else tuple(jnp.where(ids < end, x, VERY_LOW) for x in logits)


def _log_probs(logits: tuple[Array, ...], normalisers: list[Array]) -> list[Array]:
    return [x - normaliser[..., None] for x, normaliser in zip(logits, normalisers, strict=True)]


def _forward(
    tiling: Tiling, beta: float, end: int | None, chunk_count: Array, student: HeadInput, teacher: HeadInput
) -> tuple[Comparison, _Residuals]:
    def summarise(summaries: list[_Summary], _: None, ids: Array, *logits: Array) -> list[_Summary]:
        return [_with_tile(summary, ids, x) for summary, x in zip(summaries, _below(end, ids, logits), strict=True)]

    def add(sums: _Sums, normalisers: list[Array], ids: Array, *logits: Array) -> _Sums:
        terms = _terms(beta, *_log_probs(_below(end, ids, logits), normalisers))
        return _Sums(sums.divergence + terms.divergence.sum(-1), sums.slope + terms.slope.sum(-1))

    heads = [student, teacher]
    zeros = jnp.zeros(student.hidden.shape[:2], jnp.float32)
    empty = _Summary(zeros + VERY_LOW, zeros + VERY_LOW, zeros.astype(jnp.int32))
    summaries = tiling.fold(chunk_count, heads, summarise, [empty, empty])
    normalisers = [summary.normalisers for summary in summaries]
    sums = tiling.fold(chunk_count, heads, add, _Sums(zeros, zeros), normalisers)
    agreement = (summaries[0].best_ids == summaries[1].best_ids).astype(jnp.float32)
    return Comparison(sums.divergence, agreement), _Residuals(chunk_count, heads, normalisers, sums.slope)


def _backward(
    tiling: Tiling, beta: float, end: int | None, residuals: _Residuals, upstream: Comparison
) -> tuple[None, HeadInput, None]:
    def d_logits(given: tuple[list[Array], Array, Array], ids: Array, *logits: Array) -> Array:
        normalisers, total_slope, d_divergence = given
        student, teacher = _log_probs(_below(end, ids, logits), normalisers)
        slope = _terms(beta, student, teacher).slope
        return d_divergence[..., None] * (slope - jnp.exp(student) * total_slope[..., None])

    given = (residuals.normalisers, residuals.slope, upstream.divergence)
    return None, tiling.gradients(residuals.chunk_count, residuals.heads, d_logits, given), None


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _compare(
    tiling: Tiling, beta: float, end: int | None, chunk_count: Array, student: HeadInput, teacher: HeadInput
) -> Comparison:
    comparison, _ = _forward(tiling, beta, end, chunk_count, student, teacher)
    return comparison


_compare.defvjp(_forward, _backward)
