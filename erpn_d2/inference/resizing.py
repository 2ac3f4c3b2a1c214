"""Resizing an image for inference. For a photograph, Pillow would take as long as the model."""

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.data import transforms as T
from PIL import Image

_MIN_LARGE_PIXELS = 2_000_000


def apply_test_augmentations(pixels: np.ndarray, augmentations: T.AugmentationList) -> np.ndarray:
    """Transform (H, W, C) `pixels`. A large image's result differs by at most one gray level."""
    is_large = pixels.shape[0] * pixels.shape[1] >= _MIN_LARGE_PIXELS and pixels.dtype == np.uint8
    if is_large and [type(x) for x in augmentations.augs] == [T.ResizeShortestEdge]:
        resize = augmentations.augs[0].get_transform(pixels)
        if isinstance(resize, T.ResizeTransform) and resize.interp == Image.Resampling.BILINEAR:
            image = torch.from_numpy(np.require(pixels, requirements="CW")).permute(2, 0, 1)[None]
            size = resize.new_h, resize.new_w
            image = F.interpolate(image, size, mode="bilinear", antialias=True)
            return image[0].permute(1, 2, 0).numpy()
    aug_input = T.AugInput(pixels)
    augmentations(aug_input)
    return aug_input.image
