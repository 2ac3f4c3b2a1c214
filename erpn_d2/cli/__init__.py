"""The `erpn` command. Nothing here imports torch until a subcommand runs."""

import gc
import os
import sys

import typer

from . import compare, evaluate, export, inspect, predict, refit, train
from .terminal import print_diagnostic, setup_logging

app = typer.Typer(
    help="Train, evaluate and run ERPN detectors on Detectron2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_WITH_OVERRIDES = {"ignore_unknown_options": True}  # so that `SEED -1` is not parsed as an option
app.command("inspect")(inspect.run_command)
app.command("train", context_settings=_WITH_OVERRIDES)(train.run_command)
app.command("evaluate")(evaluate.run_command)
app.command("predict")(predict.run_command)
app.command("refit")(refit.run_command)
app.command("compare", context_settings=_WITH_OVERRIDES)(compare.run_command)
app.command("export")(export.run_command)


def main() -> None:
    gc.set_threshold(100_000)  # frequent collections would slow the import of torch
    setup_logging()
    try:
        app(prog_name="erpn")
    except (OSError, ValueError, FloatingPointError) as error:
        # A loader process wraps its error in a traceback, whose last line has the cause.
        print_diagnostic("error", str(error).strip().rpartition(f"\n{type(error).__name__}: ")[2])
        sys.exit(1)
    except ModuleNotFoundError as error:
        if not f"{os.environ.get('DETECTRON2_ENV_MODULE')}.".startswith(f"{error.name}."):
            raise
        print_diagnostic("error", f"DETECTRON2_ENV_MODULE cannot be imported: {error}")
        sys.exit(1)
