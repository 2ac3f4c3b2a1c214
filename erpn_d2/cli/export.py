from pathlib import Path
from typing import Annotated

from typer import Option

from .options import RunDirectory, SetOverrides, Trust
from .terminal import TerminalObserver, print_message


def run_command(
    run: RunDirectory,
    output: Annotated[Path, Option(metavar="FILE", help="A new file, such as model.onnx.")],
    check: Annotated[
        list[Path] | None, Option(metavar="IMAGE", help="Also verify on this image; repeatable.")
    ] = None,
    batch: Annotated[
        bool, Option("--batch", help="Add a batch axis, and pad the outputs.")
    ] = False,
    overrides: SetOverrides = None,
    trust: Trust = False,
) -> None:
    """Export the whole detector to ONNX, and verify it against PyTorch."""
    from ..inference.exporting import export

    with TerminalObserver() as observer:
        export(
            run,
            output,
            overrides or (),
            images=check or (),
            batch=batch,
            trust=trust,
            observer=observer,
        )
    print_message(f"Wrote {output}")
