"""Puts one query to S3, Google Cloud Storage or Azure, through obstore."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from stoker.storage.remote import s3_options, urls
from stoker.storage.remote.messages import (
    Cause,
    Connection,
    GetRange,
    ListFolder,
    ObjectInfo,
    Query,
    Stat,
    StoreFailure,
    TryAgain,
)

_RENEWAL_PAUSE = 1.0  # seconds, so that many refused objects do not each ask for new keys
_HEADERS_LIFETIME = 5.0  # seconds for which one look at the headers serves all failures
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
        self._region: str | None = None  # once the bucket has named it
        self._store = self._connect()
        self._headers: tuple[float, asyncio.Task[Mapping[str, str]]] | None = None
        self.server = f"{connection.root} {self._store.config.get('endpoint')}"

    def _connect(self) -> Any:
        try:
            return _make_store(self._connection, self._region)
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

    async def _answer(self, query: Query, follows_region: bool = True) -> Any:
        if query.key.startswith("/"):  # obstore would read the key without it
            raise StoreFailure("name")
        store = self._store
        try:
            if isinstance(query, Stat):
                return _info(await store.head_async(query.key))
            if isinstance(query, ListFolder):
                return await self._list(query.key, query.recursive)
            return await self._get(query.key, query)
        except StoreFailure:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
        if follows_region and (region := await self._named_region(text)):
            if region != self._store.config.get("region"):
                self._region = region
                self._store = self._connect()
            if store is not self._store:
                return await self._answer(query, follows_region=False)
        for cause, pattern in _CAUSES.items():
            if re.search(pattern, text):
                raise StoreFailure(cause, urls.scrubbed(text, self._connection))
        if re.search(r"status code: (429|503)", text):
            raise TryAgain(text, _web().seconds_to_wait(await self._headers_of_failure(text)))
        raise TryAgain(text) if "status code: " in text else OSError(text)

    async def _named_region(self, text: str) -> str | None:
        """Return the region that S3 names, if a request may have failed for being in another."""
        is_s3 = urls.service_of(self._connection.root) == "s3"
        if not is_s3 or not re.search(_CAUSES["region"] + r"|(?m:400 Bad Request: $)", text):
            return None
        if in_body := re.search(r"<Region>([\w-]+)</Region>", text):
            return in_body[1]
        named = (await self._headers_of_failure(text)).get("x-amz-bucket-region", "")
        return named if re.fullmatch(r"[\w-]+", named) else None  # it becomes part of a host's name

    async def _headers_of_failure(self, text: str) -> Mapping[str, str]:
        """obstore does not show a failure's headers, so the same address is asked without keys."""
        if not (url := re.search(r"performing [A-Z]+ (http[^\s?]+)", text)):
            return {}
        if self._headers is None or time.monotonic() > self._headers[0]:
            asked = _web().headers_of(url[1], self._store.client_options or {})
            self._headers = time.monotonic() + _HEADERS_LIFETIME, asyncio.create_task(asked)
        with suppress(Exception):
            return await asyncio.shield(self._headers[1])
        return {}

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


def _web() -> Any:
    """Importing aiohttp takes a while, and is needed only after a failure."""
    return import_module("stoker.storage.remote.web_client")


def _info(meta: dict[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    if version := tag or round(meta["last_modified"].timestamp()):  # which is 0 if none was sent
        return ObjectInfo(meta["size"], str(version))
    return ObjectInfo.unversioned(meta["size"])


def _make_store(connection: Connection, region: str | None) -> Any:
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
        return store.S3Store(host, **s3_options.store_arguments(options, client, host, region))
    if service == "gs":
        return store.GCSStore(host, client_options=client, **_for_google(options))
    return store.AzureStore.from_url(connection.root, client_options=client, **options)


def _for_google(options: dict[str, Any]) -> dict[str, Any]:
    """Translate the spellings of gcsfs, whose `token` is "anon" or the path of a key file."""
    token = options.pop("token", "google_default")
    options.pop("project", None)  # which reading does not need
    if "endpoint_url" in options:
        options["base_url"] = options.pop("endpoint_url")
    if token == "anon":
        return options | {"skip_signature": True}
    return options if token == "google_default" else options | {"application_credentials": token}
