"""Turns the text in a field into the paths of the files that it names."""

import os
from dataclasses import dataclass
from typing import Any

from stoker.batch.field import Field
from stoker.batch.values import FilePath, FilePaths, Values, as_array, objects
from stoker.steps.decode.root import Root


@dataclass(frozen=True)
class PathFinder:
    """Finds paths under `root` in the values of `field`. Without a root, text names no file.

    HDF5 holds text as bytes, which `bytes_are_paths` tells from encoded items.
    """

    field: Field
    root: Root | None
    bytes_are_paths: bool = False

    @property
    def may_find_paths(self) -> bool:
        holds_bytes = self.field.kind in ("bytes", "array") and self.field.dtype.kind != "U"
        return self.root is not None and (self.bytes_are_paths or not holds_bytes)

    def with_paths(self, values: Values) -> Values:
        """Turn whatever names a file into a `FilePath`."""
        if not self.may_find_paths or isinstance(values, FilePaths):
            return values
        array = as_array(values)
        return objects(map(self._as_path, array.ravel().tolist())).reshape(array.shape)

    def _as_path(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._as_path, item))
        if isinstance(item, dict) and item.get("bytes") is None:
            item = item.get("path", item)
        is_text = isinstance(item, str | os.PathLike)
        if is_text or (self.bytes_are_paths and isinstance(item, bytes)):
            path = os.path.expanduser(os.fsdecode(item))
            return item if "\0" in path or not self.root else FilePath(self.root.join(path))
        return item


def is_path_as_bytes(values: Values) -> bool:
    """Whether the first value is a path in bytes, and not an encoded item."""
    item = next(iter(as_array(values).flat), None)
    item = item[0] if isinstance(item, list) and item else item
    if not isinstance(item, bytes):
        return False
    return item.decode("utf-8", "replace").isprintable() and 0 < len(item) < 4096
