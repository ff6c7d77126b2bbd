"""The doctor's report: as a page of text, as HTML and as plain values."""

import html
import linecache
import os
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from stoker.diagnosis.findings import Finding
from stoker.diagnosis.places import Line
from stoker.errors import printable

_BAR, _WIDTH = 30, 96


@dataclass
class Report:
    """`status` is "ok", "raises", "empty", "endless" or "hangs". All times are in seconds."""

    status: str = "ok"
    notes: list[str] = field(default_factory=list)
    rows_per_second: float | None = None
    batch_seconds: float | None = None
    start_up: float | None = None
    stages: dict[str, float] = field(default_factory=dict)  # for one batch
    hottest: list[tuple[Line, float]] = field(default_factory=list)
    step_seconds: float | None = None
    ceiling: float | None = None  # the most that any loader could gain
    trials: dict[str, float] = field(default_factory=dict)  # rows a second
    best: str | None = None
    findings: list[Finding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        hottest = [
            {"file": line.file, "line": line.number, "share": share} for line, share in self.hottest
        ]
        return asdict(self) | {"hottest": hottest}

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _repr_html_(self) -> str:
        return f'<pre style="line-height: 1.3">{html.escape(repr(self))}</pre>'

    def _lines(self) -> list[str]:
        lines = [*self.notes]
        if self.rows_per_second is not None:
            lines.append(
                f"{self.rows_per_second:,.0f} rows/s: a batch every {_time(self.batch_seconds)}."
            )
        if self.stages:
            bars = {"start-up (once)": self.start_up or 0, **self.stages}
            longest = max(self.stages.values()) or 1
            lines += ["", "Time for a batch, as one process works (split by a sampling profiler):"]
            lines += [
                f"  {name:<16}{_time(value):>9}  {'#' * min(round(_BAR * value / longest), _BAR)}"
                for name, value in bars.items()
            ]
        if self.hottest:
            lines += ["", "Hottest lines:"]
            lines += [
                f"  {share:4.0%}  {_place(*line)}  {linecache.getline(*line).strip():.60}"
                for line, share in self.hottest
            ]
        if len(self.trials) > 1:
            lines += [
                "",
                "Rows/s: "
                + "; ".join(f"{name}, {rate:,.0f}" for name, rate in self.trials.items()),
            ]
        if self.ceiling is not None:
            lines += [
                "",
                f"A step takes {_time(self.step_seconds)}. Computed from both times, no "
                f"loader could gain more than {self.ceiling:.2f}x.",
            ]
        for finding in self.findings:
            lines += ["", f"[{finding.code}] {_place(finding.file, finding.line)}".strip()]
            gain = (
                "Not tried."
                if finding.gain is None
                else f"Measured: {finding.gain:,.1f}x ({finding.measured})."
            )
            lines += _wrapped(f"{finding.evidence[:1].upper()}{finding.evidence[1:]}.")
            lines += [f"      {code}" for code in finding.remedy.split("\n")]
            lines += _wrapped(gain) if finding.code != "not-input-bound" else []
        if not self.findings and self.rows_per_second is not None:
            lines += ["", "No findings."]
        return [line.rstrip() for line in lines]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _time(seconds: float | None) -> str:
    seconds = seconds or 0
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1e3, 3):.3g} ms"


def _place(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
