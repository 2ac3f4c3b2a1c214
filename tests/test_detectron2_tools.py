"""Detectron2's own scripts, trainer and predictor, unmodified."""

import importlib.util
import multiprocessing
import os
import re
import subprocess
import sys

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.env import seed_all_rng

import erpn_d2
from erpn_d2.d2_compat import HAS_TORCHSCRIPT
from tests.helpers import (
    CONFIGS,
    ROOT,
    SMALL_OVERRIDES,
    build_small_config,
    flatten_overrides,
    format_voc_object,
    write_voc,
)

requires_detectron2_tools = pytest.mark.skipif(
    not importlib.util.find_spec("tools"), reason="Detectron2's tools/ is not on the path"
)


def run_module(*arguments, **environment):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    if not HAS_TORCHSCRIPT:  # Detectron2 can then be imported only after the plugin
        environment.setdefault("DETECTRON2_ENV_MODULE", "erpn_d2")
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in environment.items()}},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def parse_metrics(log):
    return re.findall(r"copypaste: ([\d.,na-]+)\n", log)


def assert_resume_and_eval_only_agree(output, train, evaluate):
    train(4)
    log = train(8, "--resume")
    assert "Starting training from iteration 4" in log
    state = torch.load(output / "model_final.pth")["model"]
    assert state["proposal_generator.refiner.scorer.fitted"]
    assert state["proposal_generator.refiner.fitter.bank.images_seen"] == 16
    assert state["proposal_generator.anchor_generator.shapes"].max() < 100
    assert "svm/gamma" in (output / "metrics.json").read_text()
    assert parse_metrics(evaluate()) == parse_metrics(log) != []


@requires_detectron2_tools
def test_train_net_on_builtin_voc(tmp_path):
    objects = {f"{i:06d}": format_voc_object("dog", (10 + i, 20 + i, 60, 80)) for i in range(4)}
    write_voc(tmp_path / "VOC2007", objects, dict.fromkeys(["trainval", "test"], objects))
    environment = {"DETECTRON2_ENV_MODULE": "erpn_d2", "DETECTRON2_DATASETS": tmp_path}
    settings = SMALL_OVERRIDES | {
        "MODEL.DEVICE": "cpu",
        "MODEL.ROI_HEADS.NUM_CLASSES": 20,
        "DATASETS.TRAIN": ("voc_2007_trainval",),
        "DATASETS.TEST": ("voc_2007_test",),
        "OUTPUT_DIR": tmp_path,
    }

    def run_script(flags, overrides):
        command = ["-m", "tools.train_net", "--config-file", CONFIGS / "erpn_R_18.yaml", *flags]
        options = flatten_overrides(settings | overrides)
        return run_module(*command, *options, **environment)

    assert_resume_and_eval_only_agree(
        tmp_path,
        train=lambda max_iter, *flags: run_script(flags, {"SOLVER.MAX_ITER": max_iter}),
        evaluate=lambda: run_script(
            ["--eval-only"], {"MODEL.WEIGHTS": tmp_path / "model_final.pth"}
        ),
    )


@requires_detectron2_tools
def test_lazyconfig_train_net_on_coco_dataset(synthetic_dataset, tmp_path):
    settings = [
        "train.device=cpu",
        "train.init_checkpoint=''",
        f"train.output_dir='{tmp_path}'",
        "model.roi_heads.num_classes=3",
        "model.roi_heads.box_head.fc_dims=[64,64]",
        "model.proposal_generator.refiner.max_samples=200",
        "optimizer.lr=0.001",
        "dataloader.train.dataset.names=synthetic_train",
        "dataloader.test.dataset.names=synthetic_val",
        "dataloader.train.mapper.augmentations.0.short_edge_length=96",
        "dataloader.test.mapper.augmentations.0.short_edge_length=96",
        "dataloader.train.total_batch_size=2",
        # Unless workers are forked, each one spends seconds on importing torch.
        f"dataloader.train.num_workers={int(multiprocessing.get_start_method() == 'fork')}",
    ]

    def run_script(flags, override):
        command = ["-m", "tools.lazyconfig_train_net", "--config-file", CONFIGS / "erpn_R_18.py"]
        return run_module(*command, *flags, *settings, override, ERPN_DATASETS=synthetic_dataset)

    assert_resume_and_eval_only_agree(
        tmp_path,
        train=lambda max_iter, *flags: run_script(flags, f"train.max_iter={max_iter}"),
        evaluate=lambda: run_script(
            ["--eval-only"], f"train.init_checkpoint='{tmp_path}/model_final.pth'"
        ),
    )


def test_env_module_works_when_plugin_is_imported_first_and_matplotlib_stays_unloaded():
    program = "import sys, erpn_d2.report, detectron2.config as c\n"
    program += "print(c.get_cfg().MODEL.DFPN.TRUNK, 'matplotlib' in sys.modules)"
    output = run_module("-c", program, DETECTRON2_ENV_MODULE="erpn_d2")
    assert output.strip() == "ResNetTrunk False"


def test_default_trainer_learns_and_default_predictor_detects(device, synthetic_dataset, tmp_path):
    overrides = {
        "MODEL.BACKBONE.FREEZE_AT": 0,
        "MODEL.RESNETS.NORM": "GN",
        "MODEL.DFPN.IN_FEATURES": ["res2", "res3"],
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.05,
        "DATASETS.TRAIN": ("synthetic_train",),
        "DATASETS.TEST": ("synthetic_val",),
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.MAX_ITER": 150,
        "SOLVER.WARMUP_ITERS": 10,
        "SOLVER.STEPS": (120,),
        "OUTPUT_DIR": str(tmp_path),
        "SEED": 0,
    }
    cfg = build_small_config(device=device, overrides=overrides)
    seed_all_rng(cfg.SEED)
    trainer = DefaultTrainer(cfg)
    trainer.train()
    results = trainer.test(cfg, trainer.model, erpn_d2.build_evaluator("synthetic_val"))
    assert results["proposal_recall"]["Recall@10-IoU0.50"] > 80
    assert results["bbox"]["AP50"] > 30

    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    image = read_image(DatasetCatalog.get("synthetic_val")[0]["file_name"], "BGR")
    assert len(DefaultPredictor(cfg)(image)["instances"]) > 0
