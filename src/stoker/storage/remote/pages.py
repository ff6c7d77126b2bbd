"""The two files of a mirror: a sparse copy of the data, and a table with a word for each page.

A word is 0 until its page has been written, and then a checksum. So a page that a crash has lost,
or that something has damaged, is fetched again and never read as zeros.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from stoker.storage.remote.messages import PagesTarget

PAGE = 1 << 14  # bytes. Each object starts a page, at a multiple of `ALIGNMENT` in the copy.
ALIGNMENT = 64
WORD = 8


def write(target: PagesTarget, data: Any) -> str | None:
    """Write whole pages, of which an object's last may be short, and then mark them as there.

    Returns the reason if that fails, as it does when the disk is full.
    """
    raw = np.frombuffer(data, np.uint8)
    padded = np.pad(raw, (0, -len(raw) % WORD)) if len(raw) % WORD else raw
    sums = np.add.reduceat(padded.view(np.uint64), np.arange(0, len(raw), PAGE) // WORD)
    try:
        with open(target.data_path, "r+b") as file:
            file.seek(target.offset)
            file.write(raw.data)
        with open(target.table_path, "r+b") as file:
            file.seek(target.first_page * WORD)
            file.write(np.maximum(sums, np.uint64(1)).data)
    except OSError as error:
        return error.strerror or type(error).__name__
    return None


def are_written(target: PagesTarget, size: int) -> bool:
    with suppress(OSError), open(target.table_path, "rb") as file:
        file.seek(target.first_page * WORD)
        return bool(np.frombuffer(file.read(-(-size // PAGE) * WORD), np.uint64).all())
    return False


def forget(table_path: str, pages: list[int]) -> None:
    with open(table_path, "r+b") as file:
        for page in pages:
            file.seek(page * WORD)
            file.write(bytes(WORD))
