"""Puts one query to a web server, through aiohttp.

obstore is not used here: it sends %2F as a slash, and on a redirect it hands the query and most
headers to the other host.
"""

import functools
import hashlib
import re
import ssl
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from stoker.storage.remote import urls
from stoker.storage.remote.messages import (
    EXTENT,
    MOST_WHOLE,
    BrokenPage,
    Cause,
    Connection,
    GetRange,
    ObjectInfo,
    Query,
    StoreFailure,
    TryAgain,
)

_OPTIONS = {"headers", "client_options", "retry_config", "allow_http", "anon", "skip_signature"}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_CAUSES: dict[int, Cause] = {401: "refused", 403: "refused", 404: "missing", 410: "missing"}
_MOST_REDIRECTS = 10
_HASHED = "sha256:"


class WebClient:
    """Tries each query once. A failure that is final raises `StoreFailure`."""

    def __init__(self, connection: Connection) -> None:
        options, (user, self._query) = connection.options, connection.secret_part
        if unknown := sorted(options.keys() - _OPTIONS):
            raise StoreFailure("options", f"a web server takes headers, and no {unknown[0]!r}")
        self._root = self.server = connection.root
        self._settings = options.get("client_options", {})
        given = urls.headers_of(options)
        self._headers = {n: v.decode() if isinstance(v, bytes) else v for n, v in given.items()}
        if user:
            pair = unquote(user[:-1]) + ":" * (":" not in user)
            self._headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        self._timeout = aiohttp.ClientTimeout(
            total=_seconds(self._settings.get("timeout", 600)),
            sock_connect=_seconds(self._settings.get("connect_timeout", 10)),
            sock_read=_seconds(self._settings.get("read_timeout", 20)),
        )

    async def answer(self, query: Query) -> Any:
        try:
            return await (
                self._get(query) if isinstance(query, GetRange) else self._stat(query.key)
            )
        except ValueError as error:  # a bad address, header or certificate
            raise StoreFailure("other", type(error).__name__) from None

    async def _stat(self, key: str) -> ObjectInfo:
        async with self._request(key, "0-0") as response:  # a URL signed for GET refuses HEAD
            size, version = _size(response), _version(response)
            if response.status == 416 or size == 0:
                return ObjectInfo(0, "")
            has_ranges = response.status == 206
            if size is not None and size > MOST_WHOLE:
                if not has_ranges:
                    raise StoreFailure("ranges")
                return ObjectInfo(size, version) if version else ObjectInfo.unversioned(size)
            if size is not None and version:
                return ObjectInfo(size, version, comes_whole=not has_ranges)
            if not has_ranges:
                return await _by_contents(response)
        async with self._request(key, None) as response:
            return await _by_contents(response)

    async def _get(self, query: GetRange) -> bytes:
        info = query.info
        is_whole = query.stop - query.start == info.size or (
            info.comes_whole and info.size <= EXTENT
        )
        span = None if is_whole else f"{query.start}-{query.stop - 1}"
        async with self._request(query.key, span) as response:
            is_hashed = info.version.startswith(_HASHED)
            is_other = info.has_version and not is_hashed and _version(response) != info.version
            if response.status == 416 or _size(response) not in (None, info.size) or is_other:
                raise StoreFailure("changed")
            if span and not response.headers.get("Content-Range", "").startswith(f"bytes {span}/"):
                raise StoreFailure("ranges")
            data = await response.read()
        if is_whole and is_hashed and _HASHED + hashlib.sha256(data).hexdigest() != info.version:
            raise StoreFailure("changed")
        if len(data) != (info.size if is_whole else query.stop - query.start):
            raise OSError("the body ended early")
        return data[query.start : query.stop] if is_whole else data

    @asynccontextmanager
    async def _request(self, key: str, span: str | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a GET and follow its redirects. Only the first host gets the user's headers."""
        url, plain = f"{self._root}/{key}{self._query}", {"Accept-Encoding": "identity"}
        plain |= {"Range": f"bytes={span}"} if span else {}
        if agent := self._settings.get("user_agent"):
            plain["User-Agent"] = agent
        # The way from http to https leads to the same host, and the way back would be in clear.
        trusted = set(map(urls.audience_of, {self._root, self._root.replace("http:", "https:", 1)}))
        for _ in range(_MOST_REDIRECTS):
            address = urlsplit(url)
            root = f"{address.scheme}://{address.netloc}"
            async with _session().get(
                URL(str(URL(root)) + _escaped(url[len(root) :].partition("#")[0]), encoded=True),
                headers=plain | self._headers if urls.audience_of(root) in trusted else plain,
                allow_redirects=False,
                timeout=self._timeout,
                proxy=self._settings.get("proxy_url") or _proxy(address.scheme, address.netloc),
                ssl=_tls(self._settings),
            ) as response:
                status = f"{response.status} {response.reason}"
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = urljoin(url, response.headers["Location"])
                    continue
                if response.status in (429, 503):
                    raise TryAgain(status, seconds_to_wait(response.headers))
                if response.status == 408 or response.status >= 500:
                    raise BrokenPage(status) if response.status == 500 else OSError(status)
                if response.status not in (200, 206, 416):
                    raise StoreFailure(_CAUSES.get(response.status, "other"), status)
                yield response
                return
        raise StoreFailure("other", "too many redirects")


async def headers_of(url: str, settings: dict[str, Any]) -> Mapping[str, str]:
    """Return what a server answers to a HEAD without any keys, whatever its status."""
    address = urlsplit(url)
    async with _session().head(
        URL(url, encoded=True),
        timeout=aiohttp.ClientTimeout(_seconds(settings.get("connect_timeout", 10))),
        proxy=settings.get("proxy_url") or _proxy(address.scheme, address.netloc),
        ssl=_tls(settings),
    ) as response:
        return response.headers


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Read `Retry-After`, which holds seconds or a date."""
    text = headers.get("Retry-After", "")
    with suppress(ValueError):
        return (
            int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - _now(headers)
        )
    return 0


def _now(headers: Mapping[str, str]) -> float:
    """Return the time by the server's clock, if it tells."""
    return parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()


@functools.cache
def _session() -> aiohttp.ClientSession:
    """All tables share its connections, so it keeps no cookies."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=EXTENT,
    )


@functools.cache
def _proxy(scheme: str, host: str) -> str | None:
    """aiohttp's own `trust_env` would also send the passwords in ~/.netrc."""
    return None if proxy_bypass(host) else getproxies().get(scheme)


def _tls(settings: dict[str, Any]) -> ssl.SSLContext | bool:
    if pem := settings.get("root_certificate"):
        return _trusting(pem.decode() if isinstance(pem, bytes) else pem)
    return str(settings.get("allow_invalid_certificates")).lower() != "true"  # obstore's is text


@functools.cache
def _trusting(pem: str) -> ssl.SSLContext:
    (context := ssl.create_default_context()).load_verify_locations(cadata=pem)
    return context


def _seconds(duration: str | timedelta | float) -> float:
    if isinstance(duration, str):  # as obstore takes them: "150ms", "1min 30s"
        terms = re.findall(r"([\d.]+) *(ms|[smh])", duration)
        return sum(float(number) * _UNITS[unit] for number, unit in terms)
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def _escaped(text: str) -> str:
    """Escape only what cannot be sent, such as a space. Escapes stay as they are."""
    return quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", text), safe="%/?:@!$&'()*+,;=[]|")


def _size(response: aiohttp.ClientResponse) -> int | None:
    if response.status == 200:
        return response.content_length
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


def _version(response: aiohttp.ClientResponse) -> str:
    """Return the ETag, or else the date, or "" if the server tells neither."""
    if tag := response.headers.get("ETag", "").removeprefix("W/").strip('"'):
        return tag
    with suppress(KeyError, ValueError):
        modified = response.headers["Last-Modified"]
        age = _now(response.headers) - parsedate_to_datetime(modified).timestamp()
        # Dates count whole seconds, so a fresh one could also be that of the next version.
        return modified if age >= 2 else ""
    return ""


async def _by_contents(response: aiohttp.ClientResponse) -> ObjectInfo:
    """Describe an object whose server tells no version or no size."""
    digest, size = hashlib.sha256(), 0
    async for data in response.content.iter_any():
        digest.update(data)
        if (size := size + len(data)) > MOST_WHOLE:
            raise StoreFailure("ranges")
    return ObjectInfo(size, _HASHED + digest.hexdigest(), comes_whole=True)
