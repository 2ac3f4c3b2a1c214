"""Scale jitter, cropping and color jitter, for schedules of many epochs."""

import numpy as np
from detectron2.data import transforms as T

from ..utils.checks import check_range


class _CropTransform(T.CropTransform):
    """Only shifts polygons. Clipping them would need Shapely, which rejects some real ones."""

    def apply_polygons(self, polygons: list[np.ndarray]) -> list[np.ndarray]:
        return [self.apply_coords(polygon) for polygon in polygons]


class _RandomCrop(T.RandomCrop):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        crop = super().get_transform(image)
        return _CropTransform(crop.x0, crop.y0, crop.w, crop.h)


class Jitter(T.Augmentation):
    """Zooms an image in or out, crops it to at most its previous size, and changes its colors.

    Args:
        max_zoom: the zoom is log-uniform between 1 / `max_zoom` and `max_zoom`.
        color: the maximum relative change of brightness, contrast and saturation.
    """

    def __init__(self, max_zoom: float = 1.25, color: float = 0.2) -> None:
        check_range("max_zoom", max_zoom, 1)
        check_range("color", color, 0, 1)
        self.max_zoom, self.color = max_zoom, color

    def __call__(self, aug_input: T.AugInput) -> T.Transform:
        height, width, channel_count = aug_input.image.shape
        zoom = self.max_zoom ** np.random.uniform(-1, 1)
        limits = 1 - self.color, 1 + self.color
        augmentations = [
            T.Resize((max(1, round(height * zoom)), max(1, round(width * zoom)))),
            _RandomCrop("absolute", (height, width)),
            T.RandomBrightness(*limits),
            T.RandomContrast(*limits),
            *([T.RandomSaturation(*limits)] if channel_count == 3 else []),
        ]
        return T.AugmentationList(augmentations)(aug_input)
