"""Writes remedies: code that the user can paste, in which `loader` is the slow loader.

Each keeps the user's own dataset. One that makes a loader is tried before it is shown.
"""

import os
from collections.abc import Collection
from typing import Any

from torch.utils import data

from stoker.batch.collation import collate
from stoker.diagnosis.loaders import has_worker_threads, is_iterable
from stoker.loader.loader import DataLoader
from stoker.order.torch_samplers import is_permutation
from stoker.runtime import machine

_DEFAULT_COLLATES = (data.default_collate, data.default_convert, collate)
# The arguments that are passed on unless they have these values.
_DEFAULTS = {"drop_last": False, "pin_memory": False, "generator": None, "worker_init_fn": None}
_WORKER_DEFAULTS = {
    "persistent_workers": False,
    "prefetch_factor": 2,
    "multiprocessing_context": None,
    "timeout": 0,
    "in_order": True,
}
_STOKER_DEFAULTS = dict.fromkeys(("seed", "threads", "device", "shard", "rank", "world_size"))
_STOKER_DEFAULTS |= dict.fromkeys(("weights", "num_batches", "by_length", "max_tokens"))

_SPLIT_FILES = """\
import torch
def own_files(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.{name} = info.dataset.{name}[worker :: info.num_workers]
"""
_READER = """\
import copy, stoker
def read(path, dataset=loader.dataset):
    one_file = copy.copy(dataset)
    one_file.{name} = [type(dataset.{name}[0])(path)]
    yield from one_file
stream = stoker.stream(loader.dataset.{name}, reader=read)
"""


def makes_a_loader(remedy: str) -> bool:
    """Whether a remedy is code that can be tried, and not only advice."""
    return "\nloader = " in remedy


def withdrawn(remedy: str, reason: str) -> str:
    """Returns the remedy as comments, so that pasting it changes nothing."""
    return "\n".join(f"# {line}" for line in (reason, *remedy.splitlines()))


def changed_import(loader: Any) -> str:
    """Returns code for Stoker's loader with the same arguments."""
    return _new_loader("stoker", _arguments(loader, loader.num_workers))


def with_workers(loader: Any, workers: int, threads: bool) -> str:
    """Returns code for the same loader with other workers."""
    arguments = _arguments(loader, workers) | {"num_workers": workers}
    arguments.pop("worker_method", None)
    if threads:
        arguments.pop("multiprocessing_context", None)
        arguments["worker_method"] = "'thread'"
    return _new_loader(
        "stoker" if threads or isinstance(loader, DataLoader) else "torch", arguments
    )


def for_stream(loader: Any, opened: Collection[str], is_unsplit: bool) -> list[str]:
    """Returns ways to read each part of an `IterableDataset` once, the most promising first.

    With `is_unsplit`, its workers all read everything. The last way then is safe in any case.
    """
    remedies, name = [], _attribute_with(loader.dataset, opened)
    if name is not None and (files := len(getattr(loader.dataset, name))) > 1:
        workers = min(max(loader.num_workers, machine.cpus()), files)
        arguments = _arguments(loader, workers)
        if loader.worker_init_fn is None:
            split = _new_loader("torch", arguments | {"worker_init_fn": "own_files"})
            remedies.append(_SPLIT_FILES.format(name=name) + split.partition("\n")[2])
        streamed = _new_loader("stoker", arguments | {"dataset": "stream"})
        remedies.append(_READER.format(name=name) + streamed.partition("\n")[2])
    # A lone worker at least reads while the model trains.
    return remedies + [with_workers(loader, 1, False)] * (is_unsplit or not loader.num_workers)


def _attribute_with(dataset: Any, opened: Collection[str]) -> str | None:
    """Returns the name of the dataset's list of files, if it has one that it has read from."""
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, list | tuple) and all(isinstance(x, str | os.PathLike) for x in value):
            if any(os.path.abspath(path) in opened for path in value):
                return str(name)
    return None


def _new_loader(library: str, arguments: dict[str, Any]) -> str:
    (_, dataset), *keywords = arguments.items()
    listed = ", ".join([dataset, *(f"{name}={value}" for name, value in keywords)])
    module = "torch.utils.data" if library == "torch" else library
    return f"import {library}\nloader = {module}.DataLoader({listed})"


def _arguments(loader: Any, workers: int) -> dict[str, Any]:
    """The code for each argument of a loader like this one, with so many workers."""
    arguments = {"dataset": "loader.dataset", **_batching(loader)}
    defaults: dict[str, Any] = _DEFAULTS | (
        _WORKER_DEFAULTS if workers and loader.num_workers else {}
    )
    if isinstance(loader, DataLoader):
        defaults |= _STOKER_DEFAULTS | {"on_error": "raise", "optimize": True}
    for name, default in defaults.items():
        value = getattr(loader, name, default)
        if value is not default and not (isinstance(value, int | str) and value == default):
            arguments[name] = repr(value) if isinstance(value, int | str) else f"loader.{name}"
    if loader.collate_fn not in _DEFAULT_COLLATES:
        arguments["collate_fn"] = "loader.collate_fn"
    if workers:
        arguments["num_workers"] = workers
    if workers and has_worker_threads(loader):
        arguments["worker_method"] = "'thread'"
    return arguments


def _batching(loader: Any) -> dict[str, Any]:
    size, sampler = {"batch_size": loader.batch_size}, loader.sampler
    if isinstance(loader, DataLoader) and not loader._sampler_given:
        return size | ({"shuffle": repr(loader._shuffle)} if loader._shuffle else {})
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_sampler": "loader.batch_sampler"}
    is_whole = getattr(sampler, "data_source", None) is loader.dataset
    if is_iterable(loader) or (is_whole and type(sampler) is data.SequentialSampler):
        return size
    if is_whole and is_permutation(sampler) and sampler.generator is loader.generator:
        return size | {"shuffle": True}
    return size | {"sampler": "loader.sampler"}
