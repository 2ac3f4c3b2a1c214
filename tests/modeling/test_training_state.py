"""Resuming and fine-tuning, through Detectron2's checkpointer and trainer."""

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultTrainer, hooks
from detectron2.modeling import build_model

from tests.helpers import (
    PAPER,
    RECOMMENDED,
    build_small_config,
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_batches,
    run_training_steps,
)

MAX_ITER = 5


class SimulatedInterrupt(Exception):
    pass


def run_trainer(preset, directory, max_iter=MAX_ITER, interrupt_iteration=None):
    """Train or resume, with a fixed batch for each iteration."""
    overrides = {
        "DATASETS.TRAIN": ("synthetic_train",),
        "DATASETS.TEST": (),
        "OUTPUT_DIR": str(directory),
        "SOLVER.MAX_ITER": max_iter,
        "SOLVER.STEPS": (3,),
        "SOLVER.WARMUP_ITERS": 2,
        "SOLVER.CHECKPOINT_PERIOD": 1,
        "MODEL.ERPN.SVM.PERIOD": 2,
        "MODEL.ERPN.SVM.BANK_IMAGES": 6,
        "MODEL.BACKBONE.FREEZE_AT": 4,
    }
    batches = make_synthetic_batches(max_iter)
    directory.mkdir(exist_ok=True)

    def generate_batches():
        while trainer.iter != interrupt_iteration:
            yield batches[trainer.iter]
        raise SimulatedInterrupt

    class Trainer(DefaultTrainer):
        build_train_loader = classmethod(lambda cls, cfg: generate_batches())
        build_writers = lambda self: []  # noqa: E731

    trainer = Trainer(build_small_config(preset, overrides=overrides))
    # The DefaultTrainer of the 0.6 release does not save the momentum, for any model.
    trainer.checkpointer.add_checkpointable("optimizer", trainer.optimizer)
    trainer.resume_or_load(resume=True)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("preset", "interrupt_iterations"), [(RECOMMENDED, [1, 2, 3, 4]), (PAPER, [3])]
)
def test_resumed_run_equals_uninterrupted_run(
    synthetic_dataset, tmp_path, preset, interrupt_iterations
):
    expected = run_trainer(preset, tmp_path / "expected")
    torch.manual_seed(0)
    for iteration in interrupt_iterations:
        with pytest.raises(SimulatedInterrupt):
            run_trainer(preset, tmp_path / "resumed", interrupt_iteration=iteration)
    resumed = run_trainer(preset, tmp_path / "resumed")
    assert resumed.start_iter == interrupt_iterations[-1]
    assert expected.model.proposal_generator.refiner.scorer.fitted
    torch.testing.assert_close(
        resumed.model.state_dict(), expected.model.state_dict(), atol=0, rtol=0
    )
    assert resumed.storage.history("lr").latest() == expected.storage.history("lr").latest()


def test_finished_run_resumes_with_higher_max_iter(synthetic_dataset, tmp_path):
    previous_erpn = run_trainer(RECOMMENDED, tmp_path, max_iter=4).model.proposal_generator
    resumed = run_trainer(RECOMMENDED, tmp_path, max_iter=5)
    erpn = resumed.model.proposal_generator
    assert [iteration for _, iteration in resumed.storage.history("svm/C").values()] == [4]
    assert torch.equal(erpn.anchor_generator.shapes, previous_erpn.anchor_generator.shapes)
    assert erpn.refiner.fitter.bank.images_seen == 10


def test_fine_tuning_resets_anchors_and_svm(device, synthetic_dataset, tmp_path):
    source_model = build_small_model(device=device, overrides={"SOLVER.MAX_ITER": 2})
    source_model.proposal_generator.anchor_generator.fit(torch.full((5, 2), 90.0))
    run_training_steps(
        source_model,
        [[make_input(make_random_image(96, 96), [2, 2, 92, 92 - i]) for i in range(2)]] * 2,
    )
    assert source_model.proposal_generator.refiner.scorer.fitted
    DetectionCheckpointer(source_model, str(tmp_path)).save("source")

    overrides = {"DATASETS.TRAIN": ("synthetic_train",), "MODEL.ROI_HEADS.NUM_CLASSES": 5}
    target_model = build_small_model(device=device, overrides={**overrides, "SOLVER.MAX_ITER": 2})
    DetectionCheckpointer(target_model).load(str(tmp_path / "source.pth"))
    erpn = target_model.proposal_generator
    run_training_steps(target_model, make_synthetic_batches(1))
    assert erpn.anchor_generator.shapes.max() < 50
    assert not erpn.refiner.scorer.fitted
    assert erpn.refiner.fitter.bank.images_seen == 2
    run_training_steps(target_model, make_synthetic_batches(1), start=1)
    assert erpn.refiner.scorer.fitted


def save_baseline_checkpoint(directory, depth, running_mean):
    fpn = "compositions/erpn_on_fpn"
    cfg = build_small_config(fpn, overrides={"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"})
    cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.RESNETS.RES2_OUT_CHANNELS = depth, {18: 64, 50: 256}[depth]
    cfg.MODEL.ANCHOR_GENERATOR.NAME, cfg.MODEL.RPN.HEAD_NAME = "DefaultAnchorGenerator", "ERPNHead"
    baseline = build_model(cfg)
    baseline.backbone.bottom_up.stem.conv1.norm.weight.fill_(0.5)
    baseline.backbone.bottom_up.stem.conv1.norm.running_mean.fill_(running_mean)
    DetectionCheckpointer(baseline, str(directory)).save("baseline")
    return baseline.backbone.bottom_up.state_dict(), str(directory / "baseline.pth")


def test_faster_rcnn_checkpoint_initializes_backbone(tmp_path):
    backbone_state, path = save_baseline_checkpoint(tmp_path, 18, running_mean=0.1)
    model = build_small_model()
    DetectionCheckpointer(model).load(path)
    torch.testing.assert_close(model.backbone.bottom_up.state_dict(), backbone_state)


def test_caffe_checkpoint_requires_caffe_config(tmp_path):
    backbone_state, path = save_baseline_checkpoint(tmp_path, 50, running_mean=0.0)
    with pytest.raises(ValueError, match="erpn_R_50_caffe"):
        DetectionCheckpointer(build_small_model("erpn_R_50")).load(path)
    model = build_small_model("compositions/erpn_R_50_caffe")
    DetectionCheckpointer(model).load(path)
    torch.testing.assert_close(model.backbone.bottom_up.state_dict(), backbone_state)


def test_precise_bn_updates_only_norms(synthetic_dataset):
    overrides = {
        "MODEL.DFPN.NORM": "BN",
        "DATASETS.TRAIN": ("synthetic_train",),
        "SOLVER.MAX_ITER": 1,
    }
    model = build_small_model(overrides=overrides)
    run_training_steps(model, make_synthetic_batches(1))
    previous_state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    hooks.PreciseBN(1, model, make_synthetic_batches(2), num_iter=2).update_stats()
    changed = [
        k for k, tensor in model.state_dict().items() if not torch.equal(tensor, previous_state[k])
    ]
    assert changed
    assert all(".norm." in name for name in changed)
