"""Gaussian factors in canonical form, and their algebra."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, final

import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import ArrayLike, Assignment, NameOrNames, TableLike
from pgmjax.core.arrays import (
    Array,
    namespace,
)
from pgmjax.core.errors import ModelError, listing
from pgmjax.core.labels import distinct, picked, split
from pgmjax.core.matrices import (
    LOG_2PI,
    add_at,
    apply,
    diagonal,
    inverse_triangle,
    plus,
    product,
)
from pgmjax.core.module import Module
from pgmjax.core.names import Names
from pgmjax.core.parameters import (
    fixed,
    point,
    scalar,
)
from pgmjax.factors.gaussian.forms import (
    block,
    definite_root,
    finite,
    symmetric,
    vector,
)

if TYPE_CHECKING:
    from pgmjax.factors.gaussian.gaussian import Gaussian


@final
class CanonicalFactor(Module):
    """A Gaussian factor in canonical (information) form: exp(g + h·x - x'Jx/2).

    `f * g` and `f / g` align two factors by variable. The arguments are kept as attributes of the same names.

    Args:
        scope: One name or a list of them.
        information: The symmetric matrix J, which may be singular or indefinite.
        potential: The vector h. By default, zeros.
        log_scale: The number g.

    Example:
        >>> f = pj.CanonicalFactor(["x", "y"], [[2, -1], [-1, 1]], [1, 0])
        >>> f.integrate_out("x").information.round(6)
        array([[0.5]])
    """

    _leaves, _static = ("information", "potential", "log_scale"), ("scope",)
    scope: Names
    information: Array
    potential: Array
    log_scale: Array

    def __init__(
        self,
        scope: NameOrNames,
        information: TableLike,
        potential: TableLike | None = None,
        log_scale: ArrayLike = 0.0,
    ) -> None:
        self.__dict__["scope"] = scope = distinct(scope, "a factor")
        potential = np.zeros(len(scope)) if potential is None else potential
        self.__dict__.update(
            information=symmetric(information, scope, f"{self.title()}: the information matrix"),
            potential=vector(potential, scope, f"{self.title()}: the potential"),
            log_scale=finite(log_scale, f"{self.title()}: log_scale"),
        )
        if (self.information.ndim, self.potential.ndim, self.log_scale.ndim) != (2, 1, 0):
            raise ModelError(f"{self.title()} takes one matrix, one vector and one number")

    @classmethod
    def of(cls, scope: Names, information: Array, potential: Array, log_scale: Array) -> "CanonicalFactor":
        """A factor from parts that are known to be valid."""
        return cls._of(scope=scope, information=information, potential=potential, log_scale=log_scale)

    @classmethod
    def from_energy(cls, terms: Mapping[Any, Any]) -> "CanonicalFactor":
        """Build the factor exp(-energy) from a quadratic energy.

        Args:
            terms: A dict from each tuple of up to two variables to the coefficient of their product. The energy
                x² - 2xy + y + 3 is `{("x", "x"): 1, ("x", "y"): -2, ("y",): 1, (): 3}`.

        Returns:
            The factor, with the variables as they first appear.
        """
        if not isinstance(terms, Mapping) or any(not isinstance(key, tuple) or len(key) > 2 for key in terms):
            raise ModelError("an energy is a dict whose keys are tuples of no, one or two variables")
        scope = Names(dict.fromkeys(name for key in terms for name in key))
        check_result_fits(4 * len(scope) ** 2, "the factor's matrix", "A GMRF can hold it as a sparse one.")
        units = dict(zip(scope, np.eye(len(scope))))
        information, potential, log_scale = np.zeros((len(scope),) * 2), np.zeros(len(scope)), np.zeros(())
        for key, given in terms.items():
            if (coefficient := finite(given, f"the coefficient of {key}")).ndim:
                raise ModelError(f"the coefficient of {key} must be one number")
            if len(key) == 2:
                pair = np.outer(units[key[0]], units[key[1]])
                information = information + coefficient * (pair + pair.T)
            elif key:
                potential = potential - coefficient * units[key[0]]
            else:
                log_scale = -coefficient
        return cls(scope, information, potential, log_scale)

    def title(self) -> str:
        """How messages refer to this factor."""
        return f"the factor on ({listing(self.scope)})"

    def __repr__(self) -> str:
        if getattr(self.information, "size", 0) > 256:
            return f"<CanonicalFactor on {self.scope}>"
        return f"CanonicalFactor({self.scope}, {self.information}, {self.potential}, {self.log_scale})"

    def log_value(self, x: TableLike) -> Array:
        """The logarithm of the factor at a point.

        Args:
            x: Values whose last axis follows `scope`, or a dict with a value for each variable.

        Returns:
            A float, or an array for many points.
        """
        x = point(self.scope, x)
        return scalar(plus(self.log_scale, _dot(x, plus(self.potential, apply(self.information, x) / -2))))

    def __mul__(self, other: "CanonicalFactor") -> "CanonicalFactor":
        """The product, aligned by variable."""
        return self._combined(other, 1)

    def __truediv__(self, other: "CanonicalFactor") -> "CanonicalFactor":
        """The quotient, aligned by variable."""
        return self._combined(other, -1)

    def reduce(self, given: Assignment) -> "CanonicalFactor":
        """Fix the values of some variables.

        Args:
            given: A dict from variables to numbers.

        Returns:
            The factor of the other variables.
        """
        b, a, x = fixed(self.scope, given)
        matrix = self.information
        potential = plus(self.potential[..., a], -apply(block(matrix, a, b), x))
        gain = _dot(x, plus(self.potential[..., b], apply(block(matrix, b, b), x) / -2))
        return self.of(picked(self.scope, a), block(matrix, a, a), potential, plus(self.log_scale, gain))

    def integrate_out(self, variables: NameOrNames) -> "CanonicalFactor":
        """Integrate over some variables.

        Args:
            variables: One name or a list of them.

        Returns:
            The factor of the other variables. If there are none, its `log_scale` is the logarithm of the integral.

        Raises:
            ModelError: The matrix is not positive definite over those variables, so the integral diverges.
        """
        b, a = split(self.scope, variables)
        complaint = f"the integral of {self.title()} diverges: it is not positive definite over ({{}})"
        upper = definite_root(block(self.information, b, b), picked(self.scope, b), complaint)
        inverse = inverse_triangle(upper).mT
        across, own = product(inverse, block(self.information, b, a)), apply(inverse, self.potential[..., b])
        log_det = namespace(upper).log(diagonal(upper)).sum(-1)
        return self.of(
            picked(self.scope, a),
            block(self.information, a, a) - product(across.mT, across),
            plus(self.potential[..., a], -apply(across.mT, own)),
            plus(self.log_scale, (_dot(own, own) + len(b) * LOG_2PI) / 2, -log_det),
        )

    def normalize(self) -> "Gaussian":
        """The factor divided by its integral, as a `Gaussian`. The matrix must be positive definite."""
        # `Gaussian` is built on this file, so it is looked up only when it is needed.
        gaussian: type[Gaussian] = import_module("pgmjax").Gaussian
        return gaussian.from_information(self.scope, self.information, self.potential)

    def _combined(self, other: "CanonicalFactor", sign: int) -> "CanonicalFactor":
        if not isinstance(other, CanonicalFactor):
            raise ModelError(
                f"{self.title()} combines with another CanonicalFactor, not a {type(other).__name__}"
            )
        scope = Names(dict.fromkeys(self.scope + other.scope))
        return self.of(scope, *[plus(a, sign * b) for a, b in zip(self._over(scope), other._over(scope))])

    def _over(self, scope: Names) -> tuple[Array, Array, Array]:
        """The numbers, padded with zeros to a scope that contains its own."""
        at = np.array([self.scope.index(name) if name in self.scope else -1 for name in scope], np.intp)
        return (
            block(_padded(self.information, 2), at, at),
            _padded(self.potential, 1)[..., at],
            self.log_scale,
        )


def _padded(array: Array, axes: int) -> Array:
    return namespace(array).pad(array, [(0, 0)] * (array.ndim - axes) + [(0, 1)] * axes)


def _dot(a: Array, b: Array) -> Array:
    return apply(a[..., None, :], b)[..., 0]


def assembled(
    factors: Sequence[CanonicalFactor], numbers: dict[Any, int]
) -> tuple[Array, Array, Array, Array, Array]:
    """The product of some factors: its matrix's entries, rows and columns, its potential, and their log scales."""
    xp = namespace(*[each for f in factors for each in (f.information, f.potential, f.log_scale)])
    scopes = [[numbers[name] for name in factor.scope] for factor in factors]
    rows, columns = np.array([(i, j) for s in scopes for i in s for j in s], np.intp).reshape(-1, 2).T
    own = xp.concatenate([factor.potential for factor in factors])
    potential = add_at(
        xp.zeros(len(numbers), own.dtype), np.array([i for s in scopes for i in s], np.intp), own
    )
    entries = xp.concatenate([factor.information for factor in factors], axis=None)
    return entries, rows, columns, potential, xp.stack([factor.log_scale for factor in factors])
