"""Small random datasets, and synthetic model outputs for them."""

import json

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image

import erpn_d2
from erpn_d2.report import DetectionRecorder

HEIGHT, WIDTH = 96, 128


def register_coco_dataset(name, directory, class_names, annotations_by_file):
    """Write and register (class index, XYWH box, iscrowd) annotations; return the split's name."""
    directory.mkdir(exist_ok=True)
    images, annotations = [], []
    for image_id, (file_name, rows) in enumerate(annotations_by_file.items(), start=1):
        if not (directory / file_name).exists():
            Image.new("RGB", (WIDTH, HEIGHT), "teal").save(directory / file_name)
        images.append({"id": image_id, "file_name": file_name, "height": HEIGHT, "width": WIDTH})
        for class_index, box, is_crowd in rows:
            annotation = {"category_id": class_index + 1, "bbox": box, "iscrowd": is_crowd}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **annotation})
    categories = [{"id": i, "name": class_name} for i, class_name in enumerate(class_names, 1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(content))
    (split_name,) = erpn_d2.register_dataset(name, directory).values()
    return split_name


def make_random_annotations(rng, class_count, max_count=6, ignored_fraction=0.15):
    """Return (class index, XYWH box, is ignored) rows. The integer boxes often overlap."""
    return [
        (
            int(rng.integers(class_count)),
            [*rng.integers(2, 40, 2).tolist(), *rng.integers(15, 50, 2).tolist()],
            int(rng.random() < ignored_fraction),
        )
        for _ in range(rng.integers(max_count + 1))
    ]


def register_random_dataset(name, directory, class_names, image_count=12, seed=0):
    rng = np.random.default_rng(seed)
    annotations_by_file = {
        f"{i}.png": make_random_annotations(rng, len(class_names)) for i in range(image_count)
    }
    annotations_by_file["0.png"].append((0, [10, 10, 30, 30], 0))
    return register_coco_dataset(name, directory, class_names, annotations_by_file)


def make_output(boxes, scores, classes, keys=("instances", "proposals")):
    """Return a model output whose detections and proposals are the same XYXY boxes."""
    boxes = Boxes(torch.tensor(np.array(boxes), dtype=torch.float32).view(-1, 4))
    scores = torch.tensor(np.array(scores), dtype=torch.float32)
    classes = torch.tensor(np.array(classes), dtype=torch.long)
    size = HEIGHT, WIDTH
    output = {
        "instances": Instances(size, pred_boxes=boxes, scores=scores, pred_classes=classes),
        "proposals": Instances(size, proposal_boxes=boxes, objectness_logits=scores),
    }
    return {key: output[key] for key in keys}


def make_noisy_outputs(dataset, seed=0, noise=3.0, max_copies=3, **kwargs):
    """Return jittered copies of the ground truth, with some class errors and tied scores."""
    rng = np.random.default_rng(seed)
    class_count = len(MetadataCatalog.get(dataset).thing_classes)
    outputs = []
    for record in DatasetCatalog.get(dataset):
        boxes, classes = [], []
        for annotation in record["annotations"]:
            box = BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYXY_ABS)
            for _ in range(rng.integers(max_copies + 1)):
                boxes.append(box + rng.uniform(-noise, noise, 4))
                is_correct = rng.random() < 0.8
                classes.append(
                    annotation["category_id"] if is_correct else rng.integers(class_count)
                )
        outputs.append(make_output(boxes, rng.random(len(boxes)).round(2), classes, **kwargs))
    return outputs


def evaluate_outputs(evaluator, dataset, outputs):
    evaluator.reset()
    for record, output in zip(DatasetCatalog.get(dataset), outputs, strict=True):
        evaluator.process([record], [output])
    return evaluator.evaluate()


def record_outputs(dataset, outputs):
    recorder = DetectionRecorder(dataset)
    assert evaluate_outputs(recorder, dataset, outputs) == {}
    return recorder
