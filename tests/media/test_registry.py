"""What every medium gets: workers, ranks, resume, the budget, buckets and `stoker info`."""

import pickle

import numpy as np
import pytest

import stoker
from stoker.cli.main import main
from tests.media.files import write_sound, write_video, write_volume
from tests.support import ids, numbers, same

JOBS = {
    "audio": (
        lambda folder, n: write_sound(
            folder / f"{n}.{('wav', 'flac', 'mp3')[n % 3]}", 4000, seed=n
        ),
        lambda table: table.crop("audio", 300),
    ),
    "video": (
        lambda folder, n: write_video(folder / f"{n}.mp4", 16, seed=n),
        lambda table: table.clip("video", 3, 2),
    ),
    "nifti": (
        lambda folder, n: write_volume(
            folder / f"{n}.nii{'.gz' * (n % 2)}", numbers(6, 7, 8, seed=n)
        ),
        lambda table: table.crop("data", (3, 3, 3), around="data"),
    ),
}


@pytest.fixture(params=JOBS)
def job(request, tmp_path):
    write, cut = JOBS[request.param]
    for number in range(6):
        write(tmp_path / "bucket/data", number)
    return lambda source=tmp_path / "bucket/data", **options: cut(
        stoker.open(source, **options)
    ).select([..., "_index"])


def epochs(table, **options):
    loader = stoker.DataLoader(table, 2, shuffle=True, seed=3, **options)
    return [list(loader) for _ in range(3)]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)], ids=str)
def test_workers_give_the_same_batches(job, method):
    expected = epochs(job())
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    same(epochs(job().map(dict), **options), expected)


def test_the_budget_a_pickle_and_threads_change_nothing(job):
    expected = epochs(job())
    stoker.configure(memory=1000)
    same(epochs(pickle.loads(pickle.dumps(job())), threads=1), expected)


def test_ranks_share_the_rows_and_a_state_resumes(job):
    [expected, *_] = epochs(job())
    shares = [epochs(job(), shard="exact", rank=rank, world_size=2)[0] for rank in range(2)]
    assert sorted(ids(shares[0] + shares[1], "_index")) == list(range(6))
    first, second = (stoker.DataLoader(job(), 2, shuffle=True, seed=3) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    same(list(second), expected[1:])


def test_a_bucket_gives_the_same_batches(server, job):
    same(epochs(job(f"{server.url}/data", storage_options=server.options)), epochs(job()))


@pytest.mark.parametrize(
    ("name", "write", "cut"),
    [
        ("a.wav", lambda path: write_sound(path, 3_000_000), lambda t: t.crop("audio", 999)),
        ("a.flac", lambda path: write_sound(path, 4_000_000), lambda t: t.crop("audio", 999)),
        (
            "a.mp4",
            lambda path: write_video(
                path, 300, (256, 256), options={"qp": "0", "g": "6", "preset": "ultrafast"}
            ),
            lambda table: table.clip("video", 2, random=False),
        ),
        (
            "a.nii",
            lambda path: write_volume(path, np.ones((128, 128, 128), "f4")),
            lambda table: table.crop("data", (8, 8, 8)),
        ),
    ],
    ids=["wav", "flac", "mp4", "nii"],
)
def test_a_bucket_sends_only_what_a_box_needs(server, name, write, cut):
    path = write(server.folder / name)
    remote = stoker.open(f"{server.url}/{name}", storage_options=server.options)
    same(*(list(stoker.DataLoader(cut(table), seed=0)) for table in (remote, stoker.open(path))))
    assert server.sent < path.stat().st_size / 4


def test_info_shows_rates_durations_and_sizes(tmp_path, capsys):
    for number, rate in enumerate((8000, 8000, 16_000)):
        write_sound(tmp_path / f"sounds/{number}.flac", 4000, rate)
    write_video(tmp_path / "videos/a.mp4", 50)
    write_volume(tmp_path / "scans/a.nii.gz", numbers(6, 7, 8), np.diag([1, 1, 2.5, 1]))
    expected = {
        "sounds": ["8000 Hz (2), 16000 Hz (1)", "0.25 to 0.5 seconds"],
        "videos": ["48x32 (1)", "25 fps", "50 to 50 frames", "2 to 2 seconds"],
        "scans": ["6x7x8 (1)", "1x1x2.5"],
    }
    for folder, phrases in expected.items():
        assert not main(["info", str(tmp_path / folder)])
        text = capsys.readouterr().out
        assert all(phrase in text for phrase in phrases), text


def test_an_option_of_another_medium_is_refused(tmp_path):
    table = stoker.open({"x": [str(write_volume(tmp_path / "a.nii", numbers(2, 2)))]})
    with pytest.raises(ValueError, match="mode, rate"):
        table.decode("x", "L", rate=8000)
    with pytest.raises(ValueError, match="rate does not apply to nifti"):
        table.decode("x", rate=8000)
