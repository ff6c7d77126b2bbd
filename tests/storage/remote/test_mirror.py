"""What is fetched into a mirror, and when."""

import os

import numpy as np
import pytest
import torch

import stoker
from stoker.cli.main import main
from tests.support import ids, numbers, same


def rows(server, count=12_000, name="a.npy"):
    """Writes 12 MB of small rows, each of which holds its number."""
    np.save(server.folder / name, np.arange(count, dtype="i4").repeat(250).reshape(count, 250))
    return stoker.open(f"{server.url}/{name}", storage_options=server.options)


def test_small_rows_come_singly_at_first_then_in_blocks_and_then_from_the_mirror(server):
    table = rows(server, 40_000)
    assert table[np.arange(0, 40_000, 1000)]["data"][:, 9].tolist() == list(range(0, 40_000, 1000))
    assert server.sent < 2e6
    for _ in range(2):
        found = torch.cat([batch["data"][:, 0] for batch in stoker.DataLoader(table, 256, True)])
        assert sorted(found.tolist()) == list(range(40_000))
        assert len(server.requests) < 1100 and server.sent < 60e6
    server.requests.clear()
    assert stoker.open(f"{server.url}/a.npy", storage_options=server.options)[:]["data"].any()
    assert [request.kind for request in server.requests] == ["HEAD"]


@pytest.mark.parametrize("count", [256, 512, 1024])
def test_little_is_fetched_twice_however_many_rows_the_first_read_takes(server, count):
    table, first = rows(server, 40_000), np.random.default_rng(0).permutation(40_000)[:count]
    assert table[first]["data"][:, 0].tolist() == first.tolist()
    assert table[:]["data"][:, 0].tolist() == list(range(40_000))
    assert server.sent < 1.26 * 40e6


def test_large_rows_are_fetched_singly(server):
    np.save(server.folder / "a.npy", x := numbers(100, 50_000))
    same(stoker.open(f"{server.url}/a.npy", storage_options=server.options)["data"][::9], x[::9])
    assert server.sent < 1.3 * x[::9].nbytes


def test_a_damaged_mirror_is_mended_and_a_removed_one_is_an_error(server):
    expected = rows(server)[:]
    [data] = [
        p for p in stoker.runtime.settings.cache_dir().glob("*/*.bin") if p.stat().st_size > 1e6
    ]
    with data.open("r+b") as file:
        file.seek(5_000_000), file.write(bytes(40_000))
    server.requests.clear()
    same(stoker.open(f"{server.url}/a.npy", storage_options=server.options)[:], expected)
    assert 40_000 <= server.sent < 100_000
    table = rows(server, name="b.npy")
    assert main(["cache", "clear"]) == 0
    stoker.open(f"{server.url}/b.npy", storage_options=server.options)
    with pytest.raises(stoker.DataError, match="cleared, call stoker.open again"):
        table[9000]


def test_beyond_the_cap_a_block_shuffle_fetches_each_block_once_across_ranks(server, caplog):
    stoker.configure(disk="1MB")
    table, found = rows(server), []
    assert 'shuffle="block"' in caplog.text and "1 MB" in caplog.text
    server.requests.clear()
    for rank in range(2):
        loader = stoker.DataLoader(table, 50, "block", shard="exact", rank=rank, world_size=2)
        found += [row[0] for row in ids(loader, "data")]
    assert sorted(found) == list(range(12_000))
    assert server.sent < 1.1 * 12e6 and len(server.requests) < 60
    assert not list(stoker.runtime.settings.cache_dir().glob("*/*.bin"))


def test_two_ranks_share_a_mirror_and_resume_on_another_machine(server, tmp_path):
    from tests.ranks import torchrun

    table = rows(server, 40_000)
    (job := tmp_path / "job.py").write_text(f"""
import json, os, pathlib, stoker, torch.distributed as dist
dist.init_process_group("gloo")
table = stoker.open("{server.url}/a.npy", storage_options={server.options})
loader = stoker.DataLoader(table, 2000, True, shard="equal")
folder, rank = pathlib.Path({str(tmp_path)!r}), dist.get_rank()
if resumed := (folder / "state").exists():
    loader.load_state_dict(json.loads((folder / "state").read_text()))
dist.barrier()
for step, batch in enumerate(loader):
    print(*batch["data"][:, 0].tolist(), file=open(folder / f"rows-{{rank}}", "a"))
    if step == 3 and not resumed:
        rank or (folder / "state").write_text(json.dumps(loader.state_dict()))
        break
dist.destroy_process_group()
""")
    for machine in range(2):
        server.requests.clear()
        os.environ["STOKER_CACHE_DIR"] = str(tmp_path / f"cache-{machine}")
        assert (done := torchrun(job)).returncode == 0, done.stderr[-3000:]
        assert 40e6 <= server.sent < 2 * 40e6  # a late rank may fetch its first rows singly
        assert len(list((tmp_path / f"cache-{machine}").glob("*.stoker"))) == 1
    for rank in range(2):
        loader = stoker.DataLoader(table, 2000, True, shard="equal", rank=rank, world_size=2)
        expected = torch.cat([batch["data"][:, 0] for batch in loader]).tolist()
        assert list(map(int, (tmp_path / f"rows-{rank}").read_text().split())) == expected


def test_a_long_list_of_urls_takes_a_listing_and_shares_a_mirror(server):
    for number in range(300):
        np.save(server.folder / f"{number}.npy", np.arange(3) + number)
    urls = [f"{server.url}/{number}.npy" for number in range(299, -1, -1)]
    table = stoker.open(urls, rows="file", storage_options=server.options)
    assert table["data"][:][:, 0].tolist() == list(range(299, -1, -1))
    assert "HEAD" not in {request.kind for request in server.requests}
    assert len(list(stoker.runtime.settings.cache_dir().glob("*.stoker"))) == 1
