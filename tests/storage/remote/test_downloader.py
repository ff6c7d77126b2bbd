"""What goes wrong between a loader and a bucket."""

import os
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import psutil
import pytest
import torch

import stoker
from stoker.storage.remote import pipe
from tests.storage.remote.helpers import X, opened
from tests.support import same, write_h5
from tests.vision_files import photo


@pytest.mark.parametrize("disk", ["1GB", "0"])
@pytest.mark.parametrize("new", [X + 1, X[:5]], ids=["as long", "shorter"])
def test_an_overwritten_object_is_an_error(server, disk, new):
    stoker.configure(disk=disk)
    write_h5(server.folder / "a.h5", {"data": X}, chunks=(1, 500))
    tables = [opened(server), opened(server, "a.h5")]
    np.save(server.folder / "a.npy", new), write_h5(server.folder / "a.h5", {"data": new})
    for table in tables:
        with pytest.raises(stoker.DataError, match=r"s3://.*/a\..*has changed since it was opened"):
            list(stoker.DataLoader(table, 100, True))
    same(opened(server)["data"][:], new)


@pytest.mark.parametrize("suffix", ["png", "pt"])
def test_an_overwritten_file_of_one_row_is_an_error(server, suffix):
    def write(number, seed):
        path = server.folder / f"{number}.{suffix}"
        photo(9, 9, seed).save(path) if suffix == "png" else torch.save(torch.ones(2) * seed, path)

    for number in range(4):
        write(number, number)
    table = opened(server, f"*.{suffix}")
    write(2, 9)
    with pytest.raises(stoker.DataError, match=f"2.{suffix}.*has changed"):
        table[:]
    same(opened(server, f"*.{suffix}")[:], stoker.open(server.folder / f"*.{suffix}")[:])
    with pytest.raises(stoker.DataError, match=f"2.{suffix}.*has changed"):
        table[:]  # the later `open` has not moved it to the new version


def test_a_new_decode_of_whole_urls_takes_new_versions(server):
    for seed in (1, 2):
        photo(9, 9, seed).save(server.folder / "a.png")
        table = stoker.open({"image": [f"{server.url}/a.png"]})
        table = table.decode("image", storage_options=server.options)
        same(table[0]["image"], stoker.open(server.folder / "a.png")[0]["image"])


@pytest.mark.parametrize("name", ["a[1].npy", "a{1,2}.npy", "run[a]", "run[a]/*.npy", "[a]1.npy"])
def test_a_name_that_exists_is_no_pattern(server, name):
    for number, each in enumerate(["a[1]", "a1", "a2", "a{1,2}", "run[a]/x", "runa/x"]):
        (path := server.folder / f"{each}.npy").parent.mkdir(exist_ok=True)
        np.save(path, [number])
    same(opened(server, name)[:], stoker.open(server.folder / name)[:])


@pytest.mark.parametrize("name", ["/a.npy", "x//a.npy"])
def test_a_doubled_slash_is_not_taken_for_another_key(server, name):
    with pytest.raises(stoker.DataError, match="doubled slash"):
        opened(server, name)


@pytest.mark.parametrize(
    ("fault", "name", "message"),
    [
        (None, "b.npy", "no such object or bucket. Check the URL"),
        (None, "*.h5", "no file matches"),
        (403, "a.npy", "refuses access.*credentials.*anon"),
        (403, "*.npy", "refuses access"),
        (301, "a.npy", "another region.*'region'"),
        ("no ranges", "a.npy", "ignores Range.*Download"),
    ],
)
def test_lasting_faults_name_the_url_and_the_remedy_and_no_secret(server, fault, name, message):
    server.fault = lambda _: fault
    with pytest.raises(stoker.DataError, match=f"{server.url}.*{message}") as error:
        opened(server, name, token="dummy-token")
    assert "dummy" not in "".join(traceback.format_exception(error.value)[-1:])
    assert len(server.requests) < 9


def test_wrong_options_and_missing_credentials(server, monkeypatch, tmp_path):
    with pytest.raises(stoker.DataError, match="colour.*Check storage_options"):
        opened(server, colour="red")
    with pytest.raises(stoker.DataError, match="must be importable"):
        opened(server, credential_provider=lambda: None)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.web)
    with pytest.raises(stoker.DataError, match="no credentials were found"):
        opened(server, key=None, secret=None)
    assert len(opened(server, anon=True)) == len(X)
    assert "Authorization" not in server.requests[-1].headers


def test_a_signed_url_is_used_but_never_shown(server, capsys):
    from stoker.cli.main import main

    (server.folder / "a.jsonl").write_text('{"x": 1}\n' * 200_000)
    url = server.web.replace("//", "//me:hidden-word@") + "/a.jsonl?Signature=hidden-sign&x=%2F"
    server.fault = lambda r: None if r.query.get("x") == "/" and r.kind == "GET" else 403
    table = stoker.open(url).select([..., "_file"]).cache(disk=True)
    loader = stoker.DataLoader(table, 9, seed=0)
    assert main(["info", url]) == 0
    shown = [next(iter(loader)), loader.state_dict(), loader.explain(), table, capsys.readouterr()]
    shown += [
        p.read_bytes() for p in stoker.runtime.settings.cache_dir().rglob("*.*") if p.is_file()
    ]
    for fault in (500, 400, 403, "reset"):
        server.fault = lambda _, fault=fault: fault
        with pytest.raises(stoker.DataError, match="a.jsonl") as error:
            stoker.open(url, storage_options={"retry_config": {"max_retries": 0}})
        shown += [
            str(error.value),
            error.value.args,
            error.value.__cause__,
            error.value.__context__,
        ]
    assert "hidden" not in repr(shown) and "Authorization" in server.requests[0].headers


def kill_downloader():
    process = pipe._pipes[os.getpid()].process
    process.kill(), process.wait()


def test_a_downloader_that_dies_is_replaced_and_asked_again(server):
    table = opened(server)
    kill_downloader()
    same(table["data"][1000], X[1000])
    deaths = iter(range(2))
    server.fault = lambda _: kill_downloader() if next(deaths, None) is not None else None
    same(table["data"][2000], X[2000])


def test_a_query_that_kills_every_downloader_is_an_error(server):
    table = opened(server)
    server.fault = lambda _: kill_downloader()
    with pytest.raises(stoker.DataError, match="a.npy.*keeps ending"):
        table[2000]
    server.fault = lambda _: None
    same(table["data"][2000], X[2000])


def test_new_tokens_leave_no_sockets_open(server):
    for number in range(30):
        opened(server, token=f"dummy-{number}")
    downloader = psutil.Process(pipe._pipes[os.getpid()].process.pid)
    ports = [each.raddr.port for each in downloader.net_connections() if each.raddr]
    assert 0 < ports.count(server.server_port) <= 10


@pytest.mark.posix
def test_forks_ctrl_c_and_exit_do_not_hang(server):
    np.save(server.folder / "a.npy", X)
    code = f"""
import signal, stoker, torch
signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be inherited as ignored
stoker.configure(disk=0)
# Numba may miss a Ctrl-C while it compiles, so that is done first.
list(stoker.DataLoader(stoker.open({str(server.folder / "a.npy")!r}), 9, True))
table = stoker.open("{server.url}/a.npy", storage_options={server.options})
batches = torch.utils.data.DataLoader(table, 500, num_workers=2, multiprocessing_context="fork")
print(sum(len(batch["data"]) for batch in batches), table[9]["data"].size, flush=True)
input()
list(stoker.DataLoader(table, 9, True))
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as job:
        assert job.stdout.readline() == "3000 500\n"
        server.requests.clear()
        server.fault = lambda _: "stall"
        print(file=job.stdin, flush=True)
        while not server.requests:
            time.sleep(0.05)
        children = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(signal.SIGINT)
        assert job.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
    assert children and not psutil.wait_procs(children, 10)[1]
