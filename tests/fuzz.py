"""Damages files of every format. Each must read, or raise DataError, within caps.

Run as a script, so that Numba checks bounds. Each distinct fault is listed at the end, with the
arguments that repeat it, and its input is left in the folder.
"""

import os
import sys
import tempfile

os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ.setdefault("NUMBA_CACHE_DIR", os.path.join(tempfile.gettempdir(), "stoker-fuzz-kernels"))
# This script's own folder must go: `datasets` there would hide Hugging Face's.
sys.path.pop(0)
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import argparse
import logging
import random
import shutil
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import stoker
from stoker.formats import registry
from stoker.storage import cache_folder
from tests.damage.mutations import damage, other_bytes
from tests.damage.seeds import SEEDS, X, copy
from tests.damage.trials import Sandbox, outcome_of, reads

KINDS = [*SEEDS, "cache"]
# Faults inside other libraries, by how their names start. They are listed, but do not fail a run.
UNGUARDED = {
    "exit -6 at formats/columns/parquet/footers.py": "pyarrow aborts on some damaged statistics, "
    "as RowGroupMetaData.column does on a level histogram of the wrong size",
}


def attempts_on(good, bad):
    seed = SEEDS[good.name]
    pair, form = [f"{good}{seed.inside}", f"{bad}{seed.inside}"], registry.by_extension(good.name)
    yield from reads(pair[1], **seed.options)
    both = partial(stoker.open, pair, **seed.options)
    if form and form.is_medium:
        field = form.fields[0]
        if form.name == "image":
            yield lambda: both().crop(field, 2)[:]
        else:
            yield lambda: both().clip(field, 1).crop(field, 2)[:]
    elif form:  # against what has been learnt from the first file
        yield lambda: both()[:]
        if "file" in form.rows:
            yield lambda: both(rows="file")[:]


def read_damaged_cache(rng):
    table = stoker.open({"x": X, "runs": [[n] * n for n in range(12)]})
    table.cache(disk=True)[0]
    entry = next(each for each in cache_folder.entries() if "frames" not in each.about)
    victim = rng.choice(sorted(p for p in entry.path.iterdir() if p.stat().st_size))
    victim.write_bytes(other_bytes(victim.read_bytes(), rng))
    found = table.cache(disk=True)[:]
    assert (found["x"] == X).all() and found["runs"][11].tolist() == [11] * 11


def attempts_for(folder, kind, number):
    rng = random.Random(f"{kind} {number}")
    stoker.configure(memory=rng.choice(["8MB", "1"]))  # so that data is kept, or is not
    if kind == "cache":
        return [partial(read_damaged_cache, rng)]
    (bad := folder / f"{kind}-{number}" / kind).parent.mkdir()
    copy(folder / kind, bad)
    damage(bad, rng)
    return attempts_on(folder / kind, bad)


def write_seeds(folder, kinds):
    """Each is read here, which shows that it is valid, and compiles what the children will need."""
    for kind in filter(SEEDS.__contains__, kinds):
        SEEDS[kind].write(good := folder / kind)
        refusal, fault, detail = outcome_of(attempts_on(good, good))
        assert not fault and (not refusal or "stoker.stream" in refusal), refusal or detail


def cases(kinds, first, rounds, minutes):
    """Yield kinds and numbers. In a timed run, each kind gets the same share of the time."""
    if minutes is None:
        yield from ((kind, first + number) for number in range(rounds) for kind in kinds)
        return
    spent, done = dict.fromkeys(kinds, 0.0), Counter()
    while sum(spent.values()) < 60 * minutes:
        kind, start = min(spent, key=spent.get), time.monotonic()
        yield kind, first + done[kind]
        spent[kind] += time.monotonic() - start
        done[kind] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, metavar="KIND")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--rounds", type=int, default=1, help="cases of each kind")
    parser.add_argument("--minutes", type=float, help="how long to run, in place of --rounds")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=given.folder.absolute()))
    stoker.configure(cache_dir=folder / "kept", memory="8MB")
    warnings.simplefilter("ignore")
    logging.disable()
    write_seeds(folder, given.kinds)
    counts, faults = Counter(), {}
    with Sandbox(partial(attempts_for, folder)) as sandbox:
        for kind, number in cases(given.kinds, given.first, given.rounds, given.minutes):
            refusal, fault, detail = sandbox.run(kind, number)
            counts["failed" if fault else "refused" if refusal else "read"] += 1
            case = f"--kinds {kind} --first {number}"
            if fault and fault not in faults:
                print(f"{fault}: {case}, in {folder}\n{detail}", file=sys.stderr, flush=True)
            else:
                shutil.rmtree(folder / f"{kind}-{number}", ignore_errors=True)
            if fault:
                faults.setdefault(fault, []).append(case)
    print(*(f"{counts[name]} {name}" for name in ("refused", "read", "failed")), sep=", ")
    for fault, found in faults.items():
        causes = [f"({cause})" for start, cause in UNGUARDED.items() if fault.startswith(start)]
        print(f"{len(found)} of {fault}: {found[0]}", *causes)
    return not all(fault.startswith(tuple(UNGUARDED)) for fault in faults)


if __name__ == "__main__":
    sys.exit(main())
