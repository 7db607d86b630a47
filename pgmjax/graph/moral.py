"""Moral graphs: the undirected graphs of DAGs and chain graphs."""

from collections.abc import Callable, Iterable
from itertools import combinations
from math import comb

from pgmjax.core.errors import TooLarge, listing
from pgmjax.core.names import Name
from pgmjax.graph.chain import Component, checked_chain
from pgmjax.graph.checks import known_nodes
from pgmjax.graph.graphs import Edge, Graph, new_graph

# networkx needs about 200 bytes an edge.
MAX_EDGES = 10_000_000


def moralize(dag: Graph, *, max_edges: int = MAX_EDGES) -> Graph:
    """Join every two parents of a node, or of a chain component, and drop the directions.

    This is the minimal undirected I-map of a DAG or chain graph. It is refused if it might gain
    more than `max_edges` edges.

    >>> moralize(nx.DiGraph(["AC", "BC"])).has_edge("A", "B")
    True
    """
    families = checked_chain(dag).components
    return _married(list(dag), dag.edges, families, max_edges)


def component_graph(graph: Graph, component: Component, *, max_edges: int = MAX_EDGES) -> Graph:
    """The undirected graph on one of `chain_components(graph)` and its parents, with those joined.

    A factor of the component must be complete here. Moral edges due to later components are absent.

    >>> graph = nx.DiGraph(["AB", "BA", "BC", "CB", "AD", "CD"])
    >>> list(component_graph(graph, chain_components(graph)[0]).edges)
    [('A', 'B'), ('B', 'C')]
    """
    nodes = known_nodes(graph, [*component.nodes, *component.parents], "component")
    boundary = graph.pred if graph.is_directed() else graph.adj
    edges = ((node, other) for node in component.nodes for other in boundary[node])
    return _married(nodes, edges, lambda: [component], max_edges)


def _married(
    nodes: list[Name], edges: Iterable[Edge], families: Callable[[], Iterable[Component]], max_edges: int
) -> Graph:
    added = min(sum(comb(len(family.parents), 2) for family in families()), comb(len(nodes), 2))
    if added > max_edges:
        widest = max(families(), key=lambda family: len(family.parents))
        raise TooLarge(
            f"Joining parents would add up to {added:,} edges, over max_edges={max_edges:,}: "
            f"there are {len(widest.parents):,} parents of {listing(widest.nodes)}. "
            "Raise max_edges, or ask is_c_separated() or markov_blanket(), which need no moral graph."
        )
    graph = new_graph(nodes, edges)
    graph.add_edges_from(pair for family in families() for pair in combinations(family.parents, 2))
    return graph
