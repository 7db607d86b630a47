"""The machinery of the JSON format: kinds and their fields, the codec that follows them, and strict JSON text."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from typing import Any, NamedTuple

import jax
import numpy as np

from pgmjax.core.errors import Error, FormatError, listing, suggestion
from pgmjax.core.labels import Positions
from pgmjax.factors.custom.density import DensityCPD
from pgmjax.factors.custom.discrete import DiscreteCPD
from pgmjax.factors.gaussian.gaussian import Gaussian
from pgmjax.factors.tables.block import FactorBlock
from pgmjax.factors.tables.checks import spend
from pgmjax.factors.tables.features import Term
from pgmjax.io import limits
from pgmjax.io.source import excerpt

_WIDTH = 100
_NOT_MARKS = bytes(set(range(256)).difference(b'"[]{},\n'))
_inline = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode

# A node of a pytree takes about as much memory as this many entries.
_NODE = 16
_SORTS: dict[type, str] = {list: "a list", dict: "an object"}


class Field(NamedTuple):
    """How a value is written and read. An `optional` one is left out if it is None."""

    write: Callable[[Any, "Codec"], Any]
    read: Callable[[Any, "Codec"], Any]
    optional: bool = False


class Kind(NamedTuple):
    """A sort of object in a file.

    Each field is the object's attribute of that name, unless `parts` gives it. To read one, the fields
    go by name to `build`, or else to the class. Where a class has several kinds, `when` tells them apart.
    """

    name: str
    cls: type
    fields: Mapping[str, Field]
    parts: Callable[[Any], Mapping[str, Any]] = lambda _: {}
    build: Callable[..., Any] | None = None
    when: Callable[[Any], bool] = lambda _: True


class Codec:
    """Converts objects to JSON's values and back. Each instance makes one pass over one model."""

    def __init__(self, kinds: Iterable[Kind], refusals: Mapping[type, str]) -> None:
        self._named = {kind.name: kind for kind in kinds}
        self._of_class: dict[type, list[Kind]] = {}
        for kind in self._named.values():
            self._of_class.setdefault(kind.cls, []).append(kind)
        self._refusals = refusals
        # Objects that several others hold. In writing, each one's number by its id; in reading, by its number.
        self._shared: dict[int, Any] = {}

    def write(self, value: Any) -> dict[str, Any]:
        """An object as its kind and its fields. A subclass may hold more, so only a custom CPD may be one."""
        cls = next((base for base in (DiscreteCPD, DensityCPD) if base in type(value).__mro__), type(value))
        kind = next((kind for kind in self._of_class.get(cls, ()) if kind.when(value)), None)
        if kind is None:
            causes = [cause for cls, cause in self._refusals.items() if isinstance(value, cls)]
            title = value.title() if isinstance(value, Term) else f"{value!r:.80}"
            raise SchemaError(f"{title} cannot be saved: " + (causes or [_no_form(value)])[0])
        if _has_unordered_labels(value):
            raise SchemaError(
                f"{value!r:.80} cannot be saved alone: it has labelled parameters, which only a model puts in "
                "order. Save the model."
            )
        data = {"kind": kind.name}
        parts = _guarded(kind.parts, value)
        for key, field in kind.fields.items():
            part = parts[key] if key in parts else getattr(value, key)
            if part is not None or not field.optional:
                data[key] = inside(key, field.write, part, self)
        return data

    def read(self, data: Any, classes: tuple[type, ...], what: str) -> Any:
        """The object that some data stand for, which must be of one of these classes."""
        if type(data) is not dict:
            raise expected(f"an object, for the {what}", data)
        if type(name := data.get("kind")) is not str:
            raise SchemaError(f'the {what} needs the key "kind", with the name of one')
        if (kind := self._named.get(name)) is None or not issubclass(kind.cls, classes):
            allowed = [each.name for each in self._named.values() if issubclass(each.cls, classes)]
            raise SchemaError(
                f"{name!r:.60} is no kind of {what} ({listing(allowed)}).{suggestion(name, allowed)}"
            )
        return _guarded(kind.build or kind.cls, **self.fields(data, kind.fields, name, "kind"))

    def fields(self, data: Any, fields: Mapping[str, Field], owner: str, *others: str) -> dict[str, Any]:
        """The values under an object's keys, which must be these fields and no more."""
        if type(data) is not dict:
            raise expected(f"an object with the keys {listing(fields)}", data)
        for key in data:
            if key not in fields and key not in others:
                raise SchemaError(
                    f"{key!r:.60} is no key of {owner} ({listing(fields)}).{suggestion(key, fields)}"
                )
        for key, field in fields.items():
            if key not in data and not field.optional:
                raise SchemaError(f"{owner} needs the key {key!r}")
        return {key: inside(key, field.read, data[key], self) for key, field in fields.items() if key in data}

    def write_once(self, value: Any) -> Any:
        """An object, or its number if it has been written already."""
        if id(value) in self._shared:
            return self._shared[id(value)][0]
        data = self.write(value)
        # Holding the object keeps its id from being used again.
        self._shared[id(value)] = len(self._shared), value
        return {"kind": data["kind"], "id": len(self._shared) - 1} | data

    def read_once(self, data: Any, cls: type, what: str) -> Any:
        """An object, or the one that a number refers to."""
        if type(data) is int:
            if data not in self._shared:
                raise SchemaError(f"no {what} before this one has the id {data}")
            # Each use counts in full, or references to references would grow without bound.
            tree: Any = jax.tree.structure(self._shared[data])
            _guarded(spend, f"each use of {what} {data}", _NODE * tree.num_nodes)
            return self._shared[data]
        number = data.pop("id", None) if type(data) is dict else None
        value = self.read(data, (cls,), what)
        if number is not None:
            if type(number) is not int or number in self._shared:
                raise expected("a whole number that is no other id", number)
            self._shared[number] = value
        return value


class SchemaError(Exception):
    """A value that the schema does not allow. Each enclosing level adds to its `place` as it propagates."""

    place = ""


def expected(what: str, found: Any) -> SchemaError:
    """The error for a JSON value of the wrong type."""
    if isinstance(found, InvalidValue):
        return SchemaError(f"this is {found.description}")
    sort = _SORTS.get(type(found)) or json.dumps(found)[:40]
    return SchemaError(f"this must be {what}, but is {sort}")


def inside(step: str | int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on the value under one key or list position, adding that step to any error's place."""
    try:
        return function(*arguments)
    except SchemaError as error:
        error.place = (f"[{step}]" if isinstance(step, int) else f".{step}") + error.place
        raise


def _has_unordered_labels(value: Any) -> bool:
    """Whether some numbers came with labels that the format has no place for."""
    own = value.labels if isinstance(value, FactorBlock | Term | Gaussian) else ()
    labels = [*own, *[tag.labels for tag in getattr(value, "tags", ())]]
    return any(each and type(each) is not Positions for each in labels)


def _no_form(value: Any) -> str:
    return f"the format has no form for a {type(value).__module__}.{type(value).__qualname__}"


def _guarded(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call a constructor, turning its errors, and NumPy's, into a `SchemaError`."""
    try:
        return function(*arguments, **named)
    except (Error, ValueError, TypeError, LookupError, ArithmeticError, RecursionError, MemoryError) as error:
        raise SchemaError(str(error) or type(error).__name__) from error


# --- JSON text: read strictly and within the limits, and written for a person to read.


class InvalidValue(NamedTuple):
    """A placeholder for a value that strict JSON forbids. Every field refuses it, so the error has a place."""

    description: str


def parse_json(text: str) -> Any:
    """The value that some text holds. An error starts with the line, if it has one."""
    _check_limits(text)
    try:
        return json.loads(
            text,
            parse_float=_float,
            parse_constant=lambda word: InvalidValue(
                f'{word}, which is not JSON (write "inf", "-inf" or "nan")'
            ),
            object_pairs_hook=_object,
        )
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 80].strip()
        raise FormatError(
            f"line {error.lineno}, column {error.colno}: this is not JSON: "
            f"{error.msg.removesuffix(' at')} at {excerpt(rest) if rest else 'the end'}"
        ) from None
    except ValueError:
        raise FormatError("a whole number has thousands of digits") from None


def _float(text: str) -> float | InvalidValue:
    number = float(text)
    if abs(number) == inf or (not number and text.lower().partition("e")[0].strip("-0.")):
        return InvalidValue(f"{excerpt(text)}, which float64 cannot hold")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | InvalidValue:
    if len(found := dict(pairs)) == len(pairs):
        return found
    ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
    return InvalidValue(f"an object that has the key {excerpt(key)} twice")


def _check_limits(text: str) -> None:
    """Count the punctuation outside strings, since a few bytes of it can stand for many of Python's objects."""
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    if np.count_nonzero(marks == ord(",")) > limits.MAX_ENTRIES:
        raise FormatError(f"there are more values than the limit of {limits.MAX_ENTRIES:,}")
    # In ASCII, setting this bit turns [ and ] into { and }.
    steps = (marks | 32 == ord("{")).view(np.int8) - (marks | 32 == ord("}")).view(np.int8)
    if np.count_nonzero(steps) > 2 * limits.MAX_CONTAINERS:
        raise FormatError(f"there are more lists and objects than the limit of {limits.MAX_CONTAINERS:,}")
    if (deep := steps[steps != 0].cumsum(dtype=np.int32) > limits.MAX_DEPTH).any():
        line = np.count_nonzero(marks[: np.flatnonzero(steps)[deep.argmax()]] == ord("\n")) + 1
        raise FormatError(f"line {line}: the nesting is deeper than the limit of {limits.MAX_DEPTH} levels")


def format_json(value: Any, indent: str = "") -> str:
    """A value's text, on one line where that is short."""
    if not isinstance(value, list | dict):
        return _inline(value)
    inner = partial(format_json, indent=indent + " ")
    if isinstance(value, dict):
        ends, lines = "{}", [f'"{key}": {inner(item)}' for key, item in value.items()]
    elif {list, dict}.isdisjoint(map(type, value)):
        sample = value[:32]
        count = max(1, _WIDTH * len(sample) // len(_inline(sample)))
        ends, lines = "[]", [_inline(value[at : at + count])[1:-1] for at in range(0, len(value), count)]
    else:
        ends, lines = "[]", list(map(inner, value))
    if sum(map(len, lines)) + 2 * len(lines) <= _WIDTH + 2:
        return f"{ends[0]}{', '.join(lines)}{ends[1]}"
    body = f",\n{indent} ".join(lines)
    return f"{ends[0]}\n{indent} {body}\n{indent}{ends[1]}"
