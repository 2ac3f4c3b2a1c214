"""PSO-SVM objectness refinement.

Shape letters, in addition to those of `proposal_generator`:
    S: images in the sample bank
    D: features per sample
"""

from .anchor_refiner import AnchorRefiner
from .candidate_refiner import CandidateRefiner
from .refiner import REFINER_REGISTRY, Refiner

__all__ = ["REFINER_REGISTRY", "AnchorRefiner", "CandidateRefiner", "Refiner"]
