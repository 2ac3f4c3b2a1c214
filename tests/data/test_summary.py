from erpn_d2 import register_dataset
from erpn_d2.data import summarize
from tests.helpers import format_voc_object, write_voc


def test_summary_counts_difficult_boxes_only_as_ignored(dataset_name, tmp_path):
    nuts = format_voc_object("nut", (1, 1, 10, 20)) + format_voc_object("nut", (1, 1, 30, 40))
    write_voc(tmp_path, {"a": nuts, "b": format_voc_object("bolt", (1, 1, 9, 9), difficult=1)}, {})
    summary = summarize(register_dataset(dataset_name, tmp_path)["all"])
    assert (
        summary.image_count,
        summary.box_count,
        summary.ignored_box_count,
        summary.empty_image_count,
    ) == (2, 2, 1, 1)
    assert (summary.box_counts_by_class, summary.max_boxes_per_image) == ({"bolt": 0, "nut": 2}, 2)
    assert summary.box_sizes_wh.tolist() == [[10, 20], [30, 40]]
    assert summary.box_image_sizes_wh.tolist() == [[128, 96]] * 2
    assert summary.problems == []
