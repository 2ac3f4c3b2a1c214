"""The base class of refiners."""

from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from detectron2.utils.registry import Registry
from torch import Tensor

from ..fitted_state import FittedState
from ..proposal_generator.selection import ProposalSelector
from ..proposal_generator.structures import Assignment, DensePrediction, PaddedProposals
from .bank import Samples, compute_fingerprints
from .fitter import SVMFitter
from .scorer import SVMScorer

REFINER_REGISTRY = Registry("ERPN_REFINER")


class Refiner(FittedState):
    """Collects samples and refits an SVM during training; ranks the proposals at inference.

    Subclasses implement `forward` and `extract_samples`. A registered subclass is constructed with
    the config and the `ShapeSpec` of the head's hidden feature map.

    Args:
        feature_count: D, the number of features per sample.
    """

    def __init__(self, fitter: SVMFitter, feature_count: int) -> None:
        super().__init__("MODEL.ERPN.REFINER and MODEL.ERPN.SVM")
        self.fitter = fitter
        self.scorer = SVMScorer(fitter.settings.max_samples, feature_count)

    def forward(self, dense: DensePrediction, selector: ProposalSelector) -> PaddedProposals:
        """Return `selector.post_nms_topk` proposals per image, in descending order of score."""
        raise NotImplementedError

    def extract_samples(
        self, dense: DensePrediction, gt_boxes: Tensor, assignment: Any, selector: ProposalSelector
    ) -> Samples:
        """Return this batch's rows for the sample bank.

        Args:
            gt_boxes: (N, G, 4), padded with empty boxes.
            assignment: the `Assignment`, or None under `RefinedRPN`.
            selector: the selector that inference uses.
        """
        raise NotImplementedError

    def begin_step(self, image_count: int) -> bool:
        """Return whether the bank needs this iteration's samples.

        The training forward pass calls this and `end_step`, because a model cannot register hooks
        with Detectron2's trainers.
        """
        if not torch.is_grad_enabled():  # PreciseBN's forward passes are not training iterations
            return False
        if self.detect_fine_tuning_start():
            self.reset_state()
        return self.fitter.needs_samples(get_event_storage().iter, image_count)

    @torch.no_grad()
    def collect_samples(
        self,
        dense: DensePrediction,
        gt_boxes: Tensor,
        assignment: Assignment | None,
        selector: ProposalSelector,
    ) -> Samples:
        """Return the result of `extract_samples` and the image fingerprints. Compiles."""
        samples = self.extract_samples(dense, gt_boxes, assignment, selector)
        return {**samples, "fingerprint": compute_fingerprints(gt_boxes, dense.image_sizes_wh)}

    def end_step(self, samples: Samples | None) -> None:
        """Store `samples`, and refit if a refit is scheduled for this iteration."""
        if samples is not None:
            self.fitter.bank.add(samples)
        storage = get_event_storage()
        if torch.is_grad_enabled() and self.fitter.count_iterations_to_refit(storage.iter) == 0:
            for name, value in self.refit(storage.iter).items():
                storage.put_scalar(f"svm/{name}", value, smoothing_hint=False)

    def reset_state(self) -> None:
        """Discard the SVM, the swarm state and the samples, for example for a new dataset."""
        for tensor in self.scorer.fitted, self.scorer.weight, self.fitter.bank.images_seen:
            tensor.zero_()

    def refit(self, iteration: int) -> dict[str, float]:
        """Refit on the samples collected so far. See `SVMFitter.refit`."""
        return self.fitter.refit(self.scorer, iteration)
