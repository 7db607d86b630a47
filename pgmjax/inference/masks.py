"""Shares of a product's total where every way crosses a mask, so that both totals have lost the digits that differ."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from pgmjax.contraction.exact import depth_limit, doubted, is_deep, mended
from pgmjax.core.arrays import Array, is_traced, namespace, nan_where
from pgmjax.core.matrices import with_rank
from pgmjax.factors.tables.block import Block
from pgmjax.inference.evidence import Evidence, Weights
from pgmjax.inference.product import Product

# From a product, evidence and something static: whether it `crosses_masks`, ln of some shares, and any other arrays.
# It also takes any other products that it was found from.
Shares: TypeAlias = Callable[..., tuple[Array, ...]]


def crosses_masks(log_total: Array, product: Product, evidence: Evidence, dtype: Any) -> Array:
    """Which totals of a levelled product are too low for that dtype to subtract."""
    in_logs = [form.is_log or form.compact for form in product.structure.forms]
    if not any(in_logs + [weights.is_log for weights in evidence.soft.values()]):
        return np.False_
    return is_deep(log_total, depth_limit(dtype, len(product.structure.scopes) + len(evidence.soft)), ())


def exact_shares(
    found: tuple[Array, ...],
    function: Shares,
    product: Product,
    evidence: Evidence,
    static: Any = None,
    *others: Product,
) -> tuple[Array, ...]:
    """The shares and other arrays that a function has found, or if it must be, those that it finds with exact sums."""
    if not is_traced(found[0]) and not found[0].any():
        return found[1:]
    products, soft = (product, *others), evidence.soft
    tables = [[block.parameters for block in each.validated().blocks] for each in products]
    arrays = tables, evidence.codes, [each.entries for each in soft.values()]
    forms = tuple([(variable, each.is_log) for variable, each in soft.items()])
    layout = evidence.hard, evidence.gappy, forms, evidence.shape, evidence.decoupled
    how = function, tuple([each.structure for each in products]), layout, static
    total, shares, *rest = mended(_marked(found), _again, *arrays, evidence.invalid, static=how)
    return nan_where(namespace(total).isnan(total), shares), *rest


def _marked(found: tuple[Array, ...]) -> tuple[Array, ...]:
    flags, shares, *rest = found
    xp = namespace(*jax.tree.leaves(found))
    return (
        doubted(xp.zeros(shares.shape, shares.dtype), with_rank(xp.asarray(flags), shares.ndim)),
        shares,
        *rest,
    )


def _again(tables: list[Array], codes: Array, soft: list[Array], invalid: Array | None, how: Any) -> Any:
    function, structures, (hard, gappy, forms, shape, decoupled), static = how
    product, *others = (
        Product(structure, [Block(form, table, True) for form, table in zip(structure.forms, own)], True)
        for structure, own in zip(structures, tables)
    )
    weights = {variable: Weights(entries, is_log) for (variable, is_log), entries in zip(forms, soft)}
    return _marked(
        function(
            product, Evidence(hard, gappy, codes, weights, shape, None, invalid, decoupled), static, *others
        )
    )
