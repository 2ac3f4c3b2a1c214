from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Compile, Data, Device, Split, TrainSplit, Trust
from .terminal import TerminalObserver, print_message, print_results


def run_command(
    data: Data,
    output: Annotated[Path, Option(metavar="RUN", help="A new directory for the run.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY VALUE]...", help="Config overrides; key=value for a lazy config."),
    ] = None,
    config_file: Annotated[
        Path | None,
        Option(help="A YAML or lazy config, or a preset's name.", show_default="erpn_R_18.yaml"),
    ] = None,
    steps: Annotated[
        int | None,
        Option(min=1, help="The number of training iterations.", show_default="by dataset size"),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the last checkpoint.")] = False,
    slice: Annotated[
        bool | None,
        Option(
            "--slice/--no-slice",
            help="Train and predict on tiles.",
            show_default="if resizing makes objects tiny",
        ),
    ] = None,
    train_split: TrainSplit = None,
    split: Split = None,
    device: Device = None,
    compile: Compile = None,
    trust: Trust = False,
) -> None:
    """Train a detector, evaluate it, and write its report."""
    for override in overrides or ():
        if override.startswith("--"):
            raise ValueError(f"erpn train has no option {override}. See erpn train --help.")
    from ..engine import train
    from ..report.errors import describe_errors

    with TerminalObserver() as observer:
        run = train(
            data,
            output,
            overrides or (),
            config=config_file,
            steps=steps,
            device=device,
            compile=compile,
            train_split=train_split,
            split=split,
            resume=resume,
            slice=slice,
            trust=trust,
            observer=observer,
        )
    print_results({"%": run.results})
    if thresholds := run.thresholds:
        print_message(
            f"\nScore threshold {thresholds.best_f1:.2f}, which erpn predict uses: precision "
            f"{thresholds.precision:.1f}%, recall {thresholds.recall:.1f}% on {thresholds.split}."
        )
    if analysis := run.results.get("error_analysis"):
        print_message(describe_errors(analysis))
    print_message(f"\nReport: {run.folder / 'report.html'}")
