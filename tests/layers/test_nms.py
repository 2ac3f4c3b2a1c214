from unittest import mock

import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from erpn_d2.layers import nms
from tests.helpers import make_random_boxes
from tests.layers.helpers import run_reference_nms


@given(
    box_count=st.sampled_from([0, 1, 50, 700, 3000]),
    threshold=st.sampled_from([0.05, 0.3, 0.7, 1.0]),
    limit=st.integers(1, 1000),
    valid_fraction=st.sampled_from([0, 0.5, 1]),
)
def test_nms_matches_truncated_torchvision(device, box_count, threshold, limit, valid_fraction):
    torch.manual_seed(0)
    boxes = make_random_boxes(2 * box_count).view(2, box_count, 4)
    valid_mask = torch.rand(2, box_count) < valid_fraction
    kept = nms(boxes.to(device), valid_mask.to(device), threshold, limit)
    assert kept.tolist() == run_reference_nms(boxes, valid_mask, threshold, limit)


def test_nms_terminates_early_at_limit():
    boxes, valid_mask = make_random_boxes(12_000, 1000), torch.ones(12_000, dtype=torch.bool)
    with mock.patch.object(torchvision.ops, "nms", wraps=torchvision.ops.nms) as spy:
        kept = nms(boxes[None], valid_mask[None], 0.7, 200)
    assert kept.max() < 12_000
    assert 0 < sum(len(call.args[0]) for call in spy.call_args_list) < 1200
