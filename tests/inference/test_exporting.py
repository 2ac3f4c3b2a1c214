import json

import onnxruntime
import pytest

from erpn_d2.engine import OnnxPredictor, Predictor
from erpn_d2.inference import exporting


def test_export_writes_metadata_and_does_not_overwrite(trained_run, tiny_dataset, tmp_path):
    path = tmp_path / "model.onnx"
    exporting.export(trained_run.folder, path, images=[tiny_dataset / "val" / "0000.jpg"])
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("image", ["height", "width", 3])]
    assert json.loads(metadata["classes"]) == ["disc", "square", "triangle"]
    assert json.loads(metadata["preprocessing"])["short_side"] == 64
    image_path = tiny_dataset / "val" / "0001.jpg"
    predictors = (
        OnnxPredictor(path, threshold="best"),
        Predictor(trained_run.folder, threshold="best", device="cpu"),
    )
    actual, expected = (predictor(image_path)["instances"] for predictor in predictors)
    assert len(expected) and actual.scores.tolist() == pytest.approx(
        expected.scores.tolist(), abs=0.01
    )
    with pytest.raises(FileExistsError):
        exporting.export(trained_run.folder, path)


def test_failed_verification_writes_no_file(trained_run, tmp_path, monkeypatch):
    export_onnx = exporting.export_onnx

    def export_then_modify_model(model, *arguments):
        graph = export_onnx(model, *arguments)
        model.roi_heads.box_predictor.bbox_pred.bias.data += 5
        return graph

    monkeypatch.setattr(exporting, "export_onnx", export_then_modify_model)
    with pytest.raises(ValueError, match="PyTorch"):
        exporting.export(trained_run.folder, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
