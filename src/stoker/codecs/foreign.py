"""Recognises intact files that Stoker cannot read, so that no error calls them damaged."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.errors import DataError, Outage
from stoker.storage.files import File

HEAD = 512  # bytes by which a file is recognised

_CONVERT = "Read it with {}, and pass its arrays or frame to stoker.open."
ANY_OTHER_FORMAT = (
    "For any other format, use format='bytes' for a row a file, stoker.open(dataset) for a Dataset "
    "that reads it, or stoker.stream(path, reader=...).cache() for a function that does."
)

_LOAD = "Open such files with format='bytes', and read each in .map with {}."
_BY_PATH = "Open the paths, as in stoker.open({{'path': paths}}), and read each in .map with {}."
_DOWNLOAD = "and not the data, as a failed download leaves. Check the URL and your access to it."
# What stands in the place of data that was never fetched.
_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`.",
    rb"(/|\.\./|\.git/)+annex/objects/": "a git-annex pointer, not the data. Run `git annex get`.",
    rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html[\s>])": f"an HTML page, {_DOWNLOAD}",
    rb"<\?xml[^>]*>\s*<Error>": f"a server's error message in XML, {_DOWNLOAD}",
}
_FORMATS = {
    rb"\x0e\x03\x13\x01": "an HDF4 file, and only HDF5 is read. Convert it with h4toh5.",
    rb"CDF[\x01\x02\x05]": "a netCDF-3 file, and only netCDF-4 is read. Convert it: nccopy -k nc4.",
    rb"MATLAB 5\.0": "a MATLAB file from before version 7.3. Save it with -v7.3, or read it with "
    "scipy.io.loadmat and pass the arrays to stoker.open.",
    # PyTorch's old format is a pickle too, whose first value is this number.
    rb"\x80[\x02-\x05](?!(\x95.{8})?\x8a\x0al\xfc\x9cF)[\x95\]}(c]": "a pickle, whose loading can "
    "run code. If you trust it, load it yourself and pass the arrays to stoker.open.",
    rb"\xd0\xcf\x11\xe0": "an Excel or Office file. " + _CONVERT.format("pandas.read_excel"),
    rb"SQLite format 3\0": "an SQLite database. "
    + _CONVERT.format("pandas.read_sql")
    + " Or use stoker.open(dataset), or stoker.stream(path, reader=...).cache().",
    rb".{16}\xde\xc0\xef\xbe": "an LMDB database. Give stoker.open a Dataset that reads it.",
    rb"FEA1": "a Feather file of version 1. " + _CONVERT.format("pyarrow.feather"),
    rb"Obj\x01": "an Avro file. " + _CONVERT.format("polars.read_avro"),
    rb"GRIB...[\x01\x02]": "a GRIB file. Convert it to netCDF-4 or Zarr, as xarray does.",
    rb"SIMPLE  = ": "a FITS file. " + _CONVERT.format("astropy"),
    rb".{128}DICM": "a DICOM file. " + _LOAD.format("pydicom"),
    rb"NRRD000|ObjectType = Image": "an NRRD or MetaImage volume. " + _BY_PATH.format("SimpleITK"),
    rb"%PDF-": "a PDF document. Extract its text or images first.",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Extract it first.",
    rb"\0\x05\x16\x07": "metadata that macOS keeps beside a file. Leave it out.",
}
_ZIP = (
    "a zip archive, which opens as a folder once its name ends in .zip. If it is an Excel "
    "workbook, read it with pandas.read_excel and pass the frame to stoker.open."
)


def what_it_is(head: bytes, only_placeholders: bool = False) -> str | None:
    """Return a message that names the kind of a file with this start, and the remedy."""
    known = _PLACEHOLDERS if only_placeholders else _PLACEHOLDERS | _FORMATS
    found = (kind for start, kind in known.items() if re.match(start, head, re.DOTALL))
    return next((f"this is {kind}" for kind in found), None)


def refuse_placeholder(file: File) -> None:
    """Raise for a pointer or an error page, which a format without a signature would just read."""
    if message := what_it_is(file.head(HEAD), only_placeholders=True):
        raise DataError(message, file.path)


def refuse_zip(file: File) -> None:
    if file.head(4) == b"PK\x03\x04":
        raise DataError(f"this is {_ZIP}", file.path)


@contextmanager
def naming_foreign_files() -> Iterator[None]:
    """Replace a `DataError` about a file of a known, foreign kind with one that names the kind."""
    try:
        yield
    except Outage:
        raise
    except DataError as error:
        try:
            message = error.tagged_path and what_it_is(File(error.tagged_path).head(HEAD))
        except DataError:
            message = None
        if not message or message in error.args[0]:
            raise
        raise DataError(message, error.path, error.field, error.row) from error
