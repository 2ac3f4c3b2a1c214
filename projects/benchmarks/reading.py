"""Measure the time and peak memory of reading a large dataset in each format (Linux)."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import load_coco_json, load_voc_instances
from PIL import Image

from erpn_d2 import register_dataset

from ..common import create_parser, format_table
from .process_memory import read_resident_mebibytes, reset_resident_peak, run_in_new_process

_CLASS_NAMES = [f"class{index:02d}" for index in range(20)]
_FORMATS = ("voc", "coco", "yolo", "labelme", "cvat", "csv")  # Detectron2 reads the first two
_WIDTH, _HEIGHT = 640, 480
_SIZE_XML = f"<size><width>{_WIDTH}</width><height>{_HEIGHT}</height><depth>3</depth></size>"
_OBJECT_XML = """	<object>
		<name>{}</name>
		<pose>Unspecified</pose>
		<truncated>0</truncated>
		<difficult>0</difficult>
		<bndbox>
			<xmin>{:.0f}</xmin>
			<ymin>{:.0f}</ymin>
			<xmax>{:.0f}</xmax>
			<ymax>{:.0f}</ymax>
		</bndbox>
	</object>
"""
_CVAT_BOX = '<box label="{}" occluded="0" xtl="{}" ytl="{}" xbr="{}" ybr="{}" z_order="0"/>'
_CSV_ROW = "{}.jpg,{},{},{},{:.0f},{:.0f},{:.0f},{:.0f}"


class Measurement(NamedTuple):
    seconds: float
    peak_mebibytes: float  # above the resident memory after the imports
    box_count: int


def write_datasets(directory: Path, image_count: int, boxes_per_image: int) -> None:
    """Write the same random boxes to a subdirectory for each of `_FORMATS`."""
    voc, coco, yolo, labelme, cvat, csv = (directory / name for name in _FORMATS)
    for path in voc / "Annotations", voc / "JPEGImages", voc / "ImageSets/Main":
        path.mkdir(parents=True)
    for path in coco, yolo, labelme, cvat, csv:
        (path / "labels" if path in (yolo, labelme) else path).mkdir(parents=True)
        (path / "images").symlink_to(voc / "JPEGImages")
    Image.new("L", (_WIDTH, _HEIGHT)).convert("RGB").save(directory / "blank.jpg")
    jpeg_bytes = (directory / "blank.jpg").read_bytes()
    rng = np.random.default_rng(0)
    names = [f"{index:07d}" for index in range(image_count)]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    cvat_lines, csv_lines = [], ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for image_id, name in enumerate(names):
        boxes = rng.uniform((1, 1, 8, 8), (440, 280, 200, 200), (boxes_per_image, 4)).round(2)
        class_indices = rng.integers(len(_CLASS_NAMES), size=boxes_per_image).tolist()
        xml, yolo_text, shapes = f"{_SIZE_XML}\n", "", []
        cvat_lines.append(f'<image name="{name}.jpg" width="{_WIDTH}" height="{_HEIGHT}">')
        for class_index, (x, y, w, h) in zip(class_indices, boxes.tolist(), strict=True):
            label, corners = _CLASS_NAMES[class_index], (x, y, round(x + w, 2), round(y + h, 2))
            xml += _OBJECT_XML.format(label, *corners)
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_index + 1}
            annotations.append({**ids, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
            fractions = (x + w / 2) / _WIDTH, (y + h / 2) / _HEIGHT, w / _WIDTH, h / _HEIGHT
            yolo_text += "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(class_index, *fractions)
            points = [corners[:2], corners[2:]]
            shapes.append({"label": label, "points": points, "shape_type": "rectangle"})
            cvat_lines.append(_CVAT_BOX.format(label, *corners))
            csv_lines.append(_CSV_ROW.format(name, _WIDTH, _HEIGHT, label, *corners))
        cvat_lines.append("</image>")
        (voc / f"Annotations/{name}.xml").write_text(f"<annotation>{xml}</annotation>")
        (voc / f"JPEGImages/{name}.jpg").write_bytes(jpeg_bytes)
        (yolo / f"labels/{name}.txt").write_text(yolo_text)
        (labelme / f"labels/{name}.json").write_text(json.dumps({"shapes": shapes}))
        images.append(
            {"id": image_id, "file_name": f"{name}.jpg", "width": _WIDTH, "height": _HEIGHT}
        )
    (voc / "ImageSets/Main/train.txt").write_text("\n".join(names))
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(_CLASS_NAMES)]
    contents = {"images": images, "annotations": annotations, "categories": categories}
    (coco / "labels.json").write_text(json.dumps(contents))
    (yolo / "classes.txt").write_text("\n".join(_CLASS_NAMES))
    (cvat / "annotations.xml").write_text(
        "\n".join(["<annotations>", *cvat_lines, "</annotations>"])
    )
    (csv / "labels.csv").write_text("\n".join(csv_lines))


def read_records(directory: Path, use_detectron2: bool) -> list[dict[str, Any]]:
    if not use_detectron2:
        (dataset_name,) = register_dataset("large", directory).values()
        return DatasetCatalog.get(dataset_name)
    if directory.name == "coco":
        return load_coco_json(str(directory / "labels.json"), str(directory / "images"), "large")
    np.__dict__.setdefault("str", str)  # conda-forge's loader uses this alias, which numpy removed
    return load_voc_instances(str(directory), "train", _CLASS_NAMES)


def measure_reading(directory: Path, use_detectron2: bool) -> Measurement:
    """Call this in a new process."""
    reset_resident_peak()
    initial_mebibytes, start_time = read_resident_mebibytes("VmRSS"), time.perf_counter()
    records = read_records(directory, use_detectron2)
    return Measurement(
        time.perf_counter() - start_time,
        read_resident_mebibytes("VmHWM") - initial_mebibytes,
        sum(len(record["annotations"]) for record in records),
    )


def measure_best(directory: Path, use_detectron2: bool, round_count: int) -> Measurement:
    """Return the fastest round; the first also fills the page cache."""
    return min(
        run_in_new_process(measure_reading, directory, use_detectron2) for _ in range(round_count)
    )


def compare_readers(directory: Path, formats: list[str], round_count: int) -> list[list[Any]]:
    """Compare with Detectron2's loader or, where it has none, with the plugin's VOC reader."""
    rows, voc = [], measure_best(directory / "voc", False, round_count)
    for name in formats:
        plugin = voc if name == "voc" else measure_best(directory / name, False, round_count)
        has_loader = name in _FORMATS[:2]
        baseline = measure_best(directory / name, True, round_count) if has_loader else voc
        if baseline.box_count != plugin.box_count:
            raise RuntimeError(
                f"Expected {baseline.box_count} boxes in {name}, got {plugin.box_count}."
            )
        row = [name, "Detectron2" if has_loader else "voc", plugin.seconds]
        row += [plugin.seconds / baseline.seconds, round(plugin.peak_mebibytes)]
        rows.append([*row, plugin.peak_mebibytes / baseline.peak_mebibytes])
    return rows


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--boxes", type=int, default=1_000_000, help="the total box count")
    parser.add_argument("--per-image", type=int, default=10, help="boxes per image")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the datasets")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = (args.keep or Path(temporary_directory)).resolve()
        directory = root / f"{args.boxes}_by_{args.per_image}"
        if not directory.exists():
            write_datasets(directory, args.boxes // args.per_image, args.per_image)
        rows = compare_readers(directory, args.formats, args.rounds)
    headers = ["Format", "Baseline", "Seconds", "Ratio", "Peak MiB", "Ratio"]
    print(format_table(headers, rows, precision=2))


if __name__ == "__main__":
    main()
