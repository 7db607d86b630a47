"""What a factorised quadratic form gives: its integral, and the moments of the Gaussian that it makes."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import numpy as np

from pgmjax.contraction.gaussian.factorise import Blocks, Scalars
from pgmjax.contraction.gaussian.pattern import Quadratic
from pgmjax.contraction.recurrence import unless_any
from pgmjax.core.arrays import Array, constant, namespace, nan_where
from pgmjax.core.matrices import LOG_2PI, SINGULAR, with_rank

# The longest step that polishes a mean, in standard deviations.
_POLISH = 1e-7
# A mean that is this many of the least noise's standard deviations from zero takes a second step.
_FAR, _FAR_IN_FLOAT32 = 1e5, 256


class Want(NamedTuple):
    """What to find beside the integral, and of which variables."""

    kind: Literal["total", "means", "variances", "joint", "sample"] = "total"
    variables: tuple[int, ...] = ()
    # Whether the integral is of any use. If not, it may be given as 0.
    weighed: bool = True
    # Whether float32's digits are enough, whatever the dtype. The caller then sees to the forms that have `failed`.
    for_float32: bool = False


class GaussianMoments(NamedTuple):
    """Each array ends in two axes, of forms and of rows. One that all rows share may have a single row."""

    log_total: Array
    # The part of that which is due to the spread: ln det(2π covariance) / 2.
    log_volume: Array
    # (variables,), with observed values in their places.
    means: Array | None = None
    # Variances (variables,); or R with covariance R'R, (all variables, variables); or a draw (variables,).
    # For R in a float32 trace, it and the means list the variables twice more, for what rounding took off.
    spread: Array | None = None
    # (all variables,): those along which an information form diverges, or a square-root form may lose its digits.
    failed: Array | None = None


def moments(
    factor: Blocks | Scalars, form: Quadratic, free: Array, x: Array, noise: Array, want: Want
) -> GaussianMoments:
    """`x` holds the observed values, and zeros where variables are `free`."""
    xp = namespace(form.entries, x)
    x, exponent = _peak(factor, form, x)
    means = None if want.kind == "total" else x[_places(want, len(x))]
    spread = spread_of(factor, x, noise, want)
    if xp is np and form.pattern.height is not None and not want.weighed:
        return GaussianMoments(np.zeros(x.shape[1:]), np.zeros(x.shape[1:]), means, spread)
    log_scales = factor.log_scales()
    log_volume = (log_scales.sum(0) + free.sum(0, dtype=x.dtype) * (LOG_2PI / 2))[:, None]
    result = GaussianMoments(exponent() + log_volume, log_volume, means, spread)
    if form.pattern.height is not None:
        return result
    diverging = _diverging(factor, form, free, log_scales)[..., None]
    return marked(result, diverging.any(0))._replace(failed=diverging)


def spread_of(factor: Blocks | Scalars, mean: Array, noise: Array, want: Want) -> Array:
    """The `spread` of the `Moments` that are wanted."""
    asked = _places(want, len(mean))
    if want.kind == "variances":
        return factor.variances()[asked][..., None]
    if want.kind == "joint":
        numbers = np.arange(len(mean))
        units = (numbers[:, None, None] == numbers[asked]).astype(mean.dtype)
        return factor.up(namespace(mean).asarray(units)).swapaxes(1, 2)[..., None]
    return None if noise is None else (mean + factor.down(noise))[asked]


def marked(found: GaussianMoments, wrong: Array) -> GaussianMoments:
    """NaN in some (forms, rows). As a factor, it marks the derivative as well as the value."""
    mark = nan_where(wrong, 1).astype(found.log_total.dtype)
    return GaussianMoments._make(
        None if each is None else each * with_rank(mark, each.ndim) for each in found
    )


def irregular(size: int, dtype: np.dtype) -> Array:
    """A start for inverse iteration, which no symmetry of a model makes orthogonal to its answer."""
    return (1.5 + np.sin(np.arange(size) ** 2.0)).astype(dtype)


def _places(want: Want, size: int) -> Array:
    return slice(None) if want.variables == tuple(range(size)) else np.array(want.variables, np.intp)


def _peak(factor: Blocks | Scalars, form: Quadratic, x: Array) -> tuple[Array, Callable[[], Array]]:
    """The mean, and how to get the exponent there: from small residuals, and not as the difference of large numbers."""
    if not (isinstance(factor, Blocks) and factor.roots):
        x = factor.step(x, form.slope(x))
        if form.pattern.height is not None and (namespace(x) is not np or _is_far(form, x)):
            x = factor.step(x, form.slope(x))
        return x, lambda: form.exponent(x)
    whitened, squares = factor.project(start := constant(form.residual(x)))
    x, exponent = x + constant(factor.down(whitened)), squares / -2
    x, residual = _refined(factor, form, x) if form.lines and x.dtype == np.float32 else (x, form.residual(x))
    # A step of Newton's method polishes the mean, unless it is so long that it can only be the slope's rounding.
    step = constant(factor.up(form.transposed_times(residual)))
    step = factor.xp.where((step * step).sum(0, keepdims=True) < _POLISH**2, step, 0)
    if not factor.traced:
        return x + factor.down(step), lambda: exponent
    whitened, squares = factor.project(constant(residual))
    nearer = (constant(residual) ** 2).sum(0) < (start**2).sum(0)
    x, exponent = x + constant(factor.down(step)), factor.xp.where(nearer, squares / -2, exponent)
    if not factor.differentiable:
        return x, lambda: exponent
    # The rounding of x is in its residuals, and would be magnified in derivatives, so it is projected out.
    residual = residual - form.times(constant(factor.down(whitened)))
    moved = factor.down(_step_of_derivatives(factor, form, residual))
    varied = _variation(((residual - form.times(moved)) ** 2).sum(0) / -2)
    return x + moved, lambda: exponent + varied


def _refined(factor: Blocks, form: Quadratic, x: Array) -> tuple[Array, Array]:
    """The mean and its residuals. Far from zero, one step leaves it many roundings off, and they cancel."""
    held, near = factor.held(), constant(x)
    still = Quadratic(form.pattern, *jax.tree.map(constant, form[1:]))
    far = abs(near).max(initial=0) * abs(still.entries).max(initial=0) > _FAR_IN_FLOAT32

    def step() -> Array:
        return held.down(held.project(still.exact_residual(near, np.True_))[0])

    x = x + unless_any(far, factor.xp.zeros_like(near), step)
    return x, form.exact_residual(x, far)


def _step_of_derivatives(factor: Blocks, form: Quadratic, residual: Array) -> Array:
    """C' times the variation of the slope A'r: zero, but with the mean's derivatives.

    Its largest term is A' times the variation of r. To first order QR gives that without squaring A.
    """
    held, change = constant(form.entries), _variation(residual)
    large = form._replace(entries=held).transposed_times(change)
    small = form._replace(entries=form.entries - held).transposed_times(residual)
    return factor.project(change)[0] + factor.up(small) + (factor.up(large) - factor.held().up(large))


def _is_far(form: Quadratic, x: Array) -> bool:
    return bool(max(x.max(initial=0), -x.min(initial=0)) * abs(form.entries).max(initial=0) > _FAR)


def _variation(array: Array) -> Array:
    return array - constant(array)


def _diverging(factor: Blocks | Scalars, form: Quadratic, free: Array, log_scales: Array) -> Array:
    """The variables whose pivots failed, or which move along a direction that has next to no curvature.

    Rounding can leave a singular matrix with positive pivots. One inverse iteration finds it out.
    """
    xp = namespace(form.entries, free)
    scales = xp.sqrt(abs(constant(form.diagonal())))
    start = irregular(len(free), scales.dtype)[:, None] * free
    moved = constant(factor.down(factor.up((start * scales)[..., None])))[..., 0] * scales
    rounding = SINGULAR * np.finfo(scales.dtype).eps
    flat = (start * moved).sum(0, keepdims=True) < rounding * (moved * moved).sum(0, keepdims=True)
    along = abs(moved) > 0.1 * abs(moved).max(0, keepdims=True, initial=0)
    return ~xp.isfinite(log_scales) | (flat & along)
