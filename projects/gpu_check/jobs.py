"""Running each stage in a subprocess, so that a failure ends only that stage."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common import ROOT

# A log line with one of these means that the stage did not run the code path under test.
_FALLBACK_MESSAGES = "runs eagerly", "failed its check", "skipping cudagraphs"


@dataclass
class Job:
    """A Python subprocess. A timed job warms up, calls `wait_for_start_signal`, then measures."""

    name: str
    arguments: Sequence[Any]
    directory: Path
    dependencies: Sequence["Job"] = ()
    environment: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None
    failure: str = ""
    seconds: float = 0.0  # until it ended, or was ready to measure

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}{suffix}"

    @property
    def has_ended(self) -> bool:
        return bool(self.failure) or (self.process is not None and self.process.poll() is not None)

    @property
    def is_idle(self) -> bool:
        return self.has_ended or self.get_path(".ready").exists()

    def poll(self) -> None:
        """Start the process once its dependencies have ended, and update `seconds`."""
        if self.process is None and all(job.has_ended for job in self.dependencies):
            self._start_time = time.monotonic()
            # Many jobs share the cores, so each compiles and computes on one.
            thread_limits = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            with self.get_path(".log").open("wb") as log:
                self.process = subprocess.Popen(
                    [sys.executable, "-u", *map(str, self.arguments)],
                    cwd=ROOT,
                    env={**thread_limits, **os.environ, **self.environment},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        if self.process is not None and not self.is_idle:
            self.seconds = time.monotonic() - self._start_time

    def run_measurement(self, timeout: float) -> None:
        """Send the start signal, and wait at most `timeout` seconds for the process to exit."""
        if self.process is not None and not self.has_ended:
            try:
                self.process.communicate(b"\n", timeout)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        if not self.has_ended:
            self.failure = "timed out"
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def read_log(self) -> list[str]:
        path = self.get_path(".log")
        return path.read_text(errors="replace").strip().splitlines() if path.exists() else []

    def find_failure(self) -> str:
        """Return the reason for the failure, or an empty string if the job has passed."""
        if self.failure or self.process is None or not self.has_ended:
            return self.failure or "not run"
        lines = self.read_log()
        if self.process.returncode:
            return f"exit status {self.process.returncode}: {''.join(lines[-1:])}"
        return next((line for line in lines if any(m in line for m in _FALLBACK_MESSAGES)), "")

    def read_result(self) -> Any:
        path = self.get_path(".json")
        return json.loads(path.read_text()) if path.exists() and not self.find_failure() else None


def run_until_idle(jobs: Sequence[Job], deadline: float, on_change: Callable[[], None]) -> None:
    """Run the jobs until each has ended or is ready to measure. Kill the others at `deadline`."""
    active_jobs = list(jobs)
    while active_jobs and time.monotonic() < deadline:
        for job in active_jobs:
            job.poll()
        time.sleep(0.2)
        if any(job.is_idle for job in active_jobs):
            active_jobs = [job for job in active_jobs if not job.is_idle]
            on_change()
    for job in active_jobs:
        job.kill()


def wait_for_start_signal(ready_path: Path) -> None:
    """Block a timed job's process until no other job is running."""
    ready_path.touch()
    if not sys.stdin.readline():
        sys.exit("The parent process exited before it sent the start signal.")
