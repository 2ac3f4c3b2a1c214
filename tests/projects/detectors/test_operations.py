"""The operation that sets each detector apart, against a reference or a worked example."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from sklearn.svm import SVC
from torch import nn
from torch.testing import assert_close
from torchvision.models import DenseNet
from torchvision.models.detection.ssd import SSD

from projects.detectors.dsod.modeling import DenseBlock, DensePredictionLevel
from projects.detectors.dssd.modeling import DeconvolutionModule
from projects.detectors.ion.modeling import FourDirectionIRNN, L2Rescale
from projects.detectors.mr_cnn.modeling import REGIONS, RegionPooler
from projects.detectors.ohem.modeling import select_hard_examples
from projects.detectors.r_cnn.classifier import ClassSVMs
from projects.detectors.r_cnn.modeling import warp_crops
from projects.detectors.r_fcn.modeling import average_score_maps
from projects.detectors.spp_net.modeling import PyramidPooler
from projects.detectors.yolo.modeling import compute_losses
from tests.helpers import make_input, make_random_image, make_synthetic_input
from tests.projects.detectors.helpers import build_detector


def make_boxes(*rows):
    return Boxes(torch.tensor(rows, dtype=torch.float32))


def test_hyper_feature_concatenates_pooled_and_deconvolved_levels():
    backbone = build_detector("hypernet").backbone
    images = 100 * torch.randn(1, 3, 64, 96)  # large enough for the normalization to matter
    levels, deconvolution = backbone.bottom_up(images), backbone.resamplers[2]
    # A deconvolution whose kernel size is its stride is a 1x1 convolution and a pixel shuffle.
    weight = deconvolution.weight.flatten(1).T[..., None, None]
    deep = F.pixel_shuffle(F.conv2d(levels["res5"], weight), 4) + deconvolution.bias[:, None, None]
    inputs = F.max_pool2d(levels["res2"], 2), levels["res3"], deep
    outputs = backbone(images)["hyper"].split(42, dim=1)
    for x, compressor, output in zip(inputs, backbone.compressors, outputs, strict=True):
        x = compressor(x)
        square_sums = F.pad(x**2, (0, 0, 0, 0, 2, 2)).unfold(1, 5, 1).sum(-1)
        assert_close(output, x / (1 + 1e-4 / 5 * square_sums) ** 0.75, atol=1e-3, rtol=1e-3)


def test_irnn_accumulates_in_four_directions():
    irnn = FourDirectionIRNN(1, 1)
    for name, parameter in irnn.named_parameters():
        if "weight_hh" not in name:
            nn.init.constant_(parameter, "weight" in name)
    right, left, down, up = irnn(torch.tensor([[[[1.0, -3, 2], [4, 1, -1]]]]))[0].tolist()
    assert right == [[1, 0, 2], [4, 5, 4]]
    assert left == [[1, 0, 2], [5, 1, 0]]
    assert down == [[1, 0, 2], [5, 1, 1]]
    assert up == [[5, 0, 2], [4, 1, 0]]


def test_l2_rescale_normalizes_each_roi_as_a_whole():
    x = torch.tensor([[3.0, 4, 0, 0], [0, 0, 0, 50]]).view(2, 1, 2, 2)
    assert_close(L2Rescale(1, 2)(x).flatten(1), torch.tensor([[1.2, 1.6, 0, 0], [0, 0, 0, 2]]))


def test_regions_have_the_published_extents_and_rings_are_hollow():
    coordinates = torch.arange(200.0)
    # The maxima of these channels are a region's left, top, right and bottom edges.
    x, y = torch.meshgrid(coordinates, coordinates, indexing="xy")
    features, extents, masked_counts = torch.stack([200 - x, 200 - y, x, y])[None], [], []
    for region in REGIONS:
        pooler = RegionPooler(10, ShapeSpec(stride=1), region)
        pooled = pooler([features], [make_boxes([60, 80, 140, 120])])[0]
        left, top, right, bottom = pooled.amax((1, 2)).tolist()
        extents.append([200 - left, 200 - top, right, bottom])
        masked_counts.append(int((pooled[0] == 0).sum()))
    assert extents == [
        [60, 80, 140, 120],
        [60, 80, 100, 120],
        [100, 80, 140, 120],
        [60, 80, 140, 100],
        [60, 100, 140, 120],
        [80, 90, 120, 110],
        [68, 84, 132, 116],
        [60, 80, 140, 120],
        [40, 70, 160, 130],
        [28, 64, 172, 136],
    ]
    assert masked_counts[:7] == [0, 0, 0, 0, 0, 0, 16]
    assert masked_counts[8:] == [36, 36]


def test_mr_cnn_regresses_twice_and_both_passes_vote():
    heads = build_detector("mr_cnn", overrides={"MODEL.ROI_HEADS.NUM_CLASSES": 1}).roi_heads.eval()
    for parameter in heads.box_predictor.parameters():
        nn.init.zeros_(parameter)
    heads.box_predictor.bbox_pred.bias.data[0] = 1  # a shift by a tenth of the width
    proposals = Instances(
        (200, 200), proposal_boxes=make_boxes([0, 0, 100, 50]), objectness_logits=torch.zeros(1)
    )
    with torch.no_grad():
        (detections,), _ = heads(None, {"p4": torch.rand(1, 128, 13, 13)}, [proposals])
    assert_close(detections.pred_boxes.tensor, torch.tensor([[15.0, 0, 115, 50]]))


def test_pyramid_pooling_equals_adaptive_max_pooling_of_the_crop():
    features = torch.randn(1, 3, 20, 30)
    pooled = PyramidPooler(ShapeSpec(channels=3, stride=4))(
        [features], [make_boxes([8, 4, 48, 56])]
    )
    crop = features[:, :, 1:15, 2:13]
    expected = torch.cat([F.adaptive_max_pool2d(crop, n).flatten(2) for n in (1, 2, 3, 6)], dim=2)
    assert torch.equal(pooled[..., 0], expected)


def test_each_bin_reads_its_own_score_map():
    score_maps = torch.zeros(1, 8, 12, 12)  # two outputs of 2x2 bins
    score_maps[0, 1, :6, 6:] = 8  # the first output's top right map, in the top right quadrant
    score_maps[0, 6, :6, 6:] = 8  # the second output's bottom left map, in that same quadrant
    boxes = make_boxes([0, 0, 24, 24], [12, -12, 36, 12], [0, 12, 12, 24])
    expected = torch.tensor([[2.0, 0], [0, 2], [0, 0]])
    assert_close(average_score_maps(score_maps, [boxes], 2, stride=2), expected)


def test_hard_examples_are_the_highest_losses_after_nms():
    boxes = make_boxes([0, 0, 10, 10], [0, 0, 10, 11], [20, 0, 30, 10], [40, 0, 50, 10]).tensor
    assert select_hard_examples(boxes, torch.tensor([4.0, 5, 1, 2]), 2).tolist() == [1, 3]


@pytest.mark.parametrize("is_class_agnostic", [True, False])
def test_ohem_trains_on_the_roi_with_the_highest_fast_rcnn_loss(is_class_agnostic):
    overrides = {
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 1,
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": is_class_agnostic,
    }
    heads = build_detector("ohem", overrides=overrides).roi_heads
    nn.init.normal_(heads.box_predictor.bbox_pred.weight, std=0.05)
    features = {"dfpn": torch.rand(1, 128, 12, 12)}
    boxes = make_boxes([12, 10, 50, 44], [60, 60, 90, 90], [5, 14, 48, 52], [0, 50, 40, 90])
    proposals = [Instances((96, 96), proposal_boxes=boxes, objectness_logits=torch.zeros(4))]
    targets = [make_input(torch.zeros(3, 96, 96), [10, 10, 50, 50], [2])["instances"]]
    with EventStorage():
        (rois,) = heads.label_and_sample_proposals(proposals, targets)
        assert rois.gt_classes.tolist() == [2, 3, 2, 3, 2]
        pooled = heads.box_pooler([features["dfpn"]], [rois.proposal_boxes])
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        expected = torch.stack(
            [
                sum(heads.box_predictor.losses((logits[[i]], deltas[[i]]), [rois[i]]).values())
                for i in range(len(rois))
            ]
        )
        assert_close(heads.compute_roi_losses(logits, deltas, rois), expected)
        assert_close(sum(heads(None, features, proposals, targets)[1].values()), expected.max())


def test_warped_crop_has_the_published_context():
    image = torch.rand(1, 3, 250, 480)
    (crop,) = warp_crops(image, [make_boxes([40, 20, 430, 215])], 227)  # 390 x 195 pixels
    assert_close(crop, F.avg_pool2d(image[0, :, 4:231, 8:462], (1, 2)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("labels", [(0, 1, 2, 3), (1, 3)])
def test_class_svms_agree_with_scikit_learn_after_reloading(labels):
    y = torch.tensor(labels).repeat(80 // len(labels))
    samples = F.normalize(F.one_hot(y, 4) + 0.3 * torch.randn(len(y), 4))
    fitted, loaded = ClassSVMs(4, 4, 160), ClassSVMs(4, 4, 160)
    fitted.add_samples(samples, y)
    svm = fitted.fit()
    loaded.load_state_dict(fitted.state_dict())
    values = loaded(samples)
    for label in range(4):
        if label in labels:
            expected = SVC(**svm.best_params_).fit(samples, y == label).decision_function(samples)
            assert np.corrcoef(values[:, label], expected)[0, 1] > 0.99
        else:
            assert (values[:, label] == -math.inf).all()


def test_r_cnn_scores_with_the_svms_after_the_last_iteration():
    model = build_detector("r_cnn", overrides={"MODEL.ERPN.SVM.ENABLED": False})
    svms = model.roi_heads.box_predictor.svm_head
    with EventStorage(3), torch.no_grad():
        model([make_synthetic_input(0)])
        svms.coefficients.zero_()
        svms.intercepts.copy_(torch.tensor([-9, 0.5, -9, 9]))
        instances = model.eval()([make_synthetic_input(0)])[0]["instances"]
    assert instances.pred_classes[0] == 1
    assert instances.scores[0] == pytest.approx(1 / (1 + math.exp(-2)))


def test_ssd_equals_torchvisions_with_shifted_labels():
    model = build_detector("ssd")
    reference = SSD(
        model.backbone,
        model.anchor_generator,
        (96, 96),
        4,
        [0.485, 0.456, 0.406],
        [0.229, 0.224, 0.225],
        model.head,
        score_thresh=0,
        detections_per_img=100,
    )
    image, boxes = make_random_image(60, 80), torch.tensor([[10.0, 10, 50, 40]])
    losses = reference([image / 255], [{"boxes": boxes, "labels": torch.tensor([1])}])
    assert_close(sum(model([make_input(image, boxes, [0])]).values()), sum(losses.values()))
    (expected,) = reference.eval()([image / 255])
    instances = model.eval()([{"image": image, "height": 120, "width": 160}])[0]["instances"]
    assert_close(instances.pred_boxes.tensor[0], 2 * expected["boxes"][0], atol=0.01, rtol=0)
    assert instances.pred_classes[0] == expected["labels"][0] - 1


def test_deconvolution_module_multiplies_its_paths_at_an_odd_size():
    module = DeconvolutionModule(1, 1, 8)
    module.lateral = module.top_down = nn.Identity()
    nn.init.ones_(module.deconvolution.weight)
    nn.init.zeros_(module.deconvolution.bias)
    output = module(torch.tensor([[[[1.0, 2, 3]]]]), torch.tensor([[[[10.0, -1]]]]))
    assert output[0, 0].tolist() == [[10, 20, 0]]


def test_dssd_finest_level_depends_on_the_coarsest():
    backbone = build_detector("dssd").backbone
    backbone(torch.randn(1, 3, 136, 136))["p3"].sum().backward()
    assert backbone.extras[-1][1].weight.grad.any()


def test_dense_block_equals_torchvisions_connectivity():
    block, x = DenseBlock(8).eval(), torch.randn(1, 8, 5, 5)
    reference = DenseNet(24, (4,), 8, bn_size=2).features.denseblock1
    for layer, reference_layer in zip(block.layers, reference.values(), strict=True):
        reference_layer.norm1 = reference_layer.relu1 = nn.Identity()
        reference_layer.norm2 = reference_layer.relu2 = nn.Identity()
        reference_layer.conv1, reference_layer.conv2 = layer
    assert_close(block(x), block.transition(reference(x)))


def test_dense_prediction_level_reuses_the_pooled_finer_level():
    level = DensePredictionLevel(1, learned=nn.AvgPool2d(2, ceil_mode=True))
    level.reused[1] = nn.Identity()
    assert level(torch.tensor([[[[1.0, 3, 5]]]])).flatten().tolist() == [2, 5, 3, 5]


def test_yolo_loss_of_a_worked_example():
    # With a stride of 10, a size code of 0.5 is 17.5 pixels. Both centers are in the second cell.
    boxes = [[6.25, -3.75, 23.75, 13.75], [10, 0, 18, 8]]
    gt_instances = make_input(torch.zeros(3, 10, 20), boxes, [1, 0])["instances"]
    empty_cell = [[0, 0, 0, 0, 0.2], [0, 0, 0, 0, 0.4]]
    object_cell = [[0.5, 0.5, 0.1, 0.1, 0.6], [0.5, 0.5, 0.5, 0.4, 0.9]]  # IoUs of 0.0016 and 0.64
    class_probs = torch.tensor([[[0.9, 0.1], [0.3, 0.7]]])
    losses = compute_losses(
        torch.tensor([[empty_cell, object_cell]]), class_probs, gt_instances, 10
    )
    assert {name: float(loss) for name, loss in losses.items()} == pytest.approx(
        {
            "loss_box": 5 * 0.1**2,
            "loss_object": (0.9 - 0.64) ** 2,
            "loss_no_object": 0.5 * (0.2**2 + 0.4**2 + 0.6**2),
            "loss_cls": 2 * 0.3**2,
        },
        abs=1e-5,
    )
