"""Bayesian networks."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, final

import jax
import networkx as nx
import numpy as np

from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.labels import GAP
from pgmjax.core.names import Name
from pgmjax.factors.table_cpd import TableCPD
from pgmjax.graph.graphs import Edge
from pgmjax.models.context import separated, spurious_edges
from pgmjax.models.markov import MarkovNetwork
from pgmjax.models.model import Model, listed


@final
@jax.tree_util.register_pytree_node_class
class BayesianNetwork(Model):
    """P(x) as a product of one CPD for each variable, whose parents form no cycle.

    The variables are in the order of `states` if that names them all, and otherwise of the CPDs.

    >>> rain, wet = TableCPD("rain", [], [0.8, 0.2]), TableCPD("wet", ["rain"], [[0.9, 0.1], [0.4, 0.6]])
    >>> BayesianNetwork([rain, wet]).query("rain", {"wet": 1}).values
    array([0.4, 0.6])
    """

    __slots__ = ()

    def __init__(self, cpds: Iterable[TableCPD], states: Mapping[Name, Any] | None = None) -> None:
        cpds, states = listed(cpds, (TableCPD,), "BayesianNetwork"), states or {}
        parents: dict[Name, tuple[Name, ...]] = {}
        for cpd in cpds:
            if cpd.child in parents:
                raise ModelError(f"{cpd.child} has two CPDs")
            parents[cpd.child] = cpd.parents
        for place, names in [
            *[(f"a parent of {child}", names) for child, names in parents.items()],
            ("in states=", states),
        ]:
            for name in names:
                if name not in parents:
                    raise ModelError(f"{name!r} is {place}, but has no CPD.{suggestion(name, parents)}")
        try:
            TopologicalSorter(parents).prepare()
        except CycleError as error:
            raise ModelError(f"the parents form a cycle: {' -> '.join(map(str, error.args[1]))}") from None
        self._build(list(cpds), states, list(states if len(states) == len(parents) else parents))

    @property
    def graph(self) -> nx.DiGraph:
        """The DAG, with an edge from each parent to its child."""
        names, graph = self.variables, nx.DiGraph()
        graph.add_nodes_from(names)
        for *parents, child in self._product.structure.factor_scopes:
            graph.add_edges_from((names[parent], names[child]) for parent in parents)
        return graph

    @property
    def parameter_count(self) -> int:
        """How many of the CPDs' entries are free."""
        return sum(self.cpd(name).parameter_count for name in self.variables)

    def cpd(self, variable: Name) -> TableCPD:
        """The CPD of a variable."""
        cpd = self.factors[self._product.structure.owners[self.states.number(variable)]]
        assert isinstance(cpd, TableCPD)
        return cpd

    def separated(
        self, x: Any, y: Any, given: Any = (), *, context: Any = None, deterministic: bool = False
    ) -> bool:
        """Whether `given` d-separates `x` from `y`.

        The variables of `context`, a dict of labels, are given too, and its spurious edges are left
        out. With `deterministic`, a variable that is a function of its parents is known once they are.
        """
        return separated(self, x, y, given, context, deterministic)

    def spurious_edges(self, context: Any = None) -> list[Edge]:
        """The edges whose child's CPD does not vary with their parent in `context`, a dict of labels."""
        return spurious_edges(self, context)

    def to_markov(self) -> MarkovNetwork:
        """The same distribution with each CPD as a factor, so that Z = 1 and the graph is the moral graph."""
        return MarkovNetwork(self.factors, self.states)  # type: ignore[arg-type]

    def do(self, interventions: Mapping[Name, Any]) -> "BayesianNetwork":
        """The network in which these variables are set from outside: they lose their parents and have one state for sure."""
        if not isinstance(interventions, Mapping):
            raise EvidenceError(f"do takes a dict of labels, not a {type(interventions).__name__}")
        cpds = {cpd.scope[-1]: cpd for cpd in self.factors}
        for name, label in interventions.items():
            at = self.states.position(self.states.number(name), label)
            if at == GAP:
                raise EvidenceError(f"{name} must be set to one of its states ({listing(self.states[name])})")
            cpds[name] = TableCPD(name, [], np.arange(len(self.states[name])) == at)
        return BayesianNetwork(cpds.values(), self.states)  # type: ignore[arg-type]
