import math

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, BoxMode, Instances

from erpn_d2 import ProposalRecallEvaluator
from tests.helpers import make_random_boxes


def register_records(name, annotations_by_image):
    records = [
        {"image_id": i, "file_name": "", "height": 999, "width": 999, "annotations": annotations}
        for i, annotations in enumerate(annotations_by_image)
    ]
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).thing_classes = ["cat", "dog"]


def make_annotation(box, class_index=0, **flags):
    return {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": class_index, **flags}


def evaluate_proposals(evaluator, proposals_by_image):
    evaluator.reset()
    for image_id, (boxes, logits) in enumerate(proposals_by_image):
        boxes, logits = Boxes(torch.as_tensor(boxes)), torch.as_tensor(logits)
        proposals = Instances((999, 999), proposal_boxes=boxes, objectness_logits=logits)
        evaluator.process([{"image_id": image_id}], [{"proposals": proposals}])
    return evaluator.evaluate()


def test_recall_equals_coco_evaluator(device, dataset_name, tmp_path):
    gt_boxes = [make_random_boxes(count, 300) for count in (40, 1, 0, 150)]
    register_records(
        dataset_name,
        [
            [
                make_annotation(box, i % 2, iscrowd=int(i == 5))
                for i, box in enumerate(boxes.tolist())
            ]
            for boxes in gt_boxes
        ],
    )
    proposals = []
    for boxes in gt_boxes:
        jittered = boxes.repeat(3, 1) + 3 * torch.randn(3 * len(boxes), 4)
        jittered[:, 2:] = jittered[:, 2:].maximum(jittered[:, :2] + 1)
        candidates = torch.cat([jittered, make_random_boxes(900, 300)]).to(device)
        proposals.append((candidates, torch.randn(len(candidates), device=device)))

    expected = evaluate_proposals(COCOEvaluator(dataset_name, output_dir=str(tmp_path)), proposals)[
        "box_proposals"
    ]
    actual = evaluate_proposals(ProposalRecallEvaluator(dataset_name), proposals)["proposal_recall"]
    assert len(expected) == 8
    assert all(0 < value < 100 for value in expected.values())
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-3)


def test_recall_by_limit_iou_class_and_area(dataset_name):
    cat, dog = [0.0, 0, 10, 10], [100.0, 100, 200, 200]
    ignored = [make_annotation([300, 300, 320, 320], difficult=True)]
    register_records(dataset_name, [[make_annotation(cat), make_annotation(dog, 1), *ignored]])
    proposals = [([[100.0, 100, 200, 172], cat], [0.0, 1.0])]  # the first has IoU 0.72 with `dog`
    result = evaluate_proposals(ProposalRecallEvaluator(dataset_name, limits=(1, 10)), proposals)[
        "proposal_recall"
    ]
    assert (result["AR@1"], result["AR@10"]) == (50, 75)
    assert (result["Recall@10-IoU0.70"], result["Recall@10-IoU0.75"]) == (100, 50)
    assert (result["AR@10-cat"], result["AR@10-dog"]) == (100, 50)
    assert (result["ARs@10"], result["ARl@10"]) == (100, 50)
    assert math.isnan(result["ARm@10"])


def test_image_without_proposals_has_zero_recall(dataset_name):
    box = [0.0, 0, 10, 10]
    register_records(dataset_name, [[make_annotation(box)], [make_annotation(box)]])
    result = evaluate_proposals(ProposalRecallEvaluator(dataset_name), [([box], [0.0]), ([], [])])
    assert result["proposal_recall"]["AR@100"] == 50


def test_output_without_proposals_raises(dataset_name):
    register_records(dataset_name, [[]])
    with pytest.raises(ValueError, match="RCNNWithProposals"):
        ProposalRecallEvaluator(dataset_name).process([{"image_id": 0}], [{"instances": None}])
