"""Elimination trees for an algebra whose cost is cubic in the size of a clique, and not exponential.

There a little fill is cheap, and what costs time is a long chain of small steps. So nodes go in
rounds of low degree, none next to another, which halves a chain each round; and small steps are
then merged into dense blocks.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

# A round takes nodes from this share of the graph, lowest degrees first.
_SHARE = 0.3
# A child joins its parent if no more than this share of the parent's front is new to it.
_SLACK = 0.1


class Front(NamedTuple):
    """Nodes that are eliminated together, their neighbours at that time, and the front that takes those on."""

    pivots: list[int]
    rest: list[int]
    parent: int | None


def fronts_of(adjacency: list[set[int]], nodes: Iterable[int], block: int) -> list[Front]:
    """A forest over `nodes`, children first, with fronts merged up to `block` nodes. Uses up `adjacency`."""
    steps = list(_rounds(adjacency, list(nodes)))
    owner = {node: at for at, (pivots, _) in enumerate(steps) for node in pivots}
    kept = []
    for pivots, rest in steps:
        if rest:
            theirs, beyond = steps[min(map(owner.__getitem__, rest))]
            size = len(theirs) + len(beyond)
            if size + len(pivots) <= block or size - len(rest) <= _SLACK * size:
                theirs += pivots
                continue
        kept.append((pivots, rest))
    owner = {node: at for at, (pivots, _) in enumerate(kept) for node in pivots}
    return [Front(pivots, rest, min(map(owner.__getitem__, rest), default=None)) for pivots, rest in kept]


def _rounds(adjacency: list[set[int]], nodes: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Multiple minimum degree. A neighbour that would add no fill goes with its node."""
    while nodes:
        nodes.sort(key=lambda node: (len(adjacency[node]), node))
        most = max(2, len(adjacency[nodes[int(_SHARE * len(nodes))]]))
        touched: set[int] = set()
        gone: set[int] = set()
        for node in nodes:
            if node in touched:
                continue
            clique = adjacency[node]
            if len(clique) > most:
                break
            around = sorted(clique)
            clique.add(node)
            touched |= clique
            pivots = [node, *[other for other in around if adjacency[other] <= clique]]
            clique.difference_update(pivots)
            for other in clique:
                theirs = adjacency[other]
                theirs |= clique
                theirs.difference_update(pivots)
                theirs.discard(other)
            gone.update(pivots)
            for pivot in pivots:
                adjacency[pivot] = set()
            yield pivots, sorted(clique)
        nodes = [node for node in nodes if node not in gone]
