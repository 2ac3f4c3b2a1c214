"""Training a model on a dataset, and evaluating it, into a run directory."""

import functools
import logging
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from torch import nn

from ..checkpoint.file_names import (
    CONFIG_FILE,
    DIGESTS_FILE,
    FINAL_CHECKPOINT,
    LOG_FILE,
    METRICS_FILE,
    RECORD_FILE,
    REPORT_FILE,
    RESULTS_FILE,
)
from ..checkpoint.weights import (
    PretrainedCheckpointer,
    find_last_checkpoint,
    find_local_checkpoint,
    load_checkpoint_strict,
)
from ..config.adapter import ConfigAdapter
from ..config.auto_config import configure_device, configure_training, resolve_seed
from ..config.loading import ConfigSource, load_config
from ..config.overrides import apply_overrides
from ..data.digests import save_digests
from ..data.splits import DatasetSource
from ..evaluation.matches import Matches
from ..modeling import set_cache_mode
from ..modeling.meta_arch.compilation import disable_compilation
from ..run_directory import Run
from ..utils.files import PathLike, check_output_directory, has_content
from ..utils.locking import lock_output
from ..utils.observer import NULL_OBSERVER, Observer
from .distributed import init_distributed
from .evaluation import evaluate_and_write_report, evaluate_model
from .resuming import (
    check_initial_config,
    identify_config,
    load_resumed_config,
    resolve_run_splits,
    truncate_metrics,
)
from .summary import summarize_data, summarize_model, summarize_schedule
from .thresholds import set_thresholds, validate_final_model
from .trainer import Trainer
from .validation import select_validation_size


@lock_output
def train(
    data: PathLike | DatasetSource,
    output: PathLike,
    overrides: Sequence[Any] = (),
    *,
    config: ConfigSource = None,
    steps: int | None = None,
    device: str | None = None,
    train_split: str | None = None,
    split: str | None = None,
    resume: bool = False,
    trust: bool = False,
    compile: bool | None = None,
    slice: bool | None = None,
    observer: Observer = NULL_OBSERVER,
) -> Run:
    """Train and evaluate a model, as `erpn train` does. Under torchrun, every process calls it.

    Settings that neither `config` nor `overrides` give depend only on the dataset and the device,
    so different models get the same schedule.

    Args:
        data: a dataset in any supported format.
        output: the run directory; new or empty, unless `resume`.
        overrides: `KEY, VALUE` pairs for a YAML config; `"key=value"` strings for a lazy one.
        config: a config file, a preset's name or a loaded config; by default `erpn_R_18.yaml`.
        steps: the number of iterations.
        device: by default a GPU, if there is one.
        train_split, split: the training and evaluation splits; by default selected by name.
        resume: resume from the last checkpoint in `output`. A finished run is returned unchanged.
        trust: allow a stored lazy config to call any `_target_`.
        compile: train through `torch.compile`.
        slice: train and predict on tiles; by default if resizing would make the objects tiny.
        observer: receives the summary, warnings and progress.
    Returns:
        The finished run.
    """
    run_directory, source = Path(output).expanduser(), config
    is_resumed = resume and has_content(run_directory)
    if is_resumed:
        run = Run.open(run_directory)
        if source is not None:
            check_initial_config(run, source, trust, observer)
        config, is_changed = load_resumed_config(run, overrides, steps, device, trust, compile)
    else:
        dataset_path = data.path if isinstance(data, DatasetSource) else Path(data).expanduser()
        check_output_directory(run_directory, dataset_path, ", or pass --resume to resume the run")
        config, is_changed = load_config(source, trust), False
        run = Run(run_directory, config_digest=identify_config(source, config))
        apply_overrides(config, overrides, steps, device, compile)
        configure_device(config)
    init_distributed(config.device)
    observer = observer if comm.is_main_process() else NULL_OBSERVER

    dataset = data if isinstance(data, DatasetSource) else DatasetSource(data)
    if is_resumed and (mismatch := run.describe_class_mismatch(config, dataset.classes)):
        raise ValueError(f"{mismatch}. To fine-tune, start a new run from this run's weights.")
    run.classes, run.category_ids = dataset.classes, dataset.category_ids
    source_run = run if is_resumed else open_source_run(config.weights or "")
    trained = source_run.load_train_digests(dataset) if source_run else set()
    run.data = resolve_run_splits(run, dataset, train_split, split, trained)
    splits = dataset.register_splits(run.data, trained)
    for warning in splits.warnings:
        observer.note(warning)
    config.output_directory = str(run_directory)
    if is_resumed:
        config.train_datasets, config.test_datasets = splits.train_name, splits.eval_name
        config.slicing = run.slicing
        if slice not in (None, run.slicing is not None):
            raise ValueError(f"{run_directory} cannot resume with another choice of --slice.")
    else:
        for warning in configure_training(config, splits, slice):
            observer.note(warning)
        run.slicing = config.slicing
    resolve_seed(config)
    config.dump()  # fail now if the config cannot be stored

    seed_all_rng(config.seed)
    model = config.build_model()
    if config.slicing:
        set_cache_mode(model, "never")  # random tiles never recur
    checkpoint_path = find_last_checkpoint(run_directory) if is_resumed else None
    if checkpoint_path:
        checkpoint = _load_training_checkpoint(model, checkpoint_path)
    else:
        checkpoint = {}
        _load_initial_weights(model, config.weights or "", dataset.classes, observer)
    start_iteration = checkpoint.get("iteration", -1) + 1
    is_final_checkpoint = checkpoint_path == run_directory / FINAL_CHECKPOINT
    is_trained = start_iteration == config.max_iter and is_final_checkpoint
    message = (
        f"{run_directory} has finished {start_iteration} iterations. To train further, increase "
        "--steps."
    )
    if start_iteration >= config.max_iter and (is_changed or not is_trained):
        raise ValueError(message)
    if is_trained and all((run_directory / name).exists() for name in (RESULTS_FILE, REPORT_FILE)):
        observer.note(message)
        return run

    trainer = Trainer(config, model, checkpoint)
    validation_size = select_validation_size(config.max_iter, config.batch_size)
    validation_name = None
    if config.keep_best and validation_size:
        validation_name = dataset.register_validation_set(run.data, validation_size)
    summary = (
        summarize_data(config, splits) | summarize_model(config, model) | summarize_schedule(config)
    )
    resume_summary = {"Resuming": f"at iteration {start_iteration}"} if checkpoint else {}
    observer.facts(summary | resume_summary)
    comm.synchronize()  # every rank has read the directory before rank 0 writes to it
    eval_arguments = config, model, splits.eval_name
    trained |= dataset.compute_train_digests(run.data)

    def save_run(matches: Matches) -> None:
        set_thresholds(run, matches, splits.spec.test or "the held-out images")
        run.save()

    with _open_run_for_writing(run, config, trained, start_iteration, is_new=not is_resumed):
        if not is_trained:
            # Compiling would take longer than one pass over an evaluation set.
            evaluate_eagerly = functools.partial(
                evaluate_model,
                config,
                model,
                observer=observer,
                allow_compilation=False,
                use_feature_cache=True,
            )
            run.best_iteration = None
            trainer.train(
                run,
                observer,
                functools.partial(evaluate_eagerly, splits.eval_name),
                functools.partial(evaluate_eagerly, validation_name) if validation_name else None,
            )
        if run.best_iteration:
            summary["Weights"] = (
                f"of iteration {run.best_iteration:,}, the best on validation images"
            )
        disable_compilation(model)
        validate_final_model(run, run.data, dataset, config, model, observer)
        summary["Training time"] = f"{run.training_seconds:,.0f} s"
        evaluate_and_write_report(
            *eval_arguments,
            run_directory,
            summary,
            observer,
            run_directory / METRICS_FILE,
            on_matches=save_run,
        )
    comm.synchronize()
    return Run.open(run_directory)


def _load_training_checkpoint(model: nn.Module, path: Path) -> dict[str, Any]:
    checkpoint = load_checkpoint_strict(model, path)
    if not checkpoint.keys() >= {"trainer", "iteration"}:
        raise ValueError(f"{path} has no training state. Start a new run from its weights.")
    return checkpoint


def open_source_run(weights: str) -> Run | None:
    """Return the run that the initial weights belong to, if any."""
    path = find_local_checkpoint(weights)
    return Run.open(path.parent) if path and (path.parent / RECORD_FILE).exists() else None


def _load_initial_weights(
    model: nn.Module, weights: str, classes: list[str], observer: Observer
) -> None:
    """`weights` may be a run directory. If its classes differ, the class layers are not loaded."""
    path, source_run = find_local_checkpoint(weights), open_source_run(weights)
    has_other_classes = source_run is not None and source_run.classes != classes
    if source_run and has_other_classes:
        observer.note(
            f"{source_run.folder} has other classes, so the class layers are reinitialized."
        )
    PretrainedCheckpointer(model, has_other_classes).load_pretrained(str(path or weights))


@contextmanager
def _open_run_for_writing(
    run: Run, config: ConfigAdapter, trained: Set[int], start_iteration: int, is_new: bool
) -> Iterator[None]:
    """Start the run's files and its log. A new run that fails before a checkpoint is removed."""
    if not comm.is_main_process():
        yield
        return
    if not find_last_checkpoint(run.folder):  # otherwise it is stored with the next checkpoint
        run.save(config)
    save_digests(run.folder / DIGESTS_FILE, trained)
    truncate_metrics(run, start_iteration)
    logger, handler = logging.getLogger("detectron2"), logging.FileHandler(run.folder / LOG_FILE)
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    logger.addHandler(handler)
    try:
        yield
    except Exception:
        if is_new and not find_last_checkpoint(run.folder):
            for name in CONFIG_FILE, RECORD_FILE, DIGESTS_FILE, METRICS_FILE, LOG_FILE:
                (run.folder / name).unlink(missing_ok=True)
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
