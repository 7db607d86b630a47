"""Markov logic answered by counting objects: against the ground network, and against closed forms."""

from itertools import product

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, gammaln, logsumexp

import pgmjax as pj
from pgmjax.models.relational.logic import limits
from pgmjax.models.relational.logic.lifted.answers import expected_counts, log_total
from pgmjax.models.relational.logic.lifted.engine import LiftedEngine
from tests.models.relational.test_markov_logic import SMOKERS
from tests.models.relational.worlds import PREDICATES, declarations
from tests.sweeps import sweep

THOUSAND = {"person": 1000}


@pytest.fixture
def counting(monkeypatch):
    """The model's verbs count however few the objects are, and may not ground."""
    monkeypatch.setattr(limits, "MIN_LIFTED_ATOMS", 0)
    monkeypatch.setattr(limits, "MAX_NAMED_SHARE", 1)
    monkeypatch.setattr(LiftedEngine, "_prefers_ground", lambda *_: False)
    monkeypatch.setattr(pj.MarkovLogic, "_posed", lambda *_: pytest.fail("it was grounded"))


def two_variable_formula(rng, depth, variables):
    """`variables` lists the terms of each class."""
    if depth:
        first, second = (
            two_variable_formula(rng, rng.integers(at, depth), variables) for at in (depth - 1, 0)
        )
        return f"{'!' * rng.integers(2)}({first} {rng.choice(['^', 'v', 'v', '=>', '<=>'])} {second})"
    names = [name for name, classes in PREDICATES.items() if all(variables[kind] for kind in classes)]
    name = rng.choice(names, p=(odds := np.array([1 + 2 * (n != "Z") for n in names])) / odds.sum())
    return f"{name}({','.join(rng.choice(variables[kind]) for kind in PREDICATES[name])})"


def random_case(seed):
    """A model, its objects, and evidence by atom, of which most is on single objects."""
    rng = np.random.default_rng(seed)
    objects = {"person": list("ABCD"[: rng.integers(2, 5)]), "thing": list("JKL"[: rng.integers(4)])}
    constants = ["A"] * (seed % 4 == 0)

    def formula():
        people, things = [(["x", "y"], []), (["x", "y"], []), (["x"], ["t"]), ([], ["t", "u"])][
            rng.integers(4)
        ]
        text = two_variable_formula(rng, rng.integers(1, 3), {"person": people + constants, "thing": things})
        return f"x = y v {text}" if "x" in text and "y" in text and rng.random() < 0.3 else text

    soft, hard = [formula() for _ in range(3)], [formula() for _ in range(seed % 3)]
    exclusive = rng.random() < 0.2 and 0 < len(objects["thing"]) < 3
    mln = pj.MarkovLogic(declarations(exclusive), soft, rng.normal(size=3), hard=hard)
    given, closed = {}, rng.random() < 0.15
    for name, classes in PREDICATES.items():
        for each in product(*[objects[kind] for kind in classes]):
            atom = f"{name}({','.join(each)})" if each else name
            if rng.random() < (0.25 if len(set(each)) < 2 else 0.02):
                given[atom] = bool(rng.integers(2))
            elif closed and name == "F":
                given[atom] = False
    return mln, objects, given, rng


@pytest.mark.parametrize("seed", sweep(range(80), 30))
def test_counting_agrees_with_grounding(seed, counting):
    check_every_verb(*random_case(seed), seed)


def check_every_verb(mln, objects, given, rng, seed, may_name=True):
    network = mln.ground(objects)
    scores = rng.normal(size=(len(objects["person"]), 2))
    soft = {"log_likelihood": {"P": scores} if seed % 5 == 0 else {}}
    by_atom = {f"P({each})": row for each, row in zip(objects["person"], scores)}
    ground = {"log_likelihood": by_atom if seed % 5 == 0 else {}}
    total = network.log_partition(given, **ground)
    assert_allclose(mln.log_partition(objects, given, **soft), total, atol=1e-10)
    assert_allclose(mln.log_prob(objects, given, **soft), network.log_prob(given, **ground), atol=1e-10)
    if total == -np.inf:
        for verb in mln.marginals, mln.most_probable, lambda o, given: mln.sample(o, 2, given, seed=0):
            with pytest.raises(pj.ImpossibleEvidence):
                verb(objects, given)
        return
    found, expected = mln.marginals(objects, given, **soft).flat, network.marginals(given, **ground).flat
    assert_allclose(found, expected[: len(found)], rtol=1e-9)
    # The gradient that `fit` and a plain `grad` use.
    move, question = (
        rng.normal(size=len(mln.weights)),
        mln._engine.question(mln._given(objects, given, None, *soft.values())),
    )
    up, down = (log_total(mln.weights + step * move, question)[0] for step in (1e-5, -1e-5))
    assert_allclose(expected_counts(mln.weights, question)[1] @ move, (up - down) / 2e-5, atol=1e-6)
    asked = list(rng.choice(list(network.variables)[: len(found) // 2], 2, replace=False).tolist())
    joint = network.query(asked, given, **ground).values
    if may_name:
        assert_allclose(mln.query(objects, asked, given, **soft).values, joint, rtol=1e-9)
    best = mln.most_probable(objects, given, **soft)
    assert_allclose(best.log_prob, network.most_probable(given, **ground).log_prob, atol=1e-10)
    assert_allclose(network.log_partition(best.cases, **ground) - total, best.log_prob, atol=1e-10)
    draws = mln.sample(objects, 2000, given, seed=seed, **soft).to_cases()
    assert (network.log_partition(draws) > -np.inf).all()
    assert_allclose(draws.codes.mean(0), found[1::2], atol=0.055)
    first, second = (draws.codes[:, list(draws.variables).index(atom)] for atom in asked)
    assert_allclose(np.bincount(2 * first + second, minlength=4) / 2000, joint.ravel(), atol=0.055)


QUANTIFIED = [
    "EXIST y F(x, y)",
    "P(x) => EXIST y x != y ^ F(x, y) ^ !P(y)",
    "(FORALL y F(x, y) => Q(y)) <=> Z",
    "EXIST x P(x) ^ Q(x)",
    "EXIST x L(x, t)",
    "(EXIST y F(A, y)) v FORALL x !P(x)",
    "(EXIST y F(x, y)) <=> EXIST t M(t) ^ P(x)",
    "(FORALL t M(t)) <=> EXIST x Q(x)",
]
# These put a quantifier's truth into the cells, which leaves no room to name objects.
NESTED = [
    "EXIST x FORALL y F(x, y)",
    "F(x, y) => EXIST x F(y, x) ^ P(x)",
    "EXIST y F(x, y) ^ EXIST x F(y, x) ^ P(x)",
]


@pytest.fixture
def searching(counting, monkeypatch):
    """No class is named for being small."""
    monkeypatch.setattr(limits, "MAX_NAMED_QUANTIFIED", 0)


@pytest.mark.parametrize("seed", sweep(range(66), 11))
def test_quantifiers_agree_with_grounding(seed, searching):
    rng, first = np.random.default_rng(seed), [*QUANTIFIED, *NESTED][seed % 11]
    objects = {"person": list("ABCD"[: rng.integers(2, 5)]), "thing": list("JK"[: rng.integers(3)])}
    flat = first in QUANTIFIED
    quantified = [first, *rng.choice(QUANTIFIED, flat * seed % 2).tolist()]
    hard = [quantified.pop()] if seed % 3 == 0 else []
    soft = [*quantified, "F(x, y) => (P(x) <=> P(y))", "L(x, t) ^ P(x)", "P(x) v Q(x)"]
    predicates = ["Z", "P(person)", "Q(person)", "M(thing)", "F(person, person)", "L(person, thing)"]
    mln = pj.MarkovLogic(predicates, soft, 2 * rng.normal(size=len(soft)), hard=hard)
    atoms = ["Z", "P(A)", "P(B)", "Q(A)", "Q(B)", *["F(B,B)", "F(A,B)"] * (flat and not seed % 2)]
    given = {atom: bool(rng.integers(2)) for atom in atoms if rng.random() < 0.25}
    check_every_verb(mln, objects, given, rng, seed, may_name=flat)


@pytest.mark.parametrize("is_hard", [False, True])
@pytest.mark.parametrize("rarity", [7.0, 60.0])
def test_everyone_has_a_friend_however_rare_friends_are(rarity, is_hard):
    # Inclusion and exclusion would cancel in hundreds of digits, or in tens of thousands.
    n, k, rule = 1000, np.arange(1001), "EXIST y Friends(x, y)"
    formulas = ["Smokes(x)", "Friends(x, y)", "Friends(x, y) ^ Smokes(x) ^ Smokes(y)", rule][: 4 - is_hard]
    weights = np.array([-0.5, -rarity, 0.3, rarity - 5])[: len(formulas)]
    mln = pj.MarkovLogic(
        ["Smokes(person)", "Friends(person, person)"], formulas, weights, hard=[rule] * is_hard
    )

    def closed_form(weights):
        usual, among_smokers = np.log1p(np.exp([weights[1], weights[1] + weights[2]]))
        rows = np.expm1([k * among_smokers + (n - k) * usual, n * usual + 0 * k])
        smoker, other = np.log(rows) if is_hard else np.log1p(np.exp(weights[3]) * rows)
        return (
            -gammaln(k + 1)
            - gammaln(n - k + 1)
            + gammaln(n + 1)
            + k * (weights[0] + smoker)
            + (n - k) * other
        )

    total = logsumexp(closed_form(weights))
    steps = 1e-5 * np.eye(len(weights))
    slopes = [
        (logsumexp(closed_form(weights + h)) - logsumexp(closed_form(weights - h))) / 2e-5 for h in steps
    ]
    assert_allclose(mln.log_partition(THOUSAND), total, rtol=1e-12)
    assert_allclose(jax.grad(lambda mln: mln.log_partition(THOUSAND))(mln).weights, slopes, rtol=1e-5)
    found = mln.marginals(THOUSAND)
    assert_allclose([found[name][True].sum() for name in ("Smokes", "Friends")], slopes[:2], rtol=1e-7)
    assert_allclose(mln.query(THOUSAND, "Friends(0,1)")[True], found["Friends"][True][0, 1], rtol=1e-9)


@pytest.mark.slow
def test_quantifiers_under_a_trace(searching):
    people, scores = {"person": 3}, np.random.default_rng(0).normal(size=(2, 3, 2))
    mln = pj.MarkovLogic(
        SMOKERS.predicates, SMOKERS.formulas, [0.5, -2.0], hard=["Smokes(x) => EXIST y Friends(x, y)"]
    )

    def friends(weights, scores):
        found = mln.with_weights(weights).marginals(people, log_likelihood={"Cancer": scores})
        return found["Friends"][True][..., 0, 1].sum()

    value, slope = jax.jit(lambda w, s: jax.jvp(friends, (w, s), (w, s)))(mln.weights, scores)
    up, down = (friends(mln.weights * by, scores * by) for by in (1 + 1e-6, 1 - 1e-6))
    assert_allclose([value, slope], [(up + down) / 2, (up - down) / 2e-6], rtol=1e-5)
    draws = jax.jit(lambda mln, key: mln.sample(people, 2000, seed=key))(mln, jax.random.key(0))
    assert_allclose(draws.to_cases().codes.mean(0), mln.marginals(people).flat[1::2], atol=0.05)


def smokers(weights, n):
    """For each number of smokers, ln of the weight of all worlds that have it."""
    k, (a, c) = np.arange(n + 1), np.exp(weights)
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    own = k * np.log(a + 1) + (n - k) * np.log(2 * a)
    return ways + own + (k**2 + (n - k) ** 2) * np.log(2 * c) + 2 * k * (n - k) * np.log(c + 1)


@pytest.mark.parametrize("weights", [(1.5, 1.1), (0.3, 0.002)])
def test_a_thousand_smokers_equal_the_closed_form(weights):
    mln, k, n = SMOKERS.with_weights(weights), np.arange(1001), 1000
    total = logsumexp(logs := smokers(weights, n))
    shares, differing = np.exp(logs - total), 2 * k * (n - k)
    assert_allclose(mln.log_partition(THOUSAND), total, rtol=1e-14)
    found, log_smokes = mln.marginals(THOUSAND), logsumexp(logs[1:] - total, b=k[1:] / n)
    assert_allclose(found["Smokes"].log_values[:, 1], log_smokes, rtol=1e-8)
    friends = 0.5 + shares @ differing / (n * (n - 1)) * (expit(-weights[1]) - 0.5)
    assert_allclose(found["Friends"][True], np.where(np.eye(n), 0.5, friends), rtol=1e-8)
    assert_allclose(mln.log_prob(THOUSAND, {"Smokes(7)": True}), log_smokes, rtol=1e-8)
    pair = mln.query(THOUSAND, ["Smokes(1)", "Smokes(2)"]).log_values
    assert_allclose(pair[1, 1], logsumexp(logs - total, b=k * (k - 1) / (n * (n - 1))), rtol=1e-8)
    # Float32 could not tell these two totals apart.
    traced = jax.jit(lambda mln: mln.log_prob(THOUSAND, {"Smokes(7)": True}))(mln)
    assert_allclose(traced, log_smokes, rtol=1e-5)
    slopes = jax.jit(jax.grad(lambda mln: mln.log_partition(THOUSAND)))(mln).weights
    false = [shares @ k * expit(-weights[0]), shares @ differing * expit(-weights[1])]
    assert_allclose(slopes, np.subtract([n, n * n], false), rtol=1e-6)
    assert_allclose(jax.grad(lambda mln: mln.log_partition(THOUSAND))(mln).weights, slopes, rtol=1e-6)


@pytest.mark.slow
def test_second_derivatives_are_the_covariances_of_the_counts():
    def log_prob(weights):
        return SMOKERS.with_weights(weights).log_prob({"person": 30}, {"Cancer(0)": True})

    start, move = np.array([1.5, 0.01]), np.array([1e-2, 1e-4])
    bend = log_prob(start + move) - 2 * log_prob(start) + log_prob(start - move)
    assert_allclose(move @ np.asarray(jax.jit(jax.hessian(log_prob))(start)) @ move, bend, rtol=1e-3)


def test_worlds_with_their_own_evidence(counting):
    people, rng = {"person": 4}, np.random.default_rng(0)
    mln = pj.MarkovLogic(SMOKERS.predicates, SMOKERS.formulas, [0.5, -0.7], hard=["Cancer(x) => Smokes(x)"])
    given = {"Smokes": [[False, None, None, None]] * 3, "Cancer": rng.choice([None, False, True], (3, 4))}
    given["Cancer"][:, 0] = None, True, False
    seen, weights = mln.encode(people, given), rng.random((3, 4, 2))
    with pytest.warns(pj.ImpossibleRowsWarning, match="1 of 3"):
        soft = {f"Smokes({at})": weights[:, at] for at in range(4)}
        expected = mln.ground(people).marginals(seen.to_cases(), likelihood=soft).flat
    for settings in {}, {"memory_limit": 50_000}, {"executor": "jax", "dtype": "float32"}:
        with pj.options(**settings), pytest.warns(pj.ImpossibleRowsWarning, match="1 of 3 worlds"):
            found = mln.marginals(people, seen, likelihood={"Smokes": weights}).flat
        assert found.dtype == settings.get("dtype", "float64")
        assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
def test_traced_evidence_and_derivatives(counting):
    people, rng = {"person": 3}, np.random.default_rng(1)
    mln = pj.MarkovLogic(
        SMOKERS.predicates, SMOKERS.formulas, [0.5, -0.7], hard=["Friends(x, y) => Smokes(x)"]
    )
    seen, scores = mln.encode(people, {"Cancer": [True, None, False]}), rng.normal(size=(2, 3, 2))

    def counted(mln, scores, seen):
        found = mln.marginals(people, seen, log_likelihood={"Smokes": scores})
        best = mln.most_probable(people, seen, log_likelihood={"Smokes": scores})
        return found["Friends"][True][0, 1] + found["Cancer"].log_values[1, 0] + best.log_prob

    def grounded(weights, scores):
        network, cases = mln.with_weights(weights).ground(people), seen.to_cases()
        soft = {"log_likelihood": {f"Smokes({at})": scores[at] for at in range(3)}}
        found, best = network.marginals(cases, **soft), network.most_probable(cases, **soft)
        return found["Friends(0,1)"][True] + found["Cancer(1)"].log_values[0] + best.log_prob

    values, (by_model, by_scores) = jax.jit(jax.vmap(jax.value_and_grad(counted, (0, 1)), (None, 0, None)))(
        mln, scores, seen
    )
    for at, own in enumerate(scores):
        value, move, tilt = grounded(mln.weights, own), rng.normal(size=2), rng.normal(size=(3, 2))
        slope = (grounded(mln.weights + 1e-7 * move, own + 1e-7 * tilt) - value) / 1e-7
        assert_allclose(values[at], value, rtol=1e-5)
        assert_allclose(by_model.weights[at] @ move + (by_scores[at] * tilt).sum(), slope, rtol=1e-4)
    draws = jax.jit(lambda mln, seen, key: mln.sample(people, 2000, seen, seed=key))(
        mln, seen, jax.random.key(0)
    )
    assert_allclose(draws.to_cases().codes.mean(0), mln.marginals(people, seen).flat[1::2], atol=0.05)
    wrong = jax.tree.map(lambda codes: codes + 2, seen)
    assert np.isnan(jax.jit(lambda seen: mln.log_partition(people, seen))(wrong))


@pytest.mark.slow
def test_a_likelihood_of_zero_has_its_derivative():
    def slopes(n):
        weights = np.ones((n, 2))
        weights[0, 1] = 0
        return jax.jit(jax.grad(lambda w: SMOKERS.log_partition({"person": n}, likelihood={"Cancer": w})))(
            weights
        )

    for n in 4, 500:
        odds = SMOKERS.query({"person": n}, "Cancer(0)").values
        assert_allclose(slopes(n)[0], [1, odds[1] / odds[0]], rtol=1e-5)


@pytest.mark.slow
def test_counted_posteriors_have_a_first_derivative_by_a_likelihood_of_zero(counting):
    def answers(zero):
        weights = np.array([[1, 0], [2, 1], [1, 0]]) + zero * np.array([[0, 1], [0, 0], [0, 1]])
        found = SMOKERS.marginals(
            {"person": 3}, {"Smokes(2)": False}, likelihood={"Smokes": weights}, attributes="Smokes"
        )
        return found["Smokes"].values, found["Smokes"].log_values[1]

    for found, up, down in zip(jax.jit(jax.jacfwd(answers))(0.0), answers(1e-8), answers(0.0)):
        assert_allclose(found, (up - down) / 1e-8, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_counting_has_second_derivatives_by_likelihoods_of_zero(counting):
    # The rule makes two zeros count together that do not count alone.
    mln = pj.MarkovLogic(["P(person)", "Q(person)"], ["P(x) ^ P(y)"], [0.4], hard=["P(x) <=> Q(x)"])

    def answers(zero):
        weights = np.array([[1, 0], [2, 1], [1, 0]]) + zero * np.array([[0, 1], [0, 1], [0, 2]])
        own, soft = mln.with_weights(mln.weights + zero), {"P": weights, "Q": weights[np.array([0, 1, 1])]}
        found = own.marginals({"person": 3}, likelihood=soft, attributes="P")["P"]
        return jax.numpy.append(found[True], found.log_values[1, 0])

    with jax.enable_x64():
        near = np.array([answers(1e-4 * step) for step in range(4)])
    found = jax.jit(jax.jacfwd(jax.jacfwd(answers)))(0.0)
    assert_allclose(found, np.array([2, -5, 4, -1]) @ near / 1e-8, rtol=1e-4)


def test_a_joint_posterior_in_several_worlds_of_which_one_is_impossible(counting):
    people, asked, weights = {"person": 3}, ["Smokes(1)", "Cancer(0)"], np.ones((2, 3, 2))
    weights[1, 2] = 0
    with pytest.warns(pj.ImpossibleRowsWarning):
        found = SMOKERS.query(people, asked, likelihood={"Smokes": weights})
    assert_allclose(found.values, [SMOKERS.ground(people).query(asked).values, np.full((2, 2), np.nan)])


def test_small_classes_may_be_quantified_exclusive_or_a_third_variable(counting):
    mln = pj.MarkovLogic(
        ["Votes(person, party!)", "Friends(person, person)", "Likes(person, party)"],
        ["Friends(x, y) ^ Votes(x, p) => Votes(y, p)", "Votes(x, Red)", "EXIST p Likes(x, p) ^ !Votes(x, p)"],
        [0.4, 0.3, -1],
        hard=["FORALL x, y Friends(x, y) => Friends(y, x)"],
    )
    objects, given = {"person": 4, "party": ["Red", "Blue", "Green"]}, {"Votes(0,Blue)": False}
    found = mln.marginals(objects, given).flat
    assert_allclose(found, mln.ground(objects).marginals(given).flat[: len(found)], rtol=1e-10)
    assert mln.plan({**objects, "person": 100}).width == 2


def test_evidence_on_many_pairs_is_grounded_and_divided_by_the_counted_total():
    people, mln = {"person": 40}, SMOKERS.with_weights([0.5, 0.05])
    given = {"Friends": np.eye(40, k=1, dtype=bool)}
    expected = mln.log_partition(people, given) - logsumexp(smokers(mln.weights, 40))
    assert_allclose(mln.log_prob(people, given), expected)


def test_the_cheaper_way_is_chosen():
    # Sixteen cells, but no more than the objects' own atoms tie the ground network together.
    mln = pj.MarkovLogic(
        [*[f"{name}(person)" for name in "ABCD"], "F(person, person)"],
        [f"{name}(x) ^ F(x, y)" for name in "ABCD"],
        [0.1, 0.2, 0.3, 0.4],
    )
    assert mln.plan({"person": 9}).flops == mln.ground({"person": 9}).plan().flops
    assert_allclose(mln.log_partition({"person": 9}), mln.ground({"person": 9}).log_partition())
    summary = SMOKERS.plan(THOUSAND)
    assert summary.feasible and summary.width == 1 and summary.flops < 10**5
    assert not mln.plan(THOUSAND).feasible
    with pytest.raises(pj.TooLarge, match="sharing out 1,000 of person among 16 cells would take about 2"):
        mln.log_partition(THOUSAND)
    with pj.options(memory_limit=10_000), pytest.raises(pj.TooLarge, match=r"counted.* can be spared"):
        SMOKERS.log_partition(THOUSAND)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("F(x, y) ^ F(y, z) => F(x, z)", r"F\(x, z\) has more than two variables"),
        ("EXIST z F(x, z) ^ F(z, y)", "has more than two variables"),
    ],
)
def test_a_refusal_says_why_the_objects_cannot_be_counted(formula, reason):
    mln = pj.MarkovLogic(["F(person, person)"], [formula])
    with pytest.raises(pj.TooLarge, match=rf"pj\.approximate.* counted instead: .*{reason}"):
        mln.log_partition({"person": 2000})


def test_a_refusal_names_the_evidence_or_the_question_that_prevents_counting():
    people, friends = {"person": 40}, np.where(np.eye(40, k=1), True, None)
    with pytest.raises(pj.TooLarge, match="evidence on Friends of many pairs"):
        SMOKERS.log_partition(people, {"Friends": friends})
    with pytest.raises(pj.TooLarge, match="counting does not take k="):
        SMOKERS.most_probable(THOUSAND, k=2)


@pytest.mark.parametrize("hidden", [(), "Friends", "Smokes"])
def test_fit_counts(hidden):
    people, truth = {"person": 60}, SMOKERS.with_weights([1.0, 0.03])
    worlds = truth.sample(people, 2, seed=0)
    seen = truth.encode(people, {name: worlds[name] for name in worlds if name != hidden})
    if hidden == "Smokes":
        # Its Friends would tie all the hidden atoms together.
        hidden, seen = ["Smokes", "Friends"], truth.encode(people, {"Cancer": worlds["Cancer"]})
    fit = SMOKERS.with_weights([0.5, 0.01]).fit(seen, hidden=hidden, l2=1.0)

    def objective(weights):
        return SMOKERS.with_weights(weights).log_prob(people, seen).sum() - weights @ weights / 2

    steps = np.diag([1e-3, 1e-4])
    assert fit.converged
    assert objective(fit.model.weights) > max(
        objective(fit.model.weights + step) for step in [*steps, *-steps]
    )


@pytest.mark.parametrize("weight", [1e9, 1e30])
def test_a_huge_weight_is_a_hard_formula(weight):
    """Then either all smoke, and any friendships will do, or none does; the rest weigh under 2^-299 as much."""
    mln = pj.MarkovLogic(["S(p)", "F(p, p)"], ["S(x) ^ F(x, y) => S(y)", "S(x)"], [weight, -0.001])
    assert_allclose(mln.marginals({"p": 300}, attributes="S")["S"][True], expit(-0.3), atol=1e-9)
    assert_allclose(mln.log_prob({"p": 300}, {"S": [True] + [None] * 299}), np.log(expit(-0.3)), atol=1e-9)
    assert_allclose(mln.log_partition({"p": 300}), 300**2 * (weight + np.log(2)))


@pytest.mark.parametrize("formula", ["EXIST y F(x, y) ^ S(y)", "S(x) => EXIST y F(x, y)", "EXIST x S(x)"])
def test_so_it_is_on_a_quantifier(formula):
    heavy = pj.MarkovLogic(["S(p)", "F(p, p)"], [formula, "S(x)"], [1e30, -0.5])
    hard = pj.MarkovLogic(["S(p)", "F(p, p)"], ["S(x)"], [-0.5], hard=[formula])
    people, first = {"p": 40}, {"S": [True] + [None] * 39}
    right = hard.log_prob(people, first)
    assert_allclose(heavy.log_prob(people, first), right, 1e-10)
    assert_allclose(heavy.marginals(people, attributes="S")["S"][True], np.exp(right), 1e-10)


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_huge_weight_cancels_from_the_probability_of_many_pairs(traced):
    world = {"S": [True] * 100, "F": np.random.default_rng(0).random((100, 100)) < 0.5}

    def log_prob(weights):
        mln = pj.MarkovLogic(["S(p)", "F(p, p)"], ["S(x) ^ F(x, y) => S(y)", "S(x)"], weights)
        return mln.log_prob({"p": 100}, world)

    both = jax.jit(jax.value_and_grad(log_prob))
    for weights in np.array([[1e4, -0.01], [1e9, -0.01], [1e30, -0.01]]):
        found = both(weights)[0] if traced else log_prob(weights)
        assert_allclose(found, np.log(expit(-1)) - 100**2 * np.log(2), 1e-6)
        if traced:
            assert_allclose(both(weights)[1], [0, 100 * expit(1)], 1e-5, 1e-2)


@pytest.mark.slow
def test_the_probability_of_many_pairs_is_refused_where_huge_weights_contradict():
    mln = pj.MarkovLogic(["F(p, p)"], ["F(x, y)", "!F(x, y)"], [1e30, 1e30])
    assert_allclose(mln.log_partition({"p": 1000}), 1e36)
    with pytest.raises(pj.TooLarge, match="every world would pay"):
        mln.log_prob({"p": 1000}, {"F": np.tri(1000, dtype=bool)})
