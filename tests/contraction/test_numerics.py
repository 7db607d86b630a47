"""Underflow, overflow and exact zeros, on every way of running."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.contraction.network import arranger
from tests import enumeration as brute
from tests.sweeps import sweep


def extreme_model(seed, span, sizes=(2, 3), count=7):
    """Entries up to e^span apart, so that products drift out of range and come back."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(sizes, count)
    factors = []
    for _ in range(3 * count):
        scope = rng.permutation(count)[: rng.integers(1, 4)].tolist()
        logs = -span * rng.random(sizes[scope]) ** 2
        factors.append(pj.Factor(scope, log_values=np.where(rng.random(logs.shape) < 0.02, -np.inf, logs)))
    return pj.MarkovNetwork(factors, states={i: range(size) for i, size in enumerate(sizes)})


def check(answers, model, rows, tolerance):
    totals, marginals = answers
    assert_allclose(totals, [brute.log_mass(model, row) for row in rows], rtol=tolerance)
    for name, factor in marginals.items():
        expected = [brute.posterior(model, [name], row) for row in rows]
        assert_allclose(
            factor.values, expected, rtol=300 * tolerance, atol=1e-300 if tolerance < 1e-9 else 1e-37
        )


def answers(model, cases):
    return model.log_partition(cases), model.marginals(cases)


FRAME = pd.DataFrame({0: [0, 1, None, 1]})
quietly = pytest.mark.filterwarnings("ignore::pgmjax.ImpossibleRowsWarning")


@quietly
@pytest.mark.parametrize("seed", sweep(range(120), 40))
@pytest.mark.parametrize(
    ("dtype", "spans", "tolerance"), [("float64", (60, 300, 900), 1e-12), ("float32", (8, 30, 120), 2e-6)]
)
def test_extreme_models_in_numpy(seed, dtype, spans, tolerance):
    model = extreme_model(seed, spans[seed % 3])
    with pj.options(executor="numpy", dtype=dtype):
        for frame in FRAME, FRAME[:1]:
            check(answers(model, frame), model, brute.rows_of(frame), tolerance)


@quietly
@pytest.mark.parametrize("seed", sweep(range(6), 2))
def test_extreme_models_in_jax_with_small_and_large_steps(seed):
    model = extreme_model(seed, (60, 300, 900)[seed % 3], *([(2, 3), 7], [(6, 7), 6])[seed % 2])
    with pj.options(executor="jax"):
        check(answers(model, FRAME), model, brute.rows_of(FRAME), 1e-12)


@quietly
@pytest.mark.parametrize("sizes", [(2, 3), (6, 7)])
@pytest.mark.slow
def test_extreme_models_in_a_float32_trace(sizes):
    model = extreme_model(1, 1, sizes, 6)
    compiled = jax.jit(lambda m: answers(m, FRAME))
    gradient = jax.jit(jax.grad(lambda m: m.log_partition()))
    for span in 1, 5, 10, 20, 40, 80, 160:
        stretched = jax.tree.map(lambda leaf, span=span: leaf * span, model)
        check(compiled(stretched), stretched, brute.rows_of(FRAME), 2e-6)
        for factor in gradient(stretched).factors:
            assert_allclose(
                factor.parameters, brute.posterior(stretched, factor.scope), rtol=1e-3, atol=1e-30
            )


def test_entries_that_drift_apart_come_back_with_their_gradients():
    def log_z(prior):
        pulls = [pj.Factor(["k"], [1, 1e-6, 1])] * 20 + [pj.Factor(["k"], [1e-6, 1, 1e-6])] * 20
        return pj.MarkovNetwork([pj.Factor(["k"], prior), *pulls]).log_partition()

    value, gradient = jax.value_and_grad(log_z)(jnp.array([1.0, 3.0, 0.0]))
    assert_allclose(value, np.log(4) + 20 * np.log(1e-6), rtol=1e-6)
    assert_allclose(gradient, [0.25, 0.25, 0.25], rtol=1e-4)
    row = jax.grad(lambda prior: jax.grad(log_z)(prior)[0])(jnp.array([1.0, 3.0, 0.0]))
    assert_allclose(row, -1 / 16, rtol=1e-3)


def test_a_long_chain_neither_underflows_nor_recurses(executor):
    length, table = 3000, np.array([[0.09, 0.01], [0.02, 0.08]])
    chain = pj.MarkovNetwork([pj.FactorBlock(np.arange(length)[:, None] + [0, 1], table)])
    assert_allclose(chain.log_partition(), np.log(2) + length * np.log(0.1), rtol=1e-12)
    assert_allclose(chain.marginals()[length].values, [2 / 3, 1 / 3], rtol=1e-9)


def test_a_million_bits_of_free_variables_do_not_overflow():
    model = pj.MarkovNetwork([pj.FactorBlock(np.arange(2000)[:, None] + [0, 1], np.ones((4, 4)))])
    assert_allclose(model.log_partition(), 2001 * np.log(4), rtol=1e-12)


def test_jaxlib_sums_broadcast_products_rightly():
    """jaxlib 0.10.2 does not, which is why the dependencies exclude it."""
    rng = np.random.default_rng(0)
    a, b = rng.random((1, 3, 4, 4, 4096), np.float32), rng.random((2, 3, 1, 1, 4096), np.float32)
    assert_allclose(jax.jit(lambda a, b: (a * b).sum(1))(a, b), (a * b).sum(1), rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_transposing_many_axes_in_jax_keeps_the_rank_low(seed):
    rng = np.random.default_rng(seed)
    sizes, order = rng.integers(2, 4, 11).tolist(), tuple(rng.permutation(11).tolist())
    array = rng.random(sizes, np.float32)
    arrange = arranger(tuple(range(11)), [order[:4], order[4:]], sizes)
    assert_allclose(jax.jit(arrange)(array.ravel()).ravel(), array.transpose(order).ravel())
    assert (
        max(var.aval.ndim for step in jax.make_jaxpr(arrange)(array.ravel()).eqns for var in step.outvars)
        <= 8
    )


def rare_fault(p, q):
    """The alarm needs a fault, whose chance is p or q. The report follows the cause, and the fault."""
    return pj.BayesianNetwork(
        [
            pj.TableCPD("cause", [], [0.7, 0.3]),
            pj.TableCPD("fault", ["cause"], [[1 - p, p], [1 - q, q]]),
            pj.TableCPD("alarm", ["fault"], [[1, 0], [0.2, 0.8]]),
            pj.TableCPD("report", ["fault"], [[0.9, 0.1], [0.35, 0.65]]),
        ]
    )


def test_the_sensitivity_to_a_tiny_probability_that_the_evidence_needs():
    for p in 1e-8, 1e-30:
        found = rare_fault(p, p * p).sensitivity({"cause": 0}, {"alarm": 1})
        np.testing.assert_allclose(found.derivative[found.value == p], 0.21 / (0.7 + 0.3 * p) ** 2, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("derivative", "x64", "least"),
    [(jax.grad, False, 1e-18), (jax.grad, True, 1e-100), (jax.jacfwd, False, 1e-9)],
)
def test_a_posteriors_derivative_by_a_tiny_probability_that_the_evidence_needs(derivative, x64, least):
    def loss(p, q, weights):
        found = rare_fault(p, q).marginals({"alarm": 1}, variables=["cause", "report"])
        return weights @ jnp.stack(
            [found["cause"].values[0], found["cause"].log_values[0], found["report"].values[1]]
        )

    # P(cause = 0) is 0.7 p / (0.7 p + 0.3 q). The report does not depend on p, even where q is as likely a cause.
    p = np.array([0.1, 1e-5, 1e-8, least, least, 1e-8])
    q, weights = np.append(p[:-1] ** 2, 1e-8), np.eye(3)[[0, 0, 0, 0, 1, 2]]
    with jax.enable_x64(x64):
        found = jax.jit(jax.vmap(derivative(loss)))(p, q, weights)
    expected = 0.21 / (0.7 + 0.3 * p) ** 2 * [1, 1, 1, 1, 1, 0]
    assert_allclose(found, expected, atol=1e-5)
