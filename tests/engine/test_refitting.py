import json

import pytest

from erpn_d2.data.synthetic import write_synthetic_dataset
from erpn_d2.engine import Predictor, Run, draw_records, evaluate, refit, train
from erpn_d2.engine import cross_validation as cross_validation_module
from erpn_d2.inference.exporting import export
from tests.engine.helpers import (
    TINY_LAZY_OVERRIDES,
    RecordingObserver,
    copy_with_class_names,
    edit_annotations,
    load_weights,
    read_directory_contents,
)

pytestmark = pytest.mark.usefixtures("few_refit_samples")


@pytest.fixture(scope="module")
def renamed_dataset(tiny_dataset, tmp_path_factory):
    return copy_with_class_names(tiny_dataset, tmp_path_factory.mktemp("data"))


def test_own_classes_in_another_order_keep_second_stage(
    trained_run, tiny_dataset, tmp_path, device
):
    data = copy_with_class_names(tiny_dataset, tmp_path, trained_run.classes[::-1])
    source_contents = read_directory_contents(trained_run.folder)
    before, after = refit(trained_run.folder, data, tmp_path / "new", device=device)
    assert after["proposal_recall"]["AR@100"] > before["proposal_recall"]["AR@100"]
    run = Run.open(tmp_path / "new")
    assert (run.classes, run.category_ids) == (trained_run.classes, trained_run.category_ids[::-1])
    source_weights = load_weights(trained_run.folder)
    for key, tensor in load_weights(run.folder).items():
        assert key.startswith("proposal_generator") or tensor.equal(source_weights[key])
    assert evaluate(run.folder, device=device)["bbox"] == pytest.approx(after["bbox"], nan_ok=True)
    assert read_directory_contents(trained_run.folder) == source_contents


def test_new_classes_give_ordinary_run(trained_run, renamed_dataset, tmp_path, device):
    directory = tmp_path / "new"
    before, after = refit(trained_run.folder, renamed_dataset, directory, device=device)
    assert before == {}
    assert after["bbox"]["AP50"] > trained_run.results["bbox"]["AP50"] + 10
    assert evaluate(directory, device=device)["bbox"] == pytest.approx(after["bbox"], nan_ok=True)
    predictor, image = Predictor(directory), renamed_dataset / "val" / "0000.jpg"
    assert list(predictor.classes) == ["ring", "block", "wedge"]
    assert predictor.thresholds.split == "val"

    observer = RecordingObserver()
    export(directory, tmp_path / "model.onnx", images=[image], observer=observer)
    assert int(observer.summary["Matches PyTorch on"].split()[0]) > 0

    overrides, config = ["MODEL.WEIGHTS", directory], directory / "config.yaml"
    tuned_run = train(renamed_dataset, tmp_path / "tuned", overrides, config=config, steps=1)
    assert tuned_run.load_config().roi_heads_name == "ERPNROIHeads"


def test_lazy_run_learns_new_classes(tiny_dataset, renamed_dataset, tmp_path):
    overrides = [*TINY_LAZY_OVERRIDES, "model.backbone.in_features=[res2,res3]"]
    train(tiny_dataset, tmp_path / "lazy", overrides, config="erpn_R_18.py", steps=1)
    refit(tmp_path / "lazy", renamed_dataset, tmp_path / "new")
    run = Run.open(tmp_path / "new")
    assert run.load_model(run.load_config()).roi_heads.svm_head.class_mask.all()


def test_small_dataset_is_cross_validated(trained_run, tmp_path, monkeypatch):
    def add_unused_class(coco):
        coco["categories"].append({"id": 99, "name": "unused"})

    data, observer, fold_images = tmp_path / "data", RecordingObserver(), []
    write_synthetic_dataset(data, {"train": 3}, height=72, width=80)
    edit_annotations(data, add_unused_class)
    select = cross_validation_module.Views.select
    monkeypatch.setattr(
        cross_validation_module.Views,
        "select",
        lambda views, indices: fold_images.append(indices) or select(views, indices),
    )
    refit(trained_run.folder, data, tmp_path / "new", observer=observer)
    assert fold_images == [{1, 2}, {0, 2}, {0, 1}]
    assert observer.summary["Training set"] == "3 images of train"
    assert "cross-validated in 3 folds" in observer.summary["Evaluation set"]
    assert json.loads((tmp_path / "new/results.json").read_text())["cross_validation"]["folds"] == 3
    assert any("no box of" in note and "unused" in note for note in observer.notes)
    with pytest.raises(ValueError, match="none is left to evaluate"):
        refit(tmp_path / "new", data, tmp_path / "again")


def test_draw_covers_classes_and_prefers_labeled_images():
    def make_record(*classes):
        return {"annotations": [{"category_id": index} for index in classes]}

    records = [make_record(0)] * 50 + [make_record()] * 50 + [make_record(1), make_record(0, 2)]
    for seed in range(5):
        drawn = draw_records(records, 4, seed)
        assert records[-1] in drawn
        assert records[-2] in drawn
        assert drawn.count(make_record(0)) == 2
