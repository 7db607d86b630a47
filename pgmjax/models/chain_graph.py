"""Chain graphs: a directed network of conditional random fields."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple, final

import networkx as nx
import numpy as np

from pgmjax.core.aliases import StateLabels
from pgmjax.core.arrays import is_traced, joint_states
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing, suggestion
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name, Names
from pgmjax.core.options import options
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.factors.tables.factor import Factor, Table
from pgmjax.graph import Component, chain_components
from pgmjax.graph.graphs import new_graph
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.undirected import Lowered


class _ComponentLayout(NamedTuple):
    """Numbers of variables and of factors: the arcs, and each component's nodes and factors."""

    arcs: tuple[tuple[int, int], ...]
    components: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


@final
@documented
class ChainGraph(Lowered):
    """A model with both directed and undirected edges: a directed network of conditional random fields.

    P(x) is a product over the chain components, each normalised for every state of its parents.

    Args:
        graph: A networkx graph with no partly directed cycle. In a `DiGraph`, an undirected edge is both arcs.
        factors: The tables. Each belongs to the last component that it touches, and its variables must be joined in
            the graph or be parents of that component.

    Attributes:
        potentials: The factors as they were given, as a `MarkovNetwork`.

    Example:
        >>> factors = [pj.Factor("A", [7, 3]), pj.Factor(["A", "B"], [[9, 1], [1, 1]])]
        >>> factors.append(pj.Factor(["B", "C"], np.eye(2)))
        >>> pj.ChainGraph(nx.DiGraph(["AB", "BC", "CB"]), factors).query("A").values
        array([0.7, 0.3])
    """

    _FROZEN = MarkovNetwork._FROZEN
    _leaves = ("potentials",)
    # The factors as they were given, as a network.
    potentials: MarkovNetwork

    def __init__(
        self,
        graph: nx.Graph,
        factors: Iterable[Table | FactorBlock],
        states: StateLabels | None = None,
    ) -> None:
        components, potentials = chain_components(graph), MarkovNetwork(factors, states)
        domain = potentials.states
        for name in domain:
            if name not in graph:
                raise ModelError(f"{name!r} is not a node of the graph.{suggestion(name, graph)}")
        if unknown := [name for name in graph if name not in domain]:
            raise ModelError(f"{listing(unknown)}: a node needs a factor, or states= if it is in none")
        home = {name: at for at, component in enumerate(components) for name in component.nodes}
        owned = defaultdict(list)
        for number, factor in enumerate(potentials.factors):
            if not factor.scope:
                raise ModelError(f"factor {number} has no variables, so it belongs to no component")
            at = max(home[name] for name in factor.scope)
            _check_complete(graph, components[at], factor)
            owned[at].append(number)
        arcs = [(domain.numbers[a], domain.numbers[b]) for a in graph for b in graph[a]]
        parts = [(domain.numbered(each.nodes), tuple(owned[at])) for at, each in enumerate(components)]
        self._hold((potentials,), potentials._variables, _ComponentLayout(tuple(sorted(arcs)), tuple(parts)))
        if not is_traced(potentials):
            self.to_markov()

    @property
    def factors(self) -> Sequence[Table]:
        """The factors as they were given. `to_markov` adds each component's 1/Z."""
        return self.potentials.factors

    @property
    def graph(self) -> nx.DiGraph:
        """The chain graph, in which an undirected edge is both arcs."""
        names = self.variables
        return new_graph(names, ((names[a], names[b]) for a, b in self._layout.arcs), directed=True)

    @property
    def components(self) -> list[Component]:
        """The chain components, each with its `nodes` and `parents`. A component comes after those of its parents."""
        return chain_components(self.graph)

    def _leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return self.potentials._leaf_kinds()

    def _lower(self) -> MarkovNetwork:
        factors: list[Any] = list(self.factors)
        divisors = [
            _divisor(self.states, self.states.subset(nodes).names, [factors[at] for at in own])
            for nodes, own in self._layout.components
        ]
        return MarkovNetwork(factors + divisors, self.states)


def _check_complete(graph: nx.Graph, component: Component, factor: Table | CompactCPD) -> None:
    for a, b in combinations(factor.scope, 2):
        if (
            graph.has_edge(a, b)
            or graph.has_edge(b, a)
            or (a in component.parents and b in component.parents)
        ):
            continue
        raise ModelError(
            f"{factor.title()} belongs to the component ({listing(component.nodes)}), "
            f"but {a} and {b} are neither joined nor both its parents"
        )


def _divisor(domain: Domain, nodes: Names, factors: list[Factor]) -> Factor:
    """1/Z of a component, for each state of the parents that its factors name."""
    names = list(dict.fromkeys([*nodes, *[name for factor in factors for name in factor.scope]]))
    parents = domain.subset(domain.numbered(names[len(nodes) :]))
    rows, title = prod(parents.sizes), f"the component ({listing(nodes)})"
    check_tables_fit(f"normalising {title}", rows * len(names), parents.names, "Give it fewer parents.")
    codes = joint_states(parents.sizes, np.int32).T
    with options(dtype="float64"), without_row_warnings():
        network = MarkovNetwork(factors, domain.subset(domain.numbered(names)))
        log_z = network.log_partition(Cases(parents.names, codes))
    if not is_traced(log_z) and (log_z == -np.inf).any():
        state = [f"{name}={parents[name][at]}" for name, at in zip(parents, codes[log_z.argmin()])]
        where = f" given {listing(state)}" if state else ""
        raise ModelError(f"every state of {title} has weight zero{where}, so it cannot be normalised")
    return Factor(parents.names, log_values=-log_z.reshape(parents.sizes))
