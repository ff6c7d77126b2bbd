"""Checks the arguments that Stoker adds to PyTorch's loader."""

import operator
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from stoker.loader.config import LoaderConfig
from stoker.order.sampler import OrderSampler, find_rank
from stoker.streams.stream import Stream


def check(config: LoaderConfig) -> None:
    """Raises if the arguments that Stoker adds are wrong, alone or together."""
    _check_choice("worker_method", config.worker_method, ("process", "thread"))
    _check_choice("shard", config.shard, (None, "equal", "exact"))
    _check_choice("on_error", config.on_error, ("raise", "replace"))
    _check_choice("shuffle", config.shuffle, (True, False, "block"))
    for name in ("threads", "num_batches", "world_size", "max_tokens"):
        if (value := getattr(config, name)) is not None and operator.index(value) < 1:
            raise ValueError(f"{name} must be positive, not {value}")
    if config.rank is not None and config.world_size is not None:
        find_rank(config.rank, config.world_size)
    if conflict := _conflict(config):
        raise ValueError(conflict)


def check_ranks(config: LoaderConfig) -> None:
    """Raises unless the rank that was given is used. Until an epoch, Accelerate may set `shard`."""
    if config.shard or isinstance(config.row_sampler, DistributedSampler):
        return
    remedy = "Pass shard='equal' for training or shard='exact' for evaluation."
    if config.sampler_given or (config.iterable and not isinstance(config.dataset, Stream)):
        remedy = "A sampler or an IterableDataset of your own must split them: leave both out."
    raise ValueError(f"rank and world_size split no rows without shard. {remedy}")


def _check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, not {value!r}")


def _conflict(config: LoaderConfig) -> str | None:
    """Returns why the arguments do not go together, or None if they do."""
    shard, num_batches, sampler = config.shard, config.num_batches, config.row_sampler
    weighted = config.weights is not None
    replaces = config.on_error == "replace"
    stream = isinstance(config.dataset, Stream)
    iterable = isinstance(config.dataset, IterableDataset)
    foreign_sampler = config.sampler_given and not isinstance(sampler, OrderSampler)

    if config.max_tokens and config.by_length is None:
        return "max_tokens counts the tokens of a field: name it in by_length"
    if config.by_length is not None:
        if iterable:
            return "by_length needs the lengths of all rows: use stoker.open, or .pack the stream"
        if weighted or num_batches or foreign_sampler or config.shuffle == "block":
            others = "weights, num_batches, shuffle='block', sampler and batch_sampler"
            return f"by_length chooses the order, so it excludes {others}"
        if not config.batched:
            return "by_length makes batches, so it needs a batch_size or max_tokens"
    if replaces and shard == "exact":
        return "on_error='replace' would give some rows twice, but shard='exact' promises each once"
    if weighted and config.shuffle == "block":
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
