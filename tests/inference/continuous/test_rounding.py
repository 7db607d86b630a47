"""Variances far beyond the noise, and means far from zero, against rational arithmetic."""

import jax
import numpy as np
import pandas as pd
import pytest

import pgmjax as pj
from pgmjax.contraction.gaussian import integrate, rounding
from tests.inference.continuous.reference import case_of, close, exactly
from tests.sweeps import sweep


def growing(seed, size, weight):
    """Each variable multiplies up one or two of the three before it."""
    rng, cpds = np.random.default_rng(seed), []
    for child in range(size):
        parents = (child - 1 - rng.permutation(min(child, 3))[: rng.integers(1, 3)]).tolist()
        weights = weight * rng.choice([-1.25, 0.75, 1], len(parents))
        cpds.append(pj.LinearGaussian(child, parents, intercept=rng.integers(-3, 4), weights=weights, var=2))
    return pj.BayesianNetwork(cpds)


def chain(size, weight):
    steps = [pj.LinearGaussian(t, [t - 1], intercept=1, weights=[weight], var=1) for t in range(1, size)]
    return pj.BayesianNetwork([pj.LinearGaussian(0, intercept=1, var=1), *steps])


def check_moments(found_mean, found_var, mean, var, tolerance=1e-6):
    np.testing.assert_allclose(found_var, var, tolerance)
    assert (abs(found_mean - mean) <= tolerance * (abs(mean) + var**0.5)).all()


@pytest.mark.parametrize("seed", sweep(range(6), 2))
@pytest.mark.parametrize(("weight", "large"), [(50, False), (1e6, False), (50, True)])
def test_every_verb_keeps_its_digits(seed, weight, large, monkeypatch):
    if large:
        monkeypatch.setattr(rounding, "_CHEAP", 0)
    model = growing(seed, 24, weight)
    frame = pd.DataFrame({3: [None, 0.5, None], 20: [None, None, -2.0]})
    log_prob, marginals = model.log_prob(frame), model.marginals(frame)
    for row in range(3):
        given = case_of(frame, row)
        log_density, mean, var = exactly(model, given)
        close([model.log_prob(given), log_prob[row]], [log_density] * 2, 1e-6)
        check_moments(marginals.mean[row], marginals.var[row], mean, var)
        joint, draws = model.query(range(24), given), model.sample(300, given, seed=0).values
        check_moments(joint.mean, joint.var, mean, var)
        check_moments(model.most_probable(given).cases.values, model.marginals(given).var, mean, var)
        np.testing.assert_allclose((draws - mean).std(0), var**0.5, 0.25)


@pytest.mark.parametrize("size", [100, 500])
def test_a_chain_that_doubles(size):
    found, powers = chain(size, 2).marginals(), 2.0 ** np.arange(1, size + 1)
    check_moments(found.mean, found.var, powers - 1, (powers**2 - 1) / 3, 1e-12)


def test_decimals_in_tiles_and_in_each_component():
    steps = [chain(12, 1e3).cpd(t) for t in range(1, 12)]
    first = pj.LinearGaussian(0, discrete=["d"], intercept=[1, 5], var=1)
    model = pj.BayesianNetwork([pj.TableCPD("d", [], [1, 0]), first, *steps])
    frame = pd.DataFrame({1: [0.5, None] * 150})
    found = model.marginals(frame, variables=range(12))
    for row in 0, 299:
        check_moments(found.mean[row], found.var[row], *exactly(chain(12, 1e3), case_of(frame, row))[1:])


def test_what_cannot_be_answered_names_its_variables(monkeypatch):
    with pytest.raises(pj.ModelError, match="of 39 go beyond the range of float64"):
        chain(40, 1e10).marginals(variables=[39])
    monkeypatch.setattr(integrate, "_DECIMAL_WIDTH", 0)
    with pytest.raises(pj.ModelError, match=r"variances of \(.*11\) are too far beyond their noise"):
        chain(12, 1e3).marginals()


@pytest.mark.slow
def test_a_traced_network_can_be_exported():
    ask = jax.jit(lambda model: model.marginals({2: 1.0}).mean)
    assert "callback" not in jax.export.export(ask)(chain(3, 1)).mlir_module()


@pytest.mark.slow
def test_a_trace_is_right_where_float32_is_not_enough():
    ask, shape = jax.jit(lambda model: model.marginals()), growing(2, 20, 1)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        model = jax.tree.map(
            lambda a, rng=rng, top=1 + seed / 2: a * rng.uniform(1, top, a.shape).astype(np.float32), shape
        )
        found = jax.tree.map(np.asarray, ask(model))
        check_moments(found.mean, found.var, *exactly(model, {})[1:], 2e-3)


@pytest.mark.slow
def test_two_precise_readings_of_a_sum():
    def posterior(prior, second):
        priors = [pj.LinearGaussian(name, std=prior) for name in "xy"]
        readings = [
            pj.LinearGaussian(name, ["x", "y"], weights=[1, 3], std=std)
            for name, std in [("s", 0.01), ("t", 0.03)]
        ]
        found = pj.BayesianNetwork(priors + readings).marginals({"s": 1.0, "t": second}, variables=["x"])
        return found.mean[0], found.var[0]

    priors = np.array([1, 1e3, 1e4, 1e8, -1, 1e8], np.float32)
    means, variances = jax.jit(jax.vmap(posterior))(priors, np.array([1.01] * 5 + [np.inf], np.float32))
    assert (abs(means[:4] - 0.1001) < 1e-3 * priors[:4]).all()
    np.testing.assert_allclose(variances[:4], 0.9 * priors[:4] ** 2, 1e-3)
    assert np.isnan(means[4:]).all(), "a negative spread and an infinite reading have no posterior"


def read_twice(prior, weight=3.0):
    """The two readings' rows are parallel, until each is divided by its standard deviation in floats."""
    return pj.BayesianNetwork(
        [
            *[pj.LinearGaussian(name, var=prior) for name in (0, 1)],
            pj.LinearGaussian(2, [0, 1], weights=[1, weight], var=2.0**-13),
            pj.LinearGaussian(3, [0, 1], weights=[1, 3], var=7 * 2.0**-13),
        ]
    )


def answers_of(model, given):
    found = model.marginals(given)
    return model.log_prob(given), found.mean, found.var


def test_decimals_start_from_the_models_own_numbers():
    model, given = read_twice(2.0**100), {2: 1.0, 3: 1.125}
    for found, expected in zip(answers_of(model, given), exactly(model, given)):
        np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_a_trace_has_decimals_too(x64):
    def ask(prior, value):
        return read_twice(prior).marginals({2: 1.0, 3: value}, variables=[0])

    priors, values = 2.0 ** np.array([0, 100, 100]), np.array([1.125, 1.125, 2])
    with jax.enable_x64(x64):
        found = jax.jit(jax.vmap(ask))(priors, values)
    for row, (prior, value) in enumerate(zip(priors, values)):
        _, mean, var = exactly(read_twice(prior), {2: 1.0, 3: value})
        np.testing.assert_allclose([found.mean[row][0], found.var[row][0]], [mean[0], var[0]], 1e-4)


@pytest.mark.slow
def test_derivatives_in_decimals():
    def total(prior):
        return read_twice(prior).log_prob({2: 1.0, 3: 1.125})

    # So vague a prior only scales the density, by its inverse square root.
    with jax.enable_x64():
        found = jax.jit(lambda prior: jax.jvp(jax.grad(total), (prior,), (prior,)))(2.0**100)
    np.testing.assert_allclose(found, [-(2.0**-101), 2.0**-101], 1e-9)


@pytest.mark.slow
def test_the_derivative_by_a_weight_that_two_cpds_share():
    def mean(weight, prior):
        roots = [pj.LinearGaussian(name, var=prior) for name in (0, 1)]
        readings = [pj.LinearGaussian(name, [0, 1], weights=[1, weight], var=name - 1) for name in (2, 3)]
        return pj.BayesianNetwork(roots + readings).marginals({2: 1.0, 3: 1.5}, variables=[0]).mean[0]

    # The readings say that x0 + w x1 is 7/6, of which x0 takes 1 / (1 + w²).
    slope = jax.jit(jax.grad(mean))
    np.testing.assert_allclose([slope(3.0, prior) for prior in (2e5, 1e8, 1e15, 1e30)], -0.07, 1e-4)


def test_a_trace_that_cannot_need_decimals_does_not_call_the_host():
    assert "callback" not in jax.jit(lambda y: chain(3, 1).log_prob({2: y})).lower(1.0).as_text()


@pytest.mark.slow
def test_a_float32_posterior_has_the_kl_of_an_untraced_one():
    def kl(spread):
        root = pj.LinearGaussian(0, std=spread)
        p, q = (pj.BayesianNetwork([root, pj.LinearGaussian(1, [0], weights=[0.7], std=s)]) for s in (1, 2))
        return p.query([0, 1]).kl(q.query([0, 1]))

    with pytest.raises(pj.ModelError, match="no density"):
        kl(1e17)
    found = [jax.jit(kl)(spread) for spread in (1e13, 1e17)]
    np.testing.assert_allclose(found, [np.log(2) - 3 / 8, np.nan], 1e-4)


def test_a_network_far_from_zero():
    steps = [pj.LinearGaussian(t, [t - 1], weights=[1], var=1.125) for t in range(1, 30)]
    model = pj.BayesianNetwork([pj.LinearGaussian(0, intercept=1e9 + 0.3, var=1e5), *steps])
    np.testing.assert_allclose(model.marginals().mean, 1e9 + 0.3, 1e-15)


def test_a_field_far_from_zero():
    matrix, near = np.array([[2.0, -1], [-1, 3]]), pj.GMRF([[2, -1], [-1, 3]], [0, 0])
    close(pj.GMRF(matrix, matrix @ [1e9, 1e9]).log_prob({0: 1e9 + 1}), near.log_prob({0: 1}), 1e-6)
    far = pj.BayesianNetwork([pj.LinearGaussian(0, intercept=1e9, var=1), chain(2, 1).cpd(1)])
    close(far.to_markov().log_prob({1: 1e9}), far.log_prob({1: 1e9}), 1e-6)
    with pytest.raises(pj.ModelError, match="beyond the range of float64"):
        near.log_prob({0: 1e200})
    value, slope = jax.jit(jax.value_and_grad(lambda h: pj.GMRF(matrix, h).log_prob({0: 4097})))(
        matrix @ [4096, 4096]
    )
    close(value, near.log_prob({0: 1}), 1e-3)
    close(slope, [1, 1 / 3], 1e-3)


@pytest.mark.slow
def test_float32_derivatives_with_a_vague_prior_and_a_sharp_child():
    def answers(weight):
        sharp = pj.LinearGaussian(1, [0], weights=[weight], std=1e-3)
        model = pj.BayesianNetwork([pj.LinearGaussian(0, intercept=1, std=1e3), sharp, chain(3, 1).cpd(2)])
        return model.log_prob({2: 4.1}), model.marginals({2: 4.1}).mean[0]

    expected = np.subtract(answers(1.7 + 1e-5), answers(1.7 - 1e-5)) / 2e-5
    close(jax.jit(jax.jacrev(answers))(1.7), expected, 1e-3)


def test_constants_that_cancel_the_square_of_a_mean():
    # (x - 2^30 - 1)² / 2, whose constant takes two numbers.
    mean = 2.0**30 + 1
    field = pj.MarkovNetwork(
        [
            pj.CanonicalFactor(["x"], [[1]], [mean], -(2.0**59) - 2**30),
            pj.CanonicalFactor(["x"], [[0]], [0], -0.5),
        ]
    )
    close(field.log_partition(), np.log(2 * np.pi) / 2, 1e-9)
    close(field.log_partition({"x": mean + 2}), -2, 1e-9)


def test_the_field_of_a_network_far_from_zero_is_normalised():
    network = pj.BayesianNetwork([pj.LinearGaussian(0, intercept=1e9 + 0.3, var=3), chain(2, 1).cpd(1)])
    close(network.to_markov().log_partition(), 0, 1e-9)
    close(network.to_markov().log_partition({1: 1e9 + 2}), network.log_prob({1: 1e9 + 2}), 1e-6)
