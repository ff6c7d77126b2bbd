"""The order of the experiments, and the share of the time that each gets."""

import os
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils import data

import stoker
from stoker.batch import generators
from stoker.batch.collation import map_tensors
from stoker.diagnosis import findings, places
from stoker.diagnosis.anatomy import Anatomy, Stacking, bytes_for_a_row, dissect, is_iterable
from stoker.diagnosis.findings import Finding, finding, rebuilt
from stoker.diagnosis.isolation import Trouble, isolated
from stoker.diagnosis.places import Line
from stoker.diagnosis.report import Report
from stoker.diagnosis.timing import Timing, copy_of, timed
from stoker.loader import routing
from stoker.loader.loader import DataLoader
from stoker.storage import machine
from stoker.storage.progress import progress

_WORTH_IT = 1.4  # a smaller gain in so short a trial may be noise
_BOUND = 1.1
_GRACE = 3.0  # seconds for workers to start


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
    return examine(loader, step, seconds, places.caller())


def examine(
    loader: Any, step: Callable[[Any], object] | float | None, seconds: float, line: Line | None
) -> Report:
    """`step` may be the seconds that one was seen to take. `line` is where the loader is used."""
    with progress("Examining the loader", 100) as advance:
        visit = _Visit(loader, seconds, advance)
        report = visit.run(step)
    return replace(report, findings=[each.at(line) for each in report.findings])


@dataclass
class _Visit:
    loader: Any
    seconds: float
    advance: Callable[[int], object]
    began: float = field(default_factory=time.perf_counter)
    shown: int = 0

    @property
    def left(self) -> float:
        return self.began + self.seconds - time.perf_counter()

    def attempt(self, work: Callable[[], Any], patience: float | None = None) -> Any:
        outcome = isolated(work, max(self.left, 0) + _GRACE if patience is None else patience)
        done = min(int(100 * (1 - self.left / self.seconds)), 100)
        self.advance(done - self.shown)
        self.shown = done
        return outcome

    def run(self, step: Callable[[Any], object] | float | None) -> Report:
        loader, report = self.loader, Report()
        spawns = (
            getattr(loader.multiprocessing_context, "_name", "fork") != "fork" or os.name != "posix"
        )
        patience = self.seconds + (_GRACE * (5 if spawns else 1) if loader.num_workers else 0.5)
        base = self.attempt(
            partial(_baseline, loader, self.seconds * 0.2, callable(step)), patience
        )
        if isinstance(base, Trouble):
            return self._troubled(base)
        if not base.total_batches:
            return Report("empty", ["The loader is empty: it ended without a batch."])
        report.rows_per_second, report.batch_seconds, report.start_up = (
            base.rate,
            base.batch_seconds,
            base.start_up,
        )
        if not base.ended and not _has_length(loader):
            report.status = "endless"
            report.notes.append(
                f"It has no length and had not ended after {base.total_batches:,} batches, "
                "so it may be endless."
            )
        step_seconds = self._replay(step, base, report) if callable(step) else step
        anatomy = (
            self.attempt(partial(dissect, loader, self.seconds * 0.2)) if self.left > 0 else None
        )
        anatomy = anatomy if isinstance(anatomy, Anatomy) else None
        found = list(findings.from_timing(loader, base, anatomy))
        if anatomy:
            report.stages = {
                name: share * anatomy.timing.batch_seconds for name, share in anatomy.stages.items()
            }
            if loader.num_workers and not findings.is_ours(loader):
                report.stages["hand-over"] = base.consumer / max(base.batches, 1)
            report.hottest = anatomy.hottest
        if step_seconds:
            overlaps, batch = loader.num_workers or findings.is_ours(loader), base.batch_seconds
            report.step_seconds = step_seconds
            report.ceiling = max(batch / step_seconds, 1) if overlaps else 1 + batch / step_seconds
        if report.ceiling is not None and report.ceiling < _BOUND:
            evidence = (
                f"a step takes {1e3 * (step_seconds or 0):.3g} ms, and a batch "
                f"{1e3 * base.batch_seconds:.3g} ms"
            )
            found = [each for each in found if each.code != "disk-bound"]
            report.findings = [
                *found,
                finding(
                    "not-input-bound",
                    None,
                    evidence,
                    "# Leave the loader as it is, and profile the step.",
                ),
            ]
            return report
        found += findings.from_anatomy(loader, anatomy) if anatomy else []
        found += [] if base.repeats else self._redundant(anatomy)
        settings = self._settings()
        share = (
            max(self.left, 0) / (len({each.remedy for each in found}) + len(settings) + 0.5) * 0.7
        )
        tried: dict[str, Any] = {}
        report.findings = [self._tried(each, base, share, tried) for each in found]
        self._sweep(settings, base, share, report)
        return report

    def _troubled(self, trouble: Trouble) -> Report:
        where = f" at {trouble.line.file}:{trouble.line.number}" if trouble.line else ""
        report = Report(trouble.kind, [f"The loader {trouble.kind}{where}: {trouble.text}"])
        spawned = getattr(self.loader.multiprocessing_context, "_name", "fork") != "fork"
        if trouble.starting or (spawned and "exited unexpectedly" in trouble.text):
            remedy = rebuilt(
                self.loader, num_workers=self.loader.num_workers, worker_method="thread"
            )
            found, share = (
                finding("workers-cannot-start", trouble.line, trouble.text, remedy),
                max(self.left, 0.5) / 4,
            )
            alone = self.attempt(lambda: timed(copy_of(self.loader, 0), share))
            report.findings = [
                self._tried(found, alone, share, {}, "no workers")
                if isinstance(alone, Timing)
                else found
            ]
        return report

    def _replay(self, step: Callable[[Any], object], base: Timing, report: Report) -> float | None:
        """In this process, where the model is."""
        if not base.first:
            report.notes.append("A batch cannot be pickled, so the step was not timed.")
            return None
        batch, device, times = (
            pickle.loads(base.first[0]),
            getattr(self.loader, "device", None),
            list[float](),
        )
        batch = batch if device is None else map_tensors(lambda tensor: tensor.to(device), batch)
        deadline = time.perf_counter() + self.seconds * 0.1
        with generators.untouched():
            while len(times) < 2 or (time.perf_counter() < deadline and len(times) < 100):
                began = time.perf_counter()
                step(batch)
                if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                    torch.cuda.synchronize()
                times.append(time.perf_counter() - began)
        return float(np.median(times[1:]))

    def _redundant(self, anatomy: Anatomy | None) -> list[Finding]:
        loader, workers = self.loader, self.loader.num_workers
        if workers < 2 or not is_iterable(loader) or findings.is_ours(loader) or self.left <= 0:
            return []
        alone, shared = (
            self.attempt(partial(bytes_for_a_row, loader, n, self.seconds * 0.05))
            for n in (1, workers)
        )
        if (
            not isinstance(alone, float)
            or not isinstance(shared, float)
            or not 1 < alone < shared / (0.75 * workers)
        ):
            return []
        evidence = (
            f"one of {workers} workers reads {shared:,.0f} bytes for each sample that it keeps, "
            f"and a lone one {alone:,.0f}"
        )
        return [
            finding(
                "redundant-decode",
                places.definition(loader.dataset, "__iter__"),
                evidence,
                findings.stream_remedy(loader, anatomy),
            )
        ]

    def _tried(
        self,
        found: Finding,
        base: Timing,
        seconds: float,
        tried: dict[str, Any],
        other: str = "now",
    ) -> Finding:
        """What is run is the very code that is shown."""
        stacking = found.code == "tensor-from-list"
        if (
            found.remedy not in tried
            and self.left > 0
            and (stacking or "\nloader = " in f"\n{found.remedy}")
        ):
            trial = (
                partial(_stacked, self.loader, seconds)
                if stacking
                else partial(_pasted, self.loader, found.remedy, seconds)
            )
            if "stoker." in found.remedy:  # once here, and not again in each fork
                import_module("stoker.kernels.copy")
            tried[found.remedy] = self.attempt(trial, max(self.left, 0) + 1)
        if (
            not isinstance(timing := tried.get(found.remedy), Timing)
            or not timing.rate
            or not base.rate
        ):
            return found
        measured = (
            f"{timing.rate:,.0f} rows/s after a start-up of {timing.start_up:.2g} s, against "
            f"{base.rate:,.0f} {other}"
        )
        reading = ", for reading alone" if ".map(...)" in found.remedy else ""
        return replace(found, gain=timing.rate / base.rate, measured=measured + reading)

    def _settings(self) -> list[tuple[int, bool]]:
        """Numbers of workers, and whether they are threads."""
        loader, cpus = self.loader, machine.cpus()
        recipe = routing.recipe_for(loader)[0] if isinstance(loader, DataLoader) else None
        if recipe is not None and not recipe.python:
            return []
        now = (
            loader.num_workers,
            getattr(loader, "worker_method", "") == "thread" and loader.num_workers > 0,
        )
        settings = [
            (0, False),
            (cpus, False),
            (cpus, True),
            (2 * cpus, False),
            (max(cpus // 2, 2), False),
        ]
        threadable = recipe is not None or not is_iterable(loader)
        return [
            each for each in dict.fromkeys(settings) if each != now and (threadable or not each[1])
        ]

    def _sweep(
        self, settings: list[tuple[int, bool]], base: Timing, seconds: float, report: Report
    ) -> None:
        loader, rates = self.loader, {}
        for workers, threads in settings:
            if self.left > base.batch_seconds + seconds:
                timing = self.attempt(
                    partial(_with_workers, loader, workers, threads, seconds),
                    self.left + 1,
                )
                if isinstance(timing, Timing) and timing.rate and not timing.repeats:
                    rates[workers, threads] = timing.rate
        words = {(n, t): f"{n} {'threads' if t else 'workers'}" for n, t in rates}
        report.trials = {"as it is": base.rate} | {
            words[setting]: rate for setting, rate in rates.items()
        }
        if not rates or base.repeats:
            return
        (workers, threads), best = max(rates.items(), key=lambda pair: pair[1])
        if best > _WORTH_IT * base.rate:
            report.best = words[workers, threads]
            kind = (
                "stoker.DataLoader"
                if threads or isinstance(loader, DataLoader)
                else "torch.utils.data.DataLoader"
            )
            remedy = rebuilt(
                loader, kind=kind, num_workers=workers, worker_method="thread" if threads else ...
            )
            evidence = f"{report.best} were quicker than the {loader.num_workers} that it has"
            code = "too-few-workers" if workers > loader.num_workers else "too-many-workers"
            measured = f"{best:,.0f} rows/s, against {base.rate:,.0f} now"
            report.findings.append(
                Finding(code, None, None, evidence, remedy, best / base.rate, measured)
            )


def _has_length(loader: Any) -> bool:
    with suppress(Exception):
        return len(loader) >= 0
    return False


def _baseline(loader: Any, seconds: float, keep: bool) -> Timing:
    timing = timed(copy_of(loader), seconds, keep)
    batches, timing.first = timing.first, []
    with suppress(Exception):
        timing.first = [pickle.dumps(batch) for batch in batches]
    return timing


def _with_workers(loader: Any, workers: int, threads: bool, seconds: float) -> Timing:
    return timed(copy_of(loader, workers, threads), seconds)


def _stacked(loader: Any, seconds: float) -> Timing:
    with Stacking():
        return timed(copy_of(loader), seconds)


def _pasted(loader: Any, remedy: str, seconds: float) -> Timing:
    names = {"loader": copy_of(loader), "stoker": stoker, "torch": torch, "np": np}
    exec(remedy, names)
    return timed(names["loader"], seconds)
