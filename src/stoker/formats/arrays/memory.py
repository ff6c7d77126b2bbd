"""A dict of arrays, tensors, lists, or anything with `shape`, `dtype` and `__getitem__`."""

import sys
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch.box import LOOSE
from stoker.batch.meaning import Meaning
from stoker.batch.rows import field_of, from_rows, unmasked
from stoker.batch.tensors import from_tensor
from stoker.batch.values import as_array, objects
from stoker.errors import DataError
from stoker.formats.arrays import sliceable
from stoker.formats.arrays.conventions.fields import describe
from stoker.formats.arrays.conventions.labelled import labelled
from stoker.formats.arrays.conventions.node import Node
from stoker.formats.columns.frames.libraries import frame_of_column, opener_of
from stoker.formats.options import Options
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.layouts import InMemory, Layout, SparseRows
from stoker.sources.source import Source


def open_source(arrays: Mapping[Any, Any], options: Options) -> Source:
    named = {str(name): array for name, array in arrays.items()}
    named = {name: named[name] for name in options.pick(named, None)}
    layouts = {name: _layout(name, value) for name, value in named.items()}
    _check_dimensions(named, options.axis or 0)
    meanings = {}
    for name, value in named.items():
        with sliceable.lock_for(value):
            if node := _node(name, value):
                found = describe(node, name, options, layouts[name])
                layouts[name], meanings[name] = found.layout, found.meaning
    _check_coordinates(meanings)
    return Arrays([SegmentArrays("", layouts, meanings=meanings)], options.axis, options.ragged)


def is_h5py(value: Any) -> bool:
    """Whether a value is an h5py object. This does not import h5py."""
    return "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].HLObject)


def is_sparse(value: Any) -> bool:
    """Whether a value is a sparse matrix of SciPy. This does not import SciPy."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def _node(name: str, value: Any) -> Node | None:
    """Return what tells an array's units and axes, if its library knows them."""
    if is_h5py(value):
        from stoker.formats.arrays.hdf5.datasets import layout_of
        from stoker.formats.arrays.hdf5.node import Hdf5Node

        return Hdf5Node(value, value.file.filename, layout_of)
    return labelled(value, name)


def _check_dimensions(arrays: dict[str, Any], axis: int) -> None:
    """Raise if arrays of xarray or netCDF4 name their axes, and have the rows on different ones."""
    found = {n: getattr(x, "dims", getattr(x, "dimensions", None)) for n, x in arrays.items()}
    named = {n: x for n, x in found.items() if type(x) is tuple and -len(x) <= axis < len(x)}
    for (first, ours), (name, theirs) in permutations(named.items(), 2):
        if ours[axis] != theirs[axis] and ours[axis] in theirs:
            message = f"its rows lie along {theirs[axis]!r}, but those of {first!r} along"
            remedy = "Transpose it, or leave it out with fields=."
            raise DataError(f"{message} {ours[axis]!r}. {remedy}", field=name)


def _check_coordinates(meanings: dict[str, Meaning]) -> None:
    """Raise if an axis that arrays share has its coordinates in different orders."""
    first: dict[str, tuple[str, list[Any]]] = {}
    for name, meaning in meanings.items():
        for axis in meaning.dimensions:
            if axis.name and axis.coordinates is not None:
                ours = axis.coordinates.tolist()
                other, theirs = first.setdefault(axis.name, (name, ours))
                if ours != theirs and set(ours) == set(theirs):
                    message = f"its {axis.name!r} runs in another order than that of {other!r}."
                    remedy = "Open them apart and use .join, which lines them up."
                    raise DataError(f"{message} {remedy}", field=name)


def _layout(name: str, value: Any) -> Layout:
    if is_h5py(value) and hasattr(value, "shape"):
        from stoker.formats.arrays.hdf5.datasets import layout_of

        return layout_of(value)
    if isinstance(value, torch.Tensor):
        return _tensor(name, value)
    if is_sparse(value):
        return _sparse_rows(name, value)
    if (frame := frame_of_column(name, value)) is not None:
        return _only_column(name, frame)
    if type(value).__module__.startswith("pandas"):  # which indexes by label
        value = _of_pandas(value)
    if isinstance(value, np.ndarray):
        value = unmasked(value.astype(object) if value.dtype.kind == "T" else value, name)
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if boxed or isinstance(value, list | tuple | range):
        values = from_rows(list(value))
        known, array = field_of(values), as_array(values)
        return InMemory(array, known if array.dtype == object and array.ndim == 1 else None)
    if isinstance(value, np.ndarray):
        return InMemory(value)
    if not all(hasattr(value, attribute) for attribute in ("shape", "dtype", "__getitem__")):
        raise DataError(
            f"expected an array, a tensor or a list, found {type(value).__name__}. To combine "
            "files, open each and use .join.",
            field=name,
        )
    return sliceable.layout_of(name, value)


def _tensor(name: str, tensor: torch.Tensor) -> Layout:
    try:
        return InMemory(from_tensor(tensor))
    except (TypeError, RuntimeError) as error:
        message = f"this tensor is sparse, quantized, nested or otherwise not plain ({error})."
        remedy = "Pass its .to_dense(), .dequantize() or .unbind()."
        raise DataError(f"{message} {remedy}", field=name) from error


def _only_column(name: str, frame: Any) -> Layout:
    """Categories give their names, as they do when the column is indexed."""
    open_frame = opener_of(frame)
    assert open_frame is not None
    source = open_frame(frame, Options())
    array = as_array(source.read(np.arange(len(frame)), {name: LOOSE})[name])
    if (names := source.fields[name].names) is not None:
        return _layout(name, objects([*names, None])[array])
    return InMemory(array, source.fields[name] if array.ndim == 1 else None)


def _of_pandas(value: Any) -> Array:
    """pandas makes floats of ints that lie beside missing values or floats, and may round them."""
    array: Array = value.to_numpy()
    stored = value.dtypes if array.ndim == 2 else [value.dtype]
    was_converted = array.dtype == float and any(each.kind != "f" for each in stored)
    if not was_converted or not (np.abs(array) >= 2**53).any():
        return array
    exact: Array = np.array(value.astype(object))
    exact[np.isnan(array)] = None
    is_rounded = any(isinstance(x, int | np.integer) and abs(int(x)) > 2**53 for x in exact.flat)
    return exact if is_rounded else array


def _sparse_rows(name: str, matrix: Any) -> Layout:
    """A CSR matrix is read where it lies, and one in another format is converted once."""
    if matrix.ndim != 2 or matrix.dtype.char in "gG":
        message = f"a sparse array of {matrix.dtype} with {matrix.ndim} axes cannot be read."
        raise DataError(f"{message} Pass its .toarray().", field=name)
    matrix = matrix.tocsr()
    offsets, count = np.array(matrix.indptr, np.int64), min(len(matrix.data), len(matrix.indices))
    values, columns = InMemory(matrix.data[:count]), InMemory(matrix.indices[:count])
    layout = SparseRows(matrix.shape, offsets, values, columns, "")
    if not layout.is_consistent:  # SciPy does not check the offsets that a matrix is made of
        raise DataError("its indptr does not fit its data. Build the matrix again.", field=name)
    return layout
