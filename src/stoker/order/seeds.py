"""Records what an epoch draws from torch's generators, so that a resumed epoch can replay it.

PyTorch draws twice: a base seed at `iter()`, and whatever the sampler needs at the first batch.
"""

import base64
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from stoker.batch import generators


@dataclass
class SamplerSeeds:
    """The random inputs of one epoch: the workers' base seed and what decides the sampler's order.

    `base` and `order` are None until they are drawn, unless a saved state has brought them.
    """

    base: int | None = None
    # The seed that a plain `RandomSampler` draws. For any other sampler, as text, the state of its
    # generator before its first draw.
    order: int | str | None = None
    seed: int | None = None  # with an int `seed`, what a sampler's global generator starts from
    private_state: str | None = None  # that generator's state, where a sampler with a state resumes

    def private_generator(self) -> AbstractContextManager[None]:
        """Returns a context in which a seeded generator stands in for torch's global one.

        It keeps the sampler's draws apart from the training loop's. Without a seed it does nothing.
        """
        if self.seed is None:
            return nullcontext()
        if self.private_state is not None:
            return generators.PrivateTorchGenerator(_from_text(self.private_state))
        return generators.PrivateTorchGenerator(
            torch.Generator().manual_seed(self.seed).get_state()
        )

    def first_draws(self, generator: torch.Generator | None) -> AbstractContextManager[None]:
        """Returns a context that records a sampler's first draws in `order`, or replays them."""
        return self._recording(generator) if self.order is None else self._replaying(generator)

    @contextmanager
    def _recording(self, generator: torch.Generator | None) -> Iterator[None]:
        source = generator or torch.default_generator
        before = source.get_state()
        try:
            yield
        finally:
            if not torch.equal(before, source.get_state()):
                self.order = to_text(before)

    @contextmanager
    def _replaying(self, generator: torch.Generator | None) -> Iterator[None]:
        source = generator or torch.default_generator
        before = source.get_state()
        if isinstance(self.order, str):
            source.set_state(_from_text(self.order))
        elif self.order is not None:
            source.manual_seed(self.order)
        try:
            yield
        finally:
            # The training loop shares the global generator, so it is put back. A sampler's own must
            # go on from the replayed draws.
            if generator is None:
                source.set_state(before)


def to_text(state: torch.Tensor) -> str:
    """Encodes a generator's state as text, so that a saved state can be written as JSON."""
    return base64.b64encode(zlib.compress(state.numpy().tobytes(), 1)).decode()


def _from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=torch.uint8)
