from functools import partial

import networkx as nx
import numpy as np
import pytest

from pgmjax import graph as pg
from tests.graph.examples import FIVE_DAG, all_dags, all_statements, directed, random_chain_graph, truths
from tests.graph.joint import FIVE, random_joint


@pytest.mark.parametrize(
    ("claims", "separated"),
    [(["AB", "AD", "ADBE", "DEC", "DEB"], True), (["ABC", "ABE", "ADE", "DE"], False)],
)
def test_five(claims, separated):
    for x, y, *given in claims:
        assert pg.is_d_separated(FIVE_DAG, x, y, given) is separated


def test_five_has_25_elementary_independencies_in_graph_and_numbers():
    implied = truths(partial(pg.is_d_separated, FIVE_DAG), FIVE_DAG)
    assert len(implied) == 25
    assert implied == truths(FIVE.independent, FIVE_DAG)


def test_every_four_node_dag_agrees_with_its_numbers_and_with_c_separation():
    rng = np.random.default_rng(0)
    statements = all_statements("ABCD")
    assert (len(all_dags()), len(statements)) == (543, 55)
    for dag in all_dags():
        joint = random_joint(dag, rng)
        for statement in statements:
            expected = joint.independent(*statement)
            assert pg.is_d_separated(dag, *statement) is expected
            assert pg.is_c_separated(dag, *statement) is expected


def test_a_trail_turns_at_a_collider_with_an_observed_descendant():
    dag = directed("XM PM XW WZ MZ")
    assert "P" not in pg.reachable(dag, "X")
    assert pg.reachable(dag, "X", "Z") == set("MPW")
    assert pg.active_trail(dag, "X", "P", "Z") == ["X", "M", "P"]


def is_active(dag, trail, given):
    for before, node, after in zip(trail, trail[1:], trail[2:]):
        if dag.has_edge(before, node) and dag.has_edge(after, node):
            if not {node, *nx.descendants(dag, node)} & set(given):
                return False
        elif node in given:
            return False
    return True


def test_trails_and_reachable_sets_match_the_definition():
    rng = np.random.default_rng(1)
    for _ in range(150):
        dag = random_chain_graph(rng, 7, 0.35, join=0)
        given = [node for node in "BCDEFG" if rng.random() < 0.3]
        connected = set()
        for y in set("BCDEFG") - set(given):
            active = [t for t in nx.all_simple_paths(dag.to_undirected(), "A", y) if is_active(dag, t, given)]
            trail = pg.active_trail(dag, "A", y, given)
            if active:
                connected.add(y)
                assert trail in active and len(trail) == min(map(len, active))
            else:
                assert trail is None
        assert pg.reachable(dag, "A", given) == connected


def test_empty_sets_are_separated():
    assert pg.is_d_separated(FIVE_DAG, [], "A") and pg.is_d_separated(FIVE_DAG, "A", set(), "C")


def test_names_need_not_be_comparable_and_a_tuple_is_one():
    dag = nx.DiGraph([(("t", 0), 0), ("s", 0), (0, 2.5)])
    assert pg.is_d_separated(dag, ("t", 0), "s")
    assert pg.active_trail(dag, ("t", 0), "s", 0) == [("t", 0), 0, "s"]
    assert not pg.is_d_separated(dag, {("t", 0), 2.5}, "s")
    assert list(pg.maximal_cliques(pg.moralize(dag))).count((("t", 0), 0, "s")) == 1
