"""What all CPDs that a user writes share: their annotated fields, and compiling their methods."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.runner.devices import on_device
from pgmjax.core.aliases import NameOrNames, StateLabels
from pgmjax.core.arrays import (
    Array,
    nan_unless,
    padded_rows,
    traced_dtype,
    unshared,
)
from pgmjax.core.errors import ModelError, listing, suggestion
from pgmjax.core.names import Name
from pgmjax.factors.compact.labelled import checked, has_valid_leaves
from pgmjax.factors.cpd import CPD, Guide, Kind

# The classes that a file may name.
REGISTERED: dict[str, type["CustomCPD"]] = {}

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
