"""Runs one measurement in this process, and prints its rates and peak memory as JSON."""

import json
import resource
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    function, folder, arguments = sys.argv[1:]
    module, name = function.split(".")
    for path in Path(folder).rglob("*"):  # a warm page cache
        wanted = [word for word in json.loads(arguments) if isinstance(word, str) and "." in word]
        if path.is_file() and (not wanted or path.name.endswith(wanted[0])):
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
    try:
        rates = getattr(import_module(f"benchmarks.{module}"), name)(
            Path(folder), *json.loads(arguments)
        )
    except ModuleNotFoundError:  # an optional peer
        rates = {}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(json.dumps(rates | {"peak": peak}))
