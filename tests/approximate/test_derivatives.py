"""Derivatives of belief propagation: of its fixed point, of so many sweeps, and by zeros."""

from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.approximate import belief_propagation
from tests.approximate.trees import parity_code, spin_glass


@pytest.mark.slow
def test_a_case_without_a_fixed_point_has_no_derivative():
    edges = np.array(list(combinations(range(4), 2)))

    def belief(field, coupling):
        pairs = pj.FactorBlock(edges, log_values=coupling * np.array([[1.0, -1], [-1, 1]]))
        model = pj.MarkovNetwork([pairs, pj.Factor([0], log_values=field * np.array([1.0, -1]))])
        found = belief_propagation(model, damping=0.0)
        return found.marginals[1].values[0], found.converged

    # Weak couplings settle, frustrated ones swing for ever, and strong ones leave the saddle for one side.
    fields, couplings = np.array([0.3, 0.3, 0]), np.array([0.2, -2, 0.7])
    slopes, converged = jax.jit(jax.vmap(jax.grad(belief, has_aux=True)))(fields, couplings)
    assert converged.tolist() == [True, False, True]
    expected = (belief(0.3001, 0.2)[0] - belief(0.2999, 0.2)[0]) / 2e-4
    aside = (belief(2e-4, 0.7)[0] - belief(1e-4, 0.7)[0]) / 1e-4
    assert_allclose(slopes, [expected, np.nan, aside], rtol=2e-3)


@pytest.mark.slow
def test_second_derivatives_are_right_at_zeros():
    def model(x):
        return pj.MarkovNetwork([pj.Factor([0, 1], jnp.array([[x[0], 1], [2, x[1]]])), pj.Factor([0], x[2:])])

    def log_z(x):
        return jnp.log((x[0] + 1) * x[2] + (2 + x[1]) * x[3])

    point = np.array([0, 1, 0, 2], np.float32)
    found = jax.jit(jax.hessian(lambda x: belief_propagation(model(x)).log_partition))(point)
    assert_allclose(found, jax.jit(jax.hessian(log_z))(point), atol=1e-5)


def slope(function, point, direction, step=1e-5):
    """By central differences of concrete calls, which are in float64."""
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def test_fixed_sweeps_have_their_own_derivative_where_nothing_settles():
    rng = np.random.default_rng(0)
    glass = spin_glass(rng, 4, 2.0)

    def loss(numbers):
        model = pj.IsingGrid(numbers[:16].reshape(4, 4), glass.coupling)
        found = belief_propagation(model, sweeps=4, start=numbers[16:], factor_beliefs=True)
        assert isinstance(found.converged, jax.Array) or not found.converged
        return (found.marginals.flat**2).sum() + (found.factor_beliefs.flat**2).sum() + found.log_partition

    point, direction = rng.normal(size=(2, 16 + 24 * 4))
    assert_allclose(jax.jit(jax.grad(loss))(point) @ direction, slope(loss, point, direction), rtol=1e-3)


@pytest.mark.slow
def test_a_decoder_can_be_trained():
    rng = np.random.default_rng(0)
    code = parity_code(rng)

    def loss(scores):
        found = belief_propagation(code, {0: 1}, log_likelihood=dict(enumerate(scores)), sweeps=3, damping=0)
        return (found.marginals.flat**2).sum()

    point, direction = rng.normal(size=(2, 8, 2))
    found = jax.jit(jax.grad(loss))(point)
    assert_allclose((found * direction).sum(), slope(loss, point, direction), rtol=1e-3)


@pytest.mark.slow
def test_log_beliefs_keep_states_that_are_too_rare_for_floats():
    def logs(score):
        own = pj.Factor("a", log_values=score * np.array([0.0, 1]))
        copy = pj.Factor(["a", "b"], [[1, 0, 0], [0, 1, 0]])
        found = belief_propagation(pj.MarkovNetwork([own, copy]), factor_beliefs=True)
        return [each.log_values.ravel() for each in (found.marginals["b"], *found.factor_beliefs)]

    def expected(first, rare, never):
        return [first, rare, never, first, rare, first, never, never, never, rare, never]

    assert_allclose(np.concatenate(logs(-800.0)), expected(0, -800, -np.inf))
    found, slopes = jax.jit(lambda score: jax.jvp(logs, [score], [1.0]))(-200.0)
    assert_allclose(np.concatenate(found), expected(0, -200, -np.inf))
    assert_allclose(np.concatenate(slopes), expected(0, 1, 0))


@pytest.mark.slow
def test_second_derivatives_of_fixed_sweeps_are_right_at_zeros():
    def model(x):
        return pj.MarkovNetwork([pj.Factor([0, 1], x.reshape(2, 2)), pj.Factor([1, 2], [[1, 2], [3, 1]])])

    def exact(x):
        return (x[::2].sum() + 3 * x[1::2].sum()) / (3 * x[::2].sum() + 4 * x[1::2].sum())

    point = np.array([0, 1, 0, 2], np.float32)
    found = jax.jit(jax.hessian(lambda x: belief_propagation(model(x), sweeps=2).marginals[2].values[0]))(
        point
    )
    assert_allclose(found, jax.hessian(exact)(point), atol=1e-5)


@pytest.mark.slow
def test_a_factor_that_is_all_masked_rounds_nothing_away():
    def beliefs(mask):
        factors = [
            pj.Factor("a", [1, 3]),
            pj.Factor("a", log_values=mask + jnp.zeros(2)),
            pj.Factor(
                ["a", "b", "c"], log_values=jnp.array([0, -np.inf, -np.inf, 0] * 2).reshape(2, 2, 2) + mask
            ),
            pj.Factor("b", [1, 4]),
        ]
        found = belief_propagation(pj.MarkovNetwork(factors), log_likelihood={"b": mask + jnp.zeros(2)})
        return found.marginals.stacked[:, 1], found.log_partition

    found, log_z = jax.jit(beliefs)(-1e9)
    assert_allclose(found, [0.75, 0.8, 0.8], rtol=1e-5)
    assert_allclose(log_z, -3e9)


def _by_lds(x):
    fixed = {"initial_mean": 0, "initial_cov": 1, "transition": 0.5, "emission": 1, "emission_cov": 1}
    return pj.LDS(transition_cov=x, **fixed).log_prob([1.0, 2])


def _by_propagation(x):
    return belief_propagation(pj.IsingGrid(np.array([[0.0, 0, 1]]) * (x - 0.5), x)).marginals[0].values[0]


@pytest.mark.slow
@pytest.mark.parametrize("function", [_by_lds, _by_propagation])
def test_a_second_derivative_through_a_scan_keeps_our_rules(function):
    def scanned(x):
        return jax.lax.scan(lambda _, scale: (None, function(scale * x)), None, jnp.ones(2))[1].mean()

    expected = (function(0.501) - 2 * function(0.5) + function(0.499)) / 1e-6
    assert_allclose(jax.jit(jax.hessian(scanned))(0.5), expected, rtol=1e-3)
