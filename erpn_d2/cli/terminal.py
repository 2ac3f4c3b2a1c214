"""Terminal output. Text from users' files is escaped, so it is never markup or a control code."""

import logging
import math
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from ..utils.observer import Observer

_PROGRESS_LINE_INTERVAL_SECONDS = 30  # used where stderr is not a terminal
_TASK_LABELS = {"bbox": "Box", "segm": "Mask", "keypoints": "Keypoint"}

_is_main_process = os.environ.get("RANK", "0") == "0"
_stdout = Console(quiet=not _is_main_process, highlight=False)
_stderr = Console(stderr=True, highlight=False)


def escape_text(text: object) -> Text:
    """Return `text` without markup, with its non-printable characters as escape sequences."""
    return Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text)))


def print_message(text: str = "") -> None:
    _stdout.print(escape_text(text), soft_wrap=True)


def print_diagnostic(severity: str, text: str) -> None:
    """Print `severity: text` to stderr."""
    label = Text(f"{severity}: ", "bold red" if severity == "error" else "yellow")
    _stderr.print(Text.assemble(label, escape_text(text)), soft_wrap=True)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_main_process:
            print_diagnostic("warning", record.getMessage())


def setup_logging() -> None:
    """Print the plugin's warnings. The rest of Detectron2's log goes only to the run's log file."""
    logging.getLogger("detectron2").setLevel(logging.INFO)
    for name in "detectron2", "fvcore", "iopath":
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False
    logging.getLogger("detectron2.erpn").addHandler(_WarningHandler(logging.WARNING))
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # about a Detectron2 call
    warnings.filterwarnings("ignore", module="detectron2|fvcore")
    warnings.filterwarnings("ignore", r"torch.meshgrid|pkg_resources is deprecated|`torch\.jit\.")


def print_summary(summary: Mapping[str, str]) -> None:
    """Print labels and values in two columns."""
    width = max(map(len, summary))
    for label, value in summary.items():
        line = Text.assemble((f"{label:{width}}  ", "bold"), escape_text(value))
        _stdout.print(line, soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(escape_text(name), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    _stdout.print("", table)


def _format_cell(value: Any) -> Text:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return Text("-")
    if isinstance(value, str):
        return escape_text(value)
    return Text(f"{value:,}" if isinstance(value, int) else f"{value:.1f}")


def print_results(results_by_column: Mapping[str, Mapping[str, Any]]) -> None:
    """Print the main metrics of one or more evaluations, one in each column."""
    first_results = next(iter(results_by_column.values()))
    # Each metric is its label, its task and its key.
    main_metrics = [
        (f"{label} {key}", task, key)
        for task, label in _TASK_LABELS.items()
        for key in ("AP", "AP50", "AP75")
    ]
    main_metrics += [(f"Proposal AR@{k}", "proposal_recall", f"AR@{k}") for k in (10, 100)]
    class_metrics = [
        (key.removeprefix("AP-"), "bbox", key)
        for key in first_results.get("bbox", ())
        if key.startswith("AP-")
    ]
    for title, metrics in ("Metric", main_metrics), ("Box AP by class", class_metrics):
        rows = [
            [label, *(results[task][key] for results in results_by_column.values())]
            for label, task, key in metrics
            if key in first_results.get(task, ())
        ]
        if rows:
            print_table([title, *results_by_column], rows)


class TerminalObserver(Observer):
    """Prints summaries, warnings and progress bars. As a context manager, it reports a Ctrl-C."""

    def __init__(self) -> None:
        self._bars = Progress(
            TextColumn("{task.description:10}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[detail]}"),
            console=_stderr,
            refresh_per_second=2,
            speed_estimate_period=120,
            disable=not (_stderr.is_terminal and _is_main_process),
        )
        self._task_ids: dict[str, TaskID] = {}
        self._last_line_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
        if isinstance(error, KeyboardInterrupt) and _is_main_process:
            print_diagnostic("interrupted", str(error) or "Stopped.")

    def facts(self, facts: dict[str, str]) -> None:
        print_summary(facts)

    def note(self, text: str) -> None:
        print_diagnostic("note", text)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        if task not in self._task_ids:
            self._bars.start()
            self._task_ids[task] = self._bars.add_task(task, completed=done, total=total, detail="")
        elif done == 0:
            self._bars.reset(self._task_ids[task])
        self._bars.update(self._task_ids[task], completed=done, total=total, detail=detail)
        elapsed_seconds = time.monotonic() - self._last_line_time
        if self._bars.disable and elapsed_seconds > _PROGRESS_LINE_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            seconds = self._bars.tasks[self._task_ids[task]].time_remaining
            remaining = f"{seconds // 60}:{seconds % 60:02} remaining" if seconds else ""
            _stderr.print(", ".join(filter(None, [f"{task} {done}/{total}", remaining, detail])))
