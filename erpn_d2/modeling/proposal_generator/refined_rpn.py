"""SVM refinement on Detectron2's `RPN`."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import ImageList, Instances
from torch import Tensor

from ..refinement import CandidateRefiner
from .selection import ProposalSelector
from .structures import DensePrediction, PaddedProposals, pad_gt_boxes, stack_image_sizes_wh

_UNSUPPORTED_REFINER_MESSAGE = (
    "RefinedRPN requires MODEL.ERPN.REFINER CandidateRefiner, got {}: Detectron2's RPN does not "
    "expose the hidden features that other refiners read"
)


@PROPOSAL_GENERATOR_REGISTRY.register()
class RefinedRPN(RPN):
    """`RPN` with the same weights and losses, whose proposals an SVM re-ranks at inference.

    Args:
        refiner: None disables the re-ranking.
        kwargs: arguments of `RPN`.
    """

    @configurable
    def __init__(self, *, refiner: CandidateRefiner | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(refiner, CandidateRefiner | None):
            raise ValueError(_UNSUPPORTED_REFINER_MESSAGE.format(type(refiner).__name__))
        self.refiner = refiner

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if CandidateRefiner.__name__ != cfg.MODEL.ERPN.REFINER:
            raise ValueError(_UNSUPPORTED_REFINER_MESSAGE.format(cfg.MODEL.ERPN.REFINER))
        refiner = CandidateRefiner(cfg) if cfg.MODEL.ERPN.SVM.ENABLED else None
        return {**super().from_config(cfg, input_shape), "refiner": refiner}

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        proposals, losses = super().forward(images, features, gt_instances)
        if self.refiner is None:
            return proposals, losses
        padded = PaddedProposals.from_instances(proposals)
        # The proposals are passed as anchors with zero deltas, and NMS is disabled.
        dense = DensePrediction(
            anchors=padded.boxes,
            valid_mask=padded.valid_mask,
            logits=padded.logits,
            deltas=torch.zeros_like(padded.boxes),
            hidden_features=[],
            strides=[],
            image_sizes_wh=stack_image_sizes_wh(images.image_sizes, padded.boxes.device),
            box2box_transform=self.box2box_transform,
        )
        selector = ProposalSelector(
            padded.logits.shape[1], self.post_nms_topk[False], nms_thresh=1.0, min_box_size=0.0
        )
        with torch.autocast(padded.boxes.device.type, enabled=False):
            if not self.training:
                return self.refiner(dense, selector).to_instances(images.image_sizes), losses
            samples = None
            if self.refiner.begin_step(len(proposals)):
                gt_boxes = pad_gt_boxes(gt_instances or [])
                samples = self.refiner.collect_samples(dense, gt_boxes, None, selector)
            self.refiner.end_step(samples)
        return proposals, losses
