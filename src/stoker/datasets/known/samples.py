"""Steps and an output that give a known dataset's samples as the Python objects it would give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch.box import WHOLE, Wanted
from stoker.batch.collation import collate
from stoker.batch.field import OBJECTS, Field
from stoker.batch.nested import map_leaves
from stoker.batch.values import Batch, as_array, objects
from stoker.media.image.operations.registry import name_of
from stoker.media.image.pixels import Pixels
from stoker.query.step import Needs, Reading, Request, Schema, Step
from stoker.steps.transform.options import TransformOptions
from stoker.steps.transform.step import Transform
from stoker.steps.transform.stretches import Result, items_of
from stoker.table.output import Output


class Items(Step):
    """Replaces a field of row numbers with the items of a sequence, passed through a `function`."""

    def __init__(
        self,
        inner: Step,
        name: str,
        items: Sequence[Any],
        function: Callable[[Any], Any] | None = None,
    ) -> None:
        self.inputs, self._name, self._items, self._function = (inner,), name, items, function
        python = inner.schema.python or function is not None
        self.schema = inner.schema.changing({name: OBJECTS}, python=python)

    def read(self, request: Request) -> Reading:
        if self._name not in request.wanted:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        asked = request.of(request.wanted | {self._name: WHOLE})
        [batch] = yield Needs([(self.inputs[0], asked)], python=self._function is not None)
        items = map(self._items.__getitem__, batch[self._name].tolist())
        batch[self._name] = objects(items if self._function is None else map(self._function, items))
        return batch

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted or self._function is None:
            return ""
        return f"{name_of(self._function)} in Python"

    def parameters(self) -> object:
        return self._name, self._items, self._function

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return None if name == self._name else self.inputs[0].scaling(name)


class DatasetTransform(Transform):
    """Runs a dataset's `transform`, which may return anything. It is never called as a probe.

    With `one_by_one` it gives a Python object for each sample. Otherwise, tensors of the same size
    stay together in one array.
    """

    def __init__(self, inner: Step, options: TransformOptions, one_by_one: bool) -> None:
        self._one_by_one = one_by_one
        super().__init__(inner, options)

    def _decodes(self, inner: Step, name: str) -> bool:
        return False

    def _learn(self) -> dict[str, Field]:
        stretch, [each] = self._whole_stretch(), self._fields
        if stretch and stretch.forms[0].kind != "pil" and not self._one_by_one:
            return super()._learn()
        size = super()._learn()[each.name].size if stretch else 4 * each.field.size
        return {each.name: OBJECTS.with_measured_size(size)}

    def _as_rows(self, result: Result) -> Array:
        if isinstance(result, Pixels) and result.form.kind != "pil" and not self._one_by_one:
            if (
                result.values.dtype != object
                or not self.schema.fields[self._fields[0].name].dtype.hasobject
            ):
                return result.arrays()
        return objects(items_of(result))


@dataclass(frozen=True)
class DatasetOutput(Output):
    """Arranges fields as a dataset's samples, or as `default_collate` would collate those."""

    def tensors(self, schema: Schema, batch: Batch, cuts: list[int]) -> list[Any]:
        loose = {name: as_array(v) for name, v in batch.items() if as_array(v).dtype == object}
        if not loose:
            return super().tensors(schema, batch, cuts)
        names = [name for name in self.names(schema) if name not in loose]
        others = Output(names).tensors(schema, batch, cuts) if names else [[]] * (len(cuts) - 1)
        batches, in_dicts = [], set(_values_of_dicts(self.structure))
        for tensors, (start, stop) in zip(others, pairwise(cuts), strict=True):
            found = dict(zip(names, tensors, strict=True))
            for name, values in loose.items():
                items = _alike(values[start:stop].tolist())
                # Text is passed on as it comes: in a list from dicts, and from tuples in a tuple.
                found[name] = collate(list(items) if name in in_dicts else items)
            batches.append(map_leaves(found.__getitem__, self.structure))
        return batches

    def rows(self, schema: Schema, batch: Batch, count: int) -> list[Any]:
        names = self.names(schema)
        rows = zip(*(batch[name].tolist() for name in names), strict=True)
        if isinstance(self.structure, dict) and list(self.structure.values()) == names:
            return [dict(zip(self.structure, row, strict=True)) for row in rows]
        return [_as_sample(self.structure, dict(zip(names, row, strict=True))) for row in rows]


def _values_of_dicts(structure: Any) -> Iterator[str]:
    """Yield the fields that stand directly in a dict."""
    is_dict = isinstance(structure, dict)
    for part in structure.values() if is_dict else structure:
        yield from _values_of_dicts(part) if not isinstance(part, str) else [part] * is_dict


def _alike(items: list[Any]) -> tuple[Any, ...]:
    """Turn a mix of arrays and tensors into tensors. A batch read in parts can have both."""
    is_mixed = {np.ndarray, torch.Tensor} <= set(map(type, items))
    return tuple(map(torch.as_tensor, items) if is_mixed else items)


def _as_sample(structure: Any, row: dict[str, Any]) -> Any:
    """Return a sample with tuples, which only `default_collate` turns into lists."""
    if isinstance(structure, dict):
        return {key: _as_sample(part, row) for key, part in structure.items()}
    return (
        row[structure]
        if isinstance(structure, str)
        else tuple(_as_sample(p, row) for p in structure)
    )
