"""Checks the arguments that Stoker adds to PyTorch's loader, alone and together."""

import operator
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler, IterableDataset

from stoker.order.sampler import OrderSampler, find_rank
from stoker.table.stream import Stream

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader


def check(loader: "DataLoader[Any]") -> None:
    _check_choice("worker_method", loader.worker_method, ("process", "thread"))
    _check_choice("shard", loader.shard, (None, "equal", "exact"))
    _check_choice("on_error", loader.on_error, ("raise", "replace"))
    _check_choice("shuffle", loader._shuffle, (True, False, "block"))
    for name in ("threads", "num_batches", "world_size"):
        if (value := getattr(loader, name)) is not None and operator.index(value) < 1:
            raise ValueError(f"{name} must be positive, not {value}")
    if loader.rank is not None and loader.world_size is not None:
        find_rank(loader.rank, loader.world_size)
    if conflict := _conflict(loader):
        raise ValueError(conflict)


def _check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}")


def _conflict(loader: "DataLoader[Any]") -> str | None:
    """Why the arguments do not go together, if they do not."""
    shard, num_batches, sampler = loader.shard, loader.num_batches, loader._row_sampler
    weighted = loader.weights is not None
    replaces = loader.on_error == "replace"
    stream = isinstance(loader.dataset, Stream)
    iterable = isinstance(loader.dataset, IterableDataset)
    foreign_sampler = loader._sampler_given and not isinstance(sampler, OrderSampler)

    if replaces and shard == "exact":
        return "on_error='replace' would give some rows twice, but shard='exact' promises each once"
    if weighted and loader._shuffle == "block":
        return "weights draw rows at random, so they exclude shuffle='block'"
    if iterable and (weighted or replaces):
        return "weights and on_error='replace' need rows that can be picked: use stoker.open"
    if iterable and not stream and (shard or num_batches):
        return "shard and num_batches cannot steer an IterableDataset: use stoker.stream"
    if stream and shard == "equal" and not num_batches:
        return "a stream's length is unknown, so shard='equal' needs num_batches"
    if foreign_sampler and (weighted or num_batches):
        return "weights and num_batches choose the order, so they exclude sampler and batch_sampler"
    if foreign_sampler and shard and not isinstance(sampler, DistributedSampler):
        return "a given sampler is obeyed and never split again: leave out either it or shard"
    return None
