"""What a format hands to the rest of the library: rows in segments, and a way to read them."""

import numpy as np

from stoker.arrays import Ints, ranges
from stoker.batch.box import Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch
from stoker.sources.segments import Segments
from stoker.storage.files import File

_CHUNK_BYTES = 1 << 18  # bytes that count as a chunk where data has none
_MOST_CHUNKS = 1 << 20
_SAMPLED_ITEMS = 1024


class Source:
    """Reads stored rows. Subclasses give `fields`, `segments`, `read` and `explain`."""

    fields: dict[str, Field]
    segments: Segments
    hidden: frozenset[str] = frozenset()  # those of `fields` that are not shown until selected
    spans: frozenset[str] = frozenset()  # those that can be read with `Box.span`
    effort = 0  # the bytes that could be copied in the time that a row takes to get at
    has_recordings = False  # whether each file is one, whose rows belong with those of another file
    copies = 1  # how many times over a read holds its result for a moment

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        """Read the wanted box of each wanted field, for these rows."""
        raise NotImplementedError

    def explain(self, name: str) -> str:
        """How a field is read, for people."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of any files that it holds open, until it is read again."""

    @property
    def is_downloaded_again(self) -> bool:
        """Whether each read takes a request for each row, from objects that have no mirror."""
        return False

    def wasted_bytes(self, name: str) -> int:
        """The decoded size of a field, if each read decodes chunks of many rows anew; else 0.

        Asking reserves room to keep the field, if there is any.
        """
        return 0

    def room_to_keep(self) -> int:
        """The bytes that the budget must still grant, for no read to be wasteful."""
        return 0

    def decoded_bytes(self, name: str, rows: Ints, box: Box) -> int | None:
        """The bytes that a read decodes, if that is not just what it delivers."""
        return None

    def contents(self) -> list[object] | None:
        """The files and arrays that its values depend on. None if that is not known.

        A source that reads anything before it is asked to must give its files as they were then.
        """
        return [File(path) for path in self.segments.paths]

    def identifying_values(self) -> list[object]:
        """A few values of data that is in no file, by which a saved state knows it again."""
        arrays = [x for x in self.contents() or () if isinstance(x, np.ndarray) and x.ndim]
        return [x[:: len(x) // 4 + 1].flat[:_SAMPLED_ITEMS] for x in arrays]

    def chunk_edges(self) -> Ints:
        """The rows at which chunks start, and the end."""
        return self.edges_every(_CHUNK_BYTES // max(sum(f.size for f in self.fields.values()), 1))

    def edges_every(self, height: int | Ints) -> Ints:
        """Return the edges that cut each segment into chunks of about `height` rows."""
        offsets = self.segments.offsets
        height = np.broadcast_to(np.maximum(height, 1), len(offsets) - 1)
        height = height * (1 + self.segments.length // (height * _MOST_CHUNKS))
        counts = -(-np.diff(offsets) // height)
        steps = ranges(np.zeros_like(counts), counts) * np.repeat(height, counts)
        return np.append(np.repeat(offsets[:-1], counts) + steps, offsets[-1])
