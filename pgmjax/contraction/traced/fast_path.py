"""A call in floats, a tile of rows at a time. It says which rows it vouches for.

Tables that rows share, or read through their codes, are scaled once and gathered. Those that a row has to itself
are scaled with its tile: small ones all together with rows last, and large ones each as it lies.
"""

from functools import partial, reduce
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.exact import depth_limit, doubted
from pgmjax.contraction.kernels import costs
from pgmjax.contraction.kernels.costs import Gathering, for_accelerator, for_trace
from pgmjax.contraction.kernels.jax_program import Inputs, JaxProgram, Outputs
from pgmjax.contraction.kernels.jax_steps import fence
from pgmjax.contraction.kernels.operands import Operands, run_sliced
from pgmjax.contraction.kernels.underflow import Rescaled, UnderflowGuard, to_rescale
from pgmjax.contraction.network import Result, joined
from pgmjax.contraction.planning.plan import Plan
from pgmjax.contraction.planning.program import ONE, Program
from pgmjax.contraction.runner.memory import rows_within
from pgmjax.contraction.runner.tracing import in_traced_tiles
from pgmjax.contraction.traced.call import Arrays, Call, Flat, Found, PartGroup, pieces, places_of
from pgmjax.core.arrays import Array, nan_where
from pgmjax.core.matrices import totals_at

# From this many entries, a table is worth its own few kernels to spare it two transpositions.
_LARGE = 64
# Copying this many entries takes some tens of microseconds.
_MANY = 2**15
_FLAT = -1
# A logarithm this far below its table's greatest is a mask, such as -1e9. It counts as zero in a row whose
# total shows that no masked state can matter.
_MASKED = 1e7


class _Rows(NamedTuple):
    """The arrays that a tile takes its rows of. `own` has the parts for each component of the pairs."""

    codes: Array
    own: list[dict[int, Array]]
    weights: Array | None
    scales: Array | None
    noise: Array | None


class _Scaled(NamedTuple):
    """A group's entries as the program takes them, their derivatives by the entries, and their scales' logarithm."""

    values: Array
    slopes: Array
    log_scale: Array


def _scale(group: PartGroup, guard: UnderflowGuard | None, masks: bool, entries: Array) -> _Scaled:
    """With no guard they are logarithms."""
    tops, log_scale = group.tops(entries)
    scaled = group.scaled(entries, tops, guard is None)
    if guard is None or group.is_probes:
        return _Scaled(scaled if guard is None else scaled * guard.one, jnp.ones_like(scaled), log_scale)
    stored = guard.entered(scaled, group.positive(entries, tops - _MASKED if masks else -np.inf))
    stored = fence(stored) if group.kind == "direct" else stored
    # The gradient of a shared table sums the rows that are vouched for, so the guard's NaN must stay out of it.
    slopes = group.slopes(scaled if group.kind == "flat" else stored / guard.one, tops)
    return _Scaled(stored, slopes, log_scale)


_scale_columns = jax.jit(_scale, static_argnums=(0, 1, 2))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _scale_rows(group: PartGroup, guard: UnderflowGuard | None, masks: bool, entries: Array) -> _Scaled:
    return jax.vmap(partial(_scale, group, guard, masks))(entries)


@final
class FastPath:
    """The last column of the codes is the number of the row."""

    def __init__(self, call: Call, arrays: Arrays, plan: Plan, accelerated: bool) -> None:
        self.call, self.arrays, self.plan, self.pairs = call, arrays, plan, arrays.pairs
        self._accelerated = accelerated
        job, program, rows = call.job, plan.program, len(arrays.codes) * plan.slices
        self.inputs, self.guard = Operands(program.network, program.inputs), UnderflowGuard(job.dtype)
        self._part_of = dict(enumerate(job.part_of[self.inputs.tables].tolist(), 1))
        self._reads = np.bincount(self.inputs.tables, minlength=len(job.part_of))
        # A posterior has a logarithm even for a masked state, so there a mask is no zero.
        self.masks = bool(job.tables.is_log[self.inputs.tables].any()) and not (
            job.probed or job.picks or plan.sliced
        )
        coded = {part for tensor, part in self._part_of.items() if program.batched[tensor]}
        own = [
            p for p in range(len(job.parts)) if call.is_own(p, arrays) and p not in coded and not plan.sliced
        ]
        draws = 1 if arrays.noise is None else arrays.noise.shape[2]
        entry = self.pairs.size * job.dtype.itemsize
        most = min(rows, costs.rows_that_fit(program, entry, job.options, draws))
        large = _large_parts(call, program, own, self._reads)
        if accelerated:
            gathering = for_accelerator(program, job.picks)
        else:
            lying = np.array([[arrays.parts[part].shape[1] for part in large], [*large.values()]])
            hessian = bool(arrays.directions and not job.probed)
            gathering = for_trace(program, job.picks, rows, most, lying, hessian)
        direct = (
            [] if gathering.rows_last else [part for part, flops in large.items() if flops > gathering.small]
        )
        self._group_parts(own, direct, rows)
        self.lowered = self._lowered(own, direct, rows, min(most, gathering.tile), gathering)
        # Beside its buffer a tile holds its inputs and their adjoints, before and after they are scaled.
        looped = self.lowered.buffer.length + 4 * sum(program.volumes[: len(program.inputs) + 1])
        held = looped * self.lowered.looped + costs.row_entries(program, draws) * bool(self.lowered.dense)
        self.tile = min(most, gathering.tile, rows_within(max(held, 1) * entry, job.options))

    def _group_parts(self, own: list[int], direct: list[int], rows: int) -> None:
        """Sort the parts by how they reach the program: flat, stacked or direct."""
        call, reads, copies = self.call, self._reads, list(map(len, self.arrays.parts))
        self.flat = Flat(call, copies, sorted(set(range(len(copies))).difference(own)), reads)
        self.sums_at = Flat(call, copies, sorted(set(call.wanted).difference(own)), reads)
        self.direct = [PartGroup(call.job, [part], reads, "direct") for part in direct]
        self.stacked = _stacks(call, sorted(set(own).difference(direct)), rows, reads)

    def _lowered(
        self, own: list[int], direct: list[int], rows: int, tile: int, gathering: Gathering
    ) -> JaxProgram:
        """The program, which gives the adjoints of each wanted stack, then those read by codes, then the shared."""
        job, program, part_of = self.call.job, self.plan.program, self._part_of
        ends = np.cumsum([0, *[group.size for group in self.stacked]]).tolist()
        starts = {
            table: end + start
            for group, end in zip(self.stacked, ends)
            for table, start in zip(group.tables.tolist(), group.segments.starts.tolist())
        }
        tables = dict(enumerate(self.inputs.tables.tolist(), 1))
        self._tensor_of = {table: tensor for tensor, table in tables.items()}
        stacked = {tensor: starts[table] for tensor, table in tables.items() if table in starts}
        batched = [
            rows > 1 and (program.batched[tensor] or len(self.arrays.parts[part]) > 1)
            for tensor, part in part_of.items()
        ]
        wanted = [tensor for tensor, part in part_of.items() if part in self.call.wanted]
        self._in_stacks = [
            sorted([tensor for tensor in wanted if part_of[tensor] in group.parts], key=stacked.__getitem__)
            for group in self._wanted(self.stacked)
        ]
        in_flat = [tensor for tensor in wanted if part_of[tensor] not in own]
        self._coded, self._shared = ([t for t in in_flat if batched[t - 1] == flag] for flag in (True, False))
        probes = frozenset([tensor for tensor, part in part_of.items() if part == job.probes])
        probing = any(job.probes in direction for direction in self.arrays.directions)
        return JaxProgram(
            Rescaled(program, to_rescale(program, None, job.dtype, job.picks), batched, wanted),
            job.picks,
            tile,
            gathering,
            stacked,
            frozenset([tensor for tensor, part in part_of.items() if part in direct]),
            [*self._in_stacks, self._coded, self._shared] if self.call.wanted else (),
            probes,
            frozenset() if probing else probes,
        )

    def _components(self, parts: Any) -> list[dict[int, Array]]:
        """Some parts as pairs: themselves, and their directions."""
        found: list[dict[int, Array]] = [{} for _ in range(self.pairs.size)]
        found[0] = {part: self.arrays.parts[part] for part in parts}
        for bit, direction in enumerate(self.arrays.directions):
            found[1 << bit] = {part: direction[part] for part in parts if part in direction}
        return found

    def _scaled(self, group: PartGroup, entries: Array, rows_last: bool = False) -> _Scaled:
        scale = _scale_columns if rows_last else _scale_rows
        return scale(group, None if self.call.job.picks else self.guard, self.masks, entries)  # type: ignore[no-any-return]

    def _scaled_flat(self, parts: dict[int, Array]) -> tuple[Array, list[_Scaled]]:
        found = [self._scaled(group, group.join(parts)) for group in self.flat.groups]
        return self.flat.ravel([each.values for each in found]), found

    def _rows(self) -> _Rows:
        own = self._components([part for group in self.stacked + self.direct for part in group.parts])
        return _Rows(self.arrays.codes, own, self.arrays.weights, self.arrays.scales, self.arrays.noise)

    def _steps(
        self, codes: Array, noise: Array | None, named: dict[int, Array]
    ) -> tuple[Outputs, list[Array]]:
        """The program on a tile's own parts and the scaled flat ones, and the slopes of the former.

        The total has their scales in it.
        """
        stacked = [self._scaled(group, group.join(named).T, rows_last=True) for group in self.stacked]
        lying = [self._scaled(group, group.join(named)) for group in self.direct]
        direct = {
            self._tensor_of[table]: piece
            for group, each in zip(self.direct, lying)
            for table, piece in zip(
                group.tables.tolist(), pieces(each.values, group.segments.lengths.tolist())
            )
        }
        # A slice's states follow the other columns, but go with those of the fixed indices.
        given, sliced = len(self.plan.network.fixed), len(codes) - len(self.plan.sliced)
        starts = self.flat.starts(
            self.inputs, codes[:sliced], jnp.concatenate([codes[:given], codes[sliced:]])
        )
        inputs = Inputs(
            named[_FLAT],
            starts,
            [each.values for each in stacked],
            direct,
        )
        found = self.lowered(jax.tree.map(jnp.asarray, self.lowered.places), inputs, self.guard, noise)
        if self.masks:
            found = found._replace(
                log_total=jnp.where(found.log_total > -_MASKED / 100, found.log_total, np.nan)
            )
        if not self.plan.sliced:
            entries = [inputs.flat, *inputs.stacked, *[each.values for each in lying]]
            found = found._replace(log_total=self._checked(found.log_total, entries))
        log_total = self._with_scales(found.log_total, *[each.log_scale for each in stacked + lying])
        return found._replace(log_total=log_total), [each.slopes for each in stacked + lying]

    def _with_scales(self, log_total: Array, *log_scales: Array) -> Array:
        """Their sum. Tables that are masked whole can take it out of range, which must not look impossible."""
        whole = sum(log_scales, log_total)
        if not self.call.job.may_be_masked:
            return whole
        return doubted(whole, (whole == -np.inf) & (log_total > -np.inf))

    def _checked(self, log_total: Array, entries: list[Array]) -> Array:
        """Totals without their scales, `doubted` where states were picked among ways that all cross a mask."""
        job = self.call.job
        if not job.picks:
            return log_total
        limit = depth_limit(job.dtype, len(self.plan.program.inputs))
        return doubted(log_total, self.call.crosses_masks(log_total, limit, entries))

    def _totals(self, flat: Array, codes: Array, noise: Array | None) -> Result:
        """For (columns, rows) codes: the totals without the flat tables' scales, and any states."""

        def run(rows: _Rows, _: Array, sums: None) -> tuple[Any, None]:
            noise = None if rows.noise is None else jnp.moveaxis(rows.noise, 0, -1)
            found, _ = self._steps(rows.codes.T, noise, {**rows.own[0], _FLAT: flat})
            states = found.values[0] if self.call.job.picks else None
            return (found.log_total, jax.tree.map(lambda each: jnp.moveaxis(each, -1, 0), states)), None

        rows = self._rows()._replace(
            codes=codes.T, noise=None if noise is None else jnp.moveaxis(noise, -1, 0)
        )
        (log_total, states), _ = in_traced_tiles(run, rows, None, codes.shape[1], self.tile)
        return Result(log_total, jax.tree.map(lambda each: jnp.moveaxis(each, 0, -1), states))

    def undifferentiated(self) -> Result:
        """The totals, which are NaN where they are doubted, and any states. The plan may be sliced."""
        codes, noise = self.arrays.codes.T, self.arrays.noise
        flat, scaled = self._scaled_flat(dict(enumerate(self.arrays.parts)))
        noise = None if noise is None else jnp.moveaxis(noise, 0, -1)
        log_total, states = run_sliced(self.plan, partial(self._totals, flat), codes, noise)
        log_total = self._checked(log_total, [flat]) if self.plan.sliced else log_total
        return Result(
            self._with_scales(log_total, self.flat.by_row([each.log_scale for each in scaled], codes)), states
        )

    def derivatives(self) -> tuple[Found, Array]:
        """The call's results, and the rows that are vouched for. The others add nothing to a shared gradient."""
        arrays, pairs, codes = self.arrays, self.pairs, self.arrays.codes.T
        shared = self._components([part for group in self.flat.groups for part in group.parts])
        flat, scaled = zip(*pairs.apply(self._scaled_flat, shared))
        moved = sum([1 << bit for bit in range(pairs.order) if shared[1 << bit]])
        named = [{_FLAT: each} if at & moved == at else {} for at, each in enumerate(flat)]
        # A tangent beside a zero has no value whose range would stand for its own.
        blind = self.flat.by_row([_moves_zeros(group, shared) for group in self.flat.groups], codes) > 0
        sums = [jnp.zeros(self.sums_at.size, self.guard.dtype)] * pairs.size
        (by_row, own, vouched), sums = in_traced_tiles(
            partial(self._tile, named), (self._rows(), blind), sums, len(arrays.codes), self.tile
        )
        found = {}
        for group, gradient in zip(self._wanted(self.stacked + self.direct), own):
            found.update(group.split(gradient))
        wanted = [at for at, group in enumerate(self.flat.groups) if group.parts[0] in self.call.wanted]
        for at, *adjoints in zip(wanted, *map(self.sums_at.unravel, sums)):
            both = [{0: adjoint, 1: each[at].slopes} for adjoint, each in zip(adjoints, scaled)]
            found.update(self.flat.groups[at].split(pairs.apply(lambda both: both[0] * both[1], both)[-1]))
        if not pairs.order:
            by_row = self._with_scales(
                by_row, self.flat.by_row([each.log_scale for each in scaled[0]], codes)
            )
        return Found(by_row, found), vouched

    def _wanted(self, groups: list[PartGroup]) -> list[PartGroup]:
        return [group for group in groups if group.parts[0] in self.call.wanted]

    def _tile(
        self, flat: list[dict[int, Array]], arrays: tuple[_Rows, Array], counted: Array, sums: list[Array]
    ) -> tuple[Any, list[Array]]:
        (rows, blind), job = arrays, self.call.job
        codes, own = rows.codes.T, [dict(each) for each in rows.own]
        factors = None if rows.scales is None else jnp.exp(rows.scales)
        for component in own[1:]:
            if factors is not None and job.probes in component:
                component[job.probes] *= factors
        found = self.pairs.apply(partial(self._gradients, codes), [a | b for a, b in zip(own, flat)])
        log_total, (by_row, gradients, *_) = found[0][0], found[-1]
        if factors is not None and job.probes in self.call.wanted:
            at = [group.is_probes for group in self._wanted(self.stacked)].index(True)
            gradients[at] *= factors
            # A row in which that overflows becomes NaN, and so goes to the careful path.
            by_row += 0 * gradients[at].sum(1)
        checked = [each[3] for each in found]
        if self.call.may_cancel(self.arrays):
            checked = [*checked[1:-1], self._cancelled(found, rows)]
        bounds = [bound for each in found for bound in each[4]]
        bounds += [array.sum(0) for each in checked for array in each]
        # The NaN that marks a doubted total may have a tangent of zero.
        finite = jnp.isfinite(jnp.stack([by_row, *bounds]).sum(0)) & jnp.isfinite(log_total)
        impossible = log_total == -np.inf
        blind |= sum([_moves_zeros(group, own) for group in self.stacked + self.direct]) > 0
        vouched = ~blind & (finite | impossible)
        weights = jnp.ones_like(by_row) if rows.weights is None else rows.weights
        # An impossible row has no gradient. But its posterior is not used, and must spoil no other.
        counts = (weights != 0) & ~(impossible & job.probed)
        if rows.weights is not None or job.probed:
            gradients = [jnp.where(counts[:, None], each * weights[:, None], 0) for each in gradients]
        if self._coded or self._shared:
            starts = self.sums_at.starts(self.inputs, codes)
            factor = partial(jnp.where, (counts & counted & vouched)[None])
            sums = [
                self._added(each, [factor(own * weights[None], 0) for own in adjoints], starts)
                for each, (_, _, adjoints, *_) in zip(sums, found)
            ]
        return (by_row, gradients, vouched), sums

    def _cancelled(self, found: list[Any], rows: _Rows) -> list[Array]:
        """Each adjoint plus its last derivative, or NaN if that is a difference of far larger terms.

        Those are about the adjoint times, for each direction, its size or the derivative of ln Z along it.
        """
        job, volumes, first, last = self.call.job, self.plan.program.volumes, found[0][3], found[-1][3]
        size, rounding = 1, 1 / depth_limit(job.dtype)
        for bit, direction in enumerate(self.arrays.directions):
            own = rows.own[1 << bit]
            tops = [abs(own[p]).max(1) if p in own else abs(direction[p]).max()[None] for p in direction]
            top = reduce(jnp.maximum, tops)[None]
            size, rounding = size * top, rounding * (top + abs(found[1 << bit][0])[None])
        terms = [rounding] * len(first)
        for at, tensors in (-2, self._coded), (-1, self._shared):
            # These adjoints are by values, which a table of logarithms has yet to multiply them by.
            in_logs = job.tables.is_log[self.inputs.tables[np.array(tensors, int) - 1]]
            if in_logs.any():
                terms[at] = terms[at] * ~in_logs.repeat([volumes[tensor] for tensor in tensors])[:, None]
        # A posterior's derivative may yet be divided by that posterior, for its logarithm's.
        floors = [size * a if job.probes in self.call.wanted else size for a in first]
        return [
            nan_where(a * term > floor + abs(b), a + b)
            for a, b, term, floor in zip(first, last, terms, floors)
        ]

    def _gradients(self, codes: Array, named: dict[int, Array]) -> tuple[Array, *tuple[list[Array], ...]]:
        """Totals, each own group's gradient, the coded and the shared adjoints, and what shows any NaN.

        That is some (entries, rows) adjoints, and some bounds by row.
        """
        (log_total, root, adjoints, direct, bounds), slopes = self._steps(codes, None, named)
        if not self.call.wanted:
            return log_total, [], [], [], []
        factor = 1 / (jnp.where(root == 0, np.nan, root) * self.guard.one)
        volumes, starts, first = self.plan.program.volumes, self.lowered.stacked, 0
        stacked: list[Array] = []
        for group, slope in zip(self.stacked, slopes):
            if group.parts[0] in self.call.wanted:
                tensors, own = self._in_stacks[len(stacked)], adjoints[len(stacked)]
                places = joined([starts[tensor] - first + np.arange(volumes[tensor]) for tensor in tensors])
                if not np.array_equal(places, np.arange(group.size)):
                    own = jax.ops.segment_sum(own, places, group.size)
                stacked.append(own * factor * slope)
            first += group.size
        gradients = [each.T for each in stacked]
        for group, slope in zip(self.direct, slopes[len(self.stacked) :]):
            if group.parts[0] in self.call.wanted:
                own = jnp.concatenate([direct[self._tensor_of[table]] for table in group.tables.tolist()], 1)
                gradients.append(own * factor.T * slope)
        flat = [each * factor for each in adjoints[-2:]]
        lying = [each.T for each in gradients[len(stacked) :] if self.call.may_cancel(self.arrays)]
        return log_total, gradients, flat, stacked + lying + flat, bounds

    def _added(self, sums: Array, adjoints: list[Array], starts: Array) -> Array:
        """The sums of the flat tables' adjoints, with those of a tile."""
        coded, shared = adjoints
        for places, terms in (
            (places_of(self.inputs, self._coded, starts), coded),
            (places_of(self.inputs, self._shared, starts[:, :1])[:, 0], shared.sum(1)),
        ):
            if self._accelerated:
                sums += totals_at(terms, places, len(sums))
            else:
                sums = sums.at[places].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
        return sums


def _moves_zeros(group: PartGroup, components: list[dict[int, Array]]) -> Array:
    """For each copy, how many entries that are exactly zero a direction moves."""
    count = np.zeros(len(components[0][group.parts[0]]), np.float32)
    for direction in () if group.is_log.all() or group.is_probes else map(group.join, components[1:]):
        if direction is not None:
            zero = (group.join(components[0]) == 0) & ~group.segments.spread(group.is_log)[None]
            count = count + (zero & (direction != 0)).sum(1, dtype=np.float32)
    return count


def _stacks(call: Call, parts: list[int], rows: int, reads: Array) -> list[PartGroup]:
    """Groups of the rows' own parts. Joining tables of two sizes copies them, but leaves less to compile."""
    job, lengths = call.job, call.job.tables.segments.lengths
    sizes = {part: int(lengths[job.parts[part][0]]) for part in parts if part != job.probes}
    apart = (
        len(set(sizes.values())) <= 3 and rows * sum([lengths[job.parts[p]].sum() for p in sizes]) >= _MANY
    )
    kinds: dict[tuple[bool, int | None], list[int]] = {}
    for part in parts:
        kinds.setdefault((part in call.wanted, sizes[part] * apart if part in sizes else None), []).append(
            part
        )
    return [PartGroup(job, each, reads, "stacked") for each in kinds.values()]


def _large_parts(call: Call, program: Program, own: list[int], reads: Array) -> dict[int, int]:
    """The parts of large tables that are each read once, and the multiply-adds of the least step that reads one."""
    job, flops = call.job, np.zeros(len(reads), int)
    for (_, *operands), count in zip(program.steps[: program.forward], program.flops):
        for tensor in operands:
            if ONE < tensor <= len(program.inputs):
                flops[program.network.tables[program.inputs[tensor - 1]]] = count
    fits = (reads == 1) & (job.tables.segments.lengths >= _LARGE)
    return {p: int(flops[job.parts[p]].min()) for p in own if fits[job.parts[p]].all() and p != job.probes}
