"""Values and gradients in JAX's default float32, against the same inputs in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj

STEPS = 30
# The prior's variance, that of the moves, an offset of all observations, and one of a single step.
SCALES = [(1, 1e-2, 0, 0), (1e8, 1e-2, 0, 0), (1e8, 1e-8, 0, 0), (1e8, 1e-2, 1e3, 0), (1e4, 1e-2, 0, 1e4)]


def track(offset, outlier):
    seen = np.arange(STEPS) * 0.5 + np.random.default_rng(0).normal(size=STEPS) + offset
    seen[7], seen[11] = seen[7] + outlier, np.nan
    return seen


def check(answers, cases, tolerance=1e-2):
    """Each answer, and its gradient by some numbers whose natural scale is 1."""
    both = jax.jit(lambda *arguments: (answers(*arguments), jax.jacrev(answers)(*arguments)))
    for case in cases:
        case = [np.asarray(each, np.float32) for each in case]
        values, slopes = map(np.asarray, both(*case))
        with jax.enable_x64():
            expected, expected_slopes = map(np.asarray, both(*[each.astype(float) for each in case]))
        assert values.dtype == np.float32
        assert_allclose(values, expected, rtol=tolerance, atol=1e-6)
        for mine, theirs in zip(slopes, expected_slopes):
            assert_allclose(mine, theirs, rtol=tolerance, atol=tolerance / 10 * abs(theirs).max() + 1e-6)


def motion(x, prior, moves):
    """A position and a speed. x moves the logarithms of three variances, the transition and the emission."""
    return {
        "initial_mean": np.zeros(2),
        "initial_cov": prior * jnp.exp(x[0]) * np.eye(2),
        "transition": np.array([[1, 1], [0, 1]]) + x[3:7].reshape(2, 2) / STEPS,
        "transition_cov": moves * jnp.exp(x[1]) * np.eye(2),
        "emission": np.array([[1, 0]]) + x[None, 7:9],
        "emission_cov": jnp.exp(x[2]),
    }


def cases(steps=STEPS):
    return [(np.zeros(9), prior, moves, track(*shifts)[:steps]) for prior, moves, *shifts in SCALES]


@pytest.mark.slow
def test_a_smoothed_gradient_under_a_vague_prior():
    seen = (np.arange(50) * 0.5 + np.random.default_rng(0).normal(size=50))[:, None]

    def speed(noise):
        moves = {"transition": [[1, 1], [0, 1]], "transition_cov": 1e-4 * np.eye(2), "emission": [[1, 0]]}
        lds = pj.LDS(initial_mean=[0, 0], initial_cov=1e7 * np.eye(2), emission_cov=noise, **moves)
        return lds.smooth(seen)["state"].mean[0, 1]

    assert_allclose(jax.jit(jax.grad(speed))(1.0), (speed(1.001) - speed(0.999)) / 0.002, rtol=2e-3)


@pytest.mark.slow
def test_an_lds():
    def answers(x, prior, moves, seen):
        lds = pj.LDS(**motion(x, prior, moves))
        filtered, smoothed = lds.filter(seen[:, None])["state"], lds.smooth(seen[:, None])["state"]
        states = filtered.mean[4, 1], filtered.cov[4, 1, 1], smoothed.mean[0, 1], smoothed.cov[0, 1, 1]
        return jnp.stack([lds.log_prob(seen[:, None]), *states])

    check(answers, cases())


@pytest.mark.slow
def test_a_gaussian_dbn():
    def answers(x, prior, moves, seen):
        first, noise = jnp.sqrt(prior * jnp.exp(x[0])), jnp.sqrt(moves * jnp.exp(x[1]))
        before = [pj.previous("place"), pj.previous("speed")]
        step = [
            pj.LinearGaussian("place", before, weights=1 + x[3:5] / STEPS, std=noise),
            pj.LinearGaussian("speed", before[1:], weights=1 + x[5:6] / STEPS, std=noise),
            pj.LinearGaussian("y", ["place"], weights=1 + x[6:7], std=jnp.exp(x[2])),
        ]
        found = pj.DBN([pj.LinearGaussian(name, std=first) for name in ("place", "speed")], step).smooth(
            {"y": seen}
        )
        return jnp.stack([found.log_prob, found["speed"].mean[0, 0], found["speed"].cov[0, 0, 0]])

    check(
        lambda x, prior, moves, i: answers(x, prior, moves, track(0, 0)), [(*c[:3], 0) for c in cases()[:3]]
    )


@pytest.mark.slow
def test_a_switching_lds():
    def answers(x, prior, moves, seen):
        linear = motion(x, prior, moves) | {"emission_cov": jnp.exp(x[2]) * np.array([[[1]], [[25]]])}
        model = pj.SwitchingLDS(mode_initial=[0.5, 0.5], mode_transition=[[0.9, 0.1], [0.3, 0.7]], **linear)
        found = model.smooth(seen[:, None])
        return jnp.stack([found.log_prob, found["mode"].values[2, 0], found["state"].mean[0, 1]])

    check(answers, cases(5))


@pytest.mark.slow
def test_an_hmm_with_gaussian_emissions():
    def answers(x, offset, seen):
        mean, cov = offset + np.array([[0, 0], [2, 1]]) + x[:4].reshape(2, 2), np.array([[1, 0.5], [0.5, 1]])
        emission = pj.Gaussian(["a", "b"], mean, cov=jnp.exp(x[4:6])[:, None, None] * cov[None])
        hmm = pj.HMM([0.5, 0.5], jax.nn.softmax(x[6:].reshape(2, 2) + np.eye(2)), emission)
        return jnp.stack([hmm.log_prob(seen), hmm.smooth(seen)["state"].values[8, 0]])

    seen, outlier = np.random.default_rng(0).normal(1, 1, (2000, 2)), np.arange(2000)[:, None] == 7
    shifts = (0, 0), (1e6, 0), (0, 1e4)
    check(answers, [(np.zeros(10), offset, seen + offset + far * outlier) for offset, far in shifts], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["second", "moment matching"])
def test_other_derivatives_under_a_wide_prior(way):
    def log_prob(damping, merging=False):
        numbers = {
            "initial_mean": np.zeros(2),
            "initial_cov": 1e8 * np.eye(2),
            "transition": np.array([[1, 1], [0, 0]]) + damping * np.diag([0, 1]),
            "transition_cov": 0.1 * np.eye(2),
            "emission": [[1, 0.3]],
            "emission_cov": 0.5,
        }
        model = pj.LDS(**numbers)
        if merging:
            alike = pj.SwitchingLDS(mode_initial=[0.5, 0.5], mode_transition=np.full((2, 2), 0.5), **numbers)
            model = pj.approximate.MomentMatching(alike)
        return model.log_prob([[1], [2.5], [2.9], [4.2], [5]])

    below, at, above = map(log_prob, [0.899, 0.9, 0.901])
    if way == "second":
        assert_allclose(jax.jit(jax.hessian(log_prob))(0.9), (above - 2 * at + below) / 1e-6, rtol=1e-3)
    else:
        slope = jax.jit(jax.grad(lambda damping: log_prob(damping, True)))(0.9)
        assert_allclose(slope, (above - below) / 2e-3, rtol=1e-3)
