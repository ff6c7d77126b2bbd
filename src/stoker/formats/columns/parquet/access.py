"""Reads some columns of a row group, in pieces of a bounded size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stoker.formats.columns import arrow
from stoker.formats.options import holder
from stoker.storage.files import File


@contextmanager
def opened(file: File, **options: Any) -> Iterator[Any]:
    """Open a Parquet file. Arrow's failures inside `with` become `DataError`s."""
    # Without a buffer size, Arrow reads all of a column's bytes in a row group before it decodes.
    # From a bucket, it had better ask for all columns together than wait for one after another.
    buffering = {"pre_buffer": file.is_remote, "buffer_size": 1 << 20}
    options |= buffering | {"page_checksum_verification": True}
    with (
        arrow.reporting_damage(file.path),
        file.for_library(reads_ahead=False) as source,
        pq.ParquetFile(source, **options) as handle,
    ):
        yield handle


def pieces(handle: Any, group: int, names: list[str], height: int) -> Iterator[dict[str, Any]]:
    """Yield columns of a row group, `height` rows at a time. "a/b" names a struct's member."""
    stored = set(handle.schema_arrow.names)  # Arrow builds the schema anew each time it is asked
    tops = {name: holder(name, stored) for name in names}
    left = handle.metadata.row_group(group).num_rows
    for rows in handle.iter_batches(
        height, [group], [*dict.fromkeys(tops.values())], use_threads=False
    ):
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        yield {name: arrow.member_of(columns[top], top, name) for name, top in tops.items()}
        left -= len(rows)
    if left and tops:  # Arrow ends where the pages do, whatever the footer says
        raise pa.ArrowInvalid(f"row group {group} lacks {left:,} of its rows")
