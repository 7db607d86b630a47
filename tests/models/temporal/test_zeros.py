"""A derivative by a parameter that is exactly zero is right, or is NaN if floats cannot carry it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.contraction.chain import sweep
from pgmjax.contraction.chain.forward_backward import Way
from pgmjax.contraction.semiring import Logs
from tests.models.temporal.test_hmm import LEFT_TO_RIGHT
from tests.models.temporal.test_scans import FROZEN, THERE_AND_BACK, slopes


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(), pj.options(executor="numpy"):
        yield


def lost(function, model):
    """Where the gradient is NaN, having checked that it is right elsewhere and that those entries are zeros."""
    found = [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(jax.grad(function))(model))]
    for mine, theirs, leaf in zip(found, slopes(function, model, 1e-8), jax.tree.leaves(model)):
        assert_allclose(mine[~np.isnan(mine)], theirs[~np.isnan(mine)], rtol=1e-3, atol=1e-4)
        assert not leaf[np.isnan(mine)].any()
    return [int(np.isnan(leaf).sum()) for leaf in found]


def updated(hmm, seen):
    belief = hmm.update(None, seen[0])
    if isinstance(belief.log_prob, jax.Array):
        return jax.lax.scan(lambda belief, now: (hmm.update(belief, now), None), belief, np.array(seen[1:]))[
            0
        ]
    for symbol in seen[1:]:
        belief = hmm.update(belief, symbol)
    return belief


@pytest.mark.slow
def test_updates_keep_the_derivative():
    def score(hmm):
        belief = updated(hmm, [0, 1, 0, 1])
        return belief.log_prob + belief["state"].values[0]

    assert lost(score, LEFT_TO_RIGHT) == [0, 0, 0]


@pytest.mark.slow
def test_a_belief_with_a_state_far_behind_loses_it_and_no_other():
    hmm = pj.HMM([0.5, 0.5, 0], np.eye(3), [[1 - 1e-3, 1e-3], [1e-3, 1 - 1e-3], [0.5, 0.5]])
    assert lost(lambda hmm: updated(hmm, [0] * 80).log_prob, hmm) == [1, 6, 0]


@pytest.mark.parametrize("verb", ["smooth", pytest.param("filter", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_scan_in_logarithms_keeps_it(verb, monkeypatch):
    cpds = [
        pj.TableCPD("state", [pj.previous("state")], FROZEN.transition),
        pj.TableCPD("seen", ["state"], [[0.7, 0.3], [0.2, 0.8]]),
        pj.NoisyOr("alarm", ["state"], probs=[0.3], leak=0),
    ]
    seen = {"seen": [0, 1, 1, 0, 1], "alarm": [0, None, None, 0, None]}
    monkeypatch.setattr(sweep, "_ways", lambda *_: [Way(Logs)])

    def posterior(cpds):
        found = getattr(pj.DBN([pj.TableCPD("state", [], [0.5, 0.5])], cpds), verb)(
            [seen, {"seen": [1, 0], "alarm": [0, 0]}]
        )
        return found["state"].values[0, 3, 0] + found["state"].values[1, 1, 0] + found.log_prob.sum()

    jax.clear_caches()
    assert not any(lost(posterior, cpds))
    jax.clear_caches()


@pytest.mark.slow
def test_a_masked_transition_and_one_outlier():
    seen = np.repeat([0.0, 5, 10, 15], 25) + np.random.default_rng(0).normal(size=100)
    seen[50], seen[10] = 7.5, 22.0

    def posterior(weights):
        moves = weights * (np.eye(4) + np.eye(4, k=1))
        emission = pj.LinearGaussian("y", intercept=[0, 5, 10, 15], std=1, discrete=["state"])
        hmm = pj.HMM(np.eye(4)[0], moves / moves.sum(1, keepdims=True), emission)
        return hmm.smooth(seen)["state"].values[50, 2] + hmm.filter(seen)["state"].values[50, 2]

    with jax.enable_x64(False):
        found = np.asarray(jax.jit(jax.grad(posterior))(np.full((4, 4), 0.5)))
    assert_allclose(found, slopes(posterior, np.full((4, 4), 0.5), 1e-7)[0], atol=1e-3)


@pytest.mark.slow
def test_and_its_second_derivatives():
    def score(x):
        moves = np.eye(2) + x[0] * np.array([[-1, 1], [0, 0]])
        return pj.HMM([x[1], 1 - x[1]], moves, FROZEN.emission).log_prob(THERE_AND_BACK)

    found = jax.jit(jax.hessian(score))(np.array([0, 0.5]))
    # The derivatives by the zero are near 1e360.
    assert not (abs(found[0]) < 1e250).any()
    assert_allclose(found[1, 1], -(((0.001 - 0.999) / 0.5) ** 2))


@pytest.mark.slow
def test_a_rate_that_alone_would_allow_a_move():
    rates = pj.ConditionalRates("x", [], [[-1, 1, 0], [0, -2, 2], [0, 0, 0]])
    ctbn = pj.CTBN([pj.TableCPD("x", [], [0.7, 0.3, 0])], [rates])

    def score(ctbn):
        found = ctbn.smooth({"x": [None, None, 1]}, times=[0, 0.4, 1])
        return found.log_prob + found["x"].values[1, 2]

    assert lost(score, ctbn) == [0, 0]


@pytest.mark.slow
def test_rates_of_zero_beside_a_move_too_rare_for_floats():
    def log_probs(zeros):
        detour, back = zeros
        rates = jax.numpy.array([[-1 - detour, 1, detour], [back, -back, 0], [0.5, 0.5, -1]])
        ctbn = pj.CTBN([pj.TableCPD("x", [], [1, 0, 0])], [pj.ConditionalRates("x", [], rates)])
        # The first sequence needs the rare move. In the second, a zero would add far more to it than it has.
        weights = np.array([[[1, 1, 1], [1, 0, 0]], [[1, 1, 1], [3, 1, 1]]])
        return ctbn.log_prob(times=[0, 100], likelihood={"x": weights})

    with jax.enable_x64(False):
        found = jax.jit(jax.jacfwd(log_probs))(np.zeros(2))
    # Staying has probability exp(-t (1 + detour)), and the detour adds detour * t² / 4 of that.
    assert_allclose([found[0, 0], found[1, 1]], [2500 - 100, 2], rtol=1e-3)


@pytest.mark.slow
def test_moment_matching():
    same = dict.fromkeys(["initial_cov", "transition_cov", "emission", "emission_cov"], 1)
    model = pj.SwitchingLDS(
        mode_initial=[1, 0],
        mode_transition=[[0.5, 0.5], [0, 1]],
        initial_mean=0,
        transition=[[[1]], [[-1]]],
        **same,
    )

    def score(model):
        found = pj.approximate.MomentMatching(model).filter([[1], [2], [0]])
        return found.log_prob + found["state"].mean[2, 0] + found["mode"].log_values[2, 0]

    assert not any(lost(score, model))


def _moving(zero):
    return pj.HMM([1, 0], jnp.array([[1 - zero, zero], [0, 1]]), [[1], [1]])


def _scores(gain):
    return {"state": jnp.array([[0, 0], [0, gain / 2], [0, gain / 2], [0, 0]])}


def _switching(zero, gain):
    same = dict.fromkeys(["initial_cov", "transition", "transition_cov", "emission_cov"], 1)
    return pj.SwitchingLDS(
        mode_initial=jnp.array([1 - zero, zero]),
        mode_transition=np.eye(2),
        initial_mean=0,
        emission=0,
        emission_offset=jnp.array([[-1], [0]]) * (2 * gain) ** 0.5,
        **same,
    ).log_prob([[0.0]])


def _in_segments(zero, gain):
    """Each segment is too unlikely for float32, in either mode."""
    first = [pj.TableCPD("f", [], jnp.array([1 - zero, zero])), pj.LinearGaussian("x", std=1)]
    later = [
        pj.TableCPD("f", [pj.previous("f")], np.eye(2)),
        pj.LinearGaussian("x", [pj.previous("x")], weights=[0.0], std=1),
        pj.LinearGaussian("y", intercept=jnp.array([-1, 0]) * (gain / 2) ** 0.5, std=1, discrete=["f"]),
    ]
    return pj.DBN(first, later).log_prob({"x": [15.0, None, 15, 1], "y": [0.0] * 4})


STEEP = {
    "log_prob": lambda zero, gain: _moving(zero).log_prob(log_likelihood=_scores(gain)),
    "smooth": lambda zero, gain: _moving(zero).smooth(log_likelihood=_scores(gain))["state"].values[1, 1],
    "switching": _switching,
    "segments": _in_segments,
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", STEEP)
@pytest.mark.parametrize("x64, gains", [(False, [30.0, 50, 75, 88]), (True, [300.0, 500, 708])])
def test_a_derivative_is_true_while_it_fits_the_dtype_and_then_is_finite(name, mode, x64, gains):
    with jax.enable_x64(x64):
        slope = jax.jit(mode(STEEP[name]))
        assert_allclose([slope(0.0, float(gain)) for gain in gains], np.exp(gains), rtol=1e-3)
        assert 1e30 < slope(0.0, 1000.0) < np.inf


@pytest.mark.slow
def test_a_mask_removes_a_derivative_that_is_far_past_the_dtype():
    def score(weights):
        moves = weights * np.eye(2)
        hmm = pj.HMM([1, 0], moves / moves.sum(1, keepdims=True), [[0.3, 0.7], [0.7, 0.3]])
        return hmm.log_prob(np.zeros((300, 400), int)).mean()

    with jax.enable_x64(False):
        assert_allclose(jax.jit(jax.grad(score))(np.full((2, 2), 0.5)), 0, atol=1e-2)
