"""Derivatives by likelihoods of exactly zero, which their logarithms lose.

Totals are linear in each likelihood. So a first derivative is the same, to every digit, at a weight that is positive
but far too small to change the answer. A higher one would there be a difference of huge terms. It is found instead
from first derivatives, with each zero's state in turn taken as observed.
"""

from collections.abc import Callable
from functools import partial
from math import log
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.runner.sealed import bound, of_traced, sealing
from pgmjax.contraction.runner.tracing import in_float64
from pgmjax.contraction.semiring import nan_marker_of, with_nan_marker
from pgmjax.core.arrays import Array, constant, marked_where
from pgmjax.core.matrices import with_rank
from pgmjax.models.relational.logic.lifted.counts import EvidenceLogs

_Answer: TypeAlias = Callable[[Array, EvidenceLogs], Any]

# The weight in place of zero. Float64 has room for as small a factor again.
_TINY = 1e-150
# Logarithms that differ by less than this share are the same but for rounding.
_SAME = 1e-13

_BY_ORDER = sealing("by_order")
_BY_ORDER.def_impl(lambda *arrays, function, types, order: jax.jit(partial(function, order))(*arrays))
mlir.register_lowering(_BY_ORDER, mlir.lower_fun(_BY_ORDER.impl))


def by_order(function: Callable[..., Any], *arguments: Any) -> Any:
    """`in_float64` for a function whose first argument is the order of the derivative that is taken in the end."""
    wide, arrays = of_traced(lambda *own: lambda order: in_float64(partial(function, order), *own), arguments)
    trees = []

    def flat(order: int, *arrays: Array) -> list[Array]:
        leaves, tree = jax.tree.flatten(wide(*arrays)(order))
        trees.append(tree)
        return leaves

    found = bound(_BY_ORDER, flat, arrays)
    return jax.tree.unflatten(trees[0], found)


def in_both_forms(
    function: _Answer,
    total: _Answer | None,
    order: int,
    weights: Array,
    evidence: EvidenceLogs,
    zeros: EvidenceLogs,
) -> tuple[Any, Any]:
    """The logarithms that a function gives, and the probabilities that they stand for, with derivatives by `zeros`.

    Those are laid out as the evidence is, and are 1 but where a likelihood of 0 is all that rules a state out.
    The function gives totals and then any posteriors; or else it ends in one world's share of another `total`.
    What comes back is right only in its derivatives of this `order`.
    """
    found = _with_values(function(weights, evidence))
    if not order:
        return found
    leaves, tree = jax.tree.flatten(found)

    def growth() -> list[Array]:
        given = weights, evidence, zeros, found
        return jax.tree.leaves(
            _first(function, *given) if order == 1 else _higher(function, total, order, *given)
        )

    flags = jnp.stack([(each == 0).any() for each in zeros.values()])
    added = unless_any(flags, list(map(jnp.zeros_like, leaves)), growth)
    return jax.tree.unflatten(tree, map(jnp.add, leaves, added))  # type: ignore[no-any-return]


def _with_values(logs: Any) -> tuple[Any, Any]:
    """Totals are no probabilities, and must not overflow."""
    return logs, jax.tree.map(lambda each: jnp.exp(jnp.where(each > 1, 0, each)), logs)


def _lifted(evidence: EvidenceLogs, zeros: EvidenceLogs) -> EvidenceLogs:
    return {
        **evidence,
        **{at: jnp.where(z == 0, log(_TINY) + z / _TINY, evidence[at]) for at, z in zeros.items()},
    }


def _first(function: _Answer, weights: Array, evidence: EvidenceLogs, zeros: EvidenceLogs, found: Any) -> Any:
    """Only its first derivative is used, so it need not subtract what was `found`."""
    weights, evidence = jax.tree.map(constant, (weights, evidence))
    logs, values = _with_values(function(weights, _lifted(evidence, zeros)))
    moved = jax.tree.map(lambda a, b: ~jnp.isclose(a, b, _SAME, _SAME), logs, found[0])
    marker, total_moved = nan_marker_of(zeros.values()), jax.tree.leaves(moved)[0].any()
    # A logarithm that the tiny weight changes has a derivative of over 1e137, if any.
    return (
        jax.tree.map(lambda each, flags: with_nan_marker(each, marker, flags), logs, moved),
        jax.tree.map(lambda each: with_nan_marker(each, marker, total_moved), values),
    )


def _higher(
    function: _Answer,
    total: _Answer | None,
    order: int,
    weights: Array,
    evidence: EvidenceLogs,
    zeros: EvidenceLogs,
    found: Any,
) -> Any:
    """The growth of the totals and of each state's weight, which are linear in each zero, and from those the rest."""
    logs, values = map(jax.tree.leaves, found)
    whole, *exact = logs if total is None else [total(weights, evidence)]

    def weighed(evidence: EvidenceLogs) -> Any:
        """The total over the exact one; and each state's weight over that, and over its own."""
        own, *states = jax.tree.leaves((total or function)(weights, evidence))
        states = [each + _by_world(own - whole, each) for each in states]
        relative = [each - jnp.where(old == -np.inf, np.inf, old) for each, old in zip(states, exact)]
        return jax.tree.map(jnp.exp, (own - whole, states, relative))

    (ratio, _, _), (grown, added, relative) = _series(weighed, evidence, zeros, order)
    grown = marked_where(abs(jnp.log(ratio)) > _SAME * (1 + abs(whole)), grown)
    if total is not None:
        return [*map(jnp.zeros_like, logs[:-1]), -jnp.log1p(grown), *map(jnp.zeros_like, values)]
    by_state = [_by_world(grown, each) for each in exact]
    return [
        jnp.log1p(grown),
        [
            jnp.where(a == -np.inf, 0, jnp.log1p(b) - jnp.log1p(c))
            for a, b, c in zip(exact, relative, by_state)
        ],
        jnp.zeros_like(grown),
        [(new - old * c) / (1 + c) for old, new, c in zip(values[1:], added, by_state)],
    ]


def _series(
    function: Callable[[EvidenceLogs], Any], evidence: EvidenceLogs, zeros: EvidenceLogs, order: int
) -> tuple[Any, Any]:
    """The value of a function that is linear in each likelihood, and its terms in products of up to `order` zeros."""
    held = jax.tree.map(constant, zeros)
    moves = jax.tree.map(jnp.subtract, zeros, held)
    value, terms = jax.jvp(lambda own: function(_lifted(evidence, own)), (held,), (moves,))
    if order == 1:
        return value, terms
    numbers, count = {}, 0
    for at, each in zeros.items():
        numbers[at] = count + np.arange(each[0].size).reshape(1, *each.shape[1:])
        count += each[0].size

    def add(terms: Any, first: Array) -> tuple[Any, None]:
        """The products that have this zero, and otherwise only later ones."""
        chosen = {at: (numbers[at] == first) & (each == 0) for at, each in zeros.items()}
        zero = sum(jnp.where(chosen[at], each, 0).sum((1, 2, 3)) for at, each in zeros.items())
        seen = {
            at: jnp.select([own, own[..., ::-1]], [0.0, -np.inf], evidence[at]) for at, own in chosen.items()
        }
        later = {at: jnp.where(numbers[at] > first, each, 1) for at, each in zeros.items()}

        def longer() -> Any:
            rest = _series(function, {**evidence, **seen}, later, order - 1)[1]
            return jax.tree.map(lambda old, new: old + _by_world(zero, new) * new, terms, rest)

        return unless_any(jnp.stack([own.any() for own in chosen.values()]), terms, longer), None

    return value, jax.lax.scan(jax.checkpoint(add), terms, np.arange(count, dtype=np.int32))[0]


def _by_world(numbers: Array, like: Array) -> Array:
    return with_rank(numbers, like.ndim).T
