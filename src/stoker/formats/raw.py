"""Headerless binary files: rows of `dtype` and `shape`, from byte `offset` to the end."""

import math
import operator

import numpy as np

from stoker.arrays import DType
from stoker.codecs.foreign import refuse_placeholder
from stoker.errors import DataError
from stoker.formats import npy
from stoker.formats.options import Options, open_arrays
from stoker.sources.arrays import Part
from stoker.sources.layouts import in_file
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths

_SIGNATURES = {
    b"\x89HDF\r\n\x1a\n": "HDF5",
    b"PK\x03\x04": "zip, as .npz and .pt files are",
    b"\x80\x02\x8a\x0al\xfc\x9cF": "from torch.save",
    b"PAR1\x15": "Parquet",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"\x1f\x8b\x08\0": "gzip",
    b"\x1f\x8b\x08\x08": "gzip",
}


def open_source(paths: Paths, options: Options) -> Source:
    if options.extra.get("dtype") is None:
        raise TypeError("a headerless binary file needs dtype=, such as dtype='uint16'")
    return open_arrays(parse, paths, options)


def parse(path: str, options: Options) -> list[Part]:
    dtype, given = np.dtype(options.extra["dtype"]), options.extra.get("shape")
    shape = [operator.index(n) for n in np.atleast_1d(() if given is None else given).tolist()]
    file = File(path)
    refuse_placeholder(file)
    offset = operator.index(options.extra.get("offset") or 0)
    if options.extra.get("offset") is None and (header := _npy_header(file, dtype.base)):
        if given is None and not dtype.shape:
            return npy.parse(path, options)
        offset = header.size
    if shape[:1] != [-1] and (options.rows != "file" or not shape):
        shape.insert(0, -1)
    shape, dtype = [*shape, *dtype.shape], dtype.base
    counted = shape[0] == -1  # else the file is one row
    row = tuple(shape[1:] if counted else shape)
    if dtype.hasobject or not dtype.itemsize or offset < 0 or min(row, default=1) < 1:
        raise ValueError(f"cannot read rows of {dtype} with shape={given} from offset={offset}")
    size = math.prod(row) * dtype.itemsize
    file.require(offset)
    count, spare = divmod(file.size - offset, size)
    if spare or (count != 1 and not counted):
        raise DataError(
            f"the file has {file.size - offset:,} bytes after offset {offset}, which is {count:,} "
            f"rows of {size:,} bytes and {spare:,} over. Check dtype=, shape= (that of one row) "
            "and offset=, and that the file is whole.",
            path,
        )
    layout = in_file(file, offset, dtype, (count, *row) if counted else row)
    return [Part(path, {"data": layout})]


def _npy_header(file: File, dtype: DType) -> npy.Header | None:
    """The header of a real .npy file that agrees with `dtype`. Any other header is an error."""
    path = file.path
    with file.open() as stream:
        head = stream.peek(10)
        header = npy.read_header(stream, path, "data") if head.startswith(b"\x93NUMPY") else None
    if header is None:
        kind = next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)
        kind = "safetensors" if head[4:10] == b'\0\0\0\0{"' else kind
    elif header.dtype != dtype or header.fortran:
        kind = f".npy with {header.dtype}{' in Fortran order' * header.fortran}"
    else:
        return header
    if kind is None:
        return None
    message = f"dtype= is for headerless files, but this one's header says that it is {kind}."
    raise DataError(f"{message} Leave out dtype=, or pass offset= to read its bytes.", path)
