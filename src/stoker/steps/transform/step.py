"""`transform`: runs a torchvision transform on images, and on their masks and boxes."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch import generators
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import Decoding, Field
from stoker.batch.rows import field_of
from stoker.batch.values import Batch, take
from stoker.errors import DataError
from stoker.media.image.decoding import ImageDecoder, mode_of
from stoker.media.image.operations import registry
from stoker.media.image.pixels import Kind
from stoker.media.item_cache import ItemCache
from stoker.query import plan
from stoker.query.probing import TRIES
from stoker.query.randomness import generators_of
from stoker.query.repeat_check import RepeatCheck
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step, with_inputs
from stoker.steps.decode.encoded_fields import ENCODED
from stoker.steps.decode.step import Decode, decodes_of, kept_items
from stoker.steps.transform import parts
from stoker.steps.transform.batches import BatchTransform, Keeping
from stoker.steps.transform.encoded_images import holds_encoded_images
from stoker.steps.transform.fields import TransformField, as_rows
from stoker.steps.transform.masks import with_stored_mask
from stoker.steps.transform.program import Program
from stoker.steps.transform.stretches import Forms, Result, Stretch

_UNMEASURED = 4 << 20  # bytes that are assumed for an image that Python has yet to load


@dataclass(frozen=True)
class TransformOptions:
    """The arguments of `Table.transform`. With `pil`, arrays are PIL images to the transform."""

    transform: Any
    images: tuple[str, ...]
    masks: tuple[str, ...] = ()
    boxes: tuple[str, ...] = ()
    channels_last: bool = False
    pil: bool = False
    optimize: bool = True


class Transform(Step):
    """Applies a transform with one draw for all of a row's fields and frames."""

    _check: RepeatCheck | None = None
    _cache: ItemCache | None = None

    def __init__(self, inner: Step, options: TransformOptions, given: Batch | None = None) -> None:
        names = [*options.images, *options.masks, *options.boxes]
        if not options.images or len(set(names)) < len(names):
            raise ValueError(f"a transform needs an image field, and takes no field twice: {names}")
        self.user_code = options.transform
        self._options, self._given = options, given and _first_rows(given)
        for name in options.images:
            if self._decodes(inner, name):
                inner = Decode(inner, name, Decoding("image"), given=given)
        for name in options.masks:
            inner = with_stored_mask(inner, name, options.images, given)
        self.inputs, self.program = (inner,), Program(_parts_of(options))
        self._fields = self._describe_fields(names)
        found = tuple(each.form for each in self._fields)
        self._forms: Forms | None = None if None in found else found  # type: ignore[assignment]
        self._python = self.program.runs_python(self._forms)
        if self._python and self._fields[0].kind == "tensor" and self._fields[0].clip_axes:
            # Python parts may want a clip as one tensor, as torchvision would be given it.
            self._fields, self._forms = [replace(each, clip_axes=0) for each in self._fields], None
        self._heads = self._choose_heads()
        self._current: dict[bool, Transform] = {}  # by `optimize`, if they differ from this one
        self.schema = inner.schema.changing(
            {}, random=inner.schema.random or self.program.first_random()
        )
        self.schema = inner.schema.changing(
            self._learn(),
            random=self.schema.random,
            python=inner.schema.python or self._python,
            per_batch=inner.schema.per_batch or self._python,
        )

    def read(self, request: Request) -> Reading:
        wanted = [each.name for each in self._fields if each.name in request.wanted]
        if not wanted:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        asked = request.of(request.wanted | self._asked())
        [batch] = yield Needs([(self.inputs[0], asked)], python=self._python, bulky=True)
        if self._check is None or not len(request.rows):
            made = self._transformed(batch, request)
        else:
            made = self._check.run(self._transformed, batch, request)
        batch = {name: batch[name] for name in request.wanted}
        return batch | {
            name: fit(made[name], request.wanted[name], self, request, name) for name in wanted
        }

    def describe(self, wanted: Wanted) -> str:
        if not any(each.name in wanted for each in self._fields):
            return ""
        return f"transform: {self.program.describe(self._forms) or 'nothing'}"

    def parameters(self) -> object:
        # The program has the transform's options as they were, even if they were changed since.
        return *vars(self._options).values(), self.program.signature(with_ids=False)

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        names = [each.name for each in self._fields]
        if name not in names:
            return self.inputs[0].scaling(name)
        field, stretch = self.schema.fields[name], self._whole_stretch()
        lookup = stretch and stretch.lookups[names.index(name)]
        if (
            not lookup
            or lookup.affine is None
            or len(field.shape) != 3
            or field.ragged
            or len(names) > 1
        ):
            return None
        scale, shift = lookup.affine.T.astype(np.float32)[..., None, None]
        return scale, shift

    def for_epoch(self, optimize: bool) -> Step:
        options = replace(self._options, optimize=optimize)
        step = self._current.get(optimize, self if optimize else None)
        if step is None or step.program.signature() != Program(_parts_of(options)).signature():
            step = self._current[optimize] = Transform(self.inputs[0], options, self._given)
        return step if step.inputs == self.inputs else with_inputs(step, self.inputs)

    def keeping_in(self, cache: ItemCache) -> Step:
        step = copy.copy(self)
        step._cache = cache
        return step

    def for_cache(self) -> Step:
        step = copy.copy(self)
        step._check = RepeatCheck(self.user_code, ".transform") if self._python else None
        return step

    def _decodes(self, inner: Step, name: str) -> bool:
        return holds_encoded_images(inner, name, self._given)

    def _describe_fields(self, names: list[str]) -> list[TransformField]:
        inner, options = self.inputs[0], self._options
        # Frames in a window are a tensor, unless the transform shows that it expects PIL images.
        converts = any(
            registry.name_of(t).endswith("ToTensor")
            for t in parts.transforms_in(self.program.parts)
        )
        found: list[TransformField] = []
        for name in names:
            field = inner.schema.field(name)
            is_picture = mode_of(field) in ("RGB", "L") and name in options.images
            is_whole = is_picture and field.kind == "item"
            decoder = _decoder_for(inner, name) if is_whole else None
            is_pil = is_whole or (is_picture and converts and field.dtype == np.uint8)
            kind: Kind = "pil" if is_pil or options.pil else "tensor"
            kind = "mask" if name in options.masks else "boxes" if name in options.boxes else kind
            # Beside masks or boxes, `fill=` and `ToDtype` recognise an image as `tv_tensors.Image`.
            kind = "image" if kind == "tensor" and (options.masks or options.boxes) else kind
            clip_axes = found[0].clip_axes if found else max(len(field.shape) - 3, 0)
            last = options.channels_last and mode_of(field) is None and name in options.images
            if kind == "mask" and found[0].channels_last and len(field.shape) - clip_axes == 3:
                # Beside such images, masks are as often [objects, height, width].
                fits_first = field.shape[-3:-1] == found[0].size != field.shape[-2:]
                last = fits_first or field.shape[-1] == 1
            found.append(TransformField(name, field, kind, clip_axes, last, decoder))
        return found

    def _choose_heads(self) -> dict[str, Stretch]:
        """For each encoded field, choose the first parts, whose result is kept."""
        heads = {}
        for each in self._fields:
            if each.decoder is not None:
                head = self.program.head_to_keep(each.decoder.form, each.typical_size)
                if len(self._fields) > 1:  # masks and boxes need the size that an image starts with
                    head = self.program.stretch(0, (each.decoder.form,), 0)
                heads[each.name] = head
        return heads

    def _asked(self) -> Wanted:
        return {each.name: ENCODED if each.decoder else LOOSE for each in self._fields}

    def _whole_stretch(self) -> Stretch | None:
        """Return the stretch of all parts, if kernels run them all."""
        stretch = self._forms and self.program.stretch(0, self._forms)
        return stretch if stretch and stretch.stop == len(self.program.parts) else None

    def _learn(self) -> dict[str, Field]:
        """Work out the new fields. If any part runs as Python, transform one row to find them."""
        if stretch := self._whole_stretch():
            size = stretch.operation.size_after
            pairs = zip(self._fields, stretch.forms, strict=True)
            return {
                f.name: f.after(form, size(f.size), size(None) is not None) for f, form in pairs
            }
        errors: list[DataError] = []
        for row in range(min(self.inputs[0].schema.length, TRIES)):
            request = Request(np.array([row]), self._asked(), probe=True, given=self._given)
            try:
                with generators.preserve_rng_state(others=generators_of(self)):
                    made = self._transformed(plan.read(self.inputs[0], request), request)
            except DataError as error:
                errors.append(error)
                continue
            return {each.name: each.like(field_of(made[each.name])) for each in self._fields}
        if errors:
            raise errors[0]
        return {}

    def _transformed(self, batch: Batch, request: Request) -> Batch:
        keeping = {}
        for each in self._fields:
            if head := self._heads.get(each.name):
                frames = math.prod(size or 1 for size in each.field.shape[:-3])
                kept = kept_items(self._cache, self.inputs[0], each.name, frames, request)
                keeping[each.name] = Keeping(head, kept)
        work = BatchTransform(
            self,
            request,
            self.program,
            self._options.transform,
            self._fields,
            keeping,
            self._as_rows,
            self._python,
        )
        if not self._python:
            return work.run(batch)
        field = self._fields[0].field
        return work.run_in_shares(batch, field.measured or _UNMEASURED * field.dtype.hasobject)

    def _as_rows(self, result: Result) -> Array:
        return as_rows(result)


def _parts_of(options: TransformOptions) -> list[parts.TransformPart]:
    if not options.optimize:
        return parts.as_one_part(options.transform, "the loader has optimize=False")
    return parts.split(
        [options.transform], takes_views=len(options.images + options.masks + options.boxes) == 1
    )


def _decoder_for(step: Step, name: str) -> ImageDecoder | None:
    """Return the decoder of the steps that decode a field, if they all do it in one way."""
    media = [each.medium for each in decodes_of(step, name)]
    return media[0] if len(set(media)) == 1 and isinstance(media[0], ImageDecoder) else None


def _first_rows(batch: Batch) -> Batch:
    return {
        name: take(values, np.arange(min(len(values), TRIES))) for name, values in batch.items()
    }
