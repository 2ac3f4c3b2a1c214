"""Formatting the results of the check as Markdown."""

import statistics
from collections.abc import Mapping

from erpn_d2.comparison import summarize_ratios

from ..common import format_ratio, format_table
from .jobs import Job
from .settings import Settings
from .stages import read_box_metrics

_MAX_AP_DIFFERENCE = 0.1
_MIN_AP50 = 50  # both trainings exceed it by far on the synthetic dataset and on BCCD
_EVALUATION_LABELS = {
    "evaluate-eager": "`erpn train --compile`, evaluated eagerly",
    "evaluate-compiled": "the same weights, evaluated with `--compile`",
    "evaluate-train-net": "`tools.train_net`, compiled, batches of 2",
}


def list_failures(settings: Settings, jobs: Mapping[str, Job]) -> dict[str, str]:
    """Return the reason for each failure, by job name."""
    failures = {name: reason for name, job in jobs.items() if (reason := job.find_failure())}
    results = {
        name: metrics
        for name in _EVALUATION_LABELS
        if (metrics := read_box_metrics(settings, name))
    }
    for name, metrics in results.items():
        if settings.is_gpu and metrics["AP50"] < _MIN_AP50:
            failures.setdefault(
                name, f"AP50 is {metrics['AP50']:.1f}, expected at least {_MIN_AP50}"
            )
    if results.keys() >= {"evaluate-eager", "evaluate-compiled"}:
        difference = abs(results["evaluate-eager"]["AP"] - results["evaluate-compiled"]["AP"])
        if difference > _MAX_AP_DIFFERENCE:
            failures.setdefault(
                "evaluate-compiled", f"AP differs from the eager AP by {difference:.2f}"
            )
    return failures


def format_report(settings: Settings, header: str, jobs: Mapping[str, Job]) -> str:
    failures = list_failures(settings, jobs)
    stages = [
        [name, round(job.seconds), failures.get(name) or _describe_success(job)]
        for name, job in jobs.items()
    ]
    sections = [
        f"# GPU check\n\n{header} {len(failures)} of {len(jobs)} stages have not passed.",
        "## Speed",
        "Milliseconds per batch. Ratio: baseline time / ERPN time, as the median and the range.",
        _format_speed_table(settings, jobs),
        "## Training",
        _format_loop_table(settings, jobs),
        _format_accuracy_table(settings),
        "## Stages",
        format_table(["Stage", "Seconds, without measurement", "Result"], stages),
    ]
    return "\n\n".join(sections) + "\n"


def _describe_success(job: Job) -> str:
    return job.read_log()[-1] if job.name.startswith("tests") else "passed"


def _format_speed_table(settings: Settings, jobs: Mapping[str, Job]) -> str:
    rows = []
    for case in sorted(settings.list_cases(), key=lambda c: (c.is_training, c.batch_size)):
        if seconds := jobs[case.name].read_result():
            row = [f"{'Training' if case.is_training else 'Inference'}, {case.batch_size}"]
            row += [f"R{case.depth}", f"{case.height}x{case.width}"]
            for mode in "eager", "compiled":
                baseline, model = seconds[f"stock {mode}"], seconds[f"erpn {mode}"]
                ratio = format_ratio(*summarize_ratios(baseline, model))
                row += [_format_time(baseline), _format_time(model), ratio]
            rows.append([*row, _format_time(seconds["backbone compiled"])])
    headers = ["Task, batch size", "Backbone", "Input", "Baseline, eager", "ERPN, eager", "Ratio"]
    headers += ["Baseline, compiled", "ERPN, compiled", "Ratio", "Backbone, compiled"]
    return format_table(headers, rows)


def _format_loop_table(settings: Settings, jobs: Mapping[str, Job]) -> str:
    rows = []
    for mode in "eager", "compiled":
        if seconds := jobs[f"loop-{mode}"].read_result():
            fraction = statistics.median(seconds["step"]) / seconds["loop"][0]
            times = _format_time(seconds["step"]), _format_time(seconds["loop"])
            rows.append([mode, *times, f"{fraction:.0%}"])
    title = f"`erpn train`, R18, batch size {settings.batch_size}, short edge {settings.short_edge}"
    return format_table([title, "Step only, ms", "With data loading, ms", "Throughput"], rows)


def _format_accuracy_table(settings: Settings) -> str:
    rows = [
        [title, f"{metrics['AP']:.2f}", f"{metrics['AP50']:.2f}"]
        for name, title in _EVALUATION_LABELS.items()
        if (metrics := read_box_metrics(settings, name))
    ]
    return format_table([f"R18, {settings.iteration_count:,} iterations", "AP", "AP50"], rows)


def _format_time(seconds: list[float]) -> str:
    milliseconds = 1e3 * statistics.median(seconds)
    return f"{milliseconds:.2f}" if milliseconds < 10 else f"{milliseconds:.1f}"
