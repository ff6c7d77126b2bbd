"""Tells data from the other files that Spark, Hive and table formats leave in a folder.

Jobs write to a work folder first, and one that fails leaves it behind. Delta, Iceberg and Hudi
never change a file: an update writes a new one, and only a log says that the old one is dead.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from stoker.errors import DataError
from stoker.runtime.notices import notice
from stoker.storage.files import File
from stoker.storage.listing import Listing, has_folder, list_folder, parent_of

_WORK_FOLDER = re.compile(
    r"_(temporary|spark_metadata|delta_log|change_data|impala_insert_staging|SCRATCH.*)|"
    r"_(task_)?tmp\..*|__magic.*"
)
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint(?:\.\d+\.(\d+))?\.parquet)")
_PARQUET = (".parquet", ".pq")
_NAME_FILES = "Pass the list of its live files, which its own library gives."


def live_files(found: Listing) -> Listing:
    """Remove work files and dead Delta files from a listing.

    A glob loses only the best-known work folders, and not those that it spells out.
    """
    files, root, pattern = found.files, found.root, found.pattern
    prefix = os.path.join(root, "")
    if not any(path.endswith(_PARQUET) or f"{os.sep}_" in path for path in files):
        return found

    @functools.cache
    def is_left_out(name: str, parquet: bool) -> bool:
        # Arrow and Spark skip all names with an underscore, but cameras name pictures so.
        if pattern is None and parquet and name.startswith("_") and "=" not in name:
            return True
        return bool(_WORK_FOLDER.fullmatch(name)) and name not in (pattern or "")

    table_of, kept = functools.cache(_delta_table), []
    live = functools.cache(_delta_files)
    for path in files:
        parquet = path.endswith(_PARQUET)
        names = path.removeprefix(prefix).split(os.sep)
        if skipped := next((name for name in names if is_left_out(name, parquet)), None):
            if skipped != "_delta_log":
                notice(f"{root}: {skipped} is left out, as a job's work files. Name it to read it.")
        elif not (table := parquet and table_of(os.path.dirname(path))) or path in live(table):
            kept.append(path)
    return replace(found, files=kept)


def _delta_table(folder: str) -> str | None:
    """The Delta table that a folder is part of. Tables of other kinds are refused."""
    if has_folder(folder, "_delta_log"):
        return folder
    metadata: dict[str, bool] = {}
    with suppress(DataError):  # it is not ours to read
        if has_folder(folder, "metadata"):
            metadata = list_folder(os.path.join(folder, "metadata"))
    iceberg = any(name.endswith(".metadata.json") for name in metadata)
    if iceberg or has_folder(folder, ".hoodie"):
        message = f"this is {'an Iceberg' if iceberg else 'a Hudi'} table, with dead files."
        raise DataError(f"{message} {_NAME_FILES}", folder)
    return None if (parent := parent_of(folder)) is None else _delta_table(parent)


def _delta_files(table: str) -> set[str]:
    """Replay a Delta table's log, and return the files of its latest version."""
    added: dict[str, Any] = {}
    settings: dict[str, str] = {}
    for action in _actions(os.path.join(table, "_delta_log")):
        if action.get("remove"):
            added.pop(action["remove"]["path"], None)
        if action.get("add"):
            added[action["add"]["path"]] = action["add"].get("deletionVector")
        if action.get("metaData"):
            settings = dict(action["metaData"].get("configuration") or {})
    if any(added.values()) or settings.get("delta.columnMapping.mode", "none") != "none":
        message = "this Delta table has deletion vectors or column mapping, which are not applied."
        raise DataError(f"{message} Export it as plain Parquet.", table)
    return {File(os.path.join(table, unquote(path))).path for path in added}  # each must be there


def _actions(log: str) -> Iterator[dict[str, Any]]:
    """Yield the log's actions: those of the last complete checkpoint, then of each later commit."""
    from stoker.formats.parquet.access import opened as parquet_file

    commits, checkpoints = {}, dict[tuple[int, int], list[File]]()
    for entry in list_folder(log):
        if (name := _LOG_FILE.fullmatch(entry)) and name[2] == "json":
            commits[int(name[1])] = File(os.path.join(log, entry))
        elif name:
            checkpoints.setdefault((int(name[1]), int(name[3] or 1)), []).append(
                File(os.path.join(log, entry))
            )
    whole = (key for key, parts in checkpoints.items() if len(parts) == key[1])
    last = max(whole, default=(-1, 0))
    try:
        for part in checkpoints.get(last, ()):
            with parquet_file(part) as handle:
                rows = handle.read(["add", "metaData"], use_threads=False).to_pylist()
            yield from rows
        for version in range(last[0] + 1, max([*commits, 0]) + 1):
            with commits[version].open() as file:
                actions = [json.loads(line) for line in file if line.strip()]
            # A commit can remove a file and add it again, in either order, to delete some rows.
            yield from sorted(actions, key=lambda action: "remove" not in action)
    except (ValueError, KeyError, OSError) as error:
        message = f"the Delta log is incomplete, damaged or of a newer kind ({error!r})."
        raise DataError(f"{message} {_NAME_FILES}", log) from error
