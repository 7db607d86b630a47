"""The half of a Kalman filter that needs no observed values: covariances, gains and their steady state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction import recurrence
from pgmjax.contraction.kalman.derivatives import linear_scan
from pgmjax.contraction.kalman.matrices import both_ways, congruent, inverted, times, triangular
from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.core.arrays import Array, constant, namespace
from pgmjax.core.matrices import LOG_2PI, SINGULAR, diagonal, identity_like, product

# --- Recurrences of square roots, which skip ahead once they reach a steady state.
#
# With the same step repeated, a Kalman filter's covariance soon moves by no more than the step's own
# rounding. Every later step would then give the same again, until its matrices or its gaps change.
#
# An accelerator instead runs chunks of steps side by side, each from a guess. A filter forgets its start, so if each
# chunk starts again from where the one before it ended, a few rounds bring them all to agree.

# A root is in its steady state when no entry moves by more than this many roundings of its column's largest.
_STEADY = 4
# The length of a chunk, how many there must be, the most groups, and how many roundings two chunks may differ by.
CHUNK, _ENOUGH, _FEW_GROUPS, _SEAM = 64, 8, 256, 32

Step = Callable[..., tuple[Array, ...]]


def steady_state_scan(step: Step, finish: Step, root: Array, repeats: Array) -> tuple[list[Array], Array]:
    """Tables of `finish(*step(root, t))`, and each time's row in them. Both return the next root first.

    `repeats[t]` says that step t is the same function of the root as step t - 1. Nothing is differentiable.
    NumPy finishes all rows at once. JAX, whose tables have room for every step, finishes only those it fills.
    """
    if namespace(root, repeats) is np:
        tables, rows = _in_numpy(step, root, repeats)
        return list(finish(*tables)), rows
    whole = jax.jit(lambda root, t: finish(*step(root, t)))
    if not runs_in_chunks(len(repeats), len(root)):
        return _in_jax(whole, root, repeats)
    return recurrence.by_platform(
        lambda: _in_jax(whole, root, repeats), lambda: _in_chunks(whole, root, len(repeats))
    )


def runs_in_chunks(steps: int, groups: int) -> bool:
    """Whether an accelerator cuts such a recurrence into chunks."""
    return steps >= _ENOUGH * CHUNK and groups <= _FEW_GROUPS


def repeated(*arrays: Array) -> Array:
    """For each time, whether all these arrays are as they were the time before."""
    same = [(a[1:] == a[:-1]).all(tuple(range(1, a.ndim))) for a in arrays]
    xp = namespace(*same)
    return xp.concatenate([np.zeros(1, bool), xp.stack(same).all(0)])


def _is_steady(new: Array, old: Array, roundings: int = _STEADY) -> Array:
    return (abs(new - old) <= roundings * np.finfo(new.dtype).eps * abs(new).max(-2, keepdims=True)).all()


def _in_numpy(step: Step, root: Array, repeats: Array) -> tuple[list[Array], Array]:
    steps, t, found = len(repeats), 0, []
    changes, computed = np.append(np.flatnonzero(~repeats), steps), np.zeros(steps, np.int32)
    while t < steps:
        found.append(step(root, t))
        computed[t], t = 1, t + 1
        if t < steps and repeats[t] and _is_steady(found[-1][0], root):
            t = int(changes[changes.searchsorted(t)])
        root = found[-1][0]
    return [np.stack(column) for column in zip(*found)], computed.cumsum() - 1


def _in_jax(step: Step, root: Array, repeats: Array) -> tuple[list[Array], Array]:
    steps = len(repeats)
    times = jnp.arange(steps + 1, dtype=np.int32)
    next_change = jax.lax.cummin(
        jnp.where(jnp.append(all_in_batch(repeats), False), steps, times), reverse=True
    )

    def advance(state: Any) -> Any:
        t, count, root, tables, computed = state
        found = step(root, t)
        tables = [
            jax.lax.dynamic_update_index_in_dim(table, new, count, 0) for table, new in zip(tables, found)
        ]
        following = jnp.where(all_in_batch(_is_steady(found[0], root)), next_change[t + 1], t + 1)
        return following, count + 1, found[0], tables, computed.at[t].set(count)

    zero = np.int32(0)
    empty = [jnp.zeros((steps, *each.shape), each.dtype) for each in jax.eval_shape(step, root, zero)]
    start = zero, zero, root, empty, jnp.zeros(steps, np.int32)
    *_, tables, computed = jax.lax.while_loop(lambda state: state[0] < steps, advance, start)
    return tables, jax.lax.cummax(computed)


def _in_chunks(step: Step, root: Array, steps: int) -> tuple[list[Array], Array]:
    count = -(-steps // CHUNK)
    times = jnp.minimum(jnp.arange(count * CHUNK, dtype=np.int32).reshape(count, CHUNK).T, steps - 1)

    def advance(roots: Array, now: Array) -> Any:
        found = jax.vmap(step)(roots, now)
        return found[0], list(found)

    def again(state: Any) -> Any:
        rounds, _, guesses, _ = state
        ends, tables = jax.lax.scan(advance, guesses, times)
        starts = jnp.concatenate([root[None], ends[:-1]])
        # Each round makes one more chunk exact, whatever the filter remembers.
        agreed = _is_steady(starts, guesses, _SEAM)
        return rounds + 1, all_in_batch(agreed) | (rounds + 1 >= count), starts, tables

    empty = [
        jnp.zeros((CHUNK, count, *each.shape), each.dtype) for each in jax.eval_shape(step, root, np.int32(0))
    ]
    start = 0, False, jnp.broadcast_to(root, (count, *root.shape)), empty
    tables = jax.lax.while_loop(lambda state: ~state[1], again, start)[3]
    ordered = [table.swapaxes(0, 1).reshape(-1, *table.shape[2:])[:steps] for table in tables]
    return ordered, jnp.arange(steps, dtype=np.int32)


@jax.custom_batching.custom_vmap
def all_in_batch(flags: Array) -> Array:
    """The flags that are set in every row of a `vmap`. Rows that left a loop apart would copy its tables each turn."""
    return flags


@all_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return all_in_batch(flags.all(0)), False


# --- Covariances and gains.
#
# Write the filtered state as mean + root'z, with z a unit Gaussian. One QR a step rotates the old z and
# the two noises into the whitened innovation, the new z and a remainder. That gives the new root, the
# gain, and the old z in terms of the new, so that not even the smoother inverts a state's covariance.
#
# A singular matrix's root has no derivative, though all that is computed from it has. So the roots give
# the values, and the derivatives come from the differentiated covariance equations at those values.
# First derivatives that keep more digits are in `derivatives.py`.
#
# Arrays have axes (steps, groups, ...). A group is the sequences that have the same matrices and gaps.


class System(NamedTuple):
    """Tables of the matrices of each kind of step. The first state is reached by a zero transition."""

    transition: Array
    transition_cov: Array
    emission: Array
    emission_cov: Array
    # Square, with root'root = cov.
    transition_root: Array
    emission_root: Array
    # The transition's root again, if its covariance was made from it. Its derivative then has the more digits.
    transition_factor: Array | None = None


class Gains(NamedTuple):
    """What each step does, whatever is observed.

    cov: the filtered covariance.
    whitener: makes the innovation a unit Gaussian. Its rows and columns for gaps are zero.
    gain: what the whitened innovation adds to the mean.
    log_scale: ln of the innovation's density at zero. NaN if its covariance is singular.
    """

    cov: Array
    whitener: Array
    gain: Array
    log_scale: Array


class Rotations(NamedTuple):
    """The filtered `root`, and the previous z as innovation'e + state'z + rest'(fresh noise), in tables.

    `rows` gives each step's row in the tables.
    """

    root: Array
    innovation: Array
    state: Array
    rest: Array
    rows: Array


def gains(
    system: System, kinds: Array, seen: Array, cov: Array, root: Array, with_noise: bool = False
) -> tuple[Gains, Rotations]:
    """From a starting covariance and its root, with the system's entry and the outputs seen at each step.

    `with_noise`, the rotations have further columns, which give the transition's whitened noise in the same way.
    """
    xp = namespace(*system, kinds, seen, root)
    fixed, (groups, d), n = System(*map(constant, system)), seen.shape[1:], root.shape[-1]
    kinds, eps = xp.asarray(kinds), np.finfo(root.dtype).eps
    # Each source of noise as rows, and its effect on the observation and on the state as columns.
    both = xp.concatenate(
        [fixed.emission.mT, xp.broadcast_to(identity_like(root), fixed.transition.shape)], -1
    )
    moved = product(fixed.transition.mT, both)
    noises = xp.concatenate(
        [product(fixed.transition_root, both), xp.pad(fixed.emission_root, [(0, 0), (0, 0), (0, n)])], -2
    )
    noiseless = (fixed.emission_root == 0).all(-1).any(-1)
    kept = xp.pad(seen, [(0, 0), (0, 0), (0, n)], constant_values=True)[:, :, None]
    spare = np.eye(d, d + n, dtype=root.dtype)[None]
    follow = np.eye(2 * (n + d), n + n * with_noise, dtype=root.dtype)[None].repeat(groups, 0)

    def step(root: Array, t: Any) -> tuple[Array, ...]:
        kind, keep = kinds[t], kept[t]
        rows = xp.concatenate([times(root, moved[kind]), noises[kind]], -2) * keep
        sizes = abs(rows)
        # A gap is given a unit noise of its own, in a row that is ranked last and so meets no other.
        rows = xp.concatenate([xp.concatenate([rows, spare * ~keep], -2), follow], -1)
        upper = triangular(rows, xp.concatenate([sizes.max(-1), np.zeros((groups, d), root.dtype)], -1))
        rounding, root = SINGULAR * eps * sizes.max(-2, keepdims=True), upper[:, d : d + n, d : d + n]
        # What an output without noise has fixed is known exactly, and must not pass for a tiny variance.
        root = xp.where(noiseless[kind][:, None, None] & (abs(root) <= rounding[..., d:]), 0, root)
        return root, upper, rounding[:, 0, :d], keep[..., :d], noiseless[kind]

    def finish(
        root: Array, upper: Array, rounding: Array, keep: Array, noiseless: Array
    ) -> tuple[Array, ...]:
        pivots = diagonal(upper)[..., :d]
        singular = (pivots <= rounding).any(-1) & (noiseless | (pivots == 0).any(-1))
        log_scale = -xp.where(keep[..., 0, :], xp.log(pivots) + LOG_2PI / 2, 0).sum(-1)
        whitener, gain = inverted(upper[..., :d, :d]).mT * keep, upper[..., :d, d : d + n].mT
        turns = (
            *xp.split(upper[..., : d + n, d + n :], [d], -2),
            upper[..., d + n : d + 2 * n, d + n : d + 2 * n],
        )
        return root, *turns, times(root.mT, root), whitener, gain, xp.where(singular, np.nan, log_scale)

    start = xp.broadcast_to(constant(root), (groups, n, n))
    # Neighbouring entries that are equal count as one kind of step.
    repeats = repeated((~repeated(*fixed[:4])).cumsum()[kinds], seen)
    tables, rows = steady_state_scan(step, finish, start, repeats)
    found = Gains(*[table[rows] for table in tables[4:]])
    if xp is not np:
        found = keeping_rules(
            _differentiable, found, [table[kinds] for table in system[:4]], jnp.broadcast_to(cov, start.shape)
        )
    return found, Rotations._make([*tables[:4], rows])


@jax.custom_jvp
def _differentiable(found: Gains, matrices: list[Array], start: Array) -> Gains:
    return found


@_differentiable.defjvp
def _(primals: Any, tangents: Any) -> tuple[Gains, Gains]:
    found, ((a, _, h, _), start) = keeping_rules(_differentiable, *primals), primals[1:]
    (da, dq, dh, dr), d_start = tangents[1:]
    cov, whitener, gain, _ = found
    full = product(gain, whitener)
    left = identity_like(cov) - product(full, h)
    dq = both_ways(dq / 2 + product(da, product(jnp.concatenate([start[None], cov[:-1]]), a.mT)))
    dr = both_ways(dr / 2)
    forcing = congruent(left, dq) + congruent(full, dr) - both_ways(product(product(full, dh), cov))
    closed = product(left, a)
    d_covs = linear_scan(d_start, forcing, closed, closed.mT)
    d_predicted = congruent(a, d_covs[:-1]) + dq
    # The change in the innovation's covariance, whitened, and the triangle that its root takes from that.
    change = congruent(whitener, congruent(h, d_predicted) + dr)
    change = change + both_ways(product(product(whitener, dh), gain))
    lower = change * (np.tri(h.shape[-2], dtype=h.dtype)[None, None] - identity_like(change) / 2)
    pushed = product(product(left, d_predicted), h.mT) + product(cov, dh.mT) - product(full, dr)
    d_gain = product(pushed, whitener.mT) - product(product(full, dh), gain) + product(gain, lower)
    return found, Gains(d_covs[1:], -product(lower, whitener), d_gain, -diagonal(lower).sum(-1))
