"""Asks a store again when its answer is late or fails, for as long as an outage may last.

A run of days must outlast a store that is away for minutes. But a mistyped endpoint, or a dead host
among a million URLs, must not take that long to fail. So the long wait is for a store that has
answered before, or that asks to be tried again.
"""

import asyncio
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from stoker.storage.remote import urls
from stoker.storage.remote.messages import (
    EXTENT,
    LARGE,
    Connection,
    GetRange,
    Query,
    StoreFailure,
    TryAgain,
)

# Under the ten minutes after which NCCL ends a job whose rank is late, with a less helpful error.
_FOR_OUTAGES: dict[str, Any] = {"max_retries": math.inf, "retry_timeout": timedelta(minutes=8)}
_FOR_STRANGERS: dict[str, Any] = {"max_retries": 8, "retry_timeout": timedelta(seconds=90)}
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 5.0  # seconds
_FIRST_NOTICE, _BETWEEN_NOTICES = 3.0, 60.0  # seconds
_STRAGGLER = 1.0  # seconds, or five times what requests take of late, if that is more


class Client(Protocol):
    server: str  # which tells its store from all others

    async def answer(self, query: Query) -> Any:
        """Try once. Any exception but a `StoreFailure` may pass."""


@dataclass(slots=True)
class _Health:
    """What is known of one store. The times are `time.monotonic`'s."""

    has_answered: bool = False
    closed_until: float = 0  # as its `Retry-After` has asked
    next_notice: float = 0


class Retrier:
    """Serves all stores of a downloader. `notify` passes a message on to the user."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        self._notify = notify
        self._stores: defaultdict[str, _Health] = defaultdict(_Health)
        self._usual_seconds = {False: 0.0, True: 0.0}  # of small and of large requests

    async def answer(self, connection: Connection, client: Client, query: Query) -> Any:
        health, given = self._stores[client.server], connection.options.get("retry_config")
        # The size and version that a range goes by were an answer too, if to another process.
        is_known = isinstance(query, GetRange)
        began, tries, pause = time.monotonic(), 0, health.closed_until - time.monotonic()
        while True:
            if pause > 0:
                await asyncio.sleep(pause)
            try:
                answer = await self._hedged(client, query)
                health.has_answered = True
                return answer
            except StoreFailure:
                raise
            except Exception as error:
                why = urls.scrubbed(str(error) or type(error).__name__, connection)
                asked_for = error.seconds if isinstance(error, TryAgain) else 0
                is_known |= health.has_answered or isinstance(error, TryAgain)
            limits = _FOR_OUTAGES | (given or ({} if is_known else _FOR_STRANGERS))
            now, tries = time.monotonic(), tries + 1
            left = began + limits["retry_timeout"].total_seconds() - now
            why += f"; it asks for a pause of {asked_for:.0f} s" * (asked_for > 0)
            if tries > limits["max_retries"] or max(asked_for, 0) >= left:
                detail = f"{tries} tries in {now - began:.0f} s have failed, the last with: {why}"
                raise StoreFailure("away", detail)
            health.closed_until = max(health.closed_until, now + asked_for)
            backoff = min(_FIRST_BACKOFF * 2 ** min(tries - 1, 16), _LONGEST_BACKOFF)
            pause = max(min(backoff * random.uniform(0.5, 1.5), left), health.closed_until - now)
            if now + pause - began > _FIRST_NOTICE and now > health.next_notice:
                health.next_notice = now + _BETWEEN_NOTICES
                until = f", for up to {left:.0f} s more" * (limits["max_retries"] == math.inf)
                self._notify(f"Waiting for {connection.root} to answer{until}. The last try: {why}")

    async def _hedged(self, client: Client, query: Query) -> Any:
        """Ask, and ask a second time if the answer is late. The first to end counts."""
        # A listing takes as long as it is, and so does an object that comes whole.
        if not isinstance(query, GetRange) or query.stop - query.start > EXTENT:
            return await client.answer(query)
        large = query.stop - query.start >= LARGE
        began, attempts = time.monotonic(), [asyncio.create_task(client.answer(query))]
        try:
            late = max(_STRAGGLER, 5 * self._usual_seconds[large])
            done, _ = await asyncio.wait(attempts, timeout=late)
            if not done:
                attempts.append(asyncio.create_task(client.answer(query)))
                done, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
            seconds = time.monotonic() - began
            self._usual_seconds[large] += (seconds - self._usual_seconds[large]) / 8
            return done.pop().result()
        finally:
            for attempt in attempts:
                attempt.cancel()
