"""Derivatives of entropies by a zero that would make an impossible state possible.

If the zero becomes e, and that state's probability r e, an entropy gains -r e ln e - r e ln r. The first term is
infinitely steep, so the derivative is NaN. In a signed sum it may cancel, and then the second is the slope.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.sealed import replaced
from pgmjax.contraction.semiring import nan_if_moved, nan_marker_of
from pgmjax.core.arrays import Array, constant, is_traced, namespace
from pgmjax.core.matrices import with_rank
from pgmjax.core.options import current_options, using
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.impossible import without_row_warnings


class Margin(NamedTuple):
    """One term of a measure: `sign` times the mean of -ln q under the first model's posterior.

    q is the posterior of the model with this number, once some axes are `summed` out, counted from the end.
    """

    sign: int
    model: int = 0
    summed: tuple[int, ...] = ()


class Posteriors(NamedTuple):
    """The first model's table, after any axes of rows; and on a first axis, where each model's is `impossible`."""

    values: Array
    impossible: Array

    @classmethod
    def of(cls, *tables: Factor) -> "Posteriors":
        """From each model's table."""
        xp = namespace(*[each.values for each in tables])
        return cls(tables[0].values, xp.stack([constant(each.log_values) == -np.inf for each in tables]))


class _Slopes(NamedTuple):
    """Which of the `_joined` numbers make a state possible, which of those are steep, and what the rest add."""

    opening: Array
    steep: Array
    added: Array = 0


@final
class Source:
    """What a measure is found from: `read(*arguments)`. Unless they `may_be_zero`, it has no derivative by a zero."""

    def __init__(self, read: Callable[..., tuple[Any, ...]], *arguments: Any, may_be_zero: bool) -> None:
        self.read, self.arguments, self.may_be_zero = read, arguments, may_be_zero

    def inputs(self) -> tuple[Any, ...]:
        """What `read` gives."""
        return self.read(*self.arguments)

    def steep(self, measure: Array, mass: Callable[..., Array]) -> Array:
        """The measure, whose derivative is NaN by each traced 0 or 1 that moves `mass(*inputs)`.

        That is the posterior of the impossible states whose infinite slopes do not cancel.
        """
        return self._with_rule(measure, mass, _by_mass, ())

    def of_tables(
        self,
        measure: Array,
        tables: list[Posteriors],
        again: Callable[..., list[list[Array]]],
        margins: Sequence[Margin],
    ) -> Array:
        """The same for the sum of some `margins` of each of some tables, with every slope that is finite.

        `again(*inputs)` gives each model's values for each table. In the measure, ln 0 must stand at 0.
        """
        # Two passes that seldom run then compile as quickly as one.
        with using(current_options()._replace(careful=len(margins) > 1)):
            return self._with_rule(measure, again, partial(_by_rates, margins, np.ndim(measure)), (tables,))

    def _with_rule(
        self, measure: Array, function: Callable[..., Array], rule: Callable[..., _Slopes], more: Any
    ) -> Array:
        if not self.may_be_zero:
            return measure
        leaves, tree = jax.tree.flatten(self.arguments)
        flags = [is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves]
        if not (moving := list(compress(leaves, flags))):
            return measure

        def of_numbers(own: list[Array]) -> Array:
            return function(*self.read(*jax.tree.unflatten(tree, replaced(leaves, flags, own))))

        # As a program it closes over no tracer, and so need not be differentiated until the measure is.
        with without_row_warnings():
            program, shapes = jax.make_jaxpr(of_numbers, return_shape=True)(moving)
        structure = jax.tree.structure(shapes)

        def run(others: list[Array], own: list[Array]) -> Any:
            return jax.tree.unflatten(structure, jax.core.eval_jaxpr(program.jaxpr, others, *own))

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (measure, own, others, more), (moved, moves, _, more_moved) = primals, tangents
            opening, steep, added = rule(run, others, own, *more, *more_moved)
            spoilt = nan_if_moved(
                jnp.broadcast_to(_along(steep, _joined(moves)), measure.shape).astype(moved.dtype)
            )
            # These factors of 1 make higher derivatives by such zeros NaN too.
            change = (flat := _joined(own)) - constant(flat)
            by_zeros = nan_marker_of([_along(opening, change)])
            by_others = _along(jnp.isfinite(flat), change) + jnp.nan_to_num(measure - constant(measure))
            moved = (moved + added) * (1 if by_zeros is None else 1 + by_zeros) + spoilt * (1 + by_others)
            return marked(*primals), moved.astype(measure.dtype)

        (marked := jax.custom_jvp(lambda measure, *_: measure)).defjvp(jvp)
        return marked(measure, moving, list(program.consts), more)


def _joined(arrays: list[Array]) -> Array:
    """End to end, since work on each would be compiled for each. JAX joins none that are sharded differently."""
    whole = [jax.sharding.reshard(a, jax.P()) if any(jax.typeof(a).sharding.spec) else a for a in arrays]
    return jnp.concatenate(list(map(jnp.ravel, whole)))


def _uneven(like: Array) -> Array:
    """Numbers between 1 and 3, of which no sum or difference cancels but by chance."""
    return 2 + jnp.sin(jnp.arange(like.size, dtype=like.dtype).reshape(like.shape))


def _along(flags: Array, numbers: Array) -> Array:
    """A number that is zero if the flagged ones all are."""
    return jnp.where(flags, _uneven(numbers) * numbers, 0).sum()


def _by_mass(mass: Callable[..., Array], others: list[Array], own: list[Array]) -> _Slopes:
    others, own = jax.tree.map(constant, (others, own))
    edges = ((flat := _joined(own)) == 0) | (flat == 1)
    steep = unless_any(edges, edges, lambda: edges & (_joined(jax.grad(mass, 1)(others, own)) != 0))
    return _Slopes(steep, steep)


def _by_rates(
    margins: Sequence[Margin],
    rank: int,
    again: Callable[..., list[list[Array]]],
    others: list[Array],
    own: list[Array],
    tables: list[Posteriors],
    moved: list[Posteriors],
) -> _Slopes:
    """The rates r are found once, for all zeros at once. A zero has that slope if its own are in their proportions.

    `rank` is the number of axes of rows.
    """

    def mass(*numbers: list[Array]) -> Array:
        pairs = zip(tables, again(*numbers))
        return sum(jnp.where(table.impossible[margins[0].model], new[0], 0).sum() for table, new in pairs)

    if len(margins) == 1:
        return _by_mass(mass, others, own)

    def stacked(*numbers: list[Array]) -> list[Array]:
        return list(map(jnp.stack, again(*numbers)))

    fixed = jax.tree.map(constant, (others, own))
    flat, apart = jax.vjp(_joined, fixed[1])
    edges, impossible = (flat == 0) | (flat == 1), [table.impossible for table in tables]

    def slopes() -> tuple[Array, Array, list[Array]]:
        inward = apart(jnp.where(edges, (1 - 2 * flat) * _uneven(flat), 0))
        rates = jax.jvp(partial(stacked, others), (own,), inward)[1]
        logs, probes = map(list, zip(*map(partial(_probes, margins, rank), rates, impossible)))
        pull = jax.vjp(partial(stacked, fixed[0]), fixed[1])[1]
        opened, infinite, *bent = abs(jax.vmap(lambda each: _joined(*pull(each)))(probes))
        has_slope = (infinite == 0) & (jnp.maximum(*bent) <= np.finfo(bent[0].dtype).eps ** 0.6 * opened)
        return edges & (opened != 0), edges & (opened != 0) & ~has_slope, logs

    nothing = edges & False, edges & False, [jnp.zeros_like(table.values) for table in tables]
    any_closed = jnp.stack([flags[0].any() for flags in impossible]).any()
    opening, steep, logs = unless_any(edges.any() & any_closed, nothing, slopes)
    added = [(each * table.values).sum(tuple(range(rank, each.ndim))) for each, table in zip(logs, moved)]
    return _Slopes(opening, steep, -sum(added))


def _probes(margins: Sequence[Margin], rank: int, rates: Array, impossible: Array) -> tuple[Array, Array]:
    """The signed sum of ln r; and four weightings of each model's entries, whose derivatives say what a zero does.

    They are not 0 if it makes a state possible, if it is infinitely steep, and (two) if it is out of proportion.
    """
    rates, shape = jnp.where(impossible, rates, 0), rates.shape[1 + rank :]
    noise = np.random.default_rng(0).uniform(-1, 1, (2, *[1] * rank, *shape)).astype(rates.dtype)
    logs = infinities = nothing = jnp.zeros_like(rates[0])
    bends = [jnp.stack([nothing] * 2)] * len(rates)
    for sign, model, summed in margins:
        closed, total = impossible[model].all(summed, keepdims=True), rates[model].sum(summed, keepdims=True)
        total = jnp.where(closed & (total > 0), total, 1)
        logs, infinities = logs + sign * jnp.log(total), infinities + sign * closed
        # A zero that changed the proportions of the rates would change these means of random numbers.
        bends[model] += (
            sign * closed[None] * (noise * constant(rates[0] / total)[None]).sum(summed, keepdims=True)
        )
    first = jnp.stack([impossible[0], impossible[0] & (infinities != 0)])
    probes = jnp.stack([jnp.concatenate([first & (at == 0), own]) for at, own in enumerate(bends)], 1)
    return logs, probes * with_rank(
        _uneven(logs.sum(tuple(range(rank, logs.ndim)), keepdims=True)), probes.ndim
    )
