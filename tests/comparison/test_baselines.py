import pytest
import torch

from erpn_d2.comparison import build_baseline_config
from erpn_d2.comparison.baselines import convert_to_yaml
from erpn_d2.config.overrides import apply_overrides
from erpn_d2.engine import load_config


def list_backbone_convolutions(config):
    with torch.device("meta"):
        modules = config.build_model().backbone.bottom_up.modules()
    return [
        (m.weight.shape, m.stride) for m in modules if hasattr(m, "stride") and hasattr(m, "weight")
    ]


@pytest.mark.parametrize("preset", ["erpn_R_18.yaml", "erpn_R_50.yaml"])
def test_baseline_has_erpn_backbone_and_detectron2_heads(preset):
    config = load_config(preset)
    config.device = "meta"
    baseline = build_baseline_config(config)
    assert list_backbone_convolutions(baseline) == list_backbone_convolutions(config)
    model = baseline.cfg.MODEL
    assert (model.FPN.OUT_CHANNELS, model.RPN.POST_NMS_TOPK_TEST) == (256, 1000)


@pytest.mark.parametrize(("short_edge", "expected"), [(600, 24), (400, 16), (128, 16), (0, 32)])
def test_light_baseline_scales_anchors_to_input(short_edge, expected):
    baseline = build_baseline_config(load_config(), "stock-light", short_edge)
    assert baseline.cfg.MODEL.ANCHOR_GENERATOR.SIZES[0] == [expected]


@pytest.mark.parametrize(
    ("preset", "name", "message"),
    [
        ("erpn_R_18.yaml", "light", "got 'light'"),
        ("erpn_R_18.py", "stock", "YAML config"),
        ("compositions/erpn_R_50_caffe.yaml", "stock", "got build_resnet_backbone"),
    ],
)
def test_unsupported_baseline_is_rejected(preset, name, message):
    with pytest.raises(ValueError, match=message):
        build_baseline_config(load_config(preset), name)


@pytest.mark.parametrize(
    ("preset", "class_name"),
    [
        ("erpn_DINOv2_S.yaml", "TimmTrunk"),
        ("erpn_timm.py", "TimmTrunk"),
        ("paper/faster_rcnn_VGG16.yaml", "VGG16Trunk"),
    ],
)
def test_baseline_has_an_fpn_on_any_presets_backbone(preset, class_name):
    config = load_config(preset)
    apply_overrides(config, [], max_iter=77, device="meta")
    baseline = build_baseline_config(convert_to_yaml(config, preset))
    with torch.device("meta"):
        backbone = baseline.build_model().backbone
        features = backbone(torch.zeros(1, 3, 64, 128))
    assert (type(backbone.bottom_up).__name__, baseline.max_iter) == (class_name, 77)
    assert [x.shape[1:] for x in features.values()] == [(256, n, 2 * n) for n in (16, 8, 4, 2, 1)]
