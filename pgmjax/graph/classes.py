"""An equivalence class of DAGs: its CPDAG, and its members."""

from collections.abc import Collection, Iterator

from pgmjax.core.errors import ModelError
from pgmjax.core.names import Name
from pgmjax.graph.chain import chain_components
from pgmjax.graph.checks import checked_dag
from pgmjax.graph.chordal import cardinality_order
from pgmjax.graph.equivalence import covered_in
from pgmjax.graph.graphs import DiGraph, Edge, arcs_of, new_graph, positions, undirected_part


def cpdag(dag: DiGraph) -> DiGraph:
    """The graph that directs an edge only where all equivalent DAGs agree. Other edges are both arcs.

    >>> sorted(cpdag(nx.DiGraph(["AC", "BC", "BD"])).edges)
    [('A', 'C'), ('B', 'C'), ('B', 'D'), ('D', 'B')]
    """
    parents, _, order = checked_dag(dag)
    place = positions(order)
    # Chickering's labelling gives what Meek's rules would, in one linear pass: a node inherits the
    # compelled parents of its last parent, unless an immorality compels all of its own.
    compelled: dict[Name, Collection[Name]] = {}
    completed = new_graph(dag, dag.edges, directed=True)
    for node in order:
        compelled[node] = own = parents[node]
        if own:
            last = max(own, key=place.__getitem__)
            inherited, above = compelled[last], parents[last]
            if all(a in above or a == last for a in own) and all(a in own for a in inherited):
                compelled[node] = inherited
                completed.add_edges_from((node, parent) for parent in own if parent not in inherited)
    return completed


def members(graph: DiGraph) -> Iterator[DiGraph]:
    """Each DAG of a class once, lazily. `graph` is the class's CPDAG, or any DAG in it.

    >>> [sorted(dag.edges) for dag in members(nx.DiGraph(["AB", "BA"]))]
    [[('A', 'B')], [('B', 'A')]]
    """
    chain_components(graph)
    first, arcs = orient(graph), graph.to_directed(as_view=True).edges
    if len(arcs) > len(first.edges):
        completed = cpdag(first)
        for a, b in first.edges:
            if completed.has_edge(b, a) != graph.has_edge(b, a):
                raise ModelError(
                    f"Expected a DAG or a CPDAG, but no class of DAGs has these edges: see {a!r} and {b!r}."
                )
    return _reversals(first)


def orient(graph: DiGraph) -> DiGraph:
    """Direct the undirected edges. For a CPDAG, that adds no cycle or immorality and gives a member."""
    predecessors, successors = arcs_of(graph)
    place = positions(cardinality_order(undirected_part(predecessors, successors)))
    arcs = (
        (a, b)
        for a, around in successors.items()
        for b in around
        if b not in predecessors[a] or place[a] < place[b]
    )
    return new_graph(graph, arcs, directed=True)


def _reversals(dag: DiGraph) -> Iterator[DiGraph]:
    """Depth-first search over covered reversals, which reach the whole class and never leave it."""
    parents, _ = arcs_of(dag)
    bit = {arc: i for i, (a, b) in enumerate(dag.edges) for arc in ((a, b), (b, a))}
    # A member is remembered by one bit an edge: whether it is reversed.
    state, seen = 0, set()
    way_back: list[Edge] = []
    while True:
        if state not in seen:
            seen.add(state)
            yield dag.copy()
        edge = next((edge for edge in covered_in(parents) if state ^ (1 << bit[edge]) not in seen), None)
        if edge is not None:
            way_back.append((edge[1], edge[0]))
        elif way_back:
            edge = way_back.pop()
        else:
            return
        dag.remove_edge(*edge)
        dag.add_edge(edge[1], edge[0])
        state ^= 1 << bit[edge]
