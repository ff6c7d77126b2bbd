"""Tells data from the other files in a folder that Hugging Face's `save_to_disk` has written.

`map` and `shuffle` leave their results in that folder too, and only `state.json` says which Arrow
files are the dataset.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace

from stoker.errors import DataError, listing, unless_unreadable
from stoker.storage.files import File
from stoker.storage.listing import Listing, joined, list_folder


def data_files(found: Listing) -> Listing:
    """Remove all but the data of saved datasets from a listing, or raise if it mixes splits."""
    files = found.files
    for folder in dict.fromkeys(os.path.dirname(p) for p in files if p.endswith(".arrow")):
        if (saved := _saved_files(folder)) is None:
            continue
        if found.pattern is not None:
            files = [p for p in files if p in saved or not _is_arrow_in(p, folder)]
            continue
        if folder != found.root and "dataset_dict.json" in list_folder(os.path.dirname(folder)):
            parent = os.path.dirname(folder)
            splits = sorted(name for name, is_folder in list_folder(parent).items() if is_folder)
            message = f"this DatasetDict holds several splits ({listing(splits)})."
            raise DataError(f"{message} Open the folder of one of them.", parent)
        files = [p for p in files if os.path.dirname(p) != folder] + list(saved)
    return replace(found, files=files)


def _is_arrow_in(path: str, folder: str) -> bool:
    return path.endswith(".arrow") and os.path.dirname(path) == folder


def _saved_files(folder: str) -> dict[str, None] | None:
    """Return the paths that a folder's `state.json` lists, in order, or None if it has none."""
    with unless_unreadable(), suppress(ValueError, LookupError, TypeError):
        with File(joined(folder, "state.json")).open() as stream:
            names = [each["filename"] for each in json.load(stream)["_data_files"]]
        return dict.fromkeys(joined(folder, os.path.basename(name)) for name in names)
    return None
