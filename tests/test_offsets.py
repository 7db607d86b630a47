"""A constant that is added to all of a variable's log-likelihoods, or to a whole log-table, changes no posterior."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.test_conformance import KINDS, Relational, Temporal, kind_of

# What a neural network gives a token that it masks whole.
OFFSETS = -1e9, float(np.finfo(np.float32).min)
DISCRETE = [name for name in KINDS if name not in ("Gaussian network", "Gaussian field", "LDS")]


def of_static(model, variable, **given):
    found = [
        model.query(variable, **given).values,
        model.marginals(**given)[variable].values,
        model.most_probable(**given).log_prob,
        model.sample(20, seed=0, **given).codes,
        model.entropy(**given),
        model.cross_entropy(model, **given),
    ]
    return found if model.continuous else [*found, model.most_probable(k=2, **given).log_prob]


def posteriors(kind, offset):
    model, given = kind.model, kind.given(0)

    def scores(shape):
        return offset + np.zeros(shape, np.float32)

    if isinstance(kind, Relational):
        name = kind.attribute
        soft = {name: scores(model.marginals(kind.objects)[name].values.shape)}
        given = {"skeleton": kind.objects, "given": given, "log_likelihood": soft}
        return [
            model.query(variables=kind.asked, **given).values,
            model.marginals(**given)[name].values,
            model.most_probable(**given).log_prob,
            model.sample(n=20, seed=0, **given).codes,
        ]
    if isinstance(kind, Temporal):
        soft = {kind.hidden: scores((kind.steps, len(model._discrete[kind.hidden])))}
        given = {"observations": given, "log_likelihood": soft, **kind.times}
        filters = [model.filter, model.smooth]
        filters += [pj.approximate.MomentMatching(model).filter] if kind.is_continuous else []
        found = [each(**given) for each in filters]
        if not isinstance(offset, jax.Array):
            plain = filters[0](kind.given(0), **kind.times).log_prob
            assert_allclose([each.log_prob for each in found], plain + kind.steps * offset, rtol=0.01)
        return [
            [each[kind.hidden].values for each in found],
            model.most_probable(**given).log_prob,
            model.sample(20, seed=0, **given).codes,
            0 if kind.is_continuous else model.entropy(**given),
        ]
    soft = {kind.asked: scores(len(model.states[kind.asked]))}
    return of_static(model, kind.asked, given=given, log_likelihood=soft)


def check(answers, tolerance):
    right = answers(0.0)
    for offset in OFFSETS:
        jax.tree.map(partial(assert_allclose, atol=tolerance), answers(offset), right)


@pytest.mark.parametrize("name", DISCRETE)
def test_in_soft_evidence(name):
    check(partial(posteriors, kind_of(name)), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tables", "HMM", "switching LDS"])
def test_in_traced_soft_evidence(name):
    check(jax.jit(partial(posteriors, kind_of(name))), 1e-6)


SCORES = np.cos(np.arange(12.0)).reshape(3, 2, 2).astype(np.float32)


def in_a_field(offset):
    tables = SCORES[0], offset + 0 * SCORES[1], offset + 0 * SCORES[2]
    return of_static(pj.MarkovNetwork([pj.Factor([t, t + 1], log_values=tables[t]) for t in range(3)]), 1)


def in_a_chain(offset):
    unary = SCORES[:, 0] * np.array([[1], [0], [1]]) + offset * np.array([[0], [1], [0]])
    return of_static(pj.chain(unary, SCORES[0]), 1)


def in_a_sentence(offset):
    grammar = pj.PCFG([0], np.cos(np.arange(9)).reshape(1, 3, 3), logits=True)
    given = {"log_likelihood": SCORES[:, 0] * np.array([[1], [0], [1]]) + offset * np.array([[0], [1], [0]])}
    return [
        grammar.marginals(None, **given).stacked,
        grammar.most_probable(None, k=3, **given).log_prob,
        grammar.sample(5, seed=0, **given).log_prob,
    ]


@pytest.mark.parametrize("answers", [in_a_field, in_a_chain, in_a_sentence])
@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_a_models_own_scores(answers, traced):
    check(jax.jit(answers) if traced else answers, 1e-6 if traced else 1e-12)


def needing_a_mask(mask):
    """Every tree has a rule of two words, and all of those are masked."""
    rules = np.cos(np.arange(9.0)).reshape(1, 3, 3)
    masked = np.pad(np.ones((1, 2, 2)), [(0, 0), (1, 0), (1, 0)])
    return pj.PCFG([0], rules * (1 - masked) + mask * masked, logits=True)


def test_a_sentence_that_needs_a_masked_rule_is_right_or_refused():
    def spans(mask):
        return needing_a_mask(mask).marginals(None, log_likelihood=SCORES[:, 0]).stacked

    assert_allclose(spans(-1e9), spans(-100), atol=1e-6)
    with pytest.raises(pj.EvidenceError, match="give it as -inf"):
        spans(-1e30)


@pytest.mark.slow
def test_the_gradient_of_such_a_sentence_is_right_or_nan():
    slopes = jax.jit(
        jax.grad(lambda scores, mask: needing_a_mask(mask).log_prob(None, log_likelihood=scores))
    )
    assert_allclose(slopes(SCORES[:, 0], -1e9), slopes(SCORES[:, 0], -100.0), atol=1e-5)
    assert np.isnan(slopes(SCORES[:, 0], -1e30)).all()
