"""A CPD as a chain of small tables, along which each parent in turn moves a hidden state."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.core.arrays import Array, is_traced, log, marked_unless, namespace
from pgmjax.factors.compact.base import Lowering, ProbabilityRows, are_certain


class ChainOfTables(NamedTuple):
    """Distributions along their last axes: of the first hidden state, of each next one, and of the child."""

    start: Array
    # The parents' steps in order, in stacks of shape (parents, a parent's states, state before, state after).
    stacks: list[Array]
    end: Array

    @classmethod
    def normalised(cls, start: Any, steps: Any, end: Any) -> "ChainOfTables":
        """From weights, with a list of steps or one stack of them. A table that is not valid becomes NaN."""

        def rows(weights: Any) -> Array:
            weights = jnp.asarray(weights)
            return marked_unless((weights >= 0).all(), weights / weights.sum(-1, keepdims=True))

        stacks = [rows(step)[None] for step in steps] if isinstance(steps, list | tuple) else [rows(steps)]
        return cls(rows(start), stacks, rows(end))

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """How many states each parent and the child have, or None if the tables do not link up."""
        shapes = [stack.shape[1:] for stack in self.stacks for _ in range(stack.shape[0])]
        if self.start.ndim != 1 or self.end.ndim != 2 or any(len(shape) != 3 for shape in shapes):
            return None
        given, taken = (
            [*self.start.shape, *[s[2] for s in shapes]],
            [*[s[1] for s in shapes], self.end.shape[0]],
        )
        return (*[shape[0] for shape in shapes], self.end.shape[1]) if given == taken else None

    @property
    def entries(self) -> int:
        """How large the tables are in all."""
        return sum(prod(table.shape) for table in jax.tree.leaves(self))

    def rows(self, codes: Array) -> ProbabilityRows:
        """The child's distribution for each column of `codes`, which is (parents, rows)."""
        if namespace(codes, self.start) is np:
            logs = np.broadcast_to(log(self.start), (codes.shape[1], len(self.start)))
            for step, picks in zip([step for stack in self.stacks for step in log(stack)], codes):
                logs = _moved_in_logs(logs, step, picks)
            return ProbabilityRows(_moved_in_logs(logs, log(self.end)[None], 0), True)

        def moved(state: Array, parent: tuple[Array, Array]) -> tuple[Array, None]:
            step, picks = parent
            return jnp.matmul(state[None], step, precision="highest")[picks, np.arange(len(state))], None

        state, done = jnp.broadcast_to(self.start, (codes.shape[1], len(self.start))), 0
        for stack in self.stacks:
            own = codes[done : (done := done + len(stack))]
            state, _ = (
                moved(state, (stack[0], own[0]))
                if len(own) == 1
                else jax.lax.scan(moved, state, (stack, own))
            )
        return ProbabilityRows(jnp.matmul(state, self.end, precision="highest"), False)

    def lower(self, lowering: Lowering, indices: Sequence[int]) -> None:
        """Add the tables, with an auxiliary index for each hidden state."""
        *parents, child = indices
        counts = [len(self.start), *[stack.shape[-1] for stack in self.stacks for _ in range(len(stack))]]
        certain = not is_traced(self) and are_certain(self.start, *self.stacks)
        hidden = lowering.chain(parents, counts, certain)
        scopes = zip(parents, hidden, hidden[1:])
        for stack in self.stacks:
            lowering.add_stack([next(scopes) for _ in range(len(stack))], stack)
        lowering.add(hidden[:1], self.start)
        lowering.add((hidden[-1], child), self.end)


def _moved_in_logs(logs: Array, step: Array, picks: Array) -> Array:
    """(rows, states) after the step that each row picks. Going state by state needs no array larger than that."""
    return reduce(np.logaddexp, (logs[:, at, None] + step[picks, at] for at in range(logs.shape[1])))
