import os
import unicodedata

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from erpn_d2 import register_dataset
from erpn_d2.data import summarize
from tests.data.samples import get_boxes, write_image
from tests.helpers import format_voc_object, write_voc

NUT_OBJECT = format_voc_object("nut", (11, 21, 50, 60))
EXPECTED_BOXES = [[("nut", 10, 20, 40, 40, 0)]]
ZERO_BASED_BOXES = [("nut", 11, 21, 39, 39, 0)]


def format_annotation(objects):
    return f"<annotation>{objects}</annotation>"


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding=encoding)


def test_split_lists_are_read_and_repairs_reported(dataset_name, tmp_path):
    objects = {
        "a": NUT_OBJECT
        + format_voc_object("nut", (5, 5, 5, 9))
        + format_voc_object("nut", (200, 1, 300, 9)),
        unicodedata.normalize("NFD", "pièce 1"): format_voc_object(
            " bolt\n", (140, 30.5, 101, 1), 1
        ),
        "empty": "",
        "unlisted": NUT_OBJECT,
    }
    split_lists = {"train": ["a.jpg", "empty"], "nut_train": ["a  1", "empty -1"]}
    write_voc(tmp_path, objects, split_lists)
    write_image(tmp_path / "JPEGImages/unlabeled.jpg")
    (tmp_path / "ImageSets/Main/val.txt").write_bytes("\ufeffpièce 1 \r\n\r\n".encode())
    splits = register_dataset(dataset_name, tmp_path)
    assert splits == {"train": f"{dataset_name}_train", "val": f"{dataset_name}_val"}
    assert get_boxes(splits["train"]) == [*EXPECTED_BOXES, []]
    assert get_boxes(splits["val"]) == [[("bolt", 100, 0, 28, 30.5, 1)]]
    assert MetadataCatalog.get(splits["train"]).thing_classes == ["bolt", "nut"]
    assert summarize(splits["train"]).dropped_box_count == 2
    assert summarize(splits["train"]).problems == [
        f"Dropped boxes with no area (1): {tmp_path}/Annotations/a.xml",
        f"Dropped boxes outside their image (1): {tmp_path}/Annotations/a.xml",
        "Skipped XML files that are in no split list (1): unlisted.xml",
        "Skipped images with no XML file (1): unlabeled.jpg",
    ]


@pytest.mark.parametrize(
    ("xml_path", "image_path", "split"),
    [
        ("a.xml", "a.JPG", "all"),  # labelImg
        ("valid/a.rf.1.xml", "valid/a.rf.1.jpg", "valid"),  # Roboflow
        ("Annotations/a.xml", "images/a.png", "all"),  # Label Studio
        ("Annotations/day/a.xml", "JPEGImages/day/a.jpeg", "all"),  # CVAT
        ("labels/a.xml", "data/a.jp2", "all"),  # FiftyOne
        ("Annotations/val/a.xml", "images/val/a.jpg", "val"),
        ("Train/annotations/A.XML", "Train/images/A.webp", "Train"),
        ("VOCdevkit/VOC/Annotations/a.xml", "VOCdevkit/VOC/JPEGImages/a.jpg", "all"),
    ],
)
def test_layout_is_detected(dataset_name, tmp_path, xml_path, image_path, split):
    write_text(tmp_path / xml_path, format_annotation(NUT_OBJECT))
    write_image(tmp_path / image_path)
    write_text(tmp_path / "settings.xml", "<View/>")
    write_text(tmp_path / "__MACOSX/._a.xml", "\0")
    assert register_dataset(dataset_name, tmp_path) == {split: f"{dataset_name}_{split}"}
    assert get_boxes(f"{dataset_name}_{split}") == EXPECTED_BOXES


def test_cvat_export_allows_any_split_name_and_missing_xml(dataset_name, tmp_path):
    write_voc(tmp_path, {"a": NUT_OBJECT, "b": ""}, {"Night shift": ["a", "b"]})
    (tmp_path / "Annotations/b.xml").unlink()
    with pytest.raises(ValueError, match=r"shift\.txt is out of date: .*b\.xml does not exist"):
        register_dataset(dataset_name, tmp_path)
    write_text(tmp_path / "labelmap.txt", "background:0,0,0::\nnut:1,2,3::\n")
    assert get_boxes(register_dataset(dataset_name, tmp_path)["Night shift"]) == [
        ZERO_BASED_BOXES,
        [],
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (
            format_annotation(
                NUT_OBJECT.replace(
                    "<name>", f"<part>{format_voc_object('x', (1, 1, 5, 5))}</part><name>"
                )
            ),
            "utf-8",
        ),
        (format_annotation(NUT_OBJECT.replace("<name>", "<name><!-- checked -->")), "utf-8-sig"),
        (f'<annotation xmlns="urn:voc">{NUT_OBJECT}</annotation>', "utf-16"),
        (
            '\n<?xml version="1.0" encoding="GBK"?>'
            + format_annotation(f"<folder>零件</folder>{NUT_OBJECT}"),
            "gbk",
        ),
        (format_annotation(f"<size><width>0</width><height/></size>{NUT_OBJECT}"), "utf-8"),
    ],
    ids=["part_element", "comment", "namespace", "declared_encoding", "invalid_size"],
)
def test_equivalent_xml_gives_same_boxes(dataset_name, tmp_path, text, encoding):
    write_text(tmp_path / "a.xml", text, encoding)
    write_image(tmp_path / "a.jpg")
    assert get_boxes(register_dataset(dataset_name, tmp_path)["all"]) == EXPECTED_BOXES


def test_class_names_are_normalized(dataset_name, tmp_path):
    class_names = "écrou doré", "e\u0301crou\u00a0doré", "écrou  doré"
    write_voc(tmp_path, {"a": "".join(format_voc_object(s, (1, 1, 9, 9)) for s in class_names)}, {})
    assert summarize(register_dataset(dataset_name, tmp_path)["all"]).box_counts_by_class == {
        "écrou doré": 3
    }


def test_boxes_are_relative_to_exif_oriented_image(dataset_name, tmp_path):
    write_voc(tmp_path, {"a": format_voc_object("nut", (1, 101, 9, 120))}, {})
    write_image(tmp_path / "JPEGImages/a.jpg", orientation=6)
    (record,) = DatasetCatalog.get(register_dataset(dataset_name, tmp_path)["all"])
    assert (record["width"], record["height"]) == (96, 128)
    assert record["annotations"][0]["bbox"] == [0, 100, 9, 20]


@pytest.mark.parametrize("image_options", [{"orientation": 6}, {"size": (64, 48)}])
def test_size_mismatch_with_out_of_bounds_box_raises(dataset_name, tmp_path, image_options):
    write_voc(tmp_path, {"a": format_voc_object("nut", (1, 1, 120, 9))}, {})
    write_image(tmp_path / "JPEGImages/a.jpg", **image_options)
    with pytest.raises(ValueError, match=r"a\.xml declares the image size 128x96"):
        register_dataset(dataset_name, tmp_path)


def test_enlarged_image_raises_unless_a_box_disproves_declared_size(dataset_name, tmp_path):
    write_voc(tmp_path, {"a": NUT_OBJECT, "b": format_voc_object("nut", (1, 1, 200, 9))}, {})
    write_image(tmp_path / "JPEGImages/a.jpg", (256, 192))
    with pytest.raises(ValueError, match=r"a\.xml declares the image size 128x96, .* is 256x192"):
        register_dataset(dataset_name, tmp_path)
    write_image(tmp_path / "JPEGImages/b.jpg", (256, 192))
    assert get_boxes(register_dataset(dataset_name, tmp_path)["all"])[:1] == EXPECTED_BOXES


@pytest.mark.parametrize(
    "lists",
    [
        {"ImageSets/Main/nut_train.txt": "a 1.jpg 1\n", "ImageSets/Main/nut_val.txt": "b -1\n"},
        {
            "train.txt": "./JPEGImages/a 1.jpg ./Annotations/a 1.xml",
            "val.txt": "C:\\data\\JPEGImages\\b.jpg",
            "label_list.txt": "nut",
        },
    ],
)
def test_per_class_and_path_lists_define_splits(dataset_name, tmp_path, lists):
    write_voc(tmp_path, {"a 1": NUT_OBJECT, "b": ""}, {})
    for name, text in lists.items():
        write_text(tmp_path / name, text)
    splits = register_dataset(dataset_name, tmp_path)
    assert {name: get_boxes(splits[name]) for name in splits} == {
        "train": EXPECTED_BOXES,
        "val": [[]],
    }


def test_symlinked_subdirectory_is_read_and_cycle_skipped(dataset_name, tmp_path):
    write_voc(tmp_path / "data", {}, {})
    write_text(tmp_path / "day/a.xml", format_annotation(NUT_OBJECT))
    write_image(tmp_path / "day/a.jpg")
    for name in "Annotations", "JPEGImages":
        (tmp_path / "data" / name / "day").symlink_to(tmp_path / "day")
    (tmp_path / "day/cycle").symlink_to(tmp_path)
    assert get_boxes(register_dataset(dataset_name, tmp_path / "data")["all"]) == EXPECTED_BOXES


def test_label_studio_corners_rotated_boxes_and_twin_images(dataset_name, tmp_path):
    owner = "<filename>a.png</filename><owner><name>Label Studio</name></owner>"
    box = "<cx>68</cx><cy>36</cy><w>40</w><h>16</h><angle>1.5707963267948966</angle>"
    rotated = f"<object><name>bolt</name><robndbox>{box}</robndbox></object>"
    write_voc(tmp_path, {"a": owner + NUT_OBJECT, "b": rotated}, {})
    write_image(tmp_path / "JPEGImages/a.png")
    name = register_dataset(dataset_name, tmp_path)["all"]
    assert get_boxes(name) == [ZERO_BASED_BOXES, [("bolt", 60, 16, 16, 40, 0)]]
    assert DatasetCatalog.get(name)[0]["file_name"].endswith("a.png")


NESTED_ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 10))
INVALID_FILES = {
    r"a\.xml is not valid XML": ("Annotations/a.xml", "<annotation><obj"),
    r"a\.xml is not Pascal VOC": ("Annotations/a.xml", "<annotations><image/></annotations>"),
    r"a\.xml: object 1 .*nan": (
        "Annotations/a.xml",
        format_annotation(NUT_OBJECT.replace("50", "nan")),
    ),
    r"a\.xml: object 1 .*9,5": (
        "Annotations/a.xml",
        format_annotation(NUT_OBJECT.replace("50", "9,5")),
    ),
    r"a\.xml: object 2": (
        "Annotations/a.xml",
        format_annotation(NUT_OBJECT + NUT_OBJECT.replace("nut", "")),
    ),
    r"a\.xml .*entit": (
        "Annotations/a.xml",
        f'<!DOCTYPE a [<!ENTITY e0 "ha">{NESTED_ENTITIES}]>'
        + format_annotation(NUT_OBJECT.replace("nut", "&e9;")),
    ),
    r"a\.xml defines XML entities": (
        "Annotations/a.xml",
        '<!DOCTYPE a [<!ENTITY e SYSTEM "a.xml">]>'
        + format_annotation(NUT_OBJECT.replace("nut", "nut&e;")),
    ),
    r"train\.txt is out of date": ("ImageSets/Main/train.txt", "b"),
    "contains an image with a ground-truth box": ("ImageSets/Main/train.txt", ""),
    r"a\.jpg is not a readable image": ("JPEGImages/a.jpg", "text"),
    "one image named a .* found several": ("JPEGImages/a.png", ""),
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_file_raises_before_registration(dataset_name, tmp_path, message):
    write_voc(tmp_path, {"a": NUT_OBJECT}, {"train": ["a"]})
    relative_path, content = INVALID_FILES[message]
    write_text(tmp_path / relative_path, content)
    with pytest.raises(ValueError, match=message):
        register_dataset(dataset_name, tmp_path)
    assert f"{dataset_name}_train" not in DatasetCatalog


@pytest.mark.parametrize("relative_path", ["Annotations/a.xml", "ImageSets/Main/train.txt"])
def test_oversized_file_raises(dataset_name, tmp_path, relative_path):
    write_voc(tmp_path, {"a": NUT_OBJECT}, {"train": ["a"]})
    os.truncate(tmp_path / relative_path, 201 * 10**6)
    with pytest.raises(ValueError, match=f"{relative_path}: file size 201 MB exceeds the limit"):
        register_dataset(dataset_name, tmp_path)


def test_cvat_rotated_box_becomes_enclosing_box(dataset_name, tmp_path):
    pairs = ("size", 3), ("rotation", 270.0)
    attributes = "".join(
        f"<attribute><name>{key}</name><value>{value}</value></attribute>" for key, value in pairs
    )
    bolt = format_voc_object("bolt", (31, 41, 70, 50))
    rotated_bolt = bolt.replace("</object>", f"<attributes>{attributes}</attributes></object>")
    write_voc(tmp_path, {"a": NUT_OBJECT, "b": NUT_OBJECT + rotated_bolt}, {"train": ["a", "b"]})
    boxes = get_boxes(register_dataset(dataset_name, tmp_path)["train"])
    assert boxes == [*EXPECTED_BOXES, [*ZERO_BASED_BOXES, ("bolt", 46, 26, 9, 39, 0)]]
