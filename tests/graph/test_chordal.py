from functools import partial
from itertools import combinations, islice

import networkx as nx
import numpy as np
import pytest

from pgmjax import graph as pg
from tests.graph.examples import SIX, SQUARE, all_undirected, arcs, links, subsets, truths, undirected
from tests.graph.joint import MISCONCEPTION

RANDOM = [nx.gnp_random_graph(9, 0.15 + seed % 5 / 8, seed=seed) for seed in range(60)]


def test_cliques_of_six():
    assert links(pg.maximal_cliques(SIX)) == "ABC BCD DE F"
    assert len(set(pg.all_cliques(SIX))) == 14


def test_cliques_by_brute_force():
    for graph in all_undirected():
        complete = [c for c in subsets("ABCD")[1:] if all(graph.has_edge(*p) for p in combinations(c, 2))]
        maximal = [c for c in complete if not any(set(c) < set(other) for other in complete)]
        assert links(pg.all_cliques(graph)) == links(complete)
        assert links(pg.maximal_cliques(graph)) == links(maximal)


def test_maximal_cliques_are_lazy():
    cliques = pg.maximal_cliques(nx.complete_multipartite_graph(*[3] * 30))
    assert [len(clique) for clique in islice(cliques, 5)] == [30] * 5


def test_chordality_comes_with_an_order_or_a_cycle():
    for graph in [*all_undirected("ABCDE"), *RANDOM]:
        order, cycle = pg.perfect_elimination_order(graph), pg.chordless_cycle(graph)
        assert pg.is_chordal(graph) is nx.is_chordal(graph) is (cycle is None) is (order is not None)
        if cycle is None:
            assert pg.triangulate(graph, order).fill == []
        else:
            assert len(cycle) == graph.subgraph(cycle).number_of_edges() >= 4
            assert nx.is_simple_path(graph, cycle) and graph.has_edge(cycle[0], cycle[-1])


def test_named_triangulations():
    assert pg.triangulate(SQUARE, list("ABCD")).fill == [("B", "D")]
    assert pg.triangulate(SQUARE, list("DCBA")).fill == [("A", "C")]
    assert pg.triangulate(undirected("AB BC"), list("BAC")).fill == [("A", "C")]
    assert [len(pg.triangulate(nx.cycle_graph(n)).fill) for n in range(3, 9)] == list(range(6))
    grid = pg.triangulate(nx.grid_2d_graph(3, 3))
    assert (grid.width, len(grid.fill)) == (3, 5)
    assert pg.is_chordal(SIX) and pg.triangulate(SIX).fill == []


def test_sizes_steer_the_chord():
    for sizes, chord in ({"A": 9}, "BD"), ({"B": 9}, "AC"):
        assert links(pg.triangulate(SQUARE, heuristic="weighted-min-fill", sizes=sizes).fill) == chord


@pytest.mark.parametrize("heuristic", ["min-fill", "weighted-min-fill", "min-size", "sweep"])
def test_a_triangulation_is_its_order_replayed(heuristic):
    rng = np.random.default_rng(14)
    for graph in RANDOM:
        sizes = dict(zip(graph, rng.integers(1, 5, len(graph))))
        result = pg.triangulate(graph, heuristic=heuristic, sizes=sizes)
        left, fill, width = graph.copy(), [], 0

        def missing(node, left=left):
            return [pair for pair in combinations(sorted(left[node]), 2) if not left.has_edge(*pair)]

        scores = {
            "min-fill": lambda node: len(missing(node)),
            "weighted-min-fill": lambda node, w=sizes: sum(w[a] * w[b] for a, b in missing(node)),
        }
        for node in result.order:
            if heuristic in scores:
                assert scores[heuristic](node) == min(map(scores[heuristic], left))
            fill += missing(node)
            width = max(width, left.degree(node))
            left.add_edges_from(missing(node))
            left.remove_node(node)
        assert (sorted(result.fill), result.width, len(left)) == (sorted(fill), width, 0)
        assert nx.is_chordal(result.graph) and len(result.graph.edges) == len(graph.edges) + len(fill)


def test_misconception_as_a_dag():
    dag = pg.triangulate(SQUARE, list("DCBA")).to_dag()
    assert arcs(dag) == "AB AC AD BC CD" == arcs(pg.minimal_imap(list("ABCD"), MISCONCEPTION.independent))
    assert truths(partial(pg.is_d_separated, dag), dag) == {"BD|AC"}


def test_a_dag_keeps_all_independencies_just_when_the_graph_is_chordal():
    for graph in all_undirected():
        dag = pg.triangulate(graph).to_dag()
        kept, implied = (
            truths(partial(pg.is_d_separated, dag), dag),
            truths(partial(pg.is_separated, graph), dag),
        )
        assert not any(pg.immoralities(dag))
        assert kept <= implied and (kept == implied) is pg.is_chordal(graph)


def test_the_clique_tree_of_six():
    tree = pg.clique_tree(SIX)
    separators = {links([a, b]): "".join(shared) for a, b, shared in tree.edges(data="separator")}
    assert separators == {"ABC BCD": "BC", "BCD DE": "D", "DE F": ""}


def test_clique_trees_have_the_running_intersection_property():
    for graph in [
        *filter(nx.is_chordal, all_undirected("ABCDE")),
        *(pg.triangulate(g).graph for g in RANDOM),
    ]:
        tree = pg.clique_tree(graph)
        assert nx.is_tree(tree) and set(tree) == set(pg.maximal_cliques(graph))
        assert all(set(shared) == set(a) & set(b) for a, b, shared in tree.edges(data="separator"))
        # In a tree, k cliques are connected just when k - 1 edges lie among them.
        for node in graph:
            edges = sum(node in shared for _, _, shared in tree.edges(data="separator"))
            assert edges == sum(node in clique for clique in tree) - 1


def test_the_empty_graph():
    empty = nx.Graph()
    assert pg.is_chordal(empty) and len(pg.clique_tree(empty)) == 0 and pg.triangulate(empty).order == []
