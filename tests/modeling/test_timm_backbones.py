import pytest
import timm
import torch
import torch.nn.functional as F
from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from erpn_d2.modeling import TimmTrunk, ViTAdapter
from erpn_d2.modeling.backbone.vision_transformer import find_content_mask
from tests.modeling.test_backbone import build_classifier, save_imagenet_weights

IMAGENET_MEAN = torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([58.395, 57.12, 57.375]).view(3, 1, 1)


def load_backbone(backbone, classifier, tmp_path):
    model = nn.ModuleDict({"backbone": nn.ModuleDict({"bottom_up": backbone})})
    weights = save_imagenet_weights(classifier.state_dict(), tmp_path / "weights.pth")
    DetectionCheckpointer(model).load(weights)
    return backbone.eval()


def test_vit_gets_its_own_normalization_and_ignores_padding(tmp_path):
    classifier = timm.create_model("test_vit", dynamic_img_size=True).eval()
    nn.init.normal_(classifier.pos_embed)
    assert classifier.pretrained_cfg["mean"] == classifier.pretrained_cfg["std"] == (0.5,) * 3
    backbone = load_backbone(TimmTrunk(name="test_vit"), classifier, tmp_path)
    images = [torch.rand(1, 3, 48, 192) * 255, torch.rand(1, 3, 176, 64) * 255]
    batch = torch.cat(
        [
            F.pad((x - IMAGENET_MEAN) / IMAGENET_STD, (0, 192 - x.shape[3], 0, 176 - x.shape[2]))
            for x in images
        ]
    )
    for features, image in zip(backbone(batch)["block6"], images, strict=True):
        (expected,) = classifier.forward_intermediates(
            image / 127.5 - 1, indices=1, norm=True, intermediates_only=True
        )[0]
        padding = 0, 12 - expected.shape[2], 0, 11 - expected.shape[1]
        torch.testing.assert_close(features, F.pad(expected, padding), atol=1e-4, rtol=1e-4)


def test_content_mask_includes_interior_zeros_and_is_never_empty():
    images = torch.zeros(2, 3, 8, 8)
    images[0, 1, 4, 2] = -1
    mask = find_content_mask(images, 2)[:, 0]
    assert mask[0, :3, :2].all() and mask[0].sum() == 6
    assert mask[1, 0, 0] and mask[1].sum() == 1


def test_backbone_without_the_classifiers_last_blocks_loads(tmp_path):
    classifier = build_classifier("ghostnet_050")
    backbone = load_backbone(TimmTrunk(name="ghostnet_050"), classifier, tmp_path)
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_intermediates(images, intermediates_only=True)[-1]
    torch.testing.assert_close(backbone(images)["stride32"], expected, atol=1e-3, rtol=1e-3)


def test_channels_last_outputs_have_the_declared_shapes():
    with torch.device("meta"):
        backbone = TimmTrunk(name="swin_tiny_patch4_window7_224")
        features = backbone(torch.zeros(1, 3, 96, 160))
    for name, shape in backbone.output_shape().items():
        assert features[name].shape == (1, shape.channels, 96 // shape.stride, 160 // shape.stride)


@pytest.mark.parametrize(("freeze_at", "frozen_count"), [(1, 0), (3, 3), (5, 6)])
def test_freeze_at_freezes_a_vits_first_blocks(freeze_at, frozen_count):
    model = TimmTrunk(name="test_vit", freeze_at=freeze_at).body.model
    is_trainable = [any(p.requires_grad for p in block.parameters()) for block in model.blocks]
    assert is_trainable == [False] * frozen_count + [True] * (6 - frozen_count)
    assert not model.pos_embed.requires_grad


def test_checkpoint_without_input_transform_keeps_its_normalization(tmp_path):
    backbone = load_backbone(TimmTrunk(name="test_vit"), timm.create_model("test_vit"), tmp_path)
    backbone.load_state_dict(backbone.body.state_dict(prefix="body."))
    assert (backbone.input_scale == 1).all() and not backbone.input_shift.any()


def test_adapter_rejects_a_convolutional_model():
    with pytest.raises(ValueError, match=r"needs a ViT as MODEL\.TIMM\.NAME"):
        ViTAdapter(name="test_resnet")


def test_model_with_a_fixed_input_size_is_rejected_by_name():
    with torch.device("meta"), pytest.raises(ValueError, match="levit_128s cannot be a backbone"):
        TimmTrunk(name="levit_128s")


@pytest.fixture
def adapter():
    """With residual branches that are not the identity."""
    adapter = ViTAdapter(name="test_vit", freeze_at=5, channels=16).eval()
    for module in adapter.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.ones_(module.weight)
    return adapter


def test_adapter_ignores_padding(adapter):
    image = torch.randn(1, 3, 48, 64)
    expected, padded = adapter(image), adapter(F.pad(image, (0, 128, 0, 96)))
    for name, x in expected.items():
        actual = padded[name][..., : x.shape[2], : x.shape[3]]
        torch.testing.assert_close(actual, x, atol=1e-3, rtol=1e-3)


def test_adapter_is_one_graph_under_autocast(adapter, device):
    adapter, images = adapter.to(device), torch.randn(2, 3, 48, 64, device=device)
    compiled = torch.compile(adapter, backend="eager", fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        context = compiled(images)["context"]
    expected = adapter(images)["context"]
    assert (context - expected).norm() < 0.1 * expected.norm()
