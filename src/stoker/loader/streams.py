"""One epoch over a stream: its flow, with the user's code on the workers, through the engine."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from stoker.arrays import Keys
from stoker.batch.box import LOOSE
from stoker.batch.keys import key_of
from stoker.batch.values import Batch
from stoker.errors import DataError
from stoker.formats.blocks import Block
from stoker.loader.engine import Engine
from stoker.loader.epoch import EpochState
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.workers import same
from stoker.steps.step import Step
from stoker.table import flow
from stoker.table.stream import plan_of

_READ_AHEAD = 32  # blocks that a worker may read beyond the file that is being used
_END = object()


@dataclass
class _EndlessBatches:
    """With `num_batches`, the batches that go on from epoch to epoch, and how many have gone."""

    batches: Iterator[Any] = field(default_factory=lambda: iter(()))
    delivered: int = 0


def stream_batches(
    epoch: EpochState,
    recipe: Recipe,
    start_engine: Callable[[ExitStack], Engine],
    stack: ExitStack,
    kept: dict[Any, Any],
) -> Iterator[Any]:
    """A stream cannot seek, so a resumed epoch reads forward to its place."""
    config, plan = epoch.config, plan_of(epoch.config.dataset)
    ranks = config.ranks if config.shard else (0, 1)
    batching = _Batching(plan, recipe, ranks, config.batch_size or 1, config.drop_last)
    if config.num_batches is None:
        yield from batching.batches(start_engine(stack), epoch.rows_key(), epoch.start.batch)
        return
    first = epoch.number * config.num_batches + epoch.start.batch
    endless = kept.get("stream")
    if endless is None or endless.delivered != first:
        endless = kept["stream"] = _EndlessBatches(delivered=first)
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

    def batches(self, engine: Engine, key: np.uint64, skipped: int) -> Iterator[Any]:
        """All but the first `skipped`."""
        source = self.plan.flow(engine.pool, *self.ranks)
        source.apply = partial(_applied, engine, self.recipe.reseed)
        if self.plan.source.python:
            source.seeds_reader = self.recipe.reseed and not engine.workers.threads
            source.read = partial(_read_on_workers, engine) if engine.workers.count else None
        jobs = self._jobs(
            engine, partial(source.chunks, self.plan.stages, key), skipped * self.size
        )
        for _, result in engine.run(self.recipe, jobs, engine.pool.size):
            if isinstance(result, _Fatal):
                raise result.error  # rows are lost, so the epoch must not end as if it were whole
            yield result

    def _jobs(
        self, engine: Engine, chunks: Callable[[], Iterator[flow.StreamRows]], skip: int
    ) -> Iterator[Any]:
        size, single = self.size, not self.recipe.batched
        try:
            for chunk in flow.rebatched(chunks(), size, engine.batches_per_job(self.recipe, size)):
                if len(chunk) <= skip or (len(chunk) < size and self.drop_last):
                    skip = max(skip - len(chunk), 0)
                    continue
                chunk, skip = chunk[skip:], 0
                cuts = [*range(0, len(chunk), size), len(chunk)]
                yield Job(np.arange(len(chunk)), cuts, chunk.keys, single, chunk.batch)
        except Exception as error:
            yield _Fatal(error)


class _Fatal(Failure):
    """An error of the flow itself, kept until the batches before it have been handed out."""


def _applied(
    engine: Engine, reseed: bool, step: Step, chunks: Iterator[flow.StreamRows]
) -> Iterator[tuple[Keys, Batch]]:
    """Each chunk's keys, and what a step makes of the chunk."""
    recipe = Recipe(step, dict.fromkeys(step.schema.fields, LOOSE), reseed=reseed)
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
    """The blocks of some files, with None after each file."""

    files: list[flow.FileToRead]

    def __iter__(self) -> Iterator[Any]:
        try:
            for file in self.files:
                for block in file.blocks():
                    yield block.parse(slice(0, block.count)), block.count
                yield None
        except DataError as error:
            yield Failure(error)


def _read_on_workers(engine: Engine, files: list[flow.FileToRead]) -> Iterator[Iterator[Block]]:
    """Each worker takes every nth file, and files are used in order whatever the workers."""
    workers = engine.workers
    lanes = []

    def file(lane: Iterator[Any]) -> Iterator[Block]:
        while (found := next(lane)) is not None:
            if isinstance(found, Failure):
                raise found.error
            yield Block.ready(*found)

    with ExitStack() as stack:
        for number in range(min(workers.count, len(files))):
            init = workers.init and partial(_as_worker, workers.init, number)
            one = replace(workers, count=1, prefetch=_READ_AHEAD, init=init)
            reading = _ReaderDataset(files[number :: workers.count])
            if workers.processes:
                generator = torch.Generator().manual_seed(workers.seed ^ number)
                loader = one.loader(
                    None, reading, batch_size=None, collate_fn=same, generator=generator
                )
                lanes.append(one.results(loader))
            else:
                lanes.append(one.map(partial(next, iter(reading)), repeat(None), stack))
        for number in range(len(files)):
            yield file(lanes[number % len(lanes)])


def _as_worker(init: Callable[[int], None], number: int, _: int) -> None:
    init(number)
