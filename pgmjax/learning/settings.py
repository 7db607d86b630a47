"""What all kinds of fitting share: their arguments, the parameters that they leave alone, and their result."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, final

import numpy as np

from pgmjax.core.aliases import (
    Given,
    Optimizer,
    Seed,
)
from pgmjax.core.arrays import Array, as_floats, check_not_shuffled, is_pandas, is_traced, stream
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import (
    Error,
    EvidenceError,
    ImpossibleEvidence,
    ModelError,
    counted,
    is_whole,
    listing,
    suggestion,
)
from pgmjax.core.names import Name, as_names
from pgmjax.core.options import current_options
from pgmjax.core.parameters import Axis, in_row_order, is_default, rank_of, real_array

if TYPE_CHECKING:
    import pandas as pd

# --- The arguments that all kinds of fitting share, checked once.

MAX_ITERATIONS = 500
TOLERANCE = 1e-8
# float32 cannot resolve a smaller gain than this.
_TOLERANCE_IN_FLOAT32 = 1e-6
# How many seeded starts follow the model's own when that cannot tell hidden states apart.
RESTARTS = 4


@final
@dataclass(frozen=True)
class Settings:
    """How long to go on, from how many starts, and for a gradient fit with what penalty and steps.

    A fit has converged once its objective gains less than `tolerance` for each row.
    """

    max_iterations: int = MAX_ITERATIONS
    tolerance: float = TOLERANCE
    restarts: int | None = None
    seed: Seed = 0
    l2: float = 0.0
    batch_size: int | None = None
    optimizer: Any = None
    # For a gradient that is estimated by Markov chains: asks whether they mix, once the fit has ended.
    chains_mix: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        _check_whole("max_iterations", self.max_iterations, 0)
        for name, least in ("restarts", 0), ("batch_size", 1):
            if getattr(self, name) is not None:
                _check_whole(name, getattr(self, name), least)
        for name in "tolerance", "l2":
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) < np.inf):
                raise Error(f"{name} must be a finite number of 0 or more, not {value!r}")
        if self.optimizer is not None and not all(hasattr(self.optimizer, f) for f in ("init", "update")):
            raise Error(f"optimizer must be one of optax's, such as optax.adam(0.01), not {self.optimizer!r}")
        if self.tolerance and current_options().dtype == np.float32:
            object.__setattr__(self, "tolerance", max(self.tolerance, _TOLERANCE_IN_FLOAT32))
        check_concrete(self.seed)
        stream(self.seed, 0)

    @classmethod
    def taken_from(cls, keywords: dict[str, Any], names: Collection[str]) -> "Settings":
        """Remove these settings from the keywords of a `fit` that has others too, such as `times=`."""
        return cls(**{name: keywords.pop(name) for name in names if name in keywords})

    def generator(self, number: int) -> np.random.Generator:
        """A source of noise of its own for each number."""
        return np.random.default_rng(stream(self.seed, number))


@final
@dataclass(frozen=True)
class BDeu:
    """The BDeu prior: imaginary rows that are spread evenly over the entries of each table.

    It goes in the `pseudo_counts=` of `fit`, and in the `score=` of `learn_graph`. Unlike one number for every
    entry, it gives equivalent graphs the same distribution.

    Args:
        rows: The equivalent sample size: how many rows the prior is worth.
    """

    rows: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.rows, Real) and 0 < float(self.rows) < np.inf):
            raise Error(f"a BDeu prior is worth a positive number of rows, not {self.rows!r}")


class FitSettings(TypedDict, total=False):
    """The keywords of `fit` that go to `Settings`, which has their defaults."""

    l2: float
    max_iterations: int
    tolerance: float
    restarts: int | None
    seed: Seed
    batch_size: int | None
    optimizer: Optimizer | None


ALL_SETTINGS = tuple(FitSettings.__annotations__)
EM_SETTINGS = tuple(name for name in ALL_SETTINGS if name not in ("l2", "optimizer"))

_Fit = TypeVar("_Fit", bound=Callable[..., Any])


def with_settings(names: Sequence[str] = ALL_SETTINGS) -> Callable[[_Fit], _Fit]:
    """Show these settings and their defaults in the signature of a `fit`, for `help` and completion.

    They take the place of its `**settings`, or go before its `**extras`.
    """

    def listed(fit: _Fit) -> _Fit:
        own, types = signature(fit), FitSettings.__annotations__
        *named, rest = own.parameters.values()
        for name in names:
            default = getattr(Settings, name)
            named.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=types[name]))
        if rest.name != "settings":
            named.append(rest)
        fit.__signature__ = own.replace(parameters=named)  # type: ignore[attr-defined]
        return fit

    return listed


def ruled_out(unit: str, which: Any) -> ImpossibleEvidence:
    """The error for some rows, sequences or worlds that the model rules out. No fit could change that."""
    return ImpossibleEvidence(
        f"the model gives probability zero to {unit} {listing(which)}, and fitting keeps its zeros. "
        f"Correct those {unit}s, give them weight 0, or start from a model without the zeros."
    )


def check_not_missing(missing: Sequence[Name], hidden: Sequence[Name]) -> None:
    """Refuse data that have no column for some variables that were not said to be hidden."""
    if missing:
        raise EvidenceError(
            f"the data have no column for {listing(missing)}. "
            f"If that is meant, say hidden=[{listing([repr(name) for name in (*hidden, *missing)])}]."
        )


def check_concrete(*trees: object) -> None:
    """Refuse to fit inside a JAX transformation."""
    if is_traced(*trees):
        raise Error(
            "fit decides from the numbers when to stop, so it cannot run under jit, grad or vmap. "
            "Differentiate log_prob there instead."
        )


def row_weights(weights: Any, rows: int, unit: str = "row", index: Any = None) -> Array:
    """How many times each row counts: once, unless `weights` says otherwise. `index` has the rows' labels."""
    if not rows:
        raise EvidenceError(f"there are no {unit}s to fit to")
    if weights is None:
        return np.ones(rows)
    check_concrete(weights)
    if isinstance(weights, Mapping):
        import pandas as pd

        weights, index = pd.Series(weights), pd.RangeIndex(rows) if index is None else index
    if index is None:
        check_not_shuffled(weights, "weights", unit, EvidenceError)
    weights = in_row_order(weights, index, "weights=")
    try:
        weights = as_floats(weights, labels=False)
    except (TypeError, ValueError) as error:
        raise EvidenceError(f"weights must be a number for each {unit} ({error})") from None
    if weights.shape != (rows,):
        raise EvidenceError(f"{rows:,} {unit}s need {rows:,} weights, but those have shape {weights.shape}")
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        raise EvidenceError(f"{unit} {row}: {weights[row]} is not a finite weight of 0 or more")
    if not weights.any():
        raise EvidenceError(f"every {unit} has weight 0, so there is nothing to fit to")
    return weights


def _check_whole(name: str, value: Any, least: int) -> None:
    if not is_whole(value, least):
        raise Error(f"{name} must be a whole number of {least} or more, not {value!r}")


# --- Which parameters a fit leaves alone.


def as_dict(given: Any, names: Collection[Name]) -> Any:
    """A Series that is labelled with some of these names as a dict, and anything else as it is."""
    named = (
        is_pandas(given, "Series") and not is_default(given.index) and all(n in names for n in given.index)
    )
    return dict(given.items()) if named else given


def by_name(frozen: Any, names: Collection[Name], what: str) -> dict[Name, Any]:
    """One name, a list of them or a dict, as a dict. A bare name stands for True."""
    frozen = as_dict(frozen, names)
    found = dict(frozen) if isinstance(frozen, Mapping) else dict.fromkeys(as_names(frozen), True)
    check_keys("frozen", found, names, what)
    return found


def check_keys(argument: str, given: Iterable[Name], names: Collection[Name], what: str) -> None:
    """Refuse a name in an argument that is not among these `names`, each of which is `what`."""
    for name in given:
        if name not in names:
            raise ModelError(
                f"{argument}: {name!r} is not {what} ({listing(names)}).{suggestion(name, names)}"
            )


def mask_of(given: Any, shape: tuple[int, ...], what: str, axes: Sequence[Axis] = ()) -> Array:
    """A flag for each entry, from one flag, or from flags for the leading axes, which may be labelled."""
    if is_pandas(given, "Series", "DataFrame") and given.to_numpy().dtype == bool:
        given = real_array(given, f"frozen: the mask of {what}", *axes[: rank_of(given)]) > 0
    try:
        mask = np.asarray(given)
    except ValueError:
        mask = np.asarray(None)
    if mask.dtype != bool or mask.shape != shape[: mask.ndim]:
        raise ModelError(
            f"frozen: {what} needs True, False or a mask of them of shape {shape}, not {given!r}"
        )
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def leaf_masks(
    frozen: Any,
    names: list[Name],
    leaves: list[Array],
    what: str,
    axes: Mapping[Name, Sequence[Axis]] | None = None,
) -> list[Array]:
    """A mask for each leaf. Where several leaves have one name, a tuple may give a mask for each."""
    given, masks, seen = by_name(frozen, dict.fromkeys(names), what), [], dict[Name, int]()
    for name, leaf in zip(names, leaves):
        mask, seen[name] = given.get(name, False), seen.get(name, -1) + 1
        if isinstance(mask, tuple) and len(mask) == names.count(name) > 1:
            mask = mask[seen[name]]
        masks.append(mask_of(mask, np.shape(leaf), repr(name), (axes or {}).get(name, ())))
    return masks


# --- What every `fit` gives.

M = TypeVar("M")
N = TypeVar("N")


@shown
@final
@dataclass(frozen=True, repr=False, eq=False)
class Fit(Generic[M]):
    """The result of every `fit`: the fitted model, and how it came about.

    Attributes:
        model: The fitted model, which is new and of the same kind.
        history: The weighted log-likelihood before each update. With restarts, it is that of the run that won.
        converged: Whether the fit reached a maximum before `max_iterations`.
        rows_used: How many rows have a positive weight.
        objective: What was maximised: `history` with the pseudo-counts' log-prior and the L2 penalty.
        unseen: The rows of CPDs that had no cases, each as (child, its parents' labels). Only pseudo-counts move
            those.
        log_likelihood: That of the weighted data under `model`, with no prior or penalty. It is NaN after a method
            that does not compute it, such as pseudo-likelihood.
    """

    model: M
    history: Array
    converged: bool
    rows_used: int
    objective: Array
    unseen: tuple[Any, ...] = ()
    log_likelihood: float = np.nan
    # How many free parameters the model has, where that is known, and what the rows weigh in all.
    _size: tuple[int, float] | None = None
    # For a network of tables, the counts behind them.
    _counted: Any = None

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, `log_likelihood` - (free parameters / 2) ln rows. Higher is better.

        A sequence's steps count as rows. It raises an `Error` for a model with no count of its free parameters.
        """
        if self._size is None:
            raise Error(
                f"bic needs a count of free parameters, and there is none for this {type(self.model).__name__}. "
                "With yours, it is fit.log_likelihood - parameters / 2 * log(rows)."
            )
        return float(self.log_likelihood - self._size[0] / 2 * np.log(self._size[1]))

    @documented
    @guarded
    def error_bars(
        self, variable: Name, given: Given | None = None, *, level: float = 0.95
    ) -> "pd.DataFrame":
        """How well the data pin down a posterior, in a discrete Bayesian network whose fitted CPDs are all tables.

        The uncertainty of each table is carried to the posterior by a linear approximation, which is rough where the
        rows that matter have few cases.

        Args:
            variable: The variable whose posterior is wanted.
            level: The probability that the interval is to hold.

        Returns:
            A DataFrame with a row for each state, and for each case if there are many. It has the `probability`, its
            standard error `std`, and the ends `low` and `high` of the interval.

        Raises:
            ModelError: The model is of another kind, or the data have gaps and the fit has not converged.
        """
        if self._counted is None:
            raise ModelError(
                "error bars are for a discrete Bayesian network whose fitted CPDs are all tables. For any other "
                "model, fit again to resamples of the rows, by weights=."
            )
        if self._counted.rows is not None and not self.converged:
            raise ModelError("with gaps, error bars need a fit that has converged: raise max_iterations=")
        return self.model._error_bars(self._counted, variable, given, level)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        updates = counted(len(self.history), "update")
        rows = counted(self.rows_used, "row")
        unseen = f", {len(self.unseen):,} unseen" if self.unseen else ""
        return f"<Fit of {self.model!r}: {rows}, {state} after {updates}{unseen}>"

    def holding(self, model: N, **changes: Any) -> "Fit[N]":
        """The same record for the model that its parameters stand for."""
        return replace(self, model=model, **changes)  # type: ignore[arg-type, return-value]
