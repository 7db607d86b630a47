"""Networks as families, against enumeration."""

from itertools import combinations

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.families import BayesianFamily, MarkovFamily, Poisson
from tests import enumeration as brute


def every_case(model):
    sizes = [len(model.states[name]) for name in model.variables]
    return pj.Cases(model.variables, np.indices(sizes).reshape(len(sizes), -1).T, states=model.states)


def joint(model):
    return brute.posterior(model, model.variables).ravel()


def uniform_on(parents):
    return pj.BayesianNetwork(
        [
            pj.TableCPD(child, list(names), np.full([2] * (len(names) + 1), 0.5))
            for child, names in parents.items()
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_markov_network_is_a_linear_family(seed):
    rng = np.random.default_rng(seed)
    model = brute.random_markov(rng, 4, zeros=0)
    family, cases, p = MarkovFamily(model), every_case(model), joint(model)
    eta, other, statistics = family.natural(model), rng.normal(size=family.size), family.statistic(cases)
    assert_allclose(family.log_partition(eta), brute.log_mass(model))
    assert_allclose(statistics @ eta, brute.log_weights(model).ravel(), atol=1e-12)
    assert_allclose(family.log_density(eta, cases), np.log(p), atol=1e-12)
    assert_allclose(family.to_mean(eta), p @ statistics)
    assert_allclose(family.entropy(eta), -p @ np.log(p), atol=1e-12)
    assert_allclose(family.kl(eta, [other, eta]), [p @ np.log(p / joint(family.model(other))), 0], atol=1e-12)
    assert family.rank == np.linalg.matrix_rank(np.c_[statistics, np.ones(len(p))]) - 1
    smaller, fewer = family.without_redundancy(eta)
    assert smaller.size == family.rank
    assert_allclose(joint(smaller.model(fewer)), p)


def test_a_networks_information_and_inverse():
    rng = np.random.default_rng(0)
    model = pj.MarkovNetwork([pj.Factor(list(pair), rng.random((3, 3))) for pair in ("AB", "BC", "CD", "DA")])
    family, p = MarkovFamily(model), joint(model)
    eta, statistics = family.natural(model), family.statistic(every_case(model))
    assert_allclose(family.fisher(eta), np.cov(statistics.T, aweights=p, bias=True), atol=1e-14)
    assert_allclose(joint(family.model(family.from_mean(p @ statistics))), p, rtol=1e-10)
    with pytest.raises(pj.ModelError, match="no finite natural parameters"):
        family.from_mean(statistics[1:27].mean(0))
    slope = jax.jit(jax.grad(family.entropy))(eta)
    assert_allclose(slope, -family.fisher(eta) @ eta, atol=1e-5)


def test_the_product_of_two_networks_families():
    first, second = (pj.MarkovNetwork([pj.Factor(list(pair), [[3, 1], [1, 2]])]) for pair in ("AB", "BC"))
    family = MarkovFamily(first) * MarkovFamily(second)
    eta = np.log([3, 1, 1, 2] * 2)
    assert_allclose(family.log_partition(eta), np.log(25))
    assert (family.size, family.rank) == (8, 5)


@pytest.mark.parametrize("seed", range(20))
def test_a_bayesian_network_is_a_family_that_is_linear_without_immoralities(seed):
    rng = np.random.default_rng(seed)
    model = brute.random_bayesian(rng, 5, zeros=0)
    family, cases, p = BayesianFamily(model), every_case(model), joint(model)
    theta, other = family.parameters(model), rng.normal(size=family.size)
    assert family.size == model.parameter_count
    assert_allclose(family.statistic(cases) @ family.natural(theta), np.log(p), atol=1e-12)
    assert_allclose(family.log_partition([theta, other]), 0, atol=1e-12)
    assert_allclose(family.entropy(theta), -p @ np.log(p), atol=1e-12)
    assert_allclose(family.kl(theta, other), p @ np.log(p / joint(family.model(other))), atol=1e-12)
    assert_allclose(family.from_mean(family.to_mean(theta)), theta, atol=1e-10)
    steps = 1e-5 * np.eye(family.size)
    scores = (
        family.statistic(cases) @ (family.natural(theta + steps) - family.natural(theta - steps)).T / 2e-5
    )
    assert_allclose(family.fisher(theta), scores.T * p @ scores, atol=1e-8)
    graph = model.graph.subgraph(name for name in model.variables if len(model.states[name]) > 1)
    moral = all(
        graph.has_edge(a, b) or graph.has_edge(b, a) for c in graph for a, b in combinations(graph.pred[c], 2)
    )
    assert family.is_linear == moral


@pytest.mark.slow
def test_a_chain_is_linear_and_a_collider_is_curved():
    chain = BayesianFamily(uniform_on({"A": "", "B": "A", "C": "B"}))
    assert (chain.linear.rank, chain.size, chain.is_linear) == (5, 5, True)
    flat = uniform_on({"A": "", "B": "", "C": "AB"})
    collider, on = BayesianFamily(flat), np.array([[0.5, 0.5], [0.5, 0.9]])
    assert (collider.linear.rank, collider.size, collider.is_linear) == (7, 6, False)
    model = pj.BayesianNetwork([*flat.factors[:2], pj.TableCPD("C", ["A", "B"], np.stack([1 - on, on], -1))])
    between = collider.linear.model((collider.linear.natural(model) + collider.linear.natural(flat)) / 2)
    pair = between.query(["A", "B"]).values
    assert_allclose(pair[0, 0] * pair[1, 1] / pair[0, 1] / pair[1, 0], 0.894427, atol=1e-6)
    theta = collider.parameters(model)
    traced = jax.jit(lambda t: (jax.hessian(collider.kl, 1)(t, t), collider.fisher(t)))(theta)
    assert_allclose(traced, [collider.fisher(theta)] * 2, atol=1e-6)
    draws = collider.sample(theta, 20_000, seed=0)
    assert_allclose(collider.from_mean(collider.statistic(draws).sum(0)), theta, atol=0.15)


def test_compact_cpds_and_zeros_give_the_family_of_their_graph():
    roots = uniform_on({"A": "", "B": ""}).factors
    family = BayesianFamily(pj.BayesianNetwork([*roots, pj.NoisyOr("C", ["A", "B"], probs=[0.8, 0.5])]))
    leaky = pj.BayesianNetwork([*roots, pj.NoisyOr("C", ["A", "B"], probs=[0.8, 0.5], leak=0.1)])
    assert_allclose(family.model(family.parameters(leaky)).cpd("C").values, leaky.cpd("C").to_table().values)


def test_bad_input():
    model = uniform_on({"A": "", "B": "A"})
    family = BayesianFamily(model)
    for call, message in [
        (lambda: family.statistic({"A": 0}), "has gaps"),
        (lambda: family.parameters(uniform_on({"B": "", "A": "B"})), "not of this family"),
        (lambda: family.parameters(model.do({"A": 1})), r"zero at \(A=0\)"),
        (lambda: family.from_mean([1, 0, 0.5, 0.5, 0, 0]), "no finite log-odds"),
        (lambda: family.entropy([0, np.inf, 0]), "must be finite"),
        (lambda: family.entropy([0, 0]), "last axis of 3"),
        (lambda: family.linear * Poisson(), "only with another"),
        (lambda: Poisson() * family.linear, "only with another"),
        (lambda: BayesianFamily(model.to_markov()), "takes a BayesianNetwork"),
        (lambda: MarkovFamily([1]), "discrete model"),
    ]:
        with pytest.raises(pj.Error, match=message):
            call()
