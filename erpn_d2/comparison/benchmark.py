"""The speed and memory entries of a comparison's results.json."""

import copy
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from ..utils.observer import NULL_OBSERVER, Observer
from .profiling import get_synchronized_time, summarize_ratios, time_interleaved
from .workload import IMAGE_COUNT, Workload

type Measurements = dict[str, dict[str, Any]]  # by model name, then by key of results.json

_ROUND_COUNT = 5
_STAGE_IMAGE_COUNT = 3
_STAGE_MODULE_NAMES = ("backbone", "proposal_generator", "roi_heads")


def measure_speed(
    workloads: Mapping[str, Workload], round_count: int, observer: Observer = NULL_OBSERVER
) -> Measurements:
    """Time the inference and the training of several models, interleaved.

    Args:
        workloads: by model name. The first is the reference, and the others are baselines.
    Returns:
        For each model and task, "<task>_seconds", and "<task>_ratio": the median, minimum and
        maximum over the rounds of its time divided by the reference's. The tasks are

        - "inference": one image; the reference accelerated, the baselines as Detectron2 runs them.
        - "accelerated_inference": one image, with all models accelerated.
        - "step": a training step, including the amortized SVM refit.
        - "batched_inference", on a GPU: as "inference", per image of a batch of 16.
    """
    reference_name, reference = next(iter(workloads.items()))
    models = _select_inference_models(workloads)

    def time_task(run_task: Callable[[str], Any]) -> dict[str, list[float]]:
        return time_interleaved(
            {name: functools.partial(run_task, name) for name in workloads},
            round_count,
            reference.device,
            warmup_call_count=reference.warmup_call_count,
            observer=observer,
        )

    task_seconds = {
        "inference": time_task(lambda name: workloads[name].run_inference(1, models[name])),
        "accelerated_inference": time_task(lambda name: workloads[name].run_inference()),
        "step": time_task(lambda name: workloads[name].run_training_step()),
    }
    for name, workload in workloads.items():
        refit_seconds = workload.measure_refit_seconds()
        task_seconds["step"][name] = [value + refit_seconds for value in task_seconds["step"][name]]
    if reference.device.type == "cuda":  # batching gives no speedup on a CPU
        seconds = time_task(lambda name: workloads[name].run_inference(IMAGE_COUNT, models[name]))
        task_seconds["batched_inference"] = {
            name: [value / IMAGE_COUNT for value in values] for name, values in seconds.items()
        }

    measurements: Measurements = {name: {} for name in workloads}
    for task, seconds in task_seconds.items():
        average = statistics.mean if task == "step" else statistics.median
        for name, entry in measurements.items():
            entry[f"{task}_seconds"] = average(seconds[name])
            entry[f"{task}_ratio"] = summarize_ratios(seconds[name], seconds[reference_name])
    return measurements


def run_benchmark(workloads: Mapping[str, Workload], observer: Observer) -> Measurements:
    """Return the result of `measure_speed`, with the time per stage and the peak memory."""
    measurements = measure_speed(workloads, _ROUND_COUNT, observer)
    for name, model in _select_inference_models(workloads).items():
        workload = workloads[name]
        workload.disable_compilation()  # a graph has no stages, and CUDA graphs hide their memory
        measurements[name] |= {
            "stage_seconds": _time_stages(workload, model),
            "peak_memory_bytes": workload.measure_training_memory(),
            "inference_peak_memory_bytes": workload.measure_inference_memory(
                is_accelerated=model is workload.accelerated_model
            ),
        }
    return measurements


def _select_inference_models(workloads: Mapping[str, Workload]) -> dict[str, Any]:
    """Each model as its users run it: only the `erpn` commands call `accelerate`."""
    return {
        name: workload.accelerated_model if index == 0 else workload.model
        for index, (name, workload) in enumerate(workloads.items())
    }


def _time_stages(workload: Workload, model: Any) -> dict[str, float]:
    """Return each stage's mean inference seconds per image; empty for a one-stage model."""
    if any(getattr(model, name, None) is None for name in _STAGE_MODULE_NAMES):
        return {}
    model = copy.deepcopy(model)  # the hooks are never removed
    workload.run_inference(model=model)
    modules = {
        "trunk": getattr(model.backbone, "bottom_up", model.backbone),
        **({"pyramid": model.backbone} if hasattr(model.backbone, "bottom_up") else {}),
        "proposals": model.proposal_generator,
        "RoI head": model.roi_heads,
    }
    seconds = dict.fromkeys(modules, 0.0)

    def add_timestamp(stage: str, sign: int, *_: Any) -> None:
        seconds[stage] += sign * get_synchronized_time(workload.device) / _STAGE_IMAGE_COUNT

    for stage, module in modules.items():
        module.register_forward_pre_hook(functools.partial(add_timestamp, stage, -1))
        module.register_forward_hook(functools.partial(add_timestamp, stage, 1))
    for _ in range(_STAGE_IMAGE_COUNT):
        workload.run_inference(model=model)
    if "pyramid" in seconds:
        seconds["pyramid"] -= seconds["trunk"]  # `backbone` calls `bottom_up`
    return seconds
