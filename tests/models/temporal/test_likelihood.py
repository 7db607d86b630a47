"""Soft evidence, posteriors of neighbouring steps and plans, against the unrolled network."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax import previous
from tests.io.zoo import LINEAR, MOVE, ZOO
from tests.models.temporal.unrolled import given, rows

RNG = np.random.default_rng(0)
STATES = {"state": ["dry", "wet"], "observation": ["a", "b", "c"]}
HMM = pj.HMM([0.6, 0.4], MOVE, rows(RNG, 2, 3), states=STATES)
LOG_HMM = pj.HMM([0.6, 0.4], MOVE, pj.TableCPD("y", ["x"], log_values=np.log(HMM.emission)), states=STATES)
DBN = pj.DBN(
    [pj.TableCPD("a", [], [0.3, 0.7]), pj.TableCPD("b", [], rows(RNG, 3))],
    [
        pj.TableCPD("a", [previous("a")], MOVE),
        pj.TableCPD("b", [previous("b"), "a"], rows(RNG, 3, 2, 3)),
        pj.NoisyOr("c", ["a"], [0.7], leak=0.1),
        pj.TableCPD("d", ["b", "c"], rows(RNG, 3, 2, 2)),
    ],
)
AUTOREGRESSIVE = pj.DBN(
    [pj.TableCPD("m", [], [0.3, 0.7]), pj.LinearGaussian("y", std=1)],
    [
        pj.TableCPD("m", [previous("m")], MOVE),
        pj.LinearGaussian("y", [previous("y")], weights=[[0.9], [-0.5]], std=[1, 0.5], discrete=["m"]),
    ],
)
NOISY = LINEAR | {"transition_cov": [[0.5, 0.1], [0.1, 0.2]]}
LDS = pj.LDS(**NOISY | {"transition": MOVE})
SWITCHING = pj.SwitchingLDS(
    mode_initial=[0.4, 0.6], mode_transition=MOVE, **NOISY | {"transition": [MOVE, np.eye(2)]}
)
SEEN, NUMBERS, TIMES = ["a", None, "c", "b"], [0.5, None, -1.0, 0.3], [0, 0.5, 0.7, 2.0, 3.0]
GAPPY = [0.5, 1.0, None, -1.0, 0.2, 0.4, None, None, 1.5, 0.3, -0.2]

# A model, its columns, the variables to weigh, and some to ask about together.
CASES = {
    "HMM": (HMM, {"observation": SEEN}, ["state"], [previous("state"), "state"]),
    "HMM's symbols": (HMM, {"observation": SEEN}, ["observation"], ["observation", previous("state")]),
    "HMM in logs": (LOG_HMM, {"observation": SEEN}, ["observation", "state"], [previous("state")]),
    "DBN": (DBN, {"d": [0, 1, None, 1]}, ["b", "c", "d"], [previous("a"), "b", previous("b")]),
    "DBN with a known part": (DBN, {"a": [0, 1, 1, 0]}, ["a", "d"], [previous("a"), previous("b"), "d"]),
    "CTBN": (ZOO["ctbn"](), {"y": [0, None, 1, 1]}, ["x", "y"], ["y", previous("x")]),
    "switching": (SWITCHING, {"observation[0]": NUMBERS}, ["mode"], [previous("mode"), "mode"]),
    "segments": (AUTOREGRESSIVE, {"y": GAPPY}, ["m"], [previous("m"), "m"]),
}
every_case = pytest.mark.parametrize("case", CASES)


class Case:
    def __init__(self, name):
        self.model, self.columns, weighed, self.together = CASES[name]
        column, rng = next(iter(self.columns.values())), np.random.default_rng(1)
        self.seen = self.columns if isinstance(self.model, pj.DBN | pj.CTBN) else column
        self.steps, self.timed = len(column), isinstance(self.model, pj.CTBN)
        self.soft = {n: 5 * rng.random((self.steps, len(self.model.states[n]))) for n in weighed}
        if name != "DBN with a known part":
            self.soft[weighed[0]][1, 0] = 0

    def times(self, steps):
        return {"times": TIMES[:steps]} if self.timed else {}

    def ask(self, verb, *first, **more):
        return getattr(self.model, verb)(
            *first, self.seen, likelihood=self.soft, **self.times(self.steps) | more
        )

    def truth(self, verb, *first, steps=None, length=None, **more):
        """What the unrolled network says, given the first `steps`."""
        length = length or steps or self.steps
        soft = {(n, t): row for n, weights in self.soft.items() for t, row in enumerate(weights[:steps])}
        network = self.model.unroll(length, **self.times(length))
        return getattr(network, verb)(*first, given(self.columns, steps), likelihood=soft, **more)


def at(names, t):
    return [(getattr(name, "name", name), t - hasattr(name, "name")) for name in names]


@every_case
def test_every_verb_takes_a_likelihood(case):
    case = Case(case)
    steps, smoothed, filtered = case.steps, case.ask("smooth"), case.ask("filter")
    for found in case.ask("log_prob"), smoothed.log_prob, filtered.log_prob:
        assert_allclose(found, case.truth("log_prob"))
    ahead = case.ask("forecast", **case.times(steps + 1))
    draws = case.ask("sample", 2000, seed=0)
    for name in case.model.states:
        expected = case.truth("query", (name, 1)).values
        assert_allclose(smoothed[name].values[1], expected, atol=1e-12)
        assert_allclose(filtered[name].values[2], case.truth("query", (name, 2), steps=3).values, atol=1e-12)
        assert_allclose(ahead[name].values[0], case.truth("query", (name, steps), length=steps + 1).values)
        shares = np.bincount(draws.codes[:, 1, draws.variables.index(name)], minlength=len(expected)) / 2000
        assert_allclose(shares, expected, atol=0.05)
    if all(name in case.model.states for name in case.model.variables):
        best = case.ask("most_probable")
        expected = case.truth("most_probable", variables=list(given(best.assignment)))
        assert given(best.assignment) == expected.assignment
        assert_allclose(best.log_prob, expected.log_prob)


@every_case
def test_updates_take_a_likelihood(case):
    case, belief = Case(case), None
    for t in range(4):
        now = {n: c[t] for n, c in case.columns.items()} if case.seen is case.columns else case.seen[t]
        more = {"times": TIMES[t]} if case.timed else {}
        if case.model is AUTOREGRESSIVE and t > 1:
            now = {"y": np.nan if now["y"] is None else now["y"]}
        belief = case.model.update(belief, now, likelihood={n: w[t] for n, w in case.soft.items()}, **more)
    assert_allclose(belief.log_prob, case.truth("log_prob", steps=4))


@every_case
def test_tables_of_neighbouring_steps(case):
    case = Case(case)
    names, smoothed, filtered = case.together, case.ask("smooth"), case.ask("filter")
    assert smoothed[names].scope == names and len(smoothed[names].values) == case.steps - 1
    for t in 1, 3:
        expected = case.truth("query", at(names, t))
        assert_allclose(smoothed[names].values[t - 1], expected.values, atol=1e-12)
        assert_allclose(smoothed[names].log_values[t - 1], expected.log_values, atol=1e-9)
        so_far = case.truth("query", at(names, t), steps=t + 1)
        assert_allclose(filtered[names].values[t - 1], so_far.values, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "column", "names"),
    [
        (LDS, "observation[0]", [previous("state"), "state"]),
        (LDS, "observation[0]", ["observation", previous("state")]),
        (SWITCHING, "observation[0]", ["state", previous("state")]),
        (AUTOREGRESSIVE, "y", [previous("y"), "y"]),
    ],
)
def test_gaussians_of_neighbouring_steps(model, column, names):
    values = GAPPY if model is AUTOREGRESSIVE else NUMBERS
    seen = {"y": values} if model is AUTOREGRESSIVE else values
    for verb, steps in ("smooth", len(values)), ("filter", 4):
        found = getattr(model, verb)(seen)[names]
        for t in (1, 2, 3) if verb == "smooth" else (3,):
            expected = model.unroll(steps).query(at(found.scope, t), given({column: values}, steps))
            assert_allclose(found.mean[t - 1], expected.mean, atol=1e-10)
            assert_allclose(found.cov[t - 1], expected.cov, atol=1e-10)


def test_neighbouring_steps_of_a_ragged_batch_keep_their_labels():
    index = pd.MultiIndex.from_tuples([("u", 1), ("u", 2), ("u", 3), ("v", 7), ("w", 1), ("w", 2)])
    names = [previous("state"), "state"]
    pairs = HMM.smooth(pd.Series(list("abcabc"), index))[names]
    assert list(pairs.to_pandas().index) == [("u", 2), ("u", 3), ("w", 2)]
    assert_allclose(pairs.values[2, :1], HMM.smooth(["b", "c"])[names].values)
    assert np.isnan(pairs.values[1]).all() and HMM.smooth(["a"])[names].values.shape == (0, 2, 2)
    both = LDS.smooth([[1.0, 2.0, 0.5], [0.3, 0.1]])[names]
    assert_allclose(both.cov[1, :1], LDS.smooth([0.3, 0.1])[names].cov)
    assert_allclose(HMM.forecast(SEEN, 2)[names].values[0], HMM.smooth([*SEEN, None, None])[names].values[-1])


def test_a_likelihood_alone_may_be_a_batch_or_ragged():
    long, short = RNG.random((2, 3, 2))
    each = [HMM.log_prob([None] * len(w), likelihood={"state": w}) for w in (long, short, short[:2])]
    assert_allclose(HMM.log_prob(likelihood={"state": np.stack([long, short])}), each[:2])
    ragged = {"state": [long, short[:2]]}
    found = HMM.smooth(None, likelihood=ragged)
    assert list(found.lengths) == [3, 2] and np.isnan(found["state"].values[1, 2]).all()
    assert_allclose(found.log_prob, each[::2])
    assert_allclose(HMM.log_prob([[None] * 3, [None] * 2], likelihood={"state": long})[0], each[0])
    assert_allclose(HMM.log_prob(HMM.encode([[None] * 3, [None] * 2]), likelihood=ragged), each[::2])
    assert HMM.sample(5, likelihood=ragged, steps=1, seed=0).codes.shape == (2, 5, 4, 2)
    assert_allclose(HMM.log_prob(likelihood={"state": long * 1e-300}), each[0] + 3 * np.log(1e-300))


def test_very_unequal_sequences_take_their_own_likelihoods():
    seen = [["a"] * 400, *[["b", "c"]] * 200]
    soft = [RNG.random((len(each), 2)) for each in seen]
    found = HMM.log_prob(seen, likelihood={"state": soft})
    assert_allclose(found[[0, 9]], [HMM.log_prob(seen[i], likelihood={"state": soft[i]}) for i in (0, 9)])


def test_a_likelihood_is_read_by_its_labels():
    weights, days = RNG.random((3, 2)), pd.date_range("2020-01-01", periods=3)
    seen, frame = pd.Series(["a", "b", "c"], days), pd.DataFrame(weights, days, STATES["state"])
    expected = HMM.log_prob(seen, likelihood={"state": weights})
    for soft in frame.iloc[::-1, ::-1], {"wet": weights[:, 1], "dry": weights[:, 0]}, dict(frame.items()):
        assert_allclose(HMM.log_prob(seen, likelihood={"state": soft}), expected)
    assert HMM.smooth(likelihood={"state": frame[::-1]}).to_pandas().index.equals(days)
    partly = HMM.log_prob(seen, likelihood={"state": [None, *weights[1:]]})
    assert_allclose(HMM.log_prob(seen, likelihood={"state": frame[1:]}), partly)
    assert_allclose(HMM.log_prob(seen, likelihood={"state": [[1, 1], *weights[1:]]}), partly)


def test_moment_matching_takes_a_likelihood():
    soft = {"mode": [[0.2, 3.0], [1.0, 0.5]]}
    found = pj.approximate.MomentMatching(SWITCHING).log_prob([0.5, 1.0], likelihood=soft)
    assert_allclose(found, SWITCHING.log_prob([0.5, 1.0], likelihood=soft))


@pytest.mark.parametrize(
    "case", ["HMM", *[pytest.param(name, marks=pytest.mark.slow) for name in ("DBN", "CTBN", "switching")]]
)
@pytest.mark.slow
def test_the_gradient_by_a_likelihood_is_right_at_zero_too(case):
    case = Case(case)
    name, weights = next(iter(case.soft.items()))

    def log_prob(weights):
        return case.model.log_prob(case.seen, likelihood=case.soft | {name: weights}, **case.times(4))

    value, slope = jax.jit(jax.value_and_grad(log_prob))(weights)
    assert_allclose(value, case.ask("log_prob"), rtol=1e-5)
    assert_allclose(slope * weights, case.ask("smooth")[name].values, atol=1e-5)
    # The probability is linear in each weight.
    moved = log_prob(weights + (weights == 0))
    assert_allclose(slope[1, 0], np.expm1(moved - case.ask("log_prob")), rtol=1e-4)


@pytest.mark.slow
def test_the_lag_one_covariance_has_a_derivative():
    def across(scale):
        model = pj.LDS(**NOISY | {"transition": scale * np.array(MOVE)})
        return model.smooth(NUMBERS)[[previous("state"), "state"]].cov[1, 0, 2]

    assert_allclose(jax.jit(jax.grad(across))(1.0), (across(1.0001) - across(0.9999)) / 2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: HMM.smooth(SEEN, likelihood=[1, 2]), "must map variables"),
        (lambda: HMM.smooth(SEEN, likelihood={"stat": [[1, 2]]}), "Did you mean 'state'"),
        (lambda: HMM.smooth(SEEN, likelihood={"state": [[1, 2]]}), "each observed step, so 4, but has 1"),
        (lambda: HMM.smooth(likelihood={"state": [[1, 2, 3]]}), "likelihood of state: weights have shape"),
        (lambda: HMM.smooth(likelihood={"state": [[1, 2], [1, -1]]}), "step 1, the likelihood of state: -1"),
        (lambda: LDS.smooth([1.0], likelihood={"state": [[1]]}), "continuous"),
        (lambda: HMM.fit(SEEN, likelihood={"state": np.ones((4, 2))}), "only observations"),
        (lambda: HMM.smooth(SEEN)[[previous("observation")]], "of the step before, it keeps state"),
        (lambda: HMM.smooth(SEEN)[[previous("stat")]], "Did you mean 'state'"),
        (lambda: HMM.update(None, "a")[[previous("state")]], "about one step"),
        (lambda: HMM.plan(SEEN).einsum(), "unrolled"),
    ],
)
def test_what_cannot_be_meant_is_refused(ask, message):
    with pytest.raises(pj.EvidenceError, match=message):
        ask()


def test_a_likelihood_of_zeros_is_impossible():
    with pytest.raises(pj.ImpossibleEvidence):
        HMM.smooth(likelihood={"state": [[1, 1], [0, 0]]})


@every_case
def test_a_plan_is_feasible_and_smoothing_costs_more(case):
    case = Case(case)
    total, joint = case.ask("plan"), case.ask("plan", variables=case.together)
    assert total.feasible and 0 < total.flops < joint.flops and 0 < total.peak_bytes <= joint.peak_bytes


def test_a_plan_is_like_that_of_the_unrolled_network():
    model, seen = pj.HMM(rows(RNG, 10), rows(RNG, 10, 10), rows(RNG, 10, 3)), [0, 1, 2] * 10
    plan, unrolled = model.plan(seen), model.unroll(30).plan(given({"observation": seen}))
    assert plan.width == unrolled.width == 1 and 0.5 < plan.flops / unrolled.flops < 2
    assert (
        model.plan([seen] * 3).flops == 3 * plan.flops and model.plan(seen * 9).peak_bytes == plan.peak_bytes
    )
    assert LDS.plan(NUMBERS).components == 1 and SWITCHING.plan(NUMBERS).components == 16


def test_a_plan_says_what_would_be_too_large():
    with pj.options(memory_limit=20_000):
        assert HMM.plan(SEEN * 500).feasible and not HMM.plan(SEEN * 500, variables="state").feasible
        with pytest.raises(pj.TooLarge):
            HMM.smooth(SEEN * 500)
    wide = pj.factorial_hmm([[0.5, 0.5]] * 50, [MOVE] * 50, None)
    assert not wide.plan({0: [0, 1]}).feasible and not SWITCHING.plan(NUMBERS * 10).feasible
    assert pj.approximate.MomentMatching(SWITCHING).plan(NUMBERS * 10).components == 2
