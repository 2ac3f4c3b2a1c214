"""The schedule and the procedure of SVM refits."""

import copy
import logging
import time
from collections.abc import Mapping

import torch
from detectron2.utils import comm
from torch import Tensor, nn

from ...svm import PSOSVM
from ..sampling import create_seeded_generator, subsample_labels
from .bank import SampleBank, Samples, group_by_fingerprint
from .scorer import SVMScorer
from .settings import FitSettings

logger = logging.getLogger("detectron2.erpn")


class SVMFitter(nn.Module):
    """Owns the sample bank, the swarm state and the schedule, and fits a scorer to the bank.

    Args:
        shapes: shape of one image's row in the bank, by field name. It must include (M, D)
            "features" and (M,) "labels" of +1, -1, or 0 to ignore. A "fingerprint" is added.
    """

    swarm: Tensor  # (particles, 2) C and gamma at the end of the last search

    def __init__(self, settings: FitSettings, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.settings = settings
        self.bank = SampleBank(settings.bank_images, {**shapes, "fingerprint": ()})
        self.register_buffer("swarm", torch.ones(settings.search.size, 2))

    def count_iterations_to_refit(self, iteration: int) -> int:
        """Return 0 if `iteration` refits. It depends on nothing else, so all processes agree."""
        until_period = -(iteration + 1) % self.settings.period
        until_end = self.settings.max_iter - 1 - iteration
        return min(until_period, until_end) if until_end >= 0 else until_period

    def needs_samples(self, iteration: int, batch_size: int) -> bool:
        """Return False if this iteration's samples would be overwritten before the next refit."""
        # The first images are stored too, for a loop that stops early and calls `refit` itself.
        distance = min(self.count_iterations_to_refit(iteration), iteration)
        return distance * batch_size < self.bank.capacity

    @torch.no_grad()
    def refit(self, scorer: SVMScorer, iteration: int) -> dict[str, float]:
        """Fit `scorer` to the banks of all processes. Every process must call this.

        Returns:
            Metrics of the fit, on the main process. If the fit fails, a warning is logged,
            `scorer` is unchanged, and the result is empty.
        """
        start_time = time.perf_counter()
        samples, metrics = self._gather_samples(), {}
        if comm.is_main_process():
            try:
                new_scorer = copy.deepcopy(scorer)
                metrics = self._fit_scorer(new_scorer, samples, iteration)
                scorer.load_state_dict(new_scorer.state_dict())
            except (ValueError, FloatingPointError, RuntimeError) as error:
                logger.warning("Keeping the previous SVM at iteration %d: %s", iteration, error)
        if comm.get_world_size() > 1:
            for tensor in [*scorer.buffers(), self.swarm]:
                torch.distributed.broadcast(tensor, src=0)
        return metrics and {**metrics, "refit_seconds": time.perf_counter() - start_time}

    def _gather_samples(self) -> Samples:
        samples = self.bank.get_samples()
        if comm.get_world_size() == 1:
            return samples
        banks = comm.all_gather({name: rows.cpu().clone() for name, rows in samples.items()})
        device = self.swarm.device
        return {name: torch.cat([bank[name] for bank in banks]).to(device) for name in samples}

    def _fit_scorer(self, scorer: SVMScorer, samples: Samples, iteration: int) -> dict[str, float]:
        settings = self.settings
        generator = create_seeded_generator(self.swarm.device, settings.seed, iteration)
        image_ids = group_by_fingerprint(samples["fingerprint"])
        holdout_mask = self.get_holdout_mask(image_ids)
        labels = samples["labels"] * ~holdout_mask[:, None]
        random_keys = self.draw_random_keys(labels, generator).flatten()
        samples_per_image, labels = labels.shape[1], labels.flatten()
        if not ((labels > 0).any() & (labels < 0).any()):
            raise ValueError("the sample bank must contain both positive and negative labels")
        indices, is_sampled = subsample_labels(
            labels > 0, labels < 0, settings.max_samples, 0.5, random_keys
        )
        indices = indices[is_sampled]

        features = samples["features"].flatten(0, 1)[indices]
        groups = image_ids[indices // samples_per_image]
        scale = self.compute_feature_scale(features)
        is_warm_start = bool(scorer.fitted)
        remaining_fraction = max(0, 1 - (iteration + 1) / max(settings.max_iter, 1))
        svm = PSOSVM(
            settings.search, settings.folds, settings.search_samples, generator.initial_seed()
        )
        svm.fit(
            features * scale,
            labels[indices],
            groups if (groups != groups[:1]).any() else None,
            initial_parameters=self.swarm if is_warm_start else None,
            iteration_fraction=remaining_fraction if is_warm_start else 1,
        )
        scorer.load_svm(svm, scale)
        self.select_weight(scorer, samples, holdout_mask)
        self.swarm.copy_(svm.search_result_.parameters)
        return {
            **svm.best_params_,
            "fitness": svm.best_score_,
            "support_vectors": len(svm.support_),
            "weight": float(scorer.weight),
            "penalty": float(scorer.penalty),
        }

    def get_holdout_mask(self, image_ids: Tensor) -> Tensor:
        """Return the (S,) mask of the rows to exclude from the SVM's training set."""
        return torch.zeros_like(image_ids, dtype=torch.bool)

    def draw_random_keys(self, labels: Tensor, generator: torch.Generator) -> Tensor:
        """Return (S, M) `random_keys` for `subsample_labels`."""
        return torch.rand(labels.shape, generator=generator, device=labels.device)

    def compute_feature_scale(self, features: Tensor) -> Tensor:
        """Return (D,) scale factors for the (K, D) training features."""
        return features.new_ones(features.shape[1])

    def select_weight(self, scorer: SVMScorer, samples: Samples, holdout_mask: Tensor) -> None:
        """Set `weight`, and optionally `penalty`, of the newly fitted `scorer`."""
        scorer.weight.fill_(1)
