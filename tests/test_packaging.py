import shutil
import sys
import zipfile
from configparser import ConfigParser

from tests.engine.helpers import TINY_LAZY_OVERRIDES, run_python
from tests.helpers import CONFIGS, ROOT


def test_wheel_trains_outside_checkout(tiny_dataset, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in "erpn_d2", "configs":
        shutil.copytree(ROOT / directory, source / directory)
    for file in "pyproject.toml", "setup.py", "README.md":
        shutil.copy(ROOT / file, source)
    built = run_python("-c", "import setuptools.build_meta as b; b.build_wheel('..')", cwd=source)
    assert built.returncode == 0, built.stderr[-3000:]
    shutil.rmtree(source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    for preset in *CONFIGS.rglob("*.yaml"), *CONFIGS.rglob("*.py"):
        assert (site / "erpn_d2" / preset.relative_to(ROOT)).is_file()
    for name in "config.yaml", "run.json", "model_final.pth":
        assert (site / "erpn_d2" / "checkpoint" / "voc" / name).is_file()

    # The script that an installer would write. Python looks in its directory first.
    entry_points = ConfigParser()
    entry_points.read(site.glob("*.dist-info/entry_points.txt"))
    module, function = entry_points["console_scripts"]["erpn"].split(":")
    (site / "erpn").write_text(
        f"#!{sys.executable}\nimport sys, {module} as cli\n"
        f"assert 'torch' not in sys.modules and cli.__file__.startswith({str(site)!r})\n"
        f"cli.{function}()\n"
    )
    options = "--output", "run", "--config-file", "erpn_R_18.py", "--steps", 1, *TINY_LAZY_OVERRIDES
    result = run_python(
        site / "erpn",
        "train",
        tiny_dataset,
        *options,
        cwd=tmp_path,
        DETECTRON2_ENV_MODULE="erpn_d2",
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert (tmp_path / "run" / "report.html").is_file()
