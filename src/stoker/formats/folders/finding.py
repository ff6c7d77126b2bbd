"""Turns a path, a glob, a folder or a list of them into files of one format."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any

from stoker.codecs import compression
from stoker.errors import DataError
from stoker.formats import registry
from stoker.formats.folders import archives, lakes, saved_datasets
from stoker.formats.folders.class_codes import split_folders
from stoker.formats.folders.data_files import data_files
from stoker.formats.folders.splits import refuse_mixed_splits
from stoker.formats.registry import Format
from stoker.storage.files import File, is_file
from stoker.storage.listing import Listing, absolute, common_folder, joined, list_files, prepare
from stoker.storage.paths import Paths, is_archive_name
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
    is_alone = [each.kind for each in listings] == ["file"]
    chosen = [each for listed in listings for each in _chosen_files(listed, form, is_alone)]
    paths = _concatenate(chosen)
    form = form or _format_of(chosen[0])
    has_labels = "classes" in form.keywords
    listings = [_at_its_classes(each, len(chosen) > 1) if has_labels else each for each in chosen]
    is_one_folder = _is_one_path(source) and len(listings) == 1 and listings[0].kind == "folder"
    if not form.decompresses and paths[0].endswith(registry.COMPRESSED) and form.name != "raw":
        if codec := compression.codec_of(File(paths[0])):
            message = f"the file is compressed with {codec}, but {form.name} is read in place."
            raise DataError(f"{message} Decompress it first.", paths[0])
    return FoundFiles(paths, form, listings[0].root if is_one_folder else None, listings)


def find_all(source: Any, catalog: Catalog) -> Paths:
    """Find a source's files, whatever their format."""
    return _concatenate(_list_all(source, catalog))


def folder_at(folder: Any, catalog: Catalog) -> str:
    """Return the full path of a folder that an option names."""
    path = os.fsdecode(folder)
    return absolute(catalog.claim(path)).rstrip("/") if is_url(path) else absolute(path)


def _chosen_files(listed: Listing, form: Format | None, is_alone: bool = False) -> list[Listing]:
    """Leave only the data in a listing. Archives that count as folders get a listing each."""
    if listed.kind == "folder":
        listed = replace(listed, files=data_files(listed.files, form, listed.root))
        # Beside other files, an archive is what those were extracted from.
        if (form and form.name == "bytes") or not all(map(is_archive_name, listed.files)):
            return [listed]
    named = filter(is_archive_name, listed.files)
    if not (folders := {each for each in named if archives.is_folder(each, form, is_alone)}):
        return [listed]
    if listed.kind != "file":
        refuse_mixed_splits(listed.files, listed.root, _ONE_SPLIT)
    inner = (
        _live(list_files(f"{x}/")) if x in folders else Listing("file", [x]) for x in listed.files
    )
    return [
        found
        for each in inner
        for found in (_chosen_files(each, form) if each.kind == "folder" else [each])
    ]


def _format_of(first: Listing) -> Format:
    path = first.files[0]
    if is_archive_name(path) and first.root == path:  # an archive with a Zarr store at its top
        return registry.named("zarr")
    return registry.of_path(path)


def _at_its_classes(listed: Listing, has_others: bool) -> Listing:
    """Move an archive's root down past the folders that wrap its content, which are no classes."""
    if listed.kind != "folder" or not is_archive_name(listed.root) or not is_file(listed.root):
        return listed
    root = common_folder(folders := set(map(os.path.dirname, listed.files)))
    is_one_inner_folder, above = folders == {root} and root != listed.root, os.path.dirname(root)
    is_a_class = is_one_inner_folder and (has_others or bool(split_folders(above)))
    return replace(listed, root=above if is_a_class else root)


def _is_one_path(source: Any) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _list_all(source: Any, catalog: Catalog) -> list[Listing]:
    paths = [source] if _is_one_path(source) or not isinstance(source, Iterable) else list(source)
    for other in filterfalse(_is_one_path, paths):
        raise TypeError(
            "the source must be a path, a glob, a folder, a list of paths, an h5py file or group, "
            f"a frame, a dict of arrays or a Dataset, not {type(other).__name__}"
            + ("" if other is source else " in a list. Open each, and use stoker.concat.")
        )
    listings = list(map(list_files, prepare(paths, catalog)))
    for each in filter(attrgetter("parts"), listings):
        refuse_mixed_splits(each.files, each.root, _ONE_SPLIT)
    return [_live(part) for each in listings for part in each.parts or [each]]


def _live(listed: Listing) -> Listing:
    return listed if listed.kind == "file" else saved_datasets.data_files(lakes.live_files(listed))


def _concatenate(listings: list[Listing]) -> Paths:
    """Concatenate the lists of files. Raises if a folder or glob gave none, or several splits."""
    if not listings:
        raise DataError("the list of files is empty. Name at least one.")
    for each in listings:
        paths = each.files
        if not paths and each.pattern is None:
            raise DataError("the folder holds no data files. Check the path.", each.root)
        if not paths:
            pattern = joined(each.root, str(each.pattern).lstrip("/" + os.sep))
            where = "its spelling" if is_url(pattern) else "it and the working folder"
            remedy = f"Check {where}. If it matches folders, add '/**' for the files in them."
            raise DataError(f"no file matches this pattern. {remedy}", pattern)
        if each.kind != "file":
            refuse_mixed_splits(paths, each.root, _ONE_SPLIT)
    return Paths(chain.from_iterable(each.files for each in listings))
