from functools import partial
from itertools import combinations

import networkx as nx
import numpy as np
import pytest

from pgmjax import graph as pg
from tests.graph.examples import (
    CHAIN,
    FIVE_DAG,
    SIX,
    all_dags,
    all_mixed,
    all_statements,
    all_undirected,
    directed,
    elementary,
    links,
    random_chain_graph,
    subsets,
    truths,
)
from tests.graph.joint import cpd, multiply, random_joint


def test_six():
    assert pg.is_separated(SIX, "A", "E", "D") and pg.is_separated(SIX, "A", "E", {"B", "C"})
    assert not pg.is_separated(SIX, "A", "E", "B")
    assert pg.is_separated(SIX, "A", "F")


def test_every_four_node_undirected_graph_agrees_with_its_numbers_and_with_c_separation():
    rng = np.random.default_rng(4)
    statements = all_statements("ABCD")
    assert len(all_undirected()) == 64
    for graph in all_undirected():
        joint, both_arcs = random_joint(graph, rng), graph.to_directed()
        for statement in statements:
            expected = joint.independent(*statement)
            assert pg.is_separated(graph, *statement) is expected
            assert pg.is_c_separated(graph, *statement) is expected
            assert pg.is_c_separated(both_arcs, *statement) is expected


def test_there_are_1688_chain_graphs_on_four_nodes():
    def is_valid(graph):
        return not any(nx.has_path(graph, b, a) for a, b in graph.edges if not graph.has_edge(b, a))

    verdicts = list(map(pg.is_chain_graph, all_mixed()))
    assert verdicts == list(map(is_valid, all_mixed()))
    assert sum(verdicts) == 1688
    assert not pg.is_chain_graph(directed("AA"))


def test_c_separation_agrees_with_the_numbers():
    rng = np.random.default_rng(5)
    for _ in range(60):
        graph = random_chain_graph(rng, 5, 0.5)
        assert truths(partial(pg.is_c_separated, graph), graph) == truths(
            random_joint(graph, rng).independent, graph
        )


def test_chain():
    assert pg.chain_components(CHAIN) == [(["A"], []), (["B"], []), (["C", "D"], ["A", "B"])]
    assert links(pg.moralize(CHAIN).edges) == "AB AC BD CD"
    crf = multiply("ABCD", [("AC", [2, 1, 1, 2]), ("BD", [3, 1, 1, 3]), ("CD", [4, 1, 1, 4])]).table
    normalisers = crf.sum((2, 3), keepdims=True)
    assert normalisers.ravel().tolist() == [33, 27, 27, 33]
    joint = multiply("ABCD", [("A", cpd(0.3)), ("B", cpd(0.6)), ("ABCD", crf / normalisers)])
    assert joint.table[1, 1, 1, 1] == pytest.approx(36 / 275)
    for independent in joint.independent, partial(pg.is_c_separated, CHAIN):
        assert truths(independent, "ABCD") == {"AB|", "AD|BC", "BC|AD"}


def test_a_component_ignores_the_moral_edges_of_later_ones():
    graph = directed("AB BA BC CB AD CD")
    first, second = pg.chain_components(graph)
    assert pg.moralize(graph).has_edge("A", "C") and pg.is_c_separated(graph, "A", "C", "B")
    assert links(pg.component_graph(graph, first).edges) == "AB BC"
    assert links(pg.component_graph(graph, second).edges) == "AC AD CD"


def test_moralising_five():
    moral = pg.moralize(FIVE_DAG)
    assert links(moral.edges) == "AB AC BC BD CE" and not pg.is_separated(moral, "A", "B")
    blankets = ["".join(sorted(pg.markov_blanket(FIVE_DAG, node))) for node in "ABCDE"]
    assert blankets == ["BC", "ACD", "ABE", "B", "C"]


def test_a_moral_graph_is_perfect_just_when_there_is_no_immorality():
    for dag in all_dags():
        moral = pg.moralize(dag)
        assert list(moral) == list(dag) and links(moral.edges) == links(nx.moral_graph(dag).edges)
        same = all(pg.is_separated(moral, *s) == pg.is_d_separated(dag, *s) for s in elementary("ABCD"))
        assert same is not any(pg.immoralities(dag))


def test_no_undirected_graph_is_perfect_for_a_collider():
    collider = truths(partial(pg.is_d_separated, directed("AC BC")), "ABC")
    assert collider not in [truths(partial(pg.is_separated, h), "ABC") for h in all_undirected("ABC")]


@pytest.mark.parametrize("join", [0, 0.5, 1])
def test_minimal_separators_and_blankets_by_brute_force(join):
    rng = np.random.default_rng(6)
    found = 0
    for _ in range(40):
        graph = random_chain_graph(rng, 7, 0.3, join)
        moral = pg.moralize(graph)
        assert all(pg.markov_blanket(graph, node) == set(moral[node]) for node in graph)
        for x, y in combinations([["A"], ["B"], ["C", "D"]], 2):
            rest = [node for node in graph if node not in x + y]
            include = {node for node in rest if rng.random() < 0.15}
            among = [node for node in rest if node not in include and rng.random() < 0.8]
            valid = [z for part in subsets(among) if pg.is_c_separated(graph, x, y, z := include.union(part))]
            separator = pg.minimal_separator(graph, x, y, include=include, among=among)
            if valid:
                found += separator != include
                assert separator in valid and not any(z < separator for z in valid)
            else:
                assert separator is None
    assert found > 10
