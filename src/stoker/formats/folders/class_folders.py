"""Labels files by their folders: finds which of those are the classes, or refuses to guess."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from stoker.arrays import Ints, ints
from stoker.errors import DataError, listing, shown
from stoker.formats import registry
from stoker.formats.folders.class_codes import class_names, split_folders
from stoker.formats.folders.splits import split_of
from stoker.formats.options import Options
from stoker.runtime.notices import notice
from stoker.storage.files import locate_member
from stoker.storage.listing import common_folder, joined, parent_of
from stoker.storage.paths import Paths
from stoker.storage.remote.urls import is_web

_MOST_SITES = 8  # more folders than this are taken for classes, whatever is inside them


class Labels(NamedTuple):
    codes: Ints
    names: list[str]


def labels_of(paths: Paths, options: Options) -> Labels | None:
    """Return the class of each file, or None if the folders name none."""
    # Signed addresses in one folder differ in their tags.
    are_addresses = paths.has_urls and not locate_member(paths[0])
    plain = (shown(path) if is_web(path) else path for path in paths) if are_addresses else paths
    homes = list(map(os.path.dirname, plain))
    distinct = list(dict.fromkeys(homes))
    root = options.folder or common_folder(set(distinct))
    if (given := options.extra.get("classes")) is not None:
        names = _given_names(given)
        classes = _classes_among(distinct, root, set(names))
        for home in (home for home in distinct if home not in classes):
            message = (
                f"this file is in no folder of classes= ({listing(names, 10)}). Add "
                "its class, or open a list of the class folders alone."
            )
            raise DataError(message, paths[homes.index(home)], "label")
    elif folders := _class_folders(distinct, root, options):
        names = class_names(set(folders.values()), options)
        classes = {home: os.path.basename(folder) for home, folder in folders.items()}
    else:
        if root in distinct and len(distinct) > 1 and options.format != "bytes":
            notice(
                f"{paths[homes.index(root)]} lies beside folders of {options.format}s, so they "
                "are not taken for classes and there is no 'label'. To get labels, open "
                f"{joined(root, '*', '*')!r}."
            )
        return None
    codes = {name: code for code, name in enumerate(names)}
    by_home = {home: codes[name] for home, name in classes.items()}
    return Labels(ints([by_home[home] for home in homes]), names)


def _given_names(classes: Iterable[str] | Mapping[str, int]) -> list[str]:
    """Return the names in the order of their numbers. A dict is like `ImageFolder.class_to_idx`."""
    # A set's own order would differ from process to process.
    names = sorted(classes) if isinstance(classes, set | frozenset) else list(classes)
    if isinstance(classes, Mapping):
        names.sort(key=classes.__getitem__)
        if [classes[name] for name in names] != list(range(len(names))):
            raise ValueError("the numbers in classes= must run from 0, with no gap and no repeat")
    if isinstance(classes, str) or len(set(map(str, names))) < len(names):
        raise ValueError(f"classes= takes a list of distinct folder names, not {classes!r:.80}")
    return list(map(str, names))


def _classes_among(homes: list[str], root: str, names: set[str]) -> dict[str, str]:
    """Give each folder of files the outermost name on its way that is a class, if any is."""
    classes: dict[str, str] = {}
    for home in homes:
        # The root itself comes last: it is the class only if one class folder was opened.
        for name in [*_names_below(root, home), os.path.basename(os.path.normpath(root))]:
            if name in names:
                classes.setdefault(home, name)
    return classes


def _class_folders(homes: list[str], root: str, options: Options) -> dict[str, str]:
    """Give each folder of files the folder that names its class. Empty if there are no classes."""
    listed = set(options.roots)
    if homes == [root] and {parent_of(root)} == listed and split_folders(*listed):
        return {root: root}  # a glob over a split that has only one of the classes
    if root in homes:
        return {}
    tops = {home: joined(root, _names_below(root, home)[0]) for home in homes}
    if len(listed) > 1 and listed.isdisjoint(homes):
        sites = {home: _nearest_among(listed, home) for home in homes}
        inner = _inner_names(sites, 0)
        if _are_splits(listed) or _repeats(inner) or (len(inner) > 1 and _are_parts(listed)):
            return _one_below(sites)
    if not root:  # some are on a disk, and some in a store
        return {}
    if _are_splits(set(tops.values())):
        return {} if any(home == top for home, top in tops.items()) else _one_below(tops)
    if 1 < len(set(tops.values())) <= _MOST_SITES:
        _refuse_two_readings(tops, root, listed, registry.named(options.format).fields[0])
    return tops


def _refuse_two_readings(tops: dict[str, str], root: str, listed: set[str], field: str) -> None:
    """Raise if the top folders may be sites or years, with the classes further down."""
    # A list does not say, as one folder does, which level is the top.
    is_list = len(listed) > 1
    if not is_list and any(home == top for home, top in tops.items()):
        return
    for depth in range(max(len(_names_below(top, home)) for home, top in tops.items())):
        inner = _inner_names(tops, depth)
        if _repeats(inner) or (is_list and len(inner) > 1 and not _all_hold_files(listed, tops)):
            outer = sorted({os.path.basename(top) for top in tops.values()})
            message = (
                f"the classes may be the outer folders ({listing(outer, 5)}) or those inside them "
                f"({listing(sorted(inner), 5)}). Name them in classes=, or pass fields={field!r} "
                "to do without labels."
            )
            raise DataError(message, root, "label")


def _all_hold_files(listed: set[str], tops: dict[str, str]) -> bool:
    """Whether the listed folders are the top ones, and have files of their own as classes do."""
    return all(tops.get(folder) == folder for folder in listed)


def _inner_names(outer: dict[str, str], depth: int) -> Counter[str]:
    """Count in how many of the outer folders each name is found, `depth` further down."""
    pairs = {
        (top, name) for home, top in outer.items() for name in _names_below(top, home)[depth:][:1]
    }
    return Counter(name for _, name in pairs)


def _repeats(names: Counter[str]) -> bool:
    """A name that is alone, as in "cat/images" and "dog/images", is no class."""
    return len(names) > 1 and max(names.values()) > 1


def _are_splits(folders: Collection[str]) -> bool:
    """Whether they are named alike, but each for another split."""
    names = set(filter(None, map(split_of, map(os.path.basename, folders))))
    return len(names) == len(folders) and len({name.rest for name in names}) == 1


def _are_parts(folders: Collection[str]) -> bool:
    """Whether each is in an archive of its own, as the parts of a download are."""
    located = [locate_member(f"{each}/") for each in folders]
    return len({each[0].file.path for each in located if each}) == len(folders)


def _one_below(outer: dict[str, str]) -> dict[str, str]:
    return {home: joined(top, _names_below(top, home)[0]) for home, top in outer.items()}


def _nearest_among(folders: set[str], home: str) -> str:
    while home not in folders and (parent := parent_of(home)):
        home = parent
    return home


def _names_below(root: str, folder: str) -> list[str]:
    return list(filter(None, folder[len(root) :].replace(os.sep, "/").split("/")))
