"""The jobs that run in subprocesses: `python -m ...measurements SETTINGS_FILE JOB_NAME`."""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch

from erpn_d2.comparison import Workload, build_baseline_config, time_interleaved
from erpn_d2.engine import Observer, Run, load_config, train

from .jobs import wait_for_start_signal
from .settings import BenchmarkCase, Settings

type Timings = dict[str, list[float]]  # the seconds of each round, by variant

_ROUND_COUNT, _ROUND_SECONDS = 5, 0.1
_WARMUP_CALL_COUNT = 3  # a CUDA graph is recorded at the second call


def train_benchmark_weights(settings: Settings, model_name: str, depth: int) -> None:
    """Train briefly, because the cost of NMS depends on the weights."""
    config = load_config(f"erpn_R_{depth}.yaml")
    overrides = [*settings.get_overrides(depth), "SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 0.005]
    train(
        settings.data,
        settings.get_path(f"{model_name}-R{depth}"),
        [*overrides, "DATALOADER.NUM_WORKERS", int(settings.is_gpu)],
        config=config if model_name == "erpn" else build_baseline_config(config),
        steps=200 if settings.is_gpu else 2,
    )


def time_case(
    settings: Settings, case: BenchmarkCase, wait_for_start: Callable[[], None]
) -> Timings:
    """Time both models, eager and compiled, and the compiled backbone."""
    # MAX_ITER exceeds the SVM's period, so that a refit is amortized over a whole period.
    overrides = ["SOLVER.IMS_PER_BATCH", case.batch_size, "SOLVER.MAX_ITER", 90_000]
    workloads = {
        f"{model_name} {mode}": Workload.from_run(
            Run.open(settings.get_path(f"{model_name}-R{case.depth}")),
            overrides,
            device=settings.device,
            compile=mode == "compiled",
            input_size=(case.height, case.width),
        )
        for model_name in ("erpn", "stock")
        for mode in ("compiled", "eager")
    }
    functions: dict[str, Callable[[], None]] = {}
    for name, workload in workloads.items():
        run_inference = functools.partial(workload.run_inference, case.batch_size)
        functions[name] = workload.run_training_step if case.is_training else run_inference
    functions["backbone compiled"] = workloads["erpn eager"].build_backbone_step(
        case.batch_size, is_training=case.is_training, compile=True
    )
    for name, function in functions.items():
        for _ in range(_WARMUP_CALL_COUNT if name.endswith("compiled") else 0):
            function()
    erpn = workloads["erpn compiled"]
    if case.is_training:
        erpn.refit_svm()  # loads the solver's kernels
    torch.cuda.empty_cache()
    wait_for_start()
    timings = _time_functions(functions, erpn.device)
    refit_seconds = erpn.measure_refit_seconds() if case.is_training else 0
    for name in "erpn compiled", "erpn eager":
        timings[name] = [seconds + refit_seconds for seconds in timings[name]]
    return timings


def time_training_loop(
    settings: Settings, mode: str, wait_for_start: Callable[[], None]
) -> Timings:
    """Time an iteration of `erpn train` with and without data loading. Both include refits."""
    is_compiled = mode == "compiled"
    start, end = (200, 800 if is_compiled else 400) if settings.is_gpu else (2, 4)
    timestamps: dict[int, float] = {}  # by completed iteration count

    class TimingObserver(Observer):
        def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
            # The loader's queue fills during the wait, and must drain before `start`.
            if task == "Training" and done == start // 2:
                wait_for_start()
            if task == "Training" and done in (start, end):
                if settings.is_gpu:
                    torch.cuda.synchronize(settings.device)
                timestamps[done] = time.perf_counter()

    run = train(
        settings.data,
        settings.get_path(f"loop-{mode}-run"),
        settings.get_overrides(),
        steps=end,
        compile=is_compiled,
        observer=TimingObserver(),
    )
    workload = Workload.from_run(run, device=settings.device, compile=is_compiled)
    for _ in range(workload.warmup_call_count):
        workload.run_training_step()
    step_seconds = _time_functions({"step": workload.run_training_step}, workload.device)["step"]
    refit_seconds = workload.measure_refit_seconds()
    return {
        "loop": [(timestamps[end] - timestamps[start]) / (end - start)],
        "step": [seconds + refit_seconds for seconds in step_seconds],
    }


def _time_functions(functions: dict[str, Callable[[], None]], device: torch.device) -> Timings:
    return time_interleaved(
        functions,
        _ROUND_COUNT,
        device,
        warmup_call_count=_WARMUP_CALL_COUNT,
        round_seconds=_ROUND_SECONDS,
    )


def main() -> None:
    settings_file, job_name = sys.argv[1:]
    settings = msgspec.json.decode(Path(settings_file).read_bytes(), type=Settings)
    ready_path = settings.get_path(f"{job_name}.ready")
    wait_for_start = functools.partial(wait_for_start_signal, ready_path)
    cases = {case.name: case for case in settings.list_cases()}
    match job_name.split("-"):
        case ["weights", model_name, depth]:
            return train_benchmark_weights(settings, model_name, int(depth))
        case ["loop", mode]:
            timings = time_training_loop(settings, mode, wait_for_start)
        case _:
            timings = time_case(settings, cases[job_name], wait_for_start)
    settings.get_path(f"{job_name}.json").write_text(json.dumps(timings))


if __name__ == "__main__":
    main()
