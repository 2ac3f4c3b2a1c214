from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Compile, Device, RunDirectory, SetOverrides, Split, Trust
from .terminal import TerminalObserver, print_message, print_results


def run_command(
    run: RunDirectory,
    data: Annotated[
        Path | None,
        Argument(
            metavar="[DATA]",
            help="A dataset: VOC, COCO, YOLO, LabelMe, CVAT or CSV.",
            show_default="the run's dataset",
        ),
    ] = None,
    split: Split = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new directory for results.json and a report.")
    ] = None,
    proposals: Annotated[
        bool, Option("--proposals", help="Evaluate only the proposals; the classes may differ.")
    ] = False,
    overrides: SetOverrides = None,
    device: Device = None,
    compile: Compile = None,
    trust: Trust = False,
) -> None:
    """Evaluate a trained run."""
    from ..engine import evaluate

    with TerminalObserver() as observer:
        results = evaluate(
            run,
            data,
            overrides or (),
            split=split,
            output=output,
            proposals_only=proposals,
            device=device,
            compile=compile,
            trust=trust,
            observer=observer,
        )
    print_results({"%": results})
    if output:
        print_message(f"\nReport: {output / 'report.html'}")
