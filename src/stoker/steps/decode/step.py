"""`decode`: a field of paths or of encoded bytes becomes a field of items, such as images."""

import copy
import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints, slices
from stoker.batch import generators
from stoker.batch.box import LOOSE, WHOLE, Box, Wanted
from stoker.batch.field import Decoding, Field
from stoker.batch.values import Batch, FilePath, FilePaths, Values, as_array, objects
from stoker.errors import BadItem, DataError
from stoker.media.each_item import open_batch
from stoker.media.encoded import EncodedItems, blaming
from stoker.media.item_cache import ItemCache, KeptItems
from stoker.media.medium import Header, ItemBatch, Medium
from stoker.media.registry import medium_for
from stoker.query import plan
from stoker.query.probing import TRIES
from stoker.query.shapes import fit, in_form
from stoker.query.step import Needs, Reading, Request, Step, rewritten
from stoker.sources.segments import HIDDEN
from stoker.steps.decode.clips import Clips
from stoker.steps.decode.encoded_fields import ENCODED, can_hold_items, is_decoded
from stoker.steps.decode.paths import PathFinder, is_path_as_bytes
from stoker.steps.decode.root import Root
from stoker.storage.listing import absolute

_EFFORT = 2  # for each byte. Decoding takes more, but most epochs find their items kept.
_HEADER_OF_NO_ROWS = Header(np.dtype(np.uint8), (3, 1, 1), ragged=(1, 2))


class Decode(Step):
    """Decodes the field `name`, or passes it on encoded to a step that would rather do that itself.

    Text is taken as a path under `root`. Without a `root`, text is an error unless the input gives
    `FilePaths`. With `ragged`, a batch may hold items of several sizes. A field that an earlier
    step decodes is taken from that step still encoded.
    """

    medium: Medium
    _cache: ItemCache | None = None

    def __init__(
        self,
        inner: Step,
        name: str,
        decoding: Decoding,
        root: Root | None = None,
        given: Batch | None = None,
        ragged: bool = False,
    ) -> None:
        self.inputs, self.name, self._is_streamed = (inner,), name, given is not None
        before = inner.schema.field(name)
        if before.kind == "item" and (earlier := decodes_of(inner, name)):
            clip_shape = before.shape[: earlier[0].clip_axes]
            ragged = ragged or not before.stacked
            self._asked = ENCODED
            self._paths = PathFinder(before, None)  # the earlier steps make the paths whole
            if root and root.is_given:
                moved: dict[Step, Step] = {each: each._under(root) for each in earlier}
                self.inputs = (rewritten(inner, lambda step: moved.get(step, step)),)
        elif can_hold_items(before):
            clip_shape = before.shape[:-1] if before.dtype == np.uint8 else before.shape
            self._asked = LOOSE
            self._paths = PathFinder(before, root)
        else:
            message = f"expected paths, bytes or records of them, found {before}."
            raise DataError(f"{message} It needs no .decode.", field=name)
        self.clip_axes: int = len(clip_shape)
        self._frames = math.prod(size or 1 for size in clip_shape)
        with generators.preserve_rng_state():
            self.medium, header = self._read_first_header(decoding, given)
        self._item = header.field
        options = {option: getattr(self.medium, option) for option in self.medium.options}
        field = Field(
            header.dtype,
            (*clip_shape, *self._item.shape),
            "item",
            guessed=before.guessed and bool(clip_shape),
            stacked=not (ragged or self.medium.is_ragged),
            measured=header.nbytes * self._frames,
            decoding=Decoding(
                self.medium.name, options, (self._frames,) * bool(clip_shape) + header.shape
            ),
            rate=header.rate,
        )
        self.schema = inner.schema.changing(
            {name: field},
            hidden=inner.schema.hidden - ({name} if name in HIDDEN else set()),
            effort=inner.schema.effort + _EFFORT * field.measured,
        )

    def read(self, request: Request) -> Reading:
        box = request.wanted.get(self.name)
        if box is None:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        passes_on = box.form == "encoded" and box.whole
        asked = request.of(request.wanted | {self.name: self._asked})
        [batch] = yield Needs([(self.inputs[0], asked)], bulky=not passes_on)
        values = self._paths.with_paths(self._still_encoded(batch[self.name]))
        batch[self.name] = values if passes_on else self._decode(values, box, request)
        return batch

    def open_batch(self, items: EncodedItems, request: Request, peeks: bool = False) -> ItemBatch:
        """Prepare to decode items of this field. One that `peeks` wants only their shapes."""
        kept = kept_items(self._cache, self.inputs[0], self.name, self._frames, request)
        return open_batch(
            self.medium, items, self._item, kept.peeking() if kept and peeks else kept
        )

    def describe(self, wanted: Wanted) -> str:
        if self.name not in wanted:
            return ""
        kept = "" if self.schema.random else ", and kept for later epochs if it fits"
        return f"decoded on all cores{kept}"

    def parameters(self) -> object:
        is_hashed = self._paths.may_find_paths and not self._is_streamed
        return self.name, repr(self.medium), self._hash_files() if is_hashed else None

    def unknown_parameters(self) -> str | None:
        is_unknown = self._paths.may_find_paths and self._is_streamed
        return "the files that the rows of a stream name" if is_unknown else None

    def keeping_in(self, cache: ItemCache) -> Step:
        step = copy.copy(self)
        step._cache = cache
        return step

    def how_to_allow_shapes(self, name: str) -> str | None:
        if name != self.name:
            return super().how_to_allow_shapes(name)
        return (
            f"pass ragged=True to .decode or ragged=[{name!r}] to stoker.open, whichever decodes it"
        )

    def with_medium(self, medium: Medium) -> "Decode":
        """Return a copy with other options, which must give the same field."""
        step = copy.copy(self)
        step.medium = medium
        return step

    def _under(self, root: Root) -> "Decode":
        step = copy.copy(self)
        step._paths = replace(self._paths, root=root)
        return step

    def _still_encoded(self, values: Values) -> Values:
        if self._asked.form == "encoded" and any(map(is_decoded, as_array(values[:1]))):
            if "mode" in (self._paths.field.decoding or Decoding()).options:
                raise decoded_too_early(self.name)
            message = "an earlier step, such as .cache, has its values. Call .decode before that."
            raise DataError(message, field=self.name)
        return values

    def _hash_files(self) -> str:
        """Return a hash of the files that the rows name, which no source knows of."""
        digest, rows = hashlib.blake2b(), np.arange(self.schema.length)
        for run in slices(len(rows), 1024):
            values = plan.read_field(self.inputs[0], self.name, rows[run], LOOSE)
            frames = Clips.apart(self._paths.with_paths(values), self.clip_axes)[0]
            files = EncodedItems.of(objects(x for x in frames if isinstance(x, FilePath)))
            digest.update(files.lasting_keys().tobytes())
        return digest.hexdigest()

    def _decode(self, values: Values, box: Box, request: Request) -> Values:
        inner, name = self.inputs[0], self.name
        frames, clips = Clips.apart(values, self.clip_axes) if self.clip_axes else (values, None)
        if not len(frames):
            return fit(objects([]), box, self, request, name)
        with locating(inner, name, request, frames, clips.rows if clips else None):
            peeks, each = box.form == "shape" and clips is None, np.arange(len(frames))
            batch = self.open_batch(EncodedItems.of(frames), request, peeks)
            if clips is not None:
                decoded = as_array(batch.read(each, WHOLE))
                joined = joined_clips(clips, decoded, self, request, name)
                return fit(joined, box, self, request, name)
            if peeks:
                return box.cut_shapes(batch.shapes())
            return in_form(batch.read(each, box), box, self, request, name)

    def _read_first_header(self, decoding: Decoding, given: Batch | None) -> tuple[Medium, Header]:
        """Return the medium and the header of the first readable item.

        Bad files are skipped here, so that they fail when their rows are read and `on_error`
        applies.
        """
        inner, name = self.inputs[0], self.name
        errors: list[DataError] = []
        before = self._paths.field
        is_declared = bool(before.decoding and before.decoding.medium) and before.kind != "item"
        for row in range(min(inner.schema.length, TRIES)):
            request = Request(np.array([row]), {name: self._asked}, probe=True, given=given)
            try:
                values = self._still_encoded(plan.read(inner, request)[name])
                is_declared = is_declared or isinstance(values, FilePaths)
                self._paths = replace(self._paths, bytes_are_paths=is_path_as_bytes(values))
                frames = self._paths.with_paths(values)
                if self.clip_axes:
                    frames = Clips.apart(frames, self.clip_axes)[0][:1]
                if len(frames):
                    with locating(inner, name, request, frames), blaming(0):
                        item = EncodedItems.of(frames).first()
                        medium = medium_for(decoding, item)
                        header = medium.read_header(item)
                        return medium.like(header), header
            except DataError as error:
                errors.append(error)
        medium = medium_for(decoding, None)
        usual = medium.usual_header()
        if errors and not (is_declared and usual):
            raise errors[0]
        return medium, usual or _HEADER_OF_NO_ROWS


def kept_items(
    cache: ItemCache | None, inner: Step, name: str, frames: int, request: Request
) -> KeptItems | None:
    """Return where to keep what is decoded from a field of `inner`, with `frames` items a row.

    What follows a random step is not kept, since the same bytes may never come again.
    """
    if cache is None or request.probe or inner.schema.random:
        return None
    schema = inner.schema
    return cache.items(name, schema.length, 1 if schema.overlaps else frames)


def decodes_of(step: Step, name: str) -> list[Decode]:
    """Return the steps that have last decoded a field, under whatever name."""
    if isinstance(step, Decode) and step.name == name:
        return [step]
    return [found for inner, old in step.fields_behind(name) for found in decodes_of(inner, old)]


def decoded_too_early(name: str) -> DataError:
    message = (
        "an earlier step, such as .cache, .crop or .map, has taken it as colours. To keep a mask's "
        "classes, pass mode='stored' to stoker.open, or call .decode(field, 'stored') before that."
    )
    return DataError(message, field=name)


@contextmanager
def locating(
    step: Step, name: str, request: Request, frames: Values, rows: Ints | None = None
) -> Iterator[None]:
    """Turn a `BadItem` into a `DataError` with its file and row. `rows` has each frame's row."""
    try:
        yield
    except BadItem as bad:
        position = bad.position if rows is None else int(rows[bad.position])
        [item] = as_array(frames[bad.position : bad.position + 1])
        # In a variable the error would form a cycle with this frame, and keep the cache alive.
        raise _with_file(plan.error_at(step, request, position, name, str(bad)), item) from bad


def _with_file(error: DataError, item: object) -> DataError:
    """Return an error that names the item's own file, if the row only lists that."""
    if not isinstance(item, FilePath) or item == error.tagged_path:
        return error
    listed = f" (It is listed in {error.path}.)" if error.path else ""
    return DataError(f"{error.args[0]}{listed}", absolute(item), error.field, error.row)


def joined_clips(clips: Clips, frames: Array, step: Step, request: Request, name: str) -> Array:
    if (odd := clips.odd_row(frames)) is not None:
        message = "its frames differ in size. Give them one with Resize in .transform."
        raise plan.error_at(step, request, odd, name, message)
    return clips.together(frames)
