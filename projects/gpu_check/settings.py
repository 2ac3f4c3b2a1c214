"""The problem sizes of the check on a GPU, and of its smoke test on a CPU."""

import itertools
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..common import flatten_overrides


class BenchmarkCase(NamedTuple):
    """One row of the speed table."""

    depth: int
    height: int
    width: int
    is_training: bool
    batch_size: int

    @property
    def name(self) -> str:
        phase = "training" if self.is_training else "inference"
        return f"R{self.depth}-{self.height}x{self.width}-{phase}-{self.batch_size}"


class Settings(msgspec.Struct):
    """Each job's process reads these from the output directory."""

    output_directory: str
    device: str
    data: str = ""
    imagenet_files: dict[int, str] = {}  # by ResNet depth

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def depths(self) -> tuple[int, ...]:
        return (18, 50) if self.is_gpu else (18,)

    @property
    def short_edge(self) -> int:
        return 600 if self.is_gpu else 96

    @property
    def iteration_count(self) -> int:
        """The length of the trainings whose AP is checked."""
        return 1000 if self.is_gpu else 12

    @property
    def batch_size(self) -> int:
        return 8 if self.is_gpu else 2

    def list_cases(self) -> list[BenchmarkCase]:
        """Return the cases by increasing batch size; the early ones free memory for the rest."""
        if not self.is_gpu:
            return [BenchmarkCase(18, 96, 128, False, 1), BenchmarkCase(18, 96, 128, True, 2)]
        tasks = (False, 1), (True, 2), (False, 16), (True, 16)
        combinations = itertools.product(tasks, self.depths, [(600, 800), (800, 1333)])
        return [BenchmarkCase(depth, *size, *task) for task, depth, size in combinations]

    def get_path(self, name: str) -> Path:
        return Path(self.output_directory, name)

    def get_overrides(self, depth: int = 18) -> list[str]:
        """Return the config overrides that all trainings share."""
        overrides = {
            "MODEL.WEIGHTS": f"imagenet:{self.imagenet_files[depth]}",
            "MODEL.DEVICE": self.device,
            "INPUT.MIN_SIZE_TEST": self.short_edge,
        }
        return [str(token) for token in flatten_overrides(overrides)]
