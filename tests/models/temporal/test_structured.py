import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.models.temporal.unrolled import check_paths, check_posteriors, rows

M, M2 = [[0.7, 0.3], [0.4, 0.6]], [[0.9, 0.1], [0.2, 0.8]]


def check(dbn, observed):
    """Against the unrolled network, and against the flat HMM."""
    columns = {name: [1, 0, 0, 1] for name in observed}
    check_posteriors(dbn, columns, columns)
    check_paths(dbn, columns, columns)
    flat = dbn.to_hmm(observed)
    symbols = [flat.states["observation"][-code] for code in columns[observed[0]]]
    assert_allclose(flat.log_prob(symbols), dbn.log_prob(columns))


def test_factorial():
    emission = pj.NoisyOr("observation", [0, 1], probs=[0.8, 0.5], leak=0.1)
    dbn = pj.factorial_hmm([[0.6, 0.4], [0.5, 0.5]], [M, M2], emission)
    assert_allclose(dbn.to_hmm("observation").transition, np.kron(M, M2))
    found = dbn.filter({"observation": [1, 1]})
    assert_allclose(np.exp(found.log_prob), 0.32977, atol=1e-5)
    assert_allclose(found[[0, 1]].values[1].ravel(), [0.035055, 0.265685, 0.319277, 0.379983], atol=1e-6)
    check(dbn, ["observation"])


def test_factorial_with_a_gaussian():
    emission = pj.LinearGaussian("y", intercept=[[0, 1], [2, 3]], std=1, discrete=["b", "a"])
    dbn = pj.factorial_hmm({"a": [0.6, 0.4], "b": [0.5, 0.5]}, {"b": M2, "a": M}, emission)
    assert_allclose(dbn.to_hmm("y").log_prob([0.1, 2.5]), dbn.log_prob({"y": [0.1, 2.5]}))


@pytest.mark.slow
def test_many_chains_never_form_the_flat_matrix():
    rng, count = np.random.default_rng(0), 18
    emission = pj.TableCPD("observation", [7], M2)
    initials, transitions = rows(rng, count, 2), rows(rng, count, 2, 2)
    dbn, seen = pj.factorial_hmm(initials, transitions, emission), [0, 1, 1]
    with pj.options(executor="numpy"):
        found = dbn.smooth({"observation": seen})[7].values
    assert_allclose(found, pj.HMM(initials[7], transitions[7], M2).smooth(seen)["state"].values)
    with pytest.raises(pj.TooLarge):
        dbn.to_hmm("observation")
    with pytest.raises(pj.TooLarge):
        pj.factorial_hmm([[0.5, 0.5]] * 60, [M] * 60, emission).log_prob({"observation": seen})


def test_coupled():
    on = np.array([[0.1, 0.4], [0.6, 0.9]])
    dbn = pj.coupled_hmm([[1, 0], [0, 1]], [np.stack([1 - on, on], -1)] * 2, [M, M2])
    joint = dbn.forecast(steps=3)[[0, 1]].values.reshape(3, 4)
    assert_allclose(joint[1:], [[0.24, 0.36, 0.16, 0.24], [0.3216, 0.1984, 0.1584, 0.3216]])
    check(dbn, [("observation", 0), ("observation", 1)])


def test_mixed_memory():
    dbn = pj.mixed_memory_hmm([[0.5, 0.5], M2], [M, M2], [0.75, 0.25], M)
    assert_allclose(dbn.forecast({"state": [1, 0]})["state"].values, [[0.575, 0.425]])
    check(dbn, ["observation"])
    rng = np.random.default_rng(0)
    early, moves, weights = [rows(rng, *[3] * t) for t in (1, 2, 3)], rows(rng, 3, 3, 3), rows(rng, 3)
    expected = early[0][2] * early[1][2, 0] * early[2][2, 0, 1] * (weights @ moves[[0, 1, 2], [1, 0, 2], 1])
    found = pj.mixed_memory_hmm(early, moves, weights).log_prob({"state": [2, 0, 1, 1]})
    assert_allclose(np.exp(found), expected)


def test_hierarchical():
    dbn = pj.hierarchical_hmm(
        [1, 0],
        [[0.2, 0.8], [1, 0]],
        entries=[[1, 0], [1]],
        moves=[[[0.5, 0.5], [0, 1]], [[1]]],
        exits=[[0, 0.5], [0.25]],
        emissions=[M, M2[:1]],
    )
    flat = dbn.to_hmm("observation").transition
    assert_allclose(flat[:3], [[0.5, 0.5, 0, 0], [0.1, 0.5, 0.4, 0], [0.25, 0, 0.75, 0]])
    assert_allclose(dbn.forecast(steps=4)[["upper", "lower"]].values[3].ravel(), [0.25, 0.4, 0.35, 0])
    check(dbn, ["observation"])


def test_chains_must_match():
    with pytest.raises(
        pj.ModelError, match=r"initials is for the chains \(0, 1\), and transitions for \(0\)"
    ):
        pj.factorial_hmm([[1, 0], [1, 0]], [M], M)
