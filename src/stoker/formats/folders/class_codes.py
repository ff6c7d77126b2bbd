"""Numbers the classes that folders name, so that one class has one code in every split."""

import os
from collections import defaultdict
from collections.abc import Sequence

from stoker.errors import DataError
from stoker.formats.folders.splits import split_of
from stoker.formats.options import Options
from stoker.formats.registry import FORMATS, by_extension
from stoker.storage.files import locate_member
from stoker.storage.listing import can_be_listed, is_data, joined, list_folder, parent_of
from stoker.storage.paths import is_archive_name
from stoker.storage.remote.store import RefusedAccess
from stoker.storage.remote.urls import is_url


def class_names(class_folders: set[str], options: Options) -> list[str]:
    """Return the names of the classes, in the order of their codes.

    The training split is numbered as by `ImageFolder`, and the other splits follow it. Classes that
    only they have come last, so that the codes of a trained model hold.
    """
    found = defaultdict[str, set[str]](set)
    for folder in class_folders:
        found[os.path.dirname(folder)].add(os.path.basename(folder))
    if (opened := options.folder) and opened in found:  # a folder without files keeps its code
        found[opened] |= _subfolders(opened)
        if (name := split_of(os.path.basename(opened))) and name.split == "train":
            return sorted(found[opened])
    training, others = set[str](), list[str]()
    for parent, names in found.items():
        splits = split_folders(parent)
        trained = [folder for folder, split in splits.items() if split == "train"]
        if splits:
            training.update(*map(_subfolders, trained))
        elif class_folders.isdisjoint(options.roots):  # files were chosen, and may miss a class
            missed = _subfolders(parent) - names
            training |= names | {n for n in missed if _has_files(joined(parent, n), options.format)}
        else:
            training |= names
        others += splits.keys() - trained
    if not (rest := set().union(*found.values()) - training):
        return sorted(training)
    return sorted(training) + sorted(rest.union(*map(_subfolders, others)) - training)


def split_folders(folder: str) -> dict[str, str]:
    """Return a folder and its counterparts by their splits, or nothing if it has none.

    The split may be named one level up, as in "val/images".
    """
    above, last = parent_of(folder), os.path.basename(folder)
    if (located := locate_member(f"{folder}/")) and _unwrapped(located[0].file.path) == folder:
        archives = _splits_beside(located[0].file.path)  # as "val.zip" has "train.zip"
        return {_unwrapped(each): split for each, split in archives.items()}
    if found := _splits_beside(folder):
        return found
    if above is None:
        return {}
    is_doubled = last == os.path.basename(above)  # as archives unpack: "seg_test/seg_test"
    inner = {
        joined(each, os.path.basename(each) if is_doubled else last): split
        for each, split in _splits_beside(above).items()
    }
    found = {each: split for each, split in inner.items() if _subfolders(each)}
    return found if len(found) > 1 else {}


def _unwrapped(archive: str) -> str:
    """Return the folder that has an archive's classes, inside any that only wraps it."""
    folder = archive
    while len(names := _subfolders(folder)) == 1:
        if not _subfolders(inner := joined(folder, *names)):
            break
        folder = inner
    return folder


def _splits_beside(folder: str) -> dict[str, str]:
    parent, name = parent_of(folder), os.path.basename(folder)
    if parent is None or (this := split_of(_bare(name))) is None:
        return {}
    beside = _subfolders(parent)
    if is_archive_name(name):  # else those are shards, or have been extracted
        beside.update(filter(is_archive_name, _entries(parent)))
    found = {
        each: other.split
        for each in beside
        if (other := split_of(_bare(each))) and other.rest == this.rest
    }
    # "val2017" belongs to "train2017", and not to a "train2014" that is there too.
    fold = {each: split for each, split in found.items() if _digits(each) == _digits(name)}
    found = fold if "train" in fold.values() and len(fold) > 1 else found
    has_several = len(set(found.values())) > 1
    return {joined(parent, each): split for each, split in found.items() if has_several}


def _bare(name: str) -> str:
    return os.path.splitext(name)[0] if is_archive_name(name) else name


def _digits(name: str) -> Sequence[str]:
    return list(filter(str.isdigit, name))


def _has_files(folder: str, format: str) -> bool:
    return any(by_extension(name) is FORMATS[format] for name in _entries(folder))


def _subfolders(folder: str) -> set[str]:
    return {name for name, is_folder in _entries(folder).items() if is_folder}


def _entries(folder: str) -> dict[str, bool]:
    """Those that may be seen. A store that only fails for now must not change the codes."""
    try:
        entries = list_folder(folder) if can_be_listed(folder) else {}
    except DataError as error:
        if is_url(folder) and not isinstance(error, RefusedAccess):
            raise
        return {}
    return {name: is_folder for name, is_folder in entries.items() if is_data(name)}
