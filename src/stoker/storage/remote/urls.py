"""Tells URLs from paths, takes them apart, and keeps their secrets out of sight.

Formats pass URLs around as plain strings, and two tables may mean different stores by one URL. So
inside Stoker a URL starts with a tag, as in "stoker-CATALOG-MARK::https://host/a.csv", which names
its table's catalog. The mark stands for a password or query that was taken out. `errors.shown`
gives the URL without the tag, and `errors.printable` removes tags from messages.
"""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from stoker.errors import TAG
from stoker.storage.remote.messages import Connection, SecretPart

_SCHEME = r"[a-z][a-z0-9+.-]+"  # of two letters or more, unlike a drive on Windows
_URL = re.compile(rf"((?:{_SCHEME}::)*{_SCHEME}://[^/]*)/?(.*)", re.DOTALL)
_WEB = re.compile(rf"(?:{TAG.pattern})?https?://")
_WEB_URL = re.compile(rf"((?:{_SCHEME}::)*https?://)([^/?]*@)?([^?#]*)(\?[^#]*)?")
# Without a password the user is part of the name, as in Azure's "container@account".
_WITH_PASSWORD = re.compile(r"(.*?://)([^/:]*:[^/]*@)(.*)()", re.DOTALL)
# The services that obstore speaks, each with the start of the variables that it reads.
ENVIRONMENT = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_OTHER_SPELLINGS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
# The options that may be shown and pickled. Any other may be a secret.
_PUBLIC_OPTION = re.compile(
    r"(?i)(aws_|azure_storage_|azure_|google_)?(endpoint(_url)?|base_url|(default_)?region(_name)?"
    r"|profile(_name)?|bucket|container_name|account_name|host|port|anon|skip_signature"
    r"|request(er)?_pay(s|er)|virtual_hosted_style_request|allow_http|max_retries|user_agent|\w*timeout"
    r"|addressing_style|signature_version|use_ssl|verify)"
)
_OPTION_GROUPS = (
    "client_kwargs",
    "client_options",
    "config",
    "config_kwargs",
    "retry_config",
    "s3",
)
_HEADER_GROUPS = ("headers", "default_headers")
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-language", "referer")
# The parameters of each way to sign a URL, by the one that holds the signature.
_SIGNING = {
    "X-Amz-Signature": "X-Amz-(Algorithm|Credential|Date|Expires|SignedHeaders|Security-Token)",
    "X-Goog-Signature": "X-Goog-(Algorithm|Credential|Date|Expires|SignedHeaders)",
    "Signature": "AWSAccessKeyId|GoogleAccessId|Key-Pair-Id|Policy|Expires|x-amz-security-token",
    "sig": "s[eprtv]|spr|sk(oid|tid|[estv])",
}


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_web(url: str) -> bool:
    return _WEB.match(url) is not None


def split(url: str) -> tuple[str, str]:
    """Return the root, such as "s3://bucket" with its tag, and the key."""
    match = _URL.match(url.replace(os.sep, "/"))
    assert match is not None
    return match[1], match[2] if is_web(url) else match[2].rstrip("/")


def join(root: str, key: str) -> str:
    return f"{root}/{key}" if key else root


def untagged(url: str) -> tuple[str, str, str]:
    """Return the name of a URL's catalog and its mark, which may be "", and the rest."""
    tag = TAG.match(url)
    return (tag[1], tag[2] or "", url[tag.end() :]) if tag else ("", "", url)


def tagged(catalog: str, mark: str, url: str) -> str:
    return f"stoker-{catalog}-{mark}::{url}" if mark else f"stoker-{catalog}::{url}"


def without_secrets(url: str) -> tuple[str, SecretPart]:
    """Return a URL without its password and a web address's query, which may sign it, and those."""
    if match := _WEB_URL.match(url) or _WITH_PASSWORD.match(url):
        return match[1] + match[3], SecretPart(match[2] or "", match[4] or "")
    return url, SecretPart()


def service_of(root: str) -> str:
    """Return the scheme of a URL without a tag, in the one spelling of each service."""
    scheme = root.partition("://")[0]
    return _OTHER_SPELLINGS.get(scheme, scheme)


def audience_of(url: str) -> str:
    """Name whom a request for a URL reaches: a host, or a service such as "s3://"."""
    root = split(without_secrets(untagged(url)[2])[0])[0].lower()
    service, host = service_of(root), root.partition("://")[2]
    if service in ENVIRONMENT:
        return f"{service}://{host.partition('@')[2]}"  # Azure's "container@account" is a host
    default_port = {"http": ":80", "https": ":443"}.get(service, "")
    return f"{service}://{host.removesuffix(default_port)}"


def unsigned(query: str) -> str:
    """Return the parameters that may choose an object: all but those of a known signature."""
    pairs = [(pair.partition("=")[0], pair) for pair in query[1:].split("&")]
    signing = "|".join(f"{name}|{_SIGNING[name]}" for name, _ in pairs if name in _SIGNING)
    return "&".join(pair for name, pair in pairs if not re.fullmatch(signing, name))


def public_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are known to be no secret."""
    found: dict[str, Any] = {}
    for name, value in options.items():
        if name in _OPTION_GROUPS and isinstance(value, dict):
            found[name] = public_options(value)
        elif name in _HEADER_GROUPS and isinstance(value, dict):
            found[name] = {n: text for n, text in value.items() if n.lower() in _PUBLIC_HEADERS}
        elif _PUBLIC_OPTION.fullmatch(name):
            found[name] = without_secrets(value)[0] if isinstance(value, str) else value
    return found


def headers_of(options: dict[str, Any]) -> dict[str, Any]:
    """Return the headers for a web server, which pandas and obstore spell differently."""
    obstores = options.get("client_options", {}).get("default_headers", {})
    return {**obstores, **options.get("headers", {})}


def has_secret_headers(options: dict[str, Any]) -> bool:
    return any(name.lower() not in _PUBLIC_HEADERS for name in headers_of(options))


def scrubbed(text: str, connection: Connection) -> str:
    """Return the first line of a library's message, without queries, passwords and keys."""
    # A server's XML may repeat the request's signature and token, so only its code is kept.
    code = re.search(r"<Code>(\w+)</Code>", text)
    text = re.sub(r"(<\?xml|<Error>).*", "", text.partition("\n")[0]) + (code[1] if code else "")
    text = re.sub(r"\?[^\s?]+|(?<=://)[^/\s]*@", "", text)
    password = {"password": unquote(connection.secret_part.user[:-1].rpartition(":")[2])}
    for secret in _secrets(connection.options | connection.environment | {"url": password}):
        text = text.replace(secret, "***")
    return text[:400].strip()


def _secrets(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not _PUBLIC_OPTION.fullmatch(name):
            yield value
