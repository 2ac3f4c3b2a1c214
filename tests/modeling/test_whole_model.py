import pytest
import torch
from detectron2.utils.events import EventStorage

from tests.helpers import (
    PAPER,
    RECOMMENDED,
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

EDGE_CASES = {
    "no boxes": lambda: [
        make_input(make_random_image(64, 80), []),
        make_input(make_random_image(64, 80), []),
    ],
    "one image without boxes": lambda: [
        make_input(make_random_image(96, 128), []),
        make_synthetic_input(0),
    ],
    "mixed sizes": lambda: [make_synthetic_input(0, 61, 150), make_synthetic_input(1, 133, 70)],
    "tiny": lambda: [
        make_input(make_random_image(7, 9), [1, 1, 6, 6]),
        make_input(make_random_image(3, 3), [0, 0, 2, 2]),
    ],
    "narrow": lambda: [make_input(make_random_image(6, 500), [100, 1, 140, 5])],
    "4-pixel boxes": lambda: [
        make_input(make_random_image(64, 64), [[6, 6, 10, 10], [60, 0, 64, 4]])
    ],
    "zero-area box": lambda: [
        make_input(make_random_image(64, 64), [[9, 9, 9, 9], [5, 5, 40, 40]])
    ],
}


@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_input_trains_and_predicts(device, preset, case):
    model, batch = build_small_model(preset, device, {"SOLVER.MAX_ITER": 2}), EDGE_CASES[case]()
    run_training_steps(model, [batch, batch])
    for record, output in zip(batch, run_inference(model, batch), strict=True):
        height, width = record["image"].shape[1:]
        boxes = output["proposals"].proposal_boxes.tensor.cpu()
        assert len(boxes) > 0
        assert (boxes[:, :2] < boxes[:, 2:]).all()
        assert ((boxes >= 0) & (boxes <= torch.tensor([width, height] * 2))).all()
        assert output["proposals"].objectness_logits.isfinite().all()
        assert output["instances"].scores.isfinite().all()


def test_every_4_pixel_box_gets_positive_anchor():
    erpn = build_small_model().proposal_generator
    erpn.anchor_generator.fit(torch.full((10, 2), 4.0))
    dense = erpn.predict_dense({"dfpn": torch.zeros(1, 128, 8, 9)}, torch.tensor([[66.0, 64]]))
    for x in range(63):
        assert (
            erpn.assigner(dense, torch.tensor([[[x, 30.0, x + 4, 34]]])).objectness_targets.max()
            == 1
        )


@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_non_finite_values_raise_in_training_but_not_inference(device, preset, value):
    model = build_small_model(preset, device)
    with EventStorage(7), pytest.raises(FloatingPointError, match="training box has an Inf or NaN"):
        model([make_input(make_random_image(64, 64), [0, 0, value, 9])])
    with torch.no_grad():
        model.proposal_generator.head.conv.weight.fill_(value)
    with EventStorage(7), pytest.raises(FloatingPointError, match="Inf or NaN at iteration 7"):
        model([make_synthetic_input(0)])
    assert len(run_inference(model, [make_synthetic_input(0)])[0]["instances"]) == 0


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        (RECOMMENDED, "MODEL.BACKBONE.FREEZE_AT", 6),
        (RECOMMENDED, "MODEL.RESNETS.DEPTH", 19),
        (RECOMMENDED, "MODEL.DFPN.TRUNK", "Resnet"),
        (RECOMMENDED, "MODEL.DFPN.TRUNK", "DFPN"),
        (RECOMMENDED, "MODEL.DFPN.IN_FEATURES", ["res9"]),
        (RECOMMENDED, "MODEL.DFPN.LEVEL_CHANNELS", 0),
        (RECOMMENDED, "MODEL.DFPN.OUT_CHANNELS", -1),
        (RECOMMENDED, "MODEL.DFPN.FUSE_STRIDE", 6),
        (RECOMMENDED, "MODEL.DFPN.OUT_STRIDE", 4),
        (RECOMMENDED, "MODEL.DFPN.NORM", "gn"),
        (RECOMMENDED, "MODEL.RPN.IN_FEATURES", ["p2"]),
        (RECOMMENDED, "MODEL.RPN.HEAD_NAME", "StandardRPNHead"),
        (RECOMMENDED, "MODEL.RPN.NMS_THRESH", 1.5),
        (RECOMMENDED, "MODEL.RPN.POST_NMS_TOPK_TEST", 0),
        (RECOMMENDED, "MODEL.ROI_HEADS.NUM_CLASSES", 0),
        (RECOMMENDED, "MODEL.ROI_HEADS.POSITIVE_FRACTION", 1.5),
        (RECOMMENDED, "MODEL.ERPN.ASSIGNER", "Quality"),
        (RECOMMENDED, "MODEL.ERPN.VOTE_THRESH", 0.0),
        (RECOMMENDED, "MODEL.ERPN.SVM.RESERVES", -1),
        (RECOMMENDED, "MODEL.ERPN.HEAD.PRIOR", 0.0),
        (RECOMMENDED, "MODEL.ERPN.FITTED_ANCHORS.PER_POSITION", 0),
        (RECOMMENDED, "MODEL.ERPN.QUALITY_ASSIGNER.POSITIVES", 21),
        (RECOMMENDED, "MODEL.ERPN.VARIFOCAL_LOSS.GAMMA", float("nan")),
        (RECOMMENDED, "MODEL.ERPN.SVM.SEARCH", "pso"),
        (RECOMMENDED, "MODEL.ERPN.SVM.FOLDS", 1),
        (RECOMMENDED, "MODEL.ERPN.SVM.PERIOD", 0),
        (RECOMMENDED, "MODEL.ERPN.SVM.MAX_SAMPLES", 10**6),
        (RECOMMENDED, "MODEL.ERPN.SVM.SWARM.PARTICLES", 0),
        (RECOMMENDED, "MODEL.ERPN.SVM.SWARM.C_RANGE", (10.0, 1.0)),
        (RECOMMENDED, "MODEL.ERPN.SVM.FIXED.GAMMA", -1.0),
        (PAPER, "MODEL.ERPN.SCALED_ANCHORS.SCALES", [[1, 2], [3]]),
        (PAPER, "MODEL.ERPN.LOG_LOSS.ETA", -1.0),
        (PAPER, "MODEL.RPN.POSITIVE_FRACTION", 2.0),
    ],
)
def test_invalid_value_error_names_config_key(preset, key, value):
    with pytest.raises(ValueError, match=key):
        build_small_model(preset, overrides={key: value})


FPN_LEVELS = ["p2", "p3", "p4", "p5"]
MODULE_SWAPS = {
    "GeneralizedRCNN": {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"},
    "StandardROIHeads": {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"},
    "RPN": {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"},
    "DefaultAnchorGenerator": {"MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator"},
    "build_resnet_backbone": {
        "MODEL.DFPN.TRUNK": "build_resnet_backbone",
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "MODEL.RESNETS.OUT_FEATURES": ["res3", "res5"],
    },
    "build_resnet_fpn_backbone": {
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
        "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.RESNETS.NORM": "GN",
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.OUT_CHANNELS": 32,
        "MODEL.RPN.IN_FEATURES": FPN_LEVELS,
        "MODEL.ROI_HEADS.IN_FEATURES": FPN_LEVELS,
    },
    "class-specific boxes": {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False},
    "shallow levels only": {"MODEL.DFPN.IN_FEATURES": ["res2", "res3"]},
    "SampledAssigner": {"MODEL.ERPN.ASSIGNER": "SampledAssigner"},
    "WeightedLogLoss": {"MODEL.ERPN.LOSS": "WeightedLogLoss"},
    "AnchorRefiner": {"MODEL.ERPN.REFINER": "AnchorRefiner"},
}


@pytest.mark.parametrize("swap", MODULE_SWAPS)
def test_single_module_swap_trains_and_predicts(swap):
    model = build_small_model(overrides={"SOLVER.MAX_ITER": 1, **MODULE_SWAPS[swap]})
    run_training_steps(model, make_synthetic_batches(1))
    assert len(run_inference(model, [make_synthetic_input(5)])[0]["instances"]) > 0
