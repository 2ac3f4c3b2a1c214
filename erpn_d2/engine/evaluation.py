"""Evaluating a model with Detectron2's evaluation loop, and writing the results and the report."""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.data import transforms as T
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators, inference_on_dataset
from detectron2.utils import comm
from torch import nn

from ..checkpoint.file_names import MATCHES_FILE, METRICS_FILE, REPORT_FILE, RESULTS_FILE
from ..config.adapter import ConfigAdapter
from ..config.auto_config import configure_topk_limits, count_max_boxes
from ..config.settings import get_max_edge_length
from ..data import DatasetSummary, summarize
from ..data.box_sizes import compute_resize_scales
from ..data.splits import DatasetSource, SplitSpec
from ..evaluation import ProposalRecallEvaluator, build_evaluator
from ..evaluation.coco_evaluation import AveragePrecisionEvaluator
from ..evaluation.matches import Matches
from ..inference.acceleration import accelerate
from ..inference.model_outputs import check_outputs_proposals, outputs_instances, outputs_proposals
from ..inference.slicing import SlicedModel
from ..modeling.backbone.base import set_cache_mode
from ..modeling.meta_arch.compilation import disable_compilation
from ..modeling.proposal_generator.anchors import InterspersedAnchors
from ..run_directory import Run
from ..utils.devices import set_fork_context
from ..utils.files import PathLike, check_output_directory, write_json
from ..utils.locking import lock_output
from ..utils.observer import NULL_OBSERVER, Observer
from ..utils.text import format_count, format_examples
from .distributed import broadcast_bn_stats, init_distributed
from .summary import summarize_model

Results = dict[str, dict[str, float]]  # metrics by task, such as results["bbox"]["AP"]


@lock_output
def evaluate(
    run: PathLike,
    data: PathLike | None = None,
    overrides: Sequence[Any] = (),
    *,
    split: str | None = None,
    output: PathLike | None = None,
    proposals_only: bool = False,
    device: str | None = None,
    trust: bool = False,
    compile: bool | None = None,
    observer: Observer = NULL_OBSERVER,
) -> Results:
    """Evaluate a trained run, as `erpn evaluate` does.

    Args:
        run: a run directory. It is not modified.
        data: a dataset; by default the one that the run was trained on.
        overrides, device, trust, compile: as in `Run.load_config`.
        split: by default the run's evaluation set or, for another dataset, its validation split.
            Training images are excluded, unless they are most of the given split.
        output: a new directory for the results, predictions and report. None: write nothing.
        proposals_only: measure only proposal recall, so the dataset may have other classes.
    Returns:
        The metrics by task.
    """
    stored_run = Run.open(run)
    config = stored_run.load_config(overrides, device, trust, compile)
    data = data or _get_dataset_path(stored_run)
    output_directory = None if output is None else Path(output).expanduser()
    if output_directory:
        check_output_directory(output_directory, Path(data).expanduser())
    init_distributed(config.device)
    observer = observer if comm.is_main_process() else NULL_OBSERVER

    dataset, spec = DatasetSource(data), stored_run.data
    trained = stored_run.load_train_digests(dataset)
    is_training_dataset = spec is not None and dataset.is_source_of(spec, trained)
    proposals_only |= stored_run.proposals_only and is_training_dataset
    dataset_name, split = _select_images(
        dataset, spec if is_training_dataset else None, split, trained, observer
    )
    dataset_summary = summarize(dataset_name)
    if not dataset_summary.box_count:
        raise ValueError(f"The split {split} of {dataset.path} has no ground-truth boxes.")
    if not is_training_dataset:
        for warning in configure_topk_limits(config, count_max_boxes(config, dataset_name)):
            observer.note(warning)

    model = stored_run.load_model(config)
    mismatch = stored_run.describe_class_mismatch(config, dataset.classes)
    if mismatch and not proposals_only and outputs_instances(model):
        box_counts, classes = dataset_summary.box_counts_by_class, stored_run.classes or []
        if unknown := [name for name in box_counts.keys() - set(classes) if box_counts[name]]:
            raise ValueError(
                f"{mismatch}. The run cannot detect {format_examples(sorted(unknown))}. Pass "
                "--proposals to evaluate only the proposals."
            )
        dataset_name = dataset.register_with_classes(dataset_name, classes)
    summary = {
        "Run": stored_run.folder.resolve().name,
        "Dataset": dataset.path.name,
        "Evaluation set": f"{format_count(dataset_summary.image_count, 'image')} of {split}",
        **summarize_model(config, model),
    }
    observer.facts(summary)
    if output_directory is None:
        return evaluate_model(config, model, dataset_name, observer, proposals_only)
    return evaluate_and_write_report(
        config,
        model,
        dataset_name,
        output_directory,
        summary,
        observer,
        stored_run.folder / METRICS_FILE,
        proposals_only,
    )


def _select_images(
    dataset: DatasetSource,
    spec: SplitSpec | None,
    split: str | None,
    trained: set[int],
    observer: Observer,
) -> tuple[str, str]:
    """Return the `DatasetCatalog` name and a description of the images to evaluate.

    Args:
        spec: the run's splits, if they are those of `dataset`.
        trained: the digests of the run's training images.
    """
    is_explicit = split is not None or (spec is not None and spec.test == spec.train)
    if spec and split is None:
        name, split = dataset.register_eval_set(spec), spec.test or "the held-out set"
    else:
        split = split or dataset.select_eval_split()
        name = dataset.get_dataset_name(split)
    trained_count = len(dataset.list_trained_images(name, trained)) if is_explicit else 0
    if 2 * trained_count > len(DatasetCatalog.get(name)):
        return name, f"{split}, {trained_count:,} of which the model was trained on"
    warnings: list[str] = []
    name = dataset.exclude_trained_images(name, trained, warnings)
    for warning in warnings:
        observer.note(warning)
    return name, split


def _get_dataset_path(run: Run) -> str:
    if run.data is None:
        raise ValueError(f"{run.folder} does not record its dataset. Pass the DATA argument.")
    if not Path(run.data.path).exists():
        raise FileNotFoundError(
            f"The run's dataset is no longer at {run.data.path}. Pass its path as DATA."
        )
    return run.data.path


class _ProgressEvaluator(DatasetEvaluator):
    def __init__(self, observer: Observer, batch_count: int) -> None:
        self._observer, self._batch_count = observer, batch_count

    def reset(self) -> None:
        self._completed_count = 0
        self._observer.progress("Evaluating", 0, self._batch_count)

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        self._completed_count += 1
        self._observer.progress("Evaluating", self._completed_count, self._batch_count)


class _ProposalEvaluators(DatasetEvaluators):
    """Passes only the proposals to its evaluators."""

    def process(self, inputs: list[Any], outputs: list[Any]) -> None:
        super().process(inputs, [{"proposals": output["proposals"]} for output in outputs])


def evaluate_model(
    config: ConfigAdapter,
    model: nn.Module,
    dataset_name: str,
    observer: Observer = NULL_OBSERVER,
    proposals_only: bool = False,
    *,
    output_directory: Path | None = None,
    extra_evaluators: Sequence[DatasetEvaluator] = (),
    allow_compilation: bool = True,
    use_feature_cache: bool = False,
) -> Results:
    """Evaluate an accelerated copy of `model` on a registered dataset. All ranks must call it.

    Args:
        proposals_only: measure only proposal recall.
        output_directory: where to write the predictions; None: nowhere.
        extra_evaluators: run beside the dataset's evaluator.
        allow_compilation: False runs a compiled model eagerly.
        use_feature_cache: for images that are evaluated repeatedly.
    Returns:
        The metrics by task, on the main process.
    """
    evaluator: DatasetEvaluator
    if proposals_only:
        check_outputs_proposals(model)
        evaluator = ProposalRecallEvaluator(dataset_name)
    else:
        build = build_evaluator if outputs_proposals(model) else AveragePrecisionEvaluator
        output_dir = str(output_directory) if output_directory else None
        evaluator = build(dataset_name, output_dir, keypoint_sigmas=config.keypoint_sigmas or ())
    broadcast_bn_stats(model)
    loader_config = copy.deepcopy(config)
    if config.slicing:
        loader_config.min_size_test = 0  # no resizing
    loader = set_fork_context(loader_config.build_test_loader(dataset_name))
    evaluators = (_ProposalEvaluators if proposals_only else DatasetEvaluators)(
        [evaluator, _ProgressEvaluator(observer, len(loader)), *extra_evaluators]
    )
    model = accelerate(model)
    if use_feature_cache:
        set_cache_mode(model, "always")
    if not allow_compilation:
        disable_compilation(model)
    if config.slicing:
        model = SlicedModel(
            model, config.slicing, T.AugmentationList(config.build_test_augmentations())
        )
    return dict(inference_on_dataset(model, loader, evaluators))


def evaluate_and_write_report(
    config: ConfigAdapter,
    model: nn.Module,
    dataset_name: str,
    output_directory: Path,
    summary: dict[str, str],
    observer: Observer,
    metrics_file: Path | None = None,
    proposals_only: bool = False,
    on_matches: Callable[[Matches], None] | None = None,
    annotations: Mapping[str, Any] = {},
) -> Results:
    """Call `evaluate_model`, and write the predictions, matches, results and HTML report.

    Args:
        summary: labels and values for the top of the report.
        metrics_file: a `metrics.json` for the training curves.
        on_matches: called on the main process, before any result is written.
        annotations: further entries of `results.json`.
    """
    from ..report import DetectionRecorder, write_report  # Matplotlib is slow to import

    recorder = DetectionRecorder(dataset_name)
    results = evaluate_model(
        config,
        model,
        dataset_name,
        observer,
        proposals_only,
        output_directory=output_directory,
        extra_evaluators=[recorder],
    )
    if comm.is_main_process():
        output_directory.mkdir(parents=True, exist_ok=True)
        if on_matches:
            on_matches(recorder.matches)
        recorder.matches.save(output_directory / MATCHES_FILE)
        analyses = {"error_analysis": recorder.error_analysis, "miss_rate": recorder.miss_rate}
        analyses |= annotations
        write_json(
            output_directory / RESULTS_FILE,
            results | {key: analysis for key, analysis in analyses.items() if analysis},
        )
        dataset_summary = summarize(dataset_name)
        scales = compute_input_scales(config, dataset_summary)
        write_report(
            output_directory / REPORT_FILE,
            title=output_directory.resolve().name,
            facts=summary,
            results=results,
            recorder=recorder,
            metrics_file=metrics_file,
            anchor_shapes=_get_anchor_shapes(model, dataset_summary.box_image_sizes_wh * scales),
            box_sizes=dataset_summary.box_sizes_wh * scales,
        )
    return results


def compute_input_scales(config: ConfigAdapter, summary: DatasetSummary) -> np.ndarray:
    """Return the (K, 1) factors by which the test resize scales each box of a dataset."""
    if config.slicing:
        return np.full((summary.box_count, 1), config.slicing.scale)
    short_edge = get_max_edge_length(config.min_size_test)
    return compute_resize_scales(summary.box_image_sizes_wh, short_edge, config.max_size_test)[
        :, None
    ]


def _get_anchor_shapes(model: Any, image_sizes_wh: np.ndarray) -> np.ndarray | None:
    """Return the (A, 2) anchor widths and heights at the median of the (K, 2) input sizes."""
    generator: Any = getattr(getattr(model, "proposal_generator", model), "anchor_generator", None)
    if isinstance(generator, InterspersedAnchors) and len(image_sizes_wh):
        median_size = model.pixel_mean.new_tensor(np.median(image_sizes_wh, axis=0)[None])
        return generator.get_window_shapes(median_size).reshape(-1, 2).cpu().numpy()
    if not hasattr(generator, "cell_anchors"):
        return None
    boxes = np.concatenate([level.cpu().numpy() for level in generator.cell_anchors])
    return boxes[:, 2:4] - boxes[:, :2]
