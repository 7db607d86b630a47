"""Separation in undirected graphs, and in the moral graphs of chain graphs, which are never built."""

from collections.abc import Container, Iterator

from pgmjax.core.errors import EvidenceError
from pgmjax.core.names import Name
from pgmjax.graph.chain import Chain, checked_chain
from pgmjax.graph.checks import disjoint_nodes, known_nodes
from pgmjax.graph.graphs import Adjacency, Graph, neighbours_of
from pgmjax.graph.search import border, closure, components


def is_separated(graph: Graph, x: object, y: object, given: object = ()) -> bool:
    """Whether every path from `x` to `y` in an undirected graph passes through `given`.

    >>> is_separated(nx.Graph(["AB", "BC"]), "A", "C", "B")
    True
    """
    neighbours = neighbours_of(graph)
    sources, targets, observed = disjoint_nodes(graph, x=x, y=y, given=given)
    return closure(neighbours, sources, set(observed)).isdisjoint(targets)


def is_c_separated(graph: Graph, x: object, y: object, given: object = ()) -> bool:
    """Whether `given` separates `x` from `y` in a chain graph.

    The three sets are closed under taking parents and neighbours, and that part alone is moralised.
    On a DAG this is d-separation, and on an undirected graph it is separation.

    >>> graph = nx.DiGraph(["AC", "BD", "CD", "DC"])
    >>> is_c_separated(graph, "A", "D", ["B", "C"]), is_c_separated(graph, "A", "D", "C")
    (True, False)
    """
    chain = checked_chain(graph)
    sources, targets, observed = disjoint_nodes(graph, x=x, y=y, given=given)
    part = closure(chain.boundary, [*sources, *targets, *observed])
    return _moral_reach(chain, part, sources, set(observed)).isdisjoint(targets)


def minimal_separator(
    graph: Graph, x: object, y: object, *, include: object = (), among: object = None
) -> set[Name] | None:
    """A set that separates `x` from `y` and has no node to spare, or None if no set does.

    `graph` is a DAG, an undirected graph or a chain graph. The set holds all of `include`, needed
    or not, and otherwise only nodes of `among`. It is minimal, which need not mean smallest.

    >>> minimal_separator(nx.DiGraph(["AB", "BC", "AD", "CD"]), "A", "C")
    {'B'}
    """
    chain = checked_chain(graph)
    sources, targets, kept = disjoint_nodes(graph, x=x, y=y, include=include)
    part = closure(chain.boundary, [*sources, *targets, *kept])
    # If any allowed set separates, then so do all the allowed nodes of this part.
    separator = part.difference(sources, targets)
    if among is not None:
        separator.intersection_update([*known_nodes(graph, among, "among"), *kept])
    for near, far in (sources, targets), (targets, sources):
        reached = _moral_reach(chain, part, near, separator)
        if not reached.isdisjoint(far):
            return None
        separator = (separator & reached).union(kept)
    return separator


def markov_blanket(graph: Graph, node: object) -> set[Name]:
    """The least set that separates a node from all the others: its neighbours in the moral graph.

    In a DAG these are its parents, its children and their other parents.

    >>> sorted(markov_blanket(nx.DiGraph(["AC", "BC", "CD"]), "A"))
    ['B', 'C']
    """
    chain = checked_chain(graph)
    nodes = known_nodes(graph, node, "node")
    if not nodes:
        raise EvidenceError("node: a Markov blanket needs at least one node.")
    return _moral_reach(chain, graph, nodes, set(graph).difference(nodes)).difference(nodes)


def all_minimal_separators(neighbours: Adjacency) -> Iterator[list[Name]]:
    """Each minimal separator of any two nodes of a connected undirected graph, once and lazily.

    By Berry, Bordat and Cogis, they are the borders of what is left on removing a node with its
    neighbours, or a separator already found with the neighbours of one of its nodes.
    """
    seen: set[frozenset[Name]] = set()
    queue: list[list[Name]] = [[node] for node in neighbours]
    for removed in queue:
        for node in removed:
            for part in components(neighbours, [*removed, *neighbours[node]]):
                separator = border(neighbours, part)
                if (key := frozenset(separator)) not in seen:
                    seen.add(key)
                    queue.append(separator)
                    yield separator


def _moral_reach(chain: Chain, part: Container[Name], start: list[Name], stop: Container[Name]) -> set[Name]:
    """What `start` reaches in the moral graph of `part`, up to and including nodes of `stop`."""
    boundary, successors, _, shared = chain
    reached, queue = set(start), list(start)
    # A component's parents are all joined, so the first of them to get there reaches the others.
    entered = set()
    for node in queue:
        if node in stop:
            continue
        found = list(boundary[node])
        for other in successors[node]:
            if other in part and other not in boundary[node]:
                found.append(other)
                component = shared.get(other)
                if (head := component.nodes[0] if component else other) not in entered:
                    entered.add(head)
                    found += component.parents if component else boundary[other]
        for other in found:
            if other not in reached:
                reached.add(other)
                queue.append(other)
    return reached
