"""The whole detector as two functions of fixed-shape tensors: predictions and training losses.

Neither synchronizes, loops over images or reads host state. Eager execution, `torch.compile` and
ONNX export all run them. The tensor arguments are the fields of `PaddedBatch`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from ...layers.boxes import clip_boxes
from ..proposal_generator.erpn import ERPN, ERPNTrainingOutputs
from ..proposal_generator.structures import PaddedProposals
from ..roi_heads.box_predictor import VotingOutputLayers
from ..roi_heads.pooling import FastROIAlign, Float32RoIPool
from ..roi_heads.postprocessing import PaddedDetections
from ..roi_heads.roi_heads import ERPNROIHeads
from ..roi_heads.svm_heads import SVMROIHeads
from ..roi_heads.svm_layers import IMAGES_KEY


def supports_static_graph(model: Any) -> bool:
    """Return True for a box detector of `ERPN` and `ERPNROIHeads` on one feature map.

    The static graph does not call the two stages' `forward`, so it would skip a subclass's
    overrides and any forward hook.
    """
    erpn, roi_heads = model.proposal_generator, model.roi_heads
    return (
        type(erpn) is ERPN
        and type(roi_heads) in (ERPNROIHeads, SVMROIHeads)
        and type(roi_heads.box_predictor) is VotingOutputLayers
        and len(roi_heads.box_in_features) == 1
        and isinstance(roi_heads.box_pooler.level_poolers[0], FastROIAlign | Float32RoIPool)
        and not (roi_heads.mask_on or roi_heads.keypoint_on)
        and not any(stage._forward_hooks or stage._forward_pre_hooks for stage in (erpn, roi_heads))
        and not getattr(model.backbone, "padding_constraints", None)
    )


@dataclass
class PaddedPredictions:
    """The result of `predict_padded`."""

    detections: PaddedDetections
    proposals: PaddedProposals

    def get_tensors(self) -> list[Tensor]:
        return [*vars(self.detections).values(), *vars(self.proposals).values()]

    def to_outputs(
        self, image_sizes: list[tuple[int, int]], device: torch.device
    ) -> list[dict[str, Instances]]:
        """Convert to Detectron2's output format, as copies on `device`. Synchronizes once."""
        tensors = [x.to(device, non_blocking=True, copy=True) for x in self.get_tensors()]
        masks = self.detections.valid_mask, self.proposals.valid_mask
        detection_counts, proposal_counts = torch.stack([x.sum(dim=1) for x in masks]).tolist()
        if device.type == "cpu" and masks[0].is_cuda:  # callers may retain them, so unpin them
            tensors = [x.clone() for x in tensors]
        pairs = zip(
            PaddedDetections(*tensors[:3]).to_instances(image_sizes, detection_counts),
            PaddedProposals(*tensors[3:]).to_instances(image_sizes, proposal_counts),
            strict=True,
        )
        return [{"instances": instances, "proposals": proposals} for instances, proposals in pairs]


@dataclass
class TrainingOutputs:
    """The result of `compute_losses`."""

    first_stage: ERPNTrainingOutputs
    losses: dict[str, Tensor]  # of both stages
    statistics: Tensor  # `first_stage.checksums`, then the counts of `log_roi_statistics`
    is_compiled: bool


def normalize_images(model: Any, images: Tensor, image_sizes_wh: Tensor) -> Tensor:
    """Subtract the mean, divide by the standard deviation, and set the padding to zero."""
    padded_height, padded_width = images.shape[2:]
    widths, heights = image_sizes_wh[:, :, None, None, None].unbind(dim=1)
    is_padding_row = torch.arange(padded_height, device=images.device)[:, None] >= heights
    is_padding_column = torch.arange(padded_width, device=images.device) >= widths
    images = (images - model.pixel_mean).div_(model.pixel_std)
    return images.masked_fill_(is_padding_row | is_padding_column, 0)


def predict_padded(model: Any, images: Tensor, sizes_wh: Tensor) -> PaddedPredictions:
    """Return detections and proposals, scaled to the output sizes."""
    input_sizes_wh, output_sizes_wh = sizes_wh[:, :2], sizes_wh[:, 2:]
    erpn = model.proposal_generator
    images = normalize_images(model, images, input_sizes_wh)
    features = model.backbone(images) | {IMAGES_KEY: images}
    proposals = erpn.predict_proposals(erpn.predict_dense(features, input_sizes_wh))
    detections = model.roi_heads.detect(features, proposals, input_sizes_wh)
    scale = (output_sizes_wh / input_sizes_wh).repeat(1, 2)[:, None]
    for scored_boxes in detections, proposals:
        scored_boxes.boxes = clip_boxes(scored_boxes.boxes * scale, output_sizes_wh)
    return PaddedPredictions(detections, proposals)


def compute_losses(
    model: Any,
    images: Tensor,
    sizes_wh: Tensor,
    targets: Tensor,
    random_key: Tensor,
    collect_samples: bool,
) -> TrainingOutputs:
    """Run one training forward pass.

    Args:
        random_key: the `key` of `draw_uniform`.
        collect_samples: also compute the refiner's training samples.
    """
    image_sizes_wh, gt_boxes, gt_classes = sizes_wh[:, :2], targets[..., :4], targets[..., 4].long()
    erpn = model.proposal_generator
    features = model.backbone(normalize_images(model, images, image_sizes_wh))
    dense = erpn.predict_dense(features, image_sizes_wh, random_key)
    first_stage = erpn.compute_losses(dense, gt_boxes, collect_samples)
    losses, counts = model.roi_heads.compute_losses(
        features, first_stage.proposals, gt_boxes, gt_classes, image_sizes_wh, random_key
    )
    return TrainingOutputs(
        first_stage,
        losses | first_stage.losses,
        torch.cat([first_stage.checksums, counts]),
        torch.compiler.is_compiling(),
    )
