"""`TrainerMixin`: has the Hugging Face Trainer use Stoker's loader. It imports no transformers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from stoker.batch.collation import collate
from stoker.datasets.known import hugging_face
from stoker.errors import DataError, listing
from stoker.integrations import collators, padded_rows
from stoker.integrations.collators import Collator
from stoker.loader.loader import DataLoader
from stoker.order.position import Position
from stoker.order.sampler import OrderSampler
from stoker.streams.stream import Stream
from stoker.table.chain import Chain, output_of
from stoker.table.table import Table, concat


class TrainerMixin:
    """Use as `class Trainer(stoker.TrainerMixin, transformers.Trainer): pass`.

    Where the Trainer is set up to sample in a way that Stoker lacks, its own loader is used.
    """

    def get_train_dataloader(self: Any) -> Any:
        args, strategy = self.args, _sampling_strategy(self.args)
        dataset, by_length = _as_table(self.train_dataset), None
        known = strategy in ("random", "sequential", "group_by_length")
        is_ungrouped = isinstance(dataset, Stream) or padded_rows.is_packed(dataset)
        if strategy == "group_by_length" and not is_ungrouped:
            known = (by_length := _length_field(self, dataset)) is not None
        if not known or not _can_load(self, dataset, "_get_train_sampler"):
            with _for_own_loader(self, dataset):
                return super().get_train_dataloader()  # type: ignore[misc]
        options: dict[str, Any] = {"by_length": by_length}
        if isinstance(dataset, Stream):  # the Trainer itself refuses one without `max_steps`
            options["num_batches"] = args.max_steps * args.gradient_accumulation_steps
        elif strategy != "sequential":
            options["shuffle"] = True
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
            with _for_own_loader(self, dataset):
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
            with _for_own_loader(self, test_dataset):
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
            position = sampler.share(Position(epoch)).after(num_batches)
        place = {"batch": num_batches, "position": position}
        dataloader.load_state_dict(dataloader.state_dict() | place)
        return dataloader


def _sampling_strategy(args: Any) -> str:
    before_version_5 = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    return getattr(args, "train_sampling_strategy", before_version_5)


def _length_field(trainer: Any, dataset: Any) -> str | None:
    """Return the field to group by, as the Trainer chooses it, or None to leave that to it."""
    inputs = str(getattr(trainer.processing_class, "model_input_names", ["input_ids"])[0])
    column = str(trainer.args.length_column_name)
    if hugging_face.is_dataset(dataset):
        names = dataset.column_names
    elif _is_plain_table(dataset):
        names = dataset.fields
    else:
        return inputs
    if inputs not in names and not isinstance(dataset, Chain):
        return None
    return column if column in names and _is_used(trainer, column) else inputs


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
    args = trainer.args
    dataset, collator = _fit_to_model(trainer, _as_table(dataset), purpose)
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


def _fit_to_model(trainer: Any, dataset: Any, purpose: str) -> tuple[Any, Collator | None]:
    """Return the dataset and the collator, if one is needed, that give the Trainer's batches."""
    is_packed, is_table = padded_rows.is_packed(dataset), _is_plain_table(dataset)
    if is_table and not is_packed:
        dataset = _with_used_fields(trainer, dataset)
    collator = _collator_for(trainer, dataset)
    if is_table and collators.is_default(_given_collator(trainer, dataset)):
        whole = collators.as_default_collator_would(dataset, trainer.model)
        if whole is not None and not is_packed:
            return whole, None
        if whole is not None:
            dataset, collator = whole, collate
    if is_packed:  # its boundaries are needed, even if the model does not take them
        collator = trainer._get_collator_with_removed_columns(collator, description=purpose)
        return dataset, padded_rows.keeping_documents_apart(trainer, collator)
    if hugging_face.is_dataset(dataset):
        return trainer._remove_unused_columns(dataset, description=purpose), collator
    if not is_table:
        collator = trainer._get_collator_with_removed_columns(collator, description=purpose)
    return dataset, collator


def _with_used_fields(trainer: Any, table: Chain) -> Chain:
    if not (used := [name for name in table.fields if _is_used(trainer, name)]):
        raise ValueError(
            f"the model's forward takes none of the fields {listing(table.fields)}. Rename "
            "them with .select, or set remove_unused_columns=False."
        )
    padded_rows.check_renamed_fields(table := table.select(used))
    return table


def _given_collator(trainer: Any, dataset: Any) -> Collator:
    """The Trainer's collator, or the default one where that would have nothing to do but pad."""
    transformers = sys.modules["transformers"]
    only_pads = type(trainer.data_collator) is transformers.DataCollatorWithPadding
    is_idle = only_pads and padded_rows.is_packed(dataset)
    collator: Collator = transformers.default_data_collator if is_idle else trainer.data_collator
    return collator


def _collator_for(trainer: Any, dataset: Any) -> Collator:
    given = _given_collator(trainer, dataset)
    if not _is_plain_table(dataset):
        return given
    collator = collators.for_rows_of_table(given, trainer.model)
    return padded_rows.hiding_padding(dataset, collator, given)


@contextmanager
def _for_own_loader(trainer: Any, dataset: Any) -> Iterator[None]:
    """Have the Trainer's own loader collate the dataset's rows as Stoker's would."""
    given, collator = trainer.data_collator, _collator_for(trainer, dataset := _as_table(dataset))
    if padded_rows.is_packed(dataset):
        collator = padded_rows.keeping_documents_apart(trainer, collator)
    trainer.data_collator = collator
    try:
        yield
    finally:
        trainer.data_collator = given


def _as_table(dataset: Any) -> Any:
    """Return PyTorch's Subset or ConcatDataset of tables as a table, and any other as it is."""
    if type(dataset) is Subset and isinstance(table := _as_table(dataset.dataset), Table):
        return table.subset(dataset.indices)
    if type(dataset) is ConcatDataset:
        parts = list(map(_as_table, dataset.datasets))
        if all(map(_is_plain_table, parts)) and all(x.fields == parts[0].fields for x in parts):
            with suppress(DataError, ValueError):  # as for parts that pad to their longest row
                return concat(parts)
    return dataset


def _is_plain_table(dataset: Any) -> bool:
    return isinstance(dataset, Chain) and output_of(dataset).plain


def _is_used(trainer: Any, name: str) -> bool:
    trainer._set_signature_columns_if_needed()
    return not trainer.args.remove_unused_columns or name in trainer._signature_columns
