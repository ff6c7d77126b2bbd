"""Turns a path, a glob, a folder or a list of them into files of one format."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, filterfalse
from typing import Any

from stoker.codecs import compression
from stoker.errors import DataError
from stoker.formats import registry
from stoker.formats.folders import lakes, saved_datasets
from stoker.formats.folders.data_files import data_files
from stoker.formats.folders.splits import refuse_mixed_splits
from stoker.formats.registry import Format
from stoker.storage.files import File
from stoker.storage.listing import Listing, list_files, prepare
from stoker.storage.paths import Paths
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.urls import is_url

_ONE_SPLIT = (
    "Open one of them, by its folder or with a glob such as '*train*'. A list of files or folders "
    "is taken as it is."
)


@dataclass(frozen=True)
class FoundFiles:
    """The files of a source, and their format."""

    paths: Paths
    form: Format
    folder: str | None  # if the source was one
    listings: list[Listing]

    @property
    def roots(self) -> tuple[str, ...]:
        """The source's folders and those of its globs, if it names no file."""
        names_files = any(each.kind == "file" for each in self.listings)
        return () if names_files else tuple(each.root for each in self.listings)


def find(source: Any, form: Format | None, catalog: Catalog) -> FoundFiles:
    """Find a source's files and their format. From a folder, only one format's files are taken."""
    listings = _list_all(source, catalog)
    files = (
        data_files(each.files, form, each.root) if each.kind == "folder" else each.files
        for each in listings
    )
    paths = _concatenate(listings, files)
    is_one_folder = _is_one_path(source) and len(listings) == 1 and listings[0].kind == "folder"
    form = form or registry.of_path(paths[0])
    if not form.decompresses and paths[0].endswith(registry.COMPRESSED) and form.name != "raw":
        if codec := compression.codec_of(File(paths[0])):
            message = f"the file is compressed with {codec}, but {form.name} is read in place."
            raise DataError(f"{message} Decompress it first.", paths[0])
    return FoundFiles(paths, form, listings[0].root if is_one_folder else None, listings)


def find_all(source: Any, catalog: Catalog) -> Paths:
    """Find a source's files, whatever their format."""
    listings = _list_all(source, catalog)
    return _concatenate(listings, (each.files for each in listings))


def _is_one_path(source: Any) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _list_all(source: Any, catalog: Catalog) -> list[Listing]:
    paths = [source] if _is_one_path(source) or not isinstance(source, Iterable) else list(source)
    for other in filterfalse(_is_one_path, paths):
        raise TypeError(
            "the source must be a path, a glob, a folder, a list of paths, an h5py file or group, "
            f"a frame or a dict of arrays, not {type(other).__name__}"
            + ("" if other is source else " in a list. Open each, and use stoker.concat.")
        )
    patterns = prepare(paths, catalog)
    return [
        each if each.kind == "file" else saved_datasets.data_files(lakes.live_files(each))
        for each in map(list_files, patterns)
    ]


def _concatenate(listings: list[Listing], files: Iterable[list[str]]) -> Paths:
    """Concatenate the lists of files. Raises if a folder or glob gave none, or several splits."""
    if not listings:
        raise DataError("the list of files is empty. Name at least one.")
    found = list(files)
    for each, paths in zip(listings, found, strict=True):
        if not paths and each.pattern is None:
            raise DataError("the folder holds no data files. Check the path.", each.root)
        if not paths:
            pattern = os.path.join(each.root, str(each.pattern).lstrip(os.sep))
            where = "its spelling" if is_url(pattern) else "it and the working folder"
            remedy = f"Check {where}. If it matches folders, add '/**' for the files in them."
            raise DataError(f"no file matches this pattern. {remedy}", pattern)
        if each.kind != "file":
            refuse_mixed_splits(paths, each.root, _ONE_SPLIT)
    return Paths(chain.from_iterable(found))
