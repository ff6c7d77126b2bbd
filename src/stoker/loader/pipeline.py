"""The way through an epoch: from the order to jobs, through the runner, and onto the device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice, repeat
from operator import attrgetter
from typing import Any

import torch

from stoker.datasets.fetcher import Fetcher, FetchOptions
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.tables import TableFetcher
from stoker.loader import device, repeats
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.caches import fill_caches
from stoker.loader.config import LoaderConfig
from stoker.loader.fetchers import choose_fetcher, fetch_options, is_table_or_stream
from stoker.loader.read_ahead import ReadAhead
from stoker.loader.resources import Resources
from stoker.loader.runner import Runner
from stoker.loader.starting import choose_workers
from stoker.loader.state.epoch import Epoch
from stoker.loader.streams import stream_batches
from stoker.media.item_cache import ItemCache, PassSize
from stoker.order.given_samplers import stateful
from stoker.order.sampler_schedule import SamplerSchedule
from stoker.order.schedules import Schedule
from stoker.runtime.threads import ThreadPool


def start_batches(epoch: Epoch, resources: Resources, stack: ExitStack) -> Iterator[Any]:
    """Return the batches that an epoch still has, with a `Failure` for each that raises.

    `stack` takes all that must stop with the epoch.
    """
    config, schedule = epoch.config, epoch.schedule
    if schedule is None:
        options = fetch_options(config)
    else:
        resources.items = ItemCache.of(config.dataset)
        options = fetch_options(config, schedule.is_known_ahead, resources.items)
    fetcher = resources.fetcher = _fetcher_for(config, options, resources)
    workers = choose_workers(epoch, fetcher, resources.workers)
    pool = stack.enter_context(ThreadPool(config.threads))
    runner = Runner(pool, workers, stack, resources.notices)

    if schedule is not None:
        if resources.items is not None and fetcher.traits.keeps_items:
            rows = (schedule.length or 0) * schedule.batch_size
            measure = partial(_measure_pass, config.dataset, rows)
            resources.items.begin_pass(measure, config.has_processes)
        batches = _scheduled_batches(epoch, schedule, fetcher, runner)
    elif isinstance(fetcher, TableFetcher):
        batches = stream_batches(epoch, fetcher, runner, resources)
    else:
        assert isinstance(fetcher, PlainFetcher)
        batches = _iterable_batches(epoch, fetcher, runner)

    if config.device is None:
        return batches
    # A dataset's own state would count a batch that was taken ahead as handed out.
    ahead = stateful(config.dataset) is None
    return device.move_batches(
        batches, torch.device(config.device), fetcher.traits.scalings, ahead=ahead
    )


def _fetcher_for(config: LoaderConfig, options: FetchOptions, resources: Resources) -> Fetcher:
    """Return the epoch's fetcher, and end any persistent workers that cannot serve it.

    A Dataset's go on as they began, as in PyTorch. A table's finish what this process has read, so
    both must hold the same steps and options.
    """
    previous, workers = resources.fetcher, resources.workers
    if workers.loader is not None:
        if isinstance(previous, TableFetcher):
            if workers.dataset is config.dataset and previous.options == options:
                return previous
            workers.loader = None
        elif is_table_or_stream(config.dataset):
            workers.loader = None
    workers.dataset = config.dataset
    return choose_fetcher(config, options, previous)


def _measure_pass(dataset: Any, rows: int) -> PassSize:
    """`rows` is 0 if the sampler's length is unknown."""
    length = rows
    with suppress(Exception):  # a Dataset needs no `__len__`
        length = len(dataset)
    return PassSize(length, rows or length)


def _scheduled_batches(
    epoch: Epoch, schedule: Schedule, fetcher: Fetcher, runner: Runner
) -> Iterator[Any]:
    """The batches of a table or a map-style Dataset."""
    if epoch.config.on_error == "replace":
        runner.replacer = BadRowReplacer(schedule.pick_replacements, runner.notices)
    if type(fetcher) is TableFetcher:
        fill_caches(runner, fetcher.options, fetcher.step)
    traits = fetcher.traits
    key = epoch.draws_key() if traits.needs_keys or runner.replacer else None

    if traits.read_cost is not None and schedule.is_known_ahead:
        pins = runner.pinner is not None
        ahead = ReadAhead.fitting(traits.read_cost, schedule.batch_size, runner.pool.size, pins)
        jobs, jobs_ahead = schedule.joined_jobs(ahead.job_lengths(), key), ahead.depth
    else:  # the sampler may depend on the training, so it runs no further ahead than in PyTorch
        as_rows = traits.takes_rows and isinstance(schedule, SamplerSchedule)
        jobs = schedule.joined_jobs(repeat(1), key) if as_rows else schedule.single_jobs(key)
        jobs_ahead = 0 if traits.runs_users_code else runner.workers.options.batches_in_flight
    # That sampler looks its indices up as it goes, and the loop may replace them.
    is_fixed = type(epoch.config.samplers.rows) is not torch.utils.data.SubsetRandomSampler
    results = runner.run(
        fetcher, jobs, jobs_ahead, knows_order=schedule.is_known_ahead and is_fixed
    )
    if epoch.config.num_workers:
        schedule.advance_sampler(epoch.delivered + epoch.config.batches_ahead)
    return map(attrgetter("value"), results)


def _iterable_batches(epoch: Epoch, fetcher: PlainFetcher, runner: Runner) -> Iterator[Any]:
    """The batches of an `IterableDataset`. To resume, it skips those that have been delivered."""
    config, workers = epoch.config, runner.workers
    resumes_itself = stateful(config.dataset) is not None and not config.has_processes
    collate_fn = fetcher.collate_fn
    if resumes_itself:  # a thread that read ahead would take its state beyond the batches given
        workers = workers.with_options(number=0)
        collate_fn = partial(_collate_and_note_end, epoch, collate_fn)
    batches = workers.iterate(
        config.dataset,
        runner.stack,
        batch_size=config.batch_size,
        drop_last=config.drop_last,
        collate_fn=collate_fn,
        reported_length=config.reported_length,
    )
    if config.has_processes and "repeats" not in runner.notices and repeats.may_repeat(config):
        batches = repeats.watched(batches, config.num_workers, runner.notices)
    return batches if resumes_itself else islice(batches, epoch.start.batch, None)


def _collate_and_note_end(epoch: Epoch, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    """After a short batch the dataset has run to its end, so its state is the next epoch's."""
    size = epoch.config.batch_size
    epoch.has_ended = size is not None and len(samples) < size
    return collate_fn(samples)
