"""What is asked of a store, and what it answers. These pass between processes."""

from typing import Any, Literal, NamedTuple


class Connection(NamedTuple):
    """What a client is made from. It holds secrets, so it shows only its `root`."""

    root: str  # the scheme, and the bucket or host
    options: dict[str, Any]
    environment: dict[str, str]
    secret_part: tuple[str, str] = ("", "")  # a web address's "user:password@" and "?query"

    def __repr__(self) -> str:
        return f"Connection({self.root!r})"


class ObjectInfo(NamedTuple):
    size: int
    version: str  # the ETag, or else the time of the last change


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
    """Answered with the bytes, or with None once they are in the `target`."""

    key: str
    info: ObjectInfo
    start: int
    stop: int
    target: PagesTarget | None = None


Query = Stat | ListFolder | GetRange
Cause = Literal[
    "missing",
    "refused",
    "no credentials",
    "region",
    "ranges",
    "changed",
    "options",
    "name",
    "disk",
    "other",
]


class StoreFailure(Exception):
    """A query has failed for good. The `detail` holds no secret."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail
