"""`TrainerMixin`: has the Hugging Face Trainer use Stoker's loader. It imports no transformers."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from stoker.adapters import hugging_face
from stoker.errors import listing
from stoker.loader.loader import DataLoader
from stoker.order.sampler import OrderSampler, ResumePoint
from stoker.runtime.notices import notice
from stoker.steps.pack import Pack
from stoker.table.chain import Chain, last_step, output_of
from stoker.table.stream import Stream
from stoker.table.table import Table


class TrainerMixin:
    """Use as `class Trainer(stoker.TrainerMixin, transformers.Trainer): pass`.

    Where the Trainer is set up to sample in a way that Stoker lacks, its own loader is used.
    """

    def get_train_dataloader(self: Any) -> Any:
        args, dataset, strategy = self.args, self.train_dataset, _sampling_strategy(self.args)
        known = strategy in ("random", "sequential", "group_by_length")
        if strategy == "group_by_length" and hugging_face.is_dataset(dataset):
            known = _input_name(self) in dataset.column_names  # else a column has the lengths
        if not known or not _can_load(self, dataset, "_get_train_sampler"):
            return super().get_train_dataloader()  # type: ignore[misc]
        options: dict[str, Any] = {}
        if isinstance(dataset, Stream):  # the Trainer itself refuses one without `max_steps`
            options["num_batches"] = args.max_steps * args.gradient_accumulation_steps
        elif strategy != "sequential":
            options["shuffle"] = True
        if strategy == "group_by_length" and not isinstance(dataset, Stream):
            options["by_length"] = _input_name(self)
        if args.dataloader_num_workers and not isinstance(dataset, Chain):
            seed_worker = sys.modules["transformers.trainer_utils"].seed_worker
            workers = {"num_workers": args.dataloader_num_workers, "rank": args.process_index}
            options["worker_init_fn"] = partial(seed_worker, **workers)
        return _loader(self, dataset, self._train_batch_size, "Training", **options)

    def get_eval_dataloader(self: Any, eval_dataset: Any = None) -> Any:
        is_named = isinstance(eval_dataset, str)
        dataset = self.eval_dataset[eval_dataset] if is_named else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if not _can_evaluate(self, dataset):
            return super().get_eval_dataloader(eval_dataset)  # type: ignore[misc]
        # Persistent workers belong to a loader, so the one for each named set is kept.
        kept = vars(self).setdefault("_stoker_eval_loaders", {})
        name = eval_dataset if is_named else None
        if name in kept and kept[name][0] is dataset:
            return kept[name][1]
        loader = _loader(self, dataset, self.args.eval_batch_size, "Evaluation")
        if loader.persistent_workers:
            kept[name] = dataset, loader
        return loader

    def get_test_dataloader(self: Any, test_dataset: Any) -> Any:
        if not _can_evaluate(self, test_dataset):
            return super().get_test_dataloader(test_dataset)  # type: ignore[misc]
        return _loader(self, test_dataset, self.args.eval_batch_size, "test")

    def get_resumed_dataloader(self: Any, dataloader: Any, num_batches: int) -> Any:
        """Move to where a checkpoint was saved. A table's earlier batches are not read."""
        if not isinstance(dataloader, DataLoader):
            return super().get_resumed_dataloader(dataloader, num_batches)  # type: ignore[misc]
        updates = -(-len(dataloader) // self.args.gradient_accumulation_steps)
        dataloader.set_epoch(epoch := self.state.global_step // updates)
        position = num_batches * (dataloader.batch_size or 1)
        if isinstance(sampler := dataloader.sampler, OrderSampler):
            position = sampler.share(epoch, ResumePoint()).after(num_batches)
        place = {"batch": num_batches, "position": position}
        dataloader.load_state_dict(dataloader.state_dict() | place)
        return dataloader


def _sampling_strategy(args: Any) -> str:
    before_version_5 = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    return getattr(args, "train_sampling_strategy", before_version_5)


def _input_name(trainer: Any) -> str:
    return str(getattr(trainer.processing_class, "model_input_names", ["input_ids"])[0])


def _can_load(trainer: Any, dataset: Any, sampler_method: str) -> bool:
    """Whether the Trainer would sample as usual, with each process taking rows of its own."""
    if dataset is None or not (isinstance(dataset, Stream) or _is_map_style(dataset)):
        return False
    own_method = getattr(sys.modules["transformers"].Trainer, sampler_method)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    shares_rows = getattr(parallelism, "non_data_parallel_size", 1) > 1
    return getattr(type(trainer), sampler_method) is own_method and not shares_rows


def _is_map_style(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _can_evaluate(trainer: Any, dataset: Any) -> bool:
    # Ranks would get different numbers of a stream's batches, and hang when they gather them.
    is_uneven = isinstance(dataset, Stream) and trainer.args.world_size > 1
    return _can_load(trainer, dataset, "_get_eval_sampler") and not is_uneven


def _loader(trainer: Any, dataset: Any, size: int, purpose: str, **options: Any) -> Any:
    args, collator = trainer.args, trainer.data_collator
    if type(dataset) is Subset and isinstance(dataset.dataset, Table):
        dataset = dataset.dataset.subset(dataset.indices)
    is_packed = _is_packed(dataset)
    if is_packed:
        options.pop("by_length", None)  # all rows have one length
        collator = _for_packed_rows(collator)
    if isinstance(dataset, Chain) and output_of(dataset).plain:
        dataset, collator = _for_model(trainer, dataset, collator)
    elif hugging_face.is_dataset(dataset):
        dataset = trainer._remove_unused_columns(dataset, description=purpose)
    else:
        collator = trainer._get_collator_with_removed_columns(collator, description=purpose)
    loader: DataLoader[Any] = DataLoader(
        dataset,
        size,
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        drop_last=args.dataloader_drop_last,
        persistent_workers=args.dataloader_persistent_workers,
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        in_order=getattr(args, "dataloader_in_order", True),
        seed=args.seed if args.data_seed is None else args.data_seed,
        **options,
    )
    return trainer.accelerator.prepare(loader)


def _for_model(
    trainer: Any, table: Chain, collator: Any
) -> tuple[Chain, Callable[[Any], Any] | None]:
    """Return a table or stream with the fields that the model takes, and its collator if any."""
    if trainer.args.remove_unused_columns:
        trainer._set_signature_columns_if_needed()
        if not (used := [name for name in table.fields if name in trainer._signature_columns]):
            raise ValueError(
                f"the model's forward takes none of the fields {listing(table.fields)}. Rename "
                "them with .select, or set remove_unused_columns=False."
            )
        table = table.select(used)
    if collator is sys.modules["transformers"].default_data_collator:
        table = _as_default_collator_would(table)
        if all(field.stacked or not field.ragged for field in table.fields.values()):
            return table, None
    module = getattr(collator, "__module__", "").partition(".")[0]
    return table, _OnLists(collator) if module in ("transformers", "trl") else collator


def _is_packed(dataset: Any) -> bool:
    names = dataset.column_names if hugging_face.is_dataset(dataset) else ()
    names = dataset.fields if isinstance(dataset, Chain) else names
    is_made_here = isinstance(dataset, Table) and any(
        isinstance(step, Pack) for step in last_step(dataset).walk()
    )
    return "position_ids" in names and ("segment_ids" in names or is_made_here)


def _for_packed_rows(collator: Any) -> Any:
    """A collator that pads adds a mask of ones, which lets each document attend to the others."""
    transformers = sys.modules["transformers"]
    if type(collator) is transformers.DataCollatorWithPadding:  # which would do nothing else
        return transformers.default_data_collator
    if hasattr(collator, "tokenizer"):
        notice(
            f"{type(collator).__name__} may add an attention_mask, with which packed documents "
            "attend to each other. Packed rows need no data_collator."
        )
    return collator


def _as_default_collator_would(table: Chain) -> Chain:
    """Name the labels `labels`, leave out text, and give the types that a loss takes."""
    names = {
        "labels" if name in ("label", "label_ids") else name: name
        for name, field in table.fields.items()
        if field.kind != "text"
    }
    table, dtypes = table.select(names), dict[str, str]()
    for name, field in table.fields.items():
        is_pixels = field.dtype == np.uint8 and len(field.shape) > 1
        if field.dtype.kind in "iu" and field.dtype != np.int64 and not is_pixels:
            dtypes[name] = "int64"
        elif field.dtype == np.float64 and name == "labels":
            dtypes[name] = "float32"
    return table.cast(dtypes) if dtypes else table


@dataclass(frozen=True)
class _OnLists:
    """Gives one of Hugging Face's collators lists, which some of them join with `+`."""

    collator: Callable[[Any], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        return self.collator([{name: _plain(x) for name, x in row.items()} for row in rows])


def _plain(value: Any) -> Any:
    is_flat = isinstance(value, np.ndarray | np.generic) and value.ndim <= 1
    return value.tolist() if is_flat else value
