"""Derivatives of entropies by zeros, against one-sided differences of enumeration in 150 digits."""

from decimal import Decimal, localcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.analysis import information

pytestmark = pytest.mark.slow
decimals = np.vectorize(Decimal, otypes=[object])


@pytest.fixture(params=[0, 64], ids=["by terms", "by table"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(information, "_FEW", request.param)
    monkeypatch.setattr(information, "_is_one_term", lambda *_: False)


def margin(joint, axes):
    return np.ravel(joint.sum(tuple(set(range(joint.ndim)) - set(axes)))) / joint.sum()


def cross(p, q, axes):
    return -sum(a * b.ln() for a, b in zip(margin(p, axes), margin(q, axes)) if a)


def entropy(p, axes):
    return cross(p, p, axes)


def shared(p, x, y):
    return entropy(p, x) + entropy(p, y) - entropy(p, x + y)


def slopes(function, point):
    """By each number, or NaN where two steps of very different sizes disagree."""
    with localcontext(prec=150):
        point, moves = decimals(np.array(point, float)), decimals(np.eye(len(point)))
        wide, narrow = (
            np.array([float((function(point + step * move) - function(point)) / step) for move in moves])
            for step in (Decimal("1e-30"), Decimal("1e-50"))
        )
    return np.where(abs(wide - narrow) < 1e-12, narrow, np.nan)


def check(measure, enumerated, point, steep):
    expected = slopes(enumerated, point)
    assert np.flatnonzero(np.isnan(expected)).tolist() == steep
    for x64, mode, error in (False, jax.grad, 2e-5), (True, jax.jacfwd, 1e-11):
        with jax.enable_x64(x64):
            assert_allclose(jax.jit(mode(measure))(np.array(point, float)), expected, error, error)


def tables(x):
    """x[0] and x[1] would allow a state of a, from two states of h. x[2] would allow b = 1 beside a = 0."""
    xp, one = (np, Decimal(1)) if x.dtype == object else (jnp, 1.0)
    a = xp.array([[one - x[3] - x[0], x[3], x[0]], [one / 4 - x[1], 3 * one / 4, x[1]]])
    return (
        xp.array([one / 2, one / 2]),
        a,
        xp.array([[one - x[2], x[2]], [one / 4, 3 * one / 4], [x[4], one - x[4]]]),
    )


def network(x):
    h, a, b = tables(x)
    return pj.BayesianNetwork(
        [pj.TableCPD("h", [], h), pj.TableCPD("a", ["h"], a), pj.TableCPD("b", ["a"], b)]
    )


def joint(x):
    h, a, b = tables(x)
    return h[:, None, None] * a[:, :, None] * b[None]


POINT, OTHER = [0, 0, 0, 0.5, 0.875], np.array([0.125, 0.0625, 0.25, 0.5, 0.25])


@pytest.mark.usefixtures("either_way")
def test_infinite_slopes_cancel_in_mutual_information_and_conditional_entropy():
    check(lambda x: network(x).mutual_information("a", "b"), lambda x: shared(joint(x), [1], [2]), POINT, [2])
    check(
        lambda x: network(x).entropy("b", conditional_on="a"),
        lambda x: entropy(joint(x), [1, 2]) - entropy(joint(x), [1]),
        POINT,
        [2],
    )


def test_a_cross_entropy_is_linear_in_the_first_model():
    other = joint(decimals(OTHER))
    check(
        lambda x: network(x).cross_entropy(network(jnp.array(OTHER)), variables=["a", "b"]),
        lambda x: cross(joint(x), other, [1, 2]),
        POINT,
        [],
    )


@pytest.mark.usefixtures("either_way")
def test_a_weight_cancels_in_a_kl_but_not_in_a_cross_entropy():
    mine, theirs = np.array([0.25, 0.125, 0.5, 0.5, 0.5]), OTHER
    p, q = network(jnp.array(mine)), network(jnp.array(theirs))

    def enumerated(weights, own):
        p, q = (joint(decimals(each)) * weights[None, :, None] for each in (mine, theirs))
        return cross(p, q, [0, 1, 2]) - own * entropy(p, [0, 1, 2])

    check(lambda w: p.kl(q, likelihood={"a": w}), partial(enumerated, own=1), [1, 0, 2], [])
    check(lambda w: p.cross_entropy(q, likelihood={"a": w}), partial(enumerated, own=0), [1, 0, 2], [1])


def test_infinities_cancel_through_a_variable_that_is_summed_out(monkeypatch):
    # Only h = 1 allows a = 2, and it bears on b too. The table of a and b is made however large it is.
    monkeypatch.setattr(information, "_FEW", 0)
    a = np.array([[0.5, 0.5, 0], [0.25, 0.25, 0.5]])
    bs = np.random.default_rng(0).integers(1, 8, (2, 2, 3, 1)) / 8 * [1, -1] + [0, 1]
    p, q = (
        pj.BayesianNetwork(
            [pj.TableCPD("h", [], [0.5, 0.5]), pj.TableCPD("a", ["h"], a), pj.TableCPD("b", ["h", "a"], b)]
        )
        for b in bs
    )

    def measure(w):
        soft = {"likelihood": {"h": w}}
        return p.mutual_information("a", "b", **soft) + p.kl(q, variables=["a", "b"], **soft)

    def enumerated(w):
        p, q = (w[:, None, None] * decimals(a[..., None] * b) for b in bs)
        return shared(p, [1], [2]) + cross(p, q, [1, 2]) - entropy(p, [1, 2])

    check(measure, enumerated, [1, 0], [])


@pytest.mark.usefixtures("either_way")
def test_a_weight_that_would_allow_what_the_other_model_rules_out_is_steep():
    p, q = (pj.MarkovNetwork([pj.Factor("a", own)]) for own in ([1, 1, 1], [1, 2, 0]))
    found = jax.jit(jax.grad(lambda w: p.kl(q, likelihood={"a": w})))(np.array([1.0, 0, 0]))
    assert np.isnan(found).tolist() == [False, False, True]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("rate", [1, 1e-20])
def test_zeros_whose_slopes_do_not_add_up_have_no_gradient(rate):
    # Either zero alone adds no entropy given a, but both together do.
    def measure(table):
        model = pj.MarkovNetwork([pj.Factor(["a", "b"], table), pj.Factor("b", [1, rate])])
        return model.entropy("b", conditional_on="a")

    found = jax.jit(jax.grad(measure))(np.array([[1.0, 2], [0, 0]]))
    assert np.isfinite(found[0]).all() and np.isnan(found[1, 1])
    # The first outweighs the second, however they move.
    assert np.isnan(found[1, 0]) or (rate < 1 and abs(found[1, 0]) < 1e-6)


@pytest.mark.usefixtures("either_way")
def test_an_infinite_slope_is_seen_beside_far_larger_ones_that_cancel():
    def measure(zero):
        h = pj.TableCPD("h", [], [1 - zero, zero])
        a = pj.TableCPD("a", ["h"], [[1, 0], [1e-12, 1]])
        return pj.BayesianNetwork([h, a, pj.TableCPD("b", ["h"], np.eye(2))]).entropy("b", conditional_on="a")

    assert np.isnan(jax.jit(jax.grad(measure))(0.0))


@pytest.mark.usefixtures("either_way")
def test_each_row_has_its_slope_by_a_noisy_chance_of_one():
    seen = pj.Cases(["c"], np.array([[0], [1], [-1]]))

    def measure(chance):
        cpds = [
            pj.TableCPD("u", [], [0, 1]),
            pj.NoisyOr("a", ["u"], [chance]),
            pj.TableCPD("b", ["a"], [[0.2, 0.8], [0.7, 0.3]]),
            pj.TableCPD("c", ["b"], [[0.9, 0.1], [0.4, 0.6]]),
        ]
        return pj.BayesianNetwork(cpds).mutual_information("a", "b", seen)

    assert_allclose(jax.jit(jax.jacrev(measure))(1.0), (measure(1.0) - measure(1 - 1e-7)) / 1e-7, rtol=1e-4)


@pytest.mark.usefixtures("either_way")
def test_a_higher_derivative_is_right_or_nan():
    def enumerated(x):
        return shared(joint(x), [1], [2])

    with jax.enable_x64():
        point = np.array(POINT, float)
        found = jax.jit(jax.hessian(lambda x: network(x).mutual_information("a", "b")))(point)
    for ordinary, move in (3, np.eye(5)[3]), (4, np.eye(5)[4]):
        expected = (slopes(enumerated, point + 1e-5 * move) - slopes(enumerated, point - 1e-5 * move)) / 2e-5
        assert_allclose(found[:, ordinary], expected, rtol=1e-6, atol=1e-8)
    assert np.isnan(found[2]).all() and np.isnan(found[:, 2]).all()


# Chains of four positions, with weights of zero at the second and the last.
UNARY, PAIRWISE = (
    np.random.default_rng(0).uniform(0.2, 1, (2, 4, 3)),
    np.random.default_rng(1).uniform(size=(2, 3, 3)),
)
WEIGHTS = [1, 0, 2, 0, 0.5, 1]


def chain(number, **more):
    return pj.chain(np.log(UNARY[number]), np.log(PAIRWISE[number]), **more)


def soft(weights):
    return {1: weights[:3], 3: weights[3:]}


def paths(number, weights):
    (a, b, c, d), pairs = decimals(UNARY[number]), decimals(PAIRWISE[number])
    found = a[:, None] * pairs * (b * weights[:3])[None]
    return (found[..., None] * (pairs * c[None])[None])[..., None] * (pairs * (d * weights[3:])[None])[
        None, None
    ]


@pytest.mark.parametrize(("positions", "steep"), [([0, 2], []), ([2, 3], [3]), ([0], [])])
def test_a_chain_has_the_derivative_by_a_zero_weight_that_is_not_measured(positions, steep):
    measure = lambda w: chain(0).entropy(positions, likelihood=soft(w))  # noqa: E731
    check(measure, lambda w: entropy(paths(0, w), positions), WEIGHTS, steep)


def test_a_chains_weights_cancel_in_mutual_information_and_kl():
    check(
        lambda w: (
            chain(0).mutual_information(1, 2, likelihood=soft(w)) + chain(0).kl(chain(1), likelihood=soft(w))
        ),
        lambda w: (
            shared(paths(0, w), [1], [2])
            + cross(paths(0, w), paths(1, w), range(4))
            - entropy(paths(0, w), range(4))
        ),
        WEIGHTS,
        [],
    )


def test_a_batch_of_long_padded_chains_with_moves_that_are_ruled_out():
    rng, lengths = np.random.default_rng(2), np.array([300, 120, 1])
    moves = np.where(np.eye(3, k=2), -np.inf, rng.normal(size=(3, 3)))
    p, q = (pj.chain(3 * rng.normal(size=(3, 300, 3)), moves, lengths=lengths) for _ in range(2))

    def measure(zero):
        given, weights = {7: 1}, {100: [1, zero, zero], 200: [zero, 1, 1]}
        own = p.entropy([0, 98, 102, 299], given, likelihood=weights)
        return own + p.kl(q, given, variables=list(range(95, 205)), likelihood=weights)

    found, slope = jax.jit(lambda zero: jax.jvp(measure, (zero,), (1.0,)))(0.0)
    assert_allclose(found, measure(0.0), rtol=1e-5)
    assert_allclose(slope, (measure(1e-9) - measure(0.0)) / 1e-9, rtol=2e-3, atol=1e-3)


def test_infinities_cancel_beside_continuous_variables():
    def mixed(table, means, std):
        return pj.BayesianNetwork(
            [pj.TableCPD("a", [], table), pj.LinearGaussian("y", intercept=means, std=std, discrete=["a"])]
        )

    p, q = mixed([0.5, 0.5], [0, 1], [1, 2]), mixed([0.2, 0.8], [0, 3], [1, 1])

    def measures(zero):
        own, soft = mixed([1 - zero, zero], [0, 1], [1, 2]), {"a": [1, zero]}
        return [
            own.entropy("y", conditional_on="a"),
            own.cross_entropy(q),
            p.kl(q, likelihood=soft),
            own.kl(q),
        ]

    within = 3.5 - np.log(2)
    expected = [np.log(2), within + np.log(2 / 4), within - np.log(4) + 3, np.nan]
    assert_allclose(jax.jit(jax.jacfwd(measures))(0.0), expected, rtol=1e-5)
