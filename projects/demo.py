"""Train the default preset briefly and visualize its detections, with the `erpn` commands."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

from detectron2.data import DatasetCatalog

from erpn_d2.data import write_synthetic_dataset
from erpn_d2.engine import DatasetSource, Run

from .common import create_parser

_VISUALIZED_IMAGE_COUNT = 8
_SYNTHETIC_MAX_ITER, _SYNTHETIC_HEIGHT = 300, 192


def run_erpn(*arguments: object) -> None:
    """Print and run an `erpn` command. Exit if it fails."""
    tokens = [str(argument) for argument in arguments]
    print(f"\n$ erpn {shlex.join(tokens)}", flush=True)
    with subprocess.Popen([sys.executable, "-m", "erpn_d2", *tokens]) as process:
        try:
            process.wait()
        except KeyboardInterrupt:  # the child also received SIGINT, and is saving a checkpoint
            process.wait()
    if process.returncode:
        sys.exit(process.returncode)


def list_eval_images(run: Run) -> list[str]:
    assert run.data is not None
    records = DatasetCatalog.get(DatasetSource(run.data.path).register_eval_set(run.data))
    return [record["file_name"] for record in records[:_VISUALIZED_IMAGE_COUNT]]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--data", help="a dataset (default: a synthetic one)")
    parser.add_argument(
        "--steps", type=int, help="iterations (default: 300, or by dataset size with --data)"
    )
    parser.add_argument("--output", type=Path, default=time.strftime("output/demo-%Y%m%d-%H%M%S"))
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists. Pass another --output.")

    data, run_directory, overrides = args.data, args.output / "run", []
    if data is None:
        data = args.output / "synthetic"
        write_synthetic_dataset(data, {"train": 200, "val": 40}, _SYNTHETIC_HEIGHT, width=256)
        overrides += ["INPUT.MIN_SIZE_TEST", _SYNTHETIC_HEIGHT]
        overrides += ["SOLVER.MAX_ITER", _SYNTHETIC_MAX_ITER]
    if args.steps is not None:
        overrides += ["SOLVER.MAX_ITER", args.steps]
    run_erpn("inspect", data)
    run_erpn("train", data, "--output", run_directory, *overrides, *args.overrides)
    images = list_eval_images(Run.open(run_directory)) if args.data else [data / "val"]
    run_erpn("predict", run_directory, *images, "--output", args.output / "predictions")


if __name__ == "__main__":
    main()
