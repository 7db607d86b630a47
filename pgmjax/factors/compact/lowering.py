"""The tensors that compact CPDs become for one question.

Lowering waits for the question, so a barren CPD costs nothing, and evidence can simplify the rest.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import final

import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.contraction.tables import Stack
from pgmjax.core.arrays import Array, namespace


@final
class Lowering:
    """Collects non-negative tensors over a network's indices and over auxiliary ones, which are summed.

    `lines` says which line of `codes`, (variables, rows), holds each variable that every row
    observes. `constants` has the state of each that is known to be the same in all rows.
    """

    def __init__(
        self, sizes: Iterable[int], codes: Array, lines: Mapping[int, int], constants: Mapping[int, int]
    ) -> None:
        self.sizes, self.codes, self.lines, self.constants = list(sizes), codes, lines, dict(constants)
        self.scopes: list[Indices] = []
        # A table for each tensor, in the same order.
        self.stacks: list[Stack] = []
        # Auxiliary indices that are functions of some other indices, in an order that has those first.
        self.functions: list[tuple[Indices, Indices]] = []
        # The index whose state is the number of the row, once a tensor needs it.
        self.row_index: int | None = None
        self.reads_codes = False
        # For each chain, its causes in the model's order, and the auxiliary index before each and after the last.
        self.chains: list[tuple[Sequence[int], Indices]] = []

    def fresh(self, sizes: Iterable[int], function_of: Sequence[int] | None = None) -> Indices:
        """New auxiliary indices, perhaps with the indices that leave each only one state of any weight."""
        first = len(self.sizes)
        self.sizes += sizes
        indices = tuple(range(first, len(self.sizes)))
        if function_of is not None:
            self.functions.append((indices, tuple(function_of)))
        return indices

    def add(self, scope: Sequence[int], table: Array, is_log: bool = False) -> None:
        """One tensor."""
        self.add_stack([scope], table, is_log)

    def add_stack(self, scopes: Sequence[Sequence[int]], tables: Array, is_log: bool = False) -> None:
        """Tensors of one size, with their tables one after another."""
        self.scopes += map(tuple, scopes)
        self.stacks.append(Stack(tables, len(scopes), is_log))

    def add_by_row(self, scope: Sequence[int], tables: Array, is_log: bool) -> None:
        """A tensor that was worked out from the codes, as (rows, entries)."""
        self.reads_codes, rows = True, len(tables)
        if rows == 1:
            return self.add(scope, tables, is_log)
        padded = padded_rows(rows)
        if self.row_index is None:
            (self.row_index,) = self.fresh([padded])
        self.add(
            (self.row_index, *scope), namespace(tables).pad(tables, [(0, padded - rows), (0, 0)]), is_log
        )

    def sweep(self) -> Indices:
        """An order that carries the chains side by side, with one index open for each. Greedy orders miss it."""
        if len(self.chains) < 2:
            return ()
        before: dict[int, list[int]] = defaultdict(list)
        for causes, partial in self.chains:
            for cause, index in zip(causes, partial):
                before[cause].append(index)
        # A cause of one chain alone is folded into that chain first, while its tensors are still small.
        order = [index for cause, own in before.items() if len(own) == 1 for index in (cause, *own)]
        order += [partial[-1] for _, partial in self.chains]
        order += [index for cause, own in sorted(before.items()) if len(own) > 1 for index in (*own, cause)]
        return tuple(order)

    def cover(self, indices: Iterable[int]) -> None:
        """Give each index that is in no tensor a table of ones, so that its states still count."""
        for index in sorted(set(indices).difference(*self.scopes)):
            self.add((index,), np.ones(self.sizes[index]))


def padded_rows(rows: int) -> int:
    """The rows rounded up, so that batches of about one size share a plan."""
    return 1 << (rows - 1).bit_length()
