"""What the JSON documents of a Zarr store say of its groups and arrays."""

import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, DType
from stoker.codecs.filters import ChunkFilter
from stoker.errors import NoFastPath, unless_unreadable
from stoker.formats.arrays.zarr.validation import check_document, damaged
from stoker.storage.files import File

_CODECS = {"blosc": "blosc", "zstd": "zstd", "gzip": "gzip", "zlib": "deflate"}
_NUMBERS = {"bool", "complex64", "complex128", "float16", "float32", "float64"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_IS_BIG, _INDEX_IS_FIRST = {"little": False, "big": True}, {"end": False, "start": True}


@dataclass(frozen=True)
class Metadata:
    """That of a group or an array. `document` has the form of its version of Zarr."""

    folder: str
    document: dict[str, Any]
    attributes: dict[str, Any]

    @staticmethod
    def at(folder: str) -> "Metadata | None":
        """Read it from a folder, or return None if that is no group or array."""
        for name in ("zarr.json", ".zarray", ".zgroup"):
            if (document := _document(folder, name)) is not None:
                check_document(document, os.path.join(folder, name))
                is_new = name == "zarr.json"
                attributes = document.get("attributes") if is_new else _document(folder, ".zattrs")
                return Metadata(folder, document, attributes or {})
        return None

    @property
    def is_array(self) -> bool:
        return "shape" in self.document


@dataclass(frozen=True)
class Sharding:
    """Each file holds the chunks of a box of `shape`, and an index of them."""

    shape: tuple[int, ...]
    index_first: bool
    has_checksum: bool


@dataclass(frozen=True, eq=False)
class Encoding:
    """How an array's chunks are stored. A file's name is `prefix` and its grid coordinates."""

    dtype: DType
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    fill: Array
    filters: list[ChunkFilter]
    prefix: str
    separator: str
    sharding: Sharding | None = None


def encoding_of(metadata: Metadata) -> Encoding:
    """Return an array's encoding, or raise `NoFastPath` if anything in it is unusual."""
    try:
        parse = _version_2 if metadata.document["zarr_format"] == 2 else _version_3
        found = parse(metadata.document)
        outer = found.sharding.shape if found.sharding else found.chunk
        pairs = zip(found.chunk, outer, strict=True)
        if not all(type(n) is int and n > 0 and not size % n for n, size in pairs):
            raise ValueError(f"its shape is {found.shape} and its chunks are {found.chunk}")
    except (ValueError, LookupError, TypeError, OverflowError, AttributeError) as error:
        raise NoFastPath(f"its metadata is unusual ({error!r})") from error
    return found


def _version_2(document: dict[str, Any]) -> Encoding:
    is_number = isinstance(document["dtype"], str) and document["dtype"][1] in "biuf"
    if not is_number:
        raise NoFastPath(f"its type is {document['dtype']}")
    if document.get("filters") or (document["order"] != "C" and len(document["shape"]) > 1):
        raise NoFastPath("it has filters, or is in Fortran order")
    dtype, compressor = np.dtype(document["dtype"]), document.get("compressor")
    return Encoding(
        dtype,
        tuple(document["shape"]),
        tuple(document["chunks"]),
        _fill(document.get("fill_value"), dtype),
        [_filter(compressor["id"])] if compressor else [],
        "",
        document.get("dimension_separator") or ".",
    )


def _version_3(document: dict[str, Any]) -> Encoding:
    kind, grid, keys = document["data_type"], document["chunk_grid"], document["chunk_key_encoding"]
    if not isinstance(kind, str) or kind not in _NUMBERS:
        raise NoFastPath(f"its type is {kind}")
    chunk, codecs, sharding = tuple(grid["configuration"]["chunk_shape"]), document["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shards = codecs[0]["configuration"]
        first, *checks = shards["index_codecs"]
        if first != _LITTLE_ENDIAN or [codec["name"] for codec in checks] not in ([], ["crc32c"]):
            raise NoFastPath("the index of its shards is encoded unusually")
        sharding = Sharding(
            chunk, _INDEX_IS_FIRST[shards.get("index_location", "end")], bool(checks)
        )
        chunk, codecs = tuple(shards["chunk_shape"]), shards["codecs"]
    if codecs[0]["name"] != "bytes" or len(codecs) > 2:
        raise NoFastPath(f"its codecs are {', '.join(codec['name'] for codec in codecs)}")
    is_big = _IS_BIG[codecs[0].get("configuration", {}).get("endian") or "little"]
    dtype = np.dtype(kind).newbyteorder(">") if is_big else np.dtype(kind)
    is_default = keys["name"] == "default"
    separator = keys.get("configuration", {}).get("separator", "/" if is_default else ".")
    return Encoding(
        dtype,
        tuple(document["shape"]),
        chunk,
        _fill(document["fill_value"], dtype),
        [_filter(codec["name"]) for codec in codecs[1:]],
        f"c{separator}" if is_default else "",
        separator,
        sharding,
    )


def _filter(codec: str) -> ChunkFilter:
    if codec not in _CODECS:
        raise NoFastPath(f"it has the codec {codec}")
    return ChunkFilter(_CODECS[codec])


def _fill(value: Any, dtype: DType) -> Array:
    """Return the value of unwritten chunks. JSON has it as text if it is not finite."""
    if isinstance(value, list):
        return np.array(complex(*map(float, value)), dtype)
    return np.array(
        float(value) if isinstance(value, str) else 0 if value is None else value, dtype
    )


def _document(folder: str, name: str) -> dict[str, Any] | None:
    file = None
    with unless_unreadable():
        file = File(os.path.join(folder, name))
    if file is None:
        return None
    try:
        document = json.loads(file.head(file.size))
    except (ValueError, RecursionError) as error:
        raise damaged(file.path, error) from error
    if not isinstance(document, dict):
        raise damaged(file.path, "it is no JSON object")
    return document
