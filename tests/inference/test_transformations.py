"""The verbs inside jit, grad, vmap and hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import pgmjax as pj
from tests import enumeration as brute
from tests.inference.test_verbs import check_draws
from tests.sweeps import sweep


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def sprinkler():
    return pj.BayesianNetwork(
        [
            pj.TableCPD("rain", [], [0.8, 0.2]),
            pj.TableCPD("hose", ["rain"], [[0.6, 0.4], [1.0, 0.0]]),
            pj.TableCPD("wet", ["rain", "hose"], [[[1.0, 0.0], [0.1, 0.9]], [[0.2, 0.8], [0.01, 0.99]]]),
        ],
        states={name: ["no", "yes"] for name in ("rain", "hose", "wet")},
    )


def possible_frame(rng, model, rows):
    frame = model.sample(rows, seed=0).to_pandas()[brute.some(rng, model, 1)]
    return frame.mask(rng.random(frame.shape) < rng.choice([0, 0.3], frame.shape[1]))


def possible_model(seed, **settings):
    while True:
        rng, model = brute.random_model(seed, **settings)
        if len(model.factors) and brute.log_mass(model) > -np.inf:
            return rng, model
        seed += 1000


def enumerated_mass(model, leaves, given):
    """ln Z(given) as a polynomial in the leaves, which finite differences may push below zero."""
    names = list(model.variables)
    grid = np.indices([len(model.states[name]) for name in names])
    total = np.ones(grid.shape[1:], np.longdouble)
    for factor, leaf in zip(model.factors, leaves, strict=True):
        table = np.exp(leaf) if factor.is_log else leaf
        table = table / table.sum(-1, keepdims=True) if isinstance(factor, pj.TableCPD) else table
        total = total * table[tuple(grid[names.index(name)] for name in factor.scope)]
    for name, label in given.items():
        total = total * (grid[names.index(name)] == model.states[name].index(label))
    return np.log(total.sum())


def differences(function, model, step=1e-7):
    """Central differences of a function of the leaves, in extended precision."""
    leaves = jax.tree.leaves(model)
    flat = np.concatenate([leaf.ravel() for leaf in leaves]).astype(np.longdouble)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def at(point):
        return np.asarray(
            function([part.reshape(leaf.shape) for part, leaf in zip(np.split(point, ends), leaves)])
        )

    return np.array(
        [(at(flat + step * e) - at(flat - step * e)) / (2 * step) for e in np.eye(len(flat))], float
    )


@pytest.mark.parametrize("seed", sweep(range(6), 1))
def test_jit_gives_the_concrete_answers(seed):
    rng, model = possible_model(seed)
    cases, asked = model.encode(possible_frame(rng, model, 5)), brute.some(rng, model, 1)
    soft = {name: weights + 0.1 for name, weights in brute.random_likelihood(rng, model, (5,)).items()}

    def answers(model, cases, soft):
        best = model.most_probable(cases, variables=asked, likelihood=soft)
        return (
            model.log_prob(cases, likelihood=soft),
            model.query(asked, cases, likelihood=soft),
            model.marginals(cases, likelihood=soft),
            best.log_prob,
        )

    traced = jax.jit(answers)(model, cases, soft)
    assert list(traced[2]) == list(model.variables)
    for ours, expected in zip(
        jax.tree.leaves(traced), jax.tree.leaves(answers(model, cases, soft)), strict=True
    ):
        assert ours.dtype == np.float32
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_gradients_match_finite_differences_at_zeros_too(seed, x64):
    rng, model = possible_model(seed, count=5, zeros=0.2)
    frame, weights = possible_frame(rng, model, 3), rng.random(3)
    gradient = jax.grad(lambda m: m.log_partition(frame) @ weights)(model)
    expected = differences(lambda p: [enumerated_mass(model, p, row) for row in brute.rows_of(frame)], model)
    assert_allclose(ravel_pytree(gradient)[0], expected @ weights, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("seed", sweep(range(4), 1))
@pytest.mark.slow
def test_hessians_and_posterior_gradients_match_finite_differences(seed, x64):
    rng, model = possible_model(seed, count=4, zeros=0.2)
    given, name = brute.rows_of(possible_frame(rng, model, 1))[0], model.variables[0]
    flat, rebuild = ravel_pytree(model)
    direction = rng.normal(size=len(flat))
    hessian = jax.jit(jax.hessian(lambda x: rebuild(x).log_partition(given)))(flat)
    nudges = jax.tree.leaves(rebuild(direction * 1e-6))

    def slope(leaves):
        ends = [[leaf + sign * np.asarray(nudge) for leaf, nudge in zip(leaves, nudges)] for sign in (1, -1)]
        return (enumerated_mass(model, ends[0], given) - enumerated_mass(model, ends[1], given)) / 2e-6

    assert_allclose(hessian @ direction, differences(slope, model, 1e-6), rtol=1e-4, atol=1e-5)
    likeliest = model.most_probable(given, variables=name).assignment
    gradient = jax.jit(jax.grad(lambda m: jnp.log(m.query(name, given)[likeliest])))(model)
    expected = differences(
        lambda p: enumerated_mass(model, p, given | likeliest) - enumerated_mass(model, p, given), model
    )
    assert_allclose(ravel_pytree(gradient)[0], expected, rtol=1e-5, atol=1e-8)
    best = jax.jit(jax.grad(lambda m: m.most_probable(given, variables=name).log_prob))(model)
    assert_allclose(ravel_pytree(best)[0], expected, rtol=1e-5, atol=1e-8)


def test_the_gradient_by_log_values_is_the_marginal():
    rng = np.random.default_rng(0)
    scopes = [(0, 1), (1, 2), (2, 0)]
    tables = list(rng.normal(size=(3, 2, 2)))

    def build(tables):
        return pj.MarkovNetwork([pj.Factor(s, log_values=t) for s, t in zip(scopes, tables)])

    gradients = jax.grad(lambda w: build(w).log_partition())(tables)
    as_model = jax.grad(jax.jit(lambda m: m.log_partition()))(build(tables))
    for scope, gradient, factor in zip(scopes, gradients, as_model.factors):
        assert_allclose(gradient, build(tables).query(list(scope)).values, rtol=1e-5)
        assert_allclose(factor.parameters, gradient, rtol=1e-5)


@pytest.mark.slow
def test_a_shared_table_sums_its_gradients_over_a_grid_with_large_steps(x64):
    grid = np.arange(81).reshape(9, 9)
    edges = np.concatenate([np.stack([g[:, :-1].ravel(), g[:, 1:].ravel()], 1) for g in (grid, grid.T)])
    fields = np.random.default_rng(0).normal(size=(81, 2))

    def log_z(coupling):
        pairs = pj.FactorBlock(edges, log_values=coupling * np.array([[1.0, -1], [-1, 1]]))
        return pj.MarkovNetwork(
            [pairs, pj.FactorBlock(grid.reshape(-1, 1), log_values=fields)]
        ).log_partition()

    slope = jax.jit(jax.value_and_grad(log_z))
    # The second coupling is strong enough to need logarithms.
    for coupling in 0.4, 300.0:
        expected = log_z(coupling), (log_z(coupling + 1e-5) - log_z(coupling - 1e-5)) / 2e-5
        assert_allclose(slope(coupling), expected, rtol=1e-7)
    with jax.enable_x64(False):
        assert_allclose(jax.jit(log_z)(0.4), log_z(0.4), rtol=1e-6)


@pytest.mark.slow
def test_gradients_over_many_tiles_and_by_the_likelihood(x64):
    model = sprinkler()
    frame = model.sample(300, seed=0).to_pandas()[["wet"]]
    gradient = jax.grad(lambda m: m.log_prob(frame).sum())(model)
    counts = frame["wet"].value_counts()
    expected = differences(
        lambda p: sum(n * enumerated_mass(model, p, {"wet": k}) for k, n in counts.items()), model
    )
    assert_allclose(ravel_pytree(gradient)[0], expected, rtol=1e-6, atol=1e-8)
    by_weights = jax.grad(lambda w: model.log_prob(likelihood={"wet": w}))(jnp.array([0.0, 2.0]))
    prior = model.query("wet").values
    assert_allclose(by_weights, prior / (2 * prior[1]))


def test_vmap_over_cases_and_over_models():
    model = sprinkler()
    frame = pd.DataFrame({"wet": ["yes", "no", None], "hose": ["no", "yes", "yes"]})
    assert_allclose(jax.vmap(model.log_prob)(model.encode(frame)), model.log_prob(frame), rtol=1e-5)
    posteriors = jax.vmap(lambda case: model.query("rain", case))(model.encode(frame))
    assert_allclose(posteriors["yes"], model.query("rain", frame)["yes"], rtol=1e-5)

    def rain_if_wet(p):
        prior = pj.TableCPD("rain", [], [1 - p, p])
        return pj.BayesianNetwork([prior, *model.factors[1:]]).query("rain", {"wet": "yes"})["yes"]

    p = np.array([0.1, 0.5, 0.9])
    values, slopes = jax.vmap(jax.value_and_grad(rain_if_wet))(p)
    assert_allclose(values, 0.8 * p / (0.8 * p + 0.36 * (1 - p)), rtol=1e-5)
    assert_allclose(slopes, 0.8 * 0.36 / (0.8 * p + 0.36 * (1 - p)) ** 2, rtol=1e-4)


def test_samples_under_jit_and_vmap():
    model, given = sprinkler(), {"hose": "no"}
    draws = jax.jit(jax.vmap(lambda key: model.sample(2000, given, seed=key)))(
        jax.random.split(jax.random.key(0), 2)
    )
    assert not np.array_equal(*draws.codes)
    check_draws(np.asarray(draws.codes).reshape(-1, 3), brute.posterior(model, model.variables, given))
    key = jax.random.PRNGKey(3)
    assert_array_equal(
        jax.jit(lambda m: m.sample(50, seed=key))(model).codes, model.sample(50, seed=key).codes
    )


def test_most_probable_comes_out_of_jit_with_its_labels():
    best = jax.jit(lambda m: m.most_probable({"wet": "yes"}))(sprinkler())
    assert best.assignment == {"rain": "no", "hose": "yes", "wet": "yes"}


def test_an_optimiser_step_cannot_unnormalise_a_cpd():
    model = sprinkler()
    moved = jax.tree.map(lambda leaf: jnp.asarray(leaf) * 3, model)
    expected = model.log_prob({"wet": "yes"})
    for each in moved, pj.BayesianNetwork(moved.factors):
        assert_allclose(each.log_prob({"wet": "yes"}), expected, rtol=1e-6)
    assert_allclose(jax.jit(lambda m: m.log_prob({"wet": "yes"}))(moved), expected, rtol=1e-5)
    assert_allclose(moved.cpd("rain").values, [0.8, 0.2], rtol=1e-6)


def test_what_would_raise_is_never_a_plausible_number():
    model, impossible = sprinkler(), {"rain": "yes", "hose": "yes"}
    log_prob, posterior, best, draws = jax.jit(
        lambda m: (
            m.log_prob(impossible),
            m.query("wet", impossible),
            m.most_probable(impossible),
            m.sample(2, impossible, seed=0),
        )
    )(model)
    assert log_prob == -np.inf and np.isnan(posterior.values).all() and not np.isfinite(best.log_prob)
    assert (best.cases.codes == -1).all() and (draws.codes == -1).all()
    scores = jax.jit(lambda codes: model.log_prob(pj.Cases(["wet"], codes)))(np.array([[1], [2], [-2], [-1]]))
    assert_array_equal(np.isnan(scores), [False, True, True, False])
    negative = jax.tree.map(lambda leaf: leaf - 0.05, model)
    assert np.isnan(jax.jit(lambda m: m.log_prob({"rain": "no"}))(negative))
    assert np.isnan(jax.jit(lambda m: m.log_partition())(negative))
    with pytest.raises(pj.ModelError, match=r"CPD of hose.*not negative"):
        negative.log_prob({"rain": "no"})
    soft = jax.jit(lambda w: model.log_prob(likelihood={"wet": w}))(np.array([[1, 1.0], [1, -1]]))
    assert_allclose(soft, [0, np.nan], atol=1e-6)


def test_a_table_beyond_float32_is_refused_once_cast_and_fine_otherwise():
    model = pj.MarkovNetwork([pj.Factor(["a"], [1e-60, 3e-60])])
    with pytest.raises(pj.ModelError, match=r"log_values=.*x64"):
        jax.jit(lambda m: m.log_partition())(model)
    with jax.enable_x64():
        assert_allclose(jax.jit(lambda m: m.log_partition())(model), np.log(4e-60), rtol=1e-14)
    scores = jax.jit(lambda codes: model.log_partition(pj.Cases(["a"], codes)))(np.array([[0], [-1]]))
    assert_allclose(scores, np.log([1e-60, 4e-60]), rtol=1e-6)


def test_concrete_calls_inside_a_trace_stay_float64_and_change_no_setting():
    model = sprinkler()

    def scaled(x):
        with pj.options(executor="jax"):
            log_prob = model.log_prob({"wet": "yes"})
        assert log_prob == pytest.approx(np.log(0.448), abs=1e-14)
        return x * log_prob

    assert_allclose(jax.grad(jax.jit(scaled))(1.0), np.log(0.448), rtol=1e-6)
    assert not jax.config.jax_enable_x64


def test_patterns_of_gaps_share_a_trace_but_labels_do_not():
    traces = []

    @jax.jit
    def score(model, cases):
        traces.append(model.states)
        return model.log_prob(cases)

    for column in ["yes", None, "no"], [None, None, "yes"]:
        frame = pd.DataFrame({"wet": column})
        assert_allclose(score(sprinkler(), sprinkler().encode(frame)), sprinkler().log_prob(frame), atol=1e-6)
    assert len(traces) == 1
    same = jax.jit(lambda model: model)
    for labels in (0, 1), (False, True):
        model = pj.MarkovNetwork([pj.Factor(["a"], [1, 2])], states={"a": labels})
        assert (
            type(same(model).states["a"][0]) is type(same(model.factors[0]).states["a"][0]) is type(labels[0])
        )
