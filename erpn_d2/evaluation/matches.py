"""A model's matches on a dataset, and their file format (matches.npz).

Shapes: I images, G evaluated ground-truth boxes, C classes, T IoU thresholds, P recall thresholds,
L proposal limits, R rows of image weights.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from ..utils.files import PathLike, atomic_write
from .precision_recall import (
    LabeledDetections,
    compute_average_precision,
    compute_precision,
    compute_recall,
)
from .protocol import IOU_50_INDEX

PROPOSAL_LIMITS = (1, 3, 10, 30, 100, 300, 1000)

# Field name -> key in matches.npz. The keys are fixed by the files that users have.
_STORED_KEYS = {
    "protocol": "rules",
    "has_detections": "has_detections",
    "max_proposal_count": "most_proposals",
    "class_names": "class_names",
    "image_ids": "image_ids",
    "image_indices": "images",
    "classes": "classes",
    "scores": "scores",
    "true_positives": "hits",
    "ignored": "ignored",
    "gt_image_indices": "object_images",
    "gt_classes": "object_classes",
    "proposal_ious": "coverage",
}


@dataclass(frozen=True, eq=False)
class Matches(LabeledDetections):
    """A model's matched detections and proposals: all that AP and AR need, for any resample."""

    has_detections: bool  # false for a proposal-only model
    max_proposal_count: int  # per image; -1 if the model outputs no proposals
    class_names: np.ndarray  # (C,)
    image_ids: np.ndarray  # (I,) strings
    proposal_ious: np.ndarray  # (G, L) IoU with the matched proposal, for each of PROPOSAL_LIMITS

    @property
    def has_proposals(self) -> bool:
        return self.max_proposal_count >= 0

    def save(self, path: PathLike) -> None:
        """Write an .npz file that loads without pickle."""
        arrays = {key: getattr(self, field) for field, key in _STORED_KEYS.items()}
        with atomic_write(Path(path)) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote. Raises ValueError if it is corrupt or contains pickles."""
        try:
            with np.load(path, allow_pickle=False) as file:
                arrays = {field: file[key] for field, key in _STORED_KEYS.items()}
        except (KeyError, ValueError, EOFError, BadZipFile) as error:
            raise ValueError(f"{path} is not a valid matches file: {error}") from error
        return cls(**{field: a if a.ndim else a.item() for field, a in arrays.items()})

    def compute_precision(self) -> np.ndarray:
        """Return (C, T, P) precision in percent; NaN for a class without ground truth."""
        return compute_precision(self, len(self.class_names))

    def compute_recall(self, limit: int, image_weights: np.ndarray | None = None) -> np.ndarray:
        """Return recall in percent of the top `limit` proposals: (T,), or (R, T) if weighted."""
        matched_ious = self.proposal_ious[:, PROPOSAL_LIMITS.index(limit)]
        return compute_recall(matched_ious, self.gt_image_indices, image_weights)

    def compute_metrics(self, image_weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Compute "AP" and "AP50" from the detections, "AR@10" and "AR@100" from the proposals.

        Args:
            image_weights: (R, I) number of times to count each image. Default: one row of ones.

        Returns:
            (R,) values in percent for each metric whose outputs the model has; NaN for a row
            without ground truth.
        """
        if image_weights is None:
            image_weights = np.ones((1, len(self.image_ids)))
        metrics: dict[str, np.ndarray] = {}
        if self.has_detections:
            ap_by_iou = compute_average_precision(self, image_weights)
            metrics |= {"AP": ap_by_iou.mean(axis=1), "AP50": ap_by_iou[:, IOU_50_INDEX]}
        if self.has_proposals:
            for limit in 10, 100:
                metrics[f"AR@{limit}"] = self.compute_recall(limit, image_weights).mean(axis=1)
        return metrics
