import sys

import pytest
import torch

from erpn_d2 import report
from erpn_d2.engine import Run
from erpn_d2.evaluation.bootstrap import Interval
from projects.ablations.paper import variants
from projects.ablations.paper.__main__ import main
from projects.ablations.paper.claims import classify_difference
from projects.ablations.paper.coverage import compute_anchor_coverage
from tests.helpers import (
    PAPER,
    build_small_model,
    flatten_overrides,
    load_yaml_preset,
    make_synthetic_batches,
    run_training_steps,
)


def test_erpn_without_svm_equals_erpn_b():
    batches, state_dicts = make_synthetic_batches(2), []
    for preset in "paper/erpn_b_VGG16", PAPER:
        torch.manual_seed(0)
        model = build_small_model(preset, overrides={"MODEL.BACKBONE.FREEZE_AT": 5, "SEED": 1})
        run_training_steps(model, batches)
        state_dicts.append({k: v for k, v in model.state_dict().items() if "refiner" not in k})
    torch.testing.assert_close(*state_dicts, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.1, 2, "confirmed"), (-1, 2, "not significant"), (-2, -0.1, "contradicted")],
)
def test_difference_is_classified_by_interval(low, high, expected):
    assert classify_difference(Interval((low + high) / 2, low, high)) == expected


@pytest.mark.parametrize(("is_inside_only", "expected"), [(False, 100), (True, 50)])
def test_anchor_coverage_omits_anchors_that_cross_the_border(is_inside_only, expected):
    cfg = load_yaml_preset(PAPER, {"MODEL.ERPN.INSIDE_ONLY": is_inside_only})
    cfg.MODEL.ERPN.SCALED_ANCHORS.SCALES = [[240], [240]]  # 40 pixels, centered at 10, 30 and so on
    boxes = [20, 20, 100, 100], [0, 20, 60, 100]  # 3/4 of the anchor at (10, 30), after resizing
    annotations = [{"bbox": box, "bbox_mode": 0, "category_id": 0} for box in boxes]
    record = {"height": 200, "width": 200, "annotations": annotations}
    assert compute_anchor_coverage(cfg, 20, [record], short_edge=100) == expected


def test_command_prints_tables_and_writes_report(tiny_dataset, tmp_path, monkeypatch, capsys):
    overrides = {
        "MODEL.WEIGHTS": "",
        "MODEL.BACKBONE.FREEZE_AT": 5,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 8,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 2,
        "MODEL.ERPN.SVM.BANK_IMAGES": 4,
        "MODEL.ERPN.SVM.MAX_SAMPLES": 60,
        "SOLVER.BASE_LR": 1e-5,
    }
    arguments = [
        tiny_dataset,
        tmp_path,
        "--steps",
        1,
        "--short-side",
        48,
        *flatten_overrides(overrides),
    ]
    monkeypatch.setattr(sys, "argv", ["ablations", *map(str, arguments)])
    for module in report, variants:  # the per-run reports are slow
        monkeypatch.setattr(module, "write_report", lambda path, **_: path.write_text("stub"))
    main()
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("PSO outperforms grid search", "Recall at IoU 0.9"))
    assert "grid-svm" in (tmp_path / "ablations.html").read_text()
    baseline, plain_loss = (
        Run.open(tmp_path / name) for name in ("faster-rcnn", "erpn-plain-loss")
    )
    sizes = baseline.load_config().cfg.MODEL.ANCHOR_GENERATOR.SIZES
    assert sizes[0] == pytest.approx([10.24, 20.48, 40.96])
    assert plain_loss.load_config().cfg.MODEL.ERPN.LOSS == "LogLoss"
