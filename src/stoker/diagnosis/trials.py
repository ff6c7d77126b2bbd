"""Checks and times each remedy, and tries other workers."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from stoker.diagnosis import remedies
from stoker.diagnosis.comparing import Verdict, verdict_on
from stoker.diagnosis.findings import Finding, finding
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

_SHORTEST = 0.6  # seconds for checking and timing a remedy
_PATIENCE = 30.0  # seconds beyond the budget, in which kernels may have to be compiled


class WorkerSetting(NamedTuple):
    number: int
    threads: bool = False

    def __str__(self) -> str:
        return f"{self.number} {'threads' if self.threads else 'workers'}"


class _Trial(NamedTuple):
    verdict: Verdict
    timing: Timing


def with_gains(
    time_budget: TimeBudget,
    found: list[Finding],
    base: Timing,
    seconds: float,
    base_name: str = "now",
) -> list[Finding]:
    """Returns the findings with their verdicts, and with gains over `base` where those are good."""
    outcomes: dict[str, _Trial | None] = {}
    results = []
    for each in found:
        # If none can be checked, the last is the one that asks least of the dataset.
        for remedy in (each.remedy, *each.alternatives):
            if remedy not in outcomes:
                outcomes[remedy] = _try_remedy(time_budget, remedy, seconds, base.repeats)
            if outcomes[remedy] is not None:
                break
        chosen = replace(each, remedy=remedy, alternatives=())
        results.append(_with_gain(chosen, outcomes[remedy], base, base_name))
    return results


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


def better_workers(loader: Any, workers: WorkerSetting) -> Finding:
    """Returns the finding that another setting of the workers is quicker."""
    code = "too-few-workers" if workers.number > loader.num_workers else "too-many-workers"
    evidence = f"{workers} were quicker than the {loader.num_workers} that it has"
    return finding(code, None, evidence, remedies.with_workers(loader, *workers))


def _time_with_workers(loader: Any, workers: WorkerSetting, seconds: float) -> Timing:
    return timed(copy_of(loader, workers.number, workers.threads), seconds)


def _try_remedy(
    time_budget: TimeBudget, remedy: str, seconds: float, repeats: bool
) -> _Trial | None:
    """Returns None if the remedy is only advice, or fails, or gives other rows.

    It is checked even if the time is up, since unchecked advice is worth little.
    """
    if "\nloader = " not in remedy:
        return None
    import_module("stoker.kernels.copy")  # once here, and not again in each fork
    trial = partial(_check_and_time, time_budget.loader, remedy, max(seconds, _SHORTEST), repeats)
    outcome = time_budget.attempt(trial, time_budget.left + _PATIENCE)
    return outcome if isinstance(outcome, _Trial) else None


def _check_and_time(loader: Any, remedy: str, seconds: float, repeats: bool) -> _Trial | None:
    def make() -> Any:
        """Runs the very code that the user is shown, with no other name than `loader`."""
        exec(remedy, names := {"loader": copy_of(loader), "__name__": "__main__"})
        return copy_of(names["loader"])

    verdict = verdict_on(loader, make, seconds / 2, repeats)
    return None if verdict == "sketch" else _Trial(verdict, timed(make(), seconds / 2))


def _with_gain(found: Finding, trial: _Trial | None, base: Timing, base_name: str) -> Finding:
    if trial is None or not trial.timing.rate or not base.rate:
        return found
    verdict, timing = trial
    rate = base.rate / base.workers if base.repeats else base.rate
    measured = (
        f"{timing.rate:,.0f} rows/s after a start-up of {timing.start_up:.2g} s, "
        f"against {rate:,.0f} {'distinct ones ' * base.repeats}{base_name}"
    )
    return replace(found, verdict=verdict, gain=timing.rate / rate, measured=measured)
