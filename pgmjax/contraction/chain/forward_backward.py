"""The forward-backward algorithm, as scans. Beliefs are (steps, sequences, states of the interface).

On scaled values, a pass is exact to rounding only if it says that it is `sound`. Every possible state is kept from
falling below a floor, so underflow cannot hide: a prediction must stand so far above the floor that what was added
is lost in rounding, or be a zero that no underflow could have made.

That fails once a state is left far behind, as in a left-to-right model, though it may never matter again. So a
`tracked` pass carries the floors apart from the belief, as a bound on all that underflow has taken from it. That
costs a second product, and is sound unless the bound grows.
"""

from collections.abc import Callable
from copy import copy
from itertools import compress
from typing import Any, NamedTuple, final

import jax
import numpy as np
from scipy.linalg.blas import dtbsv

from pgmjax.contraction.chain.slice import BELIEF, Known, Slice, Terms, centred, sparse_transition
from pgmjax.contraction.exact import depth_limit, is_deep
from pgmjax.contraction.network import volume
from pgmjax.contraction.recurrence import loop, unless_any
from pgmjax.contraction.semiring import MaxPlus, Semiring, Values
from pgmjax.core.arrays import Array, constant, log, namespace
from pgmjax.core.matrices import take

# Compiled code checks up to this many predictions after its scan. More would have left the cache by then.
_CACHED = 2**18
# One in this many normalisers has its derivative, so that those of the beliefs do not drift.
_HELD = 512


class ChainShape(NamedTuple):
    """All that is static: the first slice, which has no `before`, the later ones, and the form of the weights."""

    first: Slice
    step: Slice
    weights_are_logs: bool
    # Whether a `tracked` pass is worth compiling.
    may_be_left_to_right: bool = True
    # Whether a total is `doubted` if every path crosses a mask. Whoever sets this has the results `mended`.
    may_be_masked: bool = False
    # Whether the weights have a row for each step and sequence, in that order.
    weights_in_order: bool = False

    @property
    def states(self) -> int:
        """How many joint states the interface has."""
        return volume(self.step.after, self.step.sizes)


class Times(NamedTuple):
    """What changes with time, as (steps, sequences) arrays.

    seen: the row of the weights that each step reads. In padding, that is the last.
    linked: whether another step follows.
    picks: those of the slice that leads to that step.
    """

    seen: Array
    linked: Array
    picks: tuple[Array | None, ...]


class ChainTables(NamedTuple):
    """The numbers. `weights` is (choices, states): evidence on the interface, whose last row is ones.

    It stands outside the slices so that its range, which may be any, does not enter their bound on underflow.
    The `nan_marker` is for the zeros that the tables were made from, and may fall on the last belief's logarithms.
    """

    first: Terms
    tables: tuple[Array, ...]
    weights: Array
    times: Times
    nan_marker: Array | None = None
    # For where sums are exact: what some of the `numbers`, by their places, are the rounded sums of.
    addends: dict[int, tuple[Array, ...]] | None = None

    @property
    def numbers(self) -> tuple[tuple[Array, ...], tuple[Array, ...], Array]:
        """The first slice's tables, the later slices' and the weights."""
        return self.first.tables, self.tables, self.weights

    def holding(self, numbers: Any) -> "ChainTables":
        """The chain with other such numbers."""
        first, later, weights = numbers
        return self._replace(first=self.first._replace(tables=first), tables=later, weights=weights)

    def centred(self, shape: ChainShape) -> tuple["ChainTables", Array]:
        """The chain with logarithmic weights of at most 0, and what that takes from each sequence's total."""
        if not shape.weights_are_logs:
            return self, 0.0
        weights, tops = centred(self.weights)
        return self._replace(weights=weights), take(tops, self.times.seen).sum(0)

    def by_step(self, shape: ChainShape, table: Array) -> Array:
        """What each step reads of a table that is laid out as the weights are. In padding it means nothing."""
        seen = self.times.seen
        # This spares a gather, and a scatter in reverse mode.
        return table[:-1].reshape(*seen.shape, -1) if shape.weights_in_order else take(table, seen)

    def logarithms(self, shape: ChainShape) -> list[Array]:
        """Those of the `numbers` that are logarithms."""
        flags = (*shape.first.is_log, *shape.step.is_log, shape.weights_are_logs)
        return list(compress(jax.tree.leaves(self.numbers), flags))

    def crosses_masks(self, shape: ChainShape, scales: Array) -> Array:
        """The sequences in which every path crosses one, from the logarithms of a forward pass's normalisers."""
        if not shape.may_be_masked:
            return np.False_
        return is_deep(scales, depth_limit(scales.dtype), self.logarithms(shape), (0,))


class Way(NamedTuple):
    """How to run forward-backward: a semiring, the length of any chunks, and the degree of a slice that is sparse.

    exact: the chunks' first messages are worked out, and not guessed.
    banded: NumPy solves for all steps at once, in place of any chunks.
    wide: the values will be run in a range that nothing leaves, by `with_wide_derivatives`, and need no guard.
    """

    semiring: Semiring
    chunk: int = 0
    degree: int = 0
    tracked: bool = False
    exact: bool = False
    banded: bool = False
    wide: bool = False


class Forward(NamedTuple):
    """The latest prediction, each step's normaliser, and whichever beliefs were asked for."""

    end: Array
    sound: Array
    scales: Array
    predicted: Array | None
    filtered: Array | None


class Backward(NamedTuple):
    """Each step's backward message `beta`, that times the step's weight, and the `smoothed` posterior."""

    weighted_beta: Array | None = None
    smoothed: Array | None = None
    beta: Array | None = None


@final
class ForwardBackward:
    """A chain's tables in one semiring, and the scans over them.

    Messages are scaled to a total of 1 or, `by_greatest`, to a greatest entry of 1.
    """

    def __init__(self, shape: ChainShape, chain: ChainTables, way: Way, by_greatest: bool = False) -> None:
        self.norm = MaxPlus.total if by_greatest else way.semiring.total
        self.way, semiring = way, way.semiring
        self.guarded = not (semiring.in_logs or way.wide)
        self.shape, self.semiring, self.dtype = shape, semiring, chain.weights.dtype
        self.xp = xp = namespace(*jax.tree.leaves(chain))
        self.first = Terms(self.held(chain.first.tables, shape.first), chain.first.picks)
        self.tables = self.held(chain.tables, shape.step)
        self.constants = shape.step.constants(Terms(self.tables, chain.times.picks), self.dtype, semiring)
        self.weights = self._converted(chain.weights, shape.weights_are_logs)
        self.possible = chain.weights > (-np.inf if shape.weights_are_logs else 0)
        if not self.guarded:
            return
        limits = np.finfo(self.dtype)
        tiny = float(limits.tiny)
        self.least_scale = tiny ** (1 / 3)
        # A prediction of zero is true if the floor times the least term of a slice does not underflow. Where that
        # would take too high a floor, as with scores of -1e4 for a mask, no zero is trusted.
        depth = xp.minimum(_depth(chain.first.tables, shape.first), _depth(chain.tables, shape.step))
        floor, margin = (
            xp.exp(xp.minimum(float(np.log(4 * tiny)) - depth, 0)),
            float(2 * shape.states / limits.eps),
        )
        self.trusts_zeros = floor * margin < float(limits.eps**0.5)
        self.floor = xp.maximum(floor * self.trusts_zeros, tiny / self.least_scale).astype(self.dtype)
        self.least = self.floor * margin
        self.ceiling = self.least_scale / tiny

    def reading(self, rows: Array) -> "ForwardBackward":
        """The same with these rows of the weights."""
        other = copy(self)
        other.weights = take(self.weights, rows)
        other.possible = take(self.possible, rows)
        return other

    def held(self, tables: tuple[Array, ...], network: Slice) -> tuple[Array, ...]:
        """A slice's tables as values or as logarithms, whichever this semiring takes."""
        return tuple([self._converted(table, is_log) for table, is_log in zip(tables, network.is_log)])

    def _converted(self, table: Array, is_log: bool) -> Array:
        if is_log == self.semiring.in_logs:
            return table
        return self.xp.exp(table) if is_log else Values.log(table)

    def values(self, array: Array) -> Array:
        """Numbers of this semiring as probabilities."""
        return self.xp.exp(array) if self.semiring.in_logs else array

    def logs(self, array: Array) -> Array:
        """The same as logarithms."""
        return array if self.semiring.in_logs else Values.log(array)

    def opening(self, rows: int) -> Known:
        """The tensors of the first slice."""
        network, (tables, picks) = self.shape.first, self.first
        now = Terms(tables, tuple([None if each is None else each[0] for each in picks]))
        nothing = np.full((rows, 1), self.semiring.one, self.dtype)
        return network.tensors(network.constants(now, self.dtype, self.semiring), now, nothing, self.semiring)

    def at(self, picks: tuple[Array | None, ...], belief: Array | None, outgoing: bool = True) -> Known:
        """The tensors of a later slice."""
        return self.shape.step.tensors(
            self.constants, Terms(self.tables, picks), belief, self.semiring, outgoing
        )

    def transition(self, backward: bool, rows: int) -> Callable[[Any, Array], Array]:
        """What takes a step's picks and a message to the message on the other side of its slice."""
        step, semiring = self.shape.step, self.semiring
        if self.way.degree:
            matrix = self.tables[0].reshape(self.shape.states, -1)
            move = sparse_transition(matrix.T if backward else matrix, self.way.degree, semiring)
            return lambda _, message: move(message)
        constants = self.constants if self.xp is np else step.oriented(self.constants, backward, rows)

        def through(picks: Any, message: Array) -> Array:
            known = step.tensors(
                constants, Terms(self.tables, picks), None if backward else message, semiring
            )
            return step.adjoints(known, message, [BELIEF], semiring)[0] if backward else step.outgoing(known)

        return through

    def is_clear(self, predicted: Array) -> Array:
        """Which entries of a prediction owe nothing to the floor."""
        if not self.guarded:
            return np.ones(predicted.shape, bool)
        return ((predicted >= self.least) & (predicted < np.inf)) | ((predicted == 0) & self.trusts_zeros)

    def forward(
        self, start: Array, when: Times, predicted: bool = False, filtered: bool = False, final: bool = False
    ) -> Forward:
        """The forward pass, from the prediction of the first of these steps.

        On values, most normalisers take the prediction as fixed under differentiation. It may rest on a tiny
        probability p that later steps rule out, and a derivative of 1 / p would then cancel only to rounding. So the
        `filtered` beliefs have the derivatives of posteriors only if they are `final`.
        """
        xp, semiring, move, tracked = (
            self.xp,
            self.semiring,
            self.transition(False, len(start)),
            self.way.tracked,
        )
        checks = self.guarded and not tracked
        afterwards = predicted and (xp is np or len(when.seen) * start.size <= _CACHED)

        moving = None
        if xp is not np and not semiring.in_logs:
            moving = np.arange(len(when.seen))[::-1] % _HELD == 0

        def step(carry: tuple[Array, Array, Array], inputs: tuple[Times, Array | None]) -> Any:
            (before, lost, clear), (now, moves) = carry, inputs
            weights, linked = take(self.weights, now.seen), now.linked[:, None]
            weighed, possible = semiring.times(before, weights), take(self.possible, now.seen)
            scale = total = self.norm(weighed, 1)
            if moves is not None:
                # It still follows the weights, since an outlier gives those a huge derivative that must cancel here.
                held = self.norm(semiring.times(constant(before), weights), 1)
                scale = xp.where(moves | ~now.linked, total, held)
            belief = lifted = self.over(weighed, scale[:, None])
            if tracked:
                floors = xp.where(possible & (before + lost > 0), self.floor, 0)
                lost = self.over(lost * weights, scale[:, None]) + floors
                clear = clear & (lost < self.least_scale) & self.trusts_zeros
                lost = constant(xp.where(linked, move(now.picks, lost), 0))
            elif checks:
                lifted = belief + xp.where(possible & (before > 0), self.floor, 0)
            after = xp.where(linked, move(now.picks, lifted), before)
            clear = clear & self.is_clear(after) if checks and not afterwards else clear
            belief = self.over(weighed, total[:, None]) if final and moves is not None else belief
            return (after, lost, clear), (scale, before if predicted else None, belief if filtered else None)

        carry = start, xp.zeros_like(start) if tracked else None, self.is_clear(start)
        (end, _, clear), (scales, *beliefs) = loop(step, carry, (when, moving))
        sound = clear.all() & (scales > self.least_scale).all() if self.guarded else clear.all()
        if checks and afterwards:
            # Predictions that are kept are checked afterwards, and one by one only if some are small.
            kept = constant(beliefs[0])
            clear = unless_any(~(kept >= self.least).all(), np.True_, lambda: self.is_clear(kept).all())
            sound = sound & clear & self.is_clear(end).all()
        return Forward(end, sound, scales, *beliefs)

    def backward(
        self, end: Array, when: Times, predicted: Array, *wanted: str, scales: Array | None = None
    ) -> tuple[Array, Backward]:
        """The backward pass, from the weighted message of the step after these to that of the first of them.

        Without the forward `scales`, each step is normalised for itself, so that rounding cannot add up.
        """
        xp, semiring, move = self.xp, self.semiring, self.transition(True, len(end))

        def step(following: Array, inputs: tuple[Times, Array, Array | None]) -> Any:
            now, before, scale = inputs
            beta = xp.where(now.linked[:, None], move(now.picks, following), semiring.one)
            weighed = semiring.times(beta, take(self.weights, now.seen))
            scale = (self.norm(semiring.times(weighed, before), 1) if scale is None else scale)[:, None]
            found = {"weighted_beta": (weighted_beta := self.bounded(self.over(weighed, scale)))}
            if "smoothed" in wanted:
                found["smoothed"] = semiring.times(before, weighted_beta)
            if "beta" in wanted:
                found["beta"] = self.over(beta, scale)
            return weighted_beta, Backward(**{name: found[name] for name in wanted})

        return loop(step, end, (when, predicted, scales), reverse=True)  # type: ignore[no-any-return]

    def revives(self, start: Array, when: Times) -> Array:
        """Whether a state that cannot be reached would gain more than values can follow, had it been reached.

        The derivative by the zero that bars it would then have overflowed or underflowed on the way.
        """
        xp, move = self.xp, jax.vmap(self.transition(False, len(start)), (None, 0))

        def step(both: Array, now: Times) -> tuple[Array, Array]:
            # A prediction, and beside it the gain of each state that it rules out.
            before, gain = both
            both = xp.stack([before, xp.where(before == 0, gain + 1, 0)]) * take(self.weights, now.seen)[None]
            both = self.over(both, both[:1].sum(2, keepdims=True))
            return xp.where(now.linked[None, :, None], move(now.picks, both), 0), both[1].max()

        # A tangent of the backward pass is the product of two gains.
        most = float(np.finfo(self.dtype).max * np.finfo(self.dtype).eps) ** 0.5
        return ~(loop(step, xp.stack([start, xp.zeros_like(start)]), when)[1].max() < most)

    def bounded(self, weighted_beta: Array) -> Array:
        """A backward message, which could grow without bound only at a state that cannot be reached."""
        return self.xp.minimum(weighted_beta, self.ceiling) if self.guarded else weighted_beta

    def over(self, array: Array, scale: Array) -> Array:
        """The quotient, which is finite even where the scale is zero."""
        if self.semiring.in_logs:
            return array - self.xp.where(scale == -np.inf, 0, scale)
        return array * (1 / self.xp.where(scale > (self.least_scale if self.guarded else 0), scale, 1))


def not_padding(linked: Array) -> Array:
    """Which steps are not padding, from which are followed by another."""
    xp = namespace(linked)
    return xp.concatenate([xp.ones_like(linked[:1]), linked[:-1]])


def _depth(tables: tuple[Array, ...], network: Slice) -> Array:
    """ln of a lower bound on any positive product of one entry from each table."""
    depth: Array = 0.0
    for table, is_log in zip(map(constant, tables), network.is_log):
        least = table.min(where=table > (-np.inf if is_log else 0), initial=float(not is_log))
        depth = depth + (least if is_log else log(least))
    return depth


# --- Forward-backward on a small chain in NumPy, as banded triangular systems that BLAS solves with no loop in Python.
#
# Unscaled, the forward recurrence x[t+1] = (x[t] * weights[t]) @ matrix is linear in all the x at once, and the
# backward one is its transpose. The sequences lie end to end, each with its own start as a source.

# The most entries of a band, and the most for one step of all sequences, beyond which a loop is as quick.
_ENTRIES, _STEP_ENTRIES = 2**21, 2**12
# With fewer steps than this a loop is as quick, and at most this many are solved for before rescaling.
_SHORT, _WINDOW = 8, 2048
# Unscaled beliefs start with this total, and are rescaled where it leaves these bounds.
_START, _LOW, _HIGH = 1e80, 1e-140, 1e300
# So underflow takes less than 1e-168 from a belief, which rounding hides in a prediction of this size.
_CLEAR = 1e-150


def suits(shape: ChainShape, chain: ChainTables) -> bool:
    """Whether bands are the quickest that NumPy can do for a chain."""
    steps, rows = chain.times.seen.shape
    entries = rows * shape.states * max(2 * shape.states, shape.step.row_entries(chain.times.picks))
    is_double = isinstance(chain.weights, np.ndarray) and chain.weights.dtype == np.float64
    return bool(is_double and steps >= _SHORT and entries <= _STEP_ENTRIES and entries * steps <= _ENTRIES)


@final
class Banded:
    """As `Chunks`, on values. Inside, arrays are (sequences and their steps, states)."""

    def __init__(self, passes: ForwardBackward, when: Times) -> None:
        self.passes, (self.steps, self.rows), size = passes, when.seen.shape, passes.shape.states
        self.seen, self.ones = when.seen.T.ravel(), np.ones((size, 1))
        self.weights = take(passes.weights, self.seen)
        self.linked = when.linked.T.reshape(-1, 1)
        self.follows = self.linked[:-1]
        shape, self.scales = when.seen.shape, np.ones(self.linked.shape)
        picks = [None if p is None else np.broadcast_to(p, shape).T.ravel().repeat(size) for p in when.picks]
        count = 1 if all(each is None for each in picks) else len(self.weights)
        certain = np.eye(size)[None].repeat(count, 0).reshape(-1, size)
        self.matrices = passes.transition(False, len(certain))(tuple(picks), certain).reshape(
            count, size, size
        )
        # Row i of a matrix is a column of the band, in which it starts size - i places below the diagonal.
        self.skewed = np.zeros((count, size, 2 * size))
        self.skewed.reshape(count, -1)[:, 1 : 1 + size * (2 * size - 1)].reshape(count, size, -1)[
            ..., size - 1 :
        ] = -self.matrices

    def forward(self, start: Array, **wanted: bool) -> Forward:
        """The forward pass, with all its results."""
        passes, weights, starts = self.passes, self.weights, start.repeat(self.steps, 0)
        filtered = self._filtered(starts)
        if filtered is None:
            # A weight of zero ends the sequence's message, or its range is too great.
            return Forward(start, np.False_, *[self._by_step(a) for a in (starts[:, 0], starts, starts)])
        moved, predicted = self._moved(filtered, self.matrices)[:-1], starts
        np.copyto(predicted[1:], moved, where=self.follows)
        self.scales = (predicted * weights) @ self.ones
        sound = self.scales.min() > passes.least_scale
        if sound and not moved.min() >= _CLEAR:
            reached = self._moved((predicted > 0) & take(passes.possible, self.seen), self.matrices > 0)[:-1]
            clear = (moved >= _CLEAR) | (~reached & passes.trusts_zeros) | ~self.follows
            sound = clear.all() and passes.is_clear(start).all()
        scales, predicted, filtered = map(self._by_step, (self.scales[:, 0], predicted, filtered))
        return Forward(predicted[-1], np.bool_(sound), scales, predicted, filtered)

    def backward(
        self, predicted: Array, *wanted: str, smooth: bool = True, scales: Array = None
    ) -> tuple[Array, Backward]:
        """Whether the backward pass is sound, and its results. Unless `smooth`, no step hears of later ones."""
        weighted_beta = self.weights / self.scales
        if smooth:
            weighted_beta = self._solved(
                self._band(weighted_beta), weighted_beta * ~self.linked, transposed=True
            )
        sound, weighted_beta = weighted_beta.max() < np.inf, self._by_step(weighted_beta)
        return sound, Backward(weighted_beta, predicted * weighted_beta)

    def unfolded(self, array: Array) -> Array:
        """Results are in the chain's order already."""
        return array

    def _filtered(self, starts: Array) -> Array | None:
        """The beliefs, solved for a window at a time, and as far as their totals stay in range."""
        weights = self.weights / (self.weights @ self.ones) * len(self.ones)
        band, found, done = self._band(weights), np.empty_like(weights), 0
        sources = starts * _START
        sources[1:] *= ~self.follows
        while done < len(found):
            window = slice(done, done + _WINDOW)
            weighed = self._solved(band[window], sources[window]) * weights[window]
            totals = weighed @ self.ones
            in_range = (totals > _LOW) & (totals < _HIGH)
            if not in_range[0, 0]:
                return None
            count = int(in_range.argmin()) or len(totals)
            np.divide(weighed[:count], totals[:count], out=found[done : done + count])
            done += count
            if done < len(found) and self.follows[done - 1, 0]:
                sources[done] = found[done - 1] @ self.matrices[(done - 1) % len(self.matrices)] * _START
        return found

    def _band(self, weights: Array) -> Array:
        return (weights * self.linked)[..., None] * self.skewed

    def _solved(self, band: Array, sources: Array, transposed: bool = False) -> Array:
        columns = band.reshape(-1, band.shape[2]).T
        found = dtbsv(len(columns) - 1, columns, sources.ravel(), lower=1, trans=transposed, diag=1)
        return found.reshape(sources.shape)

    def _moved(self, beliefs: Array, matrices: Array) -> Array:
        return beliefs @ matrices[0] if len(matrices) == 1 else (beliefs[:, None] @ matrices)[:, 0]

    def _by_step(self, array: Array) -> Array:
        return array.reshape(self.rows, self.steps, *array.shape[1:]).swapaxes(0, 1)
