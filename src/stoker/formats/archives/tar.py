"""Tar shards in the WebDataset convention: members with one stem are a row of byte strings."""

import io
import posixpath
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of, slices
from stoker.batch.box import Wanted
from stoker.batch.field import TEXT, Decoding, Field
from stoker.batch.values import Batch, objects
from stoker.codecs import compression
from stoker.errors import DataError, no_such_field
from stoker.formats.options import Options, for_each_file
from stoker.sources.blobs import read_blobs
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.sources.stream_source import Block, StreamSource
from stoker.storage import file_indexes
from stoker.storage.archives import tars
from stoker.storage.file_sets import Files
from stoker.storage.files import File
from stoker.storage.paths import Paths

_BYTES = Field(np.dtype(object), (), "bytes")
_BLOCK, _BLOCK_ROWS = 1 << 22, 256  # the bytes or rows that complete a block of a stream
_TRUSTED_SIZE, _LARGEST_MEMBER = 1 << 27, 1 << 32

_METADATA_PATH = re.compile(r"__\w*__(/|$)|__MACOSX/")

_TarSample = dict[str, bytes | str]


class TarMember(NamedTuple):
    """A member that is the `field` of the row `key`. `target` is the path a link points to."""

    key: str
    field: str
    path: str
    offset: int
    size: int
    target: str | None


def members(stream: IO[bytes], path: str, size: int | None = None) -> Iterator[TarMember]:
    """As `tars.members`, for those that belong to rows."""
    for member in tars.members(stream, path, size, _belongs_to_a_row):
        field = member.path.rpartition("/")[2].partition(".")[2]
        yield TarMember(member.path[: -len(field) - 1], field.lower(), *member[:4])


def _belongs_to_a_row(path: str) -> bool:
    stem, dot, _ = (name := path.rpartition("/")[2]).partition(".")
    return bool(stem and dot) and name != "Thumbs.db" and not _METADATA_PATH.match(path)


def open_source(paths: Paths, options: Options) -> Source:
    return Shards(paths, options)


class Shards(Source):
    """Random access to uncompressed tar files, through an index of their members."""

    effort = 1 << 16
    hidden = frozenset({"_stem"})

    def __init__(self, paths: Paths, options: Options) -> None:
        files = [File(path) for path in paths]
        indexes = for_each_file(_index, paths)
        lengths = [len(stems) for stems, _ in indexes]
        found: dict[str, list[Ints]] = defaultdict(list)  # the row, offset and size of each member
        for (_, by_field), first_row in zip(indexes, offsets_of(lengths).tolist(), strict=False):
            for name, triples in by_field.items():
                found[name].append(triples + ints([first_row, 0, 0]))
        self._stems = Paths(chain.from_iterable(stems for stems, _ in indexes))
        self._files = Files(files)
        self._known = list(found)
        self.segments = Segments.of(paths, lengths)
        self.fields = dict.fromkeys(_pick(options, found, paths[0]), _BYTES)
        self._ranges = {name: np.full((self.segments.length, 2), -1) for name in self.fields}
        for name, ranges in self._ranges.items():
            for extension in reversed(_extensions(name)):
                triples = np.concatenate([np.zeros((0, 3), np.int64), *found[extension]])
                ranges[triples[:, 0]] = triples[:, 1:]
            sizes = ranges[ranges[:, 1] >= 0, 1]
            self.fields[name] = _field_of(name).with_measured_size(sizes.sum(), len(sizes))
        self.fields["_stem"] = TEXT

    def explain(self, name: str) -> str:
        return "members of tar shards, read in place"

    @property
    def is_downloaded_again(self) -> bool:
        return self._files.are_downloaded_again

    def contents(self) -> list[object]:
        return [*self._files.files]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        for name, box in wanted.items():
            if name == "_stem":
                batch[name] = objects(map(self._stems.__getitem__, rows.tolist()))
                continue
            starts, sizes = ints(self._ranges[name][rows].T)
            if (sizes < 0).any():
                row = int(rows[sizes.argmin()])
                raise self.segments.error_at(
                    _missing_member_message(self._stems[row], name, self._known), row, name
                )
            shards = self.segments.locate(rows)[0]
            batch[name] = box.cut(read_blobs(self._files, shards, starts, sizes))
        return batch


def _field_of(name: str) -> Field:
    return replace(_BYTES, decoding=Decoding(member=name))


def _extensions(name: str) -> list[str]:
    """Return the members that a field may be, best first. "jpg;png" is either, in any case."""
    return name.lower().split(";")


def _pick(options: Options, known: Collection[str], path: str) -> list[str]:
    for name in options.fields or ():
        if not any(extension in known for extension in _extensions(name)):
            error = no_such_field(name, known, path)
            raise DataError(error.args[0] + _dot_hint(name, known), path, name)
    return list(options.fields or options.pick(known, path))


def _index(path: str) -> tuple[Paths, dict[str, Ints]]:
    """Return the rows' stems, and for each field the row, offset and size of its members."""
    file = File(path)
    *names, triples = file_indexes.saved_if_remote(
        file, "The list of members", partial(_scan, file)
    )
    stems, fields = Paths.over(*names[:2]), Paths.over(*names[2:])
    return stems, {name: triples[triples[:, 0] == n, 1:] for n, name in enumerate(fields)}


def _scan(file: File) -> list[Array]:
    """Return the stems and the fields as `Paths`, and each member's field, row, offset and size."""
    if codec := compression.codec_of(file):
        raise DataError(
            f"this archive is compressed with {codec}, so its members cannot be read out of order. "
            "Decompress it, or use stoker.stream, whose .cache() gives a table.",
            file.path,
        )
    rows, fields, found = dict[str, int](), dict[str, int](), array("q")
    ranges: dict[str, tuple[int, int]] = {}
    with file.open() as stream:
        for member in members(stream, file.path, file.size):
            if (name := f"{member.key}.{member.field}") in ranges:
                raise DataError(_duplicate_member_message(member.path), file.path, member.field)
            ranges[name] = _range_of(member, ranges, file.path)
            row = rows.setdefault(member.key, len(rows))
            found.extend((fields.setdefault(member.field, len(fields)), row, *ranges[name]))
    stems, names = Paths(map(posixpath.basename, rows)), Paths(fields)
    return [stems.text, stems.starts, names.text, names.starts, ints(found).reshape(-1, 4)]


def _range_of(member: TarMember, earlier: dict[str, tuple[int, int]], path: str) -> tuple[int, int]:
    """The offset and size of a member's data, which for a link is that of its target."""
    if member.target is None:
        return member.offset, member.size
    folder, name = posixpath.split(member.target)
    stem, dot, field = name.partition(".")
    if found := earlier.get(posixpath.join(folder, stem + dot + field.lower())):
        return found
    message = f"{member.path} is a link to {member.target}, which is no earlier member."
    raise DataError(f"{message} Write the archive with tar -h.", path, member.field)


def _missing_member_message(key: str, name: str, known: Iterable[str]) -> str:
    return (
        f"there is no member {key}.{name}. Choose fields that all rows have with fields=, or allow "
        "for several extensions, as in fields={'image': 'jpg;png'}. To open a plain tar as a "
        "folder, end its path with a slash." + _dot_hint(name, known)
    )


def _dot_hint(name: str, known: Iterable[str]) -> str:
    """Point to a dot in a stem, which has made the field "0.mp3" of "Song 2.0.mp3"."""
    endings = tuple(f".{extension}" for extension in _extensions(name))
    for field in (name, *known):
        if "." in field and f".{field}".endswith(endings):
            return (
                f" A field is all that follows the first dot of a member's name, as {field!r} is. "
                "If that dot belongs to the stem, write the archive again with names that lack it."
            )
    return ""


def _duplicate_member_message(path: str) -> str:
    return f"the member {path} appears twice. Write the archive again without the older one."


def open_stream(paths: Paths, options: Options) -> StreamSource:
    first = next((row for path in paths for row in _rows(path)), {})
    names = list(
        options.fields or options.pick([name for name in first if name != "_stem"], paths[0])
    )
    fields = {
        name: _field_of(name).with_measured_size(len(_member(first, name) or b"")) for name in names
    }
    return StreamSource(fields, partial(_blocks, names, bool(options.fields)))


def _rows(path: str) -> Iterator[_TarSample]:
    """Yield the rows of an archive in order. The members of each row must lie together."""
    key = None
    row: _TarSample = {}
    with compression.open_decompressed(File(path)) as stream:
        for member in members(stream, path):
            if member.key != key:
                if row:
                    yield row
                key, row = member.key, {"_stem": posixpath.basename(member.key)}
            if member.field in row:
                raise DataError(_duplicate_member_message(member.path), path, member.field)
            if member.target is not None or member.size > _LARGEST_MEMBER:
                message = f"{member.path} is a link or over 4 GiB, which a stream cannot take."
                raise DataError(f"{message} Use stoker.open on the uncompressed archive.", path)
            row[member.field] = data = _read(stream, member.size)
            if len(data) != member.size:
                raise DataError(f"the archive is truncated in {member.path}. Copy it again.", path)
    if row:
        yield row


def _read(stream: IO[bytes], size: int) -> bytes:
    """A stream allocates all that it is asked for, and a damaged header may claim gigabytes."""
    if size <= _TRUSTED_SIZE:
        return stream.read(size)
    data = io.BytesIO()
    while piece := stream.read(min(size - data.tell(), compression.PIECE)):
        data.write(piece)
    return data.getvalue()


def _member(row: _TarSample, name: str) -> bytes | str | None:
    return next((row[extension] for extension in _extensions(name) if extension in row), None)


def _refuse_scattered_rows(path: str) -> None:
    """Read the archive again, to see whether a member that seems to be absent only lies apart."""
    key, earlier = None, set()
    with compression.open_decompressed(File(path)) as stream:
        for member in members(stream, path):
            if member.key != key and member.key in earlier:
                raise DataError(
                    f"the members of {member.key} do not lie together, as a stream needs. Write "
                    "the archive with tar --sort=name, or use stoker.open on the uncompressed one.",
                    path,
                    member.field,
                )
            earlier.add(key := member.key)
            for piece in slices(member.size, 1 << 20):
                stream.read(piece.stop - piece.start)


def _blocks(names: list[str], chosen: bool, path: str) -> Iterator[Block]:
    rows: list[_TarSample] = []
    size = 0

    def block() -> Block:
        batch: Batch = {n: objects(_member(row, n) for row in rows) for n in (*names, "_stem")}
        return Block.ready(batch, len(rows))

    for number, row in enumerate(_rows(path)):
        for name in names:
            if _member(row, name) is None:
                _refuse_scattered_rows(path)
                raise DataError(
                    _missing_member_message(str(row["_stem"]), name, row), path, name, number
                )
        if not chosen and (unknown := row.keys() - {*names, "_stem"}):
            _refuse_scattered_rows(path)
            message = "the first row lacks this field. Name those that you want in fields=[...]."
            raise DataError(message, path, min(unknown), number)
        rows.append(row)
        size += sum(map(len, row.values()))
        if size >= _BLOCK or len(rows) == _BLOCK_ROWS:
            yield block()
            rows, size = [], 0
    if rows:
        yield block()
