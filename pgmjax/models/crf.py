"""Conditional random fields: a model of the targets for each input."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, Unpack, final

import jax
import numpy as np

from pgmjax.contraction.runner.devices import on_device
from pgmjax.core.aliases import ArrayLike, Frozen, Given, Labels, NameOrNames, PyTree, RowWeights, StateLabels
from pgmjax.core.arrays import Array, is_dict_like, is_pandas, is_traced, unshared
from pgmjax.core.cases import Cases
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ImpossibleEvidence, ModelError, counted, listing
from pgmjax.core.labels import States, checked_states
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names, as_names
from pgmjax.core.parameters import Axis, real_array
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.factor import Table
from pgmjax.inference.impossible import without_row_warnings
from pgmjax.learning.em import is_symmetric
from pgmjax.learning.gradient import Leaves, Objective, climb, summed
from pgmjax.learning.objectives import Approximation, Likelihood, Method, fitting_by
from pgmjax.learning.rows import Rows, rows_of
from pgmjax.learning.settings import (
    Fit,
    FitSettings,
    Settings,
    check_concrete,
    leaf_masks,
    row_weights,
    with_settings,
)
from pgmjax.learning.undirected import alike, fit_leaves, objective_of, of_group
from pgmjax.models.chain import Chain, chain, scores_by_label
from pgmjax.models.model import Model, listed
from pgmjax.models.networks import MarkovNetwork
from pgmjax.models.undirected import shared_labels

# So many examples are enough to tell whether the start is symmetric.
_EXAMPLES = 16


_CHAINS = {
    "parameters": "Any pytree of arrays. It is the first argument of `scores`, and holds the leaves of the CRF.",
    "states": "The labels, which all positions share. By default, 0, 1, 2 and so on.",
}


@final
class CRF(Module):
    """A conditional random field: P(y | x), where a function of the input x gives the factors on the targets y.

    The input is any object, and has no distribution. For a chain, `CRF.linear_chain` is quicker, and for named
    features there is `LinearChainCRF`.

    Args:
        scores: A function `scores(parameters, x)` that returns a list of `Factor` and `FactorBlock`, or a whole model.
        parameters: Any pytree of arrays. It is kept as `.parameters`, and holds the leaves of the CRF.
        states: A dict from each target to its labels, where `scores` returns a list.

    Example:
        >>> crf = pj.CRF(lambda w, x: [pj.Factor("y", log_values=[0, w @ x])], np.array([1.0, -1.0]))
        >>> crf.given(np.array([2.0, 2.0])).query("y").values
        array([0.5, 0.5])
    """

    _leaves, _static = ("parameters",), ("_model_of",)
    # The first argument of `scores`.
    parameters: Any
    _model_of: Any
    _PASSED_ON = ("x",)

    def __init__(
        self,
        scores: Callable[[Any, Any], Any],
        parameters: PyTree | None = None,
        states: StateLabels | None = None,
    ) -> None:
        labels = tuple((name, checked_states(name, each)) for name, each in (states or {}).items())
        model_of = _AnyGraph(_function(scores), labels, repr(labels))
        self.__dict__.update(_model_of=model_of, parameters=_own(parameters))

    @classmethod
    @documented(_CHAINS)
    def linear_chain(
        cls,
        scores: Callable[[Any, Any], Any],
        parameters: PyTree | None = None,
        *,
        states: Labels | None = None,
    ) -> "CRF":
        """A CRF whose targets 0..T-1 form a chain, or a padded batch of chains.

        Args:
            scores: A function `scores(parameters, x)` that returns the `log_unary` and `log_pairwise` of `pj.chain`,
                and optionally its `lengths`.

        Returns:
            The CRF.

        Example:
            >>> parameters = {"emit": np.array([[2.0, 0.0], [0.0, 2.0]]), "move": np.eye(2)}
            >>> crf = pj.CRF.linear_chain(lambda p, x: (p["emit"][x], p["move"]), parameters, states=["a", "b"])
            >>> crf.given(np.array([0, 0, 1])).most_probable().assignment
            {0: 'a', 1: 'a', 2: 'b'}
        """
        return cls._of(_model_of=_LinearChain.of(_function(scores), states), parameters=_own(parameters))

    @classmethod
    @documented(_CHAINS)
    def skip_chain(
        cls,
        scores: Callable[[Any, Any], Any],
        parameters: PyTree | None = None,
        *,
        skips: ArrayLike | Callable[[Any], Any],
        states: Labels | None = None,
    ) -> "CRF":
        """A linear chain with further edges between distant positions, such as two uses of one word.

        Args:
            scores: A function `scores(parameters, x)` that returns `log_unary`, `log_pairwise`, and the scores of the
                skips, which are (k, k) or (n, k, k).
            skips: An (n, 2) array of positions, or a function of the input that gives one. It cannot be traced.

        Returns:
            The CRF, with the targets 0..T-1.
        """
        return cls._of(_model_of=_SkipChain.of(_function(scores), states, skips), parameters=_own(parameters))

    @classmethod
    @documented(_CHAINS)
    def factorial(
        cls,
        scores: Callable[[Any, Any], Any],
        parameters: PyTree | None = None,
        *,
        states: Iterable[Labels] | None = None,
    ) -> "CRF":
        """Several chains over the same positions, each joined to the next at every position.

        Args:
            scores: A function `scores(parameters, x)` that returns three lists: each chain's `log_unary`, its
                `log_pairwise`, and the scores that join it to the next chain, which are (k, next k) or (T, k, next k).
            states: A list of labels for each chain.

        Returns:
            The CRF, with the targets (chain, t).
        """
        return cls._of(_model_of=_Factorial.of(_function(scores), states), parameters=_own(parameters))

    def __repr__(self) -> str:
        return (
            f"<CRF: {counted(sum(np.size(leaf) for leaf in jax.tree.leaves(self.parameters)), 'parameter')}>"
        )

    def given(self, x: object) -> Model:
        """The model of the targets for one input.

        Args:
            x: The input, which is handed to `scores`.

        Returns:
            A model with every verb. Its `log_partition` is ln Z(x).
        """
        if not is_traced(self.parameters, x):
            with on_device():
                model = self._model_of(jax.tree.map(_in_float64, self.parameters), x)
            # Unless `scores` has closed over something traced, whose dtype must then be kept.
            if not is_traced(model):
                return model  # type: ignore[no-any-return]
        return self._model_of(jax.tree.map(_for_a_trace, self.parameters), x)  # type: ignore[no-any-return]

    def log_likelihood(self, x: object, y: Given) -> Array:
        """ln P(y | x), which `jax.grad` can differentiate by the parameters.

        Args:
            x: The input, which is handed to `scores`.
            y: The targets: a dict of labels, or for many cases a DataFrame or `Cases`. A gap is summed out.

        Returns:
            A float, or an array with one for each of many cases or chains.
        """
        return self.given(x).log_prob(y)

    @documented
    @with_settings()
    def fit(
        self,
        x: object,
        y: Given | ArrayLike,
        *,
        hidden: NameOrNames = (),
        weights: RowWeights | None = None,
        frozen: Frozen = (),
        method: str | Approximation = "likelihood",
        **settings: Unpack[FitSettings],
    ) -> "Fit[CRF]":
        """Fit the parameters by maximising Σ ln P(y | x). JAX must be able to differentiate `scores` by them.

        Args:
            x: A list with the input of each example. Or one input, such as a batch of chains.
            y: A list with the targets of each example: a dict of labels, or all the labels in order. With one input,
                a DataFrame or `Cases`.
            hidden: The targets that the examples do not give.
            weights: How many times each example counts.
            frozen: The keys of the parameters to leave alone, or a dict from keys to masks.
            method: `"likelihood"`, `"pseudo-likelihood"`, `"gibbs"` or `"compress"`, as in `MarkovNetwork.fit`.
            batch_size: How many examples make a minibatch. By default every update uses them all.

        Returns:
            A `Fit`, whose `.model` is a new CRF.
        """
        checked = Settings(**settings)
        return fit_crf(self, x, y, hidden, weights, frozen, *fitting_by(method, checked))


@dataclass(frozen=True)
class _AnyGraph:
    scores: Callable[[Any, Any], Any]
    states: tuple[tuple[Name, Any], ...]
    # Tells the labels (False, True) from (0, 1) when jit looks for a compiled function.
    spelling: str

    def __call__(self, parameters: Any, x: Any) -> Model:
        found = self.scores(parameters, x)
        if isinstance(found, Model):
            if self.states:
                raise ModelError("scores gave a whole model, so states= belongs there and not on the CRF")
            return found
        factors = listed(found, (Table, FactorBlock), "CRF")
        for at, factor in enumerate(factors):
            if isinstance(factor, Table) and not factor.scope:
                raise ModelError(f"factor {at} of a CRF has no target, so it would cancel out of P(y | x)")
        return MarkovNetwork(factors, dict(self.states))


def _function(scores: Any) -> Any:
    if not callable(scores):
        raise ModelError(f"scores must be a function of (parameters, x), not a {type(scores).__name__}")
    return scores


def _own(parameters: Any) -> Any:
    """A copy of all that the caller could change later: the containers, and any arrays but JAX's."""
    return jax.tree.map(_copied, parameters)


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray):
        return leaf.copy() if is_pandas(leaf, "Series", "DataFrame") else leaf
    leaf = leaf.copy()
    leaf.flags.writeable = False
    return leaf


def _in_float64(leaf: Any) -> Any:
    is_float = isinstance(leaf, np.ndarray | jax.Array) and jax.numpy.issubdtype(leaf.dtype, np.floating)
    return unshared(leaf).astype(np.float64) if is_float else leaf


def _for_a_trace(leaf: Any) -> Any:
    """A NumPy array cannot be indexed by traced input."""
    return jax.numpy.asarray(unshared(leaf)) if isinstance(leaf, np.ndarray) else leaf


# --- The usual shapes of a CRF. Each turns arrays of scores into a model, and is the CRF's static part.


@dataclass(frozen=True)
class _ChainBuilder:
    scores: Callable[[Any, Any], Any]
    states: Any
    # Tells the labels (False, True) from (0, 1) when jit looks for a compiled function.
    spelling: str
    skips: Any

    @classmethod
    def of(cls, scores: Callable[[Any, Any], Any], states: Any, skips: Any = ()) -> Self:
        """The shape, with all its parts hashable."""
        labels = None if states is None else cls._labels(states)
        pairs = skips if callable(skips) else tuple(map(tuple, _pairs(skips).tolist()))
        return cls(scores, labels, repr(labels), pairs)

    @staticmethod
    def _labels(states: Any) -> Any:
        return checked_states("each target", states)

    def _arrays(self, parameters: Any, x: Any, counts: tuple[int, ...], wanted: str) -> Any:
        found = self.scores(parameters, x)
        if not isinstance(found, tuple | list) or len(found) not in counts:
            raise ModelError(f"this CRF's scores must return a tuple of {wanted}")
        return found


@final
class _LinearChain(_ChainBuilder):
    """One chain or a padded batch, run as a scan."""

    def __call__(self, parameters: Any, x: Any) -> Chain:
        unary, pairwise, *rest = self._arrays(
            parameters, x, (2, 3), "log_unary, log_pairwise and any lengths"
        )
        return chain(unary, pairwise, lengths=rest[0] if rest else None, states=self.states)


@final
class _SkipChain(_ChainBuilder):
    """Skips make loops, so this is a general network."""

    def __call__(self, parameters: Any, x: Any) -> MarkovNetwork:
        unary, pairwise, far = self._arrays(
            parameters, x, (3,), "log_unary, log_pairwise and the skips' scores"
        )
        unary, (pairwise, far), labels = scores_by_label(unary, [pairwise, far], self.states)
        blocks, states = _chain(unary, pairwise, labels, lambda t: t)
        pairs = _pairs(self.skips(x) if callable(self.skips) else self.skips)
        for row in np.flatnonzero(((pairs < 0) | (pairs >= len(states))).any(1))[:1]:
            raise ModelError(
                f"skip {row} is {pairs[row].tolist()}, but positions run from 0 to {len(states) - 1}"
            )
        return MarkovNetwork(blocks + _edges(pairs, far, (len(states[0]),) * 2, "the skips' scores"), states)


@final
class _Factorial(_ChainBuilder):
    """Chains side by side, each joined to the next at every position."""

    @staticmethod
    def _labels(states: Any) -> Any:
        return tuple(checked_states(f"chain {at}", labels) for at, labels in enumerate(states))

    def __call__(self, parameters: Any, x: Any) -> MarkovNetwork:
        unaries, pairwise, rungs = self._arrays(parameters, x, (3,), "log_unary, log_pairwise and the rungs")
        count = len(unaries)
        labels = self.states or [None] * count
        if (len(pairwise), len(rungs), len(labels)) != (count, count - 1, count):
            raise ModelError(
                f"{count} chains need {count} log_pairwise, {count - 1} rungs between them and {count} lists "
                f"of labels, but there are {len(pairwise)}, {len(rungs)} and {len(labels)}"
            )
        blocks: list[FactorBlock] = []
        states: dict[Name, States] = {}
        for at in range(count):
            own, known = _chain(unaries[at], pairwise[at], labels[at], lambda t, at=at: (at, t))  # type: ignore[misc]
            if len(known) * at != len(states):
                raise ModelError(
                    f"chain {at} has {len(known)} positions, but chain 0 has {len(states) // at}"
                )
            blocks, states = blocks + own, states | known
        for at, scores in enumerate(rungs):
            pairs = [[(at, t), (at + 1, t)] for t in range(len(states) // count)]
            sizes = len(states[at, 0]), len(states[at + 1, 0])
            what = f"the rungs from chain {at}"
            axes = [Axis(f"chain {n}", states[n, 0]) for n in (at, at + 1)]
            blocks += _edges(pairs, real_array(scores, what, *axes), sizes, what)
        return MarkovNetwork(blocks, states)


def _chain(
    log_unary: Any, log_pairwise: Any, states: Any, name: Callable[[int], Name]
) -> tuple[list[FactorBlock], dict[Name, States]]:
    """One chain's factors, and its variables with their labels."""
    unary, (log_pairwise,), states = scores_by_label(log_unary, [log_pairwise], states)
    unary = real_array(unary, "log_unary")
    if unary.ndim != 2 or not unary.size:
        raise ModelError(
            f"log_unary must be (positions, states), but has shape {unary.shape}. A batch needs vmap."
        )
    names, size = list(map(name, range(len(unary)))), unary.shape[1]
    steps = _edges(list(itertools.pairwise(names)), log_pairwise, (size, size), "log_pairwise")
    singles = FactorBlock([[each] for each in names], log_values=unary)
    return [singles, *steps], dict.fromkeys(names, shared_labels(states, size))


def _edges(pairs: Any, scores: Any, sizes: tuple[int, ...], what: str) -> list[FactorBlock]:
    scores = real_array(scores, what)
    if scores.shape not in (sizes, (len(pairs), *sizes)):
        raise ModelError(f"{what} must have shape {sizes} or {(len(pairs), *sizes)}, not {scores.shape}")
    return [FactorBlock(pairs, log_values=scores)] if len(pairs) else []


def _pairs(skips: Any) -> Array:
    if is_traced(skips):
        raise ModelError("skips decide the graph, so they cannot be traced: find them outside jit and vmap")
    pairs = np.asarray(skips)
    if pairs.size and (pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu"):
        raise ModelError(f"skips must be (n, 2) positions, not {pairs.dtype} of shape {pairs.shape}")
    return pairs.astype(int).reshape(-1, 2)


# --- Fitting.


def fit_crf(
    crf: Any, x: Any, y: Any, hidden: Any, weights: Any, frozen: Any, method: Method, settings: Settings
) -> Fit[Any]:
    """For one input and rows of targets, or for lists of examples."""
    check_concrete(crf, x)
    leaves = _leaves(crf, frozen)

    def model_of(arrays: list[Array], x: Any) -> Any:
        return leaves.make(arrays).given(x)

    if not isinstance(y, list | tuple | np.ndarray):
        model = crf.given(x)
        rows = rows_of(model, y, hidden, weights, merged=not model._is_batch)
        return fit_leaves(leaves, lambda arrays: model_of(arrays, x), rows, method, settings)
    if not isinstance(x, Sequence | np.ndarray | jax.Array) or len(x) != len(y):
        raise EvidenceError(f"{len(y):,} examples of targets need a list of {len(y):,} inputs")
    weights = row_weights(weights, len(y), "example")
    used = np.flatnonzero(weights)
    inputs, groups = [x[number] for number in used.tolist()], list[tuple[Array, Rows]]()
    for members in alike(inputs):
        numbers = used[members]
        rows = _rows(crf.given(inputs[members[0]]), y, numbers, as_names(hidden), weights[numbers])
        groups.append((np.array(members), rows))
    if strangers := set(as_names(hidden)).difference(*[rows.hidden for _, rows in groups]):
        raise EvidenceError(f"hidden: {listing(strangers)} is not a target of any example")

    def cases_of(members: Array, rows: Rows) -> list[tuple[Any, Cases]]:
        return [(inputs[member], rows.cases[at]) for at, member in enumerate(members)]

    members, rows = max(groups, key=lambda group: len(group[0]) * bool(group[1].hidden))
    parts = [part for group in groups for part in _parts(model_of, leaves, inputs, *group, method)]
    objective = summed(parts)
    if not np.isfinite(objective(leaves.arrays, None)[0]):
        for group in groups:
            with without_row_warnings():
                group[1].check_possible(np.array([crf.log_likelihood(*pair) for pair in cases_of(*group)]))
        raise ImpossibleEvidence("the scores give some example a log-likelihood that is not finite")
    symmetric = bool(rows.hidden) and is_symmetric(
        crf.given(x).marginals(case, variables=rows.hidden) for x, case in cases_of(members[:_EXAMPLES], rows)
    )
    return climb(objective, leaves, settings, weights[used], len(used), symmetric, exact=method is Likelihood)


def _leaves(crf: Any, frozen: Any) -> Leaves:
    """Each leaf is named by its key, index or attribute in `parameters`. One bare array is "parameters"."""
    names: list[Name] = [
        next(getattr(path[0], field) for field in ("key", "idx", "name") if hasattr(path[0], field))
        if path
        else "parameters"
        for path, _ in jax.tree.leaves_with_path(crf.parameters)
    ]
    arrays, tree = jax.tree.flatten(crf)
    masks = leaf_masks(frozen, names, arrays, "a parameter")
    return Leaves(arrays, ["real"] * len(arrays), masks, partial(jax.tree.unflatten, tree), any_units=True)


def _rows(model: Any, targets: Any, numbers: Array, hidden: Names, weights: Array) -> Rows:
    """A row for each of some examples, whose targets are dicts, or labels in the order of the model's variables."""
    import pandas as pd

    if model._is_batch:
        raise EvidenceError(
            "one example's scores are a batch of chains: give that input with a DataFrame of targets"
        )
    unread, names, cases = set(hidden), model.variables, []
    # Past a padded chain's length there is nothing to label.
    padded = getattr(model, "lengths", None) is not None
    for number in numbers:
        target = targets[number]
        if is_dict_like(target):
            cases.append(dict(target.items()))
        elif hasattr(target, "__len__") and (
            len(target) == len(names) or (padded and len(target) < len(names))
        ):
            labels = target.tolist() if hasattr(target, "tolist") else list(target)
            cases.append(dict(zip(names, labels + [None] * len(names))))
        else:
            raise EvidenceError(
                f"example {number}: the targets must be a dict of labels, or {len(names):,} labels, "
                f"one for each of {listing(names)}"
            )
    columns = list(dict.fromkeys(name for case in cases for name in case))
    cells = [[case.get(name) for name in columns] for case in cases]
    frame = pd.DataFrame(cells, numbers, pd.Index(columns, tupleize_cols=False), object)
    return rows_of(model, frame, [name for name in names if name in unread], weights, merged=False)


def _parts(
    model_of: Callable[[Any, Any], Any],
    leaves: Leaves,
    inputs: list[Any],
    members: Array,
    rows: Rows,
    method: Method,
) -> list[tuple[Array, Objective]]:
    """One objective for a group, or else one for each example, whose input then stays concrete."""
    if together := of_group(model_of, leaves.arrays, [inputs[member] for member in members], rows, method):
        return [(members, together)]

    def alone(at: int) -> Objective:
        own = rows._replace(cases=rows.cases[at : at + 1], weights=rows.weights[at : at + 1])
        return objective_of(leaves.arrays, lambda arrays: model_of(arrays, inputs[members[at]]), own, method)

    return [(members[at : at + 1], alone(at)) for at in range(len(members))]
