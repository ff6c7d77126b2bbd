"""Turns a path, a glob, a folder or a list of them into files of one format."""

import functools
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from stoker.codecs import compression
from stoker.errors import DataError, listing
from stoker.formats import lakes, registry, saved_datasets
from stoker.formats.registry import Format
from stoker.runtime.notices import log
from stoker.storage.files import File
from stoker.storage.listing import Listing, list_files, prepare
from stoker.storage.paths import Paths
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.urls import is_url

# Formats whose files may have a table of labels beside them.
_SAMPLE_FORMATS = ("image", "pt", "npy", "npz", "tar")


@dataclass(frozen=True)
class FoundFiles:
    """The files of a source, and their format."""

    paths: Paths
    form: Format
    folder: str | None  # if the source was one


def find(source: Any, form: Format | None, catalog: Catalog) -> FoundFiles:
    """Find a source's files and their format. From a folder, only one format's files are taken."""
    listings = _list_all(source, catalog)
    files = (
        _of_one_format(each.files, form, each.root) if each.kind == "folder" else each.files
        for each in listings
    )
    paths = _concatenate(listings, files)
    is_one_folder = _is_one_path(source) and len(listings) == 1 and listings[0].kind == "folder"
    form = form or registry.of_path(paths[0])
    if not form.decompresses and paths[0].endswith(registry.COMPRESSED) and form.name != "raw":
        if codec := compression.codec_of(File(paths[0])):
            message = f"the file is compressed with {codec}, but {form.name} is read in place."
            raise DataError(f"{message} Decompress it first.", paths[0])
    return FoundFiles(paths, form, listings[0].root if is_one_folder else None)


def find_all(source: Any, catalog: Catalog) -> Paths:
    """Find a source's files, whatever their format."""
    listings = _list_all(source, catalog)
    return _concatenate(listings, (each.files for each in listings))


def _is_one_path(source: Any) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _list_all(source: Any, catalog: Catalog) -> list[Listing]:
    if not _is_one_path(source) and not isinstance(source, Iterable):
        raise TypeError(
            "the source must be a path, a glob, a folder, a list of paths, an h5py file or group, "
            f"a frame or a dict of arrays, not {type(source).__name__}"
        )
    patterns = prepare([source] if _is_one_path(source) else source, catalog)
    return [
        each if each.kind == "file" else saved_datasets.data_files(lakes.live_files(each))
        for each in map(list_files, patterns)
    ]


def _concatenate(listings: list[Listing], files: Iterable[list[str]]) -> Paths:
    """Concatenate the lists of files. Raises if a folder or glob gave none."""
    if not listings:
        raise DataError("the list of files is empty. Name at least one.")
    found = list(files)
    for each, own in zip(listings, found, strict=True):
        if not own and each.pattern is None:
            raise DataError("the folder holds no data files. Check the path.", each.root)
        if not own:
            pattern = os.path.join(each.root, str(each.pattern).lstrip(os.sep))
            where = "its spelling" if is_url(pattern) else "it and the working folder"
            raise DataError(f"no file matches this pattern. Check {where}.", pattern)
    return Paths(chain.from_iterable(found))


def _of_one_format(files: list[str], form: Format | None, folder: str) -> list[str]:
    """Choose among a folder's files. If no extension tells, those of unknown ones are taken."""
    names = _format_names(files)
    counts = Counter(name for name in names if name and not registry.FORMATS[name].minor)
    if form is not None:
        wanted = form.name
    elif counts:
        wanted = _main_format(counts, folder)
    else:
        wanted = _minor_format(files, names, folder)
    if wanted not in names:
        others = [path for path, name in zip(files, names, strict=True) if name not in counts]
        if others or wanted != "raw":
            return others
        wanted = "npy"  # what `np.memmap` and `tofile` write is often named so
    files = [path for path, name in zip(files, names, strict=True) if name == wanted]
    if wanted in ("jsonl", "csv", "tar", "text"):
        _refuse_duplicates(files, folder)
    return files


def _minor_format(files: list[str], names: list[str | None], folder: str) -> str:
    """Choose among minor formats. Text gives way, and what its first file holds decides."""
    counts = Counter(name for name in names if name and name != "text")
    if counts:
        return _main_format(counts, folder)
    return registry.of_path(files[names.index("text")]).name if "text" in names else ""


def _format_names(files: list[str]) -> list[str | None]:
    """Name each file's format by its extension, with one lookup for each known extension."""

    def name_of(path: str) -> str | None:
        form = registry.by_extension(path)
        return form.name if form else None

    of_ending = functools.cache(name_of)
    return [of_ending(path[path.rfind(".") :]) or name_of(path) for path in files]


def _main_format(counts: Counter[str], folder: str) -> str:
    """Choose a folder's format. The only mixture allowed is samples with tables of labels."""
    name = counts.most_common(1)[0][0]
    if len(counts) > 1:
        summary = listing(f"{count} {name}" for name, count in counts.most_common())
        if name not in _SAMPLE_FORMATS or counts.keys() - {name, "csv", "jsonl"}:
            message = f"the folder holds files of several formats ({summary})."
            raise DataError(f"{message} Choose with a glob, or with format=.", folder)
        log.warning("%s holds %s files. Only the %s files are read.", folder, summary, name)
    return name


def _refuse_duplicates(files: list[str], folder: str) -> None:
    """Raise if a file is there in several compressions, whose rows would be read twice."""
    plain = (os.path.splitext(p)[0] if p.endswith(registry.COMPRESSED) else p for p in files)
    twin, count = Counter(plain).most_common(1)[0]
    if count > 1:
        message = f"the folder holds {os.path.basename(twin)} {count} times, compressed or not."
        raise DataError(f"{message} Choose one kind with a glob.", folder)
