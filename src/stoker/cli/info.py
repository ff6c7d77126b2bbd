"""`stoker info`: what some data holds, and how to open it."""

import math
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stoker.cli import contents
from stoker.cli.outcome import Outcome
from stoker.errors import DataError
from stoker.formats import registry
from stoker.formats.folders import finding
from stoker.loader.loader import DataLoader
from stoker.storage.files import File
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.urls import without_secrets
from stoker.table.opening import open
from stoker.table.table import Table

_MAX_ARRAYS_SHOWN = 40
_OPTIONS_OF_OPEN = ("fields", "group", "rows", "format", "dtype")


def run(options: Namespace) -> Outcome:
    table, arguments, stored = opened(options)
    keywords = "".join(f", {name}={value!r}" for name, value in arguments.items())
    call = f"stoker.open({without_secrets(options.path)[0]!r}{keywords})"
    explanation = DataLoader(table, 64).explain().split("\n")
    fields = {
        name: {"dtype": str(field.dtype), "shape": field.shape}
        for name, field in table.fields.items()
    }
    values = {
        "rows": len(table),
        "fields": fields,
        "stored": stored,
        "counts": (counts := contents.counts(table)),
        "explain": explanation,
        "open": call,
    }
    return Outcome(
        values,
        [*_listing(stored), *explanation, *contents.describe(counts, table), "", f"table = {call}"],
    )


def opened(options: Namespace) -> tuple[Table, dict[str, Any], dict[str, Any]]:
    """Opens the command's path as a table, guessing the arguments if none were given.

    Returns the table, the arguments that worked, and the arrays of the first file if its format
    holds several.
    """
    form = "raw" if options.dtype else options.format
    catalog = Catalog()  # which must live while its URLs are read
    found = finding.find(options.path, registry.named(form) if form else None, catalog)
    stored = _arrays(found.paths[0], found.form.name)
    chosen = {name: getattr(options, name) for name in _OPTIONS_OF_OPEN}
    given = {name: value for name, value in chosen.items() if value is not None}
    by_file = len(found.paths) > 1 and "file" in found.form.rows
    errors = []
    for guess in [given] if given else _guesses(stored, by_file):
        try:
            table, arguments = _open_readable(options.path, guess)
        except DataError as error:
            errors.append(error)
        else:
            return table, arguments, stored
    raise errors[0]


def _open_readable(path: str, arguments: dict[str, Any]) -> tuple[Table, dict[str, Any]]:
    """Opens a table and returns it with its arguments, adding `ragged` if reading needs it."""
    table = open(path, **arguments)
    ragged = [name for name, each in table.fields.items() if each.ragged and each.kind == "array"]
    if not ragged or _is_readable(table):
        return table, arguments
    arguments = arguments | {"ragged": ragged}
    return open(path, **arguments), arguments


def _is_readable(table: Table) -> bool:
    with suppress(DataError):
        table[:1]
        return True
    return False


def _listing(stored: dict[str, Any]) -> list[str]:
    if not stored:
        return []
    lines = [
        f"  {name}: {about['dtype']}{about['shape']}, {about['storage']}"
        for name, about in stored.items()
    ]
    if len(lines) > _MAX_ARRAYS_SHOWN:
        lines[_MAX_ARRAYS_SHOWN:] = ["  ..."]
    return ["Stored in the first file:", *lines, ""]


def _arrays(path: str, form: str) -> dict[str, Any]:
    """The type, shape and storage of each array, for formats that hold several in a file."""
    if form == "hdf5":
        return _hdf5_arrays(path)
    if form == "npz":
        return _npz_arrays(path)
    return {}


def _hdf5_arrays(path: str) -> dict[str, Any]:
    import h5py

    from stoker.formats.arrays.hdf5.access import filters_of
    from stoker.formats.arrays.hdf5.access import opened as opened_h5

    arrays = {}

    def note(name: str, item: Any) -> None:
        # MATLAB keeps its internals in groups such as "#refs#".
        if isinstance(item, h5py.Dataset) and not name.startswith("#"):
            filters = [text or str(code) for code, _, text in filters_of(item)]
            compression = " + ".join(filters) or "uncompressed"
            storage = f"chunks of {item.chunks}, {compression}" if item.chunks else "not chunked"
            arrays[name] = _about(item, storage)

    with opened_h5(File(path)) as file:
        file.visititems(note)
    return arrays


def _npz_arrays(path: str) -> dict[str, Any]:
    from stoker.formats.arrays import npz
    from stoker.formats.options import Options

    return {
        name: _about(layout, "compressed" if hasattr(layout, "inflate") else "uncompressed")
        for name, layout in npz.parse(path, Options())[0].layouts.items()
    }


def _about(array: Any, storage: str) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": list(array.shape or ()), "storage": storage}


def _guesses(stored: dict[str, Any], by_file: bool) -> Iterator[dict[str, Any]]:
    """Yields arguments to try for `open`, the likeliest first."""
    prefix, groups = _numbered_groups(stored)
    if len(groups) > 1:
        yield {"group": f"{prefix}*"}
        if fields := _of_main_length(_in_every_group(stored, groups)):
            yield {"fields": fields, "group": f"{prefix}*"}
    yield {}
    if fields := _of_main_length(stored):
        yield {"fields": fields}
    if by_file:
        yield {"rows": "file"}


def _numbered_groups(stored: dict[str, Any]) -> tuple[str, set[str]]:
    """Returns the prefix and names of the largest family of groups, like "demo_0/", "demo_1/"."""
    families: dict[str, set[str]] = defaultdict(set)
    for name in stored:
        if match := re.match(r"(.*?)\d+/", name):
            families[match[1]].add(match[0])
    return max(families.items(), key=lambda pair: len(pair[1]), default=("", set()))


def _in_every_group(stored: dict[str, Any], groups: set[str]) -> dict[str, Any]:
    """The first group's arrays that all the others have too, by their names inside it."""
    first = min(groups)
    names = [name.removeprefix(first) for name in stored if name.startswith(first)]
    shared = [name for name in names if all(group + name in stored for group in groups)]
    return {name: stored[first + name] for name in shared}


def _of_main_length(stored: dict[str, Any]) -> list[str]:
    """Groups the arrays by length, and returns the names in the group with the most values."""
    shapes = {name: about["shape"] for name, about in stored.items() if about["shape"]}
    if not shapes:
        return []
    sizes: Counter[int] = Counter()
    for shape in shapes.values():
        sizes[shape[0]] += math.prod(shape)
    [(length, _)] = sizes.most_common(1)
    return [name for name, shape in shapes.items() if shape[0] == length]
