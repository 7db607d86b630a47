"""Checks on the graphs and nodes that a question is asked about."""

from collections import Counter
from collections.abc import Collection
from itertools import combinations, pairwise
from typing import NamedTuple

from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.names import Name, as_names
from pgmjax.graph.graphs import Adjacency, DiGraph, arcs_of
from pgmjax.graph.search import sources_first


class Dag(NamedTuple):
    """A graph known to be acyclic, and the topological order that shows it."""

    parents: Adjacency
    children: Adjacency
    order: list[Name]


def checked_dag(dag: DiGraph) -> Dag:
    """Refuse anything but a directed acyclic graph."""
    parents, children = arcs_of(dag)
    if not dag.is_directed():
        raise ModelError("Expected a DAG as a DiGraph, not an undirected Graph.")
    order = sources_first(parents, children)
    if len(order) < len(parents):
        raise ModelError(f"A DAG has no cycle, but this graph has {describe_cycle(dag, mixed=False)}.")
    return Dag(parents, children, order)


def describe_cycle(graph: DiGraph, *, mixed: bool) -> str:
    """Spell out a cycle that is known to exist. If `mixed`, a pair of opposite arcs is no arrow."""
    import networkx as nx

    def is_arrow(tail: Name, head: Name) -> bool:
        return not (mixed and graph.has_edge(head, tail))

    home = {node: i for i, group in enumerate(nx.strongly_connected_components(graph)) for node in group}
    tail, head = next((a, b) for a, b in graph.edges if home[a] == home[b] and is_arrow(a, b))
    cycle = [tail, *nx.shortest_path(graph, head, tail)]
    steps = [f"{'->' if is_arrow(a, b) else '-'} {b!r}" for a, b in pairwise(cycle)]
    if len(steps) > 12:
        steps = [*steps[:10], f"... ({len(steps) - 11:,} more)", steps[-1]]
    return " ".join([repr(tail), *steps])


def known_nodes(nodes: Collection[Name], names: object, role: str) -> list[Name]:
    """The one or several `names`, each once, all of which must be among `nodes`."""
    chosen = as_names(names)
    for name in chosen:
        if name not in nodes:
            hint = suggestion(name, nodes)
            if isinstance(name, tuple) and all(part in nodes for part in name):
                hint = " A tuple is one name: pass several as a list."
            raise EvidenceError(f"{role}: {name!r} is not a node ({listing(nodes)}).{hint}")
    return list(dict.fromkeys(chosen))


def disjoint_nodes(nodes: Collection[Name], **roles: object) -> list[list[Name]]:
    """The known nodes of each role, where no node may have two roles."""
    chosen = {role: known_nodes(nodes, names, role) for role, names in roles.items()}
    for first, second in combinations(chosen, 2):
        others = set(chosen[second])
        if shared := [repr(node) for node in chosen[first] if node in others]:
            raise EvidenceError(f"{first} and {second} must be disjoint, but both hold {listing(shared)}.")
    return list(chosen.values())


def distinct_names(names: object, role: str) -> list[Name]:
    """The one or several `names`, none of which may be repeated."""
    chosen = list(as_names(names))
    if repeated := [repr(name) for name, count in Counter(chosen).items() if count > 1]:
        raise EvidenceError(f"{role} names {listing(repeated)} more than once.")
    return chosen
