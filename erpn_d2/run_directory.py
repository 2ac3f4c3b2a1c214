"""A run directory: config, class names, weights and results. It can be moved or copied."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from torch import nn

from . import __version__
from .checkpoint.file_names import (
    CONFIG_FILE,
    DIGESTS_FILE,
    FINAL_CHECKPOINT,
    RECORD_FILE,
    RESULTS_FILE,
)
from .checkpoint.migrations import RUN_FORMAT_VERSION, check_format_version, migrate_run_record
from .checkpoint.safe_loading import read_text
from .checkpoint.shipped import resolve_run_path
from .checkpoint.weights import find_last_checkpoint, load_checkpoint_strict
from .config.adapter import ConfigAdapter
from .config.auto_config import configure_device
from .config.loading import open_stored_config
from .config.overrides import apply_overrides
from .config.settings import Settings
from .data.digests import load_digests
from .data.slicing import Slicing
from .data.splits import DatasetSource, SplitSpec
from .evaluation.thresholds import Thresholds
from .utils.files import PathLike, write_files

_MAX_LISTED_CLASSES = 8


class _RecordHeader(msgspec.Struct):
    format_version: int


class Run(msgspec.Struct):
    """A run directory and the contents of its `run.json`.

    A directory written by Detectron2's scripts has no such file, and gets the defaults.
    """

    folder: Path
    classes: list[str] | None = None
    category_ids: list[int] | None = None  # the dataset's ids, for COCO output
    data: SplitSpec | None = None
    config_digest: str = ""  # of the initial config, before overrides and auto-configuration
    steps: int = 0  # completed iterations
    best_iteration: int | None = None  # of the final weights, if validation selected them
    validation_ap: float | None = None  # on validation images that are not the evaluation set
    thresholds: Thresholds | None = None
    slicing: Slicing | None = None
    training_seconds: float = 0.0  # in training iterations, summed over resumes
    proposals_only: bool = False  # refitted to a dataset with other classes

    def __post_init__(self) -> None:
        if len(self.classes or ()) != len(self.category_ids or ()):
            raise ValueError("classes and category_ids differ in length")
        if self.thresholds and len(self.thresholds.by_class) != len(self.classes or ()):
            raise ValueError("classes and thresholds.by_class differ in length")

    @classmethod
    def open(cls, directory: PathLike) -> Self:
        """Read `run.json`, of this or any earlier format version. Nothing is written.

        Args:
            directory: a path, or "voc" for the installed model.
        """
        directory = resolve_run_path(directory)
        if not (directory / CONFIG_FILE).is_file():
            raise FileNotFoundError(f"{directory} is not a run directory: it has no {CONFIG_FILE}.")
        path = directory / RECORD_FILE
        if not path.exists():
            return cls(directory)
        try:
            record = json.loads(read_text(path))
            version = msgspec.convert(record, _RecordHeader).format_version
            check_format_version(version, RUN_FORMAT_VERSION, path)
            record = migrate_run_record(record, version)
            return msgspec.convert(record | {"folder": directory}, cls)
        except (json.JSONDecodeError, msgspec.ValidationError, RecursionError) as error:
            raise ValueError(f"{path} is corrupt: {error}") from None

    def save(self, config: ConfigAdapter | None = None) -> None:
        """Write `run.json` and, if `config` is given, `config.yaml`."""
        self.folder.mkdir(parents=True, exist_ok=True)
        texts = {RECORD_FILE: self.dump()} | ({CONFIG_FILE: config.dump()} if config else {})
        write_files({self.folder / name: text.encode() for name, text in texts.items()})

    def dump(self) -> str:
        """Return the text of `run.json`."""
        record = {"format_version": RUN_FORMAT_VERSION, "erpn_d2": __version__}
        record |= msgspec.to_builtins(self, enc_hook=str)
        del record["folder"]
        return json.dumps(record, indent=1) + "\n"

    def load_train_digests(self, dataset: DatasetSource) -> set[int]:
        """Return the digests of the images that the weights were trained on; empty if unknown.

        A run that has not stored them gets them from its dataset, if that is still at its path.

        Args:
            dataset: one that is already read. It is used if it is the run's.
        """
        if (self.folder / DIGESTS_FILE).is_file():
            return load_digests(self.folder / DIGESTS_FILE)
        if self.data is None:
            return set()
        try:
            is_same = dataset.path.resolve() == Path(self.data.path).resolve()
            return (dataset if is_same else DatasetSource(self.data.path)).compute_train_digests(
                self.data
            )
        except (OSError, ValueError):
            return set()

    @property
    def results(self) -> dict[str, Any]:
        """The metrics by task, as Detectron2's evaluators name them. An undefined one is None."""
        return json.loads(read_text(self.folder / RESULTS_FILE))

    def load_config(
        self,
        overrides: Sequence[Any] = (),
        device: str | None = None,
        trust: bool = False,
        compile: bool | None = None,
    ) -> ConfigAdapter:
        """Load the stored config for inference on this machine.

        Args:
            overrides: as in `erpn train`.
            device: by default a GPU, if there is one.
            trust: allow a lazy config to call any `_target_`.
            compile: off by default, even if the run was trained with it.
        """
        config = open_stored_config(self.folder / CONFIG_FILE, trust)
        config.compile, config.slicing = False, self.slicing
        training_device = config.device
        if Settings.weights in apply_overrides(config, overrides, device=device, compile=compile):
            raise ValueError(
                f"{config.keys[Settings.weights]} cannot be overridden: a run loads its "
                f"{FINAL_CHECKPOINT}."
            )
        configure_device(config, training_device)
        if self.classes is not None and config.num_classes not in (None, len(self.classes)):
            raise ValueError(
                f"{config.keys[Settings.num_classes]} is {config.num_classes}, but "
                f"{self.folder / RECORD_FILE} lists {len(self.classes)} classes."
            )
        return config

    def load_model(self, config: ConfigAdapter) -> nn.Module:
        """Build the model of `config` with the run's final weights, in eval mode."""
        if not (self.folder / FINAL_CHECKPOINT).is_file():
            is_resumable = find_last_checkpoint(self.folder) is not None
            hint = " Finish training with erpn train --resume." if is_resumable else ""
            raise FileNotFoundError(
                f"{self.folder} has no trained weights ({FINAL_CHECKPOINT}).{hint}"
            )
        model = config.build_model().eval()
        load_checkpoint_strict(model, self.folder / FINAL_CHECKPOINT)
        return model

    def describe_class_mismatch(self, config: ConfigAdapter, classes: list[str]) -> str | None:
        """Return how a dataset's `classes` differ from the run's; None if they match."""
        if self.classes is None:
            if config.num_classes in (None, len(classes)):
                return None
            run_classes, start = f"{config.num_classes} classes", 0
        elif self.classes == classes:
            return None
        else:
            is_equal = [a == b for a, b in zip(self.classes, classes, strict=False)]
            start = max(0, [*is_equal, False].index(False) - _MAX_LISTED_CLASSES // 2)
            run_classes = _format_classes(self.classes, start)
        return f"The run has {run_classes}, but the dataset has {_format_classes(classes, start)}"


def _format_classes(classes: list[str], start: int) -> str:
    end = start + _MAX_LISTED_CLASSES
    names = ["..."] * (start > 0) + classes[start:end] + ["..."] * (len(classes) > end)
    return f"{len(classes)} classes ({', '.join(names)})"
