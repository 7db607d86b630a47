"""`pj.chain` against the enumeration of the same scores as a Markov network."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.enumeration import log_mass, log_weights, posterior
from tests.sweeps import sweep


def network(unary, pairwise):
    length, size = unary.shape
    pairwise = np.broadcast_to(pairwise, (length - 1, size, size))
    factors = [pj.Factor([t], log_values=unary[t]) for t in range(length)]
    return pj.MarkovNetwork(factors + [pj.Factor([t, t + 1], log_values=p) for t, p in enumerate(pairwise)])


def scores(rng, shape, spread=1.0, zeros=0.15):
    return np.where(rng.random(shape) < zeros, -np.inf, rng.normal(size=shape) * spread)


def check_every_verb(rng, model, reference):
    length, size = len(reference.variables), len(reference.states[0])
    given = {int(t): int(rng.integers(size)) for t in rng.permutation(length)[: rng.choice([0, 1, length])]}
    soft = {int(t): rng.random(size) for t in rng.permutation(length)[: rng.integers(2)]}
    asked = rng.permutation(length)[: rng.integers(4)].tolist()
    mass, arguments = log_mass(reference, given, soft), {"given": given, "likelihood": soft}
    assert_allclose(model.log_partition(**arguments), mass, atol=1e-9)
    if mass == -np.inf:
        assert model.log_prob(**arguments) == -np.inf
        for verb in model.marginals, model.most_probable:
            with pytest.raises(pj.ImpossibleEvidence):
                verb(**arguments)
        return
    assert_allclose(model.log_prob(**arguments), mass - log_mass(reference), atol=1e-9)
    for t, found in model.marginals(**arguments).items():
        assert_allclose(found.values, posterior(reference, [t], given, soft), rtol=1e-9, atol=1e-290)
    joint = posterior(reference, asked, given, soft)
    assert_allclose(model.query(asked, **arguments).values, joint, rtol=1e-9, atol=1e-290)
    for variables, table in (asked, joint), (None, posterior(reference, range(length), given, soft)):
        best = model.most_probable(variables=variables, **arguments)
        assert_allclose(np.exp(best.log_prob), table.max(), rtol=1e-9)
        assert_allclose(table[tuple(best.cases.codes)], table.max(), rtol=1e-9)


@pytest.mark.parametrize("seed", sweep(range(150), 60))
def test_every_verb(seed):
    rng = np.random.default_rng(seed)
    length, size, spread = rng.integers(1, 7), rng.integers(1, 4), rng.choice([1, 1, 400, 3000])
    unary = scores(rng, (length, size), spread, 0.08)
    pairwise = scores(rng, (length - 1,) * (seed % 2) + (size, size), spread)
    check_every_verb(rng, pj.chain(unary, pairwise), network(unary, pairwise))


@pytest.mark.parametrize("spread", [1, 3000])
def test_the_jax_executor(spread):
    rng = np.random.default_rng(1)
    unary, pairwise = scores(rng, (5, 3), spread, 0), scores(rng, (3, 3), spread)
    with pj.options(executor="jax"):
        check_every_verb(np.random.default_rng(3), pj.chain(unary, pairwise), network(unary, pairwise))


def batch(seed, pairwise_shape, spread=1.0):
    rng, lengths = np.random.default_rng(seed), np.array([5, 1, 3, 0, 4])
    unary, pairwise = scores(rng, (5, 5, 3), spread, 0), scores(rng, pairwise_shape, spread, 0)
    pairwise[..., 0, 1] = -np.inf
    unary[np.arange(5) >= lengths[:, None]] = np.nan
    return pj.chain(unary, pairwise, lengths=lengths), lengths


@pytest.mark.parametrize("shape", [(3, 3), (4, 3, 3), (5, 4, 3, 3), (5, 1, 3, 3)])
@pytest.mark.parametrize("spread", [1, 2000])
def test_a_padded_batch_is_its_rows(shape, spread):
    model, lengths = batch(0, shape, spread)
    frame = pd.DataFrame({0: [2, None, 1, 1, None], 4: [None, 0, 0, 0, 1]})
    log_probs, marginals, best = model.log_prob(frame), model.marginals(frame), model.most_probable(frame)
    joint, some = model.query([2, 0], frame), model.most_probable(frame, variables=[3, 1])
    assert log_probs[3] == best.log_prob[3] == model.log_partition()[3] == 0
    assert_allclose(model.log_prob(best.cases), best.log_prob + log_probs, atol=1e-9)
    for row, length in enumerate(lengths):
        assert not marginals.stacked[row, length:].any() and (best.cases.codes[row, length:] == -1).all()
        if length:
            one = model.row(row)
            reference = network(one.log_unary, one.log_pairwise)
            given = {t: int(cell) for t, cell in frame.iloc[row].dropna().items() if t < length}
            assert_allclose(log_probs[row], log_mass(reference, given) - log_mass(reference), atol=1e-9)
            for t in range(length):
                assert_allclose(marginals[t].values[row], posterior(reference, [t], given), atol=1e-11)
            weights = log_weights(reference, given)
            assert weights[tuple(best.cases.codes[row, :length])] == weights.max()
            assert_allclose(
                joint.values[row], posterior(reference, [2, 0], given) if length > 2 else 0, atol=1e-11
            )
            table = posterior(reference, [t for t in (3, 1) if t < length], given)
            assert_allclose(np.exp(some.log_prob[row]), table.max())


def test_one_chain_takes_many_cases_and_marks_the_impossible():
    model = pj.chain(np.zeros((3, 2)), [[0, -np.inf], [0, 0]], states=["a", "b"])
    frame = pd.DataFrame({0: ["a", "a", "b"], 2: ["a", "b", None]}, index=["p", "q", "r"])
    with pytest.warns(pj.ImpossibleRowsWarning, match="1 of 3 rows: q"):
        found = model.marginals(frame).to_pandas()
    assert_allclose(found[1, "b"], [0, np.nan, 2 / 3])
    assert list(found.index) == ["p", "q", "r"]


def test_samples_follow_the_posterior(executor):
    model, _ = batch(2, (3, 3))
    codes = model.sample(20_000, {1: 2}, seed=0).codes
    assert codes.shape == (5, 20_000, 5) and (codes[2, :, 3:] == -1).all()
    counts = np.bincount(codes[2, :, :3] @ [9, 3, 1], minlength=27) / 20_000
    expected = posterior(model.row(2), [0, 1, 2], {1: 2}).ravel()
    assert_allclose(counts, expected, atol=0.012)
    assert not counts[expected == 0].any()


def test_huge_offsets_change_no_posterior():
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(6, 3)), rng.normal(size=(3, 3))
    unary[2] = 0
    plain = pj.chain(unary, pairwise)
    unary[2] = 1e200
    shifted = pj.chain(unary, pairwise)
    assert_allclose(shifted.marginals().stacked, plain.marginals().stacked)
    assert_allclose(shifted.log_prob({4: 1}), plain.log_prob({4: 1}))


def test_states_that_drift_apart_and_come_back():
    unary = np.concatenate([np.tile([0, -5.0], (400, 1)), np.tile([-5.0, 0], (400, 1))])
    model = pj.chain(unary, [[0, -np.inf], [-np.inf, 0]])
    assert_allclose(model.marginals().stacked, 0.5)
    assert_allclose(jax.jit(lambda m: m.marginals())(model).stacked, 0.5, rtol=1e-5)


def test_gradients_are_expected_counts_even_at_forbidden_pairs():
    @jax.jit
    def gradient(unary, pairwise, lengths):
        return jax.grad(lambda u, p: pj.chain(u, p, lengths=lengths).log_partition().sum(), (0, 1))(
            unary, pairwise
        )

    for spread in 1, 200:
        model, _ = batch(3, (3, 3), spread)
        by_unary, by_pair = gradient(*jax.tree.leaves(model))
        assert by_unary.dtype == np.float32
        assert_allclose(by_unary, model.marginals().stacked, atol=1e-4)
        assert_allclose(by_pair, sum(model.query([t, t + 1]).values.sum(0) for t in range(4)), atol=1e-4)
        assert by_pair[0, 1] == 0


@pytest.mark.slow
def test_the_hessian_is_the_covariance():
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(3, 2)), np.array([[0.3, -np.inf], [0.1, 0]])
    hessian = jax.jit(jax.hessian(lambda u: pj.chain(u, pairwise).log_partition()))(unary)
    joint = posterior(network(unary, pairwise), [0, 2])
    assert_allclose(hessian[0, :, 2], joint - np.outer(joint.sum(1), joint.sum(0)), atol=1e-5)


def test_traced_verbs_under_vmap_with_partial_labels():
    model, _ = batch(4, (3, 3))
    labels = np.array([[0, 0, 2, 1, 1], [2, 0, 0, 0, 0], [1, -1, 0, -1, -1], [0] * 5, [2, 2, 2, 2, -1]])

    def verbs(unary, length, codes, key):
        one = pj.chain(unary, model.log_pairwise, lengths=length)
        cases = pj.Cases(range(5), codes)
        return one.log_prob(cases), one.most_probable().cases.codes, one.sample(2, cases, seed=key).codes

    keys = jax.random.split(jax.random.key(0), 5)
    log_probs, paths, draws = jax.jit(jax.vmap(verbs))(model.log_unary, model.lengths, labels, keys)
    assert_allclose(log_probs, model.log_prob(pj.Cases(range(5), labels)), atol=1e-5)
    assert (paths == model.most_probable().cases.codes).all()
    assert (draws[0] == labels[None, 0]).all()


def test_what_a_concrete_call_refuses_is_nan_under_a_trace():
    unary = np.zeros((4, 3, 2))
    unary[1, 1, 0], unary[2, 2, 0] = np.inf, np.nan
    log_z = jax.jit(lambda u, n: pj.chain(u, np.zeros((2, 2)), lengths=n).log_partition())
    assert_allclose(log_z(unary, np.array([3, 3, 2, 4])), [np.log(8), np.nan, np.log(4), np.nan], rtol=1e-6)


@pytest.mark.slow
def test_the_code_does_not_grow_with_the_length():
    def lines(length):
        def verbs(unary, codes):
            model = pj.chain(unary, jnp.eye(3))
            cases = pj.Cases(range(length), codes)
            return model.log_prob(cases), model.marginals(), model.most_probable(), model.sample(1, seed=0)

        return str(jax.make_jaxpr(verbs)(np.zeros((length, 3)), np.zeros(length, int))).count(" = ")

    # A long chain also has a branch for accelerators, and a very long one a branch for chunks.
    assert lines(10) == lines(200) and lines(1500) == lines(3000) and lines(5000) == lines(20000)


def test_a_concrete_chain_stays_float64_inside_a_trace(executor):
    model = pj.chain([[0, 1e-12], [0, 0]], np.zeros((2, 2)))
    found = []
    jax.jit(lambda x: found.append(model.log_partition()) or x)(1.0)
    assert_allclose(found[0] - np.log(4), 5e-13, rtol=1e-2)


def test_the_rest_comes_from_the_network():
    model = pickle.loads(pickle.dumps(pj.chain(np.zeros((4, 2)), np.eye(2))))
    assert model.separated(0, 2, 1) and model.independent(0, 2, [1]) and not model.independent(0, 2)
    assert model.plan().width == 1 and len(model.factors) == 7
    with pytest.raises(pj.ModelError, match=r"\.row\(i\)"):
        batch(0, (3, 3))[0].plan()


@pytest.mark.parametrize(
    ("unary", "pairwise", "more", "message"),
    [
        (np.zeros(3), np.eye(3), {}, "log_unary must be"),
        (np.zeros((4, 3)), np.eye(2), {}, r"calls for \(3, 3\)"),
        ([[0, np.nan]], np.eye(2), {}, r"log_unary\[0, 1\] is nan"),
        (np.zeros((2, 2)), [[0, np.inf], [0, 0]], {}, r"log_pairwise\[0, 1\] is inf"),
        (np.zeros((2, 4, 2)), np.eye(2), {"lengths": [4, 5]}, r"lengths\[1\] is 5"),
        (np.zeros((2, 4, 2)), np.eye(2), {"lengths": [1.5, 2]}, "whole numbers"),
        (np.zeros((4, 2)), np.eye(2), {"states": ["a"]}, "1 labels"),
    ],
)
def test_bad_input(unary, pairwise, more, message):
    with pytest.raises(pj.ModelError, match=message):
        pj.chain(unary, pairwise, **more)


def test_the_derivative_by_a_zero_likelihood_weight():
    rng = np.random.default_rng(0)
    model, weights = pj.chain(rng.normal(size=(4, 3)), rng.normal(size=(3, 3))), np.array([0.5, 0.0, 2.0])

    def log_prob(weights):
        return model.log_prob({0: 1}, likelihood={2: weights, 3: [0.0, 1.0, 0.3]})

    # The probability is linear in the weights.
    expected = [np.exp(log_prob(unit) - log_prob(weights)) for unit in np.eye(3)]
    assert_allclose(jax.jit(jax.grad(log_prob))(weights), expected, rtol=1e-4)


@pytest.mark.slow
def test_the_derivative_of_marginals_by_a_zero_likelihood_weight():
    rng = np.random.default_rng(0)
    model, weights = pj.chain(rng.normal(size=(4, 3)), rng.normal(size=(3, 3))), np.array([0, 0.5, 2])

    def posteriors(weights):
        return model.marginals({0: 1}, likelihood={2: weights, 3: [0.0, 1.0, 0.3]}).stacked

    expected = [(posteriors(weights + 1e-7 * way) - posteriors(weights)) / 1e-7 for way in np.eye(3)]
    assert_allclose(jax.jit(jax.jacrev(posteriors))(weights), np.stack(expected, -1), atol=1e-5)


@pytest.mark.parametrize("chains", [3, 4])
@pytest.mark.parametrize("steps", [(), (4,)])
def test_a_stack_of_chains_is_a_batch(chains, steps):
    # Four matrices could also be one for each step.
    rng = np.random.default_rng(0)
    unary, pairwise = rng.normal(size=(chains, 5, 3)), rng.normal(size=(chains, *steps, 3, 3))
    expected = [pj.chain(*each).log_partition() for each in zip(unary, pairwise)]
    stack = jax.vmap(pj.chain)(unary, pairwise)
    assert_allclose(stack.log_partition(), expected, rtol=1e-5)
    assert_allclose(stack.row(1).log_partition(), expected[1], rtol=1e-5)
