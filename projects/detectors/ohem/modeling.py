"""Training on the RoIs with the highest loss, in place of a random sample. R: RoIs."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Instances
from torch import Tensor
from torchvision.ops import nms

_NMS_THRESH = 0.7


def select_hard_examples(boxes: Tensor, losses: Tensor, max_count: int) -> Tensor:
    """Return the indices of the highest losses. NMS keeps a region from counting several times."""
    return nms(boxes, losses, _NMS_THRESH)[:max_count]


@ROI_HEADS_REGISTRY.register()
class OHEMROIHeads(StandardROIHeads):
    """Trains on the `batch_size_per_image` hardest RoIs, with no fixed positive fraction."""

    def _sample_proposals(
        self, matched_indices: Tensor, matched_labels: Tensor, gt_classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Keep every RoI that the matcher does not ignore."""
        classes = torch.full_like(matched_indices, self.num_classes)
        is_positive = matched_labels == 1
        classes[is_positive] = gt_classes[matched_indices[is_positive]]
        indices = (matched_labels >= 0).nonzero()[:, 0]
        return indices, classes[indices]

    def _forward_box(self, features: dict[str, Tensor], proposals: list[Instances]) -> Any:
        features = {name: features[name].float() for name in self.box_in_features}  # for RoIPool
        if self.training:
            proposals = self.mine_rois(features, proposals)
        return super()._forward_box(features, proposals)

    def mine_rois(self, features: dict[str, Tensor], rois: list[Instances]) -> list[Instances]:
        feature_maps = [features[name] for name in self.box_in_features]
        # Autocast would cache weights without gradients for the training pass.
        with torch.no_grad(), torch.autocast(feature_maps[0].device.type, enabled=False):
            pooled = self.box_pooler(feature_maps, [x.proposal_boxes for x in rois])
            predictions = self.box_predictor(self.box_head(pooled))
        logits, deltas = (x.split(list(map(len, rois))) for x in predictions)
        losses = map(self.compute_roi_losses, logits, deltas, rois)
        return [
            x[select_hard_examples(x.proposal_boxes.tensor, loss, self.batch_size_per_image)]
            for x, loss in zip(rois, losses, strict=True)
        ]

    def compute_roi_losses(self, logits: Tensor, deltas: Tensor, rois: Instances) -> Tensor:
        """Return the (R,) sums of the classification and the box regression loss."""
        losses = F.cross_entropy(logits, rois.gt_classes, reduction="none")
        indices = (rois.gt_classes < self.num_classes).nonzero()[:, 0]
        if len(indices):  # an image without boxes has no `gt_boxes`
            positives, predictor = rois[indices], self.box_predictor
            class_deltas = deltas.unflatten(1, (-1, 4)).expand(-1, self.num_classes, -1)
            targets = predictor.box2box_transform.get_deltas(
                positives.proposal_boxes.tensor, positives.gt_boxes.tensor
            )
            losses[indices] += F.smooth_l1_loss(
                class_deltas[indices, positives.gt_classes],
                targets,
                reduction="none",
                beta=predictor.smooth_l1_beta,
            ).sum(dim=1)
        return losses
