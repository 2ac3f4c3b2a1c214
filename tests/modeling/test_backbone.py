import huggingface_hub
import pytest
import timm
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import build_model
from safetensors.torch import save_file
from torch import nn

from erpn_d2.comparison.baselines import build_baseline_config
from erpn_d2.config.loading import load_config
from erpn_d2.modeling import DFPN, ResNetTrunk, TimmTrunk, VGG16Trunk
from erpn_d2.modeling.backbone import DirectLateral, NarrowLateral, WideLateral
from erpn_d2.modeling.backbone.blocks import MaxAveragePool
from tests.helpers import (
    PAPER,
    assert_same_outputs,
    build_small_model,
    make_synthetic_batches,
    run_inference,
    run_training_steps,
)


def make_timm_overrides(name):
    return {"MODEL.DFPN.TRUNK": "TimmTrunk", "MODEL.TIMM.NAME": name}


def build_classifier(name):
    """Build a timm classifier with random batch norm parameters and statistics."""
    model = timm.create_model(name)
    for key, tensor in model.state_dict().items():
        if tensor.dim() == 1 and key.endswith(("var", "weight")):
            tensor.uniform_(0.5, 1)
        elif tensor.dim() == 1:
            tensor.normal_(0, 0.1)
    return model.eval()


def save_imagenet_weights(state_dict, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(state_dict, path)
    return f"imagenet:{path}"


def assert_last_feature_map_matches(backbone, classifier):
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close([*backbone(images).values()][-1], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "suffix", "overrides"),
    [
        ("resnet18", ".safetensors", {}),
        ("resnet50", ".pth", {"MODEL.RESNETS.DEPTH": 50}),
        ("resnet18", ".pth", make_timm_overrides("resnet18")),
        ("mobilenetv3_small_050", ".safetensors", make_timm_overrides("mobilenetv3_small_050")),
        ("convnext_atto", ".safetensors", make_timm_overrides("convnext_atto")),
    ],
)
def test_loaded_backbone_matches_classifier(tmp_path, name, suffix, overrides):
    classifier, model = build_classifier(name), build_small_model(overrides=overrides)
    weights = save_imagenet_weights(classifier.state_dict(), tmp_path / f"weights{suffix}")
    DetectionCheckpointer(model).load(weights)
    assert_last_feature_map_matches(model.train().backbone.bottom_up, classifier)
    run_training_steps(model, make_synthetic_batches(1))


@pytest.mark.parametrize("preset", [PAPER, "paper/faster_rcnn_VGG16"])
def test_vgg16_loads_torchvision_keys(tmp_path, preset):
    reference = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    state_dict = {**reference.state_dict(prefix="features."), "classifier.0.bias": torch.zeros(1)}
    model = build_small_model(preset)
    DetectionCheckpointer(model).load(save_imagenet_weights(state_dict, tmp_path / "vgg.pth"))
    images = torch.randn(1, 3, 32, 48)
    backbone = getattr(model.backbone, "bottom_up", model.backbone)
    torch.testing.assert_close(backbone(images)["conv5"], reference[:30](images))


def test_faster_rcnn_baseline_loads_imagenet_weights(tmp_path):
    classifier, cfg = build_classifier("resnet18"), build_baseline_config(load_config(None)).cfg
    cfg.MODEL.DEVICE = "cpu"
    model = build_model(cfg)
    weights = save_imagenet_weights(classifier.state_dict(), tmp_path / "weights.pth")
    DetectionCheckpointer(model).load(weights)
    assert_last_feature_map_matches(model.backbone.bottom_up, classifier)


def test_weights_name_resolves_to_hub_repository(tmp_path, monkeypatch):
    classifier, model = build_classifier("resnet18"), build_small_model()
    save_imagenet_weights(classifier.state_dict(), tmp_path / "model.safetensors")

    def download_file(repository, file_name):
        if repository != "timm/resnet18.tv_in1k":
            raise OSError("404")
        return tmp_path / file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    DetectionCheckpointer(model).load("imagenet:resnet18.tv_in1k")
    assert_last_feature_map_matches(model.backbone.bottom_up, classifier)
    with pytest.raises(OSError, match="Cannot download imagenet:resnet81"):
        DetectionCheckpointer(model).load("imagenet:resnet81")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer2.0.conv1.weight": torch.zeros(1)}, r"res3.0.conv1.weight has shape \(1,\)"),
        ({"layer1.0.bn1.running_var": None}, "missing key res2.0.conv1.norm.running_var"),
        ({"layer1.2.conv1.weight": torch.zeros(1)}, "unexpected key res2.2.conv1.weight"),
    ],
)
def test_mismatched_imagenet_tensor_raises(tmp_path, changes, message):
    state_dict = build_classifier("resnet18").state_dict() | changes
    state_dict = {key: tensor for key, tensor in state_dict.items() if tensor is not None}
    weights = save_imagenet_weights(state_dict, tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=message):
        DetectionCheckpointer(build_small_model()).load(weights)


def test_classifier_without_imagenet_scheme_raises(tmp_path):
    torch.save(build_classifier("resnet18").state_dict(), tmp_path / "weights.pth")
    with pytest.raises(ValueError, match="classifier as imagenet:FILE"):
        DetectionCheckpointer(build_small_model()).load(str(tmp_path / "weights.pth"))


def test_caffe_resnet_checkpoint_raises():
    backbone = ResNetTrunk()
    state_dict = {key: t for key, t in backbone.state_dict().items() if "running_" not in key}
    state_dict["stem.conv1.norm.weight"] = torch.rand(64)
    with pytest.raises(ValueError, match="Caffe's layout"):
        backbone.load_state_dict(state_dict)


@pytest.mark.parametrize(
    ("backbone_class", "last_frozen", "first_trainable"),
    [
        (ResNetTrunk, "res2", "res3"),
        (VGG16Trunk, "conv2", "conv3"),
        (TimmTrunk, "stride4", "stride8"),
    ],
)
def test_default_backbone_freezes_two_stages(backbone_class, last_frozen, first_trainable):
    features = backbone_class()(torch.randn(1, 3, 32, 32))
    assert not features[last_frozen].requires_grad
    assert features[first_trainable].requires_grad


def test_paper_dfpn_maps_1000x600_to_125x75():
    backbone = build_small_model(PAPER).backbone.to("meta")
    assert backbone.size_divisibility == 0
    assert backbone(torch.zeros(1, 3, 600, 1000, device="meta"))["dfpn"].shape == (1, 384, 75, 125)


@pytest.mark.parametrize(
    ("narrow", "wide_top", "lateral_class"),
    [
        (False, False, DirectLateral),
        (False, True, DirectLateral),
        (True, False, NarrowLateral),
        (True, True, WideLateral),
    ],
)
def test_every_lateral_contributes_to_channels_last_output(device, narrow, wide_top, lateral_class):
    dfpn = DFPN(bottom_up=ResNetTrunk(), narrow=narrow, wide_top=wide_top).to(device)
    assert {type(lateral) for lateral in dfpn.levels.values()} == {lateral_class}
    assert list(dfpn.wide) == (["res4", "res5"] if lateral_class is WideLateral else [])
    output = dfpn(torch.randn(1, 3, 67, 91, device=device))["dfpn"]
    assert output.shape == (1, 128, 9, 12)
    assert output.is_contiguous(memory_format=torch.channels_last)
    output.square().sum().backward()
    assert all(p.grad.any() for p in [*dfpn.levels.parameters(), *dfpn.wide.parameters()])


def test_dfpn_uses_custom_lateral():
    def build_lateral(input_shape, out_channels, out_stride, norm):
        return nn.Sequential(
            nn.Conv2d(input_shape.channels, out_channels, 1),
            nn.Upsample(scale_factor=input_shape.stride / out_stride),
        )

    dfpn = DFPN(bottom_up=ResNetTrunk(), lateral=build_lateral)
    assert all(isinstance(lateral[1], nn.Upsample) for lateral in dfpn.levels.values())
    assert dfpn(torch.randn(1, 3, 64, 96))["dfpn"].shape == (1, 128, 8, 12)


def test_trunk_gradient_scales_gradient_and_preserves_output():
    dfpn, images, results = DFPN(bottom_up=ResNetTrunk()), torch.randn(1, 3, 64, 64), []
    for scale in 1.0, 0.1:
        dfpn.trunk_gradient = scale
        output = dfpn(images)["dfpn"]
        weight = dfpn.bottom_up.res4[0].conv1.weight
        (gradient,) = torch.autograd.grad(output.square().sum(), weight)
        results.append((output, gradient / scale))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_max_average_pool_returns_mean_of_max_and_average():
    assert MaxAveragePool(2)(torch.tensor([[[[1.0, 2], [3, 6]]]])).item() == (6 + 3) / 2


def test_scores_do_not_depend_on_the_rest_of_the_batch():
    model = build_small_model(overrides={"MODEL.RESNETS.NORM": "BN"})
    run_training_steps(model, make_synthetic_batches(2))
    image, other_image = torch.randn(1, 3, 448, 64), torch.randn(1, 3, 448, 64) * 3

    def predict_top_left(images):
        return model.eval().proposal_generator.head([model.backbone(images)["dfpn"]])[0][0][
            0, :, :4
        ]

    taller_canvas = torch.cat([image, other_image], dim=2)
    batch = torch.cat([taller_canvas, taller_canvas.flip(2)])
    torch.testing.assert_close(predict_top_left(batch), predict_top_left(image), atol=1e-4, rtol=0)


def test_instance_norm_checkpoint_loads_into_the_batch_norm_preset():
    stored = build_small_model(overrides={"MODEL.DFPN.NORM": "IN", "MODEL.ERPN.HEAD.NORM": "IN"})
    model, batch = build_small_model(), make_synthetic_batches(1)[0]
    parameters = list(model.parameters())
    model.load_state_dict(stored.state_dict())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert_same_outputs(run_inference(model, batch), run_inference(stored, batch))
