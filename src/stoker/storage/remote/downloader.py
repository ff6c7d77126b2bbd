"""The program that makes all requests for one process, which talks to it by pipes.

It is a process of its own because obstore hangs after a fork, and can hang the parent too, while
PyTorch forks for its workers. It also keeps the work for each request off the loader's GIL. It
writes straight into the mirrors, and ends when its input is closed.
"""

import asyncio
import os
import pickle
import sys
import threading
import weakref
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, BinaryIO

from stoker.storage.remote import pages, urls
from stoker.storage.remote.messages import (
    LARGE,
    Connection,
    GetRange,
    PagesTarget,
    Query,
    Replies,
    StoreFailure,
)
from stoker.storage.remote.obstore_client import ObstoreClient
from stoker.storage.remote.retrying import Client, Retrier

_IN_FLIGHT = {False: 128, True: 24}  # small and large requests, so that small ones never queue
_CLIENTS_PER_BUCKET = 4  # each holds sockets open, and every new token makes a new one


class Downloader:
    """Answers queries concurrently, and fetches each range once for a machine."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._clients: dict[bytes, tuple[Connection, Client]] = {}  # the last used is last
        self._retrier = Retrier(lambda notice: self._post().notices.append(notice))
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._slots = {large: asyncio.Semaphore(count) for large, count in _IN_FLIGHT.items()}
        self._ranges: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()
        self._claim_files: dict[str, int] = {}
        self._outbox: Replies | None = None

    def receive(self, connection: bytes, queries: dict[int, Query | None]) -> None:
        """Start on some numbered queries. None cancels the one with that number."""
        for number, query in queries.items():
            if query is not None:
                self._tasks[number] = asyncio.create_task(self._reply(number, connection, query))
            elif number in self._tasks:
                self._tasks[number].cancel()
                self._send(number, None)

    async def _reply(self, number: int, pickled: bytes, query: Query) -> None:
        try:
            answer = await self._answer(pickled, query)
        except StoreFailure as failure:
            answer = failure
        except Exception as error:  # such as a credential provider that cannot be imported here
            answer = StoreFailure("options", type(error).__name__)
        self._send(number, answer)

    def _send(self, number: int, answer: Any) -> None:
        """Reply once to each query."""
        if self._tasks.pop(number, None) is not None:
            self._post().answers[number] = answer

    def _post(self) -> Replies:
        """Return the next message, which takes all replies that come close together."""
        if self._outbox is None:
            self._outbox = Replies({}, [])
            asyncio.get_running_loop().call_later(0.002, self._flush)
        return self._outbox

    def _flush(self) -> None:
        data, self._outbox = pickle.dumps(self._outbox), None
        self._replies.write(len(data).to_bytes(8))
        self._replies.write(data)
        self._replies.flush()

    async def _answer(self, pickled: bytes, query: Query) -> Any:
        size = query.stop - query.start if isinstance(query, GetRange) else 0
        if not isinstance(query, GetRange) or query.target is None:
            async with self._slots[size >= LARGE]:
                answer = await self._retrier.answer(*self._client(pickled), query)
            return bytes(answer) if size else answer
        # Whoever has waited for the same range finds it written.
        same_range = self._ranges.setdefault((query.target, size), asyncio.Lock())
        async with same_range, self._slots[size >= LARGE], self._claimed(query.target, size):
            if pages.are_written(query.target, size):
                return None
            return pages.write(
                query.target, await self._retrier.answer(*self._client(pickled), query)
            )

    @asynccontextmanager
    async def _claimed(self, target: PagesTarget, size: int) -> AsyncIterator[None]:
        """Keep other ranks' downloaders off a large range. Without locks, each fetches it."""
        if size < LARGE or sys.platform == "win32":
            yield
            return
        import fcntl

        # One file serves the cache folder, since closing any descriptor would drop all its locks.
        path = os.path.join(os.path.dirname(os.path.dirname(target.data_path)), "downloads.lock")
        if path not in self._claim_files:
            try:
                self._claim_files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError:
                yield
                return
        file, byte = self._claim_files[path], zlib.crc32(repr(target).encode())
        # The wait is bounded, in case the other rank has been suspended.
        for _ in range(1000):
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
            except (BlockingIOError, PermissionError):
                await asyncio.sleep(0.01)
                continue
            except OSError:
                pass
            break
        try:
            yield
        finally:
            with suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)

    def _client(self, pickled: bytes) -> tuple[Connection, Client]:
        if (found := self._clients.pop(pickled, None)) is None:
            if urls.is_web((connection := pickle.loads(pickled)).root):
                from stoker.storage.remote.web_client import WebClient

                return connection, WebClient(connection)  # it is cheap, and each row may have one
            found = connection, ObstoreClient(connection)
            older = [
                key for key, (each, _) in self._clients.items() if each.root == connection.root
            ]
            for key in older[: 1 - _CLIENTS_PER_BUCKET]:
                del self._clients[key]
        return self._clients.setdefault(pickled, found)


def main() -> None:
    # Whatever a library prints must not get among the replies, and its logs may hold secrets.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    loop, downloader = asyncio.new_event_loop(), Downloader(replies)
    loop.set_exception_handler(lambda *_: None)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            loop.call_soon_threadsafe(downloader.receive, *pickle.load(sys.stdin.buffer))
    os._exit(0)  # without waiting for requests that nobody wants any more
