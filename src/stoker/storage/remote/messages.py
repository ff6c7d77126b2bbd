"""What is asked of a store, and what it answers. These pass between processes."""

import uuid
from typing import Any, Literal, NamedTuple

EXTENT = 1 << 22  # bytes of an aligned range of an object, the most that one request gets
MOST_WHOLE = 1 << 26  # except for an object that comes only whole
LARGE = 1 << 20  # bytes from which a request takes its time by its size
_NO_VERSION = "unknown:"


class SecretPart(NamedTuple):
    """What is taken out of a URL."""

    user: str = ""  # "user:password@"
    query: str = ""  # with its "?"


class Connection(NamedTuple):
    """What a client is made from. It holds secrets, so it shows only its `root`."""

    root: str  # the scheme, and the bucket or host
    options: dict[str, Any]
    environment: dict[str, str]
    secret_part: SecretPart

    def __repr__(self) -> str:
        return f"Connection({self.root!r})"


class ObjectInfo(NamedTuple):
    size: int
    version: str  # the ETag, or else the time of the last change, or a hash of the contents
    comes_whole: bool = False  # as its server ignores Range, or only all of it can be checked

    @staticmethod
    def unversioned(size: int) -> "ObjectInfo":
        """Describe an object whose changes cannot be seen, so that no mirror or cache is reused."""
        return ObjectInfo(size, _NO_VERSION + uuid.uuid4().hex)

    @property
    def has_version(self) -> bool:
        return not self.version.startswith(_NO_VERSION)

    def agrees_with(self, now: "ObjectInfo") -> bool:
        """Whether a later look at the object shows no change."""
        return now == self if self.has_version else now.size == self.size


class PagesTarget(NamedTuple):
    """Where in a mirror some bytes belong."""

    data_path: str
    offset: int
    table_path: str
    first_page: int


class Stat(NamedTuple):
    """Answered with an `ObjectInfo`."""

    key: str


class ListFolder(NamedTuple):
    """Answered with an `ObjectInfo` by relative path, and None for a folder not entered."""

    key: str
    recursive: bool


class GetRange(NamedTuple):
    """Answered with the bytes. With a `target`: with None once they are there, or else why not."""

    key: str
    info: ObjectInfo
    start: int
    stop: int
    target: PagesTarget | None = None


class Replies(NamedTuple):
    """One message of the downloader."""

    answers: dict[int, Any]  # by the number of the query
    notices: list[str]


Query = Stat | ListFolder | GetRange
Cause = Literal[
    "missing",
    "refused",
    "expired",
    "no credentials",
    "region",
    "ranges",
    "changed",
    "options",
    "name",
    "away",
    "other",
]


class TryAgain(Exception):
    """A store has asked to be tried again, after so many `seconds` if it has said when."""

    def __init__(self, text: str, seconds: float = 0) -> None:
        super().__init__(text)
        self.seconds = seconds


class BrokenPage(Exception):
    """A web server is up, but has failed over one address, as some do for good."""


class StoreFailure(Exception):
    """A query has failed for good. The `detail` holds no secret."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail
