from functools import partial

import networkx as nx
import numpy as np
import pytest

import pgmjax as pj
from pgmjax import graph as pg
from tests.graph.examples import (
    CHAIN,
    FIVE_DAG,
    SQUARE,
    directed,
    elementary,
    random_chain_graph,
    truths,
    undirected,
)
from tests.graph.joint import COPY, FIVE, MISCONCEPTION, XOR, random_joint, sparse_joint, uniform

CHECKS = pg.pairwise_violation, pg.local_violation, pg.global_violation


def verdicts(graph, joint):
    violations = [check(graph, joint.independent) for check in CHECKS]
    for violation in filter(None, violations):
        assert pg.is_c_separated(graph, *violation) and not joint.independent(*violation)
    return [violation is None for violation in violations]


def test_local_independencies_of_five():
    assert sorted(map(str, pg.local_independencies(FIVE_DAG))) == [
        "A _|_ B, D",
        "B _|_ A",
        "C _|_ D | A, B",
        "D _|_ A, C, E | B",
        "E _|_ A, B, D | C",
    ]
    assert pg.is_imap(FIVE_DAG, FIVE.independent)


def test_non_descendants_include_the_rest_of_a_component():
    expected = ["A _|_ B", "B _|_ A", "C _|_ B | A, D", "D _|_ A | B, C"]
    assert list(map(str, pg.local_independencies(CHAIN))) == expected
    assert list(map(str, pg.pairwise_independencies(CHAIN))) == expected
    # D lies below all of A - B - C, though only C has the arrow.
    assert str(next(pg.local_independencies(directed("AB BA BC CB CD")))) == "A _|_ C | B"


def test_zeros_tell_the_three_properties_apart():
    assert verdicts(undirected("", "ABC"), COPY) == [True, False, False]
    assert verdicts(undirected("AB CD"), uniform("ABCD", ["0000", "1111"])) == [True, True, False]


def test_independent_pairs_do_not_make_independent_sets():
    assert not pg.is_imap(directed("", "ABC"), XOR.independent)
    assert pg.is_imap(directed("AB AC BC"), XOR.independent)


def test_globally_markov_without_factorising():
    joint = uniform("ABCD", ["0000", "1000", "1100", "1110", "0001", "0011", "0111", "1111"])
    assert verdicts(SQUARE, joint) == [True] * 3
    assert all(joint.marginal(frozenset(edge)).all() for edge in SQUARE.edges)


def test_misconception_needs_every_edge():
    assert verdicts(SQUARE, MISCONCEPTION) == [True] * 3
    assert verdicts(undirected("BC CD DA"), MISCONCEPTION) == [False] * 3


@pytest.mark.parametrize("join", [0, 0.6, 1])
def test_the_properties_coincide_for_positive_distributions(join):
    rng = np.random.default_rng(7)
    for _ in range(30):
        graph = random_chain_graph(rng, 6, 0.5, join)
        joint = random_joint(graph, rng)
        assert verdicts(graph, joint) == [True] * 3
        a, b = next(iter(graph.edges))
        graph.remove_edges_from([(a, b), (b, a)])
        assert verdicts(graph, joint) == [False] * 3


@pytest.mark.parametrize("join", [0, 0.6, 1])
def test_the_global_check_equals_checking_every_separation_despite_zeros(join):
    rng = np.random.default_rng(8)
    graphs = [random_chain_graph(rng, 5, 0.55, join) for _ in range(30)]
    implied = [truths(partial(pg.is_c_separated, graph), graph) for graph in graphs]
    passed = 0
    for _ in range(30):
        joint = sparse_joint("ABCDE", rng)
        true = truths(joint.independent, "ABCDE")
        for graph, claims in zip(graphs, implied):
            pairwise, local, everything = verdicts(graph, joint)
            assert everything is (claims <= true) and pairwise >= local >= everything
            passed += everything
    assert 50 < passed < 850


def test_every_separation_of_an_undirected_graph_is_within_a_global_statement():
    rng = np.random.default_rng(9)
    for _ in range(15):
        graph = nx.Graph(random_chain_graph(rng, 7, 0.45, join=1))
        if not nx.is_connected(graph):
            continue
        basis = [tuple(map(set, statement)) for statement in pg.global_independencies(graph)]
        for [a], [b], given in elementary(list(graph)):
            covered = any(z <= set(given) and {a, b} & x and {a, b} & y for x, y, z in basis)
            assert covered is pg.is_separated(graph, a, b, given)


def test_the_global_check_is_polynomial_on_a_cycle_and_refuses_a_grid_unasked():
    assert sum(1 for _ in pg.global_independencies(nx.cycle_graph(30))) == 30 * 27 // 2
    with pytest.raises(pj.TooLarge, match="64 nodes takes more than max_tests=500"):
        pg.is_imap(nx.grid_2d_graph(8, 8), lambda *_: pytest.fail("asked"), max_tests=500)
