import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from tests.data.samples import get_boxes, make_coco_content, write_coco
from tests.helpers import CONFIGS, SMALL_OVERRIDES, flatten_overrides
from tests.test_detectron2_tools import parse_metrics, requires_detectron2_tools, run_module


def test_lookup_in_either_catalog_registers_dataset(tmp_path):
    first_path, second_path = (
        write_coco(tmp_path / name, make_coco_content()) for name in ("a", "user@host")
    )
    assert MetadataCatalog.get(f"folder:{first_path}@all").thing_classes == ["washer", "nut"]
    assert get_boxes(f"folder:{second_path}@all") == [[("nut", 10, 20, 40, 40, 0)]]
    with pytest.raises(ValueError, match="no split 'test'; available splits: all"):
        DatasetCatalog.get(f"folder:{first_path}@test")
    with pytest.raises(ValueError, match="PATH@SPLIT"):
        DatasetCatalog.get(f"folder:{first_path}")


def test_missing_path_raises_only_on_record_lookup(tmp_path):
    """`DefaultPredictor` requests the metadata on machines that do not have the dataset."""
    name = f"folder:{tmp_path}/missing@all"
    assert MetadataCatalog.get(name).get("thing_classes") is None
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        DatasetCatalog.get(name)


@pytest.mark.conda
@requires_detectron2_tools
def test_train_net_accepts_folder_names(synthetic_dataset, tmp_path):
    config_path = tmp_path / "custom.yaml"
    config_path.write_text(
        f"_BASE_: {CONFIGS / 'erpn_R_18.yaml'}\n"
        f"DATASETS: {{TRAIN: ['folder:{synthetic_dataset}@train'], "
        f"TEST: ['folder:{synthetic_dataset}@val']}}\n"
    )
    overrides = {
        key: SMALL_OVERRIDES[key] for key in SMALL_OVERRIDES if not key.startswith("DATASETS")
    } | {
        "MODEL.DEVICE": "cpu",
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "SOLVER.MAX_ITER": 1,
        "OUTPUT_DIR": tmp_path,
    }
    command = ["-m", "tools.train_net", "--config-file", config_path, *flatten_overrides(overrides)]
    log = run_module(*command, DETECTRON2_ENV_MODULE="erpn_d2")
    assert f"Evaluation results for folder:{synthetic_dataset}@val" in log
    assert parse_metrics(log)


@pytest.mark.conda
@requires_detectron2_tools
def test_lazyconfig_train_net_accepts_folder_names(synthetic_dataset, tmp_path):
    log = run_module(
        *("-m", "tools.lazyconfig_train_net", "--config-file", CONFIGS / "erpn_R_18.py"),
        f"dataloader.train.dataset.names=folder:{synthetic_dataset}@train",
        f"dataloader.test.dataset.names=folder:{synthetic_dataset}@val",
        "dataloader.train.mapper.augmentations.0.short_edge_length=96",
        "dataloader.test.mapper.augmentations.0.short_edge_length=96",
        "dataloader.train.total_batch_size=2",
        "dataloader.train.num_workers=0",
        "model.roi_heads.num_classes=3",
        "model.proposal_generator.refiner=null",
        "train.device=cpu",
        "train.init_checkpoint=''",
        "train.max_iter=1",
        f"train.output_dir='{tmp_path}'",
    )
    assert f"Average precision on folder:{synthetic_dataset}@val" in log
    assert parse_metrics(log)
