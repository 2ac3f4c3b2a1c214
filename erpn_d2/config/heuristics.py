"""The formulas and constants of auto-configuration."""

import math

import numpy as np

from ..data import DatasetSummary
from ..data.box_sizes import compute_resize_scales
from ..data.slicing import Slicing
from .settings import Setting, Settings

DEFAULT_SEED = 1
MILESTONE_FRACTIONS = (0.75, 0.92)
MAX_LEARNING_RATE = 0.02  # that of Detectron2's COCO schedule
MAX_ASPECT_RATIO = 5 / 3  # the limit on the long edge, relative to the short edge
DEFAULT_STRIDE, FINE_STRIDE = 8, 4

_WARMUP_FRACTION, _MAX_WARMUP_ITERATIONS = 1 / 6, 500
_SMALL_BOX_SIZE = 16  # input pixels
_TINY_BOX_SIZE = 12  # input pixels; below it, recall at DEFAULT_STRIDE is low
_SLICED_BOX_SIZE = 32  # input pixels
_MAX_SLICED_RESIZE = 1 / 3  # in an image that shrinks less, a larger input is enough
_MAX_SMALL_FRACTION = 0.25  # of the boxes that may be small, and of the classes that may be tiny


def select_batch_size(is_gpu: bool, world_size: int) -> int:
    """Return the total batch size, a multiple of `world_size`."""
    return math.ceil((8 if is_gpu else 2) / world_size) * world_size


def select_learning_rate(batch_size: int) -> float:
    """Scale the learning rate with the square root of `batch_size`."""
    return round(min(0.01 * math.sqrt(batch_size / 2), MAX_LEARNING_RATE), 4)


def select_max_iter(is_gpu: bool, image_count: int, batch_size: int) -> int:
    """Return the number of iterations for a training set of `image_count` images."""
    if is_gpu:
        sample_count = np.clip(16 * image_count, 8_000, 1_440_000)
    else:  # 600 iterations of 2 for 292 images; larger sets get fewer epochs, to finish in hours
        sample_count = np.clip(1200 * math.sqrt(image_count / 292), 600, 12_000)
    return max(10, 10 * round(sample_count / batch_size / 10))


def select_warmup_fraction(max_iter: int) -> float:
    return min(_WARMUP_FRACTION, _MAX_WARMUP_ITERATIONS / max_iter)


def select_short_edge(is_gpu: bool, summary: DatasetSummary) -> int:
    """Return the default short edge, or a larger one for small boxes; at most 2x upscaling."""
    default_edge, max_edge = get_default_short_edge(is_gpu), 1344 if is_gpu else 800
    # For each box, the short edge at which its image keeps its original size.
    native_edges = 1 / compute_resize_scales(summary.box_image_sizes_wh, 1, MAX_ASPECT_RATIO)
    small_size = np.quantile(_compute_box_scales(summary) / native_edges, _MAX_SMALL_FRACTION)
    required_edge = 32 * math.ceil(round(_SMALL_BOX_SIZE / small_size / 32, 6))
    upscaled_edge = round(2 * float(np.median(native_edges)), 6)  # round off the reciprocal's error
    return int(min(np.clip(required_edge, default_edge, max_edge), upscaled_edge))


def get_default_short_edge(is_gpu: bool) -> int:
    return 600 if is_gpu else 320


def needs_slicing(summary: DatasetSummary, short_edge: int) -> bool:
    """Return whether resizing to `short_edge` makes boxes tiny that are not tiny in the file."""
    scales = compute_resize_scales(
        summary.box_image_sizes_wh, short_edge, short_edge * MAX_ASPECT_RATIO
    )
    small_size = np.quantile(_compute_box_scales(summary) * scales, _MAX_SMALL_FRACTION)
    return bool(small_size < _TINY_BOX_SIZE and np.median(scales) <= _MAX_SLICED_RESIZE)


def select_slicing(summary: DatasetSummary, short_edge: int) -> Slicing:
    """Scale tiles so that small boxes have `_SLICED_BOX_SIZE`; upscale only those below small."""
    small_size = float(np.quantile(_compute_box_scales(summary), _MAX_SMALL_FRACTION))
    scale = min(_SLICED_BOX_SIZE / small_size, float(np.clip(_SMALL_BOX_SIZE / small_size, 1, 2)))
    tile_size, long_sides = round(short_edge / scale), summary.box_sizes_wh.max(axis=1)
    overlap = min(math.ceil(1.1 * np.quantile(long_sides, 0.99)), tile_size // 2)
    return Slicing(round(scale, 4), tile_size, overlap, bool((long_sides > tile_size / 2).any()))


def select_stride(summary: DatasetSummary, short_edge: int, max_size: int) -> int:
    """Return DFPN's stride for an input size. Classes count equally, as they do in AP."""
    scales = compute_resize_scales(summary.box_image_sizes_wh, short_edge, max_size)
    is_tiny_box = (_compute_box_scales(summary) * scales).round(6) < _TINY_BOX_SIZE
    box_counts = np.bincount(summary.box_classes)
    is_tiny_class = np.bincount(summary.box_classes, is_tiny_box) > box_counts / 2
    has_tiny_classes = is_tiny_class[box_counts > 0].mean() >= _MAX_SMALL_FRACTION
    return FINE_STRIDE if has_tiny_classes else DEFAULT_STRIDE


def _compute_box_scales(summary: DatasetSummary) -> np.ndarray:
    """Return the (K,) square roots of the box areas."""
    return np.sqrt(summary.box_sizes_wh.prod(axis=1))


def compute_min_topk_limits(max_boxes_per_image: int) -> dict[Setting[int | None], int]:
    """Return the minimum of each top-k limit at which it does not cap recall."""
    return {
        Settings.pre_nms_topk_train: 20 * max_boxes_per_image,
        Settings.pre_nms_topk_test: 20 * max_boxes_per_image,
        Settings.post_nms_topk_train: 2 * max_boxes_per_image,
        Settings.post_nms_topk_test: 2 * max_boxes_per_image,
        Settings.detections_per_image: math.ceil(1.5 * max_boxes_per_image),
    }
