"""Chordality, by maximum cardinality search in linear time."""

from collections.abc import Iterator
from itertools import combinations

from pgmjax.core.names import Name
from pgmjax.graph.graphs import Adjacency, Graph, neighbours_of, positions
from pgmjax.graph.search import border, components


def is_chordal(graph: Graph) -> bool:
    """Whether every cycle of four or more nodes has a chord.

    >>> is_chordal(nx.cycle_graph(3)), is_chordal(nx.cycle_graph(4))
    (True, False)
    """
    return perfect_elimination_order(graph) is not None


def perfect_elimination_order(graph: Graph) -> list[Name] | None:
    """An order of elimination that adds no edge, or None if the graph is not chordal.

    >>> perfect_elimination_order(nx.Graph(["AB", "BC"]))
    ['C', 'B', 'A']
    """
    neighbours = neighbours_of(graph)
    earlier = earlier_neighbours(neighbours)
    return None if any(True for _ in _misfits(neighbours, earlier)) else list(earlier)[::-1]


def chordless_cycle(graph: Graph) -> list[Name] | None:
    """A cycle of four or more nodes with no chord, or None if the graph is chordal.

    >>> sorted(chordless_cycle(nx.Graph(["AB", "BC", "CD", "DA", "DE"])))
    ['A', 'B', 'C', 'D']
    """
    import networkx as nx

    neighbours = neighbours_of(graph)
    # The nodes before the first misfit form a chordal graph and it spoils that, so it is on such a
    # cycle. The rest of the cycle leaves its neighbours at one node and returns at another.
    for node in _misfits(neighbours, earlier_neighbours(neighbours)):
        for part in components(neighbours, [node, *neighbours[node]]):
            for a, b in combinations(border(neighbours, part), 2):
                if a not in neighbours[b]:
                    return [node, *nx.shortest_path(graph.subgraph([a, b, *part]), a, b)]
    return None


def cardinality_order(neighbours: Adjacency) -> list[Name]:
    """Visit next a node with the most visited neighbours. In a chordal graph those form a clique."""
    counts = dict.fromkeys(neighbours, 0)
    # A node is not taken out of a bucket when it moves up; it is skipped there later.
    buckets = [list(neighbours)[::-1]]
    order = []
    while buckets:
        if not buckets[-1]:
            buckets.pop()
        elif (node := buckets[-1].pop()) in counts:
            del counts[node]
            order.append(node)
            for other in neighbours[node]:
                if other in counts:
                    counts[other] = count = counts[other] + 1
                    if count == len(buckets):
                        buckets.append([])
                    buckets[count].append(other)
    return order


def earlier_neighbours(neighbours: Adjacency) -> dict[Name, list[Name]]:
    """The nodes in cardinality order, each with its neighbours that come before it, in that order."""
    place = positions(cardinality_order(neighbours))
    earlier: dict[Name, list[Name]] = {node: [] for node in place}
    for node, own in place.items():
        for other in neighbours[node]:
            if place[other] > own:
                earlier[other].append(node)
    return earlier


def _misfits(neighbours: Adjacency, earlier: dict[Name, list[Name]]) -> Iterator[Name]:
    """Nodes whose earlier neighbours are no clique. For the first, it is enough to look at the latest."""
    for node, before in earlier.items():
        if not all(other in neighbours[before[-1]] for other in before[:-1]):
            yield node
