from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from .options import Compile, Device, RunDirectory, SetOverrides, Trust
from .terminal import TerminalObserver, print_diagnostic, print_message


def run_command(
    run: RunDirectory,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Images, directories or videos.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="A new directory for the outputs.")],
    threshold: Annotated[
        list[str] | None,
        Option(
            metavar="SCORE",
            help="The minimum score; CLASS=SCORE, repeatable; or per-class for their best F1.",
            show_default="the run's best F1, or 0.5",
        ),
    ] = None,
    precision: Annotated[
        float | None,
        Option(min=0, max=1, help="Use the lowest threshold with this validation precision."),
    ] = None,
    agnostic_nms: Annotated[
        bool, Option("--agnostic-nms", help="Suppress overlapping detections of other classes too.")
    ] = False,
    labels: Annotated[
        str | None, Option(metavar="yolo|voc", help="Also write label files.")
    ] = None,
    frame_stride: Annotated[int, Option(min=1, help="Process every n-th video frame.")] = 1,
    proposals: Annotated[
        bool, Option("--proposals", help="Also write the proposals, and draw the top ones.")
    ] = False,
    pictures: Annotated[bool, Option(help="Write visualizations of the results.")] = True,
    overrides: SetOverrides = None,
    device: Device = None,
    compile: Compile = None,
    trust: Trust = False,
) -> None:
    """Detect objects in images and videos."""
    from ..engine import OnnxPredictor, Predictor, predict

    default_threshold, class_thresholds = _parse_thresholds(threshold or [])
    options: dict[str, Any] = {
        "threshold": default_threshold,
        "precision": precision,
        "agnostic_nms": agnostic_nms,
    }
    with TerminalObserver() as observer:
        predictor: Predictor | OnnxPredictor
        if not run.lower().endswith(".onnx") or Path(run).is_dir():
            predictor = Predictor(
                run, overrides or (), device=device, trust=trust, compile=compile, **options
            )
        elif overrides or compile or device not in (None, "cpu"):
            raise ValueError("An ONNX file runs on a CPU, without --set or --compile.")
        else:
            predictor = OnnxPredictor(run, **options)
        if (
            class_thresholds
            and predictor.detection_filter
            and (others := predictor.detection_filter.class_thresholds)
        ):
            class_thresholds = dict(zip(predictor.classes, others, strict=True)) | class_thresholds
        summary = predict(
            predictor,
            inputs,
            output,
            threshold=class_thresholds or None,
            proposals=proposals,
            pictures=pictures,
            labels=labels,
            frame_stride=frame_stride,
            observer=observer,
        )
    values = sorted(set(summary.class_thresholds))
    limits = " to ".join(f"{value:.3g}" for value in dict.fromkeys(values[:1] + values[-1:]))
    print_message(
        f"Images: {summary.frame_count:,} ({summary.frame_count / summary.seconds:.1f}/s). "
        f"Detections with score >= {limits}: {summary.detection_count:,}."
    )
    print_message(
        f"Wrote {', '.join(map(str, summary.json_paths))}"
        + (" and the visualizations" if pictures else "")
    )
    for message in summary.read_errors:
        print_diagnostic("error", message)
    if summary.read_errors:
        raise Exit(1)


def _parse_thresholds(texts: list[str]) -> tuple[float | str | None, dict[str, float]]:
    """Return the last threshold without a class, and those with one."""
    default: float | str | None = None
    by_class = {}
    for text in texts:
        name, separator, number = text.rpartition("=")
        try:
            if separator:
                by_class[name] = float(number)
            else:
                default = text if text in ("best", "per-class") else float(text)
        except ValueError:
            raise ValueError(
                f"--threshold must be SCORE, CLASS=SCORE or per-class, got {text!r}"
            ) from None
    return default, by_class
