"""Tells whether the global random generators have been drawn from, by whatever code."""

import ctypes
import random

import numpy as np
import torch

_END_OF_STATE = 623 * 4  # of a Mersenne Twister: its last word, and then its position


def generators_state() -> tuple[object, ...]:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:  # whose `state` takes 30 µs
        numpy = ctypes.string_at(bits.ctypes.state_address + _END_OF_STATE, 8)
    else:
        numpy = repr(bits.state).encode()
    return random.getstate()[1][-2:], numpy, torch.get_rng_state().numpy().tobytes()
