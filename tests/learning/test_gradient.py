"""Fitting the models that have a partition function."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import pgmjax as pj
from pgmjax.inference.evidence import gather
from pgmjax.learning import objectives
from tests.enumeration import log_mass, posterior, random_markov, rows_of
from tests.learning.fitting import assert_reaches, assert_rises, assert_stationary, draws

RNG = np.random.default_rng(0)
LOOP = pj.MarkovNetwork([pj.Factor([i, (i + 1) % 4], log_values=RNG.normal(size=(2, 2))) for i in range(4)])
FEATURES = [
    pj.Feature(["a", "b"], np.eye(2)),
    pj.Feature(["b", "c"], np.eye(2)),
    pj.Feature.indicator({"a": 1}),
]
MODELS = {
    "tables": LOOP,
    "block": pj.MarkovNetwork([pj.FactorBlock([[0, 1], [1, 2], [2, 0]], log_values=RNG.normal(size=(3, 3)))]),
    "log-linear": pj.LogLinearModel(FEATURES, [1, -0.7, 0.5]),
    "ising": pj.IsingGrid(RNG.normal(size=(2, 3)) / 2, (0.4, RNG.normal(size=(2, 2)) / 2)),
    "potts": pj.PottsGrid(RNG.normal(size=(2, 2, 3)), 0.8),
    "chain": pj.chain(RNG.normal(size=(5, 2)), RNG.normal(size=(2, 2))),
    "chain graph": pj.ChainGraph(
        nx.DiGraph(["AB", "BC", "CB"]),
        [pj.Factor(list(scope), log_values=RNG.normal(size=[2] * len(scope))) for scope in ("A", "AB", "BC")],
    ),
}


def blank(model):
    return jax.tree.map(np.zeros_like, model)


@pytest.mark.parametrize(
    ("name", "method", "gaps"),
    [(name, "likelihood", 0.2 * (at % 2)) for at, name in enumerate(MODELS)]
    + [(name, "pseudo-likelihood", 0) for name in ("tables", "block", "ising")],
)
def test_each_model_reaches_its_generator(name, method, gaps):
    model = MODELS[name]
    frame = draws(model, 3000, gaps=gaps)
    fit = blank(model).fit(frame, method=method, tolerance=1e-11)
    assert fit.converged and fit.rows_used == 3000 and type(fit.model) is type(model)
    assert_reaches(fit, model)
    if method == "likelihood":
        assert_allclose(fit.history[0], blank(model).log_prob(frame).sum())
        assert_stationary(fit.model, lambda each: each.log_prob(frame).mean(), 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_the_fitted_marginals_are_those_of_the_data_and_zeros_stay(seed):
    rng = np.random.default_rng(seed)
    model = random_markov(rng, 4, zeros=0.05)
    frame, weights = draws(model, 30, seed), rng.random(30)
    fit = model.fit(frame, weights=weights, tolerance=1e-10)
    assert_rises(fit)
    for old, new in zip(model.factors, fit.model.factors):
        seen = sum(w * posterior(model, list(old.scope), row) for w, row in zip(weights, rows_of(frame)))
        assert_allclose(posterior(fit.model, list(old.scope)), seen / weights.sum(), atol=1e-3)
        assert_array_equal(new.log_values == -np.inf, old.log_values == -np.inf)


@pytest.mark.parametrize("seed", range(10))
def test_pseudo_likelihood_and_its_gradient_by_enumeration(seed, monkeypatch):
    monkeypatch.setattr(objectives, "_AT_ONCE", 100)
    rng = np.random.default_rng(seed)
    model = MODELS["block"] if seed == 0 else random_markov(rng, 4, zeros=0.03)
    frame, weights = draws(model, 6, seed), rng.random(6)

    def enumerated(model):
        return sum(
            w * (log_mass(model, row) - log_mass(model, {k: v for k, v in row.items() if k != name}))
            for w, row in zip(weights, rows_of(frame))
            for name in row
        )

    value, gradient = objectives.PseudoLikelihood(gather(model.states, frame, None), weights)(model._product)
    assert_allclose(value, enumerated(model), atol=1e-12)
    (leaves, tree), forms = jax.tree.flatten(model), model._product.structure.forms
    steps = [1e-6 * rng.standard_normal(leaf.shape) for leaf in leaves]
    moved = [leaf + s if form.is_log else leaf * np.exp(s) for leaf, s, form in zip(leaves, steps, forms)]
    assert_allclose(sum(map(np.vdot, gradient, steps)), enumerated(tree.unflatten(moved)) - value, atol=1e-9)


def test_pseudo_likelihood_fits_a_grid_whose_z_is_out_of_reach():
    rng, size = np.random.default_rng(0), 80
    spins, black = rng.choice([-1, 1], (size, size)), np.indices((size, size)).sum(0) % 2
    for sweep in range(100):
        around = np.pad(spins, 1)
        pull = 0.3 * (around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:])
        spins = np.where(black == sweep % 2, np.sign(np.tanh(pull) - rng.uniform(-1, 1, pull.shape)), spins)
    image = pj.Cases(range(size**2), spins.reshape(1, -1) > 0)
    fit = pj.IsingGrid(np.zeros((size, size)), 0.0).fit(image, method="pseudo-likelihood", frozen="field")
    assert abs(fit.model.coupling - 0.3) < 0.03 and not fit.model.field.any()
    dense = pj.MarkovNetwork([pj.FactorBlock(list(nx.complete_graph(45).edges), np.eye(2) + 1)])
    with pytest.raises(pj.TooLarge, match="method='pseudo-likelihood'"):
        dense.fit({name: [0] for name in dense.variables})


def test_l2_balances_the_gradient_and_a_mask_freezes():
    model = MODELS["log-linear"]
    frame = draws(model, 100)
    fit = model.fit(frame, l2=4, frozen={"weights": [False, True, False]}, tolerance=1e-13)
    found = fit.model
    slope = (found.expected_features(frame) - found.expected_features()).sum(0)
    assert found.weights[1] == -0.7
    assert_allclose(slope[::2], 4 * found.weights[::2], atol=1e-4)
    assert_allclose(fit.history[0] - fit.objective[0], 2 * (1 + 0.25))


@pytest.mark.parametrize("options", [{"batch_size": 6}, {"optimizer": optax.sgd(2.0)}])
def test_minibatches_and_other_optimisers_come_close(options):
    frame = draws(LOOP, 500)
    best, fit = blank(LOOP).fit(frame), blank(LOOP).fit(frame, max_iterations=60, **options)
    assert fit.history[0] == pytest.approx(best.history[0])
    assert fit.model.log_prob(frame).sum() > best.history[-1] - 0.5


def test_a_graph_is_enough_and_hidden_units_are_restarted():
    assert_reaches(pj.MarkovNetwork.learn(LOOP.graph, draws(LOOP, 2000)), LOOP)
    model = pj.MarkovNetwork([pj.Factor(["h", i], [[5, 1], [1, 4]]) for i in range(4)])
    frame = draws(model, 2000).drop(columns="h")
    fit = pj.MarkovNetwork.learn(model.graph, frame, states={"h": [0, 1]}, hidden="h", pairwise=True)
    assert_reaches(fit, model, ["h"])


def test_a_markov_network_fits_its_compact_factors():
    model, start = (
        pj.MarkovNetwork([pj.Factor("a", [1, 2]), pj.NoisyOr("y", ["a"], [p], leak=0.2)]) for p in (0.9, 0.3)
    )
    assert_reaches(start.fit(draws(model, 1000)), model)
    with pytest.raises(pj.ModelError, match="pseudo-likelihood is for one product of tables"):
        start.fit(draws(model, 5), method="pseudo-likelihood")


@pytest.mark.parametrize("form", ["matrix", "factors"])
@pytest.mark.slow
def test_a_gaussian_field_matches_the_moments_in_any_units(form):
    information = np.array([[2, -1, 0], [-1, 2, 0.8], [0, 0.8, 1]])
    frame = draws(pj.GMRF(information), 500) * [100, 0.1, 1] + [5000, -3, 0]
    pairs = [pj.CanonicalFactor(pair, [[1, 0.1], [0.1, 1]]) for pair in ([0, 1], [1, 2])]
    fit = (pj.GMRF(information) if form == "matrix" else pj.MarkovNetwork(pairs)).fit(frame, tolerance=1e-12)
    found, stds = fit.model.to_gaussian(), frame.std().to_numpy()
    assert fit.converged and fit.model.is_valid() and fit.model.information[0, 2] == 0
    assert_allclose((found.mean - frame.mean()) / stds, 0, atol=1e-4)
    assert_allclose((found.cov - frame.cov(ddof=0)) * (information != 0) / np.outer(stds, stds), 0, atol=1e-4)


def test_gaps_are_refused_by_pseudo_likelihood_and_impossible_rows_by_name():
    with pytest.raises(pj.EvidenceError, match="needs every variable in every row"):
        LOOP.fit(draws(LOOP, 20, gaps=0.3), method="pseudo-likelihood")
    with pytest.raises(pj.Error, match="Did you mean 'pseudo-likelihood'"):
        LOOP.fit(draws(LOOP, 20), method="pseudolikelihood")
    with pytest.raises(pj.ImpossibleEvidence, match="row 1"):
        pj.MarkovNetwork([pj.Factor(["a", "b"], np.eye(2))]).fit({"a": [0, 0], "b": [0, 1]})


def scores(parameters, x):
    return x @ parameters["unary"], parameters["pairwise"]


TRUE = {"unary": np.array([[1.0, -1], [0, 1.5]]), "pairwise": np.array([[1.0, 0], [-0.5, 1]])}


def examples(crf, lengths):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(length, 2)) for length in lengths]
    return inputs, [crf.given(x).sample(1, seed=at).codes[0] for at, x in enumerate(inputs)]


def total(crf, inputs, targets):
    return sum(crf.log_likelihood(x, dict(enumerate(y))) for x, y in zip(inputs, targets))


def test_a_crf_is_fitted_to_examples_of_unequal_length():
    crf = pj.CRF.linear_chain(scores, TRUE, states=[0, 1])
    inputs, targets = examples(crf, [4, 6] * 16)
    fit = blank(crf).fit(inputs, targets, tolerance=1e-12)
    assert fit.converged and fit.rows_used == 32
    assert_allclose(fit.history[0], -160 * np.log(2))
    assert_stationary(fit.model, lambda each: total(each, inputs, targets))
    # Twice the gain over the generator is chi-squared, with as many degrees as there are free parameters.
    assert 0 < fit.history[-1] - total(crf, inputs, targets) < 12


@pytest.mark.slow
def test_a_batch_of_chains_gives_the_same_fit_as_a_list():
    crf = pj.CRF.linear_chain(scores, TRUE)
    inputs, targets = examples(crf, [4] * 16)
    options = {"l2": 0.5, "frozen": "pairwise", "weights": np.arange(16) % 3}
    one, other = (
        crf.fit(inputs, targets, **options),
        crf.fit(np.array(inputs), pd.DataFrame(targets), **options),
    )
    assert_allclose(one.history, other.history)
    assert_array_equal(one.model.parameters["pairwise"], TRUE["pairwise"])
    stepwise = crf.fit(inputs, targets, batch_size=4, max_iterations=25, **options)
    assert_allclose(stepwise.objective[-1], one.objective[-1], atol=0.1)


def test_a_crf_whose_graph_depends_on_the_input():
    def far(parameters, x):
        return *scores(parameters, x), parameters["pairwise"] * jnp.eye(2)

    crf = pj.CRF.skip_chain(far, TRUE, skips=lambda x: [[0, 2 + int(x[0, 0] > 0)]])
    inputs, targets = examples(crf, [4] * 2)
    fit = crf.fit(inputs, targets, l2=1, max_iterations=3)
    assert_allclose(fit.history[0], total(crf, inputs, targets))
    assert total(fit.model, inputs, targets) != fit.history[0]
    assert_rises(fit)


def test_a_crf_takes_pseudo_likelihood():
    crf = pj.CRF(lambda w, x: pj.IsingGrid(w[0] * x, w[1]), np.array([0.8, 0.3]))
    inputs = list(np.random.default_rng(0).normal(size=(100, 3, 3)))
    targets = [2 * crf.given(x).sample(1, seed=at).codes[0] - 1 for at, x in enumerate(inputs)]
    fit = blank(crf).fit(inputs, targets, method="pseudo-likelihood")
    assert_allclose(fit.model.parameters, [0.8, 0.3], atol=0.15)
    with pytest.raises(
        pj.EvidenceError, match="example 1: the targets must be a dict of labels, or 9 labels"
    ):
        crf.fit(inputs[:2], [targets[0], targets[1][:4]])


def test_features_may_be_in_any_units():
    model = MODELS["log-linear"]
    units = [pj.Feature(["a", "b"], 1e4 * np.eye(2)), pj.Feature(["b", "c"], np.eye(2) / 1e3), FEATURES[2]]
    frame = draws(model, 200)
    found = pj.LogLinearModel(units, np.zeros(3)).fit(frame).model.weights
    assert_allclose(found * [1e4, 1e-3, 1], model.fit(frame).model.weights, atol=1e-3)


@pytest.mark.parametrize(("inputs", "offset"), [(4, 1000), (180, 30)])
@pytest.mark.slow
def test_many_inputs_may_be_in_any_units_and_far_from_zero(inputs, offset):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(1000, inputs))
    labels = [{"y": y} for y in (plain[:, :3] + rng.gumbel(size=(1000, 3))).argmax(1).tolist()]
    awkward = (plain + offset * rng.normal(size=inputs)) * 10 ** rng.uniform(-5, 5, inputs)
    # A score that all states share changes nothing, and must not be taken for one in tiny units.
    crf = pj.CRF(
        lambda p, x: pj.MarkovNetwork([pj.Factor("y", log_values=x @ p["weights"] + p["bias"] + p["idle"])]),
        {"weights": np.zeros((inputs, 3)), "bias": np.zeros(3), "idle": np.zeros(1)},
    )
    best, fit = (crf.fit(list(x), labels) for x in (plain, awkward))
    assert fit.converged and abs(best.model.parameters["idle"]) < 1e-3
    assert abs(fit.model.parameters["idle"]) < abs(fit.model.parameters["bias"]).max() / 10
    found, expected = (
        softmax(x @ each.model.parameters["weights"] + each.model.parameters["bias"], 1)
        for x, each in ((awkward, fit), (plain, best))
    )
    assert_allclose(found, expected, atol=5e-3)
    assert_rises(fit)


def field(graph, form):
    if form == "matrix":
        return pj.GMRF(nx.to_numpy_array(graph) + 4 * np.eye(len(graph)))
    return pj.MarkovNetwork([pj.CanonicalFactor([*edge], [[1, 0.1], [0.1, 1]]) for edge in graph.edges])


@pytest.mark.parametrize(
    ("graph", "form"), [(nx.complete_graph(4), "factors"), (nx.cycle_graph(4), "matrix")]
)
@pytest.mark.slow
def test_a_gaussian_field_takes_nearly_collinear_data_and_refuses_collinear(graph, form):
    frame, model = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4))), field(graph, form)
    tied, near = frame.copy(), frame.copy()
    tied[1], near[1] = 3 * frame[0] + 7, frame[0] + 1e-4 * frame[1]
    for data in tied, tied.mask(frame > 1):
        with pytest.raises(pj.ModelError, match=r"variable [01] is an exact linear function of [01], so"):
            model.fit(data)
    with pytest.raises(pj.ModelError, match="variable 2 is constant"):
        model.fit(near * [1, 1, 0, 1] + 3.3)
    fit = model.fit(near)
    apart = np.array([1, -1, 0, 0])
    assert fit.converged
    assert_allclose(apart @ fit.model.to_gaussian().cov @ apart, (near @ apart).var(ddof=0), rtol=1e-2)


@pytest.mark.slow
def test_a_tie_leaves_a_best_field_if_its_variables_are_not_joined_or_with_l2():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)))
    frame[1] = frame[0] + frame[2]
    fit = field(nx.path_graph(3), "matrix").fit(frame)
    assert_allclose(fit.model.to_gaussian().cov[1], frame.cov(ddof=0)[1], atol=1e-6)
    frame[1] = 3.3
    fit = field(nx.path_graph(3), "matrix").fit(frame, l2=1)
    assert fit.converged and fit.model.information.max() < 100
