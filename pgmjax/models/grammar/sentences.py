"""Sentences as a grammar reads them, and the parse trees that it gives back."""

from math import prod
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, cast, final

import jax
import numpy as np
from typing_extensions import TypeAliasType

from pgmjax.contraction.grammar.answers import Batch
from pgmjax.contraction.grammar.charts import padded_with
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import ArrayLike, Pandas
from pgmjax.core.arrays import Array, checked_lengths, is_pandas, is_traced, namespace
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, kind_of
from pgmjax.core.labels import GAP, Domain, Label, States, default_states, position
from pgmjax.core.module import Module
from pgmjax.core.parameters import Axis, in_row_order, is_default, read
from pgmjax.factors.tables.factor import Table
from pgmjax.inference.evidence import Weights, with_rows
from pgmjax.inference.results import MostProbable, has_numbers

if TYPE_CHECKING:
    import pandas as pd

#: One sentence as a list or array of words, or a batch: a list of those, a padded array, or what `encode` gives.
Sentences = TypeAliasType("Sentences", "ArrayLike | Pandas | EncodedSentences")
#: One tree as nested tuples, or None if there is none. Many come in nested lists.
Trees = TypeAliasType("Trees", tuple[Any, ...] | list[Any] | None)
#: One sentence as a list of labels. Many come in nested lists.
Words = TypeAliasType("Words", list[Any])

# How many characters of a tree are printed.
_PRINTED = 400


@final
class EncodedSentences(Module):
    """Each word's position in the `vocabulary`, with -1 for a gap and past the end, and each sentence's length."""

    _leaves, _static = ("codes", "lengths"), ("vocabulary",)
    codes: Array
    lengths: Array
    vocabulary: States
    # The labels of a batch's sentences, if it has any.
    index: "pd.Index | None" = None

    def __init__(self, codes: Array, lengths: Array, vocabulary: States, index: Any = None) -> None:
        self.__dict__.update(codes=codes, lengths=lengths, vocabulary=vocabulary, index=index)

    def __repr__(self) -> str:
        return f"<EncodedSentences: codes of shape {np.shape(self.codes)}>"


class GivenSentences(NamedTuple):
    """Sentences as rows, and the `shape` and labels that they came with."""

    batch: Batch
    shape: tuple[int, ...]
    row_labels: Any
    # Under a trace, false for the rows that a concrete call would have refused.
    valid: Array
    # Whether each stands for any sentence of at most its length.
    up_to: bool = False

    @property
    def noun(self) -> str:
        return "sentences"

    def complaint(self, domain: Domain) -> str:
        if self.up_to:
            return f"the grammar has no sentence within max_length={self.batch.lengths[0]}"
        return "the sentence has probability zero: the grammar has no parse of it"

    def levelled(self) -> "GivenSentences":
        if (scores := self.batch.scores) is None:
            return self
        return self._replace(batch=self.batch._replace(scores=Weights(scores, True).levelled().entries))


def gathered(
    sentences: Any, lengths: Any, log_likelihood: Any, vocabulary: States, tags: States
) -> GivenSentences:
    """Check what is given against a grammar's words, and the symbols that have some."""
    scores = None
    if log_likelihood is not None:
        scores, scored = _scores(log_likelihood, sentences, tags)
        if sentences is None and scores.ndim > 1:
            sentences = EncodedSentences(np.full(scores.shape[:-1], GAP), scored, vocabulary)
    found = encoded(sentences, lengths, vocabulary)
    codes, lengths = found.codes, found.lengths
    shape, length = codes.shape[:-1], codes.shape[-1]
    if scores is not None and scores.shape != (*codes.shape, len(tags)):
        raise EvidenceError(
            f"log_likelihood has shape {scores.shape}, but needs {(*codes.shape, len(tags))}: "
            "for each word, a score for each symbol that has words"
        )
    if not codes.size:
        raise EvidenceError("there are no words: a sentence needs at least one, and a batch a sentence")
    codes, lengths = codes.reshape(-1, length), lengths.reshape(-1)
    valid = ((codes >= GAP) & (codes < len(vocabulary))).all(1) & (lengths >= 0) & (lengths <= length)
    if scores is not None:
        within = np.arange(length)[None, :, None] < lengths[:, None, None]
        scores = namespace(scores, within).where(within, scores.reshape(-1, length, len(tags)), 0)
        for row, at, tag in () if is_traced(scores) else np.argwhere(~(scores < np.inf))[:1]:
            raise EvidenceError(
                f"sentence {row}, word {at}: the log_likelihood of {tags[tag]} is {scores[row, at, tag]}, "
                "but must be finite or -inf"
            )
    return GivenSentences(Batch(codes, lengths, scores), shape, found.index, valid)


def encoded(given: Any, lengths: Any, vocabulary: States) -> EncodedSentences:
    """One sentence or a batch. What a trace hides is not checked."""
    given = _by_sentence(given)
    index, is_padded = _index_of(given), lengths is None and getattr(given, "ndim", 0) == 2
    if is_pandas(lengths, "Series") and index is not None:
        lengths = in_row_order(lengths, index, "lengths=").to_numpy()
    codes, lengths = _codes(given, lengths, vocabulary)
    # Padding that is taken for words changes the probability, which a gap in a time series would not.
    for row in np.flatnonzero(codes[:, -1:] == GAP)[:1] if is_padded and not is_traced(codes) else ():
        raise EvidenceError(
            f"sentence {row} ends in a gap, which may be padding or may stand for any word. "
            "Say how many words each sentence has, in lengths=."
        )
    return EncodedSentences(codes, lengths, vocabulary, index)


def _by_sentence(given: Any) -> Any:
    """A DataFrame's one named column as a Series, and words on a (sentence, place) index as a Series of lists."""
    if is_pandas(given, "DataFrame") and given.shape[1] == 1 and not is_default(given.columns):
        given = given.iloc[:, 0]
    if not is_pandas(given, "Series") or given.index.nlevels == 1 or any(map(_is_listed, given)):
        return given
    if given.index.has_duplicates:
        raise EvidenceError(f"two words have the index {given.index[given.index.duplicated()][0]}")
    names, places = given.index.droplevel(-1), given.index.get_level_values(-1)
    in_order = given.astype(object).set_axis(names).iloc[places.argsort()]
    lists = in_order.groupby(level=list(range(names.nlevels)), dropna=False, observed=True).agg(list)
    return lists.reindex(names.unique())


def _codes(given: Any, lengths: Any, vocabulary: States) -> tuple[Array, Array]:
    if isinstance(given, EncodedSentences):
        if given.vocabulary != vocabulary:
            raise EvidenceError(
                "the sentences were encoded for another vocabulary: use this grammar's encode"
            )
        codes, lengths = _as_array(given.codes), given.lengths if lengths is None else lengths
    elif is_traced(given) or _is_plain_codes(given, vocabulary):
        codes = _as_array(given)
        if vocabulary != default_states(len(vocabulary)):
            raise EvidenceError("labels cannot be traced: pass grammar.encode(sentences) into the function")
    else:
        return _from_labels(given, lengths, vocabulary)
    if codes.dtype.kind not in "iu" or codes.ndim not in (1, 2):
        raise EvidenceError(
            f"sentences must be whole numbers, (words,) or (sentences, words), not {codes.dtype} of shape {codes.shape}"
        )
    lengths = _lengths(lengths, np.full(codes.shape[:-1], codes.shape[-1]))
    xp = namespace(codes, lengths)
    within = np.broadcast_to(np.arange(codes.shape[-1]), codes.shape) < lengths[..., None]
    if xp is np:
        for *row, at in np.argwhere(within & ((codes < GAP) | (codes >= len(vocabulary))))[:1]:
            raise EvidenceError(
                f"{_place(row, at)}: {codes[(*row, at)]} is not a word, "
                f"from 0 to {len(vocabulary) - 1}, or -1 for a gap"
            )
    return xp.where(within, xp.asarray(codes).astype(np.int32), GAP), lengths


def _index_of(given: Any) -> "pd.Index | None":
    is_batch = is_pandas(given, "DataFrame") or (is_pandas(given, "Series") and any(map(_is_listed, given)))
    return given.index if is_batch or isinstance(given, EncodedSentences) else None


def _as_array(given: Any) -> Array:
    return jax.numpy.asarray(given) if is_traced(given) else np.asarray(given)


def _is_plain_codes(given: Any, vocabulary: States) -> bool:
    is_array = type(given) is np.ndarray or isinstance(given, jax.Array)
    return is_array and given.dtype.kind in "iu" and vocabulary == default_states(len(vocabulary))


def _is_listed(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or bool(getattr(item, "ndim", 0))


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str):
        raise EvidenceError(f"a sentence is a list of words, and not the text {given[:40]!r}: use .split()")
    if not _is_listed(given):
        raise EvidenceError(f"a sentence is a list or an array of words, not {kind_of(given)}")
    given = given.to_numpy(object) if is_pandas(given, "DataFrame") else given
    return given.tolist() if hasattr(given, "tolist") else list(given)


def _from_labels(given: Any, lengths: Any, vocabulary: States) -> tuple[Array, Array]:
    items = _listed(given)
    is_batch = getattr(given, "ndim", 1) > 1 or any(
        _is_listed(item) and not (isinstance(item, tuple) and item in vocabulary) for item in items
    )
    sentences = list(map(_listed, items)) if is_batch else [items]
    written = np.array(list(map(len, sentences)), int)
    lengths = _lengths(lengths, written if is_batch else written[0])
    check_result_fits(
        len(sentences) * int(written.max(initial=0)),
        "the sentences, padded to the longest,",
        "Give fewer at a time, or the longest apart.",
    )
    codes = np.full((len(sentences), written.max(initial=0)), GAP, np.int32)
    is_numbered = vocabulary == default_states(len(vocabulary))
    for row, (words, length) in enumerate(zip(sentences, written if is_traced(lengths) else lengths.ravel())):
        for at, word in enumerate(words[:length]):
            try:
                if not (is_numbered and isinstance(word, Integral) and word == GAP):
                    codes[row, at] = position(vocabulary, word)
            except EvidenceError as error:
                cause = str(error).replace("is not a state", "is not in the vocabulary", 1)
                cause += " If it is a sentence, use .split()." * (isinstance(word, str) and " " in word)
                raise EvidenceError(f"{_place([row] * is_batch, at)}: {cause}") from None
    return codes if is_batch else codes[0], lengths


def _lengths(given: Any, written: Array) -> Array:
    if given is None:
        return np.asarray(written, np.int32)
    lengths = checked_lengths(given, written.shape, "sentence", EvidenceError)
    for row in () if is_traced(lengths) else np.flatnonzero((lengths < 0) | (lengths > written))[:1]:
        raise EvidenceError(
            f"sentence {row} has {written.flat[row]} words, so its length cannot be {lengths.ravel()[row]}"
        )
    return lengths.astype(np.int32)


def _scores(given: Any, sentences: Any, tags: States) -> tuple[Array, Array | None]:
    """A `log_likelihood` as one array. If it was a list of unequal ones, it is padded, and their lengths follow."""
    index = sentences.index if is_pandas(sentences, "Series", "DataFrame") else None
    given = in_row_order(with_rows(given, "the words"), index, "log_likelihood")
    given = given.tolist() if is_pandas(given, "Series") and given.dtype == object else given
    if isinstance(given, list | tuple) and given and all(getattr(each, "ndim", 0) == 2 for each in given):
        lengths = np.array(list(map(len, given)))
        if lengths.min() < (longest := lengths.max()):
            parts = [_scores(each, None, tags)[0] for each in given]
            # NaN is refused within a sentence, so scores that end too soon are noticed.
            given = [padded_with(each, np.nan, (0, longest - len(each))) for each in parts]
            return _scores(given, None, tags)[0], lengths
    axes = [Axis("the symbols that have words", tags)]
    scores = read(given, "log_likelihood", axes, cases=True, error=EvidenceError)[0]
    if isinstance(given, np.ma.MaskedArray) and given.ndim:
        # A word whose scores are masked whole has none.
        scores = np.where(np.ma.getmaskarray(given).all(-1, keepdims=True), 0, scores)
    return scores, None


def _place(row: list[int], at: int) -> str:
    return "".join([f"sentence {each}, " for each in row]) + f"word {at}"


@final
class SpanMarginals(Table):
    """The result of `PCFG.marginals`: a table on `("first", "last", "symbol")`, which is read as a `Factor` is.

    An entry is the probability that the symbol heads the words from `first` to `last`, both included.
    """

    @property
    def stacked(self) -> Array:
        """All the probabilities as one (..., first, last, symbols) array, with zeros where there is no such span."""
        return self.values


@final
class Parse(MostProbable):
    """One parse tree, or an array of them, as a grammar's `most_probable` and `sample` give them.

    Attributes:
        cases: A row for each node, in preorder: its `symbol`, the places of its `first` and `last` words, and for a
            leaf its `word`. For T words `cases.codes` is (..., 2T - 1, 4), with -1 after a tree's last node.
        log_prob: ln P(tree | sentence) for each tree, or ln P(tree) if no sentence was given.
    """

    @classmethod
    def of(
        cls, nodes: Array, log_prob: Array, symbols: States, vocabulary: States, index: Any = None
    ) -> "Parse":
        """From the codes of the nodes, and any labels of the sentences."""
        places = default_states((nodes.shape[-2] + 1) // 2)
        domain = Domain(["symbol", "first", "last", "word"], [symbols, places, places, vocabulary])
        return cls(Cases.of(domain, nodes, (False,) * 4, index), log_prob)

    @property
    def tree(self) -> Trees:
        """The tree as nested tuples, `(symbol, left, right)` or `(symbol, word)`.

        Many trees come in lists, with None for an impossible one.
        """
        return cast(Trees, self._each(lambda nodes: _folded(nodes, lambda *parts: parts)))

    @property
    def words(self) -> Words:
        """The sentence, as a list of labels with None for a gap. Many come in lists."""
        return cast(Words, self._each(lambda nodes: [word for _, is_leaf, word in nodes if is_leaf]))

    def _each(self, function: Any) -> Any:
        if is_traced(self.cases):
            raise EvidenceError("labels cannot be traced: use .cases.codes here, and read the result outside")
        assert self.cases.states is not None
        symbols, *_, vocabulary = self.cases.states.labels

        def applied(codes: Array) -> Any:
            if codes.ndim > 2:
                return list(map(applied, codes))
            nodes = codes[codes[:, 0] >= 0].tolist()
            return function([(symbols[s], i == j, None if w < 0 else vocabulary[w]) for s, i, j, w in nodes])

        return applied(np.asarray(self.cases.codes))

    def to_pandas(self) -> "pd.DataFrame":
        """The trees as a table.

        Returns:
            A DataFrame with a row for each node: its `symbol`, `first`, `last` and `word`, and its tree's `log_prob`.
        """
        frame, symbols = self.cases.to_pandas(), np.asarray(self.cases.codes)[..., 0]
        frame["log_prob"] = np.repeat(self.log_prob, symbols.shape[-1])
        return frame[symbols.ravel() >= 0]

    def _bracketed(self) -> str:
        return str(self._each(lambda nodes: _folded(nodes, lambda *parts: f"({' '.join(map(str, parts))})")))

    def __repr__(self) -> str:
        if not has_numbers(self):
            return "<Parse>"
        if shape := self.cases.codes.shape[:-2]:
            return f"<Parse: {' x '.join([f'{size:,}' for size in shape])} tree{'s' * (prod(shape) != 1)}>"
        text = self._bracketed()
        return f"<Parse: {text[:_PRINTED]}{' ...' * (len(text) > _PRINTED)}; log_prob {self.log_prob:.6g}>"


def _folded(nodes: list[tuple[Label, bool, Label]], join: Any) -> Any:
    """A tree built from its leaves up, with no recursion, since it may be as deep as its sentence is long."""
    stack: list[Any] = []
    for symbol, is_leaf, word in reversed(nodes):
        stack.append(join(symbol, word) if is_leaf else join(symbol, stack.pop(), stack.pop()))
    return stack[0] if stack else None
