"""Fitting a template: each CPD's expected statistics from the scans, and counting or EM on those."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from itertools import count
from math import prod
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.chain.answers import Ask
from pgmjax.contraction.chain.sweep import sweep
from pgmjax.contraction.kalman.smoother import StateMoments
from pgmjax.contraction.network import Indices, arranger
from pgmjax.core.arrays import Array
from pgmjax.core.caching import lazy
from pgmjax.core.labels import GAP
from pgmjax.core.names import Name, Names
from pgmjax.factors.compact.base import SMALL
from pgmjax.factors.cpd import Sample, Weighted
from pgmjax.factors.tables.table_cpd import TableCPD
from pgmjax.learning.directed import CPDProblem, labelled_rows, scattered_cpds
from pgmjax.learning.em import Parameters, is_symmetric, minibatch
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import Fit, Settings
from pgmjax.models.temporal.discrete import SliceEngine, SlicePosteriors
from pgmjax.models.temporal.gaussian_dbn import lowered
from pgmjax.models.temporal.grounding import Grounding
from pgmjax.models.temporal.sequences import Sequences
from pgmjax.models.temporal.switching import SwitchingEngine
from pgmjax.models.temporal.template import Previous, TwoSlices, entries_of, following, plain, pooled
from pgmjax.models.temporal.terms import Collector
from pgmjax.models.temporal.training import (
    Aliases,
    SequenceGroup,
    Slot,
    Training,
    filled,
    log_likelihood,
    naming,
    slots_of,
    times_of,
    updates_of,
)


class Statistics(NamedTuple):
    """By child: a table's expected counts, or the `Weighted` data of a CPD that has continuous variables.

    A CPD that serves in every slice is in `step` alone. A leaf's gaps count for nothing, and nor does an
    impossible sequence. A compact CPD has no entry.
    """

    log_prob: Array
    initial: dict[Name, Any]
    step: dict[Name, Any]
    # Gives what makes a variable's smoothed posterior.
    posterior: Callable[[], Any]


@final
class GroundChain:
    """Some sequences as the chain of a template, which takes other CPDs without being grounded again if it can.

    That is so if they are all tables, each of which is only rearranged to make a term.
    """

    def __init__(self, template: TwoSlices, sequences: Sequences) -> None:
        self.grounding = grounding = Grounding(template, sequences)
        self.shape, self.tables = grounding.chain()
        slots = {id(cpd): slot for slot, cpd in slots_of(template).items()}
        sources = [
            (terms, *term)
            for terms in (grounding.opening, grounding.later)
            for term in zip(terms.sources, terms.scopes, terms.is_log)
        ]
        free = grounding.indices(grounding.hidden)
        sources.append((grounding.whole, grounding.weight_source, free, self.shape.weights_are_logs))
        # For each term that is a CPD's table: its number, the CPD's slot, where its entries are, and if it is logs.
        self.terms: list[tuple[int, Slot, Array, bool]] = []
        for at, (table, (terms, source, free, is_log)) in enumerate(zip(self._arrays(), sources)):
            if source is not None:
                places = _as_table(
                    terms, source[0], source[1], free, np.arange(table.size).reshape(table.shape)
                )
                self.terms.append((at, slots[id(source[0])], places, is_log))
        self.has_only_tables = not grounding.features and _are_tables(slots_of(template))

    def holding(self, template: TwoSlices) -> "GroundChain":
        """The chain of a template that has other numbers. Its `grounding` may still be this one's."""
        cpds, arrays = slots_of(template), self._arrays()
        if not (self.has_only_tables and _are_tables(cpds)):
            return GroundChain(template, self.grounding.sequences)
        for at, slot, places, were_logs in self.terms:
            table, is_log = self.grounding.later.cast(*entries_of(cpds[slot]))
            if is_log != were_logs:
                return GroundChain(template, self.grounding.sequences)
            arrays[at] = arrays[at].copy()
            arrays[at].put(places, table)
        chain, first = copy(self), self.tables.first
        first = first._replace(tables=tuple(arrays[: len(first.tables)]))
        later = tuple(arrays[len(first.tables) : -1])
        chain.tables = self.tables._replace(first=first, tables=later, weights=arrays[-1])
        return chain

    def _arrays(self) -> list[Array]:
        return [*self.tables.first.tables, *self.tables.tables, self.tables.weights]


def _are_tables(cpds: Parameters) -> bool:
    return all(cpd.as_table() for cpd in cpds.values())


def expected_statistics(
    template: TwoSlices, sequences: Sequences, weights: Array = None, chain: GroundChain | None = None
) -> Statistics:
    """Summed over steps and sequences, from one pass each way. Each sequence may have a positive weight."""
    weights = np.ones(sequences.count) if weights is None else weights
    unit, shares = weights.max(), None if (weights == 1).all() else weights / weights.max()
    chain = chain or GroundChain(template, sequences)
    grounding = chain.grounding
    log_total, (first, later, apart, beliefs) = sweep(chain.shape, chain.tables, Ask("counts"), shares)
    posteriors = SlicePosteriors(grounding, True, beliefs, log_total + grounding.offset)
    found = Statistics(posteriors.log_prob, {}, {}, lambda: posteriors)
    cpds = [*template.step.values(), *[c for n, c in template.first.items() if c is not template.step[n]]]

    def home(cpd: Any) -> dict[Name, Any]:
        return found.step if cpd is template.step[cpd.child] else found.initial

    for cpd in cpds:
        if cpd.as_table():
            home(cpd)[cpd.child] = np.zeros(cpd.sizes, grounding.dtype)
    counts = [*first, *later, apart]
    for at, (name, in_step), places, _ in chain.terms:
        totals = found.step if in_step else found.initial
        totals[name] = totals[name] + unit * np.asarray(counts[at]).take(places)

    def weighted(parents: Names, opens: bool = True, goes_on: bool = True) -> tuple[slice, Array]:
        """The steps at which a CPD serves, and its parents' posterior there times each sequence's weight."""
        times = slice(0 if opens else 1, None if goes_on else 1)
        parts = posteriors._parts(*[parents if serves else Names() for serves in (opens, goes_on)])
        parts = parts[not opens : 1 + goes_on] if len(parts) > 1 else [parts[0][times]]
        joint = np.concatenate(parts) if len(parts) > 1 else parts[0]
        if shares is not None or sequences.lengths is not None:
            joint = np.where(grounding.live[times, :, None], joint * weights[:, None], 0)
        return times, joint

    for features in grounding.features:
        found.step.update(zip(features.children, features.counts(weighted(features.discrete)[1])))
    for cpd in [cpd for cpd in cpds if cpd.continuous]:
        times, joint = weighted(
            cpd.discrete, cpd is template.first[cpd.child], cpd is template.step[cpd.child]
        )
        values = grounding.measured(cpd.continuous)[times].reshape(-1, len(cpd.continuous))
        home(cpd)[cpd.child] = Weighted(values, joint.reshape(-1, *cpd.sizes))
    return found


def _as_table(terms: Collector, cpd: TableCPD, scope: Indices, free: Indices, counts: Array) -> Array:
    """An array like a term in the shape of its CPD, without the state that a leaf's gaps pick."""
    layout = (*[index for index in scope if index in terms.known], *free)
    counts = arranger(layout, [tuple([index for index in scope if index in layout])], terms.sizes)(counts)
    return counts.reshape(*cpd.sizes[:-1], -1)[..., : cpd.sizes[-1]]


# --- The expected statistics of a DBN that has hidden linear Gaussian variables.
#
# Each path of the discrete variables counts as a sequence of its own, in proportion to its posterior.


def gaussian_statistics(template: TwoSlices, sequences: Sequences, weights: Array) -> Statistics:
    """Counts for each table, and a `Sample` for each `LinearGaussian`."""
    engine = lowered(template)
    codes = {name: each[None] for name, each in template.scheduled(0, sequences.steps)[0].items()}
    rows, found, modes, shares, log_prob = engine.pairs(sequences, weights)
    if isinstance(engine, SwitchingEngine):
        for name, each in zip(engine.states, engine.codes(modes).T):
            codes[name], codes[Previous(name)] = each.T, np.roll(each.T, 1, 1)
    means, covs = _with_previous(found, rows.values)
    places = {name: at for at, name in enumerate(_both(template))}

    def statistics(cpd: Any, times: slice) -> Any:
        used = np.zeros(shares.shape, bool)
        used[:, times] = shares[:, times] > 0
        states, count = np.zeros(shares.shape, np.intp), prod(cpd.sizes)
        for name, size in zip(cpd.discrete, cpd.sizes):
            states = states * size + codes[name]
        cases = Sample(states[used], shares[used], None)
        if not cpd.continuous:
            return cases.totals(count).reshape(cpd.sizes)
        own = [places[name] for name in cpd.continuous]
        scatter = [[cases.totals(count, covs[..., a, b][used]) for a in own] for b in own]
        return cases._replace(values=means[..., own][used], scatter=np.array(scatter).T)

    def of_slice(cpds: Iterable[tuple[Any, slice]]) -> dict[Name, Any]:
        return {c.child: statistics(c, t) for c, t in cpds if c.as_table() or c.child in places}

    own = {name: cpd for name, cpd in template.first.items() if cpd is not template.step[name]}
    return Statistics(
        log_prob,
        of_slice((cpd, slice(1)) for cpd in own.values()),
        of_slice((cpd, slice(int(name in own), None)) for name, cpd in template.step.items()),
        lambda: engine.smooth(sequences).posterior,
    )


def _both(template: TwoSlices) -> Names:
    names = [name for name in template.variables if name not in template.states]
    return Names([*map(Previous, names), *names])


def _with_previous(found: StateMoments, values: Array) -> tuple[Array, Array]:
    """The (rows, steps) moments of [the slice before, the slice]. What was seen is exact."""
    assert found.pairs is not None
    gaps, size = np.isnan(values), values.shape[-1]
    mean = np.where(gaps, found.mean, values)
    first = np.pad(found.cov[:, :1], [(0, 0), (0, 0), (size, 0), (size, 0)])
    covs = np.concatenate([first, (found.pairs.mT @ found.pairs)[:, :-1]], 1)
    means, gaps = (np.concatenate([np.roll(each, 1, 1), each], -1) for each in (mean, gaps))
    return means, covs * (gaps[..., None] & gaps[..., None, :])


# A start is symmetric if, over so many steps, the observations change no posterior by this much.
_STEPS, _MOVED = 32, 1e-3


@final
class TemplateProblem(CPDProblem):
    """The parameters are CPDs by slot. Of tied rows only the leader is fitted, and `model` copies it.

    With `linear`, some continuous parent is hidden.
    """

    def __init__(
        self,
        training: Training,
        aliases: Aliases,
        frozen: Any,
        pseudo_counts: Any,
        settings: Settings,
        linear: bool = False,
    ) -> None:
        self.training, self.aliases, self.linear = training, aliases, linear
        self.used, self.weight = training.used, training.weight
        start = slots_of(training.template)
        updates = updates_of(training, aliases, frozen, pseudo_counts, settings)
        ties = training.template.ties
        self.leaders = {(name, 1): np.frombuffer(own, np.int32) for name, own in ties if (name, 1) in updates}
        unsettled = [slot for slot in updates if not training.is_complete(start[slot])]
        self._chains: dict[int, GroundChain] = {}
        super().__init__(
            start, updates, unsettled, training.states, (training.groups, training.weights), settings
        )

    def model(self, cpds: Parameters) -> TwoSlices:
        tied = {slot: following(cpds[slot], leaders) for slot, leaders in self.leaders.items()}
        return filled(self.training.template, cpds | tied)

    def log_probs(self, cpds: Parameters, cases: Any) -> Array:
        return jnp.concatenate([SliceEngine(self.model(cpds)).log_prob(group) for group in cases])

    def recorded(self, fit: Fit[Parameters], statistics: Any) -> Fit[Parameters]:
        counts = {slot: self.start[slot].parameter_count for slot in self.updates}
        counts |= {slot: counts[slot] * len(set(own)) // len(own) for slot, own in self.leaders.items()}
        return fit.holding(fit.model, _size=(sum(counts.values()), self.weight))

    def own_rows(self, key: Slot) -> Rows:
        return self.training.rows(times_of(key, self.start))

    def is_counted(self, key: Slot) -> bool:
        """Whether it has gaps, and a table that costs little or that inference makes anyway."""
        cpd = self.start[key]
        is_discrete = all(name in self.states for name in cpd.scope)
        return key in self.unsettled and is_discrete and (self.linear or prod(cpd.sizes) <= SMALL)

    def expected(self, cpds: Parameters, batch: Array | None) -> tuple[float, Any]:
        groups = minibatch(self.training.weighted, batch)
        if batch is not None:
            found = list(map(partial(self._statistics, self.tabulated(cpds), None), groups))
        elif cpds is self.start:
            found = self._at_start
        else:
            found = list(map(partial(self._statistics, self.tabulated(cpds)), count(), groups))
        total = log_likelihood(groups, [each.log_prob for each in found])
        parts = [{(n, at): (each.initial, each.step)[at][n] for n, at in self.counted} for each in found]
        return total, self.pooled(parts) if len(parts) > 1 else parts[0]

    @lazy
    def _at_start(self) -> list[Statistics]:
        return list(
            map(partial(self._statistics, self.tabulated(self.start)), count(), self.training.weighted)
        )

    def _statistics(self, template: TwoSlices, number: int | None, group: SequenceGroup) -> Statistics:
        """A whole group has a `number`, under which its chain is kept for the next iteration."""
        if self.linear:
            return gaussian_statistics(template, group.sequences, group.weights)
        kept = None if number is None else self._chains.get(number)
        chain = kept.holding(template) if kept else GroundChain(template, group.sequences)
        if number is not None and chain.has_only_tables:
            self._chains[number] = chain
        return expected_statistics(template, group.sequences, group.weights, chain)

    def update(self, key: Slot, cpd: Any, statistics: Any) -> tuple[Any, Array]:
        statistics = pooled(statistics, self.leaders[key]) if key in self.leaders else statistics
        with naming(key, self.aliases):
            return super().update(key, cpd, statistics)

    def unseen(self, key: Slot, mask: Array) -> list[tuple[Name, dict[Name, Any]]]:
        name = next(name for name, slots in self.aliases.items() if slots[-1] == key)
        mask = mask.ravel()[self.leaders[key]].reshape(mask.shape) if key in self.leaders else mask
        return labelled_rows(name, self.start[key], mask, self.states)

    def scattered(self, cpds: Parameters, generator: np.random.Generator) -> Parameters:
        rows, found = self.training.rows(), Parameters()
        for later in 0, 1:
            own, updates = ({n: x for (n, at), x in d.items() if at == later} for d in (cpds, self.unsettled))
            moved = scattered_cpds(own, updates, self.states, rows, generator)
            found |= {(name, later): cpd for name, cpd in moved.items()}
        return found

    def is_symmetric(self) -> bool:
        template, sequences = self.training.template, self.training.groups[0]
        parents = set(map(plain, template.parents))
        hidden = [name for name in self.training.hidden if name in parents]
        if not (hidden and self.unsettled) or sequences.ends.sum() < 2:
            return False
        # Impossible sequences are refused here by number, before any posterior is asked of them.
        self.expected(self.start, None)
        posterior, live = self._at_start[0].posterior(), sequences.live

        def steps_of(array: Array) -> Array:
            return np.broadcast_to(array, live.shape + array.shape[2:])[live]

        if is_symmetric([{name: posterior(Names([name]), steps_of) for name in hidden}]):
            return True
        if self.linear or not parents.isdisjoint(sequences.states):
            return False
        # A posterior also varies as the chain forgets its start, so it is held against that of no observations.
        steps = min(_STEPS, sequences.steps)
        codes, values = sequences.codes[:1, :steps], sequences.values[:1, :steps]
        blank = sequences.replace(codes=np.full_like(codes, GAP), values=values + np.nan, lengths=None)
        prior = SliceEngine(template).smooth(blank).posterior
        for name in hidden:
            seen, unseen = (
                each(Names([name]), lambda array: array[:, :steps]) for each in (posterior, prior)
            )
            if abs(seen.values - unseen.values)[live[:, :steps]].max() < _MOVED:
                return True
        return False
