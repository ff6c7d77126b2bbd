"""Opens files with h5py for a moment at a time, so that no handle outlives a fork or a read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from stoker.arrays import Array
from stoker.errors import DataError
from stoker.formats.arrays.hdf5.pointers import addresses_in
from stoker.runtime import machine
from stoker.storage.files import File


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """Open a file with h5py. Its failures inside `with` become `DataError`s."""
    try:
        with file.for_library(addresses_in) as source, _open(source) as handle:
            yield handle
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        message = f"h5py cannot read the file ({error}). {_remedy(file.path, error)}"
        raise DataError(message, file.path) from error


def _open(path: Any) -> Any:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        # This process has it open with other flags, or the file system has no locks.
        if "locking" not in str(error) and error.errno not in machine.NO_LOCKS:
            raise
        return h5py.File(path, "r", locking=False)


def _remedy(path: str, error: Exception) -> str:
    if "unable to lock" in str(error).lower() or "already open" in str(error):
        return "Close it in the program that is writing it."
    if "signature" in str(error) and path.lower().endswith((".mat", ".nc")):
        return "Only MATLAB 7.3 (save -v7.3) and netCDF-4 (nccopy -k nc4) files are HDF5."
    return "If it is truncated or damaged, copy or write it again."


@dataclass(frozen=True)
class Slices:
    """Reads slices of a dataset with h5py, by reopening `file` or through the user's `handle`."""

    file: File | None
    name: str
    handle: Any = None

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        if self.file is None and not self.handle:
            remedy = "Pass the path to stoker.open, or keep it open."
            raise DataError(f"its h5py file has been closed. {remedy}", field=self.name.lstrip("/"))
        if self.file is None:
            return self._read(self.handle, index)
        self.file.check()
        with opened(self.file) as handle:
            return self._read(handle[self.name], index)

    def _read(self, dataset: Any, index: tuple[slice, ...]) -> Array:
        missing = missing_filters(dataset)
        try:
            found: Any = np.asarray(dataset[index[: dataset.ndim]])
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            message = _why_not_read(missing, index, error)
            row = index[0].start if index else None
            raise DataError(message, dataset.file.filename, self.name.lstrip("/"), row) from error
        return np.asarray(found[(..., *index[dataset.ndim :])])  # items that are arrays add axes


def _why_not_read(missing: list[str], index: tuple[slice, ...], error: Exception) -> str:
    # Only HDF5's message tells of the filters behind a virtual dataset.
    if missing or re.search("plugin|is not registered|can't open directory", str(error)):
        return (
            f"the data needs the filter {missing[0] if missing else 'of its source'}, which is "
            "not installed. The common ones come with: pip install 'stoker[hdf5plugin]'. For "
            "others, set HDF5_PLUGIN_PATH, or rewrite the file with h5repack."
        )
    return (
        f"the chunk at {tuple(axis.start for axis in index)} is damaged, fails its "
        f"checksum or is in a missing file ({error}). Restore the file from a good copy."
    )


def filters_of(dataset: Any) -> list[tuple[int, tuple[int, ...], str]]:
    """Each filter's code, parameters and name, in the order in which they were applied."""
    properties = dataset.id.get_create_plist()
    found = map(properties.get_filter, range(properties.get_nfilters()))
    return [(code, values, name.decode(errors="replace")) for code, _, values, name in found]


def register_plugins() -> None:
    """Give HDF5 the filters of `hdf5plugin`, if that extra is installed."""
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401


def missing_filters(dataset: Any) -> list[str]:
    """List the filters that a dataset needs and HDF5 lacks, after trying `hdf5plugin`."""
    filters = filters_of(dataset)
    if dataset.is_virtual or not all(h5py.h5z.filter_avail(code) for code, _, _ in filters):
        register_plugins()
    missing = ((code, name) for code, _, name in filters if not h5py.h5z.filter_avail(code))
    return [f"{code} {name}".strip() for code, name in missing]
