"""A program with rescaling written in as more steps, for JAX, which cannot decide it as it goes."""

from typing import Any, Literal, NamedTuple, TypeAlias, final

import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.contraction.program import ONE, Program
from pgmjax.contraction.tables import Tables

Kind: TypeAlias = Literal["sum", "max", "invert"]

# The part of the dtype's range that a product is planned to use, and that a rescaled tensor is assumed to.
_MOST, _RESCALED = 0.75, 0.12
# What a traced table's entries are assumed to span.
_USUAL_BITS = 10


def to_rescale(
    program: Program, tables: Tables | None, dtype: np.dtype[Any], in_logs: bool
) -> frozenset[int]:
    """The tensors to bring back to a sum of about 1, because their entries may have sunk too far.

    This only decides how often the fast path holds: underflow is detected wherever it happens.
    """
    if in_logs:
        # Nothing underflows there, but float32 loses precision as the logarithms grow.
        loads = [0.0 if dtype.itemsize == 8 else 0.03] * len(program.inputs)
    else:
        bits = [
            _USUAL_BITS if tables is None else tables.depths[program.network.tables[t]]
            for t in program.inputs
        ]
        # At least a bit each, since sums make entries grow too.
        loads = [(min(each, 1024) + 1) / -int(np.finfo(dtype).minexp) for each in bits]
    if sum(loads) < (0.95 if tables is not None else _MOST):
        return frozenset()
    loads, chosen = [0, *loads], set()
    for _, a, b in program.steps:
        for tensor in sorted((a, b), key=program.volumes.__getitem__):
            if loads[a] + loads[b] > _MOST and loads[tensor] > 2 * _RESCALED and tensor > len(program.inputs):
                chosen.add(tensor)
                loads[tensor] = _RESCALED
        loads.append(loads[a] + loads[b])
    return frozenset(chosen)


class Operation(NamedTuple):
    """A step. An `invert` step sums, and gives a power of two near the reciprocal of that sum."""

    out: int
    a: int
    b: int
    kind: Kind
    flops: int


@final
class Rescaled:
    """The steps, with some results rescaled. The total is the product of the roots over that of `scales`."""

    def __init__(self, program: Program, fresh: frozenset[int]) -> None:
        self.indices: list[Indices] = list(program.indices)
        self.volumes, self.batched = list(program.volumes), list(program.batched)
        self.operations: list[Operation] = []
        self.scales: list[int] = []
        self.fresh = fresh
        for at, ((out, a, b), flops) in enumerate(zip(program.steps, program.flops)):
            kind: Kind = "max" if out in program.maximising else "sum"
            if self.batched[b] > self.batched[a]:
                a, b = b, a
            if out not in fresh:
                self.operations.append(Operation(out, a, b, kind, flops))
                continue
            raw, scale, size = self._tensor(out, self.indices[out]), self._tensor(out, ()), self.volumes[out]
            self.operations += [
                Operation(raw, a, b, kind, flops),
                Operation(scale, raw, ONE, "invert", size),
                Operation(out, raw, scale, "sum", size),
            ]
            if at < program.forward:
                self.scales.append(scale)

    def _tensor(self, like: int, indices: Indices) -> int:
        self.indices.append(indices)
        self.volumes.append(self.volumes[like] if indices else 1)
        self.batched.append(self.batched[like])
        return len(self.indices) - 1

    def split(self, small: int) -> tuple[list[Operation], list[Operation], list[Operation]]:
        """The small steps that need no large one; the large ones and those between; and the small ones left."""
        late: set[int] = set()
        for op in self.operations:
            if op.flops > small or op.a in late or op.b in late:
                late.add(op.out)
        between: set[int] = set()
        for op in reversed(self.operations):
            if op.out in late and (op.flops > small or op.out in between):
                between.update((op.out, op.a, op.b))
        parts: tuple[list[Operation], list[Operation], list[Operation]] = [], [], []
        for op in self.operations:
            parts[0 if op.out not in late else 1 if op.out in between else 2].append(op)
        return parts
