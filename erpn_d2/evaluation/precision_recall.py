"""Precision and recall from matches, optionally with a weight for each image.

An integer weight is equivalent to that many copies of the image, so one row of weights is one
bootstrap resample.

Shapes: I images, D detections, G evaluated ground-truth instances, C classes, T IoU thresholds,
P recall thresholds, R rows of image weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional as F

from .protocol import IOU_THRESHOLDS, RECALL_THRESHOLDS

_CHUNK_SIZE = 2**19  # elements per intermediate array; bounds memory on large datasets


@dataclass(frozen=True, eq=False)
class LabeledDetections:
    """The matched detections of a dataset, as flat arrays.

    Detections are sorted by image id, which is how COCO breaks ties between equal scores.
    """

    protocol: str  # a key of RECALL_THRESHOLDS
    image_indices: np.ndarray  # (D,)
    classes: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    true_positives: np.ndarray  # (D, T) bool
    ignored: np.ndarray  # (D, T) bool: neither a true positive nor a false positive
    gt_image_indices: np.ndarray  # (G,)
    gt_classes: np.ndarray  # (G,)


def compute_precision(detections: LabeledDetections, class_count: int) -> np.ndarray:
    """Return (C, T, P) interpolated precision in percent; NaN for a class without ground truth."""
    shape = class_count, len(IOU_THRESHOLDS), len(RECALL_THRESHOLDS[detections.protocol])
    precision = np.full(shape, np.nan)
    last_image_index = np.append(detections.image_indices, detections.gt_image_indices).max(
        initial=0
    )
    for class_index, _, chunk in _iter_precision(detections, np.ones((1, last_image_index + 1))):
        precision[class_index] = chunk[0]
    return precision


def compute_average_precision(
    detections: LabeledDetections, image_weights: np.ndarray
) -> np.ndarray:
    """Compute AP, averaged over the classes with ground truth, for (R, I) `image_weights`.

    Returns:
        (R, T) AP in percent; NaN for a row without ground truth.
    """
    ap_sums = np.zeros((len(image_weights), len(IOU_THRESHOLDS)))
    class_counts = np.zeros_like(ap_sums)
    for _, rows, chunk in _iter_precision(detections, np.asarray(image_weights, np.float32)):
        class_ap = chunk.mean(axis=2)
        ap_sums[rows] += np.nan_to_num(class_ap)
        class_counts[rows] += ~np.isnan(class_ap)
    return _divide_or_nan(ap_sums, class_counts)


def compute_recall(
    matched_ious: np.ndarray,
    gt_image_indices: np.ndarray | None = None,
    image_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Compute proposal recall at each IoU threshold.

    Args:
        matched_ious: (G,) IoU of each ground-truth box with its matched proposal.
        gt_image_indices: (G,) image of each box; needed only with `image_weights`.
        image_weights: (R, I) weights.

    Returns:
        (T,) recall in percent, or (R, T) with `image_weights`; NaN without ground truth.
    """
    is_recalled = matched_ious[:, None] >= IOU_THRESHOLDS.astype(np.float32)
    # (G, T + 1): the last column sums to the number of ground-truth boxes.
    indicators = np.column_stack([is_recalled, np.ones(len(matched_ious), bool)])
    if image_weights is None or gt_image_indices is None:
        counts = indicators.sum(axis=0)
    else:
        image_count = image_weights.shape[1]
        image_counts = [np.bincount(gt_image_indices, row, image_count) for row in indicators.T]
        counts = image_weights @ np.stack(image_counts, axis=1)
    return _divide_or_nan(100 * counts[..., :-1], counts[..., -1:])


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _iter_precision(
    detections: LabeledDetections, image_weights: np.ndarray
) -> Iterator[tuple[int, slice, np.ndarray]]:
    """Yield a class with ground truth, a slice of the weight rows and its (rows, T, P) precision.

    Precision is computed in the dtype of `image_weights`.
    """
    recall_thresholds = RECALL_THRESHOLDS[detections.protocol]
    order = np.lexsort((-detections.scores, detections.classes))
    sorted_classes = detections.classes[order]
    weights = np.ascontiguousarray(image_weights.T)  # (I, R)
    for class_index in np.unique(detections.gt_classes):
        start, stop = np.searchsorted(sorted_classes, [class_index, class_index + 1])
        ranked = order[start:stop]
        image_indices = detections.image_indices[ranked]
        true_positives, evaluated = detections.true_positives[ranked], ~detections.ignored[ranked]
        gt_images = detections.gt_image_indices[detections.gt_classes == class_index]
        gt_counts = _compute_prefix_sums(weights, gt_images, np.array([len(gt_images)]))[:, 0]
        rows_per_chunk = max(_CHUNK_SIZE // max(len(gt_images), len(recall_thresholds)), 1)
        for first_row in range(0, len(image_weights), rows_per_chunk):
            rows = slice(first_row, first_row + rows_per_chunk)
            min_tp_counts = _compute_min_tp_counts(gt_counts[rows], recall_thresholds)
            chunk_weights = np.ascontiguousarray(weights[:, rows])
            curves = [
                _interpolate_precision(chunk_weights, image_indices[mask], tp[mask], min_tp_counts)
                for tp, mask in zip(true_positives.T, evaluated.T, strict=True)
            ]
            chunk = 100 * np.stack(curves, axis=1).astype(float)
            chunk[gt_counts[rows] == 0] = np.nan
            yield int(class_index), rows, chunk


def _compute_prefix_sums(
    weights: np.ndarray, image_indices: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Sum (I, R) `weights` over `image_indices[:end]` for each of E ascending `ends`; (R, E).

    `embedding_bag` avoids materializing an (R, len(image_indices)) array, but its call overhead
    dominates for a single row.
    """
    if weights.shape[1] == 1:
        return weights[image_indices, 0].cumsum()[None, ends - 1]
    indices = torch.from_numpy(image_indices[: ends[-1]]).long()
    offsets = torch.from_numpy(np.append(0, ends[:-1]))
    segment_sums = F.embedding_bag(indices, torch.from_numpy(weights), offsets, mode="sum")
    return segment_sums.T.contiguous().cumsum(dim=1).numpy()


def _compute_min_tp_counts(gt_counts: np.ndarray, recall_thresholds: np.ndarray) -> np.ndarray:
    """Return (R, P): the smallest `tp_count` with `tp_count / gt_count >= threshold` in float64."""
    denominators = gt_counts.clip(min=1).astype(float)[:, None]
    tp_counts = np.floor(recall_thresholds * denominators)
    return (tp_counts + (tp_counts / denominators < recall_thresholds)).astype(gt_counts.dtype)


def _interpolate_precision(
    weights: np.ndarray,
    image_indices: np.ndarray,
    true_positives: np.ndarray,
    min_tp_counts: np.ndarray,
) -> np.ndarray:
    """Return (R, P): the highest precision with at least `min_tp_counts` true positives.

    Precision peaks only at true positives, so it is computed only at their ranks.
    """
    tp_ranks = np.flatnonzero(true_positives)
    if not len(tp_ranks):
        return np.zeros_like(min_tp_counts)
    tp_counts = _compute_prefix_sums(weights, image_indices[tp_ranks], np.arange(len(tp_ranks)) + 1)
    # The last column stays 0, for the recall thresholds that are not reached.
    precision = np.zeros((len(tp_counts), len(tp_ranks) + 1), tp_counts.dtype)
    detection_counts = _compute_prefix_sums(weights, image_indices, tp_ranks + 1)
    precision[:, :-1] = tp_counts / detection_counts.clip(min=1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    indices = torch.searchsorted(torch.from_numpy(tp_counts), torch.from_numpy(min_tp_counts))
    return envelope[np.arange(len(envelope))[:, None], indices.numpy()]
