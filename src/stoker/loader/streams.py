"""Cuts a stream's rows into jobs, and has the workers run the user's code in its stages."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from stoker.arrays import Keys
from stoker.batch.box import LOOSE
from stoker.batch.keys import key_of
from stoker.batch.values import Batch
from stoker.datasets.fetcher import Failure, FetchOptions
from stoker.datasets.tables import TableFetcher
from stoker.errors import DataError
from stoker.loader.read_ahead import ReadAhead
from stoker.loader.resources import EndlessStream, Resources
from stoker.loader.runner import Runner
from stoker.loader.state.epoch import Epoch
from stoker.loader.workers.processes import same
from stoker.order.jobs import RowJob
from stoker.query.plan import read
from stoker.query.step import Step
from stoker.runtime.threads import ThreadPool
from stoker.sources.stream_source import Block
from stoker.streams import flow
from stoker.streams.rows import StreamRows, rebatched
from stoker.streams.stream import plan_of
from stoker.usercode import local_generators

_READ_AHEAD = 32  # blocks that a worker may read beyond the file that is being used
_END = object()


def stream_batches(
    epoch: Epoch, fetcher: TableFetcher, runner: Runner, resources: Resources
) -> Iterator[Any]:
    """Yield one epoch of a stream.

    A stream cannot seek, so a resumed epoch reads and discards the rows before its position.
    """
    config, start, plan = epoch.config, epoch.start, plan_of(epoch.config.dataset)
    # A copy of the workers does not persist, and each stage starts its own.
    runner = replace(runner, workers=runner.workers.with_options())
    if config.num_batches is None:
        yield from _batches(epoch, plan, fetcher, runner, epoch.order_key(), start.batch)
        return
    first = start.epoch * config.num_batches + start.batch
    endless, options = resources.stream, (epoch.salt(), start.evens_shards, config.seed)
    if endless is None or (endless.delivered, endless.begun_with) != (first, options):
        endless = resources.stream = EndlessStream(options, delivered=first)
        stack = ExitStack()  # its threads outlive the epoch, and stop with the loader
        weakref.finalize(endless, stack.close)
        runner = replace(runner, pool=stack.enter_context(ThreadPool(config.threads)), stack=stack)
        plan = replace(plan, stages=(*plan.stages, flow.Repeat(None)))
        key = key_of("stream", config.seed or 0)
        endless.batches = _batches(epoch, plan, fetcher, runner, key, first)
    for number in range(first, (start.epoch + 1) * config.num_batches):
        endless.delivered = None  # so that after an error the next epoch starts it again
        if (batch := next(endless.batches, _END)) is _END:
            return
        endless.delivered = number + 1
        yield batch


def _batches(
    epoch: Epoch,
    plan: flow.StreamPlan,
    fetcher: TableFetcher,
    runner: Runner,
    key: np.uint64,
    skipped: int,
) -> Iterator[Any]:
    """Yield the stream's batches, except the first `skipped`."""
    config, size = epoch.config, epoch.config.batch_size or 1
    rank, ranks = config.ranks if config.shard else (0, 1)
    reader = flow.Reader(
        rank,
        ranks,
        executor=_OnWorkers(runner, fetcher.options),
        seeds_files=fetcher.options.seeds_global_generators,
        salt=int(epoch.salt()),
        evens_shards=epoch.start.evens_shards,
    )
    # A job's rows travel with each of its batches, so one that goes to a worker has only one.
    most = 1
    if (cost := fetcher.traits.read_cost) is not None and not fetcher.traits.runs_users_code:
        most = ReadAhead.fitting(cost, size, runner.pool.size, pins=False).batches_per_job

    def jobs(skip: int) -> Iterator[RowJob]:
        for block in rebatched(plan.rows(runner.pool, key, reader), size, most):
            if len(block) <= skip or (len(block) < size and config.drop_last):
                skip = max(skip - len(block), 0)
                continue
            block, skip = block[skip:], 0
            cuts = [*range(0, len(block), size), len(block)]
            yield RowJob(np.arange(len(block)), cuts, block.keys, not config.batched, block.batch)

    for value, job in runner.run(fetcher, jobs(skipped * size), runner.pool.size):
        if isinstance(value, Failure) and job is None:
            raise value.error  # rows are lost, so the epoch must not end as if it were whole
        yield value


@dataclass(frozen=True)
class _OnWorkers:
    """A stream's `Executor`, which runs the user's code on the loader's workers."""

    runner: Runner
    options: FetchOptions

    def apply(self, step: Step, blocks: Iterator[StreamRows]) -> Iterator[tuple[Keys, Batch]]:
        wanted = dict.fromkeys(step.schema.fields, LOOSE)
        if not step.schema.python:

            def apply(block: StreamRows) -> tuple[Keys, Batch]:
                return block.keys, read(step, block.request(wanted))

            yield from self.runner.pool.prefetch((partial(apply, block) for block in blocks), 1)
            return
        fetcher = TableFetcher(step, wanted, self.options)
        jobs = (RowJob(np.arange(len(x)), [0, len(x)], x.keys, given=x.batch) for x in blocks)
        with ExitStack() as stack:
            for value, job in self.runner.for_inner_step(stack).run(fetcher, jobs, 1):
                if isinstance(value, Failure):
                    raise value.error
                assert isinstance(job, RowJob) and job.keys is not None
                yield job.keys, value

    def read(self, files: list[flow.FileToRead]) -> Iterator[Iterator[Block]]:
        """Each of n workers takes every nth file. They come in order, however many workers read."""
        workers = self.runner.workers
        options = workers.options
        count, init, generator = options.number, options.init, options.generator
        if not count or generator is None:
            yield from map(flow.FileToRead.blocks, files)
            return
        with ExitStack() as stack:
            readers = []
            for number in range(min(count, len(files))):
                worker = workers.with_options(
                    number=1,
                    prefetch=_READ_AHEAD,
                    init=init and partial(_init_worker, init, number),
                    generator=torch.Generator().manual_seed(generator.initial_seed() ^ number),
                    pinner=None,
                )
                dataset = _ParsedFiles(files[number::count])
                readers.append(worker.iterate(dataset, stack, batch_size=None, collate_fn=same))
            for number in range(len(files)):
                yield _next_file(readers[number % len(readers)])


@dataclass
class _ParsedFiles(IterableDataset[Any]):
    """Yields the parsed blocks of some files, with None after each file."""

    files: list[flow.FileToRead]

    def __iter__(self) -> Iterator[Any]:
        is_copy = get_worker_info() is not None  # threads share the user's own generators
        own = local_generators.reached_by(self.files[0].streamed.blocks) if is_copy else []
        try:
            for file in self.files:
                with local_generators.seeded(own, file.seed):
                    for block in file.blocks():
                        yield block.parse(slice(0, block.count)), block.count
                yield None
        except DataError as error:
            yield Failure(error)


def _next_file(reader: Iterator[Any]) -> Iterator[Block]:
    while (found := next(reader)) is not None:
        if isinstance(found, Failure):
            raise found.error
        yield Block.ready(*found)


def _init_worker(init: Callable[[int], None], number: int, _: int) -> None:
    """Call `init` with the worker's real number, since each is worker 0 of its own loader."""
    init(number)
