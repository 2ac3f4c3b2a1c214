from pathlib import Path
from typing import Annotated

from typer import Option

from .options import Data, Device, RunDirectory, SetOverrides, Split, TrainSplit, Trust
from .terminal import TerminalObserver, print_message, print_results


def run_command(
    run: RunDirectory,
    data: Data,
    output: Annotated[Path, Option(metavar="NEW_RUN", help="A new directory for the adapted run.")],
    images: Annotated[int, Option(min=1, help="The maximum number of training images.")] = 64,
    seed: Annotated[int, Option(help="The seed that selects them.")] = 0,
    train_split: TrainSplit = None,
    split: Split = None,
    overrides: SetOverrides = None,
    device: Device = None,
    trust: Trust = False,
) -> None:
    """Learn new classes, or a new domain, from a few images and without gradients."""
    from ..engine import Run, refit

    with TerminalObserver() as observer:
        before, after = refit(
            run,
            data,
            output,
            overrides or (),
            images=images,
            seed=seed,
            train_split=train_split,
            split=split,
            device=device,
            trust=trust,
            observer=observer,
        )
    label = "Cross-validated" if "cross_validation" in Run.open(output).results else "After"
    print_results({"Before": before, label: after} if before else {label: after})
    print_message(f"\nReport: {output / 'report.html'}")
