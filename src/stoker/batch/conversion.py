"""Brings the values of one file or table into line with those of others."""

import dataclasses
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, casts_exactly, ints
from stoker.batch.box import Box
from stoker.batch.field import Field
from stoker.batch.values import Ragged, Values, as_array, as_ragged, objects
from stoker.errors import DataError

# The old positions on an axis in their new order: reversed, permuted, or None if they stay.
Picks = range | tuple[int, ...] | None

_NOT_A_TIME = np.iinfo(np.int64).min  # as xarray stores a missing time


@dataclass
class Mismatch(Exception):
    """Two of the fields that are joined disagree: field `number` and field `other`.

    `ours` and `theirs` say in words what each of them has.
    """

    number: int
    ours: str
    other: int
    theirs: str
    remedy: str


@dataclass(frozen=True, eq=False)
class Conversion:
    """Turns the values of a field into those of `field`. It is made by `reconcile`.

    A reader of boxes reads the `source_box`, and passes the result to `finish`.
    """

    field: Field
    name: str = ""
    path: str | None = None
    retypes: bool = False  # whether the dtype of `field` is a new one
    codes: Ints | None = None  # the new code for each old one
    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)
    order: tuple[int, ...] | None = None  # the old axis that each new one is
    picks: tuple[Picks, ...] = ()  # one for each new axis
    members: dict[str, "Conversion"] = dataclasses.field(default_factory=dict)

    @property
    def changes(self) -> bool:
        """Whether it does anything to the values."""
        return self._changes_items or self.order is not None or bool(self.picks)

    def giving(self, **changes: Any) -> "Conversion":
        """Return a copy with these changes to its `field`."""
        return replace(self, field=replace(self.field, **changes))

    def parameters(self) -> object:
        members = {name: each.parameters() for name, each in self.members.items()}
        return self.codes, str(self.scale), str(self.shift), self.order, self.picks, members

    def source_box(self, box: Box) -> tuple[Box, bool]:
        """Return the box to read for `box`, and whether that does all the cutting and ordering."""
        box = replace(box, unscaled=False, form="loose" if box.form == "encoded" else box.form)
        if self.order is None and (not self.picks or box.form == "shape"):
            return box, True
        if self.order is None and not self.field.ragged and not self.field.guessed:
            inner = replace(box, origins=None).within(self.picks)
            if inner is not None and box.origins is None:
                return inner, True
            shifted = self.picks[: 0 if box.origins is None else box.origins.shape[1]]
            # A crop can be shifted backwards along a reversed axis, but not along a permuted one.
            if inner and box.origins is not None and not any(type(p) is tuple for p in shifted):
                signs = ints([1 if picks is None else -1 for picks in shifted])
                return replace(inner, origins=box.origins * signs), True
        form = box.form if box.whole or box.form == "shape" else "loose"
        return Box(span=box.span, form=form), False

    def finish(self, values: Values, box: Box, is_cut: bool) -> Values:
        """Turn what was read with `source_box` into what `box` asks for."""
        if box.form == "shape":
            return values if is_cut else box.cut_shapes(as_array(values)[:, self.order])
        if not is_cut and (self.order is not None or self.picks):
            values = self._rearranged(as_array(values))
            values = box.cut(as_ragged(values) if self.field.ragged else values)
        converted: Values = self.convert_items(values)
        return converted

    def convert_items(self, values: Any) -> Any:
        """Convert each number where it is, without writing to `values`."""
        return self._items(values) if self._changes_items else values

    @property
    def _changes_items(self) -> bool:
        rescales = self.scale != 1 or self.shift != 0
        return self.retypes or rescales or self.codes is not None or bool(self.members)

    def _rearranged(self, array: Array) -> Array:
        axes = len(self.field.shape)
        if array.dtype == object and array.ndim == 1:
            return objects(self._rearranged(np.asarray(row)[None])[0] for row in array)
        outer = array.ndim - axes
        array = array.transpose(*range(outer), *(outer + old for old in self.order or range(axes)))
        for axis, picks in enumerate(self.picks):
            if isinstance(picks, range):
                array = np.flip(array, outer + axis)
            elif picks is not None:
                array = np.take(array, ints(picks), outer + axis)
        return np.ascontiguousarray(array)

    def _items(self, values: Any) -> Any:
        """Convert numbers, however deep they lie in arrays, lists and records."""
        if isinstance(values, Ragged):
            return Ragged(self._items(values.values), values.offsets)
        if isinstance(values, dict):
            converted = {
                n: each._items(values[n]) for n, each in self.members.items() if n in values
            }
            return values | converted
        if isinstance(values, list):
            return [self._items(item) for item in values]
        if not isinstance(values, np.ndarray):
            return values if values is None else self._numbers(np.array([values])).item()
        if values.dtype == object:
            return objects(map(self._items, values.flat)).reshape(values.shape)
        return self._numbers(values)

    def _numbers(self, values: Array) -> Array:
        dtype = values.dtype if self.field.dtype.hasobject else self.field.dtype
        if self.codes is not None:
            values = self._renumbered(values, self.codes)
        elif self.field.units:
            values = self._rescaled(values, dtype)
        if not casts_exactly(values, dtype):
            raise self._error(f"do not fit {dtype}")
        return values.astype(dtype, copy=False)

    def _renumbered(self, values: Array, codes: Ints) -> Array:
        """Numbers outside the codes, such as -1 or 255, mark missing values, and are kept."""
        named = (values >= 0) & (values < len(codes))
        if ((values >= len(codes)) & (values < len(self.field.names or ()))).any():
            raise self._error("include a code without a name, which would get one")
        return np.where(named, codes[np.where(named, values, 0).astype(np.int64)], values)

    def _rescaled(self, values: Array, dtype: DType) -> Array:
        rough = values.astype(np.float64) * float(self.scale) + float(self.shift)
        missing = values == _NOT_A_TIME
        if dtype.kind == "f":
            return np.where(missing, np.nan, rough)
        denominator = self.scale.denominator * self.shift.denominator
        scale, shift = int(self.scale * denominator), int(self.shift * denominator)
        if (np.abs(rough[~missing]) * denominator >= 2**63).any() or abs(shift) >= 2**63:
            raise self._error("do not fit int64")
        exact = values.astype(np.int64) * scale + shift
        if (exact % denominator)[~missing].any():
            raise self._error("are no whole numbers")
        return np.where(missing, _NOT_A_TIME, exact // denominator)

    def _error(self, problem: str) -> DataError:
        if self.field.names is not None:
            message = f"its values {problem}. Make them negative in .map, to mark them as missing."
        else:
            message = (
                f"in {self.field.units}, as the others count them, its times {problem}. Leave it "
                "out with fields=, or pass ignore=['units'] to stoker.open for the stored numbers."
            )
        return DataError(message, self.path, self.name)
