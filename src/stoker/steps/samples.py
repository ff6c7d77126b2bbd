"""The first steps of `open(dataset)`: the samples of a map-style Dataset as rows."""

import copy
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from stoker.arrays import ints, spread
from stoker.batch import generators
from stoker.batch.box import LOOSE
from stoker.batch.field import Decoding, Field
from stoker.batch.tensors import from_tensor
from stoker.batch.values import Batch, as_array
from stoker.errors import DataError
from stoker.query import plan
from stoker.query.step import Request
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.steps.map.learning import UserFunction
from stoker.steps.map.step import Map
from stoker.steps.select import Select
from stoker.steps.stored import Stored
from stoker.usercode.attributes import attributes_of, leaving_no_handle

_DEEPEST = 8  # Datasets in Datasets
_CHANNELS = {"RGB": 3, "L": 1}  # the modes of the images that become arrays


def is_dataset(source: Any) -> bool:
    """Whether it is map-style, and neither an array nor a collection of paths."""
    if isinstance(source, Dataset):
        return True
    if isinstance(source, Sequence | Mapping) or hasattr(source, "shape"):
        return False
    has_methods = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return has_methods and not isinstance(source, Iterable)


class _Indices(Source):
    """So many rows, which have only the hidden fields."""

    def __init__(self, length: int) -> None:
        self.fields, self.segments = {}, Segments.of([""], [length])

    def contents(self) -> list[object]:
        return []


@dataclass(frozen=True)
class _Sample:
    """Gives the sample at a row's index as a dict. `modes` has that of each field of PIL images."""

    dataset: Any
    modes: dict[str, str] = field(default_factory=dict)

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        sample = self.dataset[index := int(row["_index"])]
        if isinstance(sample, Mapping):
            items: Iterable[tuple[Any, Any]] = sample.items()
        elif isinstance(sample, tuple) or (isinstance(sample, list) and not _is_flat(sample)):
            items = zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True)
        else:
            items = [("data", sample)]
        return {str(name): self._value(str(name), value, index) for name, value in items}

    def _value(self, name: str, value: Any, index: int) -> Any:
        if isinstance(value, memoryview | bytearray):  # LMDB's buffers end with their transaction
            return bytes(value)
        if isinstance(value, np.ndarray | torch.Tensor | dict | list):
            return _copy_of(value)
        if not (pillow := sys.modules.get("PIL.Image")) or not isinstance(value, pillow.Image):
            return value
        if (mode := self.modes.setdefault(name, value.mode)) not in _CHANNELS:
            return value  # no array says all that a transform goes by, such as a palette
        if mode != value.mode:
            message = f"this image has the mode {value.mode}, but the first has {mode}."
            raise DataError(f"{message} Have the Dataset .convert them.", field=name, row=index)
        return np.atleast_3d(value).transpose(2, 0, 1)


def _copy_of(value: Any) -> Any:
    """Copy what the Dataset may fill again. Tensors become arrays, as a table's values are."""
    if isinstance(value, dict):
        return {key: _copy_of(each) for key, each in value.items()}
    if isinstance(value, torch.Tensor):
        return from_tensor(value).copy()
    return copy.copy(value) if isinstance(value, np.ndarray | list) else value


def _is_flat(values: list[Any]) -> bool:
    """Whether a list is one value, such as token ids, and not the fields of a sample."""
    return len({type(each) for each in values}) <= 1 and all(map(np.isscalar, values[:1]))


class Samples(Map):
    """Calls `dataset[index]` for each row: on a worker or in the loop, and here for probes."""

    _code, _method = "the Dataset", "stoker.open(dataset)"
    _if_random = "Move what is random out of the Dataset, into a .transform or .map after .cache()."

    def __init__(self, dataset: Any, ragged: Collection[str]) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"{type(dataset).__name__} cannot be indexed or has no length. Give it to "
                "stoker.DataLoader as it is, or use stoker.stream(paths, reader=...).cache()."
            )
        indices = Select(Stored(_Indices(len(dataset))), ["_index"])
        if not indices.schema.length:
            raise DataError("the Dataset is empty, so its fields are not known. Check its files.")
        lengths_vary = [name for name in ragged if "/" not in name]  # objects hold any lengths
        super().__init__(indices, sample := _Sample(dataset), False, False, lengths_vary or None)
        modes = {name: mode for name, mode in sample.modes.items() if mode in _CHANNELS}
        images = {n: _images(self._made[n], mode, n in ragged) for n, mode in modes.items()}
        self.schema = replace(self.schema, fields=self.schema.fields | images)

    def describe(self, wanted: Mapping[str, Any]) -> str:
        name = type(self.user_code.dataset).__name__
        return f"{name}.__getitem__, in Python" if wanted.keys() & self._made.keys() else ""

    def parameters(self) -> object:
        """Under one label, its attributes and a few rows tell it from another, as folds need."""
        dataset = self.user_code.dataset
        wanted, samples = dict.fromkeys(self._made, LOOSE), []
        for row in spread(self.schema.length):
            with generators.preserve_rng_state(), suppress(DataError):  # it fails again when read
                batch = plan.read(self, Request(ints([row]), wanted, probe=True))
                samples.append([as_array(batch[name]) for name in wanted])
        return dataset, _settings_of(dataset, _DEEPEST), samples

    def how_to_allow_shapes(self, name: str) -> str | None:
        return f"pass ragged=[{name!r}] to stoker.open" if name in self._made else None

    def _call(self, function: UserFunction, batch: Batch, request: Request) -> Batch:
        if not request.probe:
            return super()._call(function, batch, request)
        with leaving_no_handle(self.user_code.dataset):
            return super()._call(function, batch, request)


def _settings_of(value: Any, depth: int) -> Any:
    """Put their attributes in the place of Datasets, which a hash would pass over."""
    if isinstance(value, list) and value and isinstance(value[0], Dataset):
        return [_settings_of(each, depth) for each in value]
    if not depth or (attributes := attributes_of(value)) is None:
        return value
    return {name: _settings_of(each, depth - 1) for name, each in attributes.items()}


def _images(seen: Field, mode: str, is_ragged: bool) -> Field:
    """Describe PIL images as if they were decoded here, so that a transform gets them back."""
    decoding, shape = Decoding("image", {"mode": mode}), (_CHANNELS[mode], None, None)
    return Field(
        seen.dtype, shape, "item", stacked=not is_ragged, measured=seen.size, decoding=decoding
    )
