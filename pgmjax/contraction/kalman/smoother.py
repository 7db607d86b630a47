"""Kalman filtering and smoothing of many rows, each a sequence, in square-root form.

Consecutive rows that have the same matrices and gaps form a group. Its covariances are found once, and
its means are the columns of one matrix: inside, arrays have axes (steps, groups, size, rows of a group).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from pgmjax.contraction import recurrence
from pgmjax.contraction.kalman import derivatives
from pgmjax.contraction.kalman.covariances import (
    CHUNK,
    Gains,
    Rotations,
    System,
    all_in_batch,
    gains,
    repeated,
    runs_in_chunks,
    steady_state_scan,
)
from pgmjax.contraction.kalman.derivatives import backward_scan, linear_scan
from pgmjax.contraction.kalman.matrices import both_ways, congruent, times, triangular
from pgmjax.contraction.recurrence import execute, unless_any
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.run import Axes
from pgmjax.contraction.runner.sealed import keeping_rules
from pgmjax.contraction.runner.tracing import in_float64
from pgmjax.core.arrays import Array, constant, is_traced, namespace, traced_dtype, unshared, zeros_mapped_as
from pgmjax.core.matrices import identity_like, product

# One step of a plain scan takes as long as this many of the means, and one of the covariances takes this many.
_MEANS, _COVARIANCES = 8, 3
# The steps in which a covariance is expected to reach its steady state.
_TO_STEADY_STATE = 200
# What one group's calls of LAPACK cost at each step, as a number of terms.
_CALLS = 3000
# Seconds to compile a filter. A smoother takes twice as long.
_COMPILING = 0.8
_FILTERS = "filter", "likelihood"


class GaussianState(NamedTuple):
    """A Gaussian for each row, or one for all. The `cov` carries the derivatives, and the `root` the digits."""

    mean: Array
    cov: Array
    root: Array


class StateSpace(NamedTuple):
    """x[t] = transition x[t-1] + drift[t] + noise, and values[t] = emission x[t] + noise.

    kinds: (groups, steps), each step's entry in the `system`.
    seen: (groups, steps, outputs). Values that are not seen may be anything.
    drift: (rows or 1, steps, states).
    values: (rows, steps, outputs).
    lengths: (rows,), or None. Results past a row's length mean nothing. They differ within a group only
        if there is no other.
    start: the state before the first step, with a covariance for each group or one for all.
    """

    system: System
    kinds: Array
    seen: Array
    drift: Array
    values: Array
    lengths: Array | None
    start: GaussianState


class StateMoments(NamedTuple):
    """The state at each step. Those that do not depend on the values have one row for a whole group.

    log_probs: (rows, steps), ln p(values[t] | earlier values), which is 0 past the end.
    log_scales: the same, were each value as predicted.
    root: of the last filtered covariance.
    pairs: if asked for, a root of the joint covariance of (x[t], x[t+1]), with both on the last axis.
    """

    mean: Array
    cov: Array
    log_probs: Array
    log_scales: Array
    root: Array
    pairs: Array | None = None


def solve(problem: StateSpace, task: str) -> StateMoments:
    """The task is "filter", "smooth", "pairs" to smooth with those too, or "means" to smooth only the means.

    The task "likelihood" filters, but only its `log_probs` have derivatives.
    """
    (groups, steps, d), n = problem.seen.shape, problem.drift.shape[-1]
    transient = transient_steps(problem)
    flops, means = cost(len(problem.values), groups, steps, transient, n + d)
    check_result_fits(means)
    turns = steps // _MEANS + _COVARIANCES * transient
    terms = (flops + transient * groups * _CALLS) // turns
    function = differentiable_moments if is_traced(problem) else moments
    compiling = _COMPILING * (1 if task in _FILTERS else 2)
    problem = in_one_precision(problem)
    axes = _axes(problem, task)
    costs: Any = {
        "steps": turns,
        "terms": terms,
        "parallel": _parallel_turns(steps, groups, transient) * (1 if task in _FILTERS else 2),
        "compiling": compiling,
        "row_entries": means // max(1, axes.rows),
    }
    return by_rows(execute(function, problem, static=task, axes=axes, **costs))


def cost(rows: int, groups: int, steps: int, transient: int, size: int) -> tuple[int, int]:
    """About how many multiply-adds a filter takes, and how many numbers it holds. `size` is states plus outputs."""
    entries = steps * 4 * size * (groups * size + rows)
    return entries + transient * groups * 4 * size**3, entries


def _parallel_turns(steps: int, groups: int, transient: int) -> int:
    """Those of a filter on an accelerator, where chunks take about two rounds to agree."""
    roots = 2 * CHUNK if runs_in_chunks(steps, groups) else transient
    return _COVARIANCES * roots + (recurrence.TURNS if steps >= recurrence.LONG else steps)


def _axes(problem: StateSpace, task: str) -> Axes:
    """Where the rows are, if each is a group or all are in one."""
    groups, rows = len(problem.seen), len(problem.values)
    inputs = (StateSpace._make([None] + [0] * (len(problem) - 1)),)
    if groups == rows:
        return Axes(rows, inputs, StateMoments(1, 1, 1, 1, 0, 1))
    # Rows that end apart have smoothed covariances of their own.
    own = 1 if problem.lengths is not None and task in ("smooth", "pairs") else None
    return Axes(rows if groups == 1 else 1, inputs, StateMoments(3, own, 2, None, None, own))


def solve_alike(problem: StateSpace, task: str) -> StateMoments:
    """The same for rows that differ only in their values. If their traced gaps agree, they share their covariances."""
    groups, steps, _ = problem.seen.shape
    if steps == 1 or len(problem.start.cov) > 1 or not is_traced(problem.seen):
        return solve(problem, task)
    if groups == 1 and not _is_mapped(problem.seen):
        return solve(problem, task)
    kinds, seen = problem.kinds[:1], all_in_batch(problem.seen.all(0, keepdims=True))

    def wanted(found: StateMoments) -> StateMoments:
        spread = [jnp.broadcast_to(each, (groups, *each.shape[1:])) for each in (found.cov, *found[3:5])]
        found = StateMoments(found.mean, spread[0], found.log_probs, *spread[1:])
        return StateMoments(None, None, found.log_probs, None, None) if task == "likelihood" else found

    differ = (problem.seen != seen).any() | (problem.kinds != kinds).any()
    attempt = wanted(solve(problem._replace(kinds=kinds, seen=seen), task))
    return unless_any(differ, attempt, lambda: wanted(solve(problem, task)))  # type: ignore[no-any-return]


def _is_mapped(array: Array) -> bool:
    """Whether the array varies along the axis of an enclosing `vmap`, which is when its batching rule is asked for."""
    asked, probe = list[int](), jax.custom_batching.custom_vmap(lambda array: array)

    @probe.def_vmap
    def _(size: int, batched: list[bool], array: Array) -> tuple[Array, bool]:
        asked.append(size)
        return array, True

    probe(array)
    return bool(asked)


def transient_steps(problem: StateSpace) -> int:
    """A guess at how many steps are not in a steady state, and so need covariances of their own."""
    seen, steps = problem.seen, int(problem.seen.shape[1])
    if len(problem.system.transition) > 2 or is_traced(seen):
        return steps
    return min(steps, _TO_STEADY_STATE * (1 + int(np.count_nonzero(seen[:, 1:] != seen[:, :-1]))))


def in_one_precision(arrays: Any) -> Any:
    """Floats cast to the precision of those that are traced or, if none is, all arrays as NumPy's."""
    if (dtype := traced_dtype(arrays)) is None:
        return jax.tree.map(np.asarray, arrays)
    return jax.tree.map(lambda a: unshared(a).astype(dtype) if a.dtype.kind == "f" else a, arrays)


def by_rows(found: StateMoments) -> StateMoments:
    """Moments with the rows first, from those of `moments`."""
    steps, _, n, _ = found.mean.shape
    return StateMoments(
        found.mean.transpose(1, 3, 0, 2).reshape(-1, steps, n),
        found.cov.swapaxes(0, 1),
        found.log_probs.reshape(steps, -1).T,
        found.log_scales.T,
        found.root,
        None if found.pairs is None else found.pairs.swapaxes(0, 1),
    )


class _Run(NamedTuple):
    """The moments, and what went into them. `means` begin with the one before the first step."""

    moments: StateMoments
    gains: Gains
    rotations: Rotations
    means: Array
    innovations: Array
    known: Array


def moments(problem: StateSpace, task: str) -> StateMoments:
    """`solve`, in the namespace of its arguments, and with the steps first."""
    return _run(problem, task).moments


def _run(problem: StateSpace, task: str, with_noise: bool = False) -> _Run:
    system, kinds, seen, start = problem.system, problem.kinds.T, problem.seen.swapaxes(0, 1), problem.start
    xp, (steps, groups) = namespace(*jax.tree.leaves(problem)), kinds.shape
    found, rotations = gains(system, kinds, seen, start.cov, start.root, with_noise)
    a, h = system.transition[kinds], system.emission[kinds]
    drift, values = _grouped(problem.drift, groups), _grouped(problem.values, groups)
    known = seen[..., None]
    if problem.lengths is not None:
        live = xp.arange(steps)[:, None, None] < problem.lengths.reshape(1, groups, -1)
        known = known & live[:, :, None]

    # All that does not need the previous mean is done for every step at once.
    loading = times(found.whitener, times(h, a))
    closed = a - times(found.gain, loading)
    surprise = times(found.whitener, xp.where(known, values, 0) - times(h, drift))
    pushes = drift + times(found.gain, surprise)
    means = linear_scan(_grouped(start.mean[:, None], groups)[0], pushes, closed)
    innovations = surprise - times(loading, means[:-1])
    log_probs = found.log_scale[..., None] - (innovations * innovations).sum(-2) / 2
    if problem.lengths is not None:
        innovations, log_probs = xp.where(live[:, :, None], innovations, 0), xp.where(live, log_probs, 0)
    result = StateMoments(
        means[1:], found.cov, log_probs, found.log_scale, rotations.root[rotations.rows[-1]]
    )
    if task not in _FILTERS:
        shifts = _shifts(rotations, constant(innovations))
        shifts = _with_derivative_of(_plain_shifts, shifts, found.cov, closed, loading, innovations)
        result = result._replace(mean=result.mean + shifts)
    if task in ("smooth", "pairs"):
        left = _steps_left(problem)
        _, cov, pairs = _smoothed_covs(rotations, left > 1, task == "pairs")
        cov = _with_derivative_of(_plain_covs, cov, found.cov, closed, loading, left > 0)
        result = result._replace(cov=cov, pairs=pairs)
    return _Run(result, found, rotations, means, innovations, known)


def _steps_left(problem: StateSpace) -> Array:
    """(steps, groups), or (steps, rows) if the rows of a single group end apart. Each step counts itself."""
    groups, steps = problem.kinds.shape
    ends = np.array([steps]) if problem.lengths is None else problem.lengths
    ends = ends[:: len(ends) // groups] if len(ends) > groups > 1 else ends
    return ends[None] - namespace(*jax.tree.leaves(problem)).arange(steps)[:, None]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def differentiable_moments(problem: StateSpace, task: str) -> StateMoments:
    """`moments` under a trace, with first derivatives that go through the square roots."""
    return _mapped_alike(moments(problem, task), problem, task)


def _moving_fields(task: str) -> tuple[str, ...]:
    return ("log_probs",) if task == "likelihood" else StateMoments._fields[:4]


def _mapped_alike(found: StateMoments, problem: StateSpace, task: str) -> StateMoments:
    """Rows of a `vmap` may share a covariance, but its tangent comes from one solve with those of their means."""
    nothing = zeros_mapped_as(np.zeros((), found.log_probs.dtype), problem)
    return found._replace(**{field: getattr(found, field) + nothing for field in _moving_fields(task)})


@differentiable_moments.defjvp
def _(task: str, primals: tuple[StateSpace], moves: tuple[StateSpace]) -> tuple[StateMoments, StateMoments]:
    (problem,), fields = primals, _moving_fields(task)
    run = _run(problem, task, with_noise=True)
    fixed = jax.tree.map(constant, (problem, run))

    def plain(move: Any) -> Any:
        def wanted(own: StateSpace) -> Any:
            own = in_one_precision(own)
            if (factor := own.system.transition_factor) is not None:
                own = own._replace(system=own.system._replace(transition_cov=product(factor.mT, factor)))
            found = _compiled_moments(own, task)
            return {field: getattr(found, field) for field in fields}

        # The covariance equations multiply roundings by the widest variance.
        return jax.linearize(lambda own: in_float64(wanted, _with_numbers(problem, own)), _numbers(problem))[
            1
        ](move)

    def careful(move: Any) -> Any:
        found = _tangents(*fixed, _with_numbers(problem, move), task)
        return {field: getattr(found, field) for field in fields}

    zeros = jax.tree.map(jnp.zeros_like, run.moments)
    like = {field: getattr(zeros, field) for field in fields}
    moved = zeros._replace(**_linear_standing_for(plain, careful, _numbers(moves[0]), like))
    return _mapped_alike(run.moments, problem, task), moved


_compiled_moments = jax.jit(moments, static_argnums=1)


def _numbers(problem: StateSpace) -> tuple[Any, ...]:
    """All that carries derivatives."""
    system = problem.system
    return system[:4], system.transition_factor, problem.drift, problem.values, problem.start[:2]


def _with_numbers(problem: StateSpace, numbers: Any) -> StateSpace:
    (a, q, h, r), factor, drift, values, (mean, cov) = numbers
    system = System(a, q, h, r, *problem.system[4:6], factor)
    start = GaussianState(mean, cov, problem.start.root)
    return problem._replace(system=system, drift=drift, values=values, start=start)


@partial(jax.jit, static_argnums=3)
def _tangents(problem: StateSpace, run: _Run, move: StateSpace, task: str) -> StateMoments:
    system, kinds, turns = problem.system, problem.kinds.T, run.rotations
    groups, roots = kinds.shape[1], turns.root[turns.rows]
    a, first = system.transition[kinds], jnp.broadcast_to(problem.start.root, roots.shape[1:])
    filtered = derivatives.Filtered(
        a,
        system.emission[kinds],
        run.gains.whitener,
        run.gains.gain,
        turns.innovation[turns.rows].mT,
        turns.state[turns.rows].mT,
        jnp.concatenate([first[None], roots]),
        run.means,
        times(a, run.means[:-1]) + _grouped(problem.drift, groups),
        run.innovations,
    )
    da, dq, dh, dr = move.system[:4]
    dq, dr = both_ways(dq / 2), both_ways(dr / 2)
    if (factor := move.system.transition_factor) is None:
        noise = derivatives.split(system.transition_root, dq)
    else:
        dq, noise = both_ways(times(factor.mT, system.transition_root)), (factor.mT, jnp.zeros_like(dq))
    moves = derivatives.StepTangents(
        da[kinds],
        dq[kinds],
        dh[kinds],
        dr[kinds],
        noise[0][kinds],
        noise[1][kinds],
        _grouped(move.drift, groups),
        jnp.where(run.known, _grouped(move.values, groups), 0),
        _grouped(move.start.mean[:, None], groups)[0],
        move.start.cov,
    )
    found = derivatives.of_filter(filtered, moves)
    mean, cov = found.mean, both_ways(times(found.spread, roots)) + found.rest
    log_probs, left = found.log_scale[..., None] + found.exponent, _steps_left(problem)
    if problem.lengths is not None:
        log_probs = jnp.where(left.reshape(len(left), groups, -1) > 0, log_probs, 0)
    if task not in _FILTERS:

        def apart(vectors: Array) -> Array:
            """Rows that end apart have smoothed covariances of their own, and so are groups."""
            return vectors.swapaxes(1, 3) if left.shape[1] > groups else vectors

        mean, smoothed = derivatives.of_smoother(
            filtered._replace(means=apart(run.means), innovations=apart(run.innovations)),
            moves._replace(drift=apart(moves.drift), values=apart(moves.values)),
            found._replace(mean=apart(mean)),
            _smoothed_covs(turns, left > 1, False)[0],
            left > 0,
        )
        mean, cov = apart(mean), cov if task == "means" else smoothed
    return StateMoments(mean, cov, log_probs, found.log_scale, None)


def _shifts(turns: Rotations, innovations: Array) -> Array:
    """What Rauch-Tung-Striebel smoothing adds to the means, found for the whitened state and mapped back."""
    n = turns.root.shape[-1]
    pushes = times(turns.innovation[turns.rows, ..., :n].mT, innovations)
    return times(turns.root[turns.rows].mT, backward_scan(pushes, turns.state[turns.rows, ..., :n].mT)[1:])


def _smoothed_covs(turns: Rotations, ahead: Array, pairs: bool) -> tuple[Array, Array, Array]:
    """Roots of the covariances of the whitened state, the covariances, and perhaps the roots for pairs.

    `ahead`, (steps, rows or 1), says that a step follows.
    """
    xp, rows = namespace(turns.root), turns.rows
    later, eye = xp.append(rows[1:], rows[-1]), identity_like(turns.root[0])
    shape = max(ahead.shape[1], turns.root.shape[1]), *eye.shape[1:]
    ahead, states = xp.asarray(ahead), turns.state[..., : shape[-1]]

    def step(root: Array, back: Any) -> tuple[Array, ...]:
        t = len(rows) - 1 - back
        carried, rest = times(root, states[later[t]]), xp.broadcast_to(turns.rest[later[t]], shape)
        stacked, filtered = xp.concatenate([carried, rest], -2), turns.root[rows[t]]
        new = xp.where(ahead[t][:, None, None], triangular(stacked), eye)
        if not pairs:
            return new, filtered
        following = xp.pad(product(root, turns.root[later[t]]), [(0, 0), (0, shape[-1]), (0, 0)])
        return new, filtered, xp.concatenate([product(stacked, filtered), following], -1)

    def finish(root: Array, filtered: Array, *joint: Array) -> tuple[Array, ...]:
        own = times(root, filtered)
        return root, times(own.mT, own), *joint

    repeats = repeated(rows[::-1], later[::-1], ahead[::-1])
    (roots, covs, *joint), places = steady_state_scan(step, finish, xp.broadcast_to(eye, shape), repeats)
    return roots[places[::-1]], covs[places[::-1]], joint[0][places[::-1]] if pairs else None


# The recurrences of Bryson and Frazier keep fewer digits than the two above, but are differentiable.
def _plain_shifts(cov: Array, closed: Array, loading: Array, innovations: Array) -> Array:
    return product(cov, backward_scan(product(loading.mT, innovations), closed.mT)[1:])


def _plain_covs(cov: Array, closed: Array, loading: Array, live: Array) -> Array:
    added = product(loading.mT, loading) * live[..., None, None]
    return cov - congruent(cov, backward_scan(added, closed.mT, closed)[1:])


def _with_derivative_of(function: Callable[..., Array], value: Array, *arguments: Array) -> Array:
    """A value that `function(*arguments)` would give too, with that function's derivatives."""
    return (
        value
        if namespace(value) is np
        else keeping_rules(partial(_standing_for, function), value, *arguments)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standing_for(function: Callable[..., Array], value: Array, *arguments: Array) -> Array:
    return value


@_standing_for.defjvp
def _(function: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _with_derivative_of(function, *primals), jax.jvp(function, primals[1:], tangents[1:])[1]


def _linear_standing_for(
    plain: Callable[[Any], Any], careful: Callable[[Any], Any], x: Any, zero: Any
) -> Any:
    """`careful(x)`, with the derivatives of `plain`, which is the same linear map. `zero` is shaped as the result.

    A custom JVP would be lost in transposition. So (x, y) is posed as the solution of y - plain(x) = 0.
    """

    # The solver transposes only if all its inputs are tangents, which zeros are once they are joined to some.
    flat, paired = ravel_pytree((x, zero))

    def sheared(linear: Callable[[Any], Any], sign: int, flat: Array) -> Array:
        x, y = paired(flat)
        return ravel_pytree((x, jax.tree.map(lambda a, b: a + sign * b, y, linear(x))))[0]

    solved = partial(sheared, careful, 1)
    found = jax.lax.custom_linear_solve(
        partial(sheared, plain, -1),
        flat,
        lambda _, flat: solved(flat),
        lambda _, flat: jax.linear_transpose(solved, flat)(flat)[0],
    )
    return paired(found)[1]


def _grouped(array: Array, groups: int) -> Array:
    """(rows or 1, steps, size) as (steps, groups or 1, size, rows of a group or 1)."""
    return array.reshape(min(groups, len(array)), -1, *array.shape[1:]).transpose(2, 0, 3, 1)
