"""Writing a comparison's results.json and HTML report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.file_names import MATCHES_FILE, METRICS_FILE, RESULTS_FILE
from ..engine.summary import format_optimizer
from ..evaluation.bootstrap import Matches
from ..report import Contender, write_comparison
from ..report.comparison import describe_comparison
from ..run_directory import Run
from ..utils.files import write_json
from ..utils.metrics import read_metrics
from .benchmark import Measurements

COMPARISON_REPORT_FILE = "comparison.html"
COMPARED_METRICS = ("AP", "AP50", "AR@100")

_REPORTED_MEASUREMENTS = (
    "inference_seconds",
    "accelerated_inference_seconds",
    "step_seconds",
    "peak_memory_bytes",
    "stage_seconds",
)


def write_results(
    output_directory: Path,
    summary: Mapping[str, str],
    runs: Mapping[str, Run],
    equal_time_runs: Mapping[str, Run],
    measurements: Measurements,
    pictures: Mapping[str, Any],
) -> dict[str, Any]:
    """Write both files, and return the contents of results.json.

    Args:
        runs: each model's best run; empty if nothing was trained.
        equal_time_runs: the baselines' runs with ERPN's training time; may be empty.
        measurements: the result of `run_benchmark`, with "diverged". Its first model is ERPN.
        pictures: as in `write_comparison`.
    """
    results, contenders = {}, []
    for name, measured in measurements.items():
        reported = {key: measured[key] for key in _REPORTED_MEASUREMENTS}
        contender = Contender(name, trained=name in runs, **reported)
        contender.diverged = measured["diverged"]
        contender.ratios = {
            key: measured[ratio_key][0]
            for key in _REPORTED_MEASUREMENTS
            if key.endswith("_seconds")
            and (ratio_key := key.replace("_seconds", "_ratio")) in measured
        }
        entry: dict[str, Any] = {"trained": name in runs, **dict.fromkeys(COMPARED_METRICS)}
        if run := runs.get(name):
            contender.matches = Matches.load(run.folder / MATCHES_FILE)
            contender.training_seconds = run.training_seconds
            contender.progress = read_ap_curve(run)
            entry |= _summarize_run(run)
            contender.optimizer = f"{entry['learning_rate']:g} ({entry['optimizer']})"
        if equal_time_run := equal_time_runs.get(name):
            entry["equal_time"] = _summarize_run(equal_time_run)
            contender.equal_time_ap = entry["equal_time"]["AP"]
        results[name] = entry | measured
        contenders.append(contender)
    bootstrap = write_comparison(
        output_directory / COMPARISON_REPORT_FILE,
        title=output_directory.resolve().name,
        facts=summary,
        contenders=contenders,
        pictures=pictures,
    )
    reference_name, *baseline_names = measurements
    results[reference_name]["verdict"] = describe_comparison(contenders, bootstrap)
    if bootstrap and reference_name in runs:
        for name in filter(runs.__contains__, baseline_names):
            results[name]["erpn_lead"] = {
                metric: bootstrap.interval(reference_name, metric, minus=name)
                if metric in bootstrap.metrics[name]
                else None
                for metric in COMPARED_METRICS
            }
    write_json(output_directory / RESULTS_FILE, results)
    return results


def read_ap_curve(run: Run) -> list[tuple[float, float]]:
    """Return the training seconds and the AP at each evaluation of `TEST.EVAL_PERIOD`."""
    iteration_seconds = run.training_seconds / run.steps
    return [
        ((record["iteration"] + 1) * iteration_seconds, record["bbox/AP"])
        for record in read_metrics(run.folder / METRICS_FILE)
        if "bbox/AP" in record
    ]


def _summarize_run(run: Run) -> dict[str, Any]:
    config = run.load_config()
    box_metrics, recall = run.results["bbox"], run.results.get("proposal_recall", {})
    return {
        "AP": box_metrics["AP"],
        "AP50": box_metrics["AP50"],
        **{key: recall.get(key) for key in ("AR@100", "ARs@100", "ARm@100", "ARl@100")},
        "AP_by_class": {  # COCOEvaluator omits the per-class AP of a single class
            name: box_metrics.get(f"AP-{name}", box_metrics["AP"]) for name in run.classes or []
        },
        "run": run.folder.name,
        "steps": run.steps,
        "optimizer": format_optimizer(config),
        "learning_rate": config.learning_rate,
        "training_seconds": run.training_seconds,
    }
