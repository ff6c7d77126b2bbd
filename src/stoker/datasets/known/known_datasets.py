"""Converts the well-known datasets of PyTorch, torchvision and Hugging Face to tables.

Only exact types are converted, since a subclass may have its own `__getitem__`.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from torch.utils import data

from stoker.batch import transport
from stoker.batch.box import positions
from stoker.batch.nested import map_leaves
from stoker.datasets.known import hugging_face, vision
from stoker.datasets.known.samples import DatasetOutput
from stoker.errors import NoFastPath
from stoker.formats.arrays import memory
from stoker.formats.options import Options
from stoker.query.step import Step
from stoker.steps.concat import Concat
from stoker.steps.join import Join
from stoker.steps.select import Select
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.table.table import Table

Converted = tuple[Step, Any]  # a step, and its fields as `default_collate` would arrange them


def as_table(dataset: Any, one_by_one: bool = False) -> Table:
    """Returns a table that gives the same batches as the dataset, or raises `NoFastPath`.

    With `one_by_one`, its rows are the dataset's own samples, for a `collate_fn`.
    """
    try:
        step, structure = _convert(dataset, _field_names(), one_by_one)
    except NoFastPath:
        raise
    except Exception as error:  # the loader falls back to indexing the dataset, as PyTorch does
        reason = f"it could not be read as a table ({type(error).__name__}: {error})"
        raise NoFastPath(reason) from error
    return Table(step, DatasetOutput(structure))


def skips_bad_rows(dataset: Any) -> bool:
    """Whether a known dataset, or one inside it, gives another row in place of a bad one."""
    inner = [dataset.dataset] if type(dataset) is data.Subset else getattr(dataset, "datasets", ())
    inner = inner.values() if isinstance(inner, dict) else inner
    return vision.skips_bad_images(dataset) or any(map(skips_bad_rows, inner))


def _field_names() -> Iterator[str]:
    return map(str, count())


def _convert(dataset: Any, names: Iterator[str], one_by_one: bool) -> Converted:
    """Converts a dataset, and any that it wraps, to a step and the structure of its batches.

    Each field takes the next of `names`, so that the fields of stacked datasets do not clash.
    """
    kind = type(dataset)
    if kind is data.TensorDataset:
        return _convert_tensors(dataset, names, one_by_one)
    if kind is data.Subset:
        return _convert_subset(dataset, names, one_by_one)
    if kind is data.ConcatDataset:
        return _convert_concat(dataset, names, one_by_one)
    if kind is data.StackDataset:
        return _convert_stack(dataset, names, one_by_one)
    if vision.is_vision_dataset(dataset):
        image, label = next(names), next(names)
        return vision.convert(dataset, image, label, one_by_one), [image, label]
    if hugging_face.is_dataset(dataset):
        return hugging_face.convert(dataset, names, one_by_one)
    raise NoFastPath(f"{kind.__name__} is not a known dataset")


def _convert_tensors(dataset: Any, names: Iterator[str], one_by_one: bool) -> Converted:
    if one_by_one:  # its samples are views of its tensors, which a `collate_fn` may rely on
        raise NoFastPath("the loader has a collate_fn")
    if not dataset.tensors or not all(map(transport.is_plain, dataset.tensors)):
        raise NoFastPath("its tensors are not plain ones on the CPU")
    arrays = {next(names): tensor for tensor in dataset.tensors}
    return Stored(memory.open_source(arrays, Options())), list(arrays)


def _convert_subset(dataset: Any, names: Iterator[str], one_by_one: bool) -> Converted:
    step, structure = _convert(dataset.dataset, names, one_by_one)
    indices = np.asarray(dataset.indices)
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        raise NoFastPath("the indices of its Subset are not ints")
    return Subset(step, positions(indices, step.schema.length)), structure


def _convert_concat(dataset: Any, names: Iterator[str], one_by_one: bool) -> Converted:
    # Each part counts its fields from 0, so that matching fields get the same name.
    parts = [_convert(part, _field_names(), one_by_one) for part in dataset.datasets]
    steps, structures = zip(*parts, strict=True)
    if hugging_face.have_different_formats(steps):  # a batch's first sample then decides its type
        raise NoFastPath("the parts of its ConcatDataset are in different formats")
    kinds = {tuple(field.kind for field in step.schema.fields.values()) for step in steps}
    if len(kinds) > 1 and not one_by_one:  # some give arrays, and some Python objects
        return _convert_concat(dataset, names, True)
    alike = all(structure == structures[0] for structure in structures)
    sizes = np.cumsum([step.schema.length for step in steps]).tolist()
    if not alike or sizes != dataset.cumulative_sizes:
        raise NoFastPath("the parts of its ConcatDataset differ")
    renamed = {old: next(names) for old in steps[0].schema.visible}
    step = Select(Concat(steps), {new: old for old, new in renamed.items()})
    return step, map_leaves(renamed.__getitem__, structures[0])


def _convert_stack(dataset: Any, names: Iterator[str], one_by_one: bool) -> Converted:
    named = isinstance(dataset.datasets, dict)
    parts = dataset.datasets.values() if named else dataset.datasets
    steps, structures = zip(*[_convert(part, names, one_by_one) for part in parts], strict=True)
    step = steps[0]
    for other in steps[1:]:
        step = Join(step, other, other.schema.visible, by_key=False)
    if named:
        return step, dict(zip(dataset.datasets, structures, strict=True))
    return step, list(structures)
