"""The most probable values of the continuous children that are not Gaussian."""

from collections.abc import Collection, Mapping
from typing import final

import numpy as np

from pgmjax.contraction.network import Indices, strides
from pgmjax.core.arrays import Array, namespace
from pgmjax.core.errors import EvidenceError, listing
from pgmjax.core.names import Name
from pgmjax.inference.continuous.given import Asked, Given
from pgmjax.inference.continuous.joint import Joint, LogTable


@final
class LeafMode:
    """In a row that leaves it free, a leaf sits at its mode, and its `table` is its density there."""

    def __init__(self, joint: Joint, given: Given, asked: Asked, leaf: int) -> None:
        cpd, domain = joint.leaves[leaf], joint.variables.discrete
        scope, evidence = domain.numbered(cpd.discrete), given.evidence
        refuse_mixture(joint, tuple(v for v in scope if v not in evidence.hard), asked, [cpd.child])
        self.leaf, self._steps, self._values = leaf, strides(scope, domain.sizes), given.observed.values[leaf]
        self._fixed = {v: evidence.codes[evidence.lines[v]] for v in scope if v in evidence.hard}
        self._modes, heights = cpd.mode()
        xp = namespace(heights, self._values)
        self.table = LogTable(scope, xp.where(xp.isnan(self._values)[None], heights.reshape(-1, 1), 0))

    def values(self, codes: Mapping[int, Array]) -> Array:
        """Its value in each row, from the codes of the discrete variables asked about. A gap counts as 0."""
        codes = {**codes, **self._fixed}
        xp = namespace(self._modes, self._values, *codes.values())
        chosen = sum(
            [xp.maximum(codes[v], 0) * step for v, step in self._steps.items()], np.zeros(1, np.int32)
        )
        return xp.where(xp.isnan(self._values), xp.asarray(self._modes).ravel()[chosen], self._values)


def refuse_mixture(joint: Joint, scope: Indices, asked: Asked, names: Collection[Name]) -> None:
    """Refuse the mode of continuous variables that depend on a discrete `scope`, some of which is summed out."""
    if summed := [v for v in scope if v not in asked.discrete]:
        raise EvidenceError(
            f"with {listing(joint.variables.discrete.subset(summed))} summed out, {listing(names)} follow a "
            "mixture, whose mode has no closed form. Observe those discrete variables, or ask about them too."
        )
