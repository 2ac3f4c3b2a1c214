"""Training and evaluating the paper's models, each in a subdirectory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.evaluation import DatasetEvaluators, inference_on_dataset
from detectron2.layers import ShapeSpec
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage

from erpn_d2 import ProposalRecallEvaluator, build_evaluator
from erpn_d2.deployment import accelerate
from erpn_d2.engine import DatasetSource, Observer, Run, load_config, train
from erpn_d2.evaluation.bootstrap import Matches
from erpn_d2.modeling import AnchorRefiner
from erpn_d2.report import DetectionRecorder, write_report

from ...common import build_schedule_overrides, flatten_overrides
from .coverage import compute_anchor_coverage

PROPOSAL_COUNTS = (200, 500, 1000)

_PAPER_SHORT_EDGE = 600
_SHORT_SCHEDULE_LR = 0.004
_SCHEDULE_KEYS = {
    "INPUT": ("MIN_SIZE_TRAIN", "MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST"),
    "SOLVER": ("IMS_PER_BATCH", "BASE_LR", "MAX_ITER", "WARMUP_ITERS", "STEPS"),
}
_TRAINED_VARIANTS = {  # the preset and its overrides
    "faster-rcnn": ("paper/faster_rcnn_VGG16.yaml", []),
    "erpn-a": ("paper/erpn_a_VGG16.yaml", []),
    "erpn": ("paper/erpn_VGG16.yaml", []),
    "erpn-plain-loss": ("paper/erpn_VGG16.yaml", ["MODEL.ERPN.LOSS", "LogLoss"]),
}
_ANCHOR_STRIDES = {"faster-rcnn": 16, "erpn-a": 16, "erpn": 8}
# The hyperparameter search; None: no SVM, which makes ERPN equal to ERPNb. The SVM does not affect
# the gradients, so these variants reuse the weights of "erpn".
_SVM_VARIANTS = {"erpn-b": None, "grid-svm": "GridSearch", "pso-svm": "ParticleSwarm"}


@dataclass
class AblationStudy:
    """The paper's variants on one dataset.

    Attributes:
        split_names: the training and evaluation splits; None selects one as `train` does.
        max_iter: the length of a short schedule; None: each preset's schedule and input size.
        short_edge: the input size of a short schedule.
        overrides: for all variants.
    """

    dataset: DatasetSource
    split_names: Sequence[str | None]
    output_directory: Path
    max_iter: int | None
    short_edge: int
    overrides: Sequence[Any]
    observer: Observer

    def __post_init__(self) -> None:
        self._spec = self.dataset.resolve_splits(self.split_names[0], self.split_names[1])
        self._eval_name = self.dataset.register_eval_set(self._spec)

    def train_and_evaluate(self) -> dict[str, Matches]:
        """Train the variants that are not finished, and return the matches of all variants."""
        for name, (preset, variant_overrides) in _TRAINED_VARIANTS.items():
            self.observer.note(name)
            train(
                self.dataset,
                self.output_directory / name,
                [*self._build_schedule(preset), *variant_overrides, *self.overrides],
                config=preset,
                train_split=self._spec.train,
                split=self._spec.test,
                resume=True,
                observer=self.observer,
            )
        for name in _SVM_VARIANTS:
            self.observer.note(name)
            self._evaluate_svm_variant(name)
        return {
            name: Matches.load(self.output_directory / name / "matches.npz")
            for name in (*_TRAINED_VARIANTS, *_SVM_VARIANTS)
        }

    def evaluate_recall(self, name: str) -> dict[str, float]:
        """Return a variant's proposal recall at each of `PROPOSAL_COUNTS`."""
        cfg, model = self._load_variant(name, "MODEL.RPN.POST_NMS_TOPK_TEST", max(PROPOSAL_COUNTS))
        loader = build_detection_test_loader(cfg, self._eval_name)
        evaluator = ProposalRecallEvaluator(self._eval_name, PROPOSAL_COUNTS)
        return inference_on_dataset(model, loader, evaluator)["proposal_recall"]

    def measure_anchor_coverage(self) -> dict[str, dict[int, float]]:
        """Return the coverage of the evaluation set, by variant and by the input's short edge."""
        records, coverage = DatasetCatalog.get(self._eval_name), {}
        short_edges = {_PAPER_SHORT_EDGE, *([self.short_edge] if self.max_iter else [])}
        for name, stride in _ANCHOR_STRIDES.items():
            coverage[name] = dict.fromkeys(sorted(short_edges), 0.0)
            for short_edge in short_edges:
                cfg = load_config(_TRAINED_VARIANTS[name][0]).cfg
                cfg.MODEL.ANCHOR_GENERATOR.SIZES = _scale_anchor_sizes(cfg, short_edge)
                coverage[name][short_edge] = compute_anchor_coverage(
                    cfg, stride, records, short_edge
                )
        return coverage

    def _evaluate_svm_variant(self, name: str) -> None:
        directory, (cfg, model) = self.output_directory / name, self._load_variant(name)
        directory.mkdir(exist_ok=True)
        recorder = DetectionRecorder(self._eval_name)
        results = inference_on_dataset(
            accelerate(model),  # as `train` evaluates the other variants
            build_detection_test_loader(cfg, self._eval_name),
            DatasetEvaluators([build_evaluator(self._eval_name, str(directory)), recorder]),
        )
        recorder.matches.save(directory / "matches.npz")
        write_report(
            directory / "report.html",
            title=name,
            facts={"Weights": "erpn"},
            results=results,
            recorder=recorder,
        )

    def _build_schedule(self, preset: str) -> list[Any]:
        cfg = load_config(preset).cfg
        if self.max_iter is None:  # as overrides, so that auto-configuration keeps them
            return flatten_overrides(
                {f"{s}.{key}": cfg[s][key] for s, keys in _SCHEDULE_KEYS.items() for key in keys}
            )
        sizes = _scale_anchor_sizes(cfg, self.short_edge)
        schedule = build_schedule_overrides(self.max_iter, self.short_edge, _SHORT_SCHEDULE_LR)
        return [*schedule, "MODEL.ANCHOR_GENERATOR.SIZES", sizes]

    def _load_variant(self, name: str, *overrides: Any) -> tuple[CfgNode, Any]:
        run = Run.open(self.output_directory / ("erpn" if name in _SVM_VARIANTS else name))
        config = run.load_config(overrides)
        model: Any = run.load_model(config)
        if search := _SVM_VARIANTS.get(name):
            config.merge_overrides(["MODEL.ERPN.SVM.SEARCH", search])
            config.train_datasets = self.dataset.register_train_set(self._spec)
            _fit_new_svm(model, config.cfg)
        elif name in _SVM_VARIANTS:
            model.proposal_generator.refiner = None
        return config.cfg, model


def _scale_anchor_sizes(cfg: CfgNode, short_edge: int) -> list[list[float]]:
    """Only the baseline's anchors need this: ERPN's are relative to the input size."""
    scale = short_edge / _PAPER_SHORT_EDGE
    return [[size * scale for size in level] for level in cfg.MODEL.ANCHOR_GENERATOR.SIZES]


def _fit_new_svm(model: Any, cfg: CfgNode) -> None:
    """Replace the model's SVM. The seed gives every search the same samples of the same images."""
    generator = model.proposal_generator
    refiner = AnchorRefiner(cfg, ShapeSpec(channels=generator.head.hidden_channels))
    generator.refiner = refiner.to(model.device)
    generator.train()
    seed_all_rng(cfg.SEED)
    batch_count = math.ceil(refiner.fitter.bank.capacity / cfg.SOLVER.IMS_PER_BATCH)
    with EventStorage(1):  # iteration 0 would start fine-tuning
        for batch in itertools.islice(build_detection_train_loader(cfg), batch_count):
            with torch.no_grad():
                images = model.preprocess_image(batch)
                features = model.backbone(images.tensor)
            generator(images, features, [record["instances"].to(model.device) for record in batch])
    refiner.refit(1)
    generator.eval()
