"""A probabilistic context-free grammar in Chomsky normal form, and its verbs."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self, Unpack, final

import numpy as np
from typing_extensions import TypeAliasType

from pgmjax.contraction.grammar.answers import Rules
from pgmjax.contraction.grammar.charts import padded_with
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.semiring import Logs, Semiring, Values
from pgmjax.core.aliases import ArrayLike, Frozen, Seed, TableLike
from pgmjax.core.arrays import (
    Array,
    as_floats,
    check_draws,
    common_dtype,
    constant,
    is_traced,
    namespace,
    nan_where,
    stream,
)
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, EvidenceError, ModelError, counted
from pgmjax.core.labels import Label, States, default_states
from pgmjax.core.module import Module
from pgmjax.core.names import Names
from pgmjax.core.parameters import Axis
from pgmjax.factors.tables.checks import bad_row, check_precision, check_range, fits_float32
from pgmjax.inference import engine
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.impossible import impossible_rows
from pgmjax.inference.plan_summary import PlanSummary
from pgmjax.learning.em import fit_by_em
from pgmjax.learning.settings import (
    EM_SETTINGS,
    Fit,
    FitSettings,
    Settings,
    check_concrete,
    leaf_masks,
    row_weights,
    with_settings,
)
from pgmjax.models.grammar.branching import derivations, ending_probability
from pgmjax.models.grammar.engine import GrammarEngine
from pgmjax.models.grammar.fitting import InsideOutside
from pgmjax.models.grammar.parameters import read_arrays, tabulated
from pgmjax.models.grammar.sentences import (
    EncodedSentences,
    GivenSentences,
    Parse,
    Sentences,
    SpanMarginals,
    encoded,
    gathered,
)

#: A dict of probabilities, by symbol or by rule.
Probabilities = TypeAliasType("Probabilities", Mapping[Any, float])

_TEXTS = {
    "sentences": """One sentence, as a list of words. Or a batch, as a list of sentences or a padded array, and the
        result then has a leading axis of sentences. None is a gap, which stands for any word.""",
    "lengths": "How many words of each padded sentence count.",
    "log_likelihood": """A score to add for each word and each symbol that has a row in `words`, as a (length, symbols)
        array, or one of those for each sentence. With it, `sentences` may be None.""",
}


@final
class PCFG(Module):
    """A probabilistic context-free grammar in Chomsky normal form, with n symbols and V words.

    Each symbol's rules and words together sum to 1. `start` and `rules` may have rows for the first symbols only, and
    `words` for the last only, which is cheaper where nonterminals and preterminals are apart. Each argument is also
    an attribute, and the three arrays are the leaves of the pytree. `from_rules` takes rules by name.

    Args:
        start: (n,), the probability of each symbol at the root.
        rules: (n, n, n), where `rules[A, B, C]` is the probability of A -> B C.
        words: (n, V), where `words[A, w]` is that of A -> w. Without it, each symbol that has no rules is a
            preterminal, which `log_likelihood=` scores.
        symbols: The labels of the symbols. By default they are numbered.
        vocabulary: The labels of the words. By default they are numbered.
        logits: Whether the arrays are any real numbers, to be put through a softmax, with -inf for a zero.

    Example:
        >>> grammar = pj.PCFG([1], [[[0.4]]], [[0.6]], symbols=["S"], vocabulary=["a"])
        >>> round(float(np.exp(grammar.log_prob(["a", "a", "a", "a"]))), 6)
        0.041472
        >>> grammar.most_probable(["a", "a"]).tree
        ('S', ('S', 'a'), ('S', 'a'))
    """

    _LEAVES_SHARDING_TO_XLA = True
    _leaves, _static = ("start", "rules", "words"), ("symbols", "vocabulary", "logits", "_fits_float32")
    start: Array
    rules: Array
    words: Array
    symbols: States
    vocabulary: States
    logits: bool
    _fits_float32: bool
    # The normalised logarithms, once they have been worked out from concrete leaves.
    _logs: Rules | None = None

    def __init__(
        self,
        start: TableLike,
        rules: TableLike,
        words: TableLike | None = None,
        *,
        symbols: Sequence[Label] | None = None,
        vocabulary: Sequence[Label] | None = None,
        logits: bool = False,
    ) -> None:
        if not isinstance(logits, bool):
            raise ModelError("logits= is True or False. The logits themselves go in start, rules and words.")
        arrays, symbols, vocabulary = read_arrays(start, rules, words, symbols, vocabulary, logits)
        fits = all(is_traced(each) or fits_float32(each, logits) for each in arrays)
        self.__dict__.update(zip(self._leaves, arrays), symbols=symbols, vocabulary=vocabulary)
        self.__dict__.update(logits=logits, _fits_float32=fits)
        self._check(as_given=True)

    @classmethod
    def from_rules(cls, start: Label | Probabilities, rules: Probabilities) -> Self:
        """A grammar from its rules by name. Those that are not listed have probability zero.

        Args:
            start: The symbol at the root, or a dict of the probability of each.
            rules: The probability of each `(A, B, C)`, for A -> B C, and of each `(A, word)`.

        Returns:
            The grammar.

        Example:
            >>> pj.PCFG.from_rules("S", {("S", "S", "S"): 0.4, ("S", "a"): 0.6})
            <PCFG: 1 symbol, 1 word>
        """
        arrays, symbols, vocabulary = tabulated(start, rules)
        return cls(*arrays, symbols=symbols, vocabulary=vocabulary)

    def __repr__(self) -> str:
        counts = (len(self.symbols), "symbol"), (len(self.vocabulary), "word")
        return f"<PCFG: {', '.join([counted(count, noun) for count, noun in counts])}>"

    @documented(_TEXTS)
    def encode(self, sentences: Sentences, *, lengths: ArrayLike | None = None) -> EncodedSentences:
        """Read sentences once, into arrays that every verb takes and that can be passed through `jit`.

        Returns:
            A pytree of `codes`, which has each word's position in the vocabulary or -1, and of `lengths`.
        """
        return encoded(sentences, lengths, self.vocabulary)

    @documented(_TEXTS)
    def log_prob(
        self,
        sentences: Sentences | None,
        *,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
    ) -> Array:
        """The log-probability of a sentence, summed over its parse trees by the inside algorithm.

        Returns:
            ln P(sentence), as a number for each sentence. It is -inf for one that has no parse.

        Example:
            >>> grammar = pj.PCFG.from_rules("S", {("S", "S", "S"): 0.4, ("S", "a"): 0.6})
            >>> np.exp(grammar.log_prob([["a"], ["a", "a"]])).round(3)
            array([0.6  , 0.144])
        """
        return engine.total(self._engine, self._given(sentences, lengths, log_likelihood), normalised=True)

    @documented(_TEXTS)
    def marginals(
        self,
        sentences: Sentences | None,
        *,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
    ) -> SpanMarginals:
        """The posterior probability of each labelled span, by the inside-outside algorithm.

        Returns:
            A table on `("first", "last", "symbol")`, after any axis of sentences. An entry is the probability that
            the symbol heads the words from `first` to `last`, both included. `.stacked` has them all as an array.

        Example:
            >>> grammar = pj.PCFG.from_rules("S", {("S", "S", "S"): 0.4, ("S", "a"): 0.6})
            >>> round(float(grammar.marginals(["a", "a", "a"])[0, 1, "S"]), 2)
            0.5
        """
        given = self._given(sentences, lengths, log_likelihood)
        log_total, spans, in_logs = self._engine.spans(given.levelled())
        impossible, places = impossible_rows(log_total, given), default_states(spans.shape[1])

        def shaped(spans: Array) -> Array:
            return engine.rows_first(spans.T, given, impossible)

        scope, labels = Names(["first", "last", "symbol"]), (places, places, self.symbols)
        table = SpanMarginals.of(scope, shaped(spans), labels, index=given.row_labels)
        return table.with_lazy_logs(lambda: shaped(in_logs()))

    @documented(_TEXTS)
    def most_probable(
        self,
        sentences: Sentences | None,
        *,
        k: int | None = None,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
    ) -> Parse:
        """The most probable parse tree, by the CKY algorithm.

        Args:
            k: How many of the best trees to give, best first, on a further axis. Past the last possible one, there is
                no tree and `log_prob` is -inf.

        Returns:
            A `Parse`, with the `tree`, and ln P(tree | sentence) as `log_prob`.

        Example:
            >>> grammar = pj.PCFG.from_rules("S", {("S", "N", "V"): 1, ("N", "cats"): 1, ("V", "purr"): 1})
            >>> grammar.most_probable(["cats", "purr"]).tree
            ('S', ('N', 'cats'), ('V', 'purr'))
        """
        given = self._given(sentences, lengths, log_likelihood)
        return self._parse(engine.best_states(self._engine, given, None, k), given)

    @documented(_TEXTS)
    def sample(
        self,
        n: int,
        sentences: Sentences | None = None,
        *,
        seed: Seed,
        max_length: int | None = None,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
    ) -> Parse:
        """Draw trees exactly: new ones with their words, or parses of each of some sentences.

        Args:
            n: The number of draws, for each sentence if there are some.
            sentences: One sentence or a batch, in any form that `log_prob` takes. A gap gets a drawn word. By default
                new sentences are drawn.
            max_length: For new sentences, draw only those of at most this many words, each in proportion to its
                probability. A trace needs it, and so does a grammar that may never end. The result's `log_prob` is
                still that under the whole grammar.

        Returns:
            A `Parse` with an axis of draws, after any axis of sentences.

        Example:
            >>> grammar = pj.PCFG.from_rules("S", {("S", "N", "V"): 1, ("N", "cats"): 1, ("V", "purr"): 1})
            >>> grammar.sample(2, seed=0).words
            [['cats', 'purr'], ['cats', 'purr']]
        """
        draws, free = check_draws(n), sentences is None and log_likelihood is None
        if lengths is not None if free else max_length is not None:
            raise EvidenceError("lengths= goes with given sentences, and max_length= with drawing new ones")
        if free and max_length is None:
            return self._derived(draws, seed)
        if free and (not isinstance(max_length, Integral) or int(max_length) < 1):
            raise EvidenceError(f"max_length must be a whole number of 1 or more, not {max_length!r}")
        if free:
            check_result_fits(int(max_length or 0) ** 2, "the chart", "Give a smaller max_length=.")
            sentences = np.full(max_length or 0, None)
        given = self._given(sentences, lengths, log_likelihood)._replace(up_to=free)
        return self._parse(engine.drawn_states(self._engine, given, draws, seed), given)

    @documented(_TEXTS)
    def plan(
        self,
        sentences: Sentences | None,
        *,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
    ) -> PlanSummary:
        """What `log_prob` or `marginals` would cost, without answering it.

        Returns:
            A `PlanSummary`, with `flops`, `peak_bytes`, `width` and `feasible`.

        Example:
            >>> pj.PCFG.from_rules("S", {("S", "S", "S"): 0.4, ("S", "a"): 0.6}).plan(["a"] * 100).feasible
            True
        """
        return self._engine.plan(self._given(sentences, lengths, log_likelihood), None)

    def ending_probability(self) -> float:
        """The probability that a derivation ends. This cannot be traced.

        Returns:
            The sum of the probabilities of all sentences, which is below 1 if the grammar branches too often.

        Example:
            >>> round(pj.PCFG.from_rules("S", {("S", "S", "S"): 0.8, ("S", "a"): 0.2}).ending_probability(), 6)
            0.25
        """
        if is_traced(self):
            raise ModelError("the grammar is traced, so whether it ends cannot be read from its numbers")
        return ending_probability(*self._probabilities())

    @documented(_TEXTS)
    @with_settings(EM_SETTINGS)
    def fit(
        self,
        sentences: Sentences | None,
        *,
        lengths: ArrayLike | None = None,
        log_likelihood: TableLike | None = None,
        weights: TableLike | None = None,
        frozen: Frozen = (),
        pseudo_counts: float = 0.0,
        **settings: Unpack[FitSettings],
    ) -> Fit[Self]:
        """Maximise the likelihood of some sentences by inside-outside EM, from this grammar's own probabilities.

        A probability of zero stays zero.

        Args:
            weights: How many times each sentence counts.
            frozen: Any of `"start"`, `"rules"` and `"words"` to leave alone, or a dict of masks for them.
            pseudo_counts: What is added to the count of each rule and word that this grammar allows.
            tolerance: Fitting stops once the objective gains less than this for each sentence, and is on no plateau.
            restarts: How many seeded starts follow the grammar's own. By default there are some only if two symbols
                are alike.
            batch_size: How many sentences make a minibatch. By default every update uses them all.

        Returns:
            A `Fit`, whose `model` is a new grammar.

        Example:
            >>> grammar = pj.PCFG.from_rules("S", {("S", "S", "S"): 0.4, ("S", "a"): 0.6})
            >>> grammar.fit([["a"], ["a", "a"]]).model.words.round(2)
            array([[0.75]])
        """
        if unknown := [name for name in settings if name not in EM_SETTINGS]:
            raise TypeError(f"PCFG.fit() got an unexpected keyword argument {unknown[0]!r}")
        checked = Settings(**settings)
        check_concrete(self, sentences, lengths, log_likelihood)
        if not (isinstance(pseudo_counts, Real) and 0 <= pseudo_counts < np.inf):
            raise Error(f"pseudo_counts must be a finite number of 0 or more, not {pseudo_counts!r}")
        given, names = self._given(sentences, lengths, log_likelihood), self._leaves
        weights = row_weights(weights, len(given.batch.codes), "sentence", given.row_labels)
        start = dict(zip(names, self._probabilities()))
        children, symbols = list(self._children()), self.symbols
        axes = {
            "start": [Axis("root", symbols[: len(self.start)])],
            "rules": [Axis("parent", symbols[: len(self.rules)]), *[Axis("symbol", symbols)] * 2],
            "words": [Axis("tag", symbols[-len(self.words) :]), Axis("word", self.vocabulary)],
        }
        masks = dict(zip(names, leaf_masks(frozen, list(names), children, "a parameter", axes)))
        masks["start"] = padded_with(masks["start"], True, (0, len(self.symbols) - len(self.start)))
        problem = InsideOutside(start, masks, self.symbols, given.batch, weights, pseudo_counts)
        fit = fit_by_em(problem, checked)
        return fit.holding(self._holding(**fit.model))

    @property
    def _engine(self) -> GrammarEngine:
        return GrammarEngine(*self._normalised())

    def _given(self, sentences: Any, lengths: Any, log_likelihood: Any) -> GivenSentences:
        tags = self.symbols[-np.shape(self.words)[0] :]
        return gathered(sentences, lengths, log_likelihood, self.vocabulary, tags)

    def _parse(self, found: StateArrays, given: GivenSentences) -> Parse:
        return Parse.of(found.codes, found.log_prob, self.symbols, self.vocabulary, given.row_labels)

    def _derived(self, draws: int, seed: Any) -> Parse:
        if is_traced(self, seed):
            raise EvidenceError(
                "under a trace the size of the result must be known, so sample needs max_length="
            )
        if (ends := self.ending_probability()) < 1:
            raise ModelError(
                f"a derivation ends with probability {ends:.12g}, so sampling might never stop. "
                "Give max_length= to draw among the sentences that are no longer than that."
            )
        check_result_fits(16 * draws, advice="Ask for fewer draws at a time.")
        nodes = derivations(*self._probabilities(), draws, np.random.default_rng(stream(seed, 0)))
        log_prob = self._engine.scored(nodes[None], None, np.zeros(1))[0]
        return Parse.of(nodes, log_prob, self.symbols, self.vocabulary)

    # --- The parameters, checked and normalised.

    def _check(self, as_given: bool) -> None:
        """Refuse concrete numbers that are no grammar. Those that an optimiser has moved need not sum to 1."""
        if [np.ndim(each) for each in self._children()] != [1, 3, 2]:
            raise ModelError("the grammar's parameters have further axes: a stack of grammars needs vmap")
        arrays = {
            name: as_floats(each) for name, each in zip(self._leaves, self._children()) if not is_traced(each)
        }
        for name, leaf in zip(self._leaves, self._children()):
            check_precision(leaf, self._fits_float32, lambda: "the grammar")
            if name in arrays:
                check_range(arrays[name], self.logits, name.__str__)
        rows = {"the probabilities in start": arrays["start"]} if "start" in arrays else {}
        wordless = len(self.symbols) - len(self.words)
        for at, symbol in enumerate(self.symbols if {"rules", "words"} <= arrays.keys() else ()):
            own = arrays["rules"][at : at + 1], arrays["words"][at - wordless] if at >= wordless else []
            rows[f"the rules and words of symbol {symbol!r}"] = np.append(*own)
        for what, row in rows.items():
            if (row == (-np.inf if self.logits else 0)).all():
                raise ModelError(f"{what} are all impossible, but together must have probability 1")
            if as_given and not self.logits and bad_row(row[None]) is not None:
                raise ModelError(f"{what} sum to {row.sum():.6g}, not 1")

    def _holding(self, start: Array, rules: Array, words: Array) -> Self:
        """A grammar in the same form with other probabilities."""
        arrays = [start[: len(self.start)], rules, words]
        arrays = list(map(Values.log, arrays)) if self.logits else arrays
        return type(self)(*arrays, symbols=self.symbols, vocabulary=self.vocabulary, logits=self.logits)

    def _settled(self) -> Self:
        """The grammar as its constructor would take it, though an optimiser may have moved its numbers."""
        try:
            self._check(as_given=True)
        except ModelError:
            return self._holding(*self._probabilities())
        return self

    def _normalised(self) -> tuple[Rules, bool]:
        """The distributions, and whether they are logarithms.

        Traced probabilities stay as they are, since a logarithm has no derivative at zero.
        """
        if self._logs is not None:
            return self._logs, True
        self._check(as_given=False)
        arrays = common_dtype(*map(as_floats, self._children()))
        if is_traced(arrays):
            return _normalised(Logs if self.logits else Values, *arrays), self.logits
        self.__dict__["_logs"] = _normalised(Logs, *(arrays if self.logits else map(Values.log, arrays)))
        return self._normalised()

    def _probabilities(self) -> tuple[Array, Array, Array]:
        """Only a true zero is 0, since `fit` keeps those: a logit may be too small for a value."""
        least = np.finfo(float).smallest_subnormal
        start, rules, words = (
            np.maximum(np.exp(logs), least * (logs > -np.inf)) for logs in self._engine.logs
        )
        return start, rules, words[:-1].T


def _normalised(semiring: Semiring, start: Array, rules: Array, words: Array) -> Rules:
    """Each distribution over its sum. A negative probability, which only a trace lets in, makes its sum NaN."""
    xp, size = namespace(start, rules, words), rules.shape[1]

    def summed(array: Array, axes: tuple[int, ...]) -> Array:
        total = semiring.total(array, axes)
        return total if semiring.in_logs else total * nan_where(constant(array).min(axes) < 0, 1)

    def over(array: Array, totals: Array) -> Array:
        return array - totals if semiring.in_logs else array / totals

    any_word = summed(words, (1,))
    parts = (summed(rules, (1, 2)), (0, size - len(rules))), (any_word, (size - len(words), 0))
    totals = semiring.add([padded_with(part, semiring.zero, margins) for part, margins in parts])
    return Rules(
        padded_with(over(start, summed(start, (0,))), semiring.zero, (0, size - len(start))),
        over(rules, totals[: len(rules), None, None]),
        over(xp.concatenate([words.T, any_word[None]]), totals[None, -len(words) :]),
    )
