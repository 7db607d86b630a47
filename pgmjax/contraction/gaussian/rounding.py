"""Whether an elimination has kept its digits, and doing it again in float64 or in long decimals where not."""

from collections.abc import Callable
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.gaussian.factorise import Blocks, Scalars, ScalarSteps
from pgmjax.contraction.gaussian.moments import GaussianMoments, Want, irregular, moments, spread_of
from pgmjax.contraction.gaussian.pattern import Lines, Pattern, Quadratic
from pgmjax.contraction.recurrence import any_in_batch
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tracing import in_float64, with_remainders
from pgmjax.core.arrays import Array, constant, is_traced, namespace
from pgmjax.core.matrices import LOG_2PI

# --- Whether the elimination of a square-root form has kept its digits.
#
# QR answers for a form whose columns have each moved by a rounding of their length. That can move the
# answer by a rounding times the looseness: a variable's standard deviation, over what it would be with
# all the others observed. Mostly it moves far less, so a loose form is only suspect.

# How many times a suspect form is eliminated again.
_REPEATS = 3
# Up to this many multiply-adds, suspicion is enough to fail a concrete form, since decimals then decide.
_CHEAP = 2**22


def checked(
    factor: Blocks, form: Quadratic, free: Array, x: Array, noise: Array, want: Want
) -> GaussianMoments:
    """The `moments`, with the variables that have `failed` to keep their digits; or `for_float32`, the suspects."""
    found = moments(factor, form, free, x, noise, want)
    failed, cancelled = _suspects(factor, form, free, want)
    disagree = partial(_disagree, found, factor, form, free, x, want)
    if factor.traced and not want.for_float32:
        wrong = jax.lax.cond(any_in_batch(failed), disagree, lambda: jnp.zeros(found.log_total.shape, bool))
        return found._replace(failed=failed & wrong.any(1)[None, :, None] | cancelled)
    work = x.shape[1] * (factor.schedule.flops + factor.schedule.entries * x.shape[2])
    if factor.xp is np and work > _CHEAP and failed.any():
        failed &= disagree().any(1)[None, :, None]
    return found._replace(failed=failed | cancelled)


def may_cancel(pattern: Pattern, want: Want) -> bool:
    """Whether a derivative is a sum over tied entries, whose terms can be the square of the looseness."""
    return pattern.ties is not None and want.kind != "total"


def _suspects(factor: Blocks, form: Quadratic, free: Array, want: Want) -> tuple[Array, Array]:
    """The (variables, forms, 1) that are too loose for the precision, as one inverse iteration finds them.

    And those that are too loose for a derivative that `may_cancel`, however well their values agree.
    """
    xp, dtype = namespace(form.entries, free), form.entries.dtype
    scales = xp.sqrt(constant(form.diagonal()))[..., None]
    noise = constant(factor.up(irregular(len(free), dtype)[:, None, None] * scales))
    noise = noise / xp.maximum(abs(noise).max(0, keepdims=True, initial=0), np.finfo(dtype).tiny)
    # With noise of length 1, no variable moves by more than its standard deviation.
    noise = noise / xp.sqrt(xp.maximum((noise * noise).sum(0, keepdims=True), 1))
    looseness = abs(constant(factor.down(noise)) * scales)
    tolerance = _tolerance(np.dtype(np.float32) if want.for_float32 else dtype)
    most, free = tolerance / np.finfo(dtype).eps, free[..., None]
    tied = factor.differentiable and may_cancel(form.pattern, want)
    return free & ~(looseness < most / 10), free & (looseness > most**0.5) if tied else np.False_


def _disagree(
    found: GaussianMoments, factor: Blocks, form: Quadratic, free: Array, x: Array, want: Want
) -> Array:
    """The (forms, columns) whose answers change once the entries are rounded differently."""
    dtype, asked = x.dtype, np.array(want.variables, np.intp)
    log_total, log_volume, means, spread, _ = jax.tree.map(constant, found)
    task = Want("variances" if len(asked) else "total", want.variables, want.weighed or factor.traced)

    def again(change: Array) -> GaussianMoments:
        vector, lines = jax.tree.map(constant, (form.vector, form.lines))
        other = Quadratic(form.pattern, constant(form.entries) * change[:, None], vector, lines)
        return moments(Blocks(factor.schedule, other, free, True), other, free, constant(x), None, task)

    def near(own: Array, theirs: Array, scale: Array) -> Array:
        within = abs(theirs - own[None]) <= _tolerance(dtype) * scale[None]
        return within.all(tuple(range(within.ndim - 2)))

    steps = np.random.default_rng(0).integers(-2, 3, (_REPEATS, len(form.entries)))
    changes = (1 + steps * np.finfo(dtype).eps).astype(dtype)
    others = (
        jax.vmap(again)(changes)
        if factor.traced
        else jax.tree.map(lambda *each: np.stack(each), *map(again, changes))
    )
    agree = near(log_total, others.log_total, 1 + abs(log_total) + abs(log_volume))
    if len(asked):
        var = spread if want.kind == "variances" else constant(factor.variances())[asked, :, None]
        agree &= near(var, others.spread, var) & near(means, others.means, abs(means) + var**0.5)
    return ~agree


def _tolerance(dtype: np.dtype) -> float:
    return 1e-6 if dtype == np.float64 else 1e-3


# --- The forms that a trace cannot eliminate in float32, done again in float64.


def rescued(
    found: GaussianMoments,
    want: Want,
    eliminate: Callable[..., GaussianMoments],
    mend: Callable[..., GaussianMoments],
    strict: bool,
    *arrays: Any,
) -> GaussianMoments:
    """What was `found` in float32 or, if any of that is suspect, what `eliminate(*arrays)` gives in float64.

    The forms that fail in that too are left to `mend(moments, *arrays)`. If `strict`, so are all suspects.
    """
    assert found.failed is not None
    suspect, found = found.failed.any() | jnp.isnan(found.log_total).any(), found._replace(failed=None)

    def again(rough: GaussianMoments, *arrays: Any) -> Any:
        exact = eliminate(*arrays)
        failed, exact = exact.failed, exact._replace(failed=None)
        # A form that is suspect in float64 too is still right if the two precisions agree. A TPU has only one.
        agree: Array = np.bool_(exact.log_total.dtype == np.float64 and not strict)
        for own, other in zip(jax.tree.leaves(exact), jax.tree.leaves(rough)):
            near = abs(own - other) <= _tolerance(np.dtype(np.float32)) * (abs(own) + (own.ndim == 2))
            agree &= near.all((*range(own.ndim - 2), -1))[:, None]
        return mend(exact._replace(failed=failed & ~agree[None]), *arrays)

    def parted(own: GaussianMoments, parts: Callable[[Array], tuple[Array, ...]]) -> GaussianMoments:
        """A joint posterior's narrow directions are differences of its numbers, so those keep their remainders."""
        return own._replace(means=parts(own.means), spread=parts(own.spread)) if want.kind == "joint" else own

    def redo() -> Any:
        rough = jax.tree.map(constant, found)
        return in_float64(lambda *own: parted(again(*own), with_remainders), rough, *arrays)

    kept = jax.lax.cond(
        any_in_batch(suspect), redo, lambda: parted(found, lambda a: (a, *[jnp.zeros_like(a)] * 2))
    )
    if want.kind == "joint":
        kept = kept._replace(means=jnp.concatenate(kept.means), spread=jnp.concatenate(kept.spread, 1))
    return kept  # type: ignore[no-any-return]


# --- Elimination in long decimals, for the forms whose digits float64 may not keep.

# The precisions to try. The last is enough for any variances that float64 can hold.
_DIGITS = (80, 240, 720)
# So many digits must be left, after those that the information form loses.
_SPARE = 40

_exactly: Any = np.frompyfunc(Decimal, 1, 1)
_ln: Any = np.frompyfunc(Decimal.ln, 1, 1)


def in_decimals(
    plan: ScalarSteps, form: Quadratic, free: Array, x: Array, noise: Array, want: Want
) -> GaussianMoments:
    """The same as `moments` for a square-root form. If no precision is enough, all is NaN.

    It starts from the form's `lines`, since dividing them in floats would part rows that are parallel.
    The numbers may be under differentiation, if there is one column.
    """
    assert form.lines is not None
    parts, free = [*form.lines, x, *[noise] * (noise is not None)], np.asarray(free)

    def solved(parts: list[Array]) -> tuple[GaussianMoments, bool]:
        exact = Lines(*parts[:3]).form(form.pattern)
        factor = Scalars(plan, exact, free)
        # A pivot that is lost is left as rounding, which makes some variance negative or far too large.
        losses = factor.variances() * exact.diagonal()
        enough = ((factor.spreads[..., 0] >= 0) & (losses < Decimal(10) ** (digits - _SPARE))).all()
        return _moments(factor, exact, free, parts[3], None if noise is None else parts[4], want), enough

    for digits in _DIGITS:
        with _keeping(digits):
            found, enough = solved([_exactly(np.asarray(constant(each))) for each in parts])
        if enough:
            break
    if enough and is_traced(parts):
        ends = np.cumsum([len(each) for each in parts])[:-1]

        def of_one_array(numbers: Array) -> GaussianMoments:
            own = np.split(numbers, ends)
            return solved([*own[:3], *[each[..., None] for each in own[3:]]])[0]

        rows = [jnp.broadcast_to(a.reshape(len(a), -1), (len(a), free.shape[1])) for a in parts]
        return _by_differences(of_one_array, jnp.concatenate(rows), digits, digits)  # type: ignore[no-any-return]
    return jax.tree.map(lambda each: each.astype(float) * (1 if enough else np.nan), found)  # type: ignore[no-any-return]


def _moments(
    factor: Scalars, form: Quadratic, free: Array, x: Array, noise: Array, want: Want
) -> GaussianMoments:
    x = factor.step(x, form.slope(x))
    log_determinant = _ln(np.where(free, factor.spreads[..., 0], _exactly(1)).prod(0))
    log_volume = (log_determinant + _exactly(free.sum(0) * LOG_2PI))[:, None] / 2
    means = None if want.kind == "total" else x[list(want.variables)]
    return GaussianMoments(
        form.exponent(x) + log_volume, log_volume, means, spread_of(factor, x, noise, want)
    )


def _keeping(digits: int) -> Any:
    return localcontext(Context(digits, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[]))


def _by_differences(function: Callable[[Array], Any], numbers: Array, digits: int, places: int) -> Any:
    """A function of (inputs, forms) decimals, on floats. Its derivatives are differences, in yet more digits.

    Their step is so many `places` below every number, and every ratio of two, that its own error is never seen.
    """
    sizes = abs(np.asarray(constant(numbers)))
    shift = places + 2 * int(abs(np.log10(sizes[(sizes > 0) & (sizes < np.inf)])).max(initial=0))

    def jacobian(point: Array) -> Any:
        here, step = function(point), Decimal(10) ** -shift
        check_result_fits(digits * len(point) * sum(each.size for each in jax.tree.leaves(here)))
        moved = [function(point + step * unit[:, None]) for unit in np.eye(len(point), dtype=object)]
        return jax.tree.map(lambda own, *others: (np.stack(others) - own) / step, here, *moved)

    @jax.custom_jvp
    def rounded(point: Array) -> Any:
        with _keeping(digits):
            return jax.tree.map(lambda each: each.astype(float), function(_exactly(np.asarray(point))))

    @rounded.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> Any:
        slopes = _by_differences(jacobian, *primals, digits + shift, places)
        along = jax.tree.map(lambda each: jnp.einsum("i...fc,if->...fc", each, *tangents), slopes)
        return rounded(*primals), along

    return rounded(numbers)
