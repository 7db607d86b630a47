"""Reading and building networkx graphs. networkx itself is imported on first use."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from pgmjax.core.errors import ModelError
from pgmjax.core.names import Name

if TYPE_CHECKING:
    import networkx as nx

Graph: TypeAlias = "nx.Graph"
DiGraph: TypeAlias = "nx.DiGraph"
Edge: TypeAlias = tuple[Name, Name]
Adjacency: TypeAlias = Mapping[Name, Collection[Name]]


def arcs_of(graph: Graph) -> tuple[Adjacency, Adjacency]:
    """Each node's predecessors and successors. An undirected edge counts as both arcs.

    These are the graph's own dictionaries, which are several times faster to walk than its views.
    """
    import networkx as nx

    if not isinstance(graph, nx.Graph) or graph.is_multigraph():
        hint = " For a model, pass its .graph." if hasattr(graph, "variables") else ""
        raise ModelError(f"Expected a networkx Graph or DiGraph, not {type(graph).__name__}.{hint}")
    successors = dict(graph.adjacency())
    for node, around in successors.items():
        if node in around:
            raise ModelError(f"{node!r} has an edge to itself, which is a cycle. Remove that edge.")
    if not graph.is_directed():
        return successors, successors
    return dict(graph.reverse(copy=False).adjacency()), successors


def neighbours_of(graph: Graph) -> Adjacency:
    """Each node's neighbours in a graph that must be undirected."""
    _, neighbours = arcs_of(graph)
    if graph.is_directed():
        raise ModelError(
            "Expected an undirected Graph, not a DiGraph. moralize() gives the undirected graph of a DAG."
        )
    return neighbours


def undirected_part(predecessors: Adjacency, successors: Adjacency) -> Adjacency:
    """For each node, the nodes joined to it by both arcs."""
    return {
        node: [other for other in around if other in predecessors[node]]
        for node, around in successors.items()
    }


def new_graph(nodes: Iterable[Name], edges: Iterable[Edge], *, directed: bool = False) -> Graph:
    """A graph with these nodes in this order, isolated ones included."""
    import networkx as nx

    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from(edges)
    return graph


def positions(nodes: Iterable[Name]) -> dict[Name, int]:
    """Each node's place. Results are sorted by it, since names need not be comparable."""
    return {node: place for place, node in enumerate(nodes)}
