"""Fills the caches of a table before its epoch, through the loader's threads and workers."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain

from stoker.batch.values import Batch
from stoker.datasets.fetcher import Failure, FetchOptions
from stoker.datasets.tables import TableFetcher
from stoker.loader.runner import Runner
from stoker.order.jobs import RowJob
from stoker.query.step import Request, Step
from stoker.steps.cache.step import Cache


def fill_caches(runner: Runner, options: FetchOptions, step: Step) -> None:
    if isinstance(step, Cache):
        step.fill(partial(_read_for_cache, runner, options))
        return
    for inner in step.inputs:
        fill_caches(runner, options, inner)


def _read_for_cache(
    runner: Runner, options: FetchOptions, step: Step, requests: Iterator[Request]
) -> Iterator[Batch | BaseException]:
    """Yield the batch or the error for each request."""
    fill_caches(runner, options, step)
    if (first := next(requests, None)) is None:
        return
    jobs = (RowJob(each.rows, [0, len(each.rows)]) for each in chain([first], requests))
    unseeded = FetchOptions(processes=options.processes, threads=options.threads, knows_order=True)
    fetcher = TableFetcher(step, first.wanted, unseeded)
    with ExitStack() as stack:
        for value, job in runner.for_inner_step(stack).run(fetcher, jobs, runner.pool.size):
            if isinstance(value, Failure) and job is None:  # it is no row's fault
                raise value.error
            yield value.error if isinstance(value, Failure) else value
