"""Seeds the random generators that the user's code keeps for itself, as albumentations does.

A worker gets a copy of each, and ranks often seed theirs alike. Left alone, all copies would make
the same draws, and make them again in the next epoch.
"""

import random
import re
import threading
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.batch import generators
from stoker.batch.generators import AnyGenerator
from stoker.batch.keys import key_of
from stoker.runtime.once import PerProcess
from stoker.usercode.bytecode import names_in
from stoker.usercode.libraries import is_library, module_of
from stoker.usercode.reach import reachable

_SIGNS_OF_GENERATORS = re.compile("random|rng|seed|secrets|albumentations", re.IGNORECASE)


def reached_by(*code: Any, is_skimmed: Callable[[str], bool] = is_library) -> list[AnyGenerator]:
    """Return the generators that functions or objects can reach, other than the global ones."""
    return [
        item
        for item in reachable(*code, is_skimmed=is_skimmed)
        if issubclass(type(item), AnyGenerator)
        and item not in generators.GLOBAL
        and not isinstance(item, random.SystemRandom)  # which has no state to copy
        and not (isinstance(item, torch.Generator) and item.device.type != "cpu")
    ]


def may_be_made_by(code: Any) -> bool:
    """Whether code shows a sign of making new generators, whose draws leave no trace in others."""
    names = []
    for item in reachable(code):
        if type(item) is types.ModuleType and item.__name__ != "random":
            names.append(item.__name__)
        elif type(item) is types.FunctionType and not is_library(module_of(item)):
            names += names_in(item.__code__)
    return any(map(_SIGNS_OF_GENERATORS.search, names))


@dataclass
class _Loans:
    """The generators that are seeded now: how many blocks use each, and its state before them."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    users: dict[AnyGenerator, int] = field(default_factory=dict)
    states: dict[AnyGenerator, Any] = field(default_factory=dict)


_loans = PerProcess(_Loans)


@contextmanager
def seeded(local: Collection[AnyGenerator], key: int) -> Iterator[None]:
    """Inside the block, each generator follows from its own state and `key`. Then it is put back.

    So the user's seed still counts, and two generators that were seeded alike stay in step. One
    that another thread has seeded already goes on as it is, since that thread is drawing from it.
    """
    loans = _loans.get()
    with loans.lock:
        fresh = [generator for generator in local if generator not in loans.users]
        # All are saved before any is changed, since two may share a bit generator.
        loans.states.update({generator: generators.state_of(generator) for generator in fresh})
        loans.users.update({generator: loans.users.get(generator, 0) + 1 for generator in local})
        for generator in fresh:
            _seed(generator, int(key_of(key, next_draw(generator))))
    try:
        yield
    finally:
        with loans.lock:
            for generator in local:
                loans.users[generator] -= 1
                if not loans.users[generator]:
                    del loans.users[generator]
                    generators.set_state(generator, loans.states.pop(generator))


def next_draw(generator: AnyGenerator) -> int:
    if isinstance(generator, torch.Generator):
        return generators.draw_seed(generator)
    return int(generator.random() * 2**53)


def _seed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        kind = getattr(np.random, generators.state_of(generator)["bit_generator"])
        generator.set_state(kind(seed).state)
