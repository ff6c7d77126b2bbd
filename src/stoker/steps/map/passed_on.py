"""Finds what is left of the meaning of fields after the function in a `map`.

A field that is passed on keeps all of it, and one computed item by item keeps its axes.
A few rows prove nothing about the others. So such a meaning is only presumed: it is shown and
checked, but no value is converted by it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.batch.meaning import NO_MEANING, Meaning
from stoker.batch.values import Batch, Ragged, Values


class PassedOn:
    """Stands in for the user's function while that is tried on `batch`, which has `fields`."""

    def __init__(
        self, function: Callable[..., Any], fields: dict[str, Field], batch: Batch
    ) -> None:
        self._function, self._fields = function, fields
        # Copies, since the function may write to its input.
        self._given = {
            name: np.array(_items(values))
            for name, values in batch.items()
            if fields[name].meaning != NO_MEANING
        }
        self._passed_on: dict[str, str] = {}  # for each result that is an input itself, its name

    def __call__(self, argument: dict[str, Any], *rng: Any) -> Any:
        given = {id(argument[name]): (name, argument[name]) for name in self._given}
        result = self._function(argument, *rng)
        for name, value in result.items() if isinstance(result, Mapping) else ():
            if id(value) in given:
                self._passed_on[name] = given[id(value)][0]
        return result

    def meanings(self, made: Batch) -> dict[str, Meaning]:
        found = {name: self._meaning(name, _items(values)) for name, values in made.items()}
        return {name: replace(each, is_presumed=True) for name, each in found.items() if each}

    def _meaning(self, name: str, items: Array) -> Meaning | None:
        source = self._passed_on.get(name, name)
        if (given := self._given.get(source)) is not None:
            is_numeric = _are_numbers(given, items)
            if np.array_equal(given, items, True) if is_numeric else name in self._passed_on:
                return self._fields[source].meaning
        for other in (source, *self._given):
            given, field = self._given.get(other), self._fields.get(other)
            if field and field.dimensions and given is not None and given.shape == items.shape:
                if _are_numbers(given, items) and not _is_rearranged(given, items):
                    return Meaning(dimensions=field.dimensions, row_dimension=field.row_dimension)
                break
        return None


def _are_numbers(*arrays: Array) -> bool:
    return all(array.dtype.kind in "biuf" for array in arrays)


def _is_rearranged(given: Array, made: Array) -> bool:
    return np.array_equal(np.sort(given, None), np.sort(made, None), equal_nan=True)


def with_last_codes(batch: Batch, fields: dict[str, Field]) -> Batch:
    """Return rows that have the highest codes, which a function that merges classes changes."""
    return batch | {
        name: np.full_like(values, len(names) - 1)
        for name, values in batch.items()
        if (names := fields[name].names) and _are_codes(values)
    }


def _are_codes(values: Values) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf"


def _items(values: Values) -> Array:
    return _items(values.values) if isinstance(values, Ragged) else values
