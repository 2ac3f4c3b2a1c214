"""Every detector, as a whole."""

import pytest
import torch

from erpn_d2.deployment import accelerate
from projects.detectors import CONFIG_PATHS
from tests.helpers import (
    make_input,
    make_random_image,
    make_synthetic_input,
    run_training_steps,
)
from tests.projects.detectors.helpers import build_detector

RPN_OVERRIDES = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
    "MODEL.RPN.HEAD_NAME": "StandardRPNHead",
}


def make_batch():
    """The sizes differ and are no multiples of a stride. The second image has no boxes."""
    return [make_synthetic_input(0, 70, 100), make_input(make_random_image(75, 66), [])]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(name, {}) for name in CONFIG_PATHS]
    + [(name, RPN_OVERRIDES) for name in ("r_cnn", "spp_net", "r_fcn", "ohem")],
    ids=lambda value: value if isinstance(value, str) else "rpn" if value else "default",
)
def test_detector_trains_and_predicts(name, overrides, device):
    model = build_detector(name, device, overrides)
    run_training_steps(model, [make_batch()], lr=1e-5)

    records = [{"image": record["image"], "height": 300, "width": 200} for record in make_batch()]
    with torch.no_grad():
        outputs, accelerated_outputs = model.eval()(records), accelerate(model)(records)
    assert len(outputs) == 2
    for output, accelerated_output in zip(outputs, accelerated_outputs, strict=True):
        instances = output["instances"]
        assert instances.image_size == (300, 200)
        assert 0 < len(instances) <= 100
        assert instances.pred_boxes.inside_box((300, 200), boundary_threshold=1).all()
        assert set(instances.pred_classes.tolist()) <= {0, 1, 2}
        assert ((instances.scores >= 0) & (instances.scores <= 1)).all()
        best_score = accelerated_output["instances"].scores.max()
        torch.testing.assert_close(best_score, instances.scores.max(), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", CONFIG_PATHS)
def test_detector_has_float32_boxes_under_autocast(name, device):
    # oneDNN's bfloat16 gradient of a strided 3x3 convolution on a 1x1 map can be NaN.
    model = build_detector(name, device, {"INPUT.MIN_SIZE_TEST": 136})
    with torch.autocast(device):
        run_training_steps(model, [make_batch()], lr=0)
        with torch.no_grad():
            instances = model.eval()(make_batch())[0]["instances"]
    coordinates = instances.pred_boxes.tensor
    assert not torch.equal(coordinates, coordinates.half().float())
