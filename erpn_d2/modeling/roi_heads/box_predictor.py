"""A box predictor with box voting and objectness-weighted scores."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor

from ...config import DEFAULTS
from ...layers.padding import pad_and_stack
from ...utils.checks import check_range
from ..proposal_generator.structures import PaddedProposals, stack_image_sizes_wh
from .box_passes import Predictions, decode_class_boxes
from .postprocessing import PaddedDetections, PostProcessor


class VotingOutputLayers(FastRCNNOutputLayers):
    """`FastRCNNOutputLayers` with the same parameters and losses, and fixed-shape inference.

    Args:
        vote_thresh: a detection is replaced by the score-weighted mean of the boxes of its class
            whose IoU with it exceeds this. 1 disables voting.
        objectness_power: scores are multiplied by the proposal's objectness to this power.
        kwargs: arguments of `FastRCNNOutputLayers`.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        vote_thresh: float = DEFAULTS.ERPN.VOTE_THRESH,
        objectness_power: float = DEFAULTS.ERPN.OBJECTNESS_POWER,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        check_range("MODEL.ERPN.VOTE_THRESH", vote_thresh, 0, 1, above=True)
        check_range("MODEL.ERPN.OBJECTNESS_POWER", objectness_power, 0)
        # A lazy config passes OmegaConf containers, which do not compile.
        self.box2box_transform.weights = tuple(self.box2box_transform.weights)
        self.loss_weight: dict[str, float] = dict(self.loss_weight)
        self.vote_thresh = vote_thresh
        self.objectness_power = objectness_power

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            **super().from_config(cfg, input_shape),
            "vote_thresh": cfg.MODEL.ERPN.VOTE_THRESH,
            "objectness_power": cfg.MODEL.ERPN.OBJECTNESS_POWER,
        }

    def merge_logits(self, logits: Tensor) -> Tensor:
        """Keep the (..., T, K + 1) logits of all passes: `detect` averages their probabilities."""
        return logits

    def inference(
        self, predictions: Predictions, proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        """Return the detections and their proposal indices, as `FastRCNNOutputLayers` does."""
        padded = PaddedProposals.from_instances(proposals)
        image_sizes = [x.image_size for x in proposals]
        counts = [x.objectness_logits.shape[0] for x in proposals]
        logits, deltas = (pad_and_stack(x.float().split(counts)) for x in predictions)
        image_sizes_wh = stack_image_sizes_wh(image_sizes, padded.boxes.device)
        detections, proposal_indices = self.detect((logits, deltas), padded, image_sizes_wh)
        instances = detections.to_instances(image_sizes)
        kept_indices = [proposal_indices[i, : x.scores.shape[0]] for i, x in enumerate(instances)]
        return instances, kept_indices

    def detect(
        self, predictions: Predictions, proposals: PaddedProposals, image_sizes_wh: Tensor
    ) -> tuple[PaddedDetections, Tensor]:
        """`inference` in fixed shapes.

        Args:
            predictions: (N, M, K + 1) or (N, M, T, K + 1) logits, and (N, M, 4 or K * 4) deltas.
            image_sizes_wh: (N, 2).
        Returns:
            The detections, and the (N, D) index of each one's proposal.
        """
        logits, deltas = predictions
        probs = logits.softmax(dim=-1)
        if probs.dim() == 4:
            probs = probs.mean(dim=2)
        objectness = proposals.logits.sigmoid() ** self.objectness_power * proposals.valid_mask
        scores = probs[..., :-1] * objectness[..., None]
        return self.postprocess(scores, deltas, proposals, image_sizes_wh)

    def postprocess(
        self, scores: Tensor, deltas: Tensor, proposals: PaddedProposals, image_sizes_wh: Tensor
    ) -> tuple[PaddedDetections, Tensor]:
        """Decode the boxes, and select the detections by (N, M, K) `scores`. See `detect`."""
        boxes = decode_class_boxes(deltas, proposals.boxes, self.box2box_transform)
        postprocessor = PostProcessor(
            self.test_score_thresh, self.test_nms_thresh, self.test_topk_per_image, self.vote_thresh
        )
        return postprocessor(boxes, scores, image_sizes_wh)
