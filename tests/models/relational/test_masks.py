"""Evidence that forces a finite mask leaves a template's answers as they are for any other size of mask."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pgmjax as pj

LEAST = float(np.finfo(np.float32).min)
# A mask that every way crosses equally often cancels. At this size, one more is as good as impossible.
MILD = -80.0

ATTRIBUTES = [pj.Attribute("Mint", []), pj.Attribute("Bent", "coin"), pj.Attribute("Heads", ["coin", "toss"])]
TOSSES = [("a", 0), ("a", 1), ("b", 0), ("b", 1), ("b", 2), ("b", 3), ("c", 0)]
UNEVEN = pj.Skeleton({"coin": list("abc"), "toss": 4}, legal={"Heads": TOSSES})
FULL = pj.Skeleton({"coin": 3, "toss": 6})
SEEN = {
    UNEVEN: {"Heads": [0, 1, 1, 0, 0, 1, 1]},
    FULL: {"Heads": [[0, 1] * 3, [1, 1, 1, 0, 0, 0], [1] * 6]},
}


def coins(bent, heads):
    """Each kind of coin masks one side, and two of the coins show both."""
    cpds = [pj.TableCPD("Bent(c)", ["Mint"], bent), pj.TableCPD("Heads(c, t)", ["Bent(c)"], logits=heads)]
    return pj.PlateModel(ATTRIBUTES, [pj.TableCPD("Mint", [], [0.4, 0.6]), *cpds])


def tables(mask, dtype):
    return np.array([[0.3, 0.7], [0.9, 0.1]], dtype), np.array([[0, mask], [mask, 0]], dtype)


def best(model, skeleton, given):
    found = model.most_probable(skeleton, given, attributes=["Mint", "Bent"])
    return found.log_prob, found.assignment.codes["Bent"]


QUESTIONS = {
    "marginals": lambda model, *more: model.marginals(*more)["Bent"].values,
    "logarithms": lambda model, *more: model.marginals(*more)["Mint"].log_values,
    "best": best,
    "draws": lambda model, skeleton, given: model.sample(skeleton, 4000, given, seed=0).codes["Bent"].mean(0),
}


def assert_same(found, right, tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        assert_allclose(a, b, tolerance, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("question", QUESTIONS)
def test_plates(question):
    def ask(bent, heads):
        return QUESTIONS[question](coins(bent, heads), UNEVEN, SEEN[UNEVEN])

    right, traced = ask(*tables(MILD, float)), jax.jit(ask)
    for mask in -1e4, -1e9, -1e30, LEAST:
        assert_same(traced(*tables(mask, np.float32)), right, 0.03 if question == "draws" else 1e-6)
    assert_same(ask(*tables(np.finfo(float).min, float)), right, 1e-12)


@pytest.mark.slow
def test_derivatives_of_tallied_plates():
    def loss(bent, heads):
        return coins(bent, heads).log_prob(FULL, SEEN[FULL])

    slopes = jax.jit(jax.grad(loss, (0, 1)))
    with jax.enable_x64():
        right = slopes(*tables(MILD, float))
    for mask in -1e9, LEAST:
        assert_same(slopes(*tables(mask, np.float32)), right, 1e-5)


@pytest.mark.slow
def test_fitting_plates():
    def fitted(mask):
        model = coins(*tables(mask, float))
        return (
            model.fit(FULL, SEEN[FULL], hidden=["Mint", "Bent"], frozen="Heads", max_iterations=1)
            .model.cpd("Bent")
            .values
        )

    assert_allclose(fitted(-1e30), fitted(MILD), 1e-10)


def test_long_plates_are_not_taken_for_masks(monkeypatch):
    monkeypatch.setattr(pj.contraction.exact, "exactly", None)
    seen = {"Heads": np.tile([0, 1], (1, 50_000))}
    with pj.options(dtype="float32", executor="jax"):
        found = coins(*tables(-40.0, float)).marginals({"coin": 1, "toss": 100_000}, seen)
    assert_array_equal(np.isfinite(found["Bent"].values), True)


def smokers(weight):
    """Whoever is seen to smoke and not to cough breaks the first formula."""
    formulas = ["Smokes(x) => Coughs(x)", "Smokes(x) ^ Rainy", "Rainy"]
    return pj.MarkovLogic(
        ["Smokes(person)", "Coughs(person)", "Rainy"], formulas, weight * np.eye(3)[0] + [0, 0.1, -1]
    )


def stubborn(people):
    return {"person": people}, {"Smokes": [True] * 2 + [None] * (people - 2), "Coughs": [False] * people}


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1e9, 1e30])
def test_markov_logic_is_grounded_where_counting_would_round(weight):
    rainy = smokers(weight).marginals(*stubborn(12))["Rainy"][True]
    assert_allclose(rainy, 1 / (1 + np.exp(0.8)), 1e-6)
    with jax.enable_x64():
        skeleton, given = stubborn(12)
        slopes = jax.grad(lambda model: model.log_partition(skeleton, given))(smokers(weight))
    assert_allclose(slopes.weights, [10, 2 * rainy, rainy], 1e-6)


def test_markov_logic_gives_no_rounded_posterior_where_it_cannot_be_grounded():
    model, (skeleton, given) = smokers(1e30), stubborn(1000)
    assert model.log_prob(skeleton, given) == pytest.approx(-2e30)
    with pj.options(memory_limit=2**18), pytest.raises(pj.TooLarge, match="every world would pay a weight"):
        model.marginals(skeleton, given)


@pytest.mark.slow
def test_compiled_markov_logic_gives_no_rounded_posterior():
    def ask(model, logs):
        soft = {"log_likelihood": {"Rainy": logs}}
        return model.log_partition(*stubborn(1000), **soft), model.marginals(*stubborn(1000), **soft)[
            "Rainy"
        ][True]

    ask, logs = jax.jit(jax.value_and_grad(ask, 1, has_aux=True)), np.zeros(2)
    (_, rainy), slopes = ask(smokers(1e9), logs)
    assert_allclose([rainy, slopes[1]], 1 / (1 + np.exp(0.8)), 1e-6)
    (total, rainy), slopes = ask(smokers(1e30), logs)
    assert total == pytest.approx(998e30)
    assert np.isnan([rainy, slopes[1]]).all()


@pytest.mark.slow
def test_a_mixture_of_skeletons():
    """The first coin shows both sides, and a second coin is not seen."""

    def ask(bent, heads):
        mixture = pj.SkeletonMixture(coins(bent, heads), [{"coin": n, "toss": 2} for n in (1, 2)], [0.2, 0.8])
        seen = {"Heads(0,0)": 0, "Heads(0,1)": 1}
        return mixture.query(["skeleton", "Mint"], seen, likelihood={"Bent(1)": [1, 3, 2]}).values

    right, traced = ask(*tables(MILD, float)), jax.jit(ask)
    for mask in -1e9, LEAST:
        assert_allclose(traced(*tables(mask, np.float32)), right, 1e-6)
