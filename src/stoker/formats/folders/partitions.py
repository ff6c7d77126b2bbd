"""The fields that Hive's folders, such as `year=2024/`, give to the records in them."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np

from stoker.batch.values import Batch, take
from stoker.errors import DataError, shown
from stoker.formats.folders.finding import FoundFiles
from stoker.formats.folders.lakes import LoggedListing
from stoker.formats.options import Options
from stoker.sources.file_fields import FileFields
from stoker.sources.segments import HIDDEN
from stoker.sources.source import Source
from stoker.sources.stream_source import Block, StreamSource
from stoker.storage.listing import Listing, common_folder, joined
from stoker.storage.paths import Paths

_FORMATS = ("parquet", "arrow", "csv", "jsonl")  # those that Arrow and Spark partition
_MISSING = "__HIVE_DEFAULT_PARTITION__"
_INT = re.compile(r"-?[0-9]{1,18}")

Opened = TypeVar("Opened", Source, StreamSource)


def open_with_keys(
    open_files: Callable[[Paths, Options], Opened], found: FoundFiles, options: Options
) -> tuple[Opened, FileFields]:
    """Open files, and return their keys too. A stored column outranks a key of its name.

    As in pandas, the keys of the folder that was named, and of those above it, are not shown.
    """
    by_file = _keys_by_file(found) if found.form.name in _FORMATS else []
    names = [n for n in dict.fromkeys(n for keys in by_file for n in keys) if n not in HIDDEN]
    if not names:
        return open_files(found.paths, options), FileFields()
    if options.fields and set(names) & set(options.fields):
        stored = open_files(Paths([found.paths[0]]), replace(options, fields=None)).fields
        asked = (name for name in options.fields if name in stored or name not in names)
        options = replace(options, fields=tuple(asked) or None)
    opened = open_files(found.paths, options)
    names = [name for name in names if name not in opened.fields]
    top = _top_folder(found.listings)
    inner = {name for path in found.paths for name in _keys_in(shown(path).removeprefix(top))}
    hidden = frozenset(_keys_in(joined(top, "")).keys() - inner).intersection(names)
    return opened, _fields_of(by_file, names, hidden)


def stream_with_keys(streamed: StreamSource, paths: Paths, keys: FileFields) -> StreamSource:
    if not keys.fields:
        return streamed
    numbers = {path: number for number, path in enumerate(paths)}
    return replace(
        streamed,
        fields=streamed.fields | keys.fields,
        blocks=partial(_blocks, streamed.blocks, numbers, keys.values),
        hidden=streamed.hidden | keys.hidden,
    )


def _blocks(
    blocks: Callable[[str], Iterator[Block]], numbers: dict[str, int], keys: Batch, path: str
) -> Iterator[Block]:
    def parse(block: Block, rows: slice) -> Batch:
        files = np.full(rows.stop - rows.start, numbers[path])
        return block.parse(rows) | {name: take(values, files) for name, values in keys.items()}

    for block in blocks(path):
        yield replace(block, parse=partial(parse, block))


def _keys_by_file(found: FoundFiles) -> list[dict[str, Any]]:
    """A key is text from a folder's name, or one of Arrow's scalars from a table's log."""
    logs = [each.keys for each in found.listings if isinstance(each, LoggedListing)]
    logged = {path: keys for log in logs for path, keys in log.items()}
    return [_keys_in(shown(path)) | logged.get(path, {}) for path in found.paths]


def _keys_in(path: str) -> dict[str, Any]:
    """Return the keys in the names of a file's folders, with None for a missing value."""
    if "=" not in path:
        return {}
    pairs = (name.partition("=") for name in path.replace(os.sep, "/").split("/")[:-1])
    return {
        unquote(key): None if value == _MISSING else unquote(value)
        for key, sign, value in pairs
        if key and sign
    }


def _top_folder(listings: Sequence[Listing]) -> str:
    """Return the folder that was named. A list names none, so its partitions all count."""
    folders = {shown(each.root) or os.path.dirname(shown(each.files[0])) for each in listings}
    top = common_folder(folders)
    while len(listings) > 1 and "=" in os.path.basename(top):
        top = os.path.dirname(top)
    return top


def _fields_of(
    by_file: list[dict[str, Any]], names: Collection[str], hidden: frozenset[str]
) -> FileFields:
    import pyarrow as pa

    from stoker.formats.columns import arrow

    fields, values = {}, {}
    for name in names:
        items = [keys.get(name) for keys in by_file]
        if len({getattr(item, "type", None) for item in items if item is not None}) > 1:
            raise DataError(
                "its tables give this key different types. Open them apart.", field=name
            )
        column = pa.array(items)
        if _are_ints({item for item in items if item is not None}):
            column = column.cast(pa.int64())
        fields[name] = arrow.seen(column).field()
        values[name] = arrow.values_of(column, fields[name])
    return FileFields(fields, values, hidden)


def _are_ints(keys: set[Any]) -> bool:
    """As in Arrow, `month=01` is 1. But "01" and "1" are two keys, and so text."""
    are_digits = all(isinstance(key, str) and _INT.fullmatch(key) for key in keys)
    return are_digits and len(set(map(int, keys))) == len(keys) > 0
