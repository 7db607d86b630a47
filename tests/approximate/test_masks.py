"""The approximations where evidence forces a mask such as -1e9. A mask of -40 stands for any deeper one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.approximate import belief_propagation, best_state, bounds, compress, gibbs, quadrature

LEAST = float(np.finfo(np.float32).min)
MASKS = np.array([-1e4, -1e9, -1e30, LEAST], np.float32)
UNARY = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
# The two ends of a chain of equalities differ, so one of its links must break. So must one of two more at 0.
ENDS = {3: 0, 4: 1, 5: 0, 6: 1}


def torn(unary, mask, *others):
    links = [[3, 0], [0, 1], [1, 2], [2, 4], [5, 0], [6, 0]]
    equal = pj.FactorBlock(links, log_values=mask * (1 - np.eye(2, dtype=np.float32)))
    return pj.MarkovNetwork([pj.FactorBlock([[0], [1], [2]], log_values=unary), equal, *others])


def grid(*others):
    """Too wide for a bond of 2 to be exact."""
    return pj.MarkovNetwork([*pj.IsingGrid(np.full((6, 6), 0.3), 0.1).factors, *others])


def clashing(mask):
    """Two masks that leave variable 7 no state."""
    return pj.FactorBlock([[7], [7]], log_values=mask * np.eye(2, dtype=np.float32))


@pytest.mark.slow
def test_a_tree_has_exact_gradients():
    def belief(unary, mask):
        return belief_propagation(torn(unary, mask), ENDS, sweeps=5).marginals[1].values[0]

    weights = np.exp(np.cumsum(np.append(np.float64(0), UNARY[:, 0] - UNARY[:, 1])))
    # The first k variables are in state 0.
    zeros, shares = np.tri(4, 3, -1), weights / weights.sum()
    mean = shares @ zeros
    slopes = (shares * zeros[:, 1]) @ zeros - mean[1] * mean
    gradient = jax.jit(jax.grad(belief))
    for mask in MASKS:
        assert_allclose(gradient(UNARY, mask)[:, 0], slopes, atol=1e-5)


@pytest.mark.slow
def test_damped_messages_settle_to_the_last_digits_of_a_mask():
    def beliefs(mask):
        loop = pj.Factor([0, 2], [[1.5, 1], [1, 1.5]])
        found = belief_propagation(torn(UNARY.astype(float), np.float64(mask), loop), ENDS)
        assert found.converged
        return found.marginals.flat

    assert_allclose(beliefs(-1e9), beliefs(-40), atol=1e-6)


@pytest.mark.slow
def test_chains_draw_as_they_do_past_a_shallow_mask():
    drawn = jax.jit(
        lambda mask: gibbs(torn(UNARY, mask), ENDS, draws=50, burn_in=10, chains=2).marginals.flat
    )
    for mask in MASKS:
        assert_allclose(drawn(mask), drawn(np.float32(-40)), atol=1e-5)


@pytest.mark.slow
def test_masks_cancel_on_one_variable_of_a_compression():
    found = jax.jit(lambda mask: compress(grid(clashing(mask)), bond=2).marginals.flat)
    for mask in MASKS:
        assert_allclose(found(mask), compress(grid(), bond=2).marginals.flat, atol=1e-6)


def test_bounds_do_not_take_an_overflow_for_a_zero():
    masks = pj.FactorBlock([[36, 7], [37, 7]], log_values=[[np.finfo(float).min] * 2, [0, 0]])
    lower, upper = bounds(grid(masks), {36: 0, 37: 0}, memory_limit=1)
    assert lower == -np.inf < upper < -1e289


def test_a_state_past_a_mask_is_not_proven_best():
    assert best_state(torn(UNARY, np.float64(-1e30)), ENDS).bound > 0


def test_points_keep_their_weights_or_have_none():
    heater = pj.ThresholdCPD("heater", "heat", threshold=1, below=0.8, above=0.05)
    lamp = pj.TableCPD("lamp", ["heater"], logits=[[0, -1e30], [0, -1e30]])
    room = pj.BayesianNetwork([pj.LinearGaussian("heat", intercept=0, std=1), heater, lamp])
    plain = quadrature(room, {"heater": 1}).marginals["heat"].mean
    masked = quadrature(room, {"heater": 1}, log_likelihood={"lamp": [-1e30, -1e30]})
    assert_allclose([masked.marginals["heat"].mean[0], masked.log_prob], [plain[0], -1e30])
    assert np.isnan(quadrature(room, {"heater": 1, "lamp": 1}).marginals["heat"].mean)
