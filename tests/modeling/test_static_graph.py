import copy
import warnings

import pytest
import torch
from detectron2.utils.events import EventStorage
from torch._subclasses import FakeTensorMode

from erpn_d2.engine.optimization import TrainingStep
from erpn_d2.inference.mixed_precision import cast_weights_to_half
from erpn_d2.layers.fused_bn import FusedBNConv2d
from erpn_d2.modeling.meta_arch.batching import collate_training_batch, round_up_to_bucket
from erpn_d2.modeling.meta_arch.static_graph import compute_losses, predict_padded
from erpn_d2.modeling.sampling import draw_uniform
from tests.dispatch import count_dispatches
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    build_small_model,
    make_input,
    make_random_image,
    make_synthetic_input,
    run_inference,
)


def copy_without_static_graph(model):
    """Return a copy whose forward hook selects `GeneralizedRCNN`'s code and Detectron2's losses."""
    hooked = copy.deepcopy(model)
    hooked.roi_heads.register_forward_hook(lambda *_: None)
    assert model.get_collate_function() and not hooked.get_collate_function()
    return hooked


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False},
        {
            "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "giou",
            "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 2.0,
        },
        {
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 400,
            "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        },
    ],
    ids=["preset", "class-specific boxes", "weighted giou", "padded RoIs"],
)
def test_losses_gradients_and_scalars_equal_detectron2(device, overrides):
    model = build_small_model(
        device=device, overrides={"MODEL.RPN.POST_NMS_TOPK_TRAIN": 50, **overrides}
    )
    empty_input = make_input(make_random_image(90, 90), [])
    batch, results = [make_synthetic_input(0), make_synthetic_input(1, 80, 140), empty_input], []
    for variant in model, copy_without_static_graph(model):
        with EventStorage(5) as storage, torch.backends.cudnn.flags(True, allow_tf32=False):
            losses = variant(batch)
            sum(losses.values()).backward()
        gradients = [p.grad for p in variant.roi_heads.box_predictor.parameters()]
        results.append((losses, gradients, {k: v[0] for k, v in storage.latest().items()}))
    assert results[0][2]["roi_head/num_fg_samples"] > 0
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_outputs_equal_detectron2_postprocessing():
    model = build_small_model().eval()
    batch = [
        {"image": make_synthetic_input(0)["image"], "height": 200, "width": 300},
        make_synthetic_input(1, 80, 140),
    ]
    with torch.no_grad():
        pairs = zip(model(batch), copy_without_static_graph(model)(batch), strict=True)
    for actual, expected in pairs:
        for key in "instances", "proposals":
            assert actual[key].image_size == expected[key].image_size
            fields = [
                {name: getattr(x, "tensor", x) for name, x in output[key].get_fields().items()}
                for output in (actual, expected)
            ]
            torch.testing.assert_close(*fields, atol=1e-3, rtol=0)


# The count is highest where the feature maps are so large that every frozen norm is fused.
@pytest.mark.parametrize(("batch_size", "is_fused"), [(2, False), (9, True)])
def test_training_step_has_one_sync_and_at_most_1400_operations(
    device, batch_size, is_fused, monkeypatch
):
    monkeypatch.setattr(FusedBNConv2d, "_has_small_output", lambda *_: not is_fused)
    model = build_small_model(device=device, overrides={"SOLVER.MAX_ITER": 1000})
    parameters = [p for p in model.parameters() if p.requires_grad]
    step = TrainingStep(model, torch.optim.SGD(parameters, 1e-4, 0.9), mixed_precision=False)
    batch = [make_synthetic_input(seed, 96 - seed % 3, 96) for seed in range(batch_size)]
    with EventStorage(1):  # this iteration also collects the SVM's samples
        step(batch[:1])
        step(model.get_collate_function()(batch[:1]))
        inputs = batch if device == "cpu" else model.get_collate_function()(batch)
        with count_dispatches() as counter:
            step(inputs)
    assert model.proposal_generator.refiner.fitter.bank.images_seen == 2 + batch_size
    assert counter.sync_count == 1
    assert counter.operation_count <= 1400


def test_inference_batch_has_one_sync(device):
    model = build_small_model(device=device)
    batch = [make_synthetic_input(seed) for seed in range(3)]
    run_inference(model, batch)
    with count_dispatches() as counter:
        run_inference(model, batch)
    assert counter.sync_count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
def test_cuda_sync_debug_mode_reports_one_sync(preset):
    model = build_small_model(preset, "cuda", {"SOLVER.MAX_ITER": 1000})
    parameters = [p for p in model.parameters() if p.requires_grad]
    step = TrainingStep(model, torch.optim.SGD(parameters, 1e-4, 0.9), mixed_precision=True)
    records = [make_synthetic_input(0), make_synthetic_input(1)]
    batch = model.get_collate_function()(records).pin_memory()
    for run in lambda: step(batch), lambda: run_inference(model, records):
        with EventStorage(1):
            run()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                run()
                torch.cuda.set_sync_debug_mode("default")
        syncs = [w for w in caught if "called a synchronizing" in str(w.message)]
        assert len(syncs) == 1, [(w.filename, w.lineno) for w in syncs]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
@pytest.mark.parametrize("mixed_precision", [False, True])
def test_fake_cuda_tensors_reveal_no_device_mismatch_or_data_dependent_shape(
    preset, mixed_precision, request
):
    torch.set_autocast_enabled("cuda", mixed_precision)  # `torch.autocast` would need a GPU
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    model = build_small_model(preset).requires_grad_(False)
    head_dtypes, hook = [], model.roi_heads.box_head.register_forward_hook
    hook(lambda module, inputs, output: head_dtypes.append(output.dtype))
    if mixed_precision:
        cast_weights_to_half(model)
    batch = collate_training_batch(
        [make_synthetic_input(0), make_synthetic_input(1)], 0, use_buckets=True
    )
    with FakeTensorMode(), torch.no_grad():  # it has no shape environment, so `nonzero` raises

        def make_fake(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")

        for module in model.modules():
            for tensors in module._parameters, module._buffers:
                tensors.update({name: make_fake(x) for name, x in tensors.items() if x is not None})
        inputs = [make_fake(x) for x in (batch.images, batch.sizes_wh, batch.targets)]
        key = torch.zeros((), dtype=torch.long, device="cuda:0")
        predictions = predict_padded(model.eval(), *inputs[:2])
        outputs = compute_losses(model.train(), *inputs, key, True)
    assert predictions.detections.boxes.shape == (2, 100, 4)
    tensors = [*predictions.get_tensors(), *outputs.losses.values(), outputs.statistics]
    assert all(x.is_cuda for x in [*tensors, *outputs.first_stage.samples.values()])
    assert all(x.dtype == torch.float32 for x in tensors if x.is_floating_point())
    assert set(head_dtypes) == {torch.float16 if mixed_precision else torch.float32}


def test_buckets_are_few_and_add_little_padding():
    lengths = range(256, 1334)
    assert len({round_up_to_bucket(length) for length in lengths}) == 20
    assert all(length <= round_up_to_bucket(length) <= 1.125 * length for length in lengths)


def test_collation_preserves_pixels_and_boxes():
    records = [
        make_synthetic_input(0, 40, 70),
        make_input(make_random_image(50, 33), []),
        make_synthetic_input(1, 45, 45),
    ]
    batch = collate_training_batch(records, 0, use_buckets=True)
    assert (batch.images.shape, batch.targets.shape) == ((3, 3, 64, 96), (3, 64, 5))
    for record, image, targets in zip(records, batch.images, batch.targets, strict=True):
        (height, width), count = record["image"].shape[1:], len(record["instances"])
        assert torch.equal(image[:, :height, :width], record["image"].float())
        assert torch.equal(targets[:count, :4], record["instances"].gt_boxes.tensor)
        assert torch.equal(targets[:count, 4].long(), record["instances"].gt_classes)
        assert not targets[count:].any()


def test_random_draws_are_uniform_independent_and_unaffected_by_padding(device):
    def draw_values(key, seed=0, stream=0, column_count=20_000):
        return draw_uniform(torch.tensor(key, device=device), seed, stream, 2, column_count).cpu()

    values = torch.cat(
        [
            draw_values(7),
            draw_values(2**32 - 1),
            draw_values(7, seed=10**6),
            draw_values(7, stream=1),
        ]
    )
    assert values.min() >= 0 and values.max() < 1
    assert (values.histc(10, 0, 1) / values.numel() - 0.1).abs().max() < 0.005
    series = torch.cat([values[:, 1:], values[:, :-1]])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 0.04
    assert torch.equal(draw_values(7, column_count=50), values[:2, :50])


@pytest.mark.parametrize("meta_architecture", ["RCNNWithProposals", "ProposalNetwork"])
def test_training_without_instances_raises(meta_architecture):
    model = build_small_model(overrides={"MODEL.META_ARCHITECTURE": meta_architecture})
    with EventStorage(), pytest.raises(ValueError, match='must have "instances"'):
        model([{"image": make_random_image(64, 64)}])
