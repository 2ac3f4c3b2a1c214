import json
import os
import shutil
import subprocess
import sys

import torch
import yaml

from erpn_d2.engine import Observer, train
from tests.helpers import ROOT, flatten_overrides

TINY_OVERRIDES = {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "TEST.DETECTIONS_PER_IMAGE": 20,
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.002,
}
TINY_ERPN_OVERRIDES = TINY_OVERRIDES | {
    "MODEL.DFPN.IN_FEATURES": ["res2", "res3"],
    "MODEL.ERPN.SVM.MAX_SAMPLES": 64,
    "MODEL.ERPN.SVM.SEARCH_SAMPLES": 40,
    "MODEL.ERPN.SVM.BANK_IMAGES": 8,
}
TINY_LAZY_OVERRIDES = [
    "train.init_checkpoint=''",
    "model.roi_heads.box_head.fc_dims=[32,32]",
    "model.roi_heads.box_predictor.test_score_thresh=0.0",
    "model.proposal_generator.refiner.max_samples=64",
    "model.proposal_generator.refiner.search_samples=40",
    "dataloader.test.mapper.augmentations.0.short_edge_length=64",
    "dataloader.train.total_batch_size=2",
    "dataloader.train.num_workers=0",
    "optimizer.lr=0.0001",
]


def train_tiny_run(data, output, overrides=None, **options):
    options = {"steps": 4, "device": "cpu", **options}
    return train(
        data, output, flatten_overrides(TINY_ERPN_OVERRIDES | (overrides or {})), **options
    )


def copy_run(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy")


def load_weights(directory, name="model_final.pth"):
    return torch.load(directory / name, map_location="cpu")["model"]


def load_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.json").read_text().splitlines()]


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_file(path, edit):
    """Call `edit` on the parsed contents of a JSON or YAML file, and write them back."""
    load, dump = (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, yaml.dump)
    contents = load(path.read_text())
    edit(contents)
    path.write_text(dump(contents))


def edit_annotations(directory, edit):
    for path in (directory / "annotations").iterdir():
        edit_file(path, edit)


def add_masks_and_keypoints(coco):
    for category in coco["categories"]:
        category["keypoints"] = ["top", "bottom"]
    for annotation in coco["annotations"]:
        x, y, w, h = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        annotation["keypoints"] = [x + w / 2, y + 1, 2, x + w / 2, y + h - 1, 2]
        annotation["num_keypoints"] = 2


def copy_with_class_names(data, tmp_path, names=("ring", "block", "wedge")):
    """Copy a synthetic dataset, and rename its classes."""

    def rename_classes(coco):
        for category, name in zip(coco["categories"], names, strict=True):
            category["name"] = name

    directory = shutil.copytree(data, tmp_path / "renamed")
    edit_annotations(directory, rename_classes)
    return directory


class IterationCallback(Observer):
    """Calls `action` once `iteration_count` training iterations are complete."""

    def __init__(self, iteration_count, action):
        self.iteration_count, self.action = iteration_count, action

    def progress(self, task, done, total, detail=""):
        if (task, done) == ("Training", self.iteration_count):
            self.action()


class RecordingObserver(Observer):
    def __init__(self):
        self.summary, self.notes = {}, []

    def facts(self, facts):
        self.summary |= facts

    def note(self, text):
        self.notes.append(text)


def run_python(*arguments, cwd=None, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    path = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
