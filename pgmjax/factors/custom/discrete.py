"""A CPD of a discrete child that a user writes."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.core.arrays import (
    Array,
    is_traced,
    log_softmax,
    namespace,
)
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import Domain
from pgmjax.factors.compact.base import CompactCPD, Lowering, ProbabilityRows
from pgmjax.factors.compact.chain import ChainOfTables
from pgmjax.factors.compact.labelled import Signature, family
from pgmjax.factors.cpd import Guide, Kind, free_count
from pgmjax.factors.custom.base import CustomCPD
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.factors.tables.table_cpd import TableCPD


@documented
class DiscreteCPD(CustomCPD, CompactCPD):
    """The base of a discrete CPD of your own, which then works under every verb, `jit`, `grad` and `fit`.

    A subclass has annotated fields, and a method `log_table(self)` in `jax.numpy`, whose result has an axis for each
    parent and the child last. Its rows are normalised for you. An optional `update(self, counts)` is its M-step.
    For a child of many parents, a method `chain(self)` may take the place of `log_table`: see "Extending pgmjax".

    A field is a parameter, unless it is annotated `int`, `str` or `bool`. The class attribute `constraints` maps
    parameters to `"positive"`, `"probability"` or `"simplex"`. `class Mine(pj.DiscreteCPD, saved_as="mine")`
    lets it be saved.

    Args:
        **fields: The value of each field, by name.

    Example:
        >>> class Sticky(pj.DiscreteCPD):
        ...     bonus: float
        ...     def log_table(self):
        ...         return self.bonus * jnp.eye(2)
        >>> Sticky("today", ["yesterday"], bonus=np.log(3)).values
        array([[0.75, 0.25],
               [0.25, 0.75]])
    """

    _leaves: ClassVar[tuple[str, ...]] = ()  # type: ignore[assignment]
    _DEFINITIONS = "log_table", "chain"

    def _place(self, child: Any, parents: Any, states: Any) -> None:
        domain = family(child, parents, states)
        sizes = self._chain_sizes(domain) if self._is_structured else self._table_sizes(domain)
        for name, mine, size in zip(domain.names, domain.sizes, sizes):
            if mine and mine != size:
                raise ModelError(f"{name} has {mine} states, but the CPD of {child} is for {size}")
        settings = tuple(self._fields(self._settings).items())
        self.__dict__["signature"] = Signature(domain, sizes, settings)
        if all(domain.labels):
            self.__dict__.update(self.bound(domain.labels).__dict__)
        # A table that is not valid is refused now, and not at the first question.
        self.distributions()

    def _table_sizes(self, domain: Domain) -> tuple[int, ...]:
        title, sizes = f"the CPD of {domain.names[-1]}", tuple(self._outline(_log_table).shape)
        if len(sizes) != len(domain) or 0 in sizes:
            raise ModelError(
                f"{title}: log_table must have an axis for each of {listing(domain.names)}, but has shape {sizes}"
            )
        check_tables_fit(title, 2 * prod(sizes), domain.names, "Give it fewer parents.")
        return sizes

    def _chain_sizes(self, domain: Domain) -> tuple[int, ...]:
        title, chain = f"the CPD of {domain.names[-1]}", self._outline(_chain)
        if (sizes := chain.sizes) is None or len(sizes) != len(domain) or 0 in sizes:
            raise ModelError(
                f"{title}: chain must give a start of shape (k,), a step of shape (states, k, k) for each of its "
                f"{len(domain) - 1} parents, and an end of shape (k, states)"
            )
        check_tables_fit(f"the chain of {title}", 2 * chain.entries, domain.names, "")
        return tuple(sizes)

    def _arguments(self) -> tuple[Any, Any, Any]:
        bound = self.signature.axes is not None
        labels = self._own_states if bound else {n: own for n, own in zip(self.scope, self.declared) if own}
        return self.child, self.parents, labels

    @classmethod
    def of(cls, signature: Signature, parameters: dict[str, Any], checked: bool = False) -> Self:
        settings: Any = signature.spec
        return cls._of(signature=signature, checked=checked, **parameters, **dict(settings))

    @property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """A dict of the fields that are not static."""
        return self._fields(self._leaves)

    @property
    def KINDS(self) -> Mapping[str, Kind]:  # type: ignore[override]
        """To a sensitivity analysis each array is free, since a query may be any function of it."""
        return {name: "real" for name, field in self.parameters.items() if hasattr(field, "dtype")}

    @lazy
    def _validated(self) -> Self:
        labelled: Self = self._labelled
        return labelled.settled()

    def settled(self) -> Self:
        return self.of(self.signature, self._checked_fields(self.title()), True)

    def as_table(self) -> TableCPD | None:
        if self._is_structured:
            return None
        return self.to_table() if is_traced(self) else self._concrete_table

    @lazy
    def _concrete_table(self) -> TableCPD:
        return self.to_table().settled()

    def distributions(self) -> list[Array]:
        if self._is_structured:
            return jax.tree.leaves(self._links())
        return [namespace(logs := self._logs()).exp(logs)]

    def updated(self, statistics: Array, guide: Guide) -> Self:
        for axis, order in self.signature.places:
            statistics = statistics.take(np.argsort(order), axis)
        counts = statistics + guide.pseudo_counts * (self._logs() > -np.inf)
        return self.of(self.signature, self._own_update(counts), True)

    def _logs(self) -> Array:
        logs = self._run(_normalised_table)
        if not is_traced(logs) and np.isnan(logs).any():
            row = np.argwhere(np.isnan(logs))[0, :-1].tolist()
            raise ModelError(f"{self.title()}: row {row} of log_table holds NaN or inf, or is all -inf")
        return logs

    def _links(self) -> ChainOfTables:
        chain: ChainOfTables = self._run(_chain)
        if not is_traced(chain) and any(np.isnan(table).any() for table in jax.tree.leaves(chain)):
            raise ModelError(
                f"{self.title()}: a row of its chain is all 0, or holds a weight that is negative, NaN or inf"
            )
        return chain

    def _layout(self, axes: Domain) -> float:
        """How many entries its chain has."""
        return self._outline(_chain).entries if self._is_structured else np.inf

    def _network_entries(self) -> float:
        return float(self.signature.layout)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        self._links().lower(lowering, indices)

    def _rows(self, codes: Array) -> ProbabilityRows:
        if self._is_structured:
            return self._links().rows(codes)
        logs = self._logs()
        xp = namespace(logs, codes)
        rows = xp.asarray(logs)[tuple(codes)]
        return ProbabilityRows(xp.broadcast_to(rows, (codes.shape[1], logs.shape[-1])), True)

    def _free_parameters(self) -> int:
        return free_count(self)


def _chain(cpd: Any) -> ChainOfTables:
    return ChainOfTables.normalised(*cpd.chain())


def _log_table(cpd: Any) -> Array:
    return jnp.asarray(cpd.log_table())


def _normalised_table(cpd: Any) -> Array:
    logs = _log_table(cpd)
    return log_softmax(logs.astype(jnp.result_type(logs, float)))
