import copy

import pytest
import torch
from detectron2.utils.events import EventStorage

from erpn_d2.modeling import CandidateRefiner
from erpn_d2.modeling.proposal_generator.selection import ProposalSelector
from erpn_d2.modeling.proposal_generator.structures import PaddedProposals
from erpn_d2.modeling.refinement.bank import SampleBank, compute_fingerprints, group_by_fingerprint
from erpn_d2.modeling.refinement.candidate_features import (
    FEATURE_COUNT,
    extract_features,
    label_candidates,
)
from erpn_d2.modeling.refinement.recall_fitter import RecallFitter
from erpn_d2.svm import PSOSVM, FixedParameters, ParticleSwarm
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    assert_same_outputs,
    build_small_model,
    make_dense_prediction,
    make_input,
    make_random_boxes,
    make_random_image,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)


def copy_without_refiner(model):
    model = copy.deepcopy(model)
    model.proposal_generator.refiner = None
    return model


@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
def test_fitted_svm_changes_proposals(device, synthetic_dataset, preset):
    max_iter = 24 if preset == RECOMMENDED else 8  # a nonzero weight needs enough held-out images
    overrides = {"SOLVER.MAX_ITER": max_iter, "DATASETS.TRAIN": ("synthetic_train",)}
    model, batch = build_small_model(preset, device, overrides), [make_synthetic_input(100)]
    assert_same_outputs(
        run_inference(model, batch), run_inference(copy_without_refiner(model), batch)
    )

    scalars = run_training_steps(model, make_synthetic_batches(max_iter)).latest()
    for metric in "C", "gamma", "fitness", "support_vectors", "weight", "refit_seconds":
        assert scalars[f"svm/{metric}"][0] > 0
    refined, unrefined = (
        run_inference(m, batch)[0]["proposals"] for m in (model, copy_without_refiner(model))
    )
    assert set(refined.get_fields()) == {"proposal_boxes", "objectness_logits"}
    assert (refined.objectness_logits.diff() <= 0).all()
    assert not torch.equal(refined.proposal_boxes.tensor[:20], unrefined.proposal_boxes.tensor[:20])


def test_scorer_matches_svm_decision_function(device):
    X, scale = torch.randn(50, FEATURE_COUNT, device=device), torch.rand(FEATURE_COUNT).to(device)
    svm = PSOSVM(FixedParameters(3.0, 0.5)).fit(X * scale, X[:, 0] > 0)
    scorer = CandidateRefiner(max_iter=1).to(device).scorer
    scorer.load_svm(svm, scale)
    torch.testing.assert_close(
        scorer(X), svm.decision_function(X * scale).float(), atol=1e-4, rtol=0
    )


def refit_and_get_weight(informative_logits, informative_features):
    """Return the weight after a refit on 60 images, each with 8 true positives in 200 boxes."""
    refiner = CandidateRefiner(max_iter=1, reserves=0, max_samples=300, search_samples=100)
    is_positive = torch.rand(60, 200).argsort(dim=1) < 8
    features = (
        torch.randn(60, 200, FEATURE_COUNT) + 2 * is_positive[..., None] * informative_features
    )
    refiner.fitter.bank.add(
        {
            "features": features,
            "labels": 2 * is_positive - 1,
            "logits": 0.1 * torch.rand(60, 200) + 0.1 * is_positive * informative_logits,
            "is_reserve": torch.zeros(60, 200),
            "coverage": is_positive,
            "object": torch.arange(200).expand(60, -1),
            "fingerprint": torch.arange(60),
        }
    )
    return refiner.refit(0)["weight"]


def test_weight_is_selected_on_held_out_images():
    assert refit_and_get_weight(informative_logits=False, informative_features=True) > 0
    assert refit_and_get_weight(informative_logits=True, informative_features=False) == 0


def test_refits_follow_period_and_swarm_iterations_decay_to_zero(monkeypatch):
    iteration_fractions, search = [], ParticleSwarm.__call__
    monkeypatch.setattr(
        ParticleSwarm,
        "__call__",
        lambda *args: iteration_fractions.append(args[-1]) or search(*args),
    )
    model = build_small_model(overrides={"SOLVER.MAX_ITER": 5, "MODEL.ERPN.SVM.PERIOD": 2})
    storage = run_training_steps(model, make_synthetic_batches(5))
    assert [iteration for _, iteration in storage.history("svm/C").values()] == [1, 3, 4]
    assert iteration_fractions == pytest.approx([1, 0.2, 0])


@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
def test_single_class_refit_keeps_previous_svm(logged_warnings, preset):
    model = build_small_model(
        preset, overrides={"MODEL.ERPN.SVM.PERIOD": 2, "MODEL.ERPN.SVM.BANK_IMAGES": 4}
    )
    run_training_steps(model, make_synthetic_batches(2))
    scorer = model.proposal_generator.refiner.scorer
    previous_state = copy.deepcopy(scorer.state_dict())
    assert previous_state["fitted"]
    run_training_steps(model, [[make_input(make_random_image(64, 64), [])] * 2] * 2, start=2)
    torch.testing.assert_close(scorer.state_dict(), previous_state)
    assert "both positive and negative labels" in str(logged_warnings)


def test_failed_refit_keeps_previous_svm(monkeypatch):
    model = build_small_model(overrides={"MODEL.ERPN.SVM.PERIOD": 2})
    run_training_steps(model, make_synthetic_batches(2))
    scorer = model.proposal_generator.refiner.scorer
    previous_state = copy.deepcopy(scorer.state_dict())

    def raise_out_of_memory(*arguments):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(RecallFitter, "select_weight", raise_out_of_memory)
    run_training_steps(model, make_synthetic_batches(2), start=2)
    assert previous_state["fitted"]
    torch.testing.assert_close(scorer.state_dict(), previous_state)


def test_forward_without_gradients_changes_only_batch_norms():
    model = build_small_model(overrides={"SOLVER.MAX_ITER": 1}).train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0
    previous_state = copy.deepcopy(model.state_dict())
    with EventStorage(), torch.no_grad():
        model([make_synthetic_input(0)])
    torch.testing.assert_close(model.state_dict(), previous_state)


def test_bank_keeps_most_recent_images():
    bank = SampleBank(3, {"number": ()})
    for pair in [1, 2], [3, 4]:
        bank.add({"number": torch.tensor(pair)})
    assert sorted(bank.get_samples()["number"].tolist()) == [2, 3, 4]


def test_fingerprint_is_invariant_to_resize_and_flip():
    boxes, other = make_random_boxes(5), make_random_boxes(5)
    flipped = torch.stack([150 - boxes[:, 2], boxes[:, 1], 150 - boxes[:, 0], boxes[:, 3]], dim=1)
    image_sizes_wh = torch.tensor([[150.0, 150], [150, 150], [255, 255]])
    groups = group_by_fingerprint(
        compute_fingerprints(torch.stack([boxes, other, 1.7 * flipped]), image_sizes_wh)
    )
    assert groups[0] == groups[2] != groups[1]


def test_candidate_is_positive_only_if_it_increases_recall():
    boxes = [[0, 0, 10, 7], [0, 0, 10, 6], [0, 0, 10, 10], [50, 50, 60, 60], [0, 0, 0, 0]]
    candidates = PaddedProposals(
        torch.tensor([boxes]).float(), torch.tensor([[3, 2, 1, 0, -torch.inf]])
    )
    fields = label_candidates(candidates, torch.tensor([[[0.0, 0, 10, 10]]]))
    assert fields["labels"].tolist() == [[1, -1, 1, -1, 0]]
    assert fields["coverage"][0].tolist() == pytest.approx([0.5, 0.3, 1, 0, 0])
    assert extract_features(candidates, torch.tensor([[100.0, 100]])).isfinite().all()


def test_reserve_is_restored_with_penalty_unless_weight_is_zero(device):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 9.5], [50, 50, 60, 60]]
    dense = make_dense_prediction(boxes, [3.0, 2.5, 2.8, 2.0], device)
    refiner, selector = CandidateRefiner(max_iter=1).to(device), ProposalSelector(10, 4, 0.7, 0)
    refiner.scorer.penalty.fill_(1)
    assert refiner(dense, selector).logits.tolist() == [[3, 2, -torch.inf, -torch.inf]]
    refiner.scorer.weight.fill_(1)
    assert refiner(dense, selector).logits.tolist() == [[3, 2, 1.5, -torch.inf]]


def test_proposals_beyond_candidates_keep_their_order():
    model = build_small_model(
        overrides={"MODEL.ERPN.SVM.CANDIDATES": 30, "MODEL.RPN.POST_NMS_TOPK_TEST": 60}
    )
    run_training_steps(model, make_synthetic_batches(4))
    model.proposal_generator.refiner.scorer.weight.fill_(1)
    model.proposal_generator.refiner.scorer.penalty.fill_(100)
    refined, unrefined = (
        run_inference(m, [make_synthetic_input(9)])[0]["proposals"]
        for m in (model, copy_without_refiner(model))
    )
    assert len(refined) == 60
    assert torch.equal(refined.proposal_boxes.tensor[30:], unrefined.proposal_boxes.tensor[30:])


@pytest.mark.parametrize("search", ["GridSearch", "FixedParameters"])
def test_grid_and_fixed_searches_replace_swarm(search):
    overrides = {"MODEL.ERPN.SVM.SEARCH": search, "MODEL.ERPN.SVM.GRID.POINTS": 2}
    scalars = run_training_steps(
        build_small_model(overrides=overrides), make_synthetic_batches(4)
    ).latest()
    assert round(scalars["svm/gamma"][0], 4) in (
        [1] if search == "FixedParameters" else [0.0001, 32]
    )
