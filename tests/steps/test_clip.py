import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.media.video import decoding
from tests.formats.helpers import write_tar
from tests.media.files import read_video, write_video
from tests.support import numbers, same


def series(*lengths):
    """Frame `n` of each row holds `n`."""
    rows = [np.arange(length).repeat(2).reshape(-1, 2) for length in lengths]
    return stoker.open({"x": rows}, ragged="x")


@pytest.mark.parametrize(
    ("count", "length", "step", "expected"),
    [
        (10, 3, 2, [2, 4, 6]),
        (5, 3, 2, [0, 2, 4]),
        (4, 4, 2, [0, 2, 3, 3]),
        (1, 2, 1, [0, 0]),
        (10, 4, None, [0, 3, 6, 9]),
        (9, 1, None, [4]),
        (3, 5, None, [0, 1, 2, 2, 2]),
    ],
)
def test_the_frames_of_a_fixed_clip(count, length, step, expected):
    row = series(count, 20).clip("x", length, step, random=False).select([..., "_frames"])[0]
    assert row["x"][:, 0].tolist() == row["_frames"].tolist() == expected


def test_a_random_clip_starts_anywhere_that_it_fits():
    [batch] = stoker.DataLoader(series(*[8] * 200).clip("x", 3, 2), 200)
    assert set(map(tuple, batch["x"][..., 0].tolist())) == {(n, n + 2, n + 4) for n in range(4)}


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 3))
def test_a_clip_is_the_same_after_python(lengths, length, step):
    plain, mapped = series(*lengths).select([...]), series(*lengths).map(dict, ragged="x")
    same(*(list(stoker.DataLoader(t.clip("x", length, step), 3, seed=1)) for t in (plain, mapped)))


def test_fields_share_their_frames():
    x = numbers(4, 9, 2)
    batch = stoker.open({"x": x, "y": -x, "z": x}).clip(["x", "y"], 3)[:]
    same([batch["y"], batch["z"]], [-batch["x"], x])
    with pytest.raises(stoker.DataError, match="8 frames, but 'x' has 9"):
        stoker.open({"x": x, "y": x[:, 1:]}).clip(["x", "y"], 3)[0]


def test_what_cannot_be_clipped():
    with pytest.raises(stoker.DataError, match="row 1.*no frames"):
        series(3, 0).clip("x", 2)[:]
    with pytest.raises(stoker.DataError, match=r"\.decode first"):
        stoker.open({"x": ["a.mp4"]}).clip("x", 2)
    with pytest.raises(ValueError, match="positive"):
        series(3).clip("x", 2, 0)


@pytest.mark.parametrize("way", ["folder", "map", "cast", "tar", "stream", "crop"])
def test_only_the_clips_frames_of_a_video_are_converted(tmp_path, monkeypatch, way):
    path = write_video(tmp_path / "a.mp4")
    write_tar(tmp_path / "a.tar", [("a.video", path.read_bytes())])
    table = {
        "map": lambda: stoker.open({"n": [0]}).map(lambda _: {"video": str(path)}).decode("video"),
        "cast": lambda: stoker.open(path).cast({"video": "uint8"}),
        "tar": lambda: stoker.open(tmp_path / "a.tar").decode("video"),
        "stream": lambda: stoker.stream(tmp_path / "a.tar").decode("video"),
    }.get(way, lambda: stoker.open(path))()
    table = table.clip("video", 3, 4, random=False)
    table = table.crop("video", (32, 48)) if way == "crop" else table
    asked, decode = [], decoding.decode_frames
    monkeypatch.setattr(decoding, "decode_frames", lambda *a: asked.append(a[2]) or decode(*a))
    [batch] = stoker.DataLoader(table)
    same(batch["video"][0].numpy(), read_video(path)[[15, 19, 23]])
    assert [each.tolist() for each in asked] == [[15, 19, 23]]
