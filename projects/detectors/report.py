"""The table and the plot of the detectors' accuracy and inference time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from ..common import format_ratio, format_table

# VOC07 AP50 and its protocol, as tabulated by Zhao et al. (2018), "Object Detection with Deep
# Learning: A Review". ERPN's is from its paper.
_PUBLISHED_RESULTS = {
    "erpn_R_18": (78.6, "the paper's ERPN, VGG-16"),
    "stock": (73.2, "without FPN, VGG-16"),
    "hypernet": (76.3, "VGG-16"),
    "ion": (79.2, "VGG-16, with segmentation labels"),
    "mr_cnn": (78.2, "VGG-16"),
    "r_cnn": (66.0, "VGG-16, VOC07 only"),
    "spp_net": (60.9, "ZF, VOC07 only"),
    "r_fcn": (83.6, "ResNet-101, with COCO"),
    "ohem": (78.9, "VGG-16, multi-scale, iterated regression"),
    "ssd": (74.3, "VGG-16, 300 pixels"),
    "dssd": (78.6, "ResNet-101, 321 pixels"),
    "dsod": (81.7, "300 pixels, with COCO"),
    "yolo": (63.4, "its own network, 448 pixels"),
}
_PROTOCOL_NOTE = (
    "The published results are from the VOC07 test split, after full schedules on VOC07 and VOC12 "
    "unless stated, with larger networks. They cannot be compared with the measured columns."
)


class Measurement(NamedTuple):
    ap: float
    ap50: float
    seconds: float  # per image
    time_ratios: Sequence[float]  # the median, minimum and maximum of the rounds


def format_report(measurements: Mapping[str, Measurement], diverged_names: Sequence[str]) -> str:
    headers = ["Model", "AP", "AP50", "ms", f"Time over `{next(iter(measurements))}`"]
    rows = []
    for name, result in measurements.items():
        published = (
            "{} ({})".format(*_PUBLISHED_RESULTS[name]) if name in _PUBLISHED_RESULTS else ""
        )
        values = (f"{value:.1f}" for value in (result.ap, result.ap50, 1e3 * result.seconds))
        rows.append([f"`{name}`", *values, format_ratio(*result.time_ratios), published])
    rows += [[f"`{name}`", "diverged"] for name in diverged_names]
    return f"{format_table([*headers, 'Published VOC07 AP50'], rows)}\n\n{_PROTOCOL_NOTE}\n"


def plot_ap_against_time(measurements: Mapping[str, Measurement], path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="Inference time per image, ms", ylabel="AP", xscale="log")
    for name, result in measurements.items():
        point = 1e3 * result.seconds, result.ap
        color = "tab:blue" if name.startswith("erpn") else "dimgray"
        axes.scatter(*point, color=color, zorder=2)
        axes.annotate(
            name, point, (0, 5), textcoords="offset points", ha="center", color=color, fontsize=9
        )
    axes.margins(0.1)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
