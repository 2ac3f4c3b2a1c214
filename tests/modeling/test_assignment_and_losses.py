import math

import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.utils.events import EventStorage
from torchvision.ops import box_iou

from erpn_d2.modeling import (
    LogLoss,
    QualityAssigner,
    SampledAssigner,
    VarifocalLoss,
    WeightedLogLoss,
)
from erpn_d2.modeling.proposal_generator import assignment as assignment_module
from tests.helpers import make_dense_prediction, make_random_boxes


def assign_sampled(dense, gt_boxes, sample_count=256, iteration=0):
    assigner = SampledAssigner(
        iou_thresholds=(0.3, 0.7), batch_size_per_image=sample_count, positive_fraction=0.5
    )
    with EventStorage(iteration):
        return assigner(dense, gt_boxes[None])


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def test_sampled_assigner_matches_detectron2_matcher(device, monkeypatch):
    monkeypatch.setattr(assignment_module, "_IOU_CHUNK_SIZE", 1500)  # three boxes per chunk
    anchors, gt_boxes = make_random_boxes(500, device=device), make_random_boxes(8, device=device)
    matches, labels = Matcher([0.3, 0.7], [0, -1, 1], True)(box_iou(gt_boxes, anchors))
    assignment = assign_sampled(
        make_dense_prediction(anchors, device=device), gt_boxes, sample_count=500
    )
    assert torch.equal(assignment.objectness_targets[0] == 1, labels == 1)
    assert torch.equal(assignment.loss_mask[0], labels >= 0)
    positives = assignment.positive_indices[assignment.valid_mask]
    assert torch.equal(
        assignment.matched_gt_boxes[assignment.valid_mask], gt_boxes[matches[positives]]
    )


@pytest.mark.parametrize(("positive_count", "expected_count"), [(5, 5), (300, 128)])
def test_sampled_assigner_limits_positives_and_fills_with_negatives(positive_count, expected_count):
    positive, negative = [[0, 0, 10, 10]], [[50, 50, 60, 60]]
    dense, gt_boxes = (
        make_dense_prediction(positive * positive_count + negative * 900),
        torch.tensor(positive).float(),
    )
    assignment = assign_sampled(dense, gt_boxes)
    assert assignment.loss_mask.sum() == 256
    assert assignment.objectness_targets.sum() == assignment.valid_mask.sum() == expected_count
    assert torch.equal(assignment.loss_mask, assign_sampled(dense, gt_boxes).loss_mask)
    assert not torch.equal(
        assignment.loss_mask, assign_sampled(dense, gt_boxes, iteration=1).loss_mask
    )


def test_gt_box_without_valid_anchor_gets_no_positives():
    dense = make_dense_prediction([[0, 0, 10, 10], [50, 50, 60, 60]])
    dense.valid_mask[0, 0] = False
    gt_boxes = torch.tensor([[0.0, 0, 10, 10]])
    for assignment in assign_sampled(dense, gt_boxes), QualityAssigner()(dense, gt_boxes[None]):
        assert not assignment.valid_mask.any()
        assert assignment.loss_mask.tolist() == [[False, True]]


def test_quality_targets_are_relative_to_max_iou_per_gt_box(device):
    anchors = [[0, 0, 10, 8], [0, 0, 10, 4], [0, 0, 10, 1], [50, 50, 60, 60], [90, 90, 99, 99]]
    gt_boxes = torch.tensor([[[0.0, 0, 10, 10], [52, 52, 54, 54]]], device=device)
    assignment = QualityAssigner(positives=2)(
        make_dense_prediction(anchors, device=device), gt_boxes
    )
    assert assignment.objectness_targets[0].tolist() == pytest.approx([1, 0.25, 0, 1, 0])


def test_shared_anchor_is_assigned_to_best_matching_gt_box():
    gt_boxes = torch.tensor([[[0.0, 0, 10, 6], [0, 0, 10, 9]]])
    assignment = QualityAssigner()(make_dense_prediction([[0, 0, 10, 10]]), gt_boxes)
    assert assignment.matched_gt_boxes[assignment.valid_mask].tolist() == [[0, 0, 10, 9]]


def make_two_anchor_inputs():
    """A positive at p = 0.8 with its target 1 px to the right, and a negative at p = 0.3."""
    logits = [math.log(0.8 / 0.2), math.log(0.3 / 0.7)]
    dense = make_dense_prediction([[0, 0, 10, 10], [50, 50, 60, 60]], logits)
    return dense, assign_sampled(dense, torch.tensor([[1.0, 0, 11, 10]]))


def test_log_losses_match_reference_values():
    log_loss, box_loss = LogLoss(smooth_l1_beta=1.0)(*make_two_anchor_inputs())
    assert log_loss.item() == pytest.approx(-(math.log(0.8) + math.log(0.7)) / 2)
    assert box_loss.item() == pytest.approx(4 * 0.5 * 0.1**2 / 1100)
    weighted_loss, _ = WeightedLogLoss(smooth_l1_beta=1.0)(*make_two_anchor_inputs())
    expected = compute_sigmoid(-1.5 * 0.8) * math.log(0.8) + compute_sigmoid(1.5 * 0.3) * math.log(
        0.7
    )
    assert weighted_loss.item() == pytest.approx(-expected / 2)


def test_varifocal_loss_matches_reference_values():
    objectness_loss, box_loss = VarifocalLoss(alpha=0.75, gamma=2, box_weight=2)(
        *make_two_anchor_inputs()
    )
    # A box this small has the maximum weight, 4.
    assert objectness_loss.item() == pytest.approx(
        -math.log(0.8) - 0.75 * 0.3**2 * math.log(0.7) / 4
    )
    assert box_loss.item() == pytest.approx(2 * (1 - 9 / 11))


def test_varifocal_gradient_is_larger_for_small_boxes():
    boxes = [[100 * i, 0, 100 * i + size, size] for i, size in enumerate([32, 64, 96])]
    dense = make_dense_prediction(boxes)
    assignment = QualityAssigner()(dense, torch.tensor([boxes]).float())
    dense.logits.requires_grad_()
    VarifocalLoss()(dense, assignment)[0].backward()
    assert (dense.logits.grad[0] / dense.logits.grad[0, 2]).tolist() == pytest.approx([2, 1, 1])
