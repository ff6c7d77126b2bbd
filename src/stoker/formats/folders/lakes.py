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
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from stoker.errors import DataError, listing
from stoker.runtime.notices import notice
from stoker.storage.files import File
from stoker.storage.listing import Listing, has_folder, list_folder, parent_of

_WORK_FOLDER = re.compile(
    r"_(temporary|spark_metadata|delta_log|change_data|impala_insert_staging|SCRATCH.*)|"
    r"_(task_)?tmp\..*|__magic.*"
)
_LOG_FILE = re.compile(r"(\d{20})\.(json|checkpoint(?:\.\d+\.(\d+))?\.parquet)")
# The features of Delta's protocol that leave the live files and their values as they are, or whose
# use is looked for.
_DELTA_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening"}
_DELTA_FEATURES |= {"typeWidening-preview", "v2Checkpoint", "vacuumProtocolCheck"}
_DELTA_FEATURES |= {"variantType", "variantType-preview"}
_DELTA_TYPES = dict.fromkeys(["byte", "short", "integer", "long"], "int64")
_DELTA_TYPES |= dict.fromkeys(["timestamp", "timestamp_ntz"], "timestamp[us]")
_DELTA_TYPES |= {"boolean": "bool", "date": "date32", "float": "float", "double": "double"}
_PARQUET = (".parquet", ".pq")
_NAME_FILES = "Pass the list of its live files, which its own library gives."


@dataclass(frozen=True)
class LoggedListing(Listing):
    """`keys` has the partition keys of each Delta file, with the types that its log declares."""

    keys: dict[str, dict[str, Any]] = field(default_factory=dict)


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

    table_of, kept, keys = functools.cache(_delta_table), [], {}
    live = functools.cache(_delta_files)
    for path in files:
        parquet = path.endswith(_PARQUET)
        names = path.removeprefix(prefix).split(os.sep)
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
    with suppress(DataError):  # it is not ours to read
        if has_folder(folder, "metadata"):
            metadata = list_folder(os.path.join(folder, "metadata"))
    iceberg = any(name.endswith(".metadata.json") for name in metadata)
    if iceberg or has_folder(folder, ".hoodie"):
        message = f"this is {'an Iceberg' if iceberg else 'a Hudi'} table, with dead files."
        raise DataError(f"{message} {_NAME_FILES}", folder)
    return None if (parent := parent_of(folder)) is None else _delta_table(parent)


def _delta_files(table: str) -> dict[str, dict[str, Any]]:
    """Replay a Delta table's log, and return the files of its latest version, with their keys."""
    added: dict[str, Any] = {}
    latest: dict[str, Any] = {"metaData": {}, "protocol": {}}
    for action in _actions(os.path.join(table, "_delta_log")):
        if action.get("remove"):
            added.pop(unquote(action["remove"]["path"]), None)
        if action.get("add"):
            added[unquote(action["add"]["path"])] = action["add"]
        latest |= {name: action[name] for name in latest if action.get(name)}
    settings = dict(latest["metaData"].get("configuration") or {})
    unknown = sorted(set(latest["protocol"].get("readerFeatures") or ()) - _DELTA_FEATURES)
    unknown += ["deletion vectors"] * any(each.get("deletionVector") for each in added.values())
    unknown += ["column mapping"] * (settings.get("delta.columnMapping.mode", "none") != "none")
    if unknown:
        message = f"this Delta table has {listing(unknown)}, which Stoker does not apply."
        raise DataError(f"{message} Export it as plain Parquet.", table)
    paths = [File(os.path.join(table, path)).path for path in added]  # each must be there
    columns = json.loads(latest["metaData"].get("schemaString", "{}")).get("fields", ())
    types = {each["name"]: each["type"] for each in columns}
    stored = [dict(each.get("partitionValues") or {}) for each in added.values()]
    keys = {
        name: _typed_keys([each.get(name) for each in stored], types[name])
        for name in latest["metaData"].get("partitionColumns") or ()
    }
    return {path: {name: own[n] for name, own in keys.items()} for n, path in enumerate(paths)}


def _typed_keys(texts: list[str | None], kind: str) -> Any:
    """Delta's log holds partition keys as text, which is empty or null if they are missing."""
    import pyarrow as pa

    suffix = "Z" * kind.startswith("timestamp")
    column = pa.array([text.removesuffix(suffix) if text else None for text in texts], pa.string())
    if digits := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", kind):
        return column.cast(pa.decimal128(int(digits[1]), int(digits[2])))
    return column.cast(_DELTA_TYPES.get(kind, "string"))


def _actions(log: str) -> Iterator[dict[str, Any]]:
    """Yield the log's actions: those of the last complete checkpoint, then of each later commit."""
    from stoker.formats.columns.parquet.access import opened as parquet_file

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
                rows = handle.read(["add", "metaData", "protocol"], use_threads=False).to_pylist()
            yield from rows
        for version in range(last[0] + 1, max([*commits, 0]) + 1):
            with commits[version].open() as file:
                actions = [json.loads(line) for line in file if line.strip()]
            # A commit can remove a file and add it again, in either order, to delete some rows.
            yield from sorted(actions, key=lambda action: "remove" not in action)
    except (ValueError, KeyError, OSError) as error:
        message = f"the Delta log is incomplete, damaged or of a newer kind ({error!r})."
        raise DataError(f"{message} {_NAME_FILES}", log) from error
