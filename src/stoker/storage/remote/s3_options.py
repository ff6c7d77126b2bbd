"""Translates the `storage_options` of pandas and s3fs for obstore, and finds keys as boto3 does."""

import os
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from stoker.storage.remote.messages import StoreFailure

_NAMES = {
    "key": "access_key_id",
    "username": "access_key_id",
    "secret": "secret_access_key",
    "password": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
    "profile_name": "profile",
}
# These tune s3fs's caches, writes and retries, and have no bearing on what is read.
_TUNING = {
    *("asynchronous", "cache_regions", "default_block_size", "default_cache_type"),
    *("default_fill_cache", "fixed_upload_size", "listings_expiry_time", "max_concurrency"),
    *("max_paths", "max_pool_connections", "retries", "skip_instance_cache", "tcp_keepalive"),
    *("use_listings_cache", "version_aware", "user_agent_extra", "response_checksum_validation"),
    *("request_checksum_calculation", "parameter_validation"),
}
_FOR_WRITING = {"ACL", "ServerSideEncryption", "SSEKMSKeyId", "StorageClass", "BucketKeyEnabled"}


def store_arguments(
    given: dict[str, Any], client: dict[str, Any], bucket: str, region: str | None
) -> dict[str, Any]:
    """Return the arguments of `S3Store`. It refuses the options that are not known here or there.

    `client` has obstore's `client_options`, and `region` is the one that the bucket has named.
    """
    given = {n.removeprefix("aws_"): x for n, x in (given.pop("config_kwargs", {}) | given).items()}
    options = {_NAMES.get(n, n): x for n, x in given.items() if n not in _TUNING and x is not None}
    client = client | _client_options(options)
    for name, value in options.pop("s3_additional_kwargs", {}).items():
        if name not in _FOR_WRITING:
            options["request_payer" if name == "RequestPayer" else name] = value
    if options.pop("signature_version", None) == "unsigned":
        options["skip_signature"] = True
    is_virtual = options.pop("s3", {}).get("addressing_style") == "virtual"
    scheme = "https" if options.pop("use_ssl", True) else "http"
    options = _with_keys(options) | ({"region": region} if region else {})
    if endpoint := options.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL"):
        scheme, _, host = (endpoint if "://" in endpoint else f"{scheme}://{endpoint}").partition(
            "://"
        )
        if "endpoint" in options or is_virtual:
            # boto3 puts the bucket's name before the host's, which obstore leaves to its caller.
            options["endpoint"] = f"{scheme}://{f'{bucket}.' * is_virtual}{host}"
    if is_virtual:
        options["virtual_hosted_style_request"] = True
    return options | {"client_options": client}


def _client_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take out the options that are about the connection."""
    found = {"user_agent": options.pop("user_agent", None)}
    for name in options.keys() & {"connect_timeout", "read_timeout"}:
        found[name] = timedelta(seconds=float(options.pop(name)))
    proxies = options.pop("proxies", {})
    is_plain = str(options.get("endpoint")).startswith("http:")
    found["proxy_url"] = proxies.get("http" if is_plain else "https")
    if (verify := options.pop("verify", True)) is False:
        found["allow_invalid_certificates"] = True
    elif verify is not True:
        found["root_certificate"] = Path(verify).read_text()
    return {name: value for name, value in found.items() if value is not None}


def _with_keys(options: dict[str, Any]) -> dict[str, Any]:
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
