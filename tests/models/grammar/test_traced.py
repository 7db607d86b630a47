"""Grammars under jit, grad and vmap, in float32."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.models.grammar.parses import (
    WORDS,
    check_k_best,
    normalised,
    parses,
    random_arrays,
    span_marginals,
    tree_of,
)

# A step along the imaginary axis gives a polynomial's derivative with no cancellation, and at a zero too.
STEP = 1e-30


def slope(function, arrays, directions):
    return function(*[each + 1j * STEP * own for each, own in zip(arrays, directions)]).imag / STEP


def along(gradient, directions):
    return sum(np.vdot(each, own) for each, own in zip(jax.tree.leaves(gradient), directions))


@pytest.mark.slow
def test_gradients_are_right_at_zeros_and_where_float32_underflows():
    rng = np.random.default_rng(0)
    start, rules, words = random_arrays(rng, (3, 2, 2))
    start[1] = rules[1, 0] = rules[0, 1, 2] = words[0, 0] = 0
    arrays = normalised(start, rules, words)
    codes, lengths = np.array([[2, -1, 2, 2], [2, 2, 2, 0], [-1, 2, 0, 0]]), np.array([4, 3, 2])

    @jax.jit
    @jax.value_and_grad
    def loss(inputs, codes, lengths):
        return inputs[0].log_prob(codes, lengths=lengths, log_likelihood=inputs[1]).sum()

    def enumerated(start, rules, words, scores):
        rows = zip(codes, lengths, scores)
        own = normalised(start, rules, words)
        return sum(np.log(sum(parses(own, row[:length], each).values())) for row, length, each in rows)

    mild = rng.normal(size=(3, 4, 2))
    mild[0, 1, 0] = -np.inf
    # The last symbol is by far the likelier over each word, but in this grammar it is never a right child.
    apart = normalised(arrays[0], (arrays[1] + 0.1) * (np.arange(3) < 2)[None, None], arrays[2])
    for own, scores in (arrays, mild), (apart, mild - np.array([150, 0])[None, None]):
        value, gradient = loss((pj.PCFG(*own), scores), codes, lengths)
        assert_allclose(value, enumerated(*own, scores), rtol=1e-5)
        directions = [rng.normal(size=each.shape) for each in (*own, scores)]
        if own is apart:
            # Its derivatives by the zeros are past float32.
            gradient, directions = gradient[1], [*map(np.zeros_like, own), directions[-1]]
        expected = slope(enumerated, (*own, scores), directions)
        assert_allclose(along(gradient, directions[-1:] if own is apart else directions), expected, rtol=2e-4)
    assert np.isnan(loss((pj.PCFG(*arrays), mild), codes + WORDS, lengths)[0])


@pytest.mark.slow
def test_the_k_best_parses():
    arrays, codes = (
        random_arrays(np.random.default_rng(0), (3, 2, 2), "ties"),
        np.array([[2, -1, 2], [2, 2, 0]]),
    )
    found = jax.jit(lambda grammar: grammar.most_probable(codes, lengths=[3, 1], k=6))(pj.PCFG(*arrays))
    for row, length in enumerate([3, 1]):
        check_k_best(found.log_prob[row], found.cases.codes[row], parses(arrays, codes[row, :length]))


@pytest.mark.slow
def test_a_grammar_for_each_long_sentence_under_vmap():
    rng = np.random.default_rng(0)
    stack = [3 * rng.normal(size=(2, *shape)) for shape in ((2,), (2, 5, 5), (3, 50))]
    codes, lengths = rng.integers(50, size=(2, 120)), np.array([120, 75])

    def marginals(logits, codes, length):
        return pj.PCFG(*logits, logits=True).marginals(codes, lengths=length).values

    found = jax.jit(jax.vmap(marginals))(stack, codes, lengths)
    assert found.dtype == np.float32
    for row in range(2):
        assert_allclose(
            found[row], marginals([each[row] for each in stack], codes[row], lengths[row]), atol=1e-4
        )


@pytest.mark.slow
def test_marginals_have_derivatives():
    rng = np.random.default_rng(1)
    arrays, sentence = random_arrays(rng, (3, 2, 2)), np.array([0, 2, -1, 1])
    scores, direction, costs = rng.normal(size=(4, 2)), rng.normal(size=(4, 2)), rng.normal(size=(4, 4, 3))

    def risk(scores):
        return (pj.PCFG(*arrays).marginals(sentence, log_likelihood=scores).values * costs).sum()

    def enumerated(scores):
        return (span_marginals(parses(arrays, sentence, scores), 4, 3) * costs).sum()

    found = along(jax.jit(jax.grad(risk))(scores), [direction])
    assert_allclose(found, slope(enumerated, [scores], [direction]), rtol=1e-4)


@pytest.mark.slow
def test_trees_under_jit():
    arrays = random_arrays(np.random.default_rng(2), (2, 2, 2), "ties")
    grammar = pj.PCFG(*arrays, vocabulary=list("abc"))

    @jax.jit
    def trees(grammar, sentence, key):
        return grammar.most_probable(sentence), grammar.sample(20, seed=key, max_length=3)

    best, draws = trees(grammar, grammar.encode(list("cccc")), jax.random.key(0))
    weights = parses(arrays, [2] * 4)
    assert_allclose(weights[tree_of(best.cases.codes)], max(weights.values()))
    assert_allclose(np.exp(best.log_prob), max(weights.values()) / sum(weights.values()), rtol=1e-5)
    for nodes, words, log_prob in zip(draws.cases.codes, draws.words, draws.log_prob):
        weight = parses(arrays, list(map("abc".index, words)))[tree_of(nodes)]
        assert_allclose(np.exp(log_prob), weight, rtol=1e-5)


@pytest.mark.slow
def test_the_best_parse_has_the_gradient_of_its_probability_outside_jit():
    rng = np.random.default_rng(4)
    arrays, sentence = random_arrays(rng, (2, 2, 2)), [0, 1, 2]
    directions, trees = [rng.normal(size=each.shape) for each in arrays], parses(arrays, sentence)

    def enumerated(*moved):
        weights = parses(normalised(*moved), sentence)
        return np.log(weights[max(trees, key=trees.get)] / sum(weights.values()))

    gradient = jax.grad(lambda grammar: grammar.most_probable(sentence).log_prob)(pj.PCFG(*arrays))
    assert_allclose(along(gradient, directions), slope(enumerated, arrays, directions), rtol=1e-4)


@pytest.mark.slow
def test_compiled_counts_are_those_of_numpy():
    rng = np.random.default_rng(3)
    grammar, codes = pj.PCFG(*random_arrays(rng, (3, 2, 2))), rng.integers(-1, WORDS, (4, 5))
    fitted = []
    for executor in "numpy", "jax":
        with pj.options(executor=executor):
            fitted.append(jax.tree.leaves(grammar.fit(codes, lengths=[5] * 4, max_iterations=2).model))
    for expected, found in zip(*fitted):
        assert_allclose(found, expected, rtol=1e-10)
