"""Inspecting a dataset, and the settings that training would select for it."""

import difflib
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.layers import ShapeSpec

from ..config.auto_config import configure_device, configure_training
from ..config.loading import load_config
from ..data import DatasetSummary, summarize
from ..data.splits import DatasetSource
from ..modeling import FittedAnchorGenerator
from ..utils.files import PathLike
from ..utils.text import format_count, format_examples
from .evaluation import compute_input_scales
from .summary import summarize_data, summarize_schedule

_MAX_BOXES = 100_000
_RARE_BOX_COUNT, _RARE_FRACTION = 5, 0.1  # a rare class is below both; relative to the largest
_MAX_RARE_CLASSES = 20
# (15, 2) widths and heights in Detectron2's Faster R-CNN FPN: five sizes in three aspect ratios.
_FPN_ANCHOR_SHAPES = np.array(
    [
        (size / ratio**0.5, size * ratio**0.5)
        for size in 2 ** np.arange(5, 10)
        for ratio in (0.5, 1, 2)
    ]
)


@dataclass
class Inspection:
    """The result of `inspect_dataset`."""

    splits: dict[str, DatasetSummary]
    training_summary: dict[str, str]  # what `train` would do by default
    anchor_ious: dict[str, np.ndarray]  # for each set of anchors, (K,) best IoUs of the boxes
    warnings: list[str]  # about rare classes, and images that training excludes


def inspect_dataset(data: PathLike) -> Inspection:
    """Summarize each split of the dataset at `data`, and measure its anchor coverage."""
    dataset = DatasetSource(data)
    summaries = {split: summarize(name) for split, name in dataset.dataset_names.items()}
    try:
        splits = dataset.register_splits(dataset.resolve_splits())
    except ValueError as error:
        return Inspection(summaries, {"Cannot train": str(error)}, {}, [])
    config = load_config()
    configure_device(config)
    configure_training(config, splits)

    summary = splits.train_summary
    box_sizes = summary.box_sizes_wh * compute_input_scales(config, summary)
    box_sizes = box_sizes[:: summary.box_count // _MAX_BOXES + 1]
    anchor_generator = FittedAnchorGenerator(config.cfg, [ShapeSpec(stride=config.out_stride)])
    anchor_generator.fit(torch.from_numpy(box_sizes))
    anchor_shapes = {
        "Fitted": anchor_generator.shapes.reshape(-1, 2).numpy(),
        "Faster R-CNN FPN": _FPN_ANCHOR_SHAPES,
    }
    return Inspection(
        summaries,
        summarize_data(config, splits) | summarize_schedule(config),
        {name: compute_best_ious(box_sizes, shapes) for name, shapes in anchor_shapes.items()},
        [*splits.warnings, *describe_rare_classes(summary.box_counts_by_class)],
    )


def describe_rare_classes(box_counts: dict[str, int]) -> list[str]:
    """Return a warning for each class with almost no training boxes, the rarest first."""
    limit = min(_RARE_BOX_COUNT, max(box_counts.values()) * _RARE_FRACTION)
    rare_names = sorted(
        (n for n in box_counts if box_counts[n] <= limit), key=box_counts.__getitem__
    )
    common_names = {name.lower(): name for name, count in box_counts.items() if count > limit}
    warnings = []
    for name in rare_names[:_MAX_RARE_CLASSES]:
        matches = difflib.get_close_matches(name.lower(), common_names, n=1, cutoff=0.65)
        boxes = format_count(box_counts[name], "training box", "training boxes")
        warnings.append(
            f"The class {name!r} has {boxes}, too few to learn it."
            + (f" Is it a misspelling of {common_names[matches[0]]!r}?" if matches else "")
        )
    if other_names := rare_names[_MAX_RARE_CLASSES:]:
        warnings.append(f"These classes are rare too: {format_examples(other_names)}")
    return warnings


def compute_best_ious(box_sizes: np.ndarray, anchor_shapes: np.ndarray) -> np.ndarray:
    """Compute each box's highest IoU with a concentric anchor.

    Args:
        box_sizes: (K, 2) widths and heights.
        anchor_shapes: (A, 2) widths and heights.
    Returns:
        (K,) IoUs.
    """
    intersections = np.minimum(box_sizes[:, None], anchor_shapes).prod(axis=2)
    unions = box_sizes.prod(axis=1)[:, None] + anchor_shapes.prod(axis=1) - intersections
    return (intersections / unions).max(axis=1)
