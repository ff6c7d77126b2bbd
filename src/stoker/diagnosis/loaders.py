"""Inspects any loader, Stoker's or PyTorch's, and copies it for experiments."""

import copy
import multiprocessing
from contextlib import suppress
from typing import Any

from torch.utils import data

from stoker.datasets.fetcher import Traits
from stoker.loader.fetchers import choose_fetcher, fetch_options
from stoker.loader.loader import DataLoader, config_of

_CHANGED_BY_AN_EPOCH = {
    "sampler",
    "batch_sampler",
    "generator",
    "_checkpointer",
    "_meter",
    "_resources",
}


def reads_a_table(loader: Any) -> bool:
    """Whether it is Stoker's, over a table, a stream or a Dataset that it reads as a table."""
    return _traits(loader).takes_rows


def needs_no_workers(loader: Any) -> bool:
    """Whether it is Stoker's, and makes its batches without any of the user's code."""
    return not _traits(loader).runs_users_code


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def fetches_single_rows(loader: Any) -> bool:
    """Whether its rows come from `__getitem__`, the only place where results are kept."""
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return not getattr(dataset, "__getitems__", None)


def is_sequential(loader: Any) -> bool:
    return isinstance(loader.sampler, data.SequentialSampler)


def has_length(loader: Any) -> bool:
    with suppress(Exception):
        return len(loader) >= 0
    return False


def has_worker_threads(loader: Any) -> bool:
    return loader.num_workers > 0 and getattr(loader, "worker_method", None) == "thread"


def has_worker_processes(loader: Any) -> bool:
    return loader.num_workers > 0 and not has_worker_threads(loader)


def spawns(loader: Any) -> bool:
    """Whether its workers start in another way than by a fork."""
    default = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    return getattr(loader.multiprocessing_context, "_name", default) != "fork"


def copy_of(loader: Any, workers: int | None = None, threads: bool = False) -> Any:
    """Returns a copy of the loader that shares its dataset, with other workers if they are given.

    The copy neither pins nor moves batches, since a fork cannot use the GPU.
    """
    clone = copy.copy(loader)
    state = vars(clone)  # PyTorch forbids setting some of these as attributes
    state |= _own_state(clone)
    state.update(_iterator=None, pin_memory=False)
    if "device" in state:
        state["device"] = None
    if workers:
        state.update(num_workers=workers, prefetch_factor=loader.prefetch_factor or 2)
    elif workers == 0:
        state.update(num_workers=0, prefetch_factor=None, timeout=0, persistent_workers=False)
        state["_DataLoader__multiprocessing_context"] = None
    if not isinstance(clone, DataLoader):
        return _on_threads(clone) if threads else clone
    if threads or workers:
        clone.worker_method = "thread" if threads else "process"
    clone._accelerated = False
    return clone


def _traits(loader: Any) -> Traits:
    if not isinstance(loader, DataLoader):
        return Traits()
    config = config_of(loader)
    return choose_fetcher(config, fetch_options(config), None).traits


def _own_state(loader: Any) -> dict[str, Any]:
    """Returns deep copies of what an epoch would change, where possible. No dataset is copied."""
    sampled = [getattr(loader.sampler, name, None) for name in ("data_source", "dataset")]
    memo = {id(dataset): dataset for dataset in (loader.dataset, *sampled)}
    state = vars(loader)
    copies = {}
    for name in state.keys() & _CHANGED_BY_AN_EPOCH:
        with suppress(Exception):
            copies[name] = copy.deepcopy(state[name], memo)
    return copies


def _on_threads(loader: Any) -> DataLoader[Any]:
    """Rebuilds a PyTorch loader as Stoker's, since PyTorch's workers cannot be threads."""
    if is_iterable(loader):
        batching = {"batch_size": loader.batch_size}
    elif loader.batch_sampler:
        batching = {"batch_sampler": loader.batch_sampler}
    else:
        batching = {"sampler": loader.sampler, "batch_size": None}
    return DataLoader(
        loader.dataset,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_method="thread",
        **batching,
    )
