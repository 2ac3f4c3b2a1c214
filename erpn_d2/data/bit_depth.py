"""Scaling images with more than 8 bits per sample to the 8 bits that the models take."""

import math

import numpy as np

_OUTLIER_FRACTION = 1e-4  # at each end of the range: hot and dead pixels
_MAX_QUANTILE_SAMPLES = 2**22
_MIN_WINDOW_USAGE = 1 / 8
_CHUNK_SIZE = 2**22  # samples; bounds the float copy


def scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Map (H, W) or (H, W, 3) `pixels` linearly from `select_window` to 0..255. NaN becomes 0."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = select_window(pixels)
    scaled = np.empty(pixels.shape, np.uint8)
    row_count = max(1, _CHUNK_SIZE // pixels[0].size)
    for start in range(0, len(pixels), row_count):
        rows = pixels[start : start + row_count].astype(np.float64).clip(low, high)
        scaled[start : start + row_count] = np.nan_to_num((rows - low) * (255 / (high - low)) + 0.5)
    return scaled


def select_window(pixels: np.ndarray) -> tuple[float, float]:
    """Return the values that become 0 and 255. docs/datasets.md states the rule."""
    stride = math.ceil(math.sqrt(pixels.size / _MAX_QUANTILE_SAMPLES))
    values = pixels[::stride, ::stride].flatten()
    is_float = values.dtype.kind == "f"
    if is_float:  # the extreme values mark missing data in GeoTIFF files
        values = values[np.abs(values) < np.finfo(values.dtype).max]
    if not values.size:
        return 0, 1
    rank = min(math.ceil(_OUTLIER_FRACTION * values.size), values.size // 100)
    values.partition([rank, values.size - 1 - rank])
    low, high = float(values[rank]), float(values[-1 - rank])
    bit_count = max(8, math.ceil(max(high, 0)).bit_length())
    full_scale = 1 if is_float and high <= 1 else 2**bit_count - 1
    if low < high and (low < 0 or high - low < _MIN_WINDOW_USAGE * full_scale):
        return low, high
    return 0, full_scale
