"""Products over plates and sums over states, and the order in which whole attributes are eliminated."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple, final

import jax.numpy as jnp
import numpy as np

from pgmjax.core.arrays import Array, constant, finite, log, log_sum_exp, namespace
from pgmjax.core.caching import lazy
from pgmjax.core.matrices import totals_at
from pgmjax.models.relational.grounding import GroundVariables
from pgmjax.models.relational.skeleton import Atom, Constant

# --- Products over plates and sums over states that never underflow and keep zeros exact.
#
# A number is a few parts along the first axis of an array, and multiplying numbers adds their parts.
# Usually the one part is the logarithm. But that has no derivative at zero, so where traced values may be
# zero there are four: the logarithm of the factors that are not zero, how many are, their sum, and the
# sum of their squares. The last two are 0, but have the first and second derivatives of the product.


@final
class Arithmetic:
    """In NumPy's float64 if `dtype` is None, and otherwise traced, perhaps with derivatives `at_zeros`."""

    def __init__(self, dtype: Any, at_zeros: bool) -> None:
        self.xp = np if dtype is None else jnp
        self.dtype: Any = np.float64 if dtype is None else dtype
        self.parts = 4 if at_zeros else 1

    def lift(self, entries: Array, is_log: bool) -> Array:
        """Values or their logarithms as numbers."""
        xp = self.xp
        if not is_log and (self.parts == 1 or namespace(entries) is np):
            entries, is_log = log(entries), True
        entries = xp.asarray(entries, self.dtype)
        if self.parts == 1:
            return entries[None]
        if not is_log:
            return self._scaled(entries, 0)
        zero, nothing = entries == -np.inf, xp.zeros_like(entries)
        return xp.stack([xp.where(zero, 0, entries), zero.astype(self.dtype), nothing, nothing])

    def logs(self, numbers: Array) -> Array:
        """The logarithms."""
        return numbers[0] if self.parts == 1 else jnp.where(numbers[1] > 0, -np.inf, numbers[0])

    def powers(self, numbers: Array, tally: Array) -> Array:
        """The product along the last axis, with each number taken as often as (worlds, rows, that axis) says."""
        xp, tally = self.xp, tally.astype(self.dtype)

        def weighed(array: Array) -> Array:
            return xp.tensordot(array, tally, (-1, -1), **({} if xp is np else {"precision": "highest"}))

        if self.parts > 1:
            return weighed(numbers)
        zero = numbers == -np.inf
        if xp is np and not zero.any():
            return weighed(numbers)
        return xp.where(weighed(zero.astype(self.dtype)) > 0, -np.inf, weighed(xp.where(zero, 0, numbers)))

    def sum_out(self, numbers: Array) -> Array:
        """The sum along the first axis after the parts."""
        if self.parts == 1:
            return log_sum_exp(numbers, 1)
        logs, zeros, total, squares = numbers
        top = finite(constant(jnp.where(zeros == zeros.min(0, keepdims=True), logs, -np.inf).max(0)))
        # Only a term that is zero can lie above the top. It must stay zero, and not become 0 times infinity.
        shifted = jnp.minimum(logs - top[None], float(np.log(np.finfo(self.dtype).max)) - 16)
        small = jnp.where(zeros == 1, total, jnp.where(zeros == 2, (total * total - squares) / 2, 0))
        return self._scaled((jnp.exp(shifted) * jnp.where(zeros == 0, 1, small)).sum(0), top)

    def max_out(self, numbers: Array) -> Array:
        """The maximum along that axis, with no derivative."""
        return self.lift(constant(self.logs(numbers)).max(0), True)

    def centred(self, numbers: Array) -> tuple[Array, Array]:
        """The numbers over the greatest in their row, and the (worlds, rows) logarithms of those.

        Otherwise float32 would lose the ratios of the outer states among the digits of a huge total.
        """
        xp = self.xp
        top = constant(self.logs(numbers)).max(tuple(range(numbers.ndim - 3)), keepdims=True)[None]
        return xp.concatenate([numbers[:1] - finite(top), numbers[1:]]), top.reshape(top.shape[-2:])

    def _scaled(self, values: Array, log_scale: Array) -> Array:
        zero = values == 0
        small = jnp.where(zero, values, 0)
        return jnp.stack(
            [log_scale + log(jnp.where(zero, 1, values)), zero.astype(self.dtype), small, small**2]
        )


@final
class Link:
    """For each of some rows, the one of `count` outer rows that it lies in. Rows are an array's last axis."""

    def __init__(self, outer: Array, count: int) -> None:
        self.outer, self.count = outer.astype(np.int32), count
        each = len(outer) // count
        # A full plate's rows come in runs of one length, and need no index.
        full = each * count == len(outer) and (np.arange(count) == outer.reshape(count, each).T).all()
        self.run = each if full else 0

    @property
    def most(self) -> int:
        """The most rows that lie in one outer row."""
        return self.run or int(np.bincount(self.outer, minlength=1).max())

    def inward(self, array: Array) -> Array:
        """Each row's entry of an array over the outer rows."""
        return array.repeat(self.run, -1) if self.run else array[..., self.outer]

    def total(self, array: Array) -> Array:
        """The sum over the rows in each outer row."""
        leading, count = array.shape[:-1], self.count
        if self.run:
            return array.reshape(*leading, count, self.run).sum(-1)
        return totals_at(array, self.outer, count)


# --- The order in which whole attributes are eliminated, where the plates allow one. It holds no numbers.
#
# An attribute can go once each of its neighbours lies in no plate that it does not lie in itself. Then
# each copy has one copy of each neighbour, so that all copies can be summed out side by side.


class PlateTerm(NamedTuple):
    """A table over some hidden atoms, for each ground variable of the atom `rows`."""

    rows: Atom
    slots: tuple[Atom, ...]


class Entry(NamedTuple):
    """A term in a bucket: how its rows lie in the bucket's, and the bucket's axis for each of its slots."""

    term: int
    link: Link
    axes: tuple[int, ...]


class Bucket(NamedTuple):
    """The terms that hold an attribute. Their sum over it is the term numbered `result`."""

    attribute: str
    entries: list[Entry]
    # The attribute itself and then its neighbours, each with its number of states.
    slots: tuple[Atom, ...]
    sizes: tuple[int, ...]
    result: int
    # For each neighbour, which of its variables each row has.
    neighbours: list[Array]


@final
class BucketSchedule:
    """The `buckets`, which take the attributes in `last` after all others; and those that are `stuck`, if any."""

    def __init__(self, variables: GroundVariables, terms: Sequence[PlateTerm], last: Iterable[str]) -> None:
        self.variables, self.terms = variables, list(terms)
        self.buckets: list[Bucket] = []
        self._open = set(range(len(terms)))
        hidden, last = list(dict.fromkeys(slot.name for term in terms for slot in term.slots)), set(last)
        while hidden:
            choices = [name for name in hidden if name not in last] or hidden
            scopes = [(name, scope) for name in choices if (scope := self._scope(name))]
            scopes.sort(key=lambda each: variables.counts[each[0]] * prod(self._sizes(each[1][0])))
            if not (
                bucket := next(filter(None, (self._bucket(name, *scope) for name, scope in scopes)), None)
            ):
                break
            self.buckets.append(bucket)
            self.terms.append(PlateTerm(bucket.slots[0], bucket.slots[1:]))
            self._open = self._open - {entry.term for entry in bucket.entries} | {bucket.result}
            hidden.remove(bucket.attribute)
        self.stuck = hidden
        # The terms that are left, each to be multiplied over all its rows.
        self.roots = [
            Entry(number, Link(np.zeros(variables.counts[self.terms[number].rows.name], np.int32), 1), ())
            for number in sorted(self._open if not hidden else ())
        ]

    @lazy
    def copies(self) -> list[int]:
        """For each term, the most ground CPDs that can have gone into one of its rows."""
        found = [1] * (len(self.terms) - len(self.buckets))
        for bucket in self.buckets:
            found.append(sum(found[term] * link.most for term, link, _ in bucket.entries))
        return found

    def _sizes(self, slots: Iterable[Atom]) -> tuple[int, ...]:
        return tuple([len(self.variables.attributes[slot.name].states) for slot in slots])

    def _scope(self, name: str) -> tuple[tuple[Atom, ...], dict[int, tuple[int, ...]]] | None:
        """The slots of an attribute's bucket and the axes of each term in it, if the plates allow one."""
        rows = Atom(name, tuple(map(str, range(len(self.variables.signatures[name])))))
        slots, axes = {rows: 0}, {}
        for number in sorted(self._open):
            term = self.terms[number]
            if not (own := [slot for slot in term.slots if slot.name == name]):
                continue
            places = {variable: str(own[0].arguments.index(variable)) for variable in own[0].variables}
            if len(own) > 1 or any(v not in places for slot in term.slots for v in slot.variables):
                return None
            renamed = [rows if slot.name == name else _renamed(slot, places) for slot in term.slots]
            axes[number] = tuple([slots.setdefault(slot, len(slots)) for slot in renamed])
        return tuple(slots), axes

    def _bucket(self, name: str, slots: tuple[Atom, ...], axes: dict[int, tuple[int, ...]]) -> Bucket | None:
        neighbours = [places_of(self.variables, slots[0], slot) for slot in slots[1:]]
        # A copy with no children need not have the neighbours that its children would have given it.
        if any((places < 0).any() for places in neighbours):
            return None
        entries = []
        for number, own in axes.items():
            term = self.terms[number]
            places = places_of(self.variables, term.rows, term.slots[own.index(0)])
            entries.append(Entry(number, Link(places, self.variables.counts[name]), own))
        return Bucket(name, entries, slots, self._sizes(slots), len(self.terms), neighbours)


def places_of(variables: GroundVariables, rows: Atom, atom: Atom) -> Array:
    """Which of its attribute's variables an atom is, for each ground variable of `rows`; negative if none."""
    if atom == rows:
        return np.arange(variables.counts[rows.name], dtype=np.int32)
    return (
        (variables.numbers(atom, variables.bindings(rows)) - variables.starts[atom.name])
        .clip(-1)
        .astype(np.int32)
    )


def _renamed(atom: Atom, places: dict[str, str]) -> Atom:
    return Atom(
        atom.name, tuple([term if isinstance(term, Constant) else places[term] for term in atom.arguments])
    )
