"""Says by line what became of a Dataset's calls, and where the time of its rows is left."""

from collections import defaultdict
from dataclasses import dataclass

from stoker.datasets.keeping.copies import Copies
from stoker.usercode.libraries import is_library_file

_LEAST_SHARE = 0.05  # of the time, for a line with no known call to be named


@dataclass(frozen=True)
class Line:
    """`where` is a file and line, or a library's class. The shares are of the rows' time."""

    where: str
    calls: dict[str, str]  # what became of each known call
    share: float
    share_left: float  # in code that runs as it is written


def lines_of(copies: Copies) -> list[Line]:
    """Return the lines in the order of the functions' first calls. None are, before a timed row."""
    calls: dict[str, dict[str, str]] = defaultdict(dict)
    seconds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for copy in copies.all():
        code = copy.source.code
        is_librarys = is_library_file(code.co_filename)
        for site in sorted(copy.sites.values(), key=lambda site: site.line):
            name = code.co_qualname.partition(".")[0]
            where = name if is_librarys else f"{code.co_filename}:{site.line}"
            calls[where].update(site.names)
            seconds[where] = [a + b for a, b in zip(seconds[where], site.seconds, strict=True)]
    if not (total := sum(map(sum, seconds.values()))):
        return []
    return [Line(x, calls[x], sum(both) / total, both[1] / total) for x, both in seconds.items()]


def describe(lines: list[Line]) -> str:
    text = ["By line, with the share of a row's time in the last epoch:"]
    for line in lines:
        names = defaultdict(list)
        for name, outcome in line.calls.items():
            names[outcome].append(name)
        parts = [f"{', '.join(each)}: {outcome}" for outcome, each in names.items()]
        parts += ["left as written"] * (line.share_left >= _LEAST_SHARE)
        text += [f"  {line.share:4.0%} {line.where}: {'; '.join(parts)}"] * bool(parts)
    left = sum(line.share_left for line in lines)
    return "\n".join([*text, f"{left:.0%} of the time is left in code that runs as it is written."])
