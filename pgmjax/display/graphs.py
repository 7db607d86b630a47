"""Any networkx graph as a diagram, with an active trail if asked, and how each variable looks in one."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import networkx as nx
import numpy as np

from pgmjax.core.arrays import Array
from pgmjax.core.errors import EvidenceError
from pgmjax.core.labels import States, stateless
from pgmjax.core.names import Name, as_names
from pgmjax.display.diagram import MOST_EDGES, Diagram, Edge, arranged, check_size, escaped
from pgmjax.display.markup import Html
from pgmjax.display.picture import AMBER, BLUE, GREY, INK, PALE, PALE_AMBER, RED, number, percent, some, text
from pgmjax.factors.cpd import shown_moments
from pgmjax.factors.tables.factor import Factor
from pgmjax.graph import active_trail
from pgmjax.graph.graphs import disjoint_nodes
from pgmjax.models.networks import FactorNode

# The most rows of a card, and the width of a full bar in points.
MOST_STATES, _BAR = 8, 56
# The characters after which a list of names goes on to another line.
_LINE = 22

OBSERVED = {"color": AMBER, "fillcolor": PALE_AMBER, "penwidth": 1.6}
_FACTOR = {"label": "", "style": "filled", "color": INK, "fillcolor": INK, "width": 0.13, "height": 0.13}

_ON_TRAIL = {"color": RED, "penwidth": 2.5}


def of_graph(graph: nx.Graph, given: Any = None, variables: Any = None, trail: Any = None) -> Diagram:
    """A graph, in which the nodes `given` are marked."""
    if given is None and trail is None and _is_clique_tree(graph):
        return of_cliques(part_of(graph, variables))
    marked = disjoint_nodes(graph, given=list(given) if isinstance(given, Mapping) else given_names(given))[0]
    path, caption = find_trail(graph, trail, marked)
    return diagram_of(part_of(graph, variables), dict.fromkeys(marked, OBSERVED), path, caption)


def _is_clique_tree(graph: nx.Graph) -> bool:
    return (
        type(graph) is nx.Graph
        and all(isinstance(node, tuple) for node in graph)
        and {type(shared) for *_, shared in graph.edges(data="separator")} in ({tuple}, {frozenset})
        and nx.is_forest(graph)
    )


def given_names(given: Any) -> list[Name]:
    """The names in `given`, when that has no labels."""
    return [] if given is None else list(as_names(given))


def part_of(graph: nx.Graph, variables: Any) -> nx.Graph:
    """The graph among some variables, in its own order, with the factors that touch them."""
    if variables is None:
        return graph
    stateless(as_names(list(graph))).numbered(variables)
    kept = set(as_names(variables))
    check_size(len(kept))
    kept.update(
        [node for name in kept for node in nx.all_neighbors(graph, name) if isinstance(node, FactorNode)]
    )
    part = graph.__class__()
    part.add_nodes_from([node for node in graph if node in kept])
    part.add_edges_from([edge for edge in graph.edges(list(part), data=True) if edge[1] in kept])
    return part


def find_trail(
    graph: nx.Graph, ends: Any, hard: Collection[Name], soft: Collection[Name] = ()
) -> tuple[list[Name], str]:
    """A shortest active trail between two ends, if there is one, and a caption that says which is so."""
    if ends is None:
        return [], ""
    if not isinstance(ends, tuple | list) or len(ends) != 2:
        raise EvidenceError(f"trail takes its two ends, as in trail=(x, y), not {ends!r}")
    x, y, _ = disjoint_nodes(graph, x=ends[0], y=ends[1], given=list(hard))
    if graph.is_directed():
        if not nx.is_directed_acyclic_graph(graph):
            raise EvidenceError("a trail is drawn in a DAG or an undirected graph, and this is neither")
        # Soft evidence is an observed child of its variable: it opens a collider, and blocks nothing.
        children = {name: object() for name in soft}
        dag = nx.compose(nx.DiGraph(graph), nx.DiGraph(list(children.items())))
        path = active_trail(dag, x, y, [*hard, *children.values()])
    else:
        paths = nx.multi_source_dijkstra_path(nx.restricted_view(graph, hard, ()), x, weight=lambda *_: 1)
        path = min([paths[end] for end in y if end in paths], key=len, default=None)
    known = [*hard, *[f"the likelihood of {name}" for name in soft]]
    given = f" given {some(known, 4)}" if known else ""
    return path or [], f"{'An' if path else 'No'} active trail from {some(x, 3)} to {some(y, 3)}{given}"


def diagram_of(
    graph: nx.Graph,
    looks: Mapping[Name, Mapping[str, Any]],
    trail: Sequence[Name] = (),
    caption: str = "",
    cards: bool = False,
    layout: Mapping[str, Any] | None = None,
) -> Diagram:
    """A graph whose nodes have these `looks`, if any. `cards` need more room than names do."""
    check_graph(graph)
    edges, steps = _edges(graph), {*pairwise(trail), *pairwise(trail[::-1])}
    check_size(0, len(edges))
    diagram = Diagram(caption, **layout or arranged(graph, edges, cards))
    for node in graph:
        look = looks.get(node, {})
        look = {**(_FACTOR if isinstance(node, FactorNode) and not look else named(node)), **look}
        diagram.add_node(node, **look | (_ON_TRAIL if node in trail else {}))
    for tail, head, look in edges:
        diagram.add_edge(tail, head, **look | (_ON_TRAIL if (tail, head) in steps else {}))
    return diagram


def check_graph(graph: nx.Graph) -> None:
    """Refuse a graph that is too large even if all its arcs pair up into lines."""
    check_size(len(graph))
    if (edges := graph.number_of_edges()) > MOST_EDGES * (1 + graph.is_directed()):
        check_size(0, edges)


def of_cliques(tree: nx.Graph) -> Diagram:
    """A clique tree, spreading out from its centre, with each separator on its edge."""
    check_graph(tree)
    diagram = Diagram(rankdir="LR", nodesep=0.12, ranksep=0.25)
    for clique in tree:
        diagram.add_node(clique, label=wrapped(clique), fontsize=11)
    for part in nx.connected_components(tree):
        for near, far in nx.bfs_edges(tree, nx.center(tree.subgraph(part))[0]):
            shared = tree.edges[near, far]["separator"]
            diagram.add_edge(near, far, dir="none", label=wrapped(shared) if shared else "", fontsize=9)
    return diagram


def _edges(graph: nx.Graph) -> list[Edge]:
    """The edges and their looks. Two plain arcs between the same nodes are one line, as in a CPDAG."""
    edges, lines = [], set()
    for tail, head, data in graph.edges(data=True):
        look: dict[str, Any] = {} if graph.is_directed() else {"dir": "none"}
        if isinstance(share := data.get("probability", data.get("strength")), float | int):
            look |= {"label": f" {share:.3g} ", "penwidth": f"{0.7 + 2 * min(abs(share), 1):.2f}"}
        elif (head, tail) in lines:
            continue
        elif not graph.is_multigraph() and tail != head and graph.has_edge(head, tail):
            look["dir"] = "none"
            lines.add((tail, head))
        edges.append((tail, head, look))
    return edges


# --- A node: its name alone, or a card with its posterior.


def named(name: Name, detail: str = "") -> dict[str, Any]:
    """A node with a name, and perhaps a small line under it."""
    under = f'<br/><font point-size="9" color="{GREY}">{escaped(detail, 60)}</font>' if detail else ""
    return {"label": Html(escaped(name) + under)}


def wrapped(names: Collection[Name], most: int = 12) -> Html:
    """Some names on short lines."""
    lines: list[str] = []
    for name in [*map(text, islice(names, most)), *[f"{len(names) - most:,} more"] * (len(names) > most)]:
        if lines and len(lines[-1]) + len(name) <= _LINE:
            lines[-1] += f", {name}"
        else:
            lines.append(name)
    return Html(",<br/>".join([escaped(line, 300) for line in lines]))


def observed(name: Name, value: object) -> dict[str, Any]:
    """A node that says what was seen."""
    row = f'<tr><td><font point-size="11">= {escaped(value)}</font></td></tr>'
    return _card(name, [row], 1) | OBSERVED


def posterior(name: Name, found: Any, soft: bool = False) -> dict[str, Any]:
    """A card with a bar for each state, or with a mean and a standard deviation. It is amber under `soft` evidence."""
    if isinstance(found, Factor):
        states = zip(*top_states(found.states.labels[0], np.asarray(found.values)))
        rows = [_row(label, share, AMBER if soft else BLUE) for label, share in states]
    else:
        mean, var = (np.ravel(each)[0] for each in shown_moments(found))
        rows = [f'<tr><td colspan="3"><font point-size="11">{number(mean)} ± {var**0.5:.3g}</font></td></tr>']
    look = {"color": AMBER, "style": "rounded,filled,dashed", "penwidth": 1.6} if soft else {}
    return _card(name, rows, 3) | {"fillcolor": "white"} | look


def top_states(labels: States, shares: Array) -> tuple[States, Array]:
    """States, and their probabilities on a last axis. Of very many, the least probable are added up."""
    if len(labels) <= MOST_STATES:
        return labels, shares
    totals = np.nansum(shares.reshape(-1, len(labels)), 0)
    kept, others = np.split(np.argsort(-totals, kind="stable"), [MOST_STATES - 1])
    kept.sort()
    shares = np.concatenate([shares[..., kept], shares[..., others].sum(-1, keepdims=True)], -1)
    return (*[labels[at] for at in kept], f"{len(others):,} others"), shares


def _card(name: Name, rows: list[str], columns: int) -> dict[str, Any]:
    heading = f'<tr><td colspan="{columns}" cellpadding="2"><b>{escaped(name)}</b></td></tr>'
    table = f'<table border="0" cellspacing="1" cellpadding="1">{heading}{"".join(rows)}</table>'
    return {"label": Html(table), "margin": "0.06,0.02"}


def _row(label: object, share: float, colour: str) -> str:
    filled = round(_BAR * share) if 0 <= share <= 1 else 0
    cells = [
        f'<td fixedsize="true" width="{width}" height="9" bgcolor="{shade}"></td>'
        for width, shade in ((filled, colour), (_BAR - filled, PALE))
        if width
    ]
    bar = f'<table border="0" cellspacing="0" cellpadding="0"><tr>{"".join(cells)}</tr></table>'
    left, right = (
        f'<td align="right"><font point-size="10">{escaped(each, 22)}</font></td>'
        for each in (label, percent(share))
    )
    return f'<tr>{left}<td width="{_BAR + 6}">{bar}</td>{right}</tr>'
