"""RoI heads that classify with SVMs. `erpn refit` fits them to new classes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import configurable
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.structures import ImageList, Instances
from torch import Tensor

from ..fitted_state import FittedState
from ..proposal_generator.structures import PaddedProposals, stack_image_sizes_wh
from .postprocessing import PaddedDetections
from .roi_heads import ERPNROIHeads
from .svm_layers import IMAGES_KEY, KernelExpansion, PooledFeature, ROIEmbedding

_DECISION_SLOPE, _OBJECTNESS_WEIGHT = 4.0, 0.5  # of the uncalibrated logit
_MAX_FINE_STRIDE = 16  # a last level this fine is better without the DFPN map


class SVMBoxHead(FittedState):
    """One-against-rest SVMs and a box regressor on RoI embeddings.

    Attributes:
        calibration: the slope and the intercept that map a logit to that of a true positive.
        class_mask: (K,) False for a class that had no sample, and is never detected.
    """

    calibration: Tensor
    class_mask: Tensor

    def __init__(self, inputs: Sequence[PooledFeature], num_classes: int) -> None:
        super().__init__("backbone and MODEL.ROI_HEADS.NUM_CLASSES")
        self.embedding = ROIEmbedding(inputs)
        self.classifier = KernelExpansion(num_classes)
        self.regressor = KernelExpansion(4)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.register_buffer("class_mask", torch.zeros(num_classes, dtype=torch.bool))

    def forward(
        self, features: dict[str, Tensor], proposals: PaddedProposals
    ) -> tuple[Tensor, Tensor]:
        """Return (N, M, K) probabilities, which are 0 for padding, and (N, M, 4) deltas."""
        image_count, valid_mask = proposals.boxes.shape[0], proposals.valid_mask[..., None]
        embeddings = self.embedding(self.embedding.pool(features, proposals.boxes))
        decision_values, deltas = (
            layer(embeddings).view(image_count, -1, layer.intercepts.shape[0])
            for layer in (self.classifier, self.regressor)
        )
        objectness_logits = torch.where(valid_mask, proposals.logits[..., None], 0)
        log_objectness = -F.softplus(-objectness_logits)
        logits = _DECISION_SLOPE * decision_values + _OBJECTNESS_WEIGHT * log_objectness
        probs = (self.calibration[0] * logits + self.calibration[1]).sigmoid()
        return probs * valid_mask * self.class_mask, deltas


@ROI_HEADS_REGISTRY.register()
class SVMROIHeads(ERPNROIHeads):
    """`ERPNROIHeads`, with the same arguments, whose box branch is an `SVMBoxHead`.

    The box predictor only selects the detections. The weights of the inherited layers are kept as
    the initial weights for fine-tuning.
    """

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if len(self.box_in_features) != 1 or self.mask_on or self.keypoint_on:
            raise ValueError(
                "SVMROIHeads needs one of MODEL.ROI_HEADS.IN_FEATURES, and no masks or keypoints"
            )
        shortcut, inputs = self.class_shortcut, []
        is_fine = shortcut is not None and shortcut.stride <= _MAX_FINE_STRIDE
        if shortcut is not None:
            channels, scale = shortcut.cls_score.in_features, 1 / shortcut.stride
            inputs.append(
                PooledFeature(shortcut.in_feature, channels, scale, 3 if is_fine else 2, 0)
            )
        if not is_fine:
            channels = self.box_head.centring.mean.shape[0]
            scale = self.box_pooler.level_poolers[0].spatial_scale
            inputs.append(PooledFeature(self.box_in_features[0], channels, scale, 5, 0.2))
        self.svm_head = SVMBoxHead(inputs, self.num_classes)

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        return super().forward(images, features | {IMAGES_KEY: images.tensor}, proposals, targets)

    def detect(
        self, features: dict[str, Tensor], proposals: PaddedProposals, image_sizes_wh: Tensor
    ) -> PaddedDetections:
        with torch.autocast(image_sizes_wh.device.type, enabled=False):
            probs, deltas = self.svm_head(features, proposals)
        return self.box_predictor.postprocess(probs, deltas, proposals, image_sizes_wh)[0]

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        padded, image_sizes = (
            PaddedProposals.from_instances(proposals),
            [x.image_size for x in proposals],
        )
        image_sizes_wh = stack_image_sizes_wh(image_sizes, padded.boxes.device)
        return self.detect(features, padded, image_sizes_wh).to_instances(image_sizes)

    def _build_sampler(self) -> Any:
        """Every training step calls this."""
        raise ValueError(
            "SVMROIHeads cannot be trained by gradient descent. To fine-tune its run, set "
            "MODEL.ROI_HEADS.NAME to ERPNROIHeads, as erpn train does."
        )
