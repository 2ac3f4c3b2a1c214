"""Combinations of this package's modules with Detectron2's."""

import pytest
import torch
from detectron2.modeling import GeneralizedRCNNWithTTA, build_model
from detectron2.structures import BitMasks, Keypoints

from tests.helpers import (
    CONFIGS,
    build_small_config,
    build_small_model,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

COMPOSITIONS = sorted(path.stem for path in CONFIGS.glob("compositions/*.yaml"))
ERPN_MODULES = {
    "proposal_generator": "ERPN",
    "proposal_generator.anchor_generator": "FittedAnchorGenerator",
    "proposal_generator.refiner": "CandidateRefiner",
}
RPN_MODULES = {
    "backbone": "DFPN",
    "proposal_generator": "RPN",
    "proposal_generator.rpn_head": "StandardRPNHead",
    "proposal_generator.anchor_generator": "DefaultAnchorGenerator",
    "proposal_generator.refiner": None,
}
# Class names by module path; None where the module must be absent.
EXPECTED_MODULES = {
    "cascade_rcnn": {**ERPN_MODULES, "roi_heads": "ERPNCascadeROIHeads"},
    "erpn_R_50_caffe": {**ERPN_MODULES, "backbone": "DFPN", "backbone.bottom_up": "ResNet"},
    "erpn_on_fpn": {**ERPN_MODULES, "backbone": "FPN"},
    "fast_rcnn": {"proposal_generator": None, "roi_heads": "ERPNROIHeads"},
    "keypoint_rcnn": {**ERPN_MODULES, "roi_heads.keypoint_head": "KRCNNConvDeconvUpsampleHead"},
    "mask_rcnn": {**ERPN_MODULES, "roi_heads.mask_head": "MaskRCNNConvUpsampleHead"},
    "proposal_network": {**ERPN_MODULES, "": "ProposalNetwork", "roi_heads": None},
    "rpn_on_dfpn": RPN_MODULES,
    "rpn_with_fitted_anchors": {
        **RPN_MODULES,
        "proposal_generator.rpn_head": "ERPNHead",
        "proposal_generator.anchor_generator": "FittedAnchorGenerator",
    },
    "rpn_with_svm": {
        **RPN_MODULES,
        "proposal_generator": "RefinedRPN",
        "proposal_generator.refiner": "CandidateRefiner",
    },
}
OUTPUT_FIELDS = {"mask_rcnn": "pred_masks", "keypoint_rcnn": "pred_keypoints"}


def make_annotated_input(seed, proposal_network):
    record = make_synthetic_input(seed)
    gt_instances = record["instances"]
    gt_instances.gt_classes = torch.zeros_like(gt_instances.gt_classes)
    gt_instances.gt_masks = BitMasks(torch.ones(len(gt_instances), *gt_instances.image_size))
    centers = torch.cat(
        [gt_instances.gt_boxes.get_centers(), torch.full((len(gt_instances), 1), 2)], dim=1
    )
    gt_instances.gt_keypoints = Keypoints(centers[:, None].repeat(1, 17, 1))
    return {**record, **run_inference(proposal_network, [record])[0]}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composition_has_its_modules_and_trains_and_predicts(device, synthetic_dataset, name):
    overrides = {
        "DATASETS.TRAIN": ("synthetic_train",),
        "SOLVER.MAX_ITER": 1,
        "MODEL.RESNETS.NORM": "GN",  # frozen norms diverge without pretrained weights
        "TEST.DETECTIONS_PER_IMAGE": 5,
    }
    model = build_small_model(f"compositions/{name}", device, overrides)
    expected = EXPECTED_MODULES[name]
    class_names = {path: type(module).__name__ for path, module in model.named_modules()}
    assert {path: class_names.get(path) for path in expected} == expected

    proposal_network = build_small_model("compositions/proposal_network")
    batch = [make_annotated_input(seed, proposal_network) for seed in range(2)]
    run_training_steps(model, [batch], lr=1e-5)
    with torch.no_grad():
        output = model.eval()(batch)[0]
    if name == "proposal_network":
        assert len(output["proposals"]) == 100
    else:
        assert len(output["instances"].get(OUTPUT_FIELDS.get(name, "scores"))) == 5
    if expected.get("proposal_generator.refiner"):
        assert model.proposal_generator.refiner.scorer.fitted
    if expected.get("proposal_generator.anchor_generator") == "FittedAnchorGenerator":
        assert model.proposal_generator.anchor_generator.fitted


def test_svm_reorders_rpn_proposals_only_with_nonzero_weight(device):
    refined = build_small_model("compositions/rpn_with_svm", device, {"SOLVER.MAX_ITER": 1})
    run_training_steps(refined, [[make_synthetic_input(seed) for seed in range(4)]])
    baseline = build_small_model("compositions/rpn_on_dfpn", device)
    baseline.load_state_dict(refined.state_dict(), strict=False)

    def predict_proposal_boxes(model):
        return run_inference(model, [make_synthetic_input(9)])[0]["proposals"].proposal_boxes.tensor

    scorer = refined.proposal_generator.refiner.scorer
    scorer.weight.fill_(0)
    torch.testing.assert_close(
        predict_proposal_boxes(refined), predict_proposal_boxes(baseline), atol=1e-3, rtol=0
    )
    scorer.weight.fill_(4)
    assert not torch.allclose(
        predict_proposal_boxes(refined), predict_proposal_boxes(baseline), atol=1
    )
    assert (
        torch.cdist(predict_proposal_boxes(refined), predict_proposal_boxes(baseline), p=1)
        .amin(dim=1)
        .max()
        < 1e-2
    )


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("rpn_with_svm", "MODEL.ERPN.REFINER", "AnchorRefiner", "hidden features"),
        ("rpn_on_dfpn", "MODEL.PROPOSAL_GENERATOR.NAME", "ERPN", "HEAD_NAME ERPNHead"),
        ("cascade_rcnn", "MODEL.ERPN.CLASS_SHORTCUT", True, "A cascade"),
        ("cascade_rcnn", "MODEL.ERPN.BOX_PASSES", 2, "A cascade"),
        ("mask_rcnn", "MODEL.ANCHOR_GENERATOR.NAME", "RotatedAnchorGenerator", "rotated"),
        ("mask_rcnn", "MODEL.ROI_HEADS.IN_FEATURES", ["p2"], "ROI_HEADS.IN_FEATURES.*dfpn"),
    ],
)
def test_unsupported_combination_raises(name, key, value, message):
    with pytest.raises(ValueError, match=message):
        build_small_model(f"compositions/{name}", overrides={key: value})


def test_test_time_augmentation_wraps_model(device):
    cfg = build_small_config(device=device, overrides={"TEST.AUG.MIN_SIZES": (64, 96)})
    with torch.no_grad():
        augmented = GeneralizedRCNNWithTTA(cfg, build_model(cfg).eval())
        (output,) = augmented(
            [{"image": make_synthetic_input(0)["image"], "height": 96, "width": 128}]
        )
    assert len(output["instances"]) > 0
    assert output["instances"].pred_boxes.tensor.max() <= 128
