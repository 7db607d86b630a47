"""Fitting the weights of Markov logic, against enumeration and against a generator."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logit, logsumexp

import pgmjax as pj
from pgmjax.models.relational.logic import circuit
from tests.models.relational.worlds import Worlds, declarations, random_formula, text

METHODS = ["likelihood", "pseudo-likelihood"]
GENERATOR = pj.MarkovLogic(
    ["Smokes(person)", "Cancer(person)", "Friends(person, person)"],
    ["Smokes(x) => Cancer(x)", "Friends(x,y) => (Smokes(x) <=> Smokes(y))", "Friends(x,y)", "Cancer(x)"],
    [1.5, 0.8, -1.0, -0.7],
)
BLANK = GENERATOR.with_weights(np.zeros(4))


def neighbours(worlds, number, given, exclusive):
    """For each site, the numbers of the worlds that differ from one world at most there."""
    bits = {atom: 1 << at for at, atom in enumerate(worlds.atoms) if atom[0] not in given}
    sites = {}
    for atom, bit in bits.items():
        sites.setdefault(atom[:3] if exclusive and atom[0] == "R" else atom, []).append(bit)
    return [np.flatnonzero((np.arange(worlds.count) ^ number) & ~sum(own) == 0) for own in sites.values()]


@pytest.mark.parametrize("seed", range(24))
def test_a_fit_is_the_maximum_that_enumeration_finds(seed, monkeypatch):
    rng, method = np.random.default_rng(seed), METHODS[seed % 2]
    if seed % 4 > 1:
        monkeypatch.setattr(circuit, "WIDTH", 2)
        monkeypatch.setattr(circuit, "FAN", 2)
    objects = {"person": ["A", "B"][: 1 + seed % 3 // 2], "thing": ["J", "K", "L"][: 3 - seed % 3 // 2]}
    worlds, exclusive, given = Worlds(objects), rng.random() < 0.5, ["Q"] * rng.integers(2)
    soft = [random_formula(rng, objects, rng.integers(4)) for _ in range(4)]
    hard = [("v", ("atom", "Z"), random_formula(rng, objects, 2))]
    counts, allowed = np.array([worlds.true_groundings(f) for f in soft]), worlds.allowed(hard, exclusive)
    databases, pairs, multiples = [], [], rng.integers(1, 4, 3)
    for number, multiple in zip(rng.choice(np.flatnonzero(allowed), 3), multiples):
        facts = {atom: bool(column[number]) for atom, column in worlds.columns.items()}
        if method == "likelihood":
            facts |= dict.fromkeys(rng.choice(worlds.atoms, 2).tolist())
            known = {atom: truth for atom, truth in facts.items() if truth is not None}
            whole = worlds.agree({atom: truth for atom, truth in known.items() if atom[0] in given})
            pairs.append((multiple, worlds.agree(known) & allowed, whole & allowed))
        else:
            sites = neighbours(worlds, number, given, exclusive)
            pairs += [(multiple, [number], site[allowed[site]]) for site in sites]
        # All false atoms but those of the first database are left to the closed world.
        databases.append(
            pj.Database({a: t for a, t in facts.items() if t is not False or not databases}, objects)
        )

    def log_likelihood(weights):
        return sum(
            n * (logsumexp(weights @ counts[:, a]) - logsumexp(weights @ counts[:, b])) for n, a, b in pairs
        )

    start = rng.normal(size=4)
    mln = pj.MarkovLogic(declarations(exclusive), map(text, soft), start, hard=map(text, hard))
    fit = mln.fit(databases, method=method, given=given, l2=2.0, weights=multiples, tolerance=1e-13)
    best = minimize(lambda weights: weights @ weights - log_likelihood(weights), start)
    assert fit.converged and fit.rows_used == 3
    assert_allclose(fit.history[0], log_likelihood(start), atol=1e-9)
    assert_allclose(fit.model.weights, best.x, atol=1e-4)


@pytest.fixture(scope="module")
def draws():
    return GENERATOR.ground({"person": 3}).sample(1200, seed=0).to_pandas()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_generator_is_recovered(draws, method):
    train, held_out = draws[:600], draws[600:]
    fit = BLANK.fit(train.to_dict("records"), method=method)
    assert fit.converged and (np.diff(fit.history) >= 0).all()
    assert_allclose(fit.model.weights, GENERATOR.weights, atol=0.2)
    gaps = np.subtract(*[m.ground({"person": 3}).log_prob(held_out) for m in (GENERATOR, fit.model)])
    assert gaps.mean() < 3 * gaps.std() / len(gaps) ** 0.5


def test_hidden_predicates_and_frozen_weights():
    generator = pj.MarkovLogic(["H(c)", "A(c)", "B(c)"], ["H(x) <=> A(x)", "H(x) <=> B(x)"], [2.0, 1.0])
    case = generator.ground({"c": 100}).sample(1, seed=1).to_pandas().iloc[0]
    seen = {atom: truth for atom, truth in case.items() if atom[0] != "H"}
    agree = np.mean([seen[f"A({at})"] == seen[f"B({at})"] for at in range(100)])
    with pytest.raises(pj.EvidenceError, match="no database has an atom of H"):
        generator.fit(seen)
    for frozen in [True, False], ["H(x) <=> A(x)"]:
        a, b = generator.with_weights([2, 0]).fit(seen, hidden="H", frozen=frozen).model.weights
        assert a == 2
        assert_allclose(np.tanh(a / 2) * np.tanh(b / 2), 2 * agree - 1, atol=1e-5)


def test_a_hidden_predicate_leaves_the_saddle_at_zero():
    mln = pj.MarkovLogic(["H(c)", "A(c)", "B(c)"], ["H(x) <=> A(x)", "H(x) <=> B(x)"])
    cases = [{"A(K)": True, "B(K)": True}, {"A(K)": True, "B(K)": False}]
    a, b = mln.fit(cases, hidden="H", weights=[3, 1]).model.weights
    assert_allclose(np.tanh(a / 2) * np.tanh(b / 2), 0.5, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_plus_gives_each_object_its_own_weight(method):
    facts = {
        ("Likes", person, food): person < fans
        for person in range(10)
        for food, fans in [("Tea", 2), ("Jam", 7)]
    }
    model = pj.MarkovLogic(["Likes(person, food)"], ["Likes(x, +f)"]).fit(facts, method=method).model
    assert model.formulas == ("Likes(x, Tea)", "Likes(x, Jam)")
    assert_allclose(model.weights, logit([0.2, 0.7]), atol=1e-4)


def test_what_fit_refuses():
    people = pj.Database({"Smokes(0)": True, "Cancer(0)": True, "Friends(0,1)": True}, {"person": 50})
    chains = pj.MarkovLogic(BLANK.predicates, ["Friends(x, y) ^ Friends(y, z) => Friends(x, z)"])
    with pytest.raises(pj.TooLarge, match=r"pseudo-likelihood.*more than two variables"):
        chains.fit(pj.Database(people, {"person": 12}))
    with pytest.raises(pj.TooLarge, match=r"Z has .* factors, and the limit"):
        chains.fit(pj.Database(people, {"person": 55}))
    assert BLANK.fit(people, given="Friends", l2=1).converged
    for databases, arguments, message in [
        ([], {}, "no databases"),
        (people, {"method": "pseudo"}, "method must be one of"),
        (people, {"frozen": [0, 1, 1, 0]}, "a flag for each of the 4"),
        (people, {"frozen": ["Cancer(y)"]}, r"Did you mean 'Cancer\(x\)'"),
        (people, {"method": "pseudo-likelihood", "hidden": "Cancer"}, "database 0: .* needs every atom"),
    ]:
        with pytest.raises(pj.Error, match=message):
            BLANK.fit(databases, **arguments)
    with pytest.raises(pj.ImpossibleEvidence, match="database 1: the evidence breaks the rule P"):
        pj.MarkovLogic(["P(c)"], hard=["P(x)"]).fit([{"P(A)": True}, {"P(A)": False}])
    with pytest.raises(pj.Error, match="cannot run under jit"):
        jax.jit(lambda model: model.fit(people).model)(BLANK)


@pytest.mark.parametrize(("model", "files"), [("univ/univ.mln", "*train.db"), ("imdb/formulas.mln", "*.db")])
def test_real_databases(shared_data, model, files):
    path = shared_data / "mln" / model
    databases = [pj.io.read_database(each) for each in path.parent.glob(files)]
    fit = pj.load(path).fit(databases, method="pseudo-likelihood", l2=0.1)
    assert fit.converged and fit.history[-1] > fit.history[0]
