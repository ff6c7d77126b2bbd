"""Fetches the batches of a known dataset from a table, as long as that gives the same samples.

The table reads the dataset's own lists and arrays, so a batch whose rows have been written to since
it was read is simply read again. After a change to a setting, such as a transform, the rest of
the epoch is fetched sample by sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

from stoker.datasets.fetcher import Failure, Fetcher, FetchOptions, Finished, Read, Unfinished
from stoker.datasets.known import vision, wrappers
from stoker.datasets.known.conversion import as_table
from stoker.datasets.known.samples import DatasetTransform
from stoker.datasets.known.watch import IsUnchanged, Watch
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.scaling import Scaled
from stoker.datasets.tables import TableFetcher
from stoker.errors import DataError, NoFastPath
from stoker.order.jobs import Job, RowJob
from stoker.runtime.notices import Notices
from stoker.runtime.threads import ThreadPool
from stoker.table.chain import last_step
from stoker.table.table import Table


@dataclass(frozen=True)
class Conversion:
    """A dataset's table, which serves from epoch to epoch for as long as it `fits`."""

    dataset: Any
    one_by_one: bool
    table: Table
    watch: Watch

    @classmethod
    def of(cls, dataset: Any, options: FetchOptions) -> "Conversion":
        one_by_one = options.users_collate is not None
        try:
            table = as_table(dataset, one_by_one)
            watch = Watch() if options.has_workers else Watch(dataset)
        except NoFastPath:
            raise
        except Exception as error:  # the dataset itself copes, or raises what the user expects
            reason = f"it could not be read as a table ({type(error).__name__}: {error})"
            raise NoFastPath(reason) from error
        return cls(dataset, one_by_one, table, watch)

    def fits(self, dataset: Any, options: FetchOptions) -> bool:
        if dataset is not self.dataset or options.has_workers:
            return False
        steps = last_step(self.table).walk()
        return (
            self.one_by_one == (options.users_collate is not None)
            and self.watch.has_same_settings()
            and all(step.is_current() for step in steps if isinstance(step, DatasetTransform))
        )


class _Prefetched(NamedTuple):
    """What the table has done for a batch, and whether its rows are as they were before that."""

    result: Finished | Unfinished
    is_unchanged: IsUnchanged


class ConvertedFetcher(Fetcher):
    def __init__(self, conversion: Conversion, options: FetchOptions) -> None:
        self.conversion = conversion
        self.dataset = conversion.dataset
        self._watch = conversion.watch
        self._plain = PlainFetcher(self.dataset, options)
        self._is_outdated = False
        # As under PyTorch, the generators that the user's code keeps are left alone.
        options = options._replace(seeds_own_generators=False, knows_order=False)
        self.table = TableFetcher.of(conversion.table, options)
        self.traits = self.table.traits._replace(replaceable_error=Exception)

    def reads(self, jobs: Iterator[Job], pool: ThreadPool, notices: Notices) -> Iterator[Read]:
        jobs, for_table = tee(jobs)
        for job, read in zip(jobs, self.table.reads(for_table, pool, notices), strict=True):
            yield partial(self._read, job, read)

    def _read(self, job: Job, read: Read) -> list[Finished | Unfinished]:
        if not isinstance(job, RowJob):
            return [Unfinished(job)]
        batches = job.split()
        if self._is_outdated:
            return list(map(Unfinished, batches))
        checks = [self._watch.note(batch.rows) for batch in batches]
        return list(map(Unfinished, batches, map(_Prefetched, read(), checks)))

    def finish(self, job: Job, so_far: _Prefetched | None) -> Any:
        self._is_outdated = self._is_outdated or not self._watch.has_same_settings()
        if isinstance(job, RowJob) and not self._is_outdated:
            try:
                return self._finish_in_table(job, so_far)
            except NoFastPath:
                pass
            except DataError as error:
                # PyTorch raises its own error for all else, and timm skips an unreadable file.
                skips = any(map(vision.is_timms, wrappers.all_within(self.dataset)))
                if _is_unreadable_file(error) and not skips:
                    raise
        batch = self._plain.finish(job, None)
        return batch if self.traits.scalings is None else Scaled(batch)

    def _finish_in_table(self, job: RowJob, so_far: _Prefetched | None) -> Any:
        if so_far is not None and so_far.is_unchanged():
            if isinstance(so_far.result, Unfinished):
                return self.table.finish(*so_far.result)
            if not isinstance(so_far.result.value, Failure):
                return so_far.result.value
        if job.rows.max() >= self.table.step.schema.length:
            raise NoFastPath("the sampler names a row that it lacks")
        return self.table.finish(job, None)

    def check_row(self, job: Job, slot: int, row: int) -> None:
        self._plain.check_row(job, slot, row)


def _is_unreadable_file(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__
    return error is not None
