"""A call on scaled numbers, which is right at any magnitude, at zeros, and when the plan is sliced."""

from functools import partial, reduce
from math import prod
from operator import and_
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.exact import depth_limit, doubted
from pgmjax.contraction.kernels import costs
from pgmjax.contraction.kernels.careful import CarefulProgram
from pgmjax.contraction.kernels.operands import Operands, slice_states
from pgmjax.contraction.runner.memory import rows_within
from pgmjax.contraction.runner.tracing import in_float64, in_traced_tiles, with_rows_redone
from pgmjax.contraction.semiring import REDOING, Scaled
from pgmjax.contraction.tables import Segments, without_cancelling
from pgmjax.contraction.traced.call import Arrays, Call, Flat, Found, PartGroup, places_of
from pgmjax.core.arrays import Array, nan_where
from pgmjax.core.matrices import take

# The rows of a tile, and the terms that take as long as starting a turn: on a CPU, and on an accelerator.
_ROWS, _TURN = (32, 2**12), (1000, 2**21)


# Among the gradients, the logarithms of a posterior.
LOGS = -1


@final
class CarefulPath:
    """The last column of the codes is the number of the row."""

    def __init__(self, call: Call, arrays: Arrays, accelerated: bool, tile: int | None = None) -> None:
        self.call, self.arrays, job = call, arrays, call.job
        self.pairs, self.posterior = arrays.pairs, call.gives_posterior(arrays)
        # Beside a mask such as -1e9, a float32 exponent has no digits left for the other factors.
        masked = bool(call.wanted or arrays.directions) and job.tables.any_log
        self.is_wide = job.dtype == np.float32 and (masked or call.may_cancel(arrays))
        floats = 2 * self.pairs.size * (1 + self.is_wide)
        self.plan = job.plan(bool(call.wanted), floats, len(arrays.codes))
        program = self.plan.program
        self.inputs = Operands(program.network, program.inputs)
        self.tensors = list(range(1, len(program.inputs) + 1))
        self.moving = [t for t in self.tensors if job.part_of[self.inputs.tables[t - 1]] in call.wanted]
        most = costs.rows_that_fit(program, floats * job.dtype.itemsize, job.options)
        self.tile = min(len(arrays.codes), _ROWS[accelerated], most)
        in_logs = {t for t in self.moving if job.tables.is_log[self.inputs.tables[t - 1]]}
        self.program = CarefulProgram(
            program, self.moving, in_logs, self.pairs, _TURN[accelerated] / self.tile
        )
        held = self.program.held + 4 * sum(program.volumes[: len(self.tensors) + 1])
        self.tile = tile or min(self.tile, rows_within(held * floats * job.dtype.itemsize, job.options))
        self.own = {part for part in range(len(job.parts)) if call.is_own(part, arrays)}
        # A tile has copies of its own rows' parts alone.
        copies = [self.tile if at in self.own else len(part) for at, part in enumerate(arrays.parts)]
        reads = np.bincount(self.inputs.tables, minlength=len(job.part_of))
        self.flat = Flat(call, copies, range(len(copies)), reads)
        self.sums = Flat(call, copies, call.wanted, reads)
        self.unrounded = None
        if (self.is_wide or REDOING.get()) and arrays.scales is not None:
            # The scales are a posterior's logarithms, negated. Float32 rounds -1e9 by 32, so they are found again.
            plain = Arrays(arrays.codes, arrays.parts)
            self.unrounded = CarefulPath(call._replace(wanted=(job.probes,)), plain, accelerated, self.tile)

    def for_all(self) -> Found:
        """The results of every row."""
        sums = {p: jnp.zeros_like(self.arrays.parts[p]) for p in self.call.wanted if p not in self.own}
        (by_row, own), sums = in_traced_tiles(
            self._tile, self._rows(), sums, len(self.arrays.codes), self.tile
        )
        return Found(by_row, own | sums)

    def mending(self, found: Found, rows: Array) -> Found:
        """What the fast path found, with the doubted rows done again."""
        own = {part: each for part, each in found.gradients.items() if part in self.own or part == LOGS}
        sums = {part: each for part, each in found.gradients.items() if part not in own}
        (by_row, own), sums = with_rows_redone(
            self._tile, self._rows(), ((found.by_row, own), sums), rows, self.tile
        )
        return Found(by_row, own | sums)

    def _rows(self) -> Any:
        arrays = self.arrays
        tables = [dict(enumerate(arrays.parts)), *arrays.directions]
        own = [{part: array for part, array in each.items() if part in self.own} for each in tables]
        return arrays.codes[:, :-1], own, arrays.weights, arrays.scales

    def _tile(self, rows: Any, counted: Array, sums: dict[int, Array]) -> tuple[Any, dict[int, Array]]:
        codes, own, weights, scales = rows
        codes = jnp.concatenate([codes.T, np.arange(len(codes), dtype=np.int32)[None]])
        entries, *directions = [
            a | b for a, b in zip([dict(enumerate(self.arrays.parts)), *self.arrays.directions], own)
        ]
        weights = jnp.ones(len(counted), self.call.job.dtype) if weights is None else weights
        arguments = entries, directions, scales, codes, counted, weights
        wanted = {part: entries[part] for part in self.call.wanted}
        like = Found(weights, wanted | {LOGS: wanted[self.call.wanted[0]]} if self.posterior else wanted)
        by_row, found = (
            in_float64(self._found, *arguments, like=like)
            if self.is_wide and not REDOING.get()
            else self._found(*arguments)
        )
        sums = {part: before + found.pop(part) for part, before in sums.items()}
        return (by_row, found), sums

    def _found(
        self, entries: Any, directions: Any, scales: Array, codes: Array, counted: Array, weights: Array
    ) -> Found:
        """A tile's results, in the dtype of its `weights`."""
        flat, job = self.flat, self.call.job
        if self.unrounded is not None:
            logs = self.unrounded._found(entries, [], None, codes, counted, jnp.ones_like(weights))[1][LOGS]
            scales = jnp.where(logs == -np.inf, logs, -logs)
        shifted, log_scales = zip(*[jax.vmap(partial(_shifted, g))(g.join(entries)) for g in flat.groups])
        numbers = [flat.ravel(shifted)] + [
            flat.ravel([group.join(each) for group in flat.groups])
            for each in (*directions, {} if scales is None else {job.probes: scales})
        ]
        gradient = jnp.full(self.sums.size, -np.inf if self.posterior else 0, weights.dtype)
        if self.plan.sliced:
            total, gradient = self._slices(numbers, codes, counted, weights, gradient)
        else:
            total, adjoints = self._slice(numbers, codes)
            gradient = self._added(gradient, total, adjoints, codes, counted, weights, numbers)
        if self.pairs.order:
            shares = total.over(total.map(lambda each: each[:1])).value()
            by_row = self.pairs.apply(lambda z: jnp.log(z[0]), [{0: each} for each in shares])[-1]
        else:
            by_row = total.log()[0] + flat.by_row(log_scales, codes)
        found = {}
        for group, array in zip(self.sums.groups, self.sums.unravel(gradient)):
            found.update(group.split(array))
        if self.posterior:
            logs = jnp.minimum(found[self.call.wanted[0]], 0)
            found = {self.call.wanted[0]: jnp.exp(logs), LOGS: logs}
        masked = counted & self._crosses_masks(total.log()[0], numbers[0], directions, scales)
        if not self.pairs.order:
            # Tables that are masked whole can take the total out of range.
            masked |= counted & self.call.crosses_masks(by_row, float(np.finfo(job.dtype).max), numbers[:1])
        if self.call.wanted and not self.posterior:
            found = {
                part: nan_where(masked[:, None] if part in self.own else masked.any(), x)
                for part, x in found.items()
            }
        return Found(doubted(by_row, masked), found)

    def _crosses_masks(
        self, log_total: Array, entries: Array, directions: Any, scales: Array | None
    ) -> Array:
        """The rows that need exact sums. A total alone keeps its digits, unless its exponent leaves the dtype."""
        call, probes, dtype = self.call, self.call.job.probes, log_total.dtype
        most = float(np.finfo(call.job.dtype).max) / 8
        limit = min(most, depth_limit(dtype)) if call.wanted or directions else most
        masked = call.crosses_masks(log_total, limit, [entries])
        if scales is None:
            return masked
        # The derivative of a log-posterior is a posterior given that state, which may be behind a mask.
        asked = [each[probes] != 0 for each in directions if probes in each and probes not in call.wanted]
        deep = reduce(and_, asked, call.crosses_masks(-abs(scales), limit, ()))
        return masked | deep.any(1) if deep.ndim else masked

    def _slices(
        self, numbers: list[Array], codes: Array, counted: Array, weights: Array, sums: Array
    ) -> tuple[Scaled, Array]:
        """A round of the slices for the total, and another for their parts of the gradient."""
        states, fixed, rounds = slice_states(self.plan).T, len(self.plan.network.fixed), 1 + bool(self.moving)

        def turn(state: tuple[Scaled, Array], now: tuple[Array, Array]) -> tuple[tuple[Scaled, Array], None]:
            (total, sums), (own, again) = state, now
            lines = [codes[:fixed], jnp.broadcast_to(own[:, None], (len(own), self.tile))]
            part, adjoints = self._slice(numbers, codes, jnp.concatenate(lines))
            sums = self._added(
                sums, total, adjoints, codes, counted & again, weights, numbers, jnp.concatenate(lines)
            )
            return (total.map(lambda old, new: jnp.where(again, old, new), total.plus(part)), sums), None

        nothing = Scaled.of(jnp.zeros((self.pairs.size, self.tile), sums.dtype))
        turns = np.tile(states, (rounds, 1)), np.arange(rounds * len(states)) >= len(states)
        return jax.lax.scan(turn, (nothing, sums), turns)[0]

    def _slice(self, numbers: list[Array], codes: Array, fixed: Array | None = None) -> tuple[Scaled, Scaled]:
        places = places_of(self.inputs, self.tensors, self.flat.starts(self.inputs, codes, fixed))
        entries, *directions, scales = [take(each, places) for each in numbers]
        volumes = self.plan.program.volumes[1 : len(self.tensors) + 1]
        is_log = self.call.job.tables.is_log[self.inputs.tables].repeat(volumes)[:, None]
        logs, factors = [], []
        for component in range(self.pairs.size):
            bits = [bit for bit in range(self.pairs.order) if component >> bit & 1]
            of_values = directions[bits[0]] if len(bits) == 1 else 0 if bits else entries
            factors.append(jnp.where(is_log, prod([directions[bit] for bit in bits]), of_values))
            probed = any(self.call.job.probes in self.arrays.directions[bit] for bit in bits)
            logs.append(jnp.where(is_log, entries, scales if probed else 0))
        inputs = Scaled.exp(jnp.stack(logs, 1)).times(Scaled.of(jnp.stack(factors, 1).astype(entries.dtype)))
        return self.program(inputs)

    def _added(
        self,
        sums: Array,
        total: Scaled,
        adjoints: Scaled,
        codes: Array,
        counted: Array,
        weights: Array,
        numbers: list[Array],
        fixed: Array | None = None,
    ) -> Array:
        """The gradient, with that of the rows that are counted."""
        if not self.moving:
            return sums
        job, whole = self.call.job, total.map(lambda each: each[:1])
        places = places_of(self.inputs, self.moving, self.sums.starts(self.inputs, codes, fixed))
        shares = adjoints.over(whole.map(lambda each: each[None]))
        # An impossible row has no gradient. But its posterior is not used, and must spoil no other.
        counted &= (weights != 0) & ((whole.mantissa[0] != 0) | (not job.probed))
        if self.posterior:
            logs = jnp.where(counted[None], shares.log()[:, 0], -np.inf)
            return sums.at[places].set(jnp.logaddexp(take(sums, places), logs), mode="promise_in_bounds")
        own = places_of(self.inputs, self.moving, self.flat.starts(self.inputs, codes, fixed))
        if self.arrays.scales is not None and job.probes in self.call.wanted:
            shares = shares.times(Scaled.exp(take(numbers[-1], own)[:, None]))
        components = zip(shares.value().swapaxes(0, 1), total.over(whole).value())
        gradient = self.pairs.apply(
            lambda each: each[0] / each[1][None], [dict(enumerate(c)) for c in components]
        )
        found = gradient[-1]
        if self.call.may_cancel(self.arrays) and job.probes not in self.call.wanted and not self.plan.sliced:
            tables = self.inputs.tables[np.array(self.moving) - 1]
            tensors = Segments([self.plan.program.volumes[tensor] for tensor in self.moving])
            moved = np.isin(job.part_of[tables], list(set().union(*self.arrays.directions)))
            plain = tensors.spread(~(moved | job.tables.is_log[tables]))[:, None]
            values = jnp.where(plain, take(numbers[0], own), 0)
            found = without_cancelling(found, values, values * gradient[0], tensors)
        found = jnp.where(counted[None], found * weights[None], 0)
        return sums.at[places].add(found, mode="promise_in_bounds")


def _shifted(group: PartGroup, entries: Array) -> tuple[Array, Array]:
    """Logarithms less their table's greatest, which keeps their digits, and values as they are. And the scale."""
    tops, log_scale = group.tops(entries, of_values=False)
    return group.pick(lambda: entries - tops, lambda: entries, entries), log_scale
