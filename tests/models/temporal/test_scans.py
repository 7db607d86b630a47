"""Range, length and derivatives."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import pgmjax as pj
from pgmjax.contraction.chain.answers import Ask, answer
from pgmjax.contraction.chain.forward_backward import Way
from pgmjax.contraction.recurrence import execute
from pgmjax.contraction.semiring import Values
from pgmjax.models.temporal.fitting import expected_statistics
from pgmjax.models.temporal.grounding import Grounding
from tests.models.temporal.test_dbn import MACHINE, random_dbn
from tests.models.temporal.test_hmm import LEFT_TO_RIGHT, TEXTBOOK
from tests.models.temporal.unrolled import rows

# The state never changes, and 120 steps of one symbol drive its two values 1e360 apart.
FROZEN = pj.HMM([0.5, 0.5], np.eye(2), [[0.999, 0.001], [0.001, 0.999]])
THERE_AND_BACK = [0] * 120 + [1] * 121


def in_logs(hmm, logs):
    """Forward and backward as in a textbook, in logarithms, from each step's log-likelihoods."""
    with np.errstate(divide="ignore"):
        alphas, betas, moves = [np.log(hmm.initial) + logs[0]], [0 * logs[0]], np.log(hmm.transition)
    for ahead, behind in zip(logs[1:], logs[:0:-1]):
        alphas.append(np.logaddexp.reduce(alphas[-1][:, None] + moves, 0) + ahead)
        betas.append(np.logaddexp.reduce(moves + behind + betas[-1], 1))
    return logsumexp(alphas[-1]), softmax(np.array(alphas) + betas[::-1], 1)


def test_entries_drift_apart_and_come_back(executor):
    found = FROZEN.smooth(THERE_AND_BACK)
    assert_allclose(found["state"].values, [[0.001, 0.999]] * 241)
    assert_allclose(found.log_prob, 120 * np.log(0.999 * 0.001) + np.log(0.5))


def test_so_they_do_under_every_other_verb():
    belief = None
    for symbol in THERE_AND_BACK:
        belief = FROZEN.update(belief, symbol)
    assert_allclose(belief["state"].values, [0.001, 0.999])
    assert_allclose(FROZEN.filter(THERE_AND_BACK)["state"].values[-1], [0.001, 0.999])
    assert_allclose(FROZEN.most_probable(THERE_AND_BACK).log_prob, np.log(0.999))
    assert FROZEN.sample(50, THERE_AND_BACK, seed=0).codes[..., 0].mean() > 0.9
    counts = expected_statistics(FROZEN._template, FROZEN.encode(THERE_AND_BACK)).step
    assert_allclose(counts["state"], 240 * np.diag([0.001, 0.999]))
    assert_allclose(counts["observation"], np.outer([0.001, 0.999], [120, 121]))


@pytest.mark.parametrize("seed", range(20))
def test_extreme_models(seed):
    rng = np.random.default_rng(seed)
    moves = rows(rng, 4, 4, zeros=0.4) ** rng.choice([1, 30, 150])
    emission = pj.LinearGaussian("y", intercept=np.arange(4) * rng.choice([1, 12, 30]), std=1, discrete=["s"])
    hmm = pj.HMM(rows(rng, 4, zeros=0.4), moves / moves.sum(1, keepdims=True), emission)
    seen = emission.intercept[rng.integers(4, size=30)] + rng.normal(size=30)
    log_prob, smoothed = in_logs(hmm, emission.log_density(seen[:, None]))
    found = hmm.smooth(seen)
    assert_allclose(found.log_prob, log_prob, rtol=1e-12)
    assert_allclose(found["state"].values, smoothed, rtol=1e-8, atol=1e-100)


def test_a_sparse_matrix_in_logarithms(executor):
    rng, ring = np.random.default_rng(0), np.roll(np.eye(12), 1, 1)
    moves = (np.eye(12) + ring + ring @ ring * (rng.random(12) < 0.5)) * rng.random((12, 12))
    emission = pj.LinearGaussian("y", intercept=20 * np.arange(12), std=1, discrete=["s"])
    hmm, seen = pj.HMM(rows(rng, 12), moves / moves.sum(1, keepdims=True), emission), 220 * rng.random(6)
    log_prob, smoothed = in_logs(hmm, emission.log_density(seen[:, None]))
    found = hmm.smooth(seen)
    assert_allclose(found.log_prob, log_prob, rtol=1e-12)
    assert_allclose(found["state"].values, smoothed, rtol=1e-8, atol=1e-300)
    assert list(hmm.most_probable(seen).assignment["state"]) == list(smoothed.argmax(1))


@pytest.mark.parametrize("size", [3, 32])
@pytest.mark.parametrize("back", [0, 100])
def test_a_state_left_far_behind_needs_logarithms_only_if_it_returns(size, back):
    moves = (np.eye(size) + np.eye(size, k=1)) / 2
    moves[-1, -1] = 1
    emission = pj.LinearGaussian("y", intercept=np.arange(size) * 10.0, std=1, discrete=["s"])
    hmm = pj.HMM(np.eye(size)[0], moves, emission)
    seen = np.append(emission.intercept.repeat(6), np.full(back, emission.intercept[-2]))
    seen = np.insert(seen, 6 * size, np.full(20, emission.intercept[-1]))
    shape, chain = Grounding(hmm._template, hmm.encode(seen)).chain()
    with np.errstate(all="ignore"):
        sound = [answer(chain, None, (shape, Ask("total"), Way(Values, tracked=t)))[0] for t in (False, True)]
    assert sound == [False, not back]
    log_prob, smoothed = in_logs(hmm, emission.log_density(seen[:, None]))
    found = hmm.smooth([seen, seen[:5]])
    assert_allclose([found.log_prob[0], hmm.log_prob(seen)], log_prob, rtol=1e-12)
    assert_allclose(found["state"].values[0], smoothed, rtol=1e-8, atol=1e-100)


def test_far_apart_emissions_need_no_logarithms():
    hmm = pj.HMM(
        [0.5, 0.5], TEXTBOOK.transition, pj.LinearGaussian("y", intercept=[0, 99], std=1, discrete=["s"])
    )
    shape, chain = Grounding(hmm._template, hmm.encode([0.0, 99.0, 98.0])).chain()
    assert answer(chain, None, (shape, Ask("beliefs"), Way(Values)))[0]


@pytest.mark.parametrize(("leaves", "forgets"), [(0.3, True), (1e-5, False)])
def test_chunks_are_used_only_where_they_agree(leaves, forgets):
    hmm = pj.HMM([0.9, 0.1], [[1 - leaves, leaves], [leaves, 1 - leaves]], [[0.52, 0.48], [0.48, 0.52]])
    seen = np.random.default_rng(0).integers(2, size=4200)
    batch = [seen, seen[:1000], seen[:700]]
    shape, chain = Grounding(hmm._template, hmm.encode(batch)).chain()
    assert answer(chain, None, (shape, Ask("beliefs"), Way(Values, 500)))[0] == forgets
    found = hmm.smooth(batch)
    for at, one in enumerate(batch):
        log_prob, smoothed = in_logs(hmm, np.log(hmm.emission.T[one]))
        assert_allclose(found.log_prob[at], log_prob, rtol=1e-12)
        assert_allclose(found["state"].values[at, : len(one)], smoothed, rtol=1e-9)


def test_a_million_steps_in_linear_memory():
    # With equal rows the steps are independent, which gives the answer in closed form.
    hmm = pj.HMM([0.6, 0.4], [[0.6, 0.4]] * 2, TEXTBOOK.emission)
    seen = np.random.default_rng(0).integers(2, size=10**6)
    joint = hmm.emission.T[seen] * [0.6, 0.4]
    tracemalloc.start()
    with pj.options(executor="numpy"):
        found = hmm.smooth(seen)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * joint.nbytes
    assert_allclose(found.log_prob, np.log(joint.sum(1)).sum(), rtol=1e-10)
    assert_allclose(found["state"].values, joint / joint.sum(1, keepdims=True))


def test_the_program_does_not_grow_with_the_length():
    def size(steps):
        seen = MACHINE.encode({"noise": np.zeros(steps, int)})
        return str(jax.make_jaxpr(pj.DBN.log_prob)(MACHINE, seen)).count(" = ")

    # A long sequence also has a branch for accelerators.
    assert size(5) == size(200) and size(500) == size(3000)


def test_a_job_in_a_loop_is_soon_compiled():
    def is_compiled(array):
        return np.float32(isinstance(array, jax.Array))

    def calls(steps):
        return [execute(is_compiled, np.zeros(steps), steps=steps, terms=1) for _ in range(4)]

    # Compiling takes 8 times as long as the first of these jobs, and 1,600 times as long as the second.
    assert calls(2000) == [0, 0, 0, 1] and calls(10) == [0, 0, 0, 0]


def test_too_much_is_refused():
    with pj.options(memory_limit=10**5), pytest.raises(pj.TooLarge, match=r"10,000 steps.*4 joint states"):
        MACHINE.smooth({"noise": np.zeros(10000, int)})


def slopes(function, model, step):
    """Forward differences by each parameter, which a zero allows too."""
    leaves, tree = jax.tree.flatten(model)
    found = [np.zeros(leaf.shape) for leaf in leaves]
    for number, leaf in enumerate(leaves):
        for at in np.ndindex(leaf.shape):
            moved = [each.copy() for each in leaves]
            moved[number][at] += step
            found[number][at] = (function(tree.unflatten(moved)) - function(model)) / step
    return found


@pytest.mark.slow
def test_each_sequence_has_its_own_gradient():
    dbn, columns = random_dbn(1)
    batch = dbn.encode([columns, {name: column[:2] for name, column in columns.items()}])

    def loss(dbn):
        return dbn.log_prob(batch) @ np.array([1.0, 3.0])

    with jax.enable_x64():
        found = jax.jit(jax.grad(loss))(dbn)
    with pj.options(executor="numpy"):
        for mine, theirs in zip(jax.tree.leaves(found), slopes(loss, dbn, 1e-8)):
            assert_allclose(mine, theirs, rtol=1e-5, atol=1e-5)


def test_the_gradient_at_a_zero_survives_underflow():
    with jax.enable_x64():
        found = jax.tree.map(np.asarray, jax.jit(jax.grad(pj.HMM.log_prob))(FROZEN, np.array(THERE_AND_BACK)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    with pj.options(executor="numpy"):
        initial, transition, _ = slopes(lambda hmm: hmm.log_prob(THERE_AND_BACK), FROZEN, 1e-9)
    assert_allclose(found.initial, initial, atol=1e-3)
    counts = np.outer([0.001, 0.999], [120, 121])
    assert_allclose(found.emission, counts / FROZEN.emission - counts.sum(1, keepdims=True))
    assert_allclose(found.transition[1, 0], transition[1, 0], rtol=1e-4)


@pytest.mark.slow
def test_posteriors_and_second_derivatives():
    def answers(x):
        hmm = pj.HMM(
            [1, 0, 0], LEFT_TO_RIGHT.transition + x * (np.eye(3)[::-1] - np.eye(3)), LEFT_TO_RIGHT.emission
        )
        return hmm.smooth([0, 1, 0, 1])["state"].values[2, 0], hmm.log_prob([0, 1, 0, 1])

    def derivatives(x):
        return jax.grad(lambda x: answers(x)[0])(x), jax.hessian(lambda x: answers(x)[1])(x)

    with jax.enable_x64():
        slope, curvature = jax.jit(derivatives)(0.0)
    assert_allclose(slope, (answers(1e-8)[0] - answers(0.0)[0]) / 1e-8, rtol=1e-5)
    assert_allclose(curvature, (answers(2e-5)[1] - 2 * answers(1e-5)[1] + answers(0.0)[1]) / 1e-10, rtol=1e-3)


@pytest.mark.slow
def test_verbs_under_jit_and_vmap():
    seen = np.array([[0, 1, 0], [1, 1, 0], [0, 5, 0]])

    def verbs(hmm, one):
        first = hmm.update(None, one[0])
        last, _ = jax.lax.scan(lambda belief, now: (hmm.update(belief, now), None), first, one[1:])
        return hmm.smooth(one), hmm.most_probable(one), last, hmm.sample(2, one, seed=jax.random.key(0))

    smoothed, best, last, draws = jax.jit(jax.vmap(verbs, (None, 0)))(TEXTBOOK, seen)
    expected = TEXTBOOK.smooth(seen[:2])
    assert smoothed.log_prob.dtype == np.float32
    assert_allclose(smoothed["state"].values[:2], expected["state"].values, rtol=1e-5)
    assert_allclose(last["state"].values[:2], expected["state"].values[:, -1], rtol=1e-5)
    assert_allclose(best.log_prob[:2], TEXTBOOK.most_probable(seen[:2]).log_prob, rtol=1e-5)
    assert (draws.codes[:2, :, :, 1] == seen[:2, None]).all()
    assert np.isnan(smoothed["state"].values[2]).all()
