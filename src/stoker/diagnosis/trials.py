"""Checks and times each remedy, and tries other workers."""

from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from stoker.diagnosis import hazards, remedies
from stoker.diagnosis.comparing import Comparison, compare
from stoker.diagnosis.findings import Finding, finding
from stoker.diagnosis.loaders import (
    copy_of,
    has_worker_processes,
    has_worker_threads,
    is_iterable,
    needs_no_workers,
    reads_a_table,
)
from stoker.diagnosis.time_budget import TimeBudget
from stoker.diagnosis.timing import Timing, timed
from stoker.runtime import machine

_SHORTEST = 0.6  # seconds for checking and timing a remedy
_PATIENCE = 30.0  # seconds beyond the budget, in which kernels may have to be compiled


class WorkerSetting(NamedTuple):
    number: int
    threads: bool = False

    def __str__(self) -> str:
        return f"{self.number} {'threads' if self.threads else 'workers'}"


class _Trial(NamedTuple):
    comparison: Comparison
    timing: Timing


def with_gains(
    time_budget: TimeBudget,
    found: list[Finding],
    base: Timing,
    seconds: float,
    base_name: str = "now",
) -> list[Finding]:
    """Returns the findings with their verdicts, and with gains over `base` where those are good."""

    @cache
    def outcome_of(remedy: str) -> _Trial | str:
        return _try_remedy(time_budget, remedy, seconds, base.repeats)

    def judged(each: Finding) -> Finding:
        ways, each = (each.remedy, *each.alternatives), replace(each, alternatives=())
        if not remedies.makes_a_loader(each.remedy):
            return each
        for remedy in ways:
            if isinstance(trial := outcome_of(remedy), _Trial):
                return _with_gain(replace(each, remedy=remedy), trial, base, base_name)
        return replace(each, remedy=remedies.withdrawn(each.remedy, str(outcome_of(each.remedy))))

    return list(map(judged, found))


def other_workers(loader: Any) -> list[WorkerSetting]:
    """The settings that are worth a trial, the likeliest first."""
    if needs_no_workers(loader):
        return []
    cpus = machine.cpus()
    settings = [WorkerSetting(0), WorkerSetting(cpus)]
    if reads_a_table(loader) or not is_iterable(loader):
        settings.append(WorkerSetting(cpus, threads=True))
    settings += [WorkerSetting(2 * cpus), WorkerSetting(max(cpus // 2, 2))]
    current = WorkerSetting(loader.num_workers, has_worker_threads(loader))
    if hazards.keeps_generators(loader) and not hazards.may_seed_its_workers(loader):
        settings = [each for each in settings if each.threads or not each.number]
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


def better_workers(loader: Any, workers: WorkerSetting) -> Finding:
    """Returns the finding that another setting of the workers is quicker."""
    code = "too-few-workers" if workers.number > loader.num_workers else "too-many-workers"
    evidence = f"{workers} were quicker than the {loader.num_workers} that it has"
    return finding(code, None, evidence, remedies.with_workers(loader, *workers))


def _time_with_workers(loader: Any, workers: WorkerSetting, seconds: float) -> Timing | None:
    if workers.number and not workers.threads and hazards.processes_would_repeat_draws(loader):
        return None
    return timed(copy_of(loader, workers.number, workers.threads), seconds)


def _try_remedy(
    time_budget: TimeBudget, remedy: str, seconds: float, repeats: bool
) -> _Trial | str:
    """Returns the trial, or why the remedy must not be pasted.

    It is checked even if the time is up, since unchecked advice is worth little.
    """
    if hazards.has_own_iter(loader := time_budget.loader):
        return f"This would drop {type(loader).__name__}.__iter__. Make the change in that class."
    import_module("stoker.kernels.io.copy")  # once here, and not again in each fork
    trial = partial(_check_and_time, loader, remedy, max(seconds, _SHORTEST), repeats)
    outcome = time_budget.attempt(trial, time_budget.left + _PATIENCE)
    return outcome if isinstance(outcome, _Trial | str) else "This was tried, and did not run."


def _check_and_time(loader: Any, remedy: str, seconds: float, repeats: bool) -> _Trial | str:
    def make() -> Any:
        """Runs the very code that the user is shown, with no other name than `loader`."""
        exec(remedy, names := {"loader": copy_of(loader), "__name__": "__main__"})
        return copy_of(names["loader"])

    if _has_other_processes(loader, make()) and hazards.processes_would_repeat_draws(loader):
        return (
            "Workers would repeat the draws of the dataset's own generator. First seed it from "
            "get_worker_info().seed in a worker_init_fn."
        )
    comparison = compare(loader, make, seconds / 2, repeats)
    if comparison.verdict == "sketch":
        return "This was tried, and was not shown to give your rows."
    return _Trial(comparison, timed(make(), seconds / 2))


def _has_other_processes(loader: Any, remedy: Any) -> bool:
    """Whether a remedy has worker processes that are not just those of the user's loader."""
    is_as_before = has_worker_processes(loader) and remedy.num_workers == loader.num_workers
    return has_worker_processes(remedy) and not is_as_before


def _with_gain(found: Finding, trial: _Trial, base: Timing, base_name: str) -> Finding:
    (verdict, extent), timing = trial
    if not timing.rate or not base.rate:
        return found
    rate = base.rate / base.workers if base.repeats else base.rate
    measured = (
        f"{timing.rate:,.0f} rows/s after a start-up of {timing.start_up:.2g} s, "
        f"against {rate:,.0f} {'distinct ones ' * base.repeats}{base_name}"
    )
    if timing.epochs > 1:
        measured += f"; that is over {timing.epochs:,} epochs, of which the first may be slower"
    if found.gains_later and timing.epochs < 3:
        measured += "; the trial ended before the third epoch"
    return replace(
        found, verdict=verdict, gain=timing.rate / rate, measured=measured, compared=extent
    )
