"""Decides which store a call's `storage_options` are for, so that no other gets their secrets."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stoker.errors import DataError, listing
from stoker.storage.remote import urls
from stoker.storage.remote.private import Private

_FOR_ANY_STORE = {"retry_config", "client_options", "allow_http", "anon", "skip_signature"}


def _is_service(audience: str) -> bool:
    """Whether the options say where a request goes, so that a URL cannot lead it elsewhere."""
    return audience in ("s3://", "gs://", "az://")


class Grant:
    """The `storage_options` of one call, and the stores that they are for.

    Those are the stores that the call names. If it names none, they are for the one store that
    the table's rows name.
    """

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
        given = {n: dict(v) if isinstance(v, Mapping) else v for n, v in (options or {}).items()}
        given = {n: v for n, v in given.items() if v is not None or not n.endswith("_kwargs")}
        config = given.get("config_kwargs", {})
        if not isinstance(config.get("signature_version") or "", str):
            config["signature_version"] = "unsigned"  # botocore's UNSIGNED cannot be pickled
        self.is_given = options is not None
        self._options = Private(given, urls.public_options(given))
        self._environments = Private({})
        self._is_for_buckets = bool(given.keys() - _FOR_ANY_STORE - {"headers"})
        self._is_for_web = "headers" in given or not self._is_for_buckets
        self._has_secrets = self._is_for_buckets or urls.has_secret_headers(given)
        self.named: frozenset[str] = frozenset()  # audiences, by the call
        self.in_rows: frozenset[str] = frozenset()  # and by the rows that have been sampled

    @property
    def lacks_a_store(self) -> bool:
        """Whether it holds what is for one store only, and its call has not named that."""
        return self._has_secrets and not self.named

    def note_rows(self, audiences: Iterable[str]) -> None:
        """Note the stores that some rows name. Nothing has been sent yet, so a doubt can raise."""
        found = self.in_rows.union(audiences)
        if self.lacks_a_store and len(rivals := sorted(filter(self._suits, found))) > 1:
            raise ValueError(
                f"storage_options came with local data whose rows name several stores "
                f"({listing(rivals, 4)}), and may be secret. Give them to .decode with root= "
                "naming the store that they are for."
            )
        self.in_rows = found

    def options_for(self, audience: str) -> dict[str, Any] | None:
        """Return the options, or None if they are not for this store."""
        candidates = self.named or self.in_rows
        suited = set(filter(self._suits, candidates))
        if self.named:
            is_meant = audience in (suited or self.named)
        elif self._has_secrets and (suited or not _is_service(audience)):
            is_meant = audience in suited
        else:
            is_meant = self.is_given and self._suits(audience)
        return self._options.values if is_meant else None

    def harmless_options(self) -> dict[str, Any]:
        """Return the timeouts, retries and plain headers, which any web server may get."""
        public = urls.public_options(self._options.values)
        return {n: public[n] for n in ("retry_config", "client_options", "headers") if n in public}

    def environment(self, root: str) -> dict[str, str]:
        """Return the variables of a store's own service, as they were when it was first used."""
        if (prefix := urls.ENVIRONMENT.get(urls.service_of(root))) is None:
            return {}
        if prefix not in (known := self._environments.values):
            known[prefix] = {n: v for n, v in os.environ.items() if n.startswith(prefix)}
        return dict(known[prefix])

    def _suits(self, audience: str) -> bool:
        """Headers are for web servers, and keys and endpoints for other stores."""
        if urls.is_web(audience):
            return self._is_for_web
        return self._is_for_buckets or not urls.headers_of(self._options.values)


def choose(given: Grant, inherited: Sequence[Grant], root: str) -> tuple[dict[str, Any], Grant]:
    """Return the options for a store, and whose they are: a call's own, or else its tables'."""
    audience = urls.audience_of(root)
    grants = [given] if given.is_given or not inherited else inherited
    # A host is the same for all tables, whereas a bucket's name depends on the endpoint.
    claims = [
        (options or {}, grant)
        for grant in grants
        if (options := grant.options_for(audience)) is not None
        or (_is_service(audience) and audience in grant.in_rows)
    ]
    if not claims:
        return grants[0].harmless_options() if urls.is_web(root) else {}, given
    if urls.is_web(root):
        claims = [claim for claim in claims if claim[0]] or claims
    meanings = [(options, grant.environment(root)) for options, grant in claims]
    if any(meaning != meanings[0] for meaning in meanings):
        raise DataError(
            "the tables that were combined have different storage_options for this store. Call "
            ".decode on each before combining them, or pass it storage_options.",
            root,
        )
    return claims[0]
