"""Entropy, mutual information, KL and the distance, against enumeration and closed forms."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import entr, rel_entr

import pgmjax as pj
from pgmjax.analysis import information
from tests.enumeration import (
    log_mass,
    posterior,
    random_case,
    random_frame,
    random_likelihood,
    random_model,
    random_table,
    rows_of,
    some,
)

pytestmark = pytest.mark.filterwarnings("ignore::pgmjax.ImpossibleRowsWarning")


@pytest.fixture
def by_terms(monkeypatch):
    """Even the smallest question takes the way of large ones."""
    monkeypatch.setattr(information, "_FEW", 0)


def entropy(model, names, given=None, likelihood=None):
    return entr(posterior(model, names, given, likelihood)).sum()


def aligned(model, other, names, given=None, likelihood=None):
    """Both posteriors, in the first model's order of states."""
    other = pj.MarkovNetwork(other.factors, {**other.states, **model.states})
    return [posterior(each, names, given, likelihood) for each in (model, other)]


def distance(p, q):
    if np.isnan(p + q).any():
        return np.nan
    return np.inf if ((p > 0) != (q > 0)).any() else np.ptp(np.log(q[p > 0] / p[p > 0]))


def another(rng, model, zeros):
    """A Markov network of another structure and order of states, with a variable of its own."""
    states = {name: rng.permutation(labels).tolist() for name, labels in model.states.items()}
    states = {"hidden": [0, 1], **dict(reversed(states.items()))}
    scopes = [rng.permutation(list(states))[: rng.integers(1, 4)].tolist() for _ in states]
    tables = [random_table(rng, [len(states[name]) for name in scope], zeros) for scope in scopes]
    return pj.MarkovNetwork([pj.Factor(s, t + (not t.any())) for s, t in zip(scopes, tables)], states)


@pytest.mark.parametrize("few", [0, 10**6])
@pytest.mark.parametrize("seed", range(24))
def test_entropies_match_enumeration(seed, few, monkeypatch):
    monkeypatch.setattr(information, "_FEW", few)
    rng, model = random_model(seed)
    frame, soft = random_frame(rng, model, 3), random_likelihood(rng, model, (3,))
    cases = [(row, {name: each[at] for name, each in soft.items()}) for at, row in enumerate(rows_of(frame))]
    names = rng.permutation(model.variables).tolist()
    x, y, z = names[:2], names[2:4], names[4:5]

    def h(names):
        return np.array([entropy(model, names, *case) for case in cases])

    found = [
        model.entropy(None, frame, likelihood=soft),
        model.entropy(x, frame, conditional_on=z, likelihood=soft),
        model.mutual_information(x, y, frame, conditional_on=z, likelihood=soft),
    ]
    expected = [h(names), h(x + z) - h(z), h(x + z) + h(y + z) - h(x + y + z) - h(z)]
    np.testing.assert_allclose(found, expected, atol=1e-11)
    if log_mass(model) > -np.inf:
        assert model.entropy() == pytest.approx(entropy(model, names), abs=1e-11)


@pytest.mark.parametrize("seed", range(40))
def test_kl_and_distance_match_enumeration(seed):
    rng, model = random_model(seed, zeros=0.15 * (seed % 3 == 0))
    other, frame = another(rng, model, 0.1 * (seed % 4 == 0)), random_frame(rng, model, 3)
    soft, names = random_likelihood(rng, model), None if seed % 5 < 3 else some(rng, model, 0, 4)
    pairs = [
        aligned(model, other, model.variables if names is None else names, row, soft)
        for row in rows_of(frame)
    ]
    arguments = {"given": model.encode(frame), "variables": names, "likelihood": soft}
    np.testing.assert_allclose(
        model.kl(other, **arguments), [rel_entr(*pair).sum() for pair in pairs], atol=1e-11
    )
    np.testing.assert_allclose(
        model.distance(other, **arguments), [distance(*pair) for pair in pairs], atol=1e-11
    )
    if log_mass(model, case := random_case(rng, model)) > -np.inf:
        assert model.kl(model, case) == 0 and model.distance(model, case) == 0


def test_a_state_that_is_all_but_impossible_still_makes_kl_infinite():
    rare = pj.MarkovNetwork([pj.Factor("a", log_values=[0, -5000.0])])
    sure = pj.MarkovNetwork([pj.Factor("a", [1, 0])])
    assert rare.kl(sure) == np.inf and sure.kl(rare) == 0 and sure.distance(rare) == np.inf


def test_summed_parts_that_cancel_beyond_the_range_of_floats(by_terms):
    lean = np.array([[0, 0], [-2000.0, -2000]])
    model = pj.MarkovNetwork(
        [pj.Factor(["x", "h"], log_values=lean), pj.Factor("x", log_values=[-2000.0, 0])]
    )
    assert model.entropy("x") == pytest.approx(np.log(2))


def test_a_long_chain_is_not_enumerated():
    def chain(stay):
        step = [[stay, 1 - stay], [1 - stay, stay]]
        return pj.BayesianNetwork(
            [pj.TableCPD(0, [], [0.5, 0.5])] + [pj.TableCPD(t, [t - 1], step) for t in range(1, 301)]
        )

    p, q = chain(0.9), chain(0.7)
    assert p.entropy() == pytest.approx(np.log(2) + 300 * entr([0.9, 0.1]).sum())
    assert p.entropy(range(0, 301, 2)) == pytest.approx(np.log(2) + 150 * entr([0.82, 0.18]).sum())
    assert p.mutual_information(range(150), range(150, 301)) == pytest.approx(
        np.log(2) - entr([0.9, 0.1]).sum()
    )
    assert p.kl(q) == pytest.approx(300 * rel_entr([0.9, 0.1], [0.7, 0.3]).sum())
    assert p.distance(q) == pytest.approx(300 * np.log(9 * 3 / 7))


def test_slices_add_up():
    rng = np.random.default_rng(0)
    pairs = np.array([(a, b) for a in range(11) for b in range(a)])
    p, q = (pj.MarkovNetwork([pj.FactorBlock(pairs, rng.random((55, 2, 2)) + 0.2)]) for _ in range(2))
    expected = p.entropy(), p.kl(q, variables=[0, 1, 2])
    with pj.options(memory_limit=20_000):
        assert p.plan().peak_bytes <= 20_000
        np.testing.assert_allclose((p.entropy(), p.kl(q, variables=[0, 1, 2])), expected)


def test_compact_cpds(by_terms):
    roots = [pj.TableCPD(name, [], [0.6, 0.4]) for name in "abc"]
    cpds = [
        pj.NoisyOr("y", list("abc"), [0.8, 0.5, 0.3], 0.1),
        pj.TreeCPD("t", ["a", "y"], ("a", {0: [0.6, 0.4], 1: ("y", {0: [0.2, 0.8], 1: [0.35, 0.65]})})),
        pj.LogisticCPD("l", ["b", "t"], [1.0, -2.0], 0.3),
    ]
    compact = pj.BayesianNetwork(roots + cpds)
    tables = pj.BayesianNetwork([cpd.to_table() for cpd in compact.factors])
    frame = pd.DataFrame({"b": [0, 1], "l": [None, 1]})
    np.testing.assert_allclose(compact.entropy(None, frame), tables.entropy(None, frame))
    np.testing.assert_allclose([compact.kl(tables, frame), tables.distance(compact, frame)], 0, atol=1e-12)


def test_wide_compact_cpds_stay_compact_or_are_refused():
    roots, names = [pj.TableCPD(i, [], [0.5, 0.5]) for i in range(60)], list(range(60))
    assert pj.BayesianNetwork([*roots, pj.SymmetricCPD("y", names, "xor")]).entropy() == pytest.approx(
        60 * np.log(2)
    )
    noisy = pj.BayesianNetwork([*roots, pj.NoisyOr("y", names, [0.02] * 60)])
    assert noisy.entropy("y") == pytest.approx(entr([0.99**60, 1 - 0.99**60]).sum())
    with pytest.raises(pj.TooLarge):
        noisy.entropy()


@pytest.mark.slow
def test_under_jit_and_grad(by_terms):
    def model(w):
        tables = [pj.Factor(["a", "b"], log_values=w[0]), pj.Factor(["b", "c"], log_values=w[1])]
        return pj.MarkovNetwork([*tables, pj.Factor(["c", "d"], [[1, 0], [2, 3]])])

    w, direction, v = np.random.default_rng(0).normal(size=(3, 2, 2, 2))
    other, cases = model(v), pj.Cases(["d"], [[0], [-1]])

    def measures(w, cases):
        p = model(w)
        return p.kl(other, cases, variables=["a", "b"]), other.distance(p, cases)

    def slopes(w, cases):
        return jax.vjp(lambda w: measures(w, cases), w)[1]((np.ones(2, np.float32),) * 2)[0], measures(
            w, cases
        )

    gradient, found = jax.jit(slopes)(w, cases)
    np.testing.assert_allclose(found, measures(w, cases), rtol=1e-4)
    ends = [np.sum(measures(w + step * direction, cases)) for step in (1e-6, -1e-6)]
    assert (gradient * direction).sum() == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-3)


def test_infinities_and_impossible_rows_under_jit():
    p = pj.BayesianNetwork([pj.TableCPD("a", [], [0.5, 0.5, 0]), pj.TableCPD("b", ["a"], [[0.5, 0.5]] * 3)])
    q = pj.BayesianNetwork([p.cpd("a"), pj.TableCPD("b", ["a"], [[0.2, 0.8], [1, 0], [1, 0]])])
    found = jax.jit(lambda p, q, cases: (p.kl(q, cases), p.entropy("b", cases)))(
        p, q, pj.Cases(["a"], [[0], [1], [2]])
    )
    np.testing.assert_allclose(
        found, [[np.log(1.25), np.inf, np.nan], [np.log(2), np.log(2), np.nan]], rtol=1e-5
    )


@pytest.mark.parametrize("seed", range(6))
def test_batches_of_chains(seed):
    rng, lengths = np.random.default_rng(seed), [5, 3, 4]
    with np.errstate(divide="ignore"):
        scores = np.log(random_table(rng, (2, 3, 5, 3), 0)), np.log(random_table(rng, (2, 4, 3, 3), 0.03))
    p, q = (pj.chain(unary, pairwise, lengths=lengths) for unary, pairwise in zip(*scores))
    found = [p.entropy(None, {1: 2}), p.mutual_information(0, 2), p.kl(q, {1: 2}), p.kl(q, variables=[2])]
    for at in range(3):
        a, b = p.row(at).to_markov(), q.row(at).to_markov()
        expected = [
            a.entropy(None, {1: 2}),
            a.mutual_information(0, 2),
            a.kl(b, {1: 2}),
            a.kl(b, variables=[2]),
        ]
        np.testing.assert_allclose(np.array(found)[:, at], expected, atol=1e-12)
    with pytest.raises(pj.ModelError, match="same lengths"):
        p.kl(pj.chain(scores[0][0], scores[1][0]))


def test_a_chains_entropy_has_a_gradient_beside_forbidden_pairs():
    unary, direction = np.random.default_rng(0).normal(size=(2, 4, 2))

    def h(unary):
        return pj.chain(unary, [[0, -np.inf], [1, 0]]).entropy()

    slope = (h(unary + 1e-6 * direction) - h(unary - 1e-6 * direction)) / 2e-6
    assert (jax.jit(jax.grad(h))(unary) * direction).sum() == pytest.approx(slope, rel=1e-4)


def gaussian(weight):
    return pj.BayesianNetwork(
        [
            pj.LinearGaussian("x", intercept=weight, std=2.0),
            pj.LinearGaussian("y", ["x"], weights=[weight], std=0.5),
            pj.LinearGaussian("z", ["y"], weights=[-1.0], std=1.0),
        ]
    )


@pytest.mark.slow
def test_gaussians():
    p, q = gaussian(1.5), gaussian(0.5).to_markov()
    assert p.entropy() == pytest.approx(1.5 * np.log(2 * np.pi * np.e))
    assert p.mutual_information("x", "y") == pytest.approx(np.log(1 + 36) / 2)
    assert p.mutual_information("x", "z", conditional_on="y") == pytest.approx(0, abs=1e-12)
    frame = pd.DataFrame({"z": [1.0, 2.0, None], "y": [None, 0.5, None]})
    pairs = [[m.query([n for n in "xyz" if n not in row], row) for m in (p, q)] for row in rows_of(frame)]
    np.testing.assert_allclose(p.entropy(None, frame), [mine.entropy() for mine, _ in pairs])
    np.testing.assert_allclose(q.entropy(None, frame), [theirs.entropy() for _, theirs in pairs])
    np.testing.assert_allclose(p.kl(q, frame), [mine.kl(theirs) for mine, theirs in pairs])
    np.testing.assert_allclose(p.entropy("y", frame)[1:], [0, p.query("y").entropy()], atol=1e-12)
    assert p.entropy("z", {"z": 1.0}) == 0 and p.kl(q, {"z": 1.0}, variables="z") == 0
    assert jax.jit(jax.grad(lambda w: gaussian(w).entropy("y")))(1.5) == pytest.approx(24 / 37, rel=1e-4)


def test_conditional_gaussians():
    def model(chance, std):
        x = pj.LinearGaussian("x", intercept=[0, 3], std=[1.0, std], discrete=["u"])
        return pj.BayesianNetwork([pj.TableCPD("u", [], [chance, 1 - chance]), x])

    p, unit = model(0.25, 2.0), np.log(2 * np.pi * np.e) / 2
    assert p.entropy("x", conditional_on="u") == pytest.approx(unit + 0.75 * np.log(2))
    assert p.entropy("x", {"u": 1}) == pytest.approx(unit + np.log(2))
    assert p.entropy(None, {"x": 1.0}) == pytest.approx(entr(p.query("u", {"x": 1.0}).values).sum())
    frame = pd.DataFrame({"x": [1.0, None], "u": [None, 0]})
    np.testing.assert_allclose(p.entropy(None, frame), [p.entropy("u", {"x": 1.0}), unit])
    assert p.kl(model(0.5, 1.0)) == pytest.approx(
        rel_entr([0.25, 0.75], 0.5).sum() + 0.75 * (1.5 - np.log(2))
    )
    assert p.kl(model(1.0, 1.0)) == np.inf
    with pytest.raises(pj.EvidenceError, match="mixture over u"):
        p.entropy("x")
    with pytest.raises(pj.ModelError, match="discrete models only"):
        p.distance(p)


def test_refusals():
    p = pj.MarkovNetwork([pj.Factor(["a", "b"], np.eye(2))])
    with pytest.raises(pj.ImpossibleEvidence):
        p.kl(p, {"a": 0, "b": 1})
    with pytest.raises(pj.EvidenceError, match="overlap"):
        p.mutual_information("a", ["a", "b"])
    with pytest.raises(pj.ModelError, match="no discrete variable 'b'"):
        p.kl(pj.MarkovNetwork([pj.Factor("a", [1, 1])]))
    with pytest.raises(pj.ModelError, match="b has the states"):
        p.kl(pj.MarkovNetwork([pj.Factor(["a", "b"], np.ones((2, 3)))]))
    with pytest.raises(pj.EvidenceError, match="must give a"):
        p.kl(pj.ConditionalBayesianNetwork([pj.TableCPD("b", ["a"], np.eye(2))], ["a"]))
    with pytest.raises(pj.ModelError, match="not with a dict"):
        p.distance({})


@pytest.mark.parametrize("few", [0, 64])
@pytest.mark.slow
def test_the_derivative_by_a_probability_of_zero_is_nan_and_the_others_are_right(few, monkeypatch):
    monkeypatch.setattr(information, "_FEW", few)

    def network(chance=0.3, leak=0.0):
        a = pj.TableCPD("a", [], [0.5, 0.5, 0])
        b = pj.TableCPD("b", ["a"], [[chance, 1 - chance], [1, 0], [0.5, 0.5]])
        return pj.BayesianNetwork([a, b, pj.NoisyOr("c", ["b"], [0.5], leak=leak)])

    def measure(model):
        return model.entropy() + model.kl(network(0.6, 0.1), variables=["a", "b"])

    by_a, by_b, leak, probs = jax.tree.leaves(jax.jit(jax.grad(measure))(network()))
    assert np.isnan([by_a[2], by_b[1, 1], leak]).all()
    assert np.isfinite([*by_a[:2], *by_b[0], by_b[1, 0], *probs]).all()
    slope = (measure(network(0.3 + 1e-6)) - measure(network(0.3 - 1e-6))) / 2e-6
    assert by_b[0, 0] - by_b[0, 1] == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("few", [pytest.param(0, marks=pytest.mark.slow), 64])
@pytest.mark.slow
def test_a_zero_that_rules_out_no_state_of_what_is_measured_has_its_derivative(few, monkeypatch):
    monkeypatch.setattr(information, "_FEW", few)

    def network(chance):
        rows = [[0.2, 0.8], [0.7, 0.3]]
        return pj.BayesianNetwork([pj.TableCPD("a", [], [1 - chance, chance]), pj.TableCPD("b", ["a"], rows)])

    def measure(chance):
        return network(chance).entropy("b") + 3 * network(chance).kl(network(0.6), variables="b")

    assert jax.jit(jax.grad(measure))(0.0) == pytest.approx((measure(1e-8) - measure(0.0)) / 1e-8, rel=1e-4)


@pytest.mark.parametrize("beside", ["nothing", "many states", "a Gaussian"])
@pytest.mark.slow
def test_a_zero_is_steep_only_if_it_would_make_a_measured_state_possible(beside):
    def measure(zeros):
        hidden, barring, unreached = zeros
        cpds = [
            pj.TableCPD("h", [], [1 - hidden, hidden]),
            pj.TableCPD("a", ["h"], [[0.3, 0.7 - barring, barring], [0.9, 0.1, 0]]),
            pj.TableCPD("b", ["a"], [[0.2, 0.8], [0.6, 0.4], [1 - unreached, unreached]]),
        ]
        if beside == "many states":
            cpds.append(pj.TableCPD("c", [], np.full(200, 1 / 200)))
        elif beside == "a Gaussian":
            cpds.append(pj.LinearGaussian("c", std=[1.0, 2], discrete=["b"]))
        model = pj.BayesianNetwork(cpds)
        return model.entropy([name for name in model.variables if name != "h"])

    slope = (measure([1e-8, 0, 0]) - measure([0.0, 0, 0])) / 1e-8
    np.testing.assert_allclose(jax.jit(jax.grad(measure))(np.zeros(3)), [slope, np.nan, 0], rtol=1e-4)


@pytest.mark.slow
def test_a_likelihood_weight_and_a_hybrid_networks_table_are_as_steep():
    coin = pj.TableCPD("u", [], [1.0, 0.0])
    mixed = pj.BayesianNetwork([coin, pj.LinearGaussian("x", intercept=[0, 3], std=1.0, discrete=["u"])])
    found = jax.jit(jax.grad(lambda model: model.entropy()))(mixed).factors[0].parameters
    assert np.isnan(found).tolist() == [False, True]
    fair = pj.MarkovNetwork([pj.Factor("u", [1, 1])])
    found = jax.jit(jax.grad(lambda w: fair.entropy(likelihood={"u": w})))(np.array([1.0, 0.0]))
    assert np.isnan(found).tolist() == [False, True]


@pytest.mark.parametrize("beside", [[], [pj.LinearGaussian("x", std=1)]])
def test_a_traced_kl_sees_states_too_rare_for_float32(beside):
    def model(logs):
        return pj.BayesianNetwork([pj.TableCPD("a", [], log_values=logs), *beside])

    kl = jax.jit(lambda mine, theirs: model(mine).kl(model(theirs)))
    rare, never, even = np.array([[0, -200], [0, -np.inf], np.log([0.5, 0.5])])
    assert kl(rare, never) == np.inf
    assert kl(even, rare) == pytest.approx(100 - np.log(2), rel=1e-5)


@pytest.mark.slow
def test_the_curvature_of_an_entropy_beside_states_that_are_rare_for_float32():
    def entropy(scores):
        return pj.MarkovNetwork([pj.Factor("a", log_values=scores)]).entropy()

    # The third state is too rare to matter, and a coin's entropy is ln 2 - d**2 / 8 in its log-odds d.
    scores = np.array([[0.0, 0, -rarity] for rarity in (30, 50, 80, 200)])
    for found in jax.jit(jax.vmap(jax.hessian(entropy)))(scores):
        np.testing.assert_allclose(found, -np.outer([1, -1, 0], [1, -1, 0]) / 4, atol=1e-6)
