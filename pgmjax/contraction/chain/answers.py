"""What can be asked of a chain, each in one semiring. `sweep` chooses that, and is the way in."""

from collections.abc import Callable
from functools import partial
from math import log
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.chain.chunks import Chunks
from pgmjax.contraction.chain.forward_backward import (
    Backward,
    Banded,
    ChainShape,
    ChainTables,
    ForwardBackward,
    Way,
    not_padding,
)
from pgmjax.contraction.chain.slice import FIRST_TERM, Known, Slice, Tensor, Terms, combine
from pgmjax.contraction.chain.split_logs import SplitLogs, prediction_of, weights_of
from pgmjax.contraction.exact import depth_limit, doubted
from pgmjax.contraction.network import ROWS, Indices, volume
from pgmjax.contraction.recurrence import loop, unless_any
from pgmjax.contraction.semiring import (
    REDOING,
    Logs,
    Values,
    gain_of,
    is_faint,
    nan_marker_of,
    saturated,
    with_nan_marker,
)
from pgmjax.contraction.wide import with_wide_derivatives
from pgmjax.core.arrays import Array, constant, finite, namespace
from pgmjax.core.matrices import add_at, take

# Slices are worked on together until their tensors have about this many entries.
_TILE = 2**18
# In logarithms, derivatives by zeros are summed in this unit. One that overflows even so does not fit once averaged.
_UNIT = 2.0**40


class Ask(NamedTuple):
    """What is wanted besides ln of each sequence's total.

    total: nothing more.
    beliefs: the (steps, sequences, states) posteriors of the interface, and after filtering, the last as `SplitLogs`.
    marginals: (steps, sequences, states) posteriors of sets of indices, each within the scope of some term:
        those of `first` at the first step, and those of `step` at the others.
    counts: the expected number of times that each entry is read, summed over steps and sequences, for the
        first slice's tables, the later slices' and the weights; and then the beliefs.
    tangent: the derivative of each sequence's logarithm along some tangents of those tables.
    messages: the forward and the backward message that reach each step, each up to a scale.

    Beliefs and marginals may be asked for `in_logs`, which takes longer but never underflows. Messages must be.
    `by_zeros` has the places of any traced tables of values among the `numbers`: derivatives by their zeros count.
    """

    kind: Literal["total", "beliefs", "marginals", "counts", "tangent", "messages"]
    smooth: bool = True
    first: tuple[Indices, ...] = ()
    step: tuple[Indices, ...] = ()
    in_logs: bool = False
    by_zeros: tuple[int, ...] = ()

    def is_update(self, chain: ChainTables) -> bool:
        """Whether it filters one step. In logarithms, that keeps its masks apart and needs no exact sums."""
        return self.kind == "beliefs" and not self.smooth and len(chain.times.seen) == 1


def answer(
    chain: ChainTables, tangents: Any, how: tuple[ChainShape, Ask, Way]
) -> tuple[Array, tuple[Array, Any]]:
    """Whether this way was sound, ln of each total, and what was asked for.

    For counts, the `tangents` are None or how many times each sequence counts, which is at most 1.
    """
    shape, ask, way = how
    if way.semiring.in_logs and ask.is_update(chain):
        return np.True_, _updated(chain, how)
    given, (chain, offset) = chain, chain.centred(shape)
    # Smoothing in logarithms sums only once, after its scans, which spares them exponentials and roundings.
    by_greatest = way.semiring.in_logs and not way.exact and ask.kind == "beliefs" and ask.smooth
    passes = ForwardBackward(shape, chain, way, by_greatest)
    reported = passes.logs if ask.in_logs else passes.values
    banded, opening = way.banded and passes.xp is np, passes.opening(chain.times.seen.shape[1])
    chunks = Banded(passes, chain.times) if banded else Chunks(passes, chain.times, way.chunk)
    start, local = shape.first.outgoing(opening), ask.kind not in ("total", "beliefs")
    back = local or (ask.kind == "beliefs" and ask.smooth)
    filters = ask.kind in ("marginals", "counts") or (ask.kind == "beliefs" and not back)
    ahead = chunks.forward(start, predicted=back, filtered=filters, final=not back)
    xp, linked = passes.xp, chain.times.linked
    logs = passes.logs(ahead.scales)
    log_total = offset + logs[0] + xp.where(linked[:-1], logs[1:], 0).sum(0)
    # Values are not sound if every path crosses a mask.
    masked: Array = chain.crosses_masks(shape, logs) if way.semiring.in_logs else np.False_
    log_total = doubted(log_total, masked | (shape.may_be_masked and offset == -np.inf))

    def backward(*wanted: str, **settings: Any) -> tuple[Array, Backward]:
        sound, behind = chunks.backward(ahead.predicted, *wanted, **settings)
        if masked.ndim:
            # Their messages could overflow, and the NaN would reach a gradient though they are not used.
            behind = jax.tree.map(lambda each: xp.where(masked[None, :, None], -np.inf, each), behind)
        return sound, behind

    if ask.kind == "total":
        return ahead.sound, (log_total, None)
    if not back:
        # The last prediction has all its digits, where the belief after it may have underflowed.
        last = weights_of(shape, given)[0]
        rest = passes.logs(ahead.end) + last.rest - finite(logs[-1])[:, None]
        if way.semiring.in_logs:
            rest = with_nan_marker(rest, chain.nan_marker, _far_behind(ahead.end))
        return ahead.sound, (log_total, (reported(ahead.filtered), last._replace(rest=rest)))
    if ask.kind == "messages":
        sound, behind = backward("beta")
        return sound, (log_total, (chunks.unfolded(ahead.predicted), behind.beta))
    if ask.kind == "tangent":
        # Storing arrays is most of the cost, so all else is made from two where it is read.
        sound, behind = backward("beta", scales=ahead.scales)
        predicted, weights = chunks.unfolded(ahead.predicted), chain.by_step(shape, passes.weights)
        times = way.semiring.times
        filtered = passes.over(times(predicted, weights), ahead.scales[..., None])
        slices = Slices(passes, chain, opening, filtered, passes.bounded(times(behind.beta, weights)))
        return ahead.sound & sound, (log_total, slices.tangent(tangents, times(predicted, behind.beta)))
    wanted = {"beliefs": ["smoothed"], "counts": ["weighted_beta", "smoothed"]}
    sound, behind = backward(*wanted.get(ask.kind, ["weighted_beta"]), smooth=ask.smooth)
    sound, smoothed = ahead.sound & sound, behind.smoothed
    if by_greatest:
        totals = Logs.total(smoothed, 2)
        smoothed = passes.over(smoothed, totals[..., None])
        log_total = log_total + xp.where(not_padding(linked) & ~linked, finite(totals), 0).sum(0)
    if ask.kind == "beliefs":
        return sound, (log_total, (reported(smoothed), None))
    slices = Slices(passes, chain, opening, ahead.filtered, behind.weighted_beta)
    if ask.kind == "marginals":
        return sound, (log_total, slices.marginals(ask, reported))
    beliefs = counted = passes.values(smoothed)
    if tangents is not None:
        shares = tangents[None, :, None]
        own = Values.log(shares) if way.semiring.in_logs else shares
        slices.weighted_beta, counted = way.semiring.times(behind.weighted_beta, own), beliefs * shares
    return sound, (log_total, (*slices.counts(counted), beliefs))


def _far_behind(logs: Array) -> Array:
    """The predictions in which a zero could add more to a state than the tangent of its logarithm can hold."""
    return ((logs > -np.inf) & is_faint(logs)).any(1, keepdims=True)


def _updated(chain: ChainTables, how: tuple[ChainShape, Ask, Way]) -> tuple[Array, Any]:
    """One step of filtering, on `SplitLogs`."""
    shape, ask, _ = how
    (weights, top), before = weights_of(shape, chain), prediction_of(shape, chain)
    total = (joint := before.plus(weights)).total((1,))
    last = joint.plus(total.map(lambda part: -finite(part)))
    last, scale = last.settled().where_deep(logs := last.rounded()), total.rounded()
    xp, limit = namespace(logs), depth_limit(logs.dtype)
    found = (
        total.plus(SplitLogs.of(top)).rounded()[:, 0],
        ((logs if ask.in_logs else xp.exp(logs))[None], last),
    )
    if not ask.by_zeros:
        return found
    # Scaled numbers have the derivatives by zeros, but would round the masks.
    wide_total, (wide, wide_last) = _moving(how, chain, jax.tree.map(constant, found))
    forced = (scale < -limit) & (scale > -np.inf)

    def chosen(flags: Array, own: Array, other: Array) -> Array:
        return xp.where(flags, with_nan_marker(own, chain.nan_marker, flags), other)

    beliefs = chosen((forced | (ask.in_logs & (logs < -limit) & (logs > -np.inf)))[None], found[1][0], wide)
    rest = chosen(forced | _far_behind(before.rounded()), last.rest, wide_last.rest)
    return chosen(forced[:, 0], found[0], wide_total), (beliefs, last._replace(rest=rest))


class Slices:
    """With the messages on both sides of each slice known, slices are independent, so steps can be rows."""

    def __init__(
        self,
        passes: ForwardBackward,
        chain: ChainTables,
        opening: Known,
        filtered: Array,
        weighted_beta: Array,
    ) -> None:
        self.passes, self.chain, self.opening = passes, chain, opening
        self.filtered, self.weighted_beta = filtered, weighted_beta
        self.xp, self.semiring, (self.first, self.step) = passes.xp, passes.semiring, passes.shape[:2]

    def marginals(self, ask: Ask, reported: Callable[[Array], Array]) -> tuple[list[Array], list[Array]]:
        """At the first step, and at the others."""

        def posteriors(
            network: Slice, known: Known, weighted_beta: Array, asked: tuple[Indices, ...]
        ) -> list[Array]:
            holders, sizes, found = [_holder(network, indices) for indices in asked], network.sizes, []
            for tensor, indices, adjoint in zip(
                holders, asked, network.adjoints(known, weighted_beta, holders, self.semiring)
            ):
                others = Tensor(adjoint, (ROWS, *network.indices[tensor]))
                joint = combine(others, known[tensor], (*indices, ROWS), sizes, self.semiring)
                found.append(reported(network.by_rows(joint, indices)))
            return found

        def later(_: None, belief: Array, weighted_beta: Array, picks: Any) -> Any:
            return None, posteriors(self.step, self.passes.at(picks, belief), weighted_beta, ask.step)

        first = posteriors(self.first, self.opening, self.weighted_beta[0], ask.first)
        return [each[None] for each in first], self._tiled(later, None)[1]

    def counts(self, smoothed: Array) -> tuple[Any, Any, Array]:
        """For the first slice's tables, the later slices' and the weights."""
        xp, (seen, linked, _) = self.xp, self.chain.times

        def added(network: Slice, totals: Any, known: Known, weighted_beta: Array, picks: Any) -> Any:
            terms, found = range(FIRST_TERM, FIRST_TERM + len(totals)), []
            adjoints = network.adjoints(known, weighted_beta, terms, self.semiring, by_row=False)
            for term, so_far, adjoint, rows in zip(terms, totals, adjoints, picks):
                own = network.by_rows(known[term], network.indices[term])
                counts = self.passes.values(self.semiring.times(adjoint, own))
                found.append(so_far + counts if rows is None else add_at(so_far, rows, counts))
            return tuple(found)

        def later(totals: Any, belief: Array, weighted_beta: Array, picks: Any) -> Any:
            return added(self.step, totals, self.passes.at(picks, belief), weighted_beta, picks), None

        def zeros(*tables: Array) -> tuple[Array, ...]:
            return tuple([xp.zeros(table.shape, table.dtype) for table in tables])

        chain = self.chain
        first = added(
            self.first, zeros(*chain.first.tables), self.opening, self.weighted_beta[0], chain.first.picks
        )
        apart = add_at(zeros(chain.weights)[0], seen, xp.where(not_padding(linked)[..., None], smoothed, 0))
        return first, self._tiled(later, zeros(*chain.tables))[0], apart

    def tangent(self, tangents: Any, by_weight: Array) -> Array:
        """How each sequence's logarithm moves with those three. `by_weight` is a posterior over its weight."""
        passes, chain, xp = self.passes, self.chain, self.xp
        if in_logs := self.semiring.in_logs:
            flags = self.first.is_log, self.step.is_log, passes.shape.weights_are_logs
            tangents = jax.tree.map(_in_unit, tangents, chain.numbers, flags)

        def along(network: Slice, terms: Terms, moves: Any, belief: Array, weighted_beta: Array) -> Array:
            def tensors(tables: tuple[Array, ...]) -> Known:
                now = Terms(passes.held(tables, network), terms.picks)
                constants = network.constants(now, passes.dtype, self.semiring)
                return network.tensors(constants, now, belief, self.semiring)

            if not in_logs:
                moved = jax.jvp(lambda tables: network.outgoing(tensors(tables)), (terms.tables,), (moves,))
                return (moved[1] * weighted_beta).sum(1)
            # Logarithms have no derivative at a zero, but its adjoint is still there to be read.
            known, numbers = tensors(terms.tables), range(FIRST_TERM, FIRST_TERM + len(moves))
            parts = zip(network.adjoints(known, weighted_beta, numbers, Logs), *terms, moves, network.is_log)
            return sum([self._read(*part) for part in parts], xp.zeros_like(weighted_beta[:, 0]))

        @jax.checkpoint
        def later(_: None, belief: Array, weighted_beta: Array, picks: Any) -> Any:
            return None, along(self.step, Terms(chain.tables, picks), tangents[1], belief, weighted_beta)

        now = Terms(chain.first.tables, jax.tree.map(lambda picks: picks[0], chain.first.picks))
        nothing = xp.full_like(self.weighted_beta[0, :, :1], self.semiring.one)
        if passes.shape.weights_are_logs:
            smoothed = passes.values(
                self.semiring.times(by_weight, chain.by_step(passes.shape, passes.weights))
            )
            weights = (smoothed * chain.by_step(passes.shape, tangents[2])).sum(-1)
        else:
            weights = self._read(by_weight, chain.weights, chain.times.seen, tangents[2], False)
        first = along(self.first, now, tangents[0], nothing, self.weighted_beta[0]) + weights[0]
        rest = self._tiled(later, None)[1].sum(0) + xp.where(chain.times.linked[:-1], weights[1:], 0).sum(0)
        return saturated(first + rest) if in_logs else first + rest

    def _read(self, adjoint: Array, table: Array, picks: Array | None, move: Array, is_log: bool) -> Array:
        """How each row's logarithm moves with a table."""
        xp = self.xp
        table, move = (table, move) if picks is None else (take(table, picks), take(move, picks))
        if not self.semiring.in_logs:
            return ((adjoint * xp.exp(table) if is_log else adjoint) * move).sum(-1)
        logs = adjoint + table if is_log else adjoint - xp.where(table == 0, log(_UNIT), 0)
        return (xp.where(table == 0, gain_of(logs), xp.exp(xp.where(table == 0, 0, logs))) * move).sum(-1)

    def _tiled(self, work: Callable[..., Any], carry: Any) -> tuple[Any, Any]:
        """`work(carry, belief, weighted_beta, picks)` on the slice after each step, a tile of them at a time."""
        xp, (_, linked, picks) = self.xp, self.chain.times
        steps, rows = len(linked) - 1, linked.shape[1]
        entries = self.step.row_entries(picks) + self.step.work * (not self.passes.guarded)
        # A slice that is no larger than its messages gains nothing from tiles.
        tiles = -(-steps * rows * entries // _TILE) if entries > 2 * self.passes.shape.states else 1
        tiles = max(1, min(steps, tiles))
        each = max(1, -(-steps // tiles))

        def cut(array: Array, blank: float = 0) -> Array:
            tail = array.shape[2:]
            array = array[:steps] if array.shape[1] == rows else array[:steps].repeat(rows, 1)
            if spare := tiles * each - steps:
                array = xp.concatenate([array, xp.full((spare, rows, *tail), blank, array.dtype)])
            return array.reshape(tiles, each * rows, *tail)

        zero = self.semiring.zero
        weighted_beta = cut(xp.where(linked[:-1, :, None], self.weighted_beta[1:], zero), zero)
        inputs = cut(self.filtered), weighted_beta, jax.tree.map(cut, picks)
        if tiles == 1:
            carry, found = work(carry, *jax.tree.map(lambda array: array[0], inputs))
        else:
            carry, found = loop(lambda carry, now: work(carry, *now), carry, inputs)
        return carry, jax.tree.map(lambda a: a.reshape(-1, rows, *a.shape[1 + (tiles > 1) :])[:steps], found)


def _in_unit(move: Array, table: Array, is_log: bool) -> Array:
    """A table's tangent, times the unit at its zeros."""
    return move if is_log else saturated(move) * jnp.where(table == 0, _UNIT, 1)


def _holder(network: Slice, asked: Indices) -> int:
    """The smallest tensor that has all these indices."""
    holders = [tensor for tensor, indices in network.indices.items() if tensor and {*asked} <= {*indices}]
    return min(holders, key=lambda tensor: volume(network.indices[tensor], network.sizes))


def loses_zeros(shape: ChainShape, chain: ChainTables, ask: Ask) -> Array:
    """Whether derivatives are being taken, and values would lose some by a zero though their results were sound."""
    tables = [jax.tree.leaves(chain.numbers)[at] for at in ask.by_zeros]
    wanted = ask.kind == "tangent" or _is_differentiated(tables) > 0

    def revives() -> Array:
        fixed = jax.tree.map(constant, chain).centred(shape)[0]
        passes = ForwardBackward(shape, fixed, Way(Values))
        return passes.revives(shape.first.outgoing(passes.opening(fixed.times.seen.shape[1])), fixed.times)

    return unless_any(wanted & jnp.stack([(table == 0).any() for table in tables]), np.False_, revives)


@jax.custom_jvp
def _is_differentiated(tables: list[Array]) -> Array:
    return jnp.zeros(())


@_is_differentiated.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jnp.ones(()), jnp.zeros(())


def with_zeros(chain: ChainTables, tangents: Any, how: tuple[ChainShape, Ask, Way]) -> tuple[Array, Any]:
    """What `answer` finds in logarithms, with derivatives that are right by entries of exactly zero too."""
    shape, ask, way = how
    if ask.is_update(chain):
        return _updated(chain, how)
    if REDOING.get() == "exactly":
        # Scaled numbers would round the masks. Only a total's first derivatives by zeros can be had without them.
        marker = nan_marker_of([jax.tree.leaves(chain.numbers)[at] for at in ask.by_zeros])
        return jax.tree.map(partial(with_nan_marker, marker=marker), answer(chain, tangents, how)[1])  # type: ignore[no-any-return]
    fixed = jax.tree.map(constant, chain._replace(nan_marker=None))
    found = answer(fixed._replace(nan_marker=chain.nan_marker), tangents, how)[1]
    if ask.kind == "tangent":
        # The total must not seem to depend on the tangents.
        total = _moving((shape, Ask("total"), way), chain, (found[0], None))[0]
        return total, _moving(how, chain, found, tangents)[1]
    return _moving(how, chain, found)  # type: ignore[no-any-return]


def _moving(how: tuple[ChainShape, Ask, Way], chain: ChainTables, found: Any, tangents: Any = None) -> Any:
    """What was found with the chain's numbers held fixed, with the derivatives by those."""
    fixed = jax.tree.map(constant, chain._replace(nan_marker=None))
    return with_wide_derivatives(found, partial(unguarded, how), chain.numbers, fixed, tangents)


def unguarded(how: tuple[ChainShape, Ask, Way], numbers: Any, chain: ChainTables, tangents: Any) -> Any:
    """The answer for a chain with these `numbers`, in values that may underflow, for `with_wide_derivatives`."""
    shape, ask, way = how[0]._replace(may_be_masked=False), *how[1:]
    return answer(
        chain.holding(numbers)._replace(addends=None),
        tangents,
        (shape, ask, Way(Values, way.chunk, exact=way.exact, wide=True)),
    )[1]
