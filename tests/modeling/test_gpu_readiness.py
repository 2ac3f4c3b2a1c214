"""CPU tests for defects that would otherwise appear only on a GPU."""

import pytest
import torch
from detectron2.utils.events import EventStorage

from tests.dispatch import count_dispatches
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    build_small_model,
    make_input,
    make_random_boxes,
    make_random_image,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

pytestmark = pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])


def bind_first_stage(model, batch):
    """Return a function that runs the backbone and ERPN on preprocessed inputs."""
    images = model.preprocess_image(batch)
    targets = [record["instances"] for record in batch]
    return lambda: model.proposal_generator(images, model.backbone(images.tensor), targets)


def test_no_tensor_is_created_on_default_device(synthetic_dataset, preset):
    model = build_small_model(
        preset, overrides={"SOLVER.MAX_ITER": 1, "DATASETS.TRAIN": ("synthetic_train",)}
    )
    run_first_stage = bind_first_stage(model, [make_synthetic_input(seed) for seed in range(4)])
    roi_align = build_small_model().roi_heads.box_pooler.level_poolers[0]
    features, rois = torch.randn(1, 4, 8, 8), torch.tensor([[0.0, 1, 1, 30, 30]])
    with EventStorage(), torch.device("meta"):
        loss = sum(run_first_stage()[1].values())
        loss.backward()
        model.eval()
        proposals, _ = run_first_stage()
        pooled = roi_align(features, rois)
    assert model.proposal_generator.refiner.scorer.fitted
    assert loss.isfinite()
    assert proposals[0].objectness_logits.isfinite().all()
    assert pooled.isfinite().all()


def test_sync_count_is_independent_of_boxes_particles_and_solver_iterations(preset, monkeypatch):
    def count_syncs(box_count, iteration_count):
        monkeypatch.setattr("erpn_d2.svm.cross_validation.ITERATION_COUNT", iteration_count)
        monkeypatch.setattr("erpn_d2.svm.estimator._ITERATIONS_PER_ROUND", iteration_count)
        swarm = {f"MODEL.ERPN.SVM.SWARM.{key}": iteration_count for key in ("PARTICLES", "STEPS")}
        model = build_small_model(preset, overrides={"SOLVER.MAX_ITER": 1, **swarm})
        run_first_stage = bind_first_stage(
            model,
            [
                make_input(make_random_image(96, 96), make_random_boxes(box_count, 60))
                for _ in range(4)
            ],
        )
        with EventStorage(), count_dispatches() as counter:
            run_first_stage()
            model.eval()
            run_first_stage()
        assert model.proposal_generator.refiner.scorer.fitted
        return counter.sync_count

    assert 0 < count_syncs(3, iteration_count=3) == count_syncs(60, iteration_count=12) < 60


def test_autocast_keeps_boxes_losses_and_svm_in_float32(device, preset):
    model = build_small_model(preset, device, {"SOLVER.MAX_ITER": 1})
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        run_training_steps(model, make_synthetic_batches(1))
        with EventStorage():
            losses = model([make_synthetic_input(7)])
        proposals = run_inference(model, [make_synthetic_input(7)])[0]["proposals"]
    assert model.proposal_generator.refiner.scorer.fitted
    results = [*losses.values(), proposals.proposal_boxes.tensor, proposals.objectness_logits]
    assert all(t.dtype == torch.float32 and t.isfinite().all() for t in results)
    boxes = proposals.proposal_boxes.tensor
    assert not torch.equal(boxes, boxes.bfloat16().float())
