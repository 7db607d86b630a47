from functools import partial
from itertools import permutations

import networkx as nx
import numpy as np
import pytest

import pgmjax as pj
from pgmjax import graph as pg
from tests.graph.examples import (
    FIVE_DAG,
    SQUARE,
    all_dags,
    arcs,
    directed,
    links,
    random_chain_graph,
    truths,
)
from tests.graph.joint import COPY, FIVE, MISCONCEPTION, XOR, random_joint, sparse_joint

METHODS = ["pairwise", "blankets"]


def check_minimal(graph, joint):
    true = truths(joint.independent, graph)
    assert truths(partial(pg.is_c_separated, graph), graph) <= true
    for edge in graph.edges:
        smaller = graph.copy()
        smaller.remove_edge(*edge)
        assert not truths(partial(pg.is_c_separated, smaller), graph) <= true


def test_the_order_decides_the_minimal_imap():
    assert arcs(pg.minimal_imap(list("ABCDE"), FIVE.independent)) == arcs(FIVE_DAG)
    assert arcs(pg.minimal_imap(list("EDCBA"), FIVE.independent)) == "BA CA CB DB DC EC ED"


def test_copy_keeps_one_parent():
    assert arcs(pg.minimal_imap(list("ABC"), COPY.independent)) in ("AB AC", "AB BC")
    assert pg.minimal_blanket(list("ABC"), COPY.independent, "A") in ({"B"}, {"C"})


def test_directed_imaps_are_minimal_despite_zeros():
    rng = np.random.default_rng(10)
    for _ in range(8):
        joint = sparse_joint("ABCD", rng)
        for order in list(permutations("ABCD"))[::3]:
            check_minimal(pg.minimal_imap(list(order), joint.independent), joint)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("joint", "edges"), [(MISCONCEPTION, "AB AD BC CD"), (FIVE, "AB AC BC BD CE")])
def test_both_constructions_agree_on_positive_distributions(method, positive, joint, edges):
    graph = pg.minimal_undirected_imap(joint.variables, joint.independent, method=method, positive=positive)
    assert links(graph.edges) == edges
    for node in graph:
        assert pg.minimal_blanket(joint.variables, joint.independent, node) == set(graph[node])


def test_copy_is_refused_or_gets_a_path():
    with pytest.raises(pj.ModelError, match=r"implies B _\|_ A, which is false. Zeros"):
        pg.minimal_undirected_imap(list("ABC"), COPY.independent)
    check_minimal(pg.minimal_undirected_imap(list("ABC"), COPY.independent, method="blankets"), COPY)


@pytest.mark.parametrize("method", METHODS)
def test_undirected_imaps_are_right_or_refused_with_zeros(method):
    rng = np.random.default_rng(11)
    refused = 0
    for _ in range(60):
        joint = sparse_joint("ABCDE", rng)
        try:
            graph = pg.minimal_undirected_imap(joint.variables, joint.independent, method=method)
        except pj.ModelError:
            refused += 1
            assert pg.is_imap(
                pg.moralize(pg.minimal_imap(joint.variables, joint.independent)), joint.independent
            )
        else:
            check_minimal(graph, joint)
    assert 0 < refused < 60


def test_a_positive_distribution_can_skip_a_verification_that_is_too_large():
    grid = nx.grid_2d_graph(4, 4)
    find = partial(pg.minimal_undirected_imap, list(grid), partial(pg.is_separated, grid), max_tests=50)
    with pytest.raises(pj.TooLarge, match="positive=True"):
        find()
    assert nx.utils.graphs_equal(find(positive=True), grid)


def test_the_perfect_map_of_five():
    assert arcs(pg.perfect_map(FIVE.variables, FIVE.independent)) == "AC BC BD CE DB"


def test_the_perfect_map_of_every_four_node_class_and_some_larger():
    rng = np.random.default_rng(12)
    one_each = {arcs(pg.cpdag(dag)): dag for dag in all_dags()}
    for dag in [*one_each.values(), *(random_chain_graph(rng, 6, 0.5, join=0) for _ in range(15))]:
        found = pg.perfect_map(list(dag), random_joint(dag, rng).independent)
        assert nx.utils.graphs_equal(found, pg.cpdag(dag))


def test_misconception_has_no_perfect_map():
    assert MISCONCEPTION.table.sum() == 7_201_840
    true = truths(MISCONCEPTION.independent, "ABCD")
    assert true == truths(partial(pg.is_separated, SQUARE), "ABCD") == {"AC|BD", "BD|AC"}
    assert pg.perfect_map(list("ABCD"), MISCONCEPTION.independent) is None
    for edges, false in ("AB AD BC DC", "BD|A"), ("BA DA BC DC", "BD|"):
        implied = truths(partial(pg.is_d_separated, directed(edges)), "ABCD")
        assert false in implied and "BD|AC" not in implied


def test_xor_has_no_perfect_map():
    assert pg.perfect_map(list("ABC"), XOR.independent) is None


def test_an_imap_that_misses_an_independence_is_not_perfect():
    def also_marginally(x, y, given):
        return {*x, *y} == {"A", "C"} and given in ([], ["B"])

    assert pg.perfect_map(list("ABC"), also_marginally) is None


def test_a_perfect_map_is_found_just_when_one_of_the_543_dags_is_one():
    rng = np.random.default_rng(13)
    known = {truths(partial(pg.is_d_separated, dag), "ABCD"): arcs(pg.cpdag(dag)) for dag in all_dags()}
    joints = [MISCONCEPTION, *(sparse_joint("ABCD", rng) for _ in range(100))]
    joints += [random_joint(random_chain_graph(rng, 4, 0.65, 0.7), rng) for _ in range(100)]
    for joint in joints:
        found = pg.perfect_map(joint.variables, joint.independent)
        assert (None if found is None else arcs(found)) == known.get(truths(joint.independent, "ABCD"))


@pytest.mark.parametrize("variables", [[], ["A"]])
def test_the_perfect_map_of_next_to_nothing(variables):
    assert list(pg.perfect_map(variables, FIVE.independent)) == variables


@pytest.mark.parametrize(("count", "size"), [(14, "372,736"), (100_000, "about 1e30112")])
def test_a_large_perfect_map_is_refused_with_its_size(count, size):
    with pytest.raises(pj.TooLarge, match=size):
        pg.perfect_map(range(count), lambda *_: pytest.fail("asked"))
