"""Starts this process's `downloader` on first use, sends it queries and hands out its replies."""

import atexit
import functools
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from stoker.importing import import_extra
from stoker.storage.remote import urls
from stoker.storage.remote.messages import Connection, Query, StoreFailure

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from stoker.storage.remote.downloader import main; main()"
)


class _Pipe:
    """A running downloader. A thread reads its replies for as long as any are due."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(os.fspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # a buffer's lock could be held at a fork, and its bytes be written twice
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl-C reaches only this process
        )
        assert self.process.stdin and self.process.stdout
        self._queries = self.process.stdin
        self._replies = self.process.stdout
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: list[bytes] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_reading = self._is_writing = self.is_broken = False

    def submit(self, connection: bytes, queries: Sequence[Query]) -> list[Future[Any]]:
        numbered = {next(self._numbers): query for query in queries}
        futures = {number: Future[Any]() for number in numbered}
        for number, future in futures.items():
            future.add_done_callback(lambda done, n=number: self._cancel(n, done))  # type: ignore[misc]
        with self._lock:
            self._waiting |= futures
            if not self._is_reading:
                self._is_reading = True
                threading.Thread(target=self._read, name="object-store", daemon=True).start()
        self._send((connection, numbered))
        return list(futures.values())

    def close(self) -> None:
        self._queries.close()
        self._replies.close()

    def _cancel(self, number: int, future: Future[Any]) -> None:
        if future.cancelled():
            self._send((b"", {number: None}))

    def _send(self, message: object) -> None:
        """Have a thread write the message, since Ctrl-C could stop this one halfway through."""
        with self._lock:
            self._outbox.append(pickle.dumps(message))
            if not self._is_writing:
                self._is_writing = True
                threading.Thread(target=self._write, name="object-store", daemon=True).start()

    def _write(self) -> None:
        while True:
            with self._lock:
                data = memoryview(b"".join(self._outbox))
                self._outbox = []
                if not data:
                    self._is_writing = False
                    return
            with suppress(OSError, ValueError):  # the reader reports that the process has ended
                while data:
                    data = data[self._queries.write(data) :]

    def _read(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_reading = False
                    return
            try:
                replies = pickle.loads(self._take(int.from_bytes(self._take(8))))
            except (EOFError, OSError, ValueError):
                self.is_broken = True
                ended = StoreFailure("other", "the process that downloads has ended")
                replies = dict.fromkeys(list(self._waiting), ended)
            for number, answer in replies.items():
                future = self._waiting.pop(number)
                is_failure = isinstance(answer, StoreFailure)
                with suppress(InvalidStateError):  # it was cancelled
                    (future.set_exception if is_failure else future.set_result)(answer)

    def _take(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._replies.readinto(rest)):  # type: ignore[attr-defined]
                raise EOFError
            rest = rest[count:]
        return data


_pipes: dict[int, _Pipe] = {}  # by process
_starting: dict[int, threading.Lock] = {}


def submit(connection: Connection, queries: Sequence[Query]) -> list[Future[Any]]:
    try:
        pickled = pickle.dumps(connection)
    except (pickle.PickleError, AttributeError, TypeError):
        detail = "they go to another process, so a credential_provider must be importable"
        raise StoreFailure("options", detail) from None
    _require(urls.service_of(connection.root))
    with _starting.setdefault(pid := os.getpid(), threading.Lock()):
        if pid not in _pipes or _pipes[pid].is_broken:
            _pipes[pid] = _Pipe()
    return _pipes[pid].submit(pickled, queries)


@functools.cache
def _require(service: str) -> None:
    library = "obstore" if service in urls.ENVIRONMENT else "aiohttp"
    if find_spec(library) is None:
        import_extra(library, "remote", f"Reading {service}:// URLs")


def _close_inherited() -> None:
    """A forked child's copies of the pipes would keep the downloader alive after its parent."""
    for pipe in _pipes.values():
        pipe.close()


@atexit.register
def _stop() -> None:
    if pipe := _pipes.get(os.getpid()):
        pipe.process.kill()
        pipe.process.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
