"""What one `open`, `stream` or `decode` knows of stores: their options, and what they hold.

Its table holds it. A URL's tag leads to it, and it keeps each object at the version first seen.
"""

import hashlib
import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.errors import DataError
from stoker.storage.remote import urls
from stoker.storage.remote.bucket import Bucket
from stoker.storage.remote.grants import Grant
from stoker.storage.remote.messages import SecretPart
from stoker.storage.remote.private import Private
from stoker.storage.remote.store import Access, Store

_live: "weakref.WeakValueDictionary[str, Catalog]" = weakref.WeakValueDictionary()
_SALT = secrets.token_bytes(16)  # so that a mark is of no use for guessing a password


class Catalog:
    """The buckets of one call. Where its `options` do not apply, those of `inherited` may."""

    def __init__(
        self, options: Mapping[str, Any] | None = None, inherited: Sequence[Grant] = ()
    ) -> None:
        self._name = secrets.token_hex(8)
        self.access: Access = Access(Grant(options), tuple(inherited), Private({}))
        self._buckets: dict[str, Bucket] = {}  # by root, with its tag
        self._marks: dict[str, dict[str, str]] = {}  # for each named URL, its numbered marks
        _live[self._name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._name, self.access, dict(self._buckets))

    def claim(self, url: str) -> str:
        """Tag a URL that the call names, take its secrets out, and give its store the options."""
        public, secret_part = urls.without_secrets(urls.untagged(url)[2])
        self.access.grant.named |= {urls.audience_of(public)}
        mark = self._keep(secret_part)
        # URLs that differ only in what is taken out are numbered, so that `_file` tells them apart.
        twins = self._marks.setdefault(public, {})
        if twins and mark not in twins:
            twins[mark] = f"{self._keep(secret_part, always=True)}.{len(twins) + 1}"
        return urls.tagged(self._name, twins.setdefault(mark, mark), public)

    def tag(self, url: str) -> str:
        """Tag a URL from a row. It keeps its query, since another process may read it."""
        return urls.tagged(self._name, "", urls.untagged(url)[2])

    def _keep(self, secret_part: SecretPart, always: bool = False) -> str:
        """Return the mark for a password and query, which is "" for none."""
        if not any(secret_part) and not always:
            return ""
        mark = hashlib.blake2b(ascii(secret_part).encode(), digest_size=12, key=_SALT).hexdigest()
        self.access.secret_parts.values[mark] = secret_part
        return mark

    def _locate(self, mark: str, url: str) -> tuple[Bucket, str]:
        public, secret = urls.without_secrets(url)
        if any(secret):  # under a root, it keeps the root's password and signature
            above = self.access.secret_part(mark, public)
            query = "&".join(filter(None, (secret.query[1:], above.query[1:])))
            mark = self._keep(SecretPart(secret.user or above.user, query and f"?{query}"))
        root, key = urls.split(urls.tagged(self._name, mark, public))
        if root not in self._buckets:
            self._buckets.setdefault(root, Bucket(Store(self.access, root)))
        return self._buckets[root], key


def _restore(name: str, access: Access, buckets: dict[str, Bucket]) -> Catalog:
    catalog = object.__new__(Catalog)
    catalog._name, catalog.access, catalog._buckets, catalog._marks = name, access, buckets, {}
    return _live.setdefault(name, catalog)


def locate(url: str) -> tuple[Bucket, str]:
    """Return a URL's bucket and its key there. One without a tag is read with no options."""
    name, mark, rest = urls.untagged(url)
    if (catalog := _live.get(name) if name else Catalog()) is None:
        message = "the table that this URL is from is not in this process. Call stoker.open here."
        raise DataError(message, urls.without_secrets(rest)[0])
    return catalog._locate(mark, rest)
