"""Runs one measurement in this process, and prints its rates and peak memory as JSON."""

import json
import resource
import sys
from importlib import import_module
from pathlib import Path


def warm(folder, arguments):
    """Read into the page cache the files that the arguments name, or else all."""
    ending = next((word for word in arguments if isinstance(word, str) and "." in word), "")
    for path in filter(Path.is_file, folder.rglob(f"*{ending}")):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def measure(function, folder, arguments):
    warm(folder, arguments)
    module, name = function.split(".")
    try:
        rates = getattr(import_module(f"benchmarks.{module}"), name)(folder, *arguments)
    except ModuleNotFoundError:  # an optional peer
        rates = {}
    unit = 1 if sys.platform == "darwin" else 1024
    return rates | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))))
