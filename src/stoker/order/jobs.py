"""Jobs, which say what to fetch for one batch or for several consecutive ones."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.arrays import Ints, Keys
from stoker.batch.values import Batch


@dataclass(slots=True, eq=False)
class RowJob:
    """The row numbers of one or more batches, which are read together."""

    rows: Ints
    cuts: list[int]  # where each batch starts, and where the last ends
    keys: Keys | None = None  # each row's random key, if anything needs one
    single: bool = False  # each batch is one row, without a batch axis
    given: Batch | None = None  # for a stream, the values that `rows` index

    @property
    def batch_count(self) -> int:
        return len(self.cuts) - 1

    @property
    def index(self) -> Any:
        """What a sampler would yield for this job, which must be of one batch."""
        return int(self.rows[0]) if self.single else self.rows.tolist()

    @property
    def key(self) -> np.uint64 | None:
        """The random key of the first batch as a whole."""
        return None if self.keys is None or not len(self.keys) else self.keys[0]

    def split(self) -> list["RowJob"]:
        """Return a job for each batch."""
        return [
            RowJob(
                self.rows[start:stop],
                [0, stop - start],
                None if self.keys is None else self.keys[start:stop],
                self.single,
                self.given,
            )
            for start, stop in pairwise(self.cuts)
        ]


@dataclass(slots=True, eq=False)
class IndexJob:
    """One batch, by whatever a sampler has yielded for it: a list, a slice, a dict or a name."""

    index: Any
    key: np.uint64 | None = None


Job = RowJob | IndexJob


def row_numbers(index: Any, batched: bool) -> Ints | None:
    """Return a sampler's index as row numbers, or None unless it plainly is some.

    Those are a sequence of ints from 0 up, or for a loader without batches one such int.
    """
    try:
        rows = np.asarray(index)
    except (TypeError, ValueError, RuntimeError):  # it is ragged, or a tensor on a GPU
        return None
    if rows.dtype.kind not in "iu" or rows.ndim != int(batched) or not rows.size:
        return None
    rows = rows.astype(np.int64).reshape(-1)
    return rows if rows.min() >= 0 else None
