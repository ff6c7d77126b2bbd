"""AnnData's `.h5ad`: the groups in which it keeps sparse matrices and the columns of `obs`."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from stoker.arrays import Array, ints
from stoker.batch.field import INDEX
from stoker.errors import DataError, listing
from stoker.sources.layouts import InMemory, Layout, SparseRows


def is_anndata(group: Any) -> bool:
    return "obs" in group and _encoding(group["obs"]) == "dataframe"


def default_fields(root: Any) -> list[str]:
    """Return `X`, if the file has one, and the columns of `obs`."""
    columns = [f"obs/{_text(name)}" for name in root["obs"].attrs["column-order"]]
    if not columns and "X" not in root:
        layers = listing(f"layers/{name}" for name in root.get("layers", ()))
        raise _error(root, f"it has no X, and obs has no columns. Name fields, such as: {layers}.")
    return ["X", *columns] if "X" in root else columns


def element(item: Any, layout_of: Callable[[Any], Layout]) -> Layout | None:
    """Return the layout of a group that AnnData reads as one array, or None for any other."""
    match _encoding(item):
        case "csr_matrix":
            return _sparse_rows(item, layout_of)
        case "csc_matrix":
            raise _error(
                item,
                "this matrix is stored by columns (CSC), so one cell's row is spread over all of "
                "it. Convert it with .tocsr(), as in adata.X = adata.X.tocsr(), and write the file "
                "again.",
            )
        case "categorical":
            names, codes = _values(item["categories"]).tolist(), ints(item["codes"][()])
            if len(codes) and not -1 <= codes.min() <= codes.max() < len(names):
                raise _error(item, "a code has no category. The file is damaged: write it again.")
            return InMemory(codes, replace(INDEX, names=names))
        case "nullable-integer" | "nullable-boolean" | "nullable-string-array":
            return _nullable(item)
    return None


def labels(root: Any, name: str) -> int | None:
    """Return a checksum of the names of the genes, if those are the columns of this field."""
    var = root.get("raw/var" if name == "raw/X" else "var")
    if var is None or not (name in ("X", "raw/X") or name.startswith("layers/")):
        return None
    index = var[_text(var.attrs["_index"])]
    names = _values(index["values"] if isinstance(index, h5py.Group) else index)
    return zlib.crc32(ascii(names.tolist()).encode())


def _sparse_rows(group: Any, layout_of: Callable[[Any], Layout]) -> SparseRows:
    rows, width = map(int, group.attrs["shape"])
    offsets, values, columns = ints(group["indptr"][()]), group["data"], group["indices"]
    # The kernels check no bounds, so the offsets must be checked here.
    if (
        offsets.shape != (rows + 1,)
        or (np.diff(offsets, prepend=0) < 0).any()
        or (values.ndim, values.shape) != (1, columns.shape)
        or offsets[-1] > len(values)
        or columns.dtype.kind not in "iu"
        or width < 0
    ):
        raise _error(group, "its indptr, indices and data do not fit together. Write it again.")
    if values.dtype.char not in "?bBhHiIlLqQfdFD":
        raise _error(group, f"SciPy has no sparse {values.dtype}. Write it as float32.")
    path = group.file.filename
    return SparseRows((rows, width), offsets, layout_of(values), layout_of(columns), path)


def _nullable(group: Any) -> InMemory:
    """Missing values follow the rules for Parquet."""
    import pyarrow as pa

    from stoker.batch.values import as_array
    from stoker.formats import arrow

    column = pa.array(_values(group["values"]), mask=group["mask"][()].astype(bool))
    field = arrow.seen(column).field()
    return InMemory(as_array(arrow.values_of(column, field)), field)


def _values(dataset: Any) -> Array:
    is_text = h5py.check_string_dtype(dataset.dtype) is not None
    return np.asarray(dataset.asstr()[()] if is_text else dataset[()])


def _encoding(item: Any) -> str | None:
    return _text(item.attrs.get("encoding-type")) if isinstance(item, h5py.Group) else None


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _error(item: Any, message: str) -> DataError:
    return DataError(message, item.file.filename, item.name.lstrip("/"))
