"""Sentences of vectors, or of sparse features as users of CRFsuite write them, and fitting a linear chain to them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, count, repeat
from math import isfinite
from numbers import Real
from typing import Any, NamedTuple, final

import jax
import numpy as np

from pgmjax.contraction.chain.linear_chain import ChainCounts, chain_counts
from pgmjax.core.arrays import Array, as_floats, is_pandas, is_traced, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.errors import Error, EvidenceError, ImpossibleEvidence
from pgmjax.core.labels import GAP, States, is_null, plain, position
from pgmjax.core.options import one_thread, with_progress
from pgmjax.core.parameters import in_row_order
from pgmjax.learning.em import best_of
from pgmjax.learning.gradient import Coordinates, ascend
from pgmjax.learning.settings import Fit, Settings

# --- Sentences of sparse features, as users of CRFsuite write them, and their labels.

_FORM = "features are a list of sentences, each a list of tokens, each a list of strings, a dict or a vector of floats"


@final
class Vocabulary:
    """The names of the features in order. Under `jit` it is static, so it works out its hash once."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)

    @lazy
    def numbers(self) -> dict[str, int]:
        """Each name's number."""
        return dict(zip(self.names, count()))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Vocabulary) and self.names == other.names)

    def __hash__(self) -> int:
        return hash((len(self.names), self.names[:8]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.names,)


class SentenceBatch(NamedTuple):
    """Some sentences side by side."""

    sentences: Array
    # (positions, sentences): which places hold a token; and the numbers of those tokens, in that order.
    filled: Array
    tokens: Array


class Sentences(NamedTuple):
    """A (tokens, features) matrix, dense for vectors and otherwise sparse, and how many tokens each sentence has."""

    matrix: Any
    lengths: Array
    vocabulary: Vocabulary
    # The labels of the sentences, if they came as a Series.
    labels: Any = None

    @property
    def is_dense(self) -> bool:
        """Whether the matrix is a plain array, which may be traced."""
        return not hasattr(self.matrix, "indptr")

    def batch(self, sentences: Array) -> SentenceBatch:
        """These sentences, padded to the longest."""
        lengths = self.lengths[sentences]
        steps = np.arange(lengths.max(initial=1))[:, None]
        filled = steps < lengths
        return SentenceBatch(sentences, filled, (self.lengths.cumsum()[sentences] - lengths + steps)[filled])

    def batches(self, tokens: int, order: Array | None = None) -> list[SentenceBatch]:
        """Sentences of about one length together, in batches with room for about so many tokens."""
        order = np.arange(len(self.lengths)) if order is None else order
        order = order[np.argsort(-self.lengths[order], kind="stable")]
        found, start = [], 0
        while start < len(order):
            size = max(1, tokens // max(1, int(self.lengths[order[start]])))
            found.append(self.batch(order[start : (start := start + size)]))
        return found

    def split(self, by_token: Any) -> list[Any]:
        """Something with an item for each token, cut into sentences."""
        ends = self.lengths.cumsum().tolist()
        return [by_token[start:end] for start, end in zip([0, *ends], ends)]

    def place(self, token: int) -> str:
        """Where a token stands, for a message."""
        return _place(self.lengths, token)


def _place(lengths: Array, token: int) -> str:
    sentence = int(np.searchsorted(lengths.cumsum(), token, side="right"))
    return f"sentence {sentence}, token {token - lengths[:sentence].sum()}"


def read(features: Any, vocabulary: Vocabulary, *, grow: bool = False) -> Sentences:
    """Features as numbers. One that the vocabulary lacks is left out, unless that is to `grow`."""
    from scipy.sparse import csr_array

    index = features.index if is_pandas(features, "Series") else None
    # An array of sentences stays whole, since it may be traced.
    features = features if _is_numeric(features, 3) else _listed(features, "", _FORM)
    if _has_vectors(features):
        return _of_vectors(features, vocabulary, grow)._replace(labels=index)
    features = [each.to_dict("records") if is_pandas(each, "DataFrame") else each for each in features]
    tokens, lengths = _flattened(features, _FORM)
    values = None
    # Lists of strings, of which there are millions, never pass through a line of Python.
    if not set(map(type, tokens)) <= {list, tuple}:
        tokens, values = _expanded(tokens, lengths)
    starts = np.append(0, np.fromiter(map(len, tokens), np.intp, len(tokens)).cumsum())
    names, known = chain.from_iterable(tokens), vocabulary.numbers
    grown = defaultdict(count(len(known)).__next__, known) if grow else {}
    try:
        numbers = map(grown.__getitem__, names) if grow else map(known.get, names, repeat(-1))
        columns = np.fromiter(numbers, np.int32, starts[-1])
    except TypeError:
        columns = None
    if columns is None or not all(issubclass(kind, str) for kind in _kinds(tokens, grown, columns)):
        at, name = next((at, n) for at, token in enumerate(tokens) for n in token if not isinstance(n, str))
        raise EvidenceError(f"{_place(lengths, at)}: the feature {name!r} is not a string. The {_FORM}.")
    if len(grown) > len(known):
        vocabulary = Vocabulary(grown)
        # A copy is far quicker than numbering the names again.
        vocabulary.__dict__["numbers"] = dict(grown)
    values = np.ones(len(columns)) if values is None else values
    if not (kept := columns >= 0).all():
        values, columns, starts = values[kept], columns[kept], np.append(0, kept.cumsum())[starts]
    starts = starts.astype(np.int32 if starts[-1] < 2**31 else np.int64)
    return Sentences(
        csr_array((values, columns, starts), (len(tokens), len(vocabulary.names))),
        lengths,
        vocabulary,
        index,
    )


def _is_numeric(data: Any, rank: int) -> bool:
    return isinstance(data, np.ndarray | jax.Array) and data.ndim == rank and data.dtype.kind not in "OSU"


def _has_vectors(sentences: Any) -> bool:
    """Whether the first sentence is numbers. Lists of ints do not count, since they may be meant as names."""
    if _is_numeric(sentences, 3):
        return True
    first = next((each for each in sentences if not isinstance(each, Sized) or len(each)), ())
    if not isinstance(first, list | tuple):
        return _is_numeric(first, 2)
    return any(
        _is_numeric(token, 1)
        or (isinstance(token, list | tuple) and any(isinstance(each, float | np.floating) for each in token))
        for token in first
    )


def _of_vectors(sentences: Any, vocabulary: Vocabulary, grow: bool) -> Sentences:
    """Tokens that hold a value for each feature, in order. With no features yet, they are named by their places."""
    if _is_numeric(sentences, 3):
        count, length, width = sentences.shape
        parts, lengths = {0: as_floats(sentences).reshape(count * length, width)}, np.full(count, length)
    else:
        parts, lengths = {}, np.zeros(len(sentences), np.intp)
        for at, sentence in enumerate(sentences):
            if not isinstance(sentence, Sized) or len(sentence):
                parts[at] = _vectors(sentence, at)
                lengths[at] = len(parts[at])
    if grow and not vocabulary.names:
        vocabulary = Vocabulary(map(str, range(next(iter(parts.values())).shape[1])))
    for at, part in parts.items():
        if part.shape[1] != len(vocabulary.names):
            raise EvidenceError(
                f"sentence {at} has vectors of {part.shape[1]:,} numbers, "
                f"but needs one for each of the {len(vocabulary.names):,} features"
            )
    matrix = namespace(*parts.values()).concatenate([*parts.values()])
    if not is_traced(matrix) and not (finite := np.isfinite(matrix)).all():
        token, column = np.argwhere(~finite)[0]
        raise EvidenceError(
            f"{_place(lengths, token)}: entry {column} is {matrix[token, column]}, but must be finite"
        )
    return Sentences(matrix, lengths, vocabulary)


def _vectors(sentence: Any, number: int) -> Array:
    with suppress(TypeError, ValueError):
        if (vectors := as_floats(sentence)).ndim == 2:
            return vectors
    raise EvidenceError(f"sentence {number}: where one token is a vector, all must be vectors of one length")


def _kinds(tokens: list[Any], grown: Mapping[Any, int], columns: Array) -> set[type]:
    """The types of all names that may be new."""
    unknown = columns < 0
    return set(
        map(type, compress(chain.from_iterable(tokens), unknown.tobytes()) if unknown.any() else grown)
    )


def _listed(items: Any, place: str, form: str) -> Sequence[Any]:
    if isinstance(items, str | bytes | Mapping | Set) or not np.iterable(items):
        raise EvidenceError(f"{place}found a {type(items).__name__}, but the {form}")
    return items if isinstance(items, list) else list(items)


def _flattened(sentences: Any, form: str) -> tuple[list[Any], Array]:
    """The items of all sentences, and how many each has."""
    lists = [
        each if type(each) is list else _listed(each, f"sentence {at}: ", form)
        for at, each in enumerate(_listed(sentences, "", form))
    ]
    return list(chain.from_iterable(lists)), np.fromiter(map(len, lists), np.intp, len(lists))


def _expanded(tokens: list[Any], lengths: Array) -> tuple[list[Any], Array]:
    """Tokens of any form as lists of names, and all their values end to end."""
    found, values = [], list[Any]()
    for at, token in enumerate(tokens):
        names: list[Any] = []
        try:
            _add(token, "", names, values)
        except EvidenceError as error:
            raise EvidenceError(f"{_place(lengths, at)}: {error}") from None
        found.append(names)
    return found, np.array(values, float)


def _add(token: Any, prefix: str, names: list[str], values: list[Any]) -> None:
    if isinstance(token, dict | Mapping):
        items = token.items()
    elif prefix and _is_numeric(token, 1):
        items = zip(map(str, count()), token.tolist())  # type: ignore[assignment]
    elif isinstance(token, str | bytes) or not np.iterable(token):
        what = f"the feature {prefix[:-1]!r} has the value" if prefix else "the token is"
        hint = "a finite number, a string, a list of strings or a dict" if prefix else f"the {_FORM}"
        raise EvidenceError(f"{what} {token!r}, but {'must be ' * bool(prefix)}{hint}")
    else:
        items = zip(sorted(token, key=str) if isinstance(token, Set) else token, repeat(1))  # type: ignore[assignment]
    for key, value in items:
        if not isinstance(key, str):
            raise EvidenceError(f"the feature {key!r} is not a string. The {_FORM}.")
        if isinstance(value, str):
            names.append(f"{prefix}{key}:{value}")
            values.append(1)
        elif isinstance(value, (float, int, np.bool_, Real)) and isfinite(value):
            names.append(prefix + key)
            values.append(value)
        else:
            _add(value, f"{prefix}{key}:", names, values)


def labels_of(labels: Any, sentences: Sentences) -> list[Any]:
    """The label of every token."""
    labels = in_row_order(labels, sentences.labels, "the labels")
    flat, lengths = _flattened(
        labels, "labels are a list of sentences, each a list with a label for each token"
    )
    if len(lengths) != len(sentences.lengths):
        raise EvidenceError(
            f"there are {len(sentences.lengths):,} sentences, but labels for {len(lengths):,}"
        )
    for at in np.flatnonzero(lengths != sentences.lengths)[:1]:
        raise EvidenceError(f"sentence {at} has {sentences.lengths[at]} tokens, but {lengths[at]} labels")
    if type(np.ma.masked) in set(map(type, flat)):
        flat = [None if label is np.ma.masked else label for label in flat]
    try:
        set(flat)
    except TypeError as error:
        raise EvidenceError(f"each token has one label, such as a string ({error})") from None
    return flat


def states_in(labels: list[Any]) -> States:
    """The labels as they first appear."""
    if not (states := tuple([plain(label) for label in dict.fromkeys(labels) if not is_null(label)])):
        raise EvidenceError("no token has a label, so there is nothing to train on")
    return states


def codes_of(labels: list[Any], states: States, sentences: Sentences) -> Array:
    """Each label's position among the states. None and NaN are gaps."""
    codes = {}
    for label in dict.fromkeys(labels):
        try:
            codes[label] = GAP if is_null(label) else position(states, label)
        except EvidenceError as error:
            raise EvidenceError(f"{sentences.place(labels.index(label))}: {error}") from None
    return np.fromiter(map(codes.__getitem__, labels), np.int32, len(labels))


# --- Fitting a linear chain to sentences of sparse features: by L-BFGS, or by AdaGrad on the features in a batch.

# Tokens in a batch: few for many updates a pass, or many where one update needs them all.
_FEW_TOKENS, _MANY_TOKENS = 1000, 8000
# Unless told otherwise, AdaGrad makes about this many updates, and at least two passes.
_UPDATES = 400
_RATE = 0.8
# The share of tokens that makes a feature common; and the least and greatest spread, for its size, that AdaGrad takes.
_COMMON, _NARROW, _WIDE = 0.01, 0.4, 3


class TaggerWeights(NamedTuple):
    """(features, labels) and (labels, next labels)"""

    features: Array
    transitions: Array


@final
class _Examples:
    """A batch with its labels, and with only the `features` that occur in it."""

    def __init__(
        self, sentences: Sentences, batch: SentenceBatch, codes: Array, weights: Array, scratch: Array
    ) -> None:
        self.batch, self.codes, self.weights = batch, codes[batch.tokens], weights[batch.sentences]
        rows = sentences.matrix[batch.tokens]
        if sentences.is_dense:
            self.features, self.matrix = np.arange(rows.shape[1]), rows
        else:
            # Distinct features without a sort: every occurrence writes its position, and one of them survives.
            scratch[rows.indices] = numbers = np.arange(len(rows.indices), dtype=scratch.dtype)
            self.features = rows.indices[scratch[rows.indices] == numbers]
            scratch[self.features] = numbers[: len(self.features)]
            shape = len(batch.tokens), len(self.features)
            self.matrix = type(rows)((rows.data, scratch[rows.indices], rows.indptr), shape)
        self._transposed, self._by_token = self.matrix.T, self.weights[batch.filled.nonzero()[1]]

    def gradient(self, weights: TaggerWeights) -> tuple[float, TaggerWeights]:
        """The log-likelihood and its gradient, from the weights of this batch's features."""
        scores = self.matrix @ weights.features
        free, seen = self._summed(scores, weights.transitions), self._seen(scores, weights.transitions)
        with np.errstate(invalid="ignore"):
            log_likelihood = float(self.weights @ (seen.log_totals - free.log_totals))
        by_score = (seen.singles - free.singles) * self._by_token[:, None]
        return log_likelihood, TaggerWeights(self._transposed @ by_score, seen.pairs - free.pairs)

    def _summed(self, scores: Array, transitions: Array) -> ChainCounts:
        """The counts over all paths, with a row of `singles` for each token."""
        filled = self.batch.filled
        unary = np.zeros((*filled.shape, len(transitions)))
        unary[filled] = scores
        counts = chain_counts(unary, transitions, filled, self.weights)
        return counts._replace(singles=counts.singles[filled])

    def _seen(self, scores: Array, transitions: Array) -> ChainCounts:
        """The same, over the paths that agree with the labels. Without gaps that is one path."""
        filled, size = self.batch.filled, len(transitions)
        chosen, gaps = self.codes[:, None] == np.arange(size), self.codes == GAP
        if gaps.any():
            return self._summed(np.where(chosen | gaps[:, None], scores, -np.inf), transitions)
        path, own = np.zeros(filled.shape, np.intp), np.zeros(filled.shape)
        path[filled], own[filled] = self.codes, scores[chosen]
        moves = path[:-1] * size + path[1:]
        totals = own.sum(0) + np.where(filled[1:], transitions.take(moves), 0).sum(0)
        pairs = np.bincount(moves.ravel(), (filled[1:] * self.weights).ravel(), size * size)
        return ChainCounts(totals, chosen, pairs.reshape(size, size))

    def check(self, weights: TaggerWeights) -> None:
        """Refuse labels that transitions of -inf rule out."""
        totals = self._seen(
            np.zeros((len(self.codes), len(weights.transitions))), weights.transitions
        ).log_totals
        for sentence in self.batch.sentences[totals == -np.inf][:1]:
            raise ImpossibleEvidence(
                f"the labels of sentence {sentence} need a transition whose weight is -inf"
            )


def fit_weights(
    start: TaggerWeights,
    sentences: Sentences,
    codes: Array,
    weights: Array,
    settings: Settings,
    method: Any,
    passes: Any,
    frozen: TaggerWeights,
) -> Fit[TaggerWeights]:
    """Maximise the log-likelihood less `l2 / 2` times the squared weights. AdaGrad changes `start` in place."""
    if method not in ("auto", "lbfgs", "adagrad"):
        raise Error(f"method must be 'auto', 'lbfgs' or 'adagrad', not {method!r}")
    values = sentences.matrix if sentences.is_dense else sentences.matrix.data
    flags = bool(((values == 1) | (values == 0)).all())
    units, awkward = (np.ones(len(start.features)), False) if flags else _units(sentences)
    if (size := settings.batch_size) and method == "lbfgs":
        raise Error("L-BFGS needs all sentences for each update: batch_size= is for method='adagrad'")
    whole = method == "lbfgs" or (method == "auto" and not size and (awkward or len(codes) <= _MANY_TOKENS))
    order = settings.generator(0).permutation(np.flatnonzero((weights > 0) & (sentences.lengths > 0)))
    scratch = np.empty(len(start.features), np.int32)
    if size:
        parts = [sentences.batch(order[at : at + size]) for at in range(0, len(order), size)]
    else:
        parts = sentences.batches(_MANY_TOKENS if whole else _FEW_TOKENS, order)
    batches = [_Examples(sentences, batch, codes, weights, scratch) for batch in parts]
    if passes is None and not whole:
        settings = replace(settings, max_iterations=max(2, round(_UPDATES / max(1, len(batches)))))

    def run(start: TaggerWeights) -> Fit[TaggerWeights]:
        if not whole:
            own = start._replace(features=start.features.copy()) if settings.restarts else start
            return _adagrad(batches, own, units, weights, settings, frozen)
        count, total = len(weights), weights.sum()
        return ascend(objective, start, settings, count, total, frozen=frozen, any_units=not flags)

    def objective(point: TaggerWeights, _: Array | None) -> tuple[float, TaggerWeights]:
        return _gradient(batches, point)

    with one_thread():
        for batch in batches if np.isinf(start.transitions).any() else ():
            batch.check(start)
        return best_of(
            run, start, lambda own, noise: Coordinates(own, frozen=frozen).scattered(noise), settings
        )


def _units(sentences: Sentences) -> tuple[Array, bool]:
    """The mean size of each feature where it is not 0, and whether any is beyond a few passes of AdaGrad.

    That is so of a common feature whose values lie far from 0 for their spread, or have far outliers.
    """
    matrix, dense = sentences.matrix, sentences.is_dense
    values = matrix if dense else matrix.data
    counts, *totals = (
        each.sum(0) if dense else np.bincount(matrix.indices, each, matrix.shape[1])
        for each in (values != 0, abs(values), values, values**2)
    )
    sizes, means, squares = (sums / np.maximum(counts, 1) for sums in totals)
    shares = (squares - means**2) / (squares + (squares == 0))
    awkward = ((shares > 1e-9) & (shares < _NARROW**2)) | (squares > (_WIDE * sizes) ** 2)
    return sizes + (sizes == 0), bool((awkward & (counts >= _COMMON * matrix.shape[0])).any())


def _gradient(batches: list[_Examples], weights: TaggerWeights) -> tuple[float, TaggerWeights]:
    total, (features, transitions) = 0.0, map(np.zeros_like, weights)
    for batch in batches:
        value, gradient = batch.gradient(TaggerWeights(weights.features[batch.features], weights.transitions))
        features[batch.features] += gradient.features
        total, transitions = total + value, transitions + gradient.transitions
    return total, TaggerWeights(features, transitions)


def _adagrad(
    batches: list[_Examples],
    start: TaggerWeights,
    units: Array,
    weights: Array,
    settings: Settings,
    frozen: TaggerWeights,
) -> Fit[TaggerWeights]:
    """A feature's weights share one rate, which falls with their past gradients and to zero at the last update.

    Each batch that holds a feature applies an equal part of its penalty, so a step reads no other feature.
    """
    # A step must not depend on the unit in which a feature, or the sentences' weight, is measured.
    (features, transitions), unit = start, weights[weights > 0].mean()
    squares, their_squares = (units * unit) ** 2, np.full(transitions.shape, unit**2)
    holds = frozen.features.any()
    holders = np.bincount(
        np.concatenate([np.empty(0, int), *[b.features for b in batches]]), None, len(features)
    )
    penalties, generator = settings.l2 / np.maximum(holders, 1), settings.generator(1)
    updates, history, objective = settings.max_iterations * len(batches), list[float](), list[float]()
    for update in with_progress(range(updates), updates, "batch"):
        if not (at := update % len(batches)):
            if _settled(objective, settings.tolerance * weights.sum()):
                break
            order = generator.permutation(len(batches))
            free = features[~frozen.features] if holds else features
            finite = transitions[(transitions > -np.inf) & ~frozen.transitions]
            history.append(0)
            objective.append(-settings.l2 / 2 * (np.vdot(free, free) + finite @ finite))
        batch, rate = batches[order[at]], _RATE * (1 - update / updates)
        own = features.take(rows := batch.features, axis=0)
        value, (step, their_step) = batch.gradient(TaggerWeights(own, transitions))
        history[-1], objective[-1] = history[-1] + value, objective[-1] + value
        squares[rows] += np.einsum("ij,ij->i", step, step)
        rates = rate / (np.sqrt(squares[rows]) * units[rows])
        step *= rates[:, None]
        own += step
        own *= 1 / (1 + rates * penalties[rows])[:, None]
        features[rows] = np.where(frozen.features[rows], features[rows], own) if holds else own
        their_squares += their_step**2
        rates = rate * ~frozen.transitions / np.sqrt(their_squares)
        transitions = (transitions + rates * their_step) / (1 + rates * settings.l2 / len(batches))
    converged = _settled(objective, settings.tolerance * weights.sum())
    fitted = TaggerWeights(features, transitions)
    final = _gradient(batches, fitted)[0]
    return Fit(fitted, np.array(history), converged, len(weights), np.array(objective), (), float(final))


def _settled(objective: list[float], tolerance: float) -> bool:
    return len(objective) > 1 and bool(abs(objective[-1] - objective[-2]) < tolerance)
