"""A bucket or a host with the user's options, and the errors that its failures become."""

import os
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from stoker.errors import DataError
from stoker.runtime import settings, threads
from stoker.storage.remote import fsspec_client, obstore_client, pipe, urls
from stoker.storage.remote.messages import Cause, Connection, Query, StoreFailure

_MESSAGES: dict[Cause, str] = {
    "missing": "no such object or bucket. Check the URL, and the endpoint in storage_options.",
    "refused": "the server refuses access{}. Check your credentials and their rights to read and "
    "list. For public data, pass storage_options={{'anon': True}}.",
    "no credentials": "no credentials were found. Set AWS_PROFILE, or pass key and secret in "
    "storage_options. For public data, pass storage_options={{'anon': True}}.",
    "region": "the bucket is in another region{}. Pass storage_options={{'region': ...}}, or set "
    "AWS_REGION.",
    "ranges": "the server ignores Range requests, so parts of the file cannot be read. Download "
    "it, or serve it from one that honours them.",
    "changed": "the object has changed since it was opened. Let its writer finish, then call "
    "stoker.open again.",
    "options": "no client can be made for it{}. Check storage_options.",
    "name": "a key here has an empty part, '.', '..' or a control code, which the client cannot "
    "address{}. Check the URL for a doubled slash, or rename the object.",
    "disk": "its mirror cannot be written{}. If the cache folder {cache} is full, make room or "
    "lower stoker.configure(disk=...). If it was cleared, call stoker.open again.",
    "other": "the request has failed{}. Check the endpoint and the network, and try again.",
}


class MissingObject(DataError):
    """A store has answered that there is no such object."""


def error_for(failure: StoreFailure, url: str) -> DataError:
    detail = f" ({failure.detail})" if failure.detail else ""
    message = _MESSAGES[failure.cause].format(detail, cache=settings.cache_dir())
    return (MissingObject if failure.cause == "missing" else DataError)(message, url)


@dataclass(frozen=True)
class Reply:
    """The answer to a query about `url`, which may be still to come."""

    url: str
    future: Future[Any]


def results(replies: Sequence[Reply]) -> list[Any]:
    """Wait for all answers. The first failure, Ctrl-C or a stopped pool cancels the rest."""
    try:
        return [_result(reply) for reply in replies]
    except BaseException:
        for reply in replies:
            reply.future.cancel()
        raise


def _result(reply: Reply) -> Any:
    if not reply.future.done():
        threads.note_waiting()
    while not reply.future.done():
        threads.check_stopped()
        futures.wait([reply.future], 0.1)
    if isinstance(failure := reply.future.exception(), StoreFailure):
        raise error_for(failure, reply.url)
    return reply.future.result()


@dataclass(frozen=True, eq=False)
class Store:
    """Sends queries over one connection."""

    connection: Connection

    @staticmethod
    def at(root: str, options: dict[str, Any]) -> "Store":
        names = [name for name in os.environ if name.startswith(obstore_client.ENVIRONMENT)]
        return Store(Connection(root, options, {name: os.environ[name] for name in names}))

    @property
    def endpoint(self) -> str:
        """The server that the options name, since two may have buckets of one name."""
        options = self.connection.options
        settings = self.connection.environment | options | options.get("client_kwargs", {})
        settings |= options.get("config", {})
        marks = ("endpoint", "account_name", "base_url", "host")
        found = (str(v) for name, v in settings.items() if any(m in name.lower() for m in marks))
        return " ".join(sorted({urls.without_secrets(value)[0] for value in found}))

    def ask(self, queries: Sequence[Query]) -> list[Reply]:
        root = self.connection.root
        is_obstore = root.partition("://")[0] in obstore_client.SCHEMES
        submit = pipe.submit if is_obstore else fsspec_client.submit
        try:
            pending = submit(self.connection, queries) if queries else []
        except StoreFailure as failure:
            raise error_for(failure, root) from None
        return [Reply(urls.join(root, q.key), f) for q, f in zip(queries, pending, strict=True)]
