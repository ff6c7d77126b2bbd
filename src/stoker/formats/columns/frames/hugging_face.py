"""A Hugging Face `Dataset`: its Arrow table, in the order of its indices mapping."""

import copy
from functools import partial
from typing import Any

from stoker.arrays import Ints, ints
from stoker.errors import DataError
from stoker.formats.columns.frames.columns import readers_of
from stoker.formats.columns.frames.source import Frame
from stoker.formats.options import Options
from stoker.sources.segments import Segments
from stoker.storage.files import File


def open_dataset(dataset: Any, options: Options) -> Frame:
    """Columns that the dataset's format leaves out are hidden fields."""
    if dataset.format["type"] == "custom":
        raise DataError(
            "this Dataset has a transform, which a table would not run. Open "
            "dataset.with_format(None), and give the function to .map(..., batched=True)."
        )
    dataset, table, order = copy.copy(dataset), dataset.data.table, order_of(dataset)
    columns = readers_of([table], [""], options, dataset.features.to_dict(), order)
    shown = (
        dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    )
    return Frame(
        columns,
        Segments.of([""], [len(dataset)]),
        partial(open_dataset, dataset, options),
        hidden=frozenset() if options.fields else frozenset(columns.keys() - set(shown)),
        files=mapped_files(dataset),
        recipe=dataset._fingerprint,  # of what has been done to it since its files were written
        order=order,
    )


def order_of(dataset: Any) -> Ints | None:
    """Return the mapping that `shuffle`, `select` and `filter` leave. It has no public name."""
    return None if dataset._indices is None else ints(dataset._indices.column(0).to_numpy())


def mapped_files(dataset: Any) -> list[File]:
    """Return the dataset's files, or none if any is gone. A memory map outlives its file."""
    try:
        return [File(each["filename"]) for each in dataset.cache_files]
    except DataError:
        return []
