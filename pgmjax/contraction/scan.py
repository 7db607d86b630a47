"""Many small steps as one loop, whose compile time does not depend on their number.

Every tensor is a run of one (entries, rows) buffer. Each turn of the loop writes a chunk of
entries, `out = Σ buffer[a] * buffer[b]` over a few terms, with the places `a` and `b` as data.
"""

import os
from collections import defaultdict
from functools import reduce
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from pgmjax.contraction.arithmetic import Arithmetic
from pgmjax.contraction.layout import positions_in
from pgmjax.contraction.network import Indices
from pgmjax.contraction.program import ONE
from pgmjax.contraction.rescaling import Kind, Operation
from pgmjax.core.arrays import Array

_ZERO_AT, _ONE_AT = 0, 1
_TERMS = int(os.environ.get("K", 2))
_CHUNK = int(os.environ.get("C", 32))


class Loop(NamedTuple):
    """For each chunk: where it goes, its (2, terms, entries) operands, and which entries are special."""

    starts: Array
    places: Array
    maximised: Array | None
    inverted: Array | None


class _Sums(NamedTuple):
    """(2, terms, entries) places, whose results are stored under `key`."""

    key: object
    places: Array
    kind: Kind


@final
class Buffer:
    """Decides where tensors lie, and writes the loops that fill them."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes, self.length = sizes, 2
        self.starts: dict[object, int] = {ONE: _ONE_AT}

    def reserve(self, key: object, entries: int) -> None:
        """Give a tensor the next places."""
        self.starts[key] = self.length
        self.length += entries

    def loop(self, operations: list[Operation], layouts: list[Indices]) -> Loop:
        """The loop for some steps, level by level. A long sum takes several levels."""
        readers: dict[int, list[Operation]] = defaultdict(list)
        missing = {op.out: {op.a, op.b}.difference(self.starts) for op in operations}
        for op in operations:
            for tensor in missing[op.out]:
                readers[tensor].append(op)
        level = [(op, self._places(op, layouts)) for op in operations if not missing[op.out]]
        starts, places, kinds = [], [], []
        while level:
            first, following = self.length, []
            for op, terms in level:
                parts = -(-terms.shape[1] // _TERMS)
                padded = np.full((2, parts * _TERMS, terms.shape[2]), _ZERO_AT, np.int32)
                padded[:, : terms.shape[1]] = terms
                places.append(padded.reshape(2, _TERMS, -1))
                start, entries = self.length, places[-1].shape[2]
                kinds.append(np.full(entries, "sum" if op.kind == "invert" and parts > 1 else op.kind))
                self.reserve(op.out, entries)
                if parts > 1:
                    partial = np.arange(start, start + entries).reshape(parts, -1)
                    following.append((op, np.stack([partial, np.full_like(partial, _ONE_AT)])))
            done = {op.out for op, _ in level}.difference(op.out for op, _ in following)
            for tensor in sorted(done):
                for op in readers[tensor]:
                    missing[op.out].remove(tensor)
                    if not missing[op.out]:
                        following.append((op, self._places(op, layouts)))
            # The last chunk of a level spills zeros over places that later levels write.
            spare = (first - self.length) % _CHUNK
            places.append(np.full((2, _TERMS, spare), _ZERO_AT, np.int32))
            kinds.append(np.full(spare, "sum"))
            starts += range(first, self.length, _CHUNK)
            level = following
        kind = np.concatenate(kinds).reshape(-1, _CHUNK, 1)
        flags = [flag if flag.any() else None for flag in (kind == "max", kind == "invert")]
        chunks = np.concatenate(places, axis=2).reshape(2, _TERMS, -1, _CHUNK).transpose(2, 0, 1, 3)
        return Loop(np.array(starts, np.int32), np.ascontiguousarray(chunks), *flags)

    def _places(self, op: Operation, layouts: list[Indices]) -> Array:
        kept = layouts[op.out]
        summed = tuple([index for index in dict.fromkeys(layouts[op.a] + layouts[op.b]) if index not in kept])
        places = [self.starts[t] + positions_in(layouts[t], summed + kept, self.sizes) for t in (op.a, op.b)]
        return np.stack(places).reshape(2, -1, np.prod([self.sizes[index] for index in kept], dtype=int))

    def new(self, arithmetic: Arithmetic, rows: int, dtype: np.dtype[np.floating]) -> Array:
        """The array, holding only its zero and its one."""
        is_one = (np.arange(self.length + _CHUNK) == _ONE_AT)[:, None]
        return jnp.broadcast_to(
            jnp.where(is_one, arithmetic.one, arithmetic.zero).astype(dtype), (len(is_one), rows)
        )


def take(array: Array, places: Array) -> Array:
    """`array[places]`, without the checks and the wrapping of negative places that cost time to compile and run."""
    return array.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def run_loop(loop: Loop, buffer: Array, arithmetic: Arithmetic) -> Array:
    """The buffer with the loop's results in it."""

    def turn(buffer: Array, chunk: Loop) -> tuple[Array, None]:
        read = take(buffer, chunk.places)
        terms = [arithmetic.times(read[0, k], read[1, k]) for k in range(_TERMS)]
        out = arithmetic.add(terms)
        if chunk.maximised is not None:
            out = jnp.where(chunk.maximised, reduce(jnp.maximum, terms), out)
        if chunk.inverted is not None:
            out = jnp.where(chunk.inverted, arithmetic.invert(out), out)
        return jax.lax.dynamic_update_slice_in_dim(
            buffer, out, chunk.starts, 0, allow_negative_indices=False
        ), None

    return jax.lax.scan(turn, buffer, loop)[0]
