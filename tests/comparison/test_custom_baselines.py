import pytest
import torch
from detectron2.config import CfgNode

from erpn_d2.comparison.custom_baselines import build_custom_baseline_config, resolve_baseline_paths
from erpn_d2.comparison.plan import ComparisonPlan
from erpn_d2.config.overrides import apply_overrides
from erpn_d2.config.presets import MODEL_ZOO
from erpn_d2.d2_compat import get_default_cfg
from erpn_d2.data.splits import DatasetSource
from erpn_d2.engine import load_config

RETINANET = MODEL_ZOO / "COCO-Detection" / "retinanet_R_50_FPN_1x.yaml"
LAZY_RETINANET = RETINANET.with_suffix(".py")
SHARED_SETTING_NAMES = (
    "max_iter",
    "batch_size",
    "optimizer",
    "learning_rate",
    "weight_decay",
    "lr_schedule",
    "warmup_fraction",
    "min_size_train",
    "max_size_train",
    "min_size_test",
    "jitter",
    "seed",
    "filter_empty",
    "detections_per_image",
    "num_classes",
)


@pytest.mark.parametrize("path", [RETINANET, LAZY_RETINANET], ids=["yaml", "lazy"])
def test_baseline_keeps_its_model_and_gets_erpn_schedule(path, tiny_dataset):
    config, dataset = load_config(), DatasetSource(tiny_dataset)
    overrides = ["MODEL.WEIGHTS=erpn.pth", "MODEL.BACKBONE.FREEZE_AT=5", "INPUT.MIN_SIZE_TEST=64"]
    overrides += ["TEST.DETECTIONS_PER_IMAGE=33"]
    apply_overrides(config, overrides, max_iter=300, device="cpu")
    splits = dataset.register_splits(dataset.resolve_splits())
    plan = ComparisonPlan(config, config, overrides, splits, {"custom": path}, trust=False)
    for learning_rate in None, 0.003:  # AdamW and SGD
        expected, baseline = (
            plan._resolve_config(plan.source_configs[name], plan.get_overrides(name, learning_rate))
            for name in ("erpn", "custom")
        )
        for name in SHARED_SETTING_NAMES:
            assert getattr(baseline, name) == pytest.approx(getattr(expected, name)), name
    assert baseline.weights.endswith("R-50.pkl") and baseline.image_format == "BGR"
    baseline.device = "meta"
    with torch.device("meta"):
        assert baseline.build_model().num_classes == 3


def test_class_count_is_set_in_project_keys(tmp_path, monkeypatch):
    monkeypatch.setitem(get_default_cfg().MODEL, "SSD", CfgNode({"NUM_CLASSES": 80}))
    (path := tmp_path / "ssd.yaml").write_text("MODEL: {SSD: {NUM_CLASSES: 20}}")
    model = build_custom_baseline_config(path, load_config(), 3).cfg.MODEL
    assert (model.SSD.NUM_CLASSES, model.SEM_SEG_HEAD.NUM_CLASSES) == (3, 54)


def test_lazy_baseline_with_custom_target_needs_trust(tmp_path):
    baseline = load_config(LAZY_RETINANET)
    baseline.cfg.model.head._target_ = "collections.OrderedDict"
    baseline.cfg.dataloader.evaluator = {}
    (path := tmp_path / "custom.yaml").write_text(baseline.dump())
    with pytest.raises(ValueError, match="--trust"):
        build_custom_baseline_config(path, load_config(), 3)
    assert build_custom_baseline_config(path, load_config(), 3, trust=True).num_classes == 3


def test_lazy_baseline_rejects_schedule_that_it_cannot_share():
    config = load_config()
    apply_overrides(config, ["SOLVER.STEPS", "(100,)"])
    with pytest.raises(ValueError, match=r"two SOLVER\.STEPS"):
        build_custom_baseline_config(LAZY_RETINANET, config, 3)


def test_models_are_named_after_file_or_run_directory(tmp_path):
    (path := tmp_path / "config.yaml").touch()
    paths = resolve_baseline_paths(["COCO-Detection/retinanet_R_50_FPN_1x.yaml", path])
    assert paths == {"retinanet_R_50_FPN_1x": RETINANET, tmp_path.name: path}


@pytest.mark.parametrize(
    "name", ["Stock", "erpn-0.01", "stock-equal-time", "results.json", "..", RETINANET.stem]
)
def test_colliding_name_is_rejected(name, tmp_path):
    (path := tmp_path / f"{name}.yaml").touch()
    with pytest.raises(ValueError, match="collides"):
        resolve_baseline_paths([RETINANET, path])
