"""An RBF SVM and its hyperparameter search, in torch. Independent of the detection code."""

from .estimator import PSOSVM
from .search import FixedParameters, GridSearch, ParticleSwarm

__all__ = ["PSOSVM", "FixedParameters", "GridSearch", "ParticleSwarm"]
