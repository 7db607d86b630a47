"""The perfect map of a distribution: the class of DAGs with exactly its independencies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import combinations, permutations
from math import comb, log10

from pgmjax.core.errors import TooLarge
from pgmjax.core.names import Name
from pgmjax.graph.checks import distinct_names
from pgmjax.graph.classes import cpdag, orient
from pgmjax.graph.dseparation import reachable
from pgmjax.graph.graphs import DiGraph, arcs_of, new_graph
from pgmjax.graph.properties import is_imap
from pgmjax.graph.search import sources_first
from pgmjax.graph.statements import Oracle


def perfect_map(variables: object, independent: Oracle, *, max_tests: int = 200_000) -> DiGraph | None:
    """The CPDAG of the DAGs whose d-separations are exactly the true independencies, or None.

    The answer is verified for every pair of variables given every set of the others. That is
    n(n-1)/2 * 2^(n-2) tests, and is refused beyond `max_tests`, which allows 13 variables.

    >>> sorted(perfect_map(list("ABC"), partial(is_d_separated, nx.DiGraph(["AC", "BC"]))).edges)
    [('A', 'C'), ('B', 'C')]
    """
    names = distinct_names(variables, "variables")
    tests = comb(len(names), 2) << max(len(names) - 2, 0)
    if tests > max_tests:
        size = f"{tests:,}" if tests < 10**15 else f"about 1e{log10(tests):.0f}"
        raise TooLarge(
            f"Verifying a perfect map of {len(names):,} variables takes {size} independence tests, over "
            f"max_tests={max_tests:,}. Raise max_tests, or use minimal_imap(), which takes one a pair."
        )

    @cache
    def holds(a: Name, b: Name, given: tuple[Name, ...]) -> bool:
        return independent([a], [b], list(given))

    pattern = new_graph(names, permutations(names, 2), directed=True)
    separators = {}
    for a, b in combinations(names, 2):
        others = [name for name in names if name not in (a, b)]
        separator = next((given for given in _subsets(others) if holds(a, b, given)), None)
        if separator is not None:
            separators[a, b] = separator
            pattern.remove_edges_from([(a, b), (b, a)])
    colliders = [
        (middle, end)
        for (a, b), separator in separators.items()
        for middle in pattern[a]
        if middle in pattern[b] and middle not in separator
        for end in (a, b)
    ]
    pattern.remove_edges_from(colliders)
    _propagate(pattern)

    # All of the above assumed that a perfect map exists. If none does, this candidate fails somewhere.
    dag = orient(pattern)
    if len(sources_first(*arcs_of(dag))) < len(names) or not is_imap(dag, independent):
        return None
    for given in _subsets(names):
        free = [name for name in names if name not in given]
        for i, a in enumerate(free[:-1]):
            connected = reachable(dag, [a], list(given))
            if any(bool(holds(a, b, given)) == (b in connected) for b in free[i + 1 :]):
                return None
    return cpdag(dag)


def _subsets(names: list[Name]) -> Iterator[tuple[Name, ...]]:
    for size in range(len(names) + 1):
        yield from combinations(names, size)


def _propagate(pattern: DiGraph) -> None:
    """Meek's three rules: direct each edge whose other direction forces a cycle or a new immorality."""

    def apart(a: Name, b: Name) -> bool:
        return not pattern.has_edge(a, b) and not pattern.has_edge(b, a)

    def parents(node: Name) -> list[Name]:
        return [other for other in pattern.pred[node] if not pattern.has_edge(node, other)]

    def undirected(a: Name, b: Name) -> bool:
        return bool(pattern.has_edge(a, b) and pattern.has_edge(b, a))

    def forced(x: Name, y: Name) -> bool:
        return (
            any(apart(w, y) for w in parents(x))
            or any(x in parents(w) for w in parents(y))
            or any(apart(u, w) for u, w in combinations([w for w in parents(y) if undirected(x, w)], 2))
        )

    while arc := next((arc for arc in pattern.edges if undirected(*arc) and forced(*arc)), None):
        pattern.remove_edge(arc[1], arc[0])
