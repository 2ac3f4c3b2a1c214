"""Checking, before any model is trained, that a custom baseline can finish its comparison."""

from detectron2.data import DatasetCatalog

from ..config.adapter import ConfigAdapter
from ..data.splits import RegisteredSplits
from ..engine.resuming import compute_config_digest
from ..engine.training import open_source_run
from .custom_baselines import prefix_errors
from .plan import ComparisonPlan
from .training import TrainingSweep
from .workload import Workload


def check_custom_baselines(plan: ComparisonPlan, sweep: TrainingSweep) -> None:
    """Raise a ValueError that names the config file of the first baseline that would fail."""
    for name, path in plan.baseline_paths.items():
        with prefix_errors(path):
            config, runs = plan.source_configs[name], sweep.open_runs(name)
            for run in runs:
                if run.config_digest != compute_config_digest(config):
                    raise ValueError(
                        f"{run.folder} was started from another config. Restore the config, "
                        "rename it, or delete that directory."
                    )
            if runs and not sweep.count_remaining_iterations(name, plan.resolved_config.max_iter):
                continue  # finished runs do not need their initial weights
            _check_eval_images(sweep, config, plan.source_configs["erpn"])
            _check_model(plan.build_untrained_workload(name))


def _check_eval_images(
    sweep: TrainingSweep, config: ConfigAdapter, reference: ConfigAdapter
) -> None:
    """`train` does not evaluate on images that the initial weights were trained on."""
    image_ids, expected_ids = (
        {record["image_id"] for record in DatasetCatalog.get(_register_splits(sweep, c).eval_name)}
        for c in (config, reference)
    )
    if image_ids != expected_ids:
        raise ValueError(
            f"Its initial weights ({config.weights or 'random'}) or ERPN's "
            f"({reference.weights or 'random'}) were trained on {len(image_ids ^ expected_ids)} "
            "of the evaluation images. Select a --split that neither was trained on."
        )


def _register_splits(sweep: TrainingSweep, config: ConfigAdapter) -> RegisteredSplits:
    dataset, source_run = sweep.dataset, open_source_run(config.weights or "")
    trained = source_run.load_train_digests(dataset) if source_run else set()
    spec = dataset.resolve_splits(sweep.train_split, sweep.eval_split, trained)
    return dataset.register_splits(spec, trained)


def _check_model(workload: Workload) -> None:
    (output,) = workload.run_inference()
    if "instances" not in output or not output["instances"].has("pred_boxes"):
        raise ValueError(
            f'{type(workload.model).__name__} must output "instances" with pred_boxes, got '
            f"{', '.join(output)}."
        )
    workload.run_training_step()
