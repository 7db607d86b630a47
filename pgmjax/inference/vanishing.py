"""Derivatives of the weight of impossible evidence. That weight is zero, so its logarithm has none.

One more index is a gate on every table: shut, the table is all ones, and open, it is itself. The total of that
network is 1 plus the weight, and its logarithm has every derivative.
"""

from collections.abc import Sequence
from functools import partial
from math import log

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.contract import contract
from pgmjax.contraction.network import Indices, Network, volume
from pgmjax.contraction.recurrence import unless_any
from pgmjax.contraction.tables import Segments, Tables
from pgmjax.core.arrays import Array, constant, zeros_mapped_as
from pgmjax.inference.question import TOTAL, Question, numbered


def vanishing_weights(
    question: Question, scopes: Sequence[Indices], log_scale: Array, by_state: Sequence[Array] = ()
) -> list[Array]:
    """For each set of variables, the (rows, joint states) weights of a traced question, times exp(`log_scale`).

    That must be -inf in each row that is possible. So all results are zeros, and only their derivatives matter.
    Each set may have further logarithms to scale it `by_state`. One with any but 0 takes a pass of its own.
    """
    network, tables, _ = question.job
    shapes = [(question.rows, volume(scope, network.sizes)) for scope in scopes]
    if not (question.rows and (tables.is_traced & ~tables.is_log).any()):
        return [jnp.zeros(shape, question.dtype) for shape in shapes]
    sizes = [rows * states for rows, states in shapes]

    def weights(entries: Array, log_scale: Array, codes: Array, *by_state: Array) -> Array:
        """They are the gradient by the logarithms of further tables."""
        nothing, counts = jnp.zeros(sum(sizes), entries.dtype), log_scale > -np.inf
        total = partial(_total, network, tables.holding(entries), scopes, log_scale, codes)
        each = jax.grad(lambda probes: total(probes).sum())
        if not by_state:
            return unless_any(
                counts,
                nothing,
                lambda: each(nothing) if any(scopes) else jnp.tile(total(nothing), len(scopes)),
            )
        logs = jnp.concatenate([constant(own).ravel() for own in by_state]).astype(entries.dtype)

        def turn(found: Array, at: Array) -> tuple[Array, None]:
            """Turn -1 finds all the weights, unscaled."""
            own = at == np.arange(len(sizes)).repeat(sizes)
            probes = jnp.where(own, logs, 0)
            needed = counts & ((at < 0) | (probes != 0).any())
            return unless_any(needed, found, lambda: jnp.where(own | (at < 0), each(probes), found)), None

        return jax.lax.scan(turn, nothing, np.arange(-1, len(sizes)))[0]

    # Nothing is traced or compiled until a derivative is taken.
    lazily = jax.custom_jvp(lambda *arrays: zeros_mapped_as(jnp.zeros(sum(sizes), arrays[0].dtype), arrays))
    lazily.defjvp(partial(jax.jvp, weights))
    found = lazily(
        tables.entries, log_scale.astype(tables.entries.dtype), numbered(question.job_codes), *by_state
    )
    return list(map(jnp.reshape, jnp.split(found, np.cumsum(sizes)[:-1]), shapes))


def _total(
    network: Network, tables: Tables, scopes: Sequence[Indices], log_scale: Array, codes: Array, probes: Array
) -> Array:
    """Each row's scaled weight, with a further table of logarithms by row on each scope."""
    rows, row, gate = len(log_scale), len(network.sizes), len(network.sizes) + 1
    lengths = np.array([*tables.segments.lengths, *[rows * volume(each, network.sizes) for each in scopes]])
    is_log = np.append(tables.is_log, [True] * len(scopes))
    entries = jnp.concatenate([tables.entries, probes])
    owners = Segments(lengths).owners
    ones, order = 1 - is_log[owners].astype(entries.dtype), np.argsort(np.tile(owners, 2), kind="stable")
    own = [*network.scopes, *[(row, *each) for each in scopes]]
    summed = {index for scope in own for index in scope}.difference(network.fixed, [row])
    shut = jnp.full_like(log_scale, -sum(log(network.sizes[index]) for index in summed))
    gated = Network(
        (*network.sizes, rows, 2),
        (*[(gate, *scope) for scope in own], (gate, row)),
        (*network.tables, *range(len(tables.is_log), len(lengths) + 1)),
        (*network.fixed, row),
        network.hint,
    )
    entries = jnp.concatenate([jnp.concatenate([ones, entries])[order], shut, log_scale])
    is_log = np.append(is_log, True)
    tables = Tables(entries, Segments(2 * np.append(lengths, rows)), is_log, np.ones_like(is_log))
    log_total = contract(gated, tables, TOTAL, codes).log_total
    return jnp.expm1(log_total - constant(log_total))
