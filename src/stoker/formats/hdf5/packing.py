"""The attributes by which netCDF files pack floats into ints, and mark missing values."""

from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.runtime.notices import notice
from stoker.sources.layouts import InMemory, Layout, Scaled
from stoker.sources.scaled import unpacked


def as_asked(layout: Layout, dataset: Any, unpack: bool | None) -> Layout:
    """Return the layout, unpacked if asked. If the user has not said, tell them of any packing."""
    if unpack is False or layout.dtype.kind not in "iuf" or not len(attributes := dataset.attrs):
        return layout
    is_packed = "scale_factor" in attributes or "add_offset" in attributes
    if not unpack:
        if is_packed:
            notice(
                f"{dataset.name.lstrip('/')!r} is packed with a scale_factor or add_offset, which "
                "may differ from file to file. Pass unpack=True to apply them, or unpack=False for "
                "the stored numbers."
            )
        return layout
    marks = [
        np.ravel(attributes[key]) for key in ("_FillValue", "missing_value") if key in attributes
    ]
    is_unsigned = attributes.get("_Unsigned") in ("true", b"true")
    if not is_packed and not marks and not is_unsigned:
        return layout
    scale, offset = _number(dataset, "scale_factor"), _number(dataset, "add_offset")
    # As in xarray, floats are as wide as the attributes, and wide enough for the packed values.
    given = [number.dtype for number in (scale, offset) if number is not None]
    dtype = np.result_type(layout.dtype, np.float32, *given)
    with np.errstate(invalid="ignore", over="ignore"):
        # A mark of a wider float type stands for the nearest stored one.
        kept = [
            m.astype(layout.dtype) if layout.dtype.kind == "f" else m
            for m in marks
            if m.dtype.kind in "iuf"
        ]
    scaled = Scaled(
        dtype,
        layout,
        dtype.type(1 if scale is None else scale),
        dtype.type(0 if offset is None else offset),
        np.concatenate(kept) if kept else np.zeros(0),
        is_unsigned,
    )
    if isinstance(layout, InMemory):
        return InMemory(unpacked(scaled, layout.array.reshape(-1)).reshape(layout.shape))
    return scaled


def _number(dataset: Any, key: str) -> Any:
    if key not in dataset.attrs:
        return None
    if (value := np.ravel(dataset.attrs[key])).size != 1 or value.dtype.kind not in "iuf":
        message = f"expected one number as its {key}, found {value!r:.60}. Unpack it in .map."
        raise DataError(message, dataset.file.filename, dataset.name.lstrip("/"))
    return value[0]
