import io
import logging
import sys

import pytest
from rich.console import Console

from erpn_d2 import cli
from erpn_d2.cli import terminal
from tests.engine.helpers import TINY_ERPN_OVERRIDES, copy_with_class_names, run_python
from tests.helpers import flatten_overrides


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs `erpn` in this process, and returns its status, stdout and stderr."""
    monkeypatch.setattr(cli, "setup_logging", lambda: None)  # other tests read the log
    level = logging.getLogger("detectron2.erpn").level

    def run_with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["erpn", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    yield run_with_arguments
    logging.getLogger("detectron2.erpn").setLevel(level)


def normalize_lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(arguments):
    result = run_python("-X", "importtime", "-m", "erpn_d2", *arguments)
    assert result.returncode == 0 and "Usage" in result.stdout
    assert "typer" in result.stderr and "torch" not in result.stderr


@pytest.mark.usefixtures("few_refit_samples")
def test_train_evaluate_predict_and_refit(run_cli, tiny_dataset, tmp_path, device):
    run, overrides = (
        tmp_path / "run",
        flatten_overrides(TINY_ERPN_OVERRIDES | {"SEED": -1, "MODEL.DEVICE": device}),
    )
    status, train_output, _ = run_cli(
        "train", tiny_dataset, "--output", run, "--steps", 2, *overrides
    )
    assert status == 0 and "Training set 7 images of train" in normalize_lines(train_output)
    assert "<html" in (run / "report.html").read_text()

    status, eval_output, _ = run_cli("evaluate", run, "--device", device)
    # Three APs, two ARs, the header "Box AP by class", and one class.
    metrics = [
        row
        for row in normalize_lines(eval_output)
        if row.startswith(("Box AP", "Proposal AR", "disc"))
    ]
    assert status == 0 and len(metrics) == 7 and set(metrics) <= set(normalize_lines(train_output))

    options = "--set", "TEST.DETECTIONS_PER_IMAGE=2", "--threshold", 0
    status, text, _ = run_cli(
        "predict", run, tiny_dataset / "val", "--output", tmp_path / "out", *options
    )
    assert status == 0 and ">= 0: 6." in text
    assert len(list((tmp_path / "out").glob("*.jpg"))) == 3

    status, text, _ = run_cli(
        "refit", run, tiny_dataset, "--output", tmp_path / "new", "--images", 2
    )
    assert status == 0 and "Metric Before After" in normalize_lines(text)


def test_inspect_escapes_class_names(run_cli, tiny_dataset, tmp_path):
    data = copy_with_class_names(tiny_dataset, tmp_path, ("[/bold]", "a\x1b[2Jb", ":smile:"))
    status, text, _ = run_cli("inspect", data)
    assert status == 0 and "\x1b[2J" not in text
    assert {"[/bold]", r"a\x1b[2Jb", ":smile:", "Fitted"} <= set(text.split())
    assert any(row.startswith("val 3 0 ") for row in normalize_lines(text))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "absent"], "absent"),
        (["evaluate", "."], "not a run directory"),
        (["train", "data", "--output", "run", "--epochs", "3"], "no option --epochs"),
        (["train", "data", "--output", "run", "SEED"], "SEED has no value"),
        (["train", "data", "--output", "run", "--device", "cuda:99"], "cuda:99 is not available"),
        (["train", "data", "--output", "run", "--config-file", "r50.yaml"], "erpn_R_50.yaml"),
    ],
)
def test_cli_error_prints_single_line(run_cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, errors = run_cli(*arguments)
    assert status == 1 and message in errors and errors.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_progress_bar_shows_remaining_time(monkeypatch):
    now, screen = [0.0], io.StringIO()
    console = Console(file=screen, force_terminal=True, width=100, get_time=lambda: now[0])
    monkeypatch.setattr(terminal, "_stderr", console)
    with terminal.TerminalObserver() as observer:
        for step in range(11):
            now[0] = 3.0 * step
            observer.progress("Training", step, 40, "loss 0.5")
    assert "10/40" in screen.getvalue() and "0:01:30" in screen.getvalue()
