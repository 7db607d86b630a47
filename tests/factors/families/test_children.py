"""Families as children in a Bayesian network, against enumerated mixtures of scipy.stats."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pgmjax as pj
from pgmjax.families import ExponentialFamily, FamilyCPD, Gamma, Gaussian, Geometric, MarkovFamily, Poisson
from tests.factors.families.test_own import BETA, BINOMIAL
from tests.factors.families.test_standard import NAMED, log_density, members

A, B = pj.TableCPD("a", [], [0.3, 0.7]), pj.TableCPD("b", ["a"], [[0.2, 0.5, 0.3], [0.6, 0, 0.4]])
PRIOR = A.values[:, None] * B.values
LOG_ODDS = np.array([[-1.0], [0.5]])
CHILDREN = [
    *[
        (FamilyCPD("x", ["a"], family, **usual), members(reference, usual))
        for family, reference, usual in NAMED
    ],
    *[
        (FamilyCPD("x", ["a"], family, natural=family.natural(**usual)), members(reference, usual))
        for family, reference, usual in NAMED
    ],
    (
        FamilyCPD("x", ["a"], BINOMIAL, natural=LOG_ODDS),
        [stats.binom(5, 1 / (1 + np.exp(-w))) for w in LOG_ODDS[:, 0]],
    ),
]
RATES = np.array([[0, 1.5], [2.5, 3.5], [6.2, 0.5]])
COUNT = FamilyCPD("n", ["b", "a"], Poisson(), rate=RATES)
FRAME = pd.DataFrame({"x": [1, np.nan, 1, np.nan], "n": [0, 2, np.nan, np.nan], "b": [None, None, 2, None]})


def weights(both, row):
    """The joint weight of a and b with one row's evidence."""
    table = PRIOR * (1 if pd.isna(row.b) else np.arange(3) == row.b)
    table = table * (1 if pd.isna(row.n) else stats.poisson.pmf(row.n, RATES.T))
    return table * (1 if pd.isna(row.x) else np.exp([[log_density(member, row.x)] for member in both]))


@pytest.mark.parametrize(("cpd", "both"), CHILDREN, ids=lambda each: str(getattr(each, "family", "")))
def test_every_verb_on_rows_with_gaps(cpd, both):
    model = pj.BayesianNetwork([cpd, A, COUNT, B])
    tables = np.array([weights(both, row) for row in FRAME.itertuples()])
    joint, gap = tables / tables.sum((1, 2), keepdims=True), FRAME.x.isna().to_numpy()
    assert_allclose(model.log_prob(FRAME), np.log(tables.sum((1, 2))), atol=1e-12)
    assert_allclose(model.log_prob({"x": 1, "n": 0}), np.log(tables[0].sum()))
    assert_allclose(model.query(["a", "b"], FRAME).values, joint, atol=1e-14)
    shares, marginals = joint.sum(2), model.marginals(FRAME)
    mean = shares @ [member.mean() for member in both]
    var = shares @ [member.var() + member.mean() ** 2 for member in both] - mean**2
    assert_allclose(marginals["x"].mean[:, 0], np.where(gap, mean, 1))
    assert_allclose(marginals.var[:, 0], np.where(gap, var, 0))
    density = shares @ np.exp([log_density(member, 1) for member in both])
    assert_allclose(model.query("x", FRAME).log_density(1), np.where(gap, np.log(density), 0))
    best = model.most_probable(FRAME, variables=["a", "b"])
    assert_allclose(best.log_prob, np.log(joint.max((1, 2))))

    draws = model.sample(6000, FRAME, seed=0)
    x, a = draws.values[..., 0], draws.codes[..., 0]
    assert (x[~gap] == 1).all() and np.isfinite(draws.values).all()
    assert_allclose(a.mean(1), shares[:, 1], atol=0.03)
    for state, member in enumerate(both):
        own = x[gap][a[gap] == state]
        assert_allclose((own <= 1).mean(), member.cdf(1), atol=0.04)
    assert model.plan(FRAME).flops > 0


@pytest.mark.parametrize(("cpd", "both"), CHILDREN, ids=lambda each: str(getattr(each, "family", "")))
def test_the_mode_of_an_unobserved_child(cpd, both):
    model, grid = pj.BayesianNetwork([cpd, A, COUNT, B]), np.arange(-300, 1200) / 100
    best = model.most_probable(FRAME)
    densities = np.exp([log_density(member, grid) for member in both])
    for at, row in enumerate(FRAME.itertuples()):
        table = weights(both, row)
        table = table / table.sum() * (densities.max(1)[:, None] if pd.isna(row.x) else 1)
        table = table * (stats.poisson.pmf(np.floor(RATES.T), RATES.T) if pd.isna(row.n) else 1)
        assert_allclose(best.log_prob[at], np.log(table.max()))
    assert_allclose(model.log_prob(best.cases) - model.log_prob(FRAME), best.log_prob, atol=1e-12)
    assert_allclose(model.most_probable().log_prob, best.log_prob[-1])
    assert model.most_probable({"a": 1}, variables="x").assignment == {"x": grid[densities[1].argmax()]}


@pytest.mark.slow
def test_under_jit_and_grad():
    waits = FamilyCPD("x", ["a"], Gamma(), shape=[3, 1.5], rate=2)
    shares = FamilyCPD("s", ["a"], BETA, natural=[[1, 2], [0.5, -0.5]])
    model = pj.BayesianNetwork([A, waits, shares, FamilyCPD("n", [], Geometric(), p=0.3)])
    frame = FRAME[["x", "n"]].assign(s=[np.nan, 0.4, 0.9, np.nan])
    cases, known = model.encode(frame), ["x", "n"]

    def answers(model, cases):
        slopes = jax.grad(lambda model: model.log_prob(cases).sum())(model)
        return model.log_prob(cases), model.marginals(cases, variables=known).mean, ravel_pytree(slopes)[0]

    log_prob, mean, slopes = jax.jit(answers)(model, cases)
    assert log_prob.dtype == np.float32
    assert_allclose(log_prob, model.log_prob(frame), atol=1e-5)
    assert_allclose(mean, model.marginals(frame, variables=known).mean, rtol=1e-5)
    with jax.enable_x64():
        flat, rebuilt = ravel_pytree(model)
        moved = [[rebuilt(np.asarray(flat) + h * step) for h in (1e-6, -1e-6)] for step in np.eye(len(flat))]
    assert_allclose(
        slopes, [(a.log_prob(frame) - b.log_prob(frame)).sum() / 2e-6 for a, b in moved], atol=1e-4
    )


def test_traced_draws_and_modes():
    model = pj.BayesianNetwork([A, B, COUNT, CHILDREN[-1][0], FamilyCPD("y", [], Gaussian(), mean=3, std=2)])
    draws, best = jax.jit(lambda m, key: (m.sample(8000, seed=key), m.most_probable()))(
        model, jax.random.key(0)
    )
    assert_allclose(draws.values.mean(0), model.marginals().mean, atol=0.1)
    assert_allclose(best.log_prob, model.most_probable().log_prob, rtol=1e-5)
    assert_array_equal(best.cases.values, model.most_probable().cases.values)


def test_zeros_are_exact_and_a_value_outside_the_support_is_impossible(executor):
    model = pj.BayesianNetwork([A, FamilyCPD("n", ["a"], Poisson(), rate=[0, 2])])
    assert model.query("a", {"n": 3}).values.tolist() == [0, 1]
    assert model.log_prob({"n": 2.5}) == model.log_prob({"n": -1}) == -np.inf
    with pytest.raises(pj.ImpossibleEvidence):
        model.query("a", {"n": 2.5})
    with pytest.warns(pj.ImpossibleRowsWarning):
        found = model.marginals(pd.DataFrame({"n": [2.5, 2, np.nan]}))["n"]
    assert_allclose(np.c_[found.mean, found.expected_statistic()], [[np.nan] * 2, [2, 2], [1.4, 1.4]])
    assert_allclose(pickle.loads(pickle.dumps(model)).do({"a": 1}).query("n").mean, [2])


def test_traced_parameters_on_and_past_the_boundary():
    def log_prob(rate):
        return pj.BayesianNetwork([A, FamilyCPD("n", ["a"], Poisson(), rate=rate)]).log_prob(frame).sum()

    frame, traced = pd.DataFrame({"n": [0, 3, np.nan]}), jax.jit(jax.value_and_grad(log_prob))
    zero = 0.3 + 0.7 * np.exp(-2)
    assert_allclose(traced(np.array([0, 2.0]))[1], [-0.3 / zero, 0.5 - 0.7 * np.exp(-2) / zero], rtol=1e-5)
    assert np.isnan(traced(np.array([-1, 2.0]))[0])


def test_a_gaussian_child_is_a_linear_gaussian_one():
    family = FamilyCPD("x", ["a"], Gaussian(), mean=[1e8, 1e8 + 1], std=[1, 2])
    linear = pj.LinearGaussian("x", intercept=[1e8, 1e8 + 1], std=[1, 2], discrete=["a"])
    other = pj.LinearGaussian("y", intercept=[0, 1], std=1, discrete=["a"])
    ours, theirs = (pj.BayesianNetwork([A, cpd, other]) for cpd in (family, linear))
    assert_allclose(ours.query("y", {"x": 1e8 + 3}).mean, theirs.query("y", {"x": 1e8 + 3}).mean)
    assert_allclose(ours.query("x", {"y": 3}).var, theirs.query("x", {"y": 3}).var)
    assert ours.parameter_count == theirs.parameter_count == 8


def test_a_mode_beside_gaussian_variables_and_an_impossible_row():
    other = pj.LinearGaussian("y", intercept=[0, 1], std=[0.1, 2], discrete=["a"])
    model = pj.BayesianNetwork([A, B, COUNT, other, pj.LinearGaussian("z", ["y"], weights=[1], std=1)])
    frame = pd.DataFrame({"n": [np.nan, 0.5, 4]})
    with pytest.warns(pj.ImpossibleRowsWarning):
        best = model.most_probable(frame)
    assert best.log_prob[1] == -np.inf and np.isnan(best.cases.values[1]).all()
    assert_allclose(best.log_prob[::2], model.log_prob(best.cases[::2]) - model.log_prob(frame[::2]))


def test_a_users_family_says_what_it_lacks():
    eta = np.array([[1.0, 2], [3, 1]])
    model = pj.BayesianNetwork([A, FamilyCPD("s", ["a"], BETA, natural=eta)])
    posterior = model.marginals()["s"]
    assert_allclose(posterior.expected_statistic(), A.values @ BETA.to_mean(eta))
    assert_allclose(np.exp(posterior.log_density([0.3, 2])), [A.values @ stats.beta.pdf(0.3, *eta.T + 1), 0])
    assert model.query("s", {"s": 0.3}).mean == 0.3
    found, beliefs = model.marginals(), pj.HMM([1], [[1]], FamilyCPD("s", ["state"], BETA, natural=eta[:1]))
    for call in (
        lambda: posterior.mean,
        lambda: found.var,
        jax.jit(lambda: jax.tree.map(jax.numpy.sin, found).mean),
    ):
        with pytest.raises(pj.Error, match="moments="):
            call()
    assert found.to_pandas()["a"].tolist() == pytest.approx([0.3, 0.7])
    assert "mean [0.5 nan]" in repr(beliefs.smooth([0.5, np.nan]))
    with pytest.raises(pj.Error, match="mode="):
        model.most_probable()
    with pytest.raises(pj.Error, match="sample="):
        model.sample(1, seed=0)
    laplace = ExponentialFamily(
        abs,
        lambda eta: jax.numpy.log(-2 / eta),
        inside=-1,
        moments=lambda eta: (0, 2 / eta[0] ** 2),
        mode=lambda eta: 0,
        sample=lambda key, eta: jax.random.laplace(key) / eta[0],
    )
    model = pj.BayesianNetwork([A, FamilyCPD("s", ["a"], laplace, natural=[[-4], [-1]])])
    assert_allclose(model.query("s").var, 0.3 / 8 + 0.7 * 2)
    assert_allclose(model.sample(8000, seed=0).values.var(), 0.3 / 8 + 0.7 * 2, rtol=0.1)
    assert model.most_probable().assignment == {"a": 0, "s": 0}


def network(*cpds):
    return pj.BayesianNetwork([A, *cpds])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FamilyCPD("n", ["a"], Poisson(), rate=[1, -1]), r"CPD of n: rate is -1. at \[1\]"),
        (lambda: FamilyCPD("n", ["a"], Poisson(), rate=1), "axis for each of the parents"),
        (lambda: FamilyCPD("n", ["a"], Poisson(), mean=[1, 2]), "CPD of n takes rate="),
        (lambda: FamilyCPD("n", ["a"], Poisson(), natural=[1, 2]), "CPD of n: eta needs a last axis of 1"),
        (lambda: FamilyCPD("n", [], Poisson(), natural=1, rate=1), "not both"),
        (lambda: FamilyCPD("n", [], Gamma(), natural=[1, 1]), "CPD of n: eta = .* outside the natural space"),
        (lambda: FamilyCPD("n", [], BETA, shape=1), "natural="),
        (lambda: FamilyCPD("n", [], Poisson, rate=1), r"such as pj.families.Poisson\(\)"),
        (lambda: network(FamilyCPD("n", ["a"], Poisson(), rate=[1, 2, 3])), "a has 2 states"),
        (lambda: network(B, COUNT, pj.TableCPD("c", ["n"], np.eye(2))), "continuous"),
        (lambda: network(B, COUNT).most_probable(variables=["a", "n"]), "b summed out"),
        (lambda: network(FamilyCPD("x", [], Gamma(), shape=0.5, rate=1)).most_probable(), "no maximum"),
        (lambda: MarkovFamily(network(B, COUNT)), "discrete model"),
        (
            lambda: jax.jit(lambda m: m.log_prob({"n": 1}))(
                network(FamilyCPD("n", [], Poisson(), rate=1e-60))
            ),
            "x64",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(pj.Error, match=message):
        call()


@pytest.mark.parametrize(
    ("family", "name", "edge", "other", "x", "slope"),
    [
        (pj.families.Poisson(), "rate", 0.0, 1.0, 1, np.e),
        (pj.families.Bernoulli(), "p", 1.0, 0.5, 0, -2),
        (pj.families.Geometric(), "p", 1.0, 0.5, 1, -4),
    ],
)
def test_the_derivative_by_a_parameter_on_the_boundary(family, name, edge, other, x, slope):
    """With even odds, ln p(x) moves by the slope of the vanishing density over the other state's."""

    def log_prob(first):
        child = pj.families.FamilyCPD("x", ["s"], family, **{name: jax.numpy.stack([first, other])})
        return pj.BayesianNetwork([pj.TableCPD("s", [], [0.5, 0.5]), child]).log_prob({"x": x})

    assert jax.jit(jax.grad(log_prob))(edge) == pytest.approx(slope, rel=1e-5)


def test_the_derivative_by_an_emission_rate_of_zero():
    def log_prob(first):
        emission = pj.families.FamilyCPD("y", ["state"], pj.families.Poisson(), rate=[first, 1.0])
        return pj.HMM([0.5, 0.5], np.full((2, 2), 0.5), emission).log_prob([1, np.nan, 0])

    assert jax.jit(jax.grad(log_prob))(0.0) == pytest.approx(np.e - 1 / (1 + 1 / np.e), rel=1e-5)


def test_a_family_with_x_in_its_statistic_needs_no_moments():
    jnp = jax.numpy
    gamma = ExponentialFamily(
        lambda x: [jnp.log(x), 3 - x / 2],
        lambda eta: jax.scipy.special.gammaln(eta[0] + 1) - (eta[0] + 1) * jnp.log(eta[1] / 2) + 3 * eta[1],
        support=lambda x: x > 0,
        inside=[0, 1],
    )

    def moments(family, **parameters):
        found = network(FamilyCPD("x", ["a"], family, **parameters)).marginals()
        return found.mean, found.var

    eta, expected = np.array([[1.0, 2], [4, 6]]), moments(Gamma(), shape=[2, 5], rate=[1, 3])
    assert_allclose(jax.jit(lambda eta: moments(gamma, natural=eta))(eta), expected, rtol=1e-5)
    assert_allclose(moments(gamma, natural=eta), expected)
