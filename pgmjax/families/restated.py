"""The same distributions under other natural parameters."""

from typing import Any, final

from pgmjax.core.arrays import Array
from pgmjax.factors.feature_matrix import Sparse
from pgmjax.families.family import Family
from pgmjax.families.inversion import moved


@final
class Restated(Family):
    """A family whose parameters `matrix` takes to those of another, and whose statistic comes back by its transpose.

    It is what remains when redundancy is removed, and what a product of one family with itself is.
    """

    _family: Family
    _matrix: Sparse
    _transpose: Sparse

    def __init__(self, family: Family, matrix: Sparse, inside: Array) -> None:
        self.__dict__.update(
            size=len(inside),
            shape=family.shape,
            _has_base=family._has_base,
            _points=family._points,
            _inside=inside,
            _family=family,
            _matrix=matrix,
            _transpose=Sparse(matrix.columns, matrix.rows, matrix.values, len(inside)),
        )

    def _there(self, eta: Array) -> Array:
        return moved(self._matrix, eta)

    def _terms(self, x: Array) -> tuple[Array, Array]:
        statistic, log_base = self._family._terms(x)
        return moved(self._transpose, statistic), log_base

    def _log_z(self, eta: Array) -> Array:
        return self._family._log_z(self._there(eta))

    def _contains(self, eta: Array) -> Array:
        return self._family._contains(self._there(eta))

    def _log_partition(self, eta: Array) -> Array:
        return self._family._log_partition(self._there(eta))

    def _to_mean(self, eta: Array) -> Array:
        return moved(self._transpose, self._family._to_mean(self._there(eta)))

    def _fisher(self, eta: Array) -> Array:
        return moved(self._transpose, moved(self._transpose, self._family._fisher(self._there(eta))).mT)

    def _log_density(self, eta: Array, x: Array) -> Array:
        return self._family._log_density(self._there(eta), x)

    def _entropy(self, eta: Array) -> Array:
        return self._family._entropy(self._there(eta))

    def _kl(self, eta: Array, other: Array) -> Array:
        return self._family._kl(self._there(eta), self._there(other))

    def _moments(self, eta: Array) -> tuple[Array, Array] | None:
        return self._family._moments(self._there(eta))

    def _mode(self, eta: Array) -> Array:
        return self._family._mode(self._there(eta))

    def _sample(self, eta: Array, shape: tuple[int, ...], random: Any) -> Array:
        return self._family._sample(self._there(eta), shape, random)
