"""Restoring the config, the splits and the metrics of a run that is resumed."""

import hashlib
import json
import os
from collections.abc import Sequence, Set
from typing import Any

from ..checkpoint.file_names import CONFIG_FILE, LATEST_CHECKPOINT, LATEST_CONFIG_FILE, METRICS_FILE
from ..checkpoint.weights import find_last_checkpoint
from ..config.adapter import ConfigAdapter
from ..config.auto_config import configure_device
from ..config.loading import ConfigSource, load_config, open_stored_config
from ..config.overrides import apply_overrides
from ..config.presets import DEFAULT_PRESET, find_config, is_builtin_config
from ..config.settings import Setting, Settings
from ..data.splits import DatasetSource, SplitSpec
from ..run_directory import Run
from ..utils.devices import has_device
from ..utils.files import write_text
from ..utils.metrics import read_metrics
from ..utils.observer import Observer

# These do not affect the result, so a finished run may be resumed with other values.
_MACHINE_SETTINGS: tuple[Setting[Any], ...] = (
    Settings.device,
    Settings.train_worker_count,
    Settings.test_worker_count,
    Settings.compile,
)


def identify_config(source: ConfigSource, config: ConfigAdapter) -> str:
    """Return the name of a built-in config, which outlasts changes to it; or else a digest."""
    source = DEFAULT_PRESET if source is None else source
    if isinstance(source, str | os.PathLike) and is_builtin_config(path := find_config(source)):
        return path.name
    return compute_config_digest(config)


def compute_config_digest(config: ConfigAdapter) -> str:
    return hashlib.sha256(config.dump().encode()).hexdigest()


def check_initial_config(run: Run, source: ConfigSource, trust: bool, observer: Observer) -> None:
    """Raise ValueError if `run` was started from another config than `source`."""
    config = load_config(source, trust)
    identifiers = {identify_config(source, config), compute_config_digest(config)}
    if not run.config_digest:
        observer.note(f"{run.folder} resumes from its {CONFIG_FILE}; --config-file is ignored.")
    elif run.config_digest not in identifiers:
        raise ValueError(
            f"{run.folder} was started from another config. Omit --config-file: a run resumes "
            f"from its {CONFIG_FILE}, with any overrides."
        )


def load_resumed_config(
    run: Run,
    overrides: Sequence[Any],
    max_iter: int | None,
    device: str | None,
    trust: bool,
    compile: bool | None,
) -> tuple[ConfigAdapter, bool]:
    """Load the run's stored config and apply the overrides, as in `apply_overrides`.

    Returns:
        The config, and whether the overrides changed a setting that affects the result.
    """
    path = run.folder / LATEST_CONFIG_FILE
    is_extending = (
        path.is_file() and find_last_checkpoint(run.folder) == run.folder / LATEST_CHECKPOINT
    )
    stored = open_stored_config(path if is_extending else run.folder / CONFIG_FILE, trust)
    config, previous_device = load_config(stored), stored.device
    apply_overrides(config, overrides, max_iter, device, compile)
    if config.device == previous_device and has_device(previous_device):
        config.explicit_settings.update(_MACHINE_SETTINGS)
    if config.seed == -1:  # the seed was drawn when the run started
        config.seed = stored.seed
    for setting in _MACHINE_SETTINGS:
        stored.set_value(setting, config.get_value(setting))
    is_changed = stored.dump() != config.dump()
    configure_device(config, previous_device)
    return config, is_changed


def resolve_run_splits(
    run: Run,
    dataset: DatasetSource,
    train_split: str | None,
    eval_split: str | None,
    trained: Set[int],
) -> SplitSpec:
    """Return the run's stored splits if it has any, so it never trains on an evaluation image.

    Args:
        trained: the digests of the images that the weights were trained on; empty if unknown.
    """
    if run.data is None:
        return dataset.resolve_splits(train_split, eval_split, trained)
    if train_split not in (None, run.data.train) or eval_split not in (None, run.data.test):
        raise ValueError(
            f"{run.folder} cannot resume on other splits: it trains on {run.data.train} and "
            f"evaluates on {run.data.test or 'held-out images'}."
        )
    digests = dataset.compute_train_digests(run.data)
    if 2 * len(digests & trained) < min(len(digests), len(trained)):
        raise ValueError(
            f"{run.folder} was trained on other images than the split {run.data.train} of "
            f"{dataset.path}. To fine-tune, start a new run from this run's weights."
        )
    run.data.path = str(dataset.path)
    return run.data


def truncate_metrics(run: Run, start_iteration: int) -> None:
    """Remove the records from `start_iteration` on, because those iterations are repeated."""
    if (path := run.folder / METRICS_FILE).is_file():
        records = (record for record in read_metrics(path) if record["iteration"] < start_iteration)
        write_text(path, "".join(f"{json.dumps(record)}\n" for record in records))
