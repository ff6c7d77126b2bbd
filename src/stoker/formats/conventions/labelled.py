"""A `DataArray` of xarray, as a `Node`. Its values have been unpacked already."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.formats.conventions.node import NamedAxis
from stoker.sources.layouts import InMemory, Layout


@dataclass(frozen=True, eq=False)
class LabelledArray:
    array: Any
    name: str

    path = ""
    parent = None
    is_unpacked_by_default = False

    @property
    def attributes(self) -> Mapping[str, Any]:
        return dict(self.array.attrs)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def get(self, name: str) -> None:
        return None

    def keys(self) -> list[str]:
        return []

    def axes(self) -> list[NamedAxis]:
        known = {
            name: LabelledArray(each, str(name))
            for name, each in self.array.coords.items()
            if each.dtype.kind != "M"  # dates are expected to differ
        }
        return [NamedAxis(str(name), known.get(name)) for name in self.array.dims]

    def layout(self) -> Layout:
        return InMemory(self.values())

    def values(self) -> Array:
        return np.asarray(self.array.values)
