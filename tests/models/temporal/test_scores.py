"""Logarithms in and out, padded arrays, and measures of whole paths, against enumeration of the unrolled network."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr, logsumexp, rel_entr

import pgmjax as pj
from tests.enumeration import log_weights
from tests.io.zoo import MOVE
from tests.models.temporal.test_likelihood import (
    AUTOREGRESSIVE,
    CASES,
    DBN,
    HMM,
    LDS,
    NOISY,
    NUMBERS,
    SEEN,
    SWITCHING,
    Case,
    every_case,
)
from tests.models.temporal.unrolled import given, numbers, rows

DISCRETE = [name for name in CASES if name not in ("switching", "segments")]


def enumerated(model, columns, scores, steps, **times):
    """The unrolled network's variables, and ln of the weight of each of their joint states."""
    network = model.unroll(steps, **times)
    names, logs = list(network.variables), log_weights(network, given(columns, steps))
    for name, own in scores.items():
        for t, row in enumerate(own[:steps]):
            logs = logs + row.reshape([-1 if each == (name, t) else 1 for each in names])
    return names, logs


def kept(names, logs, wanted):
    """ln of the joint posterior of some variables, in the network's order."""
    others = tuple(at for at, name in enumerate(names) if name not in wanted)
    return logsumexp(logs, others) - logsumexp(logs)


def hard_scores(case, seed):
    """Whole numbers, so that there are ties, with a mask of -inf and scores that no weight could hold."""
    rng, scores = np.random.default_rng(seed), {}
    for name, weights in case.soft.items():
        scores[name] = rng.choice([0.0, 0.0, 1.0, -2.0, -800.0], weights.shape) + rng.choice([0, 900, -900])
    scores[name][1, 0] = -np.inf
    return scores


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", DISCRETE)
def test_scores_of_any_range_against_enumeration(case, seed):
    case, steps = Case(case), 3
    model, scores = case.model, {name: own[:steps] for name, own in hard_scores(case, seed).items()}
    columns = {name: column[:steps] for name, column in case.columns.items()}
    seen, more = columns if case.seen is case.columns else case.seen[:steps], case.times(steps)
    names, logs = enumerated(model, columns, scores, steps, **more)
    if (total := logsumexp(logs)) == -np.inf:
        assert model.log_prob(seen, log_likelihood=scores, **more) == -np.inf
        return
    assert_allclose(model.log_prob(seen, log_likelihood=scores, **more), total, rtol=1e-12)
    smoothed = model.smooth(seen, log_likelihood=scores, **more)
    for name in model.variables:
        expected = [kept(names, logs, [(name, t)]) for t in range(steps)]
        assert_allclose(smoothed[name].log_values, expected, atol=1e-9)
        assert_allclose(smoothed[name].values, np.exp(expected), atol=1e-12)
    best = model.most_probable(seen, log_likelihood=scores, **more)
    paths = kept(names, logs, given(best.assignment))
    assert_allclose(best.log_prob, paths.max(), atol=1e-9)
    assert_allclose(model.entropy(seen, log_likelihood=scores, **more), entr(np.exp(paths)).sum(), atol=1e-9)


@every_case
def test_every_verb_takes_logarithms_as_it_takes_weights(case):
    case = Case(case)
    with np.errstate(divide="ignore"):
        scores = {name: np.log(weights) - 1000 for name, weights in case.soft.items()}
    # Where there are several, the last stays as weights.
    logs = dict(list(scores.items())[: max(1, len(scores) - 1)])
    soft = {"log_likelihood": logs, "likelihood": {n: w for n, w in case.soft.items() if n not in logs}}

    def ask(verb, *first, **more):
        return getattr(case.model, verb)(*first, case.seen, **soft, **case.times(case.steps) | more)

    assert_allclose(ask("log_prob") + 1000 * len(logs) * case.steps, case.ask("log_prob"), atol=1e-9)
    for verb, more in ("filter", {}), ("smooth", {}), ("forecast", case.times(case.steps + 1)):
        for name in case.model.states:
            assert_allclose(ask(verb, **more)[name].values, case.ask(verb, **more)[name].values, atol=1e-10)
    assert_allclose(ask("most_probable").log_prob, case.ask("most_probable").log_prob, atol=1e-9)
    assert (ask("sample", 20, seed=0).codes == case.ask("sample", 20, seed=0).codes).all()
    assert ask("plan").feasible


def test_updates_and_moment_matching_take_logarithms():
    scores, belief = np.array([[-800.0, 0], [0, -np.inf], [-1, -2]]), None
    for row in scores:
        belief = HMM.update(belief, log_likelihood={"state": row})
    assert_allclose(belief.log_prob, HMM.log_prob(log_likelihood={"state": scores}))
    soft = {"log_likelihood": {"mode": scores[:2]}}
    found = pj.approximate.MomentMatching(SWITCHING).log_prob([0.5, 1.0], **soft)
    assert_allclose(found, SWITCHING.log_prob([0.5, 1.0], **soft))


def test_scores_may_be_a_batch_ragged_or_labelled():
    scores = np.random.default_rng(0).normal(size=(2, 3, 2))
    each = [HMM.log_prob(log_likelihood={"state": own}) for own in (scores[0], scores[1], scores[1, :2])]
    assert_allclose(HMM.smooth(None, log_likelihood={"state": scores}).log_prob, each[:2])
    assert_allclose(HMM.log_prob(log_likelihood={"state": [scores[0], scores[1, :2]]}), each[::2])
    assert_allclose(HMM.log_prob(HMM.encode(log_likelihood={"state": scores})), each[:2])
    frame = pd.DataFrame(scores[0], pd.date_range("2020-01-01", periods=3), ["dry", "wet"])
    assert_allclose(HMM.log_prob(log_likelihood={"state": frame.iloc[::-1, ::-1]}), each[0])
    assert_allclose(HMM.log_prob(log_likelihood={"state": [*scores[1, :2], None]}), each[2])


def test_a_network_is_trained_through_padded_scores():
    scores = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
    scores[0, 1], scores[0, 2, 0], lengths = (0, -800), -np.inf, np.array([4, 2, 0])
    scores[1, 2:] = scores[2] = np.nan
    expected = HMM.smooth(log_likelihood={"state": [own[:n] for own, n in zip(scores, lengths)]})

    def total(scores, lengths):
        each = HMM.log_prob(log_likelihood={"state": scores}, lengths=lengths)
        return each.sum(), each

    run = jax.jit(jax.grad(total, has_aux=True))
    slopes, each = run(scores, lengths)
    assert_allclose(each, expected.log_prob, atol=1e-5)
    assert_allclose(slopes, np.nan_to_num(expected["state"].values), atol=1e-5)
    assert list(np.isnan(run(scores, np.array([5, 2, -1]))[1])) == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["HMM", "HMM's symbols", "CTBN"])
def test_gradients_of_logarithms_and_of_measures(case):
    case = Case(case)
    ((name, scores), *_), more = hard_scores(case, 1).items(), case.times(4)
    hidden = case.model.variables[0]

    def loss(scores):
        soft = {"log_likelihood": {name: scores}} | more
        logs = case.model.smooth(case.seen, **soft)[hidden].log_values[2, 1]
        return (
            logs
            + case.model.entropy(case.seen, **soft)
            + case.model.most_probable(case.seen, **soft).log_prob
        )

    # Off the ties, where the best path has no derivative.
    scores = scores + np.random.default_rng(0).normal(size=scores.shape)
    move = np.random.default_rng(1).normal(size=scores.shape)
    with jax.enable_x64():
        value, slopes = map(np.asarray, jax.jit(jax.value_and_grad(loss))(scores))
    assert_allclose(value, loss(scores), atol=1e-8)
    assert_allclose(
        (slopes * move).sum(), (loss(scores + 1e-5 * move) - loss(scores - 1e-5 * move)) / 2e-5, atol=1e-5
    )


def test_stacked_posteriors_have_steps_and_then_variables():
    model = pj.factorial_hmm([[0.6, 0.4], [0.1, 0.9]], [MOVE, MOVE], rows(np.random.default_rng(0), 2, 2, 2))
    found = model.smooth({"observation": [[0, 1, 1], [1]]})
    assert_allclose(found.stacked, np.stack([found[name].values for name in model.variables], 2))
    assert model.update(None, {"observation": 1}).stacked.shape == (3, 2)
    with pytest.raises(pj.EvidenceError, match="cannot be stacked"):
        HMM.smooth(SEEN).stacked  # noqa: B018


# --- Padded arrays.

SYMBOLS = pj.HMM([0.6, 0.4], MOVE, [[0.9, 0.1], [0.2, 0.8]])
PADDED = {
    "HMM": (SYMBOLS, np.array([[0, 1, 1, 9], [1, -1, 7, 7], [5, 5, 5, 5]]), None),
    "DBN": (DBN, np.array([[0, 1, 1, 9], [1, -1, 7, 7], [5, 5, 5, 5]]), "d"),
    "LDS": (LDS, np.array([[0.5, 1, 2, np.inf], [1, 8, 7, 7], [5, 5, 5, 5]])[..., None], None),
    "switching": (SWITCHING, np.array([[0.5, 1, 2, np.inf], [1, 8, 7, 7], [5, 5, 5, 5]])[..., None], None),
}


@pytest.mark.parametrize("name", PADDED)
def test_what_lies_past_the_lengths_is_not_read(name):
    (model, array, column), lengths = PADDED[name], np.array([3, 1, 0])
    padded, ragged = ({column: a} if column else a for a in (array, [a[:n] for a, n in zip(array, lengths)]))
    found, expected = model.smooth(padded, lengths=lengths), model.smooth(ragged)
    assert_allclose(found.log_prob, expected.log_prob, atol=1e-12)
    assert list(found.lengths) == [3, 1, 0]
    for got, wanted in (
        (found, expected),
        (model.forecast(padded, 2, lengths=lengths), model.forecast(ragged, 2)),
    ):
        assert_allclose(numbers(got[model.variables[0]])[:, :3], numbers(wanted[model.variables[0]]))
    assert_allclose(
        model.most_probable(padded, lengths=lengths).log_prob, model.most_probable(ragged).log_prob
    )
    assert model.sample(2, padded, lengths=lengths, seed=0).codes.shape[:3] == (3, 2, 4)


def test_a_fit_takes_lengths():
    array = PADDED["HMM"][1]
    fits = SYMBOLS.fit(array, lengths=[3, 1, 0], restarts=0), SYMBOLS.fit([[0, 1, 1], [1]], restarts=0)
    assert_allclose(*[fit.model.emission for fit in fits])


def test_minus_one_is_a_gap_in_a_jax_array_unless_it_is_a_label():
    array, run = (
        jnp.array([[0, -1, 1], [1, 0, 9]]),
        jax.jit(lambda seen, n: SYMBOLS.log_prob(seen, lengths=n)),
    )
    expected = SYMBOLS.log_prob([[0, None, 1], [1, 0]])
    assert_allclose(run(array, jnp.array([3, 2])), expected, rtol=1e-5)
    assert_allclose(SYMBOLS.log_prob(array, lengths=jnp.array([3, 2])), expected)
    assert list(np.isnan(run(array, jnp.array([3, 3])))) == [False, True]
    signs = pj.HMM(SYMBOLS.initial, MOVE, SYMBOLS.emission, states={"observation": [-1, 1]})
    assert_allclose(signs.log_prob(jnp.array([-1, 1])), SYMBOLS.log_prob([0, 1]))


@pytest.mark.slow
def test_traced_lengths_of_a_linear_system_under_vmap():
    array, lengths = PADDED["LDS"][1], np.array([3, 1, 0])
    found = jax.jit(jax.vmap(lambda seen, n: LDS.log_prob(seen, lengths=n)))(array, lengths)
    assert_allclose(found, LDS.log_prob(array, lengths=lengths), atol=1e-5)


# --- Entropy, KL and cross-entropy.


def moved(model, seed):
    """The same structure with other numbers, and the same zeros."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf * rng.uniform(0.5, 1, np.shape(leaf)), model)


@pytest.mark.parametrize("case", DISCRETE)
def test_measures_of_discrete_paths_against_enumeration(case):
    case, steps = Case(case), 3
    model, other, more = case.model, moved(case.model, 0), case.times(steps)
    columns = {name: column[:steps] for name, column in case.columns.items()}
    seen, soft = (
        columns if case.seen is case.columns else case.seen[:steps],
        {n: w[:steps] for n, w in case.soft.items()},
    )
    with np.errstate(divide="ignore"):
        scores = {name: np.log(weights) for name, weights in soft.items()}
    for variables in list(model.variables), list(getattr(model, "interface", model._on_path)):
        wanted = [(name, t) for name in variables for t in range(steps)]
        p, q = (
            np.exp(kept(*enumerated(each, columns, scores, steps, **more), wanted)) for each in (model, other)
        )
        asked = {"variables": variables, "likelihood": soft} | more
        assert_allclose(model.entropy(seen, **asked), entr(p).sum(), atol=1e-10)
        assert_allclose(model.kl(other, seen, **asked), rel_entr(p, q).sum(), atol=1e-10)
        assert_allclose(
            model.cross_entropy(other, seen, **asked), (entr(p) + rel_entr(p, q)).sum(), atol=1e-10
        )


def test_measures_of_a_batch_with_zeros_and_an_impossible_sequence():
    onward = pj.HMM([0.6, 0.4], [[0.5, 0.5], [0, 1]], [[0.5, 0.5, 0], [0.2, 0.8, 0]])
    dense, batch = pj.HMM([0.6, 0.4], MOVE, onward.emission), [[0, 1, 1], [1], [], [2, 0]]
    with pytest.warns(pj.ImpossibleRowsWarning, match="1 of 4 sequences: 3"):
        found = onward.entropy(batch), onward.kl(dense, batch), dense.kl(onward, batch)
    assert_allclose(found[0], [onward.entropy(batch[0]), onward.entropy([1]), 0, np.nan])
    assert_allclose(found[1], [onward.kl(dense, batch[0]), 0, 0, np.nan], atol=1e-12)
    assert_allclose(found[2], [np.inf, 0, 0, np.nan], atol=1e-12)
    with pytest.raises(pj.ImpossibleEvidence):
        onward.entropy([2])


def walk(weight):
    first = [pj.LinearGaussian("x", std=1)]
    step = pj.LinearGaussian("x", [pj.previous("x")], weights=[weight], std=0.5)
    return pj.DBN(first, [step, pj.LinearGaussian("y", ["x"], weights=[2], std=weight)])


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("kind", ["LDS", "LDS with its gaps", "DBN"])
def test_measures_of_gaussian_paths(kind, steps):
    if kind == "DBN":
        seen = columns = {"y": NUMBERS[:steps], "x": [None, None, 0.3, None][:steps]}
        models, variables = (walk(0.9), walk(0.4)), None
    else:
        seen, columns = NUMBERS[:steps], {"observation[0]": NUMBERS[:steps]}
        models, variables = (
            (LDS, pj.LDS(**NOISY | {"transition": np.eye(2)})),
            None if kind == "LDS" else LDS.variables,
        )
    networks, evidence = [model.unroll(steps) for model in models], given(columns)
    free = [n for n in networks[0].variables if n not in evidence and (kind != "LDS" or "state" in n[0])]
    p, q = (network.query(free, evidence) for network in networks)
    assert_allclose(models[0].entropy(seen, variables=variables), p.entropy())
    assert_allclose(models[0].kl(models[1], seen, variables=variables), p.kl(q), atol=1e-12)
    assert_allclose(
        models[0].entropy([seen, NUMBERS[:2] if kind != "DBN" else {"y": [0.5]}], variables=variables)[0],
        p.entropy(),
    )


def test_the_cross_entropy_of_chains_and_networks():
    unary = np.array([[0, 1.0], [-np.inf, 0], [2, 2]])
    models = pj.chain(unary, np.log(MOVE)), pj.chain(unary[:, ::-1].clip(-3), np.eye(2))
    p, q = (np.exp(logs := log_weights(each.to_markov())) / np.exp(logs).sum() for each in models)
    assert_allclose(models[0].cross_entropy(models[1]), -(p * np.log(q)).sum())
    assert_allclose(models[0].to_markov().cross_entropy(models[1].to_markov()), -(p * np.log(q)).sum())
    assert models[1].cross_entropy(models[0]) == np.inf


@pytest.mark.slow
def test_an_entropy_has_a_derivative_by_a_zero_that_opens_no_path():
    def entropy(zeros):
        unseen, barring = zeros
        array = jnp.array if isinstance(zeros, jax.Array) else np.array
        rows = array([[0.6, 0.4 - unseen, unseen], [0.2, 0.7, 0.1]])
        return pj.HMM([0.6, 0.4], array([[0.5, 0.5], [barring, 1 - barring]]), rows).entropy([0, 1, 1])

    slope = (entropy([1e-8, 0.0]) - entropy([0.0, 0.0])) / 1e-8
    assert_allclose(jax.jit(jax.grad(entropy))(np.zeros(2)), [slope, np.nan], rtol=1e-4)


@pytest.mark.slow
def test_a_cross_entropy_has_a_derivative_by_a_zero_unless_the_other_model_has_it_too():
    def cross_entropy(zeros):
        array = jnp.array if isinstance(zeros, jax.Array) else np.array
        p = pj.HMM(
            array([1 - zeros[0], zeros[0]]), array([[0.5, 0.5], [zeros[1], 1 - zeros[1]]]), SYMBOLS.emission
        )
        return p.cross_entropy(pj.HMM([1, 0], MOVE, SYMBOLS.emission), [0, 1, 1, 0])

    slope = (cross_entropy([0.0, 1e-8]) - cross_entropy([0.0, 0.0])) / 1e-8
    assert_allclose(jax.jit(jax.grad(cross_entropy))(np.zeros(2)), [np.nan, slope], rtol=1e-4)


@pytest.mark.slow
def test_a_kl_has_derivatives_by_the_zeros_of_the_second_model():
    def kl(zeros):
        array = jnp.array if isinstance(zeros, jax.Array) else np.array
        q = pj.HMM(
            array([1 - zeros[0], zeros[0]]), array([[0.5, 0.5], [zeros[1], 1 - zeros[1]]]), SYMBOLS.emission
        )
        return pj.HMM([1, 0], [[0.8, 0.2], [0, 1]], SYMBOLS.emission).kl(q, [0, 1, 1, 0])

    slopes = [(kl(step) - kl([0.0, 0.0])) / 1e-8 for step in 1e-8 * np.eye(2)]
    assert_allclose(jax.jit(jax.grad(kl))(np.zeros(2)), slopes, rtol=1e-4)


@pytest.mark.slow
def test_derivatives_that_do_not_exist_are_nan():
    onward = np.array([[0.5, 0.5], [0, 1]])
    slopes = jax.jit(jax.grad(lambda moves: pj.HMM([0.6, 0.4], moves, SYMBOLS.emission).entropy([0, 1, 1])))(
        onward
    )
    assert np.isnan(slopes[1, 0]) and np.isfinite(slopes[0]).all()

    def mean_draw(moves, means):
        emission = pj.LinearGaussian("y", intercept=means, std=1, discrete=["state"])
        return pj.HMM([0.6, 0.4], moves, emission).sample(4, steps=3, seed=0).values.mean()

    by_moves, by_means = jax.jit(jax.grad(mean_draw, (0, 1)))(np.array(MOVE), np.array([0.0, 3]))
    assert np.isnan(by_moves).all() and np.isclose(by_means.sum(), 1)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (
            lambda: HMM.smooth(log_likelihood={"state": [[0, 0], [0, np.inf]]}),
            "step 1, the log-likelihood of state",
        ),
        (lambda: HMM.smooth(log_likelihood={"state": [[0, np.nan]]}), "neither finite nor -inf"),
        (lambda: HMM.smooth(likelihood={"state": [[1, 1]]}, log_likelihood={"state": [[0, 0]]}), "in both"),
        (lambda: HMM.smooth(log_likelihood={"state": HMM.smooth(SEEN)["state"]}), "stands for weights"),
        (lambda: HMM.fit(SEEN, log_likelihood={"state": np.ones((4, 2))}), "only observations"),
        (lambda: SYMBOLS.smooth(np.zeros((2, 3), int), lengths=[1, 4]), "from 0 to the 3 steps given, not 4"),
        (lambda: SYMBOLS.smooth(np.zeros((2, 3), int), lengths=[1.0, 2]), "whole numbers of shape"),
        (lambda: SYMBOLS.smooth(np.zeros((2, 3), int), lengths=2), r"shape \(2,\)"),
        (lambda: SYMBOLS.smooth([[0, 1], [0]], lengths=[1, 1]), "lengths of their own"),
        (lambda: SYMBOLS.smooth(np.array([0, -1])), "-1 is not a state"),
        (lambda: SYMBOLS.update(None, 0, lengths=1), "takes no lengths="),
        (lambda: DBN.entropy({"d": [0, 1]}, variables="a"), "must include b"),
        (lambda: HMM.entropy(SEEN, variables="stat"), "Did you mean 'state'"),
        (lambda: HMM.kl(SYMBOLS, SEEN), "same variables and states"),
        (lambda: SWITCHING.entropy(NUMBERS), "unroll"),
        (lambda: AUTOREGRESSIVE.entropy({"y": [1.0, None]}, variables="y"), "unroll"),
        (lambda: AUTOREGRESSIVE.entropy({"y": [1.0, 2.0]}, variables="y"), "must include m"),
    ],
)
def test_what_cannot_be_meant_is_refused(ask, message):
    with pytest.raises(pj.Error, match=message):
        ask()
