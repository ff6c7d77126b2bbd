"""Remembers, over all of a loader's epochs, how lifting has gone and when to try it again."""

from dataclasses import dataclass, field

from stoker.datasets.keeping.rows import Experience
from stoker.datasets.lifting.checks import DifferentValues
from stoker.datasets.lifting.hdf5 import Hdf5Sources
from stoker.datasets.lifting.saved_files import SavedFiles
from stoker.datasets.lifting.trace import Trace
from stoker.datasets.pace import Pace
from stoker.errors import NoFastPath

# The batches to run as written after each refusal in a row. The first has no pause, since many
# classes open a file in their first call.
_PAUSES = (0, 8, 64, 512, 2048)


@dataclass
class History:
    """`trial` has the steps of a few rows, and `refusals` counts those since the last success."""

    hdf5: Hdf5Sources = field(default_factory=Hdf5Sources)
    saved: SavedFiles = field(default_factory=SavedFiles)
    experience: Experience = field(default_factory=Experience)  # of the rows that are not lifted
    pace: Pace = field(default_factory=Pace)
    batches: int = 0
    rows: int = 0
    trial: Trace | None = None
    refusals: int = 0
    last_refusal: str = ""
    has_given_up: bool = False
    is_warm: bool = False  # whether it has been tried in the process that starts the workers
    may_open_images: bool = True  # until a trial has shown that it does not
    _paused_until: int = 0

    def begin_batch(self, rows: int) -> bool:
        """Count a batch, and return whether lifting may be tried on it."""
        self.batches += 1
        self.rows += rows
        return self.batches > self._paused_until and not self.has_given_up

    @property
    def is_review_due(self) -> bool:
        """Whether to repeat the trial and the check, in case the dataset has changed its ways."""
        return self.batches in (32, 256) or self.batches % 4096 == 0

    def note_refusal(self, error: Exception) -> None:
        self._paused_until = self.batches + _PAUSES[min(self.refusals, len(_PAUSES) - 1)]
        self.refusals += 1
        self.last_refusal = reason_for(error)
        self.has_given_up = isinstance(error, DifferentValues)


def reason_for(error: Exception) -> str:
    if isinstance(error, NoFastPath):
        return f"{error.where or 'The reason'}: {error}"
    return f"The reason: {type(error).__name__}: {error}"
