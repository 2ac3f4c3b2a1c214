"""Selecting the images with the highest and lowest F1, and laying out their boxes."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..data import read_image
from ..evaluation.detection_matcher import NEAREST_PROPOSAL_LIMIT, ImageMatch
from ..evaluation.matches import PROPOSAL_LIMITS
from ..evaluation.protocol import IOU_50_INDEX
from .recorder import DetectionRecorder
from .rendering import encode_jpeg

_EXAMPLES_PER_GROUP = 4
_MAX_BOXES = 300
_MAX_LABELS = 12


class BoxOverlay(NamedTuple):
    xywh_percent: list[float]  # relative to the image size
    status: str  # the CSS class: "true-positive", "false-positive", "false-negative" or "ignored"
    label: str
    shows_label: bool  # otherwise the label is only a tooltip


class ImageResult(NamedTuple):
    """One image's matches at IoU 0.5, after the score threshold."""

    image: ImageMatch
    gt_matched: np.ndarray  # mask over `image.ground_truth`
    kept_indices: np.ndarray  # the detections that reach the score threshold
    tp_count: int
    fp_count: int
    fn_count: int


@dataclass
class Example:
    file_name: str
    image_uri: str | None  # None if the image file cannot be read
    aspect_ratio: float
    result: ImageResult
    gt_overlays: list[BoxOverlay]
    output_overlays: list[BoxOverlay]
    omitted_box_count: int


def select_examples(
    recorder: DetectionRecorder, score_threshold: float
) -> dict[str, list[Example]]:
    """Select the "Best" and "Worst" images by F1, preferring more boxes in a tie."""
    results = [_evaluate_image(image, score_threshold) for image in recorder.images]
    results = [result for result in results if result.tp_count + result.fp_count + result.fn_count]

    def get_sort_key(result: ImageResult) -> tuple[float, int]:
        error_count = result.fp_count + result.fn_count
        return error_count / (2 * result.tp_count + error_count), error_count - result.tp_count

    results.sort(key=get_sort_key)
    best_count = min((len(results) + 1) // 2, _EXAMPLES_PER_GROUP)
    best = [result for result in results[:best_count] if result.tp_count]
    worst = results[len(best) :][::-1][:_EXAMPLES_PER_GROUP]
    worst = [result for result in worst if result.fp_count or result.fn_count]
    return {
        name: [_build_example(recorder, result) for result in group]
        for name, group in (("Best", best), ("Worst", worst))
        if group
    }


def _evaluate_image(image: ImageMatch, score_threshold: float) -> ImageResult:
    gt_evaluated = ~image.ground_truth.ignored
    gt_matched = np.zeros_like(gt_evaluated)
    if image.boxes is None:
        column = PROPOSAL_LIMITS.index(NEAREST_PROPOSAL_LIMIT)
        gt_matched[gt_evaluated] = image.proposal_ious[:, column] >= 0.5
    kept_indices = np.flatnonzero(image.scores >= score_threshold)
    is_tp = image.true_positives[kept_indices, IOU_50_INDEX]
    is_fp = ~is_tp & ~image.ignored[kept_indices, IOU_50_INDEX]
    gt_matched[image.matched_gt_indices[kept_indices[is_tp]]] = True
    return ImageResult(
        image,
        gt_matched,
        kept_indices,
        tp_count=int(gt_matched.sum()),
        fp_count=int(is_fp.sum()),
        fn_count=int((gt_evaluated & ~gt_matched).sum()),
    )


def _build_example(recorder: DetectionRecorder, result: ImageResult) -> Example:
    image, ground_truth = result.image, result.image.ground_truth
    record, class_names = recorder.matcher.records[image.image_id], recorder.matcher.class_names
    image_uri, size_wh = _encode_thumbnail(record)
    gt_statuses = _get_statuses(ground_truth.ignored, result.gt_matched, "false-negative")
    gt_labels = [class_names[class_index] for class_index in ground_truth.classes]
    if image.boxes is None:
        boxes = image.nearest_proposals
        is_tp = result.gt_matched[~ground_truth.ignored][: len(boxes)]
        is_ignored, labels = np.zeros_like(is_tp), [""] * len(boxes)
    else:
        indices = result.kept_indices
        boxes = image.boxes[indices]
        is_tp = image.true_positives[indices, IOU_50_INDEX]
        is_ignored = image.ignored[indices, IOU_50_INDEX]
        labels = [f"{class_names[image.classes[i]]} {image.scores[i]:.2f}" for i in indices]
    statuses = _get_statuses(is_ignored, is_tp, "false-positive")
    return Example(
        file_name=PurePath(record.get("file_name", str(image.image_id))).name,
        image_uri=image_uri,
        aspect_ratio=size_wh[0] / size_wh[1],
        result=result,
        gt_overlays=_build_overlays(ground_truth.boxes, gt_statuses, gt_labels, size_wh),
        output_overlays=_build_overlays(boxes, statuses, labels, size_wh),
        omitted_box_count=sum(max(len(b) - _MAX_BOXES, 0) for b in (ground_truth.boxes, boxes)),
    )


def _get_statuses(is_ignored: np.ndarray, is_tp: np.ndarray, error_status: str) -> np.ndarray:
    return np.select([is_ignored, is_tp], ["ignored", "true-positive"], error_status)


def _encode_thumbnail(record: dict[str, Any]) -> tuple[str | None, tuple[int, int]]:
    """Return a downscaled JPEG as a data URI, and the original (width, height)."""
    try:
        image = Image.fromarray(read_image(record["file_name"]))
    except (KeyError, OSError, ValueError):  # an unreadable image must not prevent the report
        return None, (record.get("width", 1), record.get("height", 1))
    size_wh = image.size
    return encode_jpeg(image), size_wh


def _build_overlays(
    boxes: np.ndarray, statuses: np.ndarray, labels: list[str], size_wh: tuple[int, int]
) -> list[BoxOverlay]:
    """Return overlays in drawing order. Errors are on top, and have priority under `_MAX_BOXES`."""
    corners = (100 * boxes / (size_wh * 2)).clip(0, 100)
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2)
    is_error = np.isin(statuses, ["false-positive", "false-negative"])
    order = np.argsort(~is_error, kind="stable")
    order = order[np.isfinite(xywh[order]).all(axis=1)][:_MAX_BOXES]
    label_count = len(order) if len(order) <= _MAX_LABELS else min(int(is_error.sum()), _MAX_LABELS)
    return [
        BoxOverlay(xywh[index].tolist(), str(statuses[index]), labels[index], rank < label_count)
        for rank, index in enumerate(order)
    ][::-1]
