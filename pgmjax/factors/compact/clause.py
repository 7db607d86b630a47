"""A clause of a propositional formula, as a factor whose size grows only with its length."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np

from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name
from pgmjax.factors.compact.base import CompactCPD, Lowering, ProbabilityRows, whole_table
from pgmjax.factors.tables.factor import Factor

TRUTHS = (False, True)


@final
class Clause(CompactCPD):
    """1 where at least one variable has the truth value that `literals` gives it, and otherwise 0.

    It is lowered as compact CPDs are, but its rows do not sum to 1, so only an undirected model can hold it.

    >>> Clause({"a": True, "b": False}).values
    array([[1., 0.],
           [1., 1.]])
    """

    def __init__(self, literals: Mapping[Name, bool]) -> None:
        if not literals:
            raise ModelError("a clause needs at least one literal")
        count = len(literals)
        self._build(Domain(literals, [TRUTHS] * count), [2] * count, tuple(map(bool, literals.values())))

    @property
    def literals(self) -> dict[Name, bool]:
        """The truth value with which each variable satisfies the clause."""
        signs: Any = self.signature.spec
        return dict(zip(self.scope, signs))

    def title(self) -> str:
        return f"the clause on {listing(self.scope)}"

    def __repr__(self) -> str:
        return f"<Clause: {listing([f'{name}={truth}' for name, truth in self.literals.items()])}>"

    def _layout(self, axes: Domain) -> Array:
        """The state that satisfies each literal."""
        return np.array(self.signature.spec, np.int32)

    def _rows(self, codes: Array) -> ProbabilityRows:
        wanted = self.signature.layout
        satisfied = (codes == wanted[:-1, None]).any(0)[:, None] | (np.arange(2) == wanted[-1])[None]
        return ProbabilityRows(namespace(codes).where(satisfied, 1.0, 0.0), False)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        """A chain, whose auxiliary indices say whether any literal so far is true."""
        order = np.argsort(indices)
        variables = [indices[axis] for axis in order]
        so_far = lowering.chain(variables, [1] + [2] * (len(variables) - 1) + [1], True)
        true, before, after = np.indices((2, 2, 2))
        step = 1.0 * (after == true | before)
        steps = np.stack([step[::-1], step])[self.signature.layout[order]]
        # No literal is true before the first, and some must be after the last.
        for at, table in enumerate(steps):
            table = table[:, :1] if at == 0 else table
            lowering.add(
                (variables[at], *so_far[at : at + 2]), table[..., 1:] if at == len(steps) - 1 else table
            )

    def _network_entries(self) -> float:
        return 8 * len(self.scope)

    def _free_parameters(self) -> int:
        return 0

    def to_table(self) -> Factor:  # type: ignore[override]
        """The same factor as a table. Raises `TooLarge` if that would not fit."""
        return Factor(self.scope, whole_table(self).entries.reshape(self.sizes), states=self.states)

    def to_factor(self) -> Factor:
        return self.to_table()
