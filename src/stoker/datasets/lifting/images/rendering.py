"""Decodes and transforms the images of a lifted batch, with the draws of torch's generator."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch

from stoker.arrays import Ints
from stoker.batch.values import FilePaths
from stoker.datasets import guards
from stoker.datasets.lifting.ahead import (
    IMAGE_FILE_BYTES,
    RENDERED_BYTES,
    ReadsAhead,
    settled_versions,
)
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.draws import NO_DRAWS
from stoker.media.image.operations.casts import can_be_kept
from stoker.media.image.operations.containers import InTurn
from stoker.media.image.operations.operation import Operation
from stoker.media.image.pixels import ImageSource, Pixels
from stoker.media.image.torch_words import Call, run_on_torchs_generator
from stoker.media.item_cache import ItemCache, KeptItems
from stoker.storage.paths import Paths


@dataclass(frozen=True)
class ImageFiles:
    """Opened image files. Without a `mode` they were not converted, and must be stored as RGB."""

    paths: Paths
    mode: str | None


@dataclass(frozen=True)
class Decoding:
    """Image files after `head`, the start of a transform whose results may be kept."""

    paths: Paths
    decoder: ImageDecoder
    head: InTurn
    kept: KeptItems | None
    is_ahead: bool  # whether the loop may be writing to the files

    @property
    def key(self) -> str:
        return f"{self.decoder.recipe()} then {self.head}"

    def decoded(self) -> LazyImages:
        (images := self.images()).decode_all()
        return images

    def images(self) -> LazyImages:
        items = EncodedItems.of(FilePaths(self.paths.text, self.paths.starts))
        # Or half of a file's new content could be kept under its new version.
        versions = settled_versions(self.paths) if self.is_ahead else None
        if not self.head.operations:
            return LazyImages(items, self.decoder, self.kept, versions=versions)
        self.head.run(trial := Canvas.trial(self.decoder.form), NO_DRAWS)
        return LazyImages(items, self.decoder, self.kept, self.head, trial.form, versions)


class Recipe(NamedTuple):
    """Images, and what is left to do to them. `positions` are theirs in the batch, if not all."""

    source: Decoding | ImageSource
    operation: InTurn
    positions: Ints | None


def recipe_for(
    origin: ImageFiles | Pixels,
    operations: tuple[Operation, ...],
    cache: ItemCache | None,
    positions: Ints | None,
    is_ahead: bool,
) -> Recipe:
    if isinstance(origin, Pixels):
        return Recipe(origin, InTurn(operations), positions)
    head = InTurn(tuple(takewhile(can_be_kept, operations)))
    decoder = ImageDecoder(origin.mode or "RGB", as_stored=origin.mode is None)
    kept = cache.items(f"{decoder} then {head}") if cache else None
    rest = InTurn(operations[len(head.operations) :])
    return Recipe(Decoding(origin.paths, decoder, head, kept, is_ahead), rest, positions)


def render(recipes: list[Recipe], ahead: ReadsAhead) -> list[Pixels]:
    """Return the recipes' images. Random ones draw as if each row made all its calls in turn."""
    generator = None
    if any(recipe.operation.is_random for recipe in recipes):
        guards.check("draw")
        generator = torch.default_generator.clone_state()  # the pool must not touch the real one
    decodings = [recipe.source for recipe in recipes if isinstance(recipe.source, Decoding)]
    files, are_files = [each.paths for each in decodings], len(decodings) == len(recipes)
    if ahead.is_rehearsing:
        if are_files and (generator is None or ahead.foresees_draws):
            ahead.begin(_key_of(recipes, generator), files, partial(_render, recipes, generator))
        else:
            for decoding in decodings:
                ahead.begin(decoding.key, [decoding.paths], decoding.decoded)
    ahead.refuse_in_rehearsal()
    found: _Rendered | None = None
    if ahead.has_reads and are_files:
        found = ahead.take(_key_of(recipes, generator), files)
    if found is None:
        found = _render([_with_decoded(recipe, ahead) for recipe in recipes], generator)
    if found.generator is not None:
        torch.set_rng_state(found.generator.get_state())
    _count_work(found, sum(map(len, files)), are_files, ahead)
    return found.images


def _key_of(recipes: list[Recipe], generator: torch.Generator | None) -> Hashable:
    keys: list[object] = [generator and generator.get_state().numpy().tobytes()]
    for source, operation, positions in recipes:
        assert isinstance(source, Decoding)
        # A transform has the same operations until it changes. The result keeps them alive.
        keys += source.key, tuple(map(id, operation.operations))
        keys.append(None if positions is None else positions.tobytes())
    return tuple(keys)


def _with_decoded(recipe: Recipe, ahead: ReadsAhead) -> Recipe:
    source = recipe.source
    if not ahead.has_reads or not isinstance(source, Decoding):
        return recipe
    images = ahead.take(source.key, [source.paths])
    return recipe if images is None else recipe._replace(source=images)


class _Rendered(NamedTuple):
    images: list[Pixels]
    generator: torch.Generator | None  # after their draws
    operations: list[Operation]
    decoded_bytes: int  # of files


def _count_work(found: _Rendered, files: int, are_files: bool, ahead: ReadsAhead) -> None:
    decoding = found.decoded_bytes / IMAGE_FILE_BYTES
    rendering = are_files * sum(each.values.nbytes for each in found.images) / RENDERED_BYTES
    if found.generator is None:
        ahead.count(decoding + rendering, files)
    else:
        ahead.count(decoding, files, after_draws=rendering)


def _render(recipes: list[Recipe], generator: torch.Generator | None) -> _Rendered:
    calls = [
        Call(operation, source.images() if isinstance(source, Decoding) else source, positions)
        for source, operation, positions in recipes
    ]
    if generator is not None:
        canvases = run_on_torchs_generator(calls, generator)
    else:
        canvases = [Canvas(call.images, exact=True) for call in calls]
        for call, canvas in zip(calls, canvases, strict=True):
            call.operation.run(canvas, NO_DRAWS)
    images = [canvas.render() for canvas in canvases]
    decoded = sum(c.images.missing_bytes for c in calls if isinstance(c.images, LazyImages))
    return _Rendered(images, generator, [call.operation for call in calls], decoded)
