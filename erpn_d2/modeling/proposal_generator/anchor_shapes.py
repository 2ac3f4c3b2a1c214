"""Anchor widths and heights: a default set, and k-means clustering of ground-truth boxes."""

import torch
from torch import Tensor

_KMEANS_ITERATIONS = 30
_MAX_CLUSTERED_BOXES = 50_000


def generate_default_shapes(shape_count: int) -> Tensor:
    """Return (shape_count, 2) shapes of 16 to 512 pixels, with aspect ratios 1, 2 and 1/2."""
    scales = torch.logspace(4, 9, shape_count, base=2)
    sqrt_ratios = torch.tensor([1, 2**0.5, 2**-0.5])[torch.arange(shape_count) % 3]
    return torch.stack([scales * sqrt_ratios, scales / sqrt_ratios], dim=1)


def cluster_shapes(box_sizes_wh: Tensor, shape_count: int) -> Tensor:
    """Cluster box sizes with k-means in log space.

    The L1 distance of log sizes approximates 1 - IoU, and weights small and large boxes equally.

    Args:
        box_sizes_wh: (K, 2) widths and heights.
    Returns:
        (shape_count, 2) widths and heights.
    """
    points = box_sizes_wh[box_sizes_wh.prod(dim=1).argsort(stable=True)].log()
    points = points[:: len(points) // _MAX_CLUSTERED_BOXES + 1]
    quantiles = (torch.arange(shape_count, device=points.device) + 0.5) / shape_count
    centroids = points[(quantiles * len(points)).long()]
    for _ in range(_KMEANS_ITERATIONS):
        cluster_indices = torch.cdist(points, centroids, p=1).argmin(dim=1)
        # The centroid of an empty cluster keeps its value.
        centroids = centroids.scatter_reduce(
            0, cluster_indices[:, None].expand(-1, 2), points, "mean", include_self=False
        )
    return centroids.exp()
