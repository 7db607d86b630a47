from collections import defaultdict
from functools import cache, partial
from itertools import combinations, islice, product

import networkx as nx
import numpy as np
import pytest

import pgmjax as pj
from pgmjax import graph as pg
from tests.graph.examples import FIVE_DAG, all_dags, arcs, directed, links, random_chain_graph, truths


@cache
def classes(nodes):
    """The DAGs grouped by the definition: what they d-separate."""
    groups = defaultdict(list)
    for dag in all_dags(nodes):
        groups[truths(partial(pg.is_d_separated, dag), nodes)].append(dag)
    return list(groups.values())


def check_reversals(g, h):
    sequence = pg.reversal_sequence(g, h)
    assert len(sequence) == len(g.edges - h.edges)
    dag = g.copy()
    for a, b in sequence:
        assert set(dag.pred[b]) == {a, *dag.pred[a]}
        dag.remove_edge(a, b)
        dag.add_edge(b, a)
    assert arcs(dag) == arcs(h)


@pytest.mark.parametrize(("nodes", "dags", "count"), [("ABC", 25, 11), ("ABCD", 543, 185)])
def test_every_class_has_the_cpdag_and_members_of_the_definition(nodes, dags, count):
    assert (len(all_dags(nodes)), len(classes(nodes))) == (dags, count)
    for group in classes(nodes):
        union = nx.compose_all(group)
        for dag in group:
            assert nx.utils.graphs_equal(pg.cpdag(dag), union)
        for start in union, group[-1]:
            assert sorted(map(arcs, pg.members(start))) == sorted(map(arcs, group))


def test_equivalence_of_all_dags_with_one_skeleton():
    by_skeleton = defaultdict(list)
    for number, group in enumerate(classes("ABCD")):
        for dag in group:
            by_skeleton[links(pg.skeleton(dag).edges)].append((number, dag))
    assert len(by_skeleton) == 64
    for dags in by_skeleton.values():
        for (i, g), (j, h) in product(dags, dags):
            assert pg.is_equivalent(g, h) is (i == j)
            assert (set(pg.immoralities(g)) == set(pg.immoralities(h))) is (i == j)
            if i == j:
                check_reversals(g, h)


def test_other_nodes_or_edges_are_not_equivalent():
    for g, h in combinations(
        [directed("AB"), directed("AB", "C"), directed("AC", "B"), directed("AB BC")], 2
    ):
        assert not pg.is_equivalent(g, h) and not pg.is_equivalent(h, g)


def test_the_covered_edges_are_those_whose_reversal_stays_in_the_class():
    for group in classes("ABCD"):
        for dag in group:
            changes = [dag.edges - other.edges for other in group]
            assert set(pg.covered_edges(dag)) == set().union(*(c for c in changes if len(c) == 1))


def test_a_chain_is_reversed_from_its_head():
    assert pg.reversal_sequence(directed("AB BC"), directed("BA CB")) == [("A", "B"), ("B", "C")]
    with pytest.raises(pj.ModelError, match="only the second has the immorality 'C' -> 'B' <- 'A'"):
        pg.reversal_sequence(directed("AB BC"), directed("AB CB"))


@pytest.mark.parametrize(
    ("edges", "expected", "count"),
    [
        (arcs(FIVE_DAG), "AC BC BD CE DB", 2),
        ("AC BC CD AD", "AC AD BC CD", 1),
        ("AB AC AD BD CD", "AB AC AD BA BD CA CD", 3),
        ("AB AC BC", "AB AC BA BC CA CB", 6),
    ],
)
def test_named_classes(edges, expected, count):
    completed = pg.cpdag(directed(edges))
    assert arcs(completed) == expected
    assert len(list(pg.members(completed))) == count


def test_larger_classes_against_all_orientations():
    rng = np.random.default_rng(3)
    for _ in range(25):
        dag = random_chain_graph(rng, 6, 0.45, join=0)
        flips = product(*[(a + b, b + a) for a, b in dag.edges])
        others = filter(nx.is_directed_acyclic_graph, (directed(" ".join(flip), dag) for flip in flips))
        group = [other for other in others if set(pg.immoralities(other)) == set(pg.immoralities(dag))]
        assert arcs(pg.cpdag(dag)) == arcs(nx.compose_all(group))
        assert sorted(map(arcs, pg.members(pg.cpdag(dag)))) == sorted(map(arcs, group))
        for other in group:
            check_reversals(dag, other)


def test_members_are_lazy_and_leave_their_input_alone():
    dag = nx.DiGraph(combinations(range(25), 2))
    first = list(islice(pg.members(dag), 30))
    assert len({frozenset(member.edges) for member in first}) == 30
    assert list(dag.edges) == list(combinations(range(25), 2))
    sequence = pg.reversal_sequence(dag, first[-1])
    assert set(sequence) == dag.edges - first[-1].edges


@pytest.mark.parametrize("edges", ["AB BC CB", "AB BA BC CB CD DC DA AD", "AB CD DC"])
def test_a_graph_that_is_no_cpdag_has_no_members(edges):
    with pytest.raises(pj.ModelError, match="no class of DAGs"):
        pg.members(directed(edges))
