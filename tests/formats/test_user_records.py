"""Streams of what a function of the user's yields."""

import json

import numpy as np
import pytest

import stoker


@pytest.mark.parametrize("parts", [(0.5, 1, 2**60 + 1), (1, 2**60 + 1, 0.5)])
def test_a_stream_does_not_round_large_ints(tmp_path, parts):
    for number, value in enumerate(parts):
        (tmp_path / f"{number}.txt").write_text(json.dumps(value))
    stream = stoker.stream(
        tmp_path, reader=lambda path: [np.loadtxt(path, type(parts[int(path[-5])]))]
    )
    with pytest.raises(stoker.DataError, match="2.txt.*round"):
        list(stream)
