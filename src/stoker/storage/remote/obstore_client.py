"""Puts one query to S3, Google Cloud Storage, Azure or a web server, through obstore."""

import os
import re
from base64 import b64encode
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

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

SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https")
ENVIRONMENT = ("AWS_", "GOOGLE_", "AZURE_")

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
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "20s", "timeout": "10min"}
# obstore has one type for most failures, so they are told apart by their text.
_CAUSES: dict[Cause, str] = {
    "region": r"redirect without LOCATION|\b301\b|AuthorizationHeaderMalformed|IllegalLocation",
    "ranges": r"non-partial response|Content-Range header",
    "changed": r"\b416 |Requested .*, got |Wanted range starting at",
    "missing": r"\b404 Not Found|^NotFoundError|^FileNotFoundError",
    "refused": r"\b40[13] [UF]|^PermissionDenied|^Unauthenticated",
    "name": r"^InvalidPath|empty path segment|illegal character sequence",
    "other": r"status code: (?!408|429|5)\d{3}|^ValueError|builder error",
}


class ObstoreClient:
    """Tries each query once. A failure that is final raises `StoreFailure`."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._is_web = connection, urls.is_web(connection.root)
        try:
            self._store = _make_store(connection)
        except StoreFailure:
            raise
        except Exception as error:
            raise StoreFailure("options", urls.scrubbed(str(error), connection)) from None

    async def answer(self, query: Query) -> Any:
        key = unquote(query.key) if self._is_web else query.key
        if key.startswith("/") and not self._is_web:  # obstore would read the key without it
            raise StoreFailure("name")
        try:
            if isinstance(query, Stat):
                return await self._stat(key)
            if isinstance(query, ListFolder):
                return await self._list(key, query.recursive)
            return await self._get(key, query)
        except StoreFailure:
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            for cause, pattern in _CAUSES.items():
                if re.search(pattern, text):
                    raise StoreFailure(cause, urls.scrubbed(text, self._connection)) from None
            raise

    async def _stat(self, key: str) -> ObjectInfo:
        if self._is_web:
            try:  # A URL that is signed for GET refuses HEAD.
                return _info((await self._store.get_async(key, options={"range": (0, 1)})).meta)
            except Exception as error:
                if not re.search(f"{_CAUSES['changed']}|{_CAUSES['ranges']}", str(error)):
                    raise  # else the object is empty, or the server gives it only whole
        return _info(await self._store.head_async(key))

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
        if _info(response.meta) != query.info:
            raise StoreFailure("changed")
        data = await response.bytes_async()
        if len(data) != query.stop - query.start:
            raise OSError("the body ended early")
        return data


def _info(meta: dict[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return ObjectInfo(meta["size"], tag or f"{meta['last_modified'].timestamp():.0f}")


def _make_store(connection: Connection) -> Any:
    from obstore import store

    # This process outlives changes to its parent's environment, where obstore and boto3 look.
    for name in [name for name in os.environ if name.startswith(ENVIRONMENT)]:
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
    scheme, _, host = connection.root.partition("://")
    if urls.is_web(connection.root):
        user, query = connection.secret_part
        headers = client.get("default_headers", {}) | options.pop("headers", {})
        if user:
            headers["Authorization"] = f"Basic {b64encode(unquote(user[:-1]).encode()).decode()}"
        client["default_headers"] = headers
        return store.HTTPStore(f"{scheme}://{host}/{query}", client_options=client, **options)
    if scheme in ("s3", "s3a"):
        return store.S3Store(host, client_options=client, **_for_s3(options))
    if scheme in ("gs", "gcs"):
        return store.GCSStore(host, client_options=client, **_for_google(options))
    return store.AzureStore.from_url(connection.root, client_options=client, **options)


def _for_s3(given: dict[str, Any]) -> dict[str, Any]:
    """Translate the options, and find credentials as boto3 does if they hold none."""
    names = (name.removeprefix("aws_") for name in given)
    options = {_S3_NAMES.get(n, n): value for n, value in zip(names, given.values(), strict=True)}
    profile = options.pop("profile", None)
    unsigned = options.get("skip_signature") or os.environ.get("AWS_SKIP_SIGNATURE") == "true"
    if unsigned or options.keys() & {"access_key_id", "credential_provider"}:
        return options
    if "AWS_ACCESS_KEY_ID" in os.environ and not profile:
        return options
    # obstore reads no profiles, and without keys it would wait for the metadata service.
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(profile_name=profile)
    if session.get_credentials() is None:
        raise StoreFailure("no credentials")
    with suppress(KeyError):
        if not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
            options.setdefault("endpoint", session._session.get_scoped_config()["endpoint_url"])
    provider = Boto3CredentialProvider(session)
    options, provider.config = {**provider.config, **options}, {}
    return options | {"credential_provider": provider}


def _for_google(options: dict[str, Any]) -> dict[str, Any]:
    """Translate the spellings of gcsfs, whose `token` is "anon" or the path of a key file."""
    token = options.pop("token", "google_default")
    options.pop("project", None)  # which reading does not need
    if "endpoint_url" in options:
        options["base_url"] = options.pop("endpoint_url")
    if token == "anon":
        return options | {"skip_signature": True}
    return options if token == "google_default" else options | {"application_credentials": token}
