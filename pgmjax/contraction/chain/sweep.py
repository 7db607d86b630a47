"""The way in to forward-backward and Viterbi: try the quick ways through a chain in turn, until one was exact."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction import recurrence
from pgmjax.contraction.chain import forward_backward, viterbi
from pgmjax.contraction.chain.answers import Ask, answer, loses_zeros, with_zeros
from pgmjax.contraction.chain.forward_backward import ChainShape, ChainTables, Way
from pgmjax.contraction.chain.slice import Terms, degree_in_values, degree_of, is_left_to_right, pattern_of
from pgmjax.contraction.chain.split_logs import SplitLogs
from pgmjax.contraction.exact import depth_limit, doubted, may_be_masked, mended
from pgmjax.contraction.kernels.decoding import SORTING
from pgmjax.contraction.recurrence import execute, unless_any
from pgmjax.contraction.runner.memory import for_concrete, in_bytes, memory_limit
from pgmjax.contraction.runner.run import Axes
from pgmjax.contraction.semiring import REDOING, Logs, MaxPlus, Values
from pgmjax.core.arrays import Array, finite, is_traced, namespace, nan_where
from pgmjax.core.errors import TooLarge
from pgmjax.core.options import current_options

# Chunks are tried in these lengths, if there would be enough of them and a step would otherwise be small.
# A power of two would put every chunk's next step in the same lines of the cache.
_CHUNKS, _ENOUGH, _SMALL = (500, 4000), 8, 2**13
# On an accelerator: the products that take as long as a step's launches, and the entries that exact chunks may hold.
LAUNCH, _ROOM = 2**22, 2**27
# How many arrays with a belief for every step each question holds at once.
_COPIES = {"total": 0, "beliefs": 3, "paths": 2}
# About how many times each goes through the chain, and the seconds that each time takes to compile.
_PASSES, _COMPILING = {"total": 1, "beliefs": 3, "paths": 2}, 0.2

# The axis of sequences in a chain's arrays, and in each question's results.
_ROWS: Any = ChainTables(Terms(None, -1), None, None, -1)  # type: ignore[arg-type]
_FOUND = {"total": None, "beliefs": (1, 0), "marginals": 1, "counts": (np.add, np.add, np.add, 1)}
_RESULTS = {"paths": -1} | {kind: (np.logical_and, (0, found)) for kind, found in _FOUND.items()}


def sweep(shape: ChainShape, chain: ChainTables, ask: Ask, shares: Array | None = None) -> tuple[Array, Any]:
    """ln of each sequence's total, and what was asked for. Concrete counts may be weighted by `shares`."""
    _check_fits(shape, chain, ask.kind)
    mend = None
    if not ask.is_update(chain):
        shape, chain, mend = _noting_masks(shape, chain)
    if is_traced(chain):
        axes, ask = Axes(chain.times.seen.shape[1], (_ROWS,)), _noting_zeros(shape, chain, ask)
        found = execute(_traced, chain, static=(shape, ask), steps=1, terms=1, axes=axes)
    else:
        found = _in_turn(lambda how: _run(_answer, chain, shares, how, ask.kind), shape, chain, ask)
    return found if mend is None else mend(found, _swept_again, shares, (shape, ask), ask.in_logs)  # type: ignore[no-any-return]


def _swept_again(chain: ChainTables, shares: Array | None, how: tuple[ChainShape, Ask]) -> Any:
    return _traced(chain, how) if shares is None else _first_sound(how[0], chain, how[1], shares)


def _noting_masks(
    shape: ChainShape, chain: ChainTables
) -> tuple[ChainShape, ChainTables, Callable[..., Any]]:
    """The chain to run, and what has its results `mended`, unless no logarithm is low enough to be part of a mask."""
    tables = chain.logarithms(shape)
    masked = may_be_masked(tables, depth_limit(chain.weights.dtype) / (1 + len(tables)))

    def mend(found: Any, function: Any, more: Array | None, how: Any, in_logs: bool = False) -> Any:
        return (
            mended(found, _again, chain, more, static=(function, how), in_logs=in_logs) if masked else found
        )

    return shape._replace(may_be_masked=masked), chain._replace(addends=None), mend


def _again(chain: ChainTables, more: Array | None, static: Any) -> Any:
    function, how = static
    tables, structure = jax.tree.flatten(chain.numbers)
    for at, addends in (chain.addends or {}).items():
        tables[at] = Values.add([each.summed() if isinstance(each, SplitLogs) else each for each in addends])
    return function(chain.holding(jax.tree.unflatten(structure, tables))._replace(addends=None), more, how)


def sweep_in_place(shape: ChainShape, chain: ChainTables, ask: Ask) -> Any:
    """The same in the namespace of the arrays, for a function that the runner has called already."""
    if is_traced(chain):
        return _compiled(chain, (shape, _noting_zeros(shape, chain, ask)))
    return _in_turn(partial(answer, chain, None), shape, chain, ask)


def _noting_zeros(shape: ChainShape, chain: ChainTables, ask: Ask) -> Ask:
    tables = zip(
        jax.tree.leaves(chain.numbers), (*shape.first.is_log, *shape.step.is_log, shape.weights_are_logs)
    )
    places = [at for at, (table, is_log) in enumerate(tables) if is_traced(table) and not is_log]
    return ask._replace(by_zeros=tuple(places))


def _in_turn(
    attempt: Callable[[Any], Any], shape: ChainShape, chain: ChainTables, ask: Ask
) -> tuple[Array, Any]:
    for way in _ways(shape, chain, ask):
        sound, found = attempt((shape, ask, way))
        if sound:
            break
    return found  # type: ignore[no-any-return]


def walk(shape: ChainShape, chain: ChainTables, noise: Array) -> tuple[Array, viterbi.States]:
    """ln of each sequence's total, and draws."""
    _check_fits(shape, chain, "paths")
    shape, chain, mend = _noting_masks(shape, chain)
    how = shape, _way_of_paths(shape, chain, noise)
    return mend(_run(_decoded, chain, noise, how, "paths"), _decoded, noise, how)  # type: ignore[no-any-return]


def walk_in_place(shape: ChainShape, chain: ChainTables, noise: Array | None) -> tuple[Array, viterbi.States]:
    """`walk` for a function that the runner has called already, or with no noise Viterbi. It has no derivative."""
    decoded = _compiled_paths if is_traced(chain, noise) else _decoded
    return decoded(chain, noise, (shape, _way_of_paths(shape, chain, noise)))


def k_best(shape: ChainShape, chain: ChainTables, k: int, log_total: Array) -> tuple[Array, viterbi.States]:
    """ln of the share of a total for each of the (k, sequences) best paths, or -inf past the last, and those paths."""
    _check_fits(shape, chain, "paths")
    shape, chain, mend = _noting_masks(shape, chain)
    logs, states = _best(shape, chain, k)
    found = logs, states, _weights(shape, chain, logs, states) - finite(log_total)[None]
    logs, states, shares = mend(found, _shares, None, (shape, k, _noting_zeros(shape, chain, Ask("total"))))
    return nan_where(namespace(logs).isnan(logs), shares), states


def _best(shape: ChainShape, chain: ChainTables, k: int) -> tuple[Array, viterbi.States]:
    """As `viterbi.ranked`, by the runner."""
    way = _way_of_paths(shape, chain, None)
    if k > 1:
        return _run(_ranked, chain, None, (shape, k, way), "paths", k)  # type: ignore[no-any-return]
    best, states = _run(_decoded, chain, None, (shape, way), "paths")
    return doubted(namespace(best).zeros_like(best), best == np.inf)[None], states


def _shares(
    chain: ChainTables, _: None, how: tuple[ChainShape, int, Ask]
) -> tuple[Array, viterbi.States, Array]:
    shape, k, ask = how
    logs, states = _best(shape, chain, k)
    return logs, states, _weights(shape, chain, logs, states) - finite(_log_total(shape, ask, chain))[None]


def _weights(shape: ChainShape, chain: ChainTables, logs: Array, states: viterbi.States) -> Array:
    return namespace(logs).where(logs == -np.inf, logs, viterbi.log_product(shape, chain, states))


def k_best_in_place(shape: ChainShape, chain: ChainTables, k: int) -> tuple[Array, viterbi.States]:
    """ln of the product along each of those paths, and the paths, for a function that the runner has called already."""
    how = shape, k, _way_of_paths(shape, chain, None)
    logs, states = (_compiled_ranks if is_traced(chain) else _ranked)(chain, None, how)
    return _weights(shape, chain, logs, states), states


def _ranked(chain: ChainTables, _: None, how: tuple[ChainShape, int, Way]) -> tuple[Array, viterbi.States]:
    return viterbi.ranked(chain, how)


_compiled_ranks = jax.jit(_ranked, static_argnums=2)


def _way_of_paths(shape: ChainShape, chain: ChainTables, noise: Array | None) -> Way:
    return Way(MaxPlus if noise is None else Logs, degree=degree_of(_pattern(shape, chain)))


def _run(
    function: Any, chain: ChainTables, more: Array | None, how: tuple[Any, ...], kind: str, k: int = 0
) -> Any:
    (shape, *_, way), (steps, rows), passes = how, chain.times.seen.shape, _PASSES.get(kind, 4)
    # One turn of a scan takes NumPy a few operations for the belief, and a few for each step of the slice.
    weight = 2 + len(shape.step.steps) // 2
    turns = (1 if way.banded else way.chunk or steps) * weight * passes
    terms = steps * rows * (shape.step.work + (4 + SORTING * k) * shape.states) * passes // turns
    exact = None if k else _exact(shape, chain, more.shape[2] if kind == "paths" and more is not None else 1)
    costs: Any = {
        "steps": turns,
        "terms": terms,
        "parallel": (exact.chunk + recurrence.TURNS if exact else way.chunk or steps) * weight * (passes + 1),
        "compiling": _COMPILING * passes,
        "row_entries": _row_entries(shape, steps, kind) + k * steps * (len(shape.step.sizes) + 1),
    }
    return execute(function, chain, more, static=how, axes=Axes(rows, (_ROWS, -1), _RESULTS[kind]), **costs)


def _answer(chain: ChainTables, shares: Array | None, how: tuple[ChainShape, Ask, Way]) -> tuple[Array, Any]:
    shape, ask, _ = how
    exact = None if namespace(chain.weights) is np or jax.default_backend() == "cpu" else _exact(shape, chain)
    if exact is None:
        return answer(chain, shares, how)
    return recurrence.by_platform(
        lambda: answer(chain, shares, how), lambda: answer(chain, shares, (shape, ask, exact))
    )


def _decoded(
    chain: ChainTables, noise: Array | None, how: tuple[ChainShape, Way]
) -> tuple[Array, viterbi.States]:
    (shape, way), draws = how, 1 if noise is None else noise.shape[2]
    exact = None if namespace(*jax.tree.leaves((chain, noise))) is np else _exact(shape, chain, draws)
    if exact is None:
        return viterbi.decoded(chain, noise, how)
    return recurrence.by_platform(
        lambda: viterbi.decoded(chain, noise, how),
        lambda: viterbi.decoded(chain, noise, (shape, exact._replace(semiring=way.semiring))),
    )


def _pattern(shape: ChainShape, chain: ChainTables) -> Array | None:
    return pattern_of(shape.step, Terms(chain.tables, chain.times.picks))


def _ways(shape: ChainShape, chain: ChainTables, ask: Ask, small: int = _SMALL) -> list[Way]:
    """From the quickest to logarithms, which cannot fail."""
    steps, rows = chain.times.seen.shape
    chunks = [n for n in _CHUNKS if steps >= _ENOUGH * n and rows * shape.step.entries <= small]
    if any(picks is not None and picks.shape[1] == 1 < rows for picks in chain.times.picks):
        # Sequences that share a table at each step would each need their own.
        chunks = []
    pattern = _pattern(shape, chain)
    plain, logs = Way(Values, degree=degree_in_values(pattern)), Way(Logs, degree=degree_of(pattern))
    if ask.in_logs or not rows or REDOING.get():
        return [logs]
    if steps == 1:
        # An update's belief must keep every digit of its smallest entry, for whatever comes later.
        return [plain, logs]
    if is_left_to_right(pattern):
        return [plain._replace(tracked=True), logs]
    tracked = [plain._replace(tracked=True)] * shape.may_be_left_to_right
    ways = [*[plain._replace(chunk=n) for n in chunks], plain, *tracked, logs]
    return [ways[0]._replace(banded=forward_backward.suits(shape, chain)), *ways[1:]]


def _exact(shape: ChainShape, chain: ChainTables, draws: int = 1) -> Way | None:
    """The way of an accelerator through a long chain, if it can afford to start each chunk from every state."""
    (steps, rows), size = chain.times.seen.shape, shape.states
    chunk, copies = 16 if steps < 2**14 else 64, rows * size * draws
    held = steps // chunk * copies * max(shape.step.row_entries(chain.times.picks), size, chunk * draws)
    affords = 0 < copies * max(shape.step.work, size**2 // 4) <= LAUNCH and held <= _ROOM
    return (
        Way(Logs, chunk, exact=True) if steps >= recurrence.LONG and affords and not REDOING.get() else None
    )


def _traced(chain: ChainTables, how: tuple[ChainShape, Ask]) -> tuple[Array, Any]:
    shape, ask = how
    if ask.kind == "total" and chain.times.seen.size:
        return _log_total(shape, ask, chain), None
    return _first_sound(shape, chain, ask)


_compiled, _compiled_paths = jax.jit(_traced, static_argnums=1), jax.jit(_decoded, static_argnums=2)


def _first_sound(shape: ChainShape, chain: ChainTables, ask: Ask, tangents: Any = None) -> tuple[Array, Any]:
    lost = loses_zeros(shape, chain, ask) if ask.by_zeros and not (ask.in_logs or REDOING.get()) else False

    def attempt(way: Way, *others: Way) -> Any:
        if way.semiring.in_logs and ask.by_zeros:
            return with_zeros(chain, tangents, (shape, ask, way))
        sound, found = answer(chain, tangents, (shape, ask, way))
        return unless_any(~jnp.asarray(sound) | lost, found, lambda: attempt(*others)) if others else found

    def compiled(ways: list[Way]) -> list[Way]:
        # Each way is compiled whether or not it runs, so only the first of the quickest is tried.
        return [*ways[:-2][:1], *ways[-2:]]

    on_cpu, elsewhere = compiled(_ways(shape, chain, ask)), compiled(_ways(shape, chain, ask, LAUNCH))
    if exact := _exact(shape, chain):
        elsewhere = [exact]
    if elsewhere == on_cpu:
        return attempt(*on_cpu)  # type: ignore[no-any-return]
    return recurrence.by_platform(lambda: attempt(*on_cpu), jax.checkpoint(lambda: attempt(*elsewhere)))  # type: ignore[no-any-return]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _log_total(shape: ChainShape, ask: Ask, chain: ChainTables) -> Array:
    return _first_sound(shape, chain, Ask("total"))[0]


@_log_total.defjvp
def _(
    shape: ChainShape, ask: Ask, primals: tuple[ChainTables], tangents: tuple[ChainTables]
) -> tuple[Array, Array]:
    # The explicit backward pass is right at zeros in every way, and stores two beliefs a step and no more.
    return _first_sound(shape, primals[0], ask._replace(kind="tangent"), tangents[0].numbers)


def cost(shape: ChainShape, chain: ChainTables, kind: str) -> tuple[int, int, int, bool]:
    """A sweep's multiply-adds, its bytes, the most indices in one product less one, and whether it fits."""
    (steps, rows), fits = chain.times.seen.shape, False
    with suppress(TooLarge):
        _check_fits(shape, chain, kind)
        fits = True
    work = shape.first.work + (steps - 1) * shape.step.work + steps * shape.states
    widths = [len({*each.indices[a], *each.indices[b]}) for each in shape[:2] for _, a, b, _ in each.steps]
    held = rows * _row_entries(shape, steps, kind) * np.dtype(chain.weights.dtype).itemsize
    return rows * work * {"total": 1, "beliefs": 2}.get(kind, 3), held, max(1, *widths) - 1, fits


def _row_entries(shape: ChainShape, steps: int, kind: str) -> int:
    return max(shape.first.entries, shape.step.entries) + steps * shape.states * _COPIES.get(kind, 6)


def _check_fits(shape: ChainShape, chain: ChainTables, kind: str) -> None:
    steps, rows = chain.times.seen.shape
    entries = rows * _row_entries(shape, steps, kind)
    options, needed = current_options(), entries * np.dtype(chain.weights.dtype).itemsize
    options = options if is_traced(chain) else for_concrete(options)
    if (options.memory_limit is not None or entries > 2**24) and needed > (limit := memory_limit(options)):
        raise TooLarge(
            f"{rows:,} x {steps:,} steps with an interface of {shape.states:,} joint states need about "
            f"{in_bytes(needed)}, and the memory limit is {in_bytes(limit)}. Observe more of the interface, or "
            "pass fewer sequences at a time. log_prob and update keep one belief, and not one for each step."
        )
