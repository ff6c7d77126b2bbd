"""Puts one query to S3, Google Cloud Storage or Azure, through obstore."""

import os
import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from stoker.storage.remote import urls
from stoker.storage.remote.messages import (
    Cause,
    Connection,
    GetRange,
    ListFolder,
    ObjectInfo,
    Query,
    Stat,
    StoreFailure,
)

# The spellings of pandas, s3fs and boto3, with obstore's.
_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
    "profile_name": "profile",
}
_RENEWAL_PAUSE = 1.0  # seconds, so that many refused objects do not each ask for new keys
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "20s", "timeout": "10min"}
# obstore has one type for most failures, so they are told apart by their text.
_CAUSES: dict[Cause, str] = {
    "region": r"redirect without LOCATION|\b301\b|AuthorizationHeaderMalformed|IllegalLocation",
    "expired": r"ExpiredToken|TokenRefreshRequired",
    "ranges": r"(?i)non-partial response|Content-Range header|range request not supported",
    "changed": r"\b416 |Requested .*, got |Wanted range starting at",
    "missing": r"\b404 Not Found|^NotFoundError|^FileNotFoundError",
    "refused": r"\b40[13] [UF]|^PermissionDenied|^Unauthenticated",
    "name": r"^InvalidPath|empty path segment|illegal character sequence",
    "other": r"status code: (?!408|429|5)\d{3}|^ValueError|builder error",
}


class ObstoreClient:
    """Tries each query once. A failure that is final raises `StoreFailure`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._renewed = -_RENEWAL_PAUSE
        self._store = self._connect()

    def _connect(self) -> Any:
        try:
            return _make_store(self._connection)
        except StoreFailure:
            raise
        except Exception as error:
            raise StoreFailure("options", urls.scrubbed(str(error), self._connection)) from None

    async def answer(self, query: Query) -> Any:
        store = self._store
        try:
            return await self._answer(query)
        except StoreFailure as failure:
            # The answer to a HEAD has no body, so any refusal may mean that the keys have expired.
            is_expired = failure.cause == "expired"
            is_refusal = failure.cause == "refused" or "400 Bad Request" in failure.detail
            if not (is_expired or is_refusal) or store.credential_provider is None:
                raise
            is_due = is_expired or time.monotonic() - self._renewed > _RENEWAL_PAUSE
            if store is self._store and is_due:
                self._store = self._connect()
                self._renewed = time.monotonic()
            if store is self._store:
                raise
        return await self._answer(query)

    async def _answer(self, query: Query) -> Any:
        if query.key.startswith("/"):  # obstore would read the key without it
            raise StoreFailure("name")
        try:
            if isinstance(query, Stat):
                return _info(await self._store.head_async(query.key))
            if isinstance(query, ListFolder):
                return await self._list(query.key, query.recursive)
            return await self._get(query.key, query)
        except StoreFailure:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            for cause, pattern in _CAUSES.items():
                if re.search(pattern, text):
                    raise StoreFailure(cause, urls.scrubbed(text, self._connection)) from None
            raise

    async def _list(self, key: str, recursive: bool) -> dict[str, ObjectInfo | None]:
        start = len(key) + bool(key)
        if recursive:
            objects, folders = await self._store.list(key or None).collect_async(), []
        else:
            found = await self._store.list_with_delimiter_async(key or None)
            objects, folders = found["objects"], found["common_prefixes"]
        infos = {meta["path"][start:]: _info(meta) for meta in objects}
        return infos | dict.fromkeys(folder[start:] for folder in folders)

    async def _get(self, key: str, query: GetRange) -> Any:
        is_whole = query.stop - query.start == query.info.size
        options = {} if is_whole else {"range": (query.start, query.stop)}
        # `get_range` would give the bytes of a newer object without a word. A response says which
        # version it is of, which also holds where If-Match is ignored or the ETag is weak.
        response = await self._store.get_async(key, options=options)
        if not query.info.agrees_with(_info(response.meta)):
            raise StoreFailure("changed")
        data = await response.bytes_async()
        if len(data) != query.stop - query.start:
            raise OSError("the body ended early")
        return data


def _info(meta: dict[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    if version := tag or round(meta["last_modified"].timestamp()):  # which is 0 if none was sent
        return ObjectInfo(meta["size"], str(version))
    return ObjectInfo.unversioned(meta["size"])


def _make_store(connection: Connection) -> Any:
    from obstore import store

    # This process outlives changes to its parent's environment, where obstore and boto3 look.
    prefixes = tuple(urls.ENVIRONMENT.values())
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]
    os.environ.update(connection.environment)
    options = dict(connection.options)
    options |= {**options.pop("client_kwargs", {}), **options.pop("config", {})}
    options = {name.lower(): value for name, value in options.items() if value is not None}
    client = _TIMEOUTS | {"allow_http": True} | options.pop("client_options", {})
    if "allow_http" in options:
        client["allow_http"] = options.pop("allow_http")
    options["retry_config"] = {"max_retries": 0}  # the caller retries, and so knows the limit
    if options.pop("anon", False):
        options["skip_signature"] = True
    service, host = urls.service_of(connection.root), connection.root.partition("://")[2]
    if service == "s3":
        return store.S3Store(host, client_options=client, **_for_s3(options))
    if service == "gs":
        return store.GCSStore(host, client_options=client, **_for_google(options))
    return store.AzureStore.from_url(connection.root, client_options=client, **options)


def _for_s3(given: dict[str, Any]) -> dict[str, Any]:
    """Translate the options, and find credentials as boto3 does if they hold none."""
    names = (name.removeprefix("aws_") for name in given)
    options = {_S3_NAMES.get(n, n): value for n, value in zip(names, given.values(), strict=True)}
    profile = options.pop("profile", None)
    unsigned = options.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    if unsigned or options.keys() & {"access_key_id", "credential_provider"}:
        for name in ("AWS_SESSION_TOKEN", "AWS_TOKEN"):  # obstore would send it with these keys
            os.environ.pop(name, None)
        return options
    if "AWS_ACCESS_KEY_ID" in os.environ and not profile:
        return options
    # obstore reads no profiles, and without keys it would wait for the metadata service.
    import boto3

    session = boto3.Session(profile_name=profile)
    if (credentials := session.get_credentials()) is None:
        raise StoreFailure("no credentials")
    with suppress(KeyError):
        if not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
            options.setdefault("endpoint", session._session.get_scoped_config()["endpoint_url"])
    if session.region_name:
        options.setdefault("region", session.region_name)
    return options | {"credential_provider": _Boto3Keys(credentials)}


class _Boto3Keys:
    """Gives obstore boto3's keys. Its own provider keeps them 30 minutes, whenever they expire."""

    refresh_threshold = timedelta(0)

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials

    def __call__(self) -> dict[str, Any]:
        keys, now = self._credentials.get_frozen_credentials(), datetime.now(UTC)
        expiry = getattr(self._credentials, "_expiry_time", None) or now + timedelta(hours=1)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": now + (expiry - now) / 2,  # boto3 renews them in their last 15 minutes
        }


def _for_google(options: dict[str, Any]) -> dict[str, Any]:
    """Translate the spellings of gcsfs, whose `token` is "anon" or the path of a key file."""
    token = options.pop("token", "google_default")
    options.pop("project", None)  # which reading does not need
    if "endpoint_url" in options:
        options["base_url"] = options.pop("endpoint_url")
    if token == "anon":
        return options | {"skip_signature": True}
    return options if token == "google_default" else options | {"application_credentials": token}
