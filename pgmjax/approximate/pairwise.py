"""A binary model given some evidence, as energies on single variables and on distinct pairs."""

from typing import NamedTuple

import numpy as np

from pgmjax.core.arrays import Array, log
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import GAP
from pgmjax.inference.product import Product


class Energies(NamedTuple):
    """A constant, (variables, 2) energies, and (n, 2, 2) energies on (n, 2) pairs. A zero weight is inf."""

    constant: float
    unary: Array
    pairs: Array
    pairwise: Array

    def of(self, states: Array) -> float:
        """The energy of one 0 or 1 for each variable."""
        edges = self.pairwise[np.arange(len(self.pairs)), *states[self.pairs.T]]
        return float(self.constant + self.unary[np.arange(len(states)), states].sum() + edges.sum())


def energies(product: Product, known: Array, soft: dict[int, Array]) -> Energies:
    """`known` has each variable's code or a gap. A known variable is in no pair, and has no energy."""
    domain, free = product.domain, known == GAP
    for variable in np.flatnonzero(free & (np.array(domain.sizes) > 2))[:1]:
        raise ModelError(
            f"min_cut needs binary variables, but {domain.names[variable]} has "
            f"{domain.sizes[variable]} states. Observe it, or use most_probable."
        )
    stacks = [(np.array([[variable]]), -log(weights)[None]) for variable, weights in soft.items()]
    for block in product.validated().blocks:
        form, table = block.form, block.parameters
        logs = table.to_table().log_values if form.compact else table if form.is_log else log(table)
        stacks.append((form.indices, np.broadcast_to(-logs, (form.length, *form.shape))))
    constant, unary = 0.0, np.zeros((len(domain), 2))
    pairs, tables = [np.empty((0, 2), np.int64)], [np.empty((0, 2, 2))]
    for scopes, stack in stacks:
        counts = free[scopes].sum(1)
        for row in np.flatnonzero(counts > 2)[:1]:
            raise ModelError(
                "min_cut needs factors on at most two unobserved variables, but there is one on "
                f"({listing([domain.names[variable] for variable in scopes[row]])})"
            )
        for count in np.unique(counts):
            variables, found = _reduced(scopes, stack, np.flatnonzero(counts == count), count, known)
            if count == 0:
                constant += found.sum()
            elif count == 1:
                np.add.at(unary, variables[:, 0], found)
            else:
                pairs.append(variables)
                tables.append(found)
    return Energies(constant, unary, *_merged(np.concatenate(pairs), np.concatenate(tables), len(domain)))


def _reduced(scopes: Array, stack: Array, rows: Array, count: int, known: Array) -> tuple[Array, Array]:
    """The `count` free variables of some rows, and their tables with the other variables fixed."""
    codes = known[scopes[rows]]
    columns = np.nonzero(codes == GAP)[1].reshape(len(rows), count)
    found = np.empty((len(rows), *[2] * count))
    for state in np.ndindex(found.shape[1:]):
        np.put_along_axis(codes, columns, np.array(state, int)[None], 1)
        found[:, *state] = stack[rows, *codes.T]
    return np.take_along_axis(scopes[rows], columns, 1), found


def _merged(pairs: Array, tables: Array, count: int) -> tuple[Array, Array]:
    """One table for each pair of variables: only the sum of those on a pair needs to be attractive."""
    backwards = pairs[:, 0] > pairs[:, 1]
    tables[backwards] = tables[backwards].swapaxes(1, 2)
    keys, rows = np.unique(pairs.min(1) * count + pairs.max(1), return_inverse=True)
    sums = [np.bincount(rows, entry, len(keys)) for entry in tables.reshape(-1, 4).T]
    return np.stack(np.divmod(keys, count), 1), np.stack(sums, 1, dtype=float).reshape(-1, 2, 2)
