"""The program that makes all requests for one process, which talks to it by pipes.

It is a process of its own because obstore hangs after a fork, and can hang the parent too, while
PyTorch forks for its workers. It also keeps the work for each request off the loader's GIL. It
writes straight into the mirrors, and ends when its input is closed.
"""

import asyncio
import os
import pickle
import random
import sys
import threading
import time
import weakref
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, BinaryIO, Protocol

from stoker.storage.remote import pages, urls
from stoker.storage.remote.messages import (
    EXTENT,
    Connection,
    GetRange,
    PagesTarget,
    Query,
    StoreFailure,
)
from stoker.storage.remote.obstore_client import ObstoreClient

_LARGE = 1 << 20  # bytes
_IN_FLIGHT = {False: 128, True: 24}  # small and large requests, so that small ones never queue
_RETRIES, _PATIENCE = 8, timedelta(seconds=90)
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 5.0  # seconds
_STRAGGLER = 1.0  # seconds, or five times what requests take of late, if that is more


class Client(Protocol):
    async def answer(self, query: Query) -> Any: ...


class Downloader:
    """Answers queries concurrently, with retries, and fetches each range once for a machine."""

    def __init__(self, replies: BinaryIO) -> None:
        self._replies = replies
        self._clients: dict[bytes, Client] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._slots = {large: asyncio.Semaphore(count) for large, count in _IN_FLIGHT.items()}
        self._usual_seconds = dict.fromkeys(_IN_FLIGHT, 0.0)
        self._ranges: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()
        self._claim_files: dict[str, int] = {}
        self._outbox: dict[int, Any] = {}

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
        except OSError as error:
            answer = StoreFailure("disk", error.strerror or "")
        except Exception as error:  # such as a credential provider that cannot be imported here
            answer = StoreFailure("options", type(error).__name__)
        self._send(number, answer)

    def _send(self, number: int, answer: Any) -> None:
        """Reply once to each query. Replies that come close together go in one message."""
        if self._tasks.pop(number, None) is not None:
            if not self._outbox:
                asyncio.get_running_loop().call_later(0.002, self._flush)
            self._outbox[number] = answer

    def _flush(self) -> None:
        data = pickle.dumps(self._outbox)
        self._outbox = {}
        self._replies.write(len(data).to_bytes(8))
        self._replies.write(data)
        self._replies.flush()

    async def _answer(self, pickled: bytes, query: Query) -> Any:
        size = query.stop - query.start if isinstance(query, GetRange) else 0
        if not isinstance(query, GetRange) or query.target is None:
            async with self._slots[size >= _LARGE]:
                answer = await self._with_retries(pickled, query, size >= _LARGE)
            return bytes(answer) if size else answer
        # Whoever has waited for the same range finds it written.
        same_range = self._ranges.setdefault((query.target, size), asyncio.Lock())
        async with same_range, self._slots[size >= _LARGE], self._claimed(query.target, size):
            if not pages.are_written(query.target, size):
                pages.write(query.target, await self._with_retries(pickled, query, size >= _LARGE))
        return None

    @asynccontextmanager
    async def _claimed(self, target: PagesTarget, size: int) -> AsyncIterator[None]:
        """Keep other ranks' downloaders off a large range. Without locks, each fetches it."""
        if size < _LARGE or sys.platform == "win32":
            yield
            return
        import fcntl

        # One file serves the cache folder, since closing any descriptor would drop all its locks.
        path = os.path.join(os.path.dirname(os.path.dirname(target.data_path)), "downloads.lock")
        if path not in self._claim_files:
            self._claim_files[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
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

    def _client(self, pickled: bytes) -> Client:
        if pickled in self._clients:
            return self._clients[pickled]
        if urls.is_web((connection := pickle.loads(pickled)).root):
            from stoker.storage.remote.web_client import WebClient

            return WebClient(connection)  # which is cheap, and there may be one for each row
        return self._clients.setdefault(pickled, ObstoreClient(connection))

    async def _with_retries(self, pickled: bytes, query: Query, large: bool) -> Any:
        client = self._client(pickled)
        began, tries = time.monotonic(), 0
        while True:
            try:
                return await self._hedged(client, query, large)
            except StoreFailure:
                raise
            except Exception as error:
                connection: Connection = pickle.loads(pickled)
                limits, tries = connection.options.get("retry_config", {}), tries + 1
                seconds = time.monotonic() - began
                patience = limits.get("retry_timeout", _PATIENCE).total_seconds()
                if tries > limits.get("max_retries", _RETRIES) or seconds > patience:
                    last = urls.scrubbed(str(error) or type(error).__name__, connection)
                    detail = f"{tries} tries in {seconds:.0f} s have failed, the last with: {last}"
                    raise StoreFailure("other", detail) from None
            pause = min(_FIRST_BACKOFF * 2 ** (tries - 1), _LONGEST_BACKOFF)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))

    async def _hedged(self, client: Client, query: Query, large: bool) -> Any:
        """Ask, and ask a second time if the answer is late. The first to end counts."""
        # A listing takes as long as it is, and so does an object that comes whole.
        if not isinstance(query, GetRange) or query.stop - query.start > EXTENT:
            return await client.answer(query)
        began, attempts = time.monotonic(), [asyncio.create_task(client.answer(query))]
        try:
            late = max(_STRAGGLER, 5 * self._usual_seconds[large])
            done, _ = await asyncio.wait(attempts, timeout=late)
            if not done:
                attempts.append(asyncio.create_task(client.answer(query)))
                done, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
            self._usual_seconds[large] += (
                time.monotonic() - began - self._usual_seconds[large]
            ) / 8
            return done.pop().result()
        finally:
            for attempt in attempts:
                attempt.cancel()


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
