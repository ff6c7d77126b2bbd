"""Runs the doctor's experiments in order, and divides the time between them."""

import os
import pickle
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils import data

from stoker.batch import generators
from stoker.batch.nested import map_tensors
from stoker.diagnosis import findings, remedies, streams, trials, user_lines
from stoker.diagnosis.anatomy import Anatomy, hottest_lines, inspect_loader
from stoker.diagnosis.findings import Finding, finding
from stoker.diagnosis.isolation import ExperimentFailure
from stoker.diagnosis.loaders import copy_of, has_length, reads_a_table, spawns
from stoker.diagnosis.report import Report
from stoker.diagnosis.time_budget import WORKER_START_SECONDS, TimeBudget
from stoker.diagnosis.timing import Timing, timed
from stoker.diagnosis.user_lines import Line
from stoker.importing import require_extra
from stoker.loader.loader import DataLoader
from stoker.runtime.progress import progress

TrainingStep = Callable[[Any], object]

_MIN_GAIN = 1.4  # a smaller gain in so short a trial may be noise
_INPUT_BOUND = 1.1  # the least that a quicker loader must be able to gain
_USERS_SHARE = 0.2  # of the time, from which the user's own lines are worth a look


def doctor(
    loader: data.DataLoader[Any], step: Callable[[Any], object] | None = None, seconds: float = 10
) -> Report:
    """Find out why a loader is slow. Its state and the global generators stay as they were.

    Args:
        loader: Any PyTorch loader, Stoker's or not.
        step: One training step, which is called several times on one batch.
        seconds: About how long to take.
    """
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"expected a DataLoader, found {type(loader).__name__}")
    if not seconds > 0:
        raise ValueError(f"seconds must be positive, not {seconds}")
    require_profiler()
    return examine(loader, step, seconds, user_lines.caller())


def require_profiler() -> None:
    """Raise before any time is spent, if the doctor's extra is not installed."""
    require_extra("pyinstrument", "doctor", "The doctor")


def examine(
    loader: Any, step: TrainingStep | float | None, seconds: float, line: Line | None
) -> Report:
    """Runs the experiments on a loader, and returns the report.

    `step` is a training step, or the seconds that one took. `line` is where the loader is used.
    """
    with progress("Examining the loader", 100) as advance:
        report = _run(TimeBudget(loader, seconds, advance), step)
    return replace(report, findings=[each.at(line) for each in report.findings])


def _run(time_budget: TimeBudget, step: TrainingStep | float | None) -> Report:
    loader = time_budget.loader
    baseline = partial(_baseline, loader, time_budget.seconds * 0.2, keep_first=callable(step))
    base = time_budget.attempt(baseline, time_budget.seconds + _seconds_to_start(loader))
    if isinstance(base, ExperimentFailure):
        return _report_of_failure(time_budget, base)
    if not base.total_batches:
        return Report("empty", ["The loader is empty: it ended without a batch."])
    report = _report_of_timing(loader, base)

    step_seconds = _time_step(time_budget, step, base, report) if callable(step) else step
    anatomy = _anatomy(time_budget)
    if anatomy:
        report.stages = _stages(loader, base, anatomy)
        report.hottest = anatomy.profile.hottest
    else:
        report.notes.append("No profile was taken, so causes may be missed. Try more `seconds`.")
    base.repeats = base.repeats or streams.workers_repeat_rows(time_budget)
    found = list(findings.from_timing(loader, base, anatomy))

    if step_seconds:
        report.step_seconds = step_seconds
        report.ceiling = _ceiling(loader, base.batch_seconds, step_seconds)
        if report.ceiling < _INPUT_BOUND:
            found = [each for each in found if each.code != "disk-bound"]
            report.findings = trials.with_gains(time_budget, found, base, time_budget.left / 2)
            report.findings.append(findings.not_input_bound(step_seconds, base.batch_seconds))
            return report

    if not base.repeats and (sizes := streams.bytes_read_in_vain(time_budget)):
        found.append(findings.redundant_decode(loader, *sizes, anatomy))
    # A stream that is not split has its remedy already.
    is_unsplit = any(each.code in ("repeated-stream", "redundant-decode") for each in found)
    if anatomy and not is_unsplit:
        found += findings.from_anatomy(loader, anatomy)
    _add_trials(time_budget, found, base, report)
    if not report.findings and _shows_headroom(report):
        _add_unexplained_time(time_budget, report)
    return report


def _shows_headroom(report: Report) -> bool:
    """Whether the report says that loading could be quicker: by its step, a trial or its lines."""
    if report.ceiling is not None:
        return report.ceiling >= _INPUT_BOUND
    quickest = max(report.trials.values(), default=0)
    in_lines = sum(share for _, share in report.hottest)
    return quickest > _INPUT_BOUND * (report.rows_per_second or 0) or in_lines > _USERS_SHARE


def _add_unexplained_time(time_budget: TimeBudget, report: Report) -> None:
    loader = time_budget.loader
    if report.hottest and not isinstance(loader, DataLoader):  # which keeps nothing when traced
        lines = time_budget.attempt(partial(hottest_lines, loader, time_budget.seconds * 0.05))
        if isinstance(lines, list) and lines:
            report.hottest = lines
    report.findings.append(findings.unexplained_time(loader, report.hottest, report.stages))


def _seconds_to_start(loader: Any) -> float:
    if not loader.num_workers:
        return 0.5
    return (
        5 * WORKER_START_SECONDS if spawns(loader) or os.name != "posix" else WORKER_START_SECONDS
    )


def _baseline(loader: Any, seconds: float, keep_first: bool) -> Timing:
    """Times the loader as it is. Its first batch comes back pickled, or else not at all."""
    timing = timed(copy_of(loader), seconds, keep_first)
    batches = timing.first
    timing.first = []
    with suppress(Exception):
        timing.first = [pickle.dumps(batch) for batch in batches]
    return timing


def _report_of_failure(time_budget: TimeBudget, failure: ExperimentFailure) -> Report:
    where = f" at {failure.line.file}:{failure.line.number}" if failure.line else ""
    report = Report(failure.kind, [f"The loader {failure.kind}{where}: {failure.text}"])
    loader = time_budget.loader
    if failure.starting or (spawns(loader) and "exited unexpectedly" in failure.text):
        remedy = remedies.with_workers(loader, loader.num_workers, threads=True)
        found = [finding("workers-cannot-start", failure.line, failure.text, remedy)]
        seconds = max(time_budget.left, 0.5) / 4
        alone = time_budget.attempt(lambda: timed(copy_of(loader, workers=0), seconds))
        if isinstance(alone, Timing):
            working = replace(time_budget, loader=copy_of(loader, loader.num_workers, threads=True))
            found = trials.with_gains(working, found, alone, seconds, "with no workers")
        report.findings = found
    return report


def _report_of_timing(loader: Any, base: Timing) -> Report:
    report = Report(
        rows_per_second=base.rate, batch_seconds=base.batch_seconds, start_up=base.start_up
    )
    if not base.ended and not has_length(loader):
        report.status = "endless"
        report.notes.append(
            f"It has no length and had not ended after {base.total_batches:,} batches, "
            "so it may be endless."
        )
    return report


def _time_step(
    time_budget: TimeBudget, step: TrainingStep, base: Timing, report: Report
) -> float | None:
    """Returns the median seconds of a training step, leaving out the first as a warm-up.

    The step runs in this process, since a fork cannot use the model's GPU.
    """
    if not base.first:
        report.notes.append("A batch cannot be pickled, so the step was not timed.")
        return None
    batch = pickle.loads(base.first[0])
    if (device := getattr(time_budget.loader, "device", None)) is not None:
        batch = map_tensors(lambda tensor: tensor.to(device), batch)
    times: list[float] = []
    deadline = time.perf_counter() + time_budget.seconds * 0.1
    with generators.preserve_rng_state():
        while len(times) < 2 or (time.perf_counter() < deadline and len(times) < 100):
            began = time.perf_counter()
            step(batch)
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def _anatomy(time_budget: TimeBudget) -> Anatomy | None:
    if not time_budget.left:
        return None
    outcome = time_budget.attempt(
        partial(inspect_loader, time_budget.loader, time_budget.seconds * 0.2)
    )
    return outcome if isinstance(outcome, Anatomy) else None


def _stages(loader: Any, base: Timing, anatomy: Anatomy) -> dict[str, float]:
    """The seconds that a batch spends in each stage."""
    batch_seconds = anatomy.timing.batch_seconds
    stages = {name: share * batch_seconds for name, share in anatomy.profile.stages.items()}
    if loader.num_workers and not reads_a_table(loader):  # the profile was taken without workers
        stages["hand-over"] = base.consumer / max(base.batches, 1)
    return stages


def _ceiling(loader: Any, batch_seconds: float, step_seconds: float) -> float:
    """How many times quicker the loop would be if loading took no time."""
    ratio = batch_seconds / step_seconds
    loads_during_step = loader.num_workers or reads_a_table(loader)
    return max(ratio, 1) if loads_during_step else 1 + ratio


def _add_trials(
    time_budget: TimeBudget, found: list[Finding], base: Timing, report: Report
) -> None:
    """Shares the time that is left between the remedies and other settings of the workers."""
    settings = trials.other_workers(time_budget.loader)
    count = len({each.remedy for each in found}) + len(settings)
    seconds = 0.7 * time_budget.left / (count + 0.5)
    report.findings = trials.with_gains(time_budget, found, base, seconds)
    rates = trials.rates_with(time_budget, settings, base, seconds)
    report.trials = {"as it is": base.rate} | {str(each): rate for each, rate in rates.items()}
    if not rates or base.repeats:
        return
    best = max(rates, key=lambda workers: rates[workers])
    if rates[best] > _MIN_GAIN * base.rate:
        better = trials.better_workers(time_budget.loader, best)
        [better] = trials.with_gains(time_budget, [better], base, seconds)
        if better.gain is None or better.gain > 1:  # or the first measurement was noise
            report.best = str(best)
            report.findings.append(better)
