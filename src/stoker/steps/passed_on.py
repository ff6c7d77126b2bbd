"""Finds the fields that the function in a `map` passes on as they are, which keep their meaning.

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
        self._sources: dict[str, str] = {}  # for each result that is one of the inputs itself

    def __call__(self, argument: dict[str, Any], *rng: Any) -> Any:
        given = {id(argument[name]): (name, argument[name]) for name in self._given}
        result = self._function(argument, *rng)
        for name, value in result.items() if isinstance(result, Mapping) else ():
            if id(value) in given:
                self._sources[name] = given[id(value)][0]
        return result

    def meanings(self, made: Batch) -> dict[str, Meaning]:
        """Return the meanings of those results that equal the input that they were taken from."""
        found = {}
        for name, values in made.items():
            source, items = self._sources.get(name, name), _items(values)
            if (given := self._given.get(source)) is None:
                continue
            is_numeric = given.dtype.kind in "biuf" and items.dtype.kind in "biuf"
            if np.array_equal(given, items, True) if is_numeric else name in self._sources:
                found[name] = replace(self._fields[source].meaning, is_presumed=True)
        return found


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
