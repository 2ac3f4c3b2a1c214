"""The config files that are installed with this package and with Detectron2."""

from pathlib import Path

import detectron2

from ..utils.files import PathLike

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
DEFAULT_PRESET = PRESETS / "erpn_R_18.yaml"
# Importing detectron2.model_zoo needs pkg_resources, which setuptools has removed.
MODEL_ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"


def find_config(name: PathLike, allows_local: bool = True) -> Path:
    """Resolve a path, or a built-in name such as `erpn_R_50.yaml` or `configs/erpn_R_50.yaml`."""
    path = Path(name).expanduser()
    relative_path = Path(*path.parts[1:]) if path.parts[:1] == ("configs",) else path
    for candidate in [path] * allows_local + [PRESETS / relative_path, MODEL_ZOO / relative_path]:
        if candidate.is_file():
            return candidate
    presets = sorted(file.name for file in PRESETS.glob("erpn*.yaml"))
    raise FileNotFoundError(f"Config {name} does not exist. Presets include {', '.join(presets)}.")


def is_builtin_config(path: Path) -> bool:
    """Return whether `path` is a preset or a model zoo config, or an unchanged copy of one."""
    return any(
        file.name == path.name and file.read_bytes() == path.read_bytes()
        for directory in (PRESETS, MODEL_ZOO)
        for file in directory.rglob(f"*{path.suffix}")
    )
