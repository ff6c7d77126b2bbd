"""A batch of encoded items: files that are yet to be read, or bytes."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.batch import buffers
from stoker.batch.keys import key_of
from stoker.batch.values import Blobs, FilePath, FilePaths, Ragged, Text, Values, take
from stoker.errors import REPLACE_IT, BadItem, DataError, shown
from stoker.media.item import Item
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.listing import absolute
from stoker.storage.paths import Paths

_SECOND = 10**9


def bytes_of(item: Any) -> Any:
    """Return the bytes in one row, or the `FilePath` that it is, or raise `BadItem`."""
    if isinstance(item, dict) and item.get("bytes") is not None:  # as Hugging Face stores images
        item = item["bytes"]
    if isinstance(item, bytes | bytearray | FilePath):
        return item
    if isinstance(item, np.ndarray | np.void) and item.dtype.kind in "uV" and item.ndim <= 1:
        return item.tobytes()
    remedy = REPLACE_IT
    if isinstance(item, str | dict):
        remedy = "If it names a file, call .decode(field, root=...) first."
    raise BadItem(f"expected an encoded file, found {item!r:.60}. {remedy}")


@dataclass(frozen=True)
class EncodedItems:
    """`blobs` holds the path of each item for which `is_file` is true, and else its bytes."""

    blobs: Blobs
    is_file: Array

    @staticmethod
    def of(values: Values) -> "EncodedItems":
        """Wrap the values of a field, one item after another if a row has several."""
        if isinstance(values, Blobs) and not isinstance(values, Text):
            return EncodedItems(values, np.full(len(values), isinstance(values, FilePaths)))
        if type(values) is Ragged and getattr(values.values, "dtype", None) == np.uint8:
            blobs = Blobs(np.ascontiguousarray(values.values), ints(values.offsets))
        elif isinstance(values, np.ndarray) and values.dtype.kind in "uSV":
            # NumPy would strip the zeros at the end of a string, which may be part of the file.
            size = values.shape[-1] if values.dtype.kind == "u" else values.itemsize
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            blobs = Blobs(data, np.arange(0, len(data) + 1, size))
        else:
            return _of_objects(values.tolist() if isinstance(values, Ragged) else list(values.flat))
        return EncodedItems(blobs, np.zeros(len(blobs), bool))

    def __len__(self) -> int:
        return len(self.is_file)

    def path(self, position: int) -> str | None:
        """Return an item's path, if it is a file. A URL comes without its password and query."""
        return absolute(self._paths()[position]) if self.is_file[position] else None

    def take(self, positions: Ints) -> "EncodedItems":
        if len(positions) == len(self) and (positions == np.arange(len(self))).all():
            return self
        blobs = take(self.blobs, positions)
        assert isinstance(blobs, Blobs)
        return EncodedItems(blobs, self.is_file[positions])

    def versions(self) -> Ints:
        """Return the size, times and inode of each file, and zeros for bytes.

        The inode tells twins apart whose path is the same, after a `chdir` or a change of a link.
        """
        found = np.zeros((len(self), 4), np.int64)
        if len(files := np.flatnonzero(self.is_file)):
            found[files] = small_files.versions(self.take(files)._paths())
            # Where times are in whole seconds, a fresh file may change again and keep them.
            now, changed = time.time_ns(), found[:, 2]
            found[(changed % _SECOND == 0) & (abs(now - changed) < 3 * _SECOND), 3] = now
        return found

    def keys(self, versions: Ints, recipe: str = "") -> Ints:
        """Return a key of two words for each item, which changes when it or `recipe` does."""
        keys = np.empty((len(self), 2), np.int64)
        kernels.io.item_index.digest(self.blobs.values, self.blobs.offsets, versions, keys)
        return _with_recipe(keys, recipe)

    def lasting_keys(self) -> Ints:
        """Return keys for files that are the same in every process, which a URL's tag is not."""
        versions, paths = ints(self.versions()[:, :3]), self._paths()
        if not paths.has_urls:
            return self.keys(versions)
        return _of_objects([FilePath(shown(absolute(path))) for path in paths]).keys(versions)

    def first(self) -> Item:
        return KeyedItems(self.take(ints([0]))).item(0)

    def sizes(self, versions: Ints) -> Ints:
        """Return the bytes of each item, or raise `BadItem` for a missing file."""
        sizes = np.where(self.is_file, versions[:, 0], self.blobs.lengths)
        for number in np.flatnonzero(sizes < 0).tolist():
            with blaming(number):
                sizes[number] = File(self._paths()[number]).size  # which says why it is not found
        return sizes

    def read(self, versions: Ints) -> Blobs:
        """Return the bytes of all items, or raise `BadItem`."""
        if not self.is_file.any():
            return self.blobs
        return self.read_ranges(np.zeros(len(self), np.int64), self.sizes(versions))

    def read_ranges(self, starts: Ints, sizes: Ints) -> Blobs:
        """Return a range of each item, which must lie within it, or raise `BadItem`."""
        offsets = offsets_of(sizes)
        data = buffers.scratch(int(offsets[-1]))
        targets = address(data) + offsets[:-1]
        if len(others := np.flatnonzero(~self.is_file)):
            sources = address(self.blobs.values) + self.blobs.offsets[others] + starts[others]
            kernels.io.copy.copy_ranges(sources, sizes[others], targets[others])
        if len(files := np.flatnonzero(self.is_file)):
            paths = self.take(files)._paths()
            try:
                small_files.read_each(paths, starts[files], sizes[files], targets[files])
            except DataError as error:
                position = int(files[_number_of(error.tagged_path, paths)])
                raise BadItem(error.args[0], position) from error
        return Blobs(data, offsets)

    def download(self, numbers: Ints) -> None:
        """Fetch the small objects among some items all at once, since they will be read whole."""
        if self.is_file.all():
            small_files.download(self._paths(), numbers)

    def _paths(self) -> Paths:
        return Paths.over(self.blobs.values, self.blobs.offsets)


class KeyedItems:
    """Items with the versions and keys that they have now, which one batch goes by throughout."""

    def __init__(self, items: EncodedItems) -> None:
        self._items = items
        self.versions = items.versions()
        self._keys = items.keys(self.versions)

    def keys_for(self, recipe: str) -> Ints:
        """Return the keys under which the items are kept once they are decoded in this way."""
        return _with_recipe(self._keys, recipe)

    def item(self, number: int, data: Array | None = None) -> Item:
        """Return one item, with its file's `data` if that has been read."""
        blobs = self._items.blobs
        start, stop = blobs.offsets[number : number + 2].tolist()
        key, blob = self._keys[number].tobytes(), blobs.values[start:stop]
        if not self._items.is_file[number]:
            return Item(key, len(blob), None, blob)
        path, size = os.fsdecode(blob[:-1].tobytes()), int(self.versions[number, 0])
        return Item(key, size if size >= 0 else File(path).size, path, data)

    def positions_by_item(self, numbers: Ints) -> list[list[int]]:
        """Group the positions in `numbers` that have the same content, earliest first."""
        by_key: dict[bytes, list[int]] = {}
        for position, key in enumerate(self._keys[numbers].view("V16").ravel().tolist()):
            by_key.setdefault(key, []).append(position)
        return list(by_key.values())


def each_file(files: Blobs) -> list[Array]:
    """Return a view of the bytes of each."""
    return [files.values[start:stop] for start, stop in pairwise(files.offsets.tolist())]


@contextmanager
def among(positions: Ints | Sequence[int]) -> Iterator[None]:
    """Change the `position` of a `BadItem` from an index of `positions` to one in the batch."""
    try:
        yield
    except BadItem as error:
        error.position = int(positions[error.position])
        raise


@contextmanager
def blaming(position: int) -> Iterator[None]:
    """Make an error in the work on one item a `BadItem` at its position in the batch."""
    try:
        yield
    except BadItem as error:
        error.position = position
        raise
    except DataError as error:
        raise BadItem(error.args[0], position) from error


def _with_recipe(keys: Ints, recipe: str) -> Ints:
    return keys ^ key_of(recipe).astype(np.int64)


def _of_objects(items: list[Any]) -> EncodedItems:
    found = []
    for position, item in enumerate(items):
        try:
            found.append(bytes_of(item))
        except BadItem as error:
            error.position = position
            raise
    is_file = np.array([isinstance(item, FilePath) for item in found], bool)
    data = [os.fsencode(item) + b"\0" if isinstance(item, FilePath) else item for item in found]
    return EncodedItems(Blobs.of(data), is_file)


def _number_of(path: str | None, paths: Paths) -> int:
    found, wanted = list(map(absolute, paths)), absolute(path or "")
    return found.index(wanted) if wanted in found else 0  # a failure of the store names no file
