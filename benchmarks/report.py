"""The results as a Markdown table and a chart, and their place in docs/performance.md."""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

from benchmarks.rows import Row
from stoker.runtime import machine

HEADER = (
    "| Workload | Stoker, per second | Against | Per second | Ratio (range) | Target | Peak GB "
    "|\n|---|--:|---|--:|--:|--:|--:|"
)


@dataclass(frozen=True)
class Series:
    rates: list[float]  # one for each repeat
    peak: int  # bytes of memory


@dataclass(frozen=True)
class Result:
    row: Row
    ours: Series
    theirs: Series

    @property
    def ratios(self):
        return [a / b for a, b in zip(self.ours.rates, self.theirs.rates, strict=True)]


def figure(value):
    return f"{float(f'{value:.3g}'):,.10g}"


def line(result):
    row, ratios = result.row, result.ratios
    target = f"{row.target:.3g}" if row.target else ""
    cells = [
        row.title,
        figure(median(result.ours.rates)),
        row.against,
        figure(median(result.theirs.rates)),
        f"**{figure(median(ratios))}** ({figure(min(ratios))} to {figure(max(ratios))})",
        f"{target} **missed**" if median(ratios) < (row.target or 0) else target,
        f"{result.ours.peak / 1e9:.1f} / {result.theirs.peak / 1e9:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def setting(repeats):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ("torch", "torchvision", "numpy", "numba", "h5py", "pyarrow")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    cpu = f"{machine.cpus()} cores of {model[1] if model else platform.machine()}"
    return (
        f"Medians of {repeats} runs on {cpu}, {platform.system()}, Python "
        f"{platform.python_version()}, {versions}."
    )


def publish(docs, text, results):
    from matplotlib.figure import Figure

    page = docs / "performance.md"
    marks = "<!-- results -->\n", "\n<!-- end of results -->"
    updated = re.sub("(?s)" + ".*".join(marks), lambda _: text.join(marks), page.read_text("utf-8"))
    page.write_text(updated, "utf-8")
    bars = {each.row.title: median(each.ratios) for each in results if each.row.against == "stock"}
    chart = Figure(figsize=(8, 0.3 * len(bars) + 1), layout="constrained")
    axes = chart.subplots()
    titles = sorted(bars, key=bars.get)
    drawn = axes.barh(titles, [bars[title] - 1 for title in titles], left=1, color="#c2571a")
    axes.bar_label(drawn, [figure(bars[title]) for title in titles], padding=3)
    axes.set(
        xscale="log",
        xlabel="times the rate of PyTorch's loader",
        xlim=(0.8, 2 * max(bars.values())),
    )
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(docs / "performance.png", dpi=110)
