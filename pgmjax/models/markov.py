"""Markov networks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, final

import jax
import networkx as nx

from pgmjax.core.errors import ModelError, listing
from pgmjax.core.names import Name
from pgmjax.factors.block import FactorBlock
from pgmjax.factors.factor import Factor
from pgmjax.factors.table_cpd import TableCPD
from pgmjax.models.model import Model, listed


@dataclass(frozen=True)
class FactorNode:
    """A factor's node in a factor graph. It equals no variable's name, not even a number or a tuple."""

    number: int


@final
@jax.tree_util.register_pytree_node_class
class MarkovNetwork(Model):
    """P(x) in proportion to a product of factors. Every factor counts, even one that is listed twice.

    The variables are those in `states`, in that order, and then the others as they first appear.
    One that is in no factor is uniform.

    >>> MarkovNetwork([Factor(["A", "B"], [[3, 1], [1, 3]])]).query("A", {"B": 1}).values
    array([0.25, 0.75])
    """

    __slots__ = ()

    def __init__(
        self, factors: Iterable[Factor | TableCPD | FactorBlock], states: Mapping[Name, Any] | None = None
    ) -> None:
        tables = listed(factors, (Factor, TableCPD, FactorBlock), "MarkovNetwork")
        self._build([t.to_factor() if isinstance(t, TableCPD) else t for t in tables], states or {}, [])

    @property
    def graph(self) -> nx.Graph:
        """The graph that joins every two variables that share a factor."""
        names, graph = self.variables, nx.Graph()
        graph.add_nodes_from(names)
        for scope in self._product.structure.factor_scopes:
            graph.add_edges_from(combinations([names[variable] for variable in scope], 2))
        return graph

    @property
    def factor_graph(self) -> nx.Graph:
        """The graph that joins each factor, a `FactorNode`, to its variables. Nodes have networkx's `bipartite`."""
        names, graph = self.variables, nx.Graph()
        graph.add_nodes_from(
            ((name, {"states": labels}) for name, labels in self.states.items()), bipartite=0
        )
        for number, scope in enumerate(self._product.structure.factor_scopes):
            graph.add_node(node := FactorNode(number), bipartite=1, factor=self.factors[number])
            graph.add_edges_from((node, names[variable]) for variable in scope)
        return graph

    @classmethod
    def from_factor_graph(cls, graph: nx.Graph, states: Mapping[Name, Any] | None = None) -> "MarkovNetwork":
        """The network of a graph whose factor nodes each have a `factor`, and are joined to exactly its scope."""
        factors = {node: factor for node, factor in graph.nodes(data="factor") if factor is not None}
        for node, factor in factors.items():
            if set(graph[node]) != set(factor.scope):
                raise ModelError(
                    f"node {node} holds {factor.title()}, but is joined to ({listing(graph[node])})"
                )
        declared = {node: labels for node, labels in graph.nodes(data="states") if labels is not None}
        network = cls(list(factors.values()), {**declared, **(states or {})})
        if unknown := [node for node in graph if node not in factors and node not in network.states]:
            raise ModelError(
                f"{listing(unknown)}: a node needs a factor, or states= if it is a variable in none"
            )
        return network
