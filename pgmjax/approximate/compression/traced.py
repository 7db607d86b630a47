"""Compression under a caller's trace. Ranks depend on the numbers, so the sweeps run on the host.

The k-th derivative of the gradient of ln Z along k directions is linear in each, and symmetric in them and its result.
So one primitive is its own derivative and its own transpose, and JAX never differentiates an SVD.
"""

from collections.abc import Sequence
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pgmjax.approximate.compression.kernel import Compressing, Reduced
from pgmjax.contraction.runner.run import run
from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.contraction.runner.tracing import on_host
from pgmjax.core.arrays import Array
from pgmjax.core.options import Options, using


class CompressionJob(NamedTuple):
    """All that a call depends on but its numbers."""

    reduced: Reduced
    bond: int
    options: Options


def _swept(logs: Array, *directions: Array, job: CompressionJob) -> list[Array]:
    """Each row's ln Z, its error and its gradient, from (entries, rows) arrays."""
    most, rows = float(np.finfo(logs.dtype).max), logs.shape[1]
    with using(job.options):
        kernel = Compressing(job.reduced, job.bond, len(directions))

    def callback(own: Array, *moves: Array) -> list[Array]:
        with using(job.options):
            totals, errors, *gradient = run(kernel, ([own], list(moves), None), rows)
        totals = np.where(totals == -np.inf, totals, totals.clip(-most))
        # The derivative by a zero may be past the dtype, and must not meet a tangent of 0 as an infinity.
        return [totals, errors, np.concatenate(gradient).clip(-most, most)]

    return on_host(callback, [(rows,), (rows,), logs.shape], logs, *directions)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def compressed(job: CompressionJob, logs: Array) -> list[Array]:
    """`_swept`, with derivatives of any order."""
    return _swept(logs, job=job)


@compressed.defjvp
def _with_tangents(job: CompressionJob, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    (logs,), (moved,) = primals, tangents
    _, errors, gradient = found = keeping_rules(partial(compressed, job), logs)
    return found, [(gradient * moved).sum(0), jnp.zeros_like(errors), _CURVATURE.bind(logs, moved, job=job)]


def _curvature(*operands: Array, job: CompressionJob) -> Array:
    return _swept(*operands, job=job)[2]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, job: CompressionJob) -> tuple[Array, Array]:
    # A tangent of the tables is one more direction. That of a direction takes its place.
    terms = [
        _CURVATURE.bind(*primals[: at or None], moved, *primals[at + 1 :] if at else (), job=job)
        for at, moved in enumerate(tangents)
        if type(moved) is not ad.Zero
    ]
    return _CURVATURE.bind(*primals, job=job), reduce(add, terms)


def _transpose(cotangent: Any, *operands: Any, job: CompressionJob) -> list[Array | None]:
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    linear = list(map(ad.is_undefined_primal, operands))
    found = _CURVATURE.bind(*[cotangent if flag else each for each, flag in zip(operands, linear)], job=job)
    return [found if flag else None for flag in linear]


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, job: CompressionJob
) -> tuple[Array, int]:
    """A mapped axis becomes more rows."""
    mapped = [each[:, None] if at is None else jnp.moveaxis(each, at, 1) for each, at in zip(operands, axes)]
    mapped = jnp.broadcast_arrays(*mapped)
    found = _CURVATURE.bind(*[each.reshape(len(each), -1) for each in mapped], job=job)
    return found.reshape(mapped[0].shape), 1


_CURVATURE = Primitive("compressed_curvature")
_CURVATURE.def_impl(_curvature)
_CURVATURE.def_abstract_eval(lambda logs, *_, job: logs)
mlir.register_lowering(_CURVATURE, mlir.lower_fun(_curvature, multiple_results=False))
ad.primitive_jvps[_CURVATURE] = _jvp
ad.primitive_transposes[_CURVATURE] = _transpose
batching.primitive_batchers[_CURVATURE] = _batched
