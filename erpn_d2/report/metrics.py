"""Training curves from Detectron2's metrics.json."""

from array import array
from collections import defaultdict

import numpy as np

from ..utils.files import PathLike
from ..utils.metrics import read_metrics

EVALUATION_METRICS = ("bbox/AP", "bbox/AP50", "proposal_recall/AR@100", "validation/AP")
_PLOTTED_SCALARS = {"lr", "svm/C", "svm/gamma", "svm/fitness", "svm/weight", *EVALUATION_METRICS}
_MAX_LOSS_CURVES = 10


def is_loss(name: str) -> bool:
    return "loss" in name and "/" not in name


def read_curves(path: PathLike) -> dict[str, np.ndarray]:
    """Return (N, 2) rows of (iteration, value), by ascending iteration, for each plotted scalar."""
    curves: dict[str, array[float]] = defaultdict(lambda: array("d"))  # the rows, flattened
    for record in read_metrics(path):
        iteration = record["iteration"]
        for name, value in record.items():
            is_plotted = (
                name in curves
                or name in _PLOTTED_SCALARS
                or (is_loss(name) and sum(map(is_loss, curves)) < _MAX_LOSS_CURVES)
            )
            if is_plotted and isinstance(value, int | float):
                curve = curves[name]
                while curve and curve[-2] >= iteration:  # a resumed run repeats iterations
                    del curve[-2:]
                curve.extend((iteration, value))
    return {name: np.array(curve).reshape(-1, 2) for name, curve in curves.items()}
