"""Fitting compact CPDs, Gaussians, exponential families, and networks that mix them."""

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pgmjax as pj
from pgmjax.families import (
    Bernoulli,
    Categorical,
    Exponential,
    FamilyCPD,
    Gamma,
    Gaussian,
    Geometric,
    Poisson,
)
from tests.learning.fitting import assert_reaches, assert_rises, assert_stationary, draws

CAUSES = [pj.TableCPD("a", [], [0.6, 0.4]), pj.TableCPD("b", [], [0.3, 0.7])]
SWITCH = pj.TableCPD("u", [], [0.4, 0.6])


def compact_cpds(p, q):
    """One of each kind, on the same two parents."""
    one, other = [1 - p, p], [1 - q, q]
    inner = [pj.TableCPD("z", ["x"], [one, other]), pj.NoisyOr("out", ["z", "y"], [p, q], 0.1)]
    return [
        pj.NoisyOr("or", ["a", "b"], [p, q], leak=p / 4),
        pj.NoisyMax(
            "max", ["a", "b"], [[1 - p, p / 2, p / 2], [1 - q, q / 4, 3 * q / 4]], leak=[0.8, 0.1, 0.1]
        ),
        pj.LogisticCPD("logistic", ["a", "b"], [4 * p - 2, 4 * q - 2], p - q),
        pj.SymmetricCPD("xor", ["a", "b"], "xor", [[1, 0], one]),
        pj.TreeCPD("tree", ["a", "b"], ("a", {0: one, 1: ("b", {0: other, 1: [0.5, 0.5]})})),
        pj.RuleCPD(
            "rules", ["a"], [({"a": 0}, 0.5), ({"a": 1, "rules": 0}, 1 - p), ({"a": 1, "rules": 1}, p)]
        ),
        pj.EncapsulatedCPD("box", ["a", "b"], pj.ConditionalBayesianNetwork(inner, ["x", "y"])),
        pj.DeterministicCPD("and", ["a", "b"], min),
    ]


@pytest.mark.slow
def test_every_compact_cpd_reaches_its_generator():
    model, start = (pj.BayesianNetwork(CAUSES + compact_cpds(*ps)) for ps in ((0.85, 0.2), (0.4, 0.5)))
    frame = draws(model, 6000)
    fit = start.fit(frame, tolerance=1e-10)
    assert fit.converged and list(map(type, fit.model.factors)) == list(map(type, model.factors))
    assert_reaches(fit, model)
    assert_allclose(fit.history, [start.log_prob(frame).sum()])
    share = (frame["rules"][frame["a"] == 1] == 1).mean()
    assert_allclose(fit.model.cpd("rules").parameters["probs"], [0.5, 1 - share, share], atol=1e-4)
    assert_array_equal(fit.model.cpd("xor").parameters["effects"][0], [1, 0])


def test_a_tree_takes_pseudo_counts_as_a_table_does():
    tree = pj.TreeCPD("y", ["a"], ("a", {0: [0.5, 0.5, 0], 1: [0.2, 0.3, 0.5]}))
    frame = pd.DataFrame({"a": [0, 0, 1, 1, 1], "y": [0, 0, 2, 2, 0]})
    fitted = pj.BayesianNetwork([CAUSES[0], tree]).fit(frame, pseudo_counts=1, tolerance=1e-12).model
    assert_allclose(fitted.cpd("y").values, [[3 / 4, 1 / 4, 0], [2 / 6, 1 / 6, 3 / 6]], rtol=1e-5)


def test_a_noisy_or_with_gaps_in_its_parents():
    model = pj.BayesianNetwork([*CAUSES, pj.NoisyOr("y", ["a", "b"], [0.85, 0.3], leak=0.1)])
    blank = [pj.TableCPD(name, [], [0.5, 0.5]) for name in "ab"]
    start = pj.BayesianNetwork([*blank, pj.NoisyOr("y", ["a", "b"], [0.5, 0.5], leak=0.1)])
    frame = draws(model, 3000, gaps=0.3)
    fit = start.fit(frame, frozen={"y": "leak"})
    assert fit.converged and fit.model.cpd("y").parameters["leak"] == 0.1
    assert_reaches(fit, model)


def test_l2_is_penalised_logistic_regression_on_a_continuous_parent():
    model = pj.BayesianNetwork(
        [pj.LinearGaussian("x", std=2), CAUSES[0], pj.LogisticCPD("y", ["x", "a"], [1, -1], 0.5)]
    )
    frame = draws(model, 200)
    found = model.fit(frame, l2=5, tolerance=1e-13).model.cpd("y").parameters
    weights, inputs = (
        np.append(found["weights"], found["intercept"]),
        frame[["x", "a"]].assign(one=1).to_numpy(float),
    )
    residuals = frame["y"].to_numpy(float) - 1 / (1 + np.exp(-inputs @ weights))
    assert_allclose(residuals @ inputs, 5 * weights * [1, 1, 0], atol=1e-4)


@pytest.mark.parametrize("origin", [0, 1e9])
def test_a_linear_gaussian_is_weighted_least_squares(origin):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(50, 2)), rng.random(50)
    y = x @ [2, -1] + rng.normal(3, 0.5, 50)
    frame = pd.DataFrame({"p": x[:, 0] + origin, "q": x[:, 1] * 1e-6, "y": y})
    cpd = pj.BayesianNetwork.learn(nx.DiGraph([("p", "y"), ("q", "y")]), frame, weights=weights).model.cpd(
        "y"
    )
    roots = np.sqrt(weights)
    line, squares, *_ = np.linalg.lstsq(np.column_stack([x, np.ones(50)]) * roots[:, None], y * roots)
    assert_allclose(cpd.weights, line[:2] * [1, 1e6], rtol=1e-5)
    assert_allclose(cpd.var, squares[0] / weights.sum(), rtol=1e-5)


@pytest.mark.parametrize("shared", ["", "intercept", "weights", "var"])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_shared_parameters_stay_shared_and_end_at_a_maximum(shared, gaps):
    numbers = {"intercept": [0.5, 3], "weights": [[1], [-2]], "var": [1, 0.25]}
    numbers = {name: each[0] if name == shared else each for name, each in numbers.items()}
    child = pj.LinearGaussian("y", ["x"], discrete=["u"], **numbers)
    model = pj.BayesianNetwork([SWITCH, pj.LinearGaussian("x", intercept=1, std=2), child])
    frame = draws(model, 150, gaps=gaps)
    fit = model.fit(frame, tolerance=1e-12)
    assert jax.tree.map(np.shape, fit.model).cpd("y").spread == child.spread.shape
    assert_rises(fit)
    assert_stationary(fit.model, lambda each: each.log_prob(frame).sum())


def test_a_gaussian_network_with_gaps_and_a_frozen_weight():
    model = pj.BayesianNetwork(
        [
            pj.LinearGaussian("x", intercept=2, std=3),
            pj.LinearGaussian("y", ["x"], intercept=-1, weights=[1.5], std=2),
            pj.LinearGaussian("z", ["x", "y"], intercept=4, weights=[1, -0.5], var=4),
        ]
    )
    frame = draws(model, 1000, gaps=0.25)
    assert_reaches(pj.BayesianNetwork.learn(model.graph, frame, tolerance=1e-6), model)
    fitted = model.fit(frame, frozen={"z": {"weights": [True, False]}, "y": "std"}, max_iterations=3).model
    assert fitted.cpd("z").weights[0] == 1 and fitted.cpd("z").weights[1] != -0.5 and fitted.cpd("y").std == 2


@pytest.mark.parametrize("kind", ["mixture", "factor"])
def test_a_hidden_variable_under_gaussians_is_found_from_a_graph(kind):
    if kind == "mixture":
        cpds = [
            pj.LinearGaussian(i, intercept=[100, 100 + 3 * i], std=[1, 2], discrete="u") for i in (1, 2, 3)
        ]
        model, options = pj.BayesianNetwork([SWITCH, *cpds]), {"states": {"u": [0, 1]}}
    else:
        cpds = [pj.LinearGaussian(i, ["u"], intercept=100, weights=[i], std=2) for i in (1, 2, 3)]
        model, options = pj.BayesianNetwork([pj.LinearGaussian("u", std=1), *cpds]), {"continuous": "u"}
    frame = draws(model, 1000).drop(columns="u")
    fit = pj.BayesianNetwork.learn(model.graph, frame, hidden="u", tolerance=1e-5, restarts=2, **options)
    assert_reaches(fit, model, ["u"])


def test_a_variance_of_zero_is_refused_unless_it_has_pseudo_counts():
    model = pj.BayesianNetwork([SWITCH, pj.LinearGaussian("x", intercept=[0, 0], var=[1, 6], discrete="u")])
    frame = pd.DataFrame({"u": [0, 0, 1], "x": [1.0, 3.0, 7.0]})
    with pytest.raises(pj.ModelError, match="CPD of x fits its cases exactly given u=1"):
        model.fit(frame)
    assert_allclose(model.fit(frame, pseudo_counts={"x": 1}).model.cpd("x").var, [3 / 3, 6 / 2])
    fit = model.fit(frame[:2])
    assert fit.unseen == (("x", {"u": 1}),) and fit.model.cpd("x").var[1] == 6


FAMILIES = [
    (Bernoulli(), {"p": [0.2, 0.9]}),
    (Categorical(3), {"p": [[0.2, 0.8, 0], [0.5, 0.2, 0.3]]}),
    (Poisson(), {"rate": [0, 5]}),
    (Poisson(), {"natural": [[0.5], [2]]}),
    (Geometric(), {"p": [0.7, 0.2]}),
    (Exponential(), {"rate": [3, 0.2]}),
    (Gaussian(), {"mean": [1, 4], "std": 2}),
    (Gaussian(), {"natural": [[1, -0.5], [4, -0.4]]}),
    (Gamma(), {"shape": [2, 9], "rate": [1, 2]}),
    (Gamma(), {"shape": 3, "rate": [1, 0.2]}),
]


@pytest.mark.parametrize(("family", "parameters"), FAMILIES)
def test_a_family_ends_at_a_maximum_and_keeps_its_zeros(family, parameters):
    model = pj.BayesianNetwork([SWITCH, FamilyCPD("x", ["u"], family, **parameters)])
    frame = draws(model, 400, gaps=0.2)
    fit = model.fit(frame, tolerance=1e-12)
    assert_reaches(fit, model)
    assert_stationary(fit.model, lambda each: each.log_prob(frame).sum())
    for name, given in parameters.items():
        assert_array_equal(fit.model.cpd("x").parameters[name] == 0, np.equal(given, 0))


def test_a_gamma_agrees_with_scipy_and_a_family_of_ones_own_is_fitted_too():
    x = np.random.default_rng(0).gamma(3, 2, 300)
    laplace = pj.families.ExponentialFamily(
        jax.numpy.abs, lambda eta: jax.numpy.log(-2 / eta[0]), inside=[-1]
    )
    cpds = [FamilyCPD("x", [], Gamma(), shape=1, rate=1), FamilyCPD("y", [], laplace, natural=[-1])]
    fitted = pj.BayesianNetwork(cpds).fit({"x": x, "y": -x}).model
    shape, _, scale = stats.gamma.fit(x, floc=0)
    assert_allclose(list(fitted.cpd("x").parameters.values()), [shape, 1 / scale], rtol=1e-7)
    assert_allclose(fitted.cpd("y").parameters["natural"], [-1 / x.mean()])


def test_a_symmetric_mixture_of_counts_is_restarted():
    model, start = (
        pj.BayesianNetwork([SWITCH, FamilyCPD("x", ["u"], Poisson(), rate=rate)])
        for rate in ([2, 12], [1, 1])
    )
    assert_reaches(start.fit(draws(model, 1000), hidden="u", tolerance=1e-6), model, ["u"])


def test_a_threshold_is_the_best_of_all_places():
    def network(threshold, below, above):
        switch = pj.ThresholdCPD("y", "x", threshold=threshold, below=below, above=above)
        return pj.BayesianNetwork([pj.LinearGaussian("x", std=1), switch])

    frame = draws(network(0.4, 0.8, 0.1), 60)
    x, y = frame["x"], frame["y"].astype(int)
    tried = [network(t, y[x <= t].mean(), y[x > t].mean()).log_prob(frame).sum() for t in np.sort(x)[:-1]]
    assert_allclose(network(-1, 0.5, 0.5).fit(frame, frozen="x").model.log_prob(frame).sum(), max(tried))


@pytest.mark.slow
def test_a_network_of_every_kind_is_learnt_from_its_graph():
    model = pj.BayesianNetwork(
        [
            pj.TableCPD("u", [], [0.4, 0.6]),
            pj.LinearGaussian("x", intercept=[0, 2], std=[1, 2], discrete="u"),
            pj.LogisticCPD("y", ["x", "u"], [1, -2], 0.3, on={"u": "on"}),
            pj.TableCPD("w", ["y"], [[0.9, 0.1], [0.3, 0.7]]),
        ],
        {"u": ["off", "on"]},
    )
    frame = draws(model, 1500)
    frame.loc[::5, "u"] = None
    assert_reaches(pj.BayesianNetwork.learn(model.graph, frame, tolerance=1e-6), model)


def test_a_logistic_finds_the_same_fit_in_any_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["x", "z"])
    frame["y"] = frame["x"] - frame["z"] + rng.logistic(size=300) > 0
    plain, scaled = (
        np.diff(
            pj.BayesianNetwork.learn(nx.DiGraph(["xy", "zy"]), each).model.cpd("y").parameters["weights"].T
        )
        for each in (frame, frame.assign(x=1.7e9 + 1e4 * frame["x"], z=frame["z"] / 100))
    )
    assert_allclose(scaled[:, 0] * [1e4, 0.01], plain[:, 0], rtol=1e-3)


def test_a_restart_leaves_a_rare_value_possible():
    cpds = [FamilyCPD(name, ["u"], Poisson(), rate=[1, 1]) for name in "xy"]
    data = {"x": [0, 0, 0, 3], "y": [0, 9, 1, 8]}
    fit = pj.BayesianNetwork([SWITCH, *cpds]).fit(data, weights=[1e6, 1e6, 1e6, 1], hidden="u")
    assert_allclose(sorted(fit.model.cpd("y").parameters["rate"]), [0.5, 9], atol=0.05)
