"""Tables of the paper's results and the measured ones."""

from collections.abc import Iterable, Mapping

from erpn_d2.evaluation.bootstrap import Bootstrap, Interval

from ...common import format_table
from .variants import PROPOSAL_COUNTS

# The paper's VOC12 AP50 and COCO AP. Faster R-CNN's VOC12 AP50 is from Zhao et al. (2018),
# "Object Detection with Deep Learning: A Review".
_PUBLISHED_METRICS = {
    "faster-rcnn": (70.4, 21.9),
    "erpn-a": (71.9, 24.1),
    "erpn-b": (74.1, 30.9),
    "erpn-plain-loss": (73.9, 31.3),
    "erpn": (74.4, 31.7),
}
# The model that is claimed to be better, its baseline, and the paper's difference in AP50.
_CLAIMS = {
    "Interspersed anchors improve AP": ("erpn-a", "faster-rcnn", 1.5),
    "DFPN with the weighted loss improves AP": ("erpn-b", "erpn-a", 2.2),
    "The PSO-SVM improves AP": ("erpn", "erpn-b", 0.3),
    "ERPN outperforms Faster R-CNN": ("erpn", "faster-rcnn", 4.0),
    "The weighted loss outperforms the unweighted loss": ("erpn", "erpn-plain-loss", 0.5),
    "Softmax outperforms a grid-searched SVM": ("erpn-b", "grid-svm", 0.4),
    "PSO outperforms grid search": ("pso-svm", "grid-svm", 0.9),
}
_METRICS = ("AP50", "AP", "AR@100")
_IOU_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)


def classify_difference(difference: Interval) -> str:
    """A claim is confirmed if the 95% interval of its difference is above 0."""
    if difference.low > 0:
        return "confirmed"
    return "contradicted" if difference.high < 0 else "not significant"


def format_model_table(bootstrap: Bootstrap, model_names: Iterable[str]) -> str:
    rows = []
    for name in model_names:
        values = [bootstrap.interval(name, metric).value for metric in _METRICS]
        rows.append([name, *values, *_PUBLISHED_METRICS.get(name, ())])
    headers = ["Model", *_METRICS, "Paper, VOC12 AP50", "Paper, COCO AP"]
    return format_table(headers, rows, precision=1)


def format_claim_table(bootstrap: Bootstrap) -> str:
    rows = []
    for claim, (model, baseline, published_difference) in _CLAIMS.items():
        intervals = [bootstrap.interval(model, metric, minus=baseline) for metric in ("AP50", "AP")]
        rows.append([claim, published_difference, *map(_format_difference, intervals)])
    headers = ["Claim", "Paper, AP50 difference", "AP50 difference", "AP difference"]
    return format_table(headers, rows, precision=1)


def format_recall_table(recalls: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        [count, name, *(recall[f"Recall@{count}-IoU{iou:.2f}"] for iou in _IOU_THRESHOLDS)]
        for count in PROPOSAL_COUNTS
        for name, recall in recalls.items()
    ]
    headers = ["Proposals", "Model", *(f"Recall at IoU {iou}" for iou in _IOU_THRESHOLDS)]
    return format_table(headers, rows, precision=1)


def format_coverage_table(coverage: Mapping[str, Mapping[int, float]]) -> str:
    short_edges = next(iter(coverage.values()))
    headers = ["Boxes with an anchor at IoU 0.5, %", *(f"Short edge {e}" for e in short_edges)]
    return format_table(headers, ([name, *row.values()] for name, row in coverage.items()), 1)


def _format_difference(difference: Interval) -> str:
    value, low, high = difference
    return f"{value:+.1f} ({low:+.1f} to {high:+.1f}), {classify_difference(difference)}"
