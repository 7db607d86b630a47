import re

import networkx as nx
import pytest

import pgmjax as pj
from pgmjax import graph as pg
from tests.graph.examples import FIVE_DAG, SIX, SQUARE, directed
from tests.graph.joint import FIVE

QUESTIONS = [
    lambda *sets: pg.is_d_separated(FIVE_DAG, *sets),
    lambda *sets: pg.active_trail(FIVE_DAG, *sets),
    lambda *sets: pg.is_c_separated(FIVE_DAG, *sets),
    lambda *sets: pg.is_separated(SIX, *sets),
    lambda *sets: pg.is_deterministically_separated(FIVE_DAG, *sets, deterministic="A"),
    lambda *sets: pg.is_csi_separated(FIVE_DAG, *sets, context={}, cpds={}),
]
ON_DAGS = [
    pg.cpdag,
    pg.covered_edges,
    pg.immoralities,
    lambda dag: pg.is_d_separated(dag, "A", "B"),
    lambda dag: pg.reachable(dag, "A"),
    lambda dag: pg.is_equivalent(FIVE_DAG, dag),
    lambda dag: pg.reversal_sequence(dag, FIVE_DAG),
    lambda dag: pg.determined(dag, deterministic="A"),
    lambda dag: pg.spurious_edges(dag, {}, {}),
]
ON_CHAIN_GRAPHS = [
    pg.moralize,
    pg.members,
    pg.chain_components,
    pg.local_independencies,
    pg.pairwise_independencies,
    pg.global_independencies,
    lambda graph: pg.is_c_separated(graph, "A", "B"),
    lambda graph: pg.minimal_separator(graph, "A", "B"),
    lambda graph: pg.markov_blanket(graph, "A"),
]
ON_UNDIRECTED = [pg.is_chordal, pg.triangulate, pg.clique_tree, pg.maximal_cliques, pg.all_cliques]


def raises(error, text):
    return pytest.raises(error, match=re.escape(text))


@pytest.mark.parametrize("ask", QUESTIONS)
@pytest.mark.parametrize(
    ("sets", "text"),
    [
        (("A", "b"), "y: 'b' is not a node (A, B, C, D, E"),
        (("A", "B", ["c"]), "Did you mean 'C'?"),
        (("A", "B", ("C", "D")), "A tuple is one name"),
        (([["A"]], "B"), "x: ['A'] is not a node"),
        (("A", ["A", "B"]), "x and y must be disjoint, but both hold 'A'"),
        (("A", "B", {"B", "C"}), "y and given must be disjoint, but both hold 'B'"),
    ],
)
def test_bad_sets(ask, sets, text):
    with raises(pj.EvidenceError, text):
        ask(*sets)


@pytest.mark.parametrize("call", ON_DAGS + ON_CHAIN_GRAPHS)
def test_a_cycle_is_spelt_out(call):
    with raises(pj.ModelError, "'B' -> 'C' -> 'D' -> 'B'"):
        call(directed("AB BC CD DB DE"))


@pytest.mark.parametrize("call", ON_DAGS + ON_CHAIN_GRAPHS + ON_UNDIRECTED)
def test_what_is_no_simple_graph(call):
    with raises(pj.ModelError, "'B' has an edge to itself"):
        call(directed("AB BB"))
    with raises(pj.ModelError, "not MultiDiGraph"):
        call(nx.MultiDiGraph(FIVE_DAG))
    with raises(pj.ModelError, "not Joint. For a model, pass its .graph"):
        call(FIVE)


def test_the_wrong_kind_of_graph():
    for call in ON_DAGS:
        with raises(pj.ModelError, "not an undirected Graph"):
            call(SIX)
    for call in [*ON_UNDIRECTED, lambda graph: pg.is_separated(graph, "A", "B")]:
        with raises(pj.ModelError, "not a DiGraph"):
            call(FIVE_DAG)


def spurious(context, matters):
    return pg.spurious_edges(FIVE_DAG, context, {"C": matters})


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: pg.moralize(directed("AB BC CB CA AC")), "'A' -> 'B' - 'C' - 'A'"),
        (lambda: pg.cpdag(directed("AB BA")), "'A' -> 'B' -> 'A'"),
        (lambda: pg.cpdag(nx.cycle_graph(5000, nx.DiGraph)), "-> 10 ... (4,989 more) -> 0"),
        (lambda: pg.clique_tree(SQUARE), "has no chord"),
        (lambda: pg.table_dependence({"A": [0, 1, 2]}, [[1, 0], [0, 1]]), "'A' must have its 3 states"),
        (lambda: pg.table_dependence({"A": [0, 1]}, [0.5, 0.5]), "one for the child"),
        (lambda: pg.rule_dependence([({"A": 0}, 0.5)]), "rule 0: expected a mapping"),
        (lambda: spurious({}, [[0.5, 0.5]]), "cpds, 'C': expected a function"),
        (lambda: spurious({}, lambda _: ["D"]), "depends on 'D', but its parents are (A, B)"),
    ],
)
def test_bad_structures(call, text):
    with raises(pj.ModelError, text):
        call()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: spurious({"Q": 0}, list), "context: 'Q' is not a node"),
        (lambda: spurious(["A"], list), "context: expected a mapping"),
        (lambda: spurious({"A": "ye"}, pg.rule_dependence([{"A": "no"}, {"A": "yes"}])), "mean 'yes'?"),
        (lambda: spurious({"A": 2}, pg.table_dependence({"A": [0]}, [[1]])), "2 is not a state (0)"),
        (lambda: pg.is_csi_separated(FIVE_DAG, "A", "B", context={"A": 0}, cpds={}), "x and context"),
        (lambda: pg.determined(FIVE_DAG, deterministic="Q"), "deterministic: 'Q' is not a node"),
        (lambda: pg.minimal_separator(SIX, "A", "E", among="Q"), "among: 'Q' is not a node"),
        (lambda: pg.triangulate(SQUARE, list("ABC")), "lacks 'D'"),
        (lambda: pg.triangulate(SQUARE, list("ABCDA")), "order names 'A' more than once"),
        (lambda: pg.triangulate(SQUARE, heuristic="minfill"), "Did you mean 'min-fill'?"),
        (lambda: pg.triangulate(SQUARE, sizes={"A": 0}), "sizes, 'A': expected a positive integer"),
        (lambda: pg.perfect_map(list("ABA"), FIVE.independent), "variables names 'A' more than once"),
        (lambda: pg.minimal_blanket(list("AB"), FIVE.independent, "C"), "node: 'C' is not a node"),
        (lambda: pg.minimal_undirected_imap(["A"], FIVE.independent, method="x"), "or 'blankets', not 'x'"),
    ],
)
def test_bad_questions(call, text):
    with raises(pj.EvidenceError, text):
        call()
