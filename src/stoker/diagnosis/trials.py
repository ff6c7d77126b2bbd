"""Times a loader with each remedy, and with other workers."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

import stoker
from stoker.diagnosis import remedies
from stoker.diagnosis.calls import Stacking
from stoker.diagnosis.findings import Finding
from stoker.diagnosis.loaders import (
    copy_of,
    has_worker_threads,
    is_iterable,
    is_ours,
    needs_no_workers,
)
from stoker.diagnosis.time_budget import TimeBudget
from stoker.diagnosis.timing import Timing, timed
from stoker.runtime import machine


class WorkerSetting(NamedTuple):
    number: int
    threads: bool = False

    def __str__(self) -> str:
        return f"{self.number} {'threads' if self.threads else 'workers'}"


def with_gains(
    time_budget: TimeBudget,
    found: list[Finding],
    base: Timing,
    seconds: float,
    base_name: str = "now",
) -> list[Finding]:
    """Tries each remedy, and returns the findings with their gains over `base`, where measured."""
    timings: dict[str, Timing | None] = {}
    for each in found:
        if each.remedy not in timings:
            timings[each.remedy] = _try_remedy(time_budget, each, seconds)
    return [_with_gain(each, timings[each.remedy], base, base_name) for each in found]


def other_workers(loader: Any) -> list[WorkerSetting]:
    """The settings that are worth a trial, the likeliest first."""
    if needs_no_workers(loader):
        return []
    cpus = machine.cpus()
    settings = [WorkerSetting(0), WorkerSetting(cpus)]
    if is_ours(loader) or not is_iterable(loader):
        settings.append(WorkerSetting(cpus, threads=True))
    settings += [WorkerSetting(2 * cpus), WorkerSetting(max(cpus // 2, 2))]
    current = WorkerSetting(loader.num_workers, has_worker_threads(loader))
    return [each for each in dict.fromkeys(settings) if each != current]


def rates_with(
    time_budget: TimeBudget, settings: list[WorkerSetting], base: Timing, seconds: float
) -> dict[WorkerSetting, float]:
    """Measures the rows per second of each setting that works, for as long as there is time."""
    rates = {}
    for workers in settings:
        if time_budget.left <= base.batch_seconds + seconds:
            break
        trial = partial(_time_with_workers, time_budget.loader, workers, seconds)
        timing = time_budget.attempt(trial, time_budget.left + 1)
        if isinstance(timing, Timing) and timing.rate and not timing.repeats:
            rates[workers] = timing.rate
    return rates


def better_workers(loader: Any, workers: WorkerSetting, rate: float, base: Timing) -> Finding:
    """Returns the finding that another setting of the workers is quicker."""
    return Finding(
        code="too-few-workers" if workers.number > loader.num_workers else "too-many-workers",
        file=None,
        line=None,
        evidence=f"{workers} were quicker than the {loader.num_workers} that it has",
        remedy=remedies.with_workers(loader, workers.number, workers.threads),
        gain=rate / base.rate,
        measured=f"{rate:,.0f} rows/s, against {base.rate:,.0f} now",
    )


def _time_with_workers(loader: Any, workers: WorkerSetting, seconds: float) -> Timing:
    return timed(copy_of(loader, workers.number, workers.threads), seconds)


def _try_remedy(time_budget: TimeBudget, found: Finding, seconds: float) -> Timing | None:
    """Times a remedy. Returns None if no time is left, or it is only advice, or it fails."""
    if not time_budget.left:
        return None
    if found.code == "tensor-from-list":
        trial = partial(_time_with_stacking, time_budget.loader, seconds)
    elif "\nloader = " in f"\n{found.remedy}":
        trial = partial(_time_with_code, time_budget.loader, found.remedy, seconds)
    else:
        return None
    if "stoker." in found.remedy:
        import_module("stoker.kernels.copy")  # once here, and not again in each fork
    timing = time_budget.attempt(trial, time_budget.left + 1)
    return timing if isinstance(timing, Timing) else None


def _time_with_stacking(loader: Any, seconds: float) -> Timing:
    with Stacking():
        return timed(copy_of(loader), seconds)


def _time_with_code(loader: Any, remedy: str, seconds: float) -> Timing:
    """Runs the very code that the user is shown."""
    names = {"loader": copy_of(loader), "stoker": stoker, "torch": torch, "np": np}
    exec(remedy, names)
    return timed(names["loader"], seconds)


def _with_gain(found: Finding, timing: Timing | None, base: Timing, base_name: str) -> Finding:
    if timing is None or not timing.rate or not base.rate:
        return found
    measured = (
        f"{timing.rate:,.0f} rows/s after a start-up of {timing.start_up:.2g} s, "
        f"against {base.rate:,.0f} {base_name}"
    )
    if ".map(...)" in found.remedy:
        measured += ", for reading alone"
    return replace(found, gain=timing.rate / base.rate, measured=measured)
