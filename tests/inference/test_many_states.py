"""Gaps and draws in variables of many states."""

import tracemalloc
from contextlib import contextmanager

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pgmjax as pj
from pgmjax.contraction.kernels import decoding
from pgmjax.contraction.runner import tiles

PRIOR = np.array([0.3, 0.7])


@contextmanager
def within(mebibytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes * 2**20
    finally:
        tracemalloc.stop()


def topics(size):
    """topic -> word -> long"""
    rng = np.random.default_rng(size)
    words, long = rng.dirichlet(np.ones(size), 2), rng.dirichlet([1, 1], size)
    cpds = [("topic", [], PRIOR), ("word", ["topic"], words), ("long", ["word"], long)]
    return pj.BayesianNetwork([pj.TableCPD(*cpd) for cpd in cpds]), words, long


@pytest.mark.parametrize(("size", "rows"), [(513, 5), (4096, 5), (20_000, 5), (20_000, 3000)])
def test_a_gap_among_many_states(size, rows):
    model, words, long = topics(size)
    codes = np.linspace(0, size - 1, rows).astype(int)
    frame = pd.DataFrame({"word": [*codes, None], "long": 1})
    joint = PRIOR[:, None] * words * long[:, 1]
    weights = np.vstack([joint[:, codes].T, joint.sum(1)])
    with within(100):
        assert_allclose(model.log_prob(frame), np.log(weights.sum(1)))
        assert_allclose(model.query("topic", frame).values, weights / weights.sum(1, keepdims=True))
        best = model.most_probable(frame).assignment
        drawn = model.sample(2, frame, seed=0).codes
    assert best["word"].tolist() == [*codes, joint.max(0).argmax()]
    assert best["topic"].tolist() == [*weights[:-1].argmax(1), joint.max(1).argmax()]
    assert_array_equal(drawn[:-1, 1, 1], codes)


@pytest.mark.slow
def test_a_gap_among_many_states_under_jit():
    model, words, long = topics(5000)
    cases = model.encode(pd.DataFrame({"word": [4999, None, 64], "long": 0}))
    joint = PRIOR @ words * long[:, 0]
    with within(60):
        found = jax.jit(lambda model, cases: model.log_prob(cases))(model, cases)
    assert_allclose(found, np.log([joint[4999], joint.sum(), joint[64]]), rtol=1e-5)


def test_a_gap_among_many_states_in_time():
    model, words, long = topics(5000)
    first, *rest = model.factors
    dbn = pj.DBN([first, *rest], [pj.TableCPD("topic", [pj.previous("topic")], [PRIOR, PRIOR]), *rest])
    joint = PRIOR @ words * long[:, 0]
    with within(60):
        found = dbn.log_prob({"word": [4999, None, 64], "long": [0, 0, 0]})
    assert_allclose(found, np.log([joint[4999], joint.sum(), joint[64]]).sum())


def test_many_draws_from_many_states():
    model, words, _ = topics(20_000)
    hmm = pj.HMM(PRIOR, [PRIOR, PRIOR], words)
    with within(60):
        model.sample(5000, seed=0)
        model.sample(5000, {"long": 1}, seed=0)
        hmm.sample(50, steps=100, seed=0)


@pytest.mark.parametrize("given", [{}, {"long": 1}, pd.DataFrame({"long": [0, 1, 1]})])
def test_bisection_draws_what_a_scan_of_every_state_does(monkeypatch, given):
    model = topics(37)[0]
    found = model.sample(300, given, seed=1).codes
    monkeypatch.setattr(decoding, "_FEW", 100)
    assert_array_equal(found, model.sample(300, given, seed=1).codes)


def test_many_draws_of_a_chain_go_in_tiles(monkeypatch):
    moves = np.random.default_rng(0).dirichlet(np.ones(20), 20)
    chain, hmm = pj.chain(moves[:3], moves), pj.HMM(moves[0], moves, moves)

    def drawn():
        return chain.sample(41, seed=0).codes, hmm.sample(41, [[0, 1], [3]], steps=1, seed=0).codes

    expected = drawn()
    monkeypatch.setattr(tiles, "_WEIGHTS", 1)
    for ours, theirs in zip(drawn(), expected):
        assert_array_equal(ours, theirs)


def test_many_draws_of_a_categorical():
    family, chances = pj.families.Categorical(20_000), np.arange(1, 20_001) / 200_010_000
    with within(30):
        drawn = family.sample(family.natural(p=[chances, chances[::-1]]), 10_000, seed=0)
    assert_allclose(drawn.mean(1), [13_333, 6666], atol=200)


def test_many_rows_under_many_components():
    means, seen = np.linspace(-3, 3, 4000), np.random.default_rng(0).normal(size=5000)
    model = pj.BayesianNetwork(
        [
            pj.TableCPD("z", [], np.full(4000, 1 / 4000)),
            pj.LinearGaussian("x", discrete=["z"], intercept=means, std=1),
        ]
    )
    with within(150):
        found = model.log_prob(pd.DataFrame({"z": [*[7] * 4999, None], "x": seen}))
    densities = np.exp(-((seen[-1] - means) ** 2) / 2).sum(), np.exp(-((seen[:-1] - means[7]) ** 2) / 2)
    assert_allclose(np.exp(found) * 4000 * np.sqrt(2 * np.pi), np.append(*densities[::-1]))
