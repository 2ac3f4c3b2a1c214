"""RoI pooling and keypoint outputs for channels-last feature maps."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead
from torch import Tensor, nn
from torchvision.ops import RoIPool

from ...layers import roi_align


class FastROIAlign(ROIAlign):
    """`ROIAlign` on this package's channels-last kernels."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return roi_align(
            features, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )


class Float32RoIPool(RoIPool):
    """`RoIPool` with float32 inputs: torchvision's CPU kernel does not support autocast."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return super().forward(features.float(), rois.float()).to(features.dtype)


def convert_boxes_to_rois(boxes: Tensor) -> Tensor:
    """Convert (N, M, 4) `boxes` to (N * M, 5) rows of image index and box."""
    image_count, box_count = boxes.shape[:2]
    image_indices = torch.arange(image_count, dtype=boxes.dtype, device=boxes.device)
    rois = torch.cat([image_indices[:, None, None].expand(-1, box_count, 1), boxes], dim=2)
    return rois.flatten(0, 1)


def replace_level_poolers(roi_heads: nn.Module) -> None:
    """Install `FastROIAlign` or `Float32RoIPool` in each `ROIPooler` of `roi_heads`."""
    for child in roi_heads.children():
        if isinstance(child, ROIPooler):
            child.level_poolers = nn.ModuleList(map(_convert_level_pooler, child.level_poolers))


def _convert_level_pooler(pooler: nn.Module) -> nn.Module:
    if isinstance(pooler, ROIAlign):
        return FastROIAlign(
            pooler.output_size, pooler.spatial_scale, pooler.sampling_ratio, pooler.aligned
        )
    if isinstance(pooler, RoIPool):
        return Float32RoIPool(pooler.output_size, pooler.spatial_scale)
    return pooler


def register_contiguous_keypoint_hook(model: nn.Module) -> None:
    """Make keypoint logits contiguous: Detectron2's loss calls `view`, which requires that."""
    for module in model.modules():
        if isinstance(module, KRCNNConvDeconvUpsampleHead):
            module.score_lowres.register_forward_hook(_make_output_contiguous)


def _make_output_contiguous(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.contiguous()
