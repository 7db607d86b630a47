"""`compress`: its answer with labels, and its expected counts for `fit`."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np

from pgmjax.approximate.compression.kernel import Compressing, Estimates, Reduced, flat_parts
from pgmjax.approximate.compression.traced import CompressionJob, compressed
from pgmjax.approximate.factor_graph import FactorGraph, exp, factor_graph, posed
from pgmjax.approximate.masks import with_exact_field
from pgmjax.approximate.propagation import block_counts
from pgmjax.contraction.exact import depth_limit
from pgmjax.contraction.runner.run import run
from pgmjax.core.aliases import Given, Likelihood
from pgmjax.core.arrays import Array, constant, finite, namespace, nan_unless, nan_where
from pgmjax.core.boundary import guarded, shown
from pgmjax.core.caching import PLANS
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import Error, TooLarge, is_whole
from pgmjax.core.meshes import for_any_mesh
from pgmjax.core.options import current_options, options
from pgmjax.graph.elimination import adjacency_of, eliminate
from pgmjax.inference.evidence import Evidence
from pgmjax.inference.impossible import per_row, report_impossible, without_row_warnings
from pgmjax.inference.product import Product, Structure
from pgmjax.inference.results import Marginals
from pgmjax.learning.objectives import Approximation, Counter, counts_of
from pgmjax.learning.settings import Settings
from pgmjax.models.model import Model

if TYPE_CHECKING:
    import pandas as pd

_BOND = 32


@shown
class Compressed(NamedTuple):
    """What `compress` gives. For many cases, each field has a leading axis of rows.

    Attributes:
        marginals: Every variable's approximate posterior.
        log_partition: The approximation of `model.log_partition(given)`.
        error: An estimate of how far that is off, which is no bound. The marginals are good to about its square root.
            It is 0 if the exact contraction was no more work, and inf if the truncations left nothing, or if no
            possible state could be found.
    """

    marginals: Marginals
    log_partition: Array
    error: Array

    def to_pandas(self) -> "pd.Series | pd.DataFrame":
        """The marginals as a table.

        Returns:
            A Series by (variable, state). For many cases, a DataFrame with a row for each.
        """
        return self.marginals.to_pandas()


@documented
@guarded
@for_any_mesh
def compress(
    model: Model,
    given: Given | None = None,
    *,
    likelihood: Likelihood | None = None,
    log_likelihood: Likelihood | None = None,
    bond: int = _BOND,
) -> Compressed:
    """Approximate marginals and ln Z, by sweeping a truncated matrix-product state across the model.

    It suits lattices and sparse networks, works under `jit` and `vmap`, and has derivatives of any order. Start with
    a small `bond`, and double it until the `error` is small enough.

    Args:
        model: Any discrete network.
        bond: The most singular values that a truncation keeps. Time grows as its cube, and memory as its square.

    Returns:
        `Compressed`, with the `marginals`, the `log_partition`, and an estimate of the `error` in the latter.

    Example:
        >>> found = pj.approximate.compress(pj.IsingGrid(np.zeros((40, 40)), 0.44), bond=8)
        >>> round(found.log_partition, 4), found.error < 1e-4
        (1472.0823, True)
    """
    _check(bond)
    product, evidence = posed("compress", model, given, likelihood, log_likelihood)
    if not evidence.rows or _is_narrow(product.structure, evidence, bond):
        with suppress(TooLarge):
            return _exactly(model, given, likelihood=likelihood, log_likelihood=log_likelihood)
    graph, domain = with_exact_field(factor_graph(product, evidence), evidence), product.domain
    reduced, xp = Reduced(graph, evidence.hard), namespace(graph.field)
    if xp is np:
        totals, errors, flat, _ = _concrete(graph, reduced, bond, np.ones(evidence.rows))
    else:
        totals, errors, flat = _traced(graph, reduced, bond)
    totals = totals + graph.constant
    possible = totals > -np.inf
    if xp is np and not possible.all():
        report_impossible(possible, evidence, domain, raises=True)
    size = sum(domain.sizes)
    flat = nan_unless(possible[None], flat[:size]).T.reshape(*evidence.shape, size)
    marginals = Marginals.of_flat(domain, flat, evidence.index)
    errors = nan_where(xp.isnan(totals), errors)
    return Compressed(marginals, per_row(totals, evidence), per_row(errors, evidence))


def _check(bond: Any) -> None:
    if not is_whole(bond, 1) or int(bond) >= 2**31:
        raise Error(f"bond must be a positive whole number, not {bond!r}")


def _is_narrow(structure: Structure, evidence: Evidence, bond: int) -> bool:
    """Whether eliminating each variable exactly is no more work than truncating at it."""

    def is_narrow() -> bool:
        sizes, seen = structure.domain.sizes, set(evidence.hard)
        scopes = [[v for v in scope if v not in seen] for scope in structure.factor_scopes]
        work = sum(sizes) * int(bond) ** 3
        return eliminate(adjacency_of(scopes, len(sizes)), sizes, "min-size", limit=work).finished

    return PLANS.get((_is_narrow, structure, evidence.hard, bond), is_narrow)


def _exactly(model: Model, given: Any, **soft: Any) -> Compressed:
    with options(dtype="float64"):
        marginals = model.marginals(given, **soft)
        with without_row_warnings():
            total = model.log_partition(given, **soft)
    if isinstance(total, float):
        return Compressed(marginals, total, 0.0)
    xp = namespace(total)
    return Compressed(marginals, total, xp.where(xp.isnan(total), constant(total), 0))


def _concrete(
    graph: FactorGraph, reduced: Reduced, bond: int, weights: Array, check: bool = True
) -> Estimates:
    kernel = Compressing(reduced, int(bond), summed=True, check=check)
    return run(kernel, (flat_parts(graph), [], weights), len(weights))  # type: ignore[no-any-return]


def _traced(graph: FactorGraph, reduced: Reduced, bond: int) -> tuple[Array, Array, Array]:
    """Each row's ln Z but for the graph's constant, its error, and the marginals."""
    field = graph.field
    parts = [jnp.broadcast_to(part, (len(part), field.shape[1])) for part in flat_parts(graph)]
    job = CompressionJob(reduced, int(bond), current_options()._replace(devices=None, optimizer=None))
    totals, errors, gradient = compressed(job, jnp.concatenate(parts, dtype=field.dtype))
    # Beside a mask that had to be crossed, the field has only the digits of the trace.
    deep = totals < -depth_limit(field.dtype, len(reduced.graph.scopes))
    errors = errors - jnp.where(deep, constant(finite(totals)), 0) * np.finfo(field.dtype).eps
    # At a zero the gradient is by the value, and not by its logarithm.
    return totals, errors, gradient[: len(field)] * exp(jnp.where(field == -np.inf, field, 0))


@final
@dataclass(frozen=True)
class Compression(Approximation, name="compress"):
    """A `method=` for `fit` that finds Z and the expected counts as `compress` does.

    `method="compress"` is the same with the default bond.

    Args:
        bond: The most singular values that a truncation keeps.
    """

    bond: int = _BOND

    def __post_init__(self) -> None:
        _check(self.bond)

    def _begin(self, settings: Settings) -> tuple[Counter, Settings]:
        return self._counts, settings

    def _counts(self, product: Product, evidence: Evidence, weights: Array) -> tuple[Array, list[Array]]:
        if _is_narrow(structure := product.structure, evidence, self.bond):
            with suppress(TooLarge):
                return counts_of(product, evidence, weights)
        graph, total = factor_graph(product, evidence), weights.sum()
        reduced, shares = Reduced(graph, evidence.hard), weights / (total or 1)
        found = _concrete(graph, reduced, self.bond, shares, check=False)
        marginals, tables = reduced.split(np.concatenate([found.by_field @ shares[:, None], found.by_tables]))
        counts = block_counts(structure, graph, tables, marginals, total)
        return found.log_totals + graph.constant, counts
