"""A progress bar for long first steps: on a terminal, after a second, and otherwise never."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from stoker.errors import printable

DELAY = 1.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that never ends


@contextmanager
def progress(title: str | None, total: int | None) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. Without a title, no bar is shown."""
    if title is None or not getattr(sys.stderr, "isatty", bool)():
        yield lambda count: None
        return
    form = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if total else "{desc} {elapsed}"
    bar = _Bar(
        desc=printable(title), total=total, delay=DELAY, leave=False, bar_format=form, miniters=1
    )
    with bar:
        yield bar.update
