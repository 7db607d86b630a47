"""What the verbs return, whichever engine answered."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import numpy as np

from pgmjax.core.aliases import ArrayLike
from pgmjax.core.arrays import Array, is_traced, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.cases import Cases
from pgmjax.core.errors import EvidenceError, TooLarge, counted, listing
from pgmjax.core.labels import Domain
from pgmjax.core.module import Module
from pgmjax.core.names import Name, Names
from pgmjax.core.options import options
from pgmjax.core.parameters import labelled_rows
from pgmjax.factors.cpd import MixedOverParents, shown_moments
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.factor import Factor, LazyLogs

if TYPE_CHECKING:
    import pandas as pd

# How many variables, states of each, and steps are printed.
_VARIABLES, _STATES, _STEPS = 10, 5, 4
# The multiply-adds that printing a result may take.
_PRINTING_WORK = 2**28


class Marginals(Module, Mapping[Name, Any]):
    """The result of `marginals`: a mapping from each variable to its posterior, in the order asked.

    A discrete variable has a `Factor`, and a continuous one a `Gaussian` or a mixture.

    Args:
        posteriors: A dict from each variable to its posterior.

    Attributes:
        continuous: The names of the continuous variables.

    Example:
        >>> found = pj.MarkovNetwork([pj.Factor("rain", [3, 1])], {"rain": ["no", "yes"]}).marginals()
        >>> found
        <Marginals of 1 variable
          rain: no 0.75, yes 0.25>
        >>> found["rain"].values
        array([0.75, 0.25])
    """

    _leaves: ClassVar[tuple[str, ...]] = "_mean", "_var", "_posteriors", "_packed"
    _static: ClassVar[tuple[str, ...]] = "_names", "continuous", "_ready", "_states"
    _mean: Array = None
    _var: Array = None
    continuous: Names = Names()
    index: Any = None
    _names: Names
    # The posteriors of the variables in `_ready`. Any other is made when it is looked up: from `mean` and `var`,
    # or from `_packed`, which has the tables of all `_states` end to end.
    _ready: Names = Names()
    _posteriors: tuple[Any, ...] = ()
    _states: Domain | None = None
    _packed: Array = None
    # Gives its true logarithms.
    _logs: LazyLogs | None = None

    def __init__(self, posteriors: Mapping[Any, Any]) -> None:
        names, each = Names(posteriors), tuple(posteriors.values())
        self.__dict__.update(_names=names, _ready=names, _posteriors=each)
        if others := {name: own for name, own in zip(names, each) if not isinstance(own, Factor)}:
            means, variances = zip(*map(shown_moments, others.values()))
            mean, var = (namespace(*arrays).concatenate(arrays, -1) for arrays in (means, variances))
            self.__dict__.update(continuous=Names(others), _mean=mean, _var=var)

    @classmethod
    def of(
        cls,
        names: Names,
        ready: dict[Name, Any],
        index: Any,
        continuous: Iterable[Name] = (),
        mean: Array = None,
        var: Array = None,
    ) -> "Marginals":
        """From some posteriors, and the moments of all that are `continuous`."""
        each, moments = tuple(ready.values()), {"continuous": Names(continuous), "_mean": mean, "_var": var}
        return cls._of(
            _names=names, _ready=Names(ready), _posteriors=each, _made=ready, index=index, **moments
        )

    @classmethod
    def of_flat(cls, states: Domain, flat: Array, index: Any, logs: LazyLogs | None = None) -> "Marginals":
        """From all tables end to end on a last axis. No object is made for each variable."""
        return cls._of(_names=states.names, _states=states, _packed=flat, index=index, _logs=logs)

    @property
    def mean(self) -> Array:
        """The means of the `continuous` variables, on the last axis, or None if there are none."""
        return self._moments[0]

    @property
    def var(self) -> Array:
        """Their variances, in the same form."""
        return self._moments[1]

    @lazy
    def _moments(self) -> tuple[Array, Array]:
        """Unless a CPD cannot give its own, which it then says."""
        may_lack = is_traced(self._mean) or (has_numbers(self._mean) and np.isnan(self._mean).any())
        for each in self._posteriors if may_lack else ():
            if isinstance(each, MixedOverParents):
                each.moments(required=True)
        return self._mean, self._var

    @lazy
    def _made(self) -> dict[Name, Any]:
        return dict(zip(self._ready, self._posteriors))

    @lazy
    def _columns(self) -> dict[Name, int]:
        return {name: at for at, name in enumerate(self.continuous)}

    @lazy
    def _ends(self) -> Array:
        return np.cumsum(self._sizes)

    @property
    def _sizes(self) -> tuple[int, ...]:
        if self.continuous:
            raise EvidenceError(f"{listing(self.continuous)}: these have no table, but a .mean and a .var")
        return (
            tuple([each.sizes[0] for each in self.values()]) if self._states is None else self._states.sizes
        )

    def _child_names(self) -> tuple[str, ...]:
        return "mean", "var", "posteriors", "flat"

    def __getitem__(self, name: Name) -> Any:
        if name in self._made:
            return self._made[name]
        if self._states is None:
            at = slice(self._columns[name], self._columns[name] + 1)
            return Gaussian.of(Names([name]), self._mean[..., at], self._var[..., at, None])
        labels, end = self._states[name], int(self._ends[self._states.numbers[name]])
        at, logs = slice(end - len(labels), end), self._logs
        factor = Factor.of(Names((name,)), self._packed[..., at], (labels,), index=self.index)
        return factor if logs is None else factor.with_lazy_logs(lambda: logs()[..., at])

    def __iter__(self) -> Iterator[Name]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def posteriors(self) -> tuple[Any, ...]:
        """The posteriors that are held as objects, which are children of this pytree."""
        return self._posteriors

    @property
    def flat(self) -> Array:
        """All the probabilities end to end on one axis, after any axis of rows. The variables must be discrete."""
        if self._states is not None:
            return self._packed
        tables = [each.values for each in self.values()] if self._sizes else [np.zeros(0)]
        return namespace(*tables).concatenate(tables, -1)

    @property
    def stacked(self) -> Array:
        """All the probabilities as one (..., variables, states) array. The variables must have equally many states."""
        sizes = self._sizes
        if sizes and sizes.count(sizes[0]) < len(sizes):
            raise EvidenceError(
                f"variables of {sorted(set(sizes))} states cannot be stacked; .flat has them all"
            )
        flat = self.flat
        return flat.reshape(*flat.shape[:-1], len(sizes), sizes[0] if sizes else 0)

    def _entries(self, name: Name) -> tuple[tuple[Any, ...], Array]:
        """What is known of one variable: labels, and numbers with those on their last axis."""
        if (at := self._columns.get(name)) is None:
            factor = self[name]
            return factor.states[name], np.asarray(factor.values)
        return ("mean", "std"), np.stack(
            np.broadcast_arrays(self._mean[..., at], self._var[..., at] ** 0.5), -1
        )

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The posteriors with their labels. A continuous variable has a `"mean"` and a `"std"` in place of states.

        Returns:
            A Series by (variable, state); or for many cases, a DataFrame with those as columns and a row for each.
        """
        import pandas as pd

        entries = [self._entries(name) for name in self]
        pairs = [(name, label) for name, (labels, _) in zip(self, entries) for label in labels]
        columns = pd.MultiIndex.from_tuples(pairs, names=["variable", "state"])
        table = np.concatenate([numbers for _, numbers in entries] or [np.zeros(0)], -1)
        if table.ndim == 1:
            return pd.Series(table, columns)
        factors = (each for each in self._posteriors if isinstance(each, Factor))
        index, rows = labelled_rows(table, next(factors, self).index)
        return pd.DataFrame(rows, index, columns)

    def __repr__(self) -> str:
        heading = f"<Marginals of {counted(len(self), 'variable')}"
        if not self or not has_numbers(self) or not all(map(np.ndim, jax.tree.leaves(self))):
            return f"{heading}: {listing(self._names)}>"
        if rows := self._entries(self._names[0])[1].shape[:-1]:
            return f"{heading} in {' x '.join(f'{size:,}' for size in rows)} rows: {listing(self._names)}>"
        return f"{heading}{self._lines()}>"

    def _lines(self, total: int | None = None) -> str:
        """A line for each of the first variables, with its labels and their numbers: one each, or the first few."""
        lines = ""
        for name in islice(self, _VARIABLES):
            labels, numbers = self._entries(name)
            shown = [f"{label} {_first_few(own)}" for label, own in zip(labels, numbers.T[:_STATES])]
            lines += f"\n  {name}: {', '.join(shown)}{_more(len(labels), _STATES, ' ')}"
        return lines + _more(total or len(self), _VARIABLES, "\n  ")


class Deferred(NamedTuple):
    """Numbers that are not found until they are read."""

    find: Callable[[], Array]


class MostProbable(Module):
    """The result of `most_probable`: the best joint state and its log-probability. It unpacks into those two.

    `assignment` gives the state as labels.

    Args:
        cases: The state as positions, with a row for each of many cases. It is kept as `.cases`.
        log_prob: ln P(that state | given).
    """

    _leaves: ClassVar[tuple[str, ...]] = "cases", "log_prob"
    cases: Cases

    def __init__(self, cases: Cases, log_prob: ArrayLike | Deferred | None) -> None:
        self.__dict__.update(cases=cases, log_prob=log_prob)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._children()[:2])

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"log_prob": self.log_prob}

    @property
    def log_prob(self) -> Array:
        """ln P(state | given). A network sums for it when it is first read, which may cost more than the state did."""
        if type(held := self.__dict__["log_prob"]) is Deferred:
            self.__dict__["log_prob"] = held.find()
        return self.__dict__["log_prob"]

    def _shown_log_prob(self) -> Array:
        """The same, or None if it is too costly to find only for printing."""
        with suppress(TooLarge), options(work_limit=_PRINTING_WORK):
            return self.log_prob
        return None

    @property
    def assignment(self) -> Mapping[Any, Any]:
        """A dict from each variable to its label or value. For many cases each is an array, with None if impossible."""
        if is_traced(self.cases):
            raise EvidenceError(
                "labels cannot be traced: use .cases.codes here, or .assignment on the result"
            )
        assert self.cases.states is not None
        codes = np.moveaxis(np.asarray(self.cases.codes), -1, 0)
        labels = {
            name: np.fromiter((*states, None), object)[column]
            for (name, states), column in zip(self.cases.states.items(), codes)
        }
        if self.cases.values is None:
            return labels
        values = np.moveaxis(np.asarray(self.cases.values), -1, 0)
        return labels | dict(zip(self.cases.continuous, values if values.ndim > 1 else values.tolist()))

    def to_pandas(self) -> "pd.DataFrame":
        """The best states with their labels.

        Returns:
            A DataFrame with a row for each case, a column for each variable, and last a column `log_prob`.
        """
        frame = self.cases.to_pandas()
        frame.insert(frame.shape[1], "log_prob", np.ravel(self.log_prob), allow_duplicates=True)
        return frame

    def __repr__(self) -> str:
        if not has_numbers(self.cases) or self.cases.codes.ndim > 1:
            return f"<{type(self).__name__}: {repr(self.cases)[len('<Cases: ') :]}"
        states = listing([f"{name}={label}" for name, label in self.assignment.items()])
        log_prob = self._shown_log_prob()
        return f"<MostProbable: {states}{f'; log_prob {log_prob:.6g}' if has_numbers(log_prob) else ''}>"


def has_numbers(result: Any) -> bool:
    """Whether it holds no tracer, nor whatever else JAX has put in a leaf's place."""
    leaves = jax.tree.leaves(result)
    numbers = all(isinstance(leaf, np.ndarray | np.generic | jax.Array | float) for leaf in leaves)
    return bool(leaves) and numbers and not is_traced(leaves)


def _first_few(numbers: Array) -> str:
    if not numbers.ndim:
        return f"{numbers:.4g}"
    return f"[{' '.join([f'{number:.3g}' for number in numbers[:_STEPS]])}{' ...' * (len(numbers) > _STEPS)}]"


def _more(total: int, seen: int, space: str) -> str:
    return f"{space}and {total - seen:,} more" if total > seen else ""
