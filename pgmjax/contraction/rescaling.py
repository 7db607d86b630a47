"""A program with rescaling written in as more steps, for JAX, which cannot decide it as it goes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias, final

from pgmjax.contraction.network import Indices
from pgmjax.contraction.program import ONE, Program

Kind: TypeAlias = Literal["sum", "max", "invert"]

# The part of the dtype's range that one operand may use, and that a rescaled one is assumed to.
_MOST, _RESCALED = 0.4, 0.1


class Operation(NamedTuple):
    """A step. An `invert` step sums, and gives a power of two near the reciprocal of that sum."""

    out: int
    a: int
    b: int
    kind: Kind
    flops: int


@final
class Rescaled:
    """Brings a tensor back to a sum of about 1 whenever its entries may have sunk too far.

    `loads` is the part of the dtype's range that each input spans. They only decide how often the
    fast path holds: underflow is detected whatever they are. The total is the product of the
    program's roots over that of `scales`.
    """

    def __init__(self, program: Program, loads: Sequence[float]) -> None:
        self.indices: list[Indices] = list(program.indices)
        self.volumes, self.batched = list(program.volumes), list(program.batched)
        self.operations: list[Operation] = []
        self.scales: list[int] = []
        self.fresh: set[int] = set()
        loads = [0, *loads]
        read = {tensor for _, a, b in program.steps for tensor in (a, b)}
        for at, ((out, a, b), flops) in enumerate(zip(program.steps, program.flops)):
            kind: Kind = "max" if out in program.maximising else "sum"
            loads.append(loads[a] + loads[b])
            if loads[out] < _MOST or out not in read:
                self.operations.append(Operation(out, a, b, kind, flops))
                continue
            raw, scale, size = self._tensor(out, self.indices[out]), self._tensor(out, ()), self.volumes[out]
            self.operations += [
                Operation(raw, a, b, kind, flops),
                Operation(scale, raw, ONE, "invert", size),
                Operation(out, raw, scale, "sum", size),
            ]
            loads[out] = _RESCALED
            self.fresh.add(out)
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
