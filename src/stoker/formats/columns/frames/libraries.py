"""Tells which library's frame an object is, without importing any of them."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from stoker.errors import listing
from stoker.formats.options import Options
from stoker.sources.source import Source

# A library and a class of it, with the module and function here that open one.
_FRAMES = [
    ("pandas", "DataFrame", "in_memory", "open_pandas"),
    ("polars", "DataFrame", "in_memory", "open_polars"),
    ("pyarrow", "Table", "in_memory", "open_arrow"),
    ("pyarrow", "RecordBatch", "in_memory", "open_arrow"),
    ("datasets", "Dataset", "hugging_face", "open_dataset"),
]


def opener_of(value: Any) -> Callable[[Any, Options], Source] | None:
    """Return the function that opens a frame, or None if the value is no frame."""
    if _is_a(value, "polars", "LazyFrame"):
        raise TypeError("a LazyFrame has no rows yet: open frame.collect(), or its files")
    if _is_a(value, "pandas", "Series") and value.dtype.kind != "O":  # text may be a list of paths
        raise TypeError("a Series is one column: open series.to_frame()")
    if _is_a(value, "zarr", "Group"):
        raise TypeError("a Zarr group is opened by its path, or as dict(group.arrays())")
    if _is_a(value, "datasets", "DatasetDict"):
        raise TypeError(f"a DatasetDict holds several splits ({listing(value)}): open one of them")
    if _is_a(value, "datasets", "IterableDataset"):
        raise TypeError("an IterableDataset has no index: pass it to stoker.DataLoader as it is")
    for library, kind, module, function in _FRAMES:
        if _is_a(value, library, kind):
            return getattr(import_module(f"{__package__}.{module}"), function)  # type: ignore[no-any-return]
    return None


def frame_of_column(name: str, value: Any) -> Any:
    """Return a column of polars or Arrow as a frame, or None if the value is no such column."""
    if _is_a(value, "polars", "Series"):
        return value.to_frame(name)
    if _is_a(value, "pyarrow", "Array") or _is_a(value, "pyarrow", "ChunkedArray"):
        return sys.modules["pyarrow"].table({name: value})
    return None


def _is_a(value: Any, library: str, name: str) -> bool:
    # Many projects have a package of their own that is called `datasets`.
    kind = getattr(sys.modules.get(library), name, None)
    is_ours = library != "datasets" or "datasets.arrow_dataset" in sys.modules
    return is_ours and isinstance(kind, type) and isinstance(value, kind)
