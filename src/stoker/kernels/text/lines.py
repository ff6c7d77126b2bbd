"""Scans bytes for the boundaries of text records, and for the structure of JSON."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel, load_word, start_of

_TAB, _LF, _CR, _SPACE, _QUOTE, _COMMA, _BACKSLASH = 9, 10, 13, 32, 34, 44, 92
_COLON = 58
_OPEN, _CLOSE = 0x7B, 0x7D  # braces, and brackets too once bit 5 is set
_ONES = 0x0101010101010101


@inline
def _find(text: Array, at: int, byte: int) -> int:
    """Return the first position of `byte` from `at` on, or the end of the text."""
    while at + 8 <= len(text):
        word = load_word(start_of(text) + at) ^ byte * _ONES
        if word - _ONES & ~word & _ONES << 7:  # one of its eight bytes is 0
            break
        at += 8
    while at < len(text) and text[np.uint64(at)] != byte:
        at += 1
    return at


@inline
def _has_bom(text: Array, at: int) -> bool:
    """Return whether a UTF-8 byte-order mark starts at `at`. `cat` leaves them mid-file too."""
    return at + 2 < len(text) and (text[at], text[at + 1], text[at + 2]) == (0xEF, 0xBB, 0xBF)


@inline
def _in_string(byte: int, escaped: bool) -> tuple[bool, bool]:
    """Step over a byte of a JSON string. Return (still in the string, next byte is escaped)."""
    return escaped or byte != _QUOTE, not escaped and byte == _BACKSLASH


@inline
def _csv_record_end(text: Array, at: int, delimiter: int, quote: int) -> int:
    """Find the end of the CSV record at `at`. A quote opens only at the start of a cell."""
    inside, may_open = False, True
    while at < len(text):
        byte = text[np.uint64(at)]
        if inside:
            inside, may_open = byte != quote, True  # a doubled quote closes and opens again
        elif byte in (_LF, _CR):
            break
        else:
            inside, may_open = may_open and byte == quote, byte == delimiter
        at += 1
    return at


@kernel
def split(
    text: Array,
    delimiter: int,
    quote: int,
    keeps_blank: bool,
    final: bool,
    starts: Ints,
    ends: Ints,
) -> tuple[int, int]:
    """Split text into lines or CSV records, and write their bounds to `starts` and `ends`.

    A `delimiter` or `quote` of -1 means that there is none. Records of only white space and
    delimiters are skipped, unless it `keeps_blank`. Returns the number of records and the number of
    bytes consumed. Unless `final` is set, a last record without a line end is not consumed. Stops
    early if `starts` is full.
    """
    count = at = 0
    while at < len(text) and count < len(starts):
        start = at
        if _has_bom(text, at):
            start += 3
        if delimiter >= 0:
            end = _csv_record_end(text, start, delimiter, quote)
        else:
            end = _find(text, start, _LF)
        if end == len(text) and not final:
            break
        first = start
        while first < end and (text[first] in (_SPACE, _TAB, _CR) or text[first] == delimiter):
            first += 1
        if first < end or keeps_blank:
            starts[count], ends[count] = start, end
            count += 1
        at = min(end + 1, len(text))
    return count, at


@kernel
def nesting(text: Array, starts: Ints, ends: Ints, limit: int) -> int:
    """Return the index of the first JSON record that is nested deeper than `limit`, or -1."""
    for i in range(len(starts)):
        line, opened = text[starts[i] : ends[i]], 0
        for j in range(len(line)):
            opened += line[j] | 32 == _OPEN
        depth, inside, escaped = 0, False, False
        # Depth cannot exceed the number of opening brackets, so most records skip this slower scan.
        for j in range(len(line) if opened > limit else 0):
            if inside:
                inside, escaped = _in_string(line[j], escaped)
            else:
                inside = line[j] == _QUOTE
                depth += line[j] | 32 == _OPEN
                depth -= line[j] | 32 == _CLOSE
                if depth > limit:
                    return i
    return -1


@kernel
def count_keys(text: Array, seen: Array) -> tuple[int, int]:
    """Estimate the number of keys in JSON text, and the number of distinct ones.

    `seen` is a zeroed array of flags, indexed by a key's hash. Keys that collide count as one.
    """
    keys = distinct = 0
    colon = _find(text, 1, _COLON)
    while colon < len(text):
        at, code = colon - 1, 0
        colon = _find(text, colon + 1, _COLON)
        while at > 0 and text[at] == _SPACE:
            at -= 1
        if text[at] == _QUOTE:
            while (at := at - 1) >= 0 and text[at] != _QUOTE:
                code = code * 31 + text[at] & 0xFFFFFFFF
            keys, distinct = keys + 1, distinct + (not seen[code % len(seen)])
            seen[code % len(seen)] = True
    return keys, distinct


@kernel
def unwrap(text: Array, state: Ints) -> None:
    """Rewrite a JSON array in place so that each item is on a line of its own.

    The text may come in pieces. `state` carries the depth, and whether the text ends inside a
    string or an escape, from one call to the next.
    """
    depth, inside, escaped = state[0], state[1] != 0, state[2] != 0
    for i in range(len(text)):
        byte = text[i]
        if inside:
            inside, escaped = _in_string(byte, escaped)
            continue
        inside = byte == _QUOTE
        if byte | 32 == _OPEN:
            depth += 1
        if byte == _LF:
            text[i] = _SPACE
        elif depth == 1 and byte in (_COMMA, _OPEN - 32, _CLOSE - 32):
            text[i] = _LF
        if byte | 32 == _CLOSE:
            depth -= 1
    state[0], state[1], state[2] = depth, inside, escaped


@kernel
def join_lines(text: Array, state: Ints) -> None:
    """Rewrite indented JSON in place so that each value is on one line. `state` is as above."""
    depth, inside, escaped = state[0], state[1] != 0, state[2] != 0
    for i in range(len(text)):
        byte = text[i]
        if inside:
            inside, escaped = _in_string(byte, escaped)
        else:
            inside = byte == _QUOTE
            depth += (byte | 32 == _OPEN) - (byte | 32 == _CLOSE)
            if byte == _LF and depth > 0:
                text[i] = _SPACE
    state[0], state[1], state[2] = depth, inside, escaped


@kernel
def value_end(text: Array, start: int) -> int:
    """Return the place of the comma or brace after the JSON value at `start`, or the text's end."""
    depth, inside, escaped = 0, False, False
    for i in range(start, len(text)):
        byte = text[i]
        if inside:
            inside, escaped = _in_string(byte, escaped)
        elif depth == 0 and (byte == _COMMA or byte | 32 == _CLOSE):
            return i
        else:
            inside = byte == _QUOTE
            depth += (byte | 32 == _OPEN) - (byte | 32 == _CLOSE)
    return len(text)
