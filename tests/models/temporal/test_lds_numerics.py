"""An LDS at the edges of precision and length, and under JAX."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.contraction.kalman import covariances
from pgmjax.models.temporal import kalman
from tests.models.temporal.dense_gaussian import posterior, random_parameters, with_gaps


def local_level(level, noise, first=1e7):
    return pj.LDS(
        initial_mean=0, initial_cov=first, transition=1, transition_cov=level, emission=1, emission_cov=noise
    )


def test_the_nile(shared_data):
    flow = pd.read_csv(shared_data / "sequences/nile/nile.csv")[["volume"]]
    assert local_level(1469.1, 15099).log_prob(flow) == pytest.approx(-641.5855785, abs=1e-7)


@pytest.mark.parametrize(("how", "tolerance"), [("float64", 1e-9), ("float32", 1e-3), ("jit", 1e-3)])
def test_the_pitfall_of_a_wide_prior(how, tolerance):
    lds = pj.LDS(
        initial_mean=[0, 0],
        initial_cov=1e6 * np.eye(2),
        transition=[[1, 1], [0, 1]],
        transition_cov=1e-4 * np.eye(2),
        emission=[[1, 0]],
        emission_cov=0.01,
    )
    values = np.array([[1.1], [1.9], [3.2], [3.9], [5.1]])
    with pj.options(dtype="float32" if how == "float32" else None, executor="numpy"):
        found = (jax.jit(pj.LDS.smooth) if how == "jit" else pj.LDS.smooth)(lds, values)
    state = found["state"]
    assert state.cov.dtype == (np.float64 if how == "float64" else np.float32)
    assert_allclose(found.log_prob, -17.05912035282021, tolerance)
    assert_allclose(state.mean[-1], [5.040473281472248, 1.0004936134316411], tolerance)
    assert_allclose(state.mean[0], [1.0404732771499723, 0.9995063886599582], tolerance)
    last = [[0.006058951783668045, 0.0020570202817689733], [0.0020570202817689733, 0.0012180779312733572]]
    assert_allclose(state.cov[-1], last, tolerance)
    assert (np.linalg.eigvalsh(state.cov) > 0).all()


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_units_do_not_matter(scale):
    parameters, values = random_parameters(0), with_gaps(0, (5, 2))
    powers = {"cov": 2, "mean": 1, "offset": 1}
    scaled = {name: p * scale ** powers.get(name.split("_")[-1], 0) for name, p in parameters.items()}
    found, expected = pj.LDS(**scaled).smooth(values * scale)["state"], posterior(parameters, values)
    assert_allclose(found.mean / scale, expected.mean[:, :3])
    assert_allclose(found.cov / scale**2, expected.cov[:, :3, :3])


def test_an_all_but_flat_prior_keeps_the_digits():
    state = local_level(1, 1, first=1e60).smooth([None, [1], [4]])["state"]
    assert_allclose([state.mean[:, 0], state.var[:, 0]], [[2, 2, 3], [5 / 3, 2 / 3, 2 / 3]])


def test_skipping_settled_steps_changes_only_rounding(monkeypatch, executor):
    parameters, values = random_parameters(0), with_gaps(0, (600, 2), 0)
    values[200:350, 0] = values[450] = np.nan
    parameters["emission"] = parameters["emission"] * np.repeat([1, -2], [100, 500])[:, None, None]
    lds, verdicts, settled = pj.LDS(**parameters), [], covariances._is_steady
    quick = lds.smooth(values)
    with pj.options(executor="numpy"):
        monkeypatch.setattr(covariances, "_is_steady", lambda *roots: verdicts.append(settled(*roots)))
        slow = lds.smooth(values)
    assert np.mean(verdicts) > 0.5
    assert_allclose(quick["state"].mean, slow["state"].mean, atol=1e-12)
    assert_allclose(quick["state"].cov, slow["state"].cov, atol=1e-13)
    assert quick.log_prob == pytest.approx(slow.log_prob, rel=1e-14)


def test_a_growing_direction_that_holds_nothing_does_not_overflow():
    still = np.diag([1, 0])
    lds = pj.LDS(
        initial_mean=[0, 0],
        initial_cov=still,
        transition=np.diag([1, 1e9]),
        transition_cov=still,
        emission=[[1, 0]],
        emission_cov=1,
    )
    values = with_gaps(0, (301, 1), 0)
    with pj.options(executor="numpy"):
        found, expected = lds.smooth(values)["state"].mean, local_level(1, 1, 1).smooth(values)["state"].mean
    assert_allclose(found, expected * [1, 0])


def test_the_likelihood_is_the_same_in_blocks(monkeypatch):
    lds, values = pj.LDS(**random_parameters(0)), [with_gaps(n, (n, 2)) for n in (11, 2, 7)]
    monkeypatch.setattr(kalman, "_BLOCK", 1000)
    assert_allclose(lds.log_prob(values), lds.filter(values).log_prob)


def test_a_million_steps():
    rng, steps = np.random.default_rng(0), 10**6
    levels = rng.normal(size=steps).cumsum()
    found = local_level(1, 1).smooth((levels + rng.normal(size=steps))[:, None])
    # In the steady state the smoothed variance is 1/√5, and the innovation's is the golden ratio squared.
    assert_allclose(found["state"].var[100:-100], 5**-0.5, 1e-13)
    assert np.mean((found["state"].mean[:, 0] - levels) ** 2) == pytest.approx(5**-0.5, rel=0.01)
    entropy = np.log(2 * np.pi * np.e * (1.5 + 1.25**0.5)) / 2
    assert found.log_prob / steps == pytest.approx(-entropy, abs=0.003)


def test_the_program_does_not_grow_with_the_length():
    lds = pj.LDS(**random_parameters(0))
    shapes = [jax.ShapeDtypeStruct((steps, 2), np.float32) for steps in (100, 100_000)]
    short, long = (len(jax.jit(pj.LDS.smooth).lower(lds, shape).as_text()) for shape in shapes)
    assert long < 1.1 * short


@pytest.mark.slow
def test_derivatives_are_right_at_singular_covariances():
    parameters = random_parameters(1, inputs=1, rank=1)
    values, inputs = [with_gaps(0, (4, 2)), with_gaps(1, (2, 2))], with_gaps(2, (4, 1), 0)

    def score(log_prob, mean, cov):
        return log_prob + (mean**2).sum() + (cov**2).sum()

    def ours(lds):
        found = lds.smooth(values, inputs=inputs)
        joint = found[["state", "observation"]]
        return sum(
            score(found.log_prob[i], joint.mean[i, :n], joint.cov[i, :n]) for i, n in enumerate((4, 2))
        )

    def dense(name, change):
        moved = parameters | {name: parameters[name] + change}
        return sum(score(*posterior(moved, one, inputs)[:3]) for one in values)

    with jax.enable_x64():
        gradient = jax.jit(jax.grad(ours))(pj.LDS(**parameters))
    for name, slope in gradient.parameters.items():
        way = with_gaps(3, slope.shape, 0)
        way = 1e-6 * (way + way.T if name.endswith("cov") else way)
        assert (np.asarray(slope) * way).sum() == pytest.approx(
            (dense(name, way) - dense(name, -way)) / 2, 1e-5
        )


@pytest.mark.slow
def test_second_derivatives_at_a_variance_of_zero():
    values = with_gaps(0, (5, 1), 0)

    def dense(level):
        return posterior(local_level(0, 1, 2).parameters | {"transition_cov": np.array([[level]])}, values)[0]

    with jax.enable_x64():
        found = jax.jit(jax.hessian(lambda level: local_level(level, 1, 2).log_prob(values)))(0.0)
    assert float(found) == pytest.approx((dense(1e-4) - 2 * dense(0) + dense(-1e-4)) / 1e-8, 1e-4)


def test_vmap_and_a_scan_of_updates_with_nan_for_an_invalid_model():
    values = with_gaps(0, (6, 1))

    def online(level, values):
        lds = local_level(level, 1)
        first = lds.update(None, values[0])
        return jax.lax.scan(lambda belief, y: (lds.update(belief, y), None), first, values[1:])[0].log_prob

    found = jax.jit(jax.vmap(online, (0, None)))(np.array([0.5, 2, -1]), values)
    assert_allclose(found[:2], [local_level(level, 1).log_prob(values) for level in (0.5, 2)], 1e-5)
    assert np.isnan(found[2])


@pytest.mark.slow
def test_traced_sequences_share_their_covariances_only_if_their_gaps_agree():
    lds, alike = pj.LDS(**random_parameters(0)), with_gaps(0, (3, 6, 2), 0) + 0 * with_gaps(1, (1, 6, 2))

    def score(lds, values, mapped):
        return (jax.vmap(lds.log_prob) if mapped else lds.log_prob)(values) @ np.arange(1.0, 4)

    def moved(step):
        return pj.LDS(**lds.parameters | {"transition": lds.transition * (1 + step)})

    for mapped in False, True:
        compiled = jax.jit(jax.value_and_grad(partial(score, mapped=mapped)))
        for values in alike, with_gaps(2, (3, 6, 2)):
            value, slopes = compiled(lds, values)
            assert_allclose(value, score(lds, values, False), 1e-5)
            expected = (score(moved(1e-6), values, False) - score(moved(-1e-6), values, False)) / 2e-6
            assert_allclose((slopes.transition * lds.transition).sum(), expected, 1e-4)


@pytest.mark.slow
def test_derivatives_of_smoothing_sequences_that_only_end_apart():
    parameters, values = random_parameters(0), [with_gaps(n, (n, 2), 0) for n in (5, 2, 3)]

    def score(step):
        found = pj.LDS(**{name: p * (1 + step) for name, p in parameters.items()}).smooth(values)
        state = found["state"]
        return sum(found.log_prob[i] + state.mean[i, 1].sum() + state.cov[i, 1].sum() for i in range(3))

    with jax.enable_x64():
        slope = float(jax.jit(jax.grad(score))(0.0))
    assert_allclose(slope, (score(1e-6) - score(-1e-6)) / 2e-6, 1e-6)
