"""Deriving the settings that the user did not give from the dataset and the device."""

import dataclasses
import random

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm

from ..checkpoint.file_names import CONFIG_FILE, RECORD_FILE
from ..checkpoint.safe_loading import iter_config_items, read_yaml
from ..checkpoint.weights import find_local_checkpoint
from ..data import DatasetSummary
from ..data.slicing import Slicing
from ..data.splits import RegisteredSplits
from ..modeling.backbone.imagenet import SCHEME
from ..utils.checks import check_int_range, check_range
from ..utils.devices import resolve_device, select_worker_count
from . import heuristics
from .adapter import ConfigAdapter
from .backbone_selection import configure_backbone
from .recipe import apply_recipe, configure_jitter, uses_recipe
from .settings import Settings, get_max_edge_length


def configure_device(config: ConfigAdapter, previous_device: str | None = None) -> None:
    """Select the device and the number of loader workers.

    Args:
        previous_device: the device that a stored run was trained on. A run that moves between a
            CPU and a GPU gets the default precision of its new device.
    """
    is_explicit = Settings.device in config.explicit_settings
    config.device = resolve_device(config.device if is_explicit else None)
    for setting in Settings.train_worker_count, Settings.test_worker_count:
        config.set_default(setting, select_worker_count(config.device))
    if previous_device is not None and (previous_device != "cpu") != _is_gpu(config):
        config.set_default(Settings.amp_enabled, _is_gpu(config))


def configure_training(
    config: ConfigAdapter, splits: RegisteredSplits, slice: bool | None = None
) -> list[str]:
    """Complete the config of a new run. `train`, `inspect` and `compare` all call this.

    It sets the datasets, class count, backbone, seed, precision, schedule, input size, DFPN
    stride and top-k limits. Call `configure_device` first.

    Args:
        slice: whether to slice the images. None: if resizing would make the objects tiny.
    Returns:
        Warnings about explicit settings that limit recall.
    """
    summary, class_count = splits.train_summary, len(splits.classes)
    config.train_datasets, config.test_datasets = splits.train_name, splits.eval_name
    config.set_default(Settings.num_classes, class_count)
    if config.num_classes not in (None, class_count):
        raise ValueError(
            f"{config.keys[Settings.num_classes]} is {config.num_classes}, but the dataset has "
            f"{class_count} classes. Omit the key to set it from the dataset."
        )
    if config.roi_heads_name == "SVMROIHeads":  # a refitted run's config; its SVMs cannot train
        config.roi_heads_name = "ERPNROIHeads"
    configure_backbone(config)
    config.set_default(Settings.seed, heuristics.DEFAULT_SEED)
    config.set_default(Settings.amp_enabled, _is_gpu(config))
    config.set_default(Settings.filter_empty, False)  # background images teach what is no object
    _configure_schedule(config, count_train_images(config, summary))
    config.slicing = slicing = _select_slicing(config, summary, slice)
    if slicing:  # the heuristics below see each box in a tile
        summary = dataclasses.replace(
            summary, box_image_sizes_wh=np.full_like(summary.box_image_sizes_wh, slicing.tile_size)
        )
        _configure_input_size(config, round(slicing.scale * slicing.tile_size))
    else:
        _configure_input_size(config, heuristics.select_short_edge(_is_gpu(config), summary))
    _configure_stride(config, summary)
    _configure_masks_and_keypoints(config, splits.train_name)
    return configure_topk_limits(
        config,
        count_max_boxes(config, splits.train_name, splits.eval_name)
        if slicing
        else splits.max_boxes_per_image,
    )


def count_max_boxes(config: ConfigAdapter, *dataset_names: str) -> int:
    """Return the largest number of boxes in one input of the model: an image, or a tile."""
    records = (record for name in dataset_names for record in DatasetCatalog.get(name))
    if config.slicing:
        return max(map(config.slicing.count_boxes_per_tile, records))
    return max(sum(not a.get("iscrowd") for a in record["annotations"]) for record in records)


def count_train_images(config: ConfigAdapter, summary: DatasetSummary) -> int:
    """Return the number of images in `summary` that the training loader keeps."""
    return summary.image_count - (0 if config.filter_empty is False else summary.empty_image_count)


def configure_topk_limits(config: ConfigAdapter, max_boxes_per_image: int) -> list[str]:
    """Increase the proposal and detection limits for crowded images.

    Returns:
        A warning for each explicit limit below `max_boxes_per_image`.
    """
    warnings = []
    for setting, minimum in heuristics.compute_min_topk_limits(max_boxes_per_image).items():
        if (limit := config.get_value(setting)) is None:
            continue
        config.set_default(setting, max(limit, minimum))
        if setting in config.explicit_settings and limit < max_boxes_per_image:
            warnings.append(
                f"{config.keys[setting]} is {limit}, but an image has {max_boxes_per_image} boxes."
            )
    return warnings


def resolve_seed(config: ConfigAdapter) -> None:
    """Replace Detectron2's "random seed" value with an actual seed, which the run records."""
    if config.seed is None or config.seed < 0:
        config.seed = comm.all_gather(random.SystemRandom().randrange(2**31))[0]


def _is_gpu(config: ConfigAdapter) -> bool:
    return config.device != "cpu"


def _configure_schedule(config: ConfigAdapter, image_count: int) -> None:
    is_gpu = _is_gpu(config)
    config.set_default(
        Settings.batch_size, heuristics.select_batch_size(is_gpu, comm.get_world_size())
    )
    check_int_range(config.keys[Settings.batch_size], config.batch_size)
    check_range(config.keys[Settings.learning_rate], config.learning_rate, 0, above=True)
    config.set_default(
        Settings.max_iter, heuristics.select_max_iter(is_gpu, image_count, config.batch_size)
    )
    if uses_recipe(config):
        apply_recipe(config)
        configure_jitter(config, image_count)
    else:
        # A config below the COCO learning rate, such as the paper preset, diverges at a higher one.
        learning_rate = heuristics.select_learning_rate(config.batch_size)
        config.set_default(Settings.learning_rate, min(learning_rate, config.learning_rate))
    config.set_default(Settings.warmup_fraction, heuristics.select_warmup_fraction(config.max_iter))
    config.set_default(Settings.milestone_fractions, heuristics.MILESTONE_FRACTIONS)


def _select_slicing(
    config: ConfigAdapter, summary: DatasetSummary, slice: bool | None
) -> Slicing | None:
    """A size that the user gave is that of a tile with `slice`, and otherwise prevents slicing."""
    sizes = [
        config.get_value(s)
        for s in (Settings.min_size_train, Settings.min_size_test)
        if s in config.explicit_settings
    ]
    default_edge = heuristics.get_default_short_edge(_is_gpu(config))
    if slice is False or (
        slice is None and (sizes or not heuristics.needs_slicing(summary, default_edge))
    ):
        return None
    if not config.supports_slicing():
        if slice:
            raise ValueError(
                "--slice needs a detector of only boxes, and Detectron2's DatasetMapper."
            )
        return None
    return heuristics.select_slicing(
        summary, (sizes and get_max_edge_length(sizes[0])) or default_edge
    )


def _configure_input_size(config: ConfigAdapter, short_edge: int) -> None:
    """An explicit size for training or for testing applies to both."""
    for setting in Settings.min_size_test, Settings.min_size_train:
        if setting in config.explicit_settings and config.get_value(setting) is not None:
            short_edge = get_max_edge_length(config.get_value(setting))
    if Settings.min_size_train not in config.explicit_settings:
        config.min_size_train, config.min_size_train_sampling = (short_edge,), "choice"
    config.set_default(Settings.min_size_test, short_edge)
    for max_size, min_size in (
        (Settings.max_size_train, config.min_size_train),
        (Settings.max_size_test, config.min_size_test),
    ):
        if min_size:
            long_edge = get_max_edge_length(min_size) * heuristics.MAX_ASPECT_RATIO
            config.set_default(max_size, int(long_edge))


def _configure_stride(config: ConfigAdapter, summary: DatasetSummary) -> None:
    """Select a finer stride for tiny objects. A trained detector keeps its run's stride."""
    settings = Settings.fuse_stride, Settings.out_stride
    if (
        config.backbone_name != "DFPN"
        or config.explicit_settings.intersection(settings)
        or {config.fuse_stride, config.out_stride} != {heuristics.DEFAULT_STRIDE}
    ):
        return
    if not config.weights or config.weights.startswith(SCHEME):
        short_edge = get_max_edge_length(config.min_size_train)
        if short_edge and config.max_size_train:
            stride = heuristics.select_stride(summary, short_edge, config.max_size_train)
            config.fuse_stride = config.out_stride = stride
    elif (path := find_local_checkpoint(config.weights)) and path.with_name(RECORD_FILE).is_file():
        config_path = path.with_name(CONFIG_FILE)
        stored = dict(iter_config_items(read_yaml(config_path), config_path))
        for setting in settings:
            config.set_value(setting, stored.get(config.keys[setting], heuristics.DEFAULT_STRIDE))


def _configure_masks_and_keypoints(config: ConfigAdapter, dataset_name: str) -> None:
    """Check that the dataset has the annotations that the heads need, and match their format."""
    heads = {"segmentation": config.mask_on, "keypoints": config.keypoint_on}
    required_fields = [field for field, is_enabled in heads.items() if is_enabled]
    if not required_fields:
        return
    annotations = []
    for record in DatasetCatalog.get(dataset_name):
        for annotation in filter(lambda a: not a.get("iscrowd"), record["annotations"]):
            for field in filter(lambda name: name not in annotation, required_fields):
                raise ValueError(
                    f'The model trains on "{field}", but an annotation of {record["file_name"]} '
                    "has none."
                )
            annotations.append(annotation)
    if config.mask_on and any(isinstance(a["segmentation"], dict) for a in annotations):
        config.set_default(Settings.mask_format, "bitmask")
    if config.keypoint_on:
        if not MetadataCatalog.get(dataset_name).get("keypoint_names"):
            raise ValueError('The model has a keypoint head, but no category lists "keypoints".')
        config.set_default(Settings.num_keypoints, len(annotations[0]["keypoints"]) // 3)
