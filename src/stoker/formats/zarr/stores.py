"""Finds the groups, arrays and attributes that were asked for in a Zarr store."""

import math
import os
import posixpath
from collections.abc import Iterator

import numpy as np

from stoker.errors import DataError, no_such_field
from stoker.formats.options import Options, matching_groups, open_arrays, prefixes
from stoker.formats.zarr import fallback
from stoker.formats.zarr.chunks import ZarrDecoder
from stoker.formats.zarr.metadata import NeedsZarrPython, Node, encoding_of
from stoker.runtime.notices import notice
from stoker.sources.arrays import Part
from stoker.sources.layouts import InChunks, InMemory, Layout, in_object
from stoker.sources.source import Source
from stoker.storage.files import Folder
from stoker.storage.paths import Paths

_LARGEST_CHUNK = 1 << 32


def open_source(paths: Paths, options: Options) -> Source:
    return open_arrays(parse, paths, options)


def parse(path: str, options: Options) -> list[Part]:
    """Describe the wanted arrays of one store, with a part for each matching group."""
    if (root := Node.at(path)) is None:
        raise DataError("this is no Zarr store. Open the folder with zarr.json or .zgroup.", path)
    if root.is_array:
        return [Part(path, {name: _layout(root, name) for name in options.pick(["data"], path)})]

    def subgroups(name: str) -> list[str]:
        children = _node(root, name).children()
        return [posixpath.join(name, key) for key, node in children.items() if not node.is_array]

    names = matching_groups(options, subgroups, path)
    return [_part(root, name, options) for name in names] if names else [_part(root, None, options)]


def _node(root: Node, name: str) -> Node:
    node = Node.at(os.path.join(root.folder, name)) if name else root
    assert node is not None
    return node


def _part(root: Node, label: str | None, options: Options) -> Part:
    group, layouts, constants = _node(root, label or ""), {}, set()
    for name in options.fields or options.pick(list(_arrays(group)), root.folder):
        for prefix in filter(None, prefixes(name)):
            if (node := Node.at(os.path.join(group.folder, prefix))) and node.is_array:
                layouts[prefix] = _layout(node, prefix)
                constants |= set() if layouts[prefix].shape else {prefix}
                break
        else:
            layouts[name] = _attribute(root, label or "", name)
            constants.add(name)
    return Part(root.folder, layouts, None if label is None else label or "/", frozenset(constants))


def _arrays(group: Node) -> Iterator[str]:
    for key, node in group.children().items():
        yield from [key] if node.is_array else (f"{key}/{name}" for name in _arrays(node))


def _attribute(root: Node, group: str, name: str) -> Layout:
    """Read an attribute: "@a" from the group or one above it, and "x@a" from `x`."""
    owner, at, key = name.rpartition("@")
    holders = [posixpath.join(group, owner)] if owner else [*prefixes(group), ""]
    for holder in holders if at else ():
        if (node := Node.at(os.path.join(root.folder, holder))) and key in node.attributes:
            return in_object(node.attributes[key])
    node = _node(root, group)
    raise no_such_field(name, [*_arrays(node), *(f"@{k}" for k in node.attributes)], node.folder)


def _layout(node: Node, name: str) -> Layout:
    if node.attributes.keys() & {"scale_factor", "add_offset"}:
        notice(f"{node.folder} has a scale_factor or add_offset, which is not applied. Use .map.")
    try:
        encoding = encoding_of(node)
        if not encoding.shape:
            raise NeedsZarrPython("it is a scalar")
    except NeedsZarrPython as reason:
        return fallback.layout_of(node, name, str(reason))
    dtype, shape, chunk = encoding.dtype, encoding.shape, encoding.chunk
    if not all(shape):
        return InMemory(np.zeros(shape, dtype))
    if math.prod(chunk) * dtype.itemsize > _LARGEST_CHUNK:
        message = f"chunks of {chunk} are beyond the limit of 4 GiB. Write smaller ones."
        raise DataError(message, node.folder, name)
    how = " + ".join(codec.name for codec in encoding.filters) or "uncompressed"
    how += ", in shards" if encoding.sharding else ""
    folder = Folder(node.folder)
    return InChunks(dtype, shape, chunk, ZarrDecoder(folder, name, encoding), how, folder)
