"""The fields that Hive-style folders such as `year=2024/` give to the files in them."""

import os
import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote

import pyarrow as pa

from stoker.batch.field import Field
from stoker.batch.values import Values
from stoker.formats import arrow
from stoker.sources.segments import HIDDEN

_MISSING = "__HIVE_DEFAULT_PARTITION__"
_INT = re.compile(r"-?[0-9]{1,18}")


def keys_in(path: str) -> dict[str, str | None]:
    """Return the keys in the names of a file's folders, with None for a missing value."""
    pairs = (name.partition("=") for name in os.path.dirname(path).split(os.sep))
    return {
        unquote(key): None if value == _MISSING else unquote(value)
        for key, sign, value in pairs
        if key and sign
    }


def columns_of(paths: Iterable[str], stored: Collection[str]) -> dict[str, tuple[Field, Values]]:
    """Return each key's field, and its value for each file. A `stored` column outranks a key.

    As in Arrow, a key is an int if it looks like one in all folders, and else text.
    """
    by_file, columns = list(map(keys_in, paths)), {}
    for name in dict.fromkeys(name for keys in by_file for name in keys):
        if name not in stored and name not in HIDDEN:
            column = pa.array([keys.get(name) for keys in by_file], pa.string())
            if all(map(_INT.fullmatch, column.drop_null().to_pylist())):
                column = column.cast(pa.int64())
            field = arrow.seen(column).field()
            columns[name] = field, arrow.values_of(column, field)
    return columns
