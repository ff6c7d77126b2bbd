"""Chooses an epoch's workers, and makes the draws that PyTorch does when it starts them."""

import torch

from stoker.batch import generators
from stoker.datasets.fetcher import Fetcher
from stoker.datasets.plain import PlainFetcher
from stoker.loader.fetchers import is_table_or_stream
from stoker.loader.pinning import pinner_for
from stoker.loader.state.epoch import Epoch
from stoker.loader.workers.processes import PersistentWorkers, Processes
from stoker.loader.workers.threads import Threads
from stoker.loader.workers.workers import WorkerOptions, Workers

_DRAWN_BY_PYTORCH = 0  # a base seed that is unknown. A resumed epoch need only know not to draw it.


def choose_workers(epoch: Epoch, fetcher: Fetcher, persistent: PersistentWorkers) -> Workers:
    config = epoch.config
    options = WorkerOptions(
        number=config.num_workers,
        prefetch=config.prefetch_factor or 2,
        timeout=config.timeout,
        init=config.worker_init_fn,
        context=config.multiprocessing_context,
        # Elsewhere little is gained, and a saved position would not be exact.
        in_order=config.in_order or not isinstance(fetcher, PlainFetcher),
        generator=_draw_as_pytorch_does(epoch, fetcher, persistent),
        pinner=pinner_for(config.pin_memory, config.device, not fetcher.traits.hides_tensors),
    )
    if not config.has_processes:
        return Threads(options)
    return Processes(options, persistent if config.persistent_workers else None)


def _draw_as_pytorch_does(
    epoch: Epoch, fetcher: Fetcher, persistent: PersistentWorkers
) -> torch.Generator | None:
    """Do as PyTorch's `iter()`: start the sampler, draw a base seed, and for workers restart it.

    Returns the generator from which the PyTorch loader behind the workers draws their base seed.
    """
    config, schedule, seeds = epoch.config, epoch.schedule, epoch.seeds
    draws = config.seed is None and seeds.base is None
    if draws and config.iterable and not is_table_or_stream(config.dataset):
        seeds.base = _DRAWN_BY_PYTORCH
        return config.generator
    if schedule is not None:
        schedule.restart()
    generator = None
    if draws:
        if config.has_processes and not is_table_or_stream(config.dataset):
            # From this copy the workers get the very seeds that PyTorch's would.
            generator = (config.generator or torch.default_generator).clone_state()
        seeds.base = generators.draw_seed(config.generator)
    starts_workers = config.num_workers and persistent.loader is None
    if schedule is not None and starts_workers and (draws or isinstance(fetcher, PlainFetcher)):
        schedule.restart()
    if generator is None and (config.num_workers or config.iterable):
        generator = torch.Generator().manual_seed(epoch.workers_seed())
    return generator
