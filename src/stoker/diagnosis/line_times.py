"""Times the user's lines one by one.

The profiler samples only at calls, so it charges `video /= 58` to the next line that makes one.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

from stoker.diagnosis import user_lines
from stoker.diagnosis.user_lines import Line


@contextmanager
def timing_lines() -> Iterator[dict[Line | None, float]]:
    """Yields the seconds of each line, with the libraries that it calls. The rest is under None."""
    seconds: dict[Line | None, float] = defaultdict(float)
    is_users = cache(user_lines.is_users)
    line: Line | None = None
    since = time.perf_counter()

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if is_users(frame.f_code.co_filename) else None

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal line, since
        seconds[line] += time.perf_counter() - since
        line = user_lines.leading_to(frame.f_back if event == "return" else frame)
        since = time.perf_counter()
        return on_line

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield seconds
    finally:
        sys.settrace(previous)
        seconds[line] += time.perf_counter() - since
