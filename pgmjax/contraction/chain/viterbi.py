"""Whole paths through a chain: Viterbi's best, the k best, or random ones, read backwards from the filtered beliefs."""

from functools import partial
from typing import Any

import jax
import numpy as np

from pgmjax.contraction.chain.chunks import Chunks
from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables, ForwardBackward, Way
from pgmjax.contraction.chain.slice import Known, Slice, Terms
from pgmjax.contraction.exact import doubted
from pgmjax.contraction.kernels.decoding import Beam, draw, only_best, picked
from pgmjax.contraction.network import ROWS, Indices, positions, strides
from pgmjax.contraction.planning.program import ONE
from pgmjax.contraction.recurrence import followed, loop
from pgmjax.contraction.semiring import Values
from pgmjax.core.arrays import Array, constant, namespace
from pgmjax.core.options import with_progress

# Each index's states, as (steps, draws, sequences), in the first slice and in the slice after each step.
States = tuple[dict[int, Array], dict[int, Array]]


def choices(shape: ChainShape) -> int:
    """How many random numbers one step of one draw takes."""
    return 1 + max(len(_removals(shape.first)), len(_removals(shape.step)))


def decoded(chain: ChainTables, noise: Array | None, how: tuple[ChainShape, Way]) -> tuple[Array, States]:
    """ln of each sequence's greatest product and its states or, with noise, ln of its total and draws.

    `noise` is (steps + 1, choices, draws, sequences), and uniform on (0, 1].
    """
    shape, way = how
    chain, offset = jax.tree.map(constant, chain._replace(nan_marker=None)).centred(shape)
    passes, when = ForwardBackward(shape, chain, way), chain.times
    xp, rows, step = passes.xp, when.seen.shape[1], shape.step
    opening = passes.opening(rows)
    chunks, draws = Chunks(passes, when, way.chunk), 1 if noise is None else noise.shape[2]
    ahead = chunks.forward(shape.first.outgoing(opening), filtered=True)

    def back(following: Array, now: Any) -> Any:
        belief, linked, picks, uniforms = now
        states = _completed(step, passes.at(picks, belief, outgoing=False), following, uniforms)
        own = xp.broadcast_to(_chosen(belief.T[:, None], uniforms, -1), following.shape)
        return xp.where(linked[None], _joint(states, step.before, step.sizes), own), states

    uniforms, last = None if noise is None else noise[1:], np.zeros((draws, rows), np.int32)
    if way.chunk:
        joint, later = _back_in_chunks(back, chunks, ahead.filtered, uniforms, last)
    elif xp is np and noise is None and _is_one_matrix(step, when.picks):
        path = _back_by_matrix(passes.tables[0], ahead.filtered, when.linked)[:, None]
        joint, later = path[0], {step.before[0]: path[:-1], step.after[0]: path[1:]}
    else:
        joint, later = loop(back, last, (ahead.filtered, when.linked, when.picks, uniforms), reverse=True)
    first = _completed(shape.first, opening, joint, None if noise is None else noise[0])
    log_total = offset + ahead.scales[0] + xp.where(when.linked[:-1], ahead.scales[1:], 0).sum(0)
    log_total = doubted(log_total, chain.crosses_masks(shape, ahead.scales))
    return log_total, ({index: states[None] for index, states in first.items()}, later)


def _is_one_matrix(step: Slice, picks: tuple[Array | None, ...]) -> bool:
    return step.scopes == (step.before + step.after,) and len(step.before) == 1 and picks[0] is None


def _back_by_matrix(logs: Array, filtered: Array, linked: Array) -> Array:
    """The best (steps + 1, rows) states of a plain HMM. It spares NumPy the many small operations of a slice."""
    steps, rows, size = filtered.shape
    # The scores of arriving in each state, and then a row of zeros for a sequence's last step.
    arriving = np.pad(logs.reshape(size, size).T, [(0, 1), (0, 0)])
    path = np.zeros((steps + 1, rows), np.int32)
    for t in with_progress(reversed(range(steps)), steps, "step"):
        path[t] = (filtered[t] + arriving.take(np.where(linked[t], path[t + 1], size), 0)).argmax(1)
    return path


def _back_in_chunks(back: Any, chunks: Chunks, filtered: Array, uniforms: Array | None, last: Array) -> Any:
    """Each chunk is first read back from every state that might follow it, which tells the one that does."""
    xp, size, (draws, rows) = chunks.passes.xp, filtered.shape[-1], last.shape
    inputs = chunks.folded(filtered), chunks.when.linked, chunks.when.picks
    if uniforms is not None:
        uniforms = xp.moveaxis(chunks.folded(xp.moveaxis(uniforms, -1, 1), 1), 1, -1)
    every = xp.arange(size, dtype=np.int32).repeat(draws)[:, None].repeat(chunks.when.seen.shape[1], 1)
    repeated = None if uniforms is None else xp.tile(uniforms, (1, 1, size, 1))
    maps = loop(lambda *both: (back(*both)[0], None), every, (*inputs, repeated), reverse=True)[0]
    seams = followed(last, xp.moveaxis(maps.reshape(size, draws, -1, rows), 2, 0)[::-1])[::-1]
    later = loop(back, seams[1:].swapaxes(0, 1).reshape(draws, -1), (*inputs, uniforms), reverse=True)[1]
    return seams[0], jax.tree.map(lambda states: chunks.unfolded(states.mT).mT, later)


def ranked(chain: ChainTables, how: tuple[ChainShape, int, Way]) -> tuple[Array, States]:
    """For the (k, sequences) best paths: 0 if one exists and else -inf, and their states in the place of draws.

    The former is `doubted` as a total is.
    This is list Viterbi, as a `Beam` on the way back. A path that does not exist repeats the best.
    """
    shape, k, way = how
    chain, _ = jax.tree.map(constant, chain._replace(nan_marker=None)).centred(shape)
    passes, when = ForwardBackward(shape, chain, way), chain.times
    xp, rows, step = passes.xp, when.seen.shape[1], shape.step
    opening, same = passes.opening(rows), np.arange(k, dtype=np.int32)[:, None].repeat(rows, 1)
    forward = Chunks(passes, when, way.chunk).forward(shape.first.outgoing(opening), filtered=True)
    filtered: Array = forward.filtered
    # Each sequence's beam starts at its own last step, and waits there until the scan comes to it.
    ends = Beam(only_best(k, rows, passes.dtype), {})
    ends.extend(filtered[when.linked.sum(0), np.arange(rows)].T[:, None], (0,), (shape.states,))

    def back(later: tuple[Array, Array], now: Any) -> Any:
        belief, linked, picks = now
        beam, states = _extended(step, passes.at(picks, belief, outgoing=False), *later)
        earlier = same * 0 + _joint(states, step.before, step.sizes), beam.log_ratios
        moved = partial(xp.where, linked[None])
        return tuple(map(moved, earlier, later)), (moved(beam.ancestors(0), same), states)

    def ahead(members: Array, now: Any) -> Any:
        return picked(now[0], members), jax.tree.map(lambda own: picked(own, members), now[1])

    start, turns = loop(back, (ends[0], ends.log_ratios), (filtered, when.linked, when.picks), reverse=True)
    beam, first = _extended(shape.first, opening, *start)
    exists = beam.log_ratios != -np.inf
    members = xp.where(exists, same, 0)
    later = loop(ahead, picked(beam.ancestors(0), members), turns)[1]
    logs = xp.where(exists, 0, beam.log_ratios)
    logs = doubted(logs, chain.crosses_masks(shape, forward.scales)[None])
    return logs, ({index: picked(states, members)[None] for index, states in first.items()}, later)


def log_product(shape: ChainShape, chain: ChainTables, states: States) -> Array:
    """ln of the product along each of some (draws, sequences) paths, which unlike their choice has a derivative."""
    xp, (first, later) = namespace(*jax.tree.leaves((chain, states))), states
    opening_picks, (seen, linked, picks) = jax.tree.map(
        lambda a: a[:, None], (chain.first.picks, chain.times)
    )

    def read(table: Array, rows: Array | None, place: Array, is_log: bool) -> Array:
        entries = xp.asarray(table)[0 if rows is None else rows, place]
        return entries if is_log else Values.log(entries)

    def logs(network: Slice, terms: Terms, own: dict[int, Array], like: Array) -> Array:
        parts = [
            read(table, rows, _joint(own, scope, network.sizes) + 0 * like, is_log)
            for table, rows, scope, is_log in zip(*terms, network.scopes, network.is_log)
        ]
        return sum(parts, xp.zeros(like.shape, chain.weights.dtype))

    opening = _joint(first, shape.first.after, shape.first.sizes) + 0 * seen[:1]
    joint = xp.concatenate([opening, (_joint(later, shape.step.after, shape.step.sizes) + 0 * seen)[:-1]])
    moves = xp.where(linked, logs(shape.step, Terms(chain.tables, picks), later, seen), 0)
    weights = read(chain.weights, seen, joint, shape.weights_are_logs)
    return logs(shape.first, Terms(chain.first.tables, opening_picks), first, seen[:1])[0] + (
        moves + weights
    ).sum(0)


def _removals(network: Slice) -> list[tuple[int, int, Indices]]:
    """The steps that remove some indices, last first: their operands, and those indices."""
    found = []
    for _, a, b, kept in reversed(network.steps):
        if gone := {*network.indices[a], *network.indices[b]}.difference(kept):
            found.append((a, b, tuple(sorted(gone))))
    return found


def _completed(network: Slice, known: Known, after: Array, uniforms: Array | None) -> dict[int, Array]:
    """The (draws, rows) states of all a slice's indices, from the joint state of those that leave it."""
    sizes, states = (*network.sizes, after.shape[1]), _split(after, network.after, network.sizes)
    for number, (a, b, gone) in enumerate(_removals(network)):
        chosen = _chosen(_scores(known, a, b, gone, states, sizes), uniforms, number)
        states |= _split(namespace(chosen).broadcast_to(chosen, after.shape), gone, sizes)
    return states


def _extended(network: Slice, known: Known, after: Array, log_ratios: Array) -> tuple[Beam, dict[int, Array]]:
    """The same for the members of a beam: the beam that has passed through the slice, and its states."""
    sizes, beam = (
        (*network.sizes, after.shape[1]),
        Beam(log_ratios, _split(after, network.after, network.sizes)),
    )
    for a, b, gone in (removals := _removals(network)):
        beam.extend(_scores(known, a, b, gone, beam, sizes), gone, sizes)
    indices = sum([gone for _, _, gone in removals], network.after)
    return beam, {index: beam[index] for index in indices}


def _scores(
    known: Known, a: int, b: int, gone: Indices, states: dict[int, Array] | Beam, sizes: Indices
) -> Array:
    """A step's log-scores as (joint states of the indices that it removes, draws or 1, rows)."""
    scores: Array = 0
    for array, layout in [known[a]] if b == ONE else [known[a], known[b]]:
        steps = strides(layout, sizes)
        start = np.arange(sizes[ROWS], dtype=np.int32)[None] * steps.get(ROWS, 0)
        start = sum([states[index] * steps[index] for index in layout if index in states], start)
        place = positions(gone, steps, sizes).astype(np.int32)[:, None, None] + start[None]
        scores = scores + namespace(array, place).asarray(array).reshape(-1)[place]
    return scores


def _chosen(scores: Array, uniforms: Array | None, number: int) -> Array:
    return (scores.argmax(0) if uniforms is None else draw(scores, uniforms[number])).astype(np.int32)


def _split(joint: Array, indices: Indices, sizes: Indices) -> dict[int, Array]:
    if len(indices) == 1:
        return {indices[0]: joint}
    return {index: joint // stride % sizes[index] for index, stride in strides(indices, sizes).items()}


def _joint(states: dict[int, Array], indices: Indices, sizes: Indices) -> Array:
    return sum(states[index] * stride for index, stride in strides(indices, sizes).items())
