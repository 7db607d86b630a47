"""Models that are a list of factors. What the factors are decides the engine, and not the model's class."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, final

import numpy as np

from pgmjax.analysis import gaussian_information
from pgmjax.analysis.information import Signed
from pgmjax.core.arrays import Array, is_traced
from pgmjax.core.caching import lazy
from pgmjax.core.errors import ModelError, counted
from pgmjax.core.labels import Domain
from pgmjax.core.names import Name, Names
from pgmjax.factors.compact.base import CompactCPD
from pgmjax.factors.compact.labelled import Kind
from pgmjax.factors.cpd import kinds_of
from pgmjax.factors.gaussian.canonical import CanonicalFactor, assembled
from pgmjax.factors.gaussian.forms import finite, upper_triangle
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.block import Block, assemble
from pgmjax.factors.tables.factor import Table
from pgmjax.inference.continuous.elimination import GaussianElimination
from pgmjax.inference.continuous.joint import GaussianField, Joint, Triangle
from pgmjax.inference.engine import Engine
from pgmjax.inference.evidence import Evidence, Variables
from pgmjax.inference.joints import product_of
from pgmjax.inference.planned import Contraction
from pgmjax.inference.product import Product, Structure
from pgmjax.models.model import Model


class Contents(ABC):
    """What such a model holds: `parameters`, which are its children as a pytree, and all that is `static`.

    The constructor takes those two, as they come back from JAX, and checks nothing.
    """

    variables: Variables

    def __init__(self, static: Any, parameters: Sequence[Any]) -> None:
        self.static, self.parameters = static, parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.static, self.parameters)

    @property
    @abstractmethod
    def engine(self) -> Engine: ...

    @property
    def factors(self) -> Sequence[Any]:
        return tuple(self.parameters)

    @property
    def scopes(self) -> Iterable[Sequence[Name]]:
        """The variables of each factor, with a CPD's child last."""
        return [factor.scope for factor in self.factors]

    @property
    def names(self) -> Sequence[str]:
        """How a user reads each of the parameters from the model."""
        return [f"factors[{at}]" for at in range(len(self.parameters))]

    @abstractmethod
    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        """What `frozen=` calls each leaf, and its kind."""


class ContinuousContents(Contents):
    """Factors of which some have continuous variables."""

    @property
    @abstractmethod
    def joint(self) -> Joint: ...

    @property
    def engine(self) -> Engine:
        return GaussianElimination(self.joint)


class FactorModel(Model):
    """A model that is a list of factors, discrete or continuous.

    A subclass may name hashable attributes of its own in `_static`, which then pass through JAX.
    """

    _contents: Contents

    def __setattr__(self, name: str, value: object) -> None:
        # A user's subclass may give itself further attributes, once.
        if type(self).__module__.startswith("pgmjax.") or name in vars(self) or hasattr(FactorModel, name):
            super().__setattr__(name, value)
        self.__dict__[name] = value

    def _hold(self, contents: Contents) -> Self:
        gaussian = type(contents) is not DiscreteContents
        self.__dict__.update(
            _contents=contents, _variables=contents.variables, _LEAVES_SHARDING_TO_XLA=gaussian
        )
        return self

    @classmethod
    def _of_product(cls, product: Product) -> Self:
        return cls._of()._hold(DiscreteContents.of(product))

    def _children(self) -> Sequence[Any]:
        return self._contents.parameters

    def _child_names(self) -> Sequence[str]:
        return self._contents.names

    def _taken_apart(self) -> tuple[Sequence[Any], tuple[Any, ...]]:
        children, own = super()._taken_apart()
        return children, (type(self._contents), self._contents.static, own)

    @classmethod
    def _rebuilt(cls, static: tuple[Any, ...], children: Any) -> Self:
        kind, fixed, own = static
        return super()._rebuilt(own, ())._hold(kind(fixed, children))

    @property
    def _engine(self) -> Engine:
        return self._contents.engine

    @property
    def _product(self) -> Product:
        self._check_discrete()
        return self._contents.product  # type: ignore[attr-defined, no-any-return]

    @property
    def factors(self) -> Sequence[Any]:
        """The factors in the order given, with those of a block one by one."""
        contents = self._contents
        if isinstance(contents, DiscreteContents) and self._keeps_leaves:
            return _Factors(contents.product, keeps_leaves=True)
        return contents.factors

    @property
    def parameters(self) -> Sequence[Any]:
        """Its children as a pytree: one for each item that it was built from. A block's tables are one array."""
        return tuple(self._contents.parameters)

    def _leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return self._contents.leaf_kinds()

    def to_gaussian(self) -> Gaussian:
        """The joint distribution of a linear Gaussian network or a Gaussian field.

        Returns:
            A `Gaussian` over all the variables, with its dense covariance.

        Raises:
            ModelError: Some variable is discrete, or is not linear Gaussian.
        """
        if self.states or not isinstance(self._contents, ContinuousContents) or self._contents.joint.leaves:
            raise ModelError(
                "only a model whose variables are all linear Gaussian is one Gaussian: use query"
            )
        return self.query(self.variables)  # type: ignore[no-any-return]

    def _entropies(self, signed: Signed, *given: Any) -> Array:
        if not isinstance(self._contents, ContinuousContents):
            return super()._entropies(signed, *given)

        def read(model: Any, *given: Any) -> tuple[Joint, Evidence]:
            return model._contents.joint, model._evidence(*given).levelled()

        return gaussian_information.entropies(self._source(read, given), signed)

    def _kl(self, other: Any, names: Names, cross: bool, *given: Any) -> Array:
        if not isinstance(self._contents, ContinuousContents):
            return super()._kl(other, names, cross, *given)
        if not other.continuous:
            raise ModelError("a model with continuous variables can be compared only with another such")

        def read(mine: Any, theirs: Any, *given: Any) -> tuple[Any, ...]:
            return tuple([(model, model._evidence(*given).levelled()) for model in (mine, theirs)])

        return gaussian_information.kl(self._source(read, given, other), names, cross)


@final
class DiscreteContents(Contents):
    """Blocks of discrete factors. Each is one child, an array or a compact CPD, with no node of its own."""

    def __init__(self, static: tuple[Structure, tuple[bool, ...]], parameters: Sequence[Any]) -> None:
        self.static, self.parameters, self.variables = static, parameters, static[0].variables

    @classmethod
    def of(cls, product: Product) -> "DiscreteContents":
        fits = tuple([block.fits_float32 for block in product.blocks])
        contents = cls((product.structure, fits), [block.parameters for block in product.blocks])
        contents.__dict__["product"] = product
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, (self.product,)

    @lazy
    def product(self) -> Product:
        structure, fits = self.static
        return Product(structure, list(map(Block, structure.forms, self.parameters, fits)), False)

    @lazy
    def engine(self) -> Engine:
        return Contraction(self.product)

    @property
    def factors(self) -> Sequence[Table | CompactCPD]:
        return _Factors(self.product)

    @property
    def scopes(self) -> Iterable[Sequence[Name]]:
        names = tuple(self.variables.names)
        return ([names[variable] for variable in scope] for scope in self.static[0].factor_scopes)

    @property
    def names(self) -> Sequence[str]:
        names, first = [], 0
        for at, form in enumerate(self.static[0].forms):
            factor = f"factors[{first}]" if form.compact else f"factors[{first}].parameters"
            names.append(factor if form.length == 1 and not form.stacked else f"parameters[{at}]")
            first += form.length
        return names

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        named: list[tuple[Name, Kind]] = []
        for at, (form, parameters, _) in enumerate(self.product.blocks):
            of_table: list[Kind] = ["real" if form.is_log else "weights"]
            named += [(at, kind) for kind in (kinds_of(parameters) if form.compact else of_table)]
        return named


def product_from(
    factors: Sequence[Any], states: Mapping[Name, Any], order: list[Name], directed: bool
) -> Product:
    """The product of discrete factors. If `directed`, each is the one distribution of its child, with no cycle."""
    domain, blocks = assemble(factors, states, order, directed)
    # A table that came back from JAX, perhaps moved by an optimiser, has not been through a constructor.
    return product_of(domain, blocks, all(factor.checked for factor in factors)).validated()


@final
class _Factors(Sequence[Table | CompactCPD]):
    """A view that makes each factor only when it is asked for."""

    def __init__(self, product: Product, keeps_leaves: bool = False) -> None:
        self._product, self._keeps_leaves = product, keeps_leaves

    def __len__(self) -> int:
        return self._product.structure.factor_count

    def __getitem__(self, at: Any) -> Any:
        number = range(len(self))[at]
        if isinstance(number, range):
            return [self[each] for each in number]
        block, row = self._product.structure.factor_at(number)
        form, leaf, _ = self._product.blocks[block]
        factor = self._product.blocks[block].factor(row, self._product.domain, self._product.checked)
        if self._keeps_leaves and not (form.stacked or form.compact):
            factor.__dict__["parameters"] = leaf
        return factor

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'factor')}>"


@final
class MatrixContents(ContinuousContents):
    """A field that was given as a matrix: the entries of its upper triangle, and its potential."""

    def __init__(self, static: tuple[Triangle, bool], parameters: Sequence[Array]) -> None:
        self.static, self.parameters, self.variables = static, parameters, static[0].variables
        self.triangle, self.sparse = static

    @property
    def names(self) -> Sequence[str]:
        return "parameters[0]", "potential"

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [("information", "real"), ("potential", "real")]

    @property
    def joint(self) -> GaussianField:
        entries, potential = (finite(array, "the field's parameters") for array in self.parameters)
        if entries.shape != self.triangle.rows.shape or potential.shape != (self.triangle.size,):
            raise ModelError("the field's parameters have further axes: a stack of models needs vmap")
        return GaussianField(self.triangle, entries, potential, np.zeros(()))

    @property
    def scopes(self) -> list[Names]:
        names, triangle = tuple(self.variables.names), self.triangle
        pairs = zip(triangle.rows.tolist(), triangle.columns.tolist())
        return [Names([names[i]] if i == j else [names[i], names[j]]) for i, j in pairs]

    @property
    def factors(self) -> Sequence[CanonicalFactor]:
        (entries, potential), zero = self.parameters, np.zeros(())
        nodes, edges = entries[:, None, None], entries[:, None, None] * (1 - np.eye(2))[None]
        return tuple(
            CanonicalFactor.of(scope, nodes[at], potential[at, None], zero)
            if len(scope) == 1
            else CanonicalFactor.of(scope, edges[at], np.zeros(2), zero)
            for at, scope in enumerate(self.scopes)
        )


@final
class CanonicalContents(ContinuousContents):
    """A field that was given as canonical factors."""

    sparse = False

    def __init__(self, static: Names, parameters: Sequence[CanonicalFactor]) -> None:
        self.static, self.parameters, self.variables = static, parameters, Variables(Domain((), ()), static)
        self._joint: GaussianField | None = None

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [(at, "real") for at, factor in enumerate(self.parameters) for _ in factor._leaves]

    @property
    def joint(self) -> GaussianField:
        if self._joint is not None:
            return self._joint
        factors = [CanonicalFactor(f.scope, f.information, f.potential, f.log_scale) for f in self.factors]
        *listed, potential, log_scale = assembled(factors, self.variables.continuous.numbers)
        entries, rows, columns = upper_triangle(self.static, *listed)
        joint = GaussianField(Triangle(self.variables, rows, columns), entries, potential, log_scale)
        self._joint = None if is_traced(factors) else joint
        return joint
