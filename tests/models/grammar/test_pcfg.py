"""A grammar's verbs on concrete sentences, against the enumeration of parse trees."""

from collections import Counter
from math import comb

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj
from tests.models.grammar.parses import (
    SHAPES,
    WORDS,
    check_k_best,
    log_inside,
    normalised,
    parses,
    random_arrays,
    span_marginals,
    tree_of,
)

pytestmark = pytest.mark.filterwarnings("ignore::pgmjax.ImpossibleRowsWarning")


@pytest.fixture(autouse=True)
def in_numpy():
    with pj.options(executor="numpy"):
        yield


def splitting(p):
    """S -> S S with probability p, and otherwise S -> a."""
    return pj.PCFG([1], [[[p]]], [[1 - p]], symbols=["S"], vocabulary=["a"])


def fish():
    rules = {("S", "N", "V"): 0.4, ("S", "N", "VP"): 0.6, ("VP", "V", "N"): 1}
    words = {("N", "cats"): 0.7, ("N", "fish"): 0.3, ("V", "fish"): 0.2, ("V", "eat"): 0.8}
    return pj.PCFG.from_rules("S", rules | words)


@pytest.mark.parametrize("kind", ["dense", "zeros", "ties"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_verb_agrees_with_enumeration(shape, kind):
    rng = np.random.default_rng([*shape, len(kind)])
    arrays, lengths = random_arrays(rng, shape, kind), np.array([4, 1, 5, 2, 3, 0, 4])
    codes, scores = rng.integers(-1, WORDS, (7, 5)), None
    if kind != "ties":
        scores = np.where(rng.random((7, 5, shape[2])) < 0.1, -np.inf, 3 * rng.normal(size=(7, 5, shape[2])))
        scores[np.arange(5)[None] >= lengths[:, None]] = np.nan
    grammar, given = pj.PCFG(*arrays), {"lengths": lengths, "log_likelihood": scores}
    totals, spans = grammar.log_prob(codes, **given), grammar.marginals(codes, **given)
    best, draws = grammar.most_probable(codes, **given), grammar.sample(3, codes, seed=0, **given)
    ranked = grammar.most_probable(codes, k=12, **given)
    for row, length in enumerate(lengths):
        trees = parses(arrays, codes[row, :length], None if scores is None else scores[row])
        check_k_best(ranked.log_prob[row], ranked.cases.codes[row], trees)
        if not (total := sum(trees.values())):
            assert totals[row] == best.log_prob[row] == -np.inf and np.isnan(spans.values[row]).all()
            assert best.tree[row] is None and draws.tree[row] == [None] * 3
            continue
        assert_allclose(totals[row], np.log(total), atol=1e-12)
        assert_allclose(spans.values[row], span_marginals(trees, 5, shape[0]), rtol=1e-11)
        assert_allclose(trees[tree_of(best.cases.codes[row])], max(trees.values()), rtol=1e-12)
        assert_allclose(np.exp(best.log_prob[row]), max(trees.values()) / total, rtol=1e-11)
        for nodes, words, log_prob in zip(draws.cases.codes[row], draws.words[row], draws.log_prob[row]):
            assert all(code in (-1, word) for code, word in zip(codes[row, :length], words, strict=True))
            weight = parses(arrays, words, None if scores is None else scores[row])[tree_of(nodes)]
            assert_allclose(log_prob, np.log(weight / total), atol=1e-11)


@pytest.mark.parametrize("length", [1, 2, 4, 200])
def test_a_sentence_has_a_catalan_number_of_trees(length):
    trees, p = comb(2 * length - 2, length - 1) // length, 0.001
    expected = np.log(float(trees)) + (length - 1) * np.log(p) + length * np.log(1 - p)
    assert_allclose(splitting(p).log_prob(["a"] * length), expected, rtol=1e-12)
    assert_allclose(splitting(p).most_probable(["a"] * length).log_prob, -np.log(float(trees)), atol=1e-9)


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5])
def test_scores_that_are_thousands_apart_lose_no_parse(seed):
    rng = np.random.default_rng(seed)
    arrays, sentence = random_arrays(rng, (4, 2, 3), "zeros"), rng.integers(WORDS, size=12)
    arrays = normalised(arrays[0], arrays[1] ** 200, arrays[2] + 0.1)
    scores = 1000 * rng.normal(size=(12, 3))
    grammar = pj.PCFG(*arrays)
    assert_allclose(
        grammar.log_prob(sentence, log_likelihood=scores), log_inside(arrays, sentence, scores), rtol=1e-12
    )
    assert_allclose(grammar.marginals(sentence, log_likelihood=scores).values.sum(), 23, rtol=1e-9)


def test_labels_go_in_and_come_out():
    grammar, sentence = fish(), ["cats", "eat", "fish"]
    assert_allclose(np.exp(grammar.log_prob(sentence)), 0.6 * 0.7 * 0.8 * 0.3)
    best = grammar.most_probable(sentence)
    assert best.tree == ("S", ("N", "cats"), ("VP", ("V", "eat"), ("N", "fish"))) and best.words == sentence
    assert repr(best).startswith("<Parse: (S (N cats) (VP (V eat) (N fish))); log_prob ")
    assert best.to_pandas()["symbol"].tolist() == ["S", "N", "VP", "V", "N"]
    assert grammar.marginals(sentence)[1, 2, "VP"] == pytest.approx(1)
    batch = pd.Series([sentence, ["fish", None]], ["long", "short"])
    assert_allclose(np.exp(grammar.log_prob(batch)), [0.1008, 0.12])
    assert_allclose(grammar.log_prob(grammar.encode(batch)), grammar.log_prob(batch))
    assert grammar.marginals(batch).index.tolist() == ["long", "short"]
    scores = pd.DataFrame({"V": [0, 0.5], "N": [2, 0]})
    assert_allclose(grammar.log_prob(["fish", None], log_likelihood=scores), np.log(0.12) + 2.5)
    for shuffled in scores[::-1], {"V": scores["V"][::-1], "N": scores["N"]}:
        found = grammar.log_prob(pd.Series(["fish", None]), log_likelihood=shuffled)
        assert_allclose(found, np.log(0.12) + 2.5)
    masked = np.ma.array([[2, 0], [9, 9]], mask=[[0, 0], [1, 1]])
    assert_allclose(grammar.log_prob(["fish", None], log_likelihood=masked), np.log(0.12) + 2)


def test_a_batch_keeps_its_index():
    grammar, batch = fish(), pd.Series([["cats", "eat", "fish"], ["fish", "eat"]], [1, 0])
    expected = np.log([0.1008, 0.096])
    words = pd.Series(["fish", "eat", "fish", "cats", "eat"], [[1, 0, 0, 1, 1], [2, 1, 0, 0, 1]])
    for given in batch, batch.to_frame("text"), words, grammar.encode(batch):
        assert_allclose(grammar.log_prob(given, lengths=pd.Series([2, 3])), expected)
        assert grammar.most_probable(given).to_pandas().index.unique(0).tolist() == [1, 0]
        assert_allclose(grammar.fit(given, weights=pd.Series([1, 3])).model.rules[0].max(), 0.75)
    scores = pd.Series([np.ones((2, 2)), np.ones((3, 2))])
    assert_allclose(grammar.log_prob(batch, log_likelihood=scores), np.add(expected, [3, 2]))


def test_padding_is_not_taken_for_words():
    padded = pd.Series(["cats eat fish", "fish eat"]).str.split(expand=True)
    with pytest.raises(pj.EvidenceError, match=r"sentence 1 ends in a gap.*lengths="):
        fish().log_prob(padded)
    assert_allclose(np.exp(fish().log_prob(padded, lengths=padded.count(axis=1))), [0.1008, 0.096])


def test_labels_on_every_axis_may_come_in_any_order():
    grammar = fish()
    index = pd.MultiIndex.from_product([grammar.symbols[:2], grammar.symbols, grammar.symbols])
    start, rules = pd.Series(grammar.start, grammar.symbols), pd.Series(grammar.rules.ravel(), index)
    words = pd.DataFrame(grammar.words, grammar.symbols[2:], grammar.vocabulary)
    again = pj.PCFG(start.sort_index(), rules.sort_index(), words[::-1])
    assert_allclose(np.exp(again.log_prob(["cats", "eat", "fish"])), 0.1008)
    frozen = pd.DataFrame([[False] * 3, [True] * 3], ["V", "N"], grammar.vocabulary)
    fitted = grammar.fit([["cats", "eat"]], frozen={"words": frozen}).model
    assert_allclose(fitted.words, [[0.7, 0.3, 0], [0, 0, 1]])


def test_rules_by_name_may_be_traced():
    def log_prob(p):
        return pj.PCFG.from_rules(pd.Series({"S": 1}), {("S", "S", "S"): p, ("S", "a"): 1 - p}).log_prob(
            ["a"]
        )

    assert_allclose(log_prob(jax.numpy.array(0.5)), np.log(0.5))
    assert jax.eval_shape(jax.grad(log_prob), 0.4).shape == ()


def test_labelled_arrays_are_read_by_their_labels():
    arrays = random_arrays(np.random.default_rng(0), (2, 2, 2))
    start, words = pd.Series(arrays[0], ["S", "T"]), pd.DataFrame(arrays[2], ["S", "T"], list("abc"))
    grammar = pj.PCFG(start[::-1], arrays[1], words.iloc[::-1, ::-1], symbols=["S", "T"])
    assert_allclose(grammar.log_prob(list("aac")), np.log(sum(parses(arrays, [0, 0, 2]).values())))


def test_a_network_can_score_the_preterminals_alone():
    rng = np.random.default_rng(0)
    start, rules, scores = rng.normal(size=2), rng.normal(size=(2, 4, 4)), rng.normal(size=(4, 2))
    arrays = normalised(np.append(np.exp(start), [0, 0]), np.exp(rules), np.ones((2, 1)))
    found = pj.PCFG(start, rules, logits=True).log_prob(None, log_likelihood=scores)
    assert_allclose(found, np.log(sum(parses(arrays, [0] * 4, scores).values())))


# --- Sampling.


def assert_frequencies(drawn, expected):
    counts, draws = Counter(drawn), len(drawn)
    for each, p in expected.items():
        assert abs(counts[each] - draws * p) <= 5 * np.sqrt(draws * p) + 2 * (p > 0), each


def test_draws_given_a_sentence_follow_the_posterior():
    arrays = random_arrays(np.random.default_rng(3), (2, 2, 2), "zeros")
    trees, draws = parses(arrays, [2, -1, 2]), pj.PCFG(*arrays).sample(5000, [2, None, 2], seed=1)
    expected = {tree: weight / sum(trees.values()) for tree, weight in trees.items()}
    assert_frequencies(list(map(tree_of, draws.cases.codes)), expected)


@pytest.mark.parametrize("max_length", [None, 3])
def test_new_sentences_follow_the_grammar(max_length):
    start, rules, words = random_arrays(np.random.default_rng(1), (3, 2, 2), "zeros")
    arrays = normalised(start, rules / 30, words)
    draws = pj.PCFG(*arrays).sample(3000, seed=0, max_length=max_length)
    sentences = [sentence for length in (1, 2, 3) for sentence in np.ndindex((WORDS,) * length)]
    joint = {(each, tree): p for each in sentences for tree, p in parses(arrays, each).items()}
    drawn = list(zip(map(tuple, draws.words), map(tree_of, draws.cases.codes)))
    total = sum(joint.values()) if max_length else 1
    assert_frequencies(drawn, {each: p / total for each, p in joint.items()})
    short = [at for at, (sentence, _) in enumerate(drawn) if max_length or len(sentence) <= 3]
    assert_allclose(np.exp(draws.log_prob[short]), [joint[drawn[at]] for at in short])


@pytest.mark.parametrize("p", [0, 0.4, 0.5, 0.500001, 0.6, 0.99, 1])
def test_the_probability_of_ending(p):
    assert splitting(p).ending_probability() == pytest.approx(1 if p <= 0.5 else (1 - p) / p, abs=1e-8)


def test_a_grammar_that_may_never_end_is_not_sampled():
    with pytest.raises(pj.ModelError, match=r"ends with probability 0\.666666666667.*max_length="):
        splitting(0.6).sample(1, seed=0)
    assert max(map(len, splitting(0.6).sample(50, seed=0, max_length=4).words)) == 4
    endless = {("S", "a"): 0.75, ("S", "S", "T"): 0.25, ("T", "T", "S"): 1}
    assert pj.PCFG.from_rules("S", endless).ending_probability() == pytest.approx(0.75)
    assert pj.PCFG.from_rules("S", {("S", "a"): 1, ("T", "T", "T"): 1}).ending_probability() == 1


# --- Fitting.


@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 2, 2), (4, 2, 2)])
def test_one_update_normalises_the_expected_counts(shape):
    start, rules, words = random_arrays(np.random.default_rng(shape), shape, "zeros")
    # The first symbol can grow by a word at a time, so that every sentence has a parse.
    start[0], rules[0, 0, -1], rules[0, -1, -1] = 0.5, 0.2, 0.1
    arrays = normalised(start, rules, words)
    sentences, weights = [[2, 2, -1, 2], [-1, -1], [2, -1, 2]], [1, 2.5, 0.5]
    start, rules, words = counts = list(map(np.zeros_like, arrays))
    for sentence, times in zip(sentences, weights):
        trees = parses(arrays, sentence)
        total = sum(trees.values())
        for tree, weight in trees.items():
            start[tree[0][0]] += (share := times * weight / total)
            for at, (symbol, first, last) in enumerate(tree):
                if first < last:
                    rules[symbol, tree[at + 1][0], tree[at + 2 * (tree[at + 1][2] - first + 1)][0]] += share
                else:
                    own = arrays[2][tag := symbol - shape[0] + shape[2]]
                    words[tag] += share * (
                        own / own.sum() if sentence[first] < 0 else np.eye(3)[sentence[first]]
                    )
    fitted = pj.PCFG(*arrays).fit(sentences, weights=weights, max_iterations=1, restarts=0).model
    for found, expected in zip((fitted.start, fitted.rules, fitted.words), normalised(*counts)):
        assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 2}, {"restarts": 2}])
def test_fitting_finds_the_maximum(settings):
    fit = splitting(0.1).fit([["a"] * length for length in (1, 2, 3, 6)], **settings)
    assert fit.converged and fit.model.symbols == ("S",)
    assert_allclose(fit.model.rules, 8 / 20)


def test_fitting_climbs_and_keeps_what_is_frozen():
    rng = np.random.default_rng(0)
    logits = list(map(np.log, random_arrays(rng, (4, 2, 2))))
    grammar, codes = pj.PCFG(*logits, logits=True), rng.integers(WORDS, size=(6, 4))
    fit = grammar.fit(codes, frozen=["words"], max_iterations=8)
    assert fit.history[0] == pytest.approx(grammar.log_prob(codes).sum()) and (np.diff(fit.history) > 0).all()
    assert fit.model.logits
    assert_allclose(fit.model.words, grammar.words)
    smoothed = splitting(0.1).fit([["a", "a"]], pseudo_counts=1).model
    assert_allclose(smoothed.rules, 2 / 5)


@pytest.mark.parametrize("chance", [1e-9, 1e-100])
def test_fitting_leaves_the_plateau_of_a_tiny_rule(chance):
    rules = {("S", "A", "A"): 1 - chance, ("S", "B", "B"): chance}
    words = {("A", "a"): 0.6, ("A", "b"): 0.4, ("B", "a"): 0.5, ("B", "b"): 0.5}
    fit = pj.PCFG.from_rules("S", rules | words).fit([["a", "a"], ["a", "a"], ["b", "b"]])
    assert fit.converged
    assert_allclose(fit.log_likelihood, np.log(4 / 27), 1e-6)


def test_a_logit_too_small_for_a_value_is_no_zero():
    fit = pj.PCFG([0], [[[-1000]]], [[0]], logits=True).fit([[0], [0, 0]])
    assert_allclose(np.exp(fit.model.rules), 1 / 4)


# --- Mistakes.


def test_a_work_limit_holds():
    with pj.options(work_limit=1e6), pytest.raises(pj.TooLarge, match="work_limit"):
        splitting(0.4).log_prob(["a"] * 500)


def test_a_plan_is_cubic_in_the_length_and_foresees_a_refusal():
    short, long = ["a"] * 500, ["a"] * 1000
    plans = [splitting(0.4).plan(each) for each in (short, long, [short, long])]
    assert plans[1].flops == pytest.approx(8 * plans[0].flops, rel=0.01)
    assert plans[2].flops == pytest.approx(plans[0].flops + plans[1].flops, abs=1)
    assert plans[1].feasible and plans[1].peak_bytes > 8 * 1000**2
    with pj.options(work_limit=1e6):
        assert not splitting(0.4).plan(short).feasible
    assert not fish().plan(["cats"] * 10**5).feasible


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: pj.PCFG([1], [[[0.5]]], [[0.6]]), pj.ModelError, "symbol 0 sum to 1.1"),
        (lambda: pj.PCFG([1], [[[-0.5]]], [[1.5]]), pj.ModelError, "rules"),
        (lambda: pj.PCFG([1], [[0.5]], [[0.5]]), pj.ModelError, r"rules must be \(n, n, n\)"),
        (lambda: pj.PCFG([1], [[[1]]]), pj.ModelError, "needs words"),
        (lambda: pj.PCFG.from_rules("S", {("S", "A", "B", "C"): 1}), pj.ModelError, "Chomsky normal form"),
        (
            lambda: pj.PCFG.from_rules("S", {("S", "S", "A"): 0.5, ("S", "a"): 0.5}),
            pj.ModelError,
            "'A' has no",
        ),
        (lambda: pj.PCFG.from_rules("T", {("S", "a"): 1}), pj.ModelError, "'T' has no"),
        (lambda: fish().log_prob("cats eat"), pj.EvidenceError, r"\.split\(\)"),
        (
            lambda: fish().log_prob([["cats"], ["cats", "eats"]]),
            pj.EvidenceError,
            "sentence 1, word 1: 'eats'",
        ),
        (lambda: fish().log_prob([["cats"]], lengths=[2]), pj.EvidenceError, "length cannot be 2"),
        (lambda: fish().log_prob(["cats"], log_likelihood=[[0, np.nan]]), pj.EvidenceError, "of V is nan"),
        (lambda: fish().log_prob(["cats"], log_likelihood=np.zeros((2, 2))), pj.EvidenceError, "shape"),
        (lambda: fish().most_probable(["eat", "cats"]), pj.ImpossibleEvidence, "no parse"),
        (lambda: fish().fit([["cats", "eat"], ["eat"]]), pj.ImpossibleEvidence, "sentence 1"),
        (lambda: fish().sample(1, seed=0, max_length=1), pj.ImpossibleEvidence, "within max_length=1"),
        (lambda: fish().log_prob(["cats eat", "fish eat"]), pj.EvidenceError, r"\.split\(\)"),
        (lambda: fish().log_prob(splitting(0.4).encode(["a"])), pj.EvidenceError, "another vocabulary"),
        (lambda: fish().sample(10**12, seed=0), pj.TooLarge, "would take"),
        (lambda: fish().log_prob(["cats"] * 10**5), pj.TooLarge, "100,000 words"),
    ],
)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_grammar_that_an_optimiser_has_moved_is_normalised_and_saved(tmp_path):
    moved = jax.tree.map(lambda leaf: 3 * leaf, fish())
    pj.save(moved, tmp_path / "g.json")
    for grammar in moved, pj.load(tmp_path / "g.json"):
        assert_allclose(np.exp(grammar.log_prob(["cats", "eat", "fish"])), 0.1008)


def test_impossible_sentences_in_a_batch_are_reported():
    with pytest.warns(pj.ImpossibleRowsWarning):
        assert fish().most_probable([["cats", "eat"], ["eat"]]).words == [["cats", "eat"], []]


def test_span_marginals_are_stacked_and_have_true_logarithms():
    grammar = pj.PCFG.from_rules(
        "S", {("S", "S", "S"): 0.4, ("S", "T", "S"): 0.4, ("S", "a"): 0.2, ("T", "a"): 1}
    )
    scores = np.tile([0.0, -800], (3, 6, 1))
    found = grammar.marginals(None, lengths=[6, 2, 0], log_likelihood=scores)
    assert found.stacked.shape == (3, 6, 6, 2) and found.stacked[1, 0, 0, 1] == 0
    expected = np.full((6, 6, 2), -np.inf)
    expected[[0, 0, 1], [0, 1, 1], 0], expected[0, 0, 1] = 0, np.log(5) - 800
    assert_allclose(found.log_values[1], expected, atol=1e-10)
    assert_allclose(np.exp(found.log_values), found.stacked, atol=1e-12)
    assert np.isnan(found.log_values[2]).all()


def test_draws_do_not_depend_on_how_many_spans_are_weighed_together(monkeypatch):
    rng = np.random.default_rng(0)
    grammar, codes = pj.PCFG(*random_arrays(rng, (4, 2, 3), "dense")), rng.integers(WORDS, size=(2, 6))
    expected = grammar.sample(30, codes, seed=0).cases.codes
    monkeypatch.setattr("pgmjax.contraction.grammar.trees.TERMS", 40)
    assert (grammar.sample(30, codes, seed=0).cases.codes == expected).all()


@pytest.mark.slow
def test_compiled_code_draws_the_same_trees():
    rng = np.random.default_rng(0)
    grammar, codes = pj.PCFG(*random_arrays(rng, (4, 2, 3), "zeros")), rng.integers(WORDS, size=(3, 6))
    expected = grammar.sample(50, codes, lengths=[6, 5, 6], seed=0).cases.codes
    with pj.options(executor="jax"):
        assert (grammar.sample(50, codes, lengths=[6, 5, 6], seed=0).cases.codes == expected).all()
    assert len(np.unique(expected.reshape(150, -1), axis=0)) > 20


@pytest.mark.slow
def test_the_logarithm_of_an_unlikely_span_has_a_gradient():
    grammar = pj.PCFG.from_rules(
        "S", {("S", "S", "S"): 0.4, ("S", "T", "S"): 0.4, ("S", "a"): 0.2, ("T", "a"): 1}
    )

    def unlikely(scores):
        return grammar.marginals(None, log_likelihood=scores).log_values[0, 0, 1]

    value, gradient = jax.jit(jax.value_and_grad(unlikely))(np.tile([0.0, -200], (2, 1)))
    assert_allclose(value, np.log(5) - 200, rtol=1e-6)
    assert_allclose(gradient, [[-1, 1], [0, 0]], atol=1e-4)
