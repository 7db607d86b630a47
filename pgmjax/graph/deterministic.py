"""Separation in a DAG where some nodes are functions of their parents."""

from pgmjax.core.names import Name
from pgmjax.graph.checks import checked_dag, disjoint_nodes, known_nodes
from pgmjax.graph.dseparation import is_d_separated
from pgmjax.graph.graphs import DiGraph


def determined(dag: DiGraph, given: object = (), *, deterministic: object) -> set[Name]:
    """`given`, and each `deterministic` node whose parents are all given or determined in turn.

    >>> sorted(determined(nx.DiGraph(["AB", "BC", "CD"]), "A", deterministic=["B", "C"]))
    ['A', 'B', 'C']
    """
    parents, _, order = checked_dag(dag)
    known = set(known_nodes(dag, given, "given"))
    functions = set(known_nodes(dag, deterministic, "deterministic"))
    # Parents come first, so one pass reaches the fixed point.
    for node in order:
        if node in functions and known.issuperset(parents[node]):
            known.add(node)
    return known


def is_deterministically_separated(
    dag: DiGraph, x: object, y: object, given: object = (), *, deterministic: object
) -> bool:
    """Whether `x` and `y` are d-separated by all that `given` determines.

    A determined node of `x` or `y` is a constant, and drops out. The answer holds whatever the
    functions are; particular functions can give more independencies.

    >>> dag = nx.DiGraph(["AC", "BC", "CD", "CE"])
    >>> is_deterministically_separated(dag, "D", "E", ["A", "B"], deterministic="C")
    True
    """
    checked_dag(dag)
    first, second, observed = disjoint_nodes(dag, x=x, y=y, given=given)
    known = determined(dag, observed, deterministic=deterministic)
    return is_d_separated(dag, set(first) - known, set(second) - known, list(known))
