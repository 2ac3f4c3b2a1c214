"""The evaluator of proposal recall."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from ..utils.checks import check_int_range
from .ground_truth import GroundTruth, load_records_by_id
from .matching import compute_proposal_ious, match_proposals
from .precision_recall import compute_recall
from .protocol import AREA_RANGES, IOU_THRESHOLDS, is_in_area_range

_DEFAULT_LIMITS = (10, 100, 300, 1000)

_Group = str | int  # a key of AREA_RANGES, or a class index


class ProposalRecallEvaluator(DatasetEvaluator):
    """Computes the recall in percent of each output's top k "proposals".

    The result has these metrics under "proposal_recall":
        AR@k                  recall averaged over IoU 0.50, 0.55, ..., 0.95
        ARs@k, ARm@k, ARl@k   AR of small, medium and large boxes
        AR@k-CLASS            AR of one class
        Recall@k-IoU0.50 ...  recall at one IoU threshold

    A proposal matches at most one ground-truth box. Crowd and difficult boxes are ignored. A class
    or area range without ground truth gives NaN.

    Args:
        dataset_name: a registered dataset.
        limits: the values of k. Default: 10, 100, 300 and 1000, plus twice the largest number of
            boxes in an image if that number exceeds 1000.
    """

    def __init__(self, dataset_name: str, limits: Sequence[int] | None = None) -> None:
        self._records = load_records_by_id(dataset_name)
        self._class_names = MetadataCatalog.get(dataset_name).get("thing_classes", [])
        self._limits = list(limits or _DEFAULT_LIMITS)
        gt_counts = (len(record.get("annotations", [])) for record in self._records.values())
        if not limits and (max_gt_count := max(gt_counts, default=0)) > max(_DEFAULT_LIMITS):
            self._limits.append(2 * max_gt_count)
        for limit in self._limits:
            check_int_range("limits", limit)
        self.reset()

    def reset(self) -> None:
        # For each image and group: the (boxes, limits) IoUs with the matched proposals.
        self._matched_ious: list[dict[_Group, np.ndarray]] = []

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            if "proposals" not in output:
                raise ValueError(
                    'The model\'s output has no "proposals". Set MODEL.META_ARCHITECTURE to '
                    "RCNNWithProposals or ProposalNetwork; both load GeneralizedRCNN checkpoints."
                )
            ground_truth = GroundTruth.from_record(self._records[record["image_id"]])
            self._matched_ious.append(self._match_image(ground_truth, output["proposals"]))

    def evaluate(self) -> dict[str, dict[str, float]]:
        images = list(itertools.chain(*comm.gather(self._matched_ious)))
        if not comm.is_main_process():
            return {}
        ious_by_group = defaultdict(list)
        for image in images:
            for group, matched_ious in image.items():
                ious_by_group[group].append(matched_ious)

        def compute_group_recall(group: _Group, limit: int) -> np.ndarray:
            column = self._limits.index(limit)
            arrays = (matched_ious[:, column] for matched_ious in ious_by_group[group])
            return compute_recall(np.concatenate([np.empty(0, np.float32), *arrays]))

        results = {}
        for range_name, limit in itertools.product(AREA_RANGES, self._limits):
            results[f"AR{range_name}@{limit}"] = compute_group_recall(range_name, limit).mean()
        for limit in self._limits:
            recalls = compute_group_recall("", limit)
            for threshold, recall in zip(IOU_THRESHOLDS, recalls, strict=True):
                results[f"Recall@{limit}-IoU{threshold:.2f}"] = recall
            for class_index, name in enumerate(self._class_names):
                results[f"AR@{limit}-{name}"] = compute_group_recall(class_index, limit).mean()
        return {"proposal_recall": {metric: float(value) for metric, value in results.items()}}

    def _match_image(
        self, ground_truth: GroundTruth, proposals: Instances
    ) -> dict[_Group, np.ndarray]:
        """Match each group separately, as `COCOEvaluator` does for the area ranges."""
        gt_boxes = ground_truth.boxes[~ground_truth.ignored].astype(np.float32)
        gt_classes = ground_truth.classes[~ground_truth.ignored]
        areas = (gt_boxes[:, 2:] - gt_boxes[:, :2]).prod(axis=1)
        groups: dict[_Group, Any] = {name: is_in_area_range(areas, name) for name in AREA_RANGES}
        groups[""] = slice(None)  # also the boxes with a negative area
        groups |= {index: gt_classes == index for index in set(gt_classes.tolist())}
        _, ious = compute_proposal_ious(gt_boxes, proposals, max(self._limits))
        return {group: match_proposals(ious[rows], self._limits) for group, rows in groups.items()}
