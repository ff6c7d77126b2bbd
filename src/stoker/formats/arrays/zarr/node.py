"""The groups and arrays of a Zarr store, as the `Node`s that conventions look at."""

import base64
import math
import os
import posixpath
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.box import WHOLE
from stoker.batch.values import as_array
from stoker.errors import NoFastPath
from stoker.formats.arrays.conventions.node import LEAVE_IT_OUT, NamedAxis
from stoker.formats.arrays.zarr import fallback
from stoker.formats.arrays.zarr.chunks import ZarrDecoder
from stoker.formats.arrays.zarr.metadata import Metadata, encoding_of
from stoker.formats.arrays.zarr.validation import damaged
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.layouts import InChunks, InMemory, Layout
from stoker.storage import limits
from stoker.storage.folder import Folder
from stoker.storage.listing import list_folder, natural


@dataclass(frozen=True, eq=False)
class ZarrNode:
    """A group or an array at `name` in the store `path`. Each is looked up and read only once."""

    metadata: Metadata
    path: str
    name: str = ""
    _known: dict[str, "ZarrNode | None"] = field(default_factory=dict)  # shared by a whole store

    is_unpacked_by_default = True

    @cached_property
    def parent(self) -> "ZarrNode | None":
        if self.name:
            return self._at(posixpath.dirname(self.name))
        # An array that was opened by itself has its coordinates beside it.
        above = os.path.dirname(self.path.rstrip("/")) if self.metadata.is_array else None
        return ZarrNode(group, above) if above and (group := Metadata.at(above)) else None

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        """The attributes, with a `_FillValue` as xarray finds it."""
        found, fill = dict(self.metadata.attributes), None
        if self.metadata.document.get("zarr_format") != 2:
            fill = found.get("_FillValue")
        elif self._axis_names:  # only to xarray does the value of unwritten chunks mean missing
            fill = self.metadata.document.get("fill_value")
            # 0 is zarr-python's default, and neither the equator nor a first hour is missing.
            if fill == 0 and self._axis_names == [os.path.basename(self.metadata.folder)]:
                fill = None
        return found if fill is None else found | {"_FillValue": _number(fill)}

    @property
    def shape(self) -> tuple[int, ...] | None:
        return tuple(self.metadata.document["shape"]) if self.metadata.is_array else None

    def get(self, name: str) -> "ZarrNode | None":
        return self._at(posixpath.join(self.name, name).strip("/"))

    def keys(self) -> list[str]:
        return list(self.children())

    def children(self) -> dict[str, "ZarrNode"]:
        names = [name for name, is_folder in list_folder(self.metadata.folder).items() if is_folder]
        return {name: node for name in sorted(names, key=natural) if (node := self.get(name))}

    def subgroups(self) -> dict[str, "ZarrNode"]:
        return {name: node for name, node in self.children().items() if not node.metadata.is_array}

    def axes(self) -> list[NamedAxis]:
        return [NamedAxis(name, self._coordinates(name)) for name in self._axis_names]

    def layout(self) -> Layout:
        return _layout(self.metadata, self.name or "data")

    def values(self) -> Array:
        return self._values

    @cached_property
    def _values(self) -> Array:
        layout = self.layout()
        size = math.prod(layout.shape) * layout.dtype.itemsize
        if limits.is_beyond_limit(size, 0):  # only then are its files listed
            stored = sum(file.size for file in Folder(self.metadata.folder).files.values())
            limits.check_inflation(size, stored, self.path, self.name, LEAVE_IT_OUT)
        source = Arrays([SegmentArrays(self.path, {self.name: layout})], None)
        return as_array(source.read(np.zeros(1, np.int64), {self.name: WHOLE})[self.name])[0, ...]

    @cached_property
    def _axis_names(self) -> list[str | None]:
        document, attributes = self.metadata.document, self.metadata.attributes
        netcdf = (document | attributes).get("_nczarr_array", document.get("_NCZARR_ARRAY", {}))
        names = document.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
        if not names and isinstance(netcdf, dict):
            names = netcdf.get("dimension_references") or netcdf.get("dimrefs")
        if not isinstance(names := names or [], list):
            raise damaged(self.metadata.folder, f"the names of its axes are {names!r:.100}")
        return [posixpath.basename(name) if isinstance(name, str) else None for name in names]

    def _coordinates(self, name: str | None) -> "ZarrNode | None":
        """Find the array that is named after an axis, in the nearest group that has one."""
        group = self.parent
        while name and group is not None:
            if (found := group.get(name)) and len(found.shape or ()) in (1, 2):
                return found
            group = group.parent
        return None

    def _at(self, name: str) -> "ZarrNode | None":
        if name not in self._known:
            if above := posixpath.dirname(name):
                self._at(above)  # a group's extension holds for all that is in it
            found = Metadata.at(os.path.join(self.path, name) if name else self.path)
            self._known[name] = ZarrNode(found, self.path, name, self._known) if found else None
        return self._known[name]


def _number(value: Any) -> Any:
    """Decode a number that JSON holds as text: "NaN", or xarray's eight bytes in Base64."""
    if isinstance(value, str):
        with suppress(ValueError, struct.error):
            is_packed = value.endswith("=")
            return struct.unpack("<d", base64.b64decode(value))[0] if is_packed else float(value)
    return value


def _layout(metadata: Metadata, name: str) -> Layout:
    try:
        encoding = encoding_of(metadata)
        if not encoding.shape:
            raise NoFastPath("it is a scalar")
    except NoFastPath as reason:
        return fallback.layout_of(metadata, name, str(reason))
    dtype, shape, chunk = encoding.dtype, encoding.shape, encoding.chunk
    limits.check_shape(shape, dtype.itemsize, metadata.folder, name, chunk)
    if not all(shape):
        return InMemory(np.zeros(shape, dtype))
    how = " + ".join(codec.name for codec in encoding.filters) or "uncompressed"
    how += ", in shards" if encoding.sharding else ""
    folder = Folder(metadata.folder)
    return InChunks(dtype, shape, chunk, ZarrDecoder(folder, name, encoding), how, folder)
