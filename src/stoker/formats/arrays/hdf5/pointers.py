"""Finds what a piece of HDF5's metadata points to, so that it can be prefetched.

HDF5 walks its trees a node at a time, which from a bucket costs a round trip for each. These
addresses only steer prefetching, so a wrong guess costs a request and never a value.
"""

from collections.abc import Iterable

_NODE_HEADER, _SYMBOL_HEADER, _SYMBOL = 24, 8, 40  # bytes, with the usual addresses of 8
_CHILDREN = {0: 32, 1: 64}  # the room in a B-tree node of a group and of chunks, by default


def addresses_in(data: memoryview) -> Iterable[int]:
    signature, count = bytes(data[:4]), int.from_bytes(data[6:8], "little")
    if signature == b"SNOD":  # a group's members, each with its header's address after its name's
        offsets = range(_SYMBOL_HEADER + 8, len(data), _SYMBOL)
    # The children of a chunk tree's lowest level are the chunks themselves.
    elif signature == b"TREE" and count and data[4] in _CHILDREN and (data[5] or not data[4]):
        room = _CHILDREN[data[4]]
        key = (len(data) - _NODE_HEADER - 8 * room) // (room + 1)
        offsets = range(_NODE_HEADER + key, len(data), key + 8) if key > 0 else range(0)
    else:
        return ()
    return [int.from_bytes(data[at : at + 8], "little") for at in offsets[:count]]
