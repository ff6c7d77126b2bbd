"""COCO's annotations for detection: a row for each image, with the boxes of its objects."""

import json
import os
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of, spread
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, TEXT, Decoding, Field
from stoker.batch.meaning import BOXES, Dimension
from stoker.batch.values import Batch, FilePaths, Ragged, Text, Values, take
from stoker.errors import DataError, listing, shown
from stoker.formats.options import Options
from stoker.formats.text.decoding import UTF, DecodedText
from stoker.runtime.garbage import without_collections
from stoker.runtime.notices import notice
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage import file_indexes, small_files
from stoker.storage.file_indexes import FileIndex
from stoker.storage.files import File
from stoker.storage.listing import joined
from stoker.storage.paths import Paths

_PER_OBJECT = ("boxes", "labels", "iscrowd", "area")
_MOST_IDS = 1 << 16  # of categories, for a list of their names
_WORTH_SAVING = 16 << 20  # bytes of JSON, from which what is parsed goes to the cache folder


def open_source(paths: Paths, options: Options) -> Source:
    if len(paths) > 1:
        found = listing(map(os.path.basename, paths), 5)
        message = f"expected one file of annotations, found {found}. Name one, or stoker.concat."
        raise DataError(message, options.folder)
    return Coco(File(paths[0]), options)


class Coco(Source):
    """Images are in the order of their ids, as in `CocoDetection`, and objects in the file's."""

    def __init__(self, file: File, options: Options) -> None:
        parse = partial(_parse, file, encoding := options.extra.get("encoding"))
        if file.size < _WORTH_SAVING:
            arrays, notes = parse()
        else:
            arrays, notes = file_indexes.saved(file, "The annotations", parse, encoding)
        if notes["orphans"]:
            notice(f"{shown(file.path)}: {notes['orphans']:,} annotations are of no listed image.")
        names, ids, offsets, objects = Paths.over(*arrays[:2]), arrays[2], arrays[3], arrays[4:]
        root = options.extra.get("root") or os.path.dirname(file.path)
        self._file, self._paths = file, Paths(joined(root, name) for name in names)
        self.segments = Segments.of([file.path], [len(names)])
        is_text = ids.dtype.kind == "U"
        self._columns: dict[str, Values] = {
            "image": FilePaths(self._paths.text, self._paths.starts),
            "image_id": Text.of([each.encode() for each in ids]) if is_text else ids,
        }
        fields = {
            "image": replace(TEXT, decoding=Decoding("image")),
            "image_id": TEXT if is_text else INDEX,
        }
        for name, values in zip(_PER_OBJECT, objects, strict=True):
            self._columns[name] = Ragged(values, offsets)
            axes = (Dimension(BOXES), Dimension())[: values.ndim]
            field = Field(values.dtype, (None, *values.shape[1:]), dimensions=axes)
            fields[name] = field.with_measured_size(values.nbytes, len(names))
        fields["labels"] = replace(fields["labels"], names=notes["names"], is_label=True)
        self.fields = {name: fields[name] for name in options.pick(fields, file.path)}
        if "image" in self.fields:
            self._check_root()

    def explain(self, name: str) -> str:
        return "a file a row" if name == "image" else "parsed once, then gathered from memory"

    def contents(self) -> list[object]:
        return [self._file, *map(File, self._paths if "image" in self.fields else ())]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        values = {name: take(self._columns[name], rows) for name in wanted}
        return {n: v if n == "image" else wanted[n].cut(v) for n, v in values.items()}

    def _check_root(self) -> None:
        some = self._paths.take(ints(spread(len(self._paths))))
        if (small_files.versions(some)[:, 0] < 0).all():
            message = f"its images are not found, such as {shown(some[0])}."
            raise DataError(f"{message} Pass their folder as root=.", self._file.path)


@without_collections()
def _parse(file: File, encoding: str | None) -> FileIndex:
    text = b"".join(DecodedText(file, encoding, True, UTF))
    try:
        return _tabulate(json.loads(text, object_hook=_without_outline), file.path)
    except KeyError as error:
        problem = f"an entry lacks the key {error}"
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        problem = str(error)
    raise DataError(
        f"this is no file of COCO's annotations for detection ({problem}). It needs 'images' with "
        "'id' and 'file_name', and 'annotations' with 'image_id', 'bbox' and 'category_id'.",
        file.path,
    )


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Polygons are nine tenths of a file, and would take gigabytes as Python's objects."""
    entry.pop("segmentation", None)
    return entry


def _tabulate(document: dict[str, Any], path: str) -> FileIndex:
    images = sorted(document["images"], key=lambda image: image["id"])
    rows = {image["id"]: row for row, image in enumerate(images)}
    if len(rows) < len(images) or not images:
        twice = [each for each, n in Counter(image["id"] for image in images).items() if n > 1]
        problem = f"several images have the id {twice[0]!r}" if twice else "it lists no image"
        raise DataError(f"{problem}. Write the annotations again.", path)
    listed = document.get("annotations") or []
    objects = sorted(
        (x for x in listed if x["image_id"] in rows), key=lambda x: rows[x["image_id"]]
    )
    if len(objects) < len(listed):
        _refuse_other_spelling({each["image_id"] for each in listed} - rows.keys(), rows, path)
    counts = np.bincount(ints([rows[each["image_id"]] for each in objects]), minlength=len(rows))
    boxes = _boxes_of(objects, path)
    areas = (each.get("area") for each in objects)
    pairs = zip(areas, (boxes[:, 2] * boxes[:, 3]).tolist(), strict=True)
    area = np.array([of_box if given is None else given for given, of_box in pairs], float)
    boxes = boxes.astype(np.float32)
    boxes[:, 2:] += boxes[:, :2]  # in float32, as by torchvision
    labels = _whole_numbers([each["category_id"] for each in objects])
    crowds = _whole_numbers([each.get("iscrowd") or 0 for each in objects])
    ids = np.array([*rows]) if isinstance(images[0]["id"], str) else _whole_numbers([*rows])
    # Tools on Windows write backslashes.
    names = Paths(image["file_name"].replace("\\", "/") for image in images)
    if len(names) != len(images):  # it tells paths apart by NULs
        raise ValueError("a file_name has a NUL")
    arrays: list[Array] = [names.text, names.starts, ids, offsets_of(counts)]
    arrays += [boxes, labels, crowds, area]
    notes = {"names": _names_by_id(document, labels), "orphans": len(listed) - len(objects)}
    return FileIndex(arrays, notes)


def _refuse_other_spelling(orphans: set[Any], rows: dict[Any, int], path: str) -> None:
    """pycocotools passes over the annotations of unlisted images, even if "7" is listed as 7."""
    if twins := set(map(str, orphans)) & set(map(str, rows)):
        message = f"the image id {min(twins)} is a number in one place and text in another."
        raise DataError(f"{message} Give the ids one type.", path)


def _boxes_of(objects: list[dict[str, Any]], path: str) -> Array:
    """Return [objects, 4], with the left, the top, the width and the height."""
    for each in objects:
        if len(box := each["bbox"] or ()) != 4 or None in box:
            message = f"an annotation of the image {each['image_id']!r} has the bbox {box!r:.60}."
            raise DataError(f"{message} Give it [x, y, width, height], or remove it.", path)
    return np.array([each["bbox"] for each in objects], float).reshape(-1, 4)


def _whole_numbers(values: list[Any]) -> Ints:
    if odd := [each for each in values if isinstance(each, float) and not each.is_integer()]:
        raise ValueError(f"the id {odd[0]} is no whole number")
    return ints(list(map(int, values)))


def _names_by_id(document: dict[str, Any], labels: Ints) -> list[str] | None:
    """Return None unless each label has a name of its own, since tables are joined by names."""
    categories = document.get("categories") or []
    names = {int(each["id"]): str(each.get("name")) for each in categories}
    is_complete = len(set(names.values())) == len(categories) and np.isin(labels, [*names]).all()
    if not is_complete or not 0 <= min(names, default=-1) <= max(names) < _MOST_IDS:
        return None
    return [names.get(number, f"unused id {number}") for number in range(max(names) + 1)]
