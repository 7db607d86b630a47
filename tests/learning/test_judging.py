"""A fit's log-likelihood and BIC, the BDeu prior, and error bars."""

import pickle

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pgmjax as pj
from tests.learning.test_structure import table, with_gaps

CHAIN = nx.DiGraph(["ac", "cd"])


@pytest.mark.parametrize("settings", [{"max_iterations": 0}, {"max_iterations": 2, "batch_size": 7}, {}])
def test_the_log_likelihood_is_the_fitted_models_without_its_prior(settings):
    frame = with_gaps(table(80, "acd"))
    fit = pj.BayesianNetwork.learn(CHAIN, frame, pseudo_counts=2, frozen="a", **settings)
    assert fit.log_likelihood == pytest.approx(fit.model.log_prob(frame).sum())
    assert fit.bic == pytest.approx(fit.log_likelihood - (4 + 3) / 2 * np.log(80))
    assert f"{fit.log_likelihood:,.2f}" in fit._repr_html_() and f"{fit.bic:,.2f}" in fit._repr_html_()
    assert pickle.loads(pickle.dumps(fit)).bic == fit.bic


@pytest.mark.slow
def test_other_models_have_it_too():
    frame = table(80, "acd")
    field = pj.MarkovNetwork.learn(CHAIN.to_undirected(), frame, l2=1.0, max_iterations=3)
    assert field.log_likelihood == pytest.approx(field.model.log_prob(frame).sum())
    with pytest.raises(pj.Error, match="count of free parameters"):
        field.bic  # noqa: B018
    assert np.isnan(field.model.fit(frame, method="pseudo-likelihood", max_iterations=1).log_likelihood)

    start = pj.HMM([0.5, 0.5], [[0.7, 0.3], [0.4, 0.6]], [[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]])
    fit = start.fit(steps := frame.c.to_numpy(), max_iterations=2)
    assert fit.bic == pytest.approx(fit.model.log_prob(steps) - (1 + 2 + 4) / 2 * np.log(80))


def test_bdeu_gives_equivalent_graphs_one_distribution():
    frame = table(30, "acd")
    one, other = (
        pj.BayesianNetwork.learn(g, frame, pseudo_counts=pj.BDeu(6)) for g in (CHAIN, CHAIN.reverse())
    )
    assert one.model.log_prob(frame) == pytest.approx(other.model.log_prob(frame))
    assert one.model.cpd("a").values[1] == pytest.approx((frame.a.sum() + 3) / 36)
    with pytest.raises(pj.Error, match="positive number of rows"):
        pj.BDeu(0)


@pytest.mark.parametrize(("prior", "gaps"), [(0, 0), (2, 0), (2, 30)])
def test_one_variables_error_bars_are_its_beta(prior, gaps):
    frame = pd.DataFrame({"a": ["no"] * 5 + [None] * gaps})
    fit = pj.BayesianNetwork.learn(
        nx.empty_graph("a", nx.DiGraph),
        frame,
        states={"a": ["no", "yes"]},
        pseudo_counts=prior,
        tolerance=1e-14,
    )
    beta, found = stats.beta(prior or 0.5, 5 + (prior or 0.5)), fit.error_bars("a", level=0.9).loc["yes"]
    low, high = beta.interval(0.9)
    assert list(found) == pytest.approx(
        [prior / (5 + 2 * prior), beta.std(), low * bool(prior), high], rel=1e-4
    )


def test_error_bars_match_draws_of_the_free_entries():
    frame, random = table(1000, "acd"), np.random.default_rng(0)
    held = np.array([[True, False, False], [False] * 3])
    fit = pj.BayesianNetwork.learn(CHAIN, frame, pseudo_counts=1, frozen={"c": held})
    counts = frame.a.value_counts().sort_index(), pd.crosstab(frame.a, frame.c), pd.crosstab(frame.c, frame.d)
    a, c, d = (random.gamma(each.to_numpy() + 1, size=(20_000, *each.shape)) for each in counts)
    c[:, 0, 0] = c[:, 0, 1:].sum(-1) / 2
    joint = np.einsum("na,nac,ncd->nda", *[each / each.sum(-1, keepdims=True) for each in (a, c, d)])
    drawn = (joint / joint.sum(-1, keepdims=True)).reshape(-1, 4)
    found = fit.error_bars("a", pd.DataFrame({"d": ["no", "yes"]}, index=["p", "q"]))
    assert list(found.index) == [("p", 0), ("p", 1), ("q", 0), ("q", 1)]
    assert found["std"].to_numpy() == pytest.approx(drawn.std(0), rel=0.03)
    assert found[["low", "high"]].T.to_numpy() == pytest.approx(
        np.quantile(drawn, [0.025, 0.975], 0), abs=2e-3
    )
    assert list(fit.error_bars("a", {"a": 1}).loc[1]) == pytest.approx([1, 0, 1, 1])


@pytest.mark.slow
def test_with_gaps_they_come_from_the_curvature_of_the_likelihood():
    frame = with_gaps(table(4000, "acd"), 0.4)
    fit = pj.BayesianNetwork.learn(CHAIN, frame, tolerance=1e-12)
    cases, shapes = fit.model.encode(frame).codes, [(2,), (2, 3), (3, 2)]
    seen = [np.vstack([np.eye(size), np.ones(size)])[codes] for size, codes in zip((2, 3, 2), cases.T)]

    def joint(logits):
        parts = zip(jax.numpy.split(logits, [2, 8]), shapes)
        return jax.numpy.einsum(
            "a,ac,cd->acd", *[jax.nn.softmax(part.reshape(shape)) for part, shape in parts]
        )

    def log_likelihood(logits):
        return jax.numpy.log(jax.numpy.einsum("acd,na,nc,nd->n", joint(logits), *seen)).sum()

    with jax.enable_x64():
        logits = np.concatenate([cpd.log_values.ravel() for cpd in fit.model.factors])
        slope = np.array(
            jax.jit(jax.grad(lambda w: joint(w)[1, :, 0].sum() / joint(w)[..., 0].sum()))(logits)
        )
        covariance = np.linalg.pinv(-np.array(jax.jit(jax.hessian(log_likelihood))(logits)), 1e-8)
    assert fit.error_bars("a", {"d": "no"})["std"][1] == pytest.approx(
        (slope @ covariance @ slope) ** 0.5, rel=0.02
    )


def test_error_bars_say_what_they_cannot_do():
    with pytest.raises(pj.ModelError, match="all tables"):
        pj.BayesianNetwork.learn(nx.DiGraph(["cx"]), table(50, "cx")).error_bars("c")
    with pytest.raises(pj.ModelError, match="converged"):
        pj.BayesianNetwork.learn(CHAIN, with_gaps(table(50, "acd")), max_iterations=1).error_bars("c")
    with pytest.raises(pj.EvidenceError, match="level"):
        pj.BayesianNetwork.learn(CHAIN, table(50, "acd")).error_bars("c", level=95)


@pytest.mark.parametrize("variable", "acd")
def test_error_bars_of_all_states_at_once_are_those_of_each(variable, monkeypatch):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(14, size=(400, 3)), columns=list("acd"))
    states, held = dict.fromkeys("acd", range(14)), random.random((14, 14)) < 0.2
    fit = pj.BayesianNetwork.learn(CHAIN, frame, states=states, frozen={"d": held})
    given = pd.DataFrame({"a": [None, 3, None, {1, 2}], "d": [5, None, None, 7]})
    each = fit.error_bars(variable, given)
    monkeypatch.setattr("pgmjax.analysis.error_bars._MANY", 1)
    pd.testing.assert_frame_equal(fit.error_bars(variable, given), each, rtol=1e-7, atol=1e-12)


def test_error_bars_of_very_many_states():
    size = 20_000
    frame = pd.DataFrame({"a": np.arange(3 * size) % size})
    fit = pj.BayesianNetwork.learn(nx.empty_graph("a", nx.DiGraph), frame, states={"a": range(size)})
    assert fit.error_bars("a")["std"].to_numpy() == pytest.approx(stats.beta(3.5, 3.5 * (size - 1)).std())


def test_error_bars_with_gaps_shrink_with_the_root_of_the_weights():
    frame, weights = with_gaps(table(200, "acd")), np.array([1e6, 1e9])
    fits = [pj.BayesianNetwork.learn(CHAIN, frame, weights=np.full(200, each)) for each in weights]
    light, heavy = (fit.error_bars("a", {"d": "yes"})["std"].to_numpy() for fit in fits)
    assert heavy * 1e3**0.5 == pytest.approx(light, rel=1e-3)


@pytest.mark.parametrize("weight", [1e3, 1e9])
def test_error_bars_with_gaps_do_not_show_where_the_fit_stopped(weight):
    graph, states = nx.empty_graph("a", nx.DiGraph), {"a": ["no", "yes"]}
    frame = pd.DataFrame({"a": ["no", None]})
    fit = pj.BayesianNetwork.learn(graph, frame, states=states, weights=[weight, 9 * weight])
    assert fit.error_bars("a")["std"].to_numpy() == pytest.approx(stats.beta(0.5, weight).std(), rel=0.01)

    # With a and c never seen together, the data leave P(c | a) open however heavy they are.
    frame = with_gaps(table(200, "acd"))
    frame.loc[frame.c.notna(), "a"] = None
    fits = [pj.BayesianNetwork.learn(CHAIN, frame, weights=np.full(200, each)) for each in (1e4, weight)]
    light, found = (fit.error_bars("c", {"a": 0}) for fit in fits)
    assert found["std"].max() == pytest.approx(light["std"].max(), rel=0.03)
    assert found.probability.to_numpy() == pytest.approx(fits[1].model.query("c", {"a": 0}).values, rel=1e-12)
