"""The ways in which files are joined, and files with coordinates."""

import xarray as xr

import stoker
from tests.formats.helpers import write_xarray


def chained(paths, fields, step=lambda table: table, **options):
    return stoker.concat([step(stoker.open(path, fields, **options)) for path in paths])


WAYS = [stoker.open, chained]


def write_all(folder, parts, form="nc"):
    return [write_xarray(data, folder / f"{number}.{form}") for number, data in enumerate(parts)]


def times(values, units, calendar="standard", **fields):
    attributes = {"units": units, "calendar": calendar}
    return xr.Dataset(
        {n: ("time", v) for n, v in fields.items()}, {"time": ("time", values, attributes)}
    )
