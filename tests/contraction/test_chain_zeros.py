"""Derivatives by exact zeros, where a chain leaves the range of float32. Float64 enumerates the same polynomial."""

import itertools
from fractions import Fraction
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj

SEEN = [0, 1, 1, 0]
PATHS = np.array(list(itertools.product(range(3), repeat=len(SEEN))))
# The second state is left behind by a factor of 1e-50, and then catches up.
NUMBERS = (
    np.array([0.5, 0.5, 0]),
    np.array([[1, 0, 0], [0, 0.7, 0.3], [0, 0, 1]]),
    np.array([[1, 1e-25], [1e-25, 1], [1e-25, 1]]),
)


def weights_of_paths(numbers, seen=SEEN):
    initial, transition, emission = (each / each.sum(-1, keepdims=True) for each in numbers)
    own, moves = emission[PATHS[:, : len(seen)], np.array([seen])], transition[PATHS[:, :-1], PATHS[:, 1:]]
    return initial[PATHS[:, 0]] * own.prod(1) * moves.prod(1)


def share(numbers, chosen, seen=SEEN):
    weights = weights_of_paths(numbers, seen)
    return (weights * chosen).sum() / weights.sum()


def check(ours, enumerated, numbers, derivative=jax.grad):
    """Each number that is not zero moves in units of its own size."""

    def slopes(function):
        moved = derivative(
            lambda by: function(jax.tree.map(lambda a, b: a + np.where(a, a, 1) * b, numbers, by))
        )
        return np.concatenate(jax.tree.leaves(jax.jit(moved)(jax.tree.map(np.zeros_like, numbers))), None)

    with jax.enable_x64():
        expected = slopes(enumerated)
    found, held = slopes(ours), abs(expected) < 1e15
    assert found.dtype == np.float32 and np.isfinite(found).all()
    assert_allclose(found[held], expected[held], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_beliefs_that_are_carried_on():
    # Each observation is nearly impossible where it falls, but no prediction is out of range.
    numbers = NUMBERS[0], np.array([[1, 1e-15, 0], [0, 0.7, 0.3], [0.5, 0, 0.5]]), NUMBERS[2] ** 0.6

    def ours(numbers):
        hmm = pj.HMM(*numbers)
        return hmm.update(hmm.update(None, 0), 1)["state"].log_values[0]

    check(ours, lambda numbers: jnp.log(share(numbers, PATHS[:, 1] == 0, SEEN[:2])), numbers)


@pytest.mark.slow
def test_a_posterior_of_two_steps():
    def ours(numbers):
        return pj.HMM(*numbers).smooth(SEEN)[[pj.previous("state"), "state"]].values[1, 1, 2]

    check(ours, lambda numbers: share(numbers, (PATHS[:, 1] == 1) & (PATHS[:, 2] == 2)), NUMBERS)


@pytest.mark.slow
def test_second_derivatives():
    def hmm(moves):
        return NUMBERS[0], jnp.asarray(NUMBERS[1]).at[(1, 2), (1, 1)].set(moves), NUMBERS[2]

    check(
        lambda moves: pj.HMM(*hmm(moves)).log_prob(SEEN),
        lambda moves: jnp.log(weights_of_paths(hmm(moves)).sum()),
        np.array([0.7, 0]),
        jax.hessian,
    )


def test_a_state_that_would_have_fallen_behind_and_caught_up():
    def log_prob(chance, seen):
        return pj.HMM(jnp.stack([1 - chance, chance]), np.eye(2), [[0.9, 0.1], [0.1, 0.9]]).log_prob(seen)

    # One more 1 than 0 makes the second state 9 times as likely, in whichever order they come.
    seen = np.repeat([0, 1], [60, 61])
    assert_allclose(jax.jit(jax.jacfwd(log_prob))(0.0, np.stack([seen, seen[::-1]])), [8, 8], rtol=1e-3)


@pytest.mark.slow
def test_a_move_that_is_nearly_too_rare_for_floats():
    def log_prob(logit):
        stay = jax.nn.softmax(jnp.array([0, logit]))
        return pj.HMM([1, 0], jnp.stack([stay, stay]), np.eye(2)).log_prob([0, 1])

    assert_allclose(jax.jit(jax.grad(log_prob))(-80.0), 1, rtol=1e-4)


@pytest.mark.parametrize("verb", ["query", pytest.param("best", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_some_positions_of_a_chain(verb):
    rng = np.random.default_rng(0)
    unary = rng.normal(size=(4, 3)) + np.array([[0, -150, -150], [0, 0, 0], [-150, 0, 0], [0, 0, 0]])
    links, numbers = np.array([[0, -150, -150], [-150, 0, 1], [-150, 2, 0.0]]), np.array([0.5, 0, 2])
    model = pj.chain(unary, links)
    states = model.most_probable(variables=[2, 0], likelihood={1: numbers}).assignment
    states = (states[2], states[0]) if verb == "best" else (1, 1)

    def ours(weights):
        if verb == "best":
            return model.most_probable(variables=[2, 0], likelihood={1: weights}).log_prob
        found = model.query([2, 0], likelihood={1: weights})
        return found.values[states] + found.log_values[states]

    def enumerated(weights):
        scores = unary[np.arange(4), PATHS].sum(1) + links[PATHS[:, :-1], PATHS[:, 1:]].sum(1)
        each = np.exp(scores - scores.max()) * weights[PATHS[:, 1]]
        found = (each * (PATHS[:, [2, 0]] == states).all(1)).sum() / each.sum()
        return found * (verb == "query") + jnp.log(found)

    check(ours, enumerated, numbers)


@pytest.mark.slow
@pytest.mark.parametrize("rare", [1e-10, 1e-20])
@pytest.mark.parametrize("verb", ["smooth", "filter", "neighbours"])
def test_the_derivative_by_a_tiny_probability_on_which_only_an_earlier_belief_rests(verb, rare):
    """State 1 explains the second step best, but only a rare move leads there, and the third step rules it out."""
    emission = np.float32([[0.7, rare / 1e3, 0.3], [0.2, 0.8, 1e-30], [0.4, rare / 2e3, 0.6]])
    moves, seen = np.float32([[0.6, rare, 0.4], [1e-30, 1, 1e-30], [0.3, 0, 0.7]]), np.array([0, 1, 2, 0])

    def enumerated(change):
        fractions = np.vectorize(lambda x: Fraction(float(x)))
        own, paths = fractions(moves), np.indices((3,) * 4).reshape(4, -1)
        own[0, 1] += change
        own /= own.sum(1, keepdims=True)
        weights = own[paths[:-1], paths[1:]].prod(0) * fractions(emission)[paths, seen[:, None]].prod(0)
        asked = (paths[3] == 0) & ((paths[2] == 0) | (verb != "neighbours"))
        return weights[asked & (paths[0] == 0)].sum() / weights[paths[0] == 0].sum()

    found = slope_of(verb)(moves, emission, seen)[0, 1]
    step = Fraction(1, 10**60)
    assert found == pytest.approx(float((enumerated(step) - enumerated(0)) / step), rel=1e-4, abs=1e-5)


@cache
def slope_of(verb):
    def posterior(moves, emission, seen):
        hmm = pj.HMM([1, 0, 0], moves, emission)
        if verb == "neighbours":
            return hmm.smooth(seen)[[pj.previous("state"), "state"]].values[-1, 0, 0]
        return getattr(hmm, verb)(seen)["state"].values[3, 0]

    return jax.jit(jax.grad(posterior))
