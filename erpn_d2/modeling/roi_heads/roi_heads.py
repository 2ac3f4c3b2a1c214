"""RoI heads for short proposal lists. Shape letters are listed in `__init__.py`."""

import functools
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, cat
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.poolers import convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...config import DEFAULTS
from ...layers.padding import pad_and_stack
from ...utils.checks import check_int_range, check_range, get_choice
from ..proposal_generator.structures import PaddedProposals, pad_gt_boxes, stack_image_sizes_wh
from ..sampling import get_random_key
from .box_losses import compute_box_losses
from .box_passes import Predictions, run_box_passes
from .box_predictor import VotingOutputLayers
from .class_shortcut import ClassShortcut
from .pooling import convert_boxes_to_rois, register_contiguous_keypoint_hook, replace_level_poolers
from .postprocessing import PaddedDetections
from .sampling import ROISampler


@ROI_HEADS_REGISTRY.register()
class ERPNROIHeads(StandardROIHeads):
    """`StandardROIHeads` with batched sampling, a class shortcut and iterative box regression.

    The box branch is pooler -> head -> predictor, plus the shortcut's logits. Any pooler, head and
    predictor of Detectron2 can be combined with every argument below. `compute_losses` and `detect`
    run the same modules on padded tensors, for the static graph.

    Args:
        class_shortcut: its logits are added to the predictor's.
        box_passes: at inference, how often the box branch runs, each time on the boxes that it
            predicted. Class probabilities are averaged over the passes.
        jittered_rois: maximum number of randomly shifted ground-truth boxes that are added to an
            image's proposals in training.
        class_balance: in [0, 1]. A ground-truth box's sampling weight is the number of boxes of
            its class in the image, to the power of -`class_balance`.
        seed: seed of the sampling.
        kwargs: arguments of `StandardROIHeads`.
    """

    @configurable
    def __init__(
        self,
        *,
        class_shortcut: ClassShortcut | None = None,
        box_passes: int = DEFAULTS.ERPN.BOX_PASSES,
        jittered_rois: int = DEFAULTS.ERPN.JITTERED_ROIS,
        class_balance: float = DEFAULTS.ERPN.CLASS_BALANCE,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_int_range("MODEL.ERPN.JITTERED_ROIS", jittered_rois, 0, 10_000)
        check_range("MODEL.ERPN.CLASS_BALANCE", class_balance, 0, 1)
        check_int_range("MODEL.ERPN.BOX_PASSES", box_passes, 1, 10)
        check_int_range("MODEL.ROI_HEADS.NUM_CLASSES", self.num_classes)
        check_int_range("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", self.batch_size_per_image)
        check_range("MODEL.ROI_HEADS.POSITIVE_FRACTION", self.positive_fraction, 0, 1, above=True)
        self.class_shortcut = class_shortcut
        self.box_passes = box_passes
        self.jittered_rois = jittered_rois
        self.class_balance = class_balance
        self.seed = seed
        # A lazy config passes OmegaConf lists, which do not compile.
        self.box_in_features: list[str] = list(self.box_in_features)
        matcher = self.proposal_matcher
        matcher.thresholds, matcher.labels = list(matcher.thresholds), list(matcher.labels)
        replace_level_poolers(self)
        register_contiguous_keypoint_hook(self)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        for name in cfg.MODEL.ROI_HEADS.IN_FEATURES:
            get_choice("MODEL.ROI_HEADS.IN_FEATURES", name, input_shape)
        class_shortcut = cls._init_class_shortcut(cfg, input_shape)
        return {
            **super().from_config(cfg, input_shape),
            "class_shortcut": class_shortcut,
            "box_passes": cfg.MODEL.ERPN.BOX_PASSES,
            "jittered_rois": cfg.MODEL.ERPN.JITTERED_ROIS,
            "class_balance": cfg.MODEL.ERPN.CLASS_BALANCE,
            "seed": cfg.SEED,
        }

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        kwargs = super()._init_box_head(cfg, input_shape)
        return {**kwargs, "box_predictor": VotingOutputLayers(cfg, kwargs["box_head"].output_shape)}

    @classmethod
    def _init_class_shortcut(
        cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]
    ) -> ClassShortcut | None:
        if not cfg.MODEL.ERPN.CLASS_SHORTCUT:
            return None
        check_int_range("MODEL.ROI_HEADS.NUM_CLASSES", cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        name, shape = max(input_shape.items(), key=lambda item: item[1].stride)
        return ClassShortcut(
            in_feature=name,
            channels=shape.channels,
            stride=shape.stride,
            num_classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
        )

    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        gt_boxes = pad_gt_boxes(targets)
        rois = self._build_sampler()(
            PaddedProposals.from_instances(proposals),
            gt_boxes,
            pad_and_stack([x.gt_classes for x in targets]),
            stack_image_sizes_wh([x.image_size for x in proposals], gt_boxes.device),
            get_random_key(gt_boxes.device),
        )
        return rois.to_instances(targets)

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        box_counts = [x.proposal_boxes.tensor.shape[0] for x in proposals]
        predictions, boxes = run_box_passes(
            functools.partial(self._predict_unpadded, features, box_counts),
            cat([x.proposal_boxes.tensor for x in proposals]),
            self.box_predictor,
            1 if self.training else self.box_passes,
        )
        if not self.training:
            proposals = [
                Instances(x.image_size, **{**x.get_fields(), "proposal_boxes": Boxes(image_boxes)})
                for x, image_boxes in zip(proposals, boxes.split(box_counts), strict=True)
            ]
            return self.box_predictor.inference(predictions, proposals)[0]
        losses = self.box_predictor.losses(predictions, proposals)
        if self.train_on_pred_boxes:  # in place, for the mask and keypoint branches
            with torch.no_grad():
                pred_boxes = self.box_predictor.predict_boxes_for_gt_classes(predictions, proposals)
            for x, image_boxes in zip(proposals, pred_boxes, strict=True):
                x.proposal_boxes = Boxes(image_boxes)
        return losses

    def compute_losses(
        self,
        features: dict[str, Tensor],
        proposals: PaddedProposals,
        gt_boxes: Tensor,
        gt_classes: Tensor,
        image_sizes_wh: Tensor,
        random_key: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Train the box branch in fixed shapes. See `ROISampler` and `compute_box_losses`."""
        with torch.autocast(image_sizes_wh.device.type, enabled=False):
            sampler = self._build_sampler()
            rois = sampler(proposals, gt_boxes, gt_classes, image_sizes_wh, random_key)
        logits, deltas = self._predict_padded(features, rois.boxes)
        return compute_box_losses(self.box_predictor, logits, deltas, rois)

    def detect(
        self, features: dict[str, Tensor], proposals: PaddedProposals, image_sizes_wh: Tensor
    ) -> PaddedDetections:
        """Run the box branch's inference in fixed shapes, for images of (N, 2) sizes."""
        predict = functools.partial(self._predict_padded, features)
        predictions, boxes = run_box_passes(
            predict, proposals.boxes, self.box_predictor, self.box_passes
        )
        proposals = PaddedProposals(boxes, proposals.logits)
        return self.box_predictor.detect(predictions, proposals, image_sizes_wh)[0]

    def _build_sampler(self) -> ROISampler:
        return ROISampler(
            self.proposal_matcher,
            self.batch_size_per_image,
            self.positive_fraction,
            self.num_classes,
            self.jittered_rois,
            self.proposal_append_gt,
            self.class_balance,
            self.seed,
        )

    def _predict_unpadded(
        self, features: dict[str, Tensor], box_counts: list[int], boxes: Tensor
    ) -> Predictions:
        """Run the box branch on (R, 4) `boxes`, of which each image has `box_counts`."""
        box_lists = [Boxes(image_boxes) for image_boxes in boxes.split(box_counts)]
        pooled = self.box_pooler([features[name] for name in self.box_in_features], box_lists)
        return self._predict_rois(features, convert_boxes_to_pooler_format(box_lists), pooled)

    def _predict_padded(self, features: dict[str, Tensor], boxes: Tensor) -> Predictions:
        """Run the box branch on (N, M, 4) `boxes` and one feature map. The result is float32."""
        image_count, rois = boxes.shape[0], convert_boxes_to_rois(boxes)
        # `ROIPooler.forward` would loop over the images.
        pooled = self.box_pooler.level_poolers[0](features[self.box_in_features[0]], rois)
        logits, deltas = self._predict_rois(features, rois, pooled)
        return (
            logits.float().view(image_count, -1, logits.shape[1]),
            deltas.float().view(image_count, -1, deltas.shape[1]),
        )

    def _predict_rois(
        self, features: dict[str, Tensor], rois: Tensor, pooled: Tensor
    ) -> Predictions:
        """Predict from (R, 5) `rois` of image index and box, and their (R, C, H, W) features."""
        predictions = self.box_predictor(self.box_head(pooled))
        if self.class_shortcut is None:
            return predictions
        return predictions[0] + self.class_shortcut(features, rois), *predictions[1:]


@ROI_HEADS_REGISTRY.register()
class ERPNCascadeROIHeads(CascadeROIHeads, ERPNROIHeads):
    """`CascadeROIHeads` with the sampling and the ROIAlign of `ERPNROIHeads`.

    The cascade's stages replace the box branch, so there is no class shortcut, second pass or
    box voting.
    """

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        has_shortcut = self.class_shortcut is not None
        if has_shortcut or self.box_passes > 1:
            raise ValueError(
                "A cascade requires MODEL.ERPN.CLASS_SHORTCUT False and MODEL.ERPN.BOX_PASSES 1, "
                f"got {has_shortcut} and {self.box_passes}"
            )
