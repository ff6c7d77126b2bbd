"""Answers queries for the schemes that obstore lacks, such as `hf://`, on threads."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
_VERSION_KEYS = ("ETag", "etag", "blob_id", "sha", "generation", "mtime", "modified", "created")


def submit(connection: Connection, queries: Sequence[Query]) -> list[Future[Any]]:
    fsspec = import_extra("fsspec", "remote", f"Reading {connection.root}")
    executor = ThreadPoolExecutor(_THREADS, "object-store")
    futures = [executor.submit(_answer, fsspec, connection, query) for query in queries]
    executor.shutdown(wait=False)
    return futures


def _answer(fsspec: Any, connection: Connection, query: Query) -> Any:
    url = urls.join(connection.root, query.key)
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


def _get(system: Any, path: str, query: GetRange) -> bytes | None:
    data: bytes = system.cat_file(path, query.start, query.stop)
    # fsspec has no conditional read, so the version is checked afterwards.
    if _stat(system, path) != query.info:
        raise StoreFailure("changed")
    if len(data) != query.stop - query.start:
        raise StoreFailure("ranges")
    if query.target is None:
        return data
    try:
        pages.write(query.target, data)
    except OSError as error:
        raise StoreFailure("disk", error.strerror or "") from None
    return None


def _info(entry: dict[str, Any]) -> ObjectInfo | None:
    if entry["type"] == "directory":
        return None
    version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
    return ObjectInfo(entry["size"], str(getattr(version, "timestamp", lambda: version)()))
