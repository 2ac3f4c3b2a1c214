"""Helpers that write small datasets, and read or evaluate registered ones."""

import json

import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, Instances
from PIL import ExifTags, Image


def write_image(path, size=(128, 96), orientation=None, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {}
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    Image.effect_noise(size, 50).convert(mode).save(path, **options)
    return path


def make_coco_content(file_name="a.jpg", **annotation_overrides):
    """Return COCO JSON content with one 128x96 image and one annotation of class "nut"."""
    annotation = {"id": 1, "image_id": 1, "category_id": 7, "bbox": [10, 20, 40, 40], "iscrowd": 0}
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 128, "height": 96}],
        "annotations": [annotation | annotation_overrides],
        "categories": [{"id": 7, "name": "nut"}, {"id": 3, "name": "washer"}],
    }


def write_coco(
    directory, content, json_path="labels.json", image_path="images/a.jpg", encoding="utf-8"
):
    write_image(directory / image_path)
    (directory / json_path).parent.mkdir(exist_ok=True)
    (directory / json_path).write_text(json.dumps(content), encoding=encoding)
    return directory


def get_boxes(dataset_name):
    """Return a list of (class name, x, y, width, height, iscrowd) for each image."""
    records = DatasetCatalog.get(dataset_name)
    class_names = MetadataCatalog.get(dataset_name).thing_classes
    return [
        [(class_names[a["category_id"]], *a["bbox"], a["iscrowd"]) for a in record["annotations"]]
        for record in records
    ]


def make_instances(record, boxes, labels, scores=None):
    """Build predictions for `record` from XYWH `boxes`."""
    corners = torch.tensor(boxes, dtype=torch.float32).view(-1, 4)
    corners[:, 2:] += corners[:, :2]
    return Instances(
        (record["height"], record["width"]),
        pred_boxes=Boxes(corners),
        pred_classes=torch.tensor(labels, dtype=torch.int64),
        scores=torch.ones(len(boxes)) if scores is None else torch.tensor(scores),
    )


def make_perfect_output(record):
    annotations = [a for a in record["annotations"] if not a.get("iscrowd")]
    return make_instances(
        record, [a["bbox"] for a in annotations], [a["category_id"] for a in annotations]
    )


def run_evaluator(evaluator, dataset_name, predict=make_perfect_output):
    evaluator.reset()
    for record in DatasetCatalog.get(dataset_name):
        predictions = predict(record)
        proposals = Instances(
            predictions.image_size,
            proposal_boxes=predictions.pred_boxes,
            objectness_logits=predictions.scores,
        )
        evaluator.process([record], [{"instances": predictions, "proposals": proposals}])
    return evaluator.evaluate()
