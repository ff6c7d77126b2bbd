"""Asks a store again when its answer is late or fails, for as long as an outage may last.

A run of days must outlast a store that is away for minutes. But a mistyped endpoint, or a dead link
among a million URLs, must not take that long to fail. So the long wait is for a store that has
answered before, or that asks to be tried again. All queries of an outage share one clock.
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
    BrokenPage,
    Connection,
    GetRange,
    Query,
    StoreFailure,
    TryAgain,
)

# Under the ten minutes after which NCCL ends a job whose rank is late, with a less helpful error.
_PATIENCE = timedelta(minutes=8)
_FEW_RETRIES = 8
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
    away_since: float = math.inf  # the first failure that no answer has followed
    last_failure: float = 0
    closed_until: float = 0  # as its `Retry-After` has asked
    next_notice: float = 0


class Retrier:
    """Serves all stores of a downloader. `notify` passes a message on to the user."""

    def __init__(self, notify: Callable[[str], object]) -> None:
        self._notify = notify
        self._stores: defaultdict[str, _Health] = defaultdict(_Health)
        self._usual_seconds = {False: 0.0, True: 0.0}  # of small and of large requests

    async def answer(self, connection: Connection, client: Client, query: Query) -> Any:
        health, limits = self._stores[client.server], connection.options.get("retry_config", {})
        patience = limits.get("retry_timeout", _PATIENCE).total_seconds()
        began, tries = time.monotonic(), 0
        pause = health.closed_until - began
        if began - health.last_failure > patience:  # nobody has seen whether it came back
            health.away_since = math.inf
        while True:
            if pause > 0:
                await asyncio.sleep(pause)
            try:
                answer = await self._hedged(client, query)
                health.has_answered, health.away_since = True, math.inf
                return answer
            except StoreFailure:
                raise
            except Exception as error:
                why = urls.scrubbed(str(error) or type(error).__name__, connection)
                asked_for = max(error.seconds, 0) if isinstance(error, TryAgain) else 0
                may_pass = _may_be_an_outage(error, query, health)
            now, tries = time.monotonic(), tries + 1
            if may_pass:
                health.away_since, health.last_failure = min(health.away_since, now), now
            waited = now - min(began, health.away_since)
            most = limits.get("max_retries", math.inf if may_pass else _FEW_RETRIES)
            why += f"; it asks for a pause of {asked_for:.0f} s" * (asked_for > 0)
            if tries > most or asked_for >= (left := patience - waited):
                detail = f"{tries} tries in {now - began:.0f} s have failed, the last with: {why}"
                raise StoreFailure("away", detail)
            health.closed_until = max(health.closed_until, now + asked_for)
            backoff = min(_FIRST_BACKOFF * 2 ** min(tries - 1, 16), _LONGEST_BACKOFF)
            pause = max(min(backoff * random.uniform(0.5, 1.5), left), health.closed_until - now)
            if waited + pause > _FIRST_NOTICE and now > health.next_notice:
                health.next_notice = now + _BETWEEN_NOTICES
                until = f", for up to {left:.0f} s more" * (most == math.inf)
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


def _may_be_an_outage(error: Exception, query: Query, health: _Health) -> bool:
    # The size and version that a range goes by were an answer too, if to another process.
    if isinstance(query, GetRange) or isinstance(error, TryAgain):
        return True
    return health.has_answered and not isinstance(error, BrokenPage)
