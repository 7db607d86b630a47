"""Elimination in long decimals, for the forms whose digits float64 may not keep."""

from decimal import Context, Decimal, localcontext
from typing import Any

import numpy as np

from pgmjax.contraction.gaussian.moments import Moments, Want, spread_of
from pgmjax.contraction.gaussian.pattern import Quadratic
from pgmjax.contraction.gaussian.scalars import Scalars, Steps
from pgmjax.core.arrays import Array
from pgmjax.core.matrices import LOG_2PI

# The precisions to try. The last is enough for any variances that float64 can hold.
_DIGITS = (80, 240, 720)
# So many digits must be left, after those that the information form loses.
_SPARE = 40

_exactly: Any = np.frompyfunc(Decimal, 1, 1)
_ln: Any = np.frompyfunc(Context(20, traps=[]).ln, 1, 1)


def in_decimals(plan: Steps, form: Quadratic, free: Array, x: Array, noise: Array, want: Want) -> Moments:
    """The same as `moments` for a square-root form. If no precision is enough, all is NaN."""
    form = Quadratic(form.pattern, _exactly(form.entries), _exactly(form.vector))
    for digits in _DIGITS:
        with localcontext(Context(digits, traps=[])):
            factor = Scalars(plan, form, free)
            # A pivot that is lost is left as rounding, which makes some variance negative or far too large.
            losses = factor.variances() * form.diagonal()
            enough = ((factor.spreads[..., 0] >= 0) & (losses < Decimal(10) ** (digits - _SPARE))).all()
            if enough or digits == _DIGITS[-1]:
                found = _moments(factor, form, free, _exactly(x), noise, want)
                break
    return found if enough else Moments._make(None if each is None else each * np.nan for each in found)


def _moments(factor: Scalars, form: Quadratic, free: Array, x: Array, noise: Array, want: Want) -> Moments:
    x = factor.step(x, form.slope(x))
    log_variances = _ln(np.where(free, factor.spreads[..., 0], 1)).astype(float)
    log_volume = (log_variances + free * LOG_2PI).sum(0)[:, None] / 2
    spread = spread_of(factor, x, None if noise is None else _exactly(noise), want)
    return Moments(
        form.exponent(x).astype(float) + log_volume,
        log_volume,
        None if want.kind == "total" else x[list(want.variables)].astype(float),
        None if spread is None else spread.astype(float),
    )
