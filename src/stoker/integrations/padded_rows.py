"""Keeps padding out of the Trainer's loss, and packed documents apart.

Collators take each row for one document without padding. So they add a mask of ones, beside which
a model ignores the boundaries in `position_ids`, and they make labels of all tokens.
"""

import sys
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from stoker.datasets.known import hugging_face
from stoker.integrations.collators import Collator, is_from_hugging_face
from stoker.query.fill_values import IGNORED_LABEL, conventional_fill
from stoker.query.step import Step
from stoker.steps.cache.step import Cache
from stoker.steps.cast import Cast
from stoker.steps.concat import Concat
from stoker.steps.join import Join
from stoker.steps.mix.step import Mix
from stoker.steps.pack.step import Pack
from stoker.steps.pad import Pad
from stoker.steps.select import Select
from stoker.steps.subset import Subset
from stoker.streams import flow
from stoker.streams.stream import Stream, plan_of
from stoker.table.chain import Chain, last_step, output_of

_MASK = "attention_mask"
_ATTEND = "packed documents would attend to each other, since {}. {}, or use .pad instead of .pack."


class _RowPadding(NamedTuple):
    name: str  # of the field when it was filled
    value: Any
    side: str


def is_packed(dataset: Any) -> bool:
    """Whether rows hold several documents, which their `position_ids` tell apart."""
    if hugging_face.is_dataset(dataset):
        return {"position_ids", "segment_ids"} <= set(dataset.column_names)
    if not isinstance(dataset, Chain) or not output_of(dataset).plain:
        return False
    if "position_ids" not in dataset.fields:
        return False
    stages = plan_of(dataset).all_stages() if isinstance(dataset, Stream) else ()
    parts = (*stages, *last_step(dataset).walk())
    return "segment_ids" in dataset.fields or any(
        isinstance(x, Pack | flow.PackRows) for x in parts
    )


def keeping_documents_apart(trainer: Any, collator: Collator) -> Collator:
    """Return `collator`, which stands for the Trainer's, mended for packed rows."""
    transformers, given = sys.modules["transformers"], trainer.data_collator
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()  # inside PEFT's
    trainer._set_signature_columns_if_needed()
    taken = {"position_ids", "segment_ids"} & set(trainer._signature_columns)
    is_theirs = isinstance(model, transformers.PreTrainedModel)
    if is_theirs and "segment_ids" not in taken:
        _check_model(model, takes_positions=bool(taken))
    if isinstance(given, getattr(transformers, "DataCollatorWithFlattening", ())):
        cause = "DataCollatorWithFlattening replaces their position_ids"
        raise ValueError(_ATTEND.format(cause, "Leave out the data_collator"))
    shifts = getattr(given, "mlm", None) is False or (is_theirs and _is_decoder(model))
    return _PackedRows(collator, taken == {"position_ids"}, hasattr(given, "tokenizer"), shifts)


def hiding_padding(table: Chain, collator: Collator, given: Any) -> Collator:
    """Return `collator`, which stands for the `given` one, mended for the table's padded rows."""
    padding = _padding_of(last_step(table), "input_ids")
    tokenizer: Any = getattr(given, "tokenizer", None)
    if padding is None or not is_from_hugging_face(given) or not hasattr(tokenizer, "pad_token_id"):
        return collator
    if is_packed(table):
        return collator
    makes_labels = isinstance(given, sys.modules["transformers"].DataCollatorForLanguageModeling)
    if _MASK in table.fields:
        return _PaddedRows(collator, makes_labels)
    if padding.value == tokenizer.pad_token_id != tokenizer.eos_token_id:
        return _PaddedRows(collator, makes_labels, tokenizer.pad_token_id)
    # Only causal models pad with their EOS token, and there no token sees what comes after it.
    if padding.value == tokenizer.pad_token_id and padding.side == "right":
        return collator
    raise ValueError(
        f"{type(given).__name__} would take the padding of 'input_ids' for text, in its "
        "attention_mask and in the loss. Pass mask='attention_mask' to .pad, or keep the "
        "position_ids of .pack."
    )


def check_renamed_fields(table: Chain) -> None:
    """Raise if labels or a mask were filled with a pad id, while they had another name."""
    for name in table.fields:
        fill, padding = conventional_fill(name), _padding_of(last_step(table), name)
        if fill is None or padding is None or conventional_fill(padding.name) == fill:
            continue
        if np.any(padding.value >= 0) and np.any(padding.value != fill):
            raise ValueError(
                f"{name!r} was padded with {padding.value} as {padding.name!r}, so the model would "
                f"take its padding for data. Name it {name!r} first, and fill it too."
            )


def _padding_of(step: Step, name: str) -> _RowPadding | None:
    """Follow a field back through the steps that leave its values alone."""
    if name not in step.schema.fields:
        return None
    if isinstance(step, Pad) and name in step.values:
        return _RowPadding(name, step.values[name], step.side)
    if isinstance(step, Pack) and name in step.options.values:
        is_full = step.placement.lengths.sum() == step.schema.length * step.options.length
        return None if is_full else _RowPadding(name, step.options.values[name], "right")
    if not isinstance(step, Pad | Select | Subset | Cast | Cache | Concat | Mix | Join):
        return None
    paddings = (_padding_of(inner, old) for inner, old in step.fields_behind(name))
    return next(filter(None, paddings), None)


def _is_decoder(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def _check_model(model: Any, takes_positions: bool) -> None:
    name = type(model).__name__
    if not takes_positions:
        raise ValueError(_ATTEND.format(f"{name} takes no position_ids", "Choose another model"))
    if _is_decoder(model) and getattr(model.config, "use_cache", False):
        cause = f"{name} ignores their boundaries while it has a cache"
        raise ValueError(_ATTEND.format(cause, "Set model.config.use_cache = False"))


def _stacked(rows: Sequence[Mapping[str, Any]], name: str) -> torch.Tensor:
    return torch.from_numpy(np.stack([row[name] for row in rows]))


@dataclass(frozen=True)
class _PackedRows:
    collator: Collator
    by_positions: bool  # whether the model finds the boundaries in `position_ids`
    pads: bool  # whether the collator has a tokenizer, which it pads with
    shifts: bool  # whether each label is predicted from the token before it

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        if "position_ids" not in rows[0]:  # the Trainer's own loader has removed them
            return self.collator(rows)
        is_first = _stacked(rows, "position_ids") == 0
        if "segment_ids" in rows[0]:
            is_padding = _stacked(rows, "segment_ids") == 0
        else:
            is_padding = is_first.flip(1).cumprod(1).flip(1).bool()
        is_given, batch = _MASK in rows[0], self.collator(rows)
        if not isinstance(batch, MutableMapping):
            return batch
        mask, labels = batch.get(_MASK), batch.get("labels")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.max() <= 1:
            if self.pads and mask.shape[1] > is_first.shape[1]:
                cause = "the data_collator pads their rows further"
                raise ValueError(_ATTEND.format(cause, "Turn off its pad_to_multiple_of"))
            if self.by_positions or (self.pads and not is_given):
                del batch[_MASK]
        if _labels_tokens(labels, is_first):
            is_ignored = is_first if self.shifts else is_padding & (labels >= 0)
            batch["labels"] = labels.masked_fill(is_ignored, IGNORED_LABEL)
        return batch


@dataclass(frozen=True)
class _PaddedRows:
    collator: Collator
    makes_labels: bool  # of the inputs, as for a language model
    pad_id: int | None = None  # what tells the padding in rows that have no mask

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        if self.pad_id is not None:
            rows = [{**row, _MASK: (row["input_ids"] != self.pad_id) * 1} for row in rows]
        batch = self.collator(rows)
        if self.makes_labels and _labels_tokens(batch.get("labels"), batch[_MASK]):
            batch["labels"] = batch["labels"].masked_fill(batch[_MASK] == 0, IGNORED_LABEL)
        return batch


def _labels_tokens(labels: Any, tokens: torch.Tensor) -> TypeGuard[torch.Tensor]:
    is_classes = isinstance(labels, torch.Tensor) and labels.dtype == torch.int64
    return is_classes and labels.shape == tokens.shape
