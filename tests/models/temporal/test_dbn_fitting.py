from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pgmjax as pj
from pgmjax import LinearGaussian, TableCPD, previous
from tests.models.temporal.fitted import check_reaches, check_rises, check_stationary, columns, ragged
from tests.models.temporal.unrolled import given, rows

START, MOVES = [0.7, 0.3], [[0.9, 0.1], [0.2, 0.8]]


@pytest.fixture(autouse=True)
def _no_compiling():
    with pj.options(executor="numpy"):
        yield


def observed(dbn, count, steps, hidden=(), seed=0, gaps=0.0):
    found = columns(dbn.sample(count, steps=steps, seed=seed), np.random.default_rng(seed), gaps)
    return {name: column for name, column in found.items() if name not in hidden}


def cpds(dbn):
    return {cpd.child: cpd for cpd in dbn.step}


def check_recovers(truth, start, hidden, count=400, steps=8, gaps=0.0, **arguments):
    data = observed(truth, count, steps, hidden, gaps=gaps)
    fit = start.fit(data, hidden=hidden, **{"tolerance": 1e-5, "max_iterations": 80, **arguments})
    check_rises(fit)
    check_reaches(fit.model, truth, observed(truth, 400, steps, hidden, seed=1))
    return fit


def tables(seed):
    rng = np.random.default_rng(seed)
    first = [TableCPD("a", [], rows(rng, 2)), TableCPD("b", ["a"], rows(rng, 2, 3))]
    step = [
        TableCPD("a", [previous("b"), previous("a")], rows(rng, 3, 2, 2)),
        TableCPD("b", ["a", previous("b")], rows(rng, 2, 3, 3, zeros=0.3)),
        TableCPD("c", ["b", "a"], rows(rng, 3, 2, 2)),
    ]
    return pj.DBN(first, step)


@pytest.mark.parametrize(("hidden", "gaps"), [((), 0), (["a"], 0), (["b"], 0.3), (["a", "b"], 0)])
def test_an_update_is_the_counts_in_the_unrolled_networks(hidden, gaps):
    dbn, weights = tables(0), [1, 2.5, 0.5]
    batch = ragged(observed(dbn, 3, 4, hidden, gaps=gaps), [4, 1, 3])
    counts = {}
    for one, weight in zip(batch, weights):
        network = dbn.unroll(len(one["c"]))
        for name, t in network.variables:
            if name != "c" or (name, t) in given(one):
                key, family = (
                    (name, t > 0 or name == "c"),
                    network.query(network.cpd((name, t)).scope, given(one)),
                )
                counts[key] = counts.get(key, 0) + weight * family.values
    fit = dbn.fit(batch, hidden=hidden, weights=weights, pseudo_counts=0.5, max_iterations=1, restarts=0)
    assert fit.converged == (not hidden)
    assert_allclose(fit.history, [dbn.log_prob(batch) @ weights])
    for later, part in enumerate(["initial", "step"]):
        for old, new in zip(getattr(dbn, part), getattr(fit.model, part)):
            table = (counts[old.child, later] + 0.5) * (old.values > 0)
            assert_allclose(new.values, table / table.sum(-1, keepdims=True))


def test_tables_reach_the_generator_and_each_slice_can_be_frozen():
    check_recovers(
        tables(0), pj.DBN(tables(1).initial, [*tables(1).step[::2], tables(0).step[1]]), (), gaps=0.3
    )
    start = tables(0)
    fitted = start.fit(observed(start, 30, 4), frozen=[("a", 0), "b"]).model
    same = [np.array_equal(a, b) for a, b in zip(jax.tree.leaves(start), jax.tree.leaves(fitted))]
    assert same == [True, True, False, True, False]


def machine(probs, intercept, weights, threshold, rate):
    first = [TableCPD("load", [], START), TableCPD("worn", [], [0.9, 0.1]), LinearGaussian("heat", std=1)]
    step = [
        TableCPD("load", [previous("load")], MOVES),
        pj.NoisyOr("worn", [previous("worn"), "load"], probs=probs, leak=0.05),
        LinearGaussian(
            "heat", [previous("heat")], intercept=intercept, weights=weights, std=1, discrete=["worn"]
        ),
        pj.ThresholdCPD("fan", "heat", threshold=threshold, below=0.2, above=0.7),
        pj.LogisticCPD("alarm", ["heat", "load"], weights=[weights[0], 1], intercept=-1),
        pj.families.FamilyCPD("faults", ["load", "worn"], pj.families.Poisson(), rate=rate),
    ]
    return pj.DBN(first, step)


def simulated(count, steps, seed):
    """From `machine([0.7, 0.3], [0, 3], [0.5], 1, RATES)`."""
    rng, history = np.random.default_rng(seed), []
    load, worn, heat = rng.random(count) < 0.3, rng.random(count) < 0.1, rng.normal(size=count)
    for _ in range(steps):
        fan, alarm = rng.random((2, count)) < [
            np.where(heat > 1, 0.7, 0.2),
            1 / (1 + np.exp(1 - heat / 2 - load)),
        ]
        history.append([load, worn, heat, fan, alarm, rng.poisson(RATES[load * 1, worn * 1])])
        load = rng.random(count) < np.where(load, 0.8, 0.1)
        worn = rng.random(count) > 0.95 * (1 - 0.7 * worn) * (1 - 0.3 * load)
        heat = 3 * worn + heat / 2 + rng.normal(size=count)
    return dict(zip(["load", "worn", "heat", "fan", "alarm", "faults"], np.transpose(history, (1, 2, 0))))


RATES = np.array([[1.0, 3], [2, 8]])


@pytest.mark.parametrize("hidden", [(), ["worn"]])
def test_compact_and_continuous_cpds_reach_the_generator(hidden):
    data, held_out = ({n: c for n, c in simulated(400, 6, s).items() if n not in hidden} for s in (0, 1))
    start = machine([0.5, 0.5], [0, 1], [0.1], 0, [[1, 2], [1, 2]])
    fit = start.fit(data, hidden=hidden, tolerance=1e-5, restarts=0)
    assert fit.converged
    assert (len(fit.history) > 1) == bool(hidden)
    assert (np.diff(fit.objective) >= 0).all()
    check_reaches(fit.model, machine([0.7, 0.3], [0, 3], [0.5], 1, RATES), held_out)
    assert [type(cpd) for cpd in fit.model.step] == [type(cpd) for cpd in start.step]
    assert_allclose(cpds(fit.model)["worn"].parameters["probs"], [0.7, 0.3], atol=0.07)


@pytest.mark.slow
def test_a_logistic_of_a_measurement_and_a_hidden_state():
    def dbn(weights):
        step = [
            TableCPD("s", [previous("s")], MOVES),
            LinearGaussian("x", intercept=[0, 2], std=1, discrete=["s"]),
        ]
        return pj.DBN(
            [TableCPD("s", [], START)], [*step, pj.LogisticCPD("y", ["x", "s"], weights=weights, intercept=0)]
        )

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(1, 1.5, (20, 3)), "y": rng.integers(2, size=(20, 3))}
    frozen = {"s": True, "x": True, "y": "intercept"}
    found = cpds(dbn([1, 1]).fit(data, hidden="s", frozen=frozen, restarts=0).model)["y"].parameters[
        "weights"
    ]
    check_stationary(lambda at, step: dbn(found + step * np.eye(2)[at]), lambda m: m.log_prob(data).sum(), 2)


def test_a_scheduled_parent():
    def shop(table, means):
        step = [
            TableCPD("busy", ["day", previous("busy")], table),
            LinearGaussian("sales", intercept=means, std=1, discrete=["day", "busy"]),
        ]
        return pj.DBN([TableCPD("busy", [], START)], step, schedule={"day": [0, 0, 1]}, cyclic=True)

    start = shop(np.full((2, 2, 2), 0.5), np.zeros((2, 2)))
    fit = check_recovers(shop([MOVES, MOVES[::-1]], [[0, 4], [1, 6]]), start, ["busy"], count=200, restarts=8)
    assert (fit.model.schedule, fit.model.cyclic) == (start.schedule, True)


def test_a_regime_gains_no_edges():
    def shop(moves, night, means):
        day = [
            TableCPD("busy", [previous("busy")], moves),
            LinearGaussian("y", intercept=means, std=1, discrete=["busy"]),
        ]
        closed = [TableCPD("busy", [], night), LinearGaussian("y", std=2)]
        return pj.DBN(closed, {"day": day, "night": closed}, schedule=["day", "day", "night"], cyclic=True)

    start = shop(np.full((2, 2), 0.5), [0.5, 0.5], [0, 0])
    fit = check_recovers(shop(MOVES, START, [0, 3]), start, (), gaps=0.2, pseudo_counts=1)
    (day, night), means = cpds(fit.model)["busy"].values, cpds(fit.model)["y"].intercept
    assert_array_equal(*night)
    assert_allclose(day, MOVES, atol=0.05)
    assert means[1, 0] == means[1, 1]
    assert not fit.unseen


def test_a_cpd_of_two_regimes_is_fitted_as_one():
    first, a, b = ([TableCPD("x", [], [0.5, 0.5])] for _ in range(3))
    dbn = pj.DBN(first, {"a": a, "b": b, "c": a}, schedule=["a", "b", "c"])
    assert_allclose(dbn.fit({"x": [0, 0, 1, 1]}).model.step[0].values, [[0.5, 0.5], [0, 1], [0.5, 0.5]])


def structured(kind, blur):
    def blurred(table):
        return np.array(table) * (1 - blur) + blur / np.shape(table)[-1]

    start, moves, looks = blurred(START), blurred(MOVES), blurred([[0.9, 0.08, 0.02], [0.05, 0.15, 0.8]])
    if kind == "factorial":
        return pj.factorial_hmm(
            [start] * 2, [moves, moves[::-1]], blurred(0.88 * np.eye(4) + 0.03).reshape(2, 2, 4)
        )
    if kind == "coupled":
        return pj.coupled_hmm([start] * 2, [np.stack([moves, moves[::-1]])] * 2, [looks] * 2)
    if kind == "memory":
        return pj.mixed_memory_hmm([start, moves], [moves, moves[::-1]], blurred([0.3, 0.7]), looks)
    emissions = blurred(0.88 * np.eye(4) + 0.03).reshape(2, 2, 4)
    parts = {"entries": [start, start[::-1]], "moves": [moves] * 2, "exits": [[0.1 + blur / 2, 0.5]] * 2}
    return pj.hierarchical_hmm(start, moves[::-1], **parts, emissions=emissions)


@pytest.mark.parametrize("kind", ["factorial", "coupled", "memory", "hierarchical"])
def test_structured_models_reach_the_generator_and_keep_their_form(kind):
    start = structured(kind, 0.5)
    hidden = [name for name in start.variables if "observation" not in str(name)]
    fitted = check_recovers(structured(kind, 0), start, hidden, count=600, restarts=0).model
    for old, new in zip(jax.tree.leaves(start), jax.tree.leaves(fitted)):
        assert not new[old == 0].any()
    if kind == "memory":
        table = cpds(fitted)["state"].values
        assert_array_equal(table[:, 0, 0], table[:, 1, 0])
        assert_array_equal(table[0, :2, 1], table[1, :2, 1])
        assert_array_equal(table[:, 2, 0], table[:, 2, 1])
    if kind == "hierarchical":
        assert_array_equal(*cpds(fitted)["lower"].values[1].swapaxes(0, 1))


def linear(numbers, switch=None):
    first, a, b, c, d, e, f, g = numbers
    discrete = {"discrete": ["s"], "intercept": [c, -c]} if switch else {"intercept": c}
    step = [
        LinearGaussian("x", [previous("x"), previous("y")], weights=[a, b], std=1, **discrete),
        LinearGaussian("y", ["x"], weights=[d], std=e),
        LinearGaussian("z", ["x", "y", previous("x")], weights=[1, 0.5, f], std=g),
    ]
    initial = [LinearGaussian("x", intercept=first, std=1), *[TableCPD("s", [], START)] * bool(switch)]
    initial.append(LinearGaussian("z", std=1))
    return pj.DBN(initial, step + [switch] * bool(switch))


NUMBERS = np.array([1, 0.6, -0.2, 1.5, 1.2, 0.8, -0.4, 1.1])
SWITCH = TableCPD("s", [previous("s")], MOVES)


def products(network, evidence, cpd):
    """The expected products of [an indicator for each state of any discrete parent, parents, child]."""
    shares = network.query(cpd.discrete, evidence).values if cpd.discrete else [1]
    total = 0
    for state in np.flatnonzero(shares):
        found = network.query(cpd.continuous, evidence | dict.fromkeys(cpd.discrete, state))
        mean = np.append(np.arange(len(shares)) == state, found.mean)
        total += shares[state] * (np.outer(mean, mean) + np.pad(found.cov, (len(shares), 0)))
    return total


@pytest.mark.parametrize(("switch", "gaps"), [(None, 0), (None, 0.3), (SWITCH, 0.3)])
def test_hidden_gaussians_are_regressed_on_their_posterior(switch, gaps):
    dbn, weights = linear(NUMBERS, switch), [1, 2, 0.5, 1.5]
    batch, grams = ragged(observed(dbn, 4, 4, ["x"], gaps=gaps), [4, 4, 3, 1]), {}
    for one, weight in zip(batch, weights):
        network = dbn.unroll(steps := len(one["y"]))
        for name, t in product("xyz", range(steps)):
            key = name, t > 0 or name == "y"
            grams[key] = grams.get(key, 0) + weight * products(network, given(one), network.cpd((name, t)))
    fit = dbn.fit(batch, hidden="x", weights=weights, max_iterations=1, restarts=0)
    assert_allclose(fit.history, [dbn.log_prob(batch) @ weights])
    for (name, later), gram in grams.items():
        cpd = {cpd.child: cpd for cpd in (fit.model.initial, fit.model.step)[later]}[name]
        line, count = np.linalg.solve(gram[:-1, :-1], gram[-1, :-1]), cpd.intercept.size
        assert_allclose(np.append(cpd.intercept, cpd.weights), line)
        assert_allclose(cpd.var, (gram[-1, -1] - line @ gram[-1, :-1]) / np.trace(gram[:count, :count]))


@pytest.mark.slow
def test_hidden_gaussians_reach_the_generator_from_a_blank():
    blank = [
        LinearGaussian(cpd.child, cpd.parents, weights=0 * cpd.weights, std=1) for cpd in linear(NUMBERS).step
    ]
    check_recovers(
        linear(NUMBERS), pj.DBN([LinearGaussian(name, std=1) for name in "xz"], blank), ["x"], count=300
    )


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.slow
def test_a_hidden_switch_of_hidden_gaussians(compact):
    def switch(stay):
        either = pj.NoisyOr("s", [previous("s")], probs=[stay], leak=0.2)
        return either if compact else either.to_table()

    truth, start = linear(NUMBERS, switch(0.8)), linear(NUMBERS * 0.8, switch(0.3))
    check_recovers(truth, start, ["x", "s"], count=300, steps=3, restarts=0, max_iterations=25)


def test_hidden_columns_are_not_read_and_others_are_needed():
    dbn, frame = tables(0), pd.DataFrame({"a": ["?", "?"], "b": [0, 0], "c": [1, 0]})
    fits = [dbn.fit(data, hidden="a", max_iterations=2) for data in (frame, [frame], frame[["b", "c"]])]
    assert_array_equal(fits[0].history, fits[1].history)
    assert_array_equal(fits[0].history, fits[2].history)
    with pytest.raises(pj.EvidenceError, match=r"no column for b. .*hidden=\['a', 'b'\]"):
        dbn.fit({"c": [0, 1]}, hidden="a")
    with pytest.raises(pj.Error, match="'d'"):
        dbn.fit(frame, hidden="d")
    assert (("b", 0), {"a": 1}) in dbn.fit({"a": [0], "b": [0], "c": [0]}).unseen


def test_a_hidden_leaf_is_left_as_it_was():
    faults = pj.families.FamilyCPD("faults", ["a"], pj.families.Poisson(), rate=[1, 2])
    dbn, data = pj.DBN(tables(0).initial, [*tables(0).step, faults]), observed(tables(0), 5, 4, ["a"])
    fit = dbn.fit(data, hidden=["a", "faults"], restarts=1, max_iterations=2)
    assert_array_equal(cpds(fit.model)["faults"].parameters["rate"], [1, 2])
    assert ("faults", {"a": 0}) in fit.unseen


def test_one_sequence_cannot_give_an_initial_variance():
    walk = pj.DBN([LinearGaussian("x", std=1)], [LinearGaussian("x", [previous("x")], weights=[1], std=1)])
    x = np.random.default_rng(0).normal(size=50).cumsum()
    with pytest.raises(pj.ModelError, match=r"in \('x', 0\), as frozen="):
        walk.fit({"x": x})
    (cpd,) = walk.fit({"x": x}, frozen=("x", 0)).model.step
    assert_allclose([*cpd.weights, cpd.intercept], np.polyfit(x[:-1], x[1:], 1))


def test_tied_rows_pool_their_counts():
    first, even = [TableCPD("a", [], [0.5, 0.5])], [TableCPD("a", [previous("a")], np.full((2, 2), 0.5))]
    fitted = pj.DBN(first, even, tied={"a": [7, 7]}).fit({"a": [0, 1, 1, 1, 0]}).model
    assert_allclose(fitted.step[0].values, [[0.25, 0.75]] * 2)
    assert_array_equal(fitted.tied["a"], [0, 0])
    with pytest.raises(pj.ModelError, match="tied, but differ"):
        pj.DBN(first, [TableCPD("a", [previous("a")], MOVES)], tied={"a": [0, 0]})
    with pytest.raises(pj.ModelError, match=r"shape \(2,\)"):
        pj.DBN(first, even, tied={"a": [0]})
