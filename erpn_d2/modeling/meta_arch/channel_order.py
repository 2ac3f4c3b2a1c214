"""Detecting a mapper that gives BGR to an RGB model, or the reverse."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...data import read_image

_IMAGE_COUNT = 8
_BIN_COUNT = 41  # odd, so that gray is inside a bin
_SAMPLES_PER_AXIS = 128
# By how much swapping raises the Bhattacharyya coefficient: in the mean, and in every image.
_MIN_MEAN_GAIN, _MIN_GAIN = 0.05, -0.02


class ChannelOrderCheck:
    """Compares the colors of the first training images with their files. Crops keep colors.

    Args:
        input_format: the model's. Nothing is checked unless it is "RGB" or "BGR".
    """

    def __init__(self, input_format: str | None) -> None:
        self._input_format = input_format
        self._evidence: list[float] = [] if input_format in ("RGB", "BGR") else [0] * _IMAGE_COUNT

    def add_records(self, records: Iterable[dict[str, Any]]) -> None:
        """Raise ValueError once the mapped `records` show that red and blue are swapped."""
        for record in itertools.islice(records, _IMAGE_COUNT - len(self._evidence)):
            self._evidence.append(0)
            with contextlib.suppress(KeyError, TypeError, ValueError):  # it is not from a file
                self._evidence[-1] = self._measure_swap(record)
            is_complete = len(self._evidence) == _IMAGE_COUNT
            if (
                is_complete
                and min(self._evidence) > _MIN_GAIN
                and np.mean(self._evidence) > _MIN_MEAN_GAIN
            ):
                raise ValueError(
                    f"The model expects {self._input_format} images (INPUT.FORMAT), but the mapper "
                    "swaps red and blue, as the one in Detectron2's tutorial does for RGB. In the "
                    f'mapper, call read_image(file_name, format="{self._input_format}").'
                )

    def _measure_swap(self, record: dict[str, Any]) -> float:
        expected = read_image(record["file_name"])[..., :: 1 if self._input_format == "RGB" else -1]
        actual = record["image"].detach().permute(1, 2, 0).cpu().numpy()
        histogram = _compute_chroma_histogram(expected)
        as_given, swapped = (
            np.sqrt(histogram * _compute_chroma_histogram(x)).sum()
            for x in (actual, actual[..., ::-1])
        )
        return float(swapped - as_given)


def _compute_chroma_histogram(pixels: np.ndarray) -> np.ndarray:
    """Return the distribution of the colors of (H, W, 3) `pixels`, regardless of brightness."""
    stride = max(1, max(pixels.shape[:2]) // _SAMPLES_PER_AXIS)
    first, green, last = np.moveaxis(pixels[::stride, ::stride].astype(float), 2, 0)
    differences = (first - green).ravel(), (last - green).ravel()
    return np.histogram2d(*differences, _BIN_COUNT, [(-256, 256)] * 2)[0] / green.size
