"""NumPy's .npz: a zip archive of .npy files, which are read in place unless compressed."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from stoker.formats.archives import zips
from stoker.formats.arrays.npy import Header, compressed_layout, read_header
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.options import Options
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import InFile, Layout, in_file
from stoker.sources.template import FileStructure, Member
from stoker.storage import limits
from stoker.storage.files import File

_MAX_DEFLATE_RATIO = 1100  # deflate cannot shrink data more


def parse(path: str, options: Options) -> list[SegmentArrays]:
    file = File(path)
    layouts: dict[str, Layout] = {}
    with zips.opened(file) as (archive, stream):
        infos = {i.filename[:-4]: i for i in archive.infolist() if i.filename.endswith(".npy")}
        picked = {name: infos[name] for name in options.pick(infos, path)}
        starts = {info: zips.start_of(info, stream, file) for info in picked.values()}
        for name, info in picked.items():
            with archive.open(info) as member:
                header = read_header(member, path, name)
            _check_size(info, header, path, name)
            if info.compress_type:
                open_npy = partial(_open_member, file, info.filename)
                layouts[name] = compressed_layout(file, name, header, open_npy)
            else:
                at = starts[info] + header.size
                layouts[name] = in_file(file, at, header.dtype, header.shape, header.fortran)
        members = [
            Member(info.filename, starts.get(info, file.size), info.file_size, info in starts)
            for info in archive.infolist()
        ]
    arrays = {name: layout for name, layout in layouts.items() if isinstance(layout, InFile)}
    structure = FileStructure(file, "zip", members, arrays) if len(arrays) == len(layouts) else None
    named = frozenset(name for name in options.fields or () if name in layouts)
    scalars = frozenset(name for name in named if not layouts[name].shape)
    return [SegmentArrays(path, layouts, constants=scalars, structure=structure)]


open_source = partial(open_arrays, parse)


def _check_size(info: zipfile.ZipInfo, header: Header, path: str, name: str) -> None:
    """Refuse a header that claims more data than its zip member can hold."""
    size = header.size + header.data_size
    room = info.file_size
    if info.compress_type == zipfile.ZIP_DEFLATED:
        room = min(room, _MAX_DEFLATE_RATIO * (info.compress_size + 1))
    if size > room:
        raise ValueError(f"{info.filename} claims {size:,} bytes, more than it can hold")
    if info.compress_type != zipfile.ZIP_DEFLATED:  # bzip2 and LZMA have no such bound
        limits.check_inflation(size, info.compress_size, path, name)


@contextmanager
def _open_member(file: File, name: str) -> Iterator[IO[bytes]]:
    with zips.opened(file) as (archive, _), archive.open(name) as member:
        yield member
