"""Tells an archive that is a folder from one that is a file of some format."""

from itertools import islice

from stoker.codecs import compression
from stoker.errors import DataError
from stoker.formats import registry
from stoker.formats.registry import Format
from stoker.storage.archives import tars
from stoker.storage.files import File, is_file
from stoker.storage.listing import is_data
from stoker.storage.paths import ARCHIVE_END

_MOST_NESTED = 4


def is_folder(path: str, form: Format | None, is_alone: bool) -> bool:
    """Whether to look for data inside a zip or tar. If it `is_alone`, no other file is opened."""
    if not is_file(path):  # a Zarr store may have any name
        return False
    if len(ARCHIVE_END.findall(path)) >= _MOST_NESTED:  # a zip can be made to hold itself
        message = f"archives are nested beyond the limit of {_MOST_NESTED}. Extract the outer ones."
        raise DataError(message, path)
    if path.lower().endswith(".zip"):
        own = registry.format_of_zip(head := File(path).head(512))
        return own is None or (own.name == "npz" and own is not form and not _is_by_numpy(head))
    if form is not None:
        return form.name != "tar"
    return is_alone and _holds_one_table(File(path))


def _is_by_numpy(head: bytes) -> bool:
    """Tell `np.savez` from a zipped folder of arrays: it gives even small members Zip64's field."""
    return head[30 + int.from_bytes(head[26:28], "little") :].startswith(b"\1\0")


def _holds_one_table(file: File) -> bool:
    """Any other tar is a shard of WebDataset's."""
    if compression.codec_of(file):
        return False
    with file.open() as stream:
        first = list(islice(tars.members(stream, file.path, file.size, _may_be_data), 2))
    if len(first) != 1 or first[0].path.endswith((".txt", ".json")):  # a shard with one caption
        return False
    return (form := registry.by_extension(first[0].path)) is not None and not form.is_medium


def _may_be_data(path: str) -> bool:
    return not path.endswith("/") and all(map(is_data, path.split("/")))
