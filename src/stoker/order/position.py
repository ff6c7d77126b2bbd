"""Where a loader stands in its data: all that it takes to go on with the same rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Position(NamedTuple):
    """A point between two batches. Its fields are the keys of a saved state.

    With only an `epoch`, it is that epoch's start.
    """

    epoch: int
    batch: int = 0  # how many have been handed out
    position: int = 0  # the index of the next row in the epoch's order, over all ranks

    # Stoker's own orders.
    lanes: list[int] | None = None  # the world size and the batch size when the epoch began
    start: int | None = None  # with `num_batches`, where the epoch starts in the endless order

    # Other samplers, and datasets that keep a state.
    draws: dict[str, Any] | None = None  # what the epoch has drawn at its start: see `SamplerSeeds`
    sampler: Any = None  # the sampler's own `state_dict()`
    sampler_draws: str | None = None  # the state of the generator that it draws from as it goes
    sampler_epoch: int | None = None
    batch_sampler_epoch: int | None = None
    dataset: Any = None  # the dataset's own `state_dict()`

    # A run keeps the rules that it began with, even if it is resumed by a later release.
    seeds_sampler: bool = True  # whether an int `seed` covers a sampler of the user's too
    evens_shards: bool = True  # whether ranks that repeat a stream take turns with its files

    def save(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> "Position":
        return cls(**{name: state[name] for name in cls._fields if name in state})
