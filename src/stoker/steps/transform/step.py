"""`transform`: runs a transform on images, and on their masks, boxes and labels."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker.arrays import Array
from stoker.batch import generators
from stoker.batch.box import LOOSE, SHAPE, Wanted
from stoker.batch.field import Decoding, Field
from stoker.batch.rows import field_of
from stoker.batch.values import Batch, as_array, take
from stoker.errors import DataError
from stoker.media.image.operations.registry import flattened
from stoker.media.item_cache import ItemCache
from stoker.query import plan
from stoker.query.probing import TRIES
from stoker.query.randomness import generators_of
from stoker.query.repeat_check import RepeatCheck
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step, with_inputs
from stoker.steps.decode.encoded_fields import ENCODED
from stoker.steps.decode.step import Decode, kept_items
from stoker.steps.transform import stages
from stoker.steps.transform.albumentations import Albumentations, is_albumentations
from stoker.steps.transform.batches import BatchTransform
from stoker.steps.transform.boxes import unnamed_labels
from stoker.steps.transform.encoded_images import holds_encoded_images
from stoker.steps.transform.fields import TransformField, describe_fields, roles_of
from stoker.steps.transform.inputs import Keeping, as_rows
from stoker.steps.transform.labels import drops_boxes, holds
from stoker.steps.transform.masks import with_stored_mask
from stoker.steps.transform.options import TransformOptions
from stoker.steps.transform.program import Program
from stoker.steps.transform.stages import Stage
from stoker.steps.transform.stretches import Forms, Result, Stretch


class Transform(Step):
    """Applies a transform with one draw for all of a row's fields and frames."""

    _check: RepeatCheck | None = None
    _cache: ItemCache | None = None

    def __init__(self, inner: Step, options: TransformOptions, given: Batch | None = None) -> None:
        if not options.images or len(set(options.names)) < len(options.names):
            raise ValueError(
                f"a transform needs an image field, and takes no field twice: {options.names}"
            )
        if options.labels and len(options.boxes) != 1:
            raise ValueError("labels= have an entry for each box, so name one field in boxes=")
        self.user_code = options.transform
        self._options = options
        self._given = given and _first_rows(given)
        for name in options.images:
            if self._decodes(inner, name):
                inner = Decode(inner, name, Decoding("image"), given=given)
        for name in options.masks:
            inner = with_stored_mask(inner, name, options.images, given)
        self.inputs = (inner,)
        drops = bool(options.boxes) and _may_drop_boxes(options.transform)
        expects_pil = stages.expects_pil(split := _stages_of(options))
        self._fields = describe_fields(inner, options, expects_pil, drops, self._given)
        self.program = self._program_of(split)
        names = [each.name for each in self._fields]
        unnamed = unnamed_labels(inner, options, names, self._given) if options.boxes else []
        self._unnamed = {name: inner.schema.fields[name] for name in unnamed}
        self._forms = _forms_of(self._fields)
        self._python = self.program.runs_python(self._forms)
        _check_windows(self._fields[0], options)
        takes_clips = self._fields[0].kind == "tensor" and not is_albumentations(self.user_code)
        if self._python and takes_clips and self._fields[0].clip_axes:
            # Python stages may want a clip as one tensor, as torchvision would be given it.
            self._fields = [replace(each, clip_axes=0) for each in self._fields]
            self._forms = None
        self._heads = self._choose_heads()
        self._current: dict[bool, Transform] = {}  # by `optimize`, if they differ from this one
        random = inner.schema.random or self.program.first_random()
        self.schema = inner.schema.changing({}, random=random)  # for the row that `_learn` may read
        self.schema = inner.schema.changing(
            self._learn(),
            random=random,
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
        if all(name != each.name for each in self._fields):
            return self.inputs[0].scaling(name)
        field, stretch = self.schema.fields[name], self._whole_stretch()
        if stretch is None or len(self._fields) > 1 or len(field.shape) != 3 or field.ragged:
            return None
        [lookup] = stretch.lookups
        if lookup is None or lookup.affine is None:
            return None
        scale, shift = lookup.affine.T.astype(np.float32)[..., None, None]
        return scale, shift

    def is_current(self) -> bool:
        """Whether the transform still has the stages and the settings that it was read with."""
        return self.program.signature() == self._program_of(_stages_of(self._options)).signature()

    def for_epoch(self, optimize: bool) -> Step:
        step = self._current.get(optimize, self if optimize else None)
        if step is None or not step.is_current():
            options = replace(self._options, optimize=optimize)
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

    def how_to_allow_shapes(self, name: str) -> str | None:
        is_asked = any(each.name == name and each.is_listed for each in self._fields)
        return None if is_asked else self.inputs[0].how_to_allow_shapes(name)

    def _program_of(self, split: list[Stage]) -> Program:
        roles = roles_of(self._fields, self._options)
        if is_albumentations(self.user_code) and not self._options.pil:
            return Albumentations(self.user_code, roles)
        if roles.instances:  # kernels know a batch's masks by one number of planes
            in_python = partial(replace, operation=None, obstacle="it drops the masks of objects")
            split = [in_python(x) if any(map(drops_boxes, x.transforms)) else x for x in split]
        return Program(split, roles)

    def _decodes(self, inner: Step, name: str) -> bool:
        return holds_encoded_images(inner, name, self._given)

    def _choose_heads(self) -> dict[str, Stretch]:
        """For each encoded field, choose the first stages, whose result is kept."""
        heads = {}
        for each in self._fields:
            if each.decoder is None:
                continue
            if len(self._fields) > 1:  # masks and boxes need the size that an image starts with
                heads[each.name] = self.program.stretch(0, (each.decoder.form,), stop=0)
            else:
                heads[each.name] = self.program.head_to_keep(each.decoder.form, each.typical_size)
        return heads

    def _asked(self) -> Wanted:
        return {each.name: ENCODED if each.decoder else LOOSE for each in self._fields}

    def _whole_stretch(self) -> Stretch | None:
        """Return the stretch of all stages, if kernels run them all."""
        stretch = self._forms and self.program.stretch(0, self._forms)
        return stretch if stretch and stretch.stop == len(self.program.stages) else None

    def _learn(self) -> dict[str, Field]:
        """Work out the new fields. If any stage runs as Python, transform a row to find them."""
        if stretch := self._whole_stretch():
            pairs = zip(self._fields, stretch.forms, strict=False)
            labels = {each.name: each.field for each in self._fields if each.kind == "labels"}
            return {x.name: x.after_kernels(stretch.operation, form) for x, form in pairs} | labels
        tried = self._tried_rows()
        if (first := next(tried, None)) is None:
            return {}
        varies = self._fields[0].is_listed and self._sizes_vary(chain([first], tried))
        return {x.name: x.after_python(field_of(first.made[x.name]), varies) for x in self._fields}

    def _sizes_vary(self, trials: Iterable["_Trial"]) -> bool:
        """Go by its last, known parts if they tell, and else by the rows that were tried."""
        ending, image = stages.known_ending(self.user_code), self._fields[0]
        if ending.size_after(None) or not ending.size_after(image.typical_size):
            return ending.size_after(None) is None
        before, after = zip(*((each.before, each.after) for each in trials), strict=True)
        # One size from images of one proportion may be that of a resize that keeps it.
        shows_little = image.size is None and len({round(h / w, 1) for h, w in before}) == 1
        return len(set(after)) > 1 or shows_little

    def _tried_rows(self) -> Iterator["_Trial"]:
        """Transform the first rows one by one, past bad ones. Raises if all are bad."""
        errors: list[DataError] = []
        inner, name = self.inputs[0], self._fields[0].name
        for row in (rows := range(min(inner.schema.length, TRIES))):
            request = Request(np.array([row]), self._asked(), probe=True, given=self._given)
            try:
                with generators.preserve_rng_state(others=generators_of(self)):
                    made = self._transformed(plan.read(inner, request), request)
                    is_listed = self._fields[0].is_listed
                    shapes = plan.read(inner, request.of({name: SHAPE} if is_listed else {}))
            except DataError as error:
                errors.append(error)
                continue
            before = tuple(as_array(shapes[name])[0][-2:]) if is_listed else ()
            yield _Trial(made, before, np.shape(as_array(made[name])[0])[-2:])
        if errors and len(errors) == len(rows):
            raise errors[0]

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
            self._fields,
            keeping,
            self._as_rows,
            self._python,
            self._unnamed,
        )
        return work.run(batch)

    def _as_rows(self, result: Result) -> Array:
        return as_rows(result)


def _stages_of(options: TransformOptions) -> list[Stage]:
    if not options.optimize or is_albumentations(options.transform):
        return stages.as_one_stage(options.transform, "the loader has optimize=False")
    return stages.split([options.transform], takes_views=len(options.names) == 1)


def _may_drop_boxes(transform: Any) -> bool:
    return is_albumentations(transform) or any(map(drops_boxes, flattened(transform)))


def _forms_of(fields: list[TransformField]) -> Forms | None:
    """Return the form of each field but the labels, if kernels can take them all."""
    forms = [each.form for each in fields if each.kind != "labels"]
    return None if None in forms else tuple(filter(None, forms))


class _Trial(NamedTuple):
    """What was `made` of one row, and the size of its first image `before` and `after`."""

    made: Batch
    before: tuple[int, ...]
    after: tuple[int, ...]


def _check_windows(image: TransformField, options: TransformOptions) -> None:
    parts = flattened(options.transform) if image.clip_axes and options.boxes else ()
    if any(holds(each, "RandomIoUCrop") for each in parts):
        raise ValueError(
            "RandomIoUCrop goes by each frame's own boxes, and so would crop the frames of a "
            "window differently. Use RandomResizedCrop or RandomCrop."
        )


def _first_rows(batch: Batch) -> Batch:
    return {
        name: take(values, np.arange(min(len(values), TRIES))) for name, values in batch.items()
    }
