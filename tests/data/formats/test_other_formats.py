"""YOLO, LabelMe, CVAT and CSV. Each dataset has 128x96 images."""

# ruff: noqa: E501  (each case is one line)

import base64
import io
import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image
from pycocotools import mask as mask_util

from erpn_d2 import register_dataset
from erpn_d2.data import summarize
from tests.data.samples import get_boxes, write_image

NUT = ("nut", 16, 24, 32, 48, 0)
YOLO_NUT = "1 0.25 0.5 0.25 0.5\n"
NAMES = "names: [bolt, nut]\n"
CSV_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
CSV_NUT = "a.jpg,128,96,nut,17,25,48,72\n"
CVAT_NUT = '<box label="nut" xtl="16" ytl="24" xbr="48" ybr="72"/>'
LABELME_NUT = {"label": "nut", "points": [[48, 72], [16, 24]], "shape_type": "rectangle"}


def format_cvat(shapes=CVAT_NUT, attributes='name="a.jpg" width="128" height="96"'):
    labels = "<label><name>bolt</name></label><label><name>day</name><type>tag</type></label>"
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    return f"<annotations>{meta}<image {attributes}>{shapes}</image></annotations>"


def format_labelme(*shapes, width=128):
    return json.dumps(
        {"shapes": shapes, "imagePath": "..\\x.jpg", "imageWidth": width, "imageHeight": 96}
    )


def write_files(directory, files):
    """A value of None stands for an image."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(directory / name)
        else:
            (directory / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
    return directory


def get_annotations(dataset_name):
    return [a for record in DatasetCatalog.get(dataset_name) for a in record["annotations"]]


LAYOUTS = {
    "yolo ultralytics": ("train", {"data.yaml": "path: /datasets/parts\ntrain: images/train\ntest:\nnames: {0: no, 1: nut}", "images/train/a.jpg": None, "labels/train/a.txt": YOLO_NUT}),
    "yolo roboflow": ("train", {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images", "train/images/a.jpg": None, "train/labels/a.txt": YOLO_NUT}),
    "yolo cvat": ("train", {"obj.names": "bolt\nnut\n", "train.txt": "data/obj_train_data/a.jpg\n", "obj_train_data/a.jpg": None, "obj_train_data/a.txt": YOLO_NUT}),
    "yolo darknet splits": ("valid", {"valid/_darknet.labels": "bolt\nnut", "valid/a.jpg": None, "valid/a.txt": YOLO_NUT}),
    "yolo labelimg": ("all", {"classes.txt": "\ufeffbolt\r\nnut \r\n\r\n", "a.JPG": None, "a.txt": "\ufeff1.0\t0,25 0,5 0,25 0,5 0,9\r\n\r\n"}),
    "yolo label studio": ("all", {"classes.txt": "bolt\nnut", "notes.json": '{"categories": []}', "images/a.jpg": None, "labels/a.txt": YOLO_NUT}),
    "yolo pose": ("all", {"data.yaml": NAMES + "kpt_shape: [1, 2]", "images/a.jpg": None, "labels/a.txt": YOLO_NUT.strip() + " 0.2 0.4"}),
    "labelme": ("all", {"a.jpg": None, "a.json": format_labelme(LABELME_NUT)}),
    "labelme splits": ("val", {"val/images/a.jpg": None, "val/labels/a.json": format_labelme(LABELME_NUT)}),
    "cvat": ("all", {"annotations.xml": format_cvat(), "images/a.jpg": None}),
    "cvat rotated": ("all", {"annotations.xml": format_cvat('<box label="nut" xtl="8" ytl="32" xbr="56" ybr="64" rotation="90"/>'), "a.jpg": None}),
    "csv": ("train", {"train_labels.csv": CSV_HEADER + CSV_NUT, "images/a.jpg": None}),
    "csv roboflow": ("valid", {"valid/_annotations.csv": CSV_HEADER + CSV_NUT, "valid/a.jpg": None}),
    "csv spreadsheet": ("all", {"a.csv": '\ufeffParts\r\n\r\nLabel;X min;Y min;X max;Y max;Image\r\n;;;;;\r\n"nut";17,0;25;48;72; a.jpg\r\n', "a.jpg": None}),
    "csv makesense": ("test", {"a.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,split\nnut,16,24,32,48,a.jpg,test", "a.jpg": None}),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_expected_box(dataset_name, tmp_path, layout):
    split, files = LAYOUTS[layout]
    splits = register_dataset(dataset_name, write_files(tmp_path, files))
    assert {name: get_boxes(value) for name, value in splits.items()} == {split: [[NUT]]}


def test_yolo_keeps_class_order_polygons_and_background(dataset_name, tmp_path):
    files = {"classes.txt": "washer\nnut\nbolt", "a.jpg": None, "b.jpg": None}
    files["a.txt"] = "1 0.125 0.25 0.375 0.25 0.375 0.75\n"
    name = register_dataset(dataset_name, write_files(tmp_path, files))["all"]
    assert MetadataCatalog.get(name).thing_classes == ["washer", "nut", "bolt"]
    assert get_boxes(name) == [[NUT], []]
    assert get_annotations(name)[0]["segmentation"] == [[16, 24, 48, 24, 48, 72]]
    assert summarize(name).problems == [
        f"Took images with no label file as background (1): {tmp_path}/b.jpg"
    ]


def test_cvat_shapes_and_subsets(dataset_name, tmp_path):
    shapes = (
        '<polygon label="nut" points="1,1;9,1;9,9" group_id="1"/>'
        '<polygon label="nut" points="20,20;30,20;30,40" group_id="1"/>'
        '<ellipse label="nut" cx="50" cy="40" rx="20" ry="10" rotation="90"/>'
        '<mask label="nut" rle="1, 2, 2, 1" left="5" top="7" width="3" height="2"/>'
        '<points label="nut" points="1,1"/>'
    )
    text = format_cvat(shapes, 'name="a.jpg" subset="Train"')
    text = text.replace("</annotations>", '<image name="a.jpg" subset="Test"/></annotations>')
    files = {"annotations.xml": text, "images/Train/a.jpg": None, "images/Test/a.jpg": None}
    splits = register_dataset(dataset_name, write_files(tmp_path, files))
    parts, ellipse, mask = get_annotations(splits["Train"])
    assert (parts["bbox"], len(parts["segmentation"])) == ([1, 1, 29, 39], 2)
    assert (ellipse["bbox"], mask["bbox"]) == ([40, 20, 20, 40], [6, 7, 2, 2])
    assert np.argwhere(mask_util.decode(mask["segmentation"])).tolist() == [[7, 6], [7, 7], [8, 7]]
    assert DatasetCatalog.get(splits["Test"])[0]["file_name"] == f"{tmp_path}/images/Test/a.jpg"
    assert MetadataCatalog.get(splits["Test"]).thing_classes == ["bolt", "nut"]
    assert summarize(splits["Train"]).problems[0].startswith("Skipped points")


def test_labelme_circle_and_mask(dataset_name, tmp_path):
    Image.new("1", (4, 3), 1).save(buffer := io.BytesIO(), "PNG")
    mask = {"shape_type": "mask", "points": [[5, 7], [8, 9]]}
    mask["mask"] = base64.b64encode(buffer.getvalue()).decode()
    circle = {"shape_type": "circle", "points": [[50, 40], [56, 48]]}
    text = format_labelme(LABELME_NUT | circle, LABELME_NUT | mask)
    name = register_dataset(dataset_name, write_files(tmp_path, {"a.jpg": None, "a.json": text}))
    assert [a["bbox"] for a in get_annotations(name["all"])] == [[40, 30, 20, 20], [5, 7, 4, 3]]


YOLO_FILES = {"classes.txt": "bolt\nnut", "a.txt": YOLO_NUT}
INVALID_DATASETS = {
    r"a\.txt, line 2: the class index must be below 2": YOLO_FILES | {"a.txt": YOLO_NUT + "2 .5 .5 .1 .1"},
    r"a\.txt, line 1: coordinates must be fractions": YOLO_FILES | {"a.txt": "1 32 48 32 48"},
    r"a\.txt, line 2: .*got 3 values": YOLO_FILES | {"a.txt": YOLO_NUT + "1 0.25 0."},
    r"b\.txt has no image": YOLO_FILES | {"b.txt": YOLO_NUT},
    r"a\.txt matches several images": YOLO_FILES | {"a.png": None},
    r"classes\.txt has an empty line after 'bolt'": YOLO_FILES | {"classes.txt": "bolt\n\nnut"},
    r"train\.txt is invalid or out of date": YOLO_FILES | {"train.txt": "b.jpg"},
    r"a\.txt is a YOLO label file, but .* no class names": {"a.txt": YOLO_NUT},
    r"data\.yaml: train is \.\./other, which is not inside": {"data.yaml": NAMES + "train: ../other"},
    r"a\.json: shape 1: .*finite": {"a.json": format_labelme(LABELME_NUT | {"points": [[1, 1], [9, np.nan]]})},
    r"a\.json declares the image size 64x96": {"a.json": format_labelme(LABELME_NUT, width=64)},
    r"a\.json: not valid JSON": {"a.json": format_labelme(LABELME_NUT)[:-9]},
    r"a\.jpg in .*x\.xml: a shape has no ybr": {"x.xml": format_cvat(CVAT_NUT.replace("ybr", "z"))},
    r"x\.xml is not valid XML": {"x.xml": format_cvat()[:-9]},
    r"x\.xml defines XML entities": {"x.xml": '<!DOCTYPE a [<!ENTITY e "x">]>' + format_cvat()},
    "CVAT for video": {"x.xml": "<annotations><track/></annotations>"},
    r"a\.csv, line 3: image b\.jpg not found": {"a.csv": CSV_HEADER + CSV_NUT + CSV_NUT.replace("a.", "b.")},
    r"a\.csv, line 2: expected 8 cells, got 6": {"a.csv": CSV_HEADER + CSV_NUT[:-7]},
    r"a\.csv, line 2: .*finite": {"a.csv": CSV_HEADER + CSV_NUT.replace("17", "nan")},
    "decimal or a thousands separator": {"a.csv": CSV_HEADER + CSV_NUT.replace("17", '"1,700"')},
    "no column named class .* species": {"a.csv": CSV_HEADER.replace("class", "species") + CSV_NUT},
    "unknown shape_type 'box'": {"a.json": format_labelme(LABELME_NUT | {"shape_type": "box"})},
    r"data\.yaml: val is vall": {"data.yaml": NAMES + "train: .\nval: vall"},
    "normalized": {"a.csv": CSV_HEADER + "a.jpg,128,96,nut,.1,.1,.5,.5"},
    r"a\.csv needs .* a header": {"a.csv": CSV_NUT},
    r"val\.csv needs .* a header": {"train.csv": CSV_HEADER + CSV_NUT, "val.csv": CSV_NUT},
    r"a\.csv is not a UTF-8": {"a.csv": (CSV_HEADER + CSV_NUT.replace("nut", "é")).encode("cp1252")},
}  # fmt: skip


@pytest.mark.parametrize("message", INVALID_DATASETS)
def test_invalid_dataset_raises(dataset_name, tmp_path, message):
    with pytest.raises(ValueError, match=message):
        register_dataset(
            dataset_name, write_files(tmp_path, {"a.jpg": None} | INVALID_DATASETS[message])
        )
