"""Paired bootstrap confidence intervals of AP and AR, over resamples of the evaluation images."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..utils.checks import check_int_range
from .matches import Matches

__all__ = ["Bootstrap", "Interval", "Matches"]

_DATASET_FIELDS = ("image_ids", "class_names", "gt_image_indices", "gt_classes", "protocol")


class Interval(NamedTuple):
    """A metric on the original images, and the bounds of its 95% percentile interval."""

    value: float
    low: float
    high: float


class Bootstrap:
    """Evaluates several models on the same resamples, so that their differences are paired.

    The intervals cover the sampling variance of the evaluation images, not the variance between
    training seeds. With few instances per class, resampled AP and its interval are biased upward.

    Args:
        models: the matches of each model, by name. All must be from the same images.
        resamples: the number of resamples.
        seed: the seed of the resampling.
    """

    def __init__(self, models: Mapping[str, Matches], resamples: int = 500, seed: int = 0) -> None:
        check_int_range("resamples", resamples)
        (reference_name, reference), *other_models = models.items()
        for name, matches in other_models:
            for field in _DATASET_FIELDS:
                if not np.array_equal(getattr(matches, field), getattr(reference, field)):
                    raise ValueError(
                        f"{reference_name} and {name} must be evaluated on the same data, "
                        f"but their matches differ in {field}"
                    )
        image_count, rng = len(reference.image_ids), np.random.default_rng(seed)
        weights = np.ones((resamples + 1, image_count), np.float32)  # row 0: the original images
        if image_count:
            weights[1:] = rng.multinomial(image_count, [1 / image_count] * image_count, resamples)
        # Model name -> metric name -> (resamples + 1,) values.
        self.metrics = {name: matches.compute_metrics(weights) for name, matches in models.items()}

    def interval(self, model: str, figure: str, minus: str | None = None) -> Interval:
        """Return the confidence interval of a metric, or of its difference between two models.

        Args:
            model: a key of `models`.
            figure: the metric: "AP", "AP50", "AR@10" or "AR@100".
            minus: the baseline model whose metric is subtracted, if any.
        """
        values = self.metrics[model][figure]
        if minus is not None:
            values = values - self.metrics[minus][figure]
        resampled = values[1:][~np.isnan(values[1:])]
        low, high = np.percentile(resampled, [2.5, 97.5]) if len(resampled) else (np.nan, np.nan)
        return Interval(float(values[0]), float(low), float(high))
