"""CPDs that a user writes: annotated fields, and one method in `jax.numpy`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from math import prod
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.runner.devices import on_device
from pgmjax.contraction.runner.memory import check_result_fits
from pgmjax.core.aliases import NameOrNames, StateLabels
from pgmjax.core.arrays import (
    Array,
    is_traced,
    log_softmax,
    namespace,
    nan_unless,
    nan_where,
    padded_rows,
    stream,
    traced_dtype,
    unshared,
)
from pgmjax.core.caching import lazy
from pgmjax.core.docstrings import documented
from pgmjax.core.errors import EvidenceError, ModelError, listing, suggestion
from pgmjax.core.labels import Domain, States
from pgmjax.core.names import Name, Names, as_scope
from pgmjax.factors.compact.base import CompactCPD, Lowering, ProbabilityRows
from pgmjax.factors.compact.chain import ChainOfTables
from pgmjax.factors.compact.labelled import Signature, checked, family, has_valid_leaves
from pgmjax.factors.cpd import CPD, STAND_IN, ContinuousCPD, Guide, Kind, Measurements, free_count
from pgmjax.factors.families.functions import key_bits, randomness
from pgmjax.factors.gaussian.linear_gaussian import LinearGaussian
from pgmjax.factors.tables.checks import check_tables_fit
from pgmjax.factors.tables.table_cpd import TableCPD

# The classes that a file may name.
REGISTERED: dict[str, type["CustomCPD"]] = {}
# The child of a CPD that was given a list of components.
VECTOR = "vector"

_CONSTRAINTS: dict[str, Kind] = {"positive": "weights", "probability": "chances", "simplex": "rows"}
_STATIC = int, str, bool, "int", "str", "bool"
_RESERVED = "child", "discrete", "signature", "parameters", "scope", "states"


class CustomCPD(CPD):
    """What both kinds share. Each annotated field is a parameter, unless it is static."""

    constraints: ClassVar[Mapping[str, str]] = {}
    # The methods of which a subclass needs one. If it has both, the first counts.
    _DEFINITIONS: ClassVar[tuple[str, str]]
    update_is_exact = False
    # The static fields, and the default of each field that has one.
    _settings: ClassVar[tuple[str, ...]] = ()
    _defaults: ClassVar[dict[str, Callable[[], Any]]] = {}
    _saved_as: ClassVar[str | None] = None

    def __init_subclass__(cls, saved_as: str | None = None) -> None:
        if CustomCPD not in cls.__bases__:
            cls._read_fields()
            cls.__init__ = _completing(cls, cls.__init__)  # type: ignore[method-assign]
        super().__init_subclass__()
        cls._saved_as = saved_as
        if saved_as is not None:
            # A notebook's cell may define the same class again.
            if REGISTERED.get(saved_as, cls).__qualname__ != cls.__qualname__:
                raise ModelError(f"{saved_as!r} is already the name of {REGISTERED[saved_as].__qualname__}")
            REGISTERED[saved_as] = cls

    @classmethod
    def _read_fields(cls) -> None:
        cls._defaults = dict(cls._defaults)
        for name, annotation in inspect.get_annotations(cls).items():
            if "ClassVar" in str(annotation) or name == "constraints":
                continue
            is_new = name not in cls._leaves + cls._settings
            if is_new and (name in _RESERVED or any(hasattr(base, name) for base in cls.__bases__)):
                raise ModelError(f"{cls.__name__} cannot have a field {name!r}: every CPD uses that name")
            field = vars(cls).get(name, dataclasses.MISSING)
            field = field if isinstance(field, dataclasses.Field) else dataclasses.field(default=field)
            if field.default_factory is not dataclasses.MISSING:
                cls._defaults[name] = field.default_factory
            elif field.default is not dataclasses.MISSING:
                cls._defaults[name] = partial(lambda default: default, field.default)
            if is_new and (annotation in _STATIC or field.metadata.get("static")):
                cls._settings, cls._static = (*cls._settings, name), (*cls._static, name)
            elif is_new:
                cls._leaves = (*cls._leaves, name)
        for name, constraint in cls.constraints.items():
            if name not in cls._leaves or constraint not in _CONSTRAINTS:
                raise ModelError(
                    f"{cls.__name__}.constraints must map parameters ({listing(cls._leaves)}) to one of "
                    f"{listing(_CONSTRAINTS)}, but maps {name!r} to {constraint!r}"
                )

    def __init__(
        self,
        child: NameOrNames,
        parents: NameOrNames = (),
        *,
        states: StateLabels | None = None,
        **fields: object,
    ) -> None:
        known = self._leaves + self._settings
        for name in [name for name in fields if name not in known][:1]:
            raise ModelError(
                f"{type(self).__name__} has no field {name!r} ({listing(known)}).{suggestion(name, known)}"
            )
        self.__dict__.update(fields, _given=(child, parents, states))

    def __setattr__(self, name: str, value: object) -> None:
        """A constructor may set each field once."""
        if name in self.__dict__ or name not in self._leaves + self._settings:
            return super().__setattr__(name, value)
        self.__dict__[name] = value

    @classmethod
    def _from_fields(cls, child: Any, parents: Any, states: Any, fields: Mapping[str, Any]) -> Self:
        """One that is checked as usual, whatever arguments its own constructor takes."""
        cpd = object.__new__(cls)
        CustomCPD.__init__(cpd, child, parents, states=states, **fields)
        cpd._complete()
        return cpd

    def _complete(self) -> None:
        """Check the fields once the constructor has set them, and find the variables' sizes."""
        fields, kind = self.__dict__, type(self).__name__
        if "_given" not in fields:
            raise ModelError(f"the constructor of {kind} must call super().__init__(child, parents)")
        for name in [name for name in self._leaves + self._settings if name not in fields]:
            if name not in self._defaults:
                raise ModelError(f"{kind} needs {name}=")
            fields[name] = self._defaults[name]()
        for name in [name for name in self._settings if type(fields[name]).__hash__ is None]:
            raise ModelError(f"{kind}: the static field {name} must be hashable, such as a tuple")
        child, parents, states = fields.pop("_given")
        fields.update(self._checked_fields(f"the CPD of {child}", as_given=True), checked=True)
        self._place(child, parents, states)

    def _place(self, child: Any, parents: Any, states: Any) -> None:
        raise NotImplementedError

    def _checked_fields(self, title: str, as_given: bool = False) -> dict[str, Any]:
        """Each parameter as floats within its constraint. It may be a pytree of arrays."""

        def check(name: str) -> Any:
            one = partial(checked, kind=self._kind(name), place=f"{title}: {name}", as_given=as_given)
            return jax.tree.map(one, getattr(self, name), is_leaf=_is_list_of_numbers)

        return {name: check(name) for name in self._leaves}

    def _kind(self, name: str) -> Kind:
        return _CONSTRAINTS.get(self.constraints.get(name, ""), "real")

    def leaf_kinds(self) -> list[tuple[Name, Kind]]:
        return [
            (name, self._kind(name)) for name in self._leaves for _ in jax.tree.leaves(getattr(self, name))
        ]

    def _fields(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def replace(self, **fields: object) -> Self:
        """Make a copy with other values for some fields.

        Args:
            **fields: The new values, by name. They are checked as the constructor checks them.

        Returns:
            A CPD of the same class.
        """
        return self._from_fields(*self._arguments(), self._fields(self._leaves + self._settings) | fields)

    def _arguments(self) -> tuple[Any, Any, Any]:
        raise NotImplementedError

    def has_update(self, guide: Guide) -> bool:
        # A user's update knows nothing of masks, and takes the statistics of a table or of observed values.
        is_held = any(mask.any() for mask in guide.frozen.values())
        return hasattr(self, "update") and not (is_held or self._is_structured)

    @property
    def _is_structured(self) -> bool:
        """Whether it is defined by a `chain` or a `linear_gaussian`, and not by a table or a density."""
        return not hasattr(self, self._DEFINITIONS[0])

    def _own_update(self, *statistics: Array) -> dict[str, Any]:
        """The parameters that the user's `update` gives."""
        with on_device(dtype=np.float64):
            better = self.update(*statistics)  # type: ignore[attr-defined]
        if type(better) is not type(self) or [*map(np.shape, jax.tree.leaves(better))] != [
            *map(np.shape, jax.tree.leaves(self))
        ]:
            raise ModelError(f"{self.title()}: update must give self.replace(...), with the same shapes")
        return better._checked_fields(self.title())

    def _run(self, function: Callable[..., Any], *rows: Array) -> Any:
        """`function(cpd, *row)` for each row: in the caller's trace, or else in float64."""
        settings = tuple(self._fields(self._settings).items())
        leaves = jax.tree.map(unshared, self._fields(self._leaves))
        run, count = partial(_compiled, function, type(self), settings), len(rows[0]) if rows else None
        if (dtype := traced_dtype(leaves, rows)) is not None:
            found = run(*jax.tree.map(partial(_cast, dtype), (leaves, rows)))
            poison = nan_unless(has_valid_leaves(self), 1).astype(dtype)
            return jax.tree.map(lambda each: each.astype(dtype) * poison, found)
        if count:
            rows = tuple([each[np.minimum(np.arange(padded_rows(count)), count - 1)] for each in rows])
        with on_device(dtype=np.float64):
            found = run(*jax.tree.map(partial(_cast, np.float64), (leaves, rows)))
            return jax.tree.map(
                lambda each: np.array(each, float)[:count] if rows else np.array(each, float), found
            )

    def _outline(self, function: Callable[..., Any], *examples: Array) -> Any:
        """The shapes of `function(cpd, *examples)`, which calls the method that defines the CPD."""
        if not hasattr(self, name := self._DEFINITIONS[self._is_structured]):
            raise ModelError(f"{type(self).__name__} needs a method {' or '.join(self._DEFINITIONS)}")
        fields, settings = self._fields(self._leaves), self._fields(self._settings)
        try:
            return jax.eval_shape(
                lambda fields, *x: function(self._of(**fields, **settings), *x),
                jax.tree.map(unshared, fields),
                *examples,
            )
        except (TypeError, ValueError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"{type(self).__name__}.{name} fails. Write it with jax.numpy. ({cause})"
            ) from error


def _completing(cls: type, constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(self: CustomCPD, *arguments: Any, **named: Any) -> None:
        constructor(self, *arguments, **named)
        if type(self) is cls:
            self._complete()

    return construct


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(
        np.isscalar(each) or getattr(each, "ndim", None) == 0 or _is_list_of_numbers(each) for each in node
    )


def _cast(dtype: Any, array: Array) -> Array:
    return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array


@partial(jax.jit, static_argnums=(0, 1, 2))
def _compiled(function: Callable[..., Any], cls: Any, settings: Any, leaves: Any, rows: Any) -> Any:
    # The CPD has no names here, so all its copies in an unrolled network share one compilation.
    bound = partial(function, cls._of(**leaves, **dict(settings)))
    return jax.vmap(bound)(*rows) if rows else bound()


@documented
class DiscreteCPD(CustomCPD, CompactCPD):
    """The base of a discrete CPD of your own, which then works under every verb, `jit`, `grad` and `fit`.

    A subclass has annotated fields, and a method `log_table(self)` in `jax.numpy`, whose result has an axis for each
    parent and the child last. Its rows are normalised for you. An optional `update(self, counts)` is its M-step.
    For a child of many parents, a method `chain(self)` may take the place of `log_table`: see "Extending pgmjax".

    A field is a parameter, unless it is annotated `int`, `str` or `bool`. The class attribute `constraints` maps
    parameters to `"positive"`, `"probability"` or `"simplex"`. `class Mine(pj.DiscreteCPD, saved_as="mine")`
    lets it be saved.

    Args:
        **fields: The value of each field, by name.

    Example:
        >>> class Sticky(pj.DiscreteCPD):
        ...     bonus: float
        ...     def log_table(self):
        ...         return self.bonus * jnp.eye(2)
        >>> Sticky("today", ["yesterday"], bonus=np.log(3)).values
        array([[0.75, 0.25],
               [0.25, 0.75]])
    """

    _leaves: ClassVar[tuple[str, ...]] = ()  # type: ignore[assignment]
    _DEFINITIONS = "log_table", "chain"

    def _place(self, child: Any, parents: Any, states: Any) -> None:
        domain = family(child, parents, states)
        sizes = self._chain_sizes(domain) if self._is_structured else self._table_sizes(domain)
        for name, mine, size in zip(domain.names, domain.sizes, sizes):
            if mine and mine != size:
                raise ModelError(f"{name} has {mine} states, but the CPD of {child} is for {size}")
        settings = tuple(self._fields(self._settings).items())
        self.__dict__["signature"] = Signature(domain, sizes, settings)
        if all(domain.labels):
            self.__dict__.update(self.bound(domain.labels).__dict__)
        # A table that is not valid is refused now, and not at the first question.
        self.distributions()

    def _table_sizes(self, domain: Domain) -> tuple[int, ...]:
        title, sizes = f"the CPD of {domain.names[-1]}", tuple(self._outline(_log_table).shape)
        if len(sizes) != len(domain) or 0 in sizes:
            raise ModelError(
                f"{title}: log_table must have an axis for each of {listing(domain.names)}, but has shape {sizes}"
            )
        check_tables_fit(title, 2 * prod(sizes), domain.names, "Give it fewer parents.")
        return sizes

    def _chain_sizes(self, domain: Domain) -> tuple[int, ...]:
        title, chain = f"the CPD of {domain.names[-1]}", self._outline(_chain)
        if (sizes := chain.sizes) is None or len(sizes) != len(domain) or 0 in sizes:
            raise ModelError(
                f"{title}: chain must give a start of shape (k,), a step of shape (states, k, k) for each of its "
                f"{len(domain) - 1} parents, and an end of shape (k, states)"
            )
        check_tables_fit(f"the chain of {title}", 2 * chain.entries, domain.names, "")
        return tuple(sizes)

    def _arguments(self) -> tuple[Any, Any, Any]:
        bound = self.signature.axes is not None
        labels = self._own_states if bound else {n: own for n, own in zip(self.scope, self.declared) if own}
        return self.child, self.parents, labels

    @classmethod
    def of(cls, signature: Signature, parameters: dict[str, Any], checked: bool = False) -> Self:
        settings: Any = signature.spec
        return cls._of(signature=signature, checked=checked, **parameters, **dict(settings))

    @property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """A dict of the fields that are not static."""
        return self._fields(self._leaves)

    @property
    def KINDS(self) -> Mapping[str, Kind]:  # type: ignore[override]
        """To a sensitivity analysis each array is free, since a query may be any function of it."""
        return {name: "real" for name, field in self.parameters.items() if hasattr(field, "dtype")}

    @lazy
    def _validated(self) -> Self:
        labelled: Self = self._labelled
        return labelled.settled()

    def settled(self) -> Self:
        return self.of(self.signature, self._checked_fields(self.title()), True)

    def as_table(self) -> TableCPD | None:
        if self._is_structured:
            return None
        return self.to_table() if is_traced(self) else self._concrete_table

    @lazy
    def _concrete_table(self) -> TableCPD:
        return self.to_table().settled()

    def distributions(self) -> list[Array]:
        if self._is_structured:
            return jax.tree.leaves(self._links())
        return [namespace(logs := self._logs()).exp(logs)]

    def updated(self, statistics: Array, guide: Guide) -> Self:
        for axis, order in self.signature.places:
            statistics = statistics.take(np.argsort(order), axis)
        counts = statistics + guide.pseudo_counts * (self._logs() > -np.inf)
        return self.of(self.signature, self._own_update(counts), True)

    def _logs(self) -> Array:
        logs = self._run(_normalised_table)
        if not is_traced(logs) and np.isnan(logs).any():
            row = np.argwhere(np.isnan(logs))[0, :-1].tolist()
            raise ModelError(f"{self.title()}: row {row} of log_table holds NaN or inf, or is all -inf")
        return logs

    def _links(self) -> ChainOfTables:
        chain: ChainOfTables = self._run(_chain)
        if not is_traced(chain) and any(np.isnan(table).any() for table in jax.tree.leaves(chain)):
            raise ModelError(
                f"{self.title()}: a row of its chain is all 0, or holds a weight that is negative, NaN or inf"
            )
        return chain

    def _layout(self, axes: Domain) -> float:
        """How many entries its chain has."""
        return self._outline(_chain).entries if self._is_structured else np.inf

    def _network_entries(self) -> float:
        return float(self.signature.layout)

    def _network(self, lowering: Lowering, indices: Sequence[int]) -> None:
        self._links().lower(lowering, indices)

    def _rows(self, codes: Array) -> ProbabilityRows:
        if self._is_structured:
            return self._links().rows(codes)
        logs = self._logs()
        xp = namespace(logs, codes)
        rows = xp.asarray(logs)[tuple(codes)]
        return ProbabilityRows(xp.broadcast_to(rows, (codes.shape[1], logs.shape[-1])), True)

    def _free_parameters(self) -> int:
        return free_count(self)


def _chain(cpd: Any) -> ChainOfTables:
    return ChainOfTables.normalised(*cpd.chain())


def _log_table(cpd: Any) -> Array:
    return jnp.asarray(cpd.log_table())


def _normalised_table(cpd: Any) -> Array:
    logs = _log_table(cpd)
    return log_softmax(logs.astype(jnp.result_type(logs, float)))


@documented
class DensityCPD(CustomCPD, ContinuousCPD):
    """The base of a CPD of your own for a numeric child of discrete parents.

    A subclass has annotated fields, as for `DiscreteCPD`, and a method `log_density(self, x)` in `jax.numpy`, which
    takes one value and whose result has an axis for each parent. These methods are optional:

    - `sample(self, key, state)` makes one draw, where `state` is a tuple of the parents' positions;
    - `moments(self)` gives the mean and the variance in each state;
    - `modes(self)` gives the most probable value in each state;
    - `update(self, values, weights)` is the M-step, which makes `fit` quicker.

    A method `linear_gaussian(self)`, which gives (intercept, weights, std), may take the place of all of those. The
    last parents, one for each weight, are then continuous, and the child may have children.

    Args:
        child: The name of the numeric variable. A list of names makes `x` a vector, which only an HMM can emit.
        **fields: The value of each field, by name.

    Example:
        >>> class Laplace(pj.DensityCPD):
        ...     centre: jax.Array
        ...     def log_density(self, x):
        ...         return -abs(x - self.centre) - jnp.log(2)
        >>> Laplace("error", ["sensor"], centre=[0, 3]).sizes
        (2,)
    """

    _leaves, _static = (), ("child", "discrete", "continuous", "_sizes")
    _DEFINITIONS = "log_density", "linear_gaussian"

    def _place(self, child: Any, parents: Any, states: Any) -> None:
        self._name(*named_child(child, parents))
        if states is not None:
            raise ModelError(f"{self.title()} takes no states=: give those to its model")
        if self._is_structured:
            return self._place_line()
        sizes = self._outline(_log_density, np.zeros(len(self.continuous) if self.is_vector else ())).shape
        if len(sizes) != len(self.discrete) or 0 in sizes:
            raise ModelError(
                f"{self.title()}: log_density of one value must have an axis for each of its "
                f"{len(self.discrete)} parents ({listing(self.discrete)}), but has shape {sizes}"
            )
        self.__dict__["_sizes"] = sizes

    def _place_line(self) -> None:
        parents, shape = self.discrete, self._outline(_line)[1].shape
        if self.is_vector or not shape or shape[-1] > len(parents):
            raise ModelError(
                f"{self.title()}: linear_gaussian is for one number, and its weights need a last axis with one for "
                f"each continuous parent, but have shape {shape} for the parents ({listing(parents)})"
            )
        first = len(parents) - shape[-1]
        self._name(self.child, Names(parents[:first]), Names([*parents[first:], self.child]))
        self.__dict__["_sizes"] = self._as_line().sizes

    def _arguments(self) -> tuple[Any, Any, Any]:
        return list(self.continuous) if self.is_vector else self.child, self.parents, None

    @property
    def is_gaussian(self) -> bool:  # type: ignore[override]
        return self._is_structured

    def as_linear(self) -> LinearGaussian | None:
        return self._as_line() if self._is_structured else None

    def _as_line(self) -> LinearGaussian:
        intercept, weights, std = (
            self._run(_line) if is_traced(self.named_parameters()) else self._concrete_line
        )
        parents = self.continuous[:-1]
        return LinearGaussian(
            self.child, parents, intercept=intercept, weights=weights, std=std, discrete=self.discrete
        )

    @lazy
    def _concrete_line(self) -> Any:
        return self.settled()._run(_line)

    def conditioned(self, values: Array) -> tuple[Array, Array]:
        return self._as_line().conditioned(values)

    def filled(self, codes: Array, values: Array, states: tuple[States, ...], seed: Any) -> Array:
        line = self.as_linear()
        return (line.filled if line else super().filled)(codes, values, states, seed)

    def summary(self, statistics: Measurements) -> Any:
        line = self.as_linear()
        return line.summary(statistics) if line else super().summary(statistics)

    def expected_log_prob(self, summary: Any) -> Array:
        line = self.as_linear()
        return line.expected_log_prob(summary) if line else super().expected_log_prob(summary)

    def validated(self) -> Self:
        return self._with(**self._checked_fields(self.title()), checked=True)

    def log_table(self, values: Array, states: tuple[States, ...]) -> Array:
        check_result_fits(4 * len(values) * prod(self.sizes))
        if line := self.as_linear():
            return line.log_table(values, states)
        logs = self.settled()._run(_log_density, values if self.is_vector else values[:, 0])
        if not is_traced(logs):
            wrong = ~(logs < np.inf).reshape(len(values), prod(self.sizes)).all(1)
            for row in np.flatnonzero(wrong & (values != STAND_IN).any(1))[:1]:
                raise ModelError(
                    f"{self.title()}: log_density is NaN or inf at {listing(values[row].tolist())}. "
                    "Outside the support it must be -inf."
                )
        return logs

    def likelihoods(self, values: Array, states: tuple[States, ...]) -> tuple[Array, Array | None]:
        logs, gaps = super().likelihoods(values, states)[0], values != values
        partial = gaps.any(1) & ~gaps.all(1) & self.is_vector
        if is_traced(partial):
            return nan_where(partial[:, None], logs), None
        if partial.any():
            raise EvidenceError(f"{self.title()} cannot sum out part of a vector: give all of it, or none")
        return logs, None

    def draw(self, codes: Array, states: tuple[States, ...], seed: Any) -> Array:
        if not hasattr(self, "sample"):
            raise EvidenceError(f"{self.title()} needs a method sample(self, key, state) to be sampled")
        random = randomness(stream(seed, 0), is_traced(self, codes, seed))
        bits = key_bits(random, (len(codes),))
        return self._shaped("sample", self.settled()._run(_sample, bits, codes), (len(codes),), False)

    def mode(self) -> tuple[Array, Array]:
        if not hasattr(self, "modes"):
            raise EvidenceError(
                f"{self.title()} needs a method modes(self). Or leave it out with variables=."
            )
        modes, count = self._shaped("modes", self._run(_modes), self.sizes), prod(self.sizes)
        heights = self.log_table(modes.reshape(count, -1), ()).reshape(count, count).diagonal()
        return modes, heights.reshape(self.sizes)

    def state_moments(self, values: Array) -> tuple[Array, Array] | None:
        if not hasattr(self, "moments"):
            return super().state_moments(values)
        shape = 1, prod(self.sizes), len(self.continuous)
        mean, var = (self._shaped("moments", each, self.sizes).reshape(shape) for each in self._run(_moments))
        return mean, var

    def updated(self, statistics: Measurements, guide: Guide) -> Self:
        values, weights = statistics.to_weighted(prod(self.sizes))
        values = values if self.is_vector else values[:, 0]
        return self._with(**self._own_update(values, weights.reshape(-1, *self.sizes)), checked=True)

    def _shaped(self, method: str, found: Array, rows: tuple[int, ...], shared: bool = True) -> Array:
        """What a method gave, with a value for each of some `rows`. If it may be `shared`, one will do."""
        shape = (*rows, len(self.continuous)) if self.is_vector else rows
        if found.shape != shape and not (shared and found.shape in ((), shape[len(rows) :])):
            own = slice(0 if shared else 1, None)
            raise ModelError(
                f"{self.title()}: {method} must give the shape {shape[own]}, not {found.shape[own]}"
            )
        return namespace(found).broadcast_to(found, shape)


def named_child(child: Any, parents: Any) -> tuple[Name, Names, Names]:
    """The child, the discrete variables and the continuous ones. A list or range names the components of a vector."""
    if not isinstance(child, list | range | Names):
        return child, as_scope(parents), Names([child])
    if not len(child) or VECTOR in child:
        raise ModelError(f"a vector needs a name for each component, other than {VECTOR!r}")
    return VECTOR, as_scope(parents), Names(child)


def _log_density(cpd: Any, x: Array) -> Array:
    return jnp.asarray(cpd.log_density(x))


def _line(cpd: Any) -> tuple[Array, ...]:
    intercept, weights, std = map(jnp.asarray, cpd.linear_gaussian())
    return intercept, weights, std


def _sample(cpd: Any, bits: Array, codes: Array) -> Array:
    return jnp.asarray(cpd.sample(jax.random.wrap_key_data(bits, impl="threefry2x32"), tuple(codes)))


def _modes(cpd: Any) -> Array:
    return jnp.asarray(cpd.modes())


def _moments(cpd: Any) -> tuple[Array, ...]:
    return tuple(map(jnp.asarray, cpd.moments()))
