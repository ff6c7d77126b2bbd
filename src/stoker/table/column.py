"""Column: one field of a table, indexed like a NumPy array."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, Keys, ints, slices
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE, WHOLE, Axis, Box, Wanted, positions
from stoker.batch.indexing import index_rows, selectors_of, takes_axis
from stoker.batch.values import Batch, as_array, stacked_if_alike
from stoker.query.plan import error_at
from stoker.query.randomness import read_outside_loader
from stoker.query.step import Request, Schema, Step
from stoker.runtime.threads import current_pool
from stoker.storage import limits

_MANY_ROWS = 1 << 20


def fresh_keys(schema: Schema, count: int) -> Keys | None:
    """Draw a random key for each row from torch's generator, for reads outside Stoker's loader.

    Returns None if no step is random.
    """
    if not schema.random:
        return None
    return keys.derive(keys.key_of(generators.draw_seed()), np.arange(count))


def rows_at(step: Step, index: Any, names: list[str] | None = None) -> Ints:
    """Return the rows that an index picks, to read the fields `names`, or all, whole.

    A small file may describe so many rows that their very numbers would fill the memory.
    """
    length = step.schema.length
    if isinstance(index, slice) and len(picked := range(length)[index]) > _MANY_ROWS:
        fields = (
            step.schema.fields[name] for name in (step.schema.visible if names is None else names)
        )
        exact = (field.size for field in fields if not (field.ragged or field.dtype.hasobject))
        if limits.is_beyond_memory(len(picked) * (8 + sum(exact))):
            first = Request(ints(picked[:1]), {}, fresh_keys(step.schema, 1))
            raise error_at(step, first, 0, None, limits.beyond_memory((len(picked),)))
    return positions(index, length)


def fetch(step: Step, rows: Ints, row_keys: Keys | None, wanted: Wanted) -> Batch:
    """Read rows now, with a thread pool for the steps that can use one."""
    with current_pool() as pool:
        return pool.run(partial(read_outside_loader, step, Request(rows, wanted, row_keys)))


class Column:
    """One field of a table, as `table["x"]` gives it. Indexing reads only what it needs."""

    def __init__(self, step: Step, name: str) -> None:
        self._step, self._name = step, name
        self._field = step.schema.field(name)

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
        for selector in slices(len(self), (1 << 22) // max(self._field.size, 1)):
            yield from self._read(positions(selector, len(self)), LOOSE)

    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __ne__(self, other: object) -> Any:
        return self[:] != other

    def __getitem__(self, index: Any) -> Any:
        # Read the positions that each axis needs, then let NumPy combine them by its own rules.
        # For that, each selector is replaced by one into what has been read.
        selectors = selectors_of(_without_nested_masks(index), self.ndim)
        first, *later = (n for n, selector in enumerate(selectors) if takes_axis(selector))
        inside = tuple(selectors[n] for n in later)
        whole = all(isinstance(selector, slice) and selector == slice(None) for selector in inside)
        rows = rows_at(self._step, selectors[first], [self._name] if whole else [])
        if isinstance(selectors[first], slice):
            selectors[first] = slice(None)
        else:
            selectors[first] = np.arange(rows.size).reshape(rows.shape)[()]
        box = WHOLE if rows.ndim else LOOSE

        if self._field.ragged or not (whole or self._step.takes_boxes(self._name)):
            found = self._read(rows.reshape(-1), box if self._field.ragged else LOOSE)
            if found.ndim > (1 if whole else len(inside)):
                return found[tuple(selectors)]
            if not whole:
                found = index_rows(found, inside, len(inside))
            found = found.reshape(rows.shape)
            return (found if self._field.ragged else stacked_if_alike(found))[()]

        if not whole:
            axes = []
            for number, size in zip(later, self._field.shape, strict=True):
                axis, selectors[number] = _narrow_axis(selectors[number], size or 0)
                axes.append(axis)
            box = Box(tuple(axes))
        found = self._read(rows.reshape(-1), box)
        only_slices = all(
            isinstance(selector, slice) or selector is ... for selector in selectors[1:]
        )
        if first == 0 and rows.ndim == 1 and only_slices:
            return found
        return found[tuple(selectors)]

    def _read(self, rows: Ints, box: Box) -> Array:
        row_keys = fresh_keys(self._step.schema, len(rows))
        return as_array(fetch(self._step, rows, row_keys, {self._name: box})[self._name])


def _narrow_axis(selector: Any, size: int) -> tuple[Axis, Any]:
    """The positions to read on one axis, and the index that picks `selector` out of them."""
    if isinstance(selector, slice):
        return (None if selector == slice(None) else range(size)[selector]), slice(None)
    picked = positions(selector, size)
    distinct, inverse = np.unique(picked, return_inverse=True)
    return tuple(distinct.tolist()), inverse.reshape(picked.shape)[()]


def _without_nested_masks(index: Any) -> tuple[Any, ...]:
    """Replace each mask over several axes by positions on each of them, as NumPy does."""
    selectors: list[Any] = []
    for selector in np.index_exp[index]:
        array = np.asarray(selector)
        is_nested_mask = array.dtype == bool and array.ndim > 1
        selectors += array.nonzero() if is_nested_mask else [selector]
    return tuple(selectors)
