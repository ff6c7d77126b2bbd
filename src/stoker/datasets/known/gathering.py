"""Gathers the batches of a `TensorDataset`, or of PyTorch's wrappers of some, from its tensors.

Without workers, a batch is gathered when it is due. Training loops write to such tensors, also
through NumPy, and checking a batch that was read ahead would take longer than gathering it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers, values
from stoker.batch.box import positions
from stoker.batch.nested import leaves, map_leaves
from stoker.batch.tensors import from_tensor, to_torch
from stoker.batch.transport import is_plain
from stoker.datasets.fetcher import (
    Fetcher,
    FetchOptions,
    Finished,
    Read,
    ReadCost,
    Traits,
    Unfinished,
)
from stoker.datasets.known.wrappers import members_of, rows_in_parent, runs_by_member
from stoker.datasets.plain import PlainFetcher
from stoker.errors import NoFastPath
from stoker.order.jobs import Job, RowJob
from stoker.runtime.notices import Notices
from stoker.runtime.threads import ThreadPool

_SHORT_ROW = 1024  # bytes, below which a batch gains nothing from a recycled buffer
_LONG_ROW = 1 << 14  # bytes, below which one thread copies a row sooner than PyTorch indexes it

Take = Callable[[Array, Ints], Any]  # copies long rows, which are in range


class GatheringFetcher(Fetcher):
    """What cannot be gathered is fetched by sample, which gives the batch or PyTorch's error."""

    def __init__(self, dataset: Any, options: FetchOptions) -> None:
        self.dataset = dataset
        self._plain = PlainFetcher(dataset, options)
        self._can_gather = True
        try:
            first_row = gather(dataset, ints([0]), values.take)
        except Exception as error:
            raise NoFastPath("it has no rows of plain tensors on the CPU") from error
        read_cost = None
        if options.has_workers:
            row_bytes = sum(array.nbytes for array in leaves(first_row))
            read_cost = ReadCost(
                row_bytes + 8, row_effort=0, joins_batches=True, reads_jobs_together=False
            )
        self.traits = Traits(read_cost, takes_rows=True, runs_users_code=False)

    def reads(self, jobs: Iterator[Job], pool: ThreadPool, notices: Notices) -> Iterator[Read]:
        return (partial(self._read, job) for job in jobs)

    def _read(self, job: Job) -> list[Finished | Unfinished]:
        if not isinstance(job, RowJob):
            return [Unfinished(job)]
        with suppress(Exception):
            arrays = gather(self.dataset, job.rows, values.take)
            return [Finished(map_leaves(partial(_cut, *cut), arrays)) for cut in pairwise(job.cuts)]
        return list(map(Unfinished, job.split()))

    def finish(self, job: Job, so_far: Any) -> Any:
        if isinstance(job, RowJob) and self._can_gather:
            try:
                return map_leaves(to_torch, gather(self.dataset, job.rows, _take_on_torchs_threads))
            except Exception as error:
                self._can_gather = not isinstance(error, NoFastPath)  # which would come again
        return self._plain.finish(job, None)

    def check_row(self, job: Job, slot: int, row: int) -> None:
        self._plain.check_row(job, slot, row)


def gather(dataset: Any, rows: Ints, take: Take) -> Any:
    """Return as arrays what `default_collate` makes of these rows."""
    kind = type(dataset)
    if "__getitems__" in vars(dataset):
        raise NoFastPath("it was given a __getitems__")
    if kind is data.TensorDataset:
        return [_gather_tensor(tensor, rows, take) for tensor in dataset.tensors]
    if kind is data.Subset:
        return gather(dataset.dataset, rows_in_parent(dataset.indices, rows), take)
    if kind is data.ConcatDataset:
        return _gather_concatenated(dataset, rows, take)
    if kind is data.StackDataset:
        batches = [gather(member, rows, take) for member in members_of(dataset)]
        is_named = isinstance(dataset.datasets, dict)
        return dict(zip(dataset.datasets, batches, strict=True)) if is_named else batches
    raise NoFastPath("it holds more than tensors")


def _gather_tensor(tensor: torch.Tensor, rows: Ints, take: Take) -> Any:
    if type(tensor) is not torch.Tensor:
        raise NoFastPath("it holds more than tensors")
    try:
        array = tensor.numpy()
    except TypeError:  # for bfloat16, but also for a tensor that is sparse or on a GPU
        if not is_plain(tensor):
            raise
        array = from_tensor(tensor)
    if not array.flags.c_contiguous:
        return np.ascontiguousarray(array[rows])
    if array.nbytes < _SHORT_ROW * len(array):
        return array.take(rows, 0)
    return take(array, positions(rows, len(array)))


def _take_on_torchs_threads(array: Array, rows: Ints) -> Array:
    """They share a copy this short, for which Stoker's threads would take too long to wake."""
    if array.nbytes < _LONG_ROW * len(array):
        return values.as_array(values.take(array, rows))
    out = buffers.empty((len(rows), *array.shape[1:]), array.dtype)
    torch.index_select(to_torch(array), 0, torch.from_numpy(rows), out=to_torch(out))
    return out


def _gather_concatenated(concat: Any, rows: Ints, take: Take) -> Any:
    order = rows.argsort()
    most = len(rows) // 2 + 1
    runs = list(islice(runs_by_member(concat.cumulative_sizes, rows[order]), most + 1))
    if len(runs) > most:
        raise NoFastPath("its members have too few of the rows each to gain anything")
    batches = [gather(concat.datasets[number], run, take) for number, run in runs]
    return _merged(batches, order)


def _merged(batches: list[Any], order: Ints) -> Any:
    """Join batches, with row `i` going to `order[i]`. Raises unless their arrays are alike."""
    first = batches[0]
    if isinstance(first, np.ndarray):
        return _merged_arrays(batches, order)
    if isinstance(first, dict):
        return {key: _merged([batch[key] for batch in batches], order) for key in first}
    return [_merged(list(column), order) for column in zip(*batches, strict=True)]


def _merged_arrays(arrays: list[Array], order: Ints) -> Array:
    first = arrays[0]
    if first.nbytes < _SHORT_ROW * len(first):
        return np.concatenate(arrays, casting="no").take(order.argsort(), 0)
    out, start = buffers.empty((len(order), *first.shape[1:]), first.dtype), 0
    for array in arrays:
        if array.dtype != out.dtype or array.shape[1:] != out.shape[1:]:
            raise NoFastPath("the members of its ConcatDataset differ")
        out[order[start : start + len(array)]] = array
        start += len(array)
    return out


def _cut(start: int, stop: int, array: Array) -> Any:
    return to_torch(array[start:stop])
