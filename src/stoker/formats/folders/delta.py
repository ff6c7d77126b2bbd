"""Asks `deltalake` which files of a Delta table are live, and what their partition keys are."""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from stoker.errors import DataError, listing, shown
from stoker.importing import require_extra
from stoker.runtime.threads import parallel_map
from stoker.storage.files import File
from stoker.storage.listing import joined, list_folder

_READER = os.path.join(os.path.dirname(__file__), "delta_reader.py")
# The features that leave the values of live files as they are, or whose use is looked for.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_WHOLE_CHECKPOINT = re.compile(r"\d{20}\.checkpoint\.(parquet|[0-9a-f-]{36}\.\w+)")


def keys_by_live_file(table: str) -> dict[str, dict[str, Any]]:
    """Return the files of the latest version, each with its partition keys as Arrow's scalars."""
    require_extra("deltalake", "delta", f"The Delta table {shown(table)}")
    files = _read_log(table)
    _refuse_unapplied_features(files, table)
    keys = {}
    if "partition" in files.schema.names:
        columns = files.select(["partition"]).flatten()
        keys = {n.removeprefix("partition."): _widened(columns[n]) for n in columns.schema.names}
    paths = [joined(table, unquote(path)) for path in files["path"].to_pylist()]
    return {
        File(path).path: {name: column[row] for name, column in keys.items()}  # each must exist
        for row, path in enumerate(paths)
    }


def _read_log(table: str) -> pa.Table:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        # With a copy, `deltalake` needs no store and no secret, and cannot misread a "%" in a path.
        _copy_log(joined(table, "_delta_log"), joined(folder, "_delta_log"))
        command = [sys.executable, "-P", _READER, folder]
        reader = subprocess.run(command, capture_output=True, env=environment)
    if reader.returncode:
        reason = reader.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise DataError(
            f"the Delta log is incomplete, damaged or of a newer kind ({reason}). Pass the list "
            "of the table's live files.",
            table,
        )
    return pa.ipc.open_stream(reader.stdout).read_all()


def _copy_log(log: str, target: str) -> None:
    """Copy the last checkpoint and what follows it. Names start with a version of 20 digits."""
    entries = list_folder(log)
    version = max(filter(_WHOLE_CHECKPOINT.fullmatch, entries), default="")[:20]
    names = [name for name in entries if name[:20].isdigit() and name >= version]
    if "_sidecars" in entries:
        names += [joined("_sidecars", n) for n in list_folder(joined(log, "_sidecars"))]
    os.makedirs(joined(target, "_sidecars"))
    parallel_map(partial(_copy_file, log, target), names)


def _copy_file(source: str, target: str, name: str) -> None:
    file = File(joined(source, name))
    file.read(0, file.size).tofile(joined(target, name))


def _refuse_unapplied_features(files: pa.Table, table: str) -> None:
    unapplied = sorted(set(json.loads(files.schema.metadata[b"features"])) - _KNOWN_FEATURES)
    if "deletion_vector" in files.schema.names and any(files["deletion_vector"].to_pylist()):
        unapplied.append("deletion vectors")
    if files.schema.metadata[b"column_mapping"] != b"none":
        unapplied.append("column mapping")
    if unapplied:
        message = f"this Delta table has {listing(unapplied)}, which Stoker does not apply."
        raise DataError(f"{message} Export it as plain Parquet.", table)


def _widened(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Give keys the type that they have in other tables too: int64, or time without a zone."""
    if pa.types.is_integer(keys.type):
        return keys.cast(pa.int64())
    return keys.cast(pa.timestamp("us")) if pa.types.is_timestamp(keys.type) else keys
