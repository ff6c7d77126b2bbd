"""Makes the source for a format of arrays from the function that parses one of its files."""

from collections.abc import Callable
from functools import partial

from stoker.codecs.foreign import naming_foreign_files
from stoker.errors import DataError
from stoker.formats.options import Options, for_each_file
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.per_file import PerFile
from stoker.sources.source import Source
from stoker.storage.paths import Paths

Parse = Callable[[str, Options], list[SegmentArrays]]


def open_arrays(parse: Parse, paths: Paths, options: Options) -> Source:
    if options.rows == "file":
        parse_row = partial(_only_segment, parse, options)
        return PerFile(paths, parse_row, options.ragged, bool(options.fields))
    found = for_each_file(lambda path: parse(path, options), paths)
    return Arrays(
        [segment for segments in found for segment in segments], options.axis, options.ragged
    )


def _only_segment(parse: Parse, options: Options, path: str) -> SegmentArrays:
    with naming_foreign_files():
        segments = parse(path, options)
    if len(segments) > 1:
        message = f"{len(segments)} groups match {options.group!r}, but a file is to be one row."
        raise DataError(f"{message} Pass rows='group'.", path)
    return segments[0]
