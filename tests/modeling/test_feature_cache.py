import os

import pytest
import torch
import torch.nn.functional as F

from erpn_d2.modeling import TimmTrunk
from erpn_d2.modeling.backbone.feature_cache import FeatureCache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ERPN_CACHE_DIR", str(tmp_path))
    return tmp_path / "erpn_features"


def build_counting_backbone(name="test_vit", freeze_at=5):
    """Return a backbone, and a list that grows each time that its pretrained layers run."""
    torch.manual_seed(0)
    backbone, calls = TimmTrunk(name=name, freeze_at=freeze_at).train(), []
    backbone.body.register_forward_hook(lambda *_: calls.append(None))
    return backbone, calls


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_hit_equals_miss_and_disabled_cache(name, monkeypatch, cache_directory):
    images = torch.randn(2, 3, 32, 64)
    backbone, calls = build_counting_backbone(name)
    miss, hit = backbone(images), backbone(images)
    assert len(calls) == len(list(cache_directory.iterdir())) == 2
    torch.testing.assert_close(hit, miss, atol=0, rtol=0)
    torch.testing.assert_close(hit, backbone.eval()(images), atol=2e-3, rtol=2e-3)

    monkeypatch.setenv("ERPN_CACHE_GB", "0")
    backbone, calls = build_counting_backbone(name)
    torch.testing.assert_close(backbone(images), hit, atol=0, rtol=0)
    assert len(calls) == 2


def test_key_depends_on_pixels_and_weights_but_not_on_padding():
    backbone, calls = build_counting_backbone()
    image = torch.randn(1, 3, 32, 48)
    features = backbone(image)["block6"]
    padded_features = backbone(F.pad(image, (0, 16, 0, 32)))["block6"]
    assert torch.equal(padded_features, F.pad(features, (0, 1, 0, 2))) and len(calls) == 1
    image[0, 0, 0, 0] += 1e-3
    backbone(image)
    assert len(calls) == 2
    backbone.body.model.norm.bias.add_(1)
    torch.testing.assert_close(backbone(image)["block6"], features + 1, atol=1e-2, rtol=0)


def test_trainable_backbone_and_inference_write_nothing(cache_directory):
    images = torch.randn(1, 3, 32, 32)
    assert build_counting_backbone(freeze_at=4)[0](images)["block6"].requires_grad
    build_counting_backbone()[0].eval()(images)
    assert not cache_directory.exists()


def test_limit_evicts_least_recently_used(monkeypatch, cache_directory):
    monkeypatch.setenv("ERPN_CACHE_GB", "0.0001")
    cache = FeatureCache()
    for index in range(100):
        for key in "reused", str(index):
            cache.get_or_compute(key, lambda: {"x": torch.zeros(2000)})
        os.utime(cache_directory / f"{index}.features", (index, index))
        assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= 100_000
    keys = {path.stem for path in cache_directory.iterdir()}
    assert {"reused", "99"} <= keys and "50" not in keys


def test_truncated_file_is_recomputed(cache_directory):
    cache = FeatureCache()
    cache.get_or_compute("key", lambda: {"x": torch.zeros(100)})
    os.truncate(cache_directory / "key.features", 150)
    assert cache.get_or_compute("key", lambda: {"x": torch.ones(100)})["x"].all()


def test_unwritable_directory_disables_the_cache(cache_directory, logged_warnings):
    cache_directory.touch()
    cache = FeatureCache()
    for _ in range(2):
        assert cache.get_or_compute("key", lambda: {"x": torch.ones(1)})["x"] == 1
    assert len(logged_warnings) == 1


@pytest.mark.parametrize("limit", ["-1", "20GB", "nan"])
def test_invalid_limit_names_the_variable(limit, monkeypatch):
    monkeypatch.setenv("ERPN_CACHE_GB", limit)
    with pytest.raises(ValueError, match="ERPN_CACHE_GB"):
        FeatureCache()
