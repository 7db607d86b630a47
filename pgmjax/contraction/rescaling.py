"""A program with rescaling written in as more steps, for JAX, which cannot decide it as it goes."""

from typing import Literal, NamedTuple, TypeAlias, final

from pgmjax.contraction.network import Indices
from pgmjax.contraction.program import ONE, Program

Kind: TypeAlias = Literal["sum", "max", "invert"]


class Operation(NamedTuple):
    """A step. An `invert` step sums, and gives a power of two near the reciprocal of that sum."""

    out: int
    a: int
    b: int
    kind: Kind
    flops: int


@final
class Rescaled:
    """Whenever `stride` tables have gone into a tensor, it is brought back to a sum of about 1.

    The stride only decides how often the fast path holds: underflow is detected whatever it is.
    The total is the product of the program's roots over that of `scales`.
    """

    def __init__(self, program: Program, stride: float) -> None:
        self.indices: list[Indices] = list(program.indices)
        self.volumes, self.batched = list(program.volumes), list(program.batched)
        self.operations: list[Operation] = []
        self.scales: list[int] = []
        loads = [0] + [1] * len(program.inputs)
        read = {tensor for _, a, b in program.steps for tensor in (a, b)}
        for at, ((out, a, b), flops) in enumerate(zip(program.steps, program.flops)):
            loads.append(loads[a] + loads[b])
            if loads[out] < stride or out not in read:
                self.operations.append(Operation(out, a, b, "max" if out in program.maximising else "sum", flops))
                continue
            raw, scale, size = self._tensor(out, self.indices[out]), self._tensor(out, ()), self.volumes[out]
            self.operations += [
                Operation(raw, a, b, "max" if out in program.maximising else "sum", flops),
                Operation(scale, raw, ONE, "invert", size),
                Operation(out, raw, scale, "sum", size),
            ]
            loads[out] = 1
            if at < program.forward:
                self.scales.append(scale)

    def _tensor(self, like: int, indices: Indices) -> int:
        self.indices.append(indices)
        self.volumes.append(self.volumes[like] if indices else 1)
        self.batched.append(self.batched[like])
        return len(self.indices) - 1
