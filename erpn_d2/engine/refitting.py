"""Creating a run that is adapted to another dataset, without gradients."""

import copy
import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, DatasetMapper, MapDataset

from ..adaptation import build_svm_model, extract_views, refit_model
from ..adaptation.svm_model import supports_svm_heads
from ..adaptation.views import MAX_EXAMPLES, View, Views
from ..checkpoint.file_names import DIGESTS_FILE, FINAL_CHECKPOINT
from ..checkpoint.weights import save_checkpoint
from ..config.auto_config import configure_topk_limits
from ..data.digests import save_digests
from ..data.splits import DatasetSource, SplitSpec
from ..evaluation.matches import Matches
from ..inference.model_outputs import outputs_instances
from ..run_directory import Run
from ..utils.checks import check_int_range
from ..utils.files import PathLike, check_output_directory
from ..utils.locking import lock_output
from ..utils.observer import NULL_OBSERVER, Observer
from ..utils.text import format_count, format_examples
from .cross_validation import FOLD_COUNT, predict_out_of_fold
from .evaluation import Results, evaluate_and_write_report, evaluate_model
from .refit_images import Record, draw_records, get_class_indices, needs_cross_validation
from .summary import summarize_data, summarize_model
from .thresholds import set_thresholds


@lock_output
def refit(
    run: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Sequence[Any] = (),
    *,
    images: int = 64,
    seed: int = 0,
    train_split: str | None = None,
    split: str | None = None,
    device: str | None = None,
    trust: bool = False,
    observer: Observer = NULL_OBSERVER,
) -> tuple[Results, Results]:
    """Adapt a run to a dataset and its classes, as `erpn refit` does.

    Args:
        run: the source run directory, or "voc". It is not modified.
        data: a dataset in any supported format.
        output: a new directory for the adapted run.
        overrides, device, trust: as in `Run.load_config`.
        images: the maximum number of training images to use.
        seed: the seed of their selection, and of the fit.
        train_split, split: the training and evaluation splits; by default selected as in `train`.
    Returns:
        The metrics before and after. For new classes, the former are empty.
    """
    check_int_range("images", images, 1, MAX_EXAMPLES)
    check_int_range("seed", seed, 0, 2**32 - 1)
    source_run, output_directory = Run.open(run), Path(output).expanduser()
    check_output_directory(output_directory, Path(data).expanduser())
    config = source_run.load_config(overrides, device, trust)
    if config.slicing:
        raise ValueError(
            f"{source_run.folder} slices its images, which refitting does not support."
        )
    dataset = DatasetSource(data)
    trained = source_run.load_train_digests(dataset)
    spec, is_cross_validated = _select_splits(
        source_run, dataset, trained, train_split, split, images
    )
    splits = dataset.register_splits(spec, trained)
    for warning in splits.warnings + configure_topk_limits(config, splits.max_boxes_per_image):
        observer.note(warning)
    source_model = source_run.load_model(config)

    records = draw_records(DatasetCatalog.get(splits.train_name), images, seed)
    eval_name = splits.eval_name
    if is_cross_validated:
        eval_name = dataset.register_records(eval_name, records)
    new_run = Run(output_directory, dataset.classes, dataset.category_ids, spec)
    has_other_classes = _has_other_classes(source_run, config.num_classes, dataset.classes)
    new_classes = has_other_classes and supports_svm_heads(source_model)
    if new_classes:
        _warn_of_few_samples(records, dataset.classes, observer)
    elif has_other_classes:
        new_run.classes, new_run.category_ids = source_run.classes, source_run.category_ids
        new_run.proposals_only = True
        if outputs_instances(source_model):
            observer.note(
                "Only a detector of boxes with ERPNROIHeads learns new classes, so only proposals "
                "are evaluated."
            )
    elif source_run.classes:  # possibly in another order
        category_ids = dict(zip(dataset.classes, dataset.category_ids, strict=True))
        new_run.classes = source_run.classes
        new_run.category_ids = [category_ids[name] for name in source_run.classes]
        eval_name = dataset.register_with_classes(eval_name, source_run.classes)

    start_time = time.perf_counter()
    if new_classes:
        model = build_svm_model(config, source_model, len(dataset.classes))
    else:
        model = copy.deepcopy(source_model)
    summary = {"Source run": source_run.folder.resolve().name}
    summary |= summarize_data(config, splits, len(records)) | summarize_model(config, model)
    if is_cross_validated:
        fold_count = min(FOLD_COUNT, len(records))
        summary["Evaluation set"] = f"the training set, cross-validated in {fold_count} folds"
    observer.facts(summary)
    mapper = DatasetMapper(
        True, augmentations=config.build_test_augmentations(), image_format=config.image_format
    )
    views = extract_views(model, MapDataset(records, mapper), seed, not new_classes)
    views = Views(views.labels, _report_progress(views, observer))
    views = views.cache() if is_cross_validated else views
    refit_views = functools.partial(refit_model, new_classes=new_classes, seed=seed)
    if parameters := refit_views(model, views):
        summary["SVMs"] = f"C {parameters['C']:.3g}, gamma {parameters['gamma']:.3g}"
    new_run.training_seconds = time.perf_counter() - start_time
    summary["Refitting time"] = f"{new_run.training_seconds:,.0f} s"
    observer.facts({k: summary[k] for k in ("SVMs", "Refitting time") if k in summary})

    config.output_directory = str(output_directory)
    new_run.save(config)
    save_digests(output_directory / DIGESTS_FILE, trained | dataset.compute_train_digests(spec))
    save_checkpoint(output_directory / FINAL_CHECKPOINT, model)

    def save_thresholds(matches: Matches) -> None:
        if is_cross_validated or dataset.evaluates_on_validation_set(spec):
            name = "cross-validated images" if is_cross_validated else spec.test
            set_thresholds(new_run, matches, name or "the held-out images")
            new_run.save()

    before: Results = {}
    if not new_classes:
        before = evaluate_model(config, source_model, eval_name, observer, new_run.proposals_only)
    if is_cross_validated:
        model = predict_out_of_fold(model, views, records, refit_views, observer)
    after = evaluate_and_write_report(
        config,
        model,
        eval_name,
        output_directory,
        summary,
        observer,
        proposals_only=new_run.proposals_only,
        on_matches=None if new_run.proposals_only else save_thresholds,
        annotations={"cross_validation": {"folds": fold_count}} if is_cross_validated else {},
    )
    return before, after


def _select_splits(
    source_run: Run,
    dataset: DatasetSource,
    trained: set[int],
    train_split: str | None,
    split: str | None,
    image_count: int,
) -> tuple[SplitSpec, bool]:
    """Return the splits, and whether to cross-validate. `trained` has the source run's digests."""
    spec = source_run.data
    if spec is None or train_split or split or not dataset.is_source_of(spec, trained):
        spec = dataset.resolve_splits(train_split, split, trained)
        # The source model must not know an image that a fold holds out.
        is_unseen = not dataset.list_trained_images(dataset.get_dataset_name(spec.train), trained)
        if is_unseen and needs_cross_validation(dataset, spec, image_count):
            return SplitSpec(str(dataset.path), spec.train, spec.train, []), True
    elif spec.test == spec.train and source_run.steps == 0:
        raise ValueError(
            f"{source_run.folder} was refitted to every image of {dataset.path}, so none is left "
            "to evaluate. Refit its source run instead, or pass --split."
        )
    spec.path = str(dataset.path)
    return spec, False


def _has_other_classes(run: Run, class_count: int | None, classes: list[str]) -> bool:
    if run.classes is None:
        return class_count not in (None, len(classes))
    return set(run.classes) != set(classes)


def _warn_of_few_samples(records: list[Record], classes: list[str], observer: Observer) -> None:
    classes_by_record = list(filter(None, map(get_class_indices, records)))
    drawn_classes = set[int]().union(*classes_by_record)
    if absent := [name for index, name in enumerate(classes) if index not in drawn_classes]:
        observer.note(
            f"The {format_count(len(records), 'training image')} have no box of "
            f"{format_examples(absent)}, which the model will never detect."
        )
    if len(classes_by_record) == 1:
        observer.note("The scores are calibrated on the only image, so they will be too high.")


def _report_progress(views: Views, observer: Observer) -> Iterator[View]:
    observer.progress("Refitting", 0, len(views.labels))
    for index, view in enumerate(views.items, 1):
        yield view
        observer.progress("Refitting", index, len(views.labels))
