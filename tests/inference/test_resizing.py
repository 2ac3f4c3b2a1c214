import numpy as np
import pytest
from detectron2.data import transforms as T

from erpn_d2.inference.resizing import apply_test_augmentations


@pytest.mark.parametrize(("height", "tolerance"), [(400, 0), (1201, 1)])
def test_resize_matches_detectron2(height, tolerance):
    pixels = np.random.default_rng(0).integers(256, size=(height, 1777, 3), dtype=np.uint8)[::-1]
    resize = T.ResizeShortestEdge(320, 533)
    actual = apply_test_augmentations(pixels, T.AugmentationList([resize]))
    expected = resize.get_transform(pixels).apply_image(pixels)
    assert np.abs(actual.astype(int) - expected).max() <= tolerance
