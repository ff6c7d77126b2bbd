"""python -m benchmarks [WORDS ...]: the rows whose titles hold any of the words, or all."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import report, workloads
from benchmarks.rows import ROWS

# glibc hands freed pages back and faults them in again, which would slow the baselines at random.
KEEP_PAGES = {
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_TOP_PAD_": "268435456",
}
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
HERE = Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("words", nargs="*")
parser.add_argument("--data", type=Path, default=HERE / "data", help="where the workloads are kept")
parser.add_argument("--scale", type=float, default=1.0, help="of workloads that are not there yet")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--publish", action="store_true", help="rewrite the table in the docs")
options = parser.parse_args()


@functools.cache
def measure(workload, function, arguments, helped, turn):
    """In a process of its own, with an empty cache folder."""
    folder = workloads.ensure(options.data.resolve(), workload, options.scale)
    command = [sys.executable, "-m", "benchmarks.measure", function, folder, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | OFFLINE | {"STOKER_CACHE_DIR": cache} | (KEEP_PAGES if helped else {})
        output = subprocess.check_output(command, env=env, cwd=HERE.parent)
    return json.loads(output.splitlines()[-1])


def result(row):
    """None if the peer is not installed."""
    runs = [row.ours, *row.baselines]
    turns = [
        [measure(r.workload, r.function, r.arguments, r.helped, turn) for r in runs]
        for turn in range(options.repeats)
    ]
    ours, *others = (
        report.Series([found.get(run.key, 0) for found in column], column[0]["peak"])
        for run, column in zip(runs, zip(*turns, strict=True), strict=True)
    )
    theirs = max(others, key=lambda series: median(series.rates))
    return report.Result(row, ours, theirs) if all(theirs.rates) else None


lines, results = [report.setting(options.repeats), "", report.HEADER], []
print(*lines, sep="\n")
for row in ROWS:
    if any(word in row.title for word in options.words or [""]) and (found := result(row)):
        results.append(found)
        lines.append(report.line(found))
        print(lines[-1], flush=True)
if options.publish:
    report.publish(HERE.parent / "docs", "\n".join(lines), results)
