"""Chooses the fetcher for a loader's data."""

import torch

from stoker.datasets.fetcher import Fetcher, FetchOptions
from stoker.datasets.known import fetcher as known
from stoker.datasets.lifting import fetcher as lifting
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.tables import TableFetcher
from stoker.errors import NoFastPath
from stoker.loader.config import LoaderConfig
from stoker.media.item_cache import ItemCache
from stoker.streams.stream import Stream
from stoker.table.table import Table


def choose_fetcher(
    config: LoaderConfig, options: FetchOptions, previous: Fetcher | None
) -> Fetcher:
    """Return the quickest fetcher that gives the right batches. `previous` is the last epoch's."""
    dataset = config.dataset
    if is_table_or_stream(dataset):
        return TableFetcher.of(dataset, options)
    if not options.optimize:
        return PlainFetcher(dataset, options, "optimize is off")
    if not options.batched:
        return PlainFetcher(dataset, options, "the loader has batch_size=None")
    try:
        return known.fetcher_for(dataset, options, previous)
    except NoFastPath as obstacle:
        return lifting.fetcher_for(dataset, options, str(obstacle), previous)


def is_table_or_stream(dataset: object) -> bool:
    """Whether it is a table or a stream. A subclass may have a `__getitem__` of its own."""
    return type(dataset) in (Table, Stream)


def fetch_options(
    config: LoaderConfig, knows_order: bool = False, items: ItemCache | None = None
) -> FetchOptions:
    has_seed, processes = config.seed is not None, config.has_processes
    threads = config.num_workers > 0 and not processes
    # In a lone process without a seed, a generator that a table's code keeps just runs on.
    seeds_own = is_table_or_stream(config.dataset) and (
        has_seed or processes or config.ranks[1] > 1
    )
    return FetchOptions(
        collate_fn=config.collate_fn,
        batched=config.batched,
        optimize=config.optimizes,
        processes=processes,
        threads=threads,
        has_worker_init=config.num_workers > 0 and config.worker_init_fn is not None,
        # Threads share the global generators, so those cannot be seeded for each batch.
        seeds_global_generators=has_seed and not threads,
        seeds_own_generators=seeds_own,
        knows_order=knows_order,
        items=items,
        shuffles_blocks=getattr(config.row_sampler, "shuffle", None) == "block",
        scales_on_device=config.device is not None and torch.device(config.device).type != "cpu",
    )
