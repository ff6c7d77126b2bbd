"""Converts a known dataset to a table, which reads from the dataset's own lists and arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from stoker.batch import transport
from stoker.batch.nested import map_leaves
from stoker.datasets.known import hugging_face, vision, wrappers
from stoker.datasets.known.columns import AtIndices
from stoker.datasets.known.samples import DatasetOutput
from stoker.errors import NoFastPath
from stoker.formats.arrays import memory
from stoker.formats.options import Options
from stoker.query.step import Step
from stoker.steps.concat import Concat
from stoker.steps.join import Join
from stoker.steps.select import Select
from stoker.steps.stored import Stored
from stoker.steps.transform.stages import are_tied
from stoker.table.table import Table

_FEW_ROWS = 16  # a member of a ConcatDataset costs about as much as this many samples
_MANY_MEMBERS = 32  # up to which that cost is too small to matter


class _Converted(NamedTuple):
    step: Step
    structure: Any  # the names of its fields, as `default_collate` would arrange them


def as_table(dataset: Any, one_by_one: bool) -> Table:
    """Return a table that gives the same batches as the dataset, or raise `NoFastPath`.

    With `one_by_one`, its rows are the dataset's own samples, for a `collate_fn`.
    """
    _check_transforms_are_apart(dataset)
    step, structure = _Converter(one_by_one).convert(dataset)
    return Table(step, DatasetOutput(structure))


def _check_transforms_are_apart(dataset: Any) -> None:
    """A table runs each transform on all of its rows in a batch before it runs the next."""
    datasets = filter(vision.is_dataset, wrappers.all_within(dataset))
    pipelines = [found for each in datasets for found in vision.pipelines_of(each) if found]
    if len(pipelines) > 1 and are_tied(pipelines):
        raise NoFastPath("two of its transforms may share state or a seed")


def _field_names() -> Iterator[str]:
    return map(str, count())


@dataclass(frozen=True)
class _Converter:
    """Each field takes the next of `names`, so that those of stacked datasets do not clash."""

    one_by_one: bool
    by_getitem: bool = False  # whether PyTorch would ask for single rows, and not `__getitems__`
    names: Iterator[str] = field(default_factory=_field_names)

    def convert(self, dataset: Any) -> _Converted:
        kind = type(dataset)
        if kind is data.TensorDataset:
            return self._convert_tensors(dataset)
        if kind is data.Subset:
            step, structure = self.convert(dataset.dataset)
            return _Converted(AtIndices(step, dataset.indices), structure)
        if kind is data.ConcatDataset:
            return self._convert_concatenated(dataset)
        if kind is data.StackDataset:
            return self._convert_stacked(dataset)
        if vision.is_dataset(dataset):
            image, label = next(self.names), next(self.names)
            step = vision.convert(dataset, image, label, self.one_by_one)
            return _Converted(step, [image, label])
        form = hugging_face.Form(dataset.format["type"], self.one_by_one, self.by_getitem)
        return _Converted(*hugging_face.convert(dataset, self.names, form))

    def _convert_tensors(self, dataset: Any) -> _Converted:
        if self.one_by_one:  # its samples are views of its tensors, which a user may rely on
            raise NoFastPath("the samples of a TensorDataset are needed one by one")
        if not dataset.tensors or not all(map(transport.is_plain, dataset.tensors)):
            raise NoFastPath("its tensors are not plain ones on the CPU")
        arrays = {next(self.names): tensor for tensor in dataset.tensors}
        return _Converted(Stored(memory.open_source(arrays, Options())), list(arrays))

    def _convert_concatenated(self, dataset: Any) -> _Converted:
        if len(dataset.datasets) > max(_MANY_MEMBERS, len(dataset) // _FEW_ROWS):
            raise NoFastPath("its ConcatDataset has many members, with few rows each")
        formatted = filter(hugging_face.is_dataset, wrappers.all_within(dataset))
        if len({each.format["type"] for each in formatted}) > 1:
            # A batch's first sample then decides its type.
            raise NoFastPath("the members of its ConcatDataset are in different formats")
        # Each member counts its fields from 0, so that matching fields get the same name.
        members = [_Converter(self.one_by_one, True).convert(each) for each in dataset.datasets]
        steps = [member.step for member in members]
        structure = members[0].structure
        sizes = np.cumsum([step.schema.length for step in steps]).tolist()
        if sizes != dataset.cumulative_sizes or any(x.structure != structure for x in members):
            raise NoFastPath("the members of its ConcatDataset differ")
        if len(set(map(_field_types, steps))) > 1 and not self.one_by_one:
            # The type of a batch depends on which members are in it, as only collating shows.
            return replace(self, one_by_one=True)._convert_concatenated(dataset)
        renamed = {old: next(self.names) for old in steps[0].schema.visible}
        step = Select(Concat(steps), {new: old for old, new in renamed.items()})
        return _Converted(step, map_leaves(renamed.__getitem__, structure))

    def _convert_stacked(self, dataset: Any) -> _Converted:
        members = list(map(self.convert, wrappers.members_of(dataset)))
        step = members[0].step
        for member in members[1:]:
            step = Join(step, member.step, member.step.schema.visible, by_key=False)
        structures = [member.structure for member in members]
        if isinstance(dataset.datasets, dict):
            return _Converted(step, dict(zip(dataset.datasets, structures, strict=True)))
        return _Converted(step, structures)


def _field_types(step: Step) -> tuple[object, ...]:
    fields = map(step.schema.fields.__getitem__, sorted(step.schema.visible))
    return tuple((each.kind, each.dtype) for each in fields)
