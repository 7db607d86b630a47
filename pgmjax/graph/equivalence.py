"""I-equivalence: when two DAGs state the same independencies, and how one turns into the other."""

from collections.abc import Iterator
from itertools import combinations

from pgmjax.core.errors import ModelError
from pgmjax.core.names import Name
from pgmjax.graph.checks import Dag, checked_dag
from pgmjax.graph.graphs import Adjacency, DiGraph, Edge, Graph, arcs_of, new_graph, positions


def skeleton(graph: DiGraph) -> Graph:
    """The same nodes and edges, without directions.

    >>> list(skeleton(nx.DiGraph(["AC", "BC"])).edges)
    [('A', 'C'), ('C', 'B')]
    """
    nodes, _ = arcs_of(graph)
    return new_graph(nodes, graph.edges)


def immoralities(dag: DiGraph) -> Iterator[tuple[Name, Name, Name]]:
    """Each `(a, child, b)` where `a` and `b` are parents of `child` and not adjacent, lazily.

    >>> list(immoralities(nx.DiGraph(["AC", "BC"])))
    [('A', 'C', 'B')]
    """
    parents, _, _ = checked_dag(dag)
    place = positions(parents)
    return (
        (a, child, b)
        for child, own in parents.items()
        for a, b in combinations(sorted(own, key=place.__getitem__), 2)
        if a not in parents[b] and b not in parents[a]
    )


def is_equivalent(g: DiGraph, h: DiGraph) -> bool:
    """Whether two DAGs have the same nodes, skeleton and immoralities, and so the same d-separations.

    >>> is_equivalent(nx.DiGraph(["AB", "BC"]), nx.DiGraph(["CB", "BA"]))
    True
    """
    return _difference(checked_dag(g), checked_dag(h)) is None


def covered_edges(dag: DiGraph) -> list[Edge]:
    """The edges whose child has just the parent and the parent's parents as its own.

    These are the edges that can be reversed alone without leaving the equivalence class.

    >>> covered_edges(nx.DiGraph(["AB", "BC"]))
    [('A', 'B')]
    """
    return list(covered_in(checked_dag(dag).parents))


def covered_in(parents: Adjacency) -> Iterator[Edge]:
    """The covered edges of the DAG with these parents."""
    for child, own in parents.items():
        for parent in own:
            if len(parents[parent]) + 1 == len(own) and all(other in own for other in parents[parent]):
                yield parent, child


def reversal_sequence(g: DiGraph, h: DiGraph) -> list[Edge]:
    """A shortest list of edges of `g` to reverse to get `h`, each covered when its turn comes.

    >>> reversal_sequence(nx.DiGraph(["AB", "BC"]), nx.DiGraph(["CB", "BA"]))
    [('A', 'B'), ('B', 'C')]
    """
    start, goal = checked_dag(g), checked_dag(h)
    if difference := _difference(start, goal):
        raise ModelError(f"No covered reversals link DAGs that are not equivalent: {difference}.")
    # The first node with a wrong parent, and its last wrong parent, always make a covered edge. The
    # nodes before it already agree with the goal, so this is an insertion sort into the goal's order.
    place = positions(goal.order)
    return [
        (parent, child)
        for child in start.order
        for parent in sorted(start.parents[child], key=place.__getitem__, reverse=True)
        if place[parent] > place[child]
    ]


def _difference(g: Dag, h: Dag) -> str | None:
    """Why two DAGs are not equivalent. Only a reversed edge can change an immorality."""
    for which, one, other in ("first", g, h), ("second", h, g):
        for node in one.parents:
            if node not in other.parents:
                return f"only the {which} has the node {node!r}"
        for child, own in one.parents.items():
            for a in own:
                if a in other.parents[child]:
                    continue
                if a not in other.children[child]:
                    return f"only the {which} joins {a!r} and {child!r}"
                for b in own:
                    if b != a and b not in one.parents[a] and b not in one.children[a]:
                        return f"only the {which} has the immorality {a!r} -> {child!r} <- {b!r}"
    return None
