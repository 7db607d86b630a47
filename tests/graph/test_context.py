from functools import partial

import numpy as np
import pytest

from pgmjax import graph as pg
from tests.graph.examples import FIVE_DAG, directed, elementary, random_chain_graph
from tests.graph.joint import FIVE, FIVE_CPDS, cpd, multiply

FORK = directed("AC BC CD CE")
TREE = [{"A": 0}, {"A": 1, "B": 0}, {"A": 1, "B": 1}]
RULES = [{**leaf, "C": c} for leaf in TREE for c in (0, 1)]


def table(parents, values, **options):
    return pg.table_dependence(dict.fromkeys(parents, (0, 1)), values, **options)


def test_a_deterministic_node_is_absorbed_once_all_its_parents_are():
    separated = partial(pg.is_deterministically_separated, FORK, deterministic="C")
    assert separated("D", "E", ["A", "B"]) and not pg.is_d_separated(FORK, "D", "E", ["A", "B"])
    assert not separated("D", "E", "A")
    assert separated("C", "E", ["A", "B"])


def test_absorption_reaches_a_fixed_point_and_takes_parentless_nodes():
    dag = directed("DC CB BA BE")
    assert pg.determined(dag, "D", deterministic=["B", "C"]) == set("BCD")
    assert pg.determined(dag, deterministic=["B", "C"]) == set()
    assert pg.is_deterministically_separated(dag, "A", "E", deterministic=["B", "C", "D"])


@pytest.mark.parametrize(
    "matters", [table("AB", FIVE_CPDS[2][1]), pg.rule_dependence(TREE), pg.rule_dependence(RULES)]
)
@pytest.mark.parametrize("a", [0, 1])
def test_five_in_each_context(matters, a):
    context, cpds = {"A": a}, {"C": matters}
    assert pg.spurious_edges(FIVE_DAG, context, cpds) == ([] if a else [("B", "C")])
    for x, y in "BC", "DE":
        assert pg.is_csi_separated(FIVE_DAG, x, y, context=context, cpds=cpds) is (a == 0)
        assert FIVE.restricted(context).independent([x], [y], []) is (a == 0)


@pytest.mark.parametrize(("ones", "expected"), [([[0, 1], [1, 1]], [1]), ([[0, 1], [1, 0]], [])])
def test_or_and_xor(ones, expected):
    separated = partial(pg.is_csi_separated, FORK, "D", "E", cpds={"C": table("AB", cpd(ones))})
    assert [a for a in (0, 1) if separated(context={"A": a}, deterministic="C")] == expected


def test_only_the_numeric_test_sees_equal_numbers():
    dag, values = directed("AC BC"), cpd([[0.4, 0.4], [0.8, 0.8]])
    assert pg.spurious_edges(dag, {"A": 1}, {"C": pg.rule_dependence(TREE)}) == []
    assert pg.spurious_edges(dag, {"A": 1}, {"C": table("AB", values)}) == [("B", "C")]


def test_the_tolerance_is_relative():
    assert table("A", cpd([1e-30, 2e-30]))({}) == ["A"]
    assert table("A", cpd([0.5, 0.5001]), tolerance=1e-3)({}) == []


def test_the_context_is_conditioned_on_and_keeps_its_edges():
    assert not pg.is_csi_separated(FIVE_DAG, "A", "B", context={"E": 0}, cpds={})
    assert pg.spurious_edges(FIVE_DAG, {"B": 0}, {"D": table("B", cpd([0.1, 0.7]))}) == []


def test_a_callable_gets_the_labels_of_its_own_parents():
    asked = []
    cpds = {"C": lambda context: asked.append(context) or []}
    assert pg.spurious_edges(FIVE_DAG, {"A": "no", "C": 1, "D": 0}, cpds) == [("B", "C")]
    assert asked == [{"A": "no"}]


def test_csi_and_deterministic_separation_are_sound_and_find_more():
    rng = np.random.default_rng(2)
    extra = 0
    for _ in range(60):
        dag = random_chain_graph(rng, 5, 0.55, join=0)
        functions = [node for node in dag if rng.random() < 0.3]
        tables = {
            node: cpd(rng.choice([0, 1] if node in functions else [0.2, 0.7], [2] * dag.in_degree(node)))
            for node in dag
        }
        joint = multiply(dag, [([*dag.pred[node], node], tables[node]) for node in dag])
        cpds = {node: table(dag.pred[node], tables[node]) for node in dag}
        context = {"A": int(rng.integers(2))}
        for x, y, given in elementary("BCDE"):
            if pg.is_deterministically_separated(dag, x, y, given, deterministic=functions):
                assert joint.independent(x, y, given)
            if pg.is_csi_separated(dag, x, y, given, context=context, cpds=cpds, deterministic=functions):
                assert joint.restricted(context).independent(x, y, given)
                extra += not pg.is_d_separated(dag, x, y, [*given, "A"])
    assert extra > 100
