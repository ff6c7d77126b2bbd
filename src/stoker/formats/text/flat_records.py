"""Parses flat JSON records a column at a time, as a program writes them: all with the same keys.

Their values are text, numbers or lists of those. Anything else, and any error, is `NoFastPath`.
"""

import re
from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers
from stoker.errors import NoFastPath
from stoker.formats.text.records import Records

_MOST_KEYS = 64  # each takes a call of the kernel, wanted or not
_KEY = rb' *"([^"\\\0-\x1f]*)" *: *(\[?)'
_FIRST_KEY, _NEXT_KEY = re.compile(rb"\{" + _KEY), re.compile(b"," + _KEY)


def columns(records: Records, braces: Ints, wanted: Container[str] | None) -> dict[str, Any]:
    """Return the wanted columns that the records have, or all. `braces` close the records."""
    try:
        return _columns(records, braces, wanted)
    except pa.ArrowInvalid as error:  # bad UTF-8, or an integer beyond int64
        raise NoFastPath(str(error)) from error


def _columns(records: Records, braces: Ints, wanted: Container[str] | None) -> dict[str, Any]:
    text, cursors = records.text, records.starts.copy()
    _strings(text, ints([cursors[0], braces[-1]])).validate(full=True)
    # All columns share these. A value takes two bytes of text or more, and never grows.
    size = int(braces[-1] - cursors[0])
    out = buffers.scratch(size + 16)
    items = buffers.scratch(8 * (size // 2 + _MOST_KEYS + 1)).view(np.int64)
    found: dict[str, Any] = {}
    while cursors[0] != braces[0]:
        key = (_NEXT_KEY if found else _FIRST_KEY).match(text.data, cursors[0], braces[0])
        if key is None or (name := key[1].decode()) in found or len(found) == _MOST_KEYS:
            raise NoFastPath("a key has an escape or comes twice, or there are too many")
        prefix, is_list = np.frombuffer(key[0], np.uint8), bool(key[2])
        rows = np.empty(len(records) + 1, np.int64)
        kinds = kernels.text.members.parse(text, prefix, is_list, cursors, braces, out, items, rows)
        if kinds == kernels.text.members.REFUSED:
            raise NoFastPath("the keys differ, or a value is not flat")
        found[name], count = None, rows[-1]
        if wanted is None or name in wanted:
            values = _typed(_strings(out, items[: count + 1]), kinds)
            found[name] = pa.LargeListArray.from_arrays(rows, values) if is_list else values
            out, items = out[items[count] :], items[count + 1 :]
    if (cursors != braces).any():
        raise NoFastPath("some records have more keys")
    return {name: column for name, column in found.items() if column is not None}


def _strings(text: Array, offsets: Ints) -> Any:
    return pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text)
    )


def _typed(values: Any, kinds: int) -> Any:
    members = kernels.text.members
    if not kinds:  # the items of lists that are all empty
        return pa.nulls(0)
    if kinds == members.STRINGS:
        return values
    if kinds & members.STRINGS:
        raise NoFastPath("a column has both text and numbers")
    return values.cast(pa.int64() if kinds == members.INTEGERS else pa.float64())
