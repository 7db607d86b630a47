"""The most probable states of a product of tables, and random ones."""

from functools import partial
from graphlib import TopologicalSorter
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from pgmjax.contraction.kernels.decoding import pick, running_sums
from pgmjax.contraction.network import Indices, Result, Task, map_states, strides
from pgmjax.contraction.runner.hosts import host_count
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.run import Axes, Cost, call
from pgmjax.core.arrays import Array, check_draws, constant, finite, is_traced, joint_states, uniform
from pgmjax.core.options import current_options, using
from pgmjax.factors.compact.base import tabulate
from pgmjax.inference.engine import StateArrays
from pgmjax.inference.evidence import Evidence, part_of
from pgmjax.inference.masks import crosses_masks, exact_shares
from pgmjax.inference.product import Product
from pgmjax.inference.question import TOTAL, Question, by_parts, decoupled, split

# Fewer random numbers than this are turned into draws before any other place could be weighed.
_MANY_DRAWN = 2**18


def most_probable(
    product: Product, evidence: Evidence, variables: Indices, k: int | None = None
) -> StateArrays:
    """The best joint state of some variables once the others are summed out, or the k best.

    Z may cost far more than they do, so in a concrete call it is left `pending`.
    """
    masked, arrays = _most_probable(product, evidence, variables, k)
    if not (is_traced(masked) or masked.any()):
        return arrays
    log_prob, codes = exact_shares(
        (masked, arrays.log_prob, arrays.codes), _again, product, evidence, (variables, k)
    )
    return StateArrays(arrays.log_total, arrays.codes if product.tracers else codes, None, log_prob)


def _again(product: Product, evidence: Evidence, how: tuple[Indices, int | None]) -> tuple[Array, ...]:
    masked, arrays = _most_probable(product, evidence, *how)
    return masked, arrays.log_prob, arrays.codes


def _most_probable(
    given: Product, evidence: Evidence, variables: Indices, k: int | None
) -> tuple[Array, StateArrays]:
    """Which rows cross masks, and the states. Those are right anyway for traced tables, which are searched as given."""
    product = given.levelled()
    question = Question(given if given.tracers else product, evidence, variables)
    unknown, xp = question.shape.unknown, question.xp
    best, found = _best(question, k)
    log_total, states = xp.asarray(best), found if k is None else found.states
    columns = question.known(variables) | dict(zip(unknown, states))
    codes = _stacked(question, variables, columns, states.shape[1:-1])
    if question.traced:
        # The choice has no derivative. The probability of what was chosen has, and is found again to get it.
        weights = partial(_log_weights, Question(product, evidence, variables, True))
        whole = _log_whole(product, evidence, True)
        log_prob = weights(states) - whole if k is None else found.rescored(weights) - whole[None]
        masked = crosses_masks(whole, product, evidence, whole.dtype)
        return masked, StateArrays(log_total, codes, None, xp.asarray(log_prob))
    # The caller may write to its own arrays before it reads the probability.
    soft = {variable: each.holding(each.entries.copy()) for variable, each in evidence.soft.items()}
    kept, settings = evidence._replace(codes=evidence.codes.copy(), soft=soft), current_options()

    def log_prob_of_best() -> Array:
        with using(settings.under(current_options())):
            return np.minimum(best - _log_whole(product, kept, False), 0).astype(best.dtype)

    log_ratios = np.zeros_like(best) if k is None else found.log_ratios
    arrays = StateArrays(log_total, codes, None, log_ratios, pending=log_prob_of_best)
    # Processes that share a sum must all take part in it.
    arrays = arrays if host_count(settings) == 1 else arrays.normalised()
    return crosses_masks(log_total, product, evidence, log_total.dtype), arrays


def _log_whole(product: Product, evidence: Evidence, traced: bool) -> Array:
    """ln of each row's total, or 0 where it is impossible."""
    return finite(Question(product, evidence, (), traced).ask(TOTAL).log_total)


def _best(question: Question, k: int | None) -> Result:
    """The greatest weight, and the unknown variables' states. A part need not search for what it observes."""
    unknown = question.shape.unknown

    def of_part(_: int, rows: Array) -> Result:
        part = question.part(rows, ())

        def with_known(states: Array) -> Array:
            columns = part.known(unknown) | dict(zip(part.shape.unknown, states))
            return _stacked(part, unknown, columns, states.shape[1:-1])

        best, found = part.ask(Task("max", part.shape.unknown, k))
        return Result(best, map_states(with_known, found))

    parts = split(question, task := Task("max", unknown, k))
    return by_parts(parts, of_part) if parts else question.ask(task)


def _log_weights(question: Question, states: Array) -> Array:
    """ln of the weight of the unknown variables' (variables, rows) or (variables, k, rows) states."""
    product, evidence, xp, shape = question.product, question.evidence, question.xp, states.shape[1:]
    apart = tuple(decoupled(product, evidence, question.shape.compact).items())
    evidence = evidence if len(shape) == 1 else evidence.repeated(shape[0])
    lines = xp.moveaxis(states, -1, 1).reshape(len(states), prod(shape))
    codes, hard = xp.concatenate([lines, evidence.codes]), question.shape.unknown + evidence.hard
    chosen = evidence._replace(hard=hard, codes=codes, decoupled=apart)
    return Question(product, chosen, ()).ask(TOTAL).log_total.reshape(shape[::-1]).T


def sample(product: Product, evidence: Evidence, draws: int, seed: Any) -> StateArrays:
    """Exact draws: what bears on the evidence from its contraction, then the barren rest from parents to children."""
    variables, question = tuple(range(len(product.domain))), _bearing_on(product, evidence, is_traced(seed))

    def of_part(number: int, rows: Array) -> Result:
        part = _bearing_on(product, part_of(evidence, rows), question.traced)
        log_total, found = _draw(part, draws, seed, number + 1)
        return Result(log_total, _stacked(part, variables, found, (int(draws),)))

    if parts := split(question, Task("sample", question.shape.unknown)):
        log_total, codes = by_parts(parts, of_part)
    else:
        log_total, columns = _draw(question, draws, seed, 0)
        codes = _stacked(question, variables, columns, (int(draws),))
    return StateArrays(question.xp.asarray(log_total), codes)


def _bearing_on(product: Product, evidence: Evidence, traced: bool) -> Question:
    """The question of all the variables that are not barren."""
    structure, observed = product.structure, evidence.variables
    relevant = set(observed).union(*[structure.scopes[tensor] for tensor in structure.needed(observed)])
    return Question(product, evidence, tuple(sorted(relevant)), traced)


def _draw(question: Question, draws: int, seed: Any, stream: int) -> tuple[Array, dict[int, Array]]:
    """The logarithm of the evidence's weight, and each variable's draws."""
    structure, unknown = question.product.structure, question.shape.unknown
    # Auxiliary indices are drawn too, and forgotten.
    count = len(question.job.network.sizes if question.shape.compact else structure.domain)
    noise = noise_for(seed, count, draws, question.rows, question.dtype, stream)
    log_total, states = question.ask(Task("sample", unknown), noise)
    columns = question.known(question.variables) | dict(zip(unknown, states))
    barren = {v: structure.scopes[tensor][:-1] for v, tensor in structure.owners.items() if v not in columns}
    order = [variable for variable in TopologicalSorter(barren).static_order() if variable in barren]
    for compact, run in groupby(order, lambda variable: structure.owners[variable] in structure.compact):
        if not compact:
            columns |= _from_tables(question, list(run), columns, noise)
            continue
        for variable in run:
            sums, chosen = _compact_sums(question, variable, columns, noise.shape[1:])
            columns[variable] = pick(sums, noise[variable], chosen)
    return log_total, columns


def _from_tables(question: Question, children: list[int], columns: dict[int, Array], noise: Array) -> Any:
    """The draws of some barren variables whose parents are drawn already, or come before them."""
    structure, sums, luck = question.product.structure, [], [noise[child] for child in children]
    families = []
    for child in children:
        sums.append(_table_sums(question, child))
        parents = structure.scopes[structure.owners[child]][:-1]
        families.append((child, tuple(strides(parents, structure.domain.sizes).items())))
    known = {v: question.xp.atleast_2d(columns[v]) for _, steps in families for v, _ in steps if v in columns}
    if question.traced or noise.size < _MANY_DRAWN:
        return _ancestral(sums, luck, known, families)
    count, axis = len(children), -2 if noise.shape[1] > noise.shape[2] else -1
    held = 4 * noise[0].size // noise.shape[axis]
    cost = Cost(6 * count, 5 * count * noise[0].size, 0.25 + 0.05 * count, held, gains_on_cpu=False)
    axes = Axes(noise.shape[axis], (None, axis, axis), axis)
    return call(_ancestral, (sums, luck, known), (tuple(families),), cost, axes)


def _ancestral(
    sums: list[Array], noise: list[Array], known: dict[int, Array], families: Any
) -> dict[int, Array]:
    """Ancestral sampling. Each family is a child, and its parents with their strides in its columns of `sums`."""
    drawn: dict[int, Array] = {}
    for own, luck, (child, parents) in zip(sums, noise, families):
        parts = [(drawn[parent] if parent in drawn else known[parent]) * step for parent, step in parents]
        drawn[child] = pick(own, luck, sum(parts, np.zeros((1, 1), np.int32)))
    return drawn


def _table_sums(question: Question, child: int) -> Array:
    """The running sums of a CPD's distributions, in columns."""
    structure, tables, xp = question.product.structure, question.tables, question.xp
    table = structure.tables[structure.owners[child]]
    entries = constant(xp.asarray(tables.entries[tables.bounds[table] : tables.bounds[table + 1]]))
    weights = xp.exp(entries) if tables.is_log[table] else entries
    return running_sums(weights.reshape(-1, structure.domain.sizes[child]).T)


def _compact_sums(
    question: Question, child: int, columns: dict[int, Array], shape: Indices
) -> tuple[Array, Array]:
    """The same from a compact CPD, evaluated at the draws of its parents alone; and the column that each picks."""
    structure = question.product.structure
    cpd = question.product.compact[structure.owners[child]]
    parents = structure.scopes[structure.owners[child]][:-1]
    codes = _stacked(question, parents, columns, shape[:1]).reshape(len(parents), prod(shape))
    sizes, chosen = cpd.ready.sizes, np.arange(prod(shape))
    if prod(sizes[:-1]) < len(chosen):
        # The draws repeat one another, so the whole table is less work.
        steps = strides(tuple(range(len(parents))), sizes)
        chosen = sum([codes[axis] * step for axis, step in steps.items()], 0 * chosen)
        codes = joint_states(sizes[:-1], np.int32)
    rows, is_log = tabulate(cpd.ready, range(len(parents)), codes)
    rows = constant(question.xp.asarray(rows))
    return running_sums((question.xp.exp(rows) if is_log else rows).T), chosen.reshape(shape)


def noise_for(seed: Any, variables: int, draws: int, rows: int, dtype: Any, stream: int = 0) -> Array:
    """Uniform on (0, 1], all drawn first, so that neither tiles nor the executor change what a seed gives."""
    shape = (variables, check_draws(draws), rows)
    check_result_fits(2 * prod(shape))
    return uniform(seed, shape, dtype, stream)


def _stacked(
    question: Question, variables: Indices, columns: dict[int, Array], draws: tuple[int, ...]
) -> Array:
    """Columns that are (rows,) or (draws, rows) as (variables, *draws, rows)."""
    xp, shape = question.xp, (*draws, question.rows)
    lines = [
        c if (c := columns[variable]).shape == shape else xp.broadcast_to(c, shape) for variable in variables
    ]
    return xp.stack(lines, dtype=np.int32) if variables else xp.zeros((0, *shape), np.int32)
