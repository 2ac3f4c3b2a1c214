import numpy as np
import pytest

from erpn_d2.config import auto_config, heuristics
from erpn_d2.config.loading import load_config
from erpn_d2.config.overrides import apply_overrides
from erpn_d2.data import DatasetSummary
from erpn_d2.data.splits import RegisteredSplits, SplitSpec
from erpn_d2.engine.configs import PRESETS

DEFAULT_PRESETS = ["erpn_R_18.yaml", "erpn_R_18.py"]


def make_summary(image_count=292, box_size=100, image_size=(640, 480)):
    """One box per image, in five classes."""
    box_sizes, image_sizes = (
        np.full((image_count, 2), box_size),
        np.tile(image_size, (image_count, 1)),
    )
    classes = np.arange(image_count) % 5
    return DatasetSummary(
        image_count, image_count, {}, 0, 0, 1, box_sizes, image_sizes, classes, []
    )


def configure(source, *overrides, max_iter=None, summary=None):
    config, summary = load_config(source), summary or make_summary()
    apply_overrides(config, overrides, max_iter, "cpu")
    auto_config.configure_device(config)
    spec = SplitSpec("data", "train", "val", [])
    splits = RegisteredSplits(spec, list("abc"), "data_train", "data_val", summary, summary, [])
    auto_config.configure_training(config, splits)
    return config


def write_user_yaml(directory, text):
    (directory / "user.yaml").write_text(f"_BASE_: {PRESETS / 'erpn_R_18.yaml'}\n{text}")
    return directory / "user.yaml"


@pytest.mark.parametrize(
    "source", [*DEFAULT_PRESETS, "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"]
)
def test_builtin_configs_get_same_schedule(source):
    config = configure(source)
    assert (config.num_classes, config.max_iter, config.batch_size) == (3, 600, 2)
    assert (config.learning_rate, config.min_size_train, config.min_size_test) == (
        0.001,
        (320,),
        320,
    )
    assert config.warmup_fraction == pytest.approx(1 / 6)
    assert config.lr_schedule == "WarmupCosineLR"


def test_explicit_yaml_schedule_is_kept_and_rescaled_with_max_iter(tmp_path):
    text = "SOLVER: {BASE_LR: 0.02, MAX_ITER: 1000, WARMUP_ITERS: 50, STEPS: [900]}"
    path = write_user_yaml(tmp_path, text)
    solver = configure(path, "SOLVER.MAX_ITER", "100").cfg.SOLVER
    assert (solver.BASE_LR, solver.WARMUP_ITERS, solver.STEPS) == (0.02, 5, (90,))
    solver = configure(path, "SOLVER.STEPS", "70", max_iter=100).cfg.SOLVER
    assert (solver.WARMUP_ITERS, solver.STEPS) == (5, (70,))


def test_invalid_user_yaml_error_names_key(tmp_path):
    with pytest.raises(ValueError, match="NUM_CLASSES is 80, but the dataset has 3"):
        configure(write_user_yaml(tmp_path, "MODEL: {ROI_HEADS: {NUM_CLASSES: 80}}"))
    with pytest.raises(ValueError, match=r"user.yaml.*SOLVER.BASE_RL"):
        configure(write_user_yaml(tmp_path, "SOLVER: {BASE_RL: 0.1}"))


def test_changed_lazy_values_are_explicit(tmp_path):
    (tmp_path / "user.py").write_text(
        "from detectron2.config import LazyConfig\n"
        f"globals().update(LazyConfig.load({str(PRESETS / 'erpn_R_18.py')!r}))\n"
        "train.max_iter = 123\n"
    )
    config = configure(tmp_path / "user.py")
    assert (config.max_iter, config.batch_size, config.num_classes) == (123, 16, 3)


def test_explicit_training_size_applies_to_testing():
    config = configure(None, "INPUT.MIN_SIZE_TRAIN", "(384, 420)")
    assert (config.min_size_test, config.max_size_train, config.max_size_test) == (420, 700, 700)


def test_low_preset_learning_rate_is_not_increased():
    assert configure("paper/erpn_VGG16.yaml").learning_rate == 0.002


@pytest.mark.parametrize("source", DEFAULT_PRESETS)
def test_topk_limits_increase_for_crowded_images(source):
    config = configure(source)
    assert auto_config.configure_topk_limits(config, 1000) == []
    assert all(config.get_value(s) > 1000 for s in heuristics.compute_min_topk_limits(1000))


def test_explicit_topk_limit_is_kept_with_warning():
    config = configure(None, "TEST.DETECTIONS_PER_IMAGE", "50")
    (warning,) = auto_config.configure_topk_limits(config, 1000)
    assert config.detections_per_image == 50 and "TEST.DETECTIONS_PER_IMAGE" in warning


@pytest.mark.parametrize("is_gpu", [False, True])
def test_heuristics_depend_on_dataset(is_gpu):
    assert heuristics.select_max_iter(is_gpu, 30, 2) < heuristics.select_max_iter(is_gpu, 5000, 2)
    edge_for_large_boxes, edge_for_tiny_boxes = (
        heuristics.select_short_edge(is_gpu, make_summary(box_size=size, image_size=(2000, 1500)))
        for size in (400, 12)
    )
    assert edge_for_large_boxes < edge_for_tiny_boxes <= 1500
    assert heuristics.select_batch_size(is_gpu, 3) % 3 == 0


def test_small_images_are_upscaled_exactly_twice():
    for edge in range(20, 160):
        summary = make_summary(box_size=10, image_size=(edge, edge))
        assert heuristics.select_short_edge(False, summary) == 2 * edge


def select_strides(*overrides, source="erpn_R_18.yaml", tiny_class_count=2):
    summary = make_summary(image_size=(4000, 3000))  # resized to 800, so 100 pixels become 27
    summary.box_sizes_wh[summary.box_classes < tiny_class_count] = 30
    # An explicit size prevents slicing, which would enlarge the objects instead.
    config = configure(source, "INPUT.MIN_SIZE_TEST", 800, *overrides, summary=summary)
    return config.fuse_stride, config.out_stride


def test_tiny_classes_select_fine_stride_unless_explicit():
    assert select_strides() == (4, 4)
    assert select_strides(tiny_class_count=1) == (8, 8)
    assert select_strides("INPUT.MIN_SIZE_TEST", 1500) == (8, 8)
    assert select_strides("INPUT.MIN_SIZE_TEST", 1500, "INPUT.MAX_SIZE_TRAIN", 1000) == (4, 4)
    assert select_strides("MODEL.DFPN.OUT_STRIDE", 8) == (8, 8)
    assert select_strides(source="compositions/erpn_on_fpn.yaml") == (8, 8)


def test_fine_tuning_keeps_source_run_stride(tmp_path):
    (tmp_path / "model_final.pth").touch()
    assert select_strides("MODEL.WEIGHTS", tmp_path) == (8, 8)
    source_config = configure(None, "MODEL.DFPN.FUSE_STRIDE", 4, "MODEL.DFPN.OUT_STRIDE", 4)
    (tmp_path / "config.yaml").write_text(source_config.dump())
    (tmp_path / "run.json").touch()
    assert select_strides("MODEL.WEIGHTS", tmp_path, tiny_class_count=0) == (4, 4)
