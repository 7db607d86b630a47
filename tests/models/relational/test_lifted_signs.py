"""Quantifiers whose atoms both objects of a pair depend on: against the ground network, and against exact integers."""

from math import comb, log

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax.models.relational.logic.lifted import engine
from pgmjax.models.relational.logic.lifted.answers import expected_counts
from tests.models.relational.test_lifted import counting, searching  # noqa: F401
from tests.sweeps import sweep

POSED = pj.MarkovLogic._posed
SYMMETRIC = "F(x, y) => F(y, x)"
GRAPHS = pj.MarkovLogic(
    ["F(person, person)"], ["F(x, y)"], [0.0], hard=[SYMMETRIC, "!F(x, x)", "EXIST y F(x, y)"]
)
SHARED = [
    ["EXIST y F(x, y)", SYMMETRIC],
    ["EXIST x L(x, t)", "EXIST t L(x, t)"],
    ["P(x) => EXIST y x != y ^ F(x, y) ^ F(y, x)", "EXIST x P(x)"],
    ["EXIST y F(x, y)", "EXIST x F(x, y)"],
    ["(FORALL y F(x, y) => P(y)) <=> Z", SYMMETRIC],
    ["EXIST x FORALL y F(x, y) v F(y, x)", "F(x, x)"],
]


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("seed", sweep(range(36), 6))
def test_shared_quantifiers_agree_with_grounding(seed):
    rng, rules = np.random.default_rng(seed), SHARED[seed % 6]
    objects, split = {"person": list("ABCD"[: rng.integers(3, 5)]), "thing": list("JK")}, rng.integers(3)
    soft = [*rules[split:], "F(x, y) ^ P(x)", "L(x, t)", "P(x) v Z"]
    predicates = ["Z", "P(person)", "F(person, person)", "L(person, thing)"]
    mln = pj.MarkovLogic(predicates, soft, rng.normal(size=len(soft)) / 2, hard=rules[:split])
    given = {atom: bool(rng.integers(2)) for atom in ["Z", "P(A)", "P(B)", "F(B,B)"] if rng.random() < 0.3}
    network, question = mln.ground(objects), mln._engine.question(mln._given(objects, given, None, {}))
    assert question.census.graph.signed
    assert_allclose(mln.log_partition(objects, given), network.log_partition(given), atol=1e-10)
    assert_allclose(mln.log_prob(objects, given), network.log_prob(given), atol=1e-10)
    if network.log_partition(given) == -np.inf:
        with pytest.raises(pj.ImpossibleEvidence):
            mln.marginals(objects, given)
        return
    found = mln.marginals(objects, given).flat
    assert_allclose(found, network.marginals(given).flat[: len(found)], rtol=1e-9)
    asked = ["P(C)", "F(C,C)"]
    assert_allclose(mln.query(objects, asked, given).values, network.query(asked, given).values, rtol=1e-9)
    move = rng.normal(size=len(soft))
    up, down = (mln.with_weights(mln.weights + h * move).log_partition(objects, given) for h in (1e-5, -1e-5))
    assert_allclose(expected_counts(mln.weights, question)[1] @ move, (up - down) / 2e-5, atol=1e-5)


def graphs(n, odds):
    """ln Z and the mean number of edges, where none is isolated and an edge weighs 1 / odds. It sums integers."""
    pairs, total, edges = comb(n, 2), 0, 0
    for k in range(n + 1):
        term = (-1) ** (n - k) * comb(n, k) * (odds + 1) ** comb(k, 2) * odds ** (pairs - comb(k, 2))
        total, edges = total + term, edges + term * comb(k, 2)
    return log(total) - pairs * log(odds), edges / (total * (odds + 1))


@pytest.mark.usefixtures("counting")
@pytest.mark.parametrize("odds", [1, 30])
def test_graphs_with_no_isolated_vertex(odds):
    mln, people, (total, edges) = GRAPHS.with_weights([-log(odds) / 2]), {"person": 100}, graphs(100, odds)
    assert_allclose(mln.log_partition(people), total, rtol=1e-11)
    assert_allclose(mln.marginals(people)["F"][True].sum(), 2 * edges, rtol=1e-9)
    assert_allclose(mln.query(people, "F(0,1)")[True], edges / 4950, rtol=1e-9)
    assert_allclose(jax.grad(lambda mln: mln.log_partition(people))(mln).weights, 2 * edges, rtol=1e-5)


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize(("column", "objects"), [("row", {"row": 7}), ("column", {"row": 5, "column": 9})])
def test_matrices_with_no_empty_row_or_column(column, objects):
    mln = pj.MarkovLogic([f"M(row, {column})"], ["M(x, y)"], hard=["EXIST y M(x, y)", "EXIST x M(x, y)"])
    n, m = objects["row"], objects[column]
    count = sum((-1) ** (n - k) * comb(n, k) * (2**k - 1) ** m for k in range(n + 1))
    assert_allclose(mln.log_partition(objects), log(count), rtol=1e-13)


def test_what_signed_terms_cannot_answer_is_grounded_or_refused():
    rare, many = GRAPHS.with_weights([-log(10**6) / 2]), {"person": 2000}
    assert_allclose(rare.log_partition({"person": 6}), graphs(6, 10**6)[0])
    for verb in rare.log_partition, rare.marginals:
        with pytest.raises(pj.TooLarge, match=r"counted instead: .*terms cancel"):
            verb(many)
    for verb in GRAPHS.most_probable, lambda objects: GRAPHS.sample(objects, seed=0):
        with pytest.raises(pj.TooLarge, match="no drawn or best world"):
            verb(many)


@pytest.mark.slow
def test_a_posterior_under_grad_is_refused_as_a_concrete_one_is():
    def edges(weights):
        return GRAPHS.with_weights(weights).marginals({"person": 100})["F"][True].sum()

    with pytest.raises(pj.TooLarge, match="terms cancel"):
        jax.grad(edges)(np.array([-log(10**6) / 2]))
    slope = (edges([-0.5 + 1e-5]) - edges([-0.5 - 1e-5])) / 2e-5
    assert_allclose(jax.grad(edges)(np.array([-0.5])), slope, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("counting")
def test_signed_terms_under_a_trace(monkeypatch):
    monkeypatch.setattr(engine, "PLANNED_SLOTS", 0)

    def answers(weight):
        mln = GRAPHS.with_weights(weight[None])
        return mln.log_partition({"person": 40}), mln.marginals({"person": 40})["F"][True].sum()

    weights = -np.log([10.0, 1000.0]) / 2
    found, slopes = jax.jit(jax.vmap(lambda w: jax.jvp(answers, (w,), (1 + 0 * w,))))(weights)
    (total, edges), (up, down) = graphs(40, 10), (answers(weights[0] + h)[1] for h in (1e-5, -1e-5))
    expected = [total, 2 * edges, 2 * edges, (up - down) / 2e-5]
    assert_allclose(np.array([*found, *slopes])[:, 0], expected, rtol=1e-5)
    assert np.isnan(np.array([*found, slopes[0]])[:, 1]).all()
    assert np.isnan(jax.jit(jax.grad(lambda w: answers(w)[1]))(weights[1]))


@pytest.mark.slow
@pytest.mark.usefixtures("searching")
def test_terms_that_cancel_under_a_trace_are_grounded(monkeypatch):
    monkeypatch.setattr(pj.MarkovLogic, "_posed", POSED)
    six, odds = {"person": 6}, [1, 10**6]

    def total(weight):
        return GRAPHS.with_weights(weight[None]).log_partition(six)

    def edges(weight):
        mln = GRAPHS.with_weights(weight[None])
        found = mln.marginals(six)["F"]
        return [found[True][0, 1], found.log_values[0, 1, 1], mln.query(six, "F(0,0)")[False]]

    weights, (totals, means) = -np.log(odds) / 2, np.transpose([graphs(6, each) for each in odds])
    assert_allclose(jax.jit(jax.vmap(total))(weights), totals, rtol=1e-6)
    assert_allclose(jax.jit(jax.grad(lambda w: jax.vmap(total)(w).sum()))(weights), 2 * means, rtol=1e-5)
    assert_allclose(jax.jit(edges)(weights[1]), [means[1] / 15, log(means[1] / 15), 1], rtol=1e-6)
    # No network of this size can be planned, so the program has no use for the host.
    assert "callback" not in jax.jit(lambda mln: mln.log_partition({"person": 2000})).lower(GRAPHS).as_text()


@pytest.mark.usefixtures("searching")
@pytest.mark.parametrize("given", [{}, {"F(A,B)": False}])
@pytest.mark.parametrize("rule", ["EXIST y F(x, y) ^ P(y) ^ y != A", "F(x, y) => EXIST x F(y, x) ^ P(x)"])
def test_named_objects_and_worlds_with_their_own_evidence(rule, given):
    mln = pj.MarkovLogic(["P(person)", "F(person, person)"], ["F(x, y) ^ F(y, x)", rule], [-0.4, 0.7])
    objects, scores = {"person": list("ABCD")}, np.random.default_rng(0).normal(size=(2, 4, 2))
    by_atom = {f"P({each})": scores[:, at] for at, each in enumerate("ABCD")}
    found = mln.marginals(objects, given, log_likelihood={"P": scores}).flat
    expected = mln.ground(objects).marginals(given, log_likelihood=by_atom).flat
    assert_allclose(found, expected[:, : found.shape[1]], rtol=1e-9)
