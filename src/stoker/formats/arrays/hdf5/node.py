"""The groups and datasets of h5py, as the `Node`s that conventions look at."""

import math
import posixpath
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from stoker.arrays import Array
from stoker.formats.arrays.conventions.node import LEAVE_IT_OUT, NamedAxis, text_of
from stoker.formats.arrays.hdf5.access import Slices
from stoker.sources.layouts import Layout
from stoker.storage import limits
from stoker.storage.listing import natural

_NETCDF_MARKS = ("_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates")


@dataclass(frozen=True, eq=False)
class Hdf5Node:
    """An open group or dataset. It was reached from `base`, by the path `steps`."""

    item: Any
    path: str
    layout_of: Callable[[Any], Layout]
    base: "Hdf5Node | None" = None
    steps: str = ""

    @cached_property
    def name(self) -> str:
        whole = posixpath.join(self.base.name, self.steps) if self.base else self.item.name
        return str(whole).strip("/")

    @cached_property
    def parent(self) -> "Hdf5Node | None":
        if self.base is None:
            return Hdf5Node(self.item.parent, self.path, self.layout_of) if self.name else None
        above = posixpath.dirname(self.steps)
        return self.base.get(above) if above else self.base

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        return _Attributes(self.item.attrs)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        return (self.item.shape or ()) if isinstance(self.item, h5py.Dataset) else None

    @property
    def is_unpacked_by_default(self) -> bool:
        """Whether it is netCDF. Plain HDF5 is read with h5py, which gives the stored numbers."""
        holders = [self.item, self.item.file, *filter(None, self._scales)]
        is_marked = any(mark in holder.attrs for holder in holders for mark in _NETCDF_MARKS)
        return is_marked or self.path.lower().endswith((".nc", ".nc4"))

    @property
    def is_bare_dimension(self) -> bool:
        """Whether netCDF has made this dataset, which holds nothing, only to name a dimension."""
        return (text_of(self, "NAME") or "").startswith("This is a netCDF dimension but not")

    def get(self, name: str) -> "Hdf5Node | None":
        item = self.item.get(name) if isinstance(self.item, h5py.Group) and name else None
        if item is None:
            return None
        return Hdf5Node(item, self.path, self.layout_of, self, name.rstrip("/"))

    def keys(self) -> list[str]:
        return list(self.item)

    def subgroups(self) -> dict[str, "Hdf5Node"]:
        nodes = ((key, self.get(key)) for key in sorted(self.item, key=natural))
        return {key: node for key, node in nodes if node and isinstance(node.item, h5py.Group)}

    def axes(self) -> list[NamedAxis]:
        if text_of(self, "CLASS") == "DIMENSION_SCALE" and len(self.shape or ()) == 1:
            return [self._as_axis()]
        if not self._scales and "DIMENSION_LABELS" not in self.attributes:
            return []
        found = []
        for number, axis in enumerate(self.item.dims):
            scale = self._scales[number] if self._scales else None
            named = self._nearest(scale)._as_axis() if scale else NamedAxis(None, None)
            found.append(NamedAxis(axis.label or named.name, named.coordinates))
        return found

    def layout(self) -> Layout:
        return self.layout_of(self.item)

    def values(self) -> Array:
        return self._values

    @cached_property
    def _values(self) -> Array:
        size = math.prod(self.shape or ()) * self.item.dtype.itemsize
        if limits.is_beyond_limit(size, 0):  # only then is the file asked for its size
            stored = self.item.file.id.get_filesize()
            limits.check_inflation(size, stored, self.path, self.name, LEAVE_IT_OUT)
        if self.item.dtype.hasobject and h5py.check_string_dtype(self.item.dtype):
            return np.asarray(self.item.asstr(errors="replace")[()])
        return Slices(None, self.name, self.item)[()]

    @cached_property
    def _scales(self) -> list[Any]:
        """For each axis its first dimension scale or None, if the dataset has any."""
        try:
            if len(lists := self.attributes.get("DIMENSION_LIST", ())) != len(self.shape or ()):
                return []
            return [self.item.file[each[0]] if len(each) else None for each in lists]
        except (KeyError, ValueError, TypeError):  # copying a dataset breaks its references
            return []

    def _as_axis(self) -> NamedAxis:
        return NamedAxis(posixpath.basename(self.name), None if self.is_bare_dimension else self)

    def _nearest(self, dataset: Any) -> "Hdf5Node":
        """Find a dataset in the groups above. To name it, HDF5 would search the whole file."""
        group = self.parent
        while group is not None and dataset.id not in group._members:
            group = group.parent
        return group._members[dataset.id] if group else Hdf5Node(dataset, self.path, self.layout_of)

    @cached_property
    def _members(self) -> dict[Any, "Hdf5Node"]:
        return {node.item.id: node for node in map(self.get, self.item) if node is not None}


class _Attributes(Mapping[str, Any]):
    """Lists the names once, since most that are asked for are absent, and asking HDF5 is slow."""

    def __init__(self, attributes: Any) -> None:
        self._attributes = attributes
        self._names = set(attributes) if len(attributes) else set()

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def __getitem__(self, key: str) -> Any:
        if key not in self._names:
            raise KeyError(key)
        return self._attributes[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
