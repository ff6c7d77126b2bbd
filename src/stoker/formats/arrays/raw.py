"""Headerless binary files: rows of `dtype` and `shape`, from byte `offset` to the end."""

import math
import operator
import re

import numpy as np

from stoker.arrays import DType
from stoker.codecs.foreign import HEAD, refuse_placeholder, what_it_is
from stoker.errors import DataError
from stoker.formats.arrays import npy
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.options import Options
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import in_file
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths

_LEAVE_OUT, _DECOMPRESS = "Leave out dtype=", "Decompress it"
# What a file's start may show it to be, with the way to its values.
_HEADERS = {
    rb"\x89HDF\r\n\x1a\n": ("HDF5", _LEAVE_OUT),
    rb"PK\x03\x04": ("zip, as .npz and .pt files are", _LEAVE_OUT),
    rb"\x80\x02\x8a\x0al\xfc\x9cF": ("from torch.save", _LEAVE_OUT),
    rb'....\0\0\0\0\{"': ("safetensors", _LEAVE_OUT),
    rb"PAR1\x15": ("Parquet", _LEAVE_OUT),
    rb"ARROW1": ("Arrow", _LEAVE_OUT),
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0\xe1]|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}"
    rb"|P[56]\s(#|\d+\s\d+\s)": ("an image", _LEAVE_OUT),
    rb"(RIFF|RIFX|RF64)....WAVE|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0|FORM....AIF[FC]|caff\0\x01"
    rb"|\.snd\0|NIST_1A\n": ("audio", _LEAVE_OUT),
    rb"....ftyp(mp4|iso|qt  |M4[AV]|avc1|3gp)|RIFF....AVI |\x1aE\xdf\xa3": (
        "video or audio",
        _LEAVE_OUT,
    ),
    rb".{344}n[+i]1\0|....n[+i]2\0\r\n": ("NIfTI", "Pass format='nifti'"),
    rb"\x28\xb5\x2f\xfd": ("zstd", _DECOMPRESS),
    rb"\xfd7zXZ\0": ("xz", _DECOMPRESS),
    rb"\x1f\x8b\x08[\0\x08]": ("gzip", f"{_DECOMPRESS}, or for a .nii.gz file pass format='nifti'"),
    rb"BZh\d1AY&SY": ("bzip2", _DECOMPRESS),
    rb"\0\0\x08\x01\0": ("IDX, as MNIST's labels are", "Pass offset=8"),
    rb"\0\0\x08\x03\0...\0\0": ("IDX, as MNIST's images are", "Pass offset=16"),
    rb"\x88\xd8\x34\x01": ("a shard of llm.c", "Pass offset=1024"),
}


def open_source(paths: Paths, options: Options) -> Source:
    if options.extra.get("dtype") is None:
        raise TypeError("a headerless binary file needs dtype=, such as dtype='uint16'")
    return open_arrays(parse, paths, options)


def parse(path: str, options: Options) -> list[SegmentArrays]:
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
    return [SegmentArrays(path, {"data": layout})]


def _npy_header(file: File, dtype: DType) -> npy.Header | None:
    """The header of a real .npy file that agrees with `dtype`. Any other header is an error."""
    head = file.head(HEAD)
    if foreign := what_it_is(head):
        raise _not_headerless(file, foreign)
    if not head.startswith(b"\x93NUMPY"):
        for start, (kind, remedy) in _HEADERS.items():
            if re.match(start, head, re.DOTALL):
                raise _not_headerless(file, f"this one's header says that it is {kind}. {remedy}.")
        return None
    with file.open() as stream:
        header = npy.read_header(stream, file.path, "data")
    if header.dtype != dtype or header.fortran:
        kind = f".npy with {header.dtype}{' in Fortran order' * header.fortran}"
        raise _not_headerless(file, f"this one's header says that it is {kind}. {_LEAVE_OUT}.")
    return header


def _not_headerless(file: File, reason: str) -> DataError:
    remedy = "To read all of its bytes as they are, pass offset=0."
    return DataError(f"dtype= is for headerless files, but {reason} {remedy}", file.path)
