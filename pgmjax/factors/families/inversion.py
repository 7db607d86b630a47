"""From mean parameters back to natural ones, and the redundancy that would make the answer ambiguous."""

from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
from scipy.linalg import solve_triangular

from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.core.arrays import Array, is_traced, namespace, nan_unless, nan_where, while_loop
from pgmjax.core.matrices import apply, cholesky, identity_like, inverse_triangle, product
from pgmjax.factors.tables.features import Sparse

if TYPE_CHECKING:
    from pgmjax.factors.families.family import Family


# A variance this much smaller than the statistic's second moment is only rounding.
_ROUNDING = 1e-13
# In an exponential tail each step gains a factor of e, so this reaches any float.
_STEPS = 800
# Natural parameters that the rounding of the mean could move by this share are not determined by it.
_BLUR = 1e-3

# The parameters so far, which rows are finished, what their last step hoped to gain, and the number of steps.
_State: TypeAlias = tuple[Array, Array, Array, Array]


def match_mean(family: "Family", mean: Array) -> Array:
    """The natural parameters for each vector of means, or NaN. Those of redundant statistics are 0."""
    return _traced(family, mean) if is_traced(mean) else _solved(family, mean)


def _solved(family: "Family", mean: Array) -> Array:
    xp, moves = namespace(mean), family._independent[1]
    start = xp.broadcast_to(xp.asarray(_embed(family, matvec(moves, family._inside)), mean.dtype), mean.shape)
    state = (
        start,
        xp.zeros(mean.shape[:-1], bool),
        xp.full(mean.shape[:-1], np.inf, mean.dtype),
        xp.zeros((), int),
    )
    eta = while_loop(lambda state: ~state[1].all(), partial(_newton_step, family, mean), state)[0]
    if not family.is_redundant:
        return eta
    # The other means follow from those that were matched, and must agree.
    slack = xp.finfo(mean.dtype).eps ** 0.5 * abs(mean).max(-1, keepdims=True)
    found = family._to_mean(xp.where(xp.isnan(eta), start, eta))
    return nan_unless((abs(found - mean) <= slack).all(-1, keepdims=True), eta)


_traced = jax.custom_jvp(_solved, nondiff_argnums=(0,))


@_traced.defjvp
def _implicit(family: "Family", means: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    eta = keeping_rules(partial(_traced, family), *means)
    return eta, _embed(family, apply(_inverse_information(family, eta), _restrict(family, changes[0])))


def _newton_step(family: "Family", mean: Array, state: _State) -> _State:
    """A step of Newton's method on the convex `A(eta) - eta·mean`, halved until it goes down."""
    (last, finished, last_gain, count), xp = state, namespace(mean)
    eps = float(xp.finfo(mean.dtype).eps)
    # A row that is finished, perhaps with NaN, waits at a harmless point.
    eta = xp.where(finished[..., None], xp.broadcast_to(family._inside, mean.shape).astype(mean.dtype), last)
    height, miss = family._log_partition(eta), mean - family._to_mean(eta)
    inverse = _inverse_information(family, eta)
    step = _embed(family, apply(inverse, _restrict(family, miss)))
    gain, noise = (step * miss).sum(-1), 8 * eps * (1 + abs(height) + abs(eta * mean).sum(-1))
    # A formula for A may hide a cancellation, and be much noisier than its size suggests.
    slack = noise + eps**0.5

    def halved(search: tuple[Array, Array]) -> tuple[Array, Array]:
        length = xp.where(search[1], search[0] / 2, search[0])
        trial = eta + length[..., None] * step
        inside = family._is_member(trial)
        rise = family._log_partition(xp.where(inside[..., None], trial, eta)) - height
        good = inside & (rise - length * (step * mean).sum(-1) <= slack - length * gain / 4)
        return length, search[1] & ~good & (length > 0)

    search = xp.full_like(gain, 2), xp.isfinite(gain) & ~finished
    length = while_loop(lambda search: search[1].any(), halved, search)[0]
    flat = (gain <= noise) | ((gain <= slack) & (gain >= last_gain))
    # Towards a mean on the boundary the gain vanishes too, but the steps do not.
    done = flat & (abs(step) <= eps ** (1 / 3) * (1 + abs(eta))).all(-1)
    blur = apply(abs(inverse), eps * abs(_restrict(family, mean)))
    blurred = (blur > _BLUR * (1 + abs(_restrict(family, eta)))).any(-1)
    lost = (done & blurred) | (length == 0) | ~xp.isfinite(gain) | (count == _STEPS)
    eta = nan_where(lost[..., None], eta + length[..., None] * step)
    return xp.where(finished[..., None], last, eta), finished | done | lost, gain, count + 1


def matvec(matrix: Sparse, vectors: Array) -> Array:
    """A matrix times each vector on the last axis."""
    xp = namespace(vectors)
    return xp.moveaxis(matrix.times(xp.moveaxis(vectors, -1, 0)), 0, -1)


def independent_statistics(mean: Array, cov: Array) -> tuple[list[int], Sparse]:
    """The statistics that earlier ones leave some variance, and each statistic's regression on those."""
    kept: list[int] = []
    upper = np.zeros_like(cov)
    for at in range(len(cov)):
        done = upper[: len(kept)]
        rest = cov[at] - done[:, at] @ done
        if rest[at] > _ROUNDING * (cov[at, at] + mean[at] ** 2):
            upper[len(kept), at:] = rest[at:] / np.sqrt(rest[at])
            kept.append(at)
    moves = solve_triangular(upper[: len(kept), kept], upper[: len(kept)])
    rows, columns = moves.nonzero()
    return kept, Sparse(rows, columns, moves[rows, columns], len(kept))


def embedding(kept: list[int], size: int) -> Sparse:
    """The map that puts a few parameters in their places among `size`, with 0 for the others."""
    return Sparse(np.array(kept, int), np.arange(len(kept)), np.ones(len(kept)), size)


def _inverse_information(family: "Family", eta: Array) -> Array:
    """Of the independent statistics. It is NaN where rounding has left them no variance."""
    upper = cholesky(_restrict(family, _restrict(family, family._fisher(eta)).mT))
    xp = namespace(upper)
    broken = ~xp.isfinite(upper).all((-2, -1), keepdims=True)
    half = inverse_triangle(xp.where(broken, identity_like(upper), upper))
    return product(half, half.mT) * nan_where(broken, xp.ones_like(half))


def _restrict(family: "Family", vectors: Array) -> Array:
    return vectors[..., np.array(family._independent[0], int)]


def _embed(family: "Family", few: Array) -> Array:
    return matvec(embedding(family._independent[0], family.size), few)
