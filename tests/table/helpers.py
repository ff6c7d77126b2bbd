"""Ten rows in a file, for tests that only rewrite requests."""

import numpy as np
import pytest

import stoker
from tests.support import numbers, write_h5

X = numbers(10, 4, 3)


@pytest.fixture
def table(tmp_path):
    return stoker.open(write_h5(tmp_path / "a.h5", {"x": X, "y": np.arange(10)}))
