"""The doctor's report: as a page of text, as HTML and as plain values."""

import html
import linecache
import os
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from stoker.diagnosis.findings import Finding
from stoker.diagnosis.user_lines import Line
from stoker.errors import printable

_BAR_WIDTH = 30  # characters
_WIDTH = 96
_VERDICTS = {
    "identical": "Checked: identical to yours.",
    "same rows": "Checked: the same rows, with other random draws, order or rounding.",
    "sketch": "A sketch: not shown to give your rows.",
}


@dataclass
class Report:
    """The result of `stoker.doctor`: measurements and findings. It prints as a page of text.

    `status` is "ok", "raises", "empty", "endless" or "hangs". All times are in seconds.
    """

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
        """Return the report as plain values, such as for JSON."""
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
            every = _time_text(self.batch_seconds)
            lines.append(f"{self.rows_per_second:,.0f} rows/s: a batch every {every}.")
        for paragraph in self._paragraphs():
            lines += ["", *paragraph]
        return [line.rstrip() for line in lines]

    def _paragraphs(self) -> Iterator[list[str]]:
        if self.stages:
            yield _chart(self.start_up or 0, self.stages)
        if self.hottest:
            yield ["Hottest lines:", *(_hot_line(line, share) for line, share in self.hottest)]
        if len(self.trials) > 1:
            rates = "; ".join(f"{name}, {rate:,.0f}" for name, rate in self.trials.items())
            yield [f"Rows/s: {rates}"]
        if self.ceiling is not None:
            limit = f"no loader could gain more than {self.ceiling:.2f}x"
            yield [
                f"A step takes {_time_text(self.step_seconds)}. Computed from both times, {limit}."
            ]
        if any(finding.gain for finding in self.findings):
            yield ["In the code below, `loader` stands for this loader, whatever you call it."]
        keeping = {finding.remedy for finding in self.findings if finding.gains_later}
        yield from (_describe(finding, finding.remedy in keeping) for finding in self.findings)
        if not self.findings and self.rows_per_second is not None:
            yield ["No findings."]


def _chart(start_up: float, stages: dict[str, float]) -> list[str]:
    lines = ["Time for a batch, as one process works (split by a sampling profiler):"]
    longest = max(stages.values()) or 1
    for name, seconds in {"start-up (once)": start_up, **stages}.items():
        bar = "#" * min(round(_BAR_WIDTH * seconds / longest), _BAR_WIDTH)
        lines.append(f"  {name:<16}{_time_text(seconds):>9}  {bar}")
    return lines


def _hot_line(line: Line, share: float) -> str:
    code = linecache.getline(line.file, line.number).strip()
    return f"  {share:4.0%}  {_location(line.file, line.number)}  {code:.60}"


def _describe(finding: Finding, gains_later: bool) -> list[str]:
    lines = [f"[{finding.code}] {_location(finding.file, finding.line)}"]
    lines += _wrap(f"{finding.evidence[:1].upper()}{finding.evidence[1:]}.")
    lines += [f"      {code}" for code in finding.remedy.split("\n")]
    if finding.gain is not None:
        verdict = _VERDICTS[finding.verdict]
        lines += _wrap(f"{verdict} Compared: {finding.compared}.")
        lines += _wrap(f"Measured: {finding.gain:,.1f}x ({finding.measured}).")
        if finding.gain < 1 and gains_later:
            lines += _wrap("That is slower so far. Time your third epoch before you decide.")
        elif finding.gain < 1 and finding.code not in ("repeated-stream", "workers-cannot-start"):
            lines += _wrap("That is slower, so it is not worth pasting.")
    elif finding.code not in ("not-input-bound", "unexplained-time"):
        lines += _wrap(_VERDICTS[finding.verdict])
    return lines


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent="  ", subsequent_indent="  ")


def _time_text(seconds: float | None) -> str:
    seconds = seconds or 0
    # From 999.5 ms on, three digits would print as "1e+03 ms".
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1e3, 3):.3g} ms"


def _location(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
