"""tests/compatibility covers the files that releases wrote; these cover the remaining branches."""

from erpn_d2.engine import Observer, Run, train
from tests.engine.helpers import TINY_LAZY_OVERRIDES, copy_run, edit_file


def test_v1_run_keeps_preset_name(trained_run, tmp_path):
    directory = copy_run(trained_run, tmp_path)
    edit_file(directory / "run.json", lambda record: record.update(format_version=1))
    assert Run.open(directory).config_digest == trained_run.config_digest != ""


def test_v1_run_of_user_lazy_config_resumes_with_warning(tiny_dataset, tmp_path):
    options, warnings = {"config": "erpn_R_18.py", "device": "cpu"}, []
    train(tiny_dataset, tmp_path, TINY_LAZY_OVERRIDES, steps=1, **options)
    v1_fields = {"format_version": 1, "config_digest": "0" * 64}
    edit_file(tmp_path / "run.json", lambda record: record.update(v1_fields))
    observer = Observer()
    observer.note = warnings.append
    run = train(tiny_dataset, tmp_path, steps=2, resume=True, observer=observer, **options)
    assert run.steps == 2
    assert any("--config-file is ignored" in warning for warning in warnings)
