"""Searches on adjacency mappings. None recurses, so a long chain is no limit."""

from collections.abc import Container, Iterable

from pgmjax.core.names import Name
from pgmjax.graph.graphs import Adjacency


def closure(adjacency: Adjacency, start: Iterable[Name], stop: Container[Name] = ()) -> set[Name]:
    """`start` and all that it leads to. A node in `stop` is reached, but leads nowhere."""
    reached = set(start)
    queue = list(reached)
    for node in queue:
        if node not in stop:
            for other in adjacency[node]:
                if other not in reached:
                    reached.add(other)
                    queue.append(other)
    return reached


def components(neighbours: Adjacency, without: Iterable[Name] = ()) -> list[list[Name]]:
    """The connected components left by removing `without`, each in the order of the graph's nodes."""
    removed = set(without)
    home: dict[Name, list[Name]] = {}
    found: list[list[Name]] = []
    for node in neighbours:
        if node in removed:
            continue
        if node not in home:
            found.append([])
            home.update(dict.fromkeys(closure(neighbours, [node], removed), found[-1]))
        home[node].append(node)
    return found


def border(adjacency: Adjacency, nodes: Iterable[Name]) -> list[Name]:
    """The nodes outside `nodes` that one step leads to."""
    inside = dict.fromkeys(nodes)
    return list({other: None for node in inside for other in adjacency[node] if other not in inside})


def sources_first(predecessors: Adjacency, successors: Adjacency) -> list[Name]:
    """A topological order, which leaves out every node on or below a cycle."""
    waiting = {node: len(around) for node, around in predecessors.items()}
    order = [node for node, count in waiting.items() if not count]
    for node in order:
        for other in successors[node]:
            waiting[other] = count = waiting[other] - 1
            if not count:
                order.append(other)
    return order
