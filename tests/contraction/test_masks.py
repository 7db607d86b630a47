"""Answers are those of the numbers as given, even where every way crosses a mask such as -1e9."""

import os
import subprocess
import sys
from fractions import Fraction
from itertools import product

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import pgmjax as pj
from pgmjax.contraction import exact
from pgmjax.contraction.runner import tracing

slow = pytest.mark.slow
LEAST = float(np.finfo(np.float32).min)
STEPS = 4


def scores(mask, other=None, dtype=np.float32):
    """Every path crosses two masks, on transitions or on states. Those on states may be of an `other` size."""
    random, other = np.random.default_rng(0), other or mask
    unary, pairs = random.normal(size=(STEPS, 3)), random.normal(size=(3, 3))
    pairs[0, 1:] = pairs[1, 0] = pairs[2, :2] = mask
    unary[0, 1:], unary[2, 0], unary[3, 1:] = other, -np.inf, -np.inf
    return unary.astype(dtype), pairs.astype(dtype)


def enumerated(unary, pairs, *more):
    """ln of each path's posterior, from sums of fractions."""
    sums, logs = {}, np.full((3,) * STEPS, -np.inf)
    for path in product(range(3), repeat=STEPS):
        terms = [
            *pairs[path[:-1], path[1:]],
            *[x for each in (unary, *more) for x in each[range(STEPS), path]],
        ]
        if min(terms) > -np.inf:
            sums[path] = sum(Fraction(float(term)) for term in terms)
    for path, own in sums.items():
        logs[path] = max(own - max(sums.values()), -1e300)
    return logs - logsumexp(logs)


def margin(logs, *kept):
    return np.exp(logs).sum(tuple(set(range(STEPS)) - set(kept)))


def field(unary, pairs):
    links = [pj.Factor([at, at + 1], log_values=pairs) for at in range(STEPS - 1)]
    return pj.MarkovNetwork(links + [pj.Factor([at], log_values=unary[at]) for at in range(STEPS)])


def covariance(logs):
    both = margin(logs, 1, 2)
    return both[1] - both[1].sum() * both.sum(0)


# Each is what to ask of a model that is made from unary scores, and the answer from the posterior of all paths.
QUESTIONS = {
    "marginals": (lambda of, u: of(u).marginals()[1].values, lambda logs: margin(logs, 1)),
    "neighbours": (lambda of, u: of(u).query([1, 2]).values, lambda logs: margin(logs, 1, 2)),
    "log_prob": (lambda of, u: of(u).log_prob({1: 0}), lambda logs: logsumexp(logs[:, 0])),
    "k best": (lambda of, u: of(u).most_probable(k=3).log_prob, lambda logs: np.sort(logs, None)[:-4:-1]),
    "gradient": (lambda of, u: jax.grad(lambda u: of(u).log_partition())(u)[1], lambda logs: margin(logs, 1)),
    "covariance": (lambda of, u: jax.grad(lambda u: of(u).query(1).values[1])(u)[2], covariance),
}
MASKS = [(-1e4, None), (-1e9, None), (-1e30, None), (LEAST, None), (-1e9, -1e30), (LEAST, -1e9)]


def compiled(model, question):
    return jax.jit(lambda unary, pairs: QUESTIONS[question][0](lambda u: model(u, pairs), unary))


@pytest.mark.parametrize(
    ("model", "question"),
    [
        pytest.param(pj.chain, "marginals", marks=slow),
        *[pytest.param(pj.chain, q, marks=slow) for q in ("neighbours", "k best", "gradient")],
        *[pytest.param(field, q, marks=slow) for q in ("log_prob", "covariance")],
    ],
)
def test_in_float32(model, question):
    ask = compiled(model, question)
    for masks in MASKS:
        assert_allclose(ask(*scores(*masks)), QUESTIONS[question][1](enumerated(*scores(*masks))), 1e-6, 1e-6)


@slow
@pytest.mark.parametrize(("model", "question"), [(pj.chain, "log_prob"), (field, "marginals")])
def test_concrete_calls(model, question):
    unary, pairs = scores(np.finfo(float).min, dtype=float)
    found = QUESTIONS[question][0](lambda u: model(u, pairs), unary)
    assert_allclose(found, QUESTIONS[question][1](enumerated(unary, pairs)), 1e-12)


@slow
def test_an_hmm_whose_likelihood_has_masks_too():
    (unary, pairs), seen = scores(-1e30), np.float32([0.3, 1.5, 0.9, 0.2])

    @jax.jit
    def ask(unary, pairs):
        emission = pj.LinearGaussian("y", intercept=np.arange(3), std=1, discrete=["state"])
        moves = pj.TableCPD("state", [pj.previous("state")], log_values=pairs)
        hmm, given = pj.HMM(np.full(3, 1 / 3), moves, emission), {"log_likelihood": {"state": unary}}
        return hmm.smooth(seen, **given)["state"].values[1], hmm.most_probable(seen, **given).log_prob

    normalisers = -logsumexp(pairs, 1)[None] * (np.arange(STEPS) < STEPS - 1)[:, None]
    logs = enumerated(unary, pairs, -((seen[:, None] - np.arange(3)) ** 2) / 2, normalisers)
    posterior, best = ask(unary, pairs)
    assert_allclose(posterior, margin(logs, 1), atol=1e-6)
    assert_allclose(best, logs.max(), atol=1e-5)


@slow
def test_the_derivative_of_a_log_posterior_that_is_behind_a_mask():
    unary, pairs = scores(-1e9)
    unary[1:], unary[0, 1:] = np.linspace(-1, 1, 9).reshape(3, 3), -np.inf
    found = jax.jit(jax.grad(lambda u: pj.chain(u, pairs).marginals()[2].log_values[1]))(unary)
    given = unary.copy()
    given[2, [0, 2]] = -np.inf
    assert_allclose(
        found[1], margin(enumerated(given, pairs), 1) - margin(enumerated(unary, pairs), 1), 0, 1e-6
    )


def test_without_a_host_float32_has_float64_and_then_nan(monkeypatch):
    monkeypatch.setattr(tracing, "_has_cache", lambda: True)
    ask = jax.jit(jax.vmap(jax.grad(lambda unary, pairs: pj.chain(unary[:3], pairs).log_partition())))
    unary, pairs = map(np.stack, zip(scores(-1e9), scores(-1e30), scores(-1.0)))
    assert "callback" not in ask.lower(unary, pairs).as_text()
    found = ask(unary, pairs)
    for row in 0, 2:
        right = pj.chain(unary[row, :3].astype(float), pairs[row].astype(float)).marginals().stacked
        assert_allclose(found[row, :3], right, atol=1e-6)
    assert np.isnan(found[1, :3]).all()


def test_masks_that_the_mass_avoids_never_call_the_host(monkeypatch):
    monkeypatch.setattr(exact, "_units", None)
    unary, pairs = scores(LEAST)
    unary[2:] = 0
    right = enumerated(unary, pairs)
    assert_allclose(compiled(pj.chain, "gradient")(unary, pairs), margin(right, 1), atol=1e-6)


def test_observed_masks_whose_sum_is_out_of_range_are_not_impossible():
    def log_total(same):
        links = [pj.Factor([0, other], log_values=same) for other in (1, 2)]
        return pj.MarkovNetwork([pj.Factor([3], [0.3, 0.7]), *links]).log_partition({0: 0, 1: 1, 2: 1})

    total, slopes = jax.jit(jax.value_and_grad(log_total))(np.float32([[0, LEAST], [LEAST, 0]]))
    assert total == LEAST
    assert_allclose(slopes, [[0, 2], [0, 0]])


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, pgmjax as pj
unary = np.zeros((64, 100, 17), np.float32)
unary[:, 0, 1:] = unary[:, 1, 0] = -np.inf
pairs = np.float32(-1e9) * (1 - np.eye(17, dtype=np.float32))
assert np.allclose(jax.jit(lambda u: pj.chain(u, pairs).marginals().stacked)(unary)[:, 50, 1:], 1 / 16)
"""


@slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_program_on_one_core_does_not_wait_for_the_host():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=200)


def cross_entropy(logs, others):
    return -(np.exp(logs) * others.clip(-1e3)).sum()


@pytest.mark.parametrize("mask", [-1e4, pytest.param(-1e9, marks=slow)])
def test_the_entropy_of_many_states(mask):
    logs = enumerated(*scores(mask, dtype=float))
    assert field(*scores(mask, dtype=float)).entropy() == pytest.approx(cross_entropy(logs, logs))


@slow
def test_the_divergence_of_many_states():
    unary, pairs = scores(-1e9)
    mine, theirs = enumerated(unary, pairs), enumerated(unary, pairs + np.eye(3, dtype=np.float32))
    found = jax.jit(lambda unary: field(unary, pairs).kl(field(unary, pairs + np.eye(3, dtype=np.float32))))(
        unary
    )
    assert found == pytest.approx(cross_entropy(mine, theirs) - cross_entropy(mine, mine), 1e-5)
