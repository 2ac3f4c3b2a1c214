import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances

from erpn_d2.modeling import VotingOutputLayers


@pytest.mark.parametrize("class_agnostic", [True, False])
def test_voting_moves_detection_to_weighted_mean_of_its_class(device, class_agnostic):
    predictor = VotingOutputLayers(
        ShapeSpec(channels=1),
        box2box_transform=Box2BoxTransform((1.0, 1.0, 1.0, 1.0)),
        num_classes=2,
        cls_agnostic_bbox_reg=class_agnostic,
        test_score_thresh=0.05,
    )
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 13, 10], [0, 0, 11, 10], [0, 0, 19, 10]])
    probs = torch.tensor([[0.8, 0, 0.2], [0.4, 0, 0.6], [0.01, 0.7, 0.29], [0.5, 0, 0.5]])
    deltas = torch.zeros(4, 4 if class_agnostic else 8, device=device)
    proposals = Instances(
        (50, 50), proposal_boxes=Boxes(boxes), objectness_logits=torch.ones(4)
    ).to(device)
    (detections,), _ = predictor.inference((probs.log().to(device), deltas), [proposals])
    assert detections.pred_classes.tolist() == [0, 1]
    assert detections.pred_boxes.tensor[:, 2].tolist() == pytest.approx([11, 11])
