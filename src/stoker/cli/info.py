"""`stoker info`: what some data holds, and how to open it."""

import math
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stoker.cli.main import Outcome
from stoker.errors import DataError
from stoker.formats import finding, registry
from stoker.loader.loader import DataLoader
from stoker.table.opening import open
from stoker.table.table import Table

_SHOWN = 40


def run(options: Namespace) -> Outcome:
    table, arguments, stored = opened(options)
    call = ", ".join(
        [repr(options.path), *(f"{name}={value!r}" for name, value in arguments.items())]
    )
    ways = DataLoader(table, 64).explain().split("\n")
    lines = [
        f"  {name}: {about['dtype']}{about['shape']}, {about['storage']}"
        for name, about in stored.items()
    ]
    lines = (
        ["Stored in the first file:", *lines[:_SHOWN], *["  ..."] * (len(lines) > _SHOWN), ""]
        if lines
        else []
    )
    fields = {
        name: {"dtype": str(field.dtype), "shape": field.shape}
        for name, field in table.fields.items()
    }
    values = {
        "rows": len(table),
        "fields": fields,
        "stored": stored,
        "explain": ways,
        "open": f"stoker.open({call})",
    }
    return Outcome(values, [*lines, *ways, "", f"table = stoker.open({call})"])


def opened(options: Namespace) -> tuple[Table, dict[str, Any], dict[str, Any]]:
    """The table, the arguments that it took, and the arrays of the first file if it has several."""
    given = {
        name: getattr(options, name) for name in ("fields", "group", "rows", "format", "dtype")
    }
    given = {name: value for name, value in given.items() if value is not None}
    name = "raw" if options.dtype else options.format
    found = finding.find(options.path, registry.named(name) if name else None)
    stored, errors = _arrays(found.paths[0], found.form.name), []
    for arguments in (
        [given] if given else _guesses(stored, len(found.paths) > 1 and "file" in found.form.rows)
    ):
        try:
            table = open(options.path, **arguments)
            if ragged := [
                name
                for name, field in table.fields.items()
                if field.ragged and field.kind == "array"
            ]:
                with suppress(DataError):
                    table[:1]
                    return table, arguments, stored
                arguments = arguments | {"ragged": ragged}
                table = open(options.path, **arguments)
            return table, arguments, stored
        except DataError as error:
            errors.append(error)
    raise errors[0]


def _arrays(path: str, form: str) -> dict[str, Any]:
    found = {}
    if form == "hdf5":
        import h5py

        from stoker.formats.hdf5.access import filters_of
        from stoker.formats.hdf5.access import opened as opened_h5

        def note(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset) and not name.startswith("#"):
                filters = (
                    " + ".join(text or str(code) for code, _, text in filters_of(item))
                    or "uncompressed"
                )
                storage = f"chunks of {item.chunks}, {filters}" if item.chunks else "not chunked"
                found[name] = {
                    "dtype": str(item.dtype),
                    "shape": list(item.shape or ()),
                    "storage": storage,
                }

        with opened_h5(path) as file:
            file.visititems(note)
    elif form == "npz":
        from stoker.formats import npz
        from stoker.formats.options import Options

        for name, layout in npz.parse(path, Options())[0].layouts.items():
            storage = "compressed" if hasattr(layout, "unpack") else "uncompressed"
            found[name] = {
                "dtype": str(layout.dtype),
                "shape": list(layout.shape),
                "storage": storage,
            }
    return found


def _guesses(stored: dict[str, Any], by_file: bool) -> Iterator[dict[str, Any]]:
    """Arguments for `open`, the likeliest first."""
    numbered: dict[str, set[str]] = defaultdict(set)
    for name in stored:
        if match := re.match(r"(.*?)\d+/", name):
            numbered[match[1]].add(match[0])
    prefix = max(numbered, key=lambda key: len(numbered[key]), default=None)
    if prefix is not None and len(numbered[prefix]) > 1:
        inside = [
            {name[len(group) :]: about for name, about in stored.items() if name.startswith(group)}
            for group in sorted(numbered[prefix])
        ]
        shared = {
            name: about
            for name, about in inside[0].items()
            if all(name in group for group in inside)
        }
        yield {"group": f"{prefix}*"}
        if fields := _alike(shared):
            yield {"fields": fields, "group": f"{prefix}*"}
    yield {}
    if fields := _alike(stored):
        yield {"fields": fields}
    if by_file:
        yield {"rows": "file"}


def _alike(stored: dict[str, Any]) -> list[str]:
    """The arrays of the length that holds most of the values."""
    sizes: Counter[int] = Counter()
    for about in stored.values():
        sizes.update({about["shape"][0]: math.prod(about["shape"])} if about["shape"] else {})
    return [
        name
        for name, about in stored.items()
        if sizes and about["shape"][:1] == [sizes.most_common(1)[0][0]]
    ]
