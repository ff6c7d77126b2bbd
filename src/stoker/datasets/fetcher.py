"""The interface through which a loader gets batches, from tables, streams and Datasets alike.

A fetcher takes a job in up to two stages. `read` runs none of the user's code, so the thread pool
can run it well before the batch is due. `finish` runs the user's code where PyTorch would: on a
worker, or else in the training loop's thread when the batch is asked for.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.utils.data import default_collate, default_convert

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.media.item_cache import ItemCache
from stoker.order.jobs import Job
from stoker.runtime.notices import Notices
from stoker.runtime.threads import ThreadPool


@dataclass(frozen=True)
class Failure:
    """An error that is passed on instead of a batch, so that iteration can go on after it."""

    error: BaseException
    is_batch: bool = True  # False if the batch is still to come: a timeout, or a sampler's error


class Finished(NamedTuple):
    """A batch or a `Failure`. The job that a failure comes from tells which rows to replace."""

    value: Any
    job: Job | None = None


class Unfinished(NamedTuple):
    """One batch's job, and what `read` has done towards it, if anything."""

    job: Job
    so_far: Any = None  # such as a paused `Plan`, or for a process its `known()` batches


Read = Callable[[], list[Finished | Unfinished]]  # reads one job, and has an item for each batch

Filling = Callable[[], AbstractContextManager[None]]  # in which a thread allocates a batch's memory


class FetchOptions(NamedTuple):
    """What a fetcher needs to know of its loader."""

    collate_fn: Callable[[Any], Any] = collate
    batched: bool = True  # False for `batch_size=None`, where a sampler may still give many rows
    optimize: bool = True
    processes: bool = False  # whether `finish` runs in worker processes
    threads: bool = False  # whether it runs on worker threads
    has_worker_init: bool = False  # whether those run a `worker_init_fn` first
    seeds_global_generators: bool = False  # for each batch that runs the user's code
    seeds_own_generators: bool = False  # likewise those that the user's code keeps
    knows_order: bool = False  # whether the jobs can be known far ahead
    shuffles_blocks: bool = False
    items: ItemCache | None = None  # where decoded items are kept
    scales_on_device: bool = False  # whether images may leave as bytes: see `Traits.scalings`

    @property
    def has_workers(self) -> bool:
        return self.processes or self.threads

    @property
    def users_collate(self) -> Callable[[Any], Any] | None:
        """The `collate_fn`, unless it is the default."""
        defaults = (collate, default_collate) if self.batched else (default_convert,)
        return None if self.collate_fn in defaults else self.collate_fn

    def seeded(self, job: Job) -> AbstractContextManager[None]:
        """Return the context in which the user's code runs for a job."""
        if self.seeds_global_generators and job.key is not None:
            return generators.preserve_rng_state(int(job.key))
        return nullcontext()


class ReadCost(NamedTuple):
    """What reading ahead takes, by which jobs are sized."""

    row_bytes: int
    row_effort: int  # the work for a row besides copying, as the bytes that take as long to copy
    joins_batches: bool  # whether a job may have several
    reads_jobs_together: bool  # as `staging.py` does for data that is not kept


class Traits(NamedTuple):
    """What the runner needs to know of a fetcher."""

    read_cost: ReadCost | None = None  # None if it has no `read` stage
    keeps_items: bool = False  # whether it may use the cache of items
    takes_rows: bool = False  # whether it wants a sampler's ints as a `RowJob`, and not as they are
    runs_users_code: bool = True  # whether making a batch runs any of the user's code
    needs_keys: bool = False  # whether its jobs must have random keys
    hides_tensors: bool = False  # whether a batch may hold objects with tensors inside
    replaceable_error: type[Exception] = Exception  # the errors that `on_error="replace"` is for
    # In the structure of a batch, the `Scaling` that each field still needs on its device.
    scalings: Any = None


class Fetcher(Protocol):
    """Gives the batches of jobs, for one epoch."""

    dataset: Any  # what `get_worker_info()` shows
    traits: Traits

    def reads(self, jobs: Iterator[Job], pool: ThreadPool, notices: Notices) -> Iterator[Read]:
        """Yield a function for each job, which the pool runs. It is called only with a `read_cost`.

        Errors become the `Failure` of the batch that they belong to.
        """
        raise TypeError(f"{type(self).__name__} has no read stage")

    def preview(self, jobs: Iterator[Job], filling: Filling) -> Iterator[Job]:
        """Return the same one-batch jobs, of which it may take some early to see what is coming.

        It is called only if the order is known ahead, and there is no worker and no read stage.
        """
        return jobs

    def finish(self, job: Job, so_far: Any) -> Any:
        """Return the batch of a one-batch job. Without `so_far`, all the work is done here."""

    def check_row(self, job: Job, slot: int, row: int) -> None:
        """Raise if `row` cannot be read in this slot of a failed job's batch."""

    def for_processes(self) -> "Fetcher":
        """Return what worker processes need in order to `finish`. A spawned one gets a copy."""
        return self


def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return the function's result, or its error as a `Failure`."""
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(error)
