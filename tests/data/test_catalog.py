import pickle

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.evaluation import COCOEvaluator

from erpn_d2 import build_evaluator, register_dataset
from erpn_d2.data import register_subset
from erpn_d2.data.formats import annotations
from tests.data.samples import make_coco_content, run_evaluator, write_coco


def test_chunked_records_match_detectron2_loader(dataset_name, synthetic_dataset, monkeypatch):
    monkeypatch.setattr(annotations, "_BOX_CHUNK_SIZE", 7)
    path = synthetic_dataset / "annotations/instances_val.json"
    expected = load_coco_json(str(path), str(synthetic_dataset / "val"), dataset_name, ["area"])
    # Mutating the result of one call must not affect the next.
    DatasetCatalog.get("synthetic_val")[0]["annotations"][0]["bbox"][0] = -1
    assert DatasetCatalog.get("synthetic_val") == expected


def test_missing_dataset_and_duplicate_name_raise(dataset_name, tmp_path):
    with pytest.raises(ValueError, match="Found no dataset in"):
        register_dataset(dataset_name, tmp_path)
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        register_dataset(dataset_name, tmp_path / "missing")
    register_dataset(dataset_name, write_coco(tmp_path, make_coco_content()))
    with pytest.raises(ValueError, match="already registered"):
        register_dataset(dataset_name, tmp_path)


def test_evaluation_uses_current_annotations_and_leaves_dataset_unmodified(dataset_name, tmp_path):
    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}

    for box in [10, 20, 40, 40], [70, 5, 20, 20]:
        write_coco(tmp_path / "data", make_coco_content(bbox=box))
        initial_mtimes = get_mtimes()
        dataset = register_dataset(dataset_name, tmp_path / "data")["all"]
        coco_evaluator = COCOEvaluator(dataset, output_dir=str(tmp_path), use_fast_impl=False)
        for evaluator in coco_evaluator, build_evaluator(dataset, str(tmp_path)):
            assert run_evaluator(evaluator, dataset)["bbox"]["AP"] == pytest.approx(100)
        assert get_mtimes() == initial_mtimes
        metadata = MetadataCatalog.get(dataset)
        assert pickle.loads(pickle.dumps(metadata)) == metadata
        DatasetCatalog.remove(dataset)


def test_subset_evaluation_uses_only_subset_images(dataset_name, synthetic_dataset):
    assert MetadataCatalog.get("synthetic_val").json_file
    register_subset(dataset_name, "synthetic_val", [5, 2])
    assert [record["image_id"] for record in DatasetCatalog.get(dataset_name)] == [2, 5]
    for evaluator in (
        build_evaluator(dataset_name),
        COCOEvaluator(dataset_name, use_fast_impl=False),
    ):
        assert run_evaluator(evaluator, dataset_name)["bbox"]["AP"] == pytest.approx(100)
    with pytest.raises(ValueError, match="image_ids contains 99"):
        register_subset(f"{dataset_name}_other", "synthetic_val", [2, 99])
