"""Selecting the evaluators for a dataset."""

from collections.abc import Sequence

from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluators, PascalVOCDetectionEvaluator

from .coco_evaluation import AveragePrecisionEvaluator
from .proposal_recall import ProposalRecallEvaluator


def build_evaluator(
    dataset_name: str,
    output_dir: str | None = None,
    *,
    max_detections: int | None = None,
    proposal_limits: Sequence[int] | None = None,
    keypoint_sigmas: Sequence[float] = (),
) -> DatasetEvaluators:
    """Build evaluators of proposal recall and of AP: VOC's for `voc_*` datasets, otherwise COCO's.

    Args:
        dataset_name: a registered dataset.
        output_dir: the directory for coco_instances_results.json and box_proposals.pkl.
        max_detections: the number of detections to evaluate per image and class. Default: COCO's
            limit, or no limit if an image has more ground-truth instances than that.
        proposal_limits: the `limits` of `ProposalRecallEvaluator`.
        keypoint_sigmas: the OKS sigma of each keypoint. Default: COCO's for 17 keypoints,
            otherwise their mean for each keypoint.
    """
    if MetadataCatalog.get(dataset_name).get("evaluator_type") == "pascal_voc":
        ap_evaluator = PascalVOCDetectionEvaluator(dataset_name)
    else:
        ap_evaluator = AveragePrecisionEvaluator(
            dataset_name, output_dir, max_detections=max_detections, keypoint_sigmas=keypoint_sigmas
        )
    return DatasetEvaluators([ap_evaluator, ProposalRecallEvaluator(dataset_name, proposal_limits)])
