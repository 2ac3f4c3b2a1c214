from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from PIL import Image

import erpn_d2
from erpn_d2.data.synthetic import generate_synthetic_image
from erpn_d2.modeling.proposal_generator.structures import DensePrediction

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
RECOMMENDED, PAPER = "erpn_R_18", "paper/erpn_VGG16"

# Small enough for quick tests, and with no download.
SMALL_OVERRIDES = {
    "MODEL.WEIGHTS": "",
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 64,
    "MODEL.ERPN.SVM.MAX_SAMPLES": 200,
    "MODEL.ERPN.SVM.SEARCH_SAMPLES": 60,
    "DATASETS.TRAIN": (),
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "INPUT.MIN_SIZE_TEST": 96,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.001,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.STEPS": (),
}


def flatten_overrides(overrides):
    return [item for pair in overrides.items() for item in pair]


def load_yaml_preset(preset, overrides=None):
    cfg = get_cfg()
    erpn_d2.add_erpn_config(cfg)
    cfg.merge_from_file(str(CONFIGS / f"{preset}.yaml"))
    cfg.merge_from_list(flatten_overrides({"MODEL.DEVICE": "cpu", **(overrides or {})}))
    return cfg


def build_small_config(preset=RECOMMENDED, device="cpu", overrides=None):
    return load_yaml_preset(
        preset, {**SMALL_OVERRIDES, "MODEL.DEVICE": device, **(overrides or {})}
    )


def build_small_model(preset=RECOMMENDED, device="cpu", overrides=None):
    return build_model(build_small_config(preset, device, overrides))


def make_input(image, boxes, classes=None):
    boxes = Boxes(torch.as_tensor(boxes, dtype=torch.float32).view(-1, 4))
    classes = torch.tensor(classes or [0] * len(boxes), dtype=torch.long)
    instances = Instances(tuple(image.shape[1:]), gt_boxes=boxes, gt_classes=classes)
    return {"image": image, "instances": instances}


def make_random_image(height, width):
    return torch.rand(3, height, width) * 255


def make_synthetic_input(seed, height=96, width=128):
    image, objects = generate_synthetic_image(np.random.default_rng(seed), height, width)
    boxes = [[x, y, x + w, y + h] for _, (x, y, w, h) in objects]
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)
    return make_input(pixels, boxes, [label for label, _ in objects])


def make_synthetic_batches(steps):
    return [
        [make_synthetic_input(2 * step), make_synthetic_input(2 * step + 1)]
        for step in range(steps)
    ]


def run_training_steps(model, batches, start=0, lr=0.001):
    """One step for each batch, with every loss and gradient checked. Returns the event storage."""
    parameters = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=lr)
    with EventStorage(start) as storage:
        for batch in batches:
            optimizer.zero_grad()
            loss = sum(model(batch).values())
            loss.backward()
            assert loss.isfinite()
            assert all(p.grad is not None and p.grad.sum().isfinite() for p in parameters)
            optimizer.step()
            storage.step()
    return storage


@torch.no_grad()
def run_inference(model, batch):
    return model.eval()([{"image": record["image"]} for record in batch])


def assert_same_outputs(first, second):
    for a, b in zip(first, second, strict=True):
        assert len(a["instances"]) > 0
        assert torch.equal(a["proposals"].objectness_logits, b["proposals"].objectness_logits)
        assert torch.equal(a["instances"].pred_boxes.tensor, b["instances"].pred_boxes.tensor)
        assert torch.equal(a["instances"].scores, b["instances"].scores)


def make_random_boxes(count, max_coordinate=100.0, device="cpu"):
    corner = torch.rand(count, 2) * max_coordinate
    opposite_corner = corner + 1 + torch.rand(count, 2) * max_coordinate / 2
    return torch.cat([corner, opposite_corner], dim=1).to(device)


def make_dense_prediction(anchors, logits=None, device="cpu"):
    """Return the prediction for one image, with zero deltas."""
    anchors = torch.as_tensor(anchors, dtype=torch.float32, device=device)[None]
    logits = torch.zeros(anchors.shape[1]) if logits is None else torch.as_tensor(logits)
    return DensePrediction(
        anchors=anchors,
        valid_mask=torch.ones(anchors.shape[:2], dtype=torch.bool, device=device),
        logits=logits.to(device)[None],
        deltas=torch.zeros_like(anchors),
        hidden_features=[torch.zeros(1, 1, 1, 1)],
        strides=[8],
        image_sizes_wh=anchors.new_tensor([[1000, 1000]]),
        box2box_transform=Box2BoxTransform((1.0, 1.0, 1.0, 1.0)),
    )


def format_voc_object(name, box, difficult=0):
    tags = "xmin", "ymin", "xmax", "ymax"
    corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return (
        f"<object><name>{name}</name><pose>Left</pose><truncated>0</truncated>"
        f"<difficult>{difficult}</difficult><bndbox>{corners}</bndbox></object>"
    )


def write_voc(directory, objects_by_stem, splits):
    """Write a VOC dataset of 128x96 images."""
    for name in "Annotations", "JPEGImages", "ImageSets/Main":
        (directory / name).mkdir(parents=True)
    for stem, objects in objects_by_stem.items():
        Image.effect_noise((128, 96), 50).save(directory / "JPEGImages" / f"{stem}.jpg")
        (directory / "Annotations" / f"{stem}.xml").write_text(
            f"<annotation><size><width>128</width><height>96</height></size>{objects}</annotation>",
            encoding="utf-8",
        )
    for split, stems in splits.items():
        text = "\n".join(stems) + "\n"
        (directory / "ImageSets" / "Main" / f"{split}.txt").write_text(text, encoding="utf-8")
