"""A bucket or a host with the user's options, and the errors that its failures become."""

import hashlib
import re
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import DataError, Outage
from stoker.runtime import threads
from stoker.runtime.once import Once
from stoker.storage.remote import fsspec_client, grants, pipe, urls
from stoker.storage.remote.grants import Grant
from stoker.storage.remote.messages import Cause, Connection, Query, SecretPart, StoreFailure
from stoker.storage.remote.private import Private

_WHOSE = (
    " Options go only to the store that they were given for, and not into a pickle: pass them to "
    "the open or decode that names this store."
)
_MESSAGES: dict[Cause, str] = {
    "missing": "no such object or bucket. Check the URL, and the endpoint in storage_options.",
    "refused": "the server refuses access{}. Check your credentials and their rights to read and "
    "list. For public data, pass storage_options={{'anon': True}}." + _WHOSE,
    "expired": "the keys have expired, and no new ones were found. Renew them and open it again. "
    "Those of a profile or a credential_provider are renewed during a run.",
    "no credentials": "no credentials were found. Set AWS_PROFILE, or pass key and secret in "
    "storage_options. For public data, pass storage_options={{'anon': True}}." + _WHOSE,
    "region": "the bucket is in another region{}. Pass storage_options={{'region': ...}}, or set "
    "AWS_REGION.",
    "ranges": "the server ignores Range requests, so parts of the file cannot be read. Download "
    "it, or serve it from one that honours them.",
    "changed": "the object has changed since it was opened. Let its writer finish, then call "
    "stoker.open again.",
    "options": "no client can be made for it{}. Check storage_options.",
    "name": "a key here has an empty part, '.', '..' or a control code, which the client cannot "
    "address{}. Check the URL for a doubled slash, or rename the object.",
    "away": "the store does not answer{}. Check the endpoint and the network, and try again. To "
    "wait longer, pass storage_options={{'retry_config': {{'retry_timeout': timedelta(...)}}}}.",
    "other": "the request has failed{}. Check the endpoint and the network, and try again.",
}


class MissingObject(DataError):
    """A store has answered that there is no such object."""


class RefusedAccess(DataError):
    """A store has answered that these keys may not do this."""


_ERRORS: dict[Cause, type[DataError]] = {
    "missing": MissingObject,
    "refused": RefusedAccess,
    "away": Outage,
}


def error_for(failure: StoreFailure, url: str) -> DataError:
    detail = f" ({failure.detail})" if failure.detail else ""
    message = _MESSAGES[failure.cause].format(detail)
    return _ERRORS.get(failure.cause, DataError)(message, url)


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
class Access:
    """All that may be secret about one catalog's stores."""

    grant: Grant
    inherited: tuple[Grant, ...]
    secret_parts: Private  # by mark

    def secret_part(self, mark: str, url: str) -> SecretPart:
        if not mark:
            return SecretPart()
        found: SecretPart | None = self.secret_parts.values.get(mark.partition(".")[0])
        if found is None:
            message = "this URL had a query or a password, which a pickle does not hold."
            raise DataError(f"{message} Call stoker.open again in this process.", url)
        return found


@dataclass(frozen=True, eq=False)
class Store:
    """Sends queries to `root`, which is a tagged URL. Its pickle holds no secret."""

    access: Access
    root: str
    _connection: Once[Connection] = field(default_factory=Once)
    _identity: Once[str] = field(default_factory=Once)

    @property
    def connection(self) -> Connection:
        return self._connection.get(self._connect)

    @property
    def identity(self) -> str:
        """A hash of all but the key that may decide which object is meant, for cache keys."""
        return self._identity.get(self._identify)

    def _connect(self) -> Connection:
        _, mark, root = urls.untagged(self.root)
        options, grant = grants.choose(self.access.grant, self.access.inherited, root)
        secret_part = self.access.secret_part(mark, root)
        return Connection(root, options, grant.environment(root), secret_part)

    def _identify(self) -> str:
        root, options, environment, (user, query) = self.connection
        given = options | options.get("client_kwargs", {}) | options.get("config", {})
        # Two servers may have buckets of one name, and one server may answer each user differently.
        marks = r"(?i)endpoint|account|url|host|port|user|headers|connection|profile|config_file"
        given |= environment | options.get("client_options", {})
        found = [(n, v) for n, v in sorted(given.items()) if re.search(marks, n)]
        stamp = root, found, user.partition(":")[0], urls.unsigned(query)
        return hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest()

    def ask(self, queries: Sequence[Query]) -> list[Reply]:
        root = self.root
        is_ours = urls.is_web(root) or urls.service_of(self.connection.root) in urls.ENVIRONMENT
        submit = pipe.submit if is_ours else fsspec_client.submit
        try:
            pending = submit(self.connection, queries) if queries else []
        except StoreFailure as failure:
            raise error_for(failure, root) from None
        return [Reply(urls.join(root, q.key), f) for q, f in zip(queries, pending, strict=True)]
