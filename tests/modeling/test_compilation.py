"""On a CPU, most of these tests only trace the graphs, because code generation is slow."""

import contextlib
import copy

import pytest
import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.utils.events import EventStorage
from torch._dynamo.utils import counters

from erpn_d2.modeling.meta_arch import compilation
from tests.helpers import (
    CONFIGS,
    PAPER,
    build_small_model,
    make_synthetic_batches,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

COMPILE_OVERRIDES = {"MODEL.ERPN.COMPILE": True}


@pytest.fixture
def count_graphs(device, monkeypatch):
    """Selects the backend, and returns a function that counts the graphs compiled after that."""
    monkeypatch.setattr(compilation, "BACKEND", "aot_eager" if device == "cpu" else "inductor")
    torch.compiler.reset()
    counters.clear()
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        yield lambda: counters["stats"]["unique_graphs"]
    assert not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


def copy_without_compilation(model):
    eager = copy.deepcopy(model)
    eager.set_compiled(False)
    return eager


def assert_same_detections(actual, expected):
    """Rounding may swap two boxes of nearly equal score."""
    for outputs in zip(actual, expected, strict=True):
        for key, field in ("instances", "pred_boxes"), ("proposals", "proposal_boxes"):
            boxes = [output[key].get(field).tensor for output in outputs]
            assert (torch.cdist(*boxes, p=torch.inf).amin(dim=1) < 0.05).float().mean() > 0.9


def test_compiled_equals_eager_and_refit_causes_no_recompilation(device, count_graphs):
    # Lower-ranked proposals are tied to within rounding, and swapping two changes the sampled RoIs.
    overrides = {"MODEL.ERPN.SVM.PERIOD": 2, "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20}
    model = build_small_model(device=device, overrides=COMPILE_OVERRIDES | overrides)
    eager, results = copy_without_compilation(model), []
    for variant in model, eager:
        with EventStorage():
            # Gradients accumulate over the passes, which on CUDA are graph replays.
            for batch in make_synthetic_batches(4):
                losses = variant.train()(batch)
                sum(losses.values()).backward()
        layers = variant.roi_heads.box_predictor, variant.backbone.output
        gradients = [p.grad for layer in layers for p in layer.parameters()]
        results.append([*losses.values(), *gradients, variant.roi_heads.box_head.centring.mean])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()

    scorer, outputs = model.proposal_generator.refiner.scorer, []
    for iteration in 0, 2, 4:
        run_training_steps(model, make_synthetic_batches(2), start=iteration)
        scorer.weight.fill_(1)
        outputs.append(
            (run_inference(model, [make_synthetic_input(9)]), copy_without_compilation(model))
        )
    assert scorer.fitted
    for actual, eager in outputs:  # later replays have not overwritten the earlier outputs
        assert_same_detections(actual, run_inference(eager, [make_synthetic_input(9)]))
    assert count_graphs() == 2


def test_input_sizes_share_one_dynamic_graph(device, count_graphs, monkeypatch):
    monkeypatch.setattr(compilation, "EAGER_CALL_LIMIT", 1)
    model = build_small_model(device=device, overrides=COMPILE_OVERRIDES)
    eager, graph_counts = copy_without_compilation(model), []
    for size in (320, 400), (321, 330), (333, 390), (352, 347), (366, 384), (333, 390), (333, 390):
        batch = [make_synthetic_input(0, *size)]
        # Equal outputs show that the image was not padded to a bucket.
        assert_same_detections(run_inference(model, batch), run_inference(eager, batch))
        graph_counts.append(count_graphs())
    assert graph_counts == [1, 1, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("preset", [PAPER, "erpn_R_18"])
def test_lazy_presets_compile_without_graph_breaks(preset, monkeypatch, logged_warnings):
    graphs = []
    monkeypatch.setattr(compilation, "BACKEND", lambda graph, _: graphs.append(graph) or graph)
    config = LazyConfig.apply_overrides(
        LazyConfig.load(str(CONFIGS / f"{preset}.py")),
        ["model.compile=True", "model.roi_heads.box_head.fc_dims=[8,8]"],
    )
    model = instantiate(config.model)
    batches = [[make_synthetic_input(0, 60, 80)], [make_synthetic_input(1, 64, 90)]]  # one bucket
    run_training_steps(model, batches, lr=1e-6)
    run_inference(model, [make_synthetic_input(0, 64, 80)])
    assert not [message for message in logged_warnings if "eagerly" in message]
    assert len(graphs) == 2
    assert all("erpn.nms" in graph.code for graph in graphs)


@pytest.mark.conda
@pytest.mark.skipif(torch.__version__ >= "2.15", reason="torch 2.15 fixed this fusion")
def test_inductor_cpu_losses_equal_eager(monkeypatch, logged_warnings):
    """The paper preset's graph triggers the fusion that `_disable_unsound_fusion` prevents."""
    monkeypatch.setattr(torch.compiler.config, "force_disable_caches", True)
    # This leaves the backward graph uncompiled; the test compares only the losses.
    monkeypatch.setattr(compilation, "_patch_compiler_config", contextlib.nullcontext)
    model = build_small_model(PAPER, overrides={**COMPILE_OVERRIDES, "SOLVER.MAX_ITER": 300})
    batch = [make_synthetic_input(0, 224, 256), make_synthetic_input(1, 215, 251)]
    with EventStorage(1):
        losses = [variant(batch) for variant in (model, copy_without_compilation(model))]
    assert not logged_warnings
    assert losses[1]["loss_rpn_loc"] > 0
    torch.testing.assert_close(*losses, atol=1e-4, rtol=1e-3)


def test_other_detectors_compile_backbone_and_rpn_head(device, count_graphs):
    model = build_small_model("compositions/rpn_on_dfpn", device, COMPILE_OVERRIDES)
    eager = copy_without_compilation(model)
    assert model.state_dict().keys() == eager.state_dict().keys()
    for seed in range(3):
        assert_same_detections(
            run_inference(model, [make_synthetic_input(seed)]),
            run_inference(eager, [make_synthetic_input(seed)]),
        )
    assert count_graphs() == 2


def test_failed_compilation_logs_one_warning_and_runs_eagerly(monkeypatch, logged_warnings):
    def raise_compiler_error(graph, inputs):
        raise OSError("no compiler\nsecond line")

    monkeypatch.setattr(compilation, "BACKEND", raise_compiler_error)
    model = build_small_model(overrides=COMPILE_OVERRIDES)
    for seed in range(2):
        batch = [make_synthetic_input(seed)]
        assert_same_detections(
            run_inference(model, batch), run_inference(copy_without_compilation(model), batch)
        )
    assert logged_warnings == [
        "torch.compile failed, so the model runs eagerly: OSError: no compiler"
    ]


def test_other_meta_architecture_warns_and_runs_eagerly(logged_warnings):
    compilation.warn_not_compiled.cache_clear()
    build_small_model(overrides={**COMPILE_OVERRIDES, "MODEL.META_ARCHITECTURE": "GeneralizedRCNN"})
    assert "GeneralizedRCNN runs eagerly" in logged_warnings[0]
