"""The training loader. Its workers deliver whole batches, collated and then pinned."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.data import DatasetFromList, DatasetMapper, MapDataset, build_detection_train_loader
from detectron2.data.build import trivial_batch_collator, worker_init_reset_seed
from detectron2.data.samplers import GroupedBatchSampler, TrainingSampler
from detectron2.data.transforms import AugmentationList
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from torch.utils.data import DataLoader, Sampler

from ..config.adapter import ConfigAdapter
from ..data.jitter import Jitter
from ..data.slicing import TileMapper
from ..modeling.meta_arch.channel_order import ChannelOrderCheck
from ..utils.devices import set_fork_context

# Upstream's loader function takes these, and a `DataLoader` with a batch sampler does not.
_UPSTREAM_ARGUMENTS = {"drop_last", "seed", "single_gpu_batch_size"}


def build_train_loader(
    config: ConfigAdapter, start_iteration: int, collate: Callable[[list[Any]], Any] | None = None
) -> Iterator[Any]:
    """Return the batches from `start_iteration` on, in the order that the seed determines.

    A custom loader function in the config is called as is, and starts at its first batch.

    Args:
        collate: turns a list of records into a batch, in the workers; None keeps the list.
    """
    seed_all_rng(config.seed + comm.get_rank())
    build, arguments = config.get_train_loader_call()
    mapper: Any = arguments.get("mapper")
    if config.jitter:
        _append_jitter(mapper)
    if type(mapper) is DatasetMapper and mapper.recompute_boxes:
        background_mapper = copy.copy(mapper)
        background_mapper.recompute_boxes = False  # it fails on an image without masks
        arguments["mapper"] = functools.partial(_map_record, mapper, background_mapper)
    elif (
        type(mapper) is not DatasetMapper and mapper and isinstance(arguments.get("dataset"), list)
    ):
        ChannelOrderCheck(config.image_format).add_records(
            filter(None, map(mapper, arguments["dataset"]))
        )
    if config.slicing:
        arguments["mapper"] = TileMapper(mapper, config.slicing)
    if (
        build is build_detection_train_loader
        and isinstance(arguments["dataset"], list)
        and not arguments.keys() & _UPSTREAM_ARGUMENTS
    ):
        arguments["collate_fn"] = arguments.get("collate_fn") or collate or trivial_batch_collator
        arguments.setdefault("pin_memory", torch.device(config.device).type == "cuda")
        loader = _build_batch_loader(start_iteration, **arguments)
    else:
        loader = build(**arguments)
    return _iterate_batches(set_fork_context(loader))


def _append_jitter(mapper: Any) -> None:
    """A custom mapper keeps its own augmentation."""
    if type(mapper) is DatasetMapper:
        mapper.augmentations = AugmentationList([*mapper.augmentations.augs, Jitter()])
        # A polygon is not clipped to the crop, so only a bitmask gives a tighter box.
        mapper.recompute_boxes |= (
            mapper.use_instance_mask and mapper.instance_mask_format == "bitmask"
        )


def _map_record(mapper: Any, background_mapper: Any, record: dict[str, Any]) -> Any:
    return (mapper if record.get("annotations") else background_mapper)(record)


def _build_batch_loader(
    start_iteration: int,
    *,
    dataset: list[dict[str, Any]],
    mapper: Callable[[Any], Any] | None,
    total_batch_size: int,
    sampler: Sampler | None = None,
    aspect_ratio_grouping: bool = True,
    **loader_arguments: Any,
) -> DataLoader:
    """The batches of `build_detection_train_loader`, whose workers send single images."""
    groups = [int(aspect_ratio_grouping and r["width"] > r["height"]) for r in dataset]
    batches = GroupedBatchSampler(
        TrainingSampler(len(dataset)) if sampler is None else sampler,
        groups,
        total_batch_size // comm.get_world_size(),
    )
    records = DatasetFromList(dataset, copy=False)
    return DataLoader(
        records if mapper is None else MapDataset(records, mapper),
        batch_sampler=itertools.islice(batches, start_iteration, None),
        worker_init_fn=worker_init_reset_seed,
        **loader_arguments,
    )


def _iterate_batches(loader: Any) -> Iterator[Any]:
    with torch.random.fork_rng(devices=[]):  # starting a loader consumes a random number
        batches = iter(loader)
        first = next(batches)
    yield first
    yield from batches
