"""Time each interface of the plugin as a whole process, including startup and file I/O."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from erpn_d2.engine import DatasetSource, Run
from erpn_d2.engine.configs import PRESETS

from ..common import build_schedule_overrides, create_parser, format_table, get_default_device

type Commands = dict[str, list[Any]]  # the arguments of `python`, by row label

OUTPUT = "{output}"  # replaced by a new directory
_PREDICTOR_SCRIPT = "import sys, erpn_d2.engine as e; e.Predictor(sys.argv[1])(sys.argv[2:])"


def build_yaml_commands(run_directory: Path, dataset_names: list[str], max_iter: int) -> Commands:
    script = ["-m", "tools.train_net", "--config-file", run_directory / "config.yaml"]
    shared = ["MODEL.WEIGHTS", run_directory / "model_final.pth", "OUTPUT_DIR", OUTPUT]
    shared += ["MODEL.DEVICE", get_default_device()]
    training: list[Any] = ["DATASETS.TRAIN", dataset_names[:1], "DATASETS.TEST", []]
    training += ["SOLVER.MAX_ITER", max_iter, "SOLVER.STEPS", []]
    evaluation = ["DATASETS.TEST", dataset_names[1:]]
    return {
        "`tools.train_net`, training only": [*script, *shared, *training],
        "`tools.train_net --eval-only`": [*script, "--eval-only", *shared, *evaluation],
    }


def build_lazy_commands(run: Run, dataset_names: list[str], max_iter: int) -> Commands:
    config = run.load_config()
    values = {
        "train.init_checkpoint": f"'{run.folder / 'model_final.pth'}'",
        "train.output_dir": f"'{OUTPUT}'",
        "train.device": get_default_device(),
        "train.max_iter": max_iter,
        "model.roi_heads.num_classes": config.num_classes,
        "dataloader.train.total_batch_size": config.batch_size,
        "dataloader.train.num_workers": config.train_worker_count,
    }
    for loader, name in zip(("dataloader.train", "dataloader.test"), dataset_names, strict=True):
        values[f"{loader}.dataset.names"] = f"'{name}'"
        values[f"{loader}.mapper.augmentations.0.short_edge_length"] = config.min_size_test
    script = ["-m", "tools.lazyconfig_train_net", "--config-file", PRESETS / "erpn_R_18.py"]
    overrides = [f"{key}={value}" for key, value in values.items()]
    return {"`tools.lazyconfig_train_net`, with evaluation": [*script, *overrides]}


def build_erpn_commands(run: Run, max_iter: int) -> Commands:
    assert run.data is not None  # `main` has checked
    erpn, output = ["-m", "erpn_d2"], ["--output", OUTPUT]
    dataset, run_directory = DatasetSource(run.data.path), run.folder
    records = DatasetCatalog.get(dataset.register_eval_set(run.data))
    images = [record["file_name"] for record in records]
    train = [*erpn, "train", dataset.path, *output]
    train += ["--train-split", run.data.train, "--split", run.data.test]
    train += build_schedule_overrides(max_iter, run.load_config().cfg.INPUT.MIN_SIZE_TEST)
    paper_preset = ["--config-file", "paper/erpn_VGG16.yaml", "SOLVER.BASE_LR", 0.002]
    return {
        "`erpn --help`": [*erpn, "--help"],
        "`erpn inspect`": [*erpn, "inspect", dataset.path],
        "`erpn train`, with evaluation and report": [*train, "MODEL.WEIGHTS", run_directory],
        "`erpn train`, paper preset": [*train, *paper_preset],
        "`erpn evaluate`": [*erpn, "evaluate", run_directory],
        "`erpn evaluate`, with report": [*erpn, "evaluate", run_directory, *output],
        "`erpn predict`, with visualizations": [*erpn, "predict", run_directory, *images, *output],
        "`Predictor`": ["-c", _PREDICTOR_SCRIPT, run_directory, *images],
        "`erpn refit`, with its evaluations": [
            *erpn,
            "refit",
            run_directory,
            dataset.path,
            *output,
        ],
        "`erpn export`": [*erpn, "export", run_directory, "--output", f"{OUTPUT}.onnx"],
    }


def time_command(arguments: list[Any]) -> float:
    """Return the wall time of `python *arguments`, in seconds. Exit if it fails."""
    is_detectron2_script = str(arguments[1]).startswith("tools.")
    variables = {"DETECTRON2_ENV_MODULE": "erpn_d2"} if is_detectron2_script else {}
    with tempfile.TemporaryDirectory() as directory:
        tokens = [str(argument).replace(OUTPUT, f"{directory}/output") for argument in arguments]
        start_time = time.perf_counter()
        result = subprocess.run(
            [sys.executable, *tokens], env=os.environ | variables, capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(result.stderr)
        return time.perf_counter() - start_time


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("run", help="a run of the default preset, evaluated on a named split")
    parser.add_argument("--stock", type=Path, help="a run of the baseline on the same dataset")
    parser.add_argument("--steps", type=int, default=20, help="training iterations")
    parser.add_argument("--skip", nargs="*", default=[], help="substrings of row labels to skip")
    args = parser.parse_args()

    run = Run.open(Path(args.run).resolve())
    if run.data is None or run.data.test is None:
        parser.error(f"{args.run} was not evaluated on a named split.")
    dataset_names = [f"folder:{run.data.path}@{split}" for split in (run.data.train, run.data.test)]
    commands: Commands = {"import": ["-c", "import erpn_d2.engine"]}
    commands |= build_yaml_commands(run.folder, dataset_names, args.steps)
    commands |= build_lazy_commands(run, dataset_names, args.steps)
    commands |= build_erpn_commands(run, args.steps)
    baseline: Commands = {"import": ["-c", "import detectron2.engine, detectron2.modeling"]}
    if args.stock:
        baseline |= build_yaml_commands(args.stock, dataset_names, args.steps)
    rows = [
        [label, time_command(command), time_command(baseline[label]) if label in baseline else None]
        for label, command in commands.items()
        if not any(substring in label for substring in args.skip)
    ]
    print(format_table(["Interface", "ERPN, s", "Baseline, s"], rows, precision=1))


if __name__ == "__main__":
    main()
