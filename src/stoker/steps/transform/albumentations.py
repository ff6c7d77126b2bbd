"""Runs a transform of albumentations, which takes keywords and arrays with their channels last."""

import inspect
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, ints
from stoker.batch import generators, keys
from stoker.batch.tensors import from_tensor
from stoker.errors import BadItem
from stoker.media.image.bounding_boxes import BoundingBoxes
from stoker.media.image.decoding import LazyImages
from stoker.media.image.pixels import Pixels
from stoker.runtime.once import PerProcess
from stoker.steps.transform.inputs import as_planes
from stoker.steps.transform.labels import Roles, Sample
from stoker.steps.transform.program import Program
from stoker.steps.transform.stages import as_one_stage
from stoker.steps.transform.stretches import Input, Result, RowContext

# With p=1, these give one result for an image. Any other transform counts as random.
_DETERMINISTIC = {
    *("Compose", "Sequential", "NoOp", "Resize", "LongestMaxSize", "SmallestMaxSize"),
    *("CenterCrop", "Crop", "Pad", "PadIfNeeded", "HorizontalFlip", "VerticalFlip", "Transpose"),
    *("Normalize", "ToFloat", "FromFloat", "ToGray", "ToRGB", "ToTensorV2"),
}
_LABEL, _NUMBER = "stoker_label", "stoker_number"  # label fields of ours
_NORMALIZED = ("yolo", "albumentations")  # formats of boxes, in fractions of the image

# A transform keeps its generators and a row's parameters on itself, so threads take turns.
_lock = PerProcess(threading.RLock)


def is_albumentations(transform: Any) -> bool:
    """A subclass whose `__call__` takes the image by position is a function like any other."""
    if not any(map(_is_shipped, type(transform).__mro__)):
        return False
    parameters = inspect.signature(transform.__call__).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


class Albumentations(Program):
    """One stage in Python. Each row has its draws from its key, wherever and whenever it runs."""

    def __init__(self, transform: Any, roles: Roles) -> None:
        super().__init__(as_one_stage(transform, "it is of albumentations"), roles)
        self._transform = transform
        processor = getattr(transform, "processors", {}).get("bboxes")
        self._box_options: Any = processor and processor.params
        with _lock.get():  # another thread may have it borrowed
            self._format = processor and processor.params.format
            self._label_fields = self._match_label_fields()
        if len(roles.boxes) > 1 or (roles.boxes and self._box_options is None):
            raise ValueError(
                "albumentations takes one field of boxes, and only in a Compose with "
                "bbox_params=BboxParams('pascal_voc')."
            )

    def first_random(self) -> str | None:
        drawing = (each for each in _parts_of(self._transform) if not _is_deterministic(each))
        return next((type(each).__name__ for each in drawing), None)

    def signature(self, with_ids: bool = True) -> str:
        return f"{super().signature(with_ids)} {self.first_random()}"

    def run(
        self, inputs: Sequence[Input], rows: RowContext, labels: Sequence[list[Any]] = ()
    ) -> list[Result]:
        return self.resume(list(zip(*map(_arrays_of, inputs), *labels, strict=True)), rows)

    def resume(self, samples: list[Sample], rows: RowContext, start: int = 0) -> list[Result]:
        transform, results = self._transform, []
        own_seed = keys.key_of(str(getattr(transform, "seed", None)))
        with _lock.get(), self._borrowed():
            for number, key in enumerate((rows.keys ^ own_seed).tolist()):
                try:
                    self._seed(key)
                    results.append(self._call(samples[number]))
                except BadItem as bad:
                    bad.position = number
                    raise
                except Exception as error:
                    rows.on_error(error, int(rows.positions[number]), samples[number][0])
                    raise
        return [list(column) for column in zip(*results, strict=True)]

    def _match_label_fields(self) -> dict[str, int | None]:
        """Give each of its `label_fields` the position of one of ours: by name, else in order."""
        ours = {self.roles.names[at]: at for at in self.roles.labels}
        theirs = [*(getattr(self._box_options, "label_fields", None) or [_LABEL] * bool(ours))]
        others = iter([at for name, at in ours.items() if name not in theirs])
        return {name: ours[name] if name in ours else next(others, None) for name in theirs}

    @cached_property
    def _draws_globally(self) -> bool:
        """Whether it may, as the user's own parts and older releases do."""
        kinds = list(map(type, _parts_of(self._transform)))
        is_own = any(not _is_shipped(kind) or kind.__name__ == "Lambda" for kind in kinds)
        return is_own or not hasattr(self._transform, "set_random_state")

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """Have it take numbered XYXY boxes for the block, and then put back what was changed."""
        with ExitStack() as stack:

            def lend(owner: Any, name: str, value: Any) -> None:
                if hasattr(owner, name):
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)

            if self._box_options is not None:
                lend(self._box_options, "format", "pascal_voc")
                lend(self._box_options, "label_fields", [*self._label_fields, _NUMBER])
                lend(self._transform, "strict", False)  # which would refuse that new field
            for each in _parts_of(self._transform):
                lend(each, "random_generator", None)
                lend(each, "py_random", None)
            if self._draws_globally:
                stack.enter_context(generators.preserve_rng_state())
            yield

    def _seed(self, key: int) -> None:
        if self._draws_globally:
            generators.seed_all(key ^ 1)
        if hasattr(self._transform, "set_random_state"):
            self._transform.set_random_state(np.random.default_rng(key), random.Random(key))

    def _call(self, sample: Sample) -> Sample:
        roles = self.roles
        pixels = len(sample) - len(roles.boxes) - len(roles.labels)
        planes = [as_planes(item) for item in sample[:pixels]]
        targets = [_target_of(each, at in roles.masks) for at, each in enumerate(planes)]
        names = self._names_for(targets)
        given = {
            n: _as_given(x, t) for n, x, t in zip(names, planes, targets, strict=True) if x.size
        }
        boxes = as_planes(sample[roles.boxes[0]]) if roles.boxes else np.zeros((0, 4), np.float32)
        made = self._transform(**given, **self._box_keywords(boxes.reshape(-1, 4), sample))
        first = _as_returned(made[names[0]], planes[0], "image")
        items = [
            _as_returned(made[name], before, target) if before.size else _no_masks(before, first)
            for name, before, target in zip(names, planes, targets, strict=True)
        ]
        if not roles.boxes:
            return tuple(items)
        dtype = boxes.dtype if boxes.dtype.kind == "f" else np.float32
        moved = np.asarray(made["bboxes"], dtype).reshape(-1, 4)
        whole = (*items, moved, *sample[pixels + 1 :])
        items = roles.following_boxes(whole, ints(made[_NUMBER]), boxes.size // 4)
        for name, at in self._label_fields.items():
            if at is not None and _are_classes(items[at]) and isinstance(items[at], np.ndarray):
                # They went through as float32, so only those that a part has changed are taken.
                is_changed = np.float32(made[name]) != items[at].astype(np.float32)
                items[at][is_changed] = np.asarray(made[name])[is_changed]
        return tuple(items)

    def _names_for(self, targets: list[str]) -> list[str]:
        """Name each field as its target, and a second one of a kind as an additional target."""
        names = [t if t not in targets[:at] else f"{t}_{at}" for at, t in enumerate(targets)]
        known = getattr(self._transform, "_additional_targets", {})
        if further := {n: t for n, t in zip(names, targets, strict=True) if n not in (t, *known)}:
            self._transform.add_targets(further)
        return names

    def _box_keywords(self, boxes: Array, sample: Sample) -> dict[str, Any]:
        """Each box carries its number, by which labels of any type follow it exactly."""
        if self._box_options is None:
            return {}
        is_reversed = (boxes[:, 2:] < boxes[:, :2]).any()
        if is_reversed or (self._format in _NORMALIZED and 0 < boxes.max(initial=0) <= 1):
            raise BadItem(
                f"boxes= are [x1, y1, x2, y2] in pixels, whatever format bbox_params name, but "
                f"these are {boxes.tolist()!r:.80}. Convert them in .map first."
            )
        keywords = {"bboxes": boxes.astype(np.float32), _NUMBER: [*range(len(boxes))]}
        for name, at in self._label_fields.items():  # some transforms go by the class of a box
            is_usable = at is not None and _are_classes(sample[at])
            keywords[name] = np.asarray(sample[at or 0]).tolist() if is_usable else [0] * len(boxes)
        return keywords


def _are_classes(labels: Any) -> bool:
    if isinstance(labels, np.ndarray):
        return labels.ndim == 1 and labels.dtype.kind in "iuf"
    return all(isinstance(each, str) for each in labels)


def _parts_of(transform: Any) -> Iterator[Any]:
    yield transform
    for inner in filter(is_albumentations, getattr(transform, "transforms", ())):
        yield from _parts_of(inner)


def _is_shipped(kind: type) -> bool:
    return kind.__module__.startswith("albumentations.")


def _is_deterministic(transform: Any) -> bool:
    kind = type(transform)
    is_known = _is_shipped(kind) and kind.__name__ in _DETERMINISTIC
    positions = (str(getattr(transform, name, "")) for name in ("position", "pad_position"))
    is_placed = not any("random" in each.lower() for each in positions)
    has_functions = not all(map(is_albumentations, getattr(transform, "transforms", ())))
    return is_known and transform.p >= 1 and is_placed and not has_functions


def _arrays_of(given: Input) -> Sequence[Array]:
    source = given.source
    if isinstance(source, LazyImages):
        return source.read_only_views()  # each is copied when its turn comes
    assert isinstance(source, BoundingBoxes | Pixels)
    return list(source.arrays())


def _target_of(planes: Array, is_mask: bool) -> str:
    if not is_mask:
        return "image"
    return "masks" if planes.ndim == 3 and len(planes) != 1 else "mask"


def _as_given(planes: Array, target: str) -> Array:
    if target != "masks" and planes.ndim == 3:
        planes = planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, -1)
    # OpenCV takes no booleans, and a transform may write to its image.
    return np.require(planes.view(np.uint8) if planes.dtype == bool else planes, None, ["C", "W"])


def _as_returned(made: Any, before: Array, target: str) -> Array:
    """Put the channels first, unless `ToTensorV2` has."""
    is_tensor = isinstance(made, torch.Tensor)
    array = from_tensor(made) if is_tensor else np.asarray(made)
    if target == "image" and array.ndim == 3:
        array = array if is_tensor else np.moveaxis(array, -1, 0)
    elif before.ndim == 3 and array.ndim == 2:
        array = array[None]
    # OpenCV has no int64, and gives such masks back as int32.
    is_retyped = target != "image" and before.dtype.kind in "biu" and array.dtype.kind in "iu"
    return array.astype(before.dtype, copy=False) if is_retyped else array


def _no_masks(before: Array, image: Array) -> Array:
    return np.empty((0, *image.shape[-2:]), before.dtype)
