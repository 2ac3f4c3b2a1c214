import shutil
from pathlib import Path

import pytest
from detectron2.utils.file_io import PathManager

from erpn_d2.checkpoint.shipped import VOC_DIRECTORY
from erpn_d2.engine import Predictor, Run
from tests.helpers import ROOT


def test_voc_detects_the_objects_in_a_photograph():
    try:
        predictor = Predictor("voc", device="cpu")
    except OSError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is unreachable")
    instances = predictor(ROOT / "docs" / "voc.jpg")["instances"]
    names = {predictor.classes[index] for index in instances[instances.scores > 0.4].pred_classes}
    assert names == {"bicycle", "car", "dog"}


def test_voc_is_below_its_size_limit():
    assert 1e6 < sum(path.stat().st_size for path in VOC_DIRECTORY.iterdir()) < 15e6


def test_only_the_bare_name_is_the_installed_model(
    trained_run, tmp_path, monkeypatch, logged_warnings
):
    monkeypatch.chdir(tmp_path)
    Path("voc").mkdir()
    for name in "config.yaml", "run.json":
        shutil.copy(trained_run.folder / name, "voc")
    assert Run.open("./voc").classes == Run.open(Path("voc")).classes == trained_run.classes
    assert not logged_warnings
    assert len(Run.open("voc").classes) == 20 and "./voc" in logged_warnings[0]
    assert PathManager.get_local_path("voc") == str(VOC_DIRECTORY / "model_final.pth")
    assert PathManager.get_local_path("voc/model_final.pth") == "voc/model_final.pth"
