"""Packs the documents of a stream, a buffer at a time."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from stoker.arrays import Ints, narrow_type, offsets_of, slices
from stoker.batch import keys
from stoker.batch.box import LOOSE
from stoker.query import plan
from stoker.query.lengths import lengths_of
from stoker.query.step import Request, Step
from stoker.steps.pack.placement import Placement
from stoker.steps.pack.step import Pack, PackOptions
from stoker.storage.shared_arrays import held
from stoker.streams.rows import StreamRows, joined

# The buffer holds this many rows' worth of tokens: more rows if they are short, within the bounds.
_BUFFER_TOKENS, _FEWEST_ROWS, _MOST_ROWS = 1 << 21, 32, 512


def packed(
    blocks: Iterator[StreamRows], documents: Step, options: PackOptions
) -> Iterator[StreamRows]:
    """Yield packed rows. The documents of rows that are not yet full wait for the next buffer."""
    length, first = options.length, next(iter(options.values))
    room = min(max(_BUFFER_TOKENS // length, _FEWEST_ROWS), _MOST_ROWS) * length
    waiting: list[StreamRows] = []
    tokens = skipped = 0  # `skipped` tokens of the first waiting document have been given already
    for block in chain(blocks, [None]):
        if block is not None:
            waiting.append(block)
            # An empty document counts too, or any number of them could pile up.
            tokens += int(lengths_of(block.batch[first]).sum()) + len(block)
        if not waiting or (block is not None and tokens < room):
            continue
        buffer = joined(waiting)
        found = {name: lengths_of(buffer.batch[name]) for name in options.values}
        lengths = options.common_lengths(documents, found, buffer.batch)
        lengths = held(lengths.astype(narrow_type(lengths.max(initial=0))))
        placement = options.place(documents, lengths, buffer.batch, skipped)
        rows = np.arange(len(placement))
        late = rows[:0] if block is None else _unfinished(placement, options.split)
        yield from _read(Pack(documents, options, placement), np.delete(rows, late), buffer)
        left = placement.pieces(late)
        waiting = [buffer.take(left.documents)] if len(late) else []
        tokens, skipped = int(left.sizes.sum()), int(left.starts[:1].sum())


def _unfinished(placement: Placement, split: bool) -> Ints:
    """Return the rows to hold back: the last of cut ones, or the emptiest quarter of whole ones."""
    pieces = placement.pieces(np.arange(len(placement)))
    used = np.diff(offsets_of(pieces.sizes)[offsets_of(pieces.counts)])
    emptiest = np.argsort(used, kind="stable")[: 1 if split else len(used) // 4]
    return np.sort(emptiest[used[emptiest] < placement.length])


def _read(step: Pack, rows: Ints, buffer: StreamRows) -> Iterator[StreamRows]:
    wanted = dict.fromkeys(step.schema.fields, LOOSE)
    for section in slices(len(rows), 64):
        pieces = step.placement.pieces(rows[section])
        firsts = offsets_of(pieces.counts)[:-1]
        row_keys = keys.derive(buffer.keys[pieces.documents[firsts]], pieces.starts[firsts])
        yield StreamRows(
            plan.read(step, Request(rows[section], wanted, given=buffer.batch)), row_keys
        )
