"""Finds the groups, arrays and attributes that were asked for in a Zarr store."""

import os
import posixpath
from collections.abc import Iterator

from stoker.errors import DataError, no_such_field
from stoker.formats.conventions import anndata, fields
from stoker.formats.options import Options, matching_groups, open_arrays, prefixes
from stoker.formats.zarr.metadata import Node
from stoker.formats.zarr.node import ZarrNode
from stoker.sources.arrays import Part
from stoker.sources.layouts import Layout, in_object
from stoker.sources.source import Source
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> Source:
    return open_arrays(parse, paths, options)


def parse(path: str, options: Options) -> list[Part]:
    """Describe the wanted arrays of one store, with a part for each matching group."""
    if (root := Node.at(path)) is None:
        raise DataError("this is no Zarr store. Open the folder with zarr.json or .zgroup.", path)
    if root.is_array:
        [name] = options.pick(["data"], path)
        found = fields.describe(ZarrNode(root, path), name, options)
        return [Part(path, {name: found.layout}, meanings={name: found.meaning})]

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
    group = ZarrNode(_node(root, label or ""), root.folder, label or "")
    layouts, meanings, constants = {}, {}, set()
    for name in options.fields or _default_fields(group, options):
        if found := fields.find(group, name, options):
            layouts[found.name], meanings[found.name] = found.layout, found.meaning
            constants |= set() if found.layout.shape else {found.name}
        else:
            layouts[name] = _attribute(root, label or "", name)
            constants.add(name)
    label = None if label is None else label or "/"
    return Part(root.folder, layouts, label, frozenset(constants), meanings=meanings)


def _default_fields(group: ZarrNode, options: Options) -> list[str]:
    if anndata.is_anndata(group):
        return anndata.default_fields(group)
    return options.pick(list(_arrays(group.stored)), group.path)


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
