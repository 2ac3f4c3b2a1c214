"""Why a detector errs, at IoU 0.5. The error types follow TIDE (Bolya et al., 2020).

Shapes: D detections, G evaluated ground-truth boxes.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from ..layers.boxes import match_boxes
from .detection_matcher import DetectionMatcher, ImageMatch
from .matches import Matches
from .precision_recall import LabeledDetections, compute_precision
from .protocol import IOU_50_INDEX
from .thresholds import compute_threshold_curve, find_operating_point

FALSE_POSITIVE_TYPES = ("classification", "localization", "duplicate", "background")
_CLASSIFICATION, _LOCALIZATION, _DUPLICATE, _BACKGROUND = range(4)
_MATCH_IOU, _BACKGROUND_IOU = 0.5, 0.1
_MAX_LISTED = 20
_CURVE_THRESHOLDS = np.arange(1, 100) / 100


class _ImageErrors(NamedTuple):
    types: np.ndarray  # (D,) index into FALSE_POSITIVE_TYPES; -1 if not a false positive
    gt_indices: np.ndarray  # (D,) of the matched box, or the one that an error is on; otherwise -1


def analyze_errors(
    matcher: DetectionMatcher, images: Sequence[ImageMatch], matches: Matches
) -> dict[str, Any]:
    """Return the `error_analysis` of results.json, which docs/evaluate.md describes.

    Args:
        images: by ascending `image_id`, which is their order in `matches`.
    """
    errors, gt_count = [], 0
    for image in images:
        types, gt_indices = _classify_errors(image, gt_count)
        errors.append(_ImageErrors(types, gt_indices))
        gt_count += int((~image.ground_truth.ignored).sum())
    types, gt_indices = (np.concatenate(arrays) for arrays in zip(*errors, strict=True))
    point = find_operating_point(matches)
    threshold = point.score_threshold if point else 0.5
    is_kept, is_tp = matches.scores >= threshold, matches.true_positives[:, IOU_50_INDEX]
    is_found = np.zeros(gt_count, bool)
    is_found[gt_indices[is_kept & is_tp]] = True
    is_fp = is_kept & (types >= 0)

    misses = {"total": int((~is_found).sum())}
    if matches.has_proposals:
        is_proposed = matches.proposal_ious[:, -1] >= _MATCH_IOU
        misses["never_proposed"] = int((~is_found & ~is_proposed).sum())
        misses["proposed_but_rejected"] = int((~is_found & is_proposed).sum())
    fp_counts = np.bincount(matches.image_indices[is_fp], minlength=len(images))
    fn_counts = np.bincount(matches.gt_image_indices[~is_found], minlength=len(images))
    names = [
        PurePath(matcher.records[x.image_id].get("file_name", str(x.image_id))).name for x in images
    ]
    return {
        "threshold": threshold,
        "ap50_lost": _compute_ap_losses(matches, types, gt_indices),
        "false_positives": {
            name: int((is_kept & (types == index)).sum())
            for index, name in enumerate(FALSE_POSITIVE_TYPES)
        },
        "misses": misses,
        "confusion": _count_confusions(matches, types, gt_indices, is_kept, is_found),
        "threshold_curve": _sample_threshold_curve(matches),
        "images_with_most_errors": [
            {"image": names[i], "false_positives": int(fp_counts[i]), "misses": int(fn_counts[i])}
            for i in np.argsort(-(fp_counts + fn_counts), kind="stable")[:_MAX_LISTED]
            if fp_counts[i] + fn_counts[i]
        ],
        "likely_label_mistakes": _find_label_mistakes(
            images, names, matches, types, gt_indices, is_kept, is_found
        ),
    }


def _classify_errors(image: ImageMatch, gt_offset: int) -> _ImageErrors:
    """`gt_offset` is the index in `Matches` of the image's first evaluated ground-truth box."""
    is_evaluated = ~image.ground_truth.ignored
    gt_boxes, gt_classes = (
        image.ground_truth.boxes[is_evaluated],
        image.ground_truth.classes[is_evaluated],
    )
    is_tp = image.true_positives[:, IOU_50_INDEX]
    is_fp = ~is_tp & ~image.ignored[:, IOU_50_INDEX]
    types, gt_indices = np.where(is_fp, _BACKGROUND, -1), np.full(len(is_fp), -1)
    gt_indices[is_tp] = (is_evaluated.cumsum() - 1)[image.matched_gt_indices[is_tp]]
    if image.boxes is not None and len(gt_boxes) and is_fp.any():
        boxes, classes = image.boxes[is_fp], image.classes[is_fp]
        any_ious, any_indices = _match_boxes(boxes, gt_boxes)
        # Offsetting the boxes by class leaves only the overlaps within a class.
        offset = 2 * max(np.abs(np.nan_to_num(boxes)).max(), np.abs(gt_boxes).max()) + 1.0
        class_ious, class_indices = _match_boxes(
            boxes + offset * classes[:, None].astype(float), gt_boxes + offset * gt_classes[:, None]
        )
        conditions = [
            class_ious >= _MATCH_IOU,
            any_ious >= _MATCH_IOU,
            class_ious >= _BACKGROUND_IOU,
            any_ious >= _BACKGROUND_IOU,  # a wrong class on a wrong box, which is on no object
        ]
        types[is_fp] = np.select(
            conditions, [_DUPLICATE, _CLASSIFICATION, _LOCALIZATION, _LOCALIZATION], _BACKGROUND
        )
        gt_indices[is_fp] = np.select(
            conditions[:3], [class_indices, any_indices, class_indices], -1
        )
    return _ImageErrors(types, np.where(gt_indices < 0, -1, gt_indices + gt_offset))


def _match_boxes(boxes: np.ndarray, gt_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ious, indices = match_boxes(*(torch.from_numpy(x).double()[None] for x in (boxes, gt_boxes)))
    return ious[0].numpy(), indices[0].numpy()


def _compute_ap_losses(
    matches: Matches, types: np.ndarray, gt_indices: np.ndarray
) -> dict[str, float]:
    """Return the AP50 that is gained by correcting each type of error alone."""
    is_tp, is_ignored = matches.true_positives[:, IOU_50_INDEX], matches.ignored[:, IOU_50_INDEX]
    gt_classes, class_count = matches.gt_classes, len(matches.class_names)
    has_gt = np.bincount(gt_classes, minlength=class_count) > 0

    def compute_ap(
        classes: np.ndarray, tp: np.ndarray, ignored: np.ndarray, gt_mask: np.ndarray
    ) -> float:
        detections = LabeledDetections(
            matches.protocol,
            matches.image_indices,
            classes,
            matches.scores,
            tp[:, None],
            ignored[:, None],
            matches.gt_image_indices[gt_mask],
            gt_classes[gt_mask],
        )
        class_aps = compute_precision(detections, class_count)[has_gt, 0].mean(axis=1)
        return float(np.nan_to_num(class_aps, nan=100).mean())  # NaN: all its objects were misses

    all_gt = np.ones(len(gt_classes), bool)
    is_matched = np.isin(np.arange(len(gt_classes)), gt_indices[is_tp])
    ap, losses = compute_ap(matches.classes, is_tp, is_ignored, all_gt), {}
    by_score = np.argsort(-matches.scores, kind="stable")
    for index, name in enumerate(FALSE_POSITIVE_TYPES):
        # The best error on each unmatched object becomes a true positive, and the others go.
        rows = by_score[((types == index) & np.append(~is_matched, False)[gt_indices])[by_score]]
        rows = rows[np.unique(gt_indices[rows], return_index=True)[1]]
        classes, tp = matches.classes.copy(), is_tp.copy()
        classes[rows], tp[rows] = gt_classes[gt_indices[rows]], True
        losses[name] = compute_ap(classes, tp, (is_ignored | (types == index)) & ~tp, all_gt) - ap
    is_detected = np.isin(np.arange(len(gt_classes)), gt_indices)
    return losses | {"missed": compute_ap(matches.classes, is_tp, is_ignored, is_detected) - ap}


def _count_confusions(
    matches: Matches,
    types: np.ndarray,
    gt_indices: np.ndarray,
    is_kept: np.ndarray,
    is_found: np.ndarray,
) -> list[dict[str, Any]]:
    """Return the non-zero cells, the largest first. A class of None stands for no object."""
    is_on_object = is_kept & (matches.true_positives[:, IOU_50_INDEX] | (types == _CLASSIFICATION))
    is_elsewhere = is_kept & (types > _CLASSIFICATION)
    is_missed = ~is_found
    is_missed[gt_indices[is_on_object]] = False
    true_classes = matches.gt_classes[gt_indices[is_on_object]].tolist()
    cells = Counter(zip(true_classes, matches.classes[is_on_object].tolist(), strict=True))
    cells.update((-1, index) for index in matches.classes[is_elsewhere].tolist())
    cells.update((index, -1) for index in matches.gt_classes[is_missed].tolist())
    names = [*matches.class_names.tolist(), None]
    return [
        {"true": names[i], "predicted": names[j], "count": n} for (i, j), n in cells.most_common()
    ]


def _sample_threshold_curve(matches: Matches) -> dict[str, list[float]]:
    curve = compute_threshold_curve(matches)
    indices = np.searchsorted(-curve.scores, -_CURVE_THRESHOLDS, side="right") - 1
    thresholds, indices = _CURVE_THRESHOLDS[indices >= 0], indices[indices >= 0]
    names = "precision", "recall", "f1"
    columns = {name: getattr(curve, name)[indices].round(2).tolist() for name in names}
    return {"threshold": thresholds.tolist(), **columns}


def _find_label_mistakes(
    images: Sequence[ImageMatch],
    file_names: list[str],
    matches: Matches,
    types: np.ndarray,
    gt_indices: np.ndarray,
    is_kept: np.ndarray,
    is_found: np.ndarray,
) -> list[dict[str, Any]]:
    """List the detections that contradict a label, and score above the median true positive."""
    tp_scores = matches.scores[is_kept & matches.true_positives[:, IOU_50_INDEX]]
    is_confident = matches.scores >= (np.median(tp_scores) if len(tp_scores) else np.inf)
    has_other_label = (types == _CLASSIFICATION) & ~np.append(is_found, True)[gt_indices]
    rows = np.flatnonzero(is_confident & (has_other_label | (types == _BACKGROUND)))
    mistakes = []
    for row in heapq.nlargest(_MAX_LISTED, rows.tolist(), key=matches.scores.__getitem__):
        image_index = matches.image_indices[row]
        boxes: Any = images[image_index].boxes
        box = boxes[row - np.searchsorted(matches.image_indices, image_index)]
        label = (
            matches.class_names[matches.gt_classes[gt_indices[row]]]
            if has_other_label[row]
            else None
        )
        mistakes.append(
            {
                "image": file_names[image_index],
                "box": [round(value, 1) for value in box.tolist()],
                "labeled": label and str(label),
                "predicted": str(matches.class_names[matches.classes[row]]),
                "score": round(float(matches.scores[row]), 3),
            }
        )
    return mistakes
