"""Tells what may hold paths or encoded items from what has been decoded."""

from typing import Any

import numpy as np

from stoker.batch.box import Box
from stoker.batch.field import Field

ENCODED = Box(form="encoded")


def is_decoded(row: Any) -> bool:
    return isinstance(row, np.ndarray) and (row.ndim >= 3 or row.dtype.kind in "fi")


def can_hold_items(field: Field) -> bool:
    """Whether a field's type is one that paths or encoded items are stored as."""
    run_of_bytes = field.dtype == np.uint8 and bool(field.shape) and field.kind != "item"
    return run_of_bytes or (
        field.dtype.kind in "OSUV" and not field.dtype.names and field.dtype.isbuiltin != 2
    )
