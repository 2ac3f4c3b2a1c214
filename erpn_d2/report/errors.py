"""The report's section on why the model errs."""

from collections import Counter
from typing import Any

from .chart import Chart
from .palette import TEXT_COLOR, get_color

_MAX_MATRIX_CLASSES = 12
_MAX_ROWS = 10
_CAUSES = {
    "classification": "detections with the wrong class",
    "localization": "boxes that do not fit their object",
    "duplicate": "second detections of the same object",
    "background": "detections where nothing is labeled",
    "missed": "objects without any detection",
}


def build_error_context(analysis: dict[str, Any]) -> dict[str, Any]:
    """Return the template's values for the result of `analyze_errors`."""
    return {
        **analysis,
        "verdict": describe_errors(analysis),
        "causes": _CAUSES,
        "matrix": _build_matrix(analysis["confusion"]),
        "chart": _plot_threshold_curve(analysis["threshold_curve"], analysis["threshold"]),
        "max_rows": _MAX_ROWS,
    }


def describe_errors(analysis: dict[str, Any]) -> str:
    """State the costliest type of error, the commonest false positive and the cause of misses."""
    cause, loss = max(analysis["ap50_lost"].items(), key=lambda item: item[1])
    sentences = [f"The most AP50, {loss:.1f} points, is lost to {_CAUSES[cause]}."] if loss else []
    kind, count = max(analysis["false_positives"].items(), key=lambda item: item[1])
    if count:
        total = sum(analysis["false_positives"].values())
        sentences.append(f"{count:,} of {total:,} false positives are {_CAUSES[kind]}.")
    misses = analysis["misses"]
    if misses["total"] and "never_proposed" in misses:
        sentences.append(
            f"Of {misses['total']:,} missed objects, {misses['never_proposed']:,} were never "
            f"proposed, and {misses['proposed_but_rejected']:,} were proposed but rejected."
        )
    return " ".join(sentences) or "The model makes no errors at IoU 0.5."


def _build_matrix(cells: list[dict[str, Any]]) -> dict[str, Any]:
    """Select the classes with the most errors, in that order."""
    error_counts = Counter[str]()
    for cell in cells:
        for name in filter(None, (cell["true"], cell["predicted"])):
            error_counts[name] += cell["count"] * (cell["true"] != cell["predicted"])
    names = [*(name for name, _ in error_counts.most_common(_MAX_MATRIX_CLASSES)), None]
    counts = {(cell["true"], cell["predicted"]): cell["count"] for cell in cells}
    return {
        "names": names,
        "rows": [[counts.get((row, column), 0) for column in names] for row in names],
        "class_count": len(error_counts),
    }


def _plot_threshold_curve(curve: dict[str, list[float]], threshold: float) -> Chart:
    chart = Chart("Precision and recall vs. threshold", f"F1 is highest at {threshold:.2f}.")
    with chart.open_axes("score threshold", "%") as axes:
        for index, label in enumerate(["precision", "recall", "F1"]):
            chart.plot_line(axes, curve["threshold"], curve[label.lower()], label, get_color(index))
        axes.axvline(threshold, color=TEXT_COLOR, linewidth=1, linestyle=":")
        axes.set(xlim=(0, 1), ylim=(0, 103))
    return chart
