"""Answers queries for the schemes that obstore lacks, such as `hf://`, on threads."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from typing import Any

from stoker.importing import import_extra
from stoker.storage.remote import pages, urls
from stoker.storage.remote.messages import (
    Connection,
    GetRange,
    ListFolder,
    ObjectInfo,
    Query,
    Stat,
    StoreFailure,
)

_THREADS = 32
# Each file system has its own name for what changes with the contents.
_TAGS = ("ETag", "etag", "blob_id", "sha", "generation")
_TIMES = ("mtime", "modified", "modify", "created")


def submit(connection: Connection, queries: Sequence[Query]) -> list[Future[Any]]:
    fsspec = import_extra("fsspec", "remote", f"Reading {connection.root}")
    executor = ThreadPoolExecutor(_THREADS, "object-store")
    futures = [executor.submit(_answer, fsspec, connection, query) for query in queries]
    executor.shutdown(wait=False)
    return futures


def _answer(fsspec: Any, connection: Connection, query: Query) -> Any:
    user, after = connection.secret_part
    url = urls.join(connection.root, query.key).replace("://", f"://{user}", 1) + after
    try:
        system, path = fsspec.core.url_to_fs(url, **connection.options)
    except Exception as error:
        raise StoreFailure("options", urls.scrubbed(str(error), connection)) from None
    try:
        if isinstance(query, Stat):
            return _stat(system, path)
        if isinstance(query, ListFolder):
            return _list(system, path, query.recursive)
        return _get(system, path, query)
    except StoreFailure:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise StoreFailure("missing") from None
    except Exception as error:
        detail = urls.scrubbed(f"{type(error).__name__}: {error}", connection)
        raise StoreFailure(
            "refused" if isinstance(error, PermissionError) else "other", detail
        ) from None


def _stat(system: Any, path: str) -> ObjectInfo:
    system.invalidate_cache(path)
    if (info := _info(system.info(path))) is None:
        raise StoreFailure("missing")
    return info


def _list(system: Any, path: str, recursive: bool) -> dict[str, ObjectInfo | None]:
    system.invalidate_cache(path)
    entries = system.find(path, detail=True).values() if recursive else system.ls(path, detail=True)
    start = len(path.rstrip("/"))
    return {entry["name"][start:].strip("/"): _info(entry) for entry in entries}


def _get(system: Any, path: str, query: GetRange) -> bytes | str | None:
    data: bytes = system.cat_file(path, query.start, query.stop)
    # fsspec has no conditional read, so the version is checked afterwards.
    if not query.info.agrees_with(_stat(system, path)):
        raise StoreFailure("changed")
    if len(data) != query.stop - query.start:
        raise StoreFailure("ranges")
    return data if query.target is None else pages.write(query.target, data)


def _info(entry: dict[str, Any]) -> ObjectInfo | None:
    if entry["type"] == "directory":
        return None
    found = [entry[key] for key in _TAGS if entry.get(key)][:1]
    found = found or [entry[key] for key in _TIMES if entry.get(key)]
    version = " ".join(
        str(each.timestamp() if isinstance(each, datetime) else each) for each in found
    )
    return ObjectInfo(entry["size"], version) if found else ObjectInfo.unversioned(entry["size"])
