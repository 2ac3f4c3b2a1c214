"""Compare `erpn refit voc` on a few images with fine-tuning `voc` for three times as long.

Times are processor seconds, so other jobs do not change them. Results are appended to a file, from
which the command resumes.
"""

import itertools
import json
import logging
import math
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data import transforms as T
from detectron2.evaluation import inference_on_dataset
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from torch import nn

from erpn_d2 import build_evaluator
from erpn_d2.adaptation import build_svm_model, extract_views, refit_model
from erpn_d2.engine import Run, draw_records
from erpn_d2.modeling import set_cache_mode
from erpn_d2.svm import FixedParameters

from ..common import create_parser, flatten_overrides, format_table, register_splits

_TIME_RATIO, _BATCH_SIZE, _WARMUP_FRACTION = 3, 2, 1 / 6
_FIXED_PARAMETERS = FixedParameters(C=3.0, gamma=1.0)  # selected on the tuning datasets


class Benchmark:
    """Fits and evaluates models of one dataset."""

    def __init__(self, data: str, splits: list[str]) -> None:
        self.train_name, self.eval_name = register_splits(data, *splits)
        self.class_count = len(MetadataCatalog.get(self.train_name).thing_classes)
        self.run = Run.open("voc")
        self.source_model = self.run.load_model(self.run.load_config(device="cpu"))

    def build_mapper(self, *augmentations: T.Augmentation) -> DatasetMapper:
        config = self.run.load_config()
        resize = config.build_test_augmentations()
        return DatasetMapper(
            True, augmentations=[*resize, *augmentations], image_format=config.image_format
        )

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        set_cache_mode(model, "always")
        loader = self.run.load_config().build_test_loader(self.eval_name)
        results = inference_on_dataset(model, loader, build_evaluator(self.eval_name))["bbox"]
        return {"AP50": results["AP50"], "AP": results["AP"]}

    def refit(self, records: list[dict[str, Any]], seed: int) -> dict[str, dict[str, float]]:
        config = self.run.load_config(device="cpu")
        model = build_svm_model(config, self.source_model, self.class_count)
        start_time = time.process_time()
        views = extract_views(model, map(self.build_mapper(), records), seed).cache()
        parameters = refit_model(model, views, new_classes=True, seed=seed)
        parameters["seconds"] = time.process_time() - start_time
        swarm_results = parameters | self.evaluate(model)
        refit_model(model, views, new_classes=True, search=_FIXED_PARAMETERS, seed=seed)
        return {"fixed": self.evaluate(model), "swarm": swarm_results}

    def fine_tune(
        self, records: list[dict[str, Any]], seed: int, seconds: float, lr: float
    ) -> dict[str, float]:
        """Train as `erpn train` does, with a schedule in seconds, from an empty feature cache."""
        seed_all_rng(seed)
        overrides = {"SOLVER.BASE_LR": lr, "MODEL.ERPN.SVM.ENABLED": False}
        config = self.run.load_config(flatten_overrides(overrides), "cpu")
        config.num_classes = self.class_count
        model: Any = config.build_model()
        state = {k: v for k, v in self.source_model.state_dict().items() if "cls_score" not in k}
        model.load_state_dict(state, strict=False)
        optimizer, mapper = config.build_optimizer(model), self.build_mapper(T.RandomFlip())
        base_lrs = [group["lr"] for group in optimizer.param_groups]
        epochs = (random.sample(records, len(records)) for _ in itertools.count())
        batches = itertools.batched(
            map(mapper, itertools.chain.from_iterable(epochs)), _BATCH_SIZE, strict=False
        )
        start_time = time.process_time()
        boxes = torch.cat([mapper(record)["instances"].gt_boxes.tensor for record in records])
        model.proposal_generator.anchor_generator.fit(boxes[:, 2:] - boxes[:, :2])
        with (
            EventStorage() as storage,
            tempfile.TemporaryDirectory() as cache_directory,
            mock.patch.dict(os.environ, ERPN_CACHE_DIR=cache_directory),
        ):
            while (progress := (time.process_time() - start_time) / seconds) < 1:
                factor = min(progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
                for group, base_lr in zip(optimizer.param_groups, base_lrs, strict=True):
                    group["lr"] = base_lr * factor
                optimizer.zero_grad()
                loss: Any = sum(model(list(next(batches))).values())
                loss.backward()
                optimizer.step()
                storage.step()
        eval_model = config.build_model()  # with the feature cache that is not temporary
        eval_model.load_state_dict(model.state_dict())
        return self.evaluate(eval_model) | {"iterations": storage.iter}


def format_results(rows: list[dict[str, Any]]) -> str:
    groups = defaultdict(list)
    for row in rows:
        groups[row["images"], row["method"]].append(row)
    table = []
    for (image_count, method), draws in sorted(groups.items()):
        ap50s = [draw["AP50"] for draw in draws]
        ap50 = f"{statistics.mean(ap50s):.1f} ({min(ap50s):.1f} to {max(ap50s):.1f})"
        ap = f"{statistics.mean(draw['AP'] for draw in draws):.1f}"
        table.append([image_count, method, len(draws), ap50, ap])
    return format_table(["Images", "Method", "Draws", "AP50, mean (range)", "AP"], table)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("data", help="a dataset with other classes than VOC's")
    parser.add_argument("results", type=Path, help="a JSON Lines file for this dataset")
    parser.add_argument("--splits", nargs=2, default=("train", "test"), metavar=("TRAIN", "EVAL"))
    parser.add_argument("--images", type=int, nargs="+", default=[5, 20, 50])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one per draw")
    parser.add_argument("--lr", type=float, nargs="*", default=[0.001], help="of AdamW")
    args = parser.parse_args()

    logging.disable(logging.WARNING)
    benchmark = Benchmark(args.data, args.splits)

    def read_rows() -> list[dict[str, Any]]:
        args.results.touch()
        return [json.loads(line) for line in args.results.read_text().splitlines()]

    def find_row(draw: dict[str, int], method: str) -> dict[str, Any]:
        key = draw | {"method": method}
        return next((row for row in read_rows() if row.items() >= key.items()), {})

    def append_row(draw: dict[str, int], method: str, results: dict[str, float]) -> None:
        with args.results.open("a") as file:
            print(json.dumps(draw | {"method": method} | results), file=file)

    for seed, image_count in itertools.product(args.seeds, args.images):
        draw = {"images": image_count, "seed": seed}
        records = draw_records(DatasetCatalog.get(benchmark.train_name), image_count, seed)
        if not find_row(draw, "swarm"):
            for method, results in benchmark.refit(records, seed).items():
                append_row(draw, method, results)
        seconds = _TIME_RATIO * find_row(draw, "swarm")["seconds"]
        for lr in args.lr:
            if not find_row(draw, method := f"fine-tuned at {lr}"):
                append_row(draw, method, benchmark.fine_tune(records, seed, seconds, lr))
    print(format_results(read_rows()))


if __name__ == "__main__":
    main()
