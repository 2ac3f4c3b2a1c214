"""What the predictors of a run and of an ONNX file share: inputs, batching and thresholds."""

import itertools
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.data.detection_utils import convert_PIL_to_numpy
from PIL import Image

from ..config.settings import Setting
from ..data.bit_depth import scale_to_uint8
from ..data.images import convert_pillow_image, decode_image, read_image
from ..data.slicing import Slicing
from ..evaluation.thresholds import Thresholds
from ..utils.files import PathLike
from .filtering import DetectionFilter, Threshold, resolve_thresholds
from .resizing import apply_test_augmentations
from .slicing import predict_sliced

type ImageLike = PathLike | bytes | np.ndarray | Image.Image


class BasePredictor(ABC):
    """Detects objects in images in memory.

    Attributes:
        classes, category_ids: the name and the training dataset's id of each class index.
        batch_size: the maximum number of images in a forward pass.
        thresholds, slicing: those that training stored.
        detection_filter: applied by `__call__`, but not by `predict_batch`.
    """

    classes: list[str]
    category_ids: Sequence[int]
    thresholds: Thresholds | None
    slicing: Slicing | None
    has_instances: bool
    has_proposals: bool
    prefers_proposals = False  # its classes are not those of its dataset
    batch_size = 1
    detection_filter: DetectionFilter | None = None
    _augmentations: T.AugmentationList
    _image_format = "RGB"
    _pins_memory = False

    @abstractmethod
    def get_setting(self, setting: Setting[Any]) -> Any:
        """Return the model's score threshold or one of its limits."""

    def copy_unless_fixed(self, values: Mapping[Setting[Any], Any]) -> Self | None:
        """Return a predictor with other settings; None if one of them must not change."""
        return None

    @abstractmethod
    def _run_model(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the outputs, on the CPU, for inputs of equal size."""

    def _build_filter(
        self, threshold: Threshold | None, precision: float | None, agnostic_nms: bool
    ) -> DetectionFilter | None:
        if threshold is None and precision is None:
            return DetectionFilter(None, True) if agnostic_nms else None
        return DetectionFilter(
            resolve_thresholds(threshold, precision, self.classes, self.thresholds), agnostic_nms
        )

    def check_has_proposals(self) -> None:
        if not self.has_proposals:
            raise ValueError("The model has no proposal generator, so no proposals.")

    def __call__(self, images: ImageLike | Iterable[ImageLike], proposals: bool = False) -> Any:
        """Detect objects in one image or several.

        Args:
            images: each a file path, a file's bytes, a Pillow image, an (H, W, 3) uint8 RGB array,
                or a uint16 array of that shape or (H, W).
            proposals: also return the proposals.
        Returns:
            Detectron2's output dict, or a list of them for several images. "instances" and
            "proposals" are on the CPU, sorted by descending score, in the image's coordinates.
        """
        if proposals:
            self.check_has_proposals()
        if (
            isinstance(images, str | bytes | os.PathLike | Image.Image)
            or getattr(images, "ndim", 4) < 4
        ):
            return self([images], proposals)[0]  # type: ignore[list-item]
        inputs = (self.preprocess_image(_to_rgb_array(image)) for image in images)
        batches = itertools.batched(inputs, self.batch_size)
        outputs = [output for batch in batches for output in self.predict_batch(batch)]
        for output in outputs if self.has_instances else ():
            if self.detection_filter:
                output["instances"] = self.detection_filter(output["instances"])
            if not proposals:
                output.pop("proposals", None)
        return outputs

    def preprocess_image(self, image_rgb: np.ndarray) -> dict[str, Any]:
        """Convert an (H, W, 3) uint8 RGB array to the model's input dict. It is thread-safe."""
        pixels, (height, width) = image_rgb, image_rgb.shape[:2]
        if self._image_format not in ("RGB", "BGR"):
            pixels = convert_PIL_to_numpy(Image.fromarray(image_rgb), self._image_format)
        if not self.slicing:
            pixels = apply_test_augmentations(pixels, self._augmentations)
        pixels = pixels[:, :, ::-1] if self._image_format == "BGR" else pixels
        if self.slicing:  # a tensor would be a copy of the whole image
            return {"pixels": pixels}
        image = torch.from_numpy(np.array(pixels, order="C")).permute(2, 0, 1)
        return {
            "image": image.pin_memory() if self._pins_memory else image,
            "height": height,
            "width": width,
        }

    @torch.no_grad()
    def predict_batch(self, inputs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Run the model on the outputs of `preprocess_image`.

        Only images of equal size share a forward pass, because padding would change the results.
        """
        if self.slicing:
            arguments = self._run_model, self.slicing, self._augmentations, self.batch_size
            return [predict_sliced(record["pixels"], *arguments) for record in inputs]
        indices_by_shape = defaultdict(list)
        for index, record in enumerate(inputs):
            indices_by_shape[record["image"].shape].append(index)
        outputs: dict[int, dict[str, Any]] = {}
        for indices in indices_by_shape.values():
            outputs |= zip(indices, self._run_model([inputs[i] for i in indices]), strict=True)
        return [outputs[index] for index in range(len(inputs))]


def _to_rgb_array(image: Any) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, bytes):
        return decode_image(image)
    if isinstance(image, Image.Image):
        return convert_pillow_image(image)
    if not isinstance(image, np.ndarray):
        raise TypeError(
            f"Expected a path, bytes, a Pillow image or an array, got {type(image).__name__}"
        )
    is_image = image.ndim > 1 and image.size > 0
    if is_image and image.dtype.type is np.uint16 and image.shape[2:] in ((), (3,)):
        return np.asarray(Image.fromarray(scale_to_uint8(image)).convert("RGB"))
    if not is_image or image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise ValueError(f"Expected an (H, W, 3) uint8 RGB array, got {image.shape} {image.dtype}")
    return image
