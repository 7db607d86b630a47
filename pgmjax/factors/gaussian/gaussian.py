"""The multivariate Gaussian by its moments."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, final

import jax
import numpy as np

from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.contraction.runner.tracing import in_float64, with_remainders
from pgmjax.core.aliases import Assignment, NameOrNames, Seed, TableLike
from pgmjax.core.arrays import (
    Array,
    are_plain,
    check_draws,
    in_numpy,
    is_pandas,
    is_traced,
    namespace,
    nan_where,
    normal,
    traced_dtype,
)
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing
from pgmjax.core.labels import distinct, picked, split
from pgmjax.core.matrices import (
    LOG_2PI,
    SINGULAR,
    apply,
    diagonal,
    identity_like,
    inverse_triangle,
    plus,
    product,
    triangle,
    with_rank,
)
from pgmjax.core.names import Names, as_names
from pgmjax.core.parameters import (
    Axis,
    Found,
    fixed,
    point,
    rank_of,
    read,
    real_array,
    scalar,
)
from pgmjax.factors.gaussian.canonical import CanonicalFactor
from pgmjax.factors.gaussian.forms import (
    Spread,
    block,
    definite_root,
    spread_of,
    symmetric,
    variable_axis,
    vector,
)
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian

if TYPE_CHECKING:
    import networkx as nx


_NO_DENSITY = "the covariance is not positive definite over ({}), so there is no density"
# A traced KL is NaN if rounding may have moved it by more than this share.
_KL_TOLERANCE = 1e-3


_ZERO = {
    "tolerance": """The largest correlation that counts as zero. By default, 1e-10, or 1e-4 in float32."""
}


@final
class Gaussian(Spread):
    """A multivariate Gaussian over named variables. `query` returns one for continuous variables.

    Give exactly one of `cov`, `std` and `var`. The answer to many cases has further axes in front. In a posterior, an
    observed variable has variance 0.

    Args:
        scope: One name or a list of them.
        mean: The mean, whose last axis follows `scope`.
        cov: The covariance matrix, which must be positive definite.
        std: The standard deviation of each variable, if they are independent.
        var: The variance of each variable, if they are independent.

    Example:
        >>> pj.Gaussian(["x", "y"], [0, 0], cov=[[1, 1], [1, 2]]).condition({"x": 3}).mean
        array([3.])
    """

    _leaves, _static = ("mean", "_spread", "_remainders"), ("scope", "_is_root", "labels")
    scope: Names
    mean: Array
    # The covariance, or an R with covariance R'R, which keeps the digits of a narrow direction.
    _spread: Array
    _is_root: bool
    # What float32 rounded off a posterior's mean and R, or nothing. A narrow direction is a difference of those.
    # Each lists the variables twice, and the two add.
    _remainders: tuple[Array, ...]
    # The labels that came with the rows of the mean, if any did. An HMM takes them for its states.
    labels: Found

    def __init__(
        self,
        scope: NameOrNames,
        mean: TableLike,
        *,
        cov: TableLike | None = None,
        std: TableLike | None = None,
        var: TableLike | None = None,
    ) -> None:
        scope = distinct(scope, "a Gaussian")
        if sum(each is not None for each in (cov, std, var)) != 1:
            raise ModelError(f"the Gaussian on ({listing(scope)}) needs exactly one of cov=, std= and var=")
        rows = None
        if not are_plain(mean, cov, std, var):
            rows, mean, cov, std, var = _by_label(scope, mean, cov, std, var)
        if cov is None:
            spread, is_std = spread_of(std, var, f"the Gaussian on ({listing(scope)})")
            with np.errstate(over="ignore"):
                var = vector(spread * abs(spread) if is_std else spread, scope, "the variance")[..., None]
            check_result_fits(
                4 * var.size * len(scope), "the covariance", "A GMRF can hold it as a sparse matrix."
            )
            cov = var * with_rank(np.eye(len(scope), dtype=var.dtype), var.ndim)
        cov = symmetric(cov, scope, "the covariance")
        root = definite_root(cov, scope, _NO_DENSITY)
        if is_traced(cov):
            cov = nan_where(jax.numpy.isnan(root).any((-2, -1), keepdims=True), cov)
        self.__dict__.update(self.of(scope, _matched(vector(mean, scope, "the mean"), cov), cov).__dict__)
        if rows:
            self.__dict__.update(index=rows, labels=(rows,))

    @classmethod
    def of(
        cls, scope: Names, mean: Array, spread: Array, is_root: bool = False, remainders: Sequence[Array] = ()
    ) -> "Gaussian":
        """A Gaussian from parts that are known to be valid. The spread broadcasts against the mean."""
        spread = with_rank(spread, mean.ndim + 1)
        rest = tuple(map(with_rank, remainders, (mean.ndim, mean.ndim + 1)))
        return cls._of(scope=scope, mean=mean, _spread=spread, _remainders=rest, _is_root=is_root, labels=())

    @classmethod
    def from_information(cls, scope: NameOrNames, information: TableLike, potential: TableLike) -> "Gaussian":
        """Build the Gaussian whose density is in proportion to exp(h·x - x'Jx/2).

        Args:
            scope: One name or a list of them.
            information: The positive definite matrix J, which is the inverse of the covariance.
            potential: The vector h, which is J times the mean.

        Returns:
            The `Gaussian`.
        """
        scope = distinct(scope, "a Gaussian")
        matrix = symmetric(information, scope, "the information matrix")
        complaint = "the information matrix is not positive definite over ({}), so there is no density"
        root = inverse_triangle(definite_root(matrix, scope, complaint)).mT
        potential = _matched(vector(potential, scope, "the potential"), matrix)
        return cls.of(scope, apply(root.mT, apply(root, potential)), root, True)

    @property
    def cov(self) -> Array:
        """The covariance matrix."""
        return self._for_all(product(self._spread.mT, self._spread) if self._is_root else self._spread)

    @property
    def information(self) -> Array:
        """The information (precision) matrix, which is the inverse of the covariance."""
        inverse = inverse_triangle(self._upper())
        return self._for_all(product(inverse, inverse.mT))

    @property
    def potential(self) -> Array:
        """The information matrix times the mean."""
        inverse = inverse_triangle(self._upper())
        return apply(inverse, apply(inverse.mT, self.mean))

    @property
    def partial_correlations(self) -> Array:
        """The matrix of correlations between each two variables, given all the others."""
        scaled = _correlations(self.information)
        return 2 * identity_like(scaled) - scaled

    def __repr__(self) -> str:
        if not (shape := getattr(self.mean, "shape", ())) or np.prod(shape) * shape[-1] > 256:
            return f"<Gaussian on {self.scope}: a mean of shape {shape}>"
        shown = [
            np.array2string(a, precision=6, threshold=64) if isinstance(a, np.ndarray) else a
            for a in (self.mean, self.cov)
        ]
        return f"Gaussian({self.scope}, {shown[0]}, cov={shown[1]})"

    def marginal(self, variables: NameOrNames) -> "Gaussian":
        """Integrate out all but some of the variables.

        Args:
            variables: One name or a list of them.

        Returns:
            Their `Gaussian`, in that order.
        """
        kept, _ = split(self.scope, variables)
        spread = self._spread[..., kept] if self._is_root else block(self._spread, kept, kept)
        remainders = [each[..., np.append(kept, kept + len(self.scope))] for each in self._remainders]
        return self.of(picked(self.scope, kept), self.mean[..., kept], spread, self._is_root, remainders)

    def condition(self, given: Assignment) -> "Gaussian":
        """Condition on the values of some variables.

        Args:
            given: A dict from variables to numbers, or to arrays of them for many cases.

        Returns:
            The `Gaussian` of the other variables.
        """
        seen, others, values = fixed(self.scope, given)
        ordered, k = self.marginal(picked(self.scope, np.append(seen, others))), len(seen)

        def conditioned(own: Gaussian, values: Array) -> Gaussian:
            whole = own._whole()
            upper = whole._upper(k)
            whitened = apply(inverse_triangle(upper[..., :k, :k]).mT, plus(values, -whole.mean[..., :k]))
            mean, root = plus(whole.mean[..., k:], apply(upper[..., :k, k:].mT, whitened)), upper[..., k:, k:]
            remainders: Sequence[Array] = ()
            if own._remainders and is_traced(root):
                (mean, root), *rest = zip(*map(with_remainders, (mean, root)))
                remainders = [jax.numpy.concatenate(both, -1) for both in zip(*rest)]
            return self.of(picked(self.scope, others), mean, root, True, remainders)

        return in_float64(conditioned, ordered, values) if self._remainders else conditioned(ordered, values)

    def log_density(self, x: TableLike) -> Array:
        """The logarithm of the density.

        Args:
            x: Values whose last axis follows `scope`; or a dict of some variables' values, in which case the rest are
                integrated out.

        Returns:
            ln p(x): a float, or an array for many points.
        """
        if (keys := getattr(x, "keys", None)) and len(keys()) < len(self.scope):
            return self.marginal(list(keys())).log_density(x)
        upper, x = self._upper(), point(self.scope, x)
        check_result_fits(4 * prod(np.broadcast_shapes(x.shape, self.mean.shape)))
        whitened = apply(inverse_triangle(upper).mT, plus(x, -self.mean))
        return scalar(plus((whitened * whitened).sum(-1) / -2, -_log_volume(upper)))

    @documented
    def sample(self, n: int, *, seed: Seed) -> Array:
        """Independent draws.

        Args:
            n: How many draws to make.

        Returns:
            An array of shape (..., n, variables).
        """
        root = self._spread if self._is_root else self._spread**0.5 if len(self.scope) == 1 else self._upper()
        shape = (*self.mean.shape[:-1], check_draws(n), root.shape[-2])
        check_result_fits(3 * prod(shape), "the draws", "Ask for fewer at a time.")
        return self.mean[..., None, :] + product(normal(seed, shape, self.mean, root), root)

    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        entropy = _log_volume(self._upper()) + len(self.scope) / 2
        return scalar(namespace(entropy).broadcast_to(entropy, self.mean.shape[:-1]))

    def kl(self, other: "Gaussian") -> Array:
        """The Kullback-Leibler divergence KL(self ‖ other).

        Args:
            other: Another Gaussian on the same variables, in any order.

        Returns:
            The divergence, in nats.
        """
        if not isinstance(other, Gaussian) or set(other.scope) != set(self.scope):
            raise ModelError(f"the KL divergence needs another Gaussian on ({listing(self.scope)})")
        # A traced root was rounded when it was found, whatever is done with it now.
        rounded = [
            g._is_root and not g._remainders and traced_dtype(g._spread) == np.float32 for g in (self, other)
        ]
        return scalar(in_float64(partial(Gaussian._kl, rounded=rounded), self, other.marginal(self.scope)))

    def _kl(self, other: "Gaussian", rounded: list[bool]) -> Array:
        self, other = self._whole(), other._whole()
        uppers = self._upper(), other._upper()
        ratio = product(uppers[0], inverse_triangle(uppers[1]))
        xp = namespace(*uppers, other.mean, self.mean)
        spread = ((ratio * ratio).sum((-2, -1)) - len(self.scope)) / 2 - _log_volume(uppers[0])
        for each, upper, is_rounded in zip((self, other), uppers, rounded):
            if is_rounded or traced_dtype(upper) == np.float32:
                condition = product(abs(upper), abs(inverse_triangle(upper))).max((-2, -1), initial=0)
                error = condition ** (1 if each._is_root else 2) * np.finfo(np.float32).eps
                mark = nan_where(error > _KL_TOLERANCE, 1).astype(spread.dtype)
                spread = spread * with_rank(mark, spread.ndim)
        return plus(spread, -xp.asarray(other.log_density(self.mean)))

    @documented(_ZERO)
    def independent(
        self,
        x: NameOrNames,
        y: NameOrNames,
        given: NameOrNames | Mapping[Any, Any] = (),
        *,
        tolerance: float | None = None,
    ) -> Array:
        """Whether two sets of variables are independent, given some others.

        Args:
            x: One name or a list of them.
            y: Another name or list.
            given: The variables to condition on. Of a dict, only the keys matter.

        Returns:
            Whether every conditional correlation between `x` and `y` is zero.
        """
        x, y, given = as_names(x), as_names(y), as_names(list(given) if isinstance(given, Mapping) else given)
        if shared := {*x} & {*y} | {*x, *y} & {*given}:
            raise EvidenceError(f"x, y and given must not overlap, but share {listing(shared)}")
        cov = self.marginal(x + y + given).condition(dict.fromkeys(given, 0.0)).cov
        across = _correlations(cov)[..., : len(x), len(x) :]
        return scalar((abs(across) <= _tolerance(tolerance, cov)).all((-2, -1)))

    @documented(_ZERO)
    def to_graph(self, *, tolerance: float | None = None) -> "nx.Graph":
        """The minimal undirected I-map.

        Returns:
            A networkx graph that joins the variables whose partial correlation is not zero.
        """
        import networkx as nx

        partial = self._one("a graph").partial_correlations
        graph = nx.Graph()
        graph.add_nodes_from(self.scope)
        pairs = np.argwhere(np.triu(abs(partial) > _tolerance(tolerance, partial), 1))
        graph.add_edges_from(picked(self.scope, pair) for pair in pairs)
        return graph

    @documented(_ZERO)
    def to_cpds(
        self, order: NameOrNames | None = None, *, tolerance: float | None = None
    ) -> list[LinearGaussian]:
        """The same distribution as the CPDs of a minimal Bayesian network.

        Args:
            order: All the variables, in an order in which parents come before their children. By default, the scope.

        Returns:
            A `LinearGaussian` for each variable, in that order.
        """
        ordered = self._one("a network").marginal(self.scope if order is None else order)
        if len(ordered.scope) != len(self.scope):
            raise EvidenceError(f"the order must name each of {listing(self.scope)}")
        # Column i of this holds the regression of variable i on those before it, over its residual's std.
        inverse, cpds = inverse_triangle(ordered._upper()), []
        squares = (inverse * inverse).cumsum(1)
        for i, child in enumerate(ordered.scope):
            partial = abs(inverse[:i, i]) / np.sqrt(squares[:i, i])
            parents = np.flatnonzero(partial > _tolerance(tolerance, inverse))
            weights = -inverse[parents, i] / inverse[i, i]
            intercept, std = ordered.mean[i] - weights @ ordered.mean[parents], 1 / abs(inverse[i, i])
            cpds.append(
                LinearGaussian(
                    child, picked(ordered.scope, parents), intercept=intercept, weights=weights, std=std
                )
            )
        return cpds

    def to_factor(self) -> CanonicalFactor:
        """The density as a `CanonicalFactor`."""
        at_zero = namespace(self.mean, self._spread).asarray(self.log_density(np.zeros(len(self.scope))))
        return CanonicalFactor.of(self.scope, self.information, self.potential, at_zero)

    def _components(self) -> tuple[Array, Array, Array]:
        return np.ones(self.mean.shape), self.mean, self.var

    def _upper(self, first: int | None = None) -> Array:
        """An upper triangle U with covariance U'U. The `first` variables, or all, must have a density."""
        if not self._is_root:
            return definite_root(self._spread, self.scope, _NO_DENSITY)
        if self._remainders:
            return in_float64(lambda own: own._whole()._upper(first), self)
        upper = triangle(self._spread)
        flat = abs(diagonal(upper)) <= SINGULAR * np.finfo(upper.dtype).eps * abs(upper).max(-2, initial=0)
        if not is_traced(flat) and flat[..., :first].any():
            raise ModelError(_NO_DENSITY.format(self.scope[np.argwhere(flat[..., :first])[0][-1]]))
        if traced_dtype(upper) == np.float64:
            return upper * nan_where(flat[..., :first].any(-1), 1)[..., None, None]
        return upper

    def _whole(self) -> "Gaussian":
        """The same with its remainders added back. A traced one must be in float64 already."""
        if not self._remainders:
            return self
        arrays, size = [self.mean, self._spread, *self._remainders], len(self.scope)
        wide = arrays if is_traced(arrays) else [in_numpy(each).astype(float) for each in arrays]
        mean, root = (a + (b[..., :size] + b[..., size:]) for a, b in zip(wide, wide[2:]))
        return self.of(self.scope, mean, root, True)

    def _for_all(self, matrix: Array) -> Array:
        shape = (*self.mean.shape, len(self.scope))
        return matrix if matrix.shape == shape else namespace(matrix).broadcast_to(matrix, shape)

    def _one(self, result: str) -> "Gaussian":
        if is_traced(self) or self.mean.ndim > 1:
            raise ModelError(f"{result} is read from the numbers of one Gaussian, which must not be traced")
        return self


def _by_label(scope: Names, mean: Any, cov: Any, std: Any, var: Any) -> tuple[Any, ...]:
    """The labels of the mean's rows, which may be the states of an HMM, and all four as arrays in one order."""
    axis = variable_axis(scope)
    mean, found = read(mean, "the mean", _axes(mean, Axis(None), [axis]))
    rows = found[0] if len(found) > 1 else None
    stack = rows and Axis("the rows of the mean", tuple(rows))
    spreads = [
        None if given is None else real_array(given, name, *_axes(given, stack, [axis] * rank))
        for name, given, rank in (("the covariance", cov, 2), ("std", std, 1), ("var", var, 1))
    ]
    return rows, mean, *spreads


def _axes(given: Any, stack: Any, own: list[Axis]) -> list[Axis]:
    """The axes of a parameter: its `own`, and before them those of the `stack` if it is labelled and has more."""
    stacked = stack and (is_pandas(given, "DataFrame") or isinstance(given, Mapping))
    if stacked and is_pandas(given, "DataFrame"):
        stacked = len(own) == 1 or given.index.nlevels > given.columns.nlevels
    elif stacked:
        stacked = (rank_of(list(given.values())) or 0) > len(own)
    return [stack, *own] if stacked else own


def _matched(mean: Array, matrix: Array) -> Array:
    try:
        return namespace(mean).broadcast_to(mean, np.broadcast_shapes(mean.shape, matrix.shape[:-1]))
    except ValueError:
        raise ModelError(f"vectors of shape {mean.shape} do not go with matrices of {matrix.shape}") from None


def _log_volume(upper: Array) -> Array:
    return namespace(upper).log(abs(diagonal(upper))).sum(-1) + upper.shape[-1] * LOG_2PI / 2


def _correlations(matrix: Array) -> Array:
    # A constant is correlated with nothing.
    scales = (diagonal(matrix) + (diagonal(matrix) == 0)) ** 0.5
    return matrix / scales[..., None] / scales[..., None, :]


def _tolerance(given: float | None, like: Array) -> float:
    return given if given is not None else 1e-10 if like.dtype == np.float64 else 1e-4
