"""`join`: the fields of two tables side by side, matched by position or by key."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.box import Wanted
from stoker.batch.values import as_array
from stoker.errors import DataError, listing
from stoker.steps.plan import error_at, read_field
from stoker.steps.step import Edges, Needs, Reading, Request, Step

Key = Callable[[Any], Any] | None


class Join(Step):
    """Puts the fields `names` of row `i` of `right` beside row `i` of `left`."""

    def __init__(self, left: Step, right: Step, names: list[str], *, by_key: bool) -> None:
        self.inputs, self._names, self._by_key = (left, right), frozenset(names), by_key
        ours, theirs = left.schema, right.schema
        if ours.length != theirs.length:
            raise DataError(
                f"cannot join {theirs.length:,} rows to {ours.length:,} by position. Pass on= to "
                "match them by a field."
            )
        if clashes := self._names.intersection(ours.visible):
            message = f"both sides have {listing(sorted(clashes))}. Rename one side with .select."
            raise DataError(message, field=min(clashes))
        spans = (ours.spans - self._names) | (frozenset() if by_key else theirs.spans & self._names)
        fields = {name: theirs.fields[name] for name in names}
        self.schema = ours.beside(theirs).changing(fields, spans=spans)

    def read(self, request: Request) -> Reading:
        theirs = {name: box for name, box in request.wanted.items() if name in self._names}
        ours = {name: box for name, box in request.wanted.items() if name not in theirs}
        left, right = self.inputs
        # The right side gets other keys, or random steps on both sides would draw alike.
        parts = [(left, request.of(ours)), (right, request.of(theirs).keyed(1))]
        first, second = yield Needs(parts)
        return first | second

    def describe(self, wanted: Wanted) -> str:
        return ""

    def parameters(self) -> object:
        return sorted(self._names)

    def edges(self, kind: Edges) -> Ints:
        """Return the left side's edges. A join by position adds the right side's segments."""
        ours = self.inputs[0].edges(kind)
        if self._by_key or kind == "chunks":
            return ours
        return np.union1d(ours, self.inputs[1].edges(kind))

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return self.inputs[name in self._names].scaling(name)


def keys_of(step: Step, on: str, key: Key) -> list[Any]:
    """Read the field `on` of all rows as join keys: bytes are decoded, then `key` is applied."""
    if step.schema.field(on).shape:
        raise DataError("a key must be one value a row. Join on another field.", field=on)
    values = as_array(read_field(step, on)).tolist()
    for row, value in enumerate(values):
        value = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
        try:
            values[row] = value if key is None else key(value)
        except (ValueError, TypeError, LookupError) as error:
            message = f"key= fails on {value!r} ({error}). Correct it, or leave this row out."
            raise _error(step, row, on, message) from error
    return values  # type: ignore[no-any-return]


def matching_rows(left: Step, right: Step, on: tuple[str, str], key: Key) -> Ints:
    """Return, for each row of `left`, the row of `right` that has its key.

    `key` is applied to the right side too if both sides are text or neither is.
    """
    textual = left.schema.field(on[0]).dtype.kind in "OSU"
    alike = textual == (right.schema.field(on[1]).dtype.kind in "OSU")
    rows: dict[Any, int] = {}
    for row, value in enumerate(keys_of(right, on[1], key if alike else None)):
        if rows.setdefault(value, row) != row:
            message = f"the key {value!r} is repeated. Keep one row for each."
            raise _error(right, row, on[1], message)
    return ints(look_up(left, on[0], keys_of(left, on[0], key), rows, "the other table"))


def look_up(step: Step, on: str, keys: list[Any], values: Any, what: str) -> list[Any]:
    """Return the value for each key, or raise an error that names the row of a missing one.

    `values` is a mapping, a function, or a sequence that the keys are positions in.
    """
    if hasattr(values, "iloc"):  # a pandas Series
        if not values.index.is_unique:
            raise DataError(f"{what} has repeated keys. Keep one value for each.", field=on)
        values = values.to_dict()
    by_position = not isinstance(values, Mapping) and not callable(values)
    find, found = values if callable(values) else values.__getitem__, []
    for row, key in enumerate(keys):
        try:
            if by_position and not (isinstance(key, int) and key >= 0):
                raise KeyError(key)
            found.append(find(key))
        except LookupError as error:
            message = f"{what} has no key {key!r}."
            if isinstance(values, Mapping) and values:
                message += f" Its keys are like {next(iter(values))!r}."
            remedy = "Add it, convert keys with key=, or leave this row out with .subset."
            raise _error(step, row, on, f"{message} {remedy}") from error
    return found


def _error(step: Step, row: int, field: str, message: str) -> DataError:
    return error_at(step, Request(np.array([row]), {}, probe=True), 0, field, message)
