"""The hyperparameters of SVM refits."""

from dataclasses import dataclass, field
from typing import Any

from detectron2.config import CfgNode

from ...config import DEFAULTS, to_kwargs
from ...svm import FixedParameters, GridSearch, ParticleSwarm
from ...svm.estimator import MAX_SAMPLES
from ...svm.search import Search
from ...utils.checks import check_int_range, get_choice, prefix_config_key

_DEFAULTS = DEFAULTS.ERPN.SVM


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The keys of MODEL.ERPN.SVM that all refiners share.

    Args:
        max_iter: number of training iterations. The last iteration always refits.
        seed: seed of the sampling and the search.
        search: hyperparameter search for C and gamma.
        folds: cross-validation folds of the search.
        period: iterations between refits.
        bank_images: capacity of each process's sample bank.
        max_samples: maximum number of samples in a fit.
        search_samples: maximum number of samples in the search.
    """

    max_iter: int
    seed: int = 0
    search: Search = field(default_factory=ParticleSwarm)
    folds: int = _DEFAULTS.FOLDS
    period: int = _DEFAULTS.PERIOD
    bank_images: int = _DEFAULTS.BANK_IMAGES
    max_samples: int = _DEFAULTS.MAX_SAMPLES
    search_samples: int = _DEFAULTS.SEARCH_SAMPLES

    def __post_init__(self) -> None:
        check_int_range("SOLVER.MAX_ITER", self.max_iter, 0)
        check_int_range("MODEL.ERPN.SVM.FOLDS", self.folds, 2, 100)
        check_int_range("MODEL.ERPN.SVM.PERIOD", self.period)
        check_int_range("MODEL.ERPN.SVM.BANK_IMAGES", self.bank_images, 1, 10_000)
        check_int_range("MODEL.ERPN.SVM.MAX_SAMPLES", self.max_samples, self.folds, MAX_SAMPLES)
        check_int_range(
            "MODEL.ERPN.SVM.SEARCH_SAMPLES", self.search_samples, self.folds, MAX_SAMPLES
        )

    @staticmethod
    def get_kwargs(cfg: CfgNode) -> dict[str, Any]:
        """Read the constructor arguments from `cfg`, validating the keys of every search."""
        svm = cfg.MODEL.ERPN.SVM
        ranges = {"c_range": svm.SWARM.C_RANGE, "gamma_range": svm.SWARM.GAMMA_RANGE}
        searches: dict[str, Search] = {}
        with prefix_config_key("MODEL.ERPN.SVM.SWARM"):
            searches["ParticleSwarm"] = ParticleSwarm(**to_kwargs(svm.SWARM))
        with prefix_config_key("MODEL.ERPN.SVM.GRID"):
            searches["GridSearch"] = GridSearch(points=svm.GRID.POINTS, **ranges)
        with prefix_config_key("MODEL.ERPN.SVM.FIXED"):
            searches["FixedParameters"] = FixedParameters(svm.FIXED.C, svm.FIXED.GAMMA)
        return {
            "max_iter": cfg.SOLVER.MAX_ITER,
            "seed": cfg.SEED,
            "search": get_choice("MODEL.ERPN.SVM.SEARCH", svm.SEARCH, searches),
            "folds": svm.FOLDS,
            "period": svm.PERIOD,
            "bank_images": svm.BANK_IMAGES,
            "max_samples": svm.MAX_SAMPLES,
            "search_samples": svm.SEARCH_SAMPLES,
        }
