"""Runs an epoch over a stream: cuts its rows into jobs, and runs them through the engine."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from stoker.arrays import Keys
from stoker.batch.box import LOOSE
from stoker.batch.keys import key_of
from stoker.batch.values import Batch
from stoker.errors import DataError
from stoker.loader.engine import Engine
from stoker.loader.epoch import EpochState
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.workers import same
from stoker.query.plan import read
from stoker.query.step import Step
from stoker.sources.stream_source import Block
from stoker.streams import flow
from stoker.streams.rows import StreamRows, rebatched
from stoker.streams.stream import plan_of
from stoker.usercode import local_generators

_READ_AHEAD = 32  # blocks that a worker may read beyond the file that is being used
_END = object()


@dataclass
class _EndlessBatches:
    """The iterator that epochs of `num_batches` share, and how many batches it has delivered."""

    begun_with: object  # the options that loading a state may change
    batches: Iterator[Any] = field(default_factory=lambda: iter(()))
    delivered: int = 0


def stream_batches(
    epoch: EpochState,
    recipe: Recipe,
    start_engine: Callable[[ExitStack], Engine],
    stack: ExitStack,
    kept: dict[Any, Any],
) -> Iterator[Any]:
    """Yields one epoch of a stream.

    A stream cannot seek, so a resumed epoch reads and discards the rows before its position.
    """
    config, plan = epoch.config, plan_of(epoch.config.dataset)
    ranks = config.ranks if config.shard else (0, 1)
    size, salt = config.batch_size or 1, epoch.salt()
    batching = _Batching(plan, recipe, ranks, size, config.drop_last, salt, config.evens_shards)
    if config.num_batches is None:
        yield from batching.batches(start_engine(stack), epoch.order_key(), epoch.start.batch)
        return
    first = epoch.number * config.num_batches + epoch.start.batch
    endless = kept.get("stream")
    options = salt, config.evens_shards, config.seed
    if endless is None or (endless.delivered, endless.begun_with) != (first, options):
        endless = kept["stream"] = _EndlessBatches(options, delivered=first)
        own_stack = ExitStack()  # its threads outlive the epoch, and stop with the loader
        weakref.finalize(endless, own_stack.close)
        repeated = replace(batching, plan=replace(plan, stages=(*plan.stages, flow.Repeat(None))))
        key = key_of("stream", config.seed or 0)
        endless.batches = repeated.batches(start_engine(own_stack), key, first)
    for _ in range(config.num_batches - epoch.start.batch):
        delivered = endless.delivered
        endless.delivered = -1  # if it fails, the next epoch starts it again
        if (batch := next(endless.batches, _END)) is _END:
            return
        endless.delivered = delivered + 1
        yield batch


@dataclass(frozen=True)
class _Batching:
    """Cuts a stream into batches. It does not refer to the loader, which may keep it running."""

    plan: flow.StreamPlan
    recipe: Recipe
    ranks: tuple[int, int]
    size: int
    drop_last: bool
    salt: np.uint64
    evens_shards: bool

    def batches(self, engine: Engine, key: np.uint64, skipped: int) -> Iterator[Any]:
        """Yields the stream's batches, except the first `skipped`."""
        source = self.plan.flow(engine.pool, *self.ranks)
        source.salt, source.evens_shards = int(self.salt), self.evens_shards
        source.apply = partial(_apply_step, engine, self.recipe)
        source.seeds_reader = self.recipe.reseed and not engine.workers.threads
        source.read = partial(_read_on_workers, engine) if engine.workers.count else None
        jobs = self._jobs(
            engine, partial(source.chunks, self.plan.stages, key), skipped * self.size
        )
        for _, result in engine.run(self.recipe, jobs, engine.pool.size):
            if isinstance(result, _FatalFailure):
                raise result.error  # rows are lost, so the epoch must not end as if it were whole
            yield result

    def _jobs(
        self, engine: Engine, chunks: Callable[[], Iterator[StreamRows]], skip: int
    ) -> Iterator[Any]:
        size, single = self.size, not self.recipe.batched
        # Each batch that goes to a worker would take the places of its whole job's rows along.
        most = 1 if self.recipe.python else engine.batches_per_job(self.recipe, size)
        try:
            for chunk in rebatched(chunks(), size, most):
                if len(chunk) <= skip or (len(chunk) < size and self.drop_last):
                    skip = max(skip - len(chunk), 0)
                    continue
                chunk, skip = chunk[skip:], 0
                cuts = [*range(0, len(chunk), size), len(chunk)]
                yield Job(np.arange(len(chunk)), cuts, chunk.keys, single, chunk.batch)
        except Exception as error:
            yield _FatalFailure(error)


class _FatalFailure(Failure):
    """An error of the flow itself, kept until the batches before it have been handed out."""


def _apply_step(
    engine: Engine, last: Recipe, step: Step, chunks: Iterator[StreamRows]
) -> Iterator[tuple[Keys, Batch]]:
    """Runs a step on each chunk through the engine, and yields the chunk's keys and the result."""
    wanted, seeds_own = dict.fromkeys(step.schema.fields, LOOSE), last.seeds_own_generators
    recipe = Recipe(step, wanted, reseed=last.reseed, seeds_own_generators=seeds_own)
    if not recipe.python:  # the engine's results would not say which job they are of

        def apply(chunk: StreamRows) -> tuple[Keys, Batch]:
            return chunk.keys, read(step, chunk.request(recipe.wanted))

        yield from engine.pool.prefetch((partial(apply, chunk) for chunk in chunks), 1)
        return
    jobs = (
        Job(np.arange(len(chunk)), [0, len(chunk)], chunk.keys, given=chunk.batch)
        for chunk in chunks
    )
    with ExitStack() as stack:
        for job, result in replace(engine, stack=stack, pinner=None).run(recipe, jobs, 1):
            if isinstance(result, Failure):
                raise result.error
            assert job is not None and job.keys is not None
            yield job.keys, result


@dataclass
class _ReaderDataset(IterableDataset[Any]):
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


def _read_on_workers(engine: Engine, files: list[flow.FileToRead]) -> Iterator[Iterator[Block]]:
    """Reads the files on workers, and yields an iterator over each file's blocks.

    Each of n workers takes every nth file. The files come in order, however many workers there are.
    """
    workers = engine.workers
    readers = []

    def file(reader: Iterator[Any]) -> Iterator[Block]:
        while (found := next(reader)) is not None:
            if isinstance(found, Failure):
                raise found.error
            yield Block.ready(*found)

    with ExitStack() as stack:
        for number in range(min(workers.count, len(files))):
            init = workers.init and partial(_init_worker, workers.init, number)
            one_worker = replace(workers, count=1, prefetch=_READ_AHEAD, init=init)
            reading = _ReaderDataset(files[number :: workers.count])
            if workers.processes:
                generator = torch.Generator().manual_seed(workers.generator.initial_seed() ^ number)
                loader = one_worker.loader(
                    None, reading, batch_size=None, collate_fn=same, generator=generator
                )
                readers.append(one_worker.results(loader))
            else:
                readers.append(one_worker.map(partial(next, iter(reading)), repeat(None), stack))
        for number in range(len(files)):
            yield file(readers[number % len(readers)])


def _init_worker(init: Callable[[int], None], number: int, _: int) -> None:
    """Calls `init` with the worker's real number, since each is worker 0 of its own loader."""
    init(number)
