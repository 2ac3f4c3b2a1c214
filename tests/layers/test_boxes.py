import torch
import torchvision
from detectron2.modeling.box_regression import Box2BoxTransform

from erpn_d2.layers import boxes as boxes_module
from erpn_d2.layers import generalized_iou, iou
from erpn_d2.layers.boxes import decode_boxes, encode_boxes
from tests.helpers import make_random_boxes


def test_iou_and_generalized_iou_match_torchvision(device):
    a, b = make_random_boxes(20, device=device), make_random_boxes(30, device=device)
    torch.testing.assert_close(iou(a[:, None], b), torchvision.ops.box_iou(a, b))
    expected = torchvision.ops.generalized_box_iou(a, b)
    torch.testing.assert_close(generalized_iou(a[:, None], b), expected)


def test_empty_boxes_have_zero_iou():
    assert iou(torch.zeros(4), torch.zeros(4)) == 0


def test_deltas_match_box2box_transform(device):
    transform = Box2BoxTransform((10.0, 8.0, 5.0, 5.0))
    boxes, targets = make_random_boxes(50, device=device), make_random_boxes(50, device=device)
    expected = transform.get_deltas(boxes, targets)
    torch.testing.assert_close(encode_boxes(boxes, targets, transform.weights), expected)
    deltas = 3 * expected  # some exceed the scale clamp
    decoded = decode_boxes(deltas, boxes, transform.weights, transform.scale_clamp)
    expected = transform.apply_deltas(deltas, boxes)
    torch.testing.assert_close(decoded, expected, atol=1e-3, rtol=1e-5)


def test_chunked_matching_equals_full_matrix(monkeypatch):
    monkeypatch.setattr(boxes_module, "_MATCH_CHUNK_SIZE", 50)
    boxes, gt_boxes = make_random_boxes(46).view(2, 23, 4), make_random_boxes(14).view(2, 7, 4)
    expected = boxes_module.iou(boxes[:, :, None], gt_boxes[:, None]).max(dim=2)
    torch.testing.assert_close(boxes_module.match_boxes(boxes, gt_boxes), tuple(expected))
