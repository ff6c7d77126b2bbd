"""How fast a loader has been, measured where its batches are handed out."""

from dataclasses import dataclass
from typing import Any


class Stats(dict[str, float]):
    """A loader's throughput so far, as a dict that prints as a sentence.

    Its keys are `rows`, `batches`, `seconds`, `rows_per_second` and `waiting`, which is the share
    of the loop's time that was spent waiting for data.
    """

    def __repr__(self) -> str:
        return (
            f"{self['rows']:,} rows in {self['batches']:,} batches and {self['seconds']:.2f} s: "
            f"{self['rows_per_second']:,.0f} rows/s, waiting for data {self['waiting']:.0%} "
            "of the time"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would show a dict's items, whatever its `repr` is."""
        printer.text(repr(self))


@dataclass
class Meter:
    """Adds up rows, batches, and the seconds that the loop spends waiting and working.

    The time between epochs, as for validation, is not counted.
    """

    rows: int = 0
    batches: int = 0
    waiting: float = 0.0
    working: float = 0.0

    def read(self) -> Stats:
        seconds = self.waiting + self.working
        return Stats(
            rows=self.rows,
            batches=self.batches,
            seconds=seconds,
            rows_per_second=self.rows / seconds if seconds else 0.0,
            waiting=self.waiting / seconds if seconds else 0.0,
        )
