"""Reads a batch's rows of an h5py dataset, or its files from `torch.save` or `np.save`, in bulk."""

import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch import buffers
from stoker.batch.box import WHOLE, positions
from stoker.batch.values import as_array
from stoker.datasets.lifting.array_rules import sliced, split_key, window_of
from stoker.datasets.lifting.varying import MOST_ITEMS, Stack, as_indices, numbers_in
from stoker.errors import DataError, NoFastPath
from stoker.formats.arrays import memory, npy
from stoker.formats.arrays.pt import files as pt
from stoker.formats.options import Options
from stoker.sources.source import Source
from stoker.sources.template import FileStructure, Template
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_DATASETS = 256
_MOST_TEMPLATES = 4
_LEAST_SHARE = 8  # h5py does the read if less than 1/8 of each row is wanted


def is_h5py(value: Any, *names: str) -> bool:
    """Whether a value is exactly one of these classes of h5py. This does not import h5py."""
    kind = type(value)
    return kind.__name__ in names and kind is getattr(sys.modules.get("h5py"), kind.__name__, None)


@dataclass
class Hdf5Sources:
    """A source for each HDF5 dataset that has been read, by the version of its file.

    The sources outlive the user's h5py handles, and must not keep those handles open.
    """

    _by_file: dict[tuple[str, str], tuple[File, Source]] = field(default_factory=dict)
    _by_handle: dict[int, tuple[Any, File, Source]] = field(default_factory=dict)

    def read(self, dataset: Any, key: Any) -> Stack:
        """Return `dataset[index, ...]` or `dataset[start:stop, ...]` for each row."""
        if (parts := split_key(key)) is None or any(part is None for part in parts[1]):
            raise NoFastPath("it indexes an HDF5 dataset by more than a row and slices")
        source, rest = self._source(dataset), parts[1]
        length, shape = source.segments.length, source.fields["x"].shape
        if rest and np.broadcast_to(0, shape)[rest].size * _LEAST_SHARE < np.prod(shape):  # type: ignore[arg-type]
            raise NoFastPath("it reads only a small part of each row of an HDF5 dataset")
        if (rows := as_indices(parts[0])) is not None:
            rows = positions(rows, length)
        elif window := window_of(parts[0], length):
            rows, rest = window[0][:, None] + np.arange(window[1]), rest and (slice(None), *rest)
        else:
            raise NoFastPath("it indexes an HDF5 dataset by something other than an int or a slice")
        values = as_array(source.read(rows.ravel(), {"x": WHOLE})["x"])
        stack = Stack(values.reshape(*rows.shape, *values.shape[1:]), "numpy")
        if (found := sliced(stack, rest) if rest else stack) is None:
            raise NoFastPath("it indexes an HDF5 dataset in a way that is not known")
        return Stack(np.ascontiguousarray(found.array), "numpy")

    def _source(self, dataset: Any) -> Source:
        handle, file, source = self._by_handle.get(id(dataset), (None, None, None))
        if (
            handle is None
            or file is None
            or source is None
            or handle() is not dataset
            or not dataset.id.valid
        ):
            file, source = self._open(dataset)
            if len(self._by_handle) >= _MOST_DATASETS:
                self._by_handle.clear()
            self._by_handle[id(dataset)] = weakref.ref(dataset), file, source
        file.check()
        return source

    def _open(self, dataset: Any) -> tuple[File, Source]:
        owner = dataset.file
        if (
            owner.mode != "r"
            or owner.swmr_mode
            or owner.driver != "sec2"
            or dataset.is_virtual
            or dataset.external
        ):
            raise NoFastPath("its HDF5 file is open for writing, or is not one plain file")
        if not dataset.shape or numbers_in(np.empty(0, dataset.dtype)) is None:
            raise NoFastPath(f"its HDF5 dataset holds {dataset.dtype}")
        file = File(owner.filename)
        if not file.is_open_as(owner.id.get_vfd_handle()):
            raise NoFastPath("its HDF5 file has been replaced since it was opened")
        key = file.path, dataset.name
        if key not in self._by_file or self._by_file[key][0].identity != file.identity:
            if len(self._by_file) >= _MOST_DATASETS:
                raise NoFastPath("it reads too many HDF5 datasets")
            self._by_file[key] = file, memory.open_source({"x": dataset}, Options())
        return self._by_file[key]


@dataclass
class SavedFiles:
    """Reads files that are laid out like one that the user's own call of `load` has read.

    That first result shows the structure and types. Another file is read only if all of its bytes
    but those of its numbers are the same, so the call would have given the same again.
    """

    _known: dict[Any, list[tuple[Template, Any]]] = field(default_factory=dict)

    def read(self, load: Callable[..., Any], paths: list[Any], keywords: dict[str, Any]) -> Any:
        """Return `load(path, **keywords)` for all paths, as `Stack`s in the files' structure."""
        if not all(isinstance(path, str | os.PathLike) for path in paths) or keywords.keys() - {
            "map_location",
            "weights_only",
            "allow_pickle",
        }:
            raise NoFastPath("it loads something other than a path, or with unusual options")
        known, names = self._known.setdefault((load, repr(keywords)), []), Paths(paths)
        for template, example in known:
            if (found := _read_alike(template, example, names)) is not None:
                return found
        if len(known) < _MOST_TEMPLATES:
            template = _template_of(load, os.fspath(paths[0]))
            if not any(template.equals(other) for other, _ in known):
                known.append((template, example := load(paths[0], **keywords)))
                if (found := _read_alike(template, example, names)) is not None:
                    return found
        raise NoFastPath("its files differ in shape or structure")


def _template_of(load: Callable[..., Any], path: str) -> Template:
    """Find a file's layout without unpickling it. It may hold only plain arrays and numbers."""
    structure: FileStructure | None
    try:
        if load is torch.load:
            structure = pt.structure_of(File(path))
        else:
            structure = npy.parse(path, Options())[0].structure
    except DataError:
        structure = None
    if structure is None or (template := Template.of(structure)) is None:
        raise NoFastPath("its files hold more than C-ordered arrays and numbers")
    return template


def _read_alike(template: Template, example: Any, paths: Paths) -> Any:
    """Return the files' values in the structure of `example`, or None if a file is not like it."""
    out: dict[str, Array] = {}

    storages: set[int] = set()

    def column(value: Any, keys: tuple[str, ...]) -> Any:
        if type(value) in (dict, list, tuple) and (len(value) > MOST_ITEMS or len(keys) > 1):
            raise NoFastPath("its files hold long or deeply nested containers")
        if isinstance(value, torch.Tensor):
            if (start := value.untyped_storage().data_ptr()) in storages:
                raise NoFastPath("the tensors in its files share memory")
            storages.add(start)
        if type(value) is dict:
            return {key: column(part, (*keys, str(key))) for key, part in value.items()}
        if type(value) in (list, tuple):
            return type(value)(column(part, (*keys, str(n))) for n, part in enumerate(value))
        name, array = (
            "/".join(keys) or "data",
            np.asarray(value) if type(value) is int else numbers_in(value),
        )
        if (
            array is None
            or template.shape_of(name) != array.shape
            or (type(value) is np.ndarray and not value.ndim)
        ):
            raise NoFastPath("its files hold more than C-ordered arrays and ints")
        out[name] = buffers.empty((len(paths), *array.shape), array.dtype)
        return Stack(
            out[name],
            "int" if type(value) is int else "tensor" if torch.is_tensor(value) else "numpy",
        )

    structure = column(example, ())
    return structure if template.read(paths, np.arange(len(paths)), out).all() else None
