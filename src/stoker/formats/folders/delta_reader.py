"""A script that writes a Delta table's live files to stdout, in Arrow's IPC format.

It runs in a process of its own. Once a process has called `deltalake`, every call in its forked
children panics, and the user's workers would be among those.
"""

import json
import sys

import deltalake
import pyarrow as pa


def write_live_files(folder: str) -> None:
    """Write a row for each file. The schema's metadata says what reading the files takes."""
    table = deltalake.DeltaTable(folder)
    files = pa.table(table.get_add_actions(flatten=False))
    wanted = ("path", "partition", "deletion_vector")
    files = files.select([name for name in wanted if name in files.schema.names])
    requirements = {
        "features": json.dumps(table.protocol().reader_features or []),
        "column_mapping": table.metadata().configuration.get("delta.columnMapping.mode", "none"),
    }
    with pa.ipc.new_stream(sys.stdout.buffer, files.schema.with_metadata(requirements)) as stream:
        stream.write(files)


if __name__ == "__main__":
    try:
        write_live_files(sys.argv[1])
    except Exception as error:
        sys.exit(str(error))
