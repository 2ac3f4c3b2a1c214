from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetMapper
from detectron2.modeling import build_model
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.solver import LRMultiplier, build_lr_scheduler, build_optimizer
from detectron2.utils.events import EventStorage

import erpn_d2
from erpn_d2.config.loading import load_config, open_stored_config
from erpn_d2.modeling import DFPN, ClassShortcut, FeatureStride, TimmTrunk, VGG16Trunk
from tests.helpers import (
    CONFIGS,
    PAPER,
    RECOMMENDED,
    assert_same_outputs,
    load_yaml_preset,
    make_synthetic_input,
    run_inference,
    run_training_steps,
)

PRESETS = sorted(
    str(path.relative_to(CONFIGS).with_suffix(""))
    for path in CONFIGS.rglob("*.yaml")
    if not path.name.startswith("Base") and path.parent.name != "compositions"
)
YAML_OVERRIDES = {
    "DATASETS.TRAIN": ("synthetic_train",),
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "SOLVER.MAX_ITER": 1,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
}
LAZY_OVERRIDES = [
    "dataloader.train.dataset.names=synthetic_train",
    "dataloader.train.mapper.augmentations.0.short_edge_length=64",
    "train.max_iter=1",
    "model.roi_heads.box_predictor.test_score_thresh=0.0",
]
TIMM_NAME = "mobilenetv3_large_100"


@pytest.fixture(autouse=True)
def isolate_discarded_random_draws(monkeypatch):
    """Keep two constructors from advancing the RNG, because the two config formats differ in them.

    A YAML config builds the class shortcut, which zeroes its random weights, before the box head.
    It also builds Detectron2's predictor before replacing it.
    """
    for cls in ClassShortcut, FastRCNNOutputLayers:
        monkeypatch.setattr(cls, "__init__", torch.random.fork_rng(devices=[])(cls.__init__))


def load_lazy_preset(preset, overrides=()):
    return LazyConfig.apply_overrides(
        LazyConfig.load(str(CONFIGS / f"{preset}.py")), list(overrides)
    )


def flatten_attributes(value, path=""):
    """Return the class names and the public non-tensor attributes under `value`, by path."""
    if isinstance(value, torch.Tensor):
        return {}
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, Sequence) and not isinstance(value, str):
        children = enumerate(value)
    elif hasattr(value, "__dict__"):
        children = [(k, v) for k, v in vars(value).items() if k[0] != "_" or k == "_modules"]
        children.append(("class", type(value).__name__))
    else:
        return {path: value}
    attributes = {}
    for key, child in children:
        attributes |= flatten_attributes(child, f"{path}.{key}")
    return attributes


def assert_same_model(yaml_cfg, lazy_cfg):
    """Compare modules, settings, initial weights, one training iteration and the detections."""
    torch.manual_seed(0)
    expected = build_model(yaml_cfg)
    torch.manual_seed(0)
    actual = instantiate(lazy_cfg.model)
    assert repr(actual) == repr(expected)
    assert flatten_attributes(actual) == flatten_attributes(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)

    batch = [make_synthetic_input(0, 64, 80), make_synthetic_input(1, 64, 80)]
    losses, outputs = [], []
    for model in actual, expected:
        torch.manual_seed(0)
        run_training_steps(model, [batch], lr=1e-5)
        with EventStorage(1), torch.no_grad():
            losses.append(model(batch))
        outputs.append(run_inference(model, [make_synthetic_input(2, 64, 80)]))
    torch.testing.assert_close(*losses, atol=0, rtol=0)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert_same_outputs(*outputs)


def test_all_presets_are_collected():
    assert len(PRESETS) == 8


@pytest.mark.parametrize("preset", PRESETS)
def test_lazy_model_equals_yaml_model(synthetic_dataset, preset):
    cfg, lazy = load_yaml_preset(preset, YAML_OVERRIDES), load_lazy_preset(preset, LAZY_OVERRIDES)
    if cfg.MODEL.WEIGHTS == "imagenet:":  # a timm model; a tiny one builds faster
        bottom_up = lazy.model.backbone.bottom_up
        assert bottom_up.name == cfg.MODEL.TIMM.NAME
        bottom_up.name = cfg.MODEL.TIMM.NAME = "test_vit"
    assert_same_model(cfg, lazy)


def test_lazy_model_builds_with_any_augmentation_list(tmp_path):
    lazy = load_lazy_preset(RECOMMENDED)
    lazy.dataloader.train.mapper.augmentations.pop(0)
    (tmp_path / "config.yaml").write_text(load_config(lazy).dump())
    config = open_stored_config(tmp_path / "config.yaml")
    config.device = "meta"
    with torch.device("meta"):
        model = config.build_model()
    assert model.proposal_generator.anchor_generator.box_sizes.short_edges == [0]


@pytest.mark.parametrize("preset", PRESETS)
def test_lazy_loaders_and_options_equal_yaml(preset):
    cfg, lazy = load_yaml_preset(preset), load_lazy_preset(preset)
    train_loader, test_loader = lazy.dataloader.train, lazy.dataloader.test
    # With a single size, this is equivalent to the default, "range".
    test_loader.mapper.augmentations[0].sample_style = "choice"
    for loader, is_train in (train_loader, True), (test_loader, False):
        expected_mapper = DatasetMapper(cfg, is_train)
        assert flatten_attributes(instantiate(loader.mapper)) == flatten_attributes(expected_mapper)
        assert loader.num_workers == cfg.DATALOADER.NUM_WORKERS
    assert tuple(train_loader.dataset.names) == cfg.DATASETS.TRAIN
    assert (test_loader.dataset.names,) == cfg.DATASETS.TEST
    assert train_loader.total_batch_size == cfg.SOLVER.IMS_PER_BATCH
    assert lazy.model.roi_heads.box_predictor.test_score_thresh == (
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    )
    assert lazy.train == {
        "output_dir": cfg.OUTPUT_DIR,
        "init_checkpoint": cfg.MODEL.WEIGHTS,
        "max_iter": cfg.SOLVER.MAX_ITER,
        "device": get_cfg().MODEL.DEVICE,
        "seed": cfg.SEED,
        "amp": {"enabled": cfg.SOLVER.AMP.ENABLED},
        "ddp": {"broadcast_buffers": False},
        "checkpointer": {"period": cfg.SOLVER.CHECKPOINT_PERIOD},
        "eval_period": cfg.TEST.EVAL_PERIOD,
        "log_period": 20,
    }


@pytest.mark.parametrize("preset", PRESETS)
def test_lazy_optimizer_and_schedule_equal_yaml(preset):
    cfg, lazy = load_yaml_preset(preset), load_lazy_preset(preset)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.BatchNorm2d(1))
    lazy.optimizer.params.model = model
    optimizers = instantiate(lazy.optimizer), build_optimizer(cfg, model)
    keys = "lr", "momentum", "nesterov", "weight_decay"
    actual, expected = (
        {id(p): [group[k] for k in keys] for group in x.param_groups for p in group["params"]}
        for x in optimizers
    )
    assert actual == expected

    schedulers = (
        LRMultiplier(optimizers[0], instantiate(lazy.lr_multiplier), lazy.train.max_iter),
        build_lr_scheduler(cfg, optimizers[1]),
    )
    boundaries = 1, cfg.SOLVER.WARMUP_ITERS, *cfg.SOLVER.STEPS, cfg.SOLVER.MAX_ITER - 1
    for iteration in (boundary + offset for boundary in boundaries for offset in (-1, 0)):
        for scheduler in schedulers:
            scheduler.last_epoch = iteration
        assert schedulers[0].get_lr()[0] == pytest.approx(schedulers[1].get_lr()[0])


OVERRIDE_CASES = {
    "stride": (
        RECOMMENDED,
        {"MODEL.DFPN.FUSE_STRIDE": 4, "MODEL.DFPN.OUT_STRIDE": 4},
        ["model.backbone.fuse_stride=4", "model.backbone.out_stride=4"],
    ),
    "concatenated channels": (
        RECOMMENDED,
        {"MODEL.DFPN.OUT_CHANNELS": 0, "MODEL.DFPN.IN_FEATURES": ["res2", "res4"]},
        ["model.backbone.out_channels=0", "model.backbone.in_features=[res2,res4]"],
    ),
    "depth": (RECOMMENDED, {"MODEL.RESNETS.DEPTH": 50}, ["model.backbone.bottom_up.depth=50"]),
    "timm backbone": (
        RECOMMENDED,
        {"MODEL.DFPN.TRUNK": "TimmTrunk", "MODEL.TIMM.NAME": TIMM_NAME},
        [f"model.backbone.bottom_up={{_target_:erpn_d2.modeling.TimmTrunk,name:{TIMM_NAME}}}"],
    ),
    "paper preset": (
        PAPER,
        {
            "MODEL.DFPN.LEVEL_CHANNELS": 16,
            "MODEL.DFPN.OUT_STRIDE": 16,
            "MODEL.RPN.CONV_DIMS": [-1],
            "MODEL.ERPN.SCALED_ANCHORS.SCALES": [[150, 300], [50, 100]],
            "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
            "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
        },
        [
            "model.backbone.level_channels=16",
            "model.backbone.out_stride=16",
            "model.proposal_generator.head.conv_dims=[-1]",
            "model.proposal_generator.anchor_generator.scales=[[150,300],[50,100]]",
            "model.roi_heads.box_head.fc_dims=[32]",
        ],
    ),
}


@pytest.mark.parametrize("case", OVERRIDE_CASES)
def test_derived_values_follow_command_line_override(synthetic_dataset, case):
    preset, yaml_overrides, lazy_overrides = OVERRIDE_CASES[case]
    assert_same_model(
        load_yaml_preset(preset, YAML_OVERRIDES | yaml_overrides),
        load_lazy_preset(preset, LAZY_OVERRIDES + lazy_overrides),
    )


def test_derived_values_follow_replaced_bottom_up(synthetic_dataset):
    lazy = load_lazy_preset(RECOMMENDED, LAZY_OVERRIDES)
    lazy.model.backbone.bottom_up = L(VGG16Trunk)()
    overrides = {"MODEL.DFPN.TRUNK": "VGG16Trunk"}
    assert_same_model(load_yaml_preset(RECOMMENDED, YAML_OVERRIDES | overrides), lazy)


def test_derived_values_follow_replaced_backbone(synthetic_dataset):
    def build_backbone():  # unlike DFPN's node, this one has no key for a stride or a width
        return DFPN(bottom_up=TimmTrunk(name=TIMM_NAME), out_stride=16, out_channels=32)

    lazy = load_lazy_preset(RECOMMENDED, LAZY_OVERRIDES)
    lazy.model.backbone = L(build_backbone)()
    dfpn = {"TRUNK": "TimmTrunk", "OUT_STRIDE": 16, "OUT_CHANNELS": 32, "NORM": "GN"}
    overrides = {f"MODEL.DFPN.{key}": value for key, value in (dfpn | {"WIDE_TOP": False}).items()}
    assert_same_model(load_yaml_preset(RECOMMENDED, YAML_OVERRIDES | overrides), lazy)


def test_explicit_values_replace_derived_values():
    overrides = [
        "model.proposal_generator.anchor_generator.strides=[4]",
        "model.roi_heads.box_pooler.scales=[0.25]",
        "model.roi_heads.class_shortcut.channels=7",
    ]
    model = instantiate(load_lazy_preset(RECOMMENDED, overrides).model)
    assert model.proposal_generator.anchor_generator.strides == [4]
    assert model.roi_heads.box_pooler.level_poolers[0].spatial_scale == 0.25
    assert model.roi_heads.class_shortcut.cls_score.in_features == 7


@pytest.mark.parametrize("preset", [RECOMMENDED, PAPER])
def test_stored_config_derives_values_without_trust(preset, tmp_path):
    config = load_config(CONFIGS / f"{preset}.py")
    config.merge_overrides(["train.device=cpu", "model.roi_heads.box_head.fc_dims=[8]"])
    path = tmp_path / "config.yaml"
    path.write_text(config.dump())
    stored = open_stored_config(path)
    stored.merge_overrides(["model.backbone.out_stride=16"])
    assert stored.build_model().proposal_generator.anchor_generator.strides == [16]


def test_unknown_feature_error_lists_backbone_outputs():
    lazy = load_lazy_preset(RECOMMENDED, ["model.proposal_generator.in_features=[p2]"])
    with pytest.raises(ValueError, match=r"dfpn.*top.*p2"):
        instantiate(lazy.model)


def test_source_that_is_not_config_node_raises():
    with pytest.raises(ValueError, match="source must be a config node"):
        FeatureStride(source=SimpleNamespace(module=None), feature="dfpn")


def test_add_erpn_config_is_idempotent_and_shares_no_state():
    modified, default = get_cfg(), get_cfg()
    erpn_d2.add_erpn_config(modified)
    modified.MODEL.ERPN.SVM.FOLDS = 3
    erpn_d2.add_erpn_config(modified)
    erpn_d2.add_erpn_config(default)
    assert (modified.MODEL.ERPN.SVM.FOLDS, default.MODEL.ERPN.SVM.FOLDS) == (3, 10)
