"""A child that is a function of its parents."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, final

import numpy as np

from pgmjax.contraction.runner.tracing import on_host
from pgmjax.core.aliases import Assignment, NameOrNames, StateLabels
from pgmjax.core.arrays import Array, is_dict_like, is_traced, joint_states, namespace
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, ModelError, listing
from pgmjax.core.labels import Domain, Label, States, plain
from pgmjax.core.names import Name
from pgmjax.factors.compact.base import CompactCPD, ProbabilityRows
from pgmjax.factors.compact.labelled import child_labels, family, place_of

# A function with no more cases than this is tried on them all when it is given its labels.
_TRIED = 2**14


@dataclass(frozen=True)
class _Lookup:
    """A dict as a function that hashes and compares by value."""

    cases: tuple[tuple[Any, Label], ...]


@final
@documented
class DeterministicCPD(CompactCPD):
    """A CPD whose child is a function of its parents. It has no parameters.

    It is tabulated over the parents that are unobserved, so for a sum, count or parity of many, use `SymmetricCPD`.

    Args:
        function: A function from a label for each parent to the child's label, or a dict keyed by the parents' labels.
        states: A dict from variables to their labels. By default they are the model's, or for the child those that
            the function gives.

    Example:
        >>> pj.DeterministicCPD("C", ["A", "B"], max, states={"A": [0, 1], "B": [0, 1]}).values[..., 1]
        array([[0., 1.],
               [1., 1.]])
    """

    EFFORT = 256
    SUGGESTS_LABELS = True

    def __init__(
        self,
        child: Name,
        parents: NameOrNames,
        function: Callable[..., object] | Assignment,
        *,
        states: StateLabels | None = None,
    ) -> None:
        domain = family(child, parents, states)
        spec: Any = function
        if is_dict_like(function):
            spec = _Lookup(tuple([((k,) if len(domain) == 2 else k, v) for k, v in function.items()]))
        elif not callable(function):
            raise ModelError(
                f"the CPD of {child} needs a function of its parents' labels, or a dict, not {function!r}"
            )
        self._build(domain, [0] * len(domain), spec)

    def _function(self) -> Callable[[tuple[Label, ...]], Label]:
        spec: Any = self.signature.spec
        cases = dict(spec.cases) if isinstance(spec, _Lookup) else None

        def call(labels: tuple[Label, ...]) -> Label:
            try:
                return plain(spec(*labels) if cases is None else cases[labels])  # type: ignore[no-any-return]
            except Exception as error:
                raise ModelError(
                    f"{self.title()} has no value at {self._spelt(labels)}: {error!r}"
                ) from error

        return call

    def _spelt(self, labels: tuple[Label, ...]) -> str:
        return f"({listing([f'{name}={label}' for name, label in zip(self.scope, labels)])})"

    def suggested(self, labels: Sequence[States]) -> Mapping[int, States]:
        *parents, child = labels
        if self.declared[-1] or not all(parents) or prod(map(len, parents)) > _TRIED:
            return {}
        return {len(parents): child_labels(map(self._function(), product(*parents)), child)}

    def _layout(self, axes: Domain) -> Array:
        """The child's position for each state of the parents, or None if those are too many."""
        if prod(axes.sizes[:-1]) > _TRIED:
            return None
        return self._evaluated(axes, joint_states(axes.sizes[:-1]))

    def _evaluated(self, axes: Domain, codes: Array) -> Array:
        function, found = self._function(), dict[tuple[int, ...], int]()
        cases = list(map(tuple, np.asarray(codes).T.tolist()))
        for case in dict.fromkeys(cases):
            labels = tuple([states[at] for states, at in zip(axes.labels, case)])
            value = function(labels)
            try:
                found[case] = place_of(value, axes, len(case))
            except Error as error:
                raise ModelError(f"{error} That is its value at {self._spelt(labels)}.") from None
        return np.array([found[case] for case in cases], np.int32)

    def _rows(self, codes: Array) -> ProbabilityRows:
        axes, table, xp = self.signature.axes, self.signature.layout, namespace(codes)
        assert axes is not None
        if table is not None:
            steps = len(table) // np.cumprod(self.sizes[:-1], dtype=np.int32)
            states = xp.asarray(table)[(codes * steps[:, None]).sum(0)]
        elif is_traced(codes):
            (states,) = on_host(lambda own: [self._evaluated(axes, own)], [codes.shape[1:]], codes)
        else:
            states = self._evaluated(axes, codes)
        return ProbabilityRows(xp.where(states[:, None] == np.arange(self.sizes[-1])[None], 1.0, 0.0), False)

    def _free_parameters(self) -> int:
        return 0

    def _is_function(self) -> bool:
        return True
