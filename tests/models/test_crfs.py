"""Conditional random fields and chain graphs."""

from itertools import combinations, product

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.enumeration import log_weights, posterior

SAME = np.eye(2)


def copying(weights, x):
    """The first weight where a label is its input, and the others where two labels agree."""
    return weights[0] * jax.nn.one_hot(x, 2), *[weight * SAME for weight in weights[1:]]


def test_a_linear_chain():
    crf = pj.CRF.linear_chain(copying, np.log([3, 2]))
    model = crf.given(np.array([0, 1, 0]))
    assert_allclose(np.exp(log_weights(model)).ravel(), [36, 6, 27, 18, 6, 1, 18, 12], rtol=1e-13)
    assert_allclose(model.log_partition(), np.log(124), rtol=1e-13)
    assert model.most_probable().assignment == {0: 0, 1: 0, 2: 0}
    assert_allclose(model.query(1)[1], 75 / 124)
    assert_allclose(crf.given(np.zeros(3, int)).log_partition(), np.log(172))
    assert_allclose(crf.log_likelihood(np.array([1]), {0: 1}), np.log(3 / 4))


@pytest.mark.parametrize(
    "skips", [[[0, 2]], lambda x: [(s, t) for s, t in combinations(range(3), 2) if x[s] == x[t]]]
)
def test_a_skip_chain(skips):
    model = pj.CRF.skip_chain(copying, np.log([3, 2, 4]), skips=skips, states=["a", "b"]).given(
        np.array([0, 1, 0])
    )
    assert_allclose(model.log_partition(), np.log(352))
    assert_allclose(model.query(1)["b"], 6 / 11)


def test_a_factorial_crf():
    crf = pj.CRF.factorial(lambda w, x: ([x, np.zeros((2, 2))], [w * SAME] * 2, [w * SAME]), np.log(2))
    model = crf.given(np.log([[3, 1], [1, 3]]))
    assert_allclose(model.log_partition(), np.log(298))
    assert_allclose(model.query((1, 0))[1], 137 / 298)


def test_one_target_is_logistic_regression():
    crf = pj.CRF(
        lambda w, x: [pj.Factor("y", log_values=[0, w @ x])], np.array([1.0, -2]), {"y": ["no", "yes"]}
    )
    x = np.random.default_rng(0).normal(size=(5, 2))
    expected = 1 / (1 + np.exp(-x @ crf.parameters))
    assert_allclose(jax.vmap(lambda x: crf.given(x).query("y")["yes"])(x), expected, rtol=1e-5)
    gradient = jax.grad(lambda crf: crf.log_likelihood(x[0], {"y": "yes"}))(crf)
    assert_allclose(gradient.parameters, (1 - expected[0]) * x[0], rtol=1e-4)


def test_the_gradient_of_a_batch_is_observed_less_expected():
    crf = pj.CRF.linear_chain(lambda w, x: (*copying(w, x[0]), x[1]), np.log([3, 2]))
    x, y = (np.array([[0, 1, 0], [1, 0, 0]]), np.array([3, 1])), pj.Cases(range(3), [[0, 0, 0], [1, -1, -1]])
    loss, gradient = jax.jit(jax.value_and_grad(lambda crf, x, y: crf.log_likelihood(x, y).sum()))(crf, x, y)
    assert_allclose(loss, np.log(36 / 124 * 3 / 4), rtol=1e-5)
    weights = np.array([36, 6, 27, 18, 6, 1, 18, 12]) / 124
    copies, agreements = weights @ [2, 1, 3, 2, 1, 0, 2, 1], weights @ [2, 1, 0, 1, 1, 0, 1, 2]
    assert_allclose(gradient.parameters, [2 - copies + 1 / 4, 2 - agreements], rtol=1e-4)


def test_scores_may_close_over_traced_values():
    def log_z(w):
        crf = pj.CRF.linear_chain(lambda _, x: (w * jnp.asarray(x), jnp.zeros((2, 2))))
        return crf.given(SAME).log_partition()

    assert_allclose(jax.grad(jax.jit(log_z))(0.0), 1, rtol=1e-6)


def test_scores_may_give_a_whole_model():
    crf = pj.CRF(lambda w, image: pj.IsingGrid(w * image, 0.5), 2.0)
    assert crf.given(np.array([[1, -1]])).most_probable().assignment == {0: 1, 1: -1}


def chain_example(table=((4, 1), (1, 4))):
    factors = [pj.Factor("A", [0.7, 0.3]), pj.Factor("B", [0.4, 0.6]), pj.Factor(["C", "D"], table)]
    factors += [pj.Factor(["A", "C"], [[2, 1], [1, 2]]), pj.Factor(["B", "D"], [[3, 1], [1, 3]])]
    return pj.ChainGraph(nx.DiGraph(["AC", "BD", "CD", "DC"]), factors)


def test_each_component_is_normalised_given_its_parents(executor):
    model = chain_example()
    assert_allclose(1 / model.to_markov().factors[-1].values.ravel(), [33, 27, 27, 33])
    assert_allclose(model.log_partition(), 0, atol=1e-14)
    assert_allclose(np.exp(model.log_prob(dict.fromkeys("ABCD", 1))), 36 / 275)
    assert_allclose([model.query(name)[1] for name in "AC"], [0.3, 461 / 990])


def statements(nodes):
    for x, y in combinations(nodes, 2):
        rest = [node for node in nodes if node not in (x, y)]
        yield from ((x, y, list(given)) for count in range(3) for given in combinations(rest, count))


def test_the_independencies_of_a_chain_graph():
    model = chain_example()
    for test in model.separated, model.independent:
        found = [each for each in statements("ABCD") if test(*each)]
        assert found == [("A", "B", []), ("A", "D", ["B", "C"]), ("B", "C", ["A", "D"])]


@pytest.mark.slow
def test_a_chain_graph_under_grad():
    def log_prob(model):
        return model.log_prob({"C": 1, "D": 1})

    table = np.array([[4.0, 0], [1, 4]])
    gradient = jax.jit(jax.grad(log_prob))(chain_example(table)).factors[2].parameters
    steps = 1e-7 * np.eye(4).reshape(4, 2, 2)
    expected = [
        (log_prob(chain_example(table + step)) - log_prob(chain_example(table))) / 1e-7 for step in steps
    ]
    assert_allclose(gradient.ravel(), expected, atol=1e-5)


def four_node_chain_graphs():
    for kinds in product(range(4), repeat=6):
        graph = nx.empty_graph(4, nx.DiGraph)
        for (a, b), kind in zip(combinations(range(4), 2), kinds):
            graph.add_edges_from([(a, b)] * (kind & 1) + [(b, a)] * (kind >> 1))
        if pj.graph.is_chain_graph(graph):
            yield graph


@pytest.mark.slow
def test_c_separation_is_independence_on_all_four_node_chain_graphs():
    rng, graphs = np.random.default_rng(0), list(four_node_chain_graphs())
    assert len(graphs) == 1688
    for graph in graphs:
        factors = [
            pj.Factor(list(clique), log_values=rng.normal(size=[2] * len(clique)))
            for component in pj.graph.chain_components(graph)
            for clique in nx.find_cliques(pj.graph.component_graph(graph, component))
            if set(clique) & set(component.nodes)
        ]
        model = pj.ChainGraph(graph, factors, dict.fromkeys(range(4), (0, 1)))
        joint = np.exp(log_weights(model.to_markov()))
        assert abs(joint.sum() - 1) < 1e-12
        for x, y, given in statements(range(4)):
            table = np.einsum(joint, range(4), [x, y, *given])
            odds = table[0, 0] * table[1, 1] / (table[0, 1] * table[1, 0])
            assert (abs(odds - 1).max() < 1e-13) == pj.graph.is_c_separated(graph, x, y, given)


def test_a_dag_is_a_bayesian_network():
    cpds = [pj.TableCPD("A", [], [0.2, 0.8]), pj.TableCPD("B", ["A"], [[0.5, 0.5], [0.1, 0.9]])]
    bayesian = pj.BayesianNetwork(cpds)
    assert_allclose(pj.ChainGraph(bayesian.graph, cpds).query(["A", "B"]).values, posterior(bayesian, "AB"))


def chain_graph(arcs, scope, table):
    graph = nx.DiGraph(arcs)
    return pj.ChainGraph(graph, [pj.Factor(list(scope), table)], dict.fromkeys(graph, (0, 1)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: chain_graph(["AB", "BC", "CB", "CA", "AC"], "AB", SAME), "cycle"),
        (lambda: chain_graph(["AB", "BA", "BC", "CB", "AD", "CD"], "AC", SAME), "A and C are neither joined"),
        (lambda: chain_graph(["AB"], "AB", [[1, 1], [0, 0]]), r"\(B\) has weight zero given A=1"),
        (lambda: chain_graph(["AB"], "AZ", SAME), "'Z' is not a node"),
        (lambda: pj.CRF(lambda w, x: [pj.Factor([], 2)]).given(0), "no target"),
        (lambda: pj.CRF([pj.Factor("A", [1, 1])]), "must be a function"),
        (lambda: pj.CRF.linear_chain(lambda w, x: x).given(SAME), "must return a tuple"),
        (
            lambda: pj.CRF.skip_chain(copying, np.ones(3), skips=[[0, 3]]).given([0, 1, 0]),
            r"skip 0 is \[0, 3\]",
        ),
        (
            lambda: pj.CRF.factorial(lambda w, x: ([x, x[:1]], [x, x], [x])).given(SAME),
            "chain 1 has 1 positions",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(pj.ModelError, match=message):
        build()
