"""Fitting a product of CPDs: counting where the data are complete, and EM where they are not."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.caching import lazy
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.cpd import ContinuousCPD, Sample, Weighted, standard_form
from pgmjax.factors.tables.table_cpd import from_counts
from pgmjax.learning.em import GROWING, SHARES, EMProblem, Parameters, fit_by_em
from pgmjax.learning.gradient import EXTREME, Coordinates
from pgmjax.learning.rows import Rows
from pgmjax.learning.settings import Fit, Settings
from pgmjax.learning.undirected import starts_symmetric
from pgmjax.learning.updates import Ascent, CPDUpdate, TableUpdate, family_log_probs, updates_for

# A variance that a whole run changes by less than this factor may have started on a plateau.
_STILL = 1.1


class CPDProblem(EMProblem):
    """EM for a dict of CPDs, whether they make a network, a template of time slices or a relational one.

    Each CPD that has free parameters has one of the `updates`, and is `unsettled` if the data have gaps in its
    variables. Most are updated from statistics. A compact one climbs its own term of the likelihood, once, if it
    has that to itself; otherwise it climbs the whole likelihood after each update of the others.
    """

    def __init__(
        self,
        start: Parameters,
        updates: Mapping[Any, Any],
        unsettled: Collection[Any],
        states: Domain,
        data: tuple[Any, Array],
        settings: Settings,
    ) -> None:
        self.start, self.updates, self.states = start, updates, states
        self.data, self.settings, self.count = data, settings, len(data[1])
        self.unsettled = {key: updates[key] for key in unsettled}
        self.counted = [key for key in updates if updates[key].from_statistics or self.is_counted(key)]
        compact = [key for key in updates if key not in self.counted]
        self._own = {key: rows for key in compact if key not in unsettled and (rows := self.own_rows(key))}
        climbing = {key: updates[key] for key in compact if key not in self._own}
        self._ascent = Ascent(start, climbing, self.log_probs) if climbing else None
        self.is_final = not (unsettled or climbing) and all(updates[key].is_exact for key in self.counted)

    @abstractmethod
    def model(self, cpds: Parameters) -> Any:
        """What the CPDs make."""

    @abstractmethod
    def log_probs(self, cpds: Parameters, cases: Any) -> Array:
        """The traceable log-probability of each of the cases in `data`."""

    def own_rows(self, key: Any) -> Rows | None:
        """The rows in which a CPD serves, if the data can be laid out so."""
        return None

    def is_counted(self, key: Any) -> bool:
        """Whether a compact CPD is to be fitted to the expected counts of its table."""
        return False

    def fit(self) -> Fit[Any]:
        """The fitted model. What is frozen comes back as the very same CPD."""
        fit = fit_by_em(self, self.settings)
        # The ascent refers back to this problem, and its compiled code would wait for the garbage collector.
        self._ascent = None
        compact = {key: fit.model[key].settled() for key, u in self.updates.items() if not u.from_statistics}
        return fit.holding(
            self.model(fit.model | compact),
            converged=fit.converged and all(each.converged for each in self._alone.values()),
            unseen=tuple(r for key, mask in fit.unseen if key not in compact for r in self.unseen(key, mask)),
        )

    def tabulated(self, cpds: Parameters) -> Any:
        """The model that an E-step runs on."""
        tables = {key: cpds[key].to_table() for key in self.counted if not self.updates[key].from_statistics}
        return self.model({key: standard_form(cpd) for key, cpd in (cpds | tables).items()})

    def pooled(self, parts: list[Any]) -> Any:
        return {key: _joined([part[key] for part in parts]) for key in self.counted}

    def updated(self, cpds: Parameters, statistics: Any) -> tuple[Parameters, tuple[Any, ...]]:
        moved, unseen = cpds | {key: fit.model[key] for key, fit in self._alone.items()}, {}
        for key in self.counted:
            moved[key], unseen[key] = self.update(key, cpds[key], statistics[key])
        return moved, tuple(unseen.items())

    def update(self, key: Any, cpd: Any, statistics: Any) -> tuple[Any, Array]:
        """One better CPD, and which of its rows had no cases."""
        better, unseen = self.updates[key](cpd, statistics)
        return better, unseen

    def refined(self, cpds: Parameters) -> Parameters:
        return self._ascent.briefly(cpds, *self.data, self.settings) if self._ascent else cpds

    def log_prior(self, cpds: Parameters) -> float:
        return sum(float(each.log_prior(cpds[key])) for key, each in self.updates.items())

    def leaps(self, before: Parameters, after: Parameters) -> Iterator[Parameters]:
        """The CPDs with their tiny, growing probabilities raised: a lot, and then less.

        EM multiplies a probability by a factor, and moves a variance in proportion to its square. So where either
        is tiny, an update gains next to nothing, however far away the maximum is.
        """
        for share in SHARES:
            moved = {}
            for key in self.unsettled:
                if after[key].continuous:
                    continue
                (olds, kinds), news = before[key].fit_arrays(), after[key].fit_arrays()[0]
                olds, news = (list(map(np.asarray, each)) for each in (olds, news))
                raised = [_raised(old, new, kind, share) for old, new, kind in zip(olds, news, kinds)]
                if any(each is not new for each, new in zip(raised, news)):
                    moved[key] = after[key].with_fit_arrays(raised)
            if not moved:
                return
            yield after | moved

    def second_start(self, fitted: Parameters) -> Parameters | None:
        start = self.start
        if any(_is_stuck(start[key], fitted[key]) for key in self.unsettled):
            return self.scattered(start, self.settings.generator(0))
        moved = {
            k: cpd
            for k in self.unsettled
            if (cpd := _moderated(start[k], fitted[k], self.updates[k])) is not None
        }
        return start | moved if moved else None

    def unseen(self, key: Any, mask: Array) -> list[tuple[Name, dict[Name, Any]]]:
        """A CPD's rows that had no cases, by their labels."""
        return labelled_rows(key, self.start[key], mask, self.states)

    @lazy
    def _alone(self) -> dict[Any, Fit[Parameters]]:
        found = {}
        for key, rows in self._own.items():
            if rows.used:
                own, update = {key: self.start[key]}, self.updates[key]
                ascent = Ascent(own, {key: update}, partial(family_log_probs, self.states))
                cases, weights = rows.only(own[key].scope)
                found[key] = ascent(own, cases, weights, self.settings, any_units="real" in update.kinds)
        return found


def labelled_rows(name: Name, cpd: Any, mask: Array, states: Domain) -> list[tuple[Name, dict[Name, Any]]]:
    """The entries of `Fit.unseen` for a mask of a CPD's rows."""
    parents = [parent for parent in cpd.parents if parent in states]
    return [(name, {p: states[p][at] for p, at in zip(parents, row)}) for row in np.argwhere(mask).tolist()]


def _joined(parts: list[Any]) -> Any:
    """One CPD's statistics from several parts of the data."""
    if isinstance(parts[0], Weighted):
        return Weighted(*map(np.concatenate, zip(*parts)))
    if not isinstance(parts[0], Sample):
        return sum(parts)
    states, weights, values = map(np.concatenate, zip(*[part[:3] for part in parts]))
    scatters = [part.scatter for part in parts if part.scatter is not None]
    return Sample(states, weights, values, sum(scatters) if scatters else None)


def _raised(old: Array, new: Array, kind: Kind, share: float) -> Array:
    if kind not in ("rows", "chances"):
        return new
    before, after = (each if kind == "rows" else np.stack([each, 1 - each], -1) for each in (old, new))
    floor = share / after.shape[-1]
    if not (growing := (after > before * GROWING) & (after < floor)).any():
        return new
    rows = from_counts(after, np.where(growing, floor, after), frozen=after == before)[0]
    return rows if kind == "rows" else rows[..., 0]


def _moderated(start: Any, fitted: Any, update: Any) -> Any:
    """A discrete CPD's start without its extremes, or None if it has none. Unmoved entries count as frozen."""
    if start.continuous:
        return None
    (before, kinds), after = start.fit_arrays(), fitted.fit_arrays()[0]
    frozen = list(map(np.equal, before, after))
    if isinstance(update, TableUpdate):
        # An entry that rounds to 1 stays so while the rest of its row moves, and must make room for them.
        frozen = [frozen[0].all(-1, keepdims=True) | (frozen[0] & update.frozen)]
    found = Coordinates(before, kinds, frozen).moderated()
    return None if found is None else start.with_fit_arrays(found)


def _is_stuck(start: Any, fitted: Any) -> bool:
    """Whether a CPD with continuous variables may have started on a plateau, and stayed there."""
    if line := start.as_linear():
        moved = any(map(np.any, map(np.not_equal, jax.tree.leaves(start), jax.tree.leaves(fitted))))
        before, after = line.var, fitted.as_linear().var
        still = (after < before * _STILL) & (before < after * _STILL)
        return bool(len(start.continuous) > 1 and moved and still.any())
    leaves = (
        zip(jax.tree.leaves(start), jax.tree.leaves(fitted), start.leaf_kinds()) if start.continuous else ()
    )
    bounded = [(np.asarray(old), np.asarray(new)) for old, new, (_, kind) in leaves if kind != "real"]
    return any(((old != new) & _is_extreme(old) & _is_extreme(new)).any() for old, new in bounded)


def _is_extreme(numbers: Array) -> Array:
    return (numbers > 0) & (numbers != 1) & (np.minimum(numbers, abs(1 - numbers)) < EXTREME)


class Counted(NamedTuple):
    """What a fitted network's tables rest on, by child: `counts`, `pseudo_counts`, and which entries were `free`.

    The `rows` are kept only if they have gaps, since counts then overstate what is known.
    """

    counts: dict[Name, Array]
    pseudo_counts: dict[Name, Array]
    free: dict[Name, Array]
    rows: Rows | None


@final
class NetworkProblem(CPDProblem):
    """`build` makes a network like this one from its CPDs, and the network's `_expected` is its E-step."""

    def __init__(
        self,
        network: Any,
        build: Callable[[Sequence[Any]], Any],
        rows: Rows,
        frozen: Any,
        pseudo_counts: Any,
        settings: Settings,
    ) -> None:
        if rows.spread and settings.batch_size is not None:
            raise ModelError("cases that are spread over several processes take no batch_size=")
        self.network, self.build, self.rows = network, build, rows
        self.used, self.weight = rows.used, rows.summed(rows.weights.sum)
        start, complete = {cpd.child: network.cpd(cpd.child) for cpd in network.factors}, rows.complete
        updates = updates_for(start, network.states, frozen, pseudo_counts, settings, rows)
        unsettled = [child for child in updates if not complete.issuperset(start[child].scope)]
        super().__init__(start, updates, unsettled, network.states, (rows.cases, rows.weights), settings)

    def model(self, cpds: Parameters) -> Any:
        return self.build(list(cpds.values()))

    def log_probs(self, cpds: Parameters, cases: Any) -> Array:
        return self.model(cpds).log_prob(cases)

    def own_rows(self, key: Any) -> Rows:
        return self.rows

    def expected(self, cpds: Parameters, batch: Array | None) -> tuple[float, Any]:
        rows = self.rows
        rows = rows if batch is None else rows._replace(cases=rows.cases[batch], weights=rows.weights[batch])
        log_likelihood, found = rows.summed(partial(_expected, self.tabulated(cpds), rows, self.counted))
        return log_likelihood, dict(zip(self.counted, found))

    def recorded(self, fit: Fit[Parameters], statistics: Any) -> Fit[Parameters]:
        counted, updates = None, self.updates
        if not self.network.continuous and all(isinstance(each, TableUpdate) for each in updates.values()):
            pseudo_counts = {child: each.pseudo_counts for child, each in updates.items()}
            free = {
                child: ~each.frozen & (self.start[child].log_values > -np.inf)
                for child, each in updates.items()
            }
            counted = Counted(statistics, pseudo_counts, free, self.rows if self.unsettled else None)
        # Only the network knows the labels by which a CPD may name its parents' states.
        size = self.network._parameter_count(updates), float(self.weight)
        return fit.holding(fit.model, _size=size, _counted=counted)

    def scattered(self, cpds: Parameters, generator: np.random.Generator) -> Parameters:
        return scattered_cpds(cpds, self.unsettled, self.states, self.rows, generator)

    def is_symmetric(self) -> bool:
        rows = self.rows
        if not (self.unsettled and rows.hidden):
            return False
        # Impossible rows are refused here by name, before any posterior is asked of them.
        rows.summed(partial(_expected, self.network, rows, ()))
        return bool(rows.summed(partial(starts_symmetric, self.network, rows)))


def _expected(network: Any, rows: Rows, children: Collection[Name]) -> tuple[float, list[Any]]:
    log_likelihood, statistics = network._expected(rows, children)
    return log_likelihood, [statistics[child] for child in children]


# --- Seeded starts for the CPDs that touch a hidden variable.

# How many rows are completed, and the share of them whose hidden state is drawn blindly.
_DRAWS, _BLIND = 2000, 0.05


def scattered_cpds(
    cpds: dict[Name, Any],
    updates: Mapping[Name, CPDUpdate],
    states: Domain,
    rows: Rows,
    generator: np.random.Generator,
) -> dict[Name, Any]:
    """Discrete CPDs are drawn at random. Others need the data's scale, so they are fitted to rows with guesses."""
    hidden, found, columns = set(rows.hidden), dict(cpds), None
    for child, update in updates.items():
        cpd = cpds[child]
        if hidden and hidden.isdisjoint(cpd.scope):
            continue
        if not cpd.continuous:
            found[child] = update.scattered(cpd, generator)
            continue
        # A hidden variable's own scale is arbitrary, and a hidden leaf has nothing to be fitted to.
        if child not in hidden or child in states or len(cpd.continuous) > 1:
            columns = columns or _completed(cpds, rows, states, generator)
            found[child] = update(cpd, _sample(cpd, columns, rows))[0]
    return found


def _sample(cpd: ContinuousCPD, columns: dict[Name, Array], rows: Rows) -> Sample:
    """The completed rows and, lightly, every row in every state, so that a rare value does not get a zero."""
    codes = np.ravel_multi_index([columns[name] for name in cpd.discrete], cpd.sizes) if cpd.sizes else 0
    parts: list[tuple[Array, Array, Array]] = [
        (
            np.broadcast_to(codes, _DRAWS),
            np.ones(_DRAWS),
            np.column_stack([columns[n] for n in cpd.continuous]),
        )
    ]
    if not cpd.as_linear():
        (cases, weights), count = rows.only(cpd.continuous), prod(cpd.sizes)
        weights = weights * (_BLIND * _DRAWS / weights.sum() / count)
        parts += [(np.full(len(weights), state), weights, cases.values) for state in range(count)]
    numbers, weights, values = map(np.concatenate, zip(*parts))
    kept = ~(np.isnan(values).all(1) if cpd.is_vector else np.isnan(values).any(1))
    return Sample(numbers[kept], weights[kept], values[kept])


def _completed(
    cpds: dict[Name, Any], rows: Rows, states: Domain, generator: np.random.Generator
) -> dict[Name, Array]:
    """Some rows' columns, in which a hidden state is a cluster and a hidden value is a noisy projection."""
    cases = rows.cases[generator.choice(len(rows.weights), _DRAWS, p=rows.weights / rows.weights.sum())]
    columns = {
        name: np.where(codes < 0, generator.integers(len(states[name]), size=_DRAWS), codes)
        for name, codes in zip(cases.variables, cases.codes.T)
    }
    values = np.ma.masked_invalid(np.zeros((_DRAWS, 1)) if cases.values is None else cases.values)
    columns.update(zip(cases.continuous, values.filled(np.nan).T))
    points = ((values - values.mean(0)) / values.std(0)).filled(0)
    for name in rows.hidden:
        if name in states:
            columns[name] = _clusters(points, len(states[name]), generator)
        else:
            projection = points @ generator.standard_normal(points.shape[1])
            columns[name] = (
                projection / (projection.std() or 1) + generator.standard_normal(_DRAWS)
            ) / 2**0.5
            # A root keeps its CPD, so its values must be on that one's scale.
            if name in cpds and (line := cpds[name].as_linear()) and len(line.continuous) == 1:
                columns[name] = np.mean(line.intercept) + np.mean(line.std) * columns[name]
    return columns


def _clusters(points: Array, count: int, generator: np.random.Generator) -> Array:
    """Each point's nearest of some centres, which are drawn far from one another as k-means++ draws them."""
    nearest, distances = np.zeros(len(points), int), np.full(len(points), np.inf)
    for state in range(count):
        chances = distances / distances.sum() if state and distances.any() else None
        own = ((points - points[generator.choice(len(points), p=chances)]) ** 2).sum(1)
        nearest, distances = np.where(own < distances, state, nearest), np.minimum(own, distances)
    return np.where(
        generator.random(len(points)) < _BLIND, generator.integers(count, size=len(points)), nearest
    )
