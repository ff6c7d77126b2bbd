"""What a format hands to a stream: for each file, its rows in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from stoker.batch.field import Field
from stoker.batch.values import Batch, take
from stoker.storage.remote.catalog import Catalog


@dataclass(frozen=True)
class Block:
    """`count` consecutive rows of a stream. `parse` decodes a slice of them, on any thread."""

    count: int
    parse: Callable[[slice], Batch]

    @staticmethod
    def ready(batch: Batch, count: int) -> "Block":
        """Wrap rows that are already decoded."""

        def parse(rows: slice) -> Batch:
            whole = rows.stop - rows.start == count
            return {n: v if whole else take(v, np.arange(count)[rows]) for n, v in batch.items()}

        return Block(count, parse)


@dataclass(frozen=True)
class StreamSource:
    """The fields of a stream, and a function `blocks` that yields the rows of one path.

    `python` says that this function runs the user's code.
    """

    fields: dict[str, Field]
    blocks: Callable[[str], Iterator[Block]]
    python: bool = False
    hidden: frozenset[str] = frozenset()  # those of `fields` that are not shown until selected
    recipe: tuple[object, ...] = ()  # the options or the function that decide what the rows are
    catalog: Catalog = field(default_factory=Catalog)  # that its URLs are tagged with
