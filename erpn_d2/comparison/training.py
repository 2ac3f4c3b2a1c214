"""Training the models of a comparison, with one run directory per model and learning rate."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..checkpoint.file_names import RECORD_FILE, REPORT_FILE, RESULTS_FILE
from ..config.adapter import ConfigAdapter
from ..data.splits import DatasetSource
from ..engine import Run, train
from ..utils.observer import NULL_OBSERVER, Observer


@dataclass
class TrainingSweep:
    """Trains each model at each learning rate. Existing runs are resumed, or reused if finished.

    Attributes:
        configs: by model name.
        learning_rates: None stands for the one that `train` uses by default.
        get_overrides: returns those of a run, given its model's name and its learning rate.
        trust: as in `train`.
        diverged: the learning rates at which each model diverged.
    """

    configs: Mapping[str, ConfigAdapter]
    dataset: DatasetSource
    train_split: str | None
    eval_split: str | None
    output_directory: Path
    learning_rates: Sequence[float | None]
    get_overrides: Callable[[str, float | None], list[str]]
    observer: Observer
    trust: bool = False
    diverged: dict[str, list[float | None]] = field(default_factory=lambda: defaultdict(list))

    def train_best(self, name: str) -> Run | None:
        """Train a model at each learning rate, and return the run with the best validation AP."""
        runs = []
        for learning_rate, directory in self._get_run_directories(name).items():
            try:
                runs.append(self._train(name, directory, self.get_overrides(name, learning_rate)))
            except FloatingPointError as error:
                self.observer.note(f"{directory.name}: {error}")
                self.diverged[name].append(learning_rate)
        return max(runs, key=_get_selection_ap, default=None)

    def train_equal_time(self, name: str, best_run: Run, iteration_fraction: float) -> Run:
        """Train a full schedule with `best_run`'s learning rate and a fraction of its length."""
        directory = self._get_equal_time_directory(name)
        if (directory / RECORD_FILE).exists():
            # Keep its length: `iteration_fraction` is measured, so it differs between calls.
            return self._train(name, directory)
        max_iter = max(1, round(iteration_fraction * best_run.steps))
        learning_rates = {path: lr for lr, path in self._get_run_directories(name).items()}
        overrides = self.get_overrides(name, learning_rates[best_run.folder])
        return self._train(name, directory, overrides, max_iter)

    def open_runs(self, name: str) -> list[Run]:
        """Return the runs of a model that have started."""
        paths = *self._get_run_directories(name).values(), self._get_equal_time_directory(name)
        return [Run.open(path) for path in paths if (path / RECORD_FILE).exists()]

    def is_equal_time_finished(self, name: str) -> bool:
        return _is_finished(self._get_equal_time_directory(name))

    def count_remaining_iterations(self, name: str, max_iter: int) -> list[int]:
        """Return one count for each unfinished run of a model."""
        return [
            max(1, max_iter - _count_completed_iterations(directory))
            for directory in self._get_run_directories(name).values()
            if not _is_finished(directory)
        ]

    def _get_run_directories(self, name: str) -> dict[float | None, Path]:
        return {
            lr: self.output_directory / (f"{name}-{lr:g}" if lr else name)
            for lr in self.learning_rates
        }

    def _get_equal_time_directory(self, name: str) -> Path:
        return self.output_directory / f"{name}-equal-time"

    def _train(
        self,
        name: str,
        directory: Path,
        overrides: Sequence[str] = (),
        max_iter: int | None = None,
    ) -> Run:
        # `train` still validates a finished run, but its advice on `--steps` does not apply here.
        observer = NULL_OBSERVER if _is_finished(directory) else self.observer
        return train(
            self.dataset,
            directory,
            overrides,
            config=self.configs[name],
            steps=max_iter,
            train_split=self.train_split,
            split=self.eval_split,
            resume=True,
            trust=self.trust,
            slice=False,
            observer=_RunObserver(observer, directory.name),
        )


def _get_selection_ap(run: Run) -> float:
    """A version 1 comparison has no validation set, nor does `--split train`."""
    has_validation = run.data is not None and bool(run.data.validation)
    return (run.validation_ap if has_validation else run.results["bbox"]["AP"]) or 0


def _is_finished(run_directory: Path) -> bool:
    return all((run_directory / name).exists() for name in (RESULTS_FILE, REPORT_FILE))


def _count_completed_iterations(run_directory: Path) -> int:
    return Run.open(run_directory).steps if (run_directory / RECORD_FILE).exists() else 0


class _RunObserver(Observer):
    """Labels a run's messages with its name. It omits the summary, which the comparison gives."""

    def __init__(self, observer: Observer, run_name: str) -> None:
        self._observer, self._run_name = observer, run_name

    def note(self, text: str) -> None:
        self._observer.note(f"{self._run_name}: {text}")

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        self._observer.progress(f"{task} {self._run_name}", done, total, detail)
