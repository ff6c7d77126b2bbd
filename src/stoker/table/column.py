"""Column: one field of a table, indexed like a NumPy array."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, Keys, slices
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE, WHOLE, Axis, Box, Wanted, parse_axes, positions
from stoker.batch.values import Batch, as_array, objects
from stoker.steps import plan
from stoker.steps.step import Request, Schema, Step
from stoker.storage import crew


def fresh_keys(schema: Schema, count: int) -> Keys | None:
    """Outside Stoker's loader, randomness comes from torch's generator."""
    return (
        keys.derive(keys.key_of(generators.draw_seed()), np.arange(count))
        if schema.random
        else None
    )


def fetch(step: Step, rows: Ints, own_keys: Keys | None, wanted: Wanted) -> Batch:
    with crew.at_hand() as threads:
        return threads.run(partial(plan.read, step, Request(rows, wanted, own_keys)))


class Column:
    """`table["x"]`. Indexing takes rows in any order, and reads only what it needs."""

    def __init__(self, step: Step, name: str) -> None:
        self._step, self._name, self._field = step, name, step.schema.field(name)

    @property
    def dtype(self) -> DType:
        return self._field.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self), *self._field.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self._step.schema.length

    def __repr__(self) -> str:
        return f"Column({self._name!r}, {len(self):,} rows of {self._field})"

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __iter__(self) -> Iterator[Any]:
        for part in slices(len(self), (1 << 22) // max(self._field.size, 1)):
            yield from self._read(positions(part, len(self)), LOOSE)

    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __ne__(self, other: object) -> Any:
        return self[:] != other

    def __getitem__(self, index: Any) -> Any:
        parts = _spelt_out(index, self.ndim)
        indexing = [n for n, part in enumerate(parts) if part is not None and part is not ...]
        # Read the positions that each axis needs, then let NumPy combine them by its own rules.
        rest, first = list(parts), indexing[0]
        rows = positions(parts[first], len(self))
        rest[first] = (
            slice(None)
            if isinstance(parts[first], slice)
            else np.arange(rows.size).reshape(rows.shape)[()]
        )
        inner = tuple(parts[n] for n in indexing[1:])
        whole = all(isinstance(part, slice) and part == slice(None) for part in inner)
        if self._field.ragged:
            found = self._read(rows.reshape(-1), WHOLE if rows.ndim else LOOSE)
            if found.ndim == 1:
                found = found if whole else objects(np.asarray(row)[inner] for row in found)
                return found.reshape(rows.shape)[()]
            return found[tuple(rest)]
        axes: list[Axis] = []
        for number, size in zip(indexing[1:], self._field.shape, strict=True):
            if isinstance(parts[number], slice):
                axes += parse_axes(parts[number], (size,)) or ()
                rest[number] = slice(None)
            else:
                picked = positions(parts[number], size or 0)
                distinct, places = np.unique(picked, return_inverse=True)
                axes.append(tuple(distinct.tolist()))
                rest[number] = places.reshape(picked.shape)[()]
        box = Box(tuple(axes)) if not whole else WHOLE if rows.ndim else LOOSE
        found = self._read(rows.reshape(-1), box)
        others = (part for n, part in enumerate(rest) if n != first and part is not ...)
        if first == 0 and rows.ndim == 1 and all(isinstance(part, slice) for part in others):
            return found
        return found[tuple(rest)]

    def _read(self, rows: Ints, box: Box) -> Array:
        own_keys = fresh_keys(self._step.schema, len(rows))
        return as_array(fetch(self._step, rows, own_keys, {self._name: box})[self._name])


def _spelt_out(index: Any, count: int) -> list[Any]:
    """With a part for each axis. An `...` stays only where it stands for no axis."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else [index]:
        plain = part is None or part is ... or isinstance(part, slice)
        array = None if plain else np.asarray(part)
        parts += (
            array.nonzero()
            if array is not None and array.dtype == bool and array.ndim > 1
            else [part]
        )
    dots = [n for n, part in enumerate(parts) if part is ...]
    spare = count - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for a column with {count} axes: {index!r:.80}")
    if spare:
        at = dots[0] if dots else len(parts)
        parts[at : at + 1] = [slice(None)] * spare
    return parts
