"""Matching COCO-format boxes, masks and keypoints in each of COCO's area ranges.

Shapes: D detections, G ground-truth instances, K keypoints.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO

from ..data.coco_export import is_ignored
from .ground_truth import is_crowd
from .matching import find_candidate_pairs, match_detections, rank_detections
from .precision_recall import LabeledDetections
from .protocol import AREA_RANGES, is_in_area_range

Annotation = dict[str, Any]  # a ground-truth annotation or a detection, in COCO format


class COCOMatcher:
    """Matches the detections of one task, with the same result as `COCOeval.evaluate`.

    In addition, an annotation marked "difficult" follows Pascal VOC's rule: it is ignored, as is
    every detection that reaches the IoU threshold with it. Unlike with a crowd region, a small
    detection inside it is a false positive.

    Args:
        coco: the result of `load_coco_ground_truth`.
        task: "bbox", "segm" or "keypoints".
        max_detections: the number of detections to evaluate per image and class.
        keypoint_sigmas: (K,) OKS sigmas; used only by the "keypoints" task.
    """

    def __init__(
        self, coco: COCO, task: str, max_detections: int, keypoint_sigmas: Sequence[float] = ()
    ) -> None:
        self._coco, self._task, self._max_detections = coco, task, max_detections
        self._keypoint_sigmas = np.array(keypoint_sigmas)
        # COCO does not evaluate the keypoints of small instances.
        self._range_names = [name for name in AREA_RANGES if (task, name) != ("keypoints", "s")]
        self.class_indices = {category_id: i for i, category_id in enumerate(sorted(coco.cats))}

    def __call__(
        self, detections_by_image: Mapping[int | str, list[Annotation]]
    ) -> dict[str, LabeledDetections]:
        """Match every ground-truth image, and return the result for each key of `AREA_RANGES`."""
        arrays: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for image_index, image_id in enumerate(sorted(self._coco.imgs)):
            annotations = self._coco.imgToAnns[image_id]
            annotations = [a for a in annotations if a["category_id"] in self.class_indices]
            detections = detections_by_image.get(image_id, [])
            for name, fields in self._match_image(image_index, detections, annotations).items():
                for field, values in fields.items():
                    arrays[name][field].append(values)
        return {
            name: LabeledDetections("coco", **{k: np.concatenate(v) for k, v in fields.items()})
            for name, fields in arrays.items()
        }

    def _match_image(
        self, image_index: int, detections: list[Annotation], annotations: list[Annotation]
    ) -> dict[str, dict[str, np.ndarray]]:
        """Return the array fields of `LabeledDetections` for each area range."""
        scores = np.array([detection["score"] for detection in detections], float)
        classes, gt_classes = self._get_classes(detections), self._get_classes(annotations)
        order = rank_detections(scores, classes, self._max_detections)
        detections, scores, classes = [detections[i] for i in order], scores[order], classes[order]
        image_indices = np.full(len(order), image_index, np.int32)
        gt_image_indices = np.full(len(annotations), image_index, np.int32)

        def compute_ious(indices: np.ndarray, gt_indices: np.ndarray) -> np.ndarray:
            class_detections = [detections[i] for i in indices]
            return self._compute_ious(class_detections, [annotations[i] for i in gt_indices])

        pairs = find_candidate_pairs(classes, gt_classes, compute_ious)
        areas = self._compute_areas(detections)
        gt_areas = np.array([annotation["area"] for annotation in annotations], float)
        gt_reusable = np.array([is_ignored(annotation) for annotation in annotations], bool)
        gt_evaluated = ~gt_reusable
        if self._task == "keypoints":
            gt_evaluated &= np.array([a["num_keypoints"] > 0 for a in annotations], bool)

        fields_by_range = {}
        for name in self._range_names:
            gt_mask = gt_evaluated & is_in_area_range(gt_areas, name)
            labels = match_detections(pairs, ~gt_mask, gt_reusable, ~is_in_area_range(areas, name))
            fields_by_range[name] = {
                "image_indices": image_indices,
                "classes": classes,
                "scores": scores,
                "true_positives": labels.true_positives,
                "ignored": labels.ignored,
                "gt_image_indices": gt_image_indices[gt_mask],
                "gt_classes": gt_classes[gt_mask],
            }
        return fields_by_range

    def _get_classes(self, annotations: list[Annotation]) -> np.ndarray:
        return np.array([self.class_indices[a["category_id"]] for a in annotations], np.int32)

    def _compute_areas(self, detections: list[Annotation]) -> np.ndarray:
        if self._task == "segm":
            return np.array([mask_utils.area(d["segmentation"]) for d in detections], float)
        return np.array([d["bbox"][2] * d["bbox"][3] for d in detections], float)

    def _compute_ious(
        self, detections: list[Annotation], annotations: list[Annotation]
    ) -> np.ndarray:
        if self._task == "keypoints":
            return compute_oks(detections, annotations, self._keypoint_sigmas)
        if self._task == "segm":
            regions = [detection["segmentation"] for detection in detections]
            gt_regions = [self._coco.annToRLE(annotation) for annotation in annotations]
        else:
            regions = [detection["bbox"] for detection in detections]
            gt_regions = [annotation["bbox"] for annotation in annotations]
        return mask_utils.iou(regions, gt_regions, [int(is_crowd(a)) for a in annotations])


def compute_oks(
    detections: list[Annotation], annotations: list[Annotation], sigmas: np.ndarray
) -> np.ndarray:
    """Return the (D, G) object keypoint similarity, as `COCOeval.computeOks` defines it."""
    points = np.reshape([d["keypoints"] for d in detections], (len(detections), -1, 3))[..., :2]
    similarities = np.empty((len(detections), len(annotations)))
    for gt_index, annotation in enumerate(annotations):
        gt_keypoints = np.reshape(annotation["keypoints"], (-1, 3))
        is_labeled = gt_keypoints[:, 2] > 0
        if is_labeled.any():
            offsets = points - gt_keypoints[:, :2]
        else:  # use the distance to the box, extended by its own size on each side
            top_left, size = np.reshape(annotation["bbox"], (2, 2))
            offsets = points - points.clip(top_left - size, top_left + 2 * size)
            is_labeled[:] = True
        squared_distances = (offsets**2).sum(axis=2)  # (D, K)
        errors = squared_distances / (2 * sigmas) ** 2 / (annotation["area"] + np.spacing(1)) / 2
        similarities[:, gt_index] = np.exp(-errors[:, is_labeled]).mean(axis=1)
    return similarities
