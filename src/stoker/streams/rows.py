"""The blocks of rows that pass between the stages of a stream, and ways to regroup them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stoker.arrays import Ints, Keys
from stoker.batch import keys
from stoker.batch.box import Wanted
from stoker.batch.values import Batch, concatenate, take
from stoker.query.step import Request


@dataclass(frozen=True, eq=False)
class StreamRows:
    """Some rows of a stream, with a key for the randomness of each."""

    batch: Batch
    keys: Keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "StreamRows":
        rows = slice(*rows.indices(len(self))[:2])
        return StreamRows(
            {name: values[rows] for name, values in self.batch.items()}, self.keys[rows]
        )

    def take(self, rows: Ints) -> "StreamRows":
        batch = {name: take(values, rows) for name, values in self.batch.items()}
        return StreamRows(batch, self.keys[rows])

    def request(self, wanted: Wanted) -> Request:
        return Request(np.arange(len(self)), wanted, self.keys, given=self.batch)


def joined(blocks: Sequence[StreamRows]) -> StreamRows:
    """Concatenate blocks of rows."""
    batch = {name: concatenate([block.batch[name] for block in blocks]) for name in blocks[0].batch}
    return StreamRows(batch, np.concatenate([block.keys for block in blocks]))


def rebatched(blocks: Iterable[StreamRows], size: int, most: int = 1) -> Iterator[StreamRows]:
    """Regroup rows into blocks of up to `most` batches of `size` rows. The remainder comes last."""
    pending: list[StreamRows] = []
    for block in blocks:
        missing = -sum(map(len, pending)) % size
        start = min(missing, len(block))
        if start:
            pending.append(block[:start])
        if sum(map(len, pending)) == size:
            yield joined(pending)
            pending = []
        stop = len(block) - (len(block) - start) % size
        for at in range(start, stop, size * most):
            yield block[at : min(at + size * most, stop)]
        if stop < len(block):
            pending.append(block[stop:])
    if pending:
        yield joined(pending)


def buffer_shuffle(
    blocks: Iterator[StreamRows], buffer: int, key: np.uint64
) -> Iterator[StreamRows]:
    """Shuffle through a buffer: after each refill, yield all but `buffer` rows at random."""
    held: list[StreamRows] = []
    for refill, block in enumerate(chain(rebatched(blocks, max(buffer, 16)), [None])):
        if block is not None:
            held.append(block)
        staying = 0 if block is None else buffer
        size = sum(map(len, held))
        if size > staying:
            whole = joined(held)
            order = keys.permute(keys.key_of(int(key), refill), size, np.arange(size))
            held = [whole.take(order[:staying])] if staying else []
            for start in range(staying, size, 4096):
                yield whole.take(order[start : start + 4096])
            del whole
