"""`update` agrees with `filter`, even where a later step forces states that were behind a mask."""

from fractions import Fraction
from itertools import product

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import pgmjax as pj

slow = pytest.mark.slow
START, SEEN = np.array([0.5, 0.3, 0.2]), np.float32([0.3, 1.5, 0.9, 0.2, 1.1])


def numbers(mask, other, dtype):
    """Scores and moves. States 1 and 2 are masked three times, and then the last step rules out state 0."""
    scores, moves = np.random.default_rng(0).normal(size=(5, 3)), np.zeros((3, 3))
    scores[:3, 1:], scores[4, 0], moves[0, 1:], moves[1:, 0] = mask, -np.inf, -np.inf, other
    moves[1:, 1:] = np.log([[0.7, 0.3], [0.4, 0.6]])
    return scores.astype(dtype), moves.astype(dtype)


def hmm_of(moves):
    emission = pj.LinearGaussian("y", intercept=np.arange(3), std=1, discrete=["state"])
    return pj.HMM(START, pj.TableCPD("state", [pj.previous("state")], log_values=moves), emission)


def enumerated(scores, moves):
    """Each step's posterior given all steps, from sums of fractions."""
    sums, logs, densities = {}, np.full((3,) * 5, -np.inf), -((SEEN[:, None] - np.arange(3)) ** 2) / 2
    for path in map(np.array, product(range(3), repeat=5)):
        terms = [*scores[range(5), path], *densities[range(5), path], *moves[path[:-1], path[1:]]]
        terms += [np.log(START[path[0]])]
        if min(terms) > -np.inf:
            sums[tuple(path)] = sum(Fraction(float(term)) for term in terms)
    for path, own in sums.items():
        logs[path] = max(own - max(sums.values()), -1e300)
    return np.stack([np.moveaxis(softmax(logs), at, 0).reshape(3, -1).sum(1) for at in range(5)])


def streamed(hmm, scores):
    def step(belief, now):
        return hmm.update(belief, now[0], log_likelihood={"state": now[1]}), None

    belief = step(None, (SEEN[0], scores[0]))[0]
    if not isinstance(scores, np.ndarray):
        return jax.lax.scan(step, belief, (SEEN[1:], scores[1:]))[0]
    for now in zip(SEEN[1:], scores[1:]):
        belief = step(belief, now)[0]
    return belief


@pytest.mark.parametrize("mask", [-1e4, -1e9, -1e30, np.finfo(float).min])
def test_concrete_updates(mask):
    scores, moves = numbers(mask, mask, float)
    belief = streamed(hmm_of(moves), scores)
    assert_allclose(belief["state"].values, enumerated(scores, moves)[-1], atol=1e-7)
    assert_allclose(belief.log_prob, max(3 * float(mask), float(np.finfo(float).min)), 1e-3)


@slow
def test_a_scan_in_float32_and_its_gradient():
    def total(scores, moves):
        belief = streamed(hmm_of(moves), scores)
        return belief.log_prob, belief["state"].values

    ask = jax.jit(jax.value_and_grad(total, has_aux=True))
    least = float(np.finfo(np.float32).min)
    for mask, other in product([-1e4, -1e9, -1e30, least], [-1e4, -1e30]):
        right = enumerated(*(given := numbers(mask, other, np.float32)))
        (log_prob, last), gradient = ask(*given)
        assert_allclose(log_prob, max(3 * mask, least), 1e-3)
        assert_allclose(last, right[-1], atol=1e-5)
        assert_allclose(gradient, right, atol=1e-5)


@slow
def test_a_variable_outside_the_interface():
    def before(name, rows):
        return pj.TableCPD(name, [pj.previous("a")], rows)

    first = [pj.TableCPD("a", [], START), pj.TableCPD("b", [], [0.5, 0.5])]
    dbn, least = (
        pj.DBN(first, [before("a", np.eye(3)), before("b", np.eye(2)[[0, 0, 1]])]),
        np.finfo(float).min,
    )
    belief = None
    for scores in [0, least, least], [0, least, least], [-np.inf, 0, 0]:
        belief = dbn.update(belief, log_likelihood={"a": scores})
    assert_allclose(belief["b"].values, [0.6, 0.4])


def test_in_continuous_time():
    rates = pj.ConditionalRates("x", [], [[0, 0, 0], [0, -1, 1], [0, 0, 0]])
    ctbn, belief = pj.CTBN([pj.TableCPD("x", [], START)], [rates]), None
    for time, scores in enumerate([[0, -1e30, -1e30], [0, 0, 0], [-np.inf, 0, 0]]):
        belief = ctbn.update(belief, times=time, log_likelihood={"x": scores})
    assert_allclose(belief["x"].values[1], 0.6 * np.exp(-2))


def test_a_total_that_soft_evidence_takes_out_of_range_is_not_impossible():
    hmm, belief, least = pj.HMM(START, np.eye(3), np.ones((3, 1))), None, np.finfo(float).min
    for _ in range(3):
        belief = hmm.update(belief, log_likelihood={"state": [least] * 3})
    assert belief.log_prob == least
    assert_allclose(belief["state"].values, START)
