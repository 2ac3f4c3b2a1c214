"""The jobs of the check, and their dependencies."""

import json
from pathlib import Path
from typing import Any

from erpn_d2.engine import DatasetSource

from ..common import DEFAULT_PRESET, build_schedule_overrides, flatten_overrides
from .jobs import Job
from .settings import Settings

_COMPILATION_TESTS = "tests/modeling/test_compilation.py"
_TEST_GROUPS = {  # job name: its keyword expression and paths
    "tests-graphs": ["cuda and refit", _COMPILATION_TESTS],
    "tests-dynamic-shapes": ["cuda and not refit", _COMPILATION_TESTS],
    "tests-modeling": ["cuda", "tests/modeling", f"--ignore={_COMPILATION_TESTS}"],
    "tests-other": ["cuda", "tests", "--ignore=tests/modeling"],
}
_EVALUATIONS = {  # job name: the run that it evaluates, and whether it compiles
    "evaluate-eager": ("erpn-train", False),
    "evaluate-compiled": ("erpn-train", True),
    "evaluate-train-net": ("train-net", False),
}


def list_untimed_jobs(settings: Settings) -> dict[str, Job]:
    jobs: dict[str, Job] = {}

    def add_job(name: str, *arguments: Any, after: str = "", **environment: str) -> None:
        dependencies = [jobs[after]] if after else []
        jobs[name] = Job(name, arguments, settings.get_path(""), dependencies, environment)

    for depth in settings.depths:
        for name in f"weights-erpn-{depth}", f"weights-stock-{depth}":
            add_job(name, *_get_measurement_arguments(settings, name))
    groups = (
        _TEST_GROUPS if settings.is_gpu else {"tests-layers": ["cpu", "tests/layers/test_nms.py"]}
    )
    for name, selection in groups.items():
        add_job(
            name, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", *selection
        )

    overrides = [*settings.get_overrides(), "DATALOADER.NUM_WORKERS", 4 * settings.is_gpu]
    command = ["train", settings.data, "--output", settings.get_path("erpn-train"), "--compile"]
    add_job(
        "erpn-train", "-m", "erpn_d2", *command, "--steps", settings.iteration_count, *overrides
    )
    add_job(
        "train-net",
        *("-m", "tools.train_net", "--config-file", DEFAULT_PRESET),
        *_get_train_net_overrides(settings),
        *overrides,
        DETECTRON2_ENV_MODULE="erpn_d2",
    )
    for name, (run, is_compiled) in _EVALUATIONS.items():
        command = ["evaluate", settings.get_path(run), settings.data, "--device", settings.device]
        command += ["--output", settings.get_path(name), *["--compile"] * is_compiled]
        add_job(name, "-m", "erpn_d2", *command, after=run)
    return jobs


def list_timed_jobs(settings: Settings, untimed_jobs: dict[str, Job]) -> dict[str, Job]:
    dependencies = {
        case.name: [untimed_jobs[f"weights-{model}-{case.depth}"] for model in ("erpn", "stock")]
        for case in settings.list_cases()
    }
    # After that training, the graph is in torch's compilation cache.
    dependencies |= {"loop-compiled": [untimed_jobs["erpn-train"]], "loop-eager": []}
    return {
        name: Job(name, _get_measurement_arguments(settings, name), settings.get_path(""), jobs)
        for name, jobs in dependencies.items()
    }


def read_box_metrics(settings: Settings, name: str) -> dict[str, float] | None:
    path = settings.get_path(name) / "results.json"
    return json.loads(path.read_text())["bbox"] if path.exists() else None


def _get_measurement_arguments(settings: Settings, name: str) -> list[str | Path]:
    return ["-m", f"{__package__}.measurements", settings.get_path("settings.json"), name]


def _get_train_net_overrides(settings: Settings) -> list[Any]:
    dataset = DatasetSource(settings.data)
    overrides = {
        "MODEL.ERPN.COMPILE": True,
        "SOLVER.AMP.ENABLED": settings.is_gpu,  # Detectron2's AMPTrainer needs CUDA
        "DATASETS.TRAIN": (f"folder:{settings.data}@{dataset.resolve_splits().train}",),
        "DATASETS.TEST": (),
        "MODEL.ROI_HEADS.NUM_CLASSES": len(dataset.classes),
        "OUTPUT_DIR": settings.get_path("train-net"),
    }
    schedule = build_schedule_overrides(settings.iteration_count, settings.short_edge)
    return [*schedule, *flatten_overrides(overrides)]
