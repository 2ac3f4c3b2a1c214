"""The layers of a second stage that is fitted without gradients.

Their buffers have fixed shapes, padded with zeros, because Detectron2's checkpointer skips a
tensor whose shape has changed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import roi_align
from ...layers.boxes import get_box_sizes
from .pooling import convert_boxes_to_rois

EMBEDDING_DIM = 512
MAX_VECTORS = 2048

IMAGES_KEY = "images"  # of the normalized images, among the feature maps

_SAMPLING_RATIO = 2
_CELL_SIZE, _ORIENTATION_COUNT = 4, 8


class PooledFeature(NamedTuple):
    """A feature map, and how it is pooled."""

    name: str
    channels: int
    scale: float  # 1 / stride
    grid_size: int
    margin: float  # added to each edge of a box, as a fraction of its size

    @property
    def dim(self) -> int:
        return self.channels * self.grid_size**2


PIXEL_FEATURES = (  # the margin shows where the object ends
    PooledFeature("colors", 3, 1 / _CELL_SIZE, 8, 0.2),
    PooledFeature("gradients", _ORIENTATION_COUNT, 1 / _CELL_SIZE, 8, 0.2),
)


class PixelFeatures(nn.Module):
    """Mean colors and histograms of oriented gradients: the edges that a coarse backbone lacks."""

    filters: Tensor  # (orientations, 3, 3, 3) directional derivatives of the gray image

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(_ORIENTATION_COUNT).view(-1, 1, 1, 1) * math.tau / _ORIENTATION_COUNT
        dx = torch.tensor([[0, 0, 0], [-1, 0, 1], [0, 0, 0]]) / 3
        filters = (angles.cos() * dx + angles.sin() * dx.T).repeat(1, 3, 1, 1)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the `PIXEL_FEATURES` of (N, 3, H, W) normalized images."""
        images = F.pad(images.float(), (0, _CELL_SIZE - 1, 0, _CELL_SIZE - 1))
        images = images.contiguous(memory_format=torch.channels_last)
        derivatives = F.conv2d(images, self.filters, padding=1).relu()
        squares = derivatives * derivatives
        # The gradient's magnitude, times the cubed cosine of its angle to each orientation.
        votes = derivatives * squares / (squares.sum(dim=1, keepdim=True) / 2 + 1e-6)
        return {
            "colors": F.avg_pool2d(images, _CELL_SIZE),
            "gradients": F.avg_pool2d(votes, _CELL_SIZE).sqrt(),
        }


class ROIEmbedding(nn.Module):
    """Maps boxes to unit vectors: ROIAlign, normalization of each feature map, and a projection.

    Args:
        inputs: the backbone's feature maps. `PIXEL_FEATURES` are added.
    """

    mean: Tensor  # (C,) of the pooled features
    projection: Tensor  # (EMBEDDING_DIM, C)

    def __init__(self, inputs: Sequence[PooledFeature]) -> None:
        super().__init__()
        self.inputs, self.pixel_features = [*inputs, *PIXEL_FEATURES], PixelFeatures()
        dim = sum(feature.dim for feature in self.inputs)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("projection", torch.zeros(EMBEDDING_DIM, dim))

    def pool(self, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
        """Return the (N * M, C) features of (N, M, 4) `boxes`. `features` has `IMAGES_KEY`."""
        features = features | self.pixel_features(features[IMAGES_KEY])
        sizes, parts = get_box_sizes(boxes), []
        for name, _, scale, grid_size, margin in self.inputs:
            rois = convert_boxes_to_rois(boxes + margin * torch.cat([-sizes, sizes], dim=2))
            pooled = roi_align(features[name], rois, (grid_size, grid_size), scale, _SAMPLING_RATIO)
            parts.append(pooled.float().permute(0, 2, 3, 1).flatten(1))
        return torch.cat(parts, dim=1)

    def normalize(self, pooled: Tensor) -> Tensor:
        """Center the (R, C) features, and give each feature map's part a norm of 1."""
        parts = (pooled - self.mean).split([feature.dim for feature in self.inputs], dim=1)
        return torch.cat([F.normalize(part, dim=1) for part in parts], dim=1)

    def forward(self, pooled: Tensor) -> Tensor:
        """Return the (R, EMBEDDING_DIM) embeddings of the result of `pool`."""
        return F.normalize(F.linear(self.normalize(pooled), self.projection), dim=1)


class KernelExpansion(nn.Module):
    """Weighted sums of RBF kernels around unit vectors: SVMs, or kernel ridge regressions."""

    vectors: Tensor  # (MAX_VECTORS, EMBEDDING_DIM)
    coefficients: Tensor  # (outputs, MAX_VECTORS)
    intercepts: Tensor  # (outputs,)
    gamma: Tensor

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(MAX_VECTORS, EMBEDDING_DIM))
        self.register_buffer("coefficients", torch.zeros(output_count, MAX_VECTORS))
        self.register_buffer("intercepts", torch.zeros(output_count))
        self.register_buffer("gamma", torch.zeros(()))

    def set_state(
        self, vectors: Tensor, coefficients: Tensor, intercepts: Tensor, gamma: float
    ) -> None:
        """Store (n, EMBEDDING_DIM) `vectors` and their (outputs, n) `coefficients`."""
        self.vectors.zero_()[: len(vectors)] = vectors
        self.coefficients.zero_()[:, : len(vectors)] = coefficients
        self.intercepts.copy_(intercepts)
        self.gamma.fill_(gamma)

    def forward(self, embeddings: Tensor) -> Tensor:
        kernel = compute_unit_kernel(embeddings, self.vectors, self.gamma)
        return F.linear(kernel, self.coefficients, self.intercepts)


def compute_unit_kernel(a: Tensor, b: Tensor, gamma: Tensor | float) -> Tensor:
    """Return the (m, n) RBF kernel of (m, d) and (n, d) unit vectors."""
    return (2 * gamma * (F.linear(a, b) - 1)).exp()
