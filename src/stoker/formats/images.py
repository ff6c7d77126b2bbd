"""Image files, a row each, labelled by their folders. `steps/decode.py` turns them into pixels."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Ints, ints
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, TEXT
from stoker.batch.values import Batch, FilePaths, take
from stoker.codecs.images import is_image_data
from stoker.errors import DataError, listing, shown
from stoker.formats.options import Options
from stoker.runtime.notices import notice
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.listing import common_folder, is_data, list_folder
from stoker.storage.paths import Paths

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def open_source(paths: Paths, options: Options) -> Source:
    if (classes := options.extra.get("classes")) is not None:
        names = _class_names(classes)
        labels: Ints | None = _labels_among(paths, names, options.folder)
    else:
        labels, names = _labels_by_top_folder(paths, options.folder)
    fields = options.pick(["image"] if labels is None else ["image", "label"], options.folder)
    return Images(paths, labels, fields, names)


def is_image(file: File) -> bool:
    """Whether a file starts like an image."""
    return is_image_data(np.frombuffer(file.head(1 << 20), np.uint8))


class Images(Source):
    """A table with a row for each image file. Its field "image" holds the files' paths."""

    def __init__(
        self,
        paths: Paths,
        labels: Ints | None,
        fields: Sequence[str],
        classes: list[str] | None = None,
    ) -> None:
        self._paths, self._labels = paths, labels
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        label = replace(INDEX, names=classes, is_label=True)
        self.fields = {name: TEXT if name == "image" else label for name in fields}

    def explain(self, name: str) -> str:
        return "a file a row" if name == "image" else "numbered class folders"

    def contents(self) -> list[object]:
        return [self._labels, *map(File, self._paths)]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        if "label" in wanted and self._labels is not None:
            batch["label"] = wanted["label"].cut(self._labels[rows])
        if "image" in wanted:
            batch["image"] = take(FilePaths(self._paths.text, self._paths.starts), rows)
        return batch


def _class_names(classes: Iterable[str] | Mapping[str, int]) -> list[str]:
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


def _homes(paths: Paths, folder: str | None) -> list[str]:
    """Return each file's folder. Signed URLs of one folder differ in their tags, which must go."""
    return list(map(os.path.dirname, map(shown, paths) if paths.has_urls and not folder else paths))


def _labels_among(paths: Paths, names: list[str], folder: str | None) -> Ints:
    """Label each image by the outermost of its folders that is named like a class."""
    numbers = {name: number for number, name in enumerate(names)}
    homes = _homes(paths, folder)
    root = folder or common_folder(set(homes))
    by_home = {}
    for home in dict.fromkeys(homes):
        # The root itself comes last: it is the class only if one class folder was opened.
        parts = [*home[len(root) :].split(os.sep), os.path.basename(os.path.normpath(root))]
        if not (found := [numbers[part] for part in parts if part in numbers]):
            message = (
                f"this image is in no folder of classes= ({listing(names, 10)}). Add its class, or "
                "open a list of the class folders alone."
            )
            raise DataError(message, paths[homes.index(home)], "label")
        by_home[home] = found[0]
    return ints([by_home[home] for home in homes])


def _labels_by_top_folder(paths: Paths, folder: str | None) -> tuple[Ints | None, list[str]]:
    """Number the classes as `ImageFolder` does, by the sorted names of the top-level folders.

    There are no labels if any image is outside those folders.
    """
    homes = _homes(paths, folder)
    root = os.path.join(folder or common_folder(set(homes)), "")
    below = {home: home[len(root) :].split(os.sep) for home in dict.fromkeys(homes)}
    names = {parts[0] for parts in below.values()}
    if "" in names:
        if len(names) > 1:
            stray = paths[next(n for n, home in enumerate(homes) if not below[home][0])]
            notice(
                f"{stray} lies beside folders of images, so they are not taken for classes and "
                f"there is no 'label'. To get labels, open {os.path.join(root, '*', '*')!r}."
            )
        return None, []
    _tell_of_splits(root, list(below.values()))
    if folder:  # a folder without images keeps its number, so that training and validation agree
        names |= {
            name for name, is_folder in list_folder(root).items() if is_folder and is_data(name)
        }
    numbers = {name: number for number, name in enumerate(sorted(names))}
    return ints([numbers[below[home][0]] for home in homes]), list(numbers)


def _tell_of_splits(root: str, folders: list[list[str]]) -> None:
    """Give a notice if the top-level folders look like the splits of a dataset and not classes."""
    tops = sorted({parts[0] for parts in folders})
    inner = [{tuple(parts[1:2]) for parts in folders if parts[0] == top} for top in tops[:8]]
    repeat_classes = 1 < len(tops) <= 8 and len(set.intersection(*inner) - {()}) > 1
    if repeat_classes or {top.lower() for top in tops} & _SPLITS:
        notice(
            f"'label' numbers the top folders of {root} ({listing(tops, 5)}), which look like "
            "splits and not classes. Open one split's folder, or name the classes with classes=."
        )
