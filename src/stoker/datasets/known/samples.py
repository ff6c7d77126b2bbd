"""A step and an output that give a known dataset's samples as the Python objects it would give."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch.collation import collate
from stoker.batch.field import OBJECTS, Field
from stoker.batch.nested import children, map_leaves
from stoker.batch.values import Batch, as_array, objects
from stoker.media.image.pixels import Pixels
from stoker.query.step import Schema, Step
from stoker.steps.transform.options import TransformOptions
from stoker.steps.transform.step import Transform
from stoker.steps.transform.stretches import Result, items_of
from stoker.table.output import Output


class DatasetTransform(Transform):
    """Runs a dataset's `transform`, which may return anything. It is never called as a probe.

    With `one_by_one` it gives a Python object for each sample. Otherwise, tensors of the same size
    stay together in one array.
    """

    def __init__(self, inner: Step, options: TransformOptions, one_by_one: bool) -> None:
        self._one_by_one = one_by_one
        super().__init__(inner, options)

    def for_epoch(self, optimize: bool) -> Step:
        return self  # once it is not current, the whole dataset is converted anew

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
            promises_arrays = not self.schema.fields[self._fields[0].name].dtype.hasobject
            if promises_arrays or result.values.dtype != object:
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
    for child in children(structure):
        if not isinstance(child, str):
            yield from _values_of_dicts(child)
        elif isinstance(structure, dict):
            yield child


def _alike(items: list[Any]) -> tuple[Any, ...]:
    """Turn a mix of arrays and tensors into tensors. A batch read in pieces can have both."""
    is_mixed = {np.ndarray, torch.Tensor} <= set(map(type, items))
    return tuple(map(torch.as_tensor, items) if is_mixed else items)


def _as_sample(structure: Any, row: dict[str, Any]) -> Any:
    """Return a sample with tuples, which only `default_collate` turns into lists."""
    if isinstance(structure, str):
        return row[structure]
    if isinstance(structure, dict):
        return {key: _as_sample(child, row) for key, child in structure.items()}
    return tuple(_as_sample(child, row) for child in structure)
