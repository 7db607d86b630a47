"""Named graphs, every small graph, and every question about one."""

from functools import cache
from itertools import combinations, product

import networkx as nx


def build(kind, edges, nodes):
    graph = kind()
    graph.add_nodes_from(sorted({*nodes, *edges.replace(" ", "")}))
    graph.add_edges_from(edges.split())
    return graph


def directed(edges, nodes=""):
    """`directed("AB BC")` is A -> B -> C."""
    return build(nx.DiGraph, edges, nodes)


def undirected(edges, nodes=""):
    return build(nx.Graph, edges, nodes)


def arcs(graph):
    return " ".join(sorted(a + b for a, b in graph.edges))


def links(edges):
    return " ".join(sorted("".join(sorted(edge)) for edge in edges))


FIVE_DAG = directed("AC BC BD CE")
SQUARE = undirected("AB BC CD DA")
SIX = undirected("AB AC BC BD CD DE", "F")
CHAIN = directed("AC BD CD DC")


def _every(nodes, options):
    choices = [options(a, b) for a, b in combinations(nodes, 2)]
    return [" ".join(chosen) for chosen in product(*choices)]


@cache
def all_undirected(nodes="ABCD"):
    return [undirected(edges, nodes) for edges in _every(nodes, lambda a, b: ["", a + b])]


@cache
def all_dags(nodes="ABCD"):
    graphs = (directed(edges, nodes) for edges in _every(nodes, lambda a, b: ["", a + b, b + a]))
    return list(filter(nx.is_directed_acyclic_graph, graphs))


@cache
def all_mixed(nodes="ABCD"):
    return [directed(e, nodes) for e in _every(nodes, lambda a, b: ["", a + b, b + a, f"{a}{b} {b}{a}"])]


def random_chain_graph(rng, count, density=0.4, join=0.5):
    """Nodes in blocks, with arrows between blocks. `join` 0 gives a DAG, and 1 no arrows."""
    names = [str(name) for name in rng.permutation(list("ABCDEFGHIJKL"[:count]))]
    block = dict(zip(names, (rng.random(count) >= join).cumsum()))
    graph = directed("", names)
    for a, b in combinations(names, 2):
        if rng.random() < density:
            graph.add_edges_from([(a, b), (b, a)] if block[a] == block[b] else [(a, b)])
    return graph


def subsets(nodes):
    return [list(part) for size in range(len(nodes) + 1) for part in combinations(nodes, size)]


def elementary(nodes):
    return [
        ([a], [b], given)
        for a, b in combinations(nodes, 2)
        for given in subsets([node for node in nodes if node not in (a, b)])
    ]


def all_statements(nodes):
    """Every three disjoint sets whose first two are not empty, up to symmetry."""
    splits = (
        [[node for node, own in zip(nodes, roles) if own == role] for role in range(3)]
        for roles in product(range(4), repeat=len(nodes))
    )
    return [(x, y, given) for x, y, given in splits if x and x < y]


def truths(independent, nodes):
    """The elementary statements that hold, spelt like `AD|BC`."""
    return frozenset(
        f"{x[0]}{y[0]}|{''.join(given)}"
        for x, y, given in elementary(sorted(nodes))
        if independent(x, y, given)
    )
