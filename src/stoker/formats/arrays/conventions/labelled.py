"""An open array of xarray, netCDF4 or Zarr, as a `Node`."""

import posixpath
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.formats.arrays.conventions import packing
from stoker.formats.arrays.conventions.node import NamedAxis
from stoker.sources.layouts import InMemory, Layout


@dataclass(frozen=True, eq=False)
class LabelledArray:
    array: Any
    name: str
    attributes: Mapping[str, Any]
    axis_names: Sequence[str | None]
    coordinates_of: Callable[[Any], Any]  # gives the library's array for an axis, or None

    path = ""
    parent = None
    is_unpacked_by_default = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def get(self, name: str) -> None:
        return None

    def keys(self) -> list[str]:
        return []

    def axes(self) -> list[NamedAxis]:
        return [NamedAxis(name, self._coordinates(name)) for name in self.axis_names]

    def layout(self) -> Layout:
        return InMemory(self.values())

    def values(self) -> Array:
        return np.asarray(self.array[...])

    def _coordinates(self, name: str | None) -> "LabelledArray | None":
        found = self.coordinates_of(name) if name else None
        is_dates = found is not None and getattr(found.dtype, "kind", "") == "M"  # which may differ
        return None if is_dates else labelled(found, str(name))


def labelled(array: Any, name: str) -> LabelledArray | None:
    """Return what tells an array's units and axes, if its library knows them."""
    match type(array).__module__.partition(".")[0], type(array).__name__:
        case "xarray", "DataArray":
            coordinates = {str(key): each for key, each in array.coords.items()}
            return LabelledArray(array, name, array.attrs, [*map(str, array.dims)], coordinates.get)
        case "netCDF4", "Variable":
            applied = packing.ATTRIBUTES if array.scale else ()
            kept = {key: array.getncattr(key) for key in array.ncattrs() if key not in applied}
            return LabelledArray(array, name, kept, array.dimensions, array.group().variables.get)
        case "zarr", "Array" if hasattr(array, "metadata"):
            names = getattr(array.metadata, "dimension_names", None)
            names = names or array.attrs.get("_ARRAY_DIMENSIONS", ())
            return LabelledArray(array, name, array.attrs, names, partial(_zarr_beside, array))
    return None


def _zarr_beside(array: Any, name: str) -> Any:
    path = posixpath.join(posixpath.dirname(array.path), name)
    try:
        return sys.modules["zarr"].open_array(array.store, path=path, mode="r")
    except (FileNotFoundError, ValueError):
        return None
