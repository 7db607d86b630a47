"""An autoregressive HMM on traced arrays, whose gaps cannot be seen when it is compiled."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.models.temporal.test_segments import autoregressive, series

slow = pytest.mark.slow
Y = np.stack([series(30, [0, 11, 12, 29]), series(30, [], 1), series(30, [20], 2)])
Z = np.stack([series(30, [11, 15], 3)] * 3)


def unrolled(y, z, weight=0.9):
    """The network of one sequence, and its evidence."""
    given = {(name, t): v for name, own in (("y", y), ("z", z)) for t, v in enumerate(own) if v == v}
    return autoregressive(weight=weight).unroll(len(y)), given


def log_prob(y, z, weight=0.9):
    network, given = unrolled(y, z, weight)
    return network.log_prob(given)


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=slow)])
def test_the_likelihood(x64):
    with jax.enable_x64(x64):
        found = jax.jit(autoregressive().log_prob)({"y": Y, "z": Z})
    assert found.dtype == (np.float64 if x64 else np.float32)
    assert_allclose(found, list(map(log_prob, Y, Z)), rtol=1e-12 if x64 else 1e-5)


@slow
def test_mapped_derivatives_by_parameters_and_by_the_data():
    def total(weight, y, z):
        return autoregressive(weight=weight).log_prob({"y": y, "z": z})

    with jax.enable_x64():
        by_weight, by_y = jax.jit(jax.vmap(jax.grad(total, (0, 1)), (None, 0, 0)))(0.9, Y, Z)
    step = 1e-4 * (np.arange(30) == 13)
    for y, z, one, other in zip(Y, Z, by_weight, by_y):
        assert one == pytest.approx((log_prob(y, z, 0.9001) - log_prob(y, z, 0.8999)) / 2e-4, rel=1e-5)
        assert other[13] == pytest.approx((log_prob(y + step, z) - log_prob(y - step, z)) / 2e-4, rel=1e-5)
        assert not np.asarray(other)[y != y].any()


@slow
def test_a_second_derivative():
    def total(weight, y):
        return autoregressive(weight=weight).log_prob({"y": y})

    near = [log_prob(Y[2], [], weight) for weight in (0.899, 0.9, 0.901)]
    assert jax.jit(jax.hessian(total))(0.9, Y[2]) == pytest.approx(np.diff(near, 2)[0] / 1e-6, rel=1e-4)


@slow
def test_posteriors_and_paths():
    model, lengths = autoregressive(), np.array([25, 30, 30])

    def answers(y, z, lengths):
        found = [verb({"y": y, "z": z}, lengths=lengths) for verb in (model.filter, model.smooth)]
        path = model.most_probable({"y": y, "z": z}, lengths=lengths)
        tables = [
            [own["s"].values, own["s"].log_values, own[[pj.previous("s"), "s"]].values] for own in found
        ]
        moments = [found[0]["y"].mean, found[1]["y"].var, found[1]["z"].mean]
        return jax.tree.leaves([tables, found[1].log_prob, path.cases.codes, moments]), found[1]["z"].cdf(0)

    (found, below), (expected, truly_below) = jax.jit(answers)(Y, Z, lengths), answers(Y, Z, lengths)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    # A mixture has as many components as the gaps give it, so a trace has no room for it.
    assert np.isnan(below[::2]).all()
    assert_allclose(below[1], truly_below[1], atol=1e-5)


@slow
def test_forecasts_and_draws():
    model, y = autoregressive(), Y[:2]
    ahead, drawn = jax.jit(lambda y: (model.forecast({"y": y}, 2), model.sample(4000, {"y": y}, seed=0)))(y)
    for row in range(2):
        network, given = unrolled(np.append(y[row], [np.nan] * 2), [])
        for name, field in ("y", "mean"), ("z", "var"), ("s", "values"):
            expected = getattr(network.query((name, 31), given), field)
            assert_allclose(getattr(ahead[name], field)[row, 1], expected, rtol=1e-4)
        gap, mode = network.query(("y", 11), given), network.query(("s", 11), given)
        assert_allclose(np.mean(drawn.values[row, :, 11, 0]), gap.mean, atol=0.06)
        assert_allclose(np.var(drawn.values[row, :, 11, 0]), gap.var, rtol=0.1, atol=1e-9)
        assert_allclose(np.mean(drawn.codes[row, :, 11, 0]), mode[1], atol=0.03)


@slow
def test_what_an_ordinary_call_refuses_is_nan():
    model, y = autoregressive(), np.stack([series(30, slice(2, 28)), Y[1]])
    with pytest.raises(pj.TooLarge):
        model.log_prob({"y": y})
    assert_allclose(jax.jit(model.log_prob)({"y": y}), [np.nan, model.log_prob({"y": y[1]})], rtol=1e-5)
    labels = np.where(np.arange(30) == 3, 7, -1)
    assert np.isnan(jax.jit(model.log_prob)({"y": Y[0], "s": labels}))
    total = jax.jit(lambda weight, y: autoregressive(weight=weight).log_prob({"y": y}))
    assert np.isnan(total(np.nan, Y)).all()


@slow
def test_an_update_with_a_gap_has_no_derivative_either():
    def total(weight, y):
        model = autoregressive(weight=weight)
        return model.update(model.update(None, {"y": 1.0}), {"y": y}).log_prob

    assert np.isnan(jax.jit(jax.value_and_grad(total))(0.9, np.nan)).all()


@slow
def test_an_export_has_no_host():
    model = autoregressive()
    found = jax.export.export(jax.jit(lambda y: model.log_prob({"y": y})))(Y).call(Y)
    assert_allclose(found, [np.nan, model.log_prob({"y": Y[1]}), np.nan], rtol=1e-5)


@slow
@pytest.mark.parametrize("encoded", [False, True])
def test_the_future_of_traced_observations(encoded):
    model, seen = autoregressive(), {"y": Y[1]}
    found = jax.jit(lambda seen: model.forecast(seen, 2))(model.encode(seen) if encoded else seen)
    network, given = unrolled(np.append(Y[1], [np.nan] * 2), [])
    assert_allclose(found["y"].mean[1], network.query(("y", 31), given).mean, rtol=1e-4)
    assert_allclose(found["s"].values[1], network.query(("s", 31), given).values, rtol=1e-4)
    drawn = jax.jit(lambda y: model.sample(2, {"y": y}, steps=2, seed=0).values)(Y[1, :3])
    assert np.isfinite(drawn).all()
