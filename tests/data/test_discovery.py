import numpy as np
import pytest

from erpn_d2 import register_dataset
from erpn_d2.data import discovery
from erpn_d2.data.formats import READERS, DatasetReader
from erpn_d2.data.formats.annotations import ImageEntry, SplitAnnotations
from tests.data.samples import get_boxes, make_coco_content, write_coco
from tests.helpers import format_voc_object, write_voc


class TextReader(DatasetReader):
    """Each SPLIT.boxes file contains one XYWH box."""

    layout_description = "SPLIT.boxes files"

    def detect_splits(self, path):
        return {source.stem: source for source in path.glob("*.boxes")}

    def read_split(self, source):
        return SplitAnnotations(
            images=[ImageEntry(1, "a.jpg", 128, 96)],
            class_ids={"nut": 1},
            image_indices=np.array([0]),
            class_indices=np.array([0]),
            boxes=np.loadtxt(source, ndmin=2),
            ignore_mask=np.array([False]),
        )


def test_added_reader_is_used_and_listed_in_error(dataset_name, tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "READERS", (*READERS, TextReader()))
    with pytest.raises(ValueError, match=r"VOC XML .* or COCO JSON .* or SPLIT\.boxes files"):
        register_dataset(dataset_name, tmp_path)
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested/train.boxes").write_text("1 2 3 4")
    splits = register_dataset(dataset_name, tmp_path)
    assert get_boxes(splits["train"]) == [[("nut", 1, 2, 3, 4, 0)]]


def test_voc_has_priority_over_coco(dataset_name, tmp_path):
    write_voc(tmp_path, {"a": format_voc_object("bolt", (1, 1, 9, 9))}, {})
    write_coco(tmp_path, make_coco_content())
    splits = register_dataset(dataset_name, tmp_path)
    assert get_boxes(splits["all"]) == [[("bolt", 0, 0, 9, 9, 0)]]
