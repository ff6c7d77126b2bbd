"""Gives the Trainer's collator a table's rows as it would get those of a `datasets.Dataset`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, DType
from stoker.batch.field import Field
from stoker.batch.tensors import numpy_type
from stoker.errors import DataError
from stoker.table.chain import Chain

Collator = Callable[[Any], Any]


def is_default(collator: Collator) -> bool:
    transformers = sys.modules["transformers"]
    return collator in (transformers.default_data_collator, transformers.DefaultDataCollator())


def as_default_collator_would(table: Chain, model: torch.nn.Module) -> Chain | None:
    """Return a table whose batches are the default collator's, or None if that needs Python."""
    fields = {name: field for name, field in table.fields.items() if field.kind != "text"}
    label = next((name for name in ("label", "label_ids") if name in table.fields), None)
    if not all(map(_forms_tensor, fields.values())):
        return None
    names = {name: name for name in fields if name not in ("label", "label_ids")}
    floats = _float_type_of(model)
    dtypes = {name: _collated_type(fields[name], floats) for name in names}
    if label is not None and "labels" not in names:
        if label not in fields:
            message = "a label must be a number, and this is text. Number it with .lookup."
            raise DataError(message, field=label)
        # The collator looks for an int in a `label` itself, and at the start of `label_ids`.
        field, depth = fields[label], int(label == "label_ids")
        is_class = field.dtype.kind in "biu" and len(field.shape) <= depth
        names["labels"] = label
        dtypes["labels"] = np.dtype(np.int64 if is_class else np.float32)
    table = table.select(names)
    casts = {name: dtype for name, dtype in dtypes.items() if dtype != table.fields[name].dtype}
    return table.cast(casts) if casts else table


def is_from_hugging_face(collator: Collator) -> bool:
    """Whether it is one of their collators, or derives from one."""
    collator = collator.func if isinstance(collator, partial) else collator
    modules = (getattr(each, "__module__", None) for each in (collator, *type(collator).__mro__))
    return any(str(name).partition(".")[0] in ("transformers", "trl") for name in modules)


def for_rows_of_table(collator: Collator, model: torch.nn.Module) -> Collator:
    return _OnLists(collator, _float_type_of(model)) if is_from_hugging_face(collator) else collator


def _forms_tensor(field: Field) -> bool:
    return field.dtype.kind not in "OSU" and (field.stacked or not field.ragged)


def _float_type_of(model: torch.nn.Module) -> DType | None:
    return next((numpy_type(x.dtype) for x in model.parameters() if x.is_floating_point()), None)


def _collated_type(values: Field | Array | np.generic, model_floats: DType | None) -> DType:
    """The type that Python's numbers would get. Pixels, and floats that suit the model, stay."""
    dtype = values.dtype
    if dtype.kind in "iu" and not (dtype == np.uint8 and len(values.shape) > 1):
        return np.dtype(np.int64)
    is_kept = dtype.kind != "f" or (model_floats is not None and dtype == model_floats)
    return dtype if is_kept else np.dtype(np.float32)


@dataclass(frozen=True)
class _OnLists:
    """Some collators join lists with `+`, and all take their types from Python's numbers."""

    collator: Collator
    model_floats: DType | None

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        return self.collator([self._plain(row) for row in rows])

    def _plain(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._plain(item) for name, item in value.items()}
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            return [self._plain(item) for item in value]
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if value.ndim <= 1 or (dtype := _collated_type(value, self.model_floats)) == np.int64:
            return value.tolist()
        return value.astype(dtype, copy=False)  # as lists, images and spectra would be too slow
