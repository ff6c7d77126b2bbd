"""Tells data from the other files that Spark, Hive and table formats leave in a folder.

Jobs write to a work folder first, and one that fails leaves it behind. Delta, Iceberg and Hudi
never change a file: an update writes a new one, and only a log says that the old one is dead.
"""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import DataError, unless_unreadable
from stoker.runtime.notices import notice
from stoker.storage.listing import Listing, has_folder, joined, list_folder, parent_of

_WORK_FOLDER = re.compile(
    r"_(temporary|spark_metadata|delta_log|change_data|impala_insert_staging|SCRATCH.*)|"
    r"_(task_)?tmp\..*|__magic.*"
)
_PARQUET = (".parquet", ".pq")


@dataclass(frozen=True)
class LoggedListing(Listing):
    """`keys` has the partition keys of each Delta file, with the types that its log declares."""

    keys: dict[str, dict[str, Any]] = field(default_factory=dict)


def live_files(found: Listing) -> Listing:
    """Remove work files and dead Delta files from a listing.

    A glob loses only the best-known work folders, and not those that it spells out.
    """
    files, root, pattern = found.files, found.root, found.pattern
    prefix = joined(root, "")
    if not any(path.endswith(_PARQUET) or "/_" in path.replace(os.sep, "/") for path in files):
        return found

    @functools.cache
    def is_left_out(name: str, parquet: bool) -> bool:
        # Arrow and Spark skip all names with an underscore, but cameras name pictures so.
        if pattern is None and parquet and name.startswith("_") and "=" not in name:
            return True
        return bool(_WORK_FOLDER.fullmatch(name)) and name not in (pattern or "")

    table_of, kept, keys = functools.cache(_delta_table), [], {}
    live = functools.cache(_delta_files)
    for path in files:
        parquet = path.endswith(_PARQUET)
        names = path.removeprefix(prefix).replace(os.sep, "/").split("/")
        if skipped := next((name for name in names if is_left_out(name, parquet)), None):
            if skipped != "_delta_log":
                notice(f"{root}: {skipped} is left out, as a job's work files. Name it to read it.")
        elif not (table := parquet and table_of(os.path.dirname(path))):
            kept.append(path)
        elif path in live(table):
            kept.append(path)
            keys[path] = live(table)[path]
    return LoggedListing(found.kind, kept, root, pattern, keys)


def _delta_table(folder: str) -> str | None:
    """The Delta table that a folder is part of. Tables of other kinds are refused."""
    if has_folder(folder, "_delta_log"):
        return folder
    metadata: dict[str, bool] = {}
    with unless_unreadable():  # it is not ours to read
        if has_folder(folder, "metadata"):
            metadata = list_folder(joined(folder, "metadata"))
    iceberg = any(name.endswith(".metadata.json") for name in metadata)
    if iceberg or has_folder(folder, ".hoodie"):
        message = f"this is {'an Iceberg' if iceberg else 'a Hudi'} table, with dead files."
        raise DataError(f"{message} Pass the list of its live files.", folder)
    return None if (parent := parent_of(folder)) is None else _delta_table(parent)


def _delta_files(table: str) -> dict[str, dict[str, Any]]:
    from stoker.formats.folders import delta  # it imports Arrow, which is slow

    return delta.keys_by_live_file(table)
