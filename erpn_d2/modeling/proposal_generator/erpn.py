"""The enhanced region proposal network. Shape letters are listed in `__init__.py`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, cat
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY, build_anchor_generator, build_rpn_head
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ...config import DEFAULTS
from ...utils.checks import check_int_range, check_range, get_choice
from ..meta_arch.compilation import warn_not_compiled
from ..refinement import REFINER_REGISTRY, Refiner
from ..refinement.bank import Samples
from .anchors import InterspersedAnchors
from .assignment import ASSIGNER_REGISTRY
from .head import ERPNHead
from .losses import LOSS_REGISTRY
from .selection import ProposalSelector
from .structures import (
    MISSING_INSTANCES_MESSAGE,
    Assignment,
    DensePrediction,
    PaddedProposals,
    pad_gt_boxes,
    stack_image_sizes_wh,
)


@dataclass
class ERPNTrainingOutputs:
    """The result of `ERPN.compute_losses`."""

    proposals: PaddedProposals
    losses: dict[str, Tensor]
    checksums: Tensor  # (2,) sums of the ground-truth boxes and predictions, to detect Inf and NaN
    samples: Samples | None  # for the refiner's sample bank


@PROPOSAL_GENERATOR_REGISTRY.register()
class ERPN(nn.Module):
    """A replacement for Detectron2's `RPN`, composed of interchangeable modules.

    Arguments that are not listed have the same meaning as in `RPN`.

    Args:
        anchor_generator: an `InterspersedAnchors` or one of Detectron2's generators.
        assigner: computes the anchors' training targets; see `assignment.py`.
        loss: computes the objectness loss and the box loss; see `losses.py`.
        refiner: is fitted during training and re-ranks the proposals at inference.
        pre_nms_topk: (training, inference) limits over all levels; `RPN`'s are per level.
        inside_only: ignore anchors that cross the image border, in training and inference.
        loss_weight: weight of both losses.
        box_loss_weight: additional weight of the box loss.
    """

    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        head: ERPNHead,
        anchor_generator: Any,
        assigner: Callable[[DensePrediction, Tensor], Assignment],
        loss: Callable[[DensePrediction, Assignment], tuple[Tensor, Tensor]],
        refiner: Refiner | None,
        pre_nms_topk: Sequence[int],
        post_nms_topk: Sequence[int],
        nms_thresh: float,
        min_box_size: float = 0.0,
        inside_only: bool = DEFAULTS.ERPN.INSIDE_ONLY,
        box2box_transform: Box2BoxTransform | None = None,
        loss_weight: float = 1.0,
        box_loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        _check_head_and_anchors(head, anchor_generator)
        check_range("MODEL.RPN.NMS_THRESH", nms_thresh, 0, 1, above=True)
        check_range("MODEL.PROPOSAL_GENERATOR.MIN_SIZE", min_box_size, 0)
        check_range("MODEL.RPN.LOSS_WEIGHT", loss_weight, 0)
        check_range("MODEL.RPN.BBOX_REG_LOSS_WEIGHT", box_loss_weight, 0)
        self.selectors = {}  # keyed by `self.training`
        for phase, pre_nms_count, post_nms_count in zip(
            ("TRAIN", "TEST"), pre_nms_topk, post_nms_topk, strict=True
        ):
            check_int_range(f"MODEL.RPN.PRE_NMS_TOPK_{phase}", pre_nms_count)
            check_int_range(f"MODEL.RPN.POST_NMS_TOPK_{phase}", post_nms_count)
            self.selectors[phase == "TRAIN"] = ProposalSelector(
                pre_nms_count, post_nms_count, nms_thresh, min_box_size
            )
        self.in_features = list(in_features)
        self.head = head
        self.anchor_generator = anchor_generator
        self.assigner = assigner
        self.loss = loss
        self.refiner = refiner
        self.inside_only = inside_only
        self.box2box_transform = box2box_transform or Box2BoxTransform((1.0, 1.0, 1.0, 1.0))
        # A lazy config passes an OmegaConf list, which does not compile.
        self.box2box_transform.weights = tuple(self.box2box_transform.weights)
        self.loss_weight = loss_weight
        self.box_loss_weight = box_loss_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rpn, erpn = cfg.MODEL.RPN, cfg.MODEL.ERPN
        shapes = [
            get_choice("MODEL.RPN.IN_FEATURES", name, input_shape) for name in rpn.IN_FEATURES
        ]
        head, anchor_generator = build_rpn_head(cfg, shapes), build_anchor_generator(cfg, shapes)
        _check_head_and_anchors(head, anchor_generator)
        if erpn.COMPILE and cfg.MODEL.META_ARCHITECTURE in ("GeneralizedRCNN", "ProposalNetwork"):
            warn_not_compiled(cfg.MODEL.META_ARCHITECTURE)
        refiner = None
        if erpn.SVM.ENABLED:
            refiner_class = get_choice("MODEL.ERPN.REFINER", erpn.REFINER, dict(REFINER_REGISTRY))
            refiner = refiner_class(cfg, ShapeSpec(channels=head.hidden_channels))
        assigner_class = get_choice("MODEL.ERPN.ASSIGNER", erpn.ASSIGNER, dict(ASSIGNER_REGISTRY))
        loss_class = get_choice("MODEL.ERPN.LOSS", erpn.LOSS, dict(LOSS_REGISTRY))
        return {
            "in_features": rpn.IN_FEATURES,
            "head": head,
            "anchor_generator": anchor_generator,
            "assigner": assigner_class(cfg),
            "loss": loss_class(cfg),
            "refiner": refiner,
            "pre_nms_topk": (rpn.PRE_NMS_TOPK_TRAIN, rpn.PRE_NMS_TOPK_TEST),
            "post_nms_topk": (rpn.POST_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TEST),
            "nms_thresh": rpn.NMS_THRESH,
            "min_box_size": cfg.MODEL.PROPOSAL_GENERATOR.MIN_SIZE,
            "inside_only": erpn.INSIDE_ONLY,
            "box2box_transform": Box2BoxTransform(weights=rpn.BBOX_REG_WEIGHTS),
            "loss_weight": rpn.LOSS_WEIGHT,
            "box_loss_weight": rpn.BBOX_REG_LOSS_WEIGHT,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return proposals and losses, as `RPN.forward` does."""
        device = features[self.in_features[0]].device
        image_sizes_wh = stack_image_sizes_wh(images.image_sizes, device)
        if not self.training:
            proposals = self.predict_proposals(self.predict_dense(features, image_sizes_wh))
            return proposals.to_instances(images.image_sizes), {}
        if gt_instances is None:
            raise ValueError(MISSING_INSTANCES_MESSAGE)
        gt_boxes = pad_gt_boxes(gt_instances)
        needs_samples = self.begin_step(gt_boxes)
        dense = self.predict_dense(features, image_sizes_wh)
        outputs = self.compute_losses(dense, gt_boxes, needs_samples)
        self.end_step(outputs.checksums.tolist(), outputs.samples)
        return outputs.proposals.to_instances(images.image_sizes), outputs.losses

    def begin_step(self, targets: Tensor) -> bool:
        """Run the host code before `predict_dense`. Returns whether the refiner needs samples.

        Args:
            targets: (N, G, 4 or more), starting with the ground-truth boxes.
        """
        if torch.is_grad_enabled() and self.head.is_linear:
            self.head.reset_linear_map()
        if torch.is_grad_enabled() and isinstance(self.anchor_generator, InterspersedAnchors):
            self.anchor_generator.prepare_for_training()
            self.anchor_generator.observe_boxes(targets)
        return self.refiner is not None and self.refiner.begin_step(len(targets))

    def compute_losses(
        self, dense: DensePrediction, gt_boxes: Tensor, collect_samples: bool
    ) -> ERPNTrainingOutputs:
        """Compute the losses and the training proposals. Compiles, and does not synchronize.

        Args:
            gt_boxes: (N, G, 4), padded with empty boxes.
            collect_samples: also compute the refiner's training samples.
        """
        with torch.autocast(gt_boxes.device.type, enabled=False):
            assignment = self.assigner(dense, gt_boxes)
            objectness_loss, box_loss = self.loss(dense, assignment)
            samples = None
            if collect_samples and self.refiner is not None:
                test_selector = self.selectors[False]
                samples = self.refiner.collect_samples(dense, gt_boxes, assignment, test_selector)
        with torch.no_grad():
            checksums = torch.stack([gt_boxes.sum(), dense.logits.sum() + dense.deltas.sum()])
        losses = {
            "loss_rpn_cls": self.loss_weight * objectness_loss,
            "loss_rpn_loc": self.loss_weight * self.box_loss_weight * box_loss,
        }
        return ERPNTrainingOutputs(self.predict_proposals(dense), losses, checksums, samples)

    def end_step(self, checksums: list[float], samples: Samples | None) -> None:
        """Run the host code after `compute_losses`: check for Inf and NaN, update the refiner."""
        _check_finite(*checksums)
        if self.refiner is not None:
            self.refiner.end_step(samples)

    @torch.no_grad()
    def predict_proposals(self, dense: DensePrediction) -> PaddedProposals:
        """Select the proposals, in descending order of score. The refiner acts at inference."""
        selector = self.selectors[self.training]
        with torch.autocast(dense.logits.device.type, enabled=False):
            if self.refiner is None or self.training:
                return selector(dense)
            return self.refiner(dense, selector)

    def predict_dense(
        self, features: dict[str, Tensor], image_sizes_wh: Tensor, random_key: Tensor | None = None
    ) -> DensePrediction:
        """Run the head and generate the anchors.

        Args:
            features: (N, C, H, W) feature maps by name.
            image_sizes_wh: (N, 2) image sizes before padding.
            random_key: see `DensePrediction.random_key`.
        """
        hidden_features = [self.head.conv(features[name]) for name in self.in_features]
        logits, deltas = (
            cat([level.permute(0, 2, 3, 1).flatten(1) for level in output], dim=1).float()
            for output in self.head.predict(hidden_features)
        )
        if isinstance(self.anchor_generator, InterspersedAnchors):
            level_anchors = self.anchor_generator.generate_anchors(hidden_features, image_sizes_wh)
        else:
            level_anchors = [boxes.tensor[None] for boxes in self.anchor_generator(hidden_features)]
        anchors = cat(level_anchors, dim=1).expand(logits.shape[0], -1, -1)
        return DensePrediction(
            anchors=anchors,
            valid_mask=self._get_valid_mask(anchors, image_sizes_wh[:, None]),
            logits=logits,
            deltas=deltas.view_as(anchors),
            hidden_features=hidden_features,
            strides=self.anchor_generator.strides,
            image_sizes_wh=image_sizes_wh,
            box2box_transform=self.box2box_transform,
            random_key=random_key,
        )

    def _get_valid_mask(self, anchors: Tensor, image_sizes_wh: Tensor) -> Tensor:
        """Exclude anchors centered on the padding and, if `inside_only`, crossing the border."""
        margin = max(self.anchor_generator.strides)  # the last position's center may be outside
        is_centered = (anchors[..., :2] + anchors[..., 2:] < 2 * image_sizes_wh + margin).all(-1)
        if not self.inside_only:
            return is_centered
        is_inside = ((anchors[..., :2] >= 0) & (anchors[..., 2:] <= image_sizes_wh)).all(dim=-1)
        # A tiny image may contain no whole anchor, and still needs proposals.
        # onnxruntime has no `where` for booleans.
        return is_inside | (is_centered & ~is_inside.any(dim=1, keepdim=True))


def _check_head_and_anchors(head: nn.Module, anchor_generator: Any) -> None:
    if not isinstance(head, ERPNHead):
        raise ValueError(f"ERPN requires MODEL.RPN.HEAD_NAME ERPNHead, got {type(head).__name__}")
    if anchor_generator.box_dim != 4:
        raise ValueError(
            "ERPN does not support rotated anchors: its losses and NMS require box_dim 4, but "
            f"{type(anchor_generator).__name__} has box_dim {anchor_generator.box_dim}"
        )
    if set(anchor_generator.num_anchors) != {head.num_anchors}:
        raise ValueError(
            f"The head's num_anchors ({head.num_anchors}) must equal the anchor generator's on "
            f"every level ({anchor_generator.num_anchors})"
        )


def _check_finite(box_checksum: float, prediction_checksum: float) -> None:
    if not math.isfinite(box_checksum):
        raise FloatingPointError(
            "A training box has an Inf or NaN coordinate. Check the annotations."
        )
    if not math.isfinite(prediction_checksum):
        raise FloatingPointError(
            f"ERPN's predictions contain Inf or NaN at iteration {get_event_storage().iter}: "
            "training has diverged, or an input image contains such values. Lower the learning "
            "rate, lengthen the warmup, and check that pretrained weights were loaded."
        )
