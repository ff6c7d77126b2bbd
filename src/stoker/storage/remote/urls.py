"""Tells URLs from paths, and keeps their secrets out of sight."""

import os
import re
from collections.abc import Iterator
from typing import Any

from stoker.storage.remote.messages import Connection

_SCHEME = r"[a-z][a-z0-9+.-]+"  # of two letters or more, unlike a drive on Windows
_URL = re.compile(rf"((?:{_SCHEME}::)*{_SCHEME}://[^/]*)/?(.*)", re.DOTALL)
_WEB_URL = re.compile(r"(https?://)([^/?]*@)?([^?#]*)(\?[^#]*)?")
_PUBLIC_OPTIONS = re.compile(
    r"(?i).*(endpoint|region|profile|bucket|container|account_name|timeout)"
)


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def split(url: str) -> tuple[str, str]:
    """Return the root, such as "s3://bucket", and the key."""
    match = _URL.match(url.replace(os.sep, "/"))
    assert match is not None
    return match[1], match[2].rstrip("/")


def join(root: str, key: str) -> str:
    return f"{root}/{key}" if key else root


def without_secrets(url: str) -> tuple[str, tuple[str, str]]:
    """Return a web address without its user and its query, which may sign it, and those two."""
    if match := _WEB_URL.match(url):
        return match[1] + match[3], (match[2] or "", match[4] or "")
    return url, ("", "")


def scrubbed(text: str, connection: Connection) -> str:
    """Return the first line of a library's message, without queries, passwords and keys."""
    # A server's XML may repeat the request's signature and token, so only its code is kept.
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"(<\?xml|<Error>).*", "", text.partition("\n")[0]) + (code[1] if code else "")
    text = re.sub(r"\?[^\s?]+|(?<=://)[^/\s]*@", "", text)
    for secret in _secrets(connection.options | connection.environment):
        text = text.replace(secret, "***")
    return text[:400].strip()


def _secrets(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not _PUBLIC_OPTIONS.match(name):
            yield value
