"""A comparison's conclusion in words, for its report and for the terminal."""

from collections.abc import Sequence

_MIN_LEARNED_AP50 = 5


def describe_training_failure(name: str, ap50: float | None, diverged: Sequence[str]) -> str | None:
    """Return why a model's accuracy means little, or that some of its runs diverged.

    Args:
        ap50: None if no run finished.
        diverged: the optimizer and learning rate of each run that diverged.
    """
    sentences = [f"{name} diverged with {' and with '.join(diverged)}."] if diverged else []
    if ap50 is not None and not has_learned(ap50):
        sentences.append(
            f"{name} has learned almost nothing (AP50 {ap50:.1f}); train for more iterations."
        )
    return " ".join(sentences) or None


def has_learned(ap50: float | None) -> bool:
    return ap50 is not None and ap50 >= _MIN_LEARNED_AP50


def describe_difference(
    name: str, baseline: str, ap_difference: Sequence[float] | None, speed_ratio: float | None
) -> str | None:
    """Compare two models in one sentence.

    Args:
        ap_difference: its value and 95% interval; None if it is unknown or meaningless.
        speed_ratio: the baseline's inference time over the model's, with equal acceleration.
    """
    clauses = []
    if ap_difference is not None:
        value, low, high = ap_difference
        relation = "more accurate" if low > 0 else "less accurate" if high < 0 else None
        clauses.append(
            f"{relation or 'not measurably different in accuracy'} "
            f"({value:+.1f} AP, 95% interval {low:+.1f} to {high:+.1f})"
        )
    if speed_ratio:
        clauses.append(f"{speed_ratio:.1f}x as fast at inference")
    return f"Against {baseline}, {name} is {' and '.join(clauses)}." if clauses else None
