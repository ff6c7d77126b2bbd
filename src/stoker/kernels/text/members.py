"""Parses one member of many JSON records at a time, if it is text, a number or a list of those.

Each record ends with a brace. That stops every scan but the one of a string, which checks its end.
A position of `REFUSED` means that the text is no valid JSON, or is left to another parser.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel, load_word, move, start_of, subroutine

REFUSED = -1
STRINGS, INTEGERS, FLOATS = 1, 2, 4  # bits that say what a member's values are

_SPACE, _QUOTE, _PLUS, _COMMA, _MINUS, _POINT, _ZERO, _BACKSLASH, _CLOSE, _A, _E, _U = (
    b' "+,-.0\\]aeu'
)
_ESCAPES, _ESCAPED = tuple(b'"\\/bfnrt'), tuple(b'"\\/\b\f\n\r\t')
_ONES = 0x0101010101010101


@inline
def _byte(text: Array, at: int) -> int:
    return int(text[np.uint64(at)])


@inline
def _after_spaces(text: Array, at: int) -> int:
    while _byte(text, at) == _SPACE:
        at += 1
    return at


@inline
def _after_digits(text: Array, start: int) -> int:
    """Return the end of one digit or more."""
    at = start
    while _ZERO <= _byte(text, at) <= _ZERO + 9:
        at += 1
    return at if at > start else REFUSED


@inline
def _after_number(text: Array, at: int) -> tuple[int, int]:
    """Return the end of the number at `at`, and its kind."""
    at += _byte(text, at) == _MINUS
    at = whole = at + 1 if _byte(text, at) == _ZERO else _after_digits(text, at)
    if at != REFUSED and _byte(text, at) == _POINT:
        at = _after_digits(text, at + 1)
    if at != REFUSED and _byte(text, at) | 32 == _E:
        at = _after_digits(text, at + 1 + (_byte(text, at + 1) in (_PLUS, _MINUS)))
    return at, INTEGERS if at == whole else FLOATS


@subroutine
def _code_unit(text: Array, at: int) -> int:
    """Return the value of the `\\uXXXX` at `at`, or -1."""
    if _byte(text, at) != _BACKSLASH or _byte(text, at + 1) != _U:
        return -1
    code = 0
    for i in range(at + 2, at + 6):
        digit, letter = _byte(text, i) - _ZERO, (_byte(text, i) | 32) - _A
        if not (0 <= digit <= 9 or 0 <= letter <= 5):
            return -1
        code = 16 * code + (digit if digit <= 9 else letter + 10)
    return code


@subroutine
def _unescape(text: Array, at: int, out: Array, used: int) -> tuple[int, int]:
    """Append the escape at `at` as UTF-8. Return its end, and that of the output."""
    code = _code_unit(text, at)
    if code < 0:
        for i in range(len(_ESCAPES)):
            if _byte(text, at + 1) == _ESCAPES[i]:
                out[used] = _ESCAPED[i]
                return at + 2, used + 1
        return REFUSED, used
    if 0xD800 <= code < 0xE000:
        at += 6
        low = _code_unit(text, at) - 0xDC00
        if code >= 0xDC00 or not 0 <= low < 0x400:  # half of a pair has no UTF-8
            return REFUSED, used
        code = 0x10000 + (code - 0xD800 << 10) + low
    more = int(code >= 0x80) + int(code >= 0x800) + int(code >= 0x10000)
    out[used] = code >> 6 * more | (0xFF80 >> more if more else 0)
    for i in range(1, more + 1):
        out[used + i] = 0x80 | code >> 6 * (more - i) & 0x3F
    return at + 6, used + more + 1


@inline
def _plain_bytes(word: int) -> int:
    """Count the bytes of a word before its first quote, backslash or control character."""
    borrows = (word ^ _QUOTE * _ONES) - _ONES | (word ^ _BACKSLASH * _ONES) - _ONES
    flags = ((borrows | word - _SPACE * _ONES) & ~word) >> 7 & _ONES
    # Only the lowest flag is exact. The product moves its byte's number to the top.
    return (flags & -flags) * 0x0001020304050607 >> 56 if flags else 8


@inline
def _copy_string(text: Array, at: int, end: int, out: Array, used: int) -> tuple[int, int]:
    """Append the string whose contents start at `at`. Return its end, and that of the output."""
    while 0 <= at < end:
        if at + 8 <= len(text):
            move(start_of(out) + used, start_of(text) + at, 8)
            plain = _plain_bytes(load_word(start_of(text) + at))
            at, used = at + plain, used + plain
            if plain == 8 or at >= end:
                continue
        byte = _byte(text, at)
        if byte == _QUOTE:
            return at + 1, used
        if byte == _BACKSLASH:
            at, used = _unescape(text, at, out, used)
        else:
            out[used] = byte
            at, used = at + 1 if byte >= _SPACE else REFUSED, used + 1
    return REFUSED, used


@kernel
def parse(
    text: Array,
    prefix: Array,
    is_list: bool,
    cursors: Ints,
    braces: Ints,
    out: Array,
    items: Ints,
    rows: Ints,
) -> int:
    """Parse the member at each record's cursor, and move that on. Return the kinds, or `REFUSED`.

    Each member must start with `prefix`, which goes up to its value or into its list. `braces` end
    the records. Strings and the text of numbers go to `out`, which needs 16 bytes to spare. `items`
    gets their offsets in it, and `rows` the offsets of the records in `items`.
    """
    kinds = used = count = 0
    items[0] = rows[0] = 0
    for row in range(len(cursors)):
        at, end = cursors[row], braces[row]
        if at + len(prefix) > end:
            return REFUSED
        for i in range(len(prefix)):
            if _byte(text, at + i) != prefix[i]:
                return REFUSED
        at = _after_spaces(text, at + len(prefix))
        more = not is_list or _byte(text, at) != _CLOSE
        while more:
            if _byte(text, at) == _QUOTE:
                at, used = _copy_string(text, at + 1, end, out, used)
                kinds |= STRINGS
            else:
                start = at
                at, kind = _after_number(text, at)
                for i in range(start, at):
                    out[np.uint64(used)] = _byte(text, i)
                    used += 1
                kinds |= kind
            if at == REFUSED:
                return REFUSED
            count += 1
            items[np.uint64(count)] = used
            at = _after_spaces(text, at)
            more = is_list and _byte(text, at) == _COMMA
            if more:
                at = _after_spaces(text, at + 1)
        if is_list and _byte(text, at) != _CLOSE:
            return REFUSED
        cursors[row], rows[row + 1] = _after_spaces(text, at + is_list), count
    return kinds
