"""A continuous-time network at some times: a chain of its joint states, and the engine of that chain."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, final

import jax
import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.special import gammaln

from pgmjax.contraction.chain.answers import Ask, unguarded
from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables, Times, Way
from pgmjax.contraction.chain.slice import Slice, Terms, planned
from pgmjax.contraction.chain.split_logs import SplitLogs
from pgmjax.contraction.chain.sweep import sweep
from pgmjax.contraction.chain.viterbi import States
from pgmjax.contraction.kalman.smoother import in_one_precision
from pgmjax.contraction.recurrence import any_in_batch, scan, unless_any
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tiles import cast
from pgmjax.contraction.semiring import Logs, Semiring, Values, nan_marker_of, with_nan_marker
from pgmjax.contraction.wide import with_wide_derivatives
from pgmjax.core.arrays import (
    Array,
    constant,
    is_traced,
    log,
    log_sum_exp,
    namespace,
    nan_where,
    traced_dtype,
)
from pgmjax.core.cases import Cases
from pgmjax.core.labels import Domain
from pgmjax.core.matrices import diagonal, identity_like, product
from pgmjax.core.meshes import per_device
from pgmjax.core.names import Name, Names
from pgmjax.core.options import current_options
from pgmjax.factors.tables.factor import Factor
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.networks import BayesianNetwork
from pgmjax.models.temporal.columns import agreeing, belief_terms, kept_of, weighing
from pgmjax.models.temporal.discrete import ChainEngine
from pgmjax.models.temporal.engine import path_arrays
from pgmjax.models.temporal.linear_parameters import take
from pgmjax.models.temporal.rates import ConditionalRates, joint_rates, joint_states
from pgmjax.models.temporal.reading import durations_of, times_of
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences, Shaper
from pgmjax.models.temporal.template import Previous, earlier, entries_of, margins_of

# --- expm(rates * duration) for many durations, with no subtraction: small entries keep their digits, and zeros stay.
#
# A chain in continuous time is one in discrete time whose steps come as a Poisson process. So a short
# duration's matrix is a mixture of that chain's powers, and a longer one's follows by squaring.

# A short duration expects at most this many steps, and this many terms then give float64's digits.
_SHORT, _TERMS = 4.0, 34
# A traced program has room for this many runs of so many squarings: 1e39 jumps, which is past the range of float32.
_RUNS, _SQUARINGS = 8, 16
# A possible move whose probability is below this may have lost terms to underflow.
_TINY = 1e-280


class Jumping(NamedTuple):
    """The traced rates and the distinct durations, and whether any possible move was too rare for the dtype."""

    rates: Array
    durations: Array
    lost: Array


class Transitions(NamedTuple):
    """Some matrices as `values * exp(scales)`, and each duration's place among them.

    Concrete ones have no values. Traced ones are values, which keep derivatives at zeros, but where those underflow.
    They also have the `plain` matrices, which are left to underflow, and their `source`.
    """

    scales: Array
    values: Array | None
    places: Array
    plain: Array | None = None
    source: Jumping | None = None

    @property
    def matrices(self) -> Array:
        """The probabilities, with the durations' axes first."""
        return (np.exp(self.scales) if self.plain is None else self.plain)[self.places]


def transitions(rates: Array, durations: Array, reach: int) -> Transitions:
    """expm(rates * duration) for each duration.

    `reach` stands for the most jumps that lie between two states, where traced rates cannot tell.
    """
    shape, size, dtype = durations.shape, len(rates), traced_dtype(rates, durations)
    check_result_fits(4 * durations.size * size**2)
    durations = durations.ravel()
    places = np.arange(durations.size)
    if not is_traced(durations):
        durations, places = np.unique(durations, return_inverse=True)
    places = places.reshape(shape).astype(np.int32)
    if dtype is None:
        jumps = shortest_path(rates > 0, unweighted=True)
        reach = int(jumps[jumps < np.inf].max())
        check_result_fits(2 * (_TERMS + reach) * size**2)
        return Transitions(_in_numpy(*_parts(rates, durations, _TERMS + reach), jumps < np.inf), None, places)
    rates, durations = jax.numpy.asarray(rates, dtype), jax.numpy.asarray(durations, dtype)
    scales, values, plain, lost = _in_jax(rates, durations, _TERMS + reach)
    return Transitions(scales, values, places, plain, Jumping(rates, durations, lost))


def _parts(rates: Array, durations: Array, terms: int) -> tuple[Array, Array, Array]:
    """The powers of one step; and for each duration, the steps expected in its short part and the squarings."""
    xp, fastest = namespace(rates), constant(-diagonal(rates).min())
    fastest = xp.where(fastest == 0, 1, fastest)
    step, expected = identity_like(rates) + rates / fastest, durations * fastest
    powers = scan(lambda power, _: product(power, step), xp.asarray(identity_like(rates)), np.arange(terms))
    squarings = xp.ceil(xp.log2(xp.maximum(constant(expected) / _SHORT, 1)))
    return powers, expected / 2**squarings, squarings


def _mixed(powers: Array, expected: Array) -> Array:
    xp, counts = namespace(expected), np.arange(1, len(powers), dtype=expected.dtype)
    later = product((expected[:, None] / counts[None]).cumprod(1), powers[1:].reshape(len(counts), -1))
    return _normalised(powers[:1] + xp.reshape(later, (-1, *powers.shape[1:])))


def _normalised(matrices: Array) -> Array:
    # Otherwise each squaring would double the rounding in the rows' sums.
    return matrices / matrices.sum(-1, keepdims=True)


def _in_numpy(powers: Array, expected: Array, squarings: Array, possible: Array) -> Array:
    matrices = _mixed(powers, expected)
    for done in range(int(squarings.max(initial=0))):
        longer = matrices[squarings > done]
        matrices[squarings > done] = _normalised(longer @ longer)
    logs, counts = log(matrices), np.arange(len(powers))
    for at in np.flatnonzero(((matrices < _TINY) & possible).any((1, 2)) & (expected > 0)):
        chances = counts * np.log(expected[at]) - gammaln(counts + 1) - expected[at]
        found = log_sum_exp(chances[:, None, None] + log(powers), 0)
        for _ in range(int(squarings[at])):
            found = np.stack([log_sum_exp(row[:, None] + found, 0) for row in found])
            found -= log_sum_exp(found, 1)[:, None]
        logs[at] = found
    return logs


def _squared(powers: Array, expected: Array, squarings: Array) -> Array:
    """The traced matrices, which may underflow."""
    xp, squarings = jax.numpy, squarings[:, None, None]

    def repeated(
        change: Callable[[Array, Array], Array], count: int, stride: int, first: Array, matrices: Array
    ) -> Array:
        @jax.checkpoint
        def turn(number: Array, matrices: Array) -> Array:
            done = first + number * stride
            return jax.lax.cond(any_in_batch(squarings > done), change, lambda _, same: same, done, matrices)

        return jax.lax.fori_loop(0, count, turn, matrices)

    def square(done: Array, matrices: Array) -> Array:
        return xp.where(squarings > done, _normalised(product(matrices, matrices)), matrices)

    # In two levels, so that a gradient keeps the matrices of few turns.
    return repeated(partial(repeated, square, _SQUARINGS, 1), _RUNS, _SQUARINGS, 0, _mixed(powers, expected))


@per_device
@partial(jax.jit, static_argnums=2)
def _in_jax(rates: Array, durations: Array, terms: int) -> tuple[Array, Array, Array, Array]:
    """The scales, the values, the plain matrices, and whether those lost anything."""
    xp, (powers, expected, squarings) = jax.numpy, _parts(rates, durations, terms)
    matrices, tiny = _squared(powers, expected, squarings), float(np.finfo(rates.dtype).tiny)
    # A possible move that is this near the end of the dtype's range may have lost terms to underflow.
    lost = (matrices < 1024 * tiny) & _possible(rates)[None] & (expected > 0)[:, None, None]
    step, nothing = constant(powers[1]), xp.zeros_like(rates)

    def logs_of(own: tuple[Array, Array, Array]) -> Array:
        return unless_any(own[0], nothing, lambda: _in_logs(step, *own[1:], terms))

    def in_values(numbers: tuple[Array, Array], *_: None) -> Array:
        return Values.log(_squared(*_parts(*numbers, terms)))

    def all_logs() -> Array:
        logs = jax.lax.map(logs_of, (lost, constant(expected), squarings))
        return with_wide_derivatives(logs, in_values, (rates, durations), None)

    scales = unless_any(lost, xp.zeros_like(matrices), all_logs)
    # A sweep cannot hold the derivative by one that is a little larger, so that one gives part of itself to its scale.
    lift = xp.where((matrices > 0) & (matrices < tiny**0.5), tiny**-0.25, 1).astype(rates.dtype)
    invalid = ((squarings > _RUNS * _SQUARINGS) | (expected < 0))[:, None, None]
    values, plain = (nan_where(invalid, each) for each in (xp.where(lost, 1, matrices * lift), matrices))
    return xp.where(lost, scales, -xp.log(lift)), values, plain, lost.any()


def _possible(rates: Array) -> Array:
    """Which states can be reached from which."""
    linked = ((rates > 0) | (identity_like(rates) > 0)).astype(rates.dtype)
    for _ in range((len(rates) - 1).bit_length()):
        linked = jax.numpy.minimum(product(linked, linked), 1)
    return linked > 0


def _in_logs(step: Array, expected: Array, squarings: Array, terms: int) -> Array:
    """The traced logarithms of one duration's matrix, by Horner's rule and then squaring."""
    step, identity = Values.log(step), Values.log(jax.numpy.asarray(identity_like(step)))

    def turn(number: Array, found: Array) -> Array:
        xp, summing, going = jax.numpy, number < terms, number < terms + squarings

        def advanced() -> Array:
            other = xp.where(summing, step, found)
            moved = jax.lax.map(lambda row: log_sum_exp(row[:, None] + other, 0), found)
            chance = Values.log(expected) - xp.log(xp.maximum(terms - number, 1).astype(step.dtype))
            moved = xp.where(summing, Logs.add([identity, moved + chance]), moved)
            moved = moved - xp.where(number < terms - 1, 0, log_sum_exp(moved, 1)[:, None])
            return xp.where(going, moved, found)

        return jax.lax.cond(any_in_batch(going), advanced, lambda: found)

    return jax.lax.fori_loop(0, terms + _RUNS * _SQUARINGS, turn, identity)


# --- The chain of joint states, and its engine.


class Latest(NamedTuple):
    """What a filter needs to go on: the belief, held as a `Hidden` one is, and (sequences, 2) parts of its time."""

    logs: Array
    zeros: Array
    time: Array
    split: Array | None = None


class JointChain(NamedTuple):
    """Some sequences as a chain whose one index is the joint state of all variables."""

    shape: ChainShape
    tables: ChainTables
    offset: Array
    states: Domain
    source: Jumping | None

    def swept(self, ask: Ask) -> tuple[Array, Any]:
        """What `sweep` finds, with derivatives that are right however rare a move is."""
        if self.source is None:
            return sweep(self.shape, self.tables, ask)
        # The scales move only where something was lost, and then the derivatives come from the source.
        scales, values, *_ = self.tables.tables
        chain = self.tables.holding(_with_moves(self.tables.numbers, constant(scales), values))
        how = self.shape, ask, _TERMS + _reach(self.states)
        return _from_source(sweep(self.shape, chain, ask), chain, self.source, how)  # type: ignore[no-any-return]

    def chain(self) -> tuple[ChainShape, ChainTables]:
        return self.shape, self.tables

    def path_columns(self, states: States, draws: int) -> dict[Name, Array]:
        first, later = states[0][1], states[1][1]
        joint = namespace(first, later).concatenate([first, later[:-1]])
        return {name: take(codes, joint) for name, codes in zip(self.states, joint_states(self.states).T)}


def _with_moves(numbers: Any, scales: Array, values: Array) -> Any:
    """A joint chain's numbers, with other moves."""
    first, later, weights = numbers
    return (*first[:2], scales, values, *first[4:]), (scales, values, *later[2:]), weights


@partial(jax.jit, static_argnums=3)
def _from_source(found: Any, chain: ChainTables, source: Jumping, how: tuple[ChainShape, Ask, int]) -> Any:
    """A rate of zero may add far more to a rare move than it has, and no tangent of a table can hold both."""
    shape, ask, terms = how

    def in_values(numbers: Any, chain: ChainTables, _: None) -> Any:
        rates, durations, others = numbers
        moves = _squared(*_parts(rates, durations, terms)).reshape(len(durations), -1)
        numbers = _with_moves(others, jax.numpy.zeros_like(moves), moves)
        return unguarded((shape, ask, Way(Values)), numbers, chain, None)

    def careful() -> Any:
        known, fixed = jax.tree.map(constant, (found, chain))
        numbers = *source[:2], _with_moves(chain.numbers, None, None)
        total, rest = with_wide_derivatives(known, in_values, numbers, fixed)
        if ask.kind == "beliefs" and not ask.smooth:
            rest = rest[0], rest[1]._replace(rest=with_nan_marker(rest[1].rest, chain.nan_marker))
        return total, rest

    return unless_any(source.lost, found, careful)


def _reach(states: Domain) -> int:
    return 2 * sum(states.sizes)


@final
class TimedChain(ChainEngine):
    """The engine of a continuous-time network."""

    def __init__(self, initial: BayesianNetwork, rates: Sequence[ConditionalRates], states: Domain) -> None:
        self.initial, self.rates, self.states = initial, rates, states
        self.is_traced = is_traced(initial, rates)

    def initial_logs(self, codes: Array) -> Array:
        """ln of the probability of starting in each of some joint states."""
        cpds: list[Any] = list(self.initial.cpds.values())
        if is_traced(self.initial) and all(cpd.as_table() for cpd in cpds):
            # Through the network's own verb, one impossible row would make the whole gradient NaN.
            return sum(
                found if is_log else Values.log(found) for found, is_log in self._entries_at(cpds, codes)
            )
        with without_row_warnings():
            return self.initial.log_prob(Cases.of(self.states, codes, (True,) * len(self.states)))

    def _entries_at(self, cpds: list[TableCPD], codes: Array) -> Iterator[tuple[Array, bool]]:
        for cpd in cpds:
            table, is_log = entries_of(cpd)
            yield take(table, *[codes[..., at] for at in self.states.numbered(cpd.scope)]), is_log

    def _opening(self) -> tuple[Array, Array]:
        """The first distribution, as the `logs` and `zeros` of a belief."""
        codes = joint_states(self.states)
        logs, zeros = np.zeros((1, len(codes))), np.ones((1, len(codes)))
        if not is_traced(self.initial):
            return self.initial_logs(codes)[None], zeros
        tables = [cpd.to_table() for cpd in self.initial.cpds.values()]
        for found, is_log in self._entries_at(tables, codes[None]):
            xp = namespace(found)
            logs = logs + (found if is_log else xp.log(xp.where(found == 0, 1, found)))
            zeros = zeros if is_log else zeros * xp.where(found == 0, found, 1)
        return logs, zeros

    def _structure(self, free: Names, known: Collection[Name]) -> tuple[list[Name], dict[Name, list[Name]]]:
        """Over an interval, each variable may bear on every other."""
        return [name for name in self.states if name not in known], {}

    def _margins(self) -> list[Array]:
        return [*margins_of(self.initial.cpds.values()), *self._jumps()]

    def _jumps(self) -> list[Array]:
        """The rates, with ones on the diagonal: each zero rules out a jump."""
        return [each.jumps + identity_like(each.rates) for each in self.rates]

    def transitions(self, durations: Array) -> Transitions:
        """The joint state's moves over each duration."""
        return transitions(joint_rates(self.rates, self.states), durations, _reach(self.states))

    def log_prob(self, sequences: Sequences, by_zeros: bool = True) -> Array:
        """Unless derivatives `by_zeros` among the rates are wanted, there is less to compile."""
        joint = self._chain(sequences, None)
        joint = joint if by_zeros else joint._replace(source=None)
        return joint.swept(Ask("total"))[0] + joint.offset

    def _ground(
        self, sequences: Sequences, decoded: Collection[Name] | None = None, seed: Any = None
    ) -> JointChain:
        ground = self._chain(sequences, None)
        if not is_traced(seed):
            return ground
        return ground._replace(tables=cast(ground.tables, traced_dtype(ground.tables, seed)))

    def _chain(self, sequences: Sequences, belief: Belief | None) -> JointChain:
        """The first slice takes the belief, or the first distribution, through the first duration."""
        soft, log_scale = sequences.scaled_likelihood()
        agrees, scores = weighing(agreeing(sequences, self.states), soft, self.states)
        agrees, scores = agrees.swapaxes(0, 1), None if scores is None else scores.swapaxes(0, 1)
        steps, count, size = agrees.shape
        if belief is None:
            (logs, zeros), since, split = self._opening(), None, None
        else:
            logs, zeros, since, split = belief.state
        scales, values, places, _, source = self.transitions(durations_of(sequences, since).T)
        weights = namespace(agrees).pad(agrees.reshape(-1, size), [(0, 1), (0, 0)], constant_values=True)
        logs, parts = belief_terms(logs, zeros, split)
        rows = np.arange(steps * count, dtype=np.int32).reshape(steps, count)
        # Each term of a move is a scope, whether it is in logarithms, a table and its picks.
        terms = ((0, 1), True, scales, places), ((0, 1), False, values, places), ((1,), True, scores, rows)
        scopes, is_log, moves, picks = zip(*[term for term in terms if term[2] is not None])
        moves = tuple([each.reshape(-1, size ** len(scope)) for each, scope in zip(moves, scopes)])
        parts, *tables, weights = in_one_precision((parts, logs, zeros, *moves, weights * 1.0))
        opening = Slice((size, size), (), (1,), ((0,), (0,), *scopes), (True, False, *is_log))
        step = Slice((size, size), (0,), (1,), scopes, is_log)
        linked = np.broadcast_to(np.arange(steps)[:, None] < steps - 1, (steps, count))
        when = Times(rows, linked, tuple([np.roll(each, -1, 0) for each in picks]))
        own = None if belief is None else rows[:1]
        first = Terms(tuple(tables), (own, own, *[each[:1] for each in picks]))
        marker = nan_marker_of([*(self._margins() if self.is_traced else []), *sequences.plain_weights])
        chain = ChainTables(
            first, tuple(tables[2:]), weights, when, marker, None if belief is None else {0: (parts,)}
        )
        offset = log_scale.astype(traced_dtype(chain) or current_options().dtype) if soft else 0.0
        return JointChain(
            ChainShape(planned(opening), planned(step), False), chain, offset, self.states, source
        )

    def _inferred(
        self, sequences: Sequences, belief: Belief | None, smooth: bool
    ) -> tuple[Inferred, SplitLogs, Array]:
        """What forward-backward finds, with the last belief's logarithms if it only filters, and that belief."""
        joint = self._chain(sequences, belief)
        total, (shares, last) = joint.swept(Ask("beliefs", smooth))

        def posterior(semiring: Semiring, names: Names, shaped: Shaper) -> Factor:
            states, table = self.states, shares
            if earlier(names):
                check_result_fits(4 * shares.size * joint.shape.states)
                _, (_, (pairs,)) = joint.swept(Ask("marginals", smooth, (), ((0, 1),), semiring.in_logs))
                states = Domain([*map(Previous, states), *states], states.labels * 2)
                table = namespace(pairs).pad(pairs, [(1, 0), (0, 0), (0, 0)])
            elif semiring.in_logs:
                _, (table, _) = joint.swept(Ask("beliefs", smooth, in_logs=True))
            return _marginal(table, states, semiring, names, shaped)

        found = Inferred(total + joint.offset, partial(posterior, Values), in_logs=partial(posterior, Logs))
        return found, last, shares[-1]

    def plan(self, sequences: Sequences, names: Names) -> PlanSummary:
        size, durations = prod(self.states.sizes), durations_of(sequences, None)
        intervals = durations.size if is_traced(durations) else len(np.unique(durations))
        rows = sequences.count * sequences.steps
        # The powers of one step, at least one squaring for each interval, and the passes.
        flops = (_TERMS + intervals) * size**3 + rows * size**2 * (2 if names else 1)
        entries = max(4 * durations.size, 2 * _TERMS) * size**2 + 8 * rows * size
        return PlanSummary.of_counts(flops, entries, 2 * len(self.states) - 1)

    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        (found, last, shares), times = self._inferred(sequences, belief, False), times_of(sequences)
        time = namespace(times).broadcast_to(times[:, -1], (sequences.count, 2)) if times.size else None
        logs, zeros, split = kept_of(last, shares)
        return found._replace(state=Latest(logs, zeros, time, split))

    def smooth(self, sequences: Sequences) -> Inferred:
        return self._inferred(sequences, None, True)[0]

    def draw(self, sequences: Sequences, draws: int, seed: Any) -> StateArrays:
        total, columns = self._walked(self._ground(sequences, seed=seed), draws, seed)
        domain, codes = self._coded(
            self.states.names, columns, (sequences.steps, max(draws, 1), sequences.count)
        )
        return path_arrays(total, discrete=(domain, codes[:, :draws]))


def _marginal(shares: Array, states: Domain, semiring: Semiring, names: Names, shaped: Shaper) -> Factor:
    """The posterior of some variables, from the (steps, sequences, joint states) one of all `states`."""
    table, asked = shares.swapaxes(0, 1), states.numbered(names)
    table = table.reshape(*table.shape[:2], *states.sizes)
    moved = namespace(table).moveaxis(table, [2 + at for at in asked], list(range(2, 2 + len(asked))))
    summed = semiring.total(moved, tuple(range(2 + len(asked), moved.ndim)))
    return Factor.of(names, shaped(summed), states.subset(asked).labels, semiring.in_logs)
