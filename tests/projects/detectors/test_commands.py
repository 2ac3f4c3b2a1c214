import sys

from PIL import Image

from projects.detectors import CONFIG_PATHS, __main__
from tests.helpers import SMALL_OVERRIDES, flatten_overrides
from tests.projects.detectors.helpers import register_detectors
from tests.test_detectron2_tools import parse_metrics, requires_detectron2_tools, run_module


@requires_detectron2_tools
def test_train_net_loads_one_project_and_its_dependency(tiny_dataset, tmp_path):
    overrides = SMALL_OVERRIDES | {
        "MODEL.DEVICE": "cpu",
        "DATASETS.TRAIN": (f"folder:{tiny_dataset}@train",),
        "DATASETS.TEST": (f"folder:{tiny_dataset}@val",),
        "SOLVER.MAX_ITER": 1,
        "OUTPUT_DIR": tmp_path,
    }
    command = ["-m", "tools.train_net", "--config-file", CONFIG_PATHS["dssd"]]
    environment = {"DETECTRON2_ENV_MODULE": "projects.detectors.dssd"}
    assert parse_metrics(run_module(*command, *flatten_overrides(overrides), **environment))


def test_command_writes_table_and_plot(tiny_dataset, tmp_path, monkeypatch):
    arguments = [tiny_dataset, tmp_path, "MODEL.WEIGHTS", "", "--steps", 1, "--short-side", 64]
    monkeypatch.setattr(sys, "argv", ["detectors", *map(str, arguments), "--only", "yolo", "dsod"])
    monkeypatch.setattr(__main__, "setup_environment", register_detectors)
    monkeypatch.setattr(__main__, "_ROUND_COUNT", 1)
    __main__.main()
    _, _, yolo_row, dsod_row, *_ = (tmp_path / "detectors.md").read_text().splitlines()
    assert all(text in yolo_row for text in ("`yolo`", "1.0x (1.0 to 1.0)", "63.4"))
    assert "`dsod`" in dsod_row
    assert len(Image.open(tmp_path / "detectors.png").getcolors(2**24)) > 1
