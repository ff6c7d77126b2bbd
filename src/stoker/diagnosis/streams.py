"""Tests what each worker of an `IterableDataset` reads and gives."""

from functools import partial
from typing import Any

from stoker.diagnosis.anatomy import as_worker, bytes_for_a_row
from stoker.diagnosis.comparing import rows_of, stable_leaves
from stoker.diagnosis.isolation import ExperimentFailure
from stoker.diagnosis.loaders import copy_of, has_worker_processes, is_iterable, reads_a_table
from stoker.diagnosis.time_budget import TimeBudget


def has_several_workers(loader: Any) -> bool:
    return loader.num_workers > 1 and is_iterable(loader) and not reads_a_table(loader)


def workers_repeat_rows(time_budget: TimeBudget) -> bool:
    """Whether workers give the same rows, though augmentation or a shuffle makes batches differ.

    Two that are seeded alike then give the same. So do two that only make up random rows, which is
    why they must also share rows when they are seeded apart.
    """
    loader, seconds = time_budget.loader, time_budget.seconds * 0.04
    if not has_several_workers(loader) or not has_worker_processes(loader):
        return False
    stable = time_budget.attempt(partial(_stable_leaves_of_one, loader))
    if isinstance(stable, ExperimentFailure):
        return False
    runs = []
    for worker, seed in ((0, 0), (1, 0), (1, 1)):
        run = time_budget.attempt(partial(_rows_of_worker, loader, worker, seed, stable, seconds))
        if isinstance(run, ExperimentFailure) or len(set(run)) < 2:
            return False
        runs.append(run)
    first, alike, apart = runs
    ignores_worker_id = first[: len(alike)] == alike[: len(first)]
    return ignores_worker_id and len(set(first) & set(apart)) > len(set(apart)) / 100


def bytes_read_in_vain(time_budget: TimeBudget) -> tuple[float, float] | None:
    """If each worker reads all to keep its share, returns a row's bytes: alone, and shared."""
    loader, seconds = time_budget.loader, time_budget.seconds * 0.05
    if not has_several_workers(loader) or not time_budget.left:
        return None
    alone = time_budget.attempt(partial(bytes_for_a_row, loader, 1, seconds))
    shared = time_budget.attempt(partial(bytes_for_a_row, loader, loader.num_workers, seconds))
    if isinstance(alone, ExperimentFailure) or isinstance(shared, ExperimentFailure):
        return None
    # If each of n workers reads everything, it reads n times as much for a row. 0.75 is a margin.
    return (alone, shared) if 1 < alone < shared / (0.75 * loader.num_workers) else None


def _stable_leaves_of_one(loader: Any) -> list[int] | None:
    with as_worker(loader, 0, loader.num_workers):
        return stable_leaves(copy_of(loader, workers=0))


def _rows_of_worker(
    loader: Any, worker: int, seed: int, stable: list[int] | None, seconds: float
) -> list[Any]:
    with as_worker(loader, worker, loader.num_workers):
        return rows_of(copy_of(loader, workers=0), stable, seconds, seed)[0]
