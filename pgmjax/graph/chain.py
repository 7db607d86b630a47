"""Chain graphs, of which DAGs and undirected graphs are the two extremes.

A chain graph is a DiGraph in which an undirected edge is both arcs, so a node's predecessors are
its boundary: its parents and its neighbours. A plain Graph is one with no arrows.
"""

from collections.abc import Iterator
from typing import NamedTuple

from pgmjax.core.errors import ModelError
from pgmjax.core.names import Name
from pgmjax.graph.checks import describe_cycle
from pgmjax.graph.graphs import Adjacency, Graph, arcs_of, undirected_part
from pgmjax.graph.search import border, closure, components, sources_first


class Component(NamedTuple):
    """Nodes linked by undirected edges, and the parents of any of them."""

    nodes: list[Name]
    parents: list[Name]


class Chain(NamedTuple):
    """A graph known to be a chain graph. `heads` has the first node of each component, parents first.

    Only components of several nodes are stored, in `shared` under each of them. Keeping objects for
    every node of a large DAG would cost more in garbage collection than the searches themselves.
    """

    boundary: Adjacency
    successors: Adjacency
    heads: list[Name]
    shared: dict[Name, Component]

    def components(self) -> Iterator[Component]:
        for node in self.heads:
            yield self.shared.get(node) or Component([node], list(self.boundary[node]))


def is_chain_graph(graph: Graph) -> bool:
    """Whether no cycle has an arrow and follows all its arrows forwards.

    >>> is_chain_graph(nx.DiGraph(["AB", "BC", "CB", "CA", "AC"]))
    False
    """
    if hasattr(graph, "has_edge") and any(graph.has_edge(node, node) for node in graph):
        return False
    return _as_chain(*arcs_of(graph)) is not None


def chain_components(graph: Graph) -> list[Component]:
    """The connected components of the undirected edges, each after those that hold its parents.

    >>> chain_components(nx.DiGraph(["AC", "BD", "CD", "DC"]))[-1]
    Component(nodes=['C', 'D'], parents=['A', 'B'])
    """
    return list(checked_chain(graph).components())


def checked_chain(graph: Graph) -> Chain:
    """Refuse anything but a chain graph."""
    chain = _as_chain(*arcs_of(graph))
    if chain is None:
        raise ModelError(
            f"No cycle may follow arrows forwards, but this graph has {describe_cycle(graph, mixed=True)}."
        )
    return chain


def non_descendants(chain: Chain) -> Iterator[tuple[Name, list[Name]]]:
    """Each node, and the others that no path with an arrow leads to. Its own component is among them."""
    for component in chain.components():
        below = closure(chain.successors, component.nodes).difference(component.nodes)
        for node in component.nodes:
            yield node, [other for other in chain.boundary if other not in below and other != node]


def _as_chain(boundary: Adjacency, successors: Adjacency) -> Chain | None:
    order = sources_first(boundary, successors)
    if len(order) == len(boundary):
        return Chain(boundary, successors, order, {})
    groups = components(undirected_part(boundary, successors))
    # A component goes by its first node. An arrow within one makes it its own parent, a cycle.
    head = {node: group[0] for group in groups for node in group}
    above: dict[Name, list[Name]] = {group[0]: [] for group in groups}
    below: dict[Name, list[Name]] = {group[0]: [] for group in groups}
    for node, around in boundary.items():
        for parent in around:
            if parent not in successors[node]:
                above[head[node]].append(head[parent])
                below[head[parent]].append(head[node])
    order = sources_first(above, below)
    if len(order) < len(groups):
        return None
    large = (Component(group, border(boundary, group)) for group in groups if len(group) > 1)
    return Chain(boundary, successors, order, {node: own for own in large for node in own.nodes})
