import pytest

from erpn_d2.config.loading import load_config, open_stored_config
from erpn_d2.solver import ClippedAdamW
from tests.config.test_auto_config import DEFAULT_PRESETS, configure, make_summary, write_user_yaml
from tests.solver.test_solver import build_model


@pytest.mark.parametrize("preset", DEFAULT_PRESETS)
def test_stored_default_builds_adamw_with_cosine_decay(preset, tmp_path):
    (tmp_path / "config.yaml").write_text(configure(preset).dump())
    config = open_stored_config(tmp_path / "config.yaml")
    optimizer = config.build_optimizer(build_model())
    scheduler = config.build_lr_scheduler(optimizer)
    assert isinstance(optimizer, ClippedAdamW) and config.weight_averaging and config.keep_best
    assert {group["weight_decay"] for group in optimizer.param_groups} == {0, 0.05}
    scheduler.last_epoch = 400  # cos(120 degrees) is -1/2
    expected = [0.25 * 0.001 * factor for factor in (0.05, 0.05, 1, 1)]
    assert sorted(scheduler.get_lr()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("source", "overrides", "learning_rate"),
    [
        ("erpn_R_18.yaml", ["SOLVER.BASE_LR", 0.02], 0.02),
        ("erpn_R_18.yaml", ["SOLVER.OPTIMIZER", "SGD"], 0.01),
        ("erpn_R_18.yaml", ["SOLVER.MOMENTUM", 0.8], 0.01),
        ("erpn_R_18.py", ["optimizer.lr=0.005"], 0.005),
        ("paper/erpn_VGG16.yaml", [], 0.002),
    ],
)
def test_sgd_settings_select_sgd(source, overrides, learning_rate):
    config = configure(source, *overrides)
    assert type(config.build_optimizer(build_model())).__name__ == "SGD"
    assert config.learning_rate == learning_rate
    assert config.milestone_fractions == pytest.approx((0.75, 0.92))
    assert not (config.weight_averaging or config.keep_best or config.jitter)


def test_named_adamw_keeps_explicit_values(tmp_path):
    text = "SOLVER: {OPTIMIZER: AdamW, BASE_LR: 0.0003, MAX_ITER: 100, STEPS: [90]}"
    solver = configure(write_user_yaml(tmp_path, text)).cfg.SOLVER
    assert (solver.BASE_LR, solver.BACKBONE_MULTIPLIER, solver.STEPS) == (0.0003, 0.05, (90,))
    assert solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR"


def test_jitter_needs_many_epochs_and_a_trainable_backbone():
    few_images = make_summary(image_count=20)
    assert not configure("erpn_R_18.yaml").jitter
    assert configure("erpn_R_18.yaml", summary=few_images).jitter
    assert not configure("erpn_DINOv2_S.yaml", summary=few_images).jitter


@pytest.mark.parametrize(
    ("overrides", "bottom_up", "name", "weights"),
    [
        (["MODEL.TIMM.NAME", "ghostnet_100"], "TimmTrunk", "ghostnet_100", "imagenet:"),
        (
            ["MODEL.WEIGHTS", "imagenet:rexnet_100.nav_in1k"],
            "TimmTrunk",
            "rexnet_100.nav_in1k",
            None,
        ),
        (["MODEL.WEIGHTS", "imagenet:resnet18.a1_in1k"], "ResNetTrunk", None, None),
        (["MODEL.WEIGHTS", "imagenet:backbone.pth"], "ResNetTrunk", None, None),
        (["MODEL.WEIGHTS", "./voc"], "ResNetTrunk", None, None),
        (["MODEL.WEIGHTS", "voc"], "ViTAdapter", "vit_small_patch14_dinov2.lvd142m", None),
    ],
)
def test_one_override_selects_the_backbone(overrides, bottom_up, name, weights):
    config = configure(None, *overrides)
    assert config.bottom_up_name == bottom_up
    assert config.timm_name == (name or "mobilenetv3_large_100")
    assert config.weights == (weights or overrides[1])


def test_lazy_config_can_disable_parts_of_the_recipe():
    cfg = load_config("erpn_R_18.py").cfg
    cfg.train.keep_best = False
    config = configure(cfg)
    assert config.weight_averaging and not config.keep_best


def test_voc_weights_in_a_lazy_config_need_its_preset():
    assert configure("erpn_DINOv2_S.py", "train.init_checkpoint=voc").weights == "voc"
    with pytest.raises(ValueError, match="voc needs the DINOv2 backbone"):
        configure("erpn_R_18.py", "train.init_checkpoint=voc")


def test_voc_weights_select_the_whole_model_of_their_preset():
    overrides = "MODEL.WEIGHTS", "voc"
    model, expected = (configure(x, *overrides).cfg.MODEL for x in (None, "erpn_DINOv2_S.yaml"))
    assert model | {"RESNETS": None} == expected | {"RESNETS": None}  # it has no ResNet
