"""DBNs with hidden continuous variables, against their own unrolled networks."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax import LinearGaussian, TableCPD, previous

STEPS = 4


@pytest.fixture(autouse=True)
def _without_compiling():
    with pj.options(executor="numpy"):
        yield


def linear(pull=0.8, **schedule):
    push = {"intercept": [0.0, 3], "discrete": ["season"]} if schedule else {}
    return pj.DBN(
        [LinearGaussian("x", intercept=1, std=2), LinearGaussian("v", ["x"], weights=[0.3], std=1)],
        [
            LinearGaussian("y", ["x", "v"], weights=[2, -1], intercept=0.5, var=0.3),
            LinearGaussian("x", [previous("x"), "v"], weights=[pull, 1], std=0.5, **push),
            LinearGaussian("v", [previous("v"), previous("y")], weights=[0.9, -0.2], std=0.4),
        ],
        **schedule,
    )


def switching():
    noise = {"std": [[0.5, 2], [1, 0.3]], "discrete": [previous("fault"), "fault"]}
    return pj.DBN(
        [TableCPD("fault", [], [0.7, 0.3]), LinearGaussian("x", std=2)],
        [
            TableCPD("fault", [previous("fault")], [[0.8, 0.2], [0.4, 0.6]]),
            pj.NoisyOr("alarm", ["fault"], probs=[0.8], leak=0.1),
            LinearGaussian("x", [previous("x")], weights=[0.9], **noise),
            LinearGaussian("y", ["x"], weights=[[1], [-1]], var=0.5, discrete=["fault"]),
        ],
    )


CASES = {
    "linear": (linear, {"y": [1.0, None, 2, -1], "x": [None, 0.5, None, None]}),
    "scheduled": (lambda: linear(schedule={"season": [0, 1, 1]}, cyclic=True), {"y": [1.0, 4, None, 9]}),
    "switching": (switching, {"y": [1.0, None, 2, -1], "alarm": [0, 1, None, 1]}),
    "seen at first": (switching, {"x": [1.0, 2, None, 0.5], "y": [1.0, None, 2, -1], "alarm": [0, 1, 1, 0]}),
}


def flat(columns, upto=STEPS):
    return {(n, t): x for n, column in columns.items() for t, x in enumerate(column[:upto]) if x is not None}


def agree(found, at, network, t, given):
    expected = network.marginals(given, variables=[(name, t) for name in found])
    for name, ours in found.items():
        for field in ["values"] if isinstance(ours, pj.Factor) else ["mean", "var"]:
            assert_allclose(getattr(ours, field)[at], getattr(expected[name, t], field), atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_every_verb_agrees_with_the_unrolled_network(name):
    dbn, columns, belief = CASES[name][0](), CASES[name][1], None
    network, filtered, smoothed = dbn.unroll(STEPS), dbn.filter(columns), dbn.smooth(columns)
    for t in range(STEPS):
        belief = dbn.update(belief, {name: column[t] for name, column in columns.items()})
        agree(smoothed, t, network, t, flat(columns))
        agree(filtered, t, network, t, flat(columns, t + 1))
        agree(belief, ..., network, t, flat(columns, t + 1))
        if t == 1:
            for past in belief, {name: column[:2] for name, column in columns.items()}:
                agree(dbn.forecast(past, 2), 1, network, 3, flat(columns, 2))
    assert_allclose(
        [smoothed.log_prob, belief.log_prob, dbn.log_prob(columns)], network.log_prob(flat(columns))
    )
    path, best = dbn.most_probable(columns), network.most_probable(flat(columns))
    assert best.assignment == pytest.approx({(n, t): path.assignment[n][t] for n, t in best.assignment})
    assert path.log_prob == pytest.approx(best.log_prob)
    draws = dbn.sample(2000, columns, seed=0)
    expected = smoothed[list(draws.continuous)]
    assert (abs(draws.values.mean(0) - expected.mean) <= 5 * expected.std / 2000**0.5 + 1e-9).all()


def test_a_ragged_batch_with_other_columns_in_each_sequence():
    dbn, each = switching(), [{"y": [1.0, 2, 3]}, {"fault": [1, 1], "y": [0.5, None]}]
    assert_allclose(dbn.log_prob(each), [dbn.log_prob(one) for one in each])


def test_moment_matching_takes_a_dbn():
    dbn, values = switching(), np.sin(np.arange(40))
    with pytest.raises(pj.TooLarge, match="MomentMatching"):
        dbn.filter({"y": values})
    found, exact = pj.approximate.MomentMatching(dbn).filter({"y": values}), dbn.filter({"y": values[:2]})
    assert_allclose(found["x"].var[:2], exact["x"].var)
    assert_allclose(found[["alarm", "fault"]].values[:2], exact[["alarm", "fault"]].values)
    with pytest.raises(pj.ModelError, match="takes a SwitchingLDS"):
        pj.approximate.MomentMatching(linear())


@pytest.mark.slow
def test_the_derivative_by_a_weight():
    columns = CASES["linear"][1]
    slope = jax.jit(jax.grad(lambda pull: linear(pull).log_prob(columns)))(0.8)
    change = linear(0.8 + 1e-6).log_prob(columns) - linear(0.8 - 1e-6).log_prob(columns)
    assert float(slope) == pytest.approx(change / 2e-6, 1e-3)


def test_a_threshold_on_a_hidden_variable_is_refused():
    dbn = pj.DBN(
        [LinearGaussian("x", std=1)],
        [
            LinearGaussian("x", [previous("x")], weights=[1], std=1),
            pj.ThresholdCPD("high", "x", threshold=0, below=0.1, above=0.9),
        ],
    )
    with pytest.raises(pj.EvidenceError, match="CPD of high is not linear Gaussian"):
        dbn.filter({"high": [1, 0]})


@pytest.mark.slow
def test_a_raw_traced_array_may_have_gaps_in_a_parent():
    def walk(pull):
        return pj.DBN(
            [LinearGaussian("x", std=1)], [LinearGaussian("x", [previous("x")], weights=[pull], std=1)]
        )

    def whole(pull, values):
        return walk(pull).log_prob({"x": values})

    def online(pull, values):
        model = walk(pull)
        first = model.update(None, {"x": 1.0})
        return jax.lax.scan(lambda belief, x: (model.update(belief, {"x": x}), None), first, values[1:])[
            0
        ].log_prob

    def closed_form(pull, _):
        # Two steps on, the mean is pull^2 and the variance 1 + pull^2.
        density = jax.scipy.stats.norm.logpdf
        return density(1.0) + density(2.0, pull**2, (1 + pull**2) ** 0.5)

    values = np.array([1.0, np.nan, 2])
    expected = jax.value_and_grad(closed_form)(0.5, values)
    assert_allclose(jax.jit(jax.value_and_grad(whole))(0.5, values), expected, rtol=1e-5)
    assert_allclose(jax.jit(lambda values: online(0.5, values))(values), expected[0], rtol=1e-5)
