"""An approximation again with exact sums, where it has had to cross a mask such as -1e9, which rounds away all else."""

from functools import reduce
from typing import Any

import jax
import numpy as np

from pgmjax.approximate.factor_graph import FactorGraph, summed
from pgmjax.contraction.exact import EXPANSIONS, depth_limit, doubted, is_deep, mended
from pgmjax.core.arrays import Array, constant, finite, is_traced, namespace
from pgmjax.inference.evidence import Evidence

EXPANSIONS["keeping_rules"] = lambda *arrays, function, types, order: function(order, *arrays)


def past_masks(method: Any, graph: FactorGraph, *arrays: Any, how: Any, limit: float = np.inf) -> Any:
    """`method(graph, *arrays, how)` gives *depths*, the (any, rows) logarithms that it added to, and its results.

    If a depth is below `-limit`, or too low for its dtype, they are found again with exact sums. They come after a
    0 for each row, or a NaN where a program that cannot call the host has lost its digits.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        depths, found = method(graph, *arrays, how)
    if graph.terms is None:
        return np.zeros((), depths.dtype), found
    leaves, tree = jax.tree.flatten(graph.terms)
    # Scopes and places are a key of the compiled code, so they go as bytes.
    leaves = [np.array(a) if isinstance(a, int) else a for a in leaves]
    outline = [None if a.dtype.kind == "f" else (a.shape, a.dtype, a.tobytes()) for a in leaves]
    logs = [each for each, key in zip(leaves, outline) if not key]
    static = method, how, tree, tuple(outline)
    return mended((_marks(graph, depths, logs, limit), found), _again, logs, arrays, static=static)


def with_exact_field(graph: FactorGraph, evidence: Evidence) -> FactorGraph:
    """The graph, without the rounding of masks that cancel on one variable."""
    single = [group.scopes for group in (graph.terms[0] if graph.terms else ()) if len(group.shape) == 1]
    variables = np.concatenate([list(evidence.soft), *single], None)
    if is_traced(graph.field) and len(np.unique(variables)) == len(variables):
        return graph
    lost, (field, rest) = past_masks(_field, graph, how=None)
    return graph._replace(field=field, constant=rest + lost)


def _field(graph: FactorGraph, _: None) -> Any:
    return graph.depths, (graph.field, graph.constant)


def _marks(graph: FactorGraph, depths: Array, logs: list[Array], limit: float) -> Array:
    xp, limit = namespace(depths, graph.depths), min(limit, depth_limit(depths.dtype))
    every = xp.concatenate([depths, graph.depths, xp.where(graph.constant == -np.inf, -np.inf, 0)[None]])
    # Around loops of zeros, messages grow that deep without any mask. The last two terms hold no table.
    reach = reduce(xp.maximum, [abs(finite(constant(each))).max(initial=0) for each in logs[:-2]], 0.0)
    deep = is_deep(constant(every), limit, [-xp.asarray(reach)], (0,)) & (reach > limit)
    return doubted(xp.zeros(deep.shape, depths.dtype), deep)


def _again(logs: list[Array], arrays: Any, static: Any) -> Any:
    (method, how, tree, outline), own = static, iter(logs)
    graph = summed(*tree.unflatten([np.ndarray(*a)[()] if a else next(own) for a in outline]))
    depths, found = method(graph, *arrays, how)
    return _marks(graph, depths, logs, np.inf), found
