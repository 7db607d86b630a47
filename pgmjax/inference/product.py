"""A product of blocks of factors: the tensors of a model, and which of them a question needs."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain, groupby
from operator import and_
from typing import Any, final

import jax
import numpy as np

from pgmjax.contraction.network import Indices
from pgmjax.contraction.tables import Segments, Stack, Tables
from pgmjax.core.arrays import Array, as_floats, constant, finite, is_traced, marked_unless, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.errors import ModelError
from pgmjax.core.labels import Domain
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.tables.block import Block, Form
from pgmjax.factors.tables.checks import check_precision, check_range
from pgmjax.inference.evidence import Variables


@final
class Structure:
    """All that is static about a model. Its tensors are its factors, then a table of ones for each `lone` variable."""

    def __init__(self, domain: Domain, forms: tuple[Form, ...]) -> None:
        self.domain, self.forms = domain, forms

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure) and self.forms == other.forms and self.domain == other.domain
        )

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash((self.domain.sizes, self.forms))

    def __reduce__(self) -> tuple[Any, ...]:
        return Structure, (self.domain, self.forms)

    @lazy
    def variables(self) -> Variables:
        """The domain, as evidence is read against it."""
        return Variables(self.domain)

    @lazy
    def factor_scopes(self) -> list[Indices]:
        """The variables of each factor."""
        return [scope for form in self.forms for scope in form.scopes]

    @lazy
    def compact(self) -> dict[int, int]:
        """The block of each compact factor. Until a question lowers it, it is one tensor, with a stand-in table."""
        return {int(self._ends[at]) - 1: at for at, form in enumerate(self.forms) if form.compact}

    @lazy
    def lone(self) -> list[int]:
        """The variables that are in no factor."""
        members = np.frombuffer(b"".join([form.packed for form in self.forms]), np.int32)
        return np.flatnonzero(np.bincount(members, minlength=len(self.domain)) == 0).tolist()

    @lazy
    def scopes(self) -> list[Indices]:
        """The variables of each tensor."""
        return self.factor_scopes + [(variable,) for variable in self.lone]

    @lazy
    def tables(self) -> list[int]:
        """The table that each tensor reads, and last the number of tables."""
        tables: list[int] = []
        count = 0
        for form in self.forms:
            tables += range(count, count + form.length) if form.stacked else [count] * form.length
            count += form.length if form.stacked else 1
        return [*tables, *range(count, count + len(self.lone) + 1)]

    @lazy
    def owners(self) -> dict[int, int]:
        """The tensor that is normalised over each variable, for those that have one."""
        conditional = [form.conditional for form in self.forms for _ in range(form.length)]
        return {scope[-1]: at for at, scope in enumerate(self.factor_scopes) if conditional[at]}

    @lazy
    def normalised(self) -> bool:
        """Whether the product sums to 1 by construction."""
        return len(self.owners) == len(self.scopes)

    def needed(self, variables: Iterable[int]) -> list[int]:
        """The tensors that bear on these variables. The others are barren: they sum to 1."""
        scopes, owners = self.scopes, dict(self.owners)
        waiting = list(variables)
        if not owners or len(set(waiting)) == len(self.domain):
            return list(range(len(scopes)))
        needed = [] if self.normalised else sorted(set(range(len(scopes))).difference(owners.values()))
        waiting += chain.from_iterable(scopes[tensor] for tensor in needed)
        while waiting:
            if (tensor := owners.pop(waiting.pop(), None)) is not None:
                needed.append(tensor)
                waiting += scopes[tensor]
        return sorted(needed)

    @property
    def factor_count(self) -> int:
        """How many factors the blocks hold."""
        return int(self._ends[-1]) if self.forms else 0

    def factor_at(self, number: int) -> tuple[int, int]:
        """The block that holds a factor, and its row there."""
        block = int(np.searchsorted(self._ends, number, side="right"))
        return block, number - int(self._ends[block]) + self.forms[block].length

    @lazy
    def _ends(self) -> np.ndarray[Any, Any]:
        return np.cumsum([form.length for form in self.forms])


_STAND_IN = Stack(np.ones(1))


@final
class Product:
    """A structure and its numbers. Those that are not `checked` came back from JAX, and may be anything."""

    def __init__(self, structure: Structure, blocks: list[Block], checked: bool) -> None:
        self.structure, self.blocks, self.checked = structure, blocks, checked
        self.domain = structure.domain
        self.compact: dict[int, CompactCPD] = {
            factor: blocks[block].parameters for factor, block in structure.compact.items()
        }
        leaves = [block.parameters for block in blocks]
        if self.compact:
            leaves += jax.tree.leaves([cpd.parameters for cpd in self.compact.values()])
        self.tracers = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Product, (self.structure, self.blocks, self.checked)

    @lazy
    def concrete(self) -> Tables:
        """The tables, in float64."""
        return Tables.of(self._stacks())

    def traced(self, dtype: Any) -> Tables:
        """The tables for a trace, with traced CPDs normalised. If any entry is not valid, all are NaN."""
        tables, valid = self.in_parts(dtype, False)
        return tables.holding(tables.entries if valid is None else marked_unless(valid, tables.entries))

    def in_parts(self, dtype: Any, all_read: bool) -> tuple[Tables, Array | None]:
        """The same, with traced log-potentials left as they came, and whether the entries are valid.

        If those are `all_read`, one that is not valid shows in the result, and they need no check.
        """
        stacks = self._stacks()
        if not self.tracers:
            return Tables.of(stacks, dtype), None
        rows = [_rows_to_normalise(block) for block in self.blocks]
        rows += [(1, self.domain.sizes[variable], False) for variable in self.structure.lone]

        def as_it_came(at: int) -> bool:
            return stacks[at].is_log and not rows[at][2] and is_traced(stacks[at].entries)

        found, valid = [], [cpd.ready.is_valid() for cpd in self.compact.values()]
        for apart, numbers in groupby(range(len(stacks)), as_it_came):
            own, shapes = zip(*[(stacks[at], rows[at]) for at in numbers])
            tables = Tables.of(own, dtype)
            if apart and not all_read:
                valid.append((tables.entries < np.inf).all())
            elif not apart and tables.is_traced.any():
                entries, usable = _checked(tables, *np.array(shapes).T)
                tables = tables.holding(marked_unless(usable, entries))
                valid.append(usable)
            found.append(tables)
        return Tables.joined(found), reduce(and_, valid) if valid else None

    def validated(self) -> "Product":
        """The product with its concrete parameters checked, and their CPDs normalised."""
        if self.checked:
            return self
        return Product(
            self.structure, [block._replace(parameters=self._valid(block)) for block in self.blocks], True
        )

    def levelled(self) -> "Product":
        """The same distribution, with a greatest log-potential of 0 in each table, so that no offset costs digits."""
        if not any(form.is_log and not (form.compact or form.conditional) for form, _, _ in self.blocks):
            return self
        return self._levelled() if self.tracers else self.concrete.memo.get("levelled", self._levelled)

    def _levelled(self) -> "Product":
        blocks = list(self.validated().blocks)
        # Like tables share one reduction, so that the compiled code does not grow with their number.
        alike: dict[tuple[Any, ...], list[int]] = {}
        for at, (form, table, _) in enumerate(blocks):
            if form.is_log and not (form.compact or form.conditional):
                alike.setdefault((jax.typeof(table), is_traced(table), form.stacked), []).append(at)
        for (_, _, stacked), numbers in alike.items():
            tables = [blocks[at].parameters for at in numbers]
            stack = namespace(*tables).stack(tables)
            tops = constant(stack).max(tuple(range(1 + stacked, stack.ndim)), keepdims=True)
            for at, table in zip(numbers, stack - finite(tops)):
                blocks[at] = blocks[at]._replace(parameters=table)
        return Product(self.structure, blocks, True)

    def _stacks(self) -> list[Stack]:
        stacks = [
            _STAND_IN if form.compact else Stack(table, form.length if form.stacked else 1, form.is_log)
            for form, table, _ in self.validated().blocks
        ]
        return stacks + [Stack(np.ones(self.domain.sizes[variable])) for variable in self.structure.lone]

    def _valid(self, block: Block) -> Array:
        """A block's parameters, checked as far as they can be, and normalised if they are a concrete CPD."""
        form, table = block.form, block.parameters
        if form.compact:
            return table.ready

        def owner() -> str:
            return block._replace(parameters=np.empty(form.length)).factor(0, self.domain).title()

        if np.shape(table) != (form.length,) * form.stacked + form.shape:
            raise ModelError(
                f"{owner()} has shape {np.shape(table)}, not {form.shape}; a stack of models needs vmap"
            )
        check_precision(table, block.fits_float32, owner)
        if isinstance(table, jax.core.Tracer):
            return table
        table = as_floats(table)
        check_range(table, form.is_log, owner)
        if form.conditional:
            with np.errstate(invalid="ignore"):
                cpd = block._replace(parameters=table).factor(0, self.domain)
                table = cpd.log_values if form.is_log else cpd.values
            if np.isnan(table).any():
                raise ModelError(f"{owner()} has a row of nothing but zeros")
        return table


def _checked(tables: Tables, counts: Array, lengths: Array, wanted: Array) -> tuple[Array, Array]:
    """The entries, with the `wanted` blocks' rows normalised, and whether all are valid."""
    entries, mask = tables.entries, tables.log_mask
    valid = ((entries >= np.where(mask, -np.inf, 0).astype(entries.dtype)) & (entries < np.inf)).all()
    if wanted.any():
        segments = Segments(lengths.repeat(counts))
        entries = _normalised(entries, segments, segments.spread(wanted.repeat(counts) > 0), mask)
        valid &= ~jax.numpy.isnan(entries).any()
    return entries, valid


def _rows_to_normalise(block: Block) -> tuple[int, int, bool]:
    """How many rows a block's parameters have, their length, and whether they are a traced CPD's."""
    size = 1 if block.form.compact else block.parameters.size
    if block.form.conditional and isinstance(block.parameters, jax.core.Tracer):
        return size // block.form.shape[-1], block.form.shape[-1], True
    return int(size > 0), size, False


def _normalised(entries: Array, rows: Segments, wanted: Array, is_log: Array) -> Array:
    """All CPDs' rows at once, so that the compiled code does not grow with their number."""
    xp = jax.numpy
    if not is_log.any():
        return entries / xp.where(wanted, rows.spread(rows.sum(entries)), 1)
    shifted = xp.where(is_log & wanted, entries - rows.spread(rows.max(constant(entries))), 0)
    totals = xp.where(wanted, rows.spread(rows.sum(xp.where(is_log, xp.exp(shifted), entries))), 1)
    quotients = xp.where(is_log, 0, entries) / totals
    return xp.where(is_log, xp.where(wanted, shifted - xp.log(totals), entries), quotients)
