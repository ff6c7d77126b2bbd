"""How fast a loader has been, measured where its batches are handed out."""

from dataclasses import dataclass


class Stats(dict[str, float]):
    """`rows`, `batches`, `seconds`, `rows_per_second` and `waiting`, a share of the loop."""

    def __str__(self) -> str:
        return (
            f"{self['rows']:,} rows in {self['batches']:,} batches and {self['seconds']:.2f} s: "
            f"{self['rows_per_second']:,.0f} rows/s, waiting for data {self['waiting']:.0%} "
            "of the time"
        )


@dataclass
class Meter:
    """The time between passes, as for validation, is not counted."""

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
