"""Guards, aggregates, influence, cycles and uncertain structure, against their definitions."""

from collections import Counter
from itertools import product

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from pgmjax import PRM, Attribute, Related, Skeleton, TableCPD
from tests.enumeration import log_weights, posterior
from tests.sweeps import sweep

X, Y = Attribute("X", "cause"), Attribute("Y", "effect")
PRIOR, OUTCOME = TableCPD("X(v)", [], [0.7, 0.3]), [[0.8, 0.2], [0.1, 0.9]]


def with_parent(related, table=OUTCOME):
    return PRM([X, Y], [PRIOR, TableCPD("Y(u)", [related], table)])


def staircase(count):
    """Effect i is linked to the first i causes."""
    links = [(u, v) for u in range(count + 1) for v in range(u)]
    return Skeleton({"cause": count, "effect": count + 1}, relations={"Link(effect, cause)": links})


def family_line(mothers, people=3):
    mother = Related("Trait(v)", where="Mother(v, u)", empty="founder")
    rows = {"founder": [0.7, 0.3], 0: [0.9, 0.1], 1: [0.2, 0.8]}
    skeleton = Skeleton({"person": people}, relations={"Mother(person, person)": mothers})
    return PRM([Attribute("Trait", "person")], [TableCPD("Trait(u)", [mother], rows)]), skeleton


def test_exists_for_each_number_of_related_objects():
    model, skeleton = with_parent(Related("X(v)", where="Link(u, v)", aggregate="exists")), staircase(12)
    expected = 0.9 - 0.7 * 0.7 ** np.arange(13)
    assert_allclose(expected[:4], [0.2, 0.41, 0.557, 0.6599])
    network = model.ground(skeleton)
    assert_allclose([network.query(f"Y({u})")[1] for u in range(13)], expected)
    assert_allclose(model.marginals(skeleton)["Y"][1], expected)
    assert set(network.graph.pred["Y(12)"]) == {f"X({v})" for v in range(12)}
    assert len(network.variables) == 25 and model.size(skeleton).slots == 25 + network.graph.number_of_edges()


STATES = (0.2, 0, 0.1)
DEFINITIONS = {
    "count": (lambda xs: xs.count(0.1), {"on": 0.1}),
    "exists": (lambda xs: 0.2 in xs, {"on": 0.2}),
    "sum": (lambda xs: round(sum(xs), 9), {}),
    "mean": (lambda xs: round(sum(xs) * 10) / (10 * len(xs)) if xs else "none", {"empty": "none"}),
    "max": (lambda xs: max(xs, default="none"), {"empty": "none"}),
    "min": (lambda xs: min(xs, default=0.2), {"empty": 0.2}),
    "mode": (lambda xs: max(STATES, key=Counter(xs).__getitem__) if xs else "none", {"empty": "none"}),
    "sum in bins": (lambda xs: int(sum(xs) > 0.09) + int(sum(xs) > 0.29), {"bins": [0.1, 0.3]}),
    "count in bins": (lambda xs: int(xs.count(0) >= 2), {"bins": [2], "on": 0}),
    "mean in bins": (lambda xs: int(np.mean(xs) > 0.0999) if xs else 0, {"bins": [0.1], "empty": 0}),
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("random", [False, True])
def test_an_aggregate_is_its_definition(name, random):
    (define, options), rng = DEFINITIONS[name], np.random.default_rng(0)
    # Effect 2 reaches cause 0 along two paths, and so counts it twice.
    paths = [(1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 0, 1), (2, 0, 2)]
    labels = list(dict.fromkeys(define(list(xs)) for n in range(5) for xs in product(STATES, repeat=n)))
    labels = sorted(labels) if "bins" in name else labels
    rows = dict(zip(labels, rng.dirichlet([1, 1], len(labels))))
    where = "Path(u, w, v)" + " and (Open(v) or v == 2)" * random
    related = Related("X(v)", where=where, aggregate=name.split()[0], **options)
    prior, opened = np.array([0.2, 0.3, 0.5]), np.array([0.4, 0.6])
    model = PRM(
        [Attribute("X", "cause", STATES), Attribute("Open", "cause"), Y],
        [TableCPD("X(v)", [], prior), TableCPD("Open(v)", [], opened), TableCPD("Y(u)", [related], rows)],
    )
    skeleton = Skeleton({"cause": 3, "effect": 3, "way": 2}, relations={"Path(effect, way, cause)": paths})
    expected = np.zeros((3, 3, 3, 2, 2, 2, 2, 2, 2))
    for state in np.ndindex(expected.shape[:6]):
        xs, gates = state[:3], state[3:]
        kept = [(u, v) for u, _, v in paths if not random or gates[v] or v == 2]
        ys = [rows[define([STATES[xs[v]] for u, v in kept if u == child])] for child in range(3)]
        expected[state] = prior[list(xs)].prod() * opened[list(gates)].prod() * np.einsum("i,j,k", *ys)
    network = model.ground(skeleton)
    assert_allclose(np.exp(log_weights(network)), expected)
    assert ("Open(0)" in network.graph.pred["Y(2)"]) == random and "Open(2)" not in network.graph.pred["Y(2)"]
    given = {"Y(1)": 0, "Y(2)": 1}
    exact = posterior(network, ["X(0)", "Open(1)"], given)
    assert_allclose(network.query(["X(0)", "Open(1)"], given).values, exact)
    assert_allclose(model.query(skeleton, ["X(0)", "Open(1)"], given).values, exact)
    best = np.log(expected[..., 0, 1].max() / expected[..., 0, 1].sum())
    assert_allclose(
        [model.most_probable(skeleton, given).log_prob, network.most_probable(given).log_prob], best
    )


INFLUENCES = {
    "or": lambda parents, n: pj.NoisyOr("Y(u)", parents, [0.3] + [0.8] * n, leak=0.1),
    "or, active at 0": lambda parents, n: pj.NoisyOr("Y(u)", parents, [0.3] + [0.8] * n, leak=0.1, on=0),
    "and": lambda parents, n: pj.NoisyAnd("Y(u)", parents, [0.3] + [0.8] * n, leak=0.1),
    "max": lambda parents, n: pj.NoisyMax("Y(u)", parents, [[0.5, 0.5]] + [[[0.9, 0.1], [0.3, 0.7]]] * n),
    "xor": lambda parents, n: pj.SymmetricCPD("Y(u)", parents, "xor", [[1, 0], [0.2, 0.8]]),
    "count": lambda parents, n: pj.SymmetricCPD(
        "Y(u)", parents, "count", output=lambda z: z >= 2, states={"Y(u)": [0, 1]}
    ),
}


@pytest.mark.parametrize("name", INFLUENCES)
def test_symmetric_influence_takes_any_number_of_parents(name):
    related = Related("X(v)", where="Link(u, v) and (v != 1 or Open)")
    roots = [TableCPD("Open", [], [0.5, 0.5]), TableCPD("Z(u)", [], [0.5, 0.5])]
    attributes = [X, Y, Attribute("Open"), Attribute("Z", "effect")]
    model, skeleton = PRM(attributes, [PRIOR, *roots, INFLUENCES[name](["Z(u)", related], 1)]), staircase(6)
    network = model.ground(skeleton)
    for u, gate in product([0, 1, 2, 6], range(2)):
        parents = [f"Z({u})", *[f"X({v})" for v in range(u) if v != 1 or gate]]
        expected = INFLUENCES[name](parents, len(parents) - 1).values
        joint = network.query([*parents, f"Y({u})"], {"Open": gate}).values
        assert_allclose(joint / joint.sum(-1, keepdims=True), expected, atol=1e-12)
    given = {"Y(6)": 1, "Y(2)": 0}
    assert model.log_prob(skeleton, given) == pytest.approx(network.log_prob(given))


def test_a_random_reference_selects_its_parent():
    professors = [f"p{i}" for i in range(30)]
    choice = np.random.default_rng(0).dirichlet(np.ones(30))
    fame = Related("Famous(p)", where="Advisor(s) == p")
    model = PRM(
        [
            Attribute("Famous", "professor"),
            Attribute("Advisor", "student", professors),
            Attribute("Hired", "student"),
        ],
        [
            TableCPD("Famous(p)", [], [0.7, 0.3]),
            TableCPD("Advisor(s)", [], choice),
            TableCPD("Hired(s)", [fame], OUTCOME),
        ],
    )
    objects = {"professor": professors, "student": ["a", "b"]}
    network = model.ground(objects)
    assert len(network.graph.pred["Hired(a)"]) == 31
    assert set(model.graph.edges) == {("Famous", "Hired"), ("Advisor", "Hired")}
    same, both = choice @ choice, {"Hired(a)": 1, "Hired(b)": 1}
    expected = same * (0.7 * 0.2**2 + 0.3 * 0.9**2) + (1 - same) * 0.41**2
    assert_allclose(np.exp([network.log_prob(both), model.log_prob(objects, both)]), expected)
    assert network.query("Hired(a)", {"Advisor(a)": "p7", "Famous(p7)": 1})[1] == pytest.approx(0.9)
    with pytest.raises(pj.ModelError, match=r"grounding Hired\(a\).*empty="):
        model.ground({**objects, "professor": professors[1:]})


def test_a_template_cycle_proves_nothing_and_a_ground_one_is_reported():
    model, skeleton = family_line([(0, 1), (1, 2)])
    assert list(model.graph.edges) == [("Trait", "Trait")]
    assert_allclose(model.marginals(skeleton)["Trait"][1], [0.3, 0.31, 0.317])
    assert list(model.ground(skeleton).graph.edges) == [("Trait(0)", "Trait(1)"), ("Trait(1)", "Trait(2)")]
    for mothers in [(0, 1), (1, 0)], [(2, 2)], [(1, 0), (1, 2), (2, 3), (3, 1)]:
        with pytest.raises(pj.ModelError, match="cycle") as caught:
            model.ground(family_line(mothers, 4)[1])
        cycle = [int(name[-2]) for name in str(caught.value).split(": ")[1].split(" -> ")]
        assert cycle[0] == cycle[-1] and len(cycle) > 1 and set(zip(cycle, cycle[1:])) <= set(mothers)  # noqa: RUF007


def test_a_large_pedigree_is_a_few_blocks_and_ancestors_can_be_grounded_alone():
    children = np.arange(1, 10**5)
    model, skeleton = family_line(np.stack([(children - 1) // 2, children], 1), 10**5)
    assert len(jax.tree.leaves(model.ground(skeleton))) == 2
    part = model.ground(skeleton, ancestors_of=["Trait(6)", "Trait(1)"])
    assert part.variables == ["Trait(0)", "Trait(1)", "Trait(2)", "Trait(6)"]
    assert part.query("Trait(6)")[1] == pytest.approx(0.317)


@pytest.mark.slow
def test_tied_gradients_pass_through_grounding():
    def build(prior, outcome, probs):
        count = Related("X(v)", where="Link(u, v)", aggregate="count", bins=[2])
        gate = pj.NoisyOr("Z(u)", [Related("X(v)", where="Link(u, v)")], probs, leak=0.1)
        cpds = [TableCPD("X(v)", [], prior), TableCPD("Y(u)", [count], outcome), gate]
        return PRM([X, Y, Attribute("Z", "effect")], cpds)

    links = [(0, v) for v in range(6)] + [(1, 0), (1, 1)]
    skeleton = Skeleton({"cause": 6, "effect": 2}, relations={"Link(effect, cause)": links})
    given = {"Y(0)": 1, "Y(1)": 0, "Z(0)": 1}
    point = np.array([0.7, 0.3]), np.array(OUTCOME), np.array([0.6])
    step = np.array([1, -1]), np.array([[-1, 1], [2, -2]]), np.array([1])
    ends = [build(*[p + h * s for p, s in zip(point, step)]).log_prob(skeleton, given) for h in (-1e-6, 1e-6)]
    for score in lambda m: m.ground(skeleton).log_prob(given), lambda m: m.log_prob(skeleton, given):
        x, y, z = jax.jit(jax.grad(score))(build(*point)).cpds.values()
        slope = sum((g * s).sum() for g, s in zip([x.parameters, y.parameters, z.parameters["probs"]], step))
        assert slope == pytest.approx((ends[1] - ends[0]) / 2e-6, rel=1e-4)


def test_an_uncertain_number_of_objects_is_a_mixture():
    model = with_parent(Related("X(v)", aggregate="exists"))
    skeletons = [{"cause": count, "effect": 1} for count in (1, 2)]
    mixture = pj.SkeletonMixture(model, skeletons, [0.5, 0.5])
    assert mixture.query("Y(0)")[1] == pytest.approx(0.4835)
    assert mixture.states["X(1)"] == (0, 1, "absent")
    second = [[0, 0, 1], [0.7, 0.3, 0]]
    written_out = pj.BayesianNetwork(
        [
            TableCPD("skeleton", [], [0.5, 0.5]),
            TableCPD("X(0)", [], [0.7, 0.3]),
            TableCPD("X(1)", ["skeleton"], second),
            TableCPD("Y(0)", ["X(0)", "X(1)"], np.array(OUTCOME)[[[0, 1, 0], [1, 1, 1]]]),
        ],
        mixture.states,
    )
    frame = pd.DataFrame({"Y(0)": [1, 1, 0, None], "X(1)": [None, "absent", 1, None]})
    soft = {"X(1)": [0.2, 0.9, 0.5], "skeleton": [0.3, 0.4]}
    for given, likelihood in (frame, None), ({"Y(0)": 1}, soft), ({"skeleton": 1}, None):
        ours, theirs = (
            [
                each.log_prob(given, likelihood=likelihood),
                each.query(["X(1)", "skeleton", "X(0)"], given, likelihood=likelihood).values,
                each.marginals(given, likelihood=likelihood).to_pandas(),
                each.most_probable(given, likelihood=likelihood).log_prob,
                each.most_probable(given, likelihood=likelihood).cases.codes,
                each.most_probable(given, variables=["X(1)", "X(0)"], likelihood=likelihood).cases.codes,
            ]
            for each in (mixture, written_out)
        )
        for mine, reference in zip(ours, theirs):
            assert_allclose(mine, reference, atol=1e-12)
    draws = mixture.sample(4000, {"Y(0)": 1}, seed=0).to_pandas()
    assert_allclose(
        draws["X(1)"].value_counts(normalize=True, sort=False),
        mixture.query("X(1)", {"Y(0)": 1}).values,
        atol=0.03,
    )
    with pytest.raises(pj.ImpossibleEvidence):
        mixture.query("Y(0)", {"skeleton": 0, "X(1)": 1})


@pytest.mark.slow
def test_a_mixtures_gradient_survives_skeletons_that_are_ruled_out():
    def build(prior, probs):
        model = PRM(
            [X, Y],
            [
                TableCPD("X(v)", [], prior),
                TableCPD("Y(u)", [Related("X(v)", aggregate="count", bins=[2])], np.eye(2)),
            ],
        )
        return pj.SkeletonMixture(model, [{"cause": count, "effect": 1} for count in (1, 2, 3)], probs)

    def written_out(prior, probs):
        p = prior[1] / prior.sum()
        return jax.numpy.log((probs[1] * p**2 + probs[2] * (3 * p**2 - 2 * p**3)) / probs.sum())

    point = np.array([0.7, 0.3]), np.array([0.5, 0.5, 0])
    found = jax.jit(jax.grad(lambda mixture: mixture.log_prob({"Y(0)": 1})))(build(*point))
    expected = jax.jit(jax.grad(written_out, (0, 1)))(*point)
    assert_allclose(found.template.cpd("X").parameters, expected[0], rtol=1e-5)
    assert_allclose(found.probs, expected[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: with_parent("X(v)"), r"arguments that the child lacks \(v\)"),
        (lambda: with_parent(Related("X(v)", aggregate="cuont")), "Did you mean 'count'"),
        (lambda: with_parent(Related("X(v)", aggregate="count", bins=[2, 1])), "ascending"),
        (lambda: with_parent(Related("X(v)", aggregate="count", bins=[1, 2])), "3 states"),
        (lambda: PRM([X, Y], [PRIOR]), "Y needs one CPD"),
        (lambda: PRM([X], [TableCPD("X('a')", [], [1, 0])]), "a different logical variable"),
        (
            lambda: with_parent(Related("X(v)", aggregate="count")).ground(staircase(2)),
            r"Y\(0\).*2 is not a state",
        ),
        (lambda: with_parent(Related("X(v)")).ground(staircase(2)), "needs an aggregate="),
        (
            lambda: with_parent(Related("X(v)", where="Link(u, v)", aggregate="max")).ground(staircase(2)),
            "empty=",
        ),
        (
            lambda: with_parent(Related("X(v)", where="X(v) == 5", aggregate="exists")).ground(staircase(2)),
            "5 is not",
        ),
        (lambda: pj.SkeletonMixture(with_parent("X(0)"), [staircase(1)], [0.5, 0.5]), "a probability each"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(pj.ModelError, match=message):
        build()


@pytest.mark.parametrize("kind", sweep(["table", "leak", "likelihood"], 1))
@pytest.mark.slow
def test_a_mixtures_derivative_by_a_zero_that_rules_out_a_skeleton(kind):
    def log_prob(numbers, counts):
        zero, strength, prior = numbers
        related = Related("X(v)", aggregate="exists" if kind != "leak" else None)
        if kind == "leak":
            cpd = pj.NoisyOr("Y(u)", [related], [strength], leak=zero)
        else:
            first = [1 - zero, zero] if kind == "table" else [1, 0]
            cpd = TableCPD("Y(u)", [related], [first, [1 - strength, strength]])
        model = PRM([X, Y], [TableCPD("X(v)", [], [1 - prior, prior]), cpd])
        mixture = pj.SkeletonMixture(model, [{"cause": count, "effect": 1} for count in counts], [0.5, 0.5])
        return mixture.log_prob(likelihood={"Y(0)": [zero if kind == "likelihood" else 0, 1]})

    # With no cause Y is never 1, so the probability is strength * prior / 2.
    slopes = jax.jit(jax.grad(log_prob), static_argnums=1)
    by_zero = {"table": 1.7, "leak": 1.76, "likelihood": 1.76}[kind] / 0.24
    assert_allclose(slopes(np.array([0, 0.8, 0.3]), (0, 1)), [by_zero, 1 / 0.8, 1 / 0.3], rtol=1e-5)
    if kind == "table":
        assert_allclose(slopes(np.array([0, 0.8, 0.3]), (1, 2))[0], (0.7 + 0.49) / 0.8 / 0.81, rtol=1e-5)


@pytest.mark.slow
def test_a_skeleton_that_is_ruled_out_moves_the_posteriors():
    def answers(zero):
        cpd = TableCPD("Y(u)", [Related("X(v)", aggregate="exists")], [[1 - zero, zero], [0.2, 0.8]])
        model = PRM([X, Y], [TableCPD("X(v)", [], [0.7, 0.3]), cpd])
        skeletons = [{"cause": 1, "effect": 1}, {"cause": 0, "effect": 2}]
        mixture = pj.SkeletonMixture(model, skeletons, [0.4, 0.6])
        found = mixture.marginals(pj.Cases(["Y(0)"], np.array([[1], [0]])))
        return found["skeleton"].log_values[:, 0], found.flat

    # The concrete answers are in float64.
    expected = (answers(1e-8)[1] - answers(0.0)[1]) / 1e-8
    logs, flat = jax.jit(jax.jacfwd(answers))(0.0)
    assert_allclose(flat, expected, rtol=1e-4, atol=1e-5)
    assert_allclose(logs, expected[:, 0] / answers(0.0)[1][:, 0], rtol=1e-4)


@pytest.mark.slow
def test_a_mixtures_posterior_below_the_range_of_floats_has_a_derivative_by_a_zero():
    def logs(zero):
        rows = [[1 - zero, zero], [0.2, 0.8]]
        model = PRM([X, Y], [PRIOR, TableCPD("Y(u)", [Related("X(v)", aggregate="exists")], rows)])
        mixture = pj.SkeletonMixture(model, [{"cause": count, "effect": 2} for count in (1, 0)], [0.5, 0.5])
        found = mixture.marginals({"Y(0)": 1}, log_likelihood={"Y(1)": [-800, 0]}, variables=["X(0)", "Y(1)"])
        return found["Y(1)"].log_values[0], found["X(0)"].log_values[1]

    slopes = np.subtract(logs(1e-8), logs(0.0)) / 1e-8
    assert logs(0.0)[0] < -790
    assert_allclose(
        jax.jit(lambda zero: jax.jvp(logs, (zero,), (1.0,))[1])(0.0), slopes, rtol=1e-3, atol=1e-4
    )


@pytest.mark.slow
def test_the_logarithms_of_a_mixtures_rare_and_impossible_states_have_derivatives_by_zeros():
    def logs(zeros):
        cpd = TableCPD("Y(u)", [Related("X(v)", aggregate="exists")], [[1 - zeros[0], zeros[0]], [0.2, 0.8]])
        model = PRM([X, Y], [TableCPD("X(v)", [], [0.7, 0.3]), cpd])
        skeletons = [{"cause": count, "effect": 1} for count in (1, 0, 2)]
        mixture = pj.SkeletonMixture(model, skeletons, [0.5, 0.5 - zeros[1], zeros[1]])
        return mixture.query("X(0)", {"Y(0)": 1}, log_likelihood={"X(0)": [0, -60, 0]}).log_values

    def rare(zero):
        model = PRM([X], [TableCPD("X(v)", [], [1, 1e-20])])
        mixture = pj.SkeletonMixture(model, [{"cause": 1}, {"cause": 2}], [1 - zero, zero])
        return mixture.query("X(0)", likelihood={"skeleton": [1, 3]}).log_values[1]

    def far(zero):
        mixture = pj.SkeletonMixture(PRM([X], [PRIOR]), [{"cause": 1}, {"cause": 2}], [1 - zero, zero])
        return mixture.log_prob(log_likelihood={"skeleton": [0, 85]})

    # "absent" is impossible, and the first state too, since X(0) alone can cause Y.
    assert np.array_equal(jax.jit(jax.jacfwd(logs))(np.zeros(2))[::2], np.zeros((2, 2)))
    # The skeleton has no bearing on X(0).
    assert_allclose(jax.jit(jax.grad(rare))(0.0), 0, atol=1e-4)
    assert_allclose(jax.jit(jax.grad(far))(0.0), np.exp(85.0), rtol=1e-4)
