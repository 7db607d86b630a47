"""Making a graph chordal by eliminating its nodes, with the heuristics that plan contractions."""

from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple, get_args

from pgmjax.core.errors import EvidenceError, listing, suggestion
from pgmjax.core.names import Name
from pgmjax.graph.checks import distinct_names, known_nodes
from pgmjax.graph.elimination import Heuristic, eliminate
from pgmjax.graph.graphs import DiGraph, Edge, Graph, neighbours_of, new_graph, positions


class Triangulation(NamedTuple):
    """A chordal graph, the order that made it, the edges added, and its largest clique's size less one."""

    graph: Graph
    order: list[Name]
    fill: list[Edge]
    width: int

    def to_dag(self) -> DiGraph:
        """Point each edge at the node eliminated first: an I-map of the graph with no immorality."""
        place = positions(self.order)
        arcs = ((a, b) if place[a] > place[b] else (b, a) for a, b in self.graph.edges)
        return new_graph(self.graph, arcs, directed=True)


def triangulate(
    graph: Graph,
    order: object = None,
    *,
    heuristic: Heuristic = "min-fill",
    sizes: Mapping[Name, int] | None = None,
) -> Triangulation:
    """Eliminate the nodes one by one, each time joining the neighbours that remain.

    Without an `order`, the `heuristic` picks one, and ties go to the graph's earlier node. `sizes`
    gives numbers of states, 2 where left out, to `min-size` and `weighted-min-fill`.

    >>> triangulate(nx.Graph(["AB", "BC", "CD", "DA"]), list("DCBA")).fill
    [('A', 'C')]
    """
    neighbours = neighbours_of(graph)
    if heuristic not in (choices := get_args(Heuristic)):
        raise EvidenceError(
            f"heuristic: {heuristic!r} is not one of {listing(choices)}.{suggestion(heuristic, choices)}"
        )
    nodes, place = list(neighbours), positions(neighbours)
    adjacency = [{place[other] for other in around} for around in neighbours.values()]
    weights = _weights(graph, sizes or {})
    if order is None:
        result = eliminate(adjacency, weights, heuristic)
    else:
        # Nothing is left to choose, so take the score that is cheapest to keep.
        result = eliminate(adjacency, weights, "min-size", stages=[[place[n]] for n in _whole(graph, order)])
    fill = [
        (nodes[min(a, b)], nodes[max(a, b)])
        for a, around in zip(result.order, result.neighbours)
        for b in sorted(around - adjacency[a])
    ]
    return Triangulation(
        new_graph(nodes, [*graph.edges, *fill]),
        [nodes[i] for i in result.order],
        fill,
        max(map(len, result.neighbours), default=0),
    )


def _whole(graph: Graph, order: object) -> list[Name]:
    nodes = known_nodes(graph, distinct_names(order, "order"), "order")
    listed = set(nodes)
    if missing := [repr(node) for node in graph if node not in listed]:
        raise EvidenceError(f"order must hold every node, but lacks {listing(missing)}.")
    return nodes


def _weights(graph: Graph, sizes: Mapping[Name, int]) -> list[int]:
    for node in known_nodes(graph, list(sizes), "sizes"):
        if not isinstance(sizes[node], Integral) or sizes[node] < 1:
            raise EvidenceError(f"sizes, {node!r}: expected a positive integer, not {sizes[node]!r}.")
    return [int(sizes.get(node, 2)) for node in graph]
