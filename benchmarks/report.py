"""The results as a Markdown table and a chart, and their place in docs/performance.md."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import median

from stoker.storage import machine

HEADER = (
    "| Workload | Stoker, per second | Against | Per second | Ratio (range) | Target | Peak GB "
    "|\n|---|--:|---|--:|--:|--:|--:|"
)


def figure(value):
    return f"{float(f'{value:.3g}'):,.10g}"


def line(row, ours, theirs, peaks):
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    missed = row.target and median(ratios) < row.target
    target = f"{row.target:.3g}" + " **missed**" * missed if row.target else ""
    cells = [row.title, figure(median(ours)), row.against, figure(median(theirs))]
    cells += [
        f"**{figure(median(ratios))}** ({figure(min(ratios))} to {figure(max(ratios))})",
        target,
    ]
    return f"| {' | '.join(cells)} | {peaks[0] / 1e9:.1f} / {peaks[1] / 1e9:.1f} |"


def setting(repeats):
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(
        f"{name} {version(name)}"
        for name in ("torch", "torchvision", "numpy", "numba", "h5py", "pyarrow")
    )
    cpu = f"{machine.cpus()} cores of {model[1] if model else platform.machine()}"
    return (
        f"Medians of {repeats} runs on {cpu}, {platform.system()}, Python "
        f"{platform.python_version()}, {versions}."
    )


def publish(docs, text, results):
    from matplotlib.figure import Figure

    page = docs / "performance.md"
    marks = "<!-- results -->\n", "\n<!-- end of results -->"
    page.write_text(
        re.sub("(?s)" + ".*".join(marks), lambda _: text.join(marks), page.read_text("utf-8")),
        "utf-8",
    )
    bars = {
        row.title: median(a / b for a, b in zip(ours, theirs, strict=True))
        for row, ours, theirs, _ in results
        if row.against == "stock"
    }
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
