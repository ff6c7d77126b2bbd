"""Indexes of objects are saved for each version."""

import numpy as np
import pytest

import stoker
from tests.formats.helpers import write_tar
from tests.support import write_h5


@pytest.mark.parametrize("name", ["a.h5", "a.tar"])
def test_indexes_are_kept_by_version_even_without_a_mirror(server, name):
    stoker.configure(disk="2MB")
    x = np.random.default_rng(0).integers(0, 256, (6000, 2000), "u1")
    write_h5(server.folder / "a.h5", {"x": x}, chunks=(1, 2000))
    write_tar(server.folder / "a.tar", [(f"{n}.x", row.tobytes()) for n, row in enumerate(x)])
    for _ in range(2):
        server.requests.clear()
        table = stoker.open(f"{server.url}/{name}", storage_options=server.options)
        assert bytes(table[5000]["x"]) == x[5000].tobytes()
    assert len(server.requests) < 20 and server.sent < 2e6
