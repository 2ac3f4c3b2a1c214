"""Winograd's transforms (Lavin and Gray, 2016), applied to a whole channels-last feature map.

A tile has `tile_size` x `tile_size` outputs and `(tile_size + 2) ** 2` components in the Winograd
domain. Each transform is a weighted sum of pixels or components, so it is one `embedding_bag`,
which also does the padding and cropping.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# By tile size. Symmetric points give sparse transforms, and these have less rounding error than
# the standard ±1 and ±2.
_INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_TILES_PER_STRIP = 256  # bounds the memory, and keeps a strip in the cache


class SparseTransform(NamedTuple):
    """A sparse matrix with the same number of terms in each row."""

    indices: Tensor  # (..., terms) column indices
    weights: Tensor  # (..., terms)

    def __call__(self, values: Tensor) -> Tensor:
        """Multiply by (..., C) `values`, whose leading dimensions are flattened."""
        rows = values.flatten(0, -2)
        return F.embedding_bag(self.indices, rows, mode="sum", per_sample_weights=self.weights)


def _make_range(length: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device="cpu")


def _build_vandermonde(tile_size: int, coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at the interpolation points and infinity."""
    powers = _make_range(coefficient_count).double()
    values = powers.new_tensor(_INTERPOLATION_POINTS[tile_size])[:, None] ** powers
    return torch.cat([values, (powers == coefficient_count - 1)[None]])


def build_filter_transform(tile_size: int) -> Tensor:
    """Return the (components, 9) matrix that maps a 3x3 filter to the Winograd domain."""
    matrix = _build_vandermonde(tile_size, 3)
    return torch.kron(matrix, matrix).float()


def _convert_to_sparse(matrix: Tensor) -> SparseTransform:
    term_count = int((matrix.abs() > 1e-9).sum(1).max())
    indices = matrix.abs().topk(term_count).indices
    return SparseTransform(indices.int(), matrix.gather(1, indices).float())


def _combine_axes(vertical: SparseTransform, horizontal: SparseTransform) -> SparseTransform:
    """Return the Kronecker product, for each tile, of two (tiles, outputs, terms) transforms."""
    _, output_count, term_count = vertical.indices.shape
    shape = -1, output_count, output_count, term_count, term_count
    # Broadcasting over short trailing dimensions is slow, so both operands are materialized first.
    row_indices, row_weights = (
        tensor[:, :, None, :, None].expand(shape).flatten(1)[:, None] for tensor in vertical
    )
    column_indices, column_weights = (
        tensor[:, None, :, None, :].expand(shape).flatten(1) for tensor in horizontal
    )
    return SparseTransform(
        (row_indices + column_indices).view(-1, term_count**2),
        (row_weights * column_weights).view(-1, term_count**2),
    )


class StripTransforms:
    """The transforms of a horizontal strip of `height` x `width` outputs.

    Args:
        top_halo, bottom_halo: the number of additional input rows: 0 at the feature map's
            border, otherwise 1.
    """

    def __init__(
        self, tile_size: int, height: int, width: int, top_halo: int, bottom_halo: int
    ) -> None:
        self.tile_size, self.height, self.width = tile_size, height, width
        self.top_halo, self.bottom_halo = top_halo, bottom_halo

    @functools.cached_property
    def input_transform(self) -> SparseTransform:
        """Maps input pixels to components."""
        matrix = _build_vandermonde(self.tile_size, self.tile_size + 2).inverse().T
        row_count = self.top_halo + self.height + self.bottom_halo
        return self._tile_matrix(matrix, self.top_halo - 1, -1, row_count)

    @functools.cached_property
    def output_transform(self) -> SparseTransform:
        """Maps components to output pixels."""
        tile_size, input_tile_size = self.tile_size, self.tile_size + 2
        sparse = _convert_to_sparse(_build_vandermonde(tile_size, tile_size).T)

        def build_axis(length: int, tile_stride: int, stride: int) -> SparseTransform:
            positions = _make_range(length)
            tile_indices, offsets = positions[:, None] // tile_size, positions % tile_size
            indices = tile_indices * tile_stride + sparse.indices[offsets] * stride
            return SparseTransform(indices[:, None], sparse.weights[offsets, None])

        tiles_per_row = -(-self.width // tile_size)
        return _combine_axes(
            build_axis(self.height, tiles_per_row * input_tile_size**2, input_tile_size),
            build_axis(self.width, input_tile_size**2, 1),
        )

    @functools.cached_property
    def grad_output_transform(self) -> SparseTransform:
        """The transpose of `output_transform`."""
        matrix = _build_vandermonde(self.tile_size, self.tile_size)
        return self._tile_matrix(matrix, 0, 0, self.height)

    def _tile_matrix(self, matrix: Tensor, top: int, left: int, row_count: int) -> SparseTransform:
        """Apply `matrix` on both axes of each tile of a zero-padded `row_count` x `width` map.

        The first tile starts at row `top` and column `left`.
        """
        sparse = _convert_to_sparse(matrix)

        def build_axis(length: int, start: int, input_length: int, stride: int) -> SparseTransform:
            indices = sparse.indices + _make_range(length)[:: self.tile_size, None, None] + start
            clamped = indices.clamp(0, input_length - 1)
            return SparseTransform(clamped * stride, sparse.weights * (indices == clamped))

        return _combine_axes(
            build_axis(self.height, top, row_count, self.width),
            build_axis(self.width, left, self.width, 1),
        )


_get_strip_transforms = functools.lru_cache(maxsize=16)(StripTransforms)


def iter_strips(
    tile_size: int, height: int, width: int
) -> Iterator[tuple[StripTransforms, slice, slice]]:
    """Yield the transforms, input rows and output rows of each strip of a feature map."""
    rows_per_strip = tile_size * max(_TILES_PER_STRIP * tile_size // width, 1)
    for start in range(0, height, rows_per_strip):
        end = min(start + rows_per_strip, height)
        top_halo, bottom_halo = int(start > 0), int(end < height)
        transforms = _get_strip_transforms(tile_size, end - start, width, top_halo, bottom_halo)
        yield transforms, slice(start - top_halo, end + bottom_halo), slice(start, end)
