import huggingface_hub
import pytest
import torch
import torchvision
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager

from tests.helpers import build_small_model

DEPTH_50 = {"MODEL.RESNETS.DEPTH": 50, "MODEL.RESNETS.RES2_OUT_CHANNELS": 256}


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    network, path = (
        torchvision.models.resnet50().eval(),
        tmp_path_factory.mktemp("weights") / "a.pth",
    )
    torch.save(network.state_dict(), path)
    return network, PathManager.get_local_path(f"imagenet:{path}")


def load_fpn_composition(checkpoint_path, overrides):
    model = build_small_model("compositions/erpn_on_fpn", overrides=overrides)
    DetectionCheckpointer(model).load(checkpoint_path)
    return model


@torch.no_grad()
def test_fpn_composition_reproduces_torchvision_features(resnet50):
    (network, path), images = resnet50, torch.randn(1, 3, 64, 64)
    features = load_fpn_composition(path, DEPTH_50).backbone.bottom_up(images)["res5"]
    expected = torch.nn.Sequential(*list(network.children())[:-2])(images)
    assert torch.cosine_similarity(features.flatten(), expected.flatten(), 0) > 0.9999


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, "Check MODEL.RESNETS.DEPTH"),
        (DEPTH_50 | {"MODEL.RESNETS.STRIDE_IN_1X1": True}, "Caffe's. Set MODEL.RESNETS.STRIDE"),
        (DEPTH_50 | {"MODEL.PIXEL_STD": [1.0, 1.0, 1.0]}, "needs INPUT.FORMAT RGB"),
    ],
)
def test_mismatched_resnet_raises(resnet50, overrides, message):
    with pytest.raises(ValueError, match=message):
        load_fpn_composition(resnet50[1], overrides)


def test_client_error_and_truncated_file_give_one_line(tmp_path, monkeypatch):
    def raise_proxy_error(*args):
        raise RuntimeError("403\nForbidden")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_proxy_error)
    with pytest.raises(OSError, match=r"^Cannot download .*Cause: 403 Forbidden$"):
        PathManager.get_local_path("imagenet:resnet18.tv_in1k")
    (tmp_path / "a.safetensors").write_bytes(b"\xff" * 20)
    with pytest.raises(ValueError, match=r"a\.safetensors is truncated or corrupt"):
        PathManager.get_local_path(f"imagenet:{tmp_path}/a.safetensors")
