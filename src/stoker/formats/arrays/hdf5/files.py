"""Finds the groups, datasets and attributes that were asked for in a file."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import h5py

from stoker.errors import DataError, no_such_field
from stoker.formats.arrays.conventions import anndata, fields
from stoker.formats.arrays.groups import matching_groups
from stoker.formats.arrays.hdf5.access import opened
from stoker.formats.arrays.hdf5.datasets import layout_of
from stoker.formats.arrays.hdf5.node import Hdf5Node
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.options import Options
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.layouts import InFile, Layout, in_object, read_whole
from stoker.sources.source import Source
from stoker.sources.template import FileStructure
from stoker.storage.files import File

_MOST_LINKS = 1000  # paths to one group, beyond one for each other group
_MATLAB = re.compile("#.*#")  # it keeps what its cells refer to in groups such as "#refs#"


def open_handle(handle: Any, options: Options) -> Source:
    """Open a source on the user's h5py file or group. A read-only one may then be closed."""
    if not handle:
        raise DataError("this h5py object is closed. Pass its path, or open it again.")
    segments = _segments(handle, handle.file.filename, None, options)
    return Arrays(segments, options.axis, options.ragged)


def parse(path: str, options: Options) -> list[SegmentArrays]:
    """Describe the wanted datasets of one file, with a segment for each matching group."""
    file = File(path)
    file.head(1)  # now, since h5py lets only one thread at a time wait for a bucket
    with opened(file) as handle:
        return _segments(handle, path, file, options)


open_source = partial(open_arrays, parse)


def _segments(root: Any, path: str, file: File | None, options: Options) -> list[SegmentArrays]:
    def layout(dataset: Any) -> Layout:
        return layout_of(dataset, _file_holding(dataset, root, file))

    groups = matching_groups(Hdf5Node(root, path, layout), options)
    return [_segment(group, file, label, options) for label, group in groups.items()]


def _segment(
    group: Hdf5Node, file: File | None, label: str | None, options: Options
) -> SegmentArrays:
    names = options.fields or _default_fields(group, options)
    attribute = partial(_attribute, group.item, path=group.path, label=label)
    segment = fields.segment_of(group, label, names, options, attribute)
    if not options.fields:  # a scalar holds for all rows only if it is named
        segment = replace(segment, constants=frozenset())
    if file and options.rows == "file":
        return replace(segment, structure=_structure(file, segment))
    return segment


def _structure(file: File, segment: SegmentArrays) -> FileStructure | None:
    """Coordinates decide how other arrays are read, so a file that is alike must have the same."""
    arrays = {name: each for name, each in segment.layouts.items() if isinstance(each, InFile)}
    if len(arrays) < len(segment.layouts):
        return None
    axes = (each for meaning in segment.meanings.values() for each in meaning.dimensions)
    named = {each.name for each in axes if each.coordinates is not None}
    fixed = [name for name in arrays if posixpath.basename(name) in named]
    constants = {name: read_whole(arrays.pop(name)) for name in fixed}
    return replace(FileStructure.of_plain_file(file, arrays), constants=constants)


def _default_fields(group: Hdf5Node, options: Options) -> list[str]:
    """Return all datasets, unless those are the inner parts of what a library has written."""
    if anndata.is_anndata(group):
        return anndata.default_fields(group)
    nodes = {name: group.get(name) for name in _datasets(group.item, set())}
    names = [name for name, node in nodes.items() if node and not node.is_bare_dimension]
    tops = {name.partition("/")[0] for name in names if "/" in name}
    writers = [group.item, *(group.item[top] for top in tops)]
    if options.axis is not None and any("pandas_type" in each.attrs for each in writers):
        raise DataError(
            "this is a store of pandas, which keeps columns in blocks and text in pickles. If you "
            "trust it, use stoker.open(pandas.read_hdf(path)), or save it with .to_parquet. For "
            "the blocks as they are stored, name them in fields=.",
            group.path,
        )
    return options.pick(names, group.path)


def _file_holding(dataset: Any, group: Any, file: File | None) -> File | None:
    """Return `file`, or None if the dataset or its group is behind an external link."""
    together = dataset.id.fileno == group.file.id.fileno == group.id.fileno
    if file is not None and not file.has_path:
        # Given a file object, HDF5 would look for the other file's data in this one.
        if not together or dataset.is_virtual or dataset.external:
            message = (
                "its data lies in other files, which HDF5 cannot reach in a bucket or archive."
            )
            raise DataError(
                f"{message} Open those files, or put all on a disk.", file.path, dataset.name
            )
        return file
    return file if file and together and dataset.file.filename == file.path else None


def _datasets(group: Any, above: set[Any], visits: Counter[Any] | None = None) -> Iterator[str]:
    """The paths of all datasets under a group. Links back to the groups `above` are left out."""
    visits = Counter() if visits is None else visits
    visits[group.id] += 1
    # Each level of groups that are linked twice doubles the paths.
    if visits[group.id] > _MOST_LINKS + len(visits):
        message = f"links lead to {group.name!r} in more ways than the limit of {_MOST_LINKS:,}."
        raise DataError(f"{message} Name the datasets in fields=.", group.file.filename)
    for key in group:
        child = group.get(key)
        if isinstance(child, h5py.Dataset):
            yield key
        elif child is None:
            link = group.get(key, getlink=True)
            message = f"this link leads nowhere ({link}). Restore its target, or use fields=."
            raise DataError(message, group.file.filename, key)
        elif isinstance(child, h5py.Group) and not _MATLAB.fullmatch(key) and child.id not in above:
            yield from (f"{key}/{name}" for name in _datasets(child, above | {group.id}, visits))


def _attribute(group: Any, name: str, path: str, label: str | None) -> Layout:
    """Read an attribute: "@a" from the group or its ancestors, "x@a" or "x/@a" from `x`."""
    owner, at, key = name.rpartition("@")
    holder = group.get(owner.rstrip("/") or ".") if at else None
    while holder is not None and key not in holder.attrs and not owner and holder.name != "/":
        holder = holder.parent
    if holder is not None and key in holder.attrs:
        return in_object(holder.attrs[key])
    known = [*_datasets(group, set()), *(f"@{key}" for key in group.attrs)]
    error = no_such_field(name, known, path)
    raise error if label is None else DataError(f"in group {label!r}, {error.args[0]}", path, name)
