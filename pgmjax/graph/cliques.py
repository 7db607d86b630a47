"""Cliques and clique trees. A clique is a tuple of nodes, in the order that the graph has them."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from pgmjax.core.errors import ModelError, listing
from pgmjax.core.names import Name
from pgmjax.graph.chordal import chordless_cycle, earlier_neighbours
from pgmjax.graph.graphs import Graph, neighbours_of, new_graph, positions

Clique: TypeAlias = tuple[Name, ...]


def maximal_cliques(graph: Graph) -> Iterator[Clique]:
    """Each set of mutually adjacent nodes to which no node can be added, lazily and in no fixed order.

    >>> sorted(maximal_cliques(nx.Graph(["AB", "AC", "BC", "CD"])))
    [('A', 'B', 'C'), ('C', 'D')]
    """
    import networkx as nx

    return map(_sorter(graph), nx.find_cliques(graph))


def all_cliques(graph: Graph) -> Iterator[Clique]:
    """Each non-empty set of mutually adjacent nodes, lazily and smallest first.

    >>> list(all_cliques(nx.Graph(["AB"])))
    [('A',), ('B',), ('A', 'B')]
    """
    import networkx as nx

    return map(_sorter(graph), nx.enumerate_all_cliques(graph))


def clique_tree(graph: Graph) -> Graph:
    """A tree on the maximal cliques of a chordal graph, in which those that hold any one node are connected.

    Each edge has a `separator`, the nodes that its ends share. Empty ones link the parts of a
    disconnected graph.

    >>> list(clique_tree(nx.Graph(["AB", "BC"])).edges(data="separator"))
    [(('A', 'B'), ('B', 'C'), ('B',))]
    """
    if cycle := chordless_cycle(graph):
        raise ModelError(
            f"Only a chordal graph has a clique tree, and the cycle {listing(cycle)} has no chord. "
            "Use triangulate(graph).graph."
        )
    # In cardinality order a node either extends the newest clique, or starts one that hangs from
    # the clique of its latest neighbour. That is a maximum spanning tree, without comparing pairs.
    groups: list[list[Name]] = []
    home: dict[Name, int] = {}
    links = []
    for node, before in earlier_neighbours(neighbours_of(graph)).items():
        if not groups or len(before) < len(groups[-1]):
            if groups:
                links.append((home[before[-1]] if before else len(groups) - 1, len(groups), before))
            groups.append(list(before))
        groups[-1].append(node)
        home[node] = len(groups) - 1
    as_clique = _sorter(graph)
    cliques = [as_clique(group) for group in groups]
    tree = new_graph(cliques, [])
    tree.add_edges_from((cliques[a], cliques[b], {"separator": as_clique(shared)}) for a, b, shared in links)
    return tree


def _sorter(graph: Graph) -> Callable[[Iterable[Name]], Clique]:
    place = positions(neighbours_of(graph))
    return lambda nodes: tuple(sorted(nodes, key=place.__getitem__))
