"""NumPy's .npy: a Python literal for a header, then the bytes of one array."""

import ast
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from stoker.arrays import DType
from stoker.codecs import compression
from stoker.errors import DataError
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.options import Options
from stoker.runtime.once import PerProcess
from stoker.runtime.threads import check_stopped
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import Compressed, in_file
from stoker.sources.template import FileStructure
from stoker.storage import limits
from stoker.storage.files import File

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_LONGEST_HEADER = 1 << 17
_PIECE = 1 << 22  # bytes that are inflated at a time
# Python 3.11 counts the depth of all threads' syntax trees together, and raises `SystemError` if
# two are built at once.
_parse_lock = PerProcess(threading.Lock)


@dataclass(frozen=True)
class Header:
    """What a .npy header says. `size` is its own length in bytes, and so where the data starts."""

    size: int
    dtype: DType
    shape: tuple[int, ...]
    fortran: bool

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse(path: str, options: Options) -> list[SegmentArrays]:
    file = File(path)
    if compression.codec_of(file):
        options.pick(["data"], path)
        return [SegmentArrays(path, {"data": _compressed(file)})]
    with file.open() as stream:
        header = read_header(stream, path, "data")
    layout = in_file(file, header.size, header.dtype, header.shape, header.fortran)
    options.pick(["data"], path)
    structure = FileStructure.of_plain_file(file, {"data": layout})
    return [SegmentArrays(path, {"data": layout}, structure=structure)]


open_source = partial(open_arrays, parse)


def _compressed(file: File) -> Compressed:
    with compression.open_decompressed(file) as stream:
        header = read_header(stream, file.path, "data")
    limits.check_inflation(header.data_size, file.size, file.path, "data")
    return compressed_layout(file, "data", header, partial(compression.open_decompressed, file))


def compressed_layout(file: File, name: str, header: Header, open_npy: Opener) -> Compressed:
    """Return the layout of an array whose .npy bytes can only be read from their start."""
    pieces = partial(_data_pieces, file, name, header, open_npy)
    return Compressed(header.dtype, header.shape, header.fortran, pieces, file)


def _data_pieces(file: File, name: str, header: Header, open_npy: Opener) -> Iterator[bytes]:
    file.check()
    with open_npy() as stream:
        stream.read(header.size)
        for start in range(0, header.data_size, _PIECE):
            check_stopped()
            size = min(_PIECE, header.data_size - start)
            if len(piece := stream.read(size)) < size:
                raise DataError("the array ends early. Write the file again.", file.path, name)
            yield piece
        stream.read(1)  # the checksum is tested at the end


def read_header(stream: IO[bytes], path: str, field: str) -> Header:
    """Parse and validate a .npy header. `path` and `field` are for error messages."""
    magic = stream.read(8)
    try:
        if magic[:6] != b"\x93NUMPY" or magic[6] not in (1, 2, 3):
            raise ValueError(f"it starts with {magic!r}")
        # The header's length takes two bytes in version 1 of the format, and four in later ones.
        width = 2 if magic[6] == 1 else 4
        length = int.from_bytes(stream.read(width), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(f"it claims {length:,} bytes, and the limit is {_LONGEST_HEADER:,}")
        text = stream.read(length).decode("utf-8" if magic[6] == 3 else "latin-1")
        entries = _parse_literal(text)
        dtype = np.lib.format.descr_to_dtype(entries["descr"])
        shape, fortran = (*entries["shape"], *dtype.shape), entries["fortran_order"]
        if not all(type(n) is int and 0 <= n < 2**48 for n in shape) or type(fortran) is not bool:
            raise ValueError(f"it says {text.strip():.200}")
        if not dtype.base.itemsize:
            raise ValueError(f"its type {dtype} has no bytes")
        np.broadcast_to(np.empty((), dtype.base), shape)  # refuses sizes that overflow
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError) as error:
        remedy = "If it is raw data, as `tofile` and `np.memmap` write, pass dtype=."
        remedy = "Write the file again." if magic[:6] == b"\x93NUMPY" else remedy
        message = f"the .npy header is damaged or missing ({error}). {remedy}"
        raise DataError(message, path, field) from error
    if dtype.hasobject:
        raise DataError(
            "this array holds Python objects, whose loading can run code. Save it with a plain "
            "dtype, or load it yourself and pass it to stoker.open in a dict.",
            path,
            field,
        )
    return Header(8 + width + length, dtype.base, shape, fortran)


def _parse_literal(text: str) -> Any:
    with _parse_lock.get():
        return ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 wrote 3L
