"""Continuous-time networks, against SciPy's matrix exponential and their own unrolled networks."""

from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import poisson

import pgmjax as pj
from pgmjax import CTBN, ConditionalRates, TableCPD

X = ConditionalRates("X", [], [[-2, 2], [1, -1]])
Y = ConditionalRates("Y", ["X"], [[[-1, 1], [3, -3]], [[-4, 4], [2, -2]]])
ONE = CTBN([TableCPD("X", [], [1, 0])], [X])
TWO = CTBN([TableCPD("X", [], [0.3, 0.7]), TableCPD("Y", ["X"], [[0.5, 0.5], [0.9, 0.1]])], [Y, X])
TIMES, SEEN = [1.0, 1.2, 1.25, 9], {"a": ["on", None, "off", None], "b": [None, 2, None, 0]}


@pytest.fixture(autouse=True)
def _without_compiling():
    with pj.options(executor="numpy"):
        yield


def cyclic(seed=0):
    rng = np.random.default_rng(seed)

    def rates(*shape):
        jumps = rng.exponential(size=shape) * (1 - np.eye(shape[-1]))
        return jumps - np.eye(shape[-1]) * jumps.sum(-1, keepdims=True)

    return CTBN(
        [TableCPD("a", [], [0.4, 0.6]), TableCPD("b", ["a"], [[0.2, 0.3, 0.5], [0.6, 0.4, 0]])],
        [ConditionalRates("a", ["b"], rates(3, 2, 2)), ConditionalRates("b", ["a"], rates(2, 3, 3))],
        states={"a": ["off", "on"]},
    )


def flat(upto=4):
    return {(n, t): x for n, column in SEEN.items() for t, x in enumerate(column[:upto]) if x is not None}


def test_the_examples():
    assert ONE.forecast({"X": [0]}, times=[0, 0.5])["X"][1] == pytest.approx([0.517913], abs=1e-6)
    assert ONE.trajectory_log_prob({"X": [0, 1, 1]}, times=[0, 0.3, 1]) == pytest.approx(np.log(2) - 1.3)
    assert TWO.rate_matrix().tolist() == [[-3, 1, 2, 0], [3, -5, 0, 2], [1, 0, -5, 4], [0, 1, 2, -3]]
    assert_allclose(TWO.stationary_distribution().values.ravel() * 24, [5, 3, 6, 10])


def test_the_likelihood_is_a_sum_over_joint_states():
    model, joint = cyclic(), list(product(["off", "on"], range(3)))
    a, b = (each.rates for each in model.rates)
    rates = np.einsum("jik,jl->ijkl", a, np.eye(3)) + np.einsum("ijl,ik->ijkl", b, np.eye(2))
    assert_allclose(model.rate_matrix(), rates := rates.reshape(6, 6))
    belief = model.initial.query(["a", "b"]).values.ravel()
    for duration, *seen in zip(np.diff(TIMES, prepend=TIMES[0]), *SEEN.values()):
        agrees = [all(x in (None, own) for x, own in zip(seen, state)) for state in joint]
        belief = belief @ expm(rates * duration) * agrees
    assert model.log_prob(SEEN, times=TIMES) == pytest.approx(np.log(belief.sum()), 1e-12)
    assert model.log_prob(pd.DataFrame(SEEN, pd.Index(TIMES, name="time"))) == model.log_prob(
        SEEN, times=TIMES
    )
    assert set(model.graph.edges) == {("a", "b"), ("b", "a")}


def test_every_verb_agrees_with_the_unrolled_network():
    model, belief = cyclic(), None
    network, filtered = model.unroll(4, times=TIMES), model.filter(SEEN, times=TIMES)
    smoothed, draws = model.smooth(SEEN, times=TIMES), model.sample(4000, SEEN, times=TIMES, seed=0)

    def agree(found, t, upto):
        assert_allclose(found, network.query([("b", t), ("a", t)], flat(upto)).values, atol=1e-12)

    for t, time in enumerate(TIMES):
        belief = model.update(belief, {name: column[t] for name, column in SEEN.items()}, times=time)
        agree(smoothed[["b", "a"]].values[t], t, 4)
        agree(filtered[["b", "a"]].values[t], t, t + 1)
        agree(belief[["b", "a"]].values, t, t + 1)
        assert_allclose(np.eye(3)[draws.codes[:, t, 1]].mean(0), smoothed["b"].values[t], atol=0.03)
        if t == 1:
            agree(model.forecast(belief, times=TIMES[2:])[["b", "a"]].values[0], 2, 2)
            agree(
                model.forecast({n: c[:2] for n, c in SEEN.items()}, times=TIMES)[["b", "a"]].values[0], 2, 2
            )
    assert_allclose([smoothed.log_prob, filtered.log_prob, belief.log_prob], network.log_prob(flat()))
    path, best = model.most_probable(SEEN, times=TIMES), network.most_probable(flat())
    assert best.assignment == {(n, t): path.assignment[n][t] for n, t in best.assignment}
    assert path.log_prob == pytest.approx(best.log_prob)


@pytest.mark.parametrize("times", [TIMES, [[0, 5], TIMES]])
def test_a_ragged_batch_is_its_sequences(times):
    model, each = cyclic(), [{"b": [1, 2]}, SEEN]
    own = times if len(times) == 2 else [times[:2], times]
    for verb in model.smooth, model.most_probable:
        assert_allclose(
            verb(each, times=times).log_prob, [verb(y, times=t).log_prob for y, t in zip(each, own)]
        )
    assert_allclose(
        model.smooth(each, times=times)["a"].values[0, :2], model.smooth(each[0], times=own[0])["a"].values
    )


def test_zeros_are_exact_and_rare_moves_keep_their_digits():
    births = np.diag(np.r_[-np.ones(59), 0]) + np.eye(60, k=1)
    model = CTBN([TableCPD("n", [], np.eye(60)[0])], [ConditionalRates("n", [], births)])
    for count, duration in (50, 0.01), (58, 1e-7), (0, 5000), (3, 1e6), (20, 30):
        found = model.log_prob({"n": [0, count]}, times=[0, duration])
        assert found == pytest.approx(poisson.logpmf(count, duration), 1e-10)
    assert model.log_prob({"n": [0, 5, 4]}, times=[0, 1, 2]) == -np.inf
    with pytest.raises(pj.ImpossibleEvidence):
        model.filter({"n": [0, 1]}, times=[3, 3])
    assert_allclose(TWO.forecast(times=[0, 1e15])[["X", "Y"]].values[1].ravel() * 24, [5, 3, 6, 10])


def test_trajectories_follow_the_rates():
    model = cyclic()
    drawn = model.sample_trajectories(3000, 2.0, seed=0)
    ends = drawn.cases.codes[np.arange(3000), drawn.lengths - 1]
    expected = model.forecast(times=[0, 2])[["a", "b"]].values[1].ravel()
    assert_allclose(np.bincount(ends @ [3, 1]) / 3000, expected, atol=0.03)
    densities = model.trajectory_log_prob(drawn)
    assert densities[:3] == pytest.approx(model.trajectory_log_prob([drawn.to_pandas(at) for at in range(3)]))
    rates, frame, codes = (
        model.rate_matrix(),
        drawn.to_pandas(1),
        drawn.cases.codes[1, : drawn.lengths[1]] @ [3, 1],
    )
    density = np.log(rates[codes[:-2], codes[1:-1]]).sum() + np.diag(rates)[codes[:-1]] @ np.diff(frame.index)
    assert model.trajectory_log_prob(frame, given_start=True) == pytest.approx(density)
    assert densities[1] == pytest.approx(density + model.initial.log_prob(frame.iloc[0].to_dict()))
    assert TWO.trajectory_log_prob({"X": [0, 1], "Y": [0, 1]}, times=[0, 1]) == -np.inf


def test_a_large_network_has_trajectories_but_no_joint_matrix():
    ring = [ConditionalRates(at, [(at - 1) % 60], Y.rates) for at in range(60)]
    model = CTBN([TableCPD(at, [], [0.5, 0.5]) for at in range(60)], ring)
    assert np.isfinite(model.trajectory_log_prob(model.sample_trajectories(2, 0.5, seed=0))).all()
    with pytest.raises(pj.TooLarge, match="sample_trajectories"):
        model.filter({0: [1]}, times=[0])


@pytest.mark.slow
def test_derivatives_by_a_rate_and_a_time():
    def score(x):
        model = CTBN(TWO.initial, [ConditionalRates("X", [], [[-x[0], x[0]], [0, 0]]), Y])
        seen = {"X": [0, 0, 1], "Y": [0, 1, 1]}
        return model.log_prob(seen, times=[0, x[1], 9]) + model.trajectory_log_prob(seen, times=[0, x[1], 9])

    x = np.array([0.7, 2.0])
    with jax.enable_x64():
        value, slopes = jax.jit(jax.value_and_grad(score))(x)
    assert float(value) == pytest.approx(score(x), 1e-12)
    assert_allclose(slopes, [(score(x + h) - score(x - h)) / 2e-6 for h in 1e-6 * np.eye(2)], 1e-6)


def test_fitting_whole_trajectories_counts():
    paths = [{"X": [0, 1, 0, 0]}, {"X": [0, 1]}]
    fit = ONE.fit_trajectories(paths, times=[[0, 1, 3, 4], [0, 2]], weights=[1, 3])
    assert_allclose(fit.model.rates[0].rates, [[-0.5, 0.5], [0.5, -0.5]])
    truth = cyclic()
    drawn = truth.sample_trajectories(500, 20.0, seed=0)
    assert_allclose(cyclic(1).fit_trajectories(drawn).model.rate_matrix(), truth.rate_matrix(), 0.1, 0.02)
    assert (
        cyclic(1).fit_trajectories(drawn, frozen="a").model.rates[0].rates == cyclic(1).rates[0].rates
    ).all()
    assert ONE.fit_trajectories({"X": [0, 0]}, times=[0, 1]).unseen == (("X", (1,)),)


@pytest.mark.slow
def test_fitting_observations_at_some_times():
    times = np.random.default_rng(0).exponential(0.3, 30).cumsum()
    seen = TWO.sample(60, times=times, seed=0)
    start = CTBN(TWO.initial, [X, ConditionalRates("Y", ["X"], [[[-1, 1], [1, -1]]] * 2)])
    fit = start.fit(seen, times=times, frozen=["X"])
    assert fit.converged and (np.diff(fit.history) >= 0).all()
    assert 0 < (fit.model.log_prob(seen, times=times) - TWO.log_prob(seen, times=times)).sum() < 10
    assert fit.model.rates[0] is X
    with pytest.raises(pj.EvidenceError, match="no column for X"):
        start.fit({"Y": [0, 1]}, times=[0, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ConditionalRates("X", [], [[-2, 1], [1, -1]]), r"row \[0\] sums to -1"),
        (lambda: ConditionalRates("X", [], [[1, -1], [1, -1]]), "only the diagonal may be negative"),
        (lambda: ConditionalRates("Y", ["X"], X.rates), "an axis for each of 1 parents"),
        (lambda: CTBN(TWO.initial, [X]), "Y has 0"),
        (lambda: CTBN(ONE.initial, [X, Y]), "name 'Y', which is no discrete variable"),
        (lambda: CTBN([TableCPD("X", [], [1, 0, 0])], [X]), "X has 3 states"),
        (lambda: ONE.filter({"X": [0, 1]}), "times= must say"),
        (lambda: ONE.filter({"X": [0, 1]}, times=[1, 0]), "step 1: the time is 0"),
        (lambda: ONE.filter({"X": [0, 1]}, times=[0, None]), "step 1: the time is nan"),
        (lambda: ONE.filter({"X": [0, 1]}, times=[0, 1, 2]), "one for each step"),
        (lambda: ONE.filter({"X": [0, 1]}, times=pd.date_range("2020", periods=2)), "not dates"),
        (lambda: ONE.update(ONE.update(None, {"X": 0}, times=2), times=1), "before the belief's"),
        (lambda: TWO.trajectory_log_prob({"X": [0]}, times=[0]), "lack Y"),
        (lambda: ONE.trajectory_log_prob({"X": [0, None]}, times=[0, 1]), "row 1: X is a gap"),
        (lambda: ONE.sample_trajectories(1, -1, seed=0), "duration must be"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(pj.Error, match=message):
        build()
