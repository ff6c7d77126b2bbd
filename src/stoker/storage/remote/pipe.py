"""Starts this process's `downloader` on first use, sends it queries and hands out its replies.

A downloader may be killed, as for want of memory. It is then replaced, and asked again.
"""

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
from typing import Any, NamedTuple

from stoker.importing import import_extra
from stoker.runtime.notices import log
from stoker.storage.remote import urls
from stoker.storage.remote.messages import Connection, Query, Replies, StoreFailure

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from stoker.storage.remote.downloader import main; main()"
)
_MOST_DEATHS = 3  # over one query, which may itself be the cause


class _Asked(NamedTuple):
    """A query whose answer is due, and how many downloaders have died over it."""

    connection: bytes
    query: Query
    future: Future[Any]
    deaths: int = 0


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
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # and so on Windows
        )
        assert self.process.stdin and self.process.stdout
        self._queries = self.process.stdin
        self._replies = self.process.stdout
        self._waiting: dict[int, _Asked] = {}
        self._outbox: list[bytes] = []
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._is_reading = self._is_writing = self.has_died = self.is_stopped = False

    def submit(self, asked: Sequence[_Asked]) -> bool:
        """Send queries that share a connection. Returns False if the downloader is known dead."""
        numbered = {next(self._numbers): each for each in asked}
        with self._lock:
            if self.has_died:
                return False
            self._waiting |= numbered
            if not self._is_reading:
                self._is_reading = True
                threading.Thread(target=self._read, name="object-store", daemon=True).start()
        self._send((asked[0].connection, {number: each.query for number, each in numbered.items()}))
        for number, each in numbered.items():
            each.future.add_done_callback(functools.partial(self._cancel, number))
        return True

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
                    return None
            try:
                replies: Replies = pickle.loads(self._take(int.from_bytes(self._take(8))))
            except (EOFError, OSError, ValueError):
                return self._hand_over()
            for text in replies.notices:
                log.warning("%s", text)
            for number, answer in replies.answers.items():
                _settle(self._waiting.pop(number).future, answer)

    def _hand_over(self) -> None:
        """Have a new downloader answer what this one has not."""
        with self._lock:
            self.has_died = True
        self.close()
        self.process.kill()
        status = self.process.wait()
        for asked in () if self.is_stopped else self._waiting.values():
            detail = f"the process that downloads keeps ending, last with the status {status}"
            if asked.deaths < _MOST_DEATHS:
                try:
                    _submit([asked._replace(deaths=asked.deaths + 1)])
                    continue
                except OSError as error:
                    detail = f"the process that downloads cannot be started: {error}"
            _settle(asked.future, StoreFailure("other", detail))

    def _take(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._replies.readinto(rest)):  # type: ignore[attr-defined]
                raise EOFError
            rest = rest[count:]
        return data


def _settle(future: Future[Any], answer: Any) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        (future.set_exception if isinstance(answer, StoreFailure) else future.set_result)(answer)


_pipes: dict[int, _Pipe] = {}  # by process
_starting: dict[int, threading.Lock] = {}


def submit(connection: Connection, queries: Sequence[Query]) -> list[Future[Any]]:
    try:
        pickled = pickle.dumps(connection)
    except (pickle.PickleError, AttributeError, TypeError):
        detail = "they go to another process, so a credential_provider must be importable"
        raise StoreFailure("options", detail) from None
    _require(urls.service_of(connection.root))
    asked = [_Asked(pickled, query, Future()) for query in queries]
    _submit(asked)
    return [each.future for each in asked]


def _submit(asked: Sequence[_Asked]) -> None:
    with _starting.setdefault(pid := os.getpid(), threading.Lock()):
        while pid not in _pipes or not _pipes[pid].submit(asked):
            _pipes[pid] = _Pipe()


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
        pipe.is_stopped = True
        pipe.process.kill()
        pipe.process.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
