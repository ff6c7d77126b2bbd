"""The first steps of `open(dataset)`: the samples of a map-style Dataset as rows."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from stoker.arrays import ints, spread
from stoker.batch import generators
from stoker.batch.box import LOOSE
from stoker.batch.field import Decoding, Field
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
from stoker.usercode.attributes import restoring_attributes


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
        if not (pillow := sys.modules.get("PIL.Image")) or not isinstance(value, pillow.Image):
            return value
        if (mode := self.modes.setdefault(name, value.mode)) != value.mode:
            message = f"this image has the mode {value.mode}, but the first has {mode}."
            raise DataError(f"{message} Have the Dataset .convert them.", field=name, row=index)
        pixels = np.atleast_3d(value).transpose(2, 0, 1)
        return pixels.view(np.uint8).astype(bool) if mode == "1" else pixels  # True is 255 there


def _is_flat(values: list[Any]) -> bool:
    """Whether a list is one value, such as token ids, and not the fields of a sample."""
    return len({type(each) for each in values}) <= 1 and all(map(np.isscalar, values[:1]))


class Samples(Map):
    """Calls `dataset[index]` for each row, where PyTorch would: on a worker, or in the loop."""

    _code, _method = "the Dataset", "stoker.open(dataset)"

    def __init__(self, dataset: Any, ragged: Collection[str]) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"{type(dataset).__name__} cannot be indexed or has no length. Give it to "
                "stoker.DataLoader as it is, or use stoker.stream(paths, reader=...).cache()."
            )
        indices = Select(Stored(_Indices(len(dataset))), ["_index"])
        if not indices.schema.length:
            raise DataError("the Dataset is empty, so its fields are not known. Check its files.")
        super().__init__(indices, sample := _Sample(dataset), False, False, ragged or None)
        images = {n: _images(self._made[n], mode, n in ragged) for n, mode in sample.modes.items()}
        self.schema = replace(self.schema, fields=self.schema.fields | images)

    def describe(self, wanted: Mapping[str, Any]) -> str:
        name = type(self.user_code.dataset).__name__
        return f"{name}.__getitem__, in Python" if wanted.keys() & self._made.keys() else ""

    def parameters(self) -> object:
        """A few rows tell apart two datasets whose handles cannot be hashed, under one label."""
        wanted, samples = dict.fromkeys(self._made, LOOSE), []
        for row in spread(self.schema.length):
            with generators.preserve_rng_state(), suppress(DataError):  # it fails again when read
                batch = plan.read(self, Request(ints([row]), wanted, probe=True))
                samples.append([as_array(batch[name]) for name in wanted])
        return self.user_code.dataset, samples

    def how_to_allow_shapes(self, name: str) -> str | None:
        return f"pass ragged=[{name!r}] to stoker.open" if name in self._made else None

    def _call(self, function: UserFunction, batch: Batch, request: Request) -> Batch:
        if not request.probe:
            return super()._call(function, batch, request)
        # A Dataset opens its files at the first call so that each worker has handles of its own.
        # Forked workers would share one that a probe had left, and its position in the file.
        with restoring_attributes(self.user_code.dataset):
            return super()._call(function, batch, request)


def _images(seen: Field, mode: str, is_ragged: bool) -> Field:
    """Describe PIL images as if they were decoded here, so that a transform gets them back."""
    decoding = Decoding("image", {"mode": mode if mode in ("RGB", "L") else "stored"})
    shape = (sys.modules["PIL.Image"].getmodebands(mode), None, None)
    return Field(
        seen.dtype, shape, "item", stacked=not is_ragged, measured=seen.size, decoding=decoding
    )
