"""Context-specific independence: the edges that a context switches off, and separation without them."""

from collections.abc import Mapping

from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.names import Name
from pgmjax.graph.checks import checked_dag, disjoint_nodes, known_nodes
from pgmjax.graph.dependence import Context, Dependence
from pgmjax.graph.deterministic import is_deterministically_separated
from pgmjax.graph.graphs import DiGraph, Edge, new_graph


def spurious_edges(dag: DiGraph, context: Context, cpds: Mapping[Name, Dependence]) -> list[Edge]:
    """The edges whose child, in `context`, does not vary with their parent.

    `cpds` maps a node to a function that takes the context's labels for its parents, and gives the
    parents that still matter. `table_dependence` and `rule_dependence` make such functions. A node
    that is left out keeps its parents, and a variable of the context keeps its children.

    >>> tree = rule_dependence([{"A": 0}, {"A": 1, "B": 0}, {"A": 1, "B": 1}])
    >>> spurious_edges(nx.DiGraph(["AC", "BC"]), {"A": 0}, {"C": tree})
    [('B', 'C')]
    """
    parents, _, _ = checked_dag(dag)
    if not isinstance(context, Mapping):
        raise EvidenceError(f"context: expected a mapping of nodes to labels, not {context!r}.")
    known_nodes(dag, list(context), "context")
    spurious: list[Edge] = []
    for child in known_nodes(dag, list(cpds), "cpds"):
        if not callable(cpds[child]):
            raise ModelError(
                f"cpds, {child!r}: expected a function of the context. "
                "Make one with table_dependence() or rule_dependence()."
            )
        own = parents[child]
        needed = set(cpds[child]({parent: context[parent] for parent in own if parent in context}))
        # A rule mentions the child too.
        if strangers := sorted(map(repr, needed.difference(own, [child]))):
            raise ModelError(
                f"The CPD of {child!r} depends on {listing(strangers)}, but its parents are ({listing(own)})."
            )
        spurious += [(parent, child) for parent in own if parent not in needed and parent not in context]
    return spurious


def is_csi_separated(
    dag: DiGraph,
    x: object,
    y: object,
    given: object = (),
    *,
    context: Context,
    cpds: Mapping[Name, Dependence],
    deterministic: object = (),
) -> bool:
    """Whether `given` and the context's variables separate `x` from `y` once spurious edges are gone.

    True implies independence in that context, vacuously so if it has probability zero. False does
    not imply dependence. A `deterministic` node is known once its remaining parents are.

    >>> tree = rule_dependence([{"A": 0}, {"A": 1, "B": 0}, {"A": 1, "B": 1}])
    >>> is_csi_separated(nx.DiGraph(["AC", "BC"]), "B", "C", context={"A": 0}, cpds={"C": tree})
    True
    """
    spurious = set(spurious_edges(dag, context, cpds))
    first, second, fixed = disjoint_nodes(dag, x=x, y=y, context=list(context))
    reduced = new_graph(dag, (edge for edge in dag.edges if edge not in spurious), directed=True)
    observed = [*known_nodes(dag, given, "given"), *fixed]
    return is_deterministically_separated(reduced, first, second, observed, deterministic=deterministic)
