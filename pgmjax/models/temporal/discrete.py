"""The engine of a template whose hidden variables are all discrete, or are leaves: forward-backward and Viterbi."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, Protocol, final

import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.chain.answers import Ask
from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables
from pgmjax.contraction.chain.sweep import cost, k_best, sweep, walk
from pgmjax.contraction.chain.viterbi import States, choices
from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.network import Indices, arranger, positions_in
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tiles import in_tiles_of_draws
from pgmjax.contraction.semiring import Logs, Semiring, Values, with_nan_marker
from pgmjax.core.arrays import Array, constant, finite, namespace, stream, traced_dtype, uniform
from pgmjax.core.caching import lazy
from pgmjax.core.errors import EvidenceError, TooLarge, listing
from pgmjax.core.labels import Domain, default_states
from pgmjax.core.matrices import product
from pgmjax.core.names import Name, Names
from pgmjax.factors.composite import selected
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.gaussian.mixture import Mixture
from pgmjax.factors.tables.factor import Factor
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.evidence import NO_STATES
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.models.temporal.columns import Hidden, kept_of
from pgmjax.models.temporal.engine import SequenceEngine, after_choices, path_arrays
from pgmjax.models.temporal.grounding import Grounding, discrete_parents
from pgmjax.models.temporal.information import ChainRule, TableStep, check_carried
from pgmjax.models.temporal.sequences import Belief, Inferred, Sequences, Shaper
from pgmjax.models.temporal.template import Previous, TwoSlices, earlier, entries_of, margins_of, plain
from pgmjax.models.temporal.terms import Collector

# --- Each variable's posterior at each step, from the sweeps over a grounding. Only what is read is worked out.


@final
class SlicePosteriors:
    """Arrays here are (steps, sequences, joint states). `beliefs` are those of the hidden interface.

    `in_logs`, they are logarithms, and only discrete variables may be asked about.
    """

    def __init__(
        self,
        grounding: Grounding,
        smooth: bool,
        beliefs: Array,
        log_prob: Array,
        last: Any = None,
        in_logs: bool = False,
    ) -> None:
        self.grounding, self.smooth, self.template = grounding, smooth, grounding.template
        self.beliefs, self.log_prob, self.last = beliefs, log_prob, last
        self.semiring: Semiring = Logs if in_logs else Values

    @classmethod
    def of(cls, grounding: Grounding, smooth: bool, in_logs: bool = False) -> "SlicePosteriors":
        """After filtering or smoothing. Filtering also gives `last`, the logarithms of the last belief."""
        log_total, (beliefs, last) = sweep(*grounding.chain(), Ask("beliefs", smooth, in_logs=in_logs))
        return cls(grounding, smooth, beliefs, log_total + grounding.offset, last, in_logs)

    def in_logs(self, names: Names, shaped: Shaper) -> Factor:
        """The `Factor` of some discrete variables, from a sweep in logarithms."""
        grounding = self.grounding if self.grounding.leaves.isdisjoint(names) else self._opened(names)
        return self.of(grounding, self.smooth, in_logs=True)(names, shaped)  # type: ignore[no-any-return]

    def _opened(self, leaves: Names) -> Grounding:
        return Grounding(self.template, self.grounding.sequences, self.grounding.belief, leaves)

    def __call__(self, names: Names, shaped: Shaper) -> Any:
        """The `Factor` of some discrete variables, or the mixture of a continuous one."""
        grounding, states = self.grounding, self.template.states

        def finished(array: Array) -> Array:
            return shaped(array.swapaxes(0, 1))

        if continuous := [name for name in names if plain(name) not in states]:
            if before := earlier(continuous):
                raise EvidenceError(
                    f"{before[0].name} is seen at every step, so {before[0]} has no posterior"
                )
            if len(names) > 1:
                raise EvidenceError(f"{listing(continuous)} is continuous, so ask for it on its own")
            return self._mixture(names[0], finished)
        if grounding.leaves.isdisjoint(names):
            return self._factor(names, finished(self._joint(names)))
        if len(names) == 1:
            return self._factor(names, finished(self._leaf(names[0])))
        return self.of(self._opened(names), self.smooth)(names, shaped)

    def _factor(self, names: Names, table: Array) -> Factor:
        labels = tuple([self.template.states[plain(name)] for name in names])
        return Factor.of(
            names, table.reshape(table.shape[:-1] + tuple(map(len, labels))), labels, self.semiring.in_logs
        )

    def _joint(self, names: Names) -> Array:
        if earlier(names):
            later = self._parts(Names(), names)[1]
            return namespace(later).pad(later, [(1, 0), (0, 0), (0, 0)])
        parts = self._parts(names, names)
        return parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts)

    def _parts(self, first: Names, later: Names) -> list[Array]:
        """The posterior of some variables at the first step, and of some at the others; or one array for all."""
        grounding = self.grounding
        opening, step = grounding.indices(first), grounding.indices(later)
        if first == later and self._is_in_beliefs(first):
            hidden, sizes = grounding.indices(grounding.hidden), grounding.whole.sizes
            free = grounding.whole.free(step)
            rest, (steps, rows) = tuple([index for index in hidden if index not in free]), grounding.shape
            table = self.beliefs
            if free != hidden:
                table = self.semiring.total(arranger((-1, *hidden), [(-1,), free, rest], sizes)(table), 2)
            return [_with_known(grounding.whole, step, table.reshape(steps, rows, -1), self.semiring)]
        key = grounding.opening.free(opening), grounding.later.free(step)
        found = self._usual[key] if key in self._usual_keys else self._swept([key])[key]
        return [
            _with_known(grounding.opening, opening, found[0], self.semiring),
            _with_known(grounding.later, step, found[1], self.semiring),
        ]

    def _is_in_beliefs(self, names: Names) -> bool:
        grounding = self.grounding
        now = all(name in self.template.states for name in names)
        return now and {*grounding.whole.free(grounding.indices(names))} <= {
            *grounding.indices(grounding.hidden)
        }

    @lazy
    def _usual_keys(self) -> list[tuple[Indices, Indices]]:
        """All that single variables need beyond the beliefs, which one more sweep gives."""
        grounding, keys = self.grounding, []
        for name in self.template.variables:
            first = later = Names([name])
            if name in grounding.leaves or name not in self.template.states:
                first = discrete_parents(grounding.first[name])
                later = discrete_parents(self.template.step[name])
            if first != later or not self._is_in_beliefs(first):
                keys.append(
                    (
                        grounding.opening.free(grounding.indices(first)),
                        grounding.later.free(grounding.indices(later)),
                    )
                )
        return list(dict.fromkeys(keys))

    @lazy
    def _usual(self) -> dict[tuple[Indices, Indices], tuple[Array, Array]]:
        return self._swept(self._usual_keys)

    def _swept(
        self, keys: list[tuple[Indices, Indices]]
    ) -> dict[tuple[Indices, Indices], tuple[Array, Array]]:
        first, later = map(tuple, zip(*keys))
        sizes = self.grounding.later.sizes
        check_result_fits(prod(self.grounding.shape) * sum(prod([sizes[i] for i in each]) for each in later))
        _, found = sweep(
            *self.grounding.chain(first, later),
            Ask("marginals", self.smooth, first, later, self.semiring.in_logs),
        )
        return dict(zip(keys, zip(*found)))

    def by_parents(self, name: Name) -> list[tuple[Any, Array]]:
        """A variable's CPDs in order of time, each with the posterior of its discrete parents while it applies."""
        first, later = self.grounding.first[name], self.template.step[name]
        parts = self._parts(discrete_parents(first), discrete_parents(later))
        if first is later:
            return [(first, namespace(*parts).concatenate(parts) if len(parts) > 1 else parts[0])]
        return list(zip([first, later], parts if len(parts) > 1 else [parts[0][:1], parts[0][1:]]))

    def _leaf(self, name: Name) -> Array:
        parts, size = [], len(self.template.states[name])
        check_result_fits(2 * prod(self.grounding.shape) * size)
        for cpd, weights in self.by_parents(name):
            table, is_log = entries_of(cpd)
            table = namespace(table).exp(table) if is_log else table
            parts.append(product(weights, table.reshape(-1, size).astype(weights.dtype)))
        xp, codes = namespace(*parts), self.grounding.codes.get(name)
        mixed = xp.concatenate(parts)
        if codes is None:
            return mixed
        return xp.where(codes[..., None] < 0, mixed, codes[..., None] == np.arange(size)[None, None])

    def _mixture(self, name: Name, finished: Shaper) -> Any:
        cpds, parts = zip(*self.by_parents(name))
        grounding, cpd, xp = self.grounding, cpds[0], namespace(*parts)
        if len(cpds) == 1:
            weights = self._factor(cpd.discrete, finished(parts[0]))
        else:
            # The first step has components of its own.
            (_, _, a), (later, _, b) = parts[0].shape, parts[1].shape
            padded = (
                xp.pad(parts[0], [(0, later), (0, 0), (0, b)]),
                xp.pad(parts[1], [(1, 0), (0, 0), (a, 0)]),
            )
            weights = Factor.of(
                Names(["component"]), finished(padded[0] + padded[1]), (default_states(a + b),)
            )
        if not all(each.is_gaussian for each in cpds):
            if len(cpds) > 1:
                cpd = selected(cpds, weights.scope, np.arange(a + b), "for a posterior")
            values = grounding.measured(cpd.columns)
            return cpd.posterior(weights, finished(values if cpd.is_vector else values[..., 0]))
        moments = zip(*[_moments(each, grounding.measured(each.continuous)) for each in cpds])
        mean, cov = (finished(namespace(*arrays).concatenate(arrays, 2)) for arrays in moments)
        scope = cpd.columns
        shape = (*weights.parameters.shape, len(scope))
        return Mixture(weights, Gaussian.of(scope, mean.reshape(shape), cov.reshape(*shape, len(scope))))


def _with_known(terms: Collector, indices: Indices, table: Array, semiring: Semiring) -> Array:
    """A posterior of the free ones among some indices, as that of them all."""
    free = terms.free(indices)
    if known := [index for index in indices if index in terms.known]:
        check_result_fits(prod(table.shape[:2]) * prod([terms.sizes[index] for index in indices]))
        table = table[..., positions_in(free, indices, terms.sizes)]
    for index in known:
        agrees = (
            terms.known[index][: len(table), :, None]
            == positions_in((index,), indices, terms.sizes)[None, None]
        )
        table = namespace(table, agrees).where(agrees, table, semiring.zero)
    return table


def _moments(cpd: Any, values: Array) -> tuple[Array, Array]:
    """A Gaussian child's (steps, sequences, joint states, ...) means and covariances, given what is seen of it."""
    rows, (mean, cov) = values.shape[:2], cpd.conditioned(values.reshape(-1, values.shape[2]))
    return mean.reshape(*rows, *mean.shape[1:]), cov.reshape(*rows, *cov.shape[1:])


# --- The engine of whatever can be swept as a chain, and that of a template.


class Ground(Protocol):
    """Some sequences as a chain."""

    @property
    def offset(self) -> Array:
        """What its sweeps leave out of ln of each sequence's total."""

    def chain(self) -> tuple[ChainShape, ChainTables]: ...

    def path_columns(self, states: States, draws: int) -> dict[Name, Array]:
        """Each variable's (steps, draws, sequences) states, from those of the slices' indices."""


class ChainEngine(SequenceEngine):
    """The likelihood and the paths of a chain over some discrete variables, which have these `states`."""

    states: Domain

    @abstractmethod
    def _ground(
        self, sequences: Sequences, decoded: Collection[Name] | None = None, seed: Any = None
    ) -> Ground:
        """The chain: for sums, for the best states of the `decoded` variables, or for draws from a `seed`."""

    def log_prob(self, sequences: Sequences) -> Array:
        """It keeps one belief at a time."""
        ground = self._ground(sequences)
        return sweep(*ground.chain(), Ask("total"))[0] + ground.offset

    def best(self, sequences: Sequences, asked: Names) -> StateArrays:
        found = self.k_best(sequences, asked, 1)
        return found._replace(codes=found.codes[:, :, 0], log_prob=found.log_prob[0])

    def k_best(self, sequences: Sequences, asked: Names, k: int) -> StateArrays:
        """Of the discrete ones, which must include all that are not leaves."""
        ground = self._ground(sequences, names := [name for name in asked if name in self.states])
        total = self.log_prob(sequences)
        share, states = k_best(*ground.chain(), k, total - finite(ground.offset))
        xp, columns = namespace(share), ground.path_columns(states, k)
        # Rounding must not give a probability above 1.
        share = share - constant(xp.maximum(share, 0))
        domain, codes = self._coded(names, columns, (sequences.steps, k, sequences.count))
        return path_arrays(total, share, discrete=(domain, codes))

    def chain_rule(self, sequences: Sequences, asked: Names) -> ChainRule:
        """Of the discrete ones. What is observed at every step is certain, and is left out."""
        known = sequences.known()
        free = Names([name for name in asked if name in self.states and name not in known])
        interface, leaves = self._structure(free, known)
        check_carried(interface, free)
        families = [([leaf], parents) for leaf, parents in leaves.items()]
        if core := [name for name in free if name not in leaves]:
            families.append((core, [Previous(name) for name in core if name in interface]))
        found, live, first = self.smooth(sequences), sequences.live, np.arange(sequences.steps)[None] == 0

        def step(own: list[Name], given: list[Name], counted: Array) -> TableStep:
            assert found.in_logs is not None
            logs = found.in_logs(scope := Names(given + own), lambda array: array).parameters
            size = prod([len(self.states[name]) for name in own])
            logs = logs.reshape(*live.shape, -1, size)
            return TableStep.of(scope, logs, lambda: found.made(scope, lambda array: array).values, counted)

        parts = []
        for own, given in families:
            if earlier(given):
                parts.append((own, [name for name in given if name == plain(name)], live & first))
            parts.append((own, given, live & ~first if earlier(given) else live))
        return ChainRule(found.log_prob, [step(*part) for part in parts], self._margins())

    @abstractmethod
    def _structure(self, free: Names, known: Collection[Name]) -> tuple[list[Name], dict[Name, list[Name]]]:
        """The interface that is not `known`; and those of the `free` variables that need only their parents."""

    @abstractmethod
    def _margins(self) -> list[Array]:
        """How far each traced probability is from ruling something out."""

    def _walked(self, ground: Ground, draws: int, seed: Any) -> tuple[Array, dict[Name, Array]]:
        """ln of each total, and the columns of at least one draw."""
        shape, chain = ground.chain()
        (steps, rows), draws, sizes = chain.times.seen.shape, max(draws, 1), shape.step.sizes
        check_result_fits(2 * (steps + 1) * draws * rows * (choices(shape) + len(sizes) + len(self.states)))
        noise = uniform(stream(seed, 0), (steps + 1, choices(shape), draws, rows), traced_dtype(chain, seed))
        total, states = in_tiles_of_draws(partial(walk, shape, chain), noise, max(sizes, default=1))
        return total + ground.offset, ground.path_columns(states, draws)

    def _coded(
        self, names: Sequence[Name], columns: dict[Name, Array], shape: Indices
    ) -> tuple[Domain, Array]:
        codes = _stacked([columns[name] for name in names], shape, np.int32)
        return self.states.subset(self.states.numbered(list(names))), codes


@final
class SliceEngine(ChainEngine):
    """One planned slice of a template, scanned against the belief over its interface."""

    def __init__(self, template: TwoSlices) -> None:
        self.template, self.states = template, template.states

    def _ground(
        self, sequences: Sequences, decoded: Collection[Name] | None = None, seed: Any = None
    ) -> Grounding:
        return Grounding(self.template, sequences, None, decoded or (), decoded is not None, seed)

    def _structure(self, free: Names, known: Collection[Name]) -> tuple[list[Name], dict[Name, list[Name]]]:
        template, leaves = self.template, {}
        hidden = [name for name in template.variables if name in self.states and name not in known]
        inner = set(map(plain, template.parents))
        for name in [name for name in free if name not in inner]:
            either = {*template.first[name].parents, *template.step[name].parents}
            parents = [each for each in template.both_slices if each in either and plain(each) in hidden]
            if all(plain(each) in free for each in parents):
                leaves[name] = parents
        return [name for name in template.interface if name in hidden], leaves

    def _margins(self) -> list[Array]:
        return margins_of([*self.template.first.values(), *self.template.step.values()])

    def smooth(self, sequences: Sequences) -> Inferred:
        found = SlicePosteriors.of(self._ground(sequences), smooth=True)
        return Inferred(found.log_prob, found, in_logs=found.in_logs)

    def filter(self, sequences: Sequences, belief: Belief | None) -> Inferred:
        """The state is the hidden interface's belief, and the observed interface."""
        found = SlicePosteriors.of(grounding := Grounding(self.template, sequences, belief), smooth=False)
        carried = [name for name in self.template.interface if name in grounding.known | grounding.values]
        # Its form must not depend on whether the step was traced, or a belief could not be a scan's carry.
        last = sequences.stepwise(lambda array, _: array[:, -1:]).only(carried)
        last = last.replace(lengths=None, gaps=None, likelihood=(), weighed=NO_STATES, in_logs=())
        logs, zeros, split = kept_of(found.last, found.beliefs[-1])
        nan_marker = with_nan_marker(np.zeros(sequences.count, grounding.dtype), grounding.nan_marker)
        state = Hidden(logs, zeros, nan_marker, split), last
        return Inferred(found.log_prob, found, state, in_logs=found.in_logs)

    def draw(self, sequences: Sequences, draws: int, seed: Any) -> StateArrays:
        """The slices are drawn from their beliefs, and then the leaves from their parents."""
        template, grounding = self.template, self._ground(sequences, seed=seed)
        total, columns = self._walked(grounding, draws, seed)
        full, dtype = (sequences.steps, max(draws, 1), sequences.count), traced_dtype(total, seed)
        measured: dict[Name, Array] = {}
        for number, name in enumerate(template.variables):
            if name in grounding.leaves or name not in template.states:
                first, later = grounding.first[name], template.step[name]
                drawn = _leaf(grounding, later, columns, full, stream(seed, 2 * number + 1), dtype)
                if first is not later:
                    start = _leaf(grounding, first, columns, full, stream(seed, 2 * number + 2), dtype)
                    drawn = namespace(start, drawn).concatenate([start[:1], drawn[1:]])
                if name in template.states:
                    columns[name] = drawn[..., 0]
                else:
                    measured |= {each: drawn[..., at] for at, each in enumerate(later.columns)}
        domain, codes = self._coded(
            [name for name in template.variables if name in self.states], columns, full
        )
        values = _stacked(list(measured.values()), full, grounding.dtype)[:, :draws] if measured else None
        if measured and domain:
            cpds = [*template.first.values(), *template.step.values()]
            values = after_choices(values, sequences, [cpd for cpd in cpds if cpd.child in self.states], cpds)
        return path_arrays(total, discrete=(domain, codes[:, :draws]), continuous=(Names(measured), values))

    def plan(self, sequences: Sequences, asked: Names) -> PlanSummary:
        template, states = self.template, self.states
        try:
            grounding = Grounding(
                template, sequences, opened=(opened := [n for n in asked if plain(n) in states])
            )
            probe = grounding.later.free(grounding.indices(opened))
            if {*probe} <= {*grounding.indices(grounding.hidden)}:
                return PlanSummary(*cost(*grounding.chain(), "beliefs" if asked else "total"))
            return PlanSummary(*cost(*grounding.chain((), [probe]), "marginals"))
        except TooLarge:
            # Each step takes at least a product for each entry of the belief.
            known = set(sequences.states).difference(sequences.gaps or ())
            sizes = [len(states[name]) for name in template.interface if name in states and name not in known]
            entries = sequences.count * prod(sizes)
            return replace(
                PlanSummary.of_counts(entries * sequences.steps, entries, len(sizes)), feasible=False
            )


def _leaf(
    grounding: Grounding, cpd: Any, columns: Any, shape: tuple[int, ...], seed: Any, dtype: Any
) -> Array:
    """A leaf's (steps, draws, sequences, components) observations, with draws in their gaps."""
    parents, states = discrete_parents(cpd), grounding.template.states
    xp = np if dtype is None else jnp
    if not cpd.continuous:
        joint: Array = np.zeros(shape, np.int32)
        for name in parents:
            joint = joint * len(states[plain(name)]) + columns[name]
        joint = joint.ravel()
        table, is_log = entries_of(cpd)
        sums = running_sums(xp.asarray(xp.exp(table) if is_log else table).reshape(-1, cpd.sizes[-1]).T)
        drawn = pick(sums, uniform(seed, joint.shape, dtype), joint).reshape(shape)
        seen = grounding.codes.get(cpd.child)
        return (drawn if seen is None else xp.where(seen[:, None] < 0, drawn, seen[:, None]))[..., None]
    values = xp.broadcast_to(grounding.measured(cpd.continuous)[:, None], (*shape, len(cpd.continuous)))
    codes = _stacked([columns[name] for name in parents], shape, np.int32).transpose(2, 1, 0, 3)
    codes, labels = codes.reshape(prod(shape), len(parents)), tuple([states[plain(name)] for name in parents])
    drawn = cpd.filled(xp.asarray(codes), values.reshape(prod(shape), len(cpd.continuous)), labels, seed)
    return drawn.reshape(*shape, len(cpd.columns))


def _stacked(columns: list[Array], shape: tuple[int, ...], dtype: Any) -> Array:
    """Columns that are (steps, draws, sequences) as (sequences, draws, steps, columns)."""
    xp = namespace(*columns)
    if not columns:
        return np.zeros((*shape[::-1], 0), dtype)
    return xp.stack([xp.broadcast_to(column, shape).T for column in columns], -1).astype(dtype)
