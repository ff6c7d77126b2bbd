"""Notices when a known dataset changes in mid-epoch, so that batches read ahead are not used.

Without workers, PyTorch reads each batch when it is asked for, and so shows every change at once.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Ints
from stoker.batch.tensors import from_tensor
from stoker.datasets.known import vision
from stoker.datasets.known.tensor_datasets import parts_of, rows_by_part, rows_in_parent

Check = Callable[[Ints], bool]  # whether these rows are still as they were

_MOST_COPIED = 16 << 20  # bytes of an array, such as labels, that is compared with a copy
_LIBRARIES = ("torchvision", "timm")


def watch(dataset: Any) -> Check:
    """Return a check of the dataset's attributes, and of what they hold for some rows."""
    checks = [_watch_attributes([dataset, *_transforms_in(dataset)]), *_watch_rows(dataset)]

    def is_unchanged(rows: Ints) -> bool:
        try:
            return all(check(rows) for check in checks)
        except LookupError:  # something has shrunk
            return False

    return is_unchanged


def _watch_rows(dataset: Any) -> Iterator[Check]:
    kind = type(dataset)
    if kind is data.Subset:
        parent = watch(dataset.dataset)
        yield _watch_items(dataset.indices)
        yield lambda rows: parent(rows_in_parent(dataset, rows))
    elif kind is data.ConcatDataset:
        parts = list(map(watch, dataset.datasets))
        yield lambda rows: all(parts[n](own) for n, _, own in rows_by_part(dataset, rows))
    elif kind is data.StackDataset:
        yield from map(watch, parts_of(dataset))
    elif kind is data.TensorDataset:
        yield from map(_watch_items, dataset.tensors)
    elif vision.is_vision_dataset(dataset):
        yield from map(_watch_items, vision.columns_of(dataset))


def _transforms_in(holder: Any) -> Iterator[Any]:
    """Yield the libraries' transforms. The user's own run only when their batch is due."""
    for name in ("transform", "target_transform", "transforms"):
        found = vars(holder).get(name)
        for part in found if isinstance(found, list | tuple) else [found]:
            if type(part).__module__.partition(".")[0] in _LIBRARIES and hasattr(part, "__dict__"):
                yield part
                yield from _transforms_in(part)


def _watch_attributes(holders: list[Any]) -> Check:
    """Attributes may be assigned, and lists of transforms or datasets may be edited."""
    views: list[Any] = []
    for attributes in map(vars, {id(holder): holder for holder in holders}.values()):
        views.append(attributes.values())
        lists = (attributes.get(name) for name in ("transforms", "datasets"))
        views += [x.values() if type(x) is dict else x for x in lists if type(x) in (list, dict)]
    before = [item for view in views for item in view]

    def is_unchanged(_: Ints) -> bool:
        now = list(chain.from_iterable(views))
        return len(now) == len(before) and all(map(is_, now, before))

    return is_unchanged


def _watch_items(items: Any) -> Check:
    if isinstance(items, list):
        before = items.copy()

        def has_same_items(rows: Ints) -> bool:
            pick = itemgetter(0, *rows.tolist())  # of one row, it would give no tuple
            return all(map(is_, pick(items), pick(before)))

        return has_same_items
    if not isinstance(items, np.ndarray | torch.Tensor) or not len(items):
        return lambda _: True
    array = from_tensor(items) if isinstance(items, torch.Tensor) else items
    # With its axes in the order of memory, a row is copied in one piece.
    array = array.transpose(0, *sorted(range(1, array.ndim), key=lambda n: -array.strides[n]))
    if array.nbytes <= _MOST_COPIED:
        kept = array.copy()
        return lambda rows: array[rows].tobytes() == kept[rows].tobytes()
    # Comparing all the pixels would take as long as reading them. torch counts its own writes.
    middle = array[len(array) // 2 :][:1]
    mark = _version_of(items), middle.tobytes()
    return lambda _: (_version_of(items), middle.tobytes()) == mark


def _version_of(items: Any) -> int:
    return items._version if isinstance(items, torch.Tensor) and not items.is_inference() else 0
