"""Minimal I-maps and Markov blankets of a distribution, found by asking an oracle."""

from itertools import combinations
from typing import Literal

from pgmjax.core.errors import EvidenceError, ModelError, TooLarge
from pgmjax.core.names import Name
from pgmjax.graph.checks import distinct_names, known_nodes
from pgmjax.graph.graphs import DiGraph, Graph, new_graph
from pgmjax.graph.properties import MAX_TESTS, global_violation, is_imap
from pgmjax.graph.statements import Oracle


def minimal_blanket(variables: object, independent: Oracle, node: object) -> set[Name]:
    """A minimal set of the variables given which `node` is independent of all the others.

    It is unique for a positive distribution. With zeros it is one of several.

    >>> minimal_blanket(list("ABC"), partial(is_separated, nx.Graph(["AB", "BC"])), "A")
    {'B'}
    """
    names = distinct_names(variables, "variables")
    nodes = known_nodes(names, node, "node")
    if not nodes:
        raise EvidenceError("node: a Markov blanket needs at least one node.")
    return set(_shield(nodes, [name for name in names if name not in nodes], independent))


def minimal_imap(order: object, independent: Oracle) -> DiGraph:
    """The DAG that gives each variable a minimal set of its predecessors in `order` as parents.

    No edge can be removed from it, though another order may give fewer. Zeros are allowed.

    >>> sorted(minimal_imap(list("CBA"), partial(is_d_separated, nx.DiGraph(["AC", "BC"]))).edges)
    [('B', 'A'), ('C', 'A'), ('C', 'B')]
    """
    names = distinct_names(order, "order")
    arcs = [(a, node) for i, node in enumerate(names) for a in _shield([node], names[:i], independent)]
    return new_graph(names, arcs, directed=True)


def minimal_undirected_imap(
    variables: object,
    independent: Oracle,
    *,
    method: Literal["pairwise", "blankets"] = "pairwise",
    positive: bool = False,
    max_tests: int = MAX_TESTS,
) -> Graph:
    """An undirected I-map from which no edge can be removed.

    `pairwise` joins the variables that are dependent given all the others, and `blankets` joins each
    to its Markov blanket. Both give the one minimal I-map of a positive distribution. Zeros can
    mislead both, so the result is verified, and refused if wrong, unless the caller vouches that
    the distribution is `positive`.

    >>> list(minimal_undirected_imap(list("ABC"), partial(is_d_separated, nx.DiGraph(["AB", "BC"]))).edges)
    [('A', 'B'), ('B', 'C')]
    """
    names = distinct_names(variables, "variables")

    def without(*left_out: Name) -> list[Name]:
        return [name for name in names if name not in left_out]

    def needed(a: Name, b: Name) -> bool:
        return not independent([a], [b], without(a, b))

    if method == "pairwise":
        graph = new_graph(names, [pair for pair in combinations(names, 2) if needed(*pair)])
    elif method == "blankets":
        graph = new_graph(names, [(a, b) for a in names for b in _shield([a], without(a), independent)])
    else:
        raise EvidenceError(f"method: expected 'pairwise' or 'blankets', not {method!r}.")
    if positive:
        return graph
    try:
        violated = global_violation(graph, independent, max_tests=max_tests)
    except TooLarge as error:
        error.add_note("If the distribution has no zeros, pass positive=True to skip this verification.")
        raise
    if violated is not None:
        raise ModelError(
            f"The {method} construction gives no I-map: its graph implies {violated}, which is false. "
            "Zeros in the distribution cause this. moralize(minimal_imap(...)) is an I-map even then."
        )
    if method == "blankets":
        # With zeros the blankets need not agree with each other, and their union can have edges to spare.
        for a, b in [edge for edge in graph.edges if not needed(*edge)]:
            graph.remove_edge(a, b)
            if not is_imap(graph, independent, max_tests=max_tests):
                graph.add_edge(a, b)
    return graph


def _shield(nodes: list[Name], others: list[Name], independent: Oracle) -> list[Name]:
    """A minimal part of `others` given which `nodes` are independent of the rest of them.

    Each candidate is tested together with those already dropped, which is what makes this right
    with zeros. One pass is enough, because every superset of such a part is one too.
    """
    kept: list[Name] = []
    dropped: list[Name] = []
    for i in reversed(range(len(others))):
        spare = independent(list(nodes), [others[i], *dropped], [*others[:i], *kept])
        (dropped if spare else kept).insert(0, others[i])
    return kept
