"""Networks of linear Gaussian CPDs, against dense conditioning."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import pgmjax as pj
from pgmjax.contraction.gaussian import integrate
from tests.inference.continuous.reference import (
    case_of,
    close,
    conditioned,
    dense_joint,
    exactly,
    gappy_frame,
    random_network,
)


def check_rows(model, frame, rows):
    size = len(model.variables)
    joint, asked = dense_joint(model, {}), [size - 1, 0, 3]
    log_prob, marginals = model.log_prob(frame), model.marginals(frame, variables=range(size))
    posterior = model.query(asked, frame)
    for row in rows:
        expected, mean, cov = conditioned(*joint, case_of(frame, row))
        close(log_prob[row], expected)
        close(marginals.mean[row], mean, 1e-7)
        close(marginals.var[row], cov.diagonal(), 1e-7)
        close(posterior.mean[row], mean[asked], 1e-7)
        close(posterior.cov[row], cov[np.ix_(asked, asked)], 1e-7)


@pytest.mark.parametrize(("size", "rows"), [(6, 1), (6, 5), (40, 30), (40, 2500), (200, 2)])
@pytest.mark.parametrize("share", [0, 0.5])
def test_rows_with_gaps(size, rows, share):
    model = random_network(size, size)
    check_rows(model, gappy_frame(model, rows, 0, share).iloc[:, ::2], {0, rows // 2, rows - 1})


def test_the_jax_executor_and_a_memory_limit():
    model = random_network(1, 7)
    frame = gappy_frame(model, 7, 1)
    with pj.options(executor="jax", memory_limit=30_000):
        assert model.plan(frame).peak_bytes <= 30_000
        check_rows(model, frame, range(7))
    with pj.options(memory_limit=100), pytest.raises(pj.TooLarge):
        assert not model.plan(frame).feasible
        model.log_prob(frame)


def test_std_is_not_variance():
    (case,) = json.loads(Path(__file__).with_name("pitfalls.json").read_text())
    model = pj.BayesianNetwork(
        pj.LinearGaussian(
            name, list(n["weights"]), intercept=n["intercept"], weights=[*n["weights"].values()], std=n["std"]
        )
        for name, n in case["model"]["nodes"].items()
    )
    (check,) = case["checks"]
    posterior, expected = model.query(check["query"], check["evidence"]), check["expected"]
    close(posterior.mean, expected["mean"])
    close(posterior.cov, expected["cov"])
    close(model.log_prob(check["evidence"]), expected["log_likelihood"])
    draws = model.sample(50_000, check["evidence"], seed=0).to_pandas()
    close(draws[check["query"]].cov().to_numpy(), expected["cov"], 0.03)
    assert (draws["z"] == 1).all()


def test_the_mode():
    model, given = random_network(2, 8), {1: 0.3, 6: -1.0}
    _, mean, cov = conditioned(*dense_joint(model, {}), given)
    for asked in [0, 2, 3, 4, 5, 7], [7, 2]:
        best = model.most_probable(given, variables=[*asked, 1])
        close([best.assignment[name] for name in [*asked, 1]], mean[[*asked, 1]])
        close(best.log_prob, multivariate_normal(mean[asked], cov[np.ix_(asked, asked)]).logpdf(mean[asked]))


def test_an_unfaithful_network():
    model = pj.BayesianNetwork(
        [
            pj.LinearGaussian(1, var=1),
            pj.LinearGaussian(2, [1], weights=[1], var=1),
            pj.LinearGaussian(3, [2, 1], weights=[1, -1], var=1),
        ]
    )
    close(model.to_gaussian().cov, [[1, 1, 0], [1, 2, 1], [0, 1, 2]])
    assert model.independent(1, 3) and not model.separated(1, 3)
    assert not model.independent(1, 3, 2)
    close(model.do({2: 5}).query(3).mean, [5])
    close(model.to_markov().log_prob({3: 1}), model.log_prob({3: 1}))


@pytest.mark.parametrize("seed", range(8))
def test_variances_far_apart_keep_six_digits(seed):
    rng, cpds = np.random.default_rng(seed), []
    for child in range(20):
        parents = rng.permutation(child)[: rng.integers(1, 3)].tolist()
        weights, var = rng.choice([-1, 1, 0.7], len(parents)), rng.choice([1e-8, 1e-8, 1, 1e8])
        cpds.append(pj.LinearGaussian(child, parents, intercept=rng.normal(), weights=weights, var=var))
    model = pj.BayesianNetwork(cpds)
    frame = gappy_frame(model, 20, seed, 0.8).iloc[:, 1:]
    many = model.log_prob(frame), model.marginals(frame)
    for row in range(2):
        given = case_of(frame, row)
        log_density, mean, var = exactly(model, given)
        one = model.marginals(given)
        close([model.log_prob(given), many[0][row]], [log_density] * 2, 1e-6)
        np.testing.assert_allclose(
            [one.var, many[1].var[row], model.query(range(20), given).var], [var] * 3, 1e-6
        )
        np.testing.assert_allclose([one.mean, many[1].mean[row]], [mean] * 2, 1e-6)


def test_a_long_chain_is_shallow_and_right():
    steps = [pj.LinearGaussian(t, [t - 1], intercept=1, weights=[1], var=1) for t in range(1, 3000)]
    model = pj.BayesianNetwork([pj.LinearGaussian(0, var=1), *steps])
    bridge, t = model.marginals({0: 0, 2999: 0}), np.arange(3000)
    close(bridge.mean, 0 * t, 1e-6)
    close(bridge.var, t * (2999 - t) / 2999, 1e-8)
    assert model.plan({2999: 0}).flops < 1000 * 3000


def test_a_hub():
    leaves = [pj.LinearGaussian(i, ["hub"], weights=[1], var=1e-8) for i in range(400)]
    model = pj.BayesianNetwork([pj.LinearGaussian("hub", var=1e8), *leaves])
    np.testing.assert_allclose(model.marginals({0: 1}).var[:3], [1e-8, 0, 2e-8], 1e-6)


@pytest.mark.slow
def test_derivatives_of_two_orders_at_a_zero_weight(monkeypatch):
    # Small fronts, so that there is a message with few steps to compile.
    monkeypatch.setattr(integrate, "_FEW", (2, 2))
    frame = pd.DataFrame({0: [None, 0.5, None], 2: [None, None, 2], 3: [1, 2, -1]})

    def log_prob(theta):
        cpds = [pj.LinearGaussian(t, [t - 1], weights=[theta[0] + t % 2], std=theta[1]) for t in range(1, 4)]
        model = pj.BayesianNetwork([pj.LinearGaussian(0, intercept=theta[0], var=2), *cpds])
        return model.log_prob(frame).sum()

    theta, steps = np.array([0.0, 1.5]), 1e-4 * np.eye(2)
    with jax.enable_x64():
        slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(log_prob), (t,), (np.array([1.0, 0]),)))(theta)
    differences = [
        [log_prob(theta + a + b) - log_prob(theta + a - b) for b in steps] for a in (steps[0], -steps[0])
    ]
    close(slope, np.sum(differences, 0) / 4e-4, 1e-5)
    close(curvature, np.subtract(*differences) / 4e-8, 1e-4)


@pytest.mark.slow
def test_verbs_under_jit():
    model = random_network(3, 5)
    cases = model.encode(gappy_frame(model, 4, 0))
    verbs = jax.jit(lambda m, x, key: (m.marginals(x), m.sample(2000, x, seed=key)))
    marginals, draws = verbs(model, cases, jax.random.key(0))
    expected = model.marginals(cases)
    assert marginals.mean.dtype == np.float32
    close(marginals[2].mean, expected[2].mean, 1e-4)
    close(marginals.var, expected.var, 1e-4)
    close(np.asarray(draws.values).std(1), expected.var**0.5, 0.1)
    broken = jax.tree.map(lambda leaf: -leaf, model)
    assert np.isnan(verbs(broken, cases, jax.random.key(0))[0].mean).all()
    with pytest.raises(pj.ModelError, match="std must be positive"):
        broken.log_prob({0: 1})
    close(pickle.loads(pickle.dumps(model)).log_prob(cases), model.log_prob(cases))


def test_cases_with_continuous_columns():
    model = random_network(0, 3)
    frame = pd.DataFrame({0: [1, 2], 1: ["0.5", ""], 2: pd.array([None, 3], "Float64")}, index=["p", "q"])
    cases = model.encode(frame)
    np.testing.assert_array_equal(cases.values, [[1, 0.5, np.nan], [2, np.nan, 3]])
    assert cases.filled == (True, False, False) == cases[:1].filled
    assert list(model.marginals(cases).to_pandas().index) == ["p", "q"]
    assert model.log_prob(frame[:0]).shape == (0,)
    assert model.query([0, 1], frame[:0]).cov.shape == (0, 2, 2)
    for given, message in [
        (pd.DataFrame({1: [1, "high"]}), "row 1, column 1: 'high' is not a finite number"),
        (pd.DataFrame({1: [1, np.inf]}), "row 1, column 1: inf"),
        (pd.DataFrame({7: [1]}), "column 7 is not a variable"),
        ({0: np.inf}, "0: inf is not a finite number"),
        ({0: [1, 2]}, "an array is not one value"),
        ({"x": 1}, "'x' is not a variable"),
        (pj.Cases([0], [[1]]), "0: continuous in the model"),
    ]:
        with pytest.raises(pj.EvidenceError, match=message):
            model.log_prob(given)
