"""What one pass draws from torch's generators, noted so that a resumed pass can replay it.

PyTorch draws twice: a base seed at `iter()`, and whatever the sampler needs at the first batch.
"""

import base64
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from stoker.batch import generators


@dataclass
class Dice:
    """`order` is the seed of a plain `RandomSampler`, or else a generator's state as text."""

    base: int | None = None
    order: int | str | None = None
    seed: int | None = None  # with an int `seed`, what a sampler's global generator starts from
    sampler: str | None = None  # that generator's state, where a sampler with a state resumes

    def private_generator(self) -> AbstractContextManager[None]:
        """With a seed, the sampler's draws must not depend on those of the training loop."""
        if self.seed is None:
            return nullcontext()
        state = torch.Generator().manual_seed(self.seed).get_state()
        return generators.PrivateTorchGenerator(_from_text(self.sampler) if self.sampler else state)

    def permutation(self, length: int, generator: torch.Generator | None) -> torch.Tensor:
        """`RandomSampler`'s."""
        if generator is not None:
            with self.sampling(generator):
                return torch.randperm(length, generator=generator)
        if not isinstance(self.order, int):
            self.order = generators.draw_seed() if self.seed is None else self.seed
        return torch.randperm(length, generator=torch.Generator().manual_seed(self.order))

    @contextmanager
    def sampling(self, generator: torch.Generator | None) -> Iterator[None]:
        """Round a sampler's first draws. A generator of its own is set for good, the global not."""
        source = generator or torch.default_generator
        before = source.get_state()
        if isinstance(self.order, str):
            source.set_state(_from_text(self.order))
        elif self.order is not None:
            source.manual_seed(self.order)
        try:
            yield
        finally:
            if self.order is None and not torch.equal(before, source.get_state()):
                self.order = to_text(before)
            elif self.order is not None and generator is None:
                source.set_state(before)


def clone(generator: torch.Generator | None) -> torch.Generator:
    source = generator or torch.default_generator
    return torch.Generator(source.device).set_state(source.get_state())


def to_text(state: torch.Tensor) -> str:
    return base64.b64encode(zlib.compress(state.numpy().tobytes(), 1)).decode()


def _from_text(text: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=torch.uint8)
