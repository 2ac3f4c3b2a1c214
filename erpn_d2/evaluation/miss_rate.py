"""Miss rate against false positives per image (FPPI) at IoU 0.5, as in the Caltech benchmark."""

from typing import Any

import numpy as np

from .matches import Matches
from .thresholds import compute_threshold_curve

REFERENCE_FPPI = np.logspace(-2, 0, 9)


def compute_miss_rates(matches: Matches, class_index: int) -> np.ndarray:
    """Return a class's miss rate in percent at each value of `REFERENCE_FPPI`.

    Each is that of the lowest score threshold whose FPPI is at most the value, or 100 if there is
    no such threshold.
    """
    curve = compute_threshold_curve(matches, class_index)
    indices = np.searchsorted(curve.fp_counts / len(matches.image_ids), REFERENCE_FPPI, "right")
    return 100 - np.append(0, curve.recall)[indices]


def summarize_miss_rates(matches: Matches) -> dict[str, Any]:
    """Return the `miss_rate` of results.json. At least one class must have ground truth."""
    class_indices = np.unique(matches.gt_classes).tolist()
    miss_rates = np.array([compute_miss_rates(matches, index) for index in class_indices])
    log_averages = 100 * (miss_rates / 100).prod(axis=1) ** (1 / len(REFERENCE_FPPI))
    return {
        "fppi": REFERENCE_FPPI.tolist(),
        "log_average": float(log_averages.mean()),
        "curve": miss_rates.mean(axis=0).tolist(),
        "by_class": {
            str(matches.class_names[index]): {"log_average": float(value), "curve": curve.tolist()}
            for index, value, curve in zip(class_indices, log_averages, miss_rates, strict=True)
        },
    }
