"""Job scheduling and the report. `make gpu-check` on a CPU runs the stages themselves."""

import json
import time

import pytest

from projects.common import ROOT
from projects.gpu_check.jobs import Job, run_until_idle
from projects.gpu_check.report import format_report, list_failures
from projects.gpu_check.settings import Settings
from projects.gpu_check.stages import list_untimed_jobs

TIMED_PROGRAM = """
import pathlib, sys
pathlib.Path(sys.argv[1] + '.ready').touch()
input()
pathlib.Path(sys.argv[1] + '.json').write_text(sys.argv[2])
"""


def test_failed_stages_are_reported_and_do_not_stop_others(tmp_path):
    settings = Settings(str(tmp_path), "cpu")
    inference, training = (case.name for case in settings.list_cases())
    seconds = {"stock eager": [0.02], "erpn eager": [0.01], "backbone compiled": [0.001]}
    seconds |= {"stock compiled": [0.008, 0.01, 0.012], "erpn compiled": [0.002] * 3}
    programs = {
        "loop-eager": ["raise SystemExit('typo')"],
        "loop-compiled": ["print('torch.compile failed, so the model runs eagerly')"],
        training: ["import time; time.sleep(60)"],
        inference: [TIMED_PROGRAM, tmp_path / inference, json.dumps(seconds)],
    }
    jobs = {name: Job(name, ["-c", *program], tmp_path) for name, program in programs.items()}
    jobs[inference].dependencies = [jobs["loop-eager"]]
    run_until_idle([job for job in jobs.values() if job.name != training], 1e18, lambda: None)
    run_until_idle([jobs[training]], time.monotonic() + 0.1, lambda: None)
    assert jobs[inference].read_result() is None
    jobs[inference].run_measurement(60)

    assert list_failures(settings, jobs) == {
        "loop-eager": "exit status 1: typo",
        "loop-compiled": "torch.compile failed, so the model runs eagerly",
        training: "timed out",
    }
    report = format_report(settings, "", jobs)
    assert "3 of 4 stages" in report
    assert "5.0x (4.0 to 6.0)" in report


@pytest.mark.parametrize("is_gpu", [False, True])
def test_selected_test_paths_exist(is_gpu, tiny_dataset, tmp_path):
    device = "cuda" if is_gpu else "cpu"
    settings = Settings(str(tmp_path), device, str(tiny_dataset), {18: "", 50: ""})
    jobs = [job for job in list_untimed_jobs(settings).values() if "pytest" in job.arguments]
    paths = [token for job in jobs for token in job.arguments if token.startswith("tests")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
