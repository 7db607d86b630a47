"""A list of CPDs, some of which involve continuous variables, as the verbs need it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from math import hypot, log, prod
from typing import Any, NamedTuple, final

import numpy as np

from pgmjax.contraction.gaussian.integrate import weight_of
from pgmjax.contraction.gaussian.pattern import Lines, Pattern
from pgmjax.contraction.network import Indices, strides, volume
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.arrays import (
    Array,
    is_traced,
    marked_unless,
    namespace,
    nan_where,
    origins,
    traced_dtype,
    unshared,
    within_runs,
)
from pgmjax.core.caching import PLANS, lazy
from pgmjax.core.errors import TooLarge, UnobservedParent, listing
from pgmjax.core.labels import GAP, picked
from pgmjax.core.matrices import LOG_2PI, add_at
from pgmjax.core.names import Name, Names
from pgmjax.factors.cpd import ContinuousCPD
from pgmjax.inference.continuous.joint import Joint, LogTable, Part
from pgmjax.inference.evidence import Asked, Evidence, Variables
from pgmjax.inference.product import Product

# The most numbers that a group may have for one case, over all of its components.
_MOST = 2**25


class Line(NamedTuple):
    """A linear Gaussian CPD, which is one row of a square-root form: its variables, with the child last."""

    discrete: Indices
    continuous: Indices
    # Where its intercepts and spreads, and its weights, start among those of all such CPDs.
    start: int
    weights: int


class LineGroup(NamedTuple):
    """Lines that are integrated together, for each joint state of the discrete variables in `scope`."""

    scope: Indices
    variables: Array
    pattern: Pattern
    # (lines,) and (lines, joint states): a line's first state, and how far on each component finds its own.
    starts: Array
    offsets: Array
    # For each observed discrete parent of a line: the line, the parent's place in the codes, and its stride.
    switches: Array
    # For each entry, where its weight stands in the first state, and the step to the next state.
    weights: Array
    steps: Array


@final
class Wiring:
    """All that is static about a network. `linear` gives the (discrete, continuous) variables of each such CPD."""

    def __init__(
        self, variables: Variables, parents: Mapping[Name, Names], linear: Sequence[tuple[Names, Names]]
    ) -> None:
        self.variables, self.parents = variables, parents
        self.lines: dict[Name, Line] = {}
        discrete, continuous, start, weights = variables.discrete, variables.continuous.numbers, 0, 0
        for switches, names in linear:
            line = Line(
                discrete.numbered(switches), tuple([continuous[name] for name in names]), start, weights
            )
            self.lines[tuple(names)[-1]] = line
            states = volume(line.discrete, discrete.sizes)
            start, weights = start + states, weights + states * (len(names) - 1)
        self._key = variables.names, discrete, tuple(parents.items()), tuple(self.lines.items())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Wiring) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash(tuple(self.lines.values()))

    @lazy
    def places(self) -> dict[Name, int]:
        """Where each variable's CPD stands among those given."""
        return {name: at for at, name in enumerate(self.parents)}

    @lazy
    def order(self) -> list[Name]:
        """The variables, parents first."""
        return list(TopologicalSorter(self.parents).static_order())

    def known(self, given: Evidence) -> list[Name]:
        """Every variable that something is known of."""
        discrete, continuous = tuple(self.variables.discrete.names), tuple(self.variables.continuous.names)
        measured = np.flatnonzero(given.observed.fixed | given.observed.gappy).tolist()
        return [discrete[v] for v in given.variables] + [continuous[v] for v in measured]

    def ancestors(self, names: Iterable[Name]) -> set[Name]:
        """Some variables and their ancestors. The CPDs of all others are barren."""
        found = set(names)
        waiting = list(found)
        while waiting:
            new = [parent for parent in self.parents[waiting.pop()] if parent not in found]
            found.update(new)
            waiting += new
        return found

    def groups(self, given: Evidence, asked: Asked, together: bool) -> list[LineGroup]:
        """The groups that a question needs. If its continuous variables go `together`, they are in the first."""
        places = {variable: at for at, variable in enumerate(given.hard)}
        return [
            self._group(scope, lines, places, asked.continuous if together and not at else ())
            for at, (scope, lines) in enumerate(self.by_scope(given, asked, together).items())
        ]

    def by_scope(self, given: Evidence, asked: Asked, together: bool) -> dict[Indices, list[Line]]:
        """Lines that share a free variable go in one group, and so do those with the same discrete parents."""
        needed, hard = self.ancestors([*self.known(given), *asked.names]), set(given.hard)
        lines = [line for child, line in self.lines.items() if child in needed]
        if len(hard) == len(self.variables.discrete):
            return {(): lines} if lines or together else {}
        free = (~given.observed.fixed).tolist()
        # One more variable stands for the question, and is joined to those that must go together.
        roots = list(range(len(free) + 1))

        def root(variable: int) -> int:
            while roots[variable] != variable:
                roots[variable] = variable = roots[roots[variable]]
            return variable

        linked = [[v for v in line.continuous if free[v]] for line in lines]
        for members in [*linked, [len(free), *[v for v in asked.continuous if free[v] and together]]]:
            for variable in members[1:]:
                roots[root(variable)] = root(members[0])
        keys = [root(members[0]) if members else -1 - at for at, members in enumerate(linked)]
        parents: dict[int, set[int]] = defaultdict(set)
        for key, line in zip(keys, lines):
            parents[key].update(line.discrete)
        scopes = {key: tuple(sorted(each - hard)) for key, each in parents.items()}
        merged: dict[Indices, list[Line]] = {scopes.get(root(len(free)), ()): []} if together else {}
        for key, line in zip(keys, lines):
            merged.setdefault(scopes[key], []).append(line)
        return merged

    def _group(self, scope: Indices, lines: list[Line], places: dict[int, int], also: Indices) -> LineGroup:
        domain = self.variables.discrete
        columns = np.array([v for line in lines for v in line.continuous], np.intp)
        shape = [domain.sizes[v] for v in scope]
        counts = np.array([len(line.continuous) for line in lines], np.intp)
        if prod(shape) * len(columns) > _MOST and scope:
            raise TooLarge(
                f"the exact answer has a Gaussian for each of the {prod(shape):,} joint states of "
                f"{listing([domain.names[v] for v in scope])}, which are parents of continuous variables that "
                "are joined and not always observed. Observe some of them, or ask about fewer variables."
            )
        states = dict(zip(scope, np.indices(shape, np.int32, sparse=True)))
        offsets, switches = np.zeros((len(lines), *shape), np.int32), []
        for at, line in enumerate(lines):
            for parent, step in strides(line.discrete, domain.sizes).items() if line.discrete else ():
                if parent in places:
                    switches.append((at, places[parent], step))
                else:
                    offsets[at] += step * states[parent]
        variables = np.union1d(columns, np.array(also, np.intp))
        rows = np.arange(len(lines)).repeat(counts)
        starts, first = np.array([line[2:] for line in lines], np.intp).reshape(-1, 2).T
        position = within_runs(counts)
        # The child's own coefficient is the same in every state, and is kept after all the weights.
        is_child = position == counts[rows] - 1
        return LineGroup(
            scope,
            variables,
            Pattern(len(variables), rows, variables.searchsorted(columns), len(lines)),
            starts,
            offsets.reshape(len(lines), prod(shape)),
            np.array(switches, np.intp).reshape(-1, 3).T,
            np.where(is_child, -1, first[rows] + position),
            np.where(is_child, 0, counts[rows] - 1),
        )


# Forming the information matrix loses about this factor in precision at most, or else it is not formed.
_STIFF = 1e6

# Totals are found for so many densities at a time, or for a few rows.
_DENSITIES, _FEW_ROWS = 2**20, 64


class LinearNumbers(NamedTuple):
    """The parameters of all linear Gaussian CPDs in every state, end to end."""

    intercepts: Array
    stds: Array
    weights: Array


@final
class HybridProduct(Joint):
    """In the discrete `product`, a child of continuous parents is uniform, and its table here makes up for that.

    If `relaxed`, those tables are left out. What remains can always be sampled exactly.
    """

    normalised = True

    def __init__(
        self, wiring: Wiring, product: Product | None, cpds: Sequence[ContinuousCPD], relaxed: bool = False
    ) -> None:
        self.wiring, self.variables, self.product, self.cpds = wiring, wiring.variables, product, cpds
        self.linear = [line for cpd in cpds if (line := cpd.as_linear())]
        others = [cpd for cpd in cpds if cpd.child not in wiring.lines]
        numbers = self.variables.continuous.numbers
        self.leaves = {numbers[cpd.child]: cpd for cpd in others if cpd.child in numbers}
        self.switches = {} if relaxed else {cpd.child: cpd for cpd in others if cpd.child not in numbers}
        self._numbers = self._end_to_end()
        self._stiff = is_traced(self._numbers) or self._is_stiff()

    def parts(self, given: Evidence, asked: Asked, together: bool = False) -> list[Part]:
        _, fixed, gappy = given.observed
        known = given.hard, tuple(given.variables), fixed.tobytes(), gappy.tobytes()
        key = self.wiring, known, asked.discrete, asked.continuous, together
        groups = PLANS.get(key, lambda: self.wiring.groups(given, asked, together), weight_of(len(fixed)))
        return [self._part(group, given.codes) for group in groups]

    def components(self, given: Evidence, asked: Asked) -> int:
        if len(sizes := self.variables.discrete.sizes) == len(given.hard):
            return 1
        return max([volume(scope, sizes) for scope in self.wiring.by_scope(given, asked, False)], default=1)

    def rows_at_once(self, given: Evidence) -> int:
        if given.rows <= _FEW_ROWS:
            return given.rows
        # Each row has a density for each component.
        most = max(_FEW_ROWS, _DENSITIES // self.components(given, Asked()))
        tracers = () if self.product is None else self.product.tracers
        return given.rows if most >= given.rows or is_traced(self.cpds, tracers, given) else most

    def tables(self, given: Evidence, asked: Asked) -> list[LogTable]:
        known = given.observed.fixed | given.observed.gappy
        found = [self._table(cpd, given) for leaf, cpd in self.leaves.items() if known[leaf]]
        for cpd, matters in self.needed_switches(given, asked):
            found.append(self._table(cpd, given, matters))
        return found

    def needed_switches(self, given: Evidence, asked: Asked) -> list[tuple[ContinuousCPD, Array]]:
        """The discrete children of continuous parents that bear on a question, and the rows in which they do."""
        if not self.switches:
            return []
        wiring, known = self.wiring, self.wiring.known(given)
        numbers, found = self.variables.discrete.numbers, []
        needed = wiring.ancestors([*known, *asked.names])
        above = {parent for name in needed for parent in wiring.parents[name]}.union(asked.names)
        for child, cpd in self.switches.items():
            if child in needed:
                always = child in above or numbers[child] in given.soft
                found.append((cpd, np.True_ if always else given.codes[given.lines[numbers[child]]] != GAP))
        return found

    def stages(self, given: Evidence) -> list[Asked]:
        """A child of continuous parents is drawn after them, unless it bears on the evidence."""
        # One that has gaps bears on the evidence only in the other rows, which need no draw of it.
        later = self.switches.keys() & picked(self.variables.discrete.names, given.gappy)
        known = [
            each
            for name in self.wiring.known(given)
            for each in (self.wiring.parents[name] if name in later else [name])
        ]
        depths = dict.fromkeys(self.wiring.ancestors(known), 0)
        for name in self.wiring.order:
            deepest = max([depths[parent] for parent in self.wiring.parents[name]], default=0)
            depths.setdefault(name, deepest + (name in self.switches))
        stages: list[list[Name]] = [[] for _ in range(max(depths.values()) + 1)]
        for name in self.variables.names:
            stages[depths[name]].append(name)
        return [self.variables.asked(names) for names in stages]

    def mixed_variables(self, given: Evidence) -> Array:
        import networkx as nx

        wiring, continuous = self.wiring, self.variables.continuous
        fixed, informed = set(self.variables.fixed_in(given)), wiring.ancestors(wiring.known(given))
        influence = nx.DiGraph()
        for child in continuous:
            for parent in set(wiring.parents[child]) - fixed:
                influence.add_edge(parent, child)
                # Evidence at or below a child ties it to its parents in both directions.
                if child in informed:
                    influence.add_edge(child, parent)
        drawn = [name for name in self.variables.discrete if name in influence]
        reached = {name for layer in nx.bfs_layers(influence, drawn) for name in layer} - fixed
        return np.array([name in reached for name in continuous], bool)

    def _table(self, cpd: ContinuousCPD, given: Evidence, matters: Array = None) -> LogTable:
        """A CPD at its observed values. In a row with a gap it is barren, unless it `matters` there."""
        discrete = self.variables.discrete
        columns = np.array(self.variables.continuous.numbered(cpd.continuous))
        values, fixed, gappy = (each[columns] for each in given.observed)
        xp, scope = namespace(values), discrete.numbered(cpd.discrete)
        gaps = xp.isnan(values).any(0)
        # The stand-in for a gap is no count, since a count's density can have an infinite slope.
        at = xp.where(gaps[None], 0.5, values).T, tuple(discrete.labels[v] for v in scope)
        table, zeros = (
            cpd.log_table_and_zeros(*at) if scope and is_traced(cpd) else (cpd.log_table(*at), None)
        )
        table, xp = table.reshape(len(gaps), prod(cpd.sizes)).T, namespace(table, values, matters)
        if zeros is not None:
            zeros = xp.where(gaps[None], 1, zeros.reshape(len(gaps), prod(cpd.sizes)).T)
        if matters is None:
            # Only a trace can bring a gap into a column that is meant to have none.
            table = nan_where(gaps[None], table) if fixed.all() else xp.where(gaps[None], 0, table)
            return LogTable(scope, table, zeros)
        lost = gaps & matters
        if (not (fixed | gappy).all() and np.ndim(matters) == 0) or (not is_traced(lost) and lost.any()):
            row = 0 if is_traced(lost) or not len(lost) else int(lost.argmax())
            index, many = given.index, bool(given.shape)
            raise UnobservedParent(
                f"{f'row {row if index is None else index[row]}: ' * many}{cpd.child} is a discrete child of "
                f"{listing(cpd.continuous)}, so the answer is exact only with that observed."
            )
        table = xp.where(gaps[None], 0, table + log(cpd.sizes[-1]))
        return LogTable(scope, table * nan_where(lost, 1).astype(table.dtype)[None], zeros)

    def _part(self, group: LineGroup, codes: Array) -> Part:
        """Each line is (child - weights·parents - intercept) / std, in each component and perhaps each row."""
        states = group.offsets[..., None]
        if group.switches.size:
            line, place, step = group.switches
            check_result_fits(4 * len(group.weights) * states.shape[1] * codes.shape[1])
            empty = namespace(codes).zeros((len(states), codes.shape[1]), np.int32)
            states = states + add_at(empty, line, codes[place] * step[:, None].astype(np.int32))[:, None]
        numbers, rows = self._numbers, unshared(group.pattern.rows)
        if (xp := namespace(states, *numbers)) is not np:
            numbers = LinearNumbers._make(
                xp.asarray(unshared(each), traced_dtype(states, *numbers)) for each in numbers
            )
        own = group.starts[:, None, None] + states
        weights = numbers.weights[group.weights[:, None, None] + group.steps[:, None, None] * states[rows]]
        stds = numbers.stds[own]
        form = Lines(-weights, numbers.intercepts[own], stds).form(pattern := group.pattern)
        if self._ties is not None:
            _, first, copies = np.unique(self._ties[group.weights], return_index=True, return_inverse=True)
            ties = np.where(group.weights < 0, np.arange(len(copies)), first[copies])
            if (ties != np.arange(len(ties))).any():
                form = form._replace(
                    pattern=Pattern(pattern.size, rows, pattern.columns, pattern.height, ties)
                )
        log_scale = -xp.log(stds).sum(0) - len(stds) * LOG_2PI / 2
        return Part(group.scope, group.variables, form, log_scale, self._stiff)

    @lazy
    def _ties(self) -> Array | None:
        """For each traced weight, the place of the first that is the same number in every state."""
        if not is_traced(self._numbers.weights):
            return None
        ties, places = np.arange(len(self._numbers.weights)), dict[Any, int]()
        for cpd in self.linear:
            start, count, own = (
                self.wiring.lines[cpd.child].weights,
                len(cpd.continuous) - 1,
                origins(cpd.weights),
            )
            for at in range(count):
                if None not in (states := own[at::count]):
                    key = cpd.discrete if len(states) > 1 else (), *states
                    ties[start + at] = places.setdefault(key, start + at)
        return ties

    def _end_to_end(self) -> LinearNumbers:
        dtype = traced_dtype([(cpd.intercept, cpd.weights, cpd.spread) for cpd in self.linear])
        xp: Any = (
            np
            if dtype is None
            else namespace(
                *[each for cpd in self.linear for each in (cpd.intercept, cpd.weights, cpd.spread)]
            )
        )

        def flat(arrays: list[Array], axes: int, last: float) -> Array:
            full = [
                xp.broadcast_to(array, cpd.sizes + array.shape[array.ndim - axes :]) if cpd.sizes else array
                for cpd, array in zip(self.linear, arrays)
            ]
            return xp.concatenate([*full, np.array([last])], axis=None, dtype=dtype or float)

        intercepts = flat([cpd.intercept for cpd in self.linear], 0, 0)
        weights = flat([cpd.weights for cpd in self.linear], 1, -1)
        stds = flat([cpd.std for cpd in self.linear], 0, 1)
        valid = (
            ((stds > 0) & (stds < np.inf)).all() & xp.isfinite(weights).all() & xp.isfinite(intercepts).all()
        )
        return LinearNumbers(intercepts, marked_unless(valid, stds), weights)

    def _is_stiff(self) -> bool:
        """Whether a variable's prior variance times its information may be large. Evidence only lessens it."""
        numbers, sizes, lines = self._numbers, self.variables.discrete.sizes, self.wiring.lines
        stds, weights = numbers.stds.tolist(), abs(numbers.weights).tolist()
        spreads, information = [0.0] * len(self.variables.continuous), [0.0] * len(self.variables.continuous)
        for line in [lines[name] for name in self.wiring.order if name in lines]:
            *parents, child = line.continuous
            states, count = prod([sizes[v] for v in line.discrete]), len(parents)
            own, inherited = stds[line.start : line.start + states], 0.0
            sharpest = 1 / min(own)
            for at, parent in enumerate(parents):
                weight = max(weights[line.weights + at : line.weights + states * count : count])
                inherited += weight * spreads[parent]
                information[parent] += (weight * sharpest) * (weight * sharpest)
            spreads[child], information[child] = hypot(max(own), inherited), sharpest * sharpest
        return not all(spread * spread * total < _STIFF for spread, total in zip(spreads, information))
