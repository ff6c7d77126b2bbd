"""Headerless binary files: rows of `dtype` and `shape`, from byte `offset` to the end."""

import math
import operator

import numpy as np

from stoker.columns.arrays import Part
from stoker.columns.layouts import in_file
from stoker.columns.source import Source
from stoker.errors import DataError
from stoker.formats.options import Options, open_arrays
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> Source:
    if options.extra.get("dtype") is None:
        raise TypeError("a headerless binary file needs dtype=, such as dtype='uint16'")
    return open_arrays(parse, paths, options)


def parse(path: str, options: Options) -> list[Part]:
    dtype, given = np.dtype(options.extra["dtype"]), options.extra.get("shape")
    shape = [operator.index(n) for n in np.atleast_1d(() if given is None else given).tolist()]
    offset = operator.index(options.extra.get("offset") or 0)
    if shape[:1] != [-1] and (options.rows != "file" or not shape):
        shape.insert(0, -1)
    shape, dtype = [*shape, *dtype.shape], dtype.base
    counted = shape[0] == -1  # else the file is one row
    row = tuple(shape[1:] if counted else shape)
    if dtype.hasobject or not dtype.itemsize or offset < 0 or min(row, default=1) < 1:
        raise ValueError(f"cannot read rows of {dtype} with shape={given} from offset={offset}")
    file, size = File(path), math.prod(row) * dtype.itemsize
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
