"""One pass over a stream: its flow, with the user's code on the workers, and through the engine."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from stoker.arrays import Keys
from stoker.batch.box import LOOSE
from stoker.batch.keys import key_of
from stoker.batch.values import Batch
from stoker.errors import DataError
from stoker.formats.blocks import Block
from stoker.loader.bookmark import Progress
from stoker.loader.engine import Engine
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.workers import Workers, same
from stoker.order.sampler import find_rank
from stoker.steps.step import Step
from stoker.storage.crew import Crew
from stoker.table import flow
from stoker.table.stream import Stream

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader

_READ_AHEAD = 32  # blocks that a worker may read beyond the file that is being used


@dataclass
class _Running:
    """With `num_batches`, the batches that go on from epoch to epoch, and how many have gone."""

    batches: Iterator[Any] = field(default_factory=lambda: iter(()))
    handed: int = 0


def stream_batches(
    loader: "DataLoader[Any]",
    progress: Progress,
    recipe: Recipe,
    workers: Workers,
    stack: ExitStack,
    pin: bool,
    key: np.uint64,
) -> Iterator[Any]:
    stream: Any = loader.dataset
    ranks = find_rank(loader.rank, loader.world_size) if loader.shard else (0, 1)
    options = stream, recipe, ranks, loader.batch_size or 1, loader.drop_last

    def engine(own: ExitStack) -> Engine:
        return Engine(
            own.enter_context(Crew(loader.threads)),
            replace(workers, kept=None),
            own,
            pin,
            loader._told,
        )

    if loader.num_batches is None:
        yield from _batches(engine(stack), *options, stream._stages, key, progress.place.batch)
        return
    first = progress.epoch * loader.num_batches + progress.place.batch
    running = loader._kept.get("stream")
    if running is None or running.handed != first:
        running = loader._kept["stream"] = _Running(handed=first)
        weakref.finalize(running, (own := ExitStack()).close)
        endless = (*stream._stages, flow.Repeat(None))
        running.batches = _batches(
            engine(own), *options, endless, key_of("stream", loader._seed or 0), first
        )
    for _ in range(loader.num_batches - progress.place.batch):
        running.handed, number = -1, running.handed  # if it fails, the next epoch starts it again
        if (batch := next(running.batches, running)) is running:
            return
        running.handed = number + 1
        yield batch


def _batches(
    engine: Engine,
    stream: Stream,
    recipe: Recipe,
    ranks: tuple[int, int],
    size: int,
    drop_last: bool,
    stages: tuple[flow.Stage, ...],
    key: np.uint64,
    skipped: int,
) -> Iterator[Any]:
    source = stream._flow(engine.crew, *ranks)
    source.apply = partial(_applied, engine, recipe.reseed)
    if stream._streamed.python and engine.workers.count:
        source.read = partial(_read_on_workers, engine, stream._streamed.blocks)

    def jobs() -> Iterator[Any]:
        skip = skipped * size
        try:
            for chunk in flow.rebatched(
                source.chunks(stages, key), size, engine.run_length(recipe, size)
            ):
                if len(chunk) > skip and (len(chunk) >= size or not drop_last):
                    cuts = [*range(0, len(chunk) - skip, size), len(chunk) - skip]
                    chunk = chunk[skip:]
                    yield Job(
                        np.arange(len(chunk)), cuts, chunk.keys, not recipe.batched, chunk.batch
                    )
                    skip = 0
                skip = max(skip - len(chunk), 0)
        except Exception as error:
            yield _Fatal(error)

    for _, result in engine.run(recipe, jobs(), engine.crew.size):
        if isinstance(
            result, _Fatal
        ):  # rows are lost, so the epoch must not end as if it were whole
            raise result.error
        yield result


class _Fatal(Failure):
    """An error of the flow itself, kept until the batches before it have been handed out."""


def _applied(
    engine: Engine, reseed: bool, step: Step, chunks: Iterator[flow.Chunk]
) -> Iterator[tuple[Keys, Batch]]:
    recipe = Recipe(step, dict.fromkeys(step.schema.fields, LOOSE), reseed=reseed)
    jobs = (
        Job(np.arange(len(chunk)), [0, len(chunk)], chunk.keys, given=chunk.batch)
        for chunk in chunks
    )
    with ExitStack() as stack:
        for job, result in replace(engine, stack=stack, pin=False).run(recipe, jobs, 1):
            if isinstance(result, Failure):
                raise result.error
            assert job is not None and job.keys is not None
            yield job.keys, result


@dataclass
class _Reading(IterableDataset[Any]):
    """The blocks of some files, with None after each file."""

    blocks: Callable[[str], Iterator[Block]]
    paths: list[str]

    def __iter__(self) -> Iterator[Any]:
        try:
            for path in self.paths:
                yield from (
                    (block.parse(slice(0, block.count)), block.count) for block in self.blocks(path)
                )
                yield None
        except DataError as error:
            yield Failure(error)


def _read_on_workers(
    engine: Engine, blocks: Callable[[str], Iterator[Block]], paths: list[str]
) -> Iterator[Iterator[Block]]:
    """Each worker takes every nth file, and files are used in order whatever the workers."""
    workers, lanes = engine.workers, []

    def file(lane: Iterator[Any]) -> Iterator[Block]:
        while (found := next(lane)) is not None:
            if isinstance(found, Failure):
                raise found.error
            yield Block.ready(*found)

    with ExitStack() as stack:
        for number in range(min(workers.count, len(paths))):
            init = workers.init and partial(_as_worker, workers.init, number)
            one = replace(workers, count=1, prefetch=_READ_AHEAD, init=init)
            reading = _Reading(blocks, paths[number :: workers.count])
            if workers.processes:
                generator = torch.Generator().manual_seed(workers.seed ^ number)
                lanes.append(
                    one.results(
                        one.loader(
                            None, reading, batch_size=None, collate_fn=same, generator=generator
                        )
                    )
                )
            else:
                lanes.append(one.map(partial(next, iter(reading)), repeat(None), stack))
        for number in range(len(paths)):
            yield file(lanes[number % len(lanes)])


def _as_worker(init: Callable[[int], None], number: int, _: int) -> None:
    init(number)
