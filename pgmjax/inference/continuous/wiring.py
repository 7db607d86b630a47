"""Which CPDs of a network a question needs, and how its linear Gaussian ones fall into independent groups."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from math import prod
from typing import NamedTuple, final

import numpy as np

from pgmjax.contraction.gaussian.pattern import Pattern
from pgmjax.contraction.network import Indices, strides, volume
from pgmjax.core.arrays import Array
from pgmjax.core.errors import TooLarge, listing
from pgmjax.core.lazy import lazy
from pgmjax.core.names import Name, Names
from pgmjax.inference.continuous.given import Asked, Given, Variables

# The most numbers that a group may have for one case, over all of its components.
_MOST = 2**25


class Line(NamedTuple):
    """A linear Gaussian CPD, which is one row of a square-root form: its variables, with the child last."""

    discrete: Indices
    continuous: Indices
    # Where its intercepts and spreads, and its weights, start among those of all such CPDs.
    start: int
    weights: int


class Group(NamedTuple):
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

    def known(self, given: Given) -> list[Name]:
        """Every variable that something is known of."""
        discrete, continuous = tuple(self.variables.discrete.names), tuple(self.variables.continuous.names)
        measured = np.flatnonzero(given.observed.fixed | given.observed.gappy).tolist()
        return [discrete[v] for v in given.evidence.variables] + [continuous[v] for v in measured]

    def ancestors(self, names: Iterable[Name]) -> set[Name]:
        """Some variables and their ancestors. The CPDs of all others are barren."""
        found = set(names)
        waiting = list(found)
        while waiting:
            new = [parent for parent in self.parents[waiting.pop()] if parent not in found]
            found.update(new)
            waiting += new
        return found

    def groups(self, given: Given, asked: Asked, together: bool) -> list[Group]:
        """The groups that a question needs. If its continuous variables go `together`, they are in the first."""
        places = {variable: at for at, variable in enumerate(given.evidence.hard)}
        return [
            self._group(scope, lines, places, asked.continuous if together and not at else ())
            for at, (scope, lines) in enumerate(self.by_scope(given, asked, together).items())
        ]

    def by_scope(self, given: Given, asked: Asked, together: bool) -> dict[Indices, list[Line]]:
        """Lines that share a free variable go in one group, and so do those with the same discrete parents."""
        needed, hard = self.ancestors([*self.known(given), *asked.names]), set(given.evidence.hard)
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

    def _group(self, scope: Indices, lines: list[Line], places: dict[int, int], also: Indices) -> Group:
        domain = self.variables.discrete
        columns = np.array([v for line in lines for v in line.continuous], np.intp)
        shape, counts = (
            [domain.sizes[v] for v in scope],
            np.array([len(line.continuous) for line in lines], np.intp),
        )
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
        position = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        # The child's own coefficient is the same in every state, and is kept after all the weights.
        is_child = position == counts[rows] - 1
        return Group(
            scope,
            variables,
            Pattern(len(variables), rows, variables.searchsorted(columns), len(lines)),
            starts,
            offsets.reshape(len(lines), prod(shape)),
            np.array(switches, np.intp).reshape(-1, 3).T,
            np.where(is_child, -1, first[rows] + position),
            np.where(is_child, 0, counts[rows] - 1),
        )
