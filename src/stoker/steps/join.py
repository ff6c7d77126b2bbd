"""`join`: the fields of two tables side by side, matched by position or by key."""

import functools
from collections.abc import Callable, Mapping
from datetime import date
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, DType, Ints, ints
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import as_array, objects
from stoker.errors import DataError, listing
from stoker.query.plan import error_at, read_field
from stoker.query.runs import Runs
from stoker.query.step import Edges, Needs, Reading, Request, Step
from stoker.steps.align import aligned_beside, with_common_units
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset

Key = Callable[[Any], Any] | None
NO_PARTNER = object()


class Join(Step):
    """Puts the fields `names` of row `i` of `right` beside row `i` of `left`."""

    is_rowwise = passes_boxes_on = True

    def __init__(self, left: Step, right: Step, names: list[str], *, by_key: bool) -> None:
        right = aligned_beside(left, right, names)
        self.inputs, self._names, self._by_key = (left, right), frozenset(names), by_key
        ours, theirs = left.schema, right.schema
        if ours.length != theirs.length:
            raise DataError(
                f"cannot join {theirs.length:,} rows to {ours.length:,} by position. Pass on= to "
                "match them by a field."
            )
        if not by_key:
            _check_recordings(left, right)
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
        requests = [(left, request.of(ours)), (right, request.of(theirs).keyed(1))]
        first, second = yield Needs(requests)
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

    def rows_behind(self, rows: Runs) -> list[Runs]:
        """A row that is looked up by key, such as a class's name, is meant to serve many."""
        return [rows, rows.within(0, 0) if self._by_key else rows]

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return self.inputs[name in self._names].scaling(name)


def _check_recordings(left: Step, right: Step) -> None:
    """Raise if as many videos as tables have other lengths, as when their names sort apart."""
    steps = (*left.walk(), *right.walk())
    if any(isinstance(step, Stored) and step.source.has_recordings for step in steps):
        ours, theirs = (np.unique(side.edges("segments")) for side in (left, right))
        if len(ours) == len(theirs) and len(odd := np.flatnonzero(ours != theirs)):
            start = ours[odd[0] - 1]
            message = (
                f"this file has {ours[odd[0]] - start:,} rows, but the one that it is joined with "
                f"has {theirs[odd[0]] - start:,}. Open both sides in one order, as with lists of "
                "files. If they are only cut at other places, pass on='_index'."
            )
            raise error_at(left, Request(ints([start]), {}, probe=True), 0, None, message)


def keys_of(step: Step, on: str, key: Key, by_names: bool, unit: DType | None = None) -> list[Any]:
    """Read the field `on` of all rows as join keys: bytes are decoded, then `key` is applied.

    With `by_names`, the codes of a categorical field are replaced by what they stand for. Dates are
    converted to `unit`, if there is one.
    """
    field = step.schema.field(on)
    if field.shape:
        raise DataError("a key must be one value a row. Join on another field.", field=on)
    array = as_array(read_field(step, on))
    if by_names:
        array = objects([*(field.names or ()), None])[field.places_in_names(array)]
    values = (array if unit is None else array.astype(unit)).tolist()
    for row, value in enumerate(values):
        value = value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
        try:
            values[row] = value if key is None else key(value)
        except (ValueError, TypeError, LookupError) as error:
            message = f"key= fails on {value!r} ({error}). Correct it, or leave this row out."
            raise _error(step, row, on, message) from error
    return values  # type: ignore[no-any-return]


def matching_rows(left: Step, right: Step, on: tuple[str, str], key: Key, drops: bool) -> list[Any]:
    """Return, for each row of `left`, the row of `right` that has its key, as `look_up` does.

    `key` is applied to the right side too if both sides are text or neither is.
    """
    if key is None:
        left, right = with_common_units(left, right, on)
    ours, theirs = left.schema.field(on[0]), right.schema.field(on[1])
    # Two categorical fields may number the same names differently.
    ours_by_names = _by_names(ours, key, _is_text(theirs, True))
    theirs_by_names = theirs.is_keyed_by_names(_is_text(ours, True))
    alike = _is_text(ours, ours_by_names) == _is_text(theirs, theirs_by_names)
    # As Python objects, the same date would differ from one unit to another.
    dated = ours.dtype.kind == theirs.dtype.kind and ours.dtype.kind in "Mm"
    unit = np.result_type(ours.dtype, theirs.dtype) if dated else None
    rows: dict[Any, int] = {}
    for row, value in enumerate(
        keys_of(right, on[1], key if alike else None, theirs_by_names, unit)
    ):
        if rows.setdefault(value, row) != row:
            message = f"the key {value!r} is repeated. Keep one row for each."
            raise _error(right, row, on[1], message)
    keys = keys_of(left, on[0], key, ours_by_names, unit)
    return look_up(left, on[0], keys, rows, "the other table", drops)


def look_up_columns(
    step: Step, on: str, key: Key, sources: Mapping[str, Any], drops: bool
) -> dict[str, list[Any]]:
    """Return, for each new field, what its source gives for the key of each row."""
    columns, keys = {}, functools.cache(partial(keys_of, step, on, key))
    for name, source in sources.items():
        if hasattr(source, "iloc"):  # a pandas Series
            if not source.index.is_unique:
                raise DataError(f"{name!r} has repeated keys. Keep one value for each.", field=on)
            source = source.to_dict()
        source = source.numpy() if isinstance(source, torch.Tensor) else source
        has_text_keys = isinstance(source, Mapping) and isinstance(next(iter(source), 0), str)
        field, unit = step.schema.field(on), None
        by_names = _by_names(field, key, has_text_keys and key is None)
        if field.dtype.kind == "M" and key is None and isinstance(source, Mapping):
            source, unit = _in_common_unit(source, field.dtype)
        columns[name] = look_up(step, on, keys(by_names, unit), source, repr(name), drops)
    return columns


def look_up(step: Step, on: str, keys: list[Any], values: Any, what: str, drops: bool) -> list[Any]:
    """Return the value for each key. With `drops` a missing one gives `NO_PARTNER`, else an error.

    `values` is a mapping, a function, or a sequence that the keys are positions in.
    """
    by_position = not isinstance(values, Mapping) and not callable(values)
    find, found = values if callable(values) else values.__getitem__, []
    for row, key in enumerate(keys):
        try:
            if by_position and not (isinstance(key, int) and key >= 0):
                raise KeyError(key)
            found.append(find(key))
        except LookupError as error:
            found.append(NO_PARTNER)
            # If no row at all has a partner, the keys are of different kinds.
            if drops and (row + 1 < len(keys) or any(x is not NO_PARTNER for x in found)):
                continue
            message = f"{what} has no key {key!r}" + (", nor any other of them." if drops else ".")
            if isinstance(values, Mapping) and values:
                message += f" Its keys are like {next(iter(values))!r}."
            remedy = "Add it, convert keys with key=, or pass missing='drop'."
            remedy = "Convert keys with key=." if drops else remedy
            raise _error(step, row, on, f"{message} {remedy}") from error
    return found


def without_unmatched(
    step: Step, columns: dict[str, list[Any]]
) -> tuple[Step, dict[str, list[Any]]]:
    """Leave the rows that have `NO_PARTNER` in any column out of both the step and the columns."""
    matched = np.ones(step.schema.length, bool)
    for column in columns.values():
        matched &= np.array([value is not NO_PARTNER for value in column], bool)
    if matched.all():
        return step, columns
    kept = {name: list(compress(column, matched)) for name, column in columns.items()}
    return Subset(step, np.flatnonzero(matched)), kept


def _by_names(field: Field, key: Key, other_is_text: bool) -> bool:
    """Whether a categorical field is matched by its names. `key` gets what its library shows."""
    return field.is_keyed_by_names(other_is_text or (key is not None and not field.is_label))


def _in_common_unit(source: Mapping[Any, Any], dtype: DType) -> tuple[Any, DType | None]:
    """Convert keys that are dates as `keys_of` would, and return the unit that it must use."""
    if not all(isinstance(key, date | np.datetime64) for key in source):
        return source, None
    stamps = np.array([getattr(key, "asm8", key) for key in source], "M8")  # pandas' nanoseconds
    unit = np.result_type(stamps.dtype, dtype)
    return dict(zip(stamps.astype(unit).tolist(), source.values(), strict=True)), unit


def _is_text(field: Field, by_names: bool) -> bool:
    if by_names and field.names:
        return isinstance(field.names[0], str)
    return field.dtype.kind in "OSU"


def _error(step: Step, row: int, field: str, message: str) -> DataError:
    return error_at(step, Request(np.array([row]), {}, probe=True), 0, field, message)
