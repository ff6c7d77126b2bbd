"""Who counts as using an entry of the cache folder."""

import gc
import os
import subprocess
import sys
import time

import pytest

from stoker.runtime import machine, settings
from stoker.storage import cache_folder, cache_users

JOB = """
import pathlib, socket, sys
socket.gethostname = lambda: "another-pod"
from stoker.storage.cache_users import Marker
marker = Marker(pathlib.Path(sys.argv[1]))
print(flush=True)
input()
"""


@pytest.fixture
def entry():
    (folder := cache_folder.root() / f"{0:032x}.stoker").mkdir()
    return folder


@pytest.fixture
def job(entry):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", JOB, entry], **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def age(seconds):
    for path in settings.cache_dir().rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_an_entry_is_held_for_as_long_as_its_job_lives_and_no_longer(entry, job):
    age(30 * 86400)
    cache_users.forget_the_dead(entry.parent)
    assert not cache_folder.evict(entry)
    age(0)
    job.kill(), job.wait()
    assert cache_folder.evict(entry)
    age(600)
    cache_users.forget_the_dead(entry.parent)
    assert not list(settings.cache_dir().iterdir())


@pytest.mark.posix
def test_on_a_network_mount_a_job_lives_until_its_heartbeat_has_stopped(entry, job, monkeypatch):
    job.kill(), job.wait()  # as another machine's lock may look from here
    monkeypatch.setattr(machine, "is_remote", lambda path: True)
    assert cache_users.is_in_use(entry)
    age(3600)
    assert not cache_users.is_in_use(entry)


def test_the_heartbeat_and_the_file_end_with_the_last_marker(entry, monkeypatch):
    monkeypatch.setattr(machine, "is_remote", lambda path: True)
    monkeypatch.setattr(cache_users, "_HEARTBEAT", 0.01)
    markers = [cache_users.Marker(entry) for _ in range(2)]
    [alive] = settings.cache_dir().glob("*.alive")
    age(3600)
    while time.time() - alive.stat().st_mtime > 600:
        time.sleep(0.01)
    markers.pop()
    assert cache_users.is_in_use(entry)
    markers.pop(), gc.collect()
    assert list(settings.cache_dir().rglob("*")) == [entry]
