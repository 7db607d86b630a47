"""The symbolic layer against networkx and pgmpy, and its growth with the size of the graph.

Run as `python -m bench.graph`. Every answer is checked before its time is shown, and the exit
status is 1 if a goal is missed.
"""

import gc
import gzip
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from random import Random
from time import perf_counter
from typing import Any

import networkx as nx

from pgmjax import graph as pg

NETWORKS = ("alarm", "andes", "link", "munin")
SIZES = (10_000, 100_000)
# Linear work slows by more than tenfold between these sizes, as the graph leaves the cache. So growth is
# judged against that of a plain linear pass over the same graph, which quadratic work would exceed tenfold.
YARDSTICK = "networkx's topological sort"
NEAR_LINEAR = 3


def best_time(call: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The shortest of several runs, and the answer."""
    times = []
    for _ in range(repeats):
        answer = None
        gc.collect()
        start = perf_counter()
        answer = call()
        times.append(perf_counter() - start)
    return min(times), answer


def require(right: bool, what: str) -> None:
    if not right:
        raise AssertionError(f"Wrong answer: {what}.")


def structure(name: str) -> nx.DiGraph:
    """The DAG of a bnlearn network in pgmpy's wheel."""
    packed = files("pgmpy").joinpath(f"utils/example_models/{name}.bif.gz").read_bytes()
    dag = nx.DiGraph()
    for family in re.findall(r"probability\s*\(([^)]*)\)", gzip.decompress(packed).decode()):
        child, *parents = re.findall(r"[^\s,|]+", family)
        dag.add_node(child)
        dag.add_edges_from((parent, child) for parent in parents)
    return dag


def compare(
    title: str, ours: Callable[[], Any], peer: Callable[[], Any], goal: float, read: Callable[[Any], Any]
) -> bool:
    """Show one ratio. `read` turns either answer into something comparable."""
    (our_time, answer), (peer_time, expected) = best_time(ours, 5), best_time(peer, 3)
    require(read(answer) == read(expected), title)
    ratio = peer_time / our_time
    verdict = "" if ratio >= goal else "  MISSED"
    print(f"{title:<42}{our_time * 1e3:>10.2f}{peer_time * 1e3:>10.2f}{ratio:>8.1f}x{goal:>6g}x{verdict}")
    return ratio >= goal


def d_separation(name: str) -> bool:
    dag, random = structure(name), Random(0)
    drawn = [random.sample(list(dag), 2 + random.randrange(len(dag) // 5)) for _ in range(100)]
    questions = [({x}, {y}, set(given)) for x, y, *given in drawn]
    return compare(
        f"100 d-separations, {name} (networkx)",
        lambda: [pg.is_d_separated(dag, *question) for question in questions],
        lambda: [nx.is_d_separator(dag, *question) for question in questions],
        1,
        list,
    )


def equivalence(name: str) -> list[bool]:
    from pgmpy.base import DAG

    dag = structure(name)
    other = dag.copy()
    # pgmpy compares immoralities as lists, so it is right only while the order of parents is kept.
    for a, b in dict(edge for edge in pg.covered_edges(dag) if dag.in_degree(edge[1]) == 1).items():
        other.remove_edge(a, b)
        other.add_edge(b, a)
    require(dag.edges != other.edges, "the two DAGs are one")
    peer, peer_other = DAG(dag.edges), DAG(other.edges)
    return [
        compare(f"CPDAG, {name} (pgmpy)", partial(pg.cpdag, dag), peer.to_pdag, 2, lambda g: set(g.edges)),
        compare(
            f"equivalence, {name} (pgmpy)",
            partial(pg.is_equivalent, dag, other),
            partial(peer.is_iequivalent, peer_other),
            2,
            bool,
        ),
    ]


def shapes(count: int) -> Iterator[tuple[str, nx.DiGraph]]:
    """Sparse DAGs in which every node descends from 0."""
    random = Random(0)
    edges = {
        "chain": [(i - 1, i) for i in range(1, count)],
        "hub with children": [(0, i) for i in range(1, count)],
        "hub with parents": [edge for i in range(1, count - 1) for edge in ((i - 1, i), (i, count - 1))],
        "random": [(random.randrange(i), i) for i in range(1, count) for _ in range(2)],
    }
    return ((shape, nx.DiGraph(own)) for shape, own in edges.items())


def times_on(shape: str, dag: nx.DiGraph) -> dict[str, float]:
    """Seconds for each operation. Separations are true ones, so no search can stop early."""
    last, plain = len(dag) - 1, pg.skeleton(dag)
    # The last node has no children, so its parents shield it from all the others.
    others = [node for node in dag if node != last and not dag.has_edge(node, last)]
    question = (others[0], last, list(dag.pred[last]))
    reversible = {"chain": last, "hub with children": last, "hub with parents": last - 1}.get(shape)
    cases: dict[str, tuple[Callable[[], Any], Callable[[Any], bool]]] = {
        YARDSTICK: (lambda: list(nx.topological_sort(dag)), lambda order: len(order) == len(dag)),
        "d-separation": (partial(pg.is_d_separated, dag, *question), bool),
        "c-separation": (partial(pg.is_c_separated, dag, *question), bool),
        "separation": (partial(pg.is_separated, plain, *question), bool),
        "CPDAG": (
            partial(pg.cpdag, dag),
            lambda g: (
                pg.is_equivalent(next(pg.members(g)), dag)
                if reversible is None
                else len(g.edges) == len(dag.edges) + reversible
            ),
        ),
    }
    # The moral graph of a hub with many parents is itself quadratic.
    if shape != "hub with parents":
        cases["moralisation"] = partial(pg.moralize, dag), lambda g: g.edges == nx.moral_graph(dag).edges
    times = {}
    for operation, (call, is_right) in cases.items():
        times[operation], answer = best_time(call, 3)
        require(is_right(answer), f"{operation}, {shape}")
    return times


def growth() -> list[bool]:
    small, large = ({shape: times_on(shape, dag) for shape, dag in shapes(size)} for size in SIZES)
    met = []
    for shape, times in large.items():
        print(f"{f'ms on {shape}':<42}{SIZES[0]:>10,}{SIZES[1]:>10,}{'growth':>9}{'goal':>7}")
        goal = NEAR_LINEAR * times[YARDSTICK] / small[shape][YARDSTICK]
        for operation, time in times.items():
            before = small[shape][operation]
            met.append(time / before <= goal)
            row = f"  {operation:<40}{before * 1e3:>10.1f}{time * 1e3:>10.1f}{time / before:>8.0f}x"
            print(row if operation == YARDSTICK else f"{row}{goal:>6.0f}x{'' if met[-1] else '  MISSED'}")
    return met


def main() -> int:
    # Growth comes first: once pgmpy is imported, every garbage collection walks its objects too.
    met = growth()
    print(f"\n{'ms, against a peer':<42}{'pgmjax':>10}{'peer':>10}{'ratio':>9}{'goal':>7}")
    met += [*map(d_separation, NETWORKS), *equivalence("munin")]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
