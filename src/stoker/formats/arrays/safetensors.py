"""safetensors: the length of a JSON header, the header, and the bytes of each tensor."""

import json
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.batch.tensors import numpy_type
from stoker.errors import DataError
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.options import Options
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import Layout, in_file, in_object
from stoker.sources.template import FileStructure
from stoker.storage.files import File

_LONGEST_HEADER = 100_000_000  # the library's own limit
_DTYPES = {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def parse(path: str, options: Options) -> list[SegmentArrays]:
    """Describe a file's tensors. `"@a"` names an entry of its metadata."""
    file = File(path)
    layouts: dict[str, Layout] = {}
    try:
        length = int(file.read(0, 8).view("<u8")[0])
        if length > _LONGEST_HEADER:
            raise ValueError(f"it claims {length:,} bytes, and the limit is {_LONGEST_HEADER:,}")
        header = json.loads(file.read(8, length).tobytes())
        metadata = {f"@{key}": text for key, text in (header.pop("__metadata__", 0) or {}).items()}
        for name in options.pick(header | metadata if options.fields else header, path):
            if name in header:
                layouts[name] = _tensor(file, 8 + length, name, header[name])
            else:
                layouts[name] = in_object(metadata[name])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        message = f"the safetensors header is damaged or missing ({error}). Write the file again."
        raise DataError(message, path) from error
    structure = FileStructure.of_plain_file(file, layouts)
    scalars = frozenset(name for name, layout in layouts.items() if not layout.shape)
    return [SegmentArrays(path, layouts, constants=scalars, structure=structure)]


open_source = partial(open_arrays, parse)


def _tensor(file: File, data_start: int, name: str, entry: dict[str, Any]) -> Layout:
    if entry["dtype"] not in _DTYPES:
        message = f"NumPy has no type for {entry['dtype']!r}. Leave it out with fields=."
        raise DataError(message, file.path, name)
    dtype = numpy_type(getattr(torch, _DTYPES[entry["dtype"]]))
    shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
    in_range = all(type(n) is int and 0 <= n < 2**48 for n in (*shape, start))
    if not in_range or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{name} has the shape {shape} and the offsets {start} to {stop}")
    np.broadcast_to(np.empty((), dtype), shape)  # refuses sizes that overflow
    return in_file(file, data_start + start, dtype, shape)
