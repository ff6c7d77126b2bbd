"""Puts a `Fetcher` between PyTorch's loader and a Dataset of the user's own, unseen by either."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import Dataset, default_collate, get_worker_info

from stoker.batch.collation import collate, collate_to_send, map_tensors
from stoker.batch.shared_slots import SharedSlots
from stoker.datasets.lifting.fetcher import Collated, Fetcher, can_fetch
from stoker.loader.config import LoaderConfig
from stoker.runtime.threads import ThreadPool


def fetcher_for(config: LoaderConfig, kept: dict[Any, Any]) -> Fetcher | None:
    """Returns the loader's fetcher, or None if its dataset must be read as it is.

    Worker threads get no fetcher: they share the global random generators, and a lifted batch
    takes all of its draws from those at once.
    """
    on_threads = config.num_workers and config.worker_method != "process"
    if not config.optimizes or not config.batched or on_threads or not can_fetch(config.dataset):
        return None
    collates, fetcher = config.collate_fn in (collate, default_collate), kept.get("fetcher")
    if fetcher is None or fetcher.collates != collates:
        fetcher = kept["fetcher"] = Fetcher(config.dataset, collates)
    return fetcher


@dataclass
class FetchedDataset(Dataset[Any]):
    """Stands in for the user's dataset, `collate_fn` and `worker_init_fn` in PyTorch's loader.

    `pool` has the threads for fetching in the main process. `slots` is the shared memory through
    which worker processes send their batches.
    """

    fetcher: Fetcher
    collate_fn: Callable[[Any], Any]
    init: Callable[[int], None] | None
    pool: ThreadPool | None
    slots: SharedSlots | None

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        fetch = partial(self.fetcher.fetch, indices)
        return fetch() if self.pool is None else self.pool.run(fetch)

    def collate(self, fetched: Any) -> Any:
        info = get_worker_info() if self.slots else None
        if not self.fetcher.collates:
            return self.fetcher.hooks.copy_of(self.collate_fn)(fetched)
        if not isinstance(fetched, Collated):
            return collate_to_send(fetched) if info else collate(fetched)
        if info is None or self.slots is None:
            return fetched.batch
        return map_tensors(partial(self.slots.for_sending, info.id), fetched.batch)

    def start(self, worker_id: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self.fetcher.dataset)
        if self.init is not None:
            self.init(worker_id)
